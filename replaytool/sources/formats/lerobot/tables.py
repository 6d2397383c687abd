"""Read the Parquet and JSON Lines tables of a LeRobot dataset."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from replaytool.fields import Array
from replaytool.sources.decoders import arrow
from replaytool.sources.decoders.text import numbered_lines, parse_line
from replaytool.sources.errors import MalformedError, blaming
from replaytool.sources.files import File

INDEX_COLUMNS = ("index", "frame_index", "episode_index")


def matching(by_path: Mapping[str, File], pattern: str) -> dict[str, File]:
    """Return the files whose paths match a regular expression."""
    return {path: file for path, file in by_path.items() if re.fullmatch(pattern, path)}


def meta_rows(file: File) -> Iterator[dict[str, Any]]:
    """Yield the rows of a table in meta/, without the columns of statistics."""
    if file.suffix == ".parquet":
        with arrow.open_parquet(file, "lerobot") as table:
            columns = [n for n in table.schema_arrow.names if not n.startswith("stats/")]
            yield from table.read(columns, use_threads=False).to_pylist()
        return
    for number, line in numbered_lines(file):
        with blaming(file, f", line {number}"):
            row = parse_line(line)
        yield row


def read_number_column(table: Any, key: str) -> Array:
    """Return all of a Parquet column that has one number in each row."""
    if key not in table.schema_arrow.names:
        raise MalformedError(f"the table has no column {key!r}")
    column = table.read([key], use_threads=False).column(0).combine_chunks()
    values = next(iter(arrow.arrays(column, table.schema_arrow.field(key), key).values()))
    if values.dtype.kind not in "iuf" or values.size != len(column):
        raise MalformedError(f"the column {key!r} does not hold one number in each row")
    return values.reshape(-1)


class TableCursor:
    """A reader of row ranges of a Parquet table.

    If the ranges are asked for in increasing order, each row group is decoded only once.
    """

    def __init__(self, table: Any) -> None:
        self._table = table
        sizes = [table.metadata.row_group(n).num_rows for n in range(table.num_row_groups)]
        self._group_starts = np.cumsum([0, *sizes], dtype=np.int64)
        self._next_batches: Iterator[Any] = iter(())
        self._batch: Any = None
        self._start = self._stop = 0  # the rows of the table that `_batch` holds

    def batches(self, start: int, stop: int) -> Iterator[Any]:
        """Yield the rows from `start` to `stop`, as Arrow record batches."""
        group = int(self._group_starts.searchsorted(start, "right")) - 1
        if self._batch is None or start < self._start or self._group_starts[group] > self._stop:
            groups = list(range(group, len(self._group_starts) - 1))
            self._next_batches = arrow.record_batches(self._table, groups)
            self._start = self._stop = int(self._group_starts[group])
        while start < stop:
            while start >= self._stop:
                self._batch = next(self._next_batches, None)
                if self._batch is None:
                    raise MalformedError("the table has fewer rows than its Parquet footer states")
                self._start = self._stop
                self._stop += len(self._batch)
            piece = self._batch.slice(start - self._start, stop - start)
            start += len(piece)
            yield piece
