"""Writing one shard from spool files. Jobs are independent, so they can run on any machine."""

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

# Linux caches a file in pages as large as its writes. Huge ones are faster to map and to copy from.
_HUGE_PAGE_BYTES = 2 << 20


@dataclass
class ShardJob:
    """The rows that shard `number` of `array` already has under `root`, followed by `extents`."""

    store_id: str
    array: ArraySpec
    number: int
    root: Path
    files: dict[int, tuple[str, Array | None]]  # each one's path, and how to recode its text
    extents: Array
    scratch: Path

    def __call__(self) -> tuple[Path, ValueRange]:
        """Write and sync the shard under a scratch name. Returns it and the new rows' range."""
        with closing(_Encoder(self.array, disk.unique_path(self.scratch))) as encoder:
            if (kept := self.array.rows_in_shard(self.number)) > 0:
                for piece in self._old_shard().pieces(kept):
                    for room, done in encoder.rooms(len(piece)):
                        room[:] = piece[done : done + len(room)]
            encoder.start_measuring()
            for extents in self._extents_by_file():
                self._copy(extents, encoder)
            encoder.finish(self.store_id, self.number)
        return encoder.file.path, encoder.range

    def _old_shard(self) -> Shard:
        old = Shard(self.root, self.array, self.store_id, self.number)
        old.check()  # or a fresh checksum would vouch for damaged rows
        return old

    def _extents_by_file(self) -> list[Array]:
        return np.split(self.extents, np.flatnonzero(np.diff(self.extents["file"])) + 1)

    def _copy(self, extents: Array, encoder: "_Encoder") -> None:
        if extents["file"][0] == ZEROS:
            for room, _ in encoder.rooms(int(extents["size"].sum())):
                room[:] = 0
            return
        path, lookup = self.files[int(extents["file"][0])]
        with disk.writing(Path(path)), open(path, "rb", buffering=0) as file:
            for offset, size in extents[["offset", "size"]].tolist():
                for room, done in encoder.rooms(size):
                    _read_into(room.data, file, offset + done)
                    if lookup is not None:
                        codes = room.view(CODE_DTYPE)
                        codes[:] = lookup[codes]


class FrameShardJob(ShardJob):
    """Each extent is a chunk that is already encoded, so nothing is decoded or encoded again."""

    def __call__(self) -> tuple[Path, ValueRange]:
        sizes, checksum, pending = [], 0, bytearray()
        with closing(disk.NewFile(disk.unique_path(self.scratch))) as file:
            for chunk in self._chunks():
                if len(pending) >= _HUGE_PAGE_BYTES:
                    checksum = crc32c(pending, checksum)
                    file.append(pending)
                    pending = bytearray()
                pending += chunk
                pending += (after := trailer(self.array, chunk))
                sizes.append(len(chunk) + len(after))
            place = self.array, self.store_id, self.number
            file.append(pending + footer(*place, len(sizes), sizes, crc32c(pending, checksum)))
            file.sync()
        return file.path, ValueRange()

    def _chunks(self) -> Iterator[bytes | memoryview]:
        if (kept := self.array.rows_in_shard(self.number)) > 0:
            yield from map(self._old_shard().chunk, range(kept))
        for extents in self._extents_by_file():
            if extents["file"][0] == ZEROS:
                blank = self.array.codec.encode(np.zeros(self.array.row_bytes, np.uint8))
                yield from [bytes(blank)] * len(extents)
                continue
            path = self.files[int(extents["file"][0])][0]
            with disk.writing(Path(path)), open(path, "rb", buffering=0) as file:
                for offset, size in extents[["offset", "size"]].tolist():
                    _read_into(chunk := np.empty(size, np.uint8).data, file, offset)
                    yield chunk


def _read_into(out: memoryview, file: BinaryIO, offset: int) -> None:
    if system.preadv(file.fileno(), [out], offset) != len(out):
        raise DiskError(f"{file.name}: this work file is cut short. Run again.")


class _Encoder:
    """Streams bytes into a shard file through one small buffer."""

    def __init__(self, array: ArraySpec, path: Path) -> None:
        self.file = disk.NewFile(path)
        self.range = ValueRange()
        self._array = array
        size = math.lcm(array.chunk_bytes, _HUGE_PAGE_BYTES)
        if size > 4 * _HUGE_PAGE_BYTES:
            size = -(-4 * _HUGE_PAGE_BYTES // array.chunk_bytes) * array.chunk_bytes
        self._buffer = np.empty(size, np.uint8)
        self._filled = self._total = self._checksum = 0
        self._measured_from: int | None = None
        self._sizes: list[int] = []

    def rooms(self, size: int) -> Iterator[tuple[Array, int]]:
        """Places for the next `size` bytes, each with how many came before it."""
        done = 0
        while done < size:
            if self._filled == len(self._buffer):
                self._flush()
            room = self._buffer[self._filled : self._filled + size - done]
            yield room, done
            self._filled += len(room)
            done += len(room)

    def start_measuring(self) -> None:
        self._measured_from = self._filled

    def finish(self, store_id: str, number: int) -> None:
        self._flush()
        rows = self._total // self._array.row_bytes
        self.file.append(footer(self._array, store_id, number, rows, self._sizes, self._checksum))
        self.file.sync()

    def close(self) -> None:
        self.file.close()

    def _flush(self) -> None:
        array, filled = self._array, self._filled
        if self._measured_from is not None:
            if len(new := self._buffer[self._measured_from : filled]):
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
