"""Helpers for reading large arrays a block at a time, and for yielding them as an episode's steps.

Formats describe a file as *columns*: a dict of array-like objects (`Rows`) whose first axis counts
steps, and which read from the file only when they are sliced. A *block* is a run of rows of about
`BLOCK_BYTES`. Working in blocks keeps memory use independent of the size of the file.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np

from replaytool.fields import BLOCK_BYTES, Array, is_observation
from replaytool.schema import Values
from replaytool.sources.base import MAX_EXPANDED_BYTES, Note, Steps
from replaytool.sources.errors import MalformedError, shortened
from replaytool.wording import list_some, short_repr

MAX_ABSENT_BYTES = 64 << 20  # any array may have this much that is declared but never written
_MAX_BLOCK_ROWS = 1 << 16
_MAX_LISTED_COLUMNS = 12


class Rows(Protocol):
    """A NumPy array, an HDF5 dataset, or anything else that can be sliced along its first axis."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> np.dtype[Any]: ...
    def __getitem__(self, rows: slice, /) -> Array: ...


class AnyRows(Protocol):
    """Like `Rows`, but a slice may also be text as integer codes, or frames with JPEG files."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> np.dtype[Any]: ...
    def __getitem__(self, rows: slice, /) -> Values: ...


R = TypeVar("R", bound=AnyRows)


def row_bytes(rows: AnyRows) -> int:
    """Return the size of one row in bytes, and raise an error if it is too large to read."""
    size = math.prod(rows.shape[1:]) * rows.dtype.itemsize
    if size > MAX_EXPANDED_BYTES:
        raise MalformedError(
            f"one step of shape {rows.shape[1:]} is past the limit of 2 GiB",
            "Save the array with one step in each row of its first axis",
        )
    return size


def rows_per_block(step_bytes: int) -> int:
    """Return how many rows of this size to read at once, which is always at least one."""
    return min(max(1, BLOCK_BYTES // max(1, step_bytes)), _MAX_BLOCK_ROWS)


def blocks(columns: Mapping[str, AnyRows], start: int, stop: int) -> Iterator[slice]:
    """Return slices that cover rows `start` to `stop`, each with one block of all the columns."""
    step = rows_per_block(sum(map(row_bytes, columns.values())))
    return (slice(first, min(first + step, stop)) for first in range(start, stop, step))


def pieces(rows: AnyRows, wanted: slice = slice(None)) -> Iterator[Array]:
    """Return an iterator over the wanted rows of one array, a block at a time."""
    start, stop, _ = wanted.indices(rows.shape[0])
    return (np.asarray(rows[block]) for block in blocks({"": rows}, start, stop))


def cut(columns: Mapping[str, Rows], rows: slice) -> dict[str, Array]:
    """Return the same slice of every column."""
    return {name: column[rows] for name, column in columns.items()}


def merged(parts: Iterable[dict[str, Array]]) -> dict[str, Array]:
    """Merge dicts of arrays into one, and raise an error if a name occurs twice."""
    found: dict[str, Array] = {}
    for part in parts:
        if duplicates := found.keys() & part.keys():
            cause = f"two arrays are called {short_repr(duplicates.pop())}"
            raise MalformedError(cause, "Rename one of them in the file")
        found |= part
    return found


def steps(
    episode: str,
    columns: Mapping[str, AnyRows],
    start: int,
    stop: int,
    shifts: Mapping[str, int] | None = None,
) -> Iterator[Steps]:
    """Yield rows `start` to `stop` of the columns as the `Steps` of an episode.

    `shifts` gives a row offset for some fields. For example, {"reward": 1} suits a file that stores
    each reward one row after its action.
    """
    offsets = [(shifts or {}).get(name, 0) for name in columns]
    for rows in blocks(columns, start, stop):
        yield Steps(
            episode,
            {
                name: column[rows.start + offset : rows.stop + offset]
                for (name, column), offset in zip(columns.items(), offsets, strict=True)
            },
        )


def observation_at(columns: Mapping[str, AnyRows], row: int) -> dict[str, Values] | None:
    """Return one row of each observation column, for `End.final`, or None if there are none."""
    return {
        name: rows[row : row + 1] for name, rows in columns.items() if is_observation(name)
    } or None


def flags(rows: AnyRows) -> Array:
    """Return a column of flags as a flat bool array.

    Files hold flags as bools, integers or floats, and with the shape (N,) or (N, 1).
    """
    if not rows.shape or math.prod(rows.shape[1:]) != 1 or rows.dtype.kind not in "biuf":
        raise MalformedError(
            "an array of flags should have one bool or number for each step, "
            f"but has the dtype {shortened(str(rows.dtype))} and the shape {rows.shape}"
        )
    parts = [np.zeros(0, bool)]
    for values in pieces(rows):
        if np.isnan(values).any():
            raise MalformedError("an array of flags contains NaN", "Replace each NaN with 0 or 1")
        parts.append(values.reshape(-1) != 0)
    return np.concatenate(parts)


class Squeezed:
    """A view of rows of shape (N, 1) that has the shape (N,)."""

    def __init__(self, rows: Rows) -> None:
        self._rows = rows
        self.shape = rows.shape[:1]
        self.dtype = rows.dtype

    def __getitem__(self, rows: slice) -> Array:
        return self._rows[rows].reshape(-1)


def squeezed(rows: Rows) -> Rows:
    """Return rows of shape (N, 1) as (N,), and any others unchanged."""
    return Squeezed(rows) if rows.shape[1:] == (1,) else rows


def length_of(rows: AnyRows) -> int:
    """Return the number of rows, which is 0 for a scalar."""
    return rows.shape[0] if rows.shape else 0


def lengths_text(columns: Mapping[str, AnyRows]) -> str:
    """Return the number of rows of each column for a message: "'obs' has 5, 'action' has 4"."""
    lengths = {name: length_of(rows) for name, rows in columns.items()}
    names = list(lengths)
    if len(names) > _MAX_LISTED_COLUMNS:
        # The list will be cut short, so start with one column of each length.
        examples = {lengths[name]: name for name in reversed(names)}
        names.sort(key=lambda name: examples[lengths[name]] != name)
    return list_some(
        [f"{short_repr(name)} has {lengths[name]}" for name in names], _MAX_LISTED_COLUMNS
    )


def unequal_rows(columns: Mapping[str, AnyRows]) -> MalformedError:
    """Return the error for columns that should have the same length, but do not."""
    return MalformedError(
        f"the arrays should have the same number of rows, but {lengths_text(columns)}"
    )


def check_present(
    name: str,
    shape: tuple[int, ...],
    itemsize: int,
    present_bytes: int,
    remedy: str = "Save only the rows that were filled",
) -> None:
    """Raise an error if a file declares a large array, but holds less than half of its bytes.

    This runs before the array is read, so that a tiny file cannot use up the memory or the disk.
    """
    declared = math.prod(max(size, 1) for size in shape) * max(itemsize, 1)
    if declared - present_bytes > max(MAX_ABSENT_BYTES, present_bytes):
        raise MalformedError(
            f"{short_repr(name)} is declared with the shape {shape}, "
            "but most of it was never written",
            remedy,
        )


class Arrays(dict[str, R]):
    """A file's arrays by key, for which a missing key raises `MalformedError`, not `KeyError`."""

    notes: Sequence[Note] = ()  # for the summary, about how the arrays were read

    def __missing__(self, key: str) -> R:
        raise MalformedError(f"the file lacks the array {short_repr(key)}")

    def take(self, key: str) -> R:
        """Remove an array and return it."""
        rows = self[key]
        del self[key]
        return rows
