"""`RemoteColumn`, which reads one array of a store that has a URL.

A shard is fetched when it is first opened, unless a read has already fetched all that it needs at
the same time, as `batch_plan` does. Once a whole array is in the cache, it is mapped and read
exactly as a local one is.
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from replaytool.fields import Array
from replaytool.layout.arrays import ArraySpec
from replaytool.lazy import cached
from replaytool.reader.columns import Column, Piece
from replaytool.reader.memory_map import ShardLocation, map_shards

if TYPE_CHECKING:
    from replaytool.layout.remote_folder import RemoteFolder, ShardId


class RemoteColumn(Column):
    """A reader of one array whose shards are fetched into a cache."""

    folder: "RemoteFolder"

    def __init__(self, folder: "RemoteFolder", array: ArraySpec, *options: Any) -> None:
        super().__init__(folder, array, *options)
        self._known_cached = 0  # how many of the first shards were last seen in the cache
        folder.holders.add(self)

    @property
    def is_local(self) -> bool:
        total = self.array.num_shards
        if self._known_cached == total:
            return True
        known = self._first_missing(self._known_cached)
        if known == total:
            known = self._first_missing(0)  # another process may have evicted an earlier one
        self._known_cached = known
        if known == total:
            self._unmap()
        return known == total

    def release(self) -> None:
        """Close and unmap the shards. Arrays that were handed out keep their own mappings."""
        if self._known_cached == self.array.num_shards:
            self._first_missing(0)  # reading them has not counted as using them
        self._known_cached = 0
        self._close_shards()
        self._unmap()

    def shards_at(self, rows: Array) -> list["ShardId"]:
        """Return the shards that hold these rows."""
        numbers = set((rows.ravel() // self.array.shard_rows).tolist())
        return [(self.array.path, number) for number in sorted(numbers)]

    def shards_between(self, spans: Iterable[tuple[int, int]]) -> list["ShardId"]:
        """Return the shards that hold the rows from each start to its stop."""
        size = self.array.shard_rows
        return [
            (self.array.path, number)
            for start, stop in spans
            for number in range(start // size, (stop - 1) // size + 1)
        ]

    def copy(self, start: int, stop: int) -> Array:
        if not self.is_local:
            self.folder.fetch(self.shards_between([(start, stop)]))
        return super().copy(start, stop)

    def take(self, rows: Array, out: Array | None = None) -> Array:
        if not self.is_local:
            self.folder.fetch(self.shards_at(rows))
        return super().take(rows, out)

    def prefetch(self, rows: Array) -> None:
        if self.is_local:
            super().prefetch(rows)

    def disk_bytes(self, first_rows: Array, last_rows: Array) -> int:
        """Estimate the size of the shards that hold these episodes, from one of those shards."""
        size = self.array.shard_rows
        steps = np.zeros(self.array.num_shards + 1, np.int64)
        np.add.at(steps, first_rows // size, 1)
        np.add.at(steps, last_rows // size + 1, -1)
        numbers = np.flatnonzero(steps.cumsum()).tolist()
        [first_bytes] = self.folder.sizes([(self.array.path, numbers[0])])
        rows = list(map(self.array.rows_in_shard, numbers))
        return first_bytes * sum(rows) // rows[0]

    @cached
    def _locations(self) -> list[ShardLocation]:
        return map_shards(self.array, self._open) if self._mapped and self.is_local else []

    def _in_reading_order(self, pieces: Iterable[Piece]) -> Iterable[Piece]:
        """Sort by row, so that a read which needs more than the cache fetches each shard once."""
        return pieces if self.is_local else sorted(pieces)

    def _unmap(self) -> None:
        for name in ("resident", "_view", "_locations"):
            vars(self).pop(name, None)

    def _first_missing(self, start: int) -> int:
        """Return the first shard from `start` on that is not cached, or the number of shards."""
        numbers = range(start, self.array.num_shards)
        missing = (n for n in numbers if not self.folder.is_cached((self.array.path, n)))
        return next(missing, numbers.stop)
