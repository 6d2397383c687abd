"""What a buffer's steps consist of, and the records that hold them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from replaytool.arguments import as_array
from replaytool.casts import exact_cast
from replaytool.errors import ArgumentError
from replaytool.fields import Array, flatten, in_order, is_observation
from replaytool.schema import TEXT, Kind, Schema, difference, schema_of

LARGE_BYTES = 512  # an observation of this size stays on disk
_MAX_GUESSED_STACK = 16
PLACE = np.dtype([("offset", "<i8"), ("size", "<u4")])
PRIORITY = np.dtype([("row", "<i8"), ("priority", "<f8")])


class Step(NamedTuple):
    """Each of the first four is an array, or a nested dict of them."""

    observation: Any
    action: Any
    reward: Any
    next_observation: Any
    terminated: bool
    truncated: bool
    env: int


class Layout:
    """`frames` says, for each large observation, into how many frames it is cut."""

    def __init__(self, schema: Schema, frames: Mapping[str, int]) -> None:
        self.schema, self.frames = schema, dict(frames)
        self.observed = list(filter(is_observation, schema))
        self.taken = [name for name in schema if not is_observation(name)]
        self._kinds = {name: (np.dtype(kind.dtype), kind.shape) for name, kind in schema.items()}
        members = {name: (name, *kind) for name, kind in self._kinds.items()}
        members |= {name: (name, PLACE, (count,)) for name, count in frames.items()}
        self.state = np.dtype([members[name] for name in self.observed])
        links = [(name, "<i8") for name in ("state", "next_state", "previous", "following")]
        flags = [("env", "<i4"), ("terminated", "?"), ("truncated", "?")]
        self.step = np.dtype([*links, *flags, *(members[name] for name in self.taken)])

    @classmethod
    def of(cls, step: Step, stack: int | None) -> "Layout":
        """With no `stack`, whatever has a few planes is cut into those."""
        groups = {"observation": step.observation, "action": step.action, "reward": step.reward}
        leaves = flatten(groups)
        if not any(map(is_observation, leaves)):
            raise ArgumentError("The observation is empty. Give an array, or a dict of them.")
        if type(leaves.get("reward")) is int:  # the next may well be a fraction
            leaves["reward"] = float(leaves["reward"])
        schema = schema_of({name: as_array(name, value)[None] for name, value in leaves.items()})
        if texts := [name for name, kind in schema.items() if kind.dtype == TEXT]:
            raise ArgumentError(f"{texts[0]!r} is text, and a buffer holds numbers. Encode it.")

        def count(shape: tuple[int, ...]) -> int:
            is_guessed = stack is None and len(shape) == 3 and shape[0] <= _MAX_GUESSED_STACK
            return shape[0] if is_guessed or shape[0] == stack else 1

        large = (
            n for n, kind in schema.items() if is_observation(n) and kind.nbytes >= LARGE_BYTES
        )
        return cls(schema, {name: count(schema[name].shape) for name in large})

    def to_json(self) -> list[dict[str, Any]]:
        return [
            {
                "name": name,
                "dtype": kind.dtype,
                "shape": list(kind.shape),
                "frames": self.frames.get(name, 0),
            }
            for name, kind in self.schema.items()
        ]

    @classmethod
    def from_json(cls, fields: list[dict[str, Any]]) -> "Layout":
        schema = {each["name"]: Kind(each["dtype"], tuple(each["shape"])) for each in fields}
        return cls(schema, {each["name"]: each["frames"] for each in fields if each["frames"]})

    def arrays(self, groups: Mapping[str, Any], names: list[str]) -> list[Array]:
        """These fields in their own dtypes, if they are all that is given and no value changes."""
        leaves = flatten(groups)
        if len(leaves) != len(names) or not all(map(leaves.__contains__, names)):
            mismatch = difference(dict.fromkeys(in_order(leaves)), dict.fromkeys(names))
            raise ArgumentError(f"The step {mismatch}, unlike the buffer's. Give the same fields.")
        return [self._fitted(name, as_array(name, leaves[name])) for name in names]

    def _fitted(self, name: str, given: Array) -> Array:
        dtype, shape = self._kinds[name]
        if given.shape == shape and given.dtype == dtype:
            return given
        if given.shape == shape and given.dtype.kind in "biuf":
            cast = exact_cast(given, dtype)
            if cast is not None:
                return cast
        raise ArgumentError(
            f"{name!r} is {given.dtype} {given.shape}, which the buffer's {self.schema[name]} "
            "cannot hold unchanged",
            remedy="Give that shape and dtype, or start a buffer at another path",
        )
