"""Finished episodes whose bytes lie in spool files, waiting to become shards."""

import json
from array import array
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import numpy as np

from replaytool.fields import Array
from replaytool.schema import Kind, Schema
from replaytool.store.frames import FrameStats

# `order` says when the episode began, and `task` which task of a conversion read it.
RECORD = np.dtype([(name, "i8") for name in ("length", "ending", "has_final", "order", "task")])
# A run of bytes, or one chunk of a field that is encoded by frame. Field f's steps are stream 2f,
# and its final observation is stream 2f + 1.
EXTENT = np.dtype([(name, "i8") for name in ("episode", "stream", "file", "offset", "size")])
ZEROS = -1  # the file number of an extent that reads as zeros


@dataclass
class EpisodeTable:
    """Episodes of one schema. Flat arrays keep a million of them small.

    `frames` has an entry for each episode under each field that is encoded by frame.
    """

    schema: Schema
    ids: list[str] = field(default_factory=list)
    metadata: list[str] = field(default_factory=list)
    frames: dict[str, list[FrameStats]] = field(default_factory=dict)
    flat_records: "array[int]" = field(default_factory=lambda: array("q"))
    flat_extents: "array[int]" = field(default_factory=lambda: array("q"))
    flat_checksums: "array[int]" = field(default_factory=lambda: array("I"))
    returns: "array[float]" = field(default_factory=lambda: array("d"))

    @property
    def records(self) -> Array:
        return np.frombuffer(self.flat_records, RECORD)

    @property
    def extents(self) -> Array:
        return np.frombuffer(self.flat_extents, EXTENT)

    @property
    def checksums(self) -> Array:
        return np.frombuffer(self.flat_checksums, np.uint32).reshape(-1, len(self.schema))


@dataclass
class Spooled:
    files: list[str]
    tables: list[EpisodeTable]
    words: dict[str, list[str]]

    @property
    def nbytes(self) -> int:
        return sum(int(table.extents["size"].sum()) for table in self.tables)

    def to_json(self) -> str:
        def encode(value: Any) -> Any:
            if isinstance(value, array):
                return [value.typecode, value.tobytes().hex()]
            return vars(value)

        return json.dumps(self, default=encode)

    @classmethod
    def from_json(cls, text: str) -> "Spooled":
        stored = json.loads(text)
        tables = [
            EpisodeTable(
                {name: Kind(dtype, tuple(shape)) for name, (dtype, shape) in schema.items()},
                ids,
                metadata,
                {name: list(map(FrameStats.from_json, each)) for name, each in frames.items()},
                *(array(code, bytes.fromhex(data)) for code, data in arrays),
            )
            for schema, ids, metadata, frames, *arrays in map(dict.values, stored["tables"])
        ]
        return cls(stored["files"], tables, stored["words"])


@dataclass
class Admitted:
    """The episodes of one table that enter the store, in order, with their final ids."""

    spooled: Spooled
    table: EpisodeTable
    episodes: list[int]
    ids: list[str]

    def frames(self, name: str) -> FrameStats:
        return reduce(FrameStats.join, (self.table.frames[name][n] for n in self.episodes))
