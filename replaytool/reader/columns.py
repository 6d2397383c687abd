"""One stored array, read by mapping, by positional reads, or by decoding."""

import mmap
from collections import deque
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from replaytool import system
from replaytool.fields import Array
from replaytool.layout.arrays import ArraySpec
from replaytool.layout.shards import Shard, as_bytes
from replaytool.lazy import cached
from replaytool.reader.decoding import Decoding
from replaytool.reader.memory_map import Residency, ShardLocation, map_shards

_READ_AHEAD_BYTES = 128 << 10
_LARGE_BYTES = 16 << 20

# Open shards of all columns, oldest first. Forgetting one closes it once no read is using it.
_open_shards: dict[tuple[int, int], Shard] = {}


def _max_open_shards() -> int:
    return max(4, min(256, system.max_open_files() // 8))


class Column:
    """Reads rows of one array.

    `mapped` allows views. With a `residency` the array is too large to keep resident, so its
    views are charged there, and copies bypass the map. `threads` are for decoding.
    """

    def __init__(
        self,
        root: Path,
        array: ArraySpec,
        store_id: str,
        mapped: bool = False,
        residency: Residency | None = None,
        threads: int = 1,
    ) -> None:
        self._opened: set[int] = set()
        self.array = array
        self.dtype = np.dtype(array.dtype)
        self.is_encoded = not array.codec.is_plain
        self._threads = threads
        self._root = root
        self._store_id = store_id
        self._mapped = mapped
        self._residency = residency
        self._untouched = array.nbytes > _LARGE_BYTES
        self._is_warmed = False
        self._last_chunk: tuple[int, memoryview] | None = None

    def __del__(self) -> None:
        for number in self._opened:
            _open_shards.pop((id(self), number), None)

    @cached
    def resident(self) -> Array | None:
        """The whole array as one view, if there is one and it may be touched freely."""
        return self._view if self._residency is None else None

    def read(self, start: int, stop: int) -> Array:
        """These rows, read-only: a view where they are mapped in one piece, and else a copy."""
        array, places = self.array, self._places
        if self._view is not None:
            span, offset, rows = places[0][0], start * array.row_bytes, self._view[start:stop]
        elif places and start // array.shard_rows == (stop - 1) // array.shard_rows:
            number, first = divmod(start, array.shard_rows)
            span, offset = places[number]
            offset += first * array.row_bytes
            rows = self._rows_at(span, offset, stop - start)
        else:
            rows = self.copy(start, stop)
            rows.flags.writeable = False
            return rows
        if self._residency is not None:
            self._residency.charge(span, offset, offset + rows.nbytes)
        return rows

    def copy(self, start: int, stop: int) -> Array:
        out = np.empty((stop - start, *self.array.row_shape), self.dtype)
        decoding = Decoding(self._threads)
        self._fill(as_bytes(out).data, start, decoding)
        decoding.finish()
        return out

    def gather(self, rows: Array, out: Array | None, decoding: Decoding) -> Array:
        """Copy the numbered rows, into `out` if it is given, by the time `decoding` finishes."""
        # One batch is not worth mapping a large array for, nor bringing its huge pages in.
        direct, self._untouched = self._untouched, False
        if not direct and self.resident is not None:
            # With mode="raise", NumPy would copy through a temporary buffer.
            return self.resident.take(rows, 0, out, "clip")
        if out is None:
            out = self.room_for(rows)
        memory, row_bytes, offset = as_bytes(out).data, self.array.row_bytes, 0
        for start, stop in _runs(rows):
            end = offset + (stop - start) * row_bytes
            self._fill(memory[offset:end], start, decoding)
            offset = end
        return out

    def take(self, rows: Array) -> Array:
        values = self.gather(rows, None, decoding := Decoding(self._threads))
        decoding.finish()
        return values

    def gather_where(self, where: Array, rows: Array, out: Array, decoding: Decoding) -> None:
        """As `out[where] = self.gather(rows)`."""
        if not self.is_encoded:
            out[where] = self.gather(rows, None, decoding)
            return
        memory, size = as_bytes(out).data, self.array.row_bytes
        for place, row in zip(np.flatnonzero(where).tolist(), rows.tolist(), strict=True):
            decoding.want(self, memory[place * size : (place + 1) * size], row)

    def room_for(self, rows: Array) -> Array:
        return np.empty((*rows.shape, *self.array.row_shape), self.dtype)

    def files(self, start: int, stop: int) -> list[bytes]:
        """These rows of an array that has a chunk for each, as they are stored."""
        pieces = self._by_shard(start, stop)
        return [bytes(shard.chunk(n)) for shard, first, last in pieces for n in range(first, last)]

    def chunk(self, number: int) -> memoryview:
        # Keeping the last chunk spares a loop over neighbouring rows most of its decoding.
        last = self._last_chunk
        if last is None or last[0] != number:
            last = number, np.empty(self.array.chunk_bytes, np.uint8).data
            self.decode_into(last[1], number)
            self._last_chunk = last
        return last[1]

    def decode_into(self, out: memoryview, number: int) -> None:
        shard, within = divmod(number, self.array.chunks_per_shard)
        self._shard(shard).decode_into(out, within)

    def prefetch(self, rows: Array) -> None:
        if self._is_read_whole(rows) or self.array.nbytes <= _READ_AHEAD_BYTES * len(rows):
            return  # all of it comes within a batch or two
        for start, stop in _runs(rows):
            for shard, first, last in self._by_shard(start, stop):
                system.will_need(shard.fd, *shard.span(first, last))

    def warm(self, rows: Array) -> None:
        """Bring a resident array into the cache by one pass, if rows like these are far slower."""
        if self._is_read_whole(rows):
            self._is_warmed = True
            for shard, _, stop in self._by_shard(0, self.array.rows):
                deque(shard.pieces(stop), maxlen=0)

    def _is_read_whole(self, rows: Array) -> bool:
        are_short = rows[:1].size * self.array.row_bytes < _READ_AHEAD_BYTES
        return are_short and not self._is_warmed and self.resident is not None

    @cached
    def _places(self) -> list[ShardLocation]:
        return map_shards(self.array, self._open) if self._mapped else []

    @cached
    def _view(self) -> Array | None:
        """The whole array, if its shards touch."""
        array, places = self.array, self._places
        if not places or places[-1] != (places[0][0], (len(places) - 1) * array.shard_bytes):
            return None
        return self._rows_at(places[0][0], 0, array.rows)

    def _rows_at(self, span: mmap.mmap, offset: int, count: int) -> Array:
        flat = np.frombuffer(span, np.uint8, count * self.array.row_bytes, offset)
        return flat.view(self.dtype).reshape(count, *self.array.row_shape)

    def _fill(self, out: memoryview, start: int, decoding: Decoding) -> None:
        if self.is_encoded:
            decoding.want(self, out, start)
            return
        shard_bytes = self.array.shard_bytes
        number, offset = divmod(start * self.array.row_bytes, shard_bytes)
        while out:
            size = shard_bytes - offset
            self._shard(number).read_into(out[:size], offset)
            out, number, offset = out[size:], number + 1, 0

    def _by_shard(self, start: int, stop: int) -> Iterator[tuple[Shard, int, int]]:
        size = self.array.shard_rows
        for number in range(start // size, (stop - 1) // size + 1):
            base = number * size
            yield self._shard(number), max(start - base, 0), min(stop - base, size)

    def _open(self, number: int) -> Shard:
        return Shard(self._root, self.array, self._store_id, number)

    def _shard(self, number: int) -> Shard:
        key = id(self), number
        shard = _open_shards.get(key)
        if shard is None:
            for oldest in list(_open_shards)[: 1 - _max_open_shards()]:
                _open_shards.pop(oldest, None)
            self._opened.add(number)
            shard = _open_shards[key] = self._open(number)
        return shard


def _runs(rows: Array) -> Iterator[tuple[int, int]]:
    """The rows, in order, as ranges of consecutive numbers."""
    flat = rows.ravel()
    breaks = np.flatnonzero(flat[1:] != flat[:-1] + 1)
    starts = [int(flat[0]), *flat[breaks + 1].tolist()]
    stops = [*(flat[breaks] + 1).tolist(), int(flat[-1]) + 1]
    return zip(starts, stops, strict=True)
