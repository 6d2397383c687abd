"""The newest records of an endless series, in memory."""

from typing import Any

import numpy as np

from replaytool.fields import Array


class Table:
    """Records keep their numbers. It grows only until it holds as many as are ever needed."""

    def __init__(self, dtype: np.dtype[Any], size: int, first: int = 0) -> None:
        self._records = np.zeros(size, dtype)  # whose pages cost nothing until they are used
        self.stop = first

    def append(self, record: tuple[Any, ...], needed: int) -> int:
        """`needed` is the oldest record that must stay. Returns the new one's number."""
        if self.stop - needed >= len(self._records):
            self._make_room(needed, 1)
        self._records[self.stop % len(self._records)] = record
        self.stop += 1
        return self.stop - 1

    def extend(self, records: Array, needed: int) -> None:
        if self.stop + len(records) - needed > len(self._records):
            self._make_room(needed, len(records))
        self._records[
            np.arange(self.stop, self.stop + len(records), dtype=np.int64) % len(self._records)
        ] = records
        self.stop += len(records)

    def take(self, numbers: Array) -> Array:
        return self._records.take(numbers % len(self._records))

    def since(self, first: int, stop: int | None = None) -> Array:
        return self.take(np.arange(first, self.stop if stop is None else stop, dtype=np.int64))

    def get(self, name: str, number: int) -> int:
        return int(self._records[name][number % len(self._records)])

    def set(self, name: str, numbers: Array | int, values: Array | int) -> None:
        self._records[name][numbers % len(self._records)] = values

    def _make_room(self, needed: int, more: int) -> None:
        old, size = self._records, (self.stop - needed + more) * 9 // 8 + 1
        records = np.zeros(size, old.dtype)
        for start in range(needed, self.stop, 1 << 16):
            numbers = np.arange(start, min(start + (1 << 16), self.stop), dtype=np.int64)
            records[numbers % size] = old[numbers % len(old)]
        self._records = records
