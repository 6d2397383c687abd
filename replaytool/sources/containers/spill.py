"""Gathering a table that arrives in blocks of rows into columns, through a temporary file.

CSV, Parquet and Arrow tables are read from top to bottom. But a column's dtype is known only after
its last row, and the reader may want the rows in any order. So each parsed block is written, or
"spilled", to a temporary file, and each column becomes an array that reads from that file. Memory
use stays bounded however long the table is.
"""

import bisect
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import IO, Any, NamedTuple

import numpy as np

from replaytool.fields import Array
from replaytool.sources.containers.base import Contents
from replaytool.sources.decoders.views import View, unusable


class Cells(NamedTuple):
    """Some consecutive rows of one column.

    `gaps` marks the rows that have no value, and `problem` says why the rows cannot be parsed.
    `values` is None if there is a problem, or if every row is a gap.
    """

    length: int
    values: Array | None = None
    gaps: Array | None = None
    problem: str | None = None

    @classmethod
    def from_filled(cls, gaps: Array | None, filled: Array) -> "Cells":
        """Return cells that have zeros in the gaps, and the `filled` values in the other rows."""
        if gaps is None:
            return cls(len(filled), filled)
        values = np.zeros((len(gaps), *filled.shape[1:]), filled.dtype)
        values[~gaps] = filled
        return cls(len(gaps), values, gaps)


class _Piece(NamedTuple):
    """Rows `start` to `stop` of a column, which begin at byte `offset` of the temporary file."""

    start: int
    stop: int
    offset: int
    dtype: np.dtype[Any]


@dataclass
class _Column:
    """A column that is being written to the temporary file. `shape` is that of one row."""

    name: str
    file: IO[bytes]
    length: int = 0
    shape: tuple[int, ...] | None = None
    problem: str | None = None
    pieces: list[_Piece] = field(default_factory=list)
    gap_rows: list[Array] = field(default_factory=list)

    def add(self, cells: Cells) -> None:
        """Append the next rows. Once there is a problem, rows are only counted."""
        start = self.length
        self.length += cells.length
        self.problem = self.problem or cells.problem
        if self.problem:
            return
        values = cells.values
        if values is None:
            self.gap_rows.append(np.arange(start, self.length, dtype=np.int64))
            return
        if cells.gaps is not None:
            self.gap_rows.append(start + np.flatnonzero(cells.gaps))
        if self.shape not in (None, values.shape[1:]):
            self.problem = f"rows of different shapes, from row {start + 1} on"
        elif self.pieces and (self.pieces[0].dtype.kind == "U") != (values.dtype.kind == "U"):
            self.problem = f"numbers in some rows and text in others, from row {start + 1} on"
        self.shape = values.shape[1:]
        self.pieces.append(_Piece(start, self.length, self.file.tell(), values.dtype))
        self.file.write(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)

    def view(self) -> View:
        """Return the finished column as an array, in a dtype that can hold all of its pieces."""
        if self.problem or self.shape is None:
            return unusable(self.name, self.problem or "no values", (self.length,))
        shape = self.shape
        dtype = np.result_type(*{piece.dtype for piece in self.pieces})
        gaps = None
        if self.gap_rows:
            gaps = np.zeros(self.length, bool)
            gaps[np.concatenate(self.gap_rows)] = True

        def read(rows: slice) -> Array:
            block = np.zeros((rows.stop - rows.start, *shape), dtype)
            first = bisect.bisect_right(self.pieces, rows.start, key=lambda piece: piece.stop)
            for number in range(first, len(self.pieces)):
                piece = self.pieces[number]
                if piece.start >= rows.stop:
                    break
                start, stop = max(rows.start, piece.start), min(rows.stop, piece.stop)
                target = block[start - rows.start : stop - rows.start]
                row_bytes = target[:1].size * piece.dtype.itemsize
                self.file.seek(piece.offset + (start - piece.start) * row_bytes)
                data = self.file.read(len(target) * row_bytes)
                target[:] = np.frombuffer(data, piece.dtype).reshape(target.shape)
            return block

        return View((self.length, *shape), dtype, read, gaps)


@contextmanager
def spill_columns(blocks: Iterable[Mapping[str, Cells]]) -> Iterator[Contents]:
    """Write all the blocks to a temporary file, and give the columns as arrays until it closes."""
    with tempfile.TemporaryFile() as file:
        columns: dict[str, _Column] = {}
        for block in blocks:
            for name, cells in block.items():
                columns.setdefault(name, _Column(name, file)).add(cells)
        yield Contents({name: column.view() for name, column in columns.items()})
