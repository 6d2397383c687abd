"""Finding episode boundaries in ids, counters, offsets and lengths, here called indexes.

Each of these indexes describes two episodes, of three steps and of two:

    ids      [7, 7, 7, 8, 8]        starts   [0, 3]
    counter  [0, 1, 2, 0, 1]        stops    [3, 5] or [2, 4]
    marks    [0, 0, 1, 0, 1]        lengths  [3, 2]
    progress [0.0, 0.4, 0.9, 0.1, 0.5]

`mark_starts` turns them into a reading's flags for first steps. Before that, `reorder` applies a
recipe's rules for rows that are reversed, or that interleave several episodes or environments.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from replaytool.fields import Array
from replaytool.sources.base import Note
from replaytool.sources.containers.quoting import map_option, quoted
from replaytool.sources.decoders.rows import Rows, length_of
from replaytool.sources.decoders.views import gaps_of, is_numeric, problem_of, size_of, whole
from replaytool.sources.errors import MalformedError
from replaytool.sources.recipe.reading import Reading
from replaytool.sources.recipe.roles import INDEXES, Meaning, Role
from replaytool.sources.recipe.rows import named_by_rule
from replaytool.sources.recipe.schema import RowRules
from replaytool.wording import counted


class Index(NamedTuple):
    """The values of an index, with the role and the certainty of its `Meaning`."""

    role: Role
    values: Array
    is_sure: bool


def load_indexes(arrays: Mapping[str, Rows], meanings: Mapping[str, Meaning]) -> dict[str, Index]:
    """Return the indexes among the arrays, by key."""
    indexes = {}
    for key, meaning in meanings.items():
        if meaning.role in INDEXES:
            values = _index_values(key, arrays[key], meaning)
            if values is not None:
                indexes[key] = Index(meaning.role, values, meaning.is_sure)
    return indexes


def reorder(
    reading: Reading, indexes: Mapping[str, Index], arrays: Mapping[str, Rows], rules: RowRules
) -> tuple[Reading, Mapping[str, Index]]:
    """Return the reading and its indexes with the rows in the order that the rules give."""
    if not (rules.reverse or rules.group_by or rules.environments):
        return reading, indexes
    if not has_only_step_rows(reading):
        raise MalformedError(
            "the recipe reorders the rows, but the observations and actions differ in length",
            "Remove rows.reverse, rows.group_by and rows.environments from the recipe",
        )
    length = reading.length
    per_step = {key: index for key, index in indexes.items() if len(index.values) == length}
    order = np.arange(length, dtype=np.int64)
    is_new_group = None
    if rules.reverse:
        for key, (role, values, _) in per_step.items():
            if role is Role.COUNTER and 2 * (values[1:] > values[:-1]).sum() > length:
                raise MalformedError(
                    f"the recipe reverses the rows, but {quoted(key)} counts forwards",
                    "Remove rows.reverse, or convert this file with a recipe of its own",
                )
        order = order[::-1]
        reading = reading.with_notes(_reversed_note())
    if rules.environments and not rules.group_by:
        turns = np.arange(length, dtype=np.int64) % rules.environments
        order = order[order_by_ids(turns, None)]
        is_new_group = np.r_[False, np.diff(np.sort(turns)) != 0]
    if rules.group_by:
        ids = _rule_column(arrays, rules.group_by, Role.IDS, length)[order]
        steps = None
        if rules.sort_by:
            steps = _rule_column(arrays, rules.sort_by, Role.COUNTER, length)[order]
        grouped = order_by_ids(ids, steps)
        order = order[grouped]
        ids = ids[grouped]
        is_new_group = np.r_[False, ids[1:] != ids[:-1]]
        reading = reading.with_notes(_reordered_note(rules.group_by))
    reordered = {key: index._replace(values=index.values[order]) for key, index in per_step.items()}
    reading = replace(reading.with_rows(order), is_reordered=True)
    if is_new_group is not None:
        reading = reading.with_flags(Role.FIRST, reading.marked(Role.FIRST) | is_new_group)
    return reading, {**indexes, **reordered}


def _rule_column(arrays: Mapping[str, Rows], key: str, role: Role, length: int) -> Array:
    """Return an array that a row rule names, with one value for each step."""
    values = _index_values(key, named_by_rule(arrays, key), Meaning(role))
    if values is None or len(values) != length:
        raise MalformedError(
            f"{quoted(key)} is in the recipe's rows, but it lacks a value for some steps",
            "Choose another array for that rule, or remove the rule",
        )
    return values


def mark_starts(reading: Reading, indexes: Mapping[str, Index]) -> Reading:
    """Return the reading with a flag on each step at which some index starts an episode."""
    for key, index in indexes.items():
        starts = later_starts(index.role, index.values, reading.length)
        if starts is None:
            raise MalformedError(
                f"{quoted(key.strip())} with its {counted(len(index.values), 'row')} does not "
                f"divide the file's {counted(reading.length, 'step')} into episodes",
                "Correct the recipe's boundaries, or choose an array that has one id for each step "
                "with --map episode=NAME",
            )
        # A counter that never starts again may count the steps of a whole run.
        if len(starts) or index.role is not Role.COUNTER:
            is_first = reading.marked(Role.FIRST)
            is_first[starts] = True
            reading = reading.with_flags(Role.FIRST, is_first)
        if len(starts) and key in reading.uses:
            uses = {**reading.uses, key: reading.uses[key]._replace(gives_boundaries=True)}
            reading = replace(reading, uses=uses)
    return reading


def has_only_step_rows(reading: Reading) -> bool:
    """Return whether the observations have no extra rows, so that the rows can be reordered."""
    return all(length_of(rows) == reading.length for rows in reading.observed.values())


def _reversed_note() -> Note:
    rest = (
        "the newest step first, so the rows were reversed. If the step counter is a countdown, "
        "pass --map info/NAME=NAME with its name"
    )
    return Note.file_has(rest, code="reversed-rows")


def _reordered_note(key: str) -> Note:
    rest = (
        f"interleaved rows, which were put in order by {quoted(key)}. If that is not the id of an "
        f"episode or an environment, pass {map_option(f'info/{key}', key)}"
    )
    return Note.file_has(rest, code="reordered-rows")


def _index_values(key: str, rows: Rows, meaning: Meaning) -> Array | None:
    """Return an index as a vector, or None if the array cannot be one.

    Ids that have several columns, as with `--map episode=seed,run`, become one number for each row.
    """
    is_complete = not problem_of(rows) and gaps_of(rows) is None and length_of(rows) > 0
    if meaning.is_sure and meaning.role == Role.IDS:
        if not is_complete:
            raise MalformedError(
                f"{quoted(key)} does not have an episode id for every step",
                "Fill in the missing ids, or choose another array with --map episode=NAME",
            )
        if size_of(rows) > length_of(rows):
            return np.unique(whole(rows), axis=0, return_inverse=True)[1].reshape(-1)
    has_usable_dtype = is_numeric(rows) or meaning.role == Role.IDS
    if is_complete and has_usable_dtype and length_of(rows) == size_of(rows):
        return whole(rows).reshape(-1)
    if meaning.is_sure:
        if not rows.shape and is_numeric(rows):
            return whole(rows).reshape(1)
        raise MalformedError(
            f"{quoted(key.strip())} marks episodes in the recipe, but is not a vector of numbers",
            "Choose another array, or remove it from the recipe",
        )
    return None


def order_by_ids(ids: Array, counter: Array | None) -> Array:
    """Return the order that groups the rows by id, with the ids in order of first appearance.

    The rows of each id are sorted by the step counter, if that tells them all apart.
    """
    _, first_rows, numbers = np.unique(ids, return_index=True, return_inverse=True)
    if counter is not None:
        order = np.lexsort((counter, first_rows[numbers]))
        if ((np.diff(numbers[order]) != 0) | (np.diff(counter[order]) != 0)).all():
            return order
    return np.argsort(first_rows[numbers], kind="stable")


def later_starts(role: Role, values: Array, length: int) -> Array | None:
    """Return the first row of each episode but the first, or None if the index does not match.

    An index matches if it divides exactly `length` steps into episodes that are not empty.
    """
    if role == Role.MARKS and not np.isin(values, (0, 1)).all():
        return None
    if role in (Role.IDS, Role.MARKS, Role.COUNTER, Role.PROGRESS):
        stops = np.r_[np.flatnonzero(_is_last_step(role, values)) + 1, len(values)]
    elif values.dtype.kind not in "iuf" or not np.isfinite(values).all() or (values % 1).any():
        return None
    elif role == Role.STARTS:
        if values[0] != 0:
            return None
        # Offsets may or may not end with the total number of steps.
        stops = values[1:] if values[-1] == length else np.r_[values[1:], [length]]
    elif role == Role.STOPS and values[-1] == length - 1:
        stops = values + 1  # these are the last rows, and not the rows after them
    elif role == Role.LENGTHS:
        stops = np.cumsum(np.minimum(values, length + 1, dtype=np.float64))  # it cannot overflow
    else:
        stops = values
    stops = stops.astype(np.int64)
    matches = stops[-1:].tolist() == [length] and (np.diff(stops, prepend=0) > 0).all()
    return stops[:-1] if matches else None


def _is_last_step(role: Role, values: Array) -> Array:
    """Return, for every row but the last, whether this per-step index ends an episode there."""
    if role == Role.MARKS:
        return values[:-1]
    if role == Role.IDS:
        return np.asarray(values[1:] != values[:-1])
    if role == Role.PROGRESS:
        rises: Array = values[1:] > values[:-1]
        falls: Array = values[1:] < values[:-1]
        return falls if falls.sum() <= rises.sum() else rises
    # A step counter goes up by one, and always starts again from the same 0 or 1.
    is_last: Array = np.diff(values.astype(float)) != 1
    is_counter = (values[1:][is_last] == values.min()).all() and values.min() in (0, 1)
    if is_counter and 2 * is_last.sum() < len(values):
        return is_last
    return np.zeros_like(is_last)
