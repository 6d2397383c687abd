"""Other ways to see an array, which read nothing until they are sliced."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from replaytool.fields import Array
from replaytool.sources.decoders.rows import Rows, blocks, pieces, row_bytes
from replaytool.sources.errors import MalformedError

_PREVIEW_BYTES, _PREVIEW_ROWS = 8 << 20, 4096
_AHEAD_BYTES = 256 << 10


@dataclass(frozen=True)
class View:
    """Rows that `read` gives for a slice within bounds.

    `gaps` marks the rows that have no value, and read as zeros. `problem` says why none can be
    read. `is_listed` says that the rows were the items of a list.
    """

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    read: Callable[[slice], Array]
    gaps: Array | None = None
    problem: str | None = None
    is_listed: bool = False

    def __getitem__(self, rows: slice) -> Array:
        start, stop, _ = rows.indices(self.shape[0])
        if start >= stop:
            return np.zeros((0, *self.shape[1:]), self.dtype)
        return self.read(slice(start, stop))


def unusable(name: str, problem: str, shape: tuple[int, ...] = ()) -> View:
    """What is there and cannot be read. That matters only if it turns out to be needed."""

    def fail(rows: slice) -> NoReturn:
        raise MalformedError(f"{name!r} holds {problem}")

    return View(shape, np.dtype(object), fail, problem=problem)


def problem_of(rows: Rows) -> str | None:
    return rows.problem if isinstance(rows, View) else None


def gaps_of(rows: Rows) -> Array | None:
    gaps = rows.gaps if isinstance(rows, View) else None
    return gaps if gaps is not None and gaps.any() else None


def is_numeric(rows: Rows) -> bool:
    return rows.dtype.kind in "biuf"


def size_of(rows: Rows) -> int:
    return math.prod(rows.shape)


def whole(rows: Rows) -> Array:
    """All of a small array, or a single value."""
    return np.asarray(rows[:] if rows.shape else rows)


def preview(*columns: Rows) -> list[Array]:
    """Equally many first rows of each: enough to test a guess on."""
    count = min(_PREVIEW_ROWS, max(3, _PREVIEW_BYTES // max(1, *map(row_bytes, columns))))
    count = min(count, *(rows.shape[0] for rows in columns))
    return [np.asarray(rows[:count]) for rows in columns]


def picked(rows: Rows, order: Array) -> View:
    """The rows with these numbers. Neighbours are read together."""

    def read(wanted: slice) -> Array:
        numbers = order[wanted]
        cuts = [0, *(np.flatnonzero(np.diff(numbers) < 0) + 1).tolist(), len(numbers)]
        return np.concatenate(
            [part for a, b in itertools.pairwise(cuts) for part in rising(numbers[a:b])]
        )

    def rising(numbers: Array) -> list[Array]:
        parts = []
        for block in blocks({"": rows}, int(numbers[0]), int(numbers[-1]) + 1):
            first, stop = np.searchsorted(numbers, [block.start, block.stop])
            if first < stop:
                parts.append(np.asarray(rows[block])[numbers[first:stop] - block.start])
        return parts

    gaps = gaps_of(rows)
    shape = len(order), *rows.shape[1:]
    return View(shape, rows.dtype, read, None if gaps is None else gaps[order], problem_of(rows))


def first_rows(rows: Rows, count: int) -> View:
    gaps = gaps_of(rows)
    gaps = None if gaps is None else gaps[:count]
    return View((count, *rows.shape[1:]), rows.dtype, rows.__getitem__, gaps, problem_of(rows))


def within_rows(rows: Rows, *index: Any) -> View:
    """The same part of each row. An index that does not fit raises `IndexError` at once."""
    every = slice(None), *index
    shape = rows.shape[0], *np.empty((0, *rows.shape[1:]), bool)[every].shape[1:]

    def read(wanted: slice) -> Array:
        return np.concatenate([piece[every].copy() for piece in pieces(rows, wanted)])

    return View(shape, rows.dtype, read, gaps_of(rows), problem_of(rows))


def row_of(rows: Rows, number: int) -> Rows:
    """One row, as an array of its own."""
    if problem := problem_of(rows):
        return unusable("an array", problem)
    return np.asarray(rows[number : number + 1])[0, ...]


def side_by_side(columns: Sequence[Rows]) -> View:
    """Joined along the last axis. A column of single values counts as one wide."""
    wide = [rows if rows.shape[1:] else within_rows(rows, None) for rows in columns]
    shape = *wide[0].shape[:-1], sum(rows.shape[-1] for rows in wide)
    gaps = [each for rows in columns if (each := gaps_of(rows)) is not None]
    if problem := next(filter(None, map(problem_of, columns)), None):
        return unusable("a column", problem, shape)
    if any(rows.shape[:-1] != shape[:-1] or not is_numeric(rows) for rows in wide):
        return unusable("a column", "parts that are not all numbers of one shape", shape)
    if gaps and len(partial := np.flatnonzero(np.sum(gaps, 0) % len(wide))):
        return unusable("a column", f"only a part of row {partial[0] + 1}", shape)
    return View(
        shape,
        np.result_type(*(rows.dtype for rows in wide)),
        lambda wanted: np.concatenate([rows[wanted] for rows in wide], -1),
        gaps[0] if gaps else None,
    )


def held(rows: Rows) -> Rows:
    """Rows that are read a block ahead, for going through them in short slices."""
    ahead = _AHEAD_BYTES // max(1, row_bytes(rows))
    if isinstance(rows, np.ndarray) or len(rows.shape) > 2 or ahead < 2:
        return rows
    first, block = 0, np.zeros(0)

    def read(wanted: slice) -> Array:
        nonlocal first, block
        start, stop = wanted.start, wanted.stop
        if start < first or start >= first + len(block):
            first, block = start, rows[start : max(stop, start + ahead)]
        elif stop > (end := first + len(block)):  # going back would inflate a zip member again
            later = rows[end : max(stop, end + ahead)]
            first, block = start, np.concatenate([block[start - first :], later])
        return block[start - first : stop - first]

    return View(rows.shape, rows.dtype, read)
