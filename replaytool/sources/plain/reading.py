"""One stream of steps: its arrays sorted into fields, flags and metadata."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from replaytool.fields import Array, is_observation
from replaytool.sources.base import Note
from replaytool.sources.decoders.rows import Rows, length_of, lengths_text, pieces, squeezed
from replaytool.sources.decoders.views import (
    gaps_of,
    is_numeric,
    picked,
    problem_of,
    size_of,
    whole,
    within_rows,
)
from replaytool.sources.errors import MalformedError, set_aside
from replaytool.sources.naming import MAX_METADATA_VALUES, distinct
from replaytool.sources.plain.evidence import Trail
from replaytool.sources.plain.names import FLAGS, STEP_ROLES, Meaning, role_of


@dataclass
class Reading:
    """`length` counts the actions. `account` says what became of each array.

    `spare` marks the steps whose observation is followed by a final one, in a row of its own.
    `unknown` marks those whose next observation is not known.
    """

    length: int
    columns: dict[str, Rows] = field(default_factory=dict)
    successors: dict[str, Rows] = field(default_factory=dict)
    flags: dict[str, Array] = field(default_factory=dict)
    metadata: dict[str, Any] = field(default_factory=dict)
    account: dict[str, str] = field(default_factory=dict)
    notes: list[Note] = field(default_factory=list)
    spare: Array | None = None
    unknown: Array | None = None

    @property
    def observed(self) -> dict[str, Rows]:
        return {name: rows for name, rows in self.columns.items() if is_observation(name)}

    @property
    def trail(self) -> Trail | None:
        return Trail.of(self.observed, self.successors)

    def marked(self, *roles: str) -> Array:
        marks = [self.flags[role] for role in roles if role in self.flags]
        result: Array = np.logical_or.reduce([np.zeros(self.length, bool), *marks])
        return result

    @property
    def last(self) -> Array:
        """Where anything says that an episode ends."""
        ends = self.marked("done", "terminated", "truncated", "last")
        ends[:-1] |= self.marked("first")[1:]
        return ends

    def keep(self, order: Array, but_observations: bool = False) -> None:
        """Keep only these steps."""
        for name, rows in self.columns.items():
            if not (but_observations and is_observation(name)):
                self.columns[name] = picked(rows, order)
        self.successors = {name: picked(rows, order) for name, rows in self.successors.items()}
        self.flags = {role: marks[order] for role, marks in self.flags.items()}
        self.unknown = None if self.unknown is None else self.unknown[order]
        self.length = len(order)

    def drop_idle(self, idle: Array, spare: Array) -> None:
        """Drop the rows that are no steps. Without next observations, theirs stay as final ones."""
        self.keep(np.flatnonzero(~idle), but_observations=not self.successors)
        self.spare = None if self.successors else spare[~idle]

    def note(self) -> Note:
        pairs = ", ".join(f"{key.strip()} -> {to}" for key, to in sorted(self.account.items()))
        return Note(f"Keys were understood as: {pairs}")


def sort_out(arrays: Mapping[str, Rows], meanings: Mapping[str, Meaning]) -> Reading:
    arrays = _in_the_observations_shape(arrays, meanings)
    meanings = _with_whole_successors(arrays, meanings)
    reading = Reading(_length(arrays, meanings))
    wanted: dict[str, str] = {}
    other = Meaning("info", is_sure=False)

    def turn(key: str) -> int:
        """Flags are held against the observations, and doubtful ones against the others."""
        meaning = meanings.get(key, other)
        return (meaning.role in FLAGS) * (2 - meaning.is_sure)

    for key, rows in sorted(arrays.items(), key=lambda pair: turn(pair[0])):
        role, name, is_sure = meanings.get(key, other)
        if role in FLAGS and _flag(reading, key, role, rows, is_sure):
            continue
        if role in STEP_ROLES:
            target = reading.successors if role == "next" else reading.columns
            if name in target:
                raise _twice(key)
            target[name] = squeezed(rows) if role == "reward" and gaps_of(rows) is None else rows
            reading.account[key] = f"next_{name}" if role == "next" else name
        elif fate := _fate_of_other(reading, key, rows):
            reading.account[key] = fate
        else:
            wanted[key] = name or f"info/{key}"
    names, renamed = distinct({f" {name}": name for name in reading.columns} | wanted)
    for key in wanted:
        is_longer = length_of(arrays[key]) > reading.length
        reading.columns[names[key]] = arrays[key]
        reading.account[key] = names[key] + " (without its last row)" * is_longer
    reading.notes += renamed
    if not reading.successors and (unused := [k for k in wanted if role_of(k) == "next"]):
        text = f"{unused[0]!r} does not fit the observation, so it gives no final observations. "
        reading.notes.append(
            Note(f"{text}Choose its part with --map next_observation=", warning=True)
        )
    return reading


def _twice(key: str) -> MalformedError:
    cause = f"{key!r} repeats the meaning of another key"
    return MalformedError(cause, "Keep one of them, or choose one with --map")


def _in_the_observations_shape(
    arrays: Mapping[str, Rows], meanings: Mapping[str, Meaning]
) -> Mapping[str, Rows]:
    """A loop may save one of the two with an axis for a batch of one."""
    shapes = {m.field: arrays[k].shape[1:] for k, m in meanings.items() if m.role == "observation"}
    result = dict(arrays)
    for key, meaning in meanings.items():
        if meaning.role == "next" and (usual := shapes.get(meaning.field)) is not None:
            own = arrays[key].shape[1:]
            if own == (1, *usual) or (1, *own) == usual:
                result[key] = within_rows(arrays[key], 0 if len(own) > len(usual) else None)
    return result


def _with_whole_successors(
    arrays: Mapping[str, Rows], meanings: Mapping[str, Meaning]
) -> Mapping[str, Meaning]:
    """A name that only hints at a next observation needs the shapes of all the observations."""
    seen, following = (
        {each.field: arrays[key].shape for key, each in meanings.items() if each.role == role}
        for role in ("observation", "next")
    )
    if seen == following:
        return meanings
    return {key: each for key, each in meanings.items() if each.role != "next" or each.is_sure}


def _length(arrays: Mapping[str, Rows], meanings: Mapping[str, Meaning]) -> int:
    essential = {key: arrays[key] for key, each in meanings.items() if each.role in STEP_ROLES}
    if all(meanings[key].role == "reward" for key in essential):
        cause = f"has no key for observations or actions, only {', '.join(arrays) or 'nothing'}"
        raise MalformedError(cause, "Say which they are with --map; `replaytool inspect` helps")
    for key, rows in essential.items():
        if problem := problem_of(rows) or (
            "" if rows.shape else "one value, not one for each step"
        ):
            cause = f"{key!r} holds {problem}"
            if meanings[key].field == "observation":
                raise MalformedError(cause, "Mend that")
            raise set_aside(key, cause, "Mend that")
        if meanings[key].role == "reward" and rows.dtype.kind in "US":
            raise MalformedError(f"{key!r} holds text, not numbers", "Save it again as numbers")
    counted = [rows for key, rows in essential.items() if meanings[key].role != "observation"]
    length = (counted or list(essential.values()))[0].shape[0]
    if not length or any(rows.shape[0] != length for rows in counted):
        cause = f"needs one action and reward for each step, but {lengths_text(essential)}"
        raise MalformedError(cause, "Save it again, or choose others with --map")
    return length


def _fate_of_other(reading: Reading, key: str, rows: Rows) -> str | None:
    """What becomes of an array with no role, unless it is to be a field."""
    if problem := problem_of(rows):
        return f"left out ({problem})"
    if length_of(rows) in (reading.length, reading.length + 1) and 0 not in rows.shape:
        return None if gaps_of(rows) is None or not is_numeric(rows) else "left out (it has gaps)"
    if size_of(rows) > MAX_METADATA_VALUES or rows.dtype.kind not in "biufUSO":
        return "left out (not one row a step)"
    values = whole(rows)
    if values.dtype.hasobject:  # HDF5's text
        if not all(isinstance(value, bytes) for value in values.flat):
            return "left out (objects)"
        values = np.char.decode(values.astype(bytes), errors="replace")
    reading.metadata[key] = values.tolist()
    return "metadata"


def _flag(reading: Reading, key: str, role: str, rows: Rows, is_sure: bool) -> bool:
    """Take the flags, if that is what they are. A single value speaks for the last step."""
    length, size, meaning = reading.length, size_of(rows), role.removeprefix("not ")
    if role == "first" and 1 < size == length_of(rows) < length and rows.dtype.kind in "iu":
        return False  # the rows where episodes start
    try:
        if problem := problem_of(rows):
            raise set_aside(key, f"{key!r} holds {problem}", "Mend that")
        if size != 1 and length_of(rows) != length:
            cause = f"{key!r} has {length_of(rows)} rows for {length} steps"
            raise set_aside(key, cause, "Save it again")
        if size not in (1, length) or not is_numeric(rows):
            cause = f"{key!r} is {rows.dtype} of shape {rows.shape}, not one flag for each step"
            raise set_aside(key, cause, "Save bools" + ", or pass --time-axis" * (size > length))
        marks = _marks(key, rows) ^ (meaning != role)
        if meaning in reading.flags:
            raise _twice(key)
    except MalformedError:
        if is_sure:
            raise
        return False
    if not is_sure:
        is_mostly_set = (
            role in ("done", "terminated") and marks[:-1].sum() / size > 0.5 and not marks.all()
        )
        if (
            is_mostly_set
            and reading.successors
            and (trail := reading.trail)
            and trail.jumps_at(~marks)
        ):
            marks, role = ~marks, f"not {role}"  # some keep `1 - done` under such a name
        if size < length or not _is_credible(reading, role, marks):
            return False
    reading.flags[meaning] = np.pad(marks, (length - size, 0))
    words = {"first": "episode starts", "last": "episode ends"}
    reading.account[key] = words.get(role, f"{role} flags")
    return True


def _is_credible(reading: Reading, role: str, marks: Array) -> bool:
    """For a name that only hints at flags. It may be a mask of valid rows, or any other event."""
    is_inverted = role.startswith("not ")
    if (marks[1:] & marks[:-1]).sum() > marks.sum() / 2 and (is_inverted or marks.mean() > 0.25):
        return False
    if (trail := reading.trail) is None or not (is_inverted or reading.last.any()):
        return True
    return trail.jumps_at((np.roll(marks, -1) if role == "first" else marks) & ~reading.last)


def _marks(key: str, rows: Rows) -> Array:
    marks = []
    for values in pieces(rows) if rows.shape else [whole(rows)]:
        if values.dtype != bool and len(odd := values[(values != 0) & (values != 1)]):
            told = "NaN" if np.isnan(odd[0]) else odd[0]
            raise set_aside(key, f"in {key!r}, a flag is {told}, not 0 or 1", "Mend it")
        marks.append(values.reshape(-1) != 0)
    return np.concatenate(marks)
