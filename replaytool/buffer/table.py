"""A circular array, in which a replay buffer keeps its newest step and state records in memory."""

from typing import Any

import numpy as np

from replaytool.fields import Array


class Table:
    """The newest records of an endless series, each addressed by its number in that series.

    A new record overwrites the oldest. Callers pass `keep_from`, the oldest number that they still
    need, and the table grows if it would otherwise overwrite that. `stop` is the next number.
    """

    def __init__(self, dtype: np.dtype[Any], size: int, first: int = 0) -> None:
        self._records = np.zeros(size, dtype)  # zeroed pages use no memory until written
        self.stop = first

    def append(self, record: tuple[Any, ...], keep_from: int) -> int:
        """Add one record, and return its number."""
        if self.stop - keep_from >= len(self._records):
            self._grow(keep_from, 1)
        self._records[self.stop % len(self._records)] = record
        self.stop += 1
        return self.stop - 1

    def extend(self, records: Array, keep_from: int) -> None:
        """Add an array of records."""
        if self.stop + len(records) - keep_from > len(self._records):
            self._grow(keep_from, len(records))
        done = 0
        for piece in self.pieces(self.stop, self.stop + len(records)):
            # As plain bytes, the records are copied at once, and not a member at a time.
            piece.view(np.uint8)[:] = records[done : done + len(piece)].view(np.uint8)
            done += len(piece)
        self.stop += len(records)

    def pieces(self, first: int, stop: int) -> list[Array]:
        """Return views of the records from `first` up to `stop`. There are two if those wrap."""
        size = len(self._records)
        start = first % size
        end = start + stop - first
        if end <= size:
            return [self._records[start:end]]
        return [self._records[start:], self._records[: end - size]]

    def column(self, name: str, numbers: Array) -> Array:
        """Return the member `name` of the records with these numbers."""
        return np.asarray(self._records[name][numbers % len(self._records)])

    def take(self, numbers: Array) -> Array:
        """Return a copy of the records with these numbers."""
        return self._records.take(numbers % len(self._records))

    def since(self, first: int, stop: int | None = None) -> Array:
        """Return a copy of the records from `first` up to `stop`, or to the newest."""
        return self.take(np.arange(first, self.stop if stop is None else stop, dtype=np.int64))

    def get(self, name: str, number: int) -> int:
        """Return the integer column `name` of one record."""
        return int(self._records[name][number % len(self._records)])

    def set(self, name: str, numbers: Array | int, values: Array | int) -> None:
        """Set the column `name` of these records."""
        self._records[name][numbers % len(self._records)] = values

    def _grow(self, keep_from: int, more: int) -> None:
        """Move to a larger array, copying in pieces so that temporary arrays stay small."""
        old = self._records
        size = (self.stop - keep_from + more) * 9 // 8 + 1
        records = np.zeros(size, old.dtype)
        for start in range(keep_from, self.stop, 1 << 16):
            numbers = np.arange(start, min(start + (1 << 16), self.stop), dtype=np.int64)
            records[numbers % size] = old[numbers % len(old)]
        self._records = records
