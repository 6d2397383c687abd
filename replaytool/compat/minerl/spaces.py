"""Gymnasium spaces that behave like MineRL's, built from a store's fields.

MineRL's spaces have a `no_op` method, which returns the action that does nothing, and include an
`Enum` space of words. `DataPipeline` uses this module for its `observation_space` and
`action_space`. It needs the `gymnasium` extra.
"""

from collections import OrderedDict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from replaytool.compat.minerl.spelling import Spelling
from replaytool.errors import require
from replaytool.fields import Field, nest

if not TYPE_CHECKING:
    require("gymnasium", "gymnasium")

from gymnasium import spaces

# The low, high and dtype that MineRL declares, by the first two parts of a field's name.
_BOUNDS: dict[str, tuple[float, float, Any]] = {
    "observation/pov": (0, 255, np.uint8),
    "observation/compass": (-180, 180, np.float32),
    "observation/inventory": (0, 2304, np.int32),
    "observation/equipped_items": (-1, 1562, np.int32),
    "observation/vector": (-1.2, 1.2, np.float32),
    "action/vector": (-1.05, 1.05, np.float32),
    "action/camera": (-180, 180, np.float32),
}


class _NoOp:
    """Gives a space both of MineRL's spellings of `no_op`."""

    def no_op(self) -> Any:
        """Return the value that means doing nothing."""
        raise NotImplementedError

    def noop(self) -> Any:
        """Return the value that means doing nothing. This is another name for `no_op`."""
        return self.no_op()


class Box(_NoOp, spaces.Box):
    """Gymnasium's `Box` space, with `no_op`."""

    def no_op(self) -> Any:
        """Return an array of zeros."""
        return np.zeros(self.shape, self.dtype)


class Discrete(_NoOp, spaces.Discrete):  # type: ignore[type-arg, unused-ignore]
    """Gymnasium's `Discrete` space, with `no_op`."""

    def no_op(self) -> Any:
        """Return 0, which for a button means that it is not pressed."""
        return 0


class Enum(Discrete):
    """A space of words, such as the items that can be crafted. `space[word]` is a word's number.

    Args:
        values: The words.
        as_words: Whether the space's values are the words themselves, which are then numbered in
            alphabetical order. Otherwise they are numbers in the given order, as in data version 1.

    Attributes:
        values: An array of the words, in the order of their numbers.
        value_map: A dict from each word to its number.
    """

    def __init__(self, values: Sequence[str], as_words: bool) -> None:
        super().__init__(len(values))
        self.values = np.array(sorted(values) if as_words else values)
        self.value_map = {word: number for number, word in enumerate(self.values.tolist())}
        self._as_words = as_words

    def __getitem__(self, word: str) -> int:
        """Return a word's number, or raise KeyError if the space does not have the word."""
        return self.value_map[word]

    def no_op(self) -> Any:
        """Return "none", or 0 if the space's values are numbers."""
        return "none" if self._as_words else 0

    def sample(self, *arguments: Any, **keywords: Any) -> Any:
        """Return a random word, or a random number if the space's values are numbers.

        Args:
            *arguments: The positional arguments of Gymnasium's `Discrete.sample`.
            **keywords: Its keyword arguments.
        """
        number = super().sample(*arguments, **keywords)
        return self.values[number] if self._as_words else number

    def contains(self, x: Any) -> bool:
        """Return whether `x` is one of the words, or the number of one."""
        return x in self.value_map if isinstance(x, str) else super().contains(x)

    def __repr__(self) -> str:
        return f"Enum({','.join(self.values)})"


class Dict(_NoOp, spaces.Dict):
    """Gymnasium's `Dict` space, with `no_op`."""

    def no_op(self) -> Any:
        """Return an `OrderedDict` with the `no_op` value of each member."""
        members: dict[str, Any] = self.spaces
        return OrderedDict((key, space.no_op()) for key, space in members.items())


def space_of(spelling: Spelling, group: str) -> Any:
    """Return the space of a store's observations or actions, nested by MineRL's keys.

    Args:
        spelling: The store's fields, with MineRL's keys for them.
        group: Either "observation" or "action".
    """
    leaves = [
        (keys, _field_space(field, spelling.version)) for keys, field in spelling.groups[group]
    ]
    return _as_space(nest(leaves))


def _as_space(tree: Any) -> Any:
    """Turn nested dicts of spaces into nested `Dict` spaces."""
    if not isinstance(tree, dict):
        return tree
    return Dict({key: _as_space(member) for key, member in tree.items()})


def _field_space(field: Field, version: int) -> Any:
    """Return the space of one field. If MineRL declares none, it is a button or is unbounded."""
    if field.categories:
        return Enum(field.categories, as_words=version > 1)
    prefix = "/".join(field.name.split("/")[:2])
    if prefix in _BOUNDS:
        low, high, dtype = _BOUNDS[prefix]
        return Box(low, high, field.shape, dtype)
    is_button = field.name.startswith("action/") and not field.shape and field.dtype.kind in "biu"
    return Discrete(2) if is_button else Box(-np.inf, np.inf, field.shape, np.float32)
