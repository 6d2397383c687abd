"""Finding every changed byte of a store, and saying which episodes it belongs to."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from replaytool.errors import DamagedStoreError, ReplayError, damaged_store
from replaytool.fields import BLOCK_BYTES, Array
from replaytool.layout import manifest as layout
from replaytool.layout.arrays import ArraySpec
from replaytool.layout.checksums import extend_episode_checksum, word_hashes
from replaytool.layout.manifest import METADATA, Manifest
from replaytool.layout.shards import Shard
from replaytool.layout.tables import Tables
from replaytool.reader.columns import Column
from replaytool.store.transaction import work_folder
from replaytool.version_errors import tolerating
from replaytool.wording import counted, list_some

Feed: TypeAlias = Callable[[int, Array], None]  # takes bytes of an array, and their offset


@dataclass
class Finding:
    """Something wrong with a store, or worth knowing about it."""

    message: str
    file: str | None = None
    field_name: str | None = None
    episodes: list[str] = field(default_factory=list)
    code: str | None = None

    def __str__(self) -> str:
        where = [f"Field {self.field_name!r}"] if self.field_name else []
        if self.episodes:
            noun = "episode" if len(self.episodes) == 1 else "episodes"
            where.append(f"{noun} {list_some([repr(name) for name in self.episodes], 8)}")
        return f"{self.message} {', '.join(where)}." if where else self.message


class FileCheck:
    """Checks a store as it was at one commit. Later appends may go on meanwhile."""

    def __init__(self, root: Path, manifest: Manifest) -> None:
        self._root, self._manifest = root, manifest
        self._tables = Tables(root, manifest)

    @property
    def total_bytes(self) -> int:
        return sum(array.nbytes for array in self._manifest.arrays.values())

    def damage(self, advance: Callable[[int], None]) -> Iterator[Finding]:
        manifest = self._manifest
        for name, expected in manifest.metadata_files().items():
            if problem := self._metadata_problem(name, expected):
                path = self._root / name
                yield Finding(f"{path}: {problem}. Restore it from a copy.", str(path))
        data = {path for each in manifest.fields.values() for path in (each.steps, each.final)}
        tables = [array for path, array in manifest.arrays.items() if path not in data]
        faults = [f for array in tables for _, f in self._shards(array, None, advance)]
        faults = faults or self._table_faults()
        yield from faults
        for name, stored in manifest.fields.items():
            yield from (found := self._field(name, advance, by_episode=not faults))
            if name == "reward" and not stored.categories and not found and not faults:
                yield from self._wrong_returns()

    def _metadata_problem(self, name: str, expected: bytes) -> str | None:
        found, earlier = b"", None
        while found != earlier:  # an append may replace it while it is judged
            try:
                with open(self._root / name, "rb") as file:
                    found, earlier = file.read(2 * len(expected)), found
            except OSError as error:
                return f"cannot be read ({error.strerror})"
            with tolerating(ReplayError, LookupError, TypeError, ValueError, RecursionError):
                if found == expected or found == self._after_append(name, json.loads(found)):
                    return None
        return "changed since it was written"

    def _after_append(self, name: str, found: dict[str, Any]) -> bytes | None:
        """What a `zarr.json` must be, if it is from an append that came later or is under way."""
        if name == METADATA:
            return Manifest.from_json(found["attributes"]["replaytool"]).metadata_files()[name]
        array = self._manifest.arrays[name.removesuffix(f"/{METADATA}")]
        longer = replace(array, rows=found["shape"][0])
        Shard(self._root, longer, self._manifest.store_id, longer.num_shards - 1)  # has those rows
        return layout.node_bytes(longer.zarr_metadata()) if longer.rows > array.rows else None

    def _table_faults(self) -> list[Finding]:
        """Files that are each sound may still come from different copies of the store."""
        tables, manifest = self._tables, self._manifest
        try:
            _ = tables.lengths, tables.ids
            for path in manifest.arrays:
                if path.endswith(".jsonl"):
                    tables.lines(path)
            boundaries = np.flatnonzero(tables.read(layout.EPISODE_METADATA) == ord("\n")) + 1
            if not np.array_equal(boundaries, tables.metadata_ends):
                raise damaged_store(
                    self._root / layout.METADATA_ENDS, "it does not fit the metadata"
                )
        except DamagedStoreError as error:
            return [Finding(str(error), str(self._root / "episodes"))]
        return []

    def _wrong_returns(self) -> Iterator[Finding]:
        tables = self._tables
        sums, sizes = np.zeros((2, len(tables.ends)))
        with np.errstate(all="ignore"):
            for episodes, block in self._blocks("reward"):
                values = block.real.astype(float).reshape(len(block), -1)
                np.add.at(sums, episodes, values.sum(axis=1))
                np.add.at(sizes, episodes, np.abs(values).sum(axis=1))
            wrong = np.flatnonzero(np.abs(sums - tables.returns) > 1e-6 * sizes)
        if len(wrong):
            path, ids = self._root / layout.RETURNS, [tables.ids[number] for number in wrong]
            yield Finding(
                str(damaged_store(path, "it is not the sum of the rewards")), str(path), None, ids
            )

    def _blocks(self, name: str) -> Iterator[tuple[Array, Array]]:
        """A field's rows, with each one's episode."""
        array = self._manifest.arrays[self._manifest.fields[name].steps]
        column = Column(self._root, array, self._manifest.store_id)
        step = max(1, BLOCK_BYTES // max(8, array.row_bytes))
        for start in range(0, array.rows, step):
            rows = np.arange(start, min(start + step, array.rows), dtype=np.int64)
            yield (
                self._tables.ends.searchsorted(rows, "right"),
                column.copy(start, start + len(rows)),
            )

    def _field(self, name: str, advance: Callable[[int], None], by_episode: bool) -> list[Finding]:
        """Each shard against its checksum and, in the same pass, each episode against its own."""
        stored, tables, arrays = self._manifest.fields[name], self._tables, self._manifest.arrays
        paths = [path for path in (stored.steps, stored.final) if path]
        if not by_episode:
            faults = (f for path in paths for _, f in self._shards(arrays[path], None, advance))
            return [replace(finding, field_name=name) for finding in faults]
        sums = _EpisodeSums(
            len(tables.ends), tables.lines(stored.categories) if stored.categories else []
        )
        stops = np.arange(1, len(tables.ends) + 1, dtype=np.int64)
        spans = [(tables.ends - tables.lengths, tables.ends), (stops - tables.has_final, stops)]
        harmed: list[tuple[range, Finding]] = []
        for path, (starts, stops) in zip(paths, spans, strict=False):
            array = arrays[path]
            take = sums.feed_file if array.codec.is_lossy else sums.feed
            feed = partial(take, starts * array.row_bytes, stops * array.row_bytes)
            for rows, finding in self._shards(array, feed, advance):
                first, last = stops.searchsorted([rows[0], rows[-1]], "right").tolist()
                harmed.append((range(first, last + 1), finding))
        wrong = sums.values != tables.checksums[:, list(self._manifest.fields).index(name)]
        unexplained = wrong.copy()
        for episodes, finding in harmed:
            finding.field_name = name
            finding.episodes = [tables.ids[number] for number in episodes if wrong[number]]
            unexplained[episodes.start : episodes.stop] = False
        findings = [finding for _, finding in harmed]
        if ids := [tables.ids[number] for number in np.flatnonzero(unexplained)]:
            folder = self._root / stored.steps
            cause = "its values do not match their episodes' checksums, as when copies are mixed"
            findings.append(Finding(str(damaged_store(folder, cause)), str(folder), name, ids))
        return findings

    def _shards(
        self, array: ArraySpec, feed: Feed | None, advance: Callable[[int], None]
    ) -> Iterator[tuple[range, Finding]]:
        """The rows of each damaged shard. `feed` is given all the rows that can be read."""
        for number in range(array.num_shards):
            first, rows = number * array.shard_rows, array.rows_in_shard(number)
            try:
                _check(Shard(self._root, array, self._manifest.store_id, number), first, rows, feed)
            except ReplayError as error:
                path = self._root / array.path / array.shard_name(number)
                yield range(first, first + rows), Finding(str(error), str(path))
            advance(rows * array.row_bytes)

    def remarks(self) -> Iterator[Finding]:
        """Values that are NaN or infinite, and files that are no part of the store."""
        for name, stored in self._manifest.fields.items():
            if stored.non_finite:
                yield self._non_finite(name)
        found = [
            Path(folder, name).relative_to(self._root).as_posix()
            for folder, _, names in os.walk(self._root)
            for name in names
        ]
        latest = layout.read_manifest(self._root)
        known = set(latest.metadata_files())
        for path, array in latest.arrays.items():
            known.update(f"{path}/{array.shard_name(n)}" for n in range(array.num_shards))
        if strays := sorted(name for name in found if name not in known):
            cause = " An unfinished append may have left them." * work_folder(self._root).exists()
            yield Finding(f"Not part of the store, and never read: {list_some(strays)}.{cause}")

    def _non_finite(self, name: str) -> Finding:
        nans = infinities = 0
        episodes: set[int] = set()
        for owners, block in self._blocks(name):
            nan, infinite = np.isnan(block), np.isinf(block)
            nans, infinities = nans + int(nan.sum()), infinities + int(infinite.sum())
            episodes.update(owners[(nan | infinite).reshape(len(block), -1).any(axis=1)].tolist())
        message = f"{counted(nans, 'NaN value')} and {counted(infinities, 'infinite value')}."
        return Finding(message, None, name, [self._tables.ids[n] for n in sorted(episodes)])


def _check(shard: Shard, first: int, rows: int, feed: Feed | None) -> None:
    """`first` is the shard's first row in its array. Rows past `rows` are not committed."""
    array = shard.array
    start, size = first * array.row_bytes, rows * array.row_bytes
    if feed is None:
        shard.check()
    elif array.codec.is_plain:
        shard.check(lambda offset, piece: feed(start + offset, piece[: max(0, size - offset)]))
    elif array.codec.is_lossy:
        for row in range(rows):
            with suppress(DamagedStoreError):
                feed(start + row * array.row_bytes, np.frombuffer(shard.chunk(row), np.uint8))
        shard.check()
    else:
        buffer = np.empty(array.chunk_bytes, np.uint8)
        for chunk, offset in enumerate(range(0, size, array.chunk_bytes)):
            with suppress(DamagedStoreError):  # its episodes then miss their checksums
                shard.decode_into(buffer, chunk)
                feed(start + offset, buffer[: size - offset])
        shard.check()


class _EpisodeSums:
    """Each episode's checksum of one field, as its bytes go by. `words` are those of text."""

    def __init__(self, count: int, words: list[str]) -> None:
        self.values = np.zeros(count, np.uint32)
        self._hashes = word_hashes(words) if words else None

    def feed(self, starts: Array, stops: Array, offset: int, piece: Array) -> None:
        """`piece` lies at `offset` of an array in which episodes have these ranges of bytes."""
        first, last = stops.searchsorted(offset, "right"), starts.searchsorted(offset + len(piece))
        spans = (np.maximum(each[first:last] - offset, 0).tolist() for each in (starts, stops))
        sums = []
        for running, start, stop in zip(self.values[first:last].tolist(), *spans, strict=True):
            sums.append(extend_episode_checksum(running, piece[start:stop], self._hashes))
        self.values[first:last] = sums

    def feed_file(self, starts: Array, stops: Array, offset: int, file: Array) -> None:
        """As `feed`, for the lossy frame that would lie at `offset` once decoded."""
        episode = stops.searchsorted(offset, "right")
        if starts[episode] <= offset:
            self.values[episode] = extend_episode_checksum(int(self.values[episode]), file)
