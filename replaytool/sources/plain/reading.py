"""The working state of the reader of users' own files, which is called a `Reading`.

A reading is one sequence of steps, which may hold several episodes. `make_reading` builds it from
a file's arrays and their meanings, such as "this is the action" or "these may be done flags", which
`labels` has given them. Each array becomes a field to store, a set of flags or episode metadata, or
is left out. The later stages of `plain.reader` adjust the reading in place, for example by dropping
rows that are not steps. Only the flags and the metadata are loaded here.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

import numpy as np

from replaytool.fields import Array, is_observation
from replaytool.sources.base import Note
from replaytool.sources.containers.quoting import map_option, quoted, quoted_list, shortened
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
from replaytool.sources.plain.names import FLAGS, STEP_ROLES, Meaning, keys_with_role, role_of
from replaytool.wording import counted

_MAX_KEYS_LISTED = 12
_FLAG_DESCRIPTIONS = {"first": "episode starts", "last": "episode ends"}
_NO_MEANING = Meaning("info", is_sure=False)


class Outcome(Enum):
    """What can become of an array."""

    FIELD = auto()
    FLAGS = auto()
    METADATA = auto()
    LEFT_OUT = auto()


@dataclass
class Use:
    """What became of one array. `str()` gives the description that users see.

    Attributes:
        outcome: The kind of use.
        target: The name of a field, or the role of flags.
        reason: Why the array was left out, if it was.
        drops_last_row: Whether it is a field with one row too many, which is not stored.
        gives_boundaries: Whether episode boundaries were also taken from it.
    """

    outcome: Outcome
    target: str = ""
    reason: str = ""
    drops_last_row: bool = False
    gives_boundaries: bool = False

    def __str__(self) -> str:
        if self.outcome is Outcome.FIELD:
            text = self.target
        elif self.outcome is Outcome.FLAGS:
            text = _FLAG_DESCRIPTIONS.get(self.target, f"{self.target} flags")
        elif self.outcome is Outcome.METADATA:
            text = "metadata"
        else:
            text = f"left out ({self.reason})"
        if self.drops_last_row:
            text += " (without its last row)"
        if self.gives_boundaries:
            text += " and episode boundaries"
        return text


@dataclass
class Reading:
    """One flat stream of steps, which may hold several episodes end to end.

    Attributes:
        length: The number of steps, which is the number of actions.
        columns: The arrays to store, by field name. Observations may have extra rows.
        next_observations: The next observations, under the field names of the observations.
        flags: One bool for each step, under "done", "terminated", "truncated", "first" or "last".
        metadata: Small values that are stored with each of the episodes.
        uses: What became of each array, by its key in the file.
        notes: The notes for the conversion's summary.
        has_final_row: Marks the steps whose observation is followed by an extra row, which holds
            the episode's final observation. It is None until that has been worked out.
        next_is_unknown: Marks the steps whose next observation is missing or is not to be trusted.
        final_observations: One row for each episode, under the field names of the observations, if
            the final observations are kept apart.
        index_roles: The role of each array, other than flags, that was used to find the episodes.
        is_reordered: Whether the rows are no longer in the file's order.
    """

    length: int
    columns: dict[str, Rows] = field(default_factory=dict)
    next_observations: dict[str, Rows] = field(default_factory=dict)
    flags: dict[str, Array] = field(default_factory=dict)
    metadata: dict[str, Any] = field(default_factory=dict)
    uses: dict[str, Use] = field(default_factory=dict)
    notes: list[Note] = field(default_factory=list)
    has_final_row: Array | None = None
    next_is_unknown: Array | None = None
    final_observations: dict[str, Rows] = field(default_factory=dict)
    index_roles: dict[str, str] = field(default_factory=dict)
    is_reordered: bool = False

    @property
    def observed(self) -> dict[str, Rows]:
        """The columns that are observations."""
        return {name: rows for name, rows in self.columns.items() if is_observation(name)}

    @property
    def trail(self) -> Trail | None:
        """The observation field on which to measure jumps, if one is suitable."""
        return Trail.of(self.observed, self.next_observations)

    def marked(self, *roles: str) -> Array:
        """Return a new mask of the steps at which any of these flags is set."""
        masks = [self.flags[role] for role in roles if role in self.flags]
        result: Array = np.logical_or.reduce([np.zeros(self.length, bool), *masks])
        return result

    @property
    def ends(self) -> Array:
        """A mask of the steps at which any flag ends an episode, or the next step starts one."""
        ends = self.marked("done", "terminated", "truncated", "last")
        ends[:-1] |= self.marked("first")[1:]
        return ends

    def select_rows(self, order: Array, keeps_all_observations: bool = False) -> None:
        """Keep only the rows with these numbers, in this order."""
        for name, rows in self.columns.items():
            if not (keeps_all_observations and is_observation(name)):
                self.columns[name] = picked(rows, order)
        self.next_observations = {
            name: picked(rows, order) for name, rows in self.next_observations.items()
        }
        self.flags = {role: flags[order] for role, flags in self.flags.items()}
        if self.next_is_unknown is not None:
            self.next_is_unknown = self.next_is_unknown[order]
        self.length = len(order)

    def drop_non_steps(self, is_non_step: Array, has_final_row: Array) -> None:
        """Drop the marked rows, which are not steps.

        If the file has no next observations, every observation is kept, and `has_final_row` marks
        the steps that are followed by a final observation.
        """
        steps = np.flatnonzero(~is_non_step)
        self.select_rows(steps, keeps_all_observations=not self.next_observations)
        self.has_final_row = None if self.next_observations else has_final_row[~is_non_step]

    def note(self) -> Note:
        """Return the note that says what each key was read as. Of many keys, it lists only some."""
        by_importance = sorted(self.uses, key=lambda key: (_listing_rank(self.uses[key]), key))
        listed = sorted(by_importance[:_MAX_KEYS_LISTED])
        unlisted = by_importance[_MAX_KEYS_LISTED:]
        text = ", ".join(
            f"{shortened(key.strip())} -> {shortened(str(self.uses[key]), 120)}" for key in listed
        )
        if unlisted:
            text += f" and {len(unlisted):,} more"
            if num_left_out := sum(self.uses[key].outcome is Outcome.LEFT_OUT for key in unlisted):
                text += f" ({num_left_out:,} of them left out)"
            text += ". To see more of them, run `replaytool inspect` on the file"
        return Note(f"Keys were understood as: {text}", code="key-meanings")


def _listing_rank(use: Use) -> int:
    """Return how much a user needs to check this use. Lower ranks are listed first."""
    if use.outcome is Outcome.FLAGS or use.gives_boundaries:
        return 0
    if use.outcome is Outcome.FIELD:
        if use.target in ("observation", "next_observation", "action", "reward"):
            return 0
        return 3 if use.target.startswith("info/") else 1
    return 2 if use.outcome is Outcome.LEFT_OUT else 4


def make_reading(arrays: Mapping[str, Rows], meanings: Mapping[str, Meaning]) -> Reading:
    """Sort flat arrays into a `Reading` by their meanings."""
    arrays = _match_batch_axes(arrays, meanings)
    meanings = _without_mismatched_next(arrays, meanings)
    reading = Reading(_count_steps(arrays, meanings))

    def stage(key: str) -> int:
        """Flags are checked against the observations, and guessed flags against certain ones."""
        meaning = meanings.get(key, _NO_MEANING)
        if meaning.role not in FLAGS:
            return 0
        return 1 if meaning.is_sure else 2

    extra_fields: dict[str, str] = {}
    for key in sorted(arrays, key=stage):
        rows = arrays[key]
        role, name, is_sure = meanings.get(key, _NO_MEANING)
        if role in FLAGS and _add_flags(reading, key, role, rows, is_sure):
            continue
        if role in STEP_ROLES:
            _add_step_data(reading, key, role, name, rows)
        elif role == "final":
            reading.final_observations[name] = rows
            reading.uses[key] = Use(Outcome.FIELD, f"final_{name}")
        elif use := _use_unless_field(reading, key, rows):
            reading.uses[key] = use
        else:
            extra_fields[key] = name or f"info/{key}"
    _add_extra_fields(reading, arrays, extra_fields)
    return reading


def _add_step_data(reading: Reading, key: str, role: str, name: str, rows: Rows) -> None:
    """Add an array of observations, next observations, actions or rewards as the field `name`."""
    columns = reading.next_observations if role == "next" else reading.columns
    target = f"next_{name}" if role == "next" else name
    if name in columns:
        raise _duplicate_error(reading, key, target)
    columns[name] = squeezed(rows) if role == "reward" and gaps_of(rows) is None else rows
    reading.uses[key] = Use(Outcome.FIELD, target)


def _add_extra_fields(
    reading: Reading, arrays: Mapping[str, Rows], wanted: Mapping[str, str]
) -> None:
    """Add the other per-step arrays, each as its `wanted` field unless that name is taken."""
    # The leading space keeps the names that are already in use apart from the file's keys.
    in_use = {f" {name}": name for name in reading.columns}
    fields, renaming_notes = distinct({**in_use, **wanted})
    for key in wanted:
        reading.columns[fields[key]] = arrays[key]
        is_longer = length_of(arrays[key]) > reading.length
        reading.uses[key] = Use(Outcome.FIELD, fields[key], drops_last_row=is_longer)
    reading.notes += renaming_notes
    unused_next = [key for key in wanted if role_of(key) == "next"]
    if unused_next and not reading.next_observations:
        text = (
            f"{quoted(unused_next[0])} does not match the observations, so it was stored as an "
            "ordinary field and gives no final observations. If it or a slice of it is the next "
            "observation, pass --map next_observation=NAME"
        )
        reading.notes.append(Note(text, warning=True, code="unused-next-observation"))


def _duplicate_error(reading: Reading, key: str, target: str) -> MalformedError:
    """Return the error for a key whose field, or kind of flag, an earlier key already gave."""
    # A "not done" array also gives the "done" flags.
    earlier = next(
        other for other, use in reading.uses.items() if use.target in (target, f"not {target}")
    )
    return MalformedError(
        f"both {quoted(earlier)} and {quoted(key)} would be read as {quoted(target)}",
        f"Store one of them as an ordinary field, as in {map_option(f'info/{key}', key)}",
    )


def _match_batch_axes(
    arrays: Mapping[str, Rows], meanings: Mapping[str, Meaning]
) -> Mapping[str, Rows]:
    """Add or remove an axis of size one so that next observations have the observations' shape.

    A loop may save one of the two with the batch axis that it added for the policy.
    """
    row_shapes = {
        meanings[key].field: arrays[key].shape[1:]
        for key in keys_with_role(meanings, "observation")
    }
    result = dict(arrays)
    for key in keys_with_role(meanings, "next"):
        expected = row_shapes.get(meanings[key].field)
        if expected is None:
            continue
        actual = arrays[key].shape[1:]
        if actual == (1, *expected):
            result[key] = within_rows(arrays[key], 0)
        elif (1, *actual) == expected:
            result[key] = within_rows(arrays[key], np.newaxis)
    return result


def _without_mismatched_next(
    arrays: Mapping[str, Rows], meanings: Mapping[str, Meaning]
) -> Mapping[str, Meaning]:
    """Drop the guessed next observations, unless they match all the observations in shape."""

    def shapes(role: str) -> dict[str, tuple[int, ...]]:
        return {meanings[key].field: arrays[key].shape for key in keys_with_role(meanings, role)}

    if shapes("observation") == shapes("next"):
        return meanings
    return {
        key: meaning
        for key, meaning in meanings.items()
        if meaning.role != "next" or meaning.is_sure
    }


def _count_steps(arrays: Mapping[str, Rows], meanings: Mapping[str, Meaning]) -> int:
    """Return the number of steps, after checking that the step data is readable and consistent."""
    step_data = {key: arrays[key] for key in keys_with_role(meanings, *STEP_ROLES)}
    if all(meanings[key].role == "reward" for key in step_data):
        if not arrays:
            raise MalformedError("the file has no arrays", "Remove it from the source")
        raise MalformedError(
            "none of the file's keys is recognised as observations or actions: "
            f"{quoted_list(arrays, 12)}",
            "Name them with --map observation=NAME --map action=NAME. To see what each array "
            "holds, run `replaytool inspect` on the file",
        )
    for key, rows in step_data.items():
        _check_step_data(key, rows, meanings[key])
    # Observations are checked later, because they may have extra rows.
    per_step = [rows for key, rows in step_data.items() if meanings[key].role != "observation"]
    length = (per_step or list(step_data.values()))[0].shape[0]
    if any(rows.shape[0] != length for rows in per_step):
        raise MalformedError(
            f"the arrays disagree about the number of steps: {lengths_text(step_data)}",
            "Give the actions, rewards and next observations one row for each step, or choose "
            "other arrays with --map",
        )
    if not length:
        raise MalformedError(
            f"the file has no steps, because its arrays are empty: {lengths_text(step_data)}",
            "Remove the file from the source, or choose other arrays with --map",
        )
    return length


def _check_step_data(key: str, rows: Rows, meaning: Meaning) -> None:
    """Raise an error if an array cannot be used as observations, actions or rewards."""
    if problem := problem_of(rows):
        cause = f"{quoted(key)} holds {problem}"
        remedy = "Fix it so that every step has a value of the same type and shape"
    elif not rows.shape:
        cause = f"{quoted(key)} holds a single value"
        # A wrong `--time-axis 1` takes each row for an episode, which leaves it one reward.
        remedy = (
            "If you passed --time-axis 1, check that the arrays are (episode, time, ...). "
            "Otherwise give it one row for each step"
        )
    elif meaning.role == "reward" and rows.dtype.kind in "USO":
        raise MalformedError(
            f"{quoted(key)} holds text, but rewards must be numbers",
            "Replace the text with numbers, or choose another array with --map reward=NAME",
        )
    else:
        return
    if meaning.field == "observation":
        target = "next_observation" if meaning.role == "next" else "observation"
        raise MalformedError(cause, f"{remedy}, or choose another array with --map {target}=NAME")
    raise set_aside(key, cause, remedy)


def _use_unless_field(reading: Reading, key: str, rows: Rows) -> Use | None:
    """Return the use of an array that has no role, or None if it can be stored as a field.

    A small array that does not have a row for each step is added to the reading's metadata.
    """
    if problem := problem_of(rows):
        return Use(Outcome.LEFT_OUT, reason=problem)
    if length_of(rows) in (reading.length, reading.length + 1) and 0 not in rows.shape:
        if gaps_of(rows) is not None and is_numeric(rows):
            return Use(Outcome.LEFT_OUT, reason="some steps have no value")
        return None
    if size_of(rows) > MAX_METADATA_VALUES or rows.dtype.kind not in "biufUSO":
        return Use(Outcome.LEFT_OUT, reason="it does not have one row for each step")
    values = whole(rows)
    if values.dtype.hasobject:  # h5py gives text as an array of `bytes` objects
        if all(isinstance(value, bytes) for value in values.flat):
            values = np.char.decode(values.astype(bytes), errors="replace")
        elif not all(isinstance(value, str) for value in values.flat):
            return Use(Outcome.LEFT_OUT, reason="Python objects")
    reading.metadata[key] = values.tolist()
    return Use(Outcome.METADATA)


def _add_flags(reading: Reading, key: str, role: str, rows: Rows, is_sure: bool) -> bool:
    """Add an array to the reading's flags if it really holds flags, and return whether it does.

    If the name `is_sure`, invalid flags are an error. A single value applies to the last step.
    """
    length = reading.length
    size = size_of(rows)
    if role == "first" and 1 < size == length_of(rows) < length and rows.dtype.kind in "iu":
        return False  # these are the numbers of the rows where episodes start
    kind = role.removeprefix("not ")
    try:
        flags = _load_flags(key, rows, length)
        if kind in reading.flags:
            raise _duplicate_error(reading, key, kind)
    except MalformedError:
        if is_sure:
            raise
        return False
    is_inverted = kind != role
    if is_inverted:
        flags = ~flags
    if not is_sure:
        if role in ("done", "terminated") and _looks_inverted(reading, flags):
            flags = ~flags
            is_inverted = True
        if size < length:
            return False
        if not _are_credible(reading, kind, flags, is_inverted):
            if role in ("done", "terminated") and not reading.flags.keys() & {"done", "terminated"}:
                reading.notes.append(_unused_flags_note(key))
            return False
    reading.flags[kind] = np.pad(flags, (length - size, 0))
    reading.uses[key] = Use(Outcome.FLAGS, f"not {kind}" if is_inverted else kind)
    return True


def _unused_flags_note(key: str) -> Note:
    text = (
        f"{quoted(key)} is named like done flags, but the data does not confirm that, so it ends "
        f"no episode. If it should, pass {map_option('done', key)}, or "
        f"{map_option('done', f'~{key}')} if it holds 1 - done"
    )
    return Note(text, warning=True, code="unused-flags")


def _load_flags(key: str, rows: Rows, length: int) -> Array:
    """Return an array as a vector of bools. It must be one 0 or 1, or one for each step."""
    size = size_of(rows)
    remedy = "Give it one bool for each step"
    if problem := problem_of(rows):
        raise set_aside(key, f"{quoted(key)} holds {problem}", remedy)
    if size != 1 and length_of(rows) != length:
        cause = (
            f"{quoted(key)} has {counted(length_of(rows), 'row')}, but the file has "
            f"{counted(length, 'step')}"
        )
        raise set_aside(key, cause, remedy)
    if size not in (1, length) or not is_numeric(rows):
        cause = (
            f"{quoted(key)} has the dtype {shortened(str(rows.dtype))} and the shape {rows.shape}, "
            "so it is not one flag for each step"
        )
        if size > length and is_numeric(rows):
            remedy += ", or pass --time-axis 0 or 1 if all the arrays have two leading axes"
        raise set_aside(key, cause, remedy)
    blocks = []
    for values in pieces(rows) if rows.shape else [whole(rows)]:
        if values.dtype != bool:
            invalid = values[(values != 0) & (values != 1)]
            if len(invalid):
                value = "NaN" if np.isnan(invalid[0]) else invalid[0]
                cause = f"{quoted(key)} contains {value}, but a flag must be 0 or 1"
                raise set_aside(key, cause, "Fix that value")
        blocks.append(values.reshape(-1) != 0)
    return np.concatenate(blocks)


def _looks_inverted(reading: Reading, flags: Array) -> bool:
    """Return whether an array with a name such as `terminal_memory` really holds `1 - done`."""
    is_mostly_set = flags[:-1].sum() / len(flags) > 0.5 and not flags.all()
    if not is_mostly_set or not reading.next_observations:
        return False
    trail = reading.trail
    return trail is not None and trail.jumps_at(~flags)


def _are_credible(reading: Reading, kind: str, flags: Array, is_inverted: bool) -> bool:
    """Return whether to believe an array whose name only hints at flags.

    It may instead be a mask of the valid rows, or mark some other event. So it must not come in
    long runs. If it is inverted, or other flags end episodes, the observations must jump at it too.
    """
    comes_in_runs = (flags[1:] & flags[:-1]).sum() > flags.sum() / 2
    if comes_in_runs and (is_inverted or flags.mean() > 0.25):
        return False
    trail = reading.trail
    if trail is None or not (is_inverted or reading.ends.any()):
        return True
    ends = np.roll(flags, -1) if kind == "first" else flags
    return trail.jumps_at(ends & ~reading.ends)
