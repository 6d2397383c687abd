"""Streaming episodes out of arrays that are read a slice at a time."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np

from replaytool.fields import BLOCK_BYTES, Array, is_observation
from replaytool.schema import Values
from replaytool.sources.base import MAX_EXPANDED_BYTES, Note, Steps
from replaytool.sources.errors import MalformedError

MAX_ABSENT_BYTES = 64 << 20
_MAX_BLOCK_ROWS = 1 << 16


class Rows(Protocol):
    """A NumPy array, an HDF5 data set, or anything else that slices along its first axis."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> np.dtype[Any]: ...
    def __getitem__(self, rows: slice, /) -> Array: ...


class AnyRows(Protocol):
    """Rows whose slices may also be coded text, or frames with their JPEG files."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> np.dtype[Any]: ...
    def __getitem__(self, rows: slice, /) -> Values: ...


R = TypeVar("R", bound=AnyRows)


def row_bytes(rows: AnyRows) -> int:
    size = math.prod(rows.shape[1:]) * rows.dtype.itemsize
    if size > MAX_EXPANDED_BYTES:
        raise MalformedError(f"one step of shape {rows.shape[1:]} is past the limit of 2 GiB")
    return size


def rows_per_block(step_bytes: int) -> int:
    return min(max(1, BLOCK_BYTES // max(1, step_bytes)), _MAX_BLOCK_ROWS)


def blocks(columns: Mapping[str, AnyRows], start: int, stop: int) -> Iterator[slice]:
    step = rows_per_block(sum(map(row_bytes, columns.values())))
    return (slice(first, min(first + step, stop)) for first in range(start, stop, step))


def pieces(rows: AnyRows, wanted: slice = slice(None)) -> Iterator[Array]:
    """The wanted rows of one array, a block at a time."""
    start, stop, _ = wanted.indices(rows.shape[0])
    return (np.asarray(rows[block]) for block in blocks({"": rows}, start, stop))


def cut(columns: Mapping[str, Rows], rows: slice) -> dict[str, Array]:
    return {name: column[rows] for name, column in columns.items()}


def merged(parts: Iterable[dict[str, Array]]) -> dict[str, Array]:
    found: dict[str, Array] = {}
    for part in parts:
        if twice := found.keys() & part.keys():
            raise MalformedError(f"two of its arrays are called {twice.pop()!r}", "Rename one")
        found |= part
    return found


def steps(
    episode: str,
    columns: Mapping[str, AnyRows],
    start: int,
    stop: int,
    shifts: Mapping[str, int] | None = None,
) -> Iterator[Steps]:
    """Rows `start` to `stop` as an episode's steps. A field in `shifts` is read that much later."""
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
    return {
        name: rows[row : row + 1] for name, rows in columns.items() if is_observation(name)
    } or None


def flags(rows: AnyRows) -> Array:
    """A column of flags, which files hold as bools, ints or floats, and as (N,) or (N, 1)."""
    if not rows.shape or math.prod(rows.shape[1:]) != 1 or rows.dtype.kind not in "biuf":
        raise MalformedError(
            f"flags of dtype {rows.dtype} and shape {rows.shape} are not one a step"
        )
    marks = [np.zeros(0, bool)]
    for values in pieces(rows):
        if np.isnan(values).any():
            raise MalformedError("a flag is NaN")
        marks.append(values.reshape(-1) != 0)
    return np.concatenate(marks)


class Squeezed:
    """Rows of shape (N, 1) seen as (N,)."""

    def __init__(self, rows: Rows) -> None:
        self._rows = rows
        self.shape, self.dtype = rows.shape[:1], rows.dtype

    def __getitem__(self, rows: slice) -> Array:
        return self._rows[rows].reshape(-1)


def squeezed(rows: Rows) -> Rows:
    return Squeezed(rows) if rows.shape[1:] == (1,) else rows


def length_of(rows: AnyRows) -> int:
    """0 for a single value, which has no rows."""
    return rows.shape[0] if rows.shape else 0


def lengths_text(columns: Mapping[str, AnyRows]) -> str:
    return ", ".join(f"{name!r} has {length_of(rows)}" for name, rows in columns.items())


def unequal_rows(columns: Mapping[str, AnyRows]) -> MalformedError:
    return MalformedError(f"its arrays need equally many rows, but {lengths_text(columns)}")


def check_present(
    name: str,
    shape: tuple[int, ...],
    itemsize: int,
    present_bytes: int,
    remedy: str = "Save only the rows that were filled",
) -> None:
    """Refuse a large array that a file mostly only declares, before anything is spent on it."""
    declared = math.prod(max(size, 1) for size in shape) * max(itemsize, 1)
    if declared - present_bytes > max(MAX_ABSENT_BYTES, present_bytes):
        raise MalformedError(
            f"{name!r} is declared with the shape {shape}, and most of it was never written",
            remedy,
        )


class Arrays(dict[str, R]):
    """A file's arrays by key. One that is asked for and absent is the file's fault."""

    notes: Sequence[Note] = ()  # about how they were read

    def __missing__(self, key: str) -> R:
        raise MalformedError(f"lacks the array {key!r}")

    def take(self, key: str) -> R:
        rows = self[key]
        del self[key]
        return rows
