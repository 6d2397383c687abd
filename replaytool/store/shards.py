"""Writing one shard from spool files. Jobs are independent, so they can run on any machine."""

import math
import os
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from replaytool.errors import DiskError
from replaytool.fields import Array
from replaytool.layout.arrays import ArraySpec
from replaytool.layout.checksums import crc32c
from replaytool.layout.shards import Shard, footer
from replaytool.schema import CODE_DTYPE
from replaytool.store import disk
from replaytool.store.spooled import ZEROS

# Linux caches a file in pages as large as its writes. Huge ones are faster to map and to copy from.
_HUGE_PAGE_BYTES = 2 << 20


class Range(NamedTuple):
    """The extremes of some finite values, and how many others there were."""

    min: float | None = None
    max: float | None = None
    non_finite: int = 0

    @classmethod
    def of(cls, values: Array) -> "Range":
        if values.dtype.kind == "c":
            return cls(non_finite=int(np.count_nonzero(~np.isfinite(values))))
        if values.dtype.kind == "b":
            values = values.view(np.uint8)
        with np.errstate(invalid="ignore"):
            least, most = values.min(), values.max()
        if np.isfinite(least) and np.isfinite(most):
            return cls(least.item(), most.item())
        finite = values[np.isfinite(values)]
        extremes = cls.of(finite) if len(finite) else cls()
        return extremes._replace(non_finite=len(values) - len(finite))

    def join(self, other: "Range") -> "Range":
        known = [value for value in (*self[:2], *other[:2]) if value is not None]
        non_finite = self.non_finite + other.non_finite
        return Range(min(known, default=None), max(known, default=None), non_finite)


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

    def __call__(self) -> tuple[Path, Range]:
        """Write and sync the shard under a scratch name. Returns it and the new rows' range."""
        with closing(_Encoder(self.array, disk.unique_path(self.scratch))) as encoder:
            if (kept := self.array.rows_in_shard(self.number)) > 0:
                old = Shard(self.root, self.array, self.store_id, self.number)
                old.check()  # or a fresh checksum would vouch for damaged rows
                for piece in old.pieces(kept):
                    for room, done in encoder.rooms(len(piece)):
                        room[:] = piece[done : done + len(room)]
            encoder.start_measuring()
            runs = np.flatnonzero(np.diff(self.extents["file"])) + 1
            for extents in np.split(self.extents, runs):
                self._copy(extents, encoder)
            encoder.finish(self.store_id, self.number)
        return encoder.file.path, encoder.range

    def _copy(self, extents: Array, encoder: "_Encoder") -> None:
        if extents["file"][0] == ZEROS:
            for room, _ in encoder.rooms(int(extents["size"].sum())):
                room[:] = 0
            return
        path, lookup = self.files[int(extents["file"][0])]
        with disk.writing(Path(path)), open(path, "rb", buffering=0) as file:
            for offset, size in extents[["offset", "size"]].tolist():
                for room, done in encoder.rooms(size):
                    if os.preadv(file.fileno(), [room.data], offset + done) != len(room):
                        raise DiskError(f"{path}: this work file is cut short. Run again.")
                    if lookup is not None:
                        codes = room.view(CODE_DTYPE)
                        codes[:] = lookup[codes]


class _Encoder:
    """Streams bytes into a shard file through one small buffer."""

    def __init__(self, array: ArraySpec, path: Path) -> None:
        self.file = disk.NewFile(path)
        self.range = Range()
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
                self.range = self.range.join(Range.of(new.view(array.dtype)))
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
