"""The fields of a replay buffer's steps, and the NumPy record dtypes that hold them.

The first step that is added fixes the `Layout`, and every later step is checked against it.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from replaytool.arguments import as_array
from replaytool.casts import exact_cast
from replaytool.errors import ArgumentError
from replaytool.fields import Array, flatten, in_order, is_observation
from replaytool.schema import TEXT, Kind, Schema, difference, schema_of
from replaytool.wording import short_repr

LARGE_BYTES = 512  # an observation array of at least this size is kept only on disk
_MAX_GUESSED_STACK = 16
FRAME_LOCATION = np.dtype([("offset", "<i8"), ("size", "<u4")])
PRIORITY = np.dtype([("row", "<i8"), ("priority", "<f8")])


class Step(NamedTuple):
    """One step of one environment. The first four values are arrays, or nested dicts of them."""

    observation: Any
    action: Any
    reward: Any
    next_observation: Any
    terminated: bool
    truncated: bool
    env: int


class Layout:
    """The fields of a buffer, and the dtypes of its state and step records.

    Attributes:
        schema: The dtype and shape of entry field.
        frames: For entry large observation field, the number of frames that it is split into.
        observed: The names of the observation fields.
        taken: The names of the action and reward fields.
        state: The dtype of a state record. It holds small observation fields by value, and large
            ones as the locations of their frames on disk.
        step: The dtype of a step record. "state" and "next_state" are the numbers of its state
            records. "previous" and "following" are the adjacent rows of its episode, or -1.
    """

    def __init__(self, schema: Schema, frames: Mapping[str, int]) -> None:
        self.schema = schema
        self.frames = dict(frames)
        self.observed = list(filter(is_observation, schema))
        self.taken = [name for name in schema if not is_observation(name)]
        self._kinds = {name: (np.dtype(kind.dtype), kind.shape) for name, kind in schema.items()}
        members = {name: (name, *kind) for name, kind in self._kinds.items()}
        members |= {name: (name, FRAME_LOCATION, (count,)) for name, count in frames.items()}
        self.state = np.dtype([members[name] for name in self.observed])
        links = [(name, "<i8") for name in ("state", "next_state", "previous", "following")]
        flags = [("env", "<i4"), ("terminated", "?"), ("truncated", "?")]
        self.step = np.dtype([*links, *flags, *(members[name] for name in self.taken)])

    @classmethod
    def of(cls, step: Step, stack: int | None) -> "Layout":
        """Return the layout for a buffer whose first step is `step`.

        A large observation is split along its first axis if that has the length `stack`. With
        `stack=None`, it is split if it has three axes and the first is short.
        """
        groups = {"observation": step.observation, "action": step.action, "reward": step.reward}
        leaves = flatten(groups)
        if not any(map(is_observation, leaves)):
            raise ArgumentError("The observation is empty. Pass an array, or a dict of arrays.")
        if type(leaves.get("reward")) is int:  # a later reward may be fractional
            leaves["reward"] = float(leaves["reward"])
        schema = schema_of({name: as_array(name, value)[None] for name, value in leaves.items()})
        if texts := [name for name, kind in schema.items() if kind.dtype == TEXT]:
            raise ArgumentError(
                f"{short_repr(texts[0])} is text, but a replay buffer holds only numbers. "
                "Encode it as integers, or leave it out."
            )

        def frame_count(shape: tuple[int, ...]) -> int:
            is_guessed = stack is None and len(shape) == 3 and shape[0] <= _MAX_GUESSED_STACK
            return shape[0] if is_guessed or shape[0] == stack else 1

        frames = {
            name: frame_count(kind.shape)
            for name, kind in schema.items()
            if is_observation(name) and kind.nbytes >= LARGE_BYTES
        }
        return cls(schema, frames)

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
        schema = {entry["name"]: Kind(entry["dtype"], tuple(entry["shape"])) for entry in fields}
        return cls(schema, {entry["name"]: entry["frames"] for entry in fields if entry["frames"]})

    def arrays(self, groups: Mapping[str, Any], names: list[str]) -> list[Array]:
        """Return the fields `names` from nested values, cast to the buffer's dtypes.

        Raises ArgumentError if `groups` has different fields, or if a cast would change a value.
        """
        leaves = flatten(groups)
        if len(leaves) != len(names) or not all(map(leaves.__contains__, names)):
            mismatch = difference(dict.fromkeys(in_order(leaves)), dict.fromkeys(names))
            raise ArgumentError(
                f"Compared with the buffer's earlier steps, this step {mismatch}. "
                "Pass the same fields in every step, or start a new buffer at another path."
            )
        return [self._cast_to_field(name, as_array(name, leaves[name])) for name in names]

    def _cast_to_field(self, name: str, given: Array) -> Array:
        dtype, shape = self._kinds[name]
        if given.shape == shape and given.dtype == dtype:
            return given
        if given.shape == shape and given.dtype.kind in "biuf":
            cast = exact_cast(given, dtype)
            if cast is not None:
                return cast
        raise ArgumentError(
            f"{short_repr(name)} is {given.dtype} {given.shape}, but the buffer stores it as "
            f"{self.schema[name]}, which cannot hold this value unchanged",
            remedy="Pass the buffer's dtype and shape, or start a new buffer at another path",
        )
