"""Turning a table that is read row by row into columns, through a temporary file."""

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
    """Some rows of one column. `values` is None if they are all gaps, or if there is a problem."""

    length: int
    values: Array | None = None
    gaps: Array | None = None
    problem: str | None = None

    @classmethod
    def around(cls, gaps: Array | None, filled: Array) -> "Cells":
        """From the values of the rows that are not gaps."""
        if gaps is None:
            return cls(len(filled), filled)
        values = np.zeros((len(gaps), *filled.shape[1:]), filled.dtype)
        values[~gaps] = filled
        return cls(len(gaps), values, gaps)


class _Piece(NamedTuple):
    start: int
    stop: int
    offset: int
    dtype: np.dtype[Any]


@dataclass
class _Column:
    name: str
    file: IO[bytes]
    length: int = 0
    shape: tuple[int, ...] | None = None
    problem: str | None = None
    pieces: list[_Piece] = field(default_factory=list)
    gaps: list[Array] = field(default_factory=list)

    def add(self, cells: Cells) -> None:
        start, self.length = self.length, self.length + cells.length
        self.problem = self.problem or cells.problem
        if self.problem:
            return
        if (values := cells.values) is None:
            self.gaps.append(np.arange(start, self.length, dtype=np.int64))
            return
        if cells.gaps is not None:
            self.gaps.append(start + np.flatnonzero(cells.gaps))
        if self.shape not in (None, values.shape[1:]):
            self.problem = f"rows of different shapes, from row {start + 1} on"
        elif self.pieces and (self.pieces[0].dtype.kind == "U") != (values.dtype.kind == "U"):
            self.problem = f"numbers in some rows and text in others, from row {start + 1} on"
        self.shape = values.shape[1:]
        self.pieces.append(_Piece(start, self.length, self.file.tell(), values.dtype))
        self.file.write(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)

    def view(self) -> View:
        if self.problem or self.shape is None:
            return unusable(self.name, self.problem or "no values", (self.length,))
        shape, gaps = self.shape, None
        dtype = np.result_type(*{piece.dtype for piece in self.pieces})
        if self.gaps:
            gaps = np.zeros(self.length, bool)
            gaps[np.concatenate(self.gaps)] = True

        def read(rows: slice) -> Array:
            block = np.zeros((rows.stop - rows.start, *shape), dtype)
            number = bisect.bisect_right(self.pieces, rows.start, key=lambda piece: piece.stop)
            while number < len(self.pieces) and (piece := self.pieces[number]).start < rows.stop:
                start, stop = max(rows.start, piece.start), min(rows.stop, piece.stop)
                target = block[start - rows.start : stop - rows.start]
                row_bytes = target[:1].size * piece.dtype.itemsize
                self.file.seek(piece.offset + (start - piece.start) * row_bytes)
                data = self.file.read(len(target) * row_bytes)
                target[:] = np.frombuffer(data, piece.dtype).reshape(target.shape)
                number += 1
            return block

        return View((self.length, *shape), dtype, read, gaps)


@contextmanager
def spilled(blocks: Iterable[Mapping[str, Cells]]) -> Iterator[Contents]:
    """A column's dtype is known only at its end, and its rows may be wanted in any order."""
    with tempfile.TemporaryFile() as file:
        columns: dict[str, _Column] = {}
        for block in blocks:
            for name, cells in block.items():
                columns.setdefault(name, _Column(name, file)).add(cells)
        yield Contents({name: column.view() for name, column in columns.items()})
