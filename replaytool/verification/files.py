"""The part of `verify` that checks a store's files, and finds the episodes that damage affects.

Each array of a store is split into shard files, and each shard has a checksum. The store also has a
checksum for every field of every episode. Those show which episodes a damaged shard affects, and
reveal intact shards that come from another copy of the store. Results are reported as `Finding`s.
"""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from replaytool.errors import (
    DamagedStoreError,
    DiskError,
    RemoteError,
    ReplayError,
    damaged_store,
    missing_file,
    unreadable_file,
)
from replaytool.fields import BLOCK_BYTES, Array
from replaytool.layout import manifest as layout
from replaytool.layout.arrays import ArraySpec
from replaytool.layout.checksums import extend_episode_checksum, word_hashes
from replaytool.layout.codecs import LossyCodec
from replaytool.layout.folders import Folder
from replaytool.layout.manifest import METADATA, Manifest
from replaytool.layout.shards import Shard
from replaytool.layout.tables import Tables
from replaytool.reader.columns import Column
from replaytool.store.transaction import work_folder
from replaytool.version_errors import tolerating
from replaytool.wording import counted, list_some, short_repr

# A function that is given a byte offset into an array, and the bytes that start there.
Feed: TypeAlias = Callable[[int, Array], None]


@dataclass
class Finding:
    """One problem or remark that `verify` reports. `str(finding)` gives its full text.

    Attributes:
        message: What was found, and what to do about it.
        file: The path of the file or folder that it concerns, if there is one.
        field_name: The field that it affects, if it affects just one.
        episodes: The ids of the episodes that it affects, if they are known.
        code: A name for this kind of finding, such as "damaged-shard", which stays the same when
            the message is reworded.
    """

    message: str
    file: str | None = None
    field_name: str | None = None
    episodes: list[str] = field(default_factory=list)
    code: str | None = None

    def __str__(self) -> str:
        affected = []
        if self.field_name:
            affected.append(f"field {short_repr(self.field_name)}")
        if self.episodes:
            noun = "episode" if len(self.episodes) == 1 else "episodes"
            affected.append(f"{noun} {list_some([short_repr(name) for name in self.episodes], 8)}")
        if not affected:
            return self.message
        return f"{self.message} This affects {' in '.join(affected)}."


class FileCheck:
    """A check of a store's files as of one commit. The store may be appended to meanwhile."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._root = folder.root
        self._manifest = folder.manifest
        self._tables = Tables(folder.root, folder.manifest, folder.open)

    @property
    def total_bytes(self) -> int:
        """The uncompressed size of all arrays, which is what `damage` reports progress through."""
        return sum(array.nbytes for array in self._manifest.arrays.values())

    def damage(self, advance: Callable[[int], None]) -> Iterator[Finding]:
        """Yield all the damage. `advance` is called with the size of each shard that is checked."""
        manifest = self._manifest
        for name, expected in manifest.metadata_files().items():
            if finding := self._check_metadata(name, expected):
                yield finding
        field_paths = {
            path for stored in manifest.fields.values() for path in (stored.steps, stored.final)
        }
        # The other arrays are the tables of episode ids, lengths, checksums and so on.
        table_damage = [
            finding
            for path, array in manifest.arrays.items()
            if path not in field_paths
            for _, finding in self._damaged_shards(array, None, advance)
        ]
        if not table_damage:
            table_damage = self._check_tables_agree()
        yield from table_damage
        for name, stored in manifest.fields.items():
            field_damage = self._check_field(name, advance, by_episode=not table_damage)
            yield from field_damage
            if name == "reward" and not (stored.categories or field_damage or table_damage):
                yield from self._check_returns()

    def _check_metadata(self, name: str, expected: bytes) -> Finding | None:
        """Return a finding if a `zarr.json` is neither as expected, nor from a later append."""
        path = self._root / name
        found = b""
        earlier = None
        while found != earlier:  # an append may replace the file while it is being checked
            earlier = found
            try:
                found = self._folder.read(name, 2 * len(expected))
            except RemoteError:
                raise
            except (FileNotFoundError, NotADirectoryError):
                return Finding(str(missing_file(path)), str(path), code="damaged-metadata")
            except OSError as error:
                return Finding(str(unreadable_file(path, error)), str(path), code="unreadable-file")
            with tolerating(ReplayError, LookupError, TypeError, ValueError, RecursionError):
                if found == expected or found == self._after_append(name, json.loads(found)):
                    return None
        message = str(damaged_store(path, "the file has changed since it was written"))
        return Finding(message, str(path), code="damaged-metadata")

    def _after_append(self, name: str, found: dict[str, Any]) -> bytes | None:
        """Return the bytes that a `zarr.json` must have if a later append wrote it, or None."""
        if name == METADATA:
            return Manifest.from_json(found["attributes"]["replaytool"]).metadata_files()[name]
        array = self._manifest.arrays[name.removesuffix(f"/{METADATA}")]
        longer = replace(array, rows=found["shape"][0])
        # Opening the last shard raises an error unless it really has the extra rows.
        self._folder.open(longer, longer.num_shards - 1)
        return layout.node_bytes(longer.zarr_metadata()) if longer.rows > array.rows else None

    def _check_tables_agree(self) -> list[Finding]:
        """Check the episode tables together, because intact files may be from different copies."""
        tables = self._tables
        manifest = self._manifest
        try:
            _ = tables.lengths, tables.ids  # reading them validates them
            for path in manifest.arrays:
                if path.endswith(".jsonl"):
                    tables.lines(path)
            boundaries = np.flatnonzero(tables.read(layout.EPISODE_METADATA) == ord("\n")) + 1
            if not np.array_equal(boundaries, tables.metadata_ends):
                raise damaged_store(
                    self._root / layout.METADATA_ENDS,
                    "its offsets do not match the episodes' metadata",
                )
        except DamagedStoreError as error:
            return [Finding(str(error), str(self._root / "episodes"), code="inconsistent-tables")]
        return []

    def _check_returns(self) -> Iterator[Finding]:
        """Yield a finding if any episode's stored return is not the sum of its rewards."""
        tables = self._tables
        sums, magnitudes = np.zeros((2, len(tables.ends)))
        with np.errstate(all="ignore"):
            for episodes, block in self._blocks("reward"):
                values = block.real.astype(float).reshape(len(block), -1)
                np.add.at(sums, episodes, values.sum(axis=1))
                np.add.at(magnitudes, episodes, np.abs(values).sum(axis=1))
            wrong = np.flatnonzero(np.abs(sums - tables.returns) > 1e-6 * magnitudes)
        if len(wrong):
            path = self._root / layout.RETURNS
            message = str(damaged_store(path, "the stored returns are not the sums of the rewards"))
            ids = [tables.ids[number] for number in wrong]
            yield Finding(message, str(path), episodes=ids, code="wrong-returns")

    def _blocks(self, name: str) -> Iterator[tuple[Array, Array]]:
        """Yield a field in blocks, as pairs of each row's episode number and the rows."""
        array = self._manifest.arrays[self._manifest.fields[name].steps]
        column = Column(self._folder, array)
        step = max(1, BLOCK_BYTES // max(8, array.row_bytes))
        for start in range(0, array.rows, step):
            rows = np.arange(start, min(start + step, array.rows), dtype=np.int64)
            yield (
                self._tables.ends.searchsorted(rows, "right"),
                column.copy(start, start + len(rows)),
            )

    def _check_field(
        self, name: str, advance: Callable[[int], None], by_episode: bool
    ) -> list[Finding]:
        """Check a field's shards and, in the same pass, the checksum of each of its episodes.

        `by_episode` is False if the episode tables are damaged, and then only shards are checked.
        """
        stored = self._manifest.fields[name]
        tables = self._tables
        arrays = self._manifest.arrays
        paths = [path for path in (stored.steps, stored.final) if path]
        if not by_episode:
            return [
                replace(finding, field_name=name)
                for path in paths
                for _, finding in self._damaged_shards(arrays[path], None, advance)
            ]
        categories = tables.lines(stored.categories) if stored.categories else []
        checksums = _EpisodeChecksums(len(tables.ends), categories)
        # Each episode's range of rows in the array of steps, and in that of final observations.
        final_stops = np.arange(1, len(tables.ends) + 1, dtype=np.int64)
        spans = [
            (tables.ends - tables.lengths, tables.ends),
            (final_stops - tables.has_final, final_stops),
        ]
        damaged: list[tuple[range, Finding]] = []
        for path, (starts, stops) in zip(paths, spans, strict=False):
            array = arrays[path]
            take = checksums.feed_chunk if isinstance(array.codec, LossyCodec) else checksums.feed
            feed = partial(take, starts * array.row_bytes, stops * array.row_bytes)
            for rows, finding in self._damaged_shards(array, feed, advance):
                first, last = stops.searchsorted([rows[0], rows[-1]], "right").tolist()
                damaged.append((range(first, last + 1), finding))
        wrong = checksums.values != tables.checksums[:, list(self._manifest.fields).index(name)]
        unexplained = wrong.copy()
        for episodes, finding in damaged:
            finding.field_name = name
            finding.episodes = [tables.ids[number] for number in episodes if wrong[number]]
            unexplained[episodes.start : episodes.stop] = False
        findings = [finding for _, finding in damaged]
        if ids := [tables.ids[number] for number in np.flatnonzero(unexplained)]:
            folder = self._root / stored.steps
            cause = (
                "the values do not match their episodes' checksums, "
                "which happens when files from two copies of a store are mixed"
            )
            message = str(damaged_store(folder, cause))
            findings.append(Finding(message, str(folder), name, ids, code="wrong-episode-checksum"))
        return findings

    def _damaged_shards(
        self, array: ArraySpec, feed: Feed | None, advance: Callable[[int], None]
    ) -> Iterator[tuple[range, Finding]]:
        """Yield the rows and a finding for each damaged shard. `feed` gets every readable row."""
        for number in range(array.num_shards):
            first = number * array.shard_rows
            rows = array.rows_in_shard(number)
            try:
                _check_shard(self._folder.open(array, number), first, rows, feed)
            except RemoteError:
                raise  # the shard may well be intact
            except ReplayError as error:
                path = self._root / array.path / array.shard_name(number)
                code = "unreadable-file" if isinstance(error, DiskError) else "damaged-shard"
                yield range(first, first + rows), Finding(str(error), str(path), code=code)
            advance(rows * array.row_bytes)

    def remarks(self) -> Iterator[Finding]:
        """Yield findings that are not damage: NaN or infinite values, and stray files."""
        for name, stored in self._manifest.fields.items():
            if stored.non_finite:
                yield self._non_finite(name)
        found = self._folder.file_names()
        known = set(self._folder.latest_manifest().file_names())
        if strays := sorted(name for name in found if name not in known):
            verb = "is" if len(strays) == 1 else "are"
            message = (
                f"{self._root}: {counted(len(strays), 'file')} {verb} not part of the store: "
                f"{list_some(strays)}. Such files are never read, so there is nothing to fix."
            )
            if isinstance(self._root, Path) and work_folder(self._root).exists():
                message += " An unfinished append may have left them."
            yield Finding(message, code="stray-files")

    def _non_finite(self, name: str) -> Finding:
        """Return a finding that counts a field's NaN and infinite values, and names episodes."""
        nans = infinities = 0
        episodes: set[int] = set()
        for row_episodes, block in self._blocks(name):
            nan, infinite = np.isnan(block), np.isinf(block)
            nans += int(nan.sum())
            infinities += int(infinite.sum())
            episodes.update(
                row_episodes[(nan | infinite).reshape(len(block), -1).any(axis=1)].tolist()
            )
        message = (
            f"{counted(nans, 'NaN value')} and {counted(infinities, 'infinite value')} were found. "
            "They were written that way and are not damage, but check them before you train."
        )
        ids = [self._tables.ids[number] for number in sorted(episodes)]
        return Finding(message, field_name=name, episodes=ids, code="non-finite-values")


def _check_shard(shard: Shard, first: int, rows: int, feed: Feed | None) -> None:
    """Raise an error if a shard is damaged, and pass the bytes that can be read to `feed`.

    `first` is the shard's first row in its array. Only `rows` rows are fed, because any after
    those belong to a later append.
    """
    array = shard.array
    start, size = first * array.row_bytes, rows * array.row_bytes
    if feed is None:
        shard.check()
    elif array.codec.is_plain:
        shard.check(lambda offset, piece: feed(start + offset, piece[: max(0, size - offset)]))
    elif isinstance(array.codec, LossyCodec):
        for row in range(rows):
            with suppress(DamagedStoreError):
                feed(start + row * array.row_bytes, np.frombuffer(shard.chunk(row), np.uint8))
        shard.check()
    else:
        buffer = np.empty(array.chunk_bytes, np.uint8)
        for chunk, offset in enumerate(range(0, size, array.chunk_bytes)):
            with suppress(DamagedStoreError):  # its episodes will fail their checksums
                shard.decode_into(buffer, chunk)
                feed(start + offset, buffer[: size - offset])
        shard.check()


class _EpisodeChecksums:
    """The running checksum of one field in each episode, computed as its bytes are read.

    `words` are the categories of a text field, and are empty for any other field.
    """

    def __init__(self, count: int, words: list[str]) -> None:
        self.values = np.zeros(count, np.uint32)
        self._hashes = word_hashes(words) if words else None

    def feed(self, starts: Array, stops: Array, offset: int, piece: Array) -> None:
        """Add the bytes at `offset`. `starts` and `stops` are each episode's range of bytes."""
        first = stops.searchsorted(offset, "right")
        last = starts.searchsorted(offset + len(piece))
        spans = (np.maximum(edges[first:last] - offset, 0).tolist() for edges in (starts, stops))
        sums = []
        for running, start, stop in zip(self.values[first:last].tolist(), *spans, strict=True):
            sums.append(extend_episode_checksum(running, piece[start:stop], self._hashes))
        self.values[first:last] = sums

    def feed_chunk(self, starts: Array, stops: Array, offset: int, file: Array) -> None:
        """Add the chunk of the lossy frame whose decoded bytes would start at `offset`."""
        episode = stops.searchsorted(offset, "right")
        if starts[episode] <= offset:
            self.values[episode] = extend_episode_checksum(int(self.values[episode]), file)
