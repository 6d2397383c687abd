"""Descriptions of finished episodes whose bytes are in spool files, waiting to enter a store.

A spool file is a temporary file to which `Spool` appends data as it arrives. These classes say
where each episode's bytes are in those files. A conversion's workers send them to the main process,
and `Staging` uses them to build the store's shard files.
"""

import json
from array import array
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import numpy as np

from replaytool.fields import Array
from replaytool.schema import Kind, Schema
from replaytool.store.frames import FrameStats

# One record describes each episode. `order` counts the episodes that began before it, and `task`
# says which task (a unit of a conversion's work) read it.
RECORD = np.dtype([(name, "i8") for name in ("length", "ending", "has_final", "order", "task")])
# An extent locates a run of bytes in a spool file, or one frame of a field that is encoded frame by
# frame. Its stream says what the bytes are: 2f for the steps of field f, and 2f + 1 for that
# field's final observation.
EXTENT = np.dtype([(name, "i8") for name in ("episode", "stream", "file", "offset", "size")])
ZEROS = -1  # the file number of an extent that reads as zeros


@dataclass
class EpisodeTable:
    """Spooled episodes that have the same fields, dtypes and shapes.

    The numbers are in flat arrays, so that a million episodes take little memory. `metadata` has
    each episode's JSON text. `frames` has statistics for each episode, for each field that is
    encoded frame by frame.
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
        """A `RECORD` for each episode."""
        return np.frombuffer(self.flat_records, RECORD)

    @property
    def extents(self) -> Array:
        """The `EXTENT`s of all the episodes."""
        return np.frombuffer(self.flat_extents, EXTENT)

    @property
    def checksums(self) -> Array:
        """A row for each episode, with a checksum for each field."""
        return np.frombuffer(self.flat_checksums, np.uint32).reshape(-1, len(self.schema))


@dataclass
class Spooled:
    """A batch of finished episodes from one spool.

    Attributes:
        files: The paths of the spool files, which extents refer to by index.
        tables: The episodes, grouped by schema.
        words: For each text field, the strings that its codes in these files stand for.
    """

    files: list[str]
    tables: list[EpisodeTable]
    words: dict[str, list[str]]

    @property
    def nbytes(self) -> int:
        return sum(int(table.extents["size"].sum()) for table in self.tables)

    def to_json(self) -> str:
        """Return the batch as JSON text, so that an interrupted conversion can reuse it."""

        def encode(value: Any) -> Any:
            if isinstance(value, array):
                return [value.typecode, value.tobytes().hex()]
            return vars(value)

        return json.dumps(self, default=encode)

    @classmethod
    def from_json(cls, text: str) -> "Spooled":
        """Return the batch that `to_json` saved."""
        stored = json.loads(text)
        tables = [
            EpisodeTable(
                {name: Kind(dtype, tuple(shape)) for name, (dtype, shape) in schema.items()},
                ids,
                metadata,
                {name: list(map(FrameStats.from_json, saved)) for name, saved in frames.items()},
                *(array(code, bytes.fromhex(data)) for code, data in arrays),
            )
            for schema, ids, metadata, frames, *arrays in map(dict.values, stored["tables"])
        ]
        return cls(stored["files"], tables, stored["words"])


@dataclass
class Admitted:
    """The episodes of one table that were accepted into the store.

    `episodes` are their indices in the table, in the order in which to store them. `ids` are the
    ids that they will have in the store.
    """

    spooled: Spooled
    table: EpisodeTable
    episodes: list[int]
    ids: list[str]

    def frames(self, name: str) -> FrameStats:
        """Return the combined statistics of these episodes' encoded frames in one field."""
        by_episode = self.table.frames[name]
        return reduce(FrameStats.join, (by_episode[index] for index in self.episodes))
