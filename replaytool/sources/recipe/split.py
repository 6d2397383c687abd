"""The one routine that cuts tables of steps into episodes.

`split` yields the `Steps` and `End` events for any format that keeps its steps in arrays. An
episode ends at each boundary. If there are next observations, it also ends, as unfinished, wherever
a step's next observation is not the observation of the following row, because the environment must
have been reset there.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from replaytool.fields import Array, is_observation
from replaytool.schema import difference
from replaytool.sources.base import End, Event, Note, Steps
from replaytool.sources.decoders.compare import differs
from replaytool.sources.decoders.rows import Rows, blocks, cut, length_of, row_bytes, rows_per_block
from replaytool.sources.decoders.views import held
from replaytool.sources.errors import MalformedError
from replaytool.sources.recipe.boundaries import Boundaries

_NOT_NUMBERS = {"S": "bytes", "U": "text", "O": "objects", "V": "records"}


@dataclass
class Table:
    """Consecutive steps, which may span several episodes.

    Final observations come from at most one of `next_observations`, `has_final_row` and
    `final_observations`. The first and the last have the field names of the observations.

    Attributes:
        columns: The arrays to store, by field name.
        boundaries: Where the episodes end. It has one row for each step.
        next_observations: The observation that follows each step.
        has_final_row: Marks the steps whose observation is followed by an extra row, which holds a
            final observation. The observations are then longer than the other columns.
        final_observations: One row for each episode, or for each of the first ones.
        next_is_unknown: Marks the steps whose next observation is not to be used as a final one.
    """

    columns: Mapping[str, Rows]
    boundaries: Boundaries
    next_observations: Mapping[str, Rows] = field(default_factory=dict)
    has_final_row: Array | None = None
    final_observations: Mapping[str, Rows] = field(default_factory=dict)
    next_is_unknown: Array | None = None


def numbered(prefix: str) -> Iterator[str]:
    """Return an iterator over the ids `<prefix>/episode_0`, `<prefix>/episode_1` and so on."""
    return (f"{prefix}/episode_{number}" for number in itertools.count())


def split(
    tables: Iterable[Table], ids: Iterator[str], metadata: Mapping[str, Any] | None = None
) -> Iterator[Event]:
    """Yield the events of the episodes in some tables, and take each episode's id from `ids`.

    An episode that does not end with its table goes on in the following one.
    """
    episode = None  # the id of the episode that is open
    final = None  # the final observation that it would have if it ended now
    num_breaks = 0
    for table in itertools.chain.from_iterable(map(_in_blocks, tables)):
        last = table.boundaries.last
        if table.next_observations:
            first = cut({name: table.columns[name] for name in table.next_observations}, slice(1))
            if episode and final and differs(final, first)[0]:
                yield End(episode, final=final, metadata=metadata)
                episode = None
                num_breaks += 1
            last = last | _breaks(table)
            num_breaks += int(last.sum() - table.boundaries.last.sum())
        elif table.has_final_row is not None:
            last = last | table.has_final_row
        for row, fields, final in _segments(table, last):
            episode = episode or next(ids)
            yield Steps(episode, fields)
            if last[row]:
                ending = table.boundaries.terminated[row], table.boundaries.truncated[row]
                yield End(episode, *ending, final, metadata)
                episode = None
    if episode:
        yield End(episode, final=final, metadata=metadata)
    if num_breaks:
        yield _breaks_note(num_breaks)


def _in_blocks(table: Table) -> Iterator[Table]:
    """Yield a table in a form that is quick to go through in short slices.

    It is read a block at a time if it has next observations, which must all be compared, or if its
    rows are small and all line up.
    """
    length = len(table.boundaries.last)
    has_small_rows = all(len(rows.shape) <= 2 for rows in table.columns.values())
    has_finals = table.final_observations or (
        table.has_final_row is not None and table.has_final_row.any()
    )
    if not table.next_observations and (has_finals or not has_small_rows):
        if length:
            yield replace(table, columns={name: held(rows) for name, rows in table.columns.items()})
        return
    check_next_observations(table.columns, table.next_observations)
    for rows in blocks(table.columns, 0, length):
        yield Table(
            cut(table.columns, rows),
            table.boundaries.cut(rows),
            cut(table.next_observations, rows),
            next_is_unknown=None if table.next_is_unknown is None else table.next_is_unknown[rows],
        )


def has_breaks(table: Table) -> bool:
    """Return whether any next observation in a table differs from the following observation."""
    check_next_observations(table.columns, table.next_observations)
    following = {name: table.columns[name] for name in table.next_observations}
    return bool(following) and any(
        differs(
            cut(table.next_observations, rows), cut(following, slice(rows.start + 1, rows.stop + 1))
        ).any()
        for rows in blocks(following, 0, len(table.boundaries.last) - 1)
    )


def _breaks(table: Table) -> Array:
    """Return a mask of the steps whose next observation differs from the following observation."""
    following = {name: table.columns[name][1:] for name in table.next_observations}
    breaks: Array = np.r_[differs(cut(table.next_observations, slice(-1)), following), False]
    return breaks


def _segments(
    table: Table, last: Array
) -> Iterator[tuple[int, dict[str, Array], dict[str, Array] | None]]:
    """Yield the steps in pieces that fit in memory, none of which crosses the end of an episode.

    Each comes as the number of its last row, its fields, and the observation that follows it if
    that is known.
    """
    observations = {name: rows for name, rows in table.columns.items() if is_observation(name)}
    block_rows = rows_per_block(sum(map(row_bytes, table.columns.values())))
    num_finals = min(map(length_of, table.final_observations.values()), default=0)
    stops = np.flatnonzero(np.r_[last[:-1], True]) + 1
    offset = 0  # each final-observation row puts the later observations one row further on
    for number, (first, end) in enumerate(itertools.pairwise([0, *stops.tolist()])):
        for start in range(first, end, block_rows):
            stop = min(start + block_rows, end)
            steps = slice(start, stop)
            observed = slice(start + offset, stop + offset)
            fields = {
                name: rows[observed if name in observations else steps]
                for name, rows in table.columns.items()
            }
            final = None
            if table.next_observations:
                final = cut(table.next_observations, slice(stop - 1, stop))
            elif table.has_final_row is not None and table.has_final_row[stop - 1]:
                final = cut(observations, slice(stop + offset, stop + offset + 1))
                offset += 1
            elif stop == end and number < num_finals:
                final = cut(table.final_observations, slice(number, number + 1))
            is_unknown = table.next_is_unknown is not None and table.next_is_unknown[stop - 1]
            yield stop - 1, fields, None if is_unknown or not final else final


def check_next_observations(
    columns: Mapping[str, Rows], next_observations: Mapping[str, Rows]
) -> None:
    """Raise an error if next observations differ from observations in names, shapes or kinds."""

    def describe(arrays: Mapping[str, Rows]) -> dict[str, str]:
        return {
            name: f"{_NOT_NUMBERS.get(rows.dtype.kind, 'numbers')} {rows.shape[1:]}"
            for name, rows in arrays.items()
            if is_observation(name)
        }

    if not next_observations:
        return
    if mismatch := difference(describe(next_observations), describe(columns)):
        raise MalformedError(
            f"the next observation {mismatch}, unlike the observation",
            "Save observations and next observations with the same keys and shapes",
        )


def _breaks_note(count: int) -> Note:
    where = (
        "at an unflagged break in the observations, where a step's next observation differs "
        "from the following step's observation. The environment was probably reset there"
    )
    return Note.counted(
        "unflagged-resets", count, f"episode was ended {where}", f"episodes were ended {where}"
    )
