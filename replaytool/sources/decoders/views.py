"""Lazy views that select, reorder or join the rows of arrays without reading them.

The readers of users' own files (`containers` and `recipe`) use these to rearrange arrays that may
not fit in memory. Each view is itself `Rows`, and reads from the arrays under it only when it is
sliced.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from replaytool.fields import Array
from replaytool.sources.decoders import exact
from replaytool.sources.decoders.rows import Rows, blocks, pieces, row_bytes
from replaytool.sources.errors import MalformedError
from replaytool.wording import short_repr

_PREVIEW_BYTES = 8 << 20
_PREVIEW_ROWS = 4096
_AHEAD_BYTES = 256 << 10


@dataclass(frozen=True)
class View:
    """An array-like object whose rows come from a function.

    Attributes:
        shape: The shape of the whole array.
        dtype: The dtype of its values.
        read: A function that returns the rows of a slice, which is never empty or out of bounds.
        gaps: A bool for each row that says whether it has no value. Such rows read as zeros.
        problem: If the rows cannot be read, what they hold instead, such as "pickled objects".
        is_listed: Whether the rows were the items of a list in the file.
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
    """Return a placeholder for data that cannot be read as an array.

    It raises an error only if it is read, because the data may turn out not to be needed. `problem`
    is a noun phrase for what the data holds.
    """

    def fail(rows: slice) -> NoReturn:
        raise MalformedError(
            f"{short_repr(name)} holds {problem}",
            "Save it as an array of numbers, with the same shape in every row",
        )

    return View(shape, np.dtype(object), fail, problem=problem)


def problem_of(rows: Rows) -> str | None:
    """Return what an `unusable` array holds, or None for an array that can be read."""
    return rows.problem if isinstance(rows, View) else None


def gaps_of(rows: Rows) -> Array | None:
    """Return a mask of the rows that have no value, or None if every row has one."""
    gaps = rows.gaps if isinstance(rows, View) else None
    return gaps if gaps is not None and gaps.any() else None


def is_numeric(rows: Rows) -> bool:
    return rows.dtype.kind in "biuf"


def size_of(rows: Rows) -> int:
    """Return the total number of values."""
    return math.prod(rows.shape)


def whole(rows: Rows) -> Array:
    """Read all of a small array, or a scalar, into memory."""
    return np.asarray(rows[:] if rows.shape else rows)


def preview(*columns: Rows) -> list[Array]:
    """Return the same number of first rows from each column: enough to test a guess about them."""
    count = min(_PREVIEW_ROWS, max(3, _PREVIEW_BYTES // max(1, *map(row_bytes, columns))))
    count = min(count, *(rows.shape[0] for rows in columns))
    return [np.asarray(rows[:count]) for rows in columns]


def picked(rows: Rows, order: Array) -> View:
    """Return a view of the rows whose indices are in `order`. Nearby rows are read together."""

    def read(wanted: slice) -> Array:
        indices = order[wanted]
        if (np.diff(indices) == 1).all():
            return np.asarray(rows[int(indices[0]) : int(indices[-1]) + 1])
        # Split the indices into increasing runs, each of which can be read in one forward pass.
        cuts = [0, *(np.flatnonzero(np.diff(indices) < 0) + 1).tolist(), len(indices)]
        parts = []
        for start, stop in itertools.pairwise(cuts):
            parts += read_increasing(indices[start:stop])
        return np.concatenate(parts)

    def read_increasing(indices: Array) -> list[Array]:
        parts = []
        for block in blocks({"": rows}, int(indices[0]), int(indices[-1]) + 1):
            first, stop = np.searchsorted(indices, [block.start, block.stop])
            if first < stop:
                parts.append(np.asarray(rows[block])[indices[first:stop] - block.start])
        return parts

    gaps = gaps_of(rows)
    shape = len(order), *rows.shape[1:]
    return View(shape, rows.dtype, read, None if gaps is None else gaps[order], problem_of(rows))


def first_rows(rows: Rows, count: int) -> View:
    """Return a view of the first `count` rows."""
    gaps = gaps_of(rows)
    gaps = None if gaps is None else gaps[:count]
    return View((count, *rows.shape[1:]), rows.dtype, rows.__getitem__, gaps, problem_of(rows))


def within_rows(rows: Rows, *index: Any) -> View:
    """Return a view of `rows[:, *index]`. An index that is out of range raises `IndexError` now."""
    full_index = slice(None), *index
    shape = rows.shape[0], *np.empty((0, *rows.shape[1:]), bool)[full_index].shape[1:]

    def read(wanted: slice) -> Array:
        return np.concatenate([piece[full_index].copy() for piece in pieces(rows, wanted)])

    return View(shape, rows.dtype, read, gaps_of(rows), problem_of(rows))


def row_of(rows: Rows, number: int) -> Rows:
    """Read one row, and return it as an array without the first axis."""
    if problem := problem_of(rows):
        return unusable("an array", problem)
    return np.asarray(rows[number : number + 1])[0, ...]


def side_by_side(columns: Sequence[Rows]) -> View:
    """Return a view of the columns joined along their last axis. Shape (N,) counts as (N, 1)."""
    wide = [rows if rows.shape[1:] else within_rows(rows, None) for rows in columns]
    shape = *wide[0].shape[:-1], sum(rows.shape[-1] for rows in wide)
    gaps = [mask for mask in map(gaps_of, columns) if mask is not None]
    if problem := next(filter(None, map(problem_of, columns)), None):
        return unusable("a column", problem, shape)
    if any(rows.shape[:-1] != shape[:-1] or not is_numeric(rows) for rows in wide):
        return unusable("a column", "parts that are not all numbers of one shape", shape)
    dtype = exact.common_dtype(
        {rows.dtype for rows in wide},
        (piece for rows in wide if rows.dtype.kind in "iu" for piece in pieces(rows)),
    )
    if dtype is None:
        return unusable("a column", exact.TOO_LARGE, shape)
    if gaps:
        # A row must have a value in all of the columns, or in none.
        partial = np.flatnonzero(np.sum(gaps, 0) % len(wide))
        if len(partial):
            return unusable("a column", f"only a part of row {partial[0] + 1}", shape)
    return View(
        shape,
        dtype,
        lambda wanted: np.concatenate([np.asarray(rows[wanted], dtype) for rows in wide], -1),
        gaps[0] if gaps else None,
    )


def held(rows: Rows) -> Rows:
    """Return a view that reads ahead, so that going through the rows in short slices is fast.

    Arrays that are already in memory, or whose rows are large, are returned unchanged.
    """
    ahead = _AHEAD_BYTES // max(1, row_bytes(rows))
    if isinstance(rows, np.ndarray) or len(rows.shape) > 2 or ahead < 2:
        return rows
    first = 0  # the index of the first row of `block`
    block = np.zeros(0)

    def read(wanted: slice) -> Array:
        nonlocal first, block
        start, stop = wanted.start, wanted.stop
        end = first + len(block)
        if start < first or start >= end:
            block = rows[start : max(stop, start + ahead)]
            first = start
        elif stop > end:
            # Keep the overlap, because going back would decompress a zip member again.
            later = rows[end : max(stop, end + ahead)]
            block = np.concatenate([block[start - first :], later])
            first = start
        return block[start - first : stop - first]

    return View(rows.shape, rows.dtype, read)
