"""The part of `verify` that reads the replays again, and compares every value with the store.

A replay is a source file of a conversion. It is read in tasks (pieces of work for one worker), each
of which yields blocks of steps and then the end of each episode.

The store is read with zarr-python, so that a bug in replaytool's reader cannot hide one in its
writer. replaytool's reader is used for lossy fields, which zarr-python cannot decode by itself,
and for everything if zarr-python is version 2, which cannot open a store.
"""

import json
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from replaytool.conversion.jobs import SpoolJob
from replaytool.conversion.schema_merge import SchemaMerger
from replaytool.conversion.transforms import events
from replaytool.errors import ArgumentError
from replaytool.fields import BLOCK_BYTES, Array, Coded
from replaytool.layout.codecs import LossyCodec
from replaytool.layout.manifest import ending_of
from replaytool.layout.shards import as_bytes
from replaytool.lazy import cached
from replaytool.reader.episodes import Episode
from replaytool.reader.index import index_of
from replaytool.reader.store import Store
from replaytool.schema import Values, difference, kinds_of
from replaytool.sources.base import Bad, End, Options, Steps, Task
from replaytool.sources.files import reading_files
from replaytool.store.catalog import Catalog, digest
from replaytool.store.codec_selection import Codecs
from replaytool.store.spool import metadata_text
from replaytool.store.vocabulary import as_text
from replaytool.urls import Location
from replaytool.verification.files import Finding
from replaytool.verification.lossy import Loss, compare_frames
from replaytool.versions import has_zarr_3
from replaytool.wording import counted

_METADATA_CODE = "different-metadata"


class _Mismatch(NamedTuple):
    """A difference between an episode of a replay and the store's copy of it."""

    code: str
    cause: str
    field_name: str | None = None


@dataclass
class Comparison:
    """The result of comparing one `ReplayGroup` with the store.

    Attributes:
        matched: The numbers of the store's episodes that were found in the replays.
        differences: A finding for each of those whose steps or ending differ.
        metadata_differences: A finding for each of those that differs only in its metadata.
        equal: The ids of those that do not differ at all.
        absent: The ids of the replays' episodes that the store lacks, but could hold.
        incompatible: The ids of those that it lacks, and could not hold.
        unreadable: The error message for each part of the replays that could not be read.
        losses: The error that the codec caused, for each lossy field.
    """

    matched: list[int] = field(default_factory=list)
    differences: list[Finding] = field(default_factory=list)
    metadata_differences: list[Finding] = field(default_factory=list)
    equal: list[str] = field(default_factory=list)
    absent: list[str] = field(default_factory=list)
    incompatible: list[str] = field(default_factory=list)
    unreadable: list[str] = field(default_factory=list)
    losses: dict[str, Loss] = field(default_factory=dict)


class ReplayGroup(NamedTuple):
    """Some tasks of one source, with the options that the conversion read them with."""

    source: Location
    tasks: Sequence[Task]
    options: Options
    merger: SchemaMerger


@dataclass
class CompareJob:
    """A job for one worker. Calling it returns a `Comparison` for each of its `parts`."""

    store: Store
    parts: Sequence[ReplayGroup]

    def __call__(self, tick: Callable[[int], None] = lambda steps: None) -> list[Comparison]:
        store_values = _StoreValues(self.store)
        catalog = Catalog(index_of(self.store).snapshot.tables, ignored=store_values.added)
        results = [Comparison() for _ in self.parts]
        for part, result in zip(self.parts, results, strict=True):
            with reading_files(file for task in part.tasks for file in task.files):
                for task in part.tasks:
                    self._compare(task, part, catalog, store_values, result)
            result.losses = store_values.losses
            store_values.losses = {}
        return results

    def _compare(
        self,
        task: Task,
        part: ReplayGroup,
        catalog: Catalog,
        store_values: "_StoreValues",
        result: Comparison,
    ) -> None:
        """Read one task, whose episodes may interleave, and add what is found to `result`."""
        matcher = _EpisodeMatcher(part, task, catalog, store_values)
        in_progress: dict[str, _EpisodeComparison | None] = {}
        for event in events(task, part.options, part.merger):
            if isinstance(event, Bad):
                result.unreadable.append(event.reason)
            elif isinstance(event, Steps | End):
                name = event.episode
                if name not in in_progress:
                    stored = matcher.stored_id(name)
                    in_progress[name] = (
                        None if stored is None else _EpisodeComparison(self.store.episodes[stored])
                    )
                if comparison := in_progress[name]:
                    comparison.compare(event, store_values)
                if isinstance(event, End):
                    del in_progress[name]
                    if comparison:
                        self._record(task, comparison, result)
                    elif matcher.is_storable(name):
                        result.absent.append(name)
                    else:
                        result.incompatible.append(name)

    def _record(self, task: Task, comparison: "_EpisodeComparison", result: Comparison) -> None:
        """Add the outcome of one finished episode to `result`."""
        result.matched.append(comparison.episode.index)
        mismatch = comparison.mismatch
        if mismatch is None:
            result.equal.append(comparison.episode.id)
            return
        file = str(task.files[0])
        message = (
            f"{self.store.path}: the store does not match {file}, because {mismatch.cause}. "
            "If that is the version of the replay that you want, convert the replays again."
        )
        ids = [comparison.episode.id]
        finding = Finding(message, file, mismatch.field_name, ids, code=mismatch.code)
        if mismatch.code == _METADATA_CODE:
            result.metadata_differences.append(finding)
        else:
            result.differences.append(finding)


class _EpisodeMatcher:
    """Finds the store's episode that corresponds to each episode of a task.

    The id is usually enough. But an episode is renamed if its id was already taken, and then it is
    recognised by its checksums, which means reading the task a second time.
    """

    def __init__(
        self, part: ReplayGroup, task: Task, catalog: Catalog, store_values: "_StoreValues"
    ) -> None:
        self._part = part
        self._task = task
        self._catalog = catalog
        self._store_values = store_values

    def stored_id(self, name: str) -> str | None:
        """Return the id of an equal episode, or of the last one to use this name, or None."""
        if not self._catalog.is_contested(self._part.source, name):
            return name
        content = self._contents[name].popleft() if self._contents.get(name) else 0
        lookup = self._catalog.look_up(self._part.source, self._task.files[0].stem, name, content)
        return next(reversed(lookup.conflicting_ids), None) if lookup.is_new else lookup.id

    def is_storable(self, name: str) -> bool:
        """Return whether the store's fields could hold the task's episode with this id."""
        return name in self._contents

    @cached
    def _contents(self) -> dict[str, deque[int]]:
        """The digests of the episodes that the store could hold, by id."""
        part = self._part
        found: dict[str, deque[int]] = defaultdict(deque)
        outcome = SpoolJob(
            [self._task], part.options, part.merger, True, self._store_values.codecs
        )()
        schema = self._catalog.schema
        for table in outcome.spooled.tables:
            if schema.items() <= table.schema.items() <= self._store_values.schema.items():
                records = table.records[["length", "ending"]].tolist()
                checksums = table.checksums[:, [name in schema for name in table.schema]]
                for name, record, sums in zip(table.ids, records, checksums, strict=True):
                    found[name].append(digest(record[0], record[1], sums.tolist()))
        return dict(found)


class _EpisodeComparison:
    """The comparison of one stored episode with a replay's, which arrives a block at a time.

    `mismatch` is the first difference that was found, if any.
    """

    def __init__(self, episode: Episode) -> None:
        self.episode = episode
        self.mismatch: _Mismatch | None = None
        self._steps = 0

    def compare(self, event: Steps | End, store_values: "_StoreValues") -> None:
        """Compare the replay's next steps, or its ending, unless they have already differed."""
        if self.mismatch is not None:
            return
        try:
            if isinstance(event, Steps):
                self.mismatch = next(self._in_steps(event, store_values), None)
            else:
                self.mismatch = next(self._in_end(event, store_values), None)
        except ArgumentError as error:
            cause = f"the replay now has data that no store can hold ({error.cause})"
            self.mismatch = _Mismatch("unstorable-replay", cause)

    def _in_steps(self, event: Steps, store_values: "_StoreValues") -> Iterator[_Mismatch]:
        kinds = kinds_of(event.fields)
        # The replay need not have the fields that `add_field` added after the conversion.
        expected = {
            name: kind
            for name, kind in store_values.schema.items()
            if name in kinds or name not in store_values.added
        }
        if description := difference(kinds, expected):
            yield _Mismatch("different-fields", f"the replay {description}")
        first = self._steps
        self._steps += len(next(iter(event.fields.values())))
        if self._steps > len(self.episode):
            length = counted(len(self.episode), "step")
            cause = f"the stored episode has {length}, and the replay has more"
            yield _Mismatch("different-length", cause)
        start = int(store_values.starts[self.episode.index]) + first
        for name, values in event.fields.items():
            row = store_values.first_difference(name, "steps", start, values)
            if row is not None:
                yield _Mismatch("different-step", f"step {first + row} differs", name)

    def _in_end(self, event: End, store_values: "_StoreValues") -> Iterator[_Mismatch]:
        episode = self.episode
        if self._steps != len(episode):
            length = counted(len(episode), "step")
            cause = f"the stored episode has {length}, and the replay has {self._steps:,}"
            yield _Mismatch("different-length", cause)
        ending = ending_of(event.terminated, event.truncated)
        if ending != ending_of(episode.terminated, episode.truncated):
            yield _Mismatch("different-ending", "the terminated or truncated flag differs")
        final_differs = _Mismatch("different-final-observation", "the final observation differs")
        if (event.final is not None) != store_values.has_final[episode.index]:
            yield final_differs
        kinds = kinds_of(event.final or {})
        if any(store_values.schema.get(name) != kind for name, kind in kinds.items()):
            yield final_differs
        for name, values in (event.final or {}).items():
            if store_values.first_difference(name, "final", episode.index, values) is not None:
                yield final_differs._replace(field_name=name)
        if json.dumps(json.loads(metadata_text(event.metadata))) != json.dumps(episode.metadata):
            yield _Mismatch(_METADATA_CODE, "the episode's metadata differs")


def reads_with_zarr(store: Store) -> bool:
    """Return whether zarr-python can read a store here. It does not share a remote one's cache."""
    return has_zarr_3() and isinstance(store.path, Path)


class _StoreValues:
    """The store's side of the comparison, read with zarr-python where that is possible."""

    def __init__(self, store: Store) -> None:
        snapshot = index_of(store).snapshot
        self.schema = snapshot.manifest.schema
        self.added = snapshot.tables.added_fields
        self.starts = index_of(store).starts
        self.has_final = snapshot.tables.has_final
        self.codecs = Codecs().following(snapshot.manifest)
        self.losses: dict[str, Loss] = {}
        self._columns = {"steps": snapshot.steps, "final": snapshot.finals}
        self._root = store.path
        self._stored = snapshot.manifest.fields
        self._words = {
            n: np.array(f.categories, object) for n, f in store.fields.items() if f.categories
        }
        self._uses_zarr = reads_with_zarr(store)
        self._cached_blocks: dict[str, tuple[Any, int, Array]] = {}

    def first_difference(self, name: str, which: str, start: int, values: Values) -> int | None:
        """Return the first row of `values` that differs from the stored rows at `start`, or None.

        `which` chooses the field's array: "steps", or "final" for its final observations.
        """
        column = self._columns[which][name]
        codec = column.array.codec
        if isinstance(codec, LossyCodec) and not isinstance(values, Coded):
            row, loss = compare_frames(codec, column.encoded(start, start + len(values)), values)
            self.losses[name] = self.losses.get(name, Loss()).join(loss)
            return row
        if self._uses_zarr:
            stored = self._rows(getattr(self._stored[name], which), start, start + len(values))
        else:
            stored = column.copy(start, start + len(values))
        if isinstance(values, Coded):
            unequal = np.asarray(values.words() != self._words[name][stored])
        elif name in self._words:
            words = np.frompyfunc(as_text, 1, 1)(np.asarray(values, object))
            unequal = np.asarray(words != self._words[name][stored])
        else:
            unequal = as_bytes(np.ascontiguousarray(values, stored.dtype)) != as_bytes(stored)
        rows = unequal.reshape(len(stored), -1).any(axis=1)
        return int(rows.argmax()) if rows.any() else None

    def _rows(self, path: str, start: int, stop: int) -> Array:
        """Return rows through zarr-python. It takes a millisecond a call, so this reads ahead."""
        import zarr

        if path not in self._cached_blocks:
            folder = zarr.storage.LocalStore(Path(self._root, path), read_only=True)
            self._cached_blocks[path] = zarr.open_array(folder, mode="r"), 0, np.zeros(0)
        array, first, block = self._cached_blocks[path]
        if start < first or stop > first + len(block):
            ahead = min(BLOCK_BYTES * array.shape[0] // array.nbytes, 1 << 16)
            first = start
            block = np.ascontiguousarray(array[start : max(stop, start + ahead)])
            self._cached_blocks[path] = array, first, block
        return block[start - first : stop - first]
