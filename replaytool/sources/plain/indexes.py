"""Borders that are given as ids, lengths, offsets or a step counter, and not as flags."""

from collections.abc import Mapping

import numpy as np

from replaytool.fields import Array
from replaytool.sources.base import Note
from replaytool.sources.decoders.rows import Rows, length_of
from replaytool.sources.decoders.views import gaps_of, is_numeric, problem_of, size_of, whole
from replaytool.sources.errors import MalformedError
from replaytool.sources.plain.names import INDEXES, Meaning, is_exact
from replaytool.sources.plain.reading import Reading


def mark_borders(
    reading: Reading, arrays: Mapping[str, Rows], meanings: Mapping[str, Meaning]
) -> None:
    """Add the starts of each index that fits the steps, and put tangled rows in order."""
    indexes = {
        key: (meaning.role, values)
        for key, meaning in meanings.items()
        if meaning.role in (*INDEXES, "first") and not reading.account[key].endswith("starts")
        if (values := _values(key, arrays[key], meaning)) is not None
    }
    per_step = {key: each for key, each in indexes.items() if len(each[1]) == reading.length}
    trusted = {key for key in indexes if meanings[key].is_sure or is_exact(key)}
    if tangle := _untangled(reading, per_step, trusted):
        key, order = tangle
        reading.keep(order)
        indexes |= {key: (role, values[order]) for key, (role, values) in per_step.items()}
        trusted.add(key)
        text = f"Files whose rows were put in order by {key!r}. If it names no episode or "
        reading.notes.append(Note(f"{text}environment, pass --map info/{key}={key}", 1, True))
    flagged = reading.last
    for key, (role, values) in indexes.items():
        starts = _later_starts(role, values, reading.length)
        if starts is None and meanings[key].is_sure:
            cause = f"{key!r} has {len(values)} rows that do not fit its {reading.length} steps"
            raise MalformedError(cause, "Choose another with --map")
        if starts is None or not len(starts):
            continue
        if (
            key in trusted
            or role not in ("ids", "counter")
            or _may_be_borders(reading, starts, flagged)
        ):
            reading.flags.setdefault("first", np.zeros(reading.length, bool))[starts] = True
            reading.account[key] += " and episode borders"


def _values(key: str, rows: Rows, meaning: Meaning) -> Array | None:
    """Ids of several columns, which only `--map` gives, become one."""
    is_whole = not problem_of(rows) and gaps_of(rows) is None and length_of(rows) > 0
    if meaning.is_sure and meaning.role == "ids":
        if not is_whole:
            raise MalformedError(f"{key!r} lacks an id for some steps", "Fill them in")
        if size_of(rows) > length_of(rows):
            return np.unique(whole(rows), axis=0, return_inverse=True)[1].reshape(-1)
    is_usable = is_numeric(rows) or meaning.role == "ids"
    return (
        whole(rows).reshape(-1)
        if is_whole and is_usable and length_of(rows) == size_of(rows)
        else None
    )


def _may_be_borders(reading: Reading, starts: Array, flagged: Array) -> bool:
    """For a name that only hints at ids. Beside flags, the observations must agree."""
    if 2 * len(starts) >= reading.length:
        return False
    (unflagged := np.zeros(reading.length, bool))[starts - 1] = ~flagged[starts - 1]
    return not flagged.any() or ((trail := reading.trail) is not None and trail.jumps_at(unflagged))


def take_turns(ids: Array) -> bool:
    """Whether the rows of these episodes alternate. Long runs only use an id again."""
    return _recur(ids) and bool(2 * np.count_nonzero(ids[1:] != ids[:-1]) >= len(ids) - 1)


def _recur(ids: Array) -> bool:
    return bool(np.count_nonzero(ids[1:] != ids[:-1]) >= len(np.unique(ids)))


def _untangled(
    reading: Reading, indexes: Mapping[str, tuple[str, Array]], trusted: set[str]
) -> tuple[str, Array] | None:
    """The ids that take turns or are shuffled, and the order by which the steps follow best."""
    if any(length_of(rows) != reading.length for rows in reading.observed.values()):
        return None
    counter = next((values for role, values in indexes.values() if role == "counter"), None)
    tangled = {k: v for k, (role, v) in indexes.items() if role == "ids" and _recur(v)}
    trusted = {key for key in trusted & tangled.keys() if take_turns(tangled[key])}
    orders = {key: _order(ids, counter) for key, ids in tangled.items()}
    if not orders or (trail := reading.trail) is None:
        return next(((key, order) for key, order in orders.items() if key in trusted), None)
    key = min(orders, key=lambda each: trail.gaps(orders[each]).mean())
    gain = trail.gaps(orders[key]).mean() / (trail.gaps().mean() or 1)
    are_steps = not reading.last.all()
    return (key, orders[key]) if are_steps and (gain < 0.8 or key in trusted) else None


def _order(ids: Array, counter: Array | None) -> Array:
    """By first appearance, and within each by the counter, if that tells its rows apart."""
    _, firsts, numbers = np.unique(ids, return_index=True, return_inverse=True)
    if counter is not None:
        order = np.lexsort((counter, firsts[numbers]))
        if ((np.diff(numbers[order]) != 0) | (np.diff(counter[order]) != 0)).all():
            return order
    return np.argsort(firsts[numbers], kind="stable")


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
