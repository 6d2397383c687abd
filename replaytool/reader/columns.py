"""`Column`, which reads rows from one array of a store. All step data is read through it.

On disk, an array is split along its rows into files called shards, and each shard into chunks,
which are the unit of compression. A column reads them in one of three ways:

- An uncompressed array is memory-mapped, so that its rows can be returned as views.
- If it cannot be mapped, or is too large to stay in memory, copies are made by positional reads
  (reads at a given offset of a file).
- A compressed ("encoded") array is decoded a chunk at a time, by `decoding`.
"""

import mmap
from collections import deque
from collections.abc import Iterable, Iterator
from typing import TypeVar

import numpy as np

from replaytool import system
from replaytool.errors import damaged_store
from replaytool.fields import Array
from replaytool.frames import Chunk, EncodedFrames
from replaytool.layout.arrays import ArraySpec
from replaytool.layout.codecs import LossyCodec
from replaytool.layout.folders import Folder
from replaytool.layout.shards import Shard, as_bytes
from replaytool.lazy import cached
from replaytool.reader.decoding import Decoding
from replaytool.reader.memory_map import Residency, ShardLocation, map_shards

Piece = TypeVar("Piece", bound=tuple[int, ...])

_READ_AHEAD_BYTES = 128 << 10
_LARGE_BYTES = 16 << 20

# The open shards of all columns, oldest first. A shard that is removed from here closes its file
# as soon as no read is using it.
_open_shards: dict[tuple[int, int], Shard] = {}


def _max_open_shards() -> int:
    return max(4, min(256, system.max_open_files() // 8))


class Column:
    """A reader of the rows of one stored array.

    If `mapped`, the array is memory-mapped where possible. A `residency` is given for an array
    that is too large to stay in memory: its views are counted against that budget, and its copies
    use positional reads. `threads` is the most threads to decode with.
    """

    def __init__(
        self,
        folder: Folder,
        array: ArraySpec,
        mapped: bool = False,
        residency: Residency | None = None,
        threads: int = 1,
    ) -> None:
        self._opened_shards: set[int] = set()
        self.array = array
        self.dtype = np.dtype(array.dtype)
        self.is_encoded = not array.codec.is_plain
        self.has_followers = isinstance(array.codec, LossyCodec) and array.codec.group_size > 1
        self._threads = threads
        self.folder = folder
        self._mapped = mapped
        self._residency = residency
        self._is_large_and_unread = array.nbytes > _LARGE_BYTES
        self._is_warmed = False
        self._last_chunk: tuple[int, memoryview] | None = None

    def __del__(self) -> None:
        self._close_shards()

    @property
    def is_local(self) -> bool:
        """Whether every shard is on this machine. It is false only for a `RemoteColumn`."""
        return True

    @cached
    def resident(self) -> Array | None:
        """The whole array as one view, or None if it has none or exceeds the memory budget."""
        return self._view if self._residency is None else None

    def read(self, start: int, stop: int) -> Array:
        """Return these rows, read-only: a view if they are mapped in one piece, or a copy."""
        array = self.array
        locations = self._locations
        view = self._view
        if view is not None and locations:
            mapping = locations[0][0]
            offset = start * array.row_bytes
            rows = view[start:stop]
        elif locations and start // array.shard_rows == (stop - 1) // array.shard_rows:
            number, first = divmod(start, array.shard_rows)
            mapping, offset = locations[number]
            offset += first * array.row_bytes
            rows = self._rows_at(mapping, offset, stop - start)
        else:
            rows = self.copy(start, stop)
            rows.flags.writeable = False
            return rows
        if self._residency is not None:
            self._residency.charge(mapping, offset, offset + rows.nbytes)
        return rows

    def copy(self, start: int, stop: int) -> Array:
        """Return a writable copy of these rows, without using the memory map."""
        out = np.empty((stop - start, *self.array.row_shape), self.dtype)
        decoding = Decoding(self._threads)
        self._read_into(as_bytes(out).data, start, decoding)
        decoding.finish()
        return out

    def gather(self, rows: Array, out: Array | None, decoding: Decoding) -> Array:
        """Copy the rows with these numbers into `out`, or into a new array, and return it.

        The values of a compressed array are only there once `decoding` has finished.
        """
        # A single batch is not worth mapping a large array for, nor loading its huge pages.
        skip_map = self._is_large_and_unread
        self._is_large_and_unread = False
        resident = None if skip_map else self.resident
        if resident is not None:
            # With mode="raise", NumPy would copy through a temporary buffer.
            return resident.take(rows, 0, out, "clip")
        if out is None:
            out = self.allocate(rows)
        memory = as_bytes(out).data
        row_bytes = self.array.row_bytes
        offset = 0
        pieces = []
        for start, stop in _consecutive_ranges(rows):
            end = offset + (stop - start) * row_bytes
            pieces.append((start, offset, end))
            offset = end
        for start, offset, end in self._in_reading_order(pieces):
            self._read_into(memory[offset:end], start, decoding)
        return out

    def take(self, rows: Array, out: Array | None = None) -> Array:
        """Return a copy of the rows with these numbers, already decoded, in `out` if given."""
        decoding = Decoding(self._threads)
        values = self.gather(rows, out, decoding)
        decoding.finish()
        return values

    def gather_where(self, where: Array, rows: Array, out: Array, decoding: Decoding) -> None:
        """Copy the rows with these numbers into `out[where]`, by the time `decoding` finishes."""
        if not self.is_encoded:
            out[where] = self.gather(rows, None, decoding)
            return
        memory = as_bytes(out).data
        size = self.array.row_bytes
        pieces = zip(rows.tolist(), np.flatnonzero(where).tolist(), strict=True)
        for row, entry in self._in_reading_order(pieces):
            decoding.request(self, memory[entry * size : (entry + 1) * size], row)

    def allocate(self, rows: Array) -> Array:
        """Return an uninitialised array of the right shape and dtype for these rows."""
        return np.empty((*rows.shape, *self.array.row_shape), self.dtype)

    def files(self, start: int, stop: int) -> list[bytes]:
        """Return the stored bytes of each row, such as a JPEG file. A chunk must be one row."""
        return [bytes(self._stored(number)) for number in range(start, stop)]

    def encoded(self, start: int, stop: int) -> EncodedFrames:
        """Return these rows of an array with a lossy codec, without decoding them."""
        codec = self.array.codec
        assert isinstance(codec, LossyCodec)
        files = self.files(start, stop)
        previous = bytes(self._stored(start - 1)) if codec.is_follower(files[0]) else None
        pairs = zip([previous, *files], files, strict=False)
        keys = [key if codec.is_follower(file) else None for key, file in pairs]
        return EncodedFrames(files, codec, keys, is_stored=True)

    def is_follower(self, number: int) -> bool:
        """Return whether a chunk is predicted from the one before it, which is its key frame."""
        return self._grouped_codec is not None and self._grouped_codec.is_follower(
            self._stored(number)
        )

    def chunk(self, number: int) -> memoryview:
        """Return the decoded bytes of one chunk."""
        # Keeping the last chunk saves a loop over neighbouring rows most of its decoding.
        last = self._last_chunk
        if last is None or last[0] != number:
            last = number, np.empty(self.array.chunk_bytes, np.uint8).data
            self.decode_into(last[1], number)
            self._last_chunk = last
        return last[1]

    def decode_into(self, out: memoryview, number: int, key_out: memoryview | None = None) -> None:
        """Decode one whole chunk into `out`. A follower's key frame can go into `key_out`."""
        shard_number, within = divmod(number, self.array.chunks_per_shard)
        shard = self._shard(shard_number)
        codec = self._grouped_codec
        if codec is None:
            shard.decode_into(out, within)
            return
        chunks, outs = [shard.chunk(within)], [key_out, out]
        if codec.is_follower(chunks[0]):
            chunks.insert(0, self._stored(number - 1))
        frames = [None if o is None else np.ndarray(codec.frame_shape, np.uint8, o) for o in outs]
        try:
            codec.decode_group(chunks, frames[-len(chunks) :])
        except ValueError as error:
            raise shard.damaged_chunk(within, error) from error

    def prefetch(self, rows: Array) -> None:
        """Ask the operating system to read these rows from disk in the background."""
        if self._should_warm(rows) or self.array.nbytes <= _READ_AHEAD_BYTES * len(rows):
            return  # the whole array will be cached within a batch or two
        for start, stop in _consecutive_ranges(rows):
            for shard, first, last in self._by_shard(start, stop):
                system.will_need(shard.fd, *shard.span(first, last))

    def warm(self, rows: Array) -> None:
        """Read the whole array into the page cache, if reading rows like these is far slower."""
        if self._should_warm(rows):
            self._is_warmed = True
            for shard, _, stop in self._by_shard(0, self.array.rows):
                deque(shard.pieces(stop), maxlen=0)  # read and discard

    def _in_reading_order(self, pieces: Iterable[Piece]) -> Iterable[Piece]:
        """Return tuples that each start with a row, in the order in which to read them."""
        return pieces

    def _should_warm(self, rows: Array) -> bool:
        """Return whether the array fits in memory, is read in short pieces, and is not warm yet."""
        are_short = rows[:1].size * self.array.row_bytes < _READ_AHEAD_BYTES
        return are_short and not self._is_warmed and self.resident is not None

    @cached
    def _locations(self) -> list[ShardLocation]:
        """Where each shard is mapped. The list is empty if the array is not mapped."""
        return map_shards(self.array, self._open) if self._mapped else []

    @cached
    def _view(self) -> Array | None:
        """The whole array as one view, if its shards are mapped with no gaps between them."""
        locations = self._locations
        if not locations:
            return None
        mapping = locations[0][0]
        if locations[-1] != (mapping, (len(locations) - 1) * self.array.shard_bytes):
            return None
        return self._rows_at(mapping, 0, self.array.rows)

    def _rows_at(self, mapping: mmap.mmap, offset: int, count: int) -> Array:
        """Return a view of `count` rows that start at this byte of a mapping."""
        flat = np.frombuffer(mapping, np.uint8, count * self.array.row_bytes, offset)
        return flat.view(self.dtype).reshape(count, *self.array.row_shape)

    def _read_into(self, out: memoryview, start: int, decoding: Decoding) -> None:
        """Fill `out` with the rows from `start` on, by positional reads or through `decoding`."""
        if self.is_encoded:
            decoding.request(self, out, start)
            return
        shard_bytes = self.array.shard_bytes
        number, offset = divmod(start * self.array.row_bytes, shard_bytes)
        while out:
            size = shard_bytes - offset
            self._shard(number).read_into(out[:size], offset)
            out = out[size:]
            number += 1
            offset = 0

    def _by_shard(self, start: int, stop: int) -> Iterator[tuple[Shard, int, int]]:
        """Yield each shard that holds part of these rows, with that part's start and stop in it."""
        size = self.array.shard_rows
        for number in range(start // size, (stop - 1) // size + 1):
            base = number * size
            yield self._shard(number), max(start - base, 0), min(stop - base, size)

    @cached
    def _grouped_codec(self) -> LossyCodec | None:
        """The array's codec, if some of its frames are predicted from others."""
        codec = self.array.codec
        return codec if isinstance(codec, LossyCodec) and self.has_followers else None

    def _stored(self, number: int) -> Chunk:
        """Return a chunk as it is stored."""
        if number < 0:
            raise damaged_store(self._shard(0).path, "the first frame is not a key frame")
        shard, within = divmod(number, self.array.chunks_per_shard)
        return self._shard(shard).chunk(within)

    def _open(self, number: int) -> Shard:
        return self.folder.open(self.array, number)

    def _close_shards(self) -> None:
        for number in list(self._opened_shards):
            _open_shards.pop((id(self), number), None)

    def _shard(self, number: int) -> Shard:
        """Return an open shard, and drop the oldest ones if too many are open."""
        key = id(self), number
        shard = _open_shards.get(key)
        if shard is None:
            for oldest in list(_open_shards)[: 1 - _max_open_shards()]:
                _open_shards.pop(oldest, None)
            self._opened_shards.add(number)
            shard = _open_shards[key] = self._open(number)
        return shard


def _consecutive_ranges(rows: Array) -> Iterator[tuple[int, int]]:
    """Return the (start, stop) of each run of consecutive numbers in `rows`, in order."""
    flat = rows.ravel()
    breaks = np.flatnonzero(flat[1:] != flat[:-1] + 1)
    starts = [int(flat[0]), *flat[breaks + 1].tolist()]
    stops = [*(flat[breaks] + 1).tolist(), int(flat[-1]) + 1]
    return zip(starts, stops, strict=True)
