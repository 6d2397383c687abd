"""From admitted episodes to what each array gains, to shard jobs, to a new manifest."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from replaytool.fields import Array
from replaytool.layout import manifest as layout
from replaytool.layout.arrays import ArraySpec
from replaytool.layout.codecs import Jpeg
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
    return [job() for job in jobs]


class Staging:
    """Adds to the store that a transaction has staged."""

    def __init__(self, transaction: Transaction, run: Runner = _run_here) -> None:
        self._transaction, self._run = transaction, run
        self._vocabularies: dict[str, Vocabulary] | None = None

    def add(
        self,
        batch: Sequence[Admitted],
        lines: Mapping[str, Sequence[Any]],
        rows: Mapping[str, bytes] | None = None,
    ) -> None:
        """Stage these episodes, lines of history and rows of tables. A failure changes nothing."""
        transaction, manifest = self._transaction, self._transaction.manifest
        assert manifest is not None
        absent = (path for path, new in lines.items() if new and path not in manifest.arrays)
        manifest = replace(manifest, arrays=manifest.arrays | {p: lines_array(p) for p in absent})
        worded = {name: f.categories for name, f in manifest.fields.items() if f.categories}
        vocabularies, self._vocabularies = self._vocabularies, None
        if vocabularies is None:
            stored = transaction.tables()
            vocabularies = {name: Vocabulary(stored.lines(path)) for name, path in worded.items()}
        known = {name: len(vocabulary.words) for name, vocabulary in vocabularies.items()}
        growth = _step_growth(manifest, batch, vocabularies)
        words = {path: vocabularies[name].words[known[name] :] for name, path in worded.items()}
        tables = {path: b"".join(map(format_line, new)) for path, new in {**lines, **words}.items()}
        tables |= _episode_tables(manifest, batch) if batch else rows or {}
        tables_path = disk.unique_path(transaction.scratch)
        growth |= _table_growth(tables, tables_path)
        ranges = self._write_shards(manifest, growth)
        disk.remove(tables_path)
        transaction.manifest, self._vocabularies = _grown(manifest, growth, ranges), vocabularies

    def _write_shards(
        self, manifest: Manifest, growth: Mapping[str, "Growth"]
    ) -> dict[str, ValueRange]:
        """Returns the range of each array's new values."""
        transaction, jobs = self._transaction, []
        for path, added in growth.items():
            array, job_class = manifest.arrays[path], FrameShardJob if added.frames else ShardJob
            for number, extents in added.by_shard(array):
                files = {n: added.files[n] for n in set(extents["file"].tolist()) - {ZEROS}}
                place = manifest.store_id, array, number, transaction.root_of(array, number)
                jobs.append(job_class(*place, files, extents, transaction.scratch))
        ranges = {path: added.frames.range for path, added in growth.items() if added.frames}
        shards = {}
        for job, (written, found) in zip(jobs, self._run(jobs), strict=True):
            shards[f"{job.array.path}/{job.array.shard_name(job.number)}"] = written
            ranges[job.array.path] = found.join(ranges.get(job.array.path, ValueRange()))
        transaction.adopt(shards)
        return ranges


@dataclass
class Growth:
    """The bytes to append to one array, as extents of numbered files.

    It has `frames` if each extent is one encoded row.
    """

    files: dict[int, tuple[str, Array | None]] = field(default_factory=dict)
    pieces: list[Array] = field(default_factory=list)
    frames: FrameStats | None = None

    def add(self, extents: Array, paths: Sequence[str], lookup: Array | None = None) -> None:
        """Append extents whose file numbers index `paths`."""
        extents = extents.copy()
        real = extents["file"] != ZEROS
        used, numbers = np.unique(extents["file"][real], return_inverse=True)
        extents["file"][real] = numbers + len(self.files)
        for number in used.tolist():
            self.files[len(self.files)] = paths[number], lookup
        self.pieces.append(extents)

    def onto(self, array: ArraySpec) -> ArraySpec:
        """The array as it will be."""
        if self.frames is None:
            size = sum(int(piece["size"].sum()) for piece in self.pieces)
            return replace(array, rows=array.rows + size // array.row_bytes)
        codec, quality = array.codec, self.frames.quality
        if isinstance(codec, Jpeg):
            is_shared = not array.rows or codec.quality == quality
            codec = replace(codec, quality=quality if is_shared else None)
        return replace(array, rows=array.rows + sum(map(len, self.pieces)), codec=codec)

    def by_shard(self, array: ArraySpec) -> Iterator[tuple[int, Array]]:
        """The extents that each shard of `array` gains, cut at the shards' borders."""
        extents = np.concatenate(self.pieces)
        if self.frames:
            first, taken = divmod(array.rows, array.shard_rows)
            boundaries = np.arange(
                array.shard_rows - taken, len(extents), array.shard_rows, dtype=np.int64
            )
            yield from enumerate(np.split(extents, boundaries), first)
            return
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


def _step_growth(
    manifest: Manifest, batch: Sequence[Admitted], vocabularies: Mapping[str, Vocabulary]
) -> dict[str, Growth]:
    """The steps and final observations of the batch. New words are added to `vocabularies`."""
    growth: dict[str, Growth] = {}
    for admitted in batch:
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
            for path, stream in ((stored.steps, next(streams)), (stored.final, next(streams))):
                if path:
                    added = growth.setdefault(path, Growth())
                    added.add(stream, admitted.spooled.files, lookup)
                    if name in admitted.table.frames:
                        added.frames = (added.frames or FrameStats()).join(admitted.frames(name))
    return growth


def _episode_tables(manifest: Manifest, batch: Sequence[Admitted]) -> dict[str, bytes]:
    """The new rows of each array that describes episodes."""
    records = np.concatenate([admitted.table.records[admitted.episodes] for admitted in batch])
    metadata = [f"{c.table.metadata[episode]}\n".encode() for c in batch for episode in c.episodes]
    metadata_ends = np.cumsum([len(line) for line in metadata], dtype=np.int64)
    tables = {
        layout.ENDS: manifest.num_steps + np.cumsum(records["length"]),
        layout.ENDINGS: records["ending"],
        layout.HAS_FINAL: records["has_final"],
        layout.RETURNS: np.concatenate([np.array(c.table.returns)[c.episodes] for c in batch]),
        layout.CHECKSUMS: np.concatenate([c.table.checksums[c.episodes] for c in batch]),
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
    """Put small tables in a file, so that they become shards as everything else does."""
    growth, offset = {}, 0
    for name, data in tables.items():
        if data:
            growth[name] = Growth()
            growth[name].add(np.array([(0, 0, 0, offset, len(data))], EXTENT), [str(path)])
            offset += len(data)
    disk.put(path, b"".join(tables.values()), path.parent, sync=False)
    return growth


def _grown(
    manifest: Manifest, growth: Mapping[str, Growth], ranges: Mapping[str, ValueRange]
) -> Manifest:
    arrays, fields = dict(manifest.arrays), {}
    for path, added in growth.items():
        arrays[path] = added.onto(arrays[path])
    for name, stored in manifest.fields.items():
        before = ValueRange(stored.min, stored.max, stored.non_finite)
        fields[name] = replace(
            stored, **before.join(ranges.get(stored.steps, ValueRange()))._asdict()
        )
    episodes, steps = arrays[layout.ENDS].rows, arrays[next(iter(fields.values())).steps].rows
    return replace(manifest, num_episodes=episodes, num_steps=steps, fields=fields, arrays=arrays)
