"""Gymnasium spaces with the extra methods that MineRL's have."""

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

# What MineRL's environments declare, by the first two parts of a field's name.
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
    def no_op(self) -> Any:
        raise NotImplementedError

    def noop(self) -> Any:
        return self.no_op()


class Box(_NoOp, spaces.Box):
    def no_op(self) -> Any:
        return np.zeros(self.shape, self.dtype)


class Discrete(_NoOp, spaces.Discrete):  # type: ignore[type-arg, unused-ignore]
    def no_op(self) -> Any:
        return 0


class Enum(Discrete):
    """Words, numbered as `values` lists them. Data version 1 uses the numbers alone."""

    def __init__(self, values: Sequence[str], as_words: bool) -> None:
        super().__init__(len(values))
        self.values = np.array(sorted(values) if as_words else values)
        self.value_map = {word: number for number, word in enumerate(self.values.tolist())}
        self._as_words = as_words

    def __getitem__(self, word: str) -> int:
        return self.value_map[word]

    def no_op(self) -> Any:
        return "none" if self._as_words else 0

    def sample(self, *arguments: Any, **keywords: Any) -> Any:
        number = super().sample(*arguments, **keywords)
        return self.values[number] if self._as_words else number

    def contains(self, x: Any) -> bool:
        return x in self.value_map if isinstance(x, str) else super().contains(x)

    def __repr__(self) -> str:
        return f"Enum({','.join(self.values)})"


class Dict(_NoOp, spaces.Dict):
    def no_op(self) -> Any:
        members: dict[str, Any] = self.spaces
        return OrderedDict((key, space.no_op()) for key, space in members.items())


def space_of(spelling: Spelling, group: str) -> Any:
    def wrap(tree: Any) -> Any:
        return Dict({k: wrap(v) for k, v in tree.items()}) if isinstance(tree, dict) else tree

    return wrap(
        nest((keys, _leaf(field, spelling.version)) for keys, field in spelling.groups[group])
    )


def _leaf(field: Field, version: int) -> Any:
    if field.categories:
        return Enum(field.categories, as_words=version > 1)
    if bounds := _BOUNDS.get("/".join(field.name.split("/")[:2])):
        return Box(bounds[0], bounds[1], field.shape, bounds[2])
    is_button = field.name.startswith("action/") and not field.shape and field.dtype.kind in "biu"
    return Discrete(2) if is_button else Box(-np.inf, np.inf, field.shape, np.float32)
