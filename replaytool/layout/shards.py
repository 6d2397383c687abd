"""The format of a shard file, and how to read and check one.

A shard is one file that holds consecutive chunks of an array, and a chunk is a run of rows that is
encoded as a unit. The file has three parts: the chunks back to back (the payload), a stamp, and
Zarr's chunk index. The stamp and the index together are the footer.

Zarr allows gaps between the chunks and the index, so other libraries ignore the stamp. It records
which store, array and position the file belongs to, so that a stray file is never mistaken for the
right one. `store.shards` writes these files, and everything that reads a store uses `Shard`.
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
from replaytool.urls import Location, Url

_MAGIC = b"RPLY"
_STAMP = struct.Struct("<4s16sIQQQ")  # magic, store id, path hash, number, rows, payload bytes
_CHECKSUM = struct.Struct("<I")
_ABSENT = 2**64 - 1  # marks a chunk that the shard does not have, in Zarr's index
_READ_BYTES = 1 << 20


def as_bytes(values: Array) -> Array:
    """Return the memory of a contiguous array as a flat uint8 view."""
    return values.reshape(-1).view(np.uint8)


def footer_bytes(array: ArraySpec) -> int:
    """Return the size of the footer, which is the same for every shard of an array."""
    return _STAMP.size + _CHECKSUM.size + 16 * array.chunks_per_shard + _CHECKSUM.size


def trailer(array: ArraySpec, chunk: bytes | memoryview) -> bytes:
    """Return the bytes that follow a chunk: a checksum if its codec needs one, or else none.

    The index does not count them, so Zarr sees each chunk as its codec wrote it.
    """
    return _CHECKSUM.pack(crc32c(chunk)) if array.codec.needs_checksums else b""


def footer(
    array: ArraySpec, store_id: str, number: int, rows: int, sizes: list[int], payload_crc: int
) -> bytes:
    """Return the footer of a shard. `sizes` are those of its chunks, including their trailers."""
    stamp = _STAMP.pack(_MAGIC, *_identity(array, store_id, number), rows, sum(sizes))
    index = np.full((array.chunks_per_shard, 2), _ABSENT, "<u8")
    lengths = np.array(sizes, np.int64)
    index[: len(sizes), 0] = np.cumsum(lengths) - lengths
    trailer_bytes = _CHECKSUM.size if array.codec.needs_checksums else 0
    index[: len(sizes), 1] = lengths - trailer_bytes
    stamp += _CHECKSUM.pack(crc32c(stamp, payload_crc))
    return stamp + index.tobytes() + _CHECKSUM.pack(crc32c(index))


def _file_path(root: Location, array: ArraySpec, name: str) -> str:
    if isinstance(root, Url):
        return str(root / f"{array.path}/{name}")
    return os.sep.join((str(root), *array.path.split("/"), name))


def _identity(array: ArraySpec, store_id: str, number: int) -> tuple[bytes, int, int]:
    """Return the values in a stamp that say which store, array and position a shard belongs to."""
    return bytes.fromhex(store_id), zlib.crc32(array.path.encode()), number


class Shard:
    """An open shard file whose stamp and size have been checked. It closes when garbage collected.

    An append replaces an array's last shard with a longer one, so the file may hold more rows than
    `array` counts. The rows that both versions have are identical.

    For a remote store, `copy` is the local file to read. Errors still name the shard's own `path`.
    """

    fd = -1

    def __init__(
        self, root: Location, array: ArraySpec, store_id: str, number: int, copy: str | None = None
    ) -> None:
        self.path = _file_path(root, array, array.shard_name(number))
        self.array = array
        try:
            self.fd = system.open_file(copy or self.path)
            payload_bytes = os.fstat(self.fd).st_size - footer_bytes(array)
        except (FileNotFoundError, NotADirectoryError) as error:
            cause = "the file is missing, or was removed after the store was opened"
            raise missing_file(self.path, cause) from error
        except OSError as error:
            raise unreadable_file(self.path, error) from error
        if payload_bytes <= 0:
            raise damaged_store(self.path, "the file is cut short")
        magic, *identity, rows, stamped_bytes = _STAMP.unpack(
            self._read(payload_bytes, _STAMP.size)
        )
        if magic != _MAGIC or stamped_bytes != payload_bytes:
            cause = "the file was cut short or extended, or was not written by replaytool"
            raise damaged_store(self.path, cause)
        if tuple(identity) != _identity(array, store_id, number):
            raise DamagedStoreError(
                f"{self.path}: the file belongs to another store or field. If the store was "
                "overwritten, open it again. If the file was copied here, restore the original."
            )
        if rows < array.rows_in_shard(number):
            raise damaged_store(self.path, "the file has fewer rows than the store expects")
        if array.codec.is_plain and payload_bytes != array.padded_bytes(rows):
            raise damaged_store(self.path, "the file's size does not match its number of rows")
        self.payload_bytes: int = payload_bytes
        self.rows: int = rows

    def __del__(self, close: Any = os.close) -> None:
        # `close` is bound early because `os` may already be gone when the interpreter exits.
        if self.fd >= 0:
            close(self.fd)

    def read_into(self, out: Array | memoryview, offset: int) -> None:
        """Fill the flat byte buffer `out` from the file, starting at byte `offset`."""
        try:
            done = system.preadv(self.fd, [out], offset)  # type: ignore[list-item, unused-ignore]
        except OSError as error:
            raise unreadable_file(self.path, error) from error
        if done < len(out):
            if not done:
                raise damaged_store(self.path, "the file was cut short while it was being read")
            self.read_into(out[done:], offset + done)

    def chunk(self, number: int) -> bytes | memoryview:
        """Return a chunk without decoding it. It is compared with its checksum, if it has one."""
        offset, size = self._index[number].tolist()
        if offset + size > self.payload_bytes:
            raise damaged_store(self.path, f"chunk {number} is missing")
        if not self.array.codec.needs_checksums:
            return self._read(offset, size)
        data = memoryview(self._read(offset, size + _CHECKSUM.size))
        if trailer(self.array, data[:size]) != data[size:]:
            raise damaged_store(self.path, f"frame {number} does not match its checksum")
        return data[:size]

    def decode_into(self, out: Array | memoryview, chunk: int) -> None:
        """Decode a chunk into `out`, which must be exactly one chunk long."""
        data = self.chunk(chunk)
        try:
            self.array.codec.decode_into(out, data)
        except ValueError as error:
            raise self.damaged_chunk(chunk, error) from error

    def damaged_chunk(self, chunk: int, error: ValueError) -> DamagedStoreError:
        """Return the error for a chunk that its codec could not decode."""
        return damaged_store(self.path, f"chunk {chunk} is damaged ({error})")

    def span(self, first: int, stop: int) -> tuple[int, int]:
        """Return the offset and size of the bytes that hold the shard's rows `first:stop`."""
        array = self.array
        if array.codec.is_plain:
            return first * array.row_bytes, (stop - first) * array.row_bytes
        begin = int(self._index[first // array.chunk_rows, 0])
        return begin, int(self._index[(stop - 1) // array.chunk_rows].sum()) - begin

    def pieces(self, rows: int) -> Iterator[Array]:
        """Yield the decoded bytes of the first `rows` rows, in pieces of bounded size.

        The pieces share one buffer, so each is valid only until the next is yielded.
        """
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
        """Read the whole file, and raise `DamagedStoreError` unless it matches its checksums.

        `on_read` is called with the offset and the bytes of each piece that is read.
        """
        covered = self.payload_bytes + _STAMP.size
        buffer = np.empty(min(covered, _READ_BYTES), np.uint8)
        running = 0
        for offset in range(0, covered, len(buffer)):
            piece = buffer[: covered - offset]
            self.read_into(piece, offset)
            running = crc32c(piece, running)
            on_read(offset, piece)
        if _CHECKSUM.pack(running) != self._read(covered, _CHECKSUM.size):
            raise damaged_store(self.path, "the file's data does not match its checksum")
        self._read_index()

    @cached
    def _index(self) -> Array:
        return self._read_index()

    def _read_index(self) -> Array:
        """Return the offset and size of each chunk, after checking the index's checksum."""
        start = self.payload_bytes + _STAMP.size + _CHECKSUM.size
        data = self._read(start, 16 * self.array.chunks_per_shard + _CHECKSUM.size)
        index = data[: -_CHECKSUM.size]
        if _CHECKSUM.pack(crc32c(index)) != data[-_CHECKSUM.size :]:
            raise damaged_store(self.path, "the file's chunk index does not match its checksum")
        return np.frombuffer(index, "<u8").reshape(-1, 2)

    def _read(self, offset: int, size: int) -> bytes:
        try:
            data = system.pread(self.fd, size, offset)
        except OSError as error:
            raise unreadable_file(self.path, error) from error
        if len(data) < size:
            raise damaged_store(self.path, "the file was cut short while it was being read")
        return data


def check_files(root: Path, array: ArraySpec, store_id: str) -> int:
    """Check an array's metadata and file sizes without reading data, and return the total size."""
    folder = _file_path(root, array, "")
    check_metadata(root, array)
    total = 0
    full_size = array.shard_bytes + footer_bytes(array)
    for number in range(array.num_shards):
        try:
            size = os.stat(folder + array.shard_name(number)).st_size
        except OSError:
            size = 0
        if not array.codec.is_plain or size != full_size:
            size = Shard(root, array, store_id, number).payload_bytes + footer_bytes(array)
        total += size
    return total


def check_metadata(root: Path, array: ArraySpec) -> None:
    """Raise `DamagedStoreError` unless the array's `zarr.json` agrees with the manifest."""
    path = _file_path(root, array, METADATA)
    found = read_metadata(path)
    expected = array.zarr_metadata()
    try:
        # The array may be longer, because an append extends it just before the commit.
        expected["shape"][0] = max(found["shape"][0], array.rows)
        is_valid = all(
            found[key] == value for key, value in expected.items() if key != "attributes"
        )
    except (LookupError, TypeError):
        is_valid = False
    if not is_valid:
        raise damaged_store(
            path, "the file does not match the array that the store's manifest lists"
        )
