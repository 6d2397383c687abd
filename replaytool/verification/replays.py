"""Comparing replays with a store, which zarr-python reads as an independent witness.

replaytool's own reader is used for JPEG files, since zarr-python needs a plug-in for them, and for
everything where zarr-python is version 2, which cannot open a store.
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
from replaytool.layout.manifest import ending_of
from replaytool.layout.shards import as_bytes
from replaytool.lazy import cached
from replaytool.reader.episodes import Episode
from replaytool.reader.index import index_of
from replaytool.reader.store import Store
from replaytool.schema import Values, difference, kinds_of
from replaytool.sources.base import Bad, End, Options, Steps, Task
from replaytool.store.catalog import Catalog, digest
from replaytool.store.codec_selection import Codecs
from replaytool.store.spool import metadata_text
from replaytool.store.vocabulary import as_text
from replaytool.verification.files import Finding
from replaytool.verification.lossy import Loss, compare_frames
from replaytool.versions import has_zarr_3

_METADATA = "the metadata differs from that"


@dataclass
class Compared:
    matched: list[int] = field(default_factory=list)  # numbers of the store's episodes
    differences: list[Finding] = field(default_factory=list)
    relabelled: list[Finding] = field(default_factory=list)  # only the metadata differs
    equal: list[str] = field(default_factory=list)
    absent: list[str] = field(default_factory=list)
    misfits: list[str] = field(default_factory=list)  # absent, and the store could not hold them
    unreadable: list[str] = field(default_factory=list)
    losses: dict[str, Loss] = field(default_factory=dict)


class Replays(NamedTuple):
    """Some tasks of one source, and how they were read."""

    source: Path
    tasks: Sequence[Task]
    options: Options
    merger: SchemaMerger


@dataclass
class CompareJob:
    store: Store
    parts: Sequence[Replays]

    def __call__(self, tick: Callable[[int], None] = lambda steps: None) -> list[Compared]:
        witness = _Witness(self.store)
        catalog = Catalog(index_of(self.store).snapshot.tables, ignored=witness.added)
        results = [Compared() for _ in self.parts]
        for part, result in zip(self.parts, results, strict=True):
            for task in part.tasks:
                self._compare(task, part, catalog, witness, result)
            result.losses, witness.losses = witness.losses, {}
        return results

    def _compare(
        self, task: Task, part: Replays, catalog: Catalog, witness: "_Witness", result: Compared
    ) -> None:
        counterparts = _Counterparts(part, task, catalog, witness)
        begun: dict[str, _Candidate | None] = {}
        for event in events(task, part.options, part.merger):
            if isinstance(event, Bad):
                result.unreadable.append(event.reason)
            elif isinstance(event, Steps | End):
                if (name := event.episode) not in begun:
                    stored = counterparts.next_for(name)
                    begun[name] = (
                        None if stored is None else _Candidate(self.store.episodes[stored])
                    )
                if candidate := begun[name]:
                    candidate.follow(event, witness)
                if isinstance(event, End):
                    del begun[name]
                    if candidate:
                        self._judge(task, candidate, result)
                    else:
                        (result.absent if counterparts.fits(name) else result.misfits).append(name)

    def _judge(self, task: Task, candidate: "_Candidate", result: Compared) -> None:
        result.matched.append(candidate.episode.index)
        if candidate.fault:
            cause, field_name = candidate.fault
            message = f"{self.store.path}: {cause} in {task.files[0]}."
            (result.relabelled if cause == _METADATA else result.differences).append(
                Finding(message, str(task.files[0]), field_name, [candidate.episode.id])
            )
        else:
            result.equal.append(candidate.episode.id)


class _Counterparts:
    """The store's id for each episode of a task. Where ids cannot tell, the task is read twice."""

    def __init__(self, part: Replays, task: Task, catalog: Catalog, witness: "_Witness") -> None:
        self._part, self._task, self._catalog, self._witness = part, task, catalog, witness

    def next_for(self, name: str) -> str | None:
        """An equal episode, or else the last that has taken the id."""
        if not self._catalog.is_contested(self._part.source, name):
            return name
        content = self._contents[name].popleft() if self._contents.get(name) else 0
        place = self._catalog.place_from(self._part.source, self._task.files[0].stem, name, content)
        return next(reversed(place.rivals), None) if place.is_new else place.id

    def fits(self, name: str) -> bool:
        return name in self._contents

    @cached
    def _contents(self) -> dict[str, deque[int]]:
        """The digests of the episodes that the store could hold, by id."""
        part, found = self._part, defaultdict[str, deque[int]](deque)
        outcome = SpoolJob([self._task], part.options, part.merger, True, self._witness.codecs)()
        schema = self._catalog.schema
        for table in outcome.spooled.tables:
            if schema.items() <= table.schema.items() <= self._witness.schema.items():
                records = table.records[["length", "ending"]].tolist()
                checksums = table.checksums[:, [name in schema for name in table.schema]]
                for name, record, sums in zip(table.ids, records, checksums, strict=True):
                    found[name].append(digest(record[0], record[1], sums.tolist()))
        return dict(found)


class _Candidate:
    """The store's episode that a replay's is held to. `fault` is a difference, and its field."""

    def __init__(self, episode: Episode) -> None:
        self.episode = episode
        self.fault: tuple[str, str | None] | None = None
        self._steps = 0

    def follow(self, event: Steps | End, witness: "_Witness") -> None:
        if self.fault is None:
            try:
                if isinstance(event, Steps):
                    self.fault = next(self._in_steps(event, witness), None)
                else:
                    self.fault = next(self._in_end(event, witness), None)
            except ArgumentError as error:
                self.fault = f"no store could hold what is now ({error.cause})", None

    def _in_steps(self, event: Steps, witness: "_Witness") -> Iterator[tuple[str, str | None]]:
        kinds = kinds_of(event.fields)
        expected = {n: k for n, k in witness.schema.items() if n in kinds or n not in witness.added}
        if mismatch := difference(kinds, expected):
            yield f"the replay {mismatch}", None
        first, count = self._steps, len(next(iter(event.fields.values())))
        self._steps += count
        if self._steps > len(self.episode):
            yield f"has {len(self.episode)} steps, fewer than are", None
        start = int(witness.starts[self.episode.index]) + first
        for name, values in event.fields.items():
            if (row := witness.first_difference(name, "steps", start, values)) is not None:
                yield f"step {first + row} differs from that", name

    def _in_end(self, event: End, witness: "_Witness") -> Iterator[tuple[str, str | None]]:
        episode = self.episode
        if self._steps != len(episode):
            yield f"has {len(episode)} steps, not the {self._steps}", None
        ending = ending_of(event.terminated, event.truncated)
        if ending != ending_of(episode.terminated, episode.truncated):
            yield "the ending differs from that", None
        if (event.final is not None) != witness.has_final[episode.index]:
            yield "the final observation differs from that", None
        kinds = kinds_of(event.final or {})
        if any(witness.schema.get(name) != kind for name, kind in kinds.items()):
            yield "the final observation differs from that", None
        for name, values in (event.final or {}).items():
            if witness.first_difference(name, "final", episode.index, values) is not None:
                yield "the final observation differs from that", name
        if json.dumps(json.loads(metadata_text(event.metadata))) != json.dumps(episode.metadata):
            yield _METADATA, None


class _Witness:
    """The store's values, as zarr-python reads them if it can."""

    def __init__(self, store: Store) -> None:
        snapshot = index_of(store).snapshot
        self.schema, self.added = snapshot.manifest.schema, snapshot.tables.added_fields
        self.starts, self.has_final = index_of(store).starts, snapshot.tables.has_final
        self.codecs = Codecs().following(snapshot.manifest)
        self.losses: dict[str, Loss] = {}
        self._columns = {"steps": snapshot.steps, "final": snapshot.finals}
        self._root: Path = store.path
        self._stored = snapshot.manifest.fields
        self._words = {
            n: np.array(f.categories, object) for n, f in store.fields.items() if f.categories
        }
        self._uses_zarr = has_zarr_3()
        self._held: dict[str, tuple[Any, int, Array]] = {}

    def first_difference(self, name: str, which: str, start: int, values: Values) -> int | None:
        column = self._columns[which][name]
        if column.array.codec.is_lossy and not isinstance(values, Coded):
            row, loss = compare_frames(column.files(start, start + len(values)), values)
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
        """zarr-python takes a millisecond a call, so it is asked for large blocks."""
        import zarr

        if path not in self._held:
            folder = zarr.storage.LocalStore(self._root / path, read_only=True)
            self._held[path] = zarr.open_array(folder, mode="r"), 0, np.zeros(0)
        array, first, block = self._held[path]
        if start < first or stop > first + len(block):
            ahead = min(BLOCK_BYTES * array.shape[0] // array.nbytes, 1 << 16)
            first, block = start, np.ascontiguousarray(array[start : max(stop, start + ahead)])
            self._held[path] = array, first, block
        return block[start - first : stop - first]
