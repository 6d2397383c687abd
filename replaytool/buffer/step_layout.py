"""The fields of a replay buffer's steps, and the NumPy record dtypes that hold them.

The first step that is added fixes the `Layout`, and every later step is checked against it.
"""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from replaytool.arguments import as_array
from replaytool.casts import exact_cast
from replaytool.errors import ArgumentError
from replaytool.fields import Array, Sample, flatten, in_order, is_observation, is_under
from replaytool.schema import TEXT, Kind, Schema, difference, schema_of
from replaytool.wording import counted, short_repr

LARGE_BYTES = 512  # an observation, or a step's extras, of at least this size stay on disk
MAX_GUESSED_STACK = 16  # the longest first axis that is taken for a frame stack
_PACKED = "packed"
FRAME_LOCATION = np.dtype([("offset", "<i8"), ("size", "<u4")])
PRIORITY = np.dtype([("row", "<i8"), ("priority", "<f8")])


class Steps(NamedTuple):
    """One step, or a batch of them, as the caller gave it.

    The first five values are arrays, or nested dicts of them. `terminated`, `truncated` and `envs`
    always have an item for each step. The others have a leading axis only if `is_batch` is set.
    """

    observation: Any
    action: Any
    reward: Any
    next_observation: Any
    extras: Mapping[str, Any] | None
    terminated: Any
    truncated: Any
    envs: Any
    is_batch: bool

    def other_fields(self) -> dict[str, Any]:
        """Return the values that are not observations, by field name."""
        fields = flatten(self.action, "action") | flatten(self.reward, "reward")
        return fields | flatten(self.extras, "info") if self.extras else fields


class Member(NamedTuple):
    """A member of a record. It holds its array if `frames` is 0, and otherwise their locations."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    frames: int


class Group:
    """The fields that one kind of record holds: the observation's, or all the others.

    Each field is one member of the record, except that the `packed` ones are joined into a single
    member, which goes to disk. Otherwise many small arrays would stay in memory.

    Attributes:
        members: The members, in the record's order.
        record: The members, as NumPy's description of a structured dtype.
        has_frames: Whether any member is kept on disk.
    """

    def __init__(self, schema: Schema, frames: Mapping[str, int], packed: Collection[str]) -> None:
        self._schema = schema
        self._kinds = {name: (np.dtype(kind.dtype), kind.shape) for name, kind in schema.items()}
        self._packed = np.dtype([(name, *self._kinds[name]) for name in schema if name in packed])
        self.members = [
            Member(name, *self._kinds[name], frames.get(name, 0))
            for name in schema
            if name not in packed
        ]
        if self._packed.names:
            self.members.append(Member(_PACKED, self._packed, (), 1))
        self.record = [
            (name, FRAME_LOCATION, (count,)) if count else (name, dtype, shape)
            for name, dtype, shape, count in self.members
        ]
        self.has_frames = any(member.frames for member in self.members)

    def arrays(
        self, leaves: Mapping[str, Any], leading: tuple[int, ...], prefix: str = ""
    ) -> list[Array]:
        """Return an array for each member, from values by field name that have `leading` axes.

        Raises ArgumentError if the fields differ, or if a cast would change a value. Its message
        has `prefix` in front of the fields' names.
        """
        if leaves.keys() != self._kinds.keys():
            given = dict.fromkeys(prefix + name for name in in_order(leaves))
            mismatch = difference(given, dict.fromkeys(prefix + name for name in self._kinds))
            raise ArgumentError(
                f"Compared with the buffer's earlier steps, this step {mismatch}. "
                "Pass the same fields in every step, or start a new buffer at another path."
            )
        arrays = {}
        for name, (dtype, shape) in self._kinds.items():
            value = leaves[name]
            if type(value) is not np.ndarray:
                value = as_array(prefix + name, value)
            if value.dtype != dtype or value.shape != leading + shape:
                value = self._cast(name, value, leading, prefix)
            arrays[name] = value
        if self._packed.names:
            joined = np.empty(leading, self._packed)
            for name in self._packed.names:
                joined[name] = arrays.pop(name)
            arrays[_PACKED] = joined
        return list(arrays.values())

    def _cast(self, name: str, given: Array, leading: tuple[int, ...], prefix: str) -> Array:
        dtype, shape = self._kinds[name]
        _check_leading_axis(prefix + name, given, leading)
        if given.shape == leading + shape and given.dtype.kind in "biuf":
            cast = exact_cast(given, dtype)
            if cast is not None:
                return cast
        raise ArgumentError(
            f"{short_repr(prefix + name)} is {given.dtype} {given.shape[len(leading) :]}, but the "
            f"buffer stores it as {self._schema[name]}, which cannot hold this value unchanged",
            remedy="Pass the buffer's dtype and shape, or start a new buffer at another path",
        )

    def fields(self, arrays: Sample) -> Sample:
        """Return the arrays of the fields, given those of the members."""
        return {
            name: arrays[name] if name in arrays else arrays[_PACKED][name].copy()
            for name in self._kinds
        }


def _check_leading_axis(name: str, given: Array, leading: tuple[int, ...]) -> None:
    if given.shape[: len(leading)] != leading:
        raise ArgumentError(
            f"{short_repr(name)} has the shape {given.shape}, but the batch has "
            f"{counted(leading[0], 'step')}",
            remedy="Give every argument a first axis with one item for each environment",
        )


class Layout:
    """The fields of a buffer, and the dtypes of its state and step records.

    Attributes:
        schema: The dtype and shape of each field.
        observed: The observation fields, which the state records hold.
        taken: The action, the reward and the extras, which the step records hold.
        state: The dtype of a state record.
        step: The dtype of a step record. "state" and "next_state" are the numbers of its state
            records. "previous" and "following" are the adjacent rows of its episode, or -1.
        version: The oldest format version that can hold these fields.
    """

    def __init__(self, schema: Schema, frames: Mapping[str, int], packed: Collection[str]) -> None:
        self.schema = schema
        self._frames = frames
        self._packed = packed
        observed = {name: kind for name, kind in schema.items() if is_observation(name)}
        taken = {name: kind for name, kind in schema.items() if name not in observed}
        self.observed = Group(observed, frames, packed)
        self.taken = Group(taken, frames, packed)
        self.state = np.dtype(self.observed.record)
        links = [(name, "<i8") for name in ("state", "next_state", "previous", "following")]
        flags = [("env", "<i4"), ("terminated", "?"), ("truncated", "?")]
        self.step = np.dtype([*links, *flags, *self.taken.record])
        self.version = 2 if packed or self.taken.has_frames else 1

    @classmethod
    def of(cls, steps: Steps, stack: int | None) -> "Layout":
        """Return the layout for a buffer whose first steps these are.

        A large observation is split along its first axis if that has the length `stack`. With
        `stack=None`, it is split if it has three axes and the first is short.
        """
        schema = _schema_of(steps)

        def frame_count(name: str) -> int:
            shape = schema[name].shape
            is_guessed = stack is None and len(shape) == 3 and shape[0] <= MAX_GUESSED_STACK
            return shape[0] if is_observation(name) and (is_guessed or shape[0] == stack) else 1

        frames: dict[str, int] = {}
        packed: set[str] = set()
        for group in ("observation", "info"):
            sizes = {name: kind.nbytes for name, kind in schema.items() if is_under(name, group)}
            small = {name: size for name, size in sizes.items() if size < LARGE_BYTES}
            frames |= {name: frame_count(name) for name in sizes if name not in small}
            if sum(small.values()) >= LARGE_BYTES:
                packed.update(small)
        return cls(schema, frames, packed)

    def to_json(self) -> list[dict[str, Any]]:
        entries: list[dict[str, Any]] = []
        for name, kind in self.schema.items():
            entry = {"name": name, "dtype": kind.dtype, "shape": list(kind.shape)}
            entries.append({**entry, "frames": self._frames.get(name, 0)})
            if name in self._packed:
                entries[-1]["packed"] = True
        return entries

    @classmethod
    def from_json(cls, fields: list[dict[str, Any]]) -> "Layout":
        schema = {entry["name"]: Kind(entry["dtype"], tuple(entry["shape"])) for entry in fields}
        frames = {entry["name"]: entry["frames"] for entry in fields if entry["frames"]}
        return cls(schema, frames, {entry["name"] for entry in fields if entry.get("packed")})


def _schema_of(steps: Steps) -> Schema:
    """Return the dtype and shape of each field of the first steps, which must all be numbers."""
    leaves = flatten(steps.observation, "observation")
    if not leaves:
        raise ArgumentError("The observation is empty. Pass an array, or a dict of arrays.")
    leaves |= steps.other_fields()
    arrays = {name: as_array(name, value) for name, value in leaves.items()}
    reward = leaves.get("reward")
    if type(reward[0] if steps.is_batch and type(reward) is list and reward else reward) is int:
        arrays["reward"] = arrays["reward"].astype(np.float64)  # a later one may be fractional
    for name, values in arrays.items():
        if steps.is_batch:
            _check_leading_axis(name, values, (len(steps.envs),))
        else:
            arrays[name] = values[None]
    schema = schema_of(arrays)
    if texts := [name for name, kind in schema.items() if kind.dtype == TEXT]:
        raise ArgumentError(
            f"{short_repr(texts[0])} is text, but a replay buffer holds only numbers. "
            "Encode it as integers, or leave it out."
        )
    return schema
