"""One Zarr array of a store: its geometry, its file names and its `zarr.json`."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

DTYPES = frozenset(
    {"bool", "float16", "float32", "float64", "complex64", "complex128"}
    | {f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}
)
ZSTD_LEVEL = 3
CHUNK_BYTES = 128 << 10
SHARD_BYTES = 64 << 20
MAX_CHUNKS_PER_SHARD = 1024

_LITTLE_ENDIAN = {"name": "bytes", "configuration": {"endian": "little"}}


@dataclass(frozen=True)
class ArraySpec:
    """An array that is chunked and sharded along its first axis only."""

    path: str
    dtype: str
    row_shape: tuple[int, ...]
    chunk_rows: int
    shard_rows: int
    compressed: bool
    rows: int = 0

    @classmethod
    def plan(
        cls, path: str, dtype: str, row_shape: tuple[int, ...], compressed: bool, max_chunk: int
    ) -> "ArraySpec":
        """Choose the geometry of a new array. It depends on the row alone, never on the count."""
        row_bytes = np.dtype(dtype).itemsize * math.prod(row_shape)
        chunk = _power_of_two(min(CHUNK_BYTES // row_bytes, max_chunk))
        if compressed:
            # Zstd finds most of its gain between neighbouring frames.
            chunk = max(chunk, _power_of_two(min(16, 32 * CHUNK_BYTES // row_bytes)))
        shard = max(chunk, _power_of_two(SHARD_BYTES // row_bytes))
        shard = min(shard, chunk * MAX_CHUNKS_PER_SHARD)
        if not compressed:
            # Shards map side by side only if each is a whole number of pages. Pages of up to
            # 64 KiB are catered for, unless that would make the shards unwieldy.
            for page in (1 << 16, 1 << 14, 1 << 12):
                aligned = max(shard, page // math.gcd(page, row_bytes))
                if aligned * row_bytes <= 4 * SHARD_BYTES:
                    break
            shard = aligned
        return cls(path, dtype, row_shape, chunk, shard, compressed)

    @cached_property
    def row_bytes(self) -> int:
        return np.dtype(self.dtype).itemsize * math.prod(self.row_shape)

    @property
    def nbytes(self) -> int:
        return self.rows * self.row_bytes

    @property
    def chunk_bytes(self) -> int:
        return self.chunk_rows * self.row_bytes

    @property
    def chunks_per_shard(self) -> int:
        return self.shard_rows // self.chunk_rows

    @property
    def num_shards(self) -> int:
        return -(-self.rows // self.shard_rows)

    def rows_in_shard(self, number: int) -> int:
        return min(self.shard_rows, self.rows - number * self.shard_rows)

    def padded_bytes(self, rows: int) -> int:
        """The size of the whole, uncompressed chunks that hold this many rows."""
        return -(-rows // self.chunk_rows) * self.chunk_bytes

    def shard_name(self, number: int) -> str:
        return f"c.{number}" + ".0" * len(self.row_shape)

    def zarr_metadata(self) -> dict[str, Any]:
        dtype = np.dtype(self.dtype)
        codecs: list[dict[str, Any]] = [_LITTLE_ENDIAN if dtype.itemsize > 1 else {"name": "bytes"}]
        if self.compressed:
            codecs.append(
                {"name": "zstd", "configuration": {"level": ZSTD_LEVEL, "checksum": True}}
            )
        sharding = {
            "chunk_shape": [self.chunk_rows, *self.row_shape],
            "codecs": codecs,
            "index_codecs": [_LITTLE_ENDIAN, {"name": "crc32c"}],
            "index_location": "end",
        }
        return {
            "zarr_format": 3,
            "node_type": "array",
            "shape": [self.rows, *self.row_shape],
            "data_type": self.dtype,
            "chunk_grid": {
                "name": "regular",
                "configuration": {"chunk_shape": [self.shard_rows, *self.row_shape]},
            },
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
            "fill_value": {"b": False, "f": 0.0, "c": [0.0, 0.0]}.get(dtype.kind, 0),
            "codecs": [{"name": "sharding_indexed", "configuration": sharding}],
            "dimension_names": self._dimension_names(),
            "attributes": {},
        }

    def _dimension_names(self) -> list[str]:
        # xarray needs every axis named, and one length for each name.
        group, *rest = self.path.split("/")
        stem = ".".join(rest)
        if self.path.endswith(".jsonl"):
            return [f"{stem}_byte"]
        first = "step" if group == "steps" else "episode"
        return [first, *(f"{stem}_{axis}" for axis in range(len(self.row_shape)))]


def _power_of_two(limit: int) -> int:
    """The largest power of two that is at most `limit`, and at least 1."""
    return 1 << (max(limit, 1).bit_length() - 1)
