"""Field names: how they nest, and how one selects others."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from replaytool.arguments import Names, as_names
from replaytool.errors import ArgumentError, UnknownNameError, did_you_mean

Array: TypeAlias = npt.NDArray[Any]
Sample: TypeAlias = dict[str, Array]

BLOCK_BYTES = 4 << 20  # the most that a block of steps should hold, wherever steps are streamed
_FIRST = {"observation": 0, "action": 1, "reward": 2}


@dataclass(frozen=True)
class Field:
    """What one step holds under a name. Text is stored as codes that index `categories`.

    `names` has a label for each element of a step, such as a robot's joints, where they are known.
    """

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    categories: list[str] | None = None
    codec: str = field(default="raw", compare=False)
    names: list[str] | None = field(default=None, compare=False)

    def decode(self, codes: npt.ArrayLike) -> Any:
        """The words of these codes: a string for one, and an array of that shape for several."""
        if self.categories is None:
            raise ArgumentError(f"{self.name!r} does not hold text, so it has nothing to decode.")
        given, count = np.asarray(codes), len(self.categories)
        if given.size and (
            given.dtype.kind not in "iu" or not 0 <= given.min() <= given.max() < count
        ):
            raise ArgumentError(f"The codes of {self.name!r} are the whole numbers below {count}.")
        return np.array(self.categories, object)[given.astype(np.intp)]

    def __repr__(self) -> str:
        text = "" if self.categories is None else f", {len(self.categories)} categories"
        text += "" if self.codec == "raw" else f", {self.codec}"
        return f"Field({self.name!r}, shape={self.shape}, dtype={self.dtype}{text})"


class Fields(dict[str, Field]):
    def __missing__(self, name: str) -> Field:
        raise UnknownNameError(f"There is no field {name!r}. {did_you_mean(str(name), self)}")


@dataclass(frozen=True)
class Coded:
    """Text that is already coded. Every category is kept, in order, whether used or not."""

    codes: Array
    categories: tuple[str, ...]

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, index: Any) -> "Coded":
        return Coded(np.asarray(self.codes[index]), self.categories)

    def words(self) -> Array:
        return np.asarray(np.array(self.categories, dtype=object)[self.codes], dtype=object)


def is_under(name: str, parent: str) -> bool:
    return name == parent or name.startswith(parent + "/")


def is_observation(name: str) -> bool:
    return is_under(name, "observation")


def in_order(names: Iterable[str]) -> list[str]:
    """Observations, actions, the reward, then the rest: the order of every listing."""
    return sorted(names, key=lambda name: (_FIRST.get(name.split("/")[0], len(_FIRST)), name))


def select_fields(wanted: Names, available: Collection[str]) -> list[str]:
    """The available fields that the wanted names select: each itself, and all under it."""
    chosen: dict[str, None] = {}
    for name in as_names("fields", wanted):
        matches = [each for each in available if is_under(each, name)]
        if not matches:
            groups = {each.split("/")[0] for each in available}
            raise UnknownNameError(
                f"There is no field {name!r}. {did_you_mean(name, {*available, *groups})} "
                f"The fields are: {', '.join(available)}."
            )
        chosen.update(dict.fromkeys(matches))
    if not chosen:
        raise ArgumentError("fields is empty. Name at least one field, or pass None for all.")
    return list(chosen)


def flatten(tree: Any, prefix: str = "") -> dict[str, Any]:
    """The leaves of nested mappings, keyed by their `/`-separated paths."""
    if not isinstance(tree, Mapping):
        return {prefix: tree}
    flat: dict[str, Any] = {}
    for key, branch in tree.items():
        for name, leaf in flatten(branch, f"{prefix}/{key}" if prefix else str(key)).items():
            if name in flat:
                raise ArgumentError(f"The field {name!r} is given twice. Rename one of the two.")
            flat[name] = leaf
    return flat


def nest(leaves: Iterable[tuple[Sequence[str], Any]], mapping: Callable[[], Any] = dict) -> Any:
    """Nested mappings, from each leaf's keys. A leaf with no keys is the whole."""
    tree = mapping()
    for keys, leaf in leaves:
        if not keys:
            return leaf
        branch = tree
        for key in keys[:-1]:
            branch = branch.setdefault(key, mapping())
        branch[keys[-1]] = leaf
    return tree
