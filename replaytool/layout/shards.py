"""A shard file: the chunks back to back, then a stamp, then Zarr's chunk index.

Zarr allows gaps between the chunks and the index. The stamp sits in that gap and says which
store, array and position the file belongs to, so a stray file can never pass for the right one.
"""

import os
import struct
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from replaytool import system
from replaytool.errors import DamagedStoreError, damaged_store, missing_file, unreadable_file
from replaytool.fields import Array
from replaytool.layout.arrays import ArraySpec
from replaytool.layout.checksums import crc32c
from replaytool.layout.manifest import METADATA, read_metadata
from replaytool.lazy import cached

_MAGIC = b"RPLY"
_STAMP = struct.Struct("<4s16sIQQQ")  # magic, store id, path hash, number, rows, payload bytes
_CHECKSUM = struct.Struct("<I")
_ABSENT = 2**64 - 1
_READ_BYTES = 1 << 20


def as_bytes(values: Array) -> Array:
    """The memory of a contiguous array, as a flat uint8 view."""
    return values.reshape(-1).view(np.uint8)


def footer_bytes(array: ArraySpec) -> int:
    return _STAMP.size + _CHECKSUM.size + 16 * array.chunks_per_shard + _CHECKSUM.size


def trailer(array: ArraySpec, chunk: bytes | memoryview) -> bytes:
    """What follows a chunk. It lies in a gap, so that Zarr's chunk is the bare file."""
    return _CHECKSUM.pack(crc32c(chunk)) if array.codec.is_lossy else b""


def footer(
    array: ArraySpec, store_id: str, number: int, rows: int, sizes: list[int], payload_crc: int
) -> bytes:
    """All that follows a payload whose chunks have these `sizes`, with their trailers."""
    stamp = _STAMP.pack(_MAGIC, *_identity(array, store_id, number), rows, sum(sizes))
    index = np.full((array.chunks_per_shard, 2), _ABSENT, "<u8")
    lengths = np.array(sizes, np.int64)
    index[: len(sizes), 0] = np.cumsum(lengths) - lengths
    index[: len(sizes), 1] = lengths - _CHECKSUM.size * array.codec.is_lossy
    stamp += _CHECKSUM.pack(crc32c(stamp, payload_crc))
    return stamp + index.tobytes() + _CHECKSUM.pack(crc32c(index))


def _file(root: Path, array: ArraySpec, name: str) -> str:
    return os.sep.join((str(root), *array.path.split("/"), name))


def _identity(array: ArraySpec, store_id: str, number: int) -> tuple[bytes, int, int]:
    return bytes.fromhex(store_id), zlib.crc32(array.path.encode()), number


class Shard:
    """An open shard whose stamp and size have been checked. It closes when dropped.

    An append replaces the last shard with a longer one, so a file may hold more rows than
    `array` counts. The rows they share are the same.
    """

    fd = -1

    def __init__(self, root: Path, array: ArraySpec, store_id: str, number: int) -> None:
        self.path = _file(root, array, array.shard_name(number))
        self.array = array
        try:
            self.fd = system.open_file(self.path)
            payload_bytes = os.fstat(self.fd).st_size - footer_bytes(array)
        except (FileNotFoundError, NotADirectoryError) as error:
            raise missing_file(
                self.path, "missing, or removed since the store was opened"
            ) from error
        except OSError as error:
            raise unreadable_file(self.path, error) from error
        if payload_bytes <= 0:
            raise damaged_store(self.path, "cut short")
        magic, *identity, rows, stated = _STAMP.unpack(self._read(payload_bytes, _STAMP.size))
        if magic != _MAGIC or stated != payload_bytes:
            raise damaged_store(self.path, "cut short, lengthened, or not written by replaytool")
        if tuple(identity) != _identity(array, store_id, number):
            raise DamagedStoreError(
                f"{self.path}: belongs to another store or field. If the store was overwritten, "
                "open it again; if the file was copied here, restore the right one."
            )
        if rows < array.rows_in_shard(number):
            raise damaged_store(self.path, "holds fewer rows than the store counts")
        if array.codec.is_plain and payload_bytes != array.padded_bytes(rows):
            raise damaged_store(self.path, "its size does not match its rows")
        self.payload_bytes: int = payload_bytes
        self.rows: int = rows

    def __del__(self, close: Any = os.close) -> None:
        if self.fd >= 0:
            close(self.fd)

    def read_into(self, out: Array | memoryview, offset: int) -> None:
        """Fill the flat byte buffer `out` from the file."""
        try:
            done = system.preadv(self.fd, [out], offset)  # type: ignore[list-item, unused-ignore]
        except OSError as error:
            raise unreadable_file(self.path, error) from error
        if done < len(out):
            if not done:
                raise damaged_store(self.path, "cut short while it was being read")
            self.read_into(out[done:], offset + done)

    def chunk(self, number: int) -> bytes | memoryview:
        """The stored form of a chunk."""
        offset, size = self._index[number].tolist()
        if offset + size > self.payload_bytes:
            raise damaged_store(self.path, f"chunk {number} is missing")
        if not self.array.codec.is_lossy:
            return self._read(offset, size)
        data = memoryview(self._read(offset, size + _CHECKSUM.size))
        if trailer(self.array, data[:size]) != data[size:]:
            raise damaged_store(self.path, f"frame {number} does not match its checksum")
        return data[:size]

    def decode_into(self, out: Array | memoryview, chunk: int) -> None:
        """Fill `out`, which is one whole chunk long, by decoding that chunk."""
        data = self.chunk(chunk)
        try:
            self.array.codec.decode_into(out, data)
        except ValueError as error:
            raise damaged_store(self.path, f"chunk {chunk} is damaged ({error})") from error

    def span(self, first: int, stop: int) -> tuple[int, int]:
        """The offset and size of the bytes that hold these rows of the shard."""
        array = self.array
        if array.codec.is_plain:
            return first * array.row_bytes, (stop - first) * array.row_bytes
        begin = int(self._index[first // array.chunk_rows, 0])
        return begin, int(self._index[(stop - 1) // array.chunk_rows].sum()) - begin

    def pieces(self, rows: int) -> Iterator[Array]:
        """The first `rows` rows in bounded pieces of bytes, each valid until the next."""
        array = self.array
        step = array.chunk_bytes
        if array.codec.is_plain:
            step *= max(1, _READ_BYTES // step)
        buffer = np.empty(step, np.uint8)
        for offset in range(0, rows * array.row_bytes, step):
            piece = buffer[: rows * array.row_bytes - offset]
            if array.codec.is_plain:
                self.read_into(piece, offset)
            else:
                self.decode_into(buffer, offset // step)
            yield piece

    def check(self, on_read: Callable[[int, Array], None] = lambda offset, piece: None) -> None:
        """Compare every byte of the file with its checksums. `on_read` sees them go by."""
        covered = self.payload_bytes + _STAMP.size
        buffer = np.empty(min(covered, _READ_BYTES), np.uint8)
        running = 0
        for offset in range(0, covered, len(buffer)):
            piece = buffer[: covered - offset]
            self.read_into(piece, offset)
            running = crc32c(piece, running)
            on_read(offset, piece)
        if _CHECKSUM.pack(running) != self._read(covered, _CHECKSUM.size):
            raise damaged_store(self.path, "its bytes do not match their checksum")
        self._read_index()

    @cached
    def _index(self) -> Array:
        return self._read_index()

    def _read_index(self) -> Array:
        start = self.payload_bytes + _STAMP.size + _CHECKSUM.size
        data = self._read(start, 16 * self.array.chunks_per_shard + _CHECKSUM.size)
        index = data[: -_CHECKSUM.size]
        if _CHECKSUM.pack(crc32c(index)) != data[-_CHECKSUM.size :]:
            raise damaged_store(self.path, "its chunk index does not match its checksum")
        return np.frombuffer(index, "<u8").reshape(-1, 2)

    def _read(self, offset: int, size: int) -> bytes:
        try:
            data = system.pread(self.fd, size, offset)
        except OSError as error:
            raise unreadable_file(self.path, error) from error
        if len(data) < size:
            raise damaged_store(self.path, "cut short while it was being read")
        return data


def check_files(root: Path, array: ArraySpec, store_id: str) -> int:
    """Check an array's metadata and its files' sizes without reading data. Returns their total."""
    folder = _file(root, array, "")
    check_metadata(root, array)
    total = 0
    full = array.shard_bytes + footer_bytes(array)
    for number in range(array.num_shards):
        try:
            size = os.stat(folder + array.shard_name(number)).st_size
        except OSError:
            size = 0
        if not array.codec.is_plain or size != full:
            size = Shard(root, array, store_id, number).payload_bytes + footer_bytes(array)
        total += size
    return total


def check_metadata(root: Path, array: ArraySpec) -> None:
    path = _file(root, array, METADATA)
    found, expected = read_metadata(path), array.zarr_metadata()
    try:
        # An append lengthens each array just before it commits.
        expected["shape"][0] = max(found["shape"][0], array.rows)
        sound = all(found[key] == value for key, value in expected.items() if key != "attributes")
    except (LookupError, TypeError):
        sound = False
    if not sound:
        raise damaged_store(path, "does not describe the array that the store lists")
