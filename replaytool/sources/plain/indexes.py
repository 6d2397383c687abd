"""Finding episode boundaries in ids, counters, offsets and lengths, here called indexes.

Each of these indexes describes two episodes, of three steps and of two:

    ids      [7, 7, 7, 8, 8]        starts   [0, 3]
    counter  [0, 1, 2, 0, 1]        stops    [3, 5] or [2, 4]
    marks    [0, 0, 1, 0, 1]        lengths  [3, 2]

`mark_boundaries` turns them into a reading's "first" flags. Ids may also show that the rows of
several episodes or environments are interleaved, and the rows are then put in order.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from replaytool.fields import Array
from replaytool.sources.base import Note
from replaytool.sources.containers.quoting import map_option, quoted
from replaytool.sources.decoders.rows import Rows, length_of
from replaytool.sources.decoders.views import gaps_of, is_numeric, problem_of, size_of, whole
from replaytool.sources.errors import MalformedError
from replaytool.sources.plain.names import INDEXES, Meaning, is_exact
from replaytool.sources.plain.reading import Outcome, Reading
from replaytool.wording import counted


class _Index(NamedTuple):
    role: str
    values: Array


def mark_boundaries(
    reading: Reading, arrays: Mapping[str, Rows], meanings: Mapping[str, Meaning]
) -> None:
    """Put interleaved rows in order, and flag the episode starts of each index that is usable."""
    indexes = {}
    for key, meaning in meanings.items():
        if meaning.role in (*INDEXES, "first") and reading.uses[key].outcome is not Outcome.FLAGS:
            values = _index_values(key, arrays[key], meaning)
            if values is not None:
                indexes[key] = _Index(meaning.role, values)
    per_step = {key: index for key, index in indexes.items() if len(index.values) == reading.length}
    trusted = {key for key in indexes if meanings[key].is_sure or is_exact(key)}
    if reordering := _find_reordering(reading, per_step, trusted):
        id_key, order = reordering
        reading.select_rows(order)
        indexes |= {key: _Index(role, values[order]) for key, (role, values) in per_step.items()}
        trusted.add(id_key)
        reading.notes.append(_reordered_note(id_key))
    flagged_ends = reading.ends
    for key, (role, values) in indexes.items():
        starts = _later_starts(role, values, reading.length)
        if starts is None and meanings[key].is_sure:
            raise MalformedError(
                f"{quoted(key)} has {counted(len(values), 'row')}, which cannot be matched to the "
                f"file's {counted(reading.length, 'step')} to find the episodes",
                "Choose an array that has one id for each step with --map episode=NAME",
            )
        if starts is None or not len(starts):
            continue
        is_only_a_hint = key not in trusted and role in ("ids", "counter")
        if not is_only_a_hint or _may_be_boundaries(reading, starts, flagged_ends):
            reading.flags.setdefault("first", np.zeros(reading.length, bool))[starts] = True
            reading.uses[key].gives_boundaries = True


def _reordered_note(key: str) -> Note:
    rest = (
        f"interleaved rows, which were put in order by {quoted(key)}. If that is not the id of an "
        f"episode or an environment, pass {map_option(f'info/{key}', key)}"
    )
    return Note.counted("reordered-rows", 1, f"file has {rest}", f"files have {rest}", warning=True)


def _index_values(key: str, rows: Rows, meaning: Meaning) -> Array | None:
    """Return an index as a vector, or None if the array cannot be one.

    Ids that have several columns, as with `--map episode=seed,run`, become one number for each row.
    """
    is_complete = not problem_of(rows) and gaps_of(rows) is None and length_of(rows) > 0
    if meaning.is_sure and meaning.role == "ids":
        if not is_complete:
            raise MalformedError(
                f"{quoted(key)} does not have an episode id for every step",
                "Fill in the missing ids, or choose another array with --map episode=NAME",
            )
        if size_of(rows) > length_of(rows):
            return np.unique(whole(rows), axis=0, return_inverse=True)[1].reshape(-1)
    has_usable_dtype = is_numeric(rows) or meaning.role == "ids"
    if is_complete and has_usable_dtype and length_of(rows) == size_of(rows):
        return whole(rows).reshape(-1)
    return None


def _may_be_boundaries(reading: Reading, starts: Array, flagged_ends: Array) -> bool:
    """Return whether to believe the starts from an array whose name only hints at an index.

    If flags already mark some ends, the observations must jump at the ends that this would add.
    """
    if 2 * len(starts) >= reading.length:
        return False
    if not flagged_ends.any():
        return True
    new_ends = np.zeros(reading.length, bool)
    new_ends[starts - 1] = ~flagged_ends[starts - 1]
    trail = reading.trail
    return trail is not None and trail.jumps_at(new_ends)


def take_turns(ids: Array) -> bool:
    """Return whether the ids alternate, as in 0, 1, 0, 1. Long runs that reuse an id do not."""
    return _has_recurring_id(ids) and bool(2 * _count_changes(ids) >= len(ids) - 1)


def _has_recurring_id(ids: Array) -> bool:
    """Return whether some id comes back after a different one."""
    return _count_changes(ids) >= len(np.unique(ids))


def _count_changes(ids: Array) -> int:
    return int(np.count_nonzero(ids[1:] != ids[:-1]))


def _find_reordering(
    reading: Reading, indexes: Mapping[str, _Index], trusted: set[str]
) -> tuple[str, Array] | None:
    """Return the key of the ids by which to sort the rows, and the new order, or None.

    Of the ids that recur, those are chosen that make the observations smoothest. They must make
    them clearly smoother than before, unless they are `trusted` and alternate.
    """
    if any(length_of(rows) != reading.length for rows in reading.observed.values()):
        return None
    counter = next((values for role, values in indexes.values() if role == "counter"), None)
    recurring = {
        key: values
        for key, (role, values) in indexes.items()
        if role == "ids" and _has_recurring_id(values)
    }
    if not recurring:
        return None
    alternating = {key for key in trusted & recurring.keys() if take_turns(recurring[key])}
    orders = {key: _order_by_ids(ids, counter) for key, ids in recurring.items()}
    trail = reading.trail
    if trail is None:
        return next(((key, order) for key, order in orders.items() if key in alternating), None)
    roughness = {key: trail.step_distances(order).mean() for key, order in orders.items()}
    best = min(roughness, key=lambda key: roughness[key])
    is_smoother = roughness[best] / (trail.step_distances().mean() or 1) < 0.8
    if not reading.ends.all() and (is_smoother or best in alternating):
        return best, orders[best]
    return None


def _order_by_ids(ids: Array, counter: Array | None) -> Array:
    """Return the order that groups the rows by id, with the ids in order of first appearance.

    The rows of each id are sorted by the step counter, if that tells them all apart.
    """
    _, first_rows, numbers = np.unique(ids, return_index=True, return_inverse=True)
    if counter is not None:
        order = np.lexsort((counter, first_rows[numbers]))
        if ((np.diff(numbers[order]) != 0) | (np.diff(counter[order]) != 0)).all():
            return order
    return np.argsort(first_rows[numbers], kind="stable")


def _later_starts(role: str, values: Array, length: int) -> Array | None:
    """Return the first row of each episode but the first, or None if the index does not match.

    An index matches if it divides exactly `length` steps into episodes that are not empty.
    """
    if role in ("ids", "marks", "counter"):
        stops = np.r_[np.flatnonzero(_is_last_step(role, values)) + 1, len(values)]
    elif values.dtype.kind not in "iuf" or not np.isfinite(values).all():
        return None
    elif role in ("starts", "first"):
        if values[0] != 0:
            return None
        # Offsets may or may not end with the total number of steps.
        stops = values[1:] if values[-1] == length else np.r_[values[1:], [length]]
    elif role == "stops" and values[-1] == length - 1:
        stops = values + 1  # these are the last rows, and not the rows after them
    elif role == "lengths":
        stops = np.cumsum(values)
    else:
        stops = values
    stops = stops.astype(np.int64)
    matches = stops[-1:].tolist() == [length] and (np.diff(stops, prepend=0) > 0).all()
    return stops[:-1] if matches else None


def _is_last_step(role: str, values: Array) -> Array:
    """Return, for every row but the last, whether this per-step index ends an episode there."""
    if role == "marks":
        return values[:-1]
    if role == "ids":
        return np.asarray(values[1:] != values[:-1])
    # A step counter goes up by one, and always starts again from the same 0 or 1.
    is_last: Array = np.diff(values.astype(float)) != 1
    is_counter = (values[1:][is_last] == values.min()).all() and values.min() in (0, 1)
    if is_counter and 2 * is_last.sum() < len(values):
        return is_last
    return np.zeros_like(is_last)
