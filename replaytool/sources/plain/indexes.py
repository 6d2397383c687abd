"""Finding episode boundaries in ids, counters, offsets and lengths, here called indexes.

Each of these indexes describes two episodes, of three steps and of two:

    ids      [7, 7, 7, 8, 8]        starts   [0, 3]
    counter  [0, 1, 2, 0, 1]        stops    [3, 5] or [2, 4]
    marks    [0, 0, 1, 0, 1]        lengths  [3, 2]

`Indexes` turns them into a reading's "first" flags. Ids may also show that the rows of several
episodes or environments are interleaved, and a counter that they are reversed. The rows are then
put in order.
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
from replaytool.sources.plain.evidence import continuity
from replaytool.sources.plain.names import INDEXES, Meaning, is_exact
from replaytool.sources.plain.reading import Outcome, Reading
from replaytool.sources.plain.rings import named_by_rule
from replaytool.sources.recipe import RowRules
from replaytool.wording import counted


class _Index(NamedTuple):
    role: str
    values: Array


class Indexes:
    """The indexes of one reading, with which its rows are put in order and its episodes found."""

    def __init__(
        self, reading: Reading, arrays: Mapping[str, Rows], meanings: Mapping[str, Meaning]
    ) -> None:
        self._reading = reading
        self._arrays = arrays
        self._meanings = meanings
        self._indexes = {}
        for key, meaning in meanings.items():
            is_flags = reading.uses[key].outcome is Outcome.FLAGS
            is_per_step = length_of(arrays[key]) == reading.length
            is_stated = meaning.is_sure and meaning.role == "starts"
            if is_flags or (meaning.role in ("starts", "first") and is_per_step and not is_stated):
                continue
            if meaning.role in (*INDEXES, "first"):
                values = _index_values(key, arrays[key], meaning)
                if values is not None:
                    self._indexes[key] = _Index(meaning.role, values)
        self._trusted = {key for key in self._indexes if meanings[key].is_sure or is_exact(key)}

    @property
    def _per_step(self) -> dict[str, _Index]:
        length = self._reading.length
        return {key: index for key, index in self._indexes.items() if len(index.values) == length}

    def infer_order(self, rules: RowRules) -> RowRules:
        """Return the rules, with any order of the rows that the ids or a step counter show."""
        reading = self._reading
        per_step = self._per_step
        if not per_step or not _has_only_step_rows(reading):
            return rules
        counter = next((key for key, index in per_step.items() if index.role == "counter"), "")
        steps = per_step[counter].values if counter else None
        if steps is not None and _is_newest_first(reading, steps):
            return rules._replace(reverse=True)
        if key := _find_interleaved_ids(reading, per_step, steps, self._trusted):
            return rules._replace(group_by=key, sort_by=counter)
        return rules

    def reorder(self, rules: RowRules) -> None:
        """Put the reading's rows in the order that the rules give."""
        reading = self._reading
        if not rules.reverse and not rules.group_by:
            return
        if not _has_only_step_rows(reading):
            raise MalformedError(
                "the recipe reorders the rows, but the observations and actions differ in length",
                "Remove rows.reverse and rows.group_by from the recipe",
            )
        order = np.arange(reading.length, dtype=np.int64)
        if rules.reverse:
            for key, (role, values) in self._per_step.items():
                if role == "counter" and 2 * (values[1:] > values[:-1]).sum() > len(values):
                    raise MalformedError(
                        f"the recipe reverses the rows, but {quoted(key)} counts forwards",
                        "Remove rows.reverse, or convert this file with a recipe of its own",
                    )
            order = order[::-1]
            reading.notes.append(_reversed_note())
        if rules.group_by:
            steps = self._column(rules.sort_by, "counter")[order] if rules.sort_by else None
            order = order[_order_by_ids(self._column(rules.group_by, "ids")[order], steps)]
            self._trusted.add(rules.group_by)
            reading.notes.append(_reordered_note(rules.group_by))
        for key, (role, values) in self._per_step.items():
            self._indexes[key] = _Index(role, values[order])
        reading.select_rows(order)
        reading.is_reordered = True

    def _column(self, key: str, role: str) -> Array:
        """Return an array that a row rule names, with one value for each step."""
        values = _index_values(key, named_by_rule(self._arrays, key), Meaning(role))
        if values is None or len(values) != self._reading.length:
            raise MalformedError(
                f"{quoted(key)} is in the recipe's rows, but it lacks a value for some steps",
                "Choose another array for that rule, or remove the rule",
            )
        return values

    def mark_boundaries(self) -> None:
        """Flag the episode starts of each index that is certain, or that the data confirms."""
        reading = self._reading
        flagged_ends = reading.ends
        for key, (role, values) in self._indexes.items():
            starts = _later_starts(role, values, reading.length)
            if starts is None and self._meanings[key].is_sure:
                raise MalformedError(
                    f"{quoted(key.strip())} with its {counted(len(values), 'row')} does not "
                    f"divide the file's {counted(reading.length, 'step')} into episodes",
                    "Choose an array that has one id for each step with --map episode=NAME",
                )
            is_only_a_hint = key not in self._trusted and role in ("ids", "counter")
            if starts is None:
                continue
            if is_only_a_hint and not _may_be_boundaries(reading, starts, flagged_ends):
                continue
            if len(starts) or not (is_only_a_hint and role == "ids"):
                reading.index_roles[key] = "starts" if role == "first" else role
            if len(starts):
                reading.flags.setdefault("first", np.zeros(reading.length, bool))[starts] = True
                reading.uses[key].gives_boundaries = True


def _has_only_step_rows(reading: Reading) -> bool:
    return all(length_of(rows) == reading.length for rows in reading.observed.values())


def _is_newest_first(reading: Reading, counter: Array) -> bool:
    """Return whether a step counter runs backwards, and nothing shows that it is a countdown."""
    backwards = counter[::-1].astype(float)
    is_last = np.diff(backwards) != 1
    start = backwards.min()
    is_counter = start in (0, 1) and (backwards[1:][is_last] == start).all()
    if len(counter) < 3 or not is_counter or 2 * is_last.sum() >= len(counter) - 1:
        return False
    ends = reading.marked("done", "terminated", "truncated", "last")[::-1]
    starts = reading.marked("first")[::-1]
    if (ends[:-1] & ~is_last).any() or (starts[1:] & ~is_last).any():
        return False
    pairs = [(reading.columns.get(name), rows) for name, rows in reading.next_observations.items()]
    return continuity([(a, b) for a, b in pairs if a is not None and a.shape == b.shape]) < 0.5


def _reversed_note() -> Note:
    rest = (
        "the newest step first, so the rows were reversed. If the step counter is a countdown, "
        "pass --map info/NAME=NAME with its name"
    )
    return Note.counted("reversed-rows", 1, f"file has {rest}", f"files have {rest}", warning=True)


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
    if meaning.is_sure and meaning.role != "first":
        if not rows.shape and is_numeric(rows):
            return whole(rows).reshape(1)
        raise MalformedError(
            f"{quoted(key)} marks episodes in the recipe, but it is not a vector of numbers",
            "Choose another array, or remove it from the recipe",
        )
    return None


def _may_be_boundaries(reading: Reading, starts: Array, flagged_ends: Array) -> bool:
    """Return whether to believe the starts from an array whose name only hints at an index.

    If flags already mark some ends, the observations must jump at the ends that this would add.
    """
    if 2 * len(starts) >= reading.length:
        return False
    if not flagged_ends.any():
        return True
    if not len(starts):
        return False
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


def _find_interleaved_ids(
    reading: Reading, indexes: Mapping[str, _Index], counter: Array | None, trusted: set[str]
) -> str | None:
    """Return the key of the ids by which to group the rows, or None.

    Among the ids that recur, it chooses those that make the observations change most smoothly. They
    must be clearly smoother than before, unless the ids are `trusted` and alternate.
    """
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
        return next((key for key in orders if key in alternating), None)
    roughness = {key: trail.step_distances(order).mean() for key, order in orders.items()}
    best = min(roughness, key=lambda key: roughness[key])
    is_smoother = roughness[best] / (trail.step_distances().mean() or 1) < 0.8
    if not reading.ends.all() and (is_smoother or best in alternating):
        return best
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
    if role == "marks" and not np.isin(values, (0, 1)).all():
        return None
    if role in ("ids", "marks", "counter"):
        stops = np.r_[np.flatnonzero(_is_last_step(role, values)) + 1, len(values)]
    elif values.dtype.kind not in "iuf" or not np.isfinite(values).all() or (values % 1).any():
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
