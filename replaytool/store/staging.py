"""Turning spooled episodes into the shard files of a store, ready to be committed.

Finished episodes wait in temporary spool files, and an extent is a range of bytes in one of those.
`Staging` works out which extents each array gains, runs one job for each shard (an array's file)
that changes, and updates the transaction's manifest. Readers see none of this until the transaction
commits. Conversions, writers and `add_field` all add their data this way.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from replaytool.fields import Array
from replaytool.layout import manifest as layout
from replaytool.layout.arrays import ArraySpec
from replaytool.layout.codecs import LossyCodec
from replaytool.layout.manifest import Manifest
from replaytool.layout.shards import as_bytes
from replaytool.layout.tables import format_line
from replaytool.store import disk
from replaytool.store.frames import FrameStats
from replaytool.store.new_manifest import lines_array
from replaytool.store.shards import FrameShardJob, ShardJob
from replaytool.store.spooled import EXTENT, ZEROS, Admitted
from replaytool.store.transaction import Transaction
from replaytool.store.value_range import ValueRange
from replaytool.store.vocabulary import Vocabulary

Runner: TypeAlias = Callable[[Sequence[ShardJob]], Iterable[tuple[Path, ValueRange]]]


def _run_here(jobs: Sequence[ShardJob]) -> list[tuple[Path, ValueRange]]:
    """Run the jobs one after another in this process."""
    return [job() for job in jobs]


class Staging:
    """Adds episodes to a transaction's staged store. `run` runs the jobs that write its shards."""

    def __init__(self, transaction: Transaction, run: Runner = _run_here) -> None:
        self._transaction = transaction
        self._run = run
        self._vocabularies: dict[str, Vocabulary] | None = None

    def add(
        self,
        batch: Sequence[Admitted],
        lines: Mapping[str, Sequence[Any]],
        rows: Mapping[str, bytes] | None = None,
    ) -> None:
        """Stage a batch of episodes. If this fails, the transaction's manifest is unchanged.

        `lines` has values to append to `.jsonl` arrays, by path. `rows` has raw bytes to append to
        other arrays, by path, and is used only if the batch is empty.
        """
        transaction = self._transaction
        manifest = transaction.manifest
        assert manifest is not None
        new_arrays = {
            path: lines_array(path)
            for path, values in lines.items()
            if values and path not in manifest.arrays
        }
        manifest = replace(manifest, arrays=manifest.arrays | new_arrays)
        category_paths = {
            name: stored.categories for name, stored in manifest.fields.items() if stored.categories
        }

        # The cache is restored only on success, because a failure may leave unstored words in it.
        vocabularies = self._vocabularies
        self._vocabularies = None
        if vocabularies is None:
            stored_tables = transaction.tables()
            vocabularies = {
                name: Vocabulary(stored_tables.lines(path)) for name, path in category_paths.items()
            }
        old_sizes = {name: len(vocabulary.words) for name, vocabulary in vocabularies.items()}
        growth = _step_growth(manifest, batch, vocabularies)
        new_words = {
            path: vocabularies[name].words[old_sizes[name] :]
            for name, path in category_paths.items()
        }

        tables = {
            path: b"".join(map(format_line, new)) for path, new in {**lines, **new_words}.items()
        }
        if batch:
            tables |= _episode_tables(manifest, batch)
        elif rows:
            tables |= rows
        tables_path = disk.unique_path(transaction.scratch)
        growth |= _table_growth(tables, tables_path)

        ranges = self._write_shards(manifest, growth)
        disk.remove(tables_path)
        transaction.manifest = _grown_manifest(manifest, growth, ranges)
        self._vocabularies = vocabularies

    def _write_shards(
        self, manifest: Manifest, growth: Mapping[str, "Growth"]
    ) -> dict[str, ValueRange]:
        """Write and stage the shards that grow, and return the range of each array's new values."""
        transaction = self._transaction
        jobs = []
        for path, added in growth.items():
            array = manifest.arrays[path]
            job_class = FrameShardJob if added.frames else ShardJob
            for number, extents in added.by_shard(array):
                files = {n: added.files[n] for n in set(extents["file"].tolist()) - {ZEROS}}
                root = transaction.root_of(array, number)
                jobs.append(
                    job_class(
                        manifest.store_id, array, number, root, files, extents, transaction.scratch
                    )
                )
        ranges = {path: added.frames.range for path, added in growth.items() if added.frames}
        shards = {}
        for job, (written, new_range) in zip(jobs, self._run(jobs), strict=True):
            shards[f"{job.array.path}/{job.array.shard_name(job.number)}"] = written
            ranges[job.array.path] = new_range.join(ranges.get(job.array.path, ValueRange()))
        transaction.adopt(shards)
        return ranges


@dataclass
class Growth:
    """The bytes to append to one array, described as extents of spool files.

    Attributes:
        files: For each file number, its path and, for text, an array that translates its codes into
            the store's.
        pieces: Arrays of extents, in order.
        frames: If each extent is one encoded frame, the statistics of those frames.
    """

    files: dict[int, tuple[str, Array | None]] = field(default_factory=dict)
    pieces: list[Array] = field(default_factory=list)
    frames: FrameStats | None = None

    def add(self, extents: Array, paths: Sequence[str], lookup: Array | None = None) -> None:
        """Append extents whose file numbers index `paths`, renumbering them to index `files`."""
        extents = extents.copy()
        in_file = extents["file"] != ZEROS
        used, numbers = np.unique(extents["file"][in_file], return_inverse=True)
        extents["file"][in_file] = numbers + len(self.files)
        for number in used.tolist():
            self.files[len(self.files)] = paths[number], lookup
        self.pieces.append(extents)

    def applied_to(self, array: ArraySpec) -> ArraySpec:
        """Return the array as it will be once these bytes are appended."""
        if self.frames is None:
            size = sum(int(piece["size"].sum()) for piece in self.pieces)
            return replace(array, rows=array.rows + size // array.row_bytes)
        codec = array.codec
        quality = self.frames.quality
        if isinstance(codec, LossyCodec):
            is_shared = not array.rows or codec.quality == quality
            codec = replace(codec, quality=quality if is_shared else None)
        return replace(array, rows=array.rows + sum(map(len, self.pieces)), codec=codec)

    def by_shard(self, array: ArraySpec) -> Iterator[tuple[int, Array]]:
        """Yield the number of each shard that grows, with its extents, cut at shard boundaries."""
        extents = np.concatenate(self.pieces)
        if self.frames:
            first, occupied = divmod(array.rows, array.shard_rows)
            boundaries = np.arange(
                array.shard_rows - occupied, len(extents), array.shard_rows, dtype=np.int64
            )
            yield from enumerate(np.split(extents, boundaries), first)
            return
        # `stops` has the byte offset in the array at which each extent will end.
        stops = array.nbytes + np.cumsum(extents["size"])
        shard_bytes = array.shard_bytes
        end = int(stops[-1])
        for number in range(array.nbytes // shard_bytes, -(-end // shard_bytes)):
            low = max(number * shard_bytes, array.nbytes)
            high = min((number + 1) * shard_bytes, end)
            first = stops.searchsorted(low, "right")
            last = stops.searchsorted(high, "left")
            cut = extents[first : last + 1].copy()
            skipped = low - (stops[first] - cut["size"][0])
            cut["offset"][0] += skipped
            cut["size"][0] -= skipped
            cut["size"][-1] -= stops[last] - high
            yield number, cut


def _step_growth(
    manifest: Manifest, batch: Sequence[Admitted], vocabularies: Mapping[str, Vocabulary]
) -> dict[str, Growth]:
    """Return what the arrays of steps and final observations gain from a batch, by path.

    Strings that the store has not seen before are added to `vocabularies`.
    """
    growth: dict[str, Growth] = {}
    for admitted in batch:
        # Keep the extents of the admitted episodes, sorted by stream and then by episode order.
        ranks = np.full(len(admitted.table.ids), -1, np.int64)
        ranks[admitted.episodes] = np.arange(len(admitted.episodes), dtype=np.int64)
        extents = admitted.table.extents
        extents = extents[ranks[extents["episode"]] >= 0]
        extents = extents[np.lexsort((ranks[extents["episode"]], extents["stream"]))]
        boundaries = extents["stream"].searchsorted(
            np.arange(1, 2 * len(manifest.fields), dtype=np.int64)
        )
        streams = iter(np.split(extents, boundaries))
        for name, stored in manifest.fields.items():
            lookup = None
            if stored.categories:
                lookup = vocabularies[name].lookup(admitted.spooled.words[name])
            for path in (stored.steps, stored.final):
                stream = next(streams)
                if path:
                    added = growth.setdefault(path, Growth())
                    added.add(stream, admitted.spooled.files, lookup)
                    if name in admitted.table.frames:
                        added.frames = (added.frames or FrameStats()).join(admitted.frames(name))
    return growth


def _episode_tables(manifest: Manifest, batch: Sequence[Admitted]) -> dict[str, bytes]:
    """Return the bytes of the new rows for each array that describes episodes, by path."""
    records = np.concatenate([admitted.table.records[admitted.episodes] for admitted in batch])
    metadata = [
        f"{admitted.table.metadata[episode]}\n".encode()
        for admitted in batch
        for episode in admitted.episodes
    ]
    metadata_ends = np.cumsum([len(line) for line in metadata], dtype=np.int64)
    returns = [np.array(admitted.table.returns)[admitted.episodes] for admitted in batch]
    checksums = [admitted.table.checksums[admitted.episodes] for admitted in batch]
    tables = {
        layout.ENDS: manifest.num_steps + np.cumsum(records["length"]),
        layout.ENDINGS: records["ending"],
        layout.HAS_FINAL: records["has_final"],
        layout.RETURNS: np.concatenate(returns),
        layout.CHECKSUMS: np.concatenate(checksums),
        layout.METADATA_ENDS: manifest.arrays[layout.EPISODE_METADATA].rows + metadata_ends,
    }
    return {
        layout.IDS: b"".join(format_line(name) for admitted in batch for name in admitted.ids),
        layout.EPISODE_METADATA: b"".join(metadata),
        **{
            path: as_bytes(np.ascontiguousarray(rows, manifest.arrays[path].dtype)).tobytes()
            for path, rows in tables.items()
        },
    }


def _table_growth(tables: Mapping[str, bytes], path: Path) -> dict[str, Growth]:
    """Write small tables to the file `path`, so that shard jobs can copy them like other data."""
    growth = {}
    offset = 0
    for name, data in tables.items():
        if data:
            growth[name] = Growth()
            growth[name].add(np.array([(0, 0, 0, offset, len(data))], EXTENT), [str(path)])
            offset += len(data)
    disk.put(path, b"".join(tables.values()), path.parent, sync=False)
    return growth


def _grown_manifest(
    manifest: Manifest, growth: Mapping[str, Growth], ranges: Mapping[str, ValueRange]
) -> Manifest:
    """Return the manifest with the new lengths, counts and value ranges."""
    arrays = dict(manifest.arrays)
    fields = {}
    for path, added in growth.items():
        arrays[path] = added.applied_to(arrays[path])
    for name, stored in manifest.fields.items():
        before = ValueRange(stored.min, stored.max, stored.non_finite)
        after = before.join(ranges.get(stored.steps, ValueRange()))
        fields[name] = replace(stored, min=after.min, max=after.max, non_finite=after.non_finite)
    any_field = next(iter(fields.values()))
    return replace(
        manifest,
        num_episodes=arrays[layout.ENDS].rows,
        num_steps=arrays[any_field.steps].rows,
        fields=fields,
        arrays=arrays,
    )
