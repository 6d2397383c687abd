"""Working out what a batch of new episodes adds to each array of a store."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from replaytool.fields import Array
from replaytool.layout import manifest as layout
from replaytool.layout.arrays import ArraySpec
from replaytool.layout.manifest import Manifest
from replaytool.layout.shards import as_bytes
from replaytool.layout.tables import format_line
from replaytool.store import disk
from replaytool.store.parts import EXTENT, ZEROS, Chosen
from replaytool.store.text import Vocabulary


@dataclass
class Growth:
    """The bytes to append to one array, as extents of numbered files."""

    files: dict[int, tuple[str, Array | None]] = field(default_factory=dict)
    pieces: list[Array] = field(default_factory=list)

    def add(self, extents: Array, paths: Sequence[str], lookup: Array | None = None) -> None:
        """Append extents whose file numbers index `paths`."""
        extents = extents.copy()
        real = extents["file"] != ZEROS
        used, numbers = np.unique(extents["file"][real], return_inverse=True)
        extents["file"][real] = numbers + len(self.files)
        for number in used.tolist():
            self.files[len(self.files)] = paths[number], lookup
        self.pieces.append(extents)

    @property
    def nbytes(self) -> int:
        return sum(int(piece["size"].sum()) for piece in self.pieces)

    def by_shard(self, array: ArraySpec) -> Iterator[tuple[int, Array]]:
        """The extents that each shard of `array` gains, cut at the shards' borders."""
        extents = np.concatenate(self.pieces)
        stops = array.nbytes + np.cumsum(extents["size"])
        shard_bytes, end = array.shard_bytes, int(stops[-1])
        for number in range(array.nbytes // shard_bytes, -(-end // shard_bytes)):
            low = max(number * shard_bytes, array.nbytes)
            high = min((number + 1) * shard_bytes, end)
            first, last = stops.searchsorted(low, "right"), stops.searchsorted(high, "left")
            cut = extents[first : last + 1].copy()
            skipped = low - (stops[first] - cut["size"][0])
            cut["offset"][0] += skipped
            cut["size"][0] -= skipped
            cut["size"][-1] -= stops[last] - high
            yield number, cut


def step_growth(
    manifest: Manifest, batch: Sequence[Chosen], vocabularies: Mapping[str, Vocabulary]
) -> dict[str, Growth]:
    """The steps and final observations of the batch. New words are added to `vocabularies`."""
    growth: dict[str, Growth] = {}
    for chosen in batch:
        ranks = np.full(len(chosen.table.ids), -1)
        ranks[chosen.episodes] = np.arange(len(chosen.episodes))
        extents = chosen.table.extents
        extents = extents[ranks[extents["episode"]] >= 0]
        extents = extents[np.lexsort((ranks[extents["episode"]], extents["stream"]))]
        borders = extents["stream"].searchsorted(np.arange(1, 2 * len(manifest.fields)))
        streams = iter(np.split(extents, borders))
        for name, stored in manifest.fields.items():
            lookup = None
            if stored.categories:
                lookup = vocabularies[name].lookup(chosen.part.words[name])
            for path, stream in ((stored.steps, next(streams)), (stored.final, next(streams))):
                if path:
                    growth.setdefault(path, Growth()).add(stream, chosen.part.files, lookup)
    return growth


def episode_tables(manifest: Manifest, batch: Sequence[Chosen]) -> dict[str, bytes]:
    """The new rows of each array that describes episodes."""
    records = np.concatenate([chosen.table.records[chosen.episodes] for chosen in batch])
    metadata = [f"{c.table.metadata[episode]}\n".encode() for c in batch for episode in c.episodes]
    metadata_ends = np.cumsum([len(line) for line in metadata])
    tables = {
        layout.ENDS: manifest.num_steps + np.cumsum(records["length"]),
        layout.ENDINGS: records["ending"],
        layout.HAS_FINAL: records["has_final"],
        layout.RETURNS: np.concatenate([np.array(c.table.returns)[c.episodes] for c in batch]),
        layout.CHECKSUMS: np.concatenate([c.table.checksums[c.episodes] for c in batch]),
        layout.METADATA_ENDS: manifest.arrays[layout.EPISODE_METADATA].rows + metadata_ends,
    }
    return {
        layout.IDS: b"".join(format_line(name) for chosen in batch for name in chosen.ids),
        layout.EPISODE_METADATA: b"".join(metadata),
        **{
            path: as_bytes(np.ascontiguousarray(rows, manifest.arrays[path].dtype)).tobytes()
            for path, rows in tables.items()
        },
    }


def spooled(tables: Mapping[str, bytes], path: Path) -> dict[str, Growth]:
    """Put small tables in a file, so that they become shards as everything else does."""
    growth, offset = {}, 0
    for name, data in tables.items():
        if data:
            growth[name] = Growth()
            growth[name].add(np.array([(0, 0, 0, offset, len(data))], EXTENT), [str(path)])
            offset += len(data)
    disk.put(path, b"".join(tables.values()), path.parent, sync=False)
    return growth
