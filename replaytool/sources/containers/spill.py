"""Gathering a table that arrives in blocks of rows into columns, through a temporary file.

CSV, JSON Lines, Parquet and Arrow tables are read from top to bottom. But a column's dtype is known
only after its last row, and the reader may want the rows in any order. So each parsed block is
written, or "spilled", to a temporary file, and each column becomes an array that reads from that
file. Memory use stays bounded however long the table is.
"""

import bisect
import itertools
import math
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import IO, Any, NamedTuple

import numpy as np

from replaytool.fields import Array
from replaytool.sources.containers.base import Contents
from replaytool.sources.decoders import exact
from replaytool.sources.decoders.views import View, unusable

# The problem of a column whose blocks cannot be joined.
MIXED = "rows that differ in shape, or numbers in some rows and text in others"


class Cells(NamedTuple):
    """Some consecutive rows of one column.

    `gaps` marks the rows that have no value, and `problem` says why the rows cannot be parsed.
    `values` is None if there is a problem, or if every row is a gap. An array of objects holds
    only strings, or only bytes.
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
        if filled.dtype.hasobject:
            values[gaps] = filled.flat[0][:0]
        values[~gaps] = filled
        return cls(len(gaps), values, gaps)


class _Piece(NamedTuple):
    """Rows `start` to `stop` of a column, which begin at byte `offset` of the temporary file.

    Objects are written as the int64 positions at which they start and end, and then their bytes.
    """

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
    blank: str | bytes | None = None  # what a gap reads as, unless the column holds numbers
    pieces: list[_Piece] = field(default_factory=list)
    gap_rows: list[Array | slice] = field(default_factory=list)

    def add(self, cells: Cells) -> None:
        """Append the next rows. Once there is a problem, rows are only counted."""
        start = self.length
        self.length += cells.length
        self.problem = self.problem or cells.problem
        if self.problem:
            return
        values = cells.values
        if values is None:
            self.gap_rows.append(slice(start, self.length))
            return
        if cells.gaps is not None:
            self.gap_rows.append(start + np.flatnonzero(cells.gaps))
        blank = values.flat[0][:0] if values.dtype.kind in "UO" else None
        if self.pieces and (self.shape != values.shape[1:] or self.blank != blank):
            self.problem = MIXED
        self.shape = values.shape[1:]
        self.blank = blank
        self.pieces.append(_Piece(start, self.length, self.file.tell(), values.dtype))
        if values.dtype.hasobject:
            self._write_objects(values.ravel().tolist())
        else:
            self.file.write(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)

    def _write_objects(self, items: list[Any]) -> None:
        if isinstance(self.blank, str):
            items = [item.encode(errors="surrogatepass") for item in items]
        self.file.write(np.cumsum([0, *map(len, items)], dtype=np.int64).tobytes())
        self.file.writelines(items)

    def _read_piece(self, piece: _Piece, start: int, stop: int) -> Array:
        """Return rows `start` to `stop` of the column as a flat array. `piece` must have them."""
        row_size = math.prod(self.shape or ())
        count = (stop - start) * row_size
        itemsize = 8 if piece.dtype.hasobject else piece.dtype.itemsize
        self.file.seek(piece.offset + (start - piece.start) * row_size * itemsize)
        if not piece.dtype.hasobject:
            return np.frombuffer(self.file.read(count * itemsize), piece.dtype)
        bounds = np.frombuffer(self.file.read((count + 1) * itemsize), np.int64).tolist()
        num_bounds = (piece.stop - piece.start) * row_size + 1
        self.file.seek(piece.offset + num_bounds * itemsize + bounds[0])
        items = [self.file.read(end - begin) for begin, end in itertools.pairwise(bounds)]
        if isinstance(self.blank, str):
            return np.array([item.decode(errors="surrogatepass") for item in items], object)
        return np.array(items, object)

    def view(self) -> View:
        """Return the finished column as an array, in a dtype that can hold all of its pieces."""
        if self.problem or self.shape is None:
            return unusable(self.name, self.problem or "no values", (self.length,))
        shape = self.shape
        parts = (self._read_piece(piece, piece.start, piece.stop) for piece in self.pieces)
        dtype = exact.common_dtype({piece.dtype for piece in self.pieces}, parts)
        if dtype is None:
            return unusable(self.name, exact.TOO_LARGE, (self.length,))
        if dtype.kind == "U":
            dtype = exact.padded_dtype(dtype.itemsize // 4, self.length * math.prod(shape))
        gaps = None
        if self.gap_rows:
            gaps = np.zeros(self.length, bool)
            for gap_rows in self.gap_rows:
                gaps[gap_rows] = True

        def read(rows: slice) -> Array:
            block = np.zeros((rows.stop - rows.start, *shape), dtype)
            if block.dtype.hasobject:
                block[:] = self.blank
            first = bisect.bisect_right(self.pieces, rows.start, key=lambda piece: piece.stop)
            for number in range(first, len(self.pieces)):
                piece = self.pieces[number]
                if piece.start >= rows.stop:
                    break
                start, stop = max(rows.start, piece.start), min(rows.stop, piece.stop)
                target = block[start - rows.start : stop - rows.start]
                target[:] = self._read_piece(piece, start, stop).reshape(target.shape)
            return block

        return View((self.length, *shape), dtype, read, gaps)


@contextmanager
def spill_columns(blocks: Iterable[Mapping[str, Cells]]) -> Iterator[Contents]:
    """Write all the blocks to a temporary file, and give the columns as arrays until it closes.

    A column has gaps in any block that lacks it.
    """
    with tempfile.TemporaryFile() as file:
        columns: dict[str, _Column] = {}
        length = 0
        for block in blocks:
            for name, cells in block.items():
                if name not in columns:
                    columns[name] = _Column(name, file)
                    if length:
                        columns[name].add(Cells(length))
                columns[name].add(cells)
            length = max((column.length for column in columns.values()), default=0)
            for name in columns.keys() - block.keys():
                columns[name].add(Cells(length - columns[name].length))
        yield Contents({name: column.view() for name, column in columns.items()})
