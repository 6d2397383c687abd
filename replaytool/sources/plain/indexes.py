"""Borders that are given as ids, lengths, offsets or a step counter, and not as flags."""

from collections.abc import Mapping

import numpy as np

from replaytool.fields import Array
from replaytool.sources.base import Note
from replaytool.sources.blame import MalformedError
from replaytool.sources.decoders.rows import Rows, length_of
from replaytool.sources.decoders.views import gaps_of, is_numeric, problem_of, size_of, whole
from replaytool.sources.plain.names import INDEXES, Meaning
from replaytool.sources.plain.reading import Reading


def mark_borders(
    reading: Reading, arrays: Mapping[str, Rows], meanings: Mapping[str, Meaning]
) -> None:
    """Add the starts of each index that fits the steps, and put tangled rows in order."""
    indexes = {
        key: (meaning.role, whole(rows).reshape(-1))
        for key, meaning in meanings.items()
        if meaning.role in (*INDEXES, "first") and not reading.account[key].endswith("starts")
        if 0 < length_of(rows := arrays[key]) == size_of(rows) and not problem_of(rows)
        if gaps_of(rows) is None and (is_numeric(rows) or meaning.role == "ids")
    }
    per_step = {key: each for key, each in indexes.items() if len(each[1]) == reading.length}
    if (order := _untangled(reading, per_step)) is not None:
        reading.keep(order)
        indexes |= {key: (role, values[order]) for key, (role, values) in per_step.items()}
    for key, (role, values) in indexes.items():
        starts = _later_starts(role, values, reading.length)
        if starts is None and meanings[key].is_sure:
            cause = f"{key!r} has {len(values)} rows that do not fit its {reading.length} steps"
            raise MalformedError(cause, "Choose another with --map")
        if starts is not None and len(starts):
            reading.flags.setdefault("first", np.zeros(reading.length, bool))[starts] = True
            reading.account[key] += " and episode borders"


def take_turns(ids: Array) -> bool:
    """Whether the rows of these episodes alternate. A few long runs only use an id again."""
    ends = np.flatnonzero(ids[1:] != ids[:-1])
    count = len(np.unique(ids))
    return len(ends) >= count and (len(ends) + 1 >= 2 * count or bool((np.diff(ends) == 1).any()))


def _untangled(reading: Reading, indexes: Mapping[str, tuple[str, Array]]) -> Array | None:
    """The order of the rows, where those of several episodes take turns, or are shuffled."""
    ids = next(((k, v) for k, (role, v) in indexes.items() if role == "ids"), None)
    counter = next((v for role, v in indexes.values() if role == "counter"), None)
    if ids is None or any(length_of(rows) != reading.length for rows in reading.observed.values()):
        return None
    key, values = ids
    _, firsts, numbers = np.unique(values, return_index=True, return_inverse=True)
    ends = np.flatnonzero(values[1:] != values[:-1])
    order = np.argsort(firsts[numbers], kind="stable")
    if counter is not None:
        by_count = np.lexsort((counter, firsts[numbers]))
        is_unique = ((np.diff(numbers[by_count]) != 0) | (np.diff(counter[by_count]) != 0)).all()
        if is_unique:
            order = by_count
        elif (counter[ends + 1] == counter.min()).all():
            return None  # a later run uses the same ids again
    elif reading.last[ends].all() or not take_turns(values):
        return None
    if (np.diff(order) == 1).all():
        return None
    reading.notes.append(Note(f"Files whose rows were put in order by {key!r}", 1))
    return order


def _later_starts(role: str, values: Array, length: int) -> Array | None:
    """The rows after the first where an episode starts, if this index fits the steps."""
    if role in ("ids", "marks", "counter"):
        if role == "counter":  # it must count up, and start again from one place
            last = np.diff(values.astype(float)) != 1
            is_count = (values[1:][last] == values.min()).all() and values.min() in (0, 1)
            last &= is_count and 2 * last.sum() < len(values)
        else:
            last = values[1:] != values[:-1] if role == "ids" else values[:-1]
        stops = np.r_[np.flatnonzero(last) + 1, len(values)]
    elif values.dtype.kind not in "iuf" or not np.isfinite(values).all():
        return None
    elif role in ("starts", "first"):
        stops = (
            np.r_[values[1:], [length] * int(values[-1] != length)] if not values[0] else values[:0]
        )
    elif role == "stops" and values[-1] == length - 1:
        stops = values + 1  # the last rows, and not those after them
    else:
        stops = np.cumsum(values) if role == "lengths" else values
    stops = stops.astype(np.int64)
    fits = stops[-1:].tolist() == [length] and (np.diff(stops, prepend=0) > 0).all()
    return stops[:-1] if fits else None
