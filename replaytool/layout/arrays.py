"""The description of one Zarr array in a store: its shape, its file names and its `zarr.json`.

An array's rows are grouped into chunks, which are the unit of compression. Consecutive chunks are
grouped into shards, and each shard is one file. The reader and the writer both use `ArraySpec` to
work out which file and which bytes hold a row.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from replaytool.layout.codecs import LITTLE_ENDIAN, Codec
from replaytool.lazy import cached

CHUNK_BYTES = 128 << 10
SHARD_BYTES = 64 << 20
MAX_CHUNKS_PER_SHARD = 1024


@dataclass(frozen=True)
class ArraySpec:
    """An array that is divided into chunks and shards along its first axis only.

    `path` is its folder within the store, and `rows` is its current length. Sizes in bytes are
    those of the uncompressed rows.
    """

    path: str
    dtype: str
    row_shape: tuple[int, ...]
    chunk_rows: int
    shard_rows: int
    codec: Codec
    rows: int = 0

    @classmethod
    def plan(
        cls, path: str, dtype: str, row_shape: tuple[int, ...], codec: Codec, max_chunk: int
    ) -> "ArraySpec":
        """Return a new, empty array, with chunk and shard sizes that suit its rows and codec.

        The sizes never depend on the number of rows, so they remain suitable as the array grows.
        `max_chunk` limits the rows in a chunk, unless the codec chooses otherwise.
        """
        row_bytes = np.dtype(dtype).itemsize * math.prod(row_shape)
        default_rows = min(CHUNK_BYTES // row_bytes, max_chunk)
        chunk_rows = _power_of_two(codec.chunk_rows(row_bytes, default_rows))
        # A power of two makes most shards whole pages, which can be mapped side by side.
        shard_rows = max(chunk_rows, _power_of_two(SHARD_BYTES * codec.least_gain // row_bytes))
        shard_rows = min(shard_rows, chunk_rows * MAX_CHUNKS_PER_SHARD)
        return cls(path, dtype, row_shape, chunk_rows, shard_rows, codec)

    @cached
    def row_bytes(self) -> int:
        return np.dtype(self.dtype).itemsize * math.prod(self.row_shape)

    @property
    def nbytes(self) -> int:
        return self.rows * self.row_bytes

    @cached
    def chunk_bytes(self) -> int:
        return self.chunk_rows * self.row_bytes

    @property
    def shard_bytes(self) -> int:
        return self.shard_rows * self.row_bytes

    @cached
    def chunks_per_shard(self) -> int:
        return self.shard_rows // self.chunk_rows

    @property
    def num_shards(self) -> int:
        return -(-self.rows // self.shard_rows)

    def rows_in_shard(self, number: int) -> int:
        """Return how many rows a shard holds. The result is 0 or less for one past the end."""
        return min(self.shard_rows, self.rows - number * self.shard_rows)

    def padded_bytes(self, rows: int) -> int:
        """Return the size of the whole, uncompressed chunks that hold this many rows."""
        return -(-rows // self.chunk_rows) * self.chunk_bytes

    def shard_name(self, number: int) -> str:
        """Return a shard's file name, which is Zarr's chunk key, such as "c.3.0.0"."""
        return f"c.{number}" + ".0" * len(self._zarr_row_shape)

    def zarr_metadata(self) -> dict[str, Any]:
        """Return the content of the array's `zarr.json`."""
        dtype = np.dtype("S" if self.codec.rows_are_byte_strings else self.dtype)
        sharding = {
            "chunk_shape": [self.chunk_rows, *self._zarr_row_shape],
            "codecs": self.codec.zarr_metadata(dtype.itemsize),
            "index_codecs": [LITTLE_ENDIAN, {"name": "crc32c"}],
            "index_location": "end",
        }
        return {
            "zarr_format": 3,
            "node_type": "array",
            "shape": [self.rows, *self._zarr_row_shape],
            "data_type": "bytes" if dtype.kind == "S" else self.dtype,
            "chunk_grid": {
                "name": "regular",
                "configuration": {"chunk_shape": [self.shard_rows, *self._zarr_row_shape]},
            },
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
            "fill_value": {"b": False, "f": 0.0, "c": [0.0, 0.0], "S": ""}.get(dtype.kind, 0),
            "codecs": [{"name": "sharding_indexed", "configuration": sharding}],
            "dimension_names": self._dimension_names(),
            "attributes": {},
        }

    @property
    def _zarr_row_shape(self) -> tuple[int, ...]:
        """The shape of a row as other Zarr libraries see it."""
        return () if self.codec.rows_are_byte_strings else self.row_shape

    def _dimension_names(self) -> list[str]:
        # xarray needs every axis named, and one length for each name.
        group, *rest = self.path.split("/")
        stem = ".".join(rest)
        if self.path.endswith(".jsonl"):
            return [f"{stem}_byte"]
        first = "step" if group == "steps" else "episode"
        return [first, *(f"{stem}_{axis}" for axis in range(len(self._zarr_row_shape)))]


def _power_of_two(limit: int) -> int:
    """Return the largest power of two that is at most `limit`, or 1 if there is none."""
    return 1 << (max(limit, 1).bit_length() - 1)
