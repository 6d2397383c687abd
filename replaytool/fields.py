"""The `Field` class, and functions that flatten, nest, sort and select field names.

A field is one named value that every step has, such as "reward". Nested dicts become names with
slashes: `{"observation": {"image": x}}` has the field "observation/image", which is "under" the
group "observation". A block is a run of consecutive steps, as arrays with time on the first axis.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from replaytool.arguments import Names, as_names
from replaytool.errors import ArgumentError, UnknownNameError, did_you_mean
from replaytool.wording import list_some, short_repr

Array: TypeAlias = npt.NDArray[Any]
Sample: TypeAlias = dict[str, Array]

BLOCK_BYTES = 4 << 20  # the target size of a block, wherever steps are streamed
_GROUP_ORDER = {"observation": 0, "action": 1, "reward": 2}
_MAX_LISTED_FIELDS = 20


@dataclass(frozen=True)
class Field:
    """The description of one value that every step of a store has, as found in `Store.fields`.

    Attributes:
        name: The field's name, with `/` between nested keys, such as "observation/image".
        shape: The shape of one step's value, without a time or batch axis.
        dtype: The NumPy dtype of the values that are read.
        categories: For a text field, its distinct strings. Batches hold integer codes that index
            this list, and `decode` turns them back into text. It is None for other fields.
        codec: How the values are compressed on disk, or "raw" if they are not.
        names: A label for each element of a step, such as a robot's joints, or None if unknown.
    """

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    categories: list[str] | None = None
    codec: str = field(default="raw", compare=False)
    names: list[str] | None = field(default=None, compare=False)

    def decode(self, codes: npt.ArrayLike) -> Any:
        """Return the strings that a text field's integer codes stand for.

        Args:
            codes: One code, or an array of codes, as found in a batch.

        Returns:
            A string for one code, and otherwise an object array with the shape of `codes`.

        Raises:
            ValueError: The field does not hold text, or a code is not an index of `categories`.
        """
        if self.categories is None:
            raise ArgumentError(f"{self.name!r} does not hold text, so it has nothing to decode.")
        array = np.asarray(codes)
        count = len(self.categories)
        if array.size and (
            array.dtype.kind not in "iu" or not 0 <= array.min() <= array.max() < count
        ):
            raise ArgumentError(
                f"The codes of {self.name!r} must be non-negative integers below {count}. "
                "Pass this field's values as they were read from the store."
            )
        return np.array(self.categories, object)[array.astype(np.intp)]

    def __repr__(self) -> str:
        text = "" if self.categories is None else f", {len(self.categories)} categories"
        text += "" if self.codec == "raw" else f", {self.codec}"
        return f"Field({self.name!r}, shape={self.shape}, dtype={self.dtype}{text})"


class Fields(dict[str, Field]):
    """A store's fields by name. Looking up an unknown name raises an error that lists them."""

    def __missing__(self, name: str) -> Field:
        raise _unknown_field(name, self, self)


def _unknown_field(name: str, available: Iterable[str], choices: Iterable[str]) -> UnknownNameError:
    """Return an error that lists the `available` fields, and may suggest one of the `choices`."""
    sentences = [f"There is no field {short_repr(name)}."]
    if suggestion := did_you_mean(str(name), choices):
        sentences.append(suggestion)
    if names := [short_repr(field_name) for field_name in available]:
        sentences.append(f"The fields are: {list_some(names, _MAX_LISTED_FIELDS)}.")
    return UnknownNameError(" ".join(sentences))


@dataclass(frozen=True)
class Coded:
    """A block of text, held as integer `codes` that index `categories`.

    A store keeps all the categories, in this order, including those that no step uses.
    """

    codes: Array
    categories: tuple[str, ...]

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, index: Any) -> "Coded":
        return Coded(np.asarray(self.codes[index]), self.categories)

    def words(self) -> Array:
        """Return the strings, as an object array with the shape of `codes`."""
        return np.asarray(np.array(self.categories, dtype=object)[self.codes], dtype=object)


def is_under(name: str, parent: str) -> bool:
    """Return whether `name` is `parent` itself, or is nested inside it."""
    return name == parent or name.startswith(parent + "/")


def is_observation(name: str) -> bool:
    return is_under(name, "observation")


def in_order(names: Iterable[str]) -> list[str]:
    """Return the names in the standard order: observations, actions, the reward, then the rest."""
    return sorted(
        names, key=lambda name: (_GROUP_ORDER.get(name.split("/")[0], len(_GROUP_ORDER)), name)
    )


def select_fields(wanted: Names, available: Collection[str]) -> list[str]:
    """Return the available fields that the `wanted` names select. A group selects all under it."""
    chosen: dict[str, None] = {}
    for name in as_names("fields", wanted):
        matches = [candidate for candidate in available if is_under(candidate, name)]
        if not matches:
            groups = {candidate.split("/")[0] for candidate in available}
            raise _unknown_field(name, available, {*available, *groups})
        chosen.update(dict.fromkeys(matches))
    if not chosen:
        raise ArgumentError("fields is empty. Name at least one field, or pass None for all.")
    return list(chosen)


def flatten(tree: Any, prefix: str = "") -> dict[str, Any]:
    """Return the leaves of nested mappings, keyed by their `/`-separated paths."""
    if type(tree) is np.ndarray or not isinstance(tree, Mapping):  # the first test is quicker
        return {prefix: tree}
    flat: dict[str, Any] = {}
    for key, branch in tree.items():
        for name, leaf in flatten(branch, f"{prefix}/{key}" if prefix else str(key)).items():
            if name in flat:
                raise ArgumentError(
                    f"The field {short_repr(name)} is given twice. Rename one of the two."
                )
            flat[name] = leaf
    return flat


def nest(leaves: Iterable[tuple[Sequence[str], Any]], mapping: Callable[[], Any] = dict) -> Any:
    """Build nested mappings from pairs of a path of keys and a value.

    A value whose path is empty is returned by itself.
    """
    tree = mapping()
    for keys, leaf in leaves:
        if not keys:
            return leaf
        branch = tree
        for key in keys[:-1]:
            branch = branch.setdefault(key, mapping())
        branch[keys[-1]] = leaf
    return tree
