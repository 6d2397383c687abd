"""Jobs that each write one shard, by copying episodes' bytes out of temporary spool files.

A shard is one file of a store's array, and `layout.shards` defines its format. `Staging` creates
the jobs. They are independent and can be pickled, so they can run in any worker process, on any
machine that can reach the files.
"""

import math
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from replaytool import system
from replaytool.errors import DiskError
from replaytool.fields import Array
from replaytool.layout.arrays import ArraySpec
from replaytool.layout.checksums import crc32c
from replaytool.layout.shards import Shard, footer, trailer
from replaytool.schema import CODE_DTYPE
from replaytool.store import disk
from replaytool.store.spooled import ZEROS
from replaytool.store.value_range import ValueRange

# Linux caches a file in pages as large as the writes that made it, and huge pages are faster to map
# and to copy from. So shards are written in pieces of at least this size.
_HUGE_PAGE_BYTES = 2 << 20


@dataclass
class ShardJob:
    """A callable that writes one shard: the rows that it already has, followed by new ones.

    Attributes:
        store_id: The id to stamp on the file.
        array: The array as it was before the new rows.
        number: The shard's index in the array.
        root: The store folder that has the shard's existing rows, if there are any.
        files: For each spool file's number, its path and, for text, an array that translates its
            codes into the store's.
        extents: The ranges of bytes in those files to append, in order.
        scratch: The folder in which to write the result.
    """

    store_id: str
    array: ArraySpec
    number: int
    root: Path
    files: dict[int, tuple[str, Array | None]]
    extents: Array
    scratch: Path

    def __call__(self) -> tuple[Path, ValueRange]:
        """Write and sync the shard. Return its temporary path, and the range of the new values."""
        with closing(_Encoder(self.array, disk.unique_path(self.scratch))) as encoder:
            old_rows = self.array.rows_in_shard(self.number)
            if old_rows > 0:
                for piece in self._old_shard().pieces(old_rows):
                    for target, done in encoder.buffer_slices(len(piece)):
                        target[:] = piece[done : done + len(target)]
            encoder.start_measuring()
            for extents in self._extents_by_file():
                self._copy(extents, encoder)
            encoder.finish(self.store_id, self.number)
        return encoder.file.path, encoder.range

    def _old_shard(self) -> Shard:
        """Open the existing version of the shard, and verify its checksum."""
        old = Shard(self.root, self.array, self.store_id, self.number)
        old.check()  # otherwise damaged rows would be copied, and get a valid new checksum
        return old

    def _extents_by_file(self) -> list[Array]:
        """Split the extents into consecutive runs that come from the same file."""
        return np.split(self.extents, np.flatnonzero(np.diff(self.extents["file"])) + 1)

    def _copy(self, extents: Array, encoder: "_Encoder") -> None:
        """Pass the bytes of extents from one file to the encoder, translating any text codes."""
        if extents["file"][0] == ZEROS:
            for target, _ in encoder.buffer_slices(int(extents["size"].sum())):
                target[:] = 0
            return
        path, lookup = self.files[int(extents["file"][0])]
        with disk.writing(Path(path)), open(path, "rb", buffering=0) as file:
            for offset, size in extents[["offset", "size"]].tolist():
                for target, done in encoder.buffer_slices(size):
                    _read_into(target.data, file, offset + done)
                    if lookup is not None:
                        codes = target.view(CODE_DTYPE)
                        codes[:] = lookup[codes]


class FrameShardJob(ShardJob):
    """A job whose extents are frames that are already encoded, so it only copies them."""

    def __call__(self) -> tuple[Path, ValueRange]:
        sizes = []
        checksum = 0
        pending = bytearray()
        with closing(disk.NewFile(disk.unique_path(self.scratch))) as file:
            for chunk in self._chunks():
                if len(pending) >= _HUGE_PAGE_BYTES:
                    checksum = crc32c(pending, checksum)
                    file.append(pending)
                    pending = bytearray()
                pending += chunk
                chunk_trailer = trailer(self.array, chunk)
                pending += chunk_trailer
                sizes.append(len(chunk) + len(chunk_trailer))
            checksum = crc32c(pending, checksum)
            pending += footer(self.array, self.store_id, self.number, len(sizes), sizes, checksum)
            file.append(pending)
            file.sync()
        return file.path, ValueRange()

    def _chunks(self) -> Iterator[bytes | memoryview]:
        """Yield the shard's encoded chunks: first the existing ones, then the new ones."""
        old_rows = self.array.rows_in_shard(self.number)
        if old_rows > 0:
            yield from map(self._old_shard().chunk, range(old_rows))
        for extents in self._extents_by_file():
            if extents["file"][0] == ZEROS:
                blank = self.array.codec.encode(np.zeros(self.array.row_bytes, np.uint8))
                yield from [bytes(blank)] * len(extents)
                continue
            path = self.files[int(extents["file"][0])][0]
            with disk.writing(Path(path)), open(path, "rb", buffering=0) as file:
                for offset, size in extents[["offset", "size"]].tolist():
                    chunk = np.empty(size, np.uint8).data
                    _read_into(chunk, file, offset)
                    yield chunk


def _read_into(out: memoryview, file: BinaryIO, offset: int) -> None:
    if system.preadv(file.fileno(), [out], offset) != len(out):
        raise DiskError(
            f"{file.name}: this temporary file is shorter than when replaytool wrote it. "
            "Make sure that no other program changes its folder, then run again."
        )


class _Encoder:
    """Encodes a stream of bytes as chunks, and writes them to a shard through one small buffer."""

    def __init__(self, array: ArraySpec, path: Path) -> None:
        self.file = disk.NewFile(path)
        self.range = ValueRange()
        self._array = array
        # The buffer holds whole chunks and, unless that makes it too large, whole huge pages.
        size = math.lcm(array.chunk_bytes, _HUGE_PAGE_BYTES)
        if size > 4 * _HUGE_PAGE_BYTES:
            size = -(-4 * _HUGE_PAGE_BYTES // array.chunk_bytes) * array.chunk_bytes
        self._buffer = np.empty(size, np.uint8)
        self._filled = 0
        self._total = 0
        self._checksum = 0
        self._measured_from: int | None = None
        self._sizes: list[int] = []

    def buffer_slices(self, size: int) -> Iterator[tuple[Array, int]]:
        """Yield slices of the buffer for the caller to fill with the next `size` bytes.

        Each slice comes with its offset within those bytes.
        """
        done = 0
        while done < size:
            if self._filled == len(self._buffer):
                self._flush()
            target = self._buffer[self._filled : self._filled + size - done]
            yield target, done
            self._filled += len(target)
            done += len(target)

    def start_measuring(self) -> None:
        """Include the values from this point on in `range`."""
        self._measured_from = self._filled

    def finish(self, store_id: str, number: int) -> None:
        """Write the remaining rows and the footer, and sync the file."""
        self._flush()
        rows = self._total // self._array.row_bytes
        self.file.append(footer(self._array, store_id, number, rows, self._sizes, self._checksum))
        self.file.sync()

    def close(self) -> None:
        self.file.close()

    def _flush(self) -> None:
        """Encode and write the buffered bytes, padding the last chunk with zeros."""
        array = self._array
        filled = self._filled
        if self._measured_from is not None:
            new = self._buffer[self._measured_from : filled]
            if len(new):
                self.range = self.range.join(ValueRange.of(new.view(array.dtype)))
            self._measured_from = 0
        padded = self._buffer[: array.padded_bytes(filled // array.row_bytes)]
        padded[filled:] = 0
        chunks = padded.reshape(-1, array.chunk_bytes)
        encoded = [array.codec.encode(chunk) for chunk in chunks]
        self._sizes += map(len, encoded)
        data = padded if array.codec.is_plain else b"".join(map(bytes, encoded))
        self.file.append(data)
        self._checksum = crc32c(data, self._checksum)
        self._total += filled
        self._filled = 0
