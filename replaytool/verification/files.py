"""Finding every changed byte of a store, and saying which episodes it belongs to."""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from replaytool.errors import ReplayError
from replaytool.fields import BLOCK_BYTES, Array
from replaytool.layout import manifest as layout
from replaytool.layout.arrays import ArraySpec
from replaytool.layout.checksums import crc32c
from replaytool.layout.manifest import METADATA, Manifest
from replaytool.layout.shards import Shard
from replaytool.layout.tables import Tables
from replaytool.reader.columns import Column
from replaytool.store.transaction import work_folder
from replaytool.store.vocabulary import Vocabulary
from replaytool.units import counted, some_of


@dataclass
class Finding:
    """Something wrong with a store, or worth knowing about it."""

    message: str
    file: str | None = None
    field_name: str | None = None
    episodes: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        where = [f"Field {self.field_name!r}"] if self.field_name else []
        if self.episodes:
            noun = "episode" if len(self.episodes) == 1 else "episodes"
            where.append(f"{noun} {some_of([repr(name) for name in self.episodes], 8)}")
        return f"{self.message} {', '.join(where)}." if where else self.message


class Inspection:
    """Checks the files of a store whose root is sound."""

    def __init__(self, root: Path, manifest: Manifest) -> None:
        self._root = root
        self._manifest = manifest

    @property
    def total_bytes(self) -> int:
        return sum(array.nbytes for array in self._manifest.arrays.values())

    def damage(self, advance: Callable[[int], None]) -> Iterator[Finding]:
        for name, expected in self._manifest.metadata_files().items():
            if problem := self._metadata_problem(name, expected):
                path = self._root / name
                yield Finding(f"{path}: {problem}. Restore it from a copy.", str(path))
        for array in self._manifest.arrays.values():
            for number in range(array.num_shards):
                try:
                    Shard(self._root, array, self._manifest.store_id, number).check()
                except ReplayError as error:
                    path = self._root / array.path / array.shard_name(number)
                    yield Finding(str(error), str(path), *self._blame(array, number))
                advance(array.rows_in_shard(number) * array.row_bytes)

    def _metadata_problem(self, name: str, expected: bytes) -> str | None:
        path = self._root / name
        try:
            with open(path, "rb") as file:
                found = file.read(len(expected) + 64)
        except OSError as error:
            return f"cannot be read ({error.strerror})"
        if found == expected or self._is_from_append(name, found):
            return None
        return "changed since it was written"

    def _is_from_append(self, name: str, found: bytes) -> bool:
        """Whether this describes rows that really are there, but were never committed."""
        array = self._manifest.arrays.get(name.removesuffix(f"/{METADATA}"))
        if array is None:
            return False
        try:
            rows = layout.read_metadata(self._root / name)["shape"][0]
            longer = replace(array, rows=rows)
            last = Shard(self._root, longer, self._manifest.store_id, longer.num_shards - 1)
        except (ReplayError, LookupError, TypeError):
            return False
        written = last.rows == longer.rows_in_shard(longer.num_shards - 1)
        return written and rows > array.rows and found == layout.node_bytes(longer.zarr_metadata())

    def remarks(self) -> Iterator[Finding]:
        """Values that are NaN or infinite, and files that are no part of the store."""
        for name, stored in self._manifest.fields.items():
            if stored.non_finite:
                yield self._non_finite(name)
        known = set(self._manifest.metadata_files())
        for path, array in self._manifest.arrays.items():
            known.update(f"{path}/{array.shard_name(n)}" for n in range(array.num_shards))
        found = (
            os.path.relpath(os.path.join(folder, name), self._root)
            for folder, _, names in os.walk(self._root)
            for name in names
        )
        if strays := sorted(name for name in found if name not in known):
            cause = " An unfinished append may have left them." * work_folder(self._root).exists()
            yield Finding(f"Not part of the store, and never read: {some_of(strays)}.{cause}")

    def _non_finite(self, name: str) -> Finding:
        column, ends = self._column(self._manifest.fields[name].steps), self._table(layout.ENDS)
        nans = infinities = 0
        episodes: set[int] = set()
        for start, block in _blocks(column, 0, column.array.rows):
            nan, infinite = np.isnan(block), np.isinf(block)
            nans, infinities = nans + int(nan.sum()), infinities + int(infinite.sum())
            rows = start + np.flatnonzero((nan | infinite).reshape(len(block), -1).any(axis=1))
            episodes.update(ends.searchsorted(rows, "right").tolist())
        ids = self._lines(layout.IDS)
        message = f"{counted(nans, 'NaN value')} and {counted(infinities, 'infinite value')}."
        return Finding(message, None, name, [ids[episode] for episode in sorted(episodes)])

    def _blame(self, array: ArraySpec, number: int) -> tuple[str | None, list[str]]:
        """The field of a damaged shard, and those of its episodes that read wrongly."""
        fields = self._manifest.fields
        name = next((n for n, f in fields.items() if array.path in (f.steps, f.final)), None)
        if name is None:
            return None, []
        first = number * array.shard_rows
        last = first + array.rows_in_shard(number) - 1
        try:
            ends, ids = self._table(layout.ENDS), self._lines(layout.IDS)
            if array.path == fields[name].steps:
                first, last = ends.searchsorted([first, last], "right").tolist()
            return name, [ids[episode] for episode in self.unsound(name, range(first, last + 1))]
        except (ReplayError, ValueError, IndexError):
            return name, []  # the episode tables are damaged too, and have their own findings

    def unsound(self, name: str, episodes: Iterable[int]) -> Iterator[int]:
        """The episodes whose values in a field do not match their own checksum."""
        stored = self._manifest.fields[name]
        ends, has_final = self._table(layout.ENDS), self._table(layout.HAS_FINAL)
        expected = self._table(layout.CHECKSUMS)[:, list(self._manifest.fields).index(name)]
        words = Vocabulary(self._lines(stored.categories)) if stored.categories else None
        steps = self._column(stored.steps)
        finals = self._column(stored.final) if stored.final else None
        for episode in episodes:
            spans = [(steps, int(ends[episode - 1]) if episode else 0, int(ends[episode]))]
            if finals and has_final[episode]:
                spans.append((finals, episode, episode + 1))
            checksum = 0
            try:
                for span in spans:
                    for _, block in _blocks(*span):
                        checksum = crc32c(words.hashes(block) if words else block, checksum)
            except (ReplayError, IndexError):
                checksum = -1
            if checksum != int(expected[episode]):
                yield episode

    def _column(self, path: str) -> Column:
        return Column(self._root, self._manifest.arrays[path], self._manifest.store_id)

    def _table(self, path: str) -> Array:
        return self._column(path).copy(0, self._manifest.arrays[path].rows)

    def _lines(self, path: str) -> list[str]:
        return Tables(self._root, self._manifest).lines(path)


def _blocks(column: Column, start: int, stop: int) -> Iterator[tuple[int, Array]]:
    step = max(1, BLOCK_BYTES // column.array.row_bytes)
    for first in range(start, stop, step):
        yield first, column.copy(first, min(first + step, stop))
