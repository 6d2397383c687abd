"""Comparing replays with a store, which zarr-python reads as an independent witness."""

import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from replaytool.conversion.admission import possible_ids
from replaytool.conversion.events import events
from replaytool.conversion.plan import Source
from replaytool.fields import BLOCK_BYTES, Array, Coded
from replaytool.layout.manifest import ending_of
from replaytool.layout.shards import as_bytes
from replaytool.reader.episodes import Episode
from replaytool.reader.index import index_of
from replaytool.reader.store import Store
from replaytool.schema import Values, difference, kinds_of
from replaytool.sources.base import Bad, End, Options, Steps, Task
from replaytool.store.spool import metadata_text
from replaytool.store.vocabulary import as_text
from replaytool.verification.files import Finding


@dataclass
class Compared:
    matched: list[int] = field(default_factory=list)  # numbers of the store's episodes
    differences: list[Finding] = field(default_factory=list)
    absent: list[str] = field(default_factory=list)
    unreadable: list[str] = field(default_factory=list)


@dataclass
class CompareJob:
    store: Store
    source: Source
    tasks: Sequence[Task]
    options: Options

    def __call__(self, tick: Callable[[], None] = lambda: None) -> Compared:
        witness, result = _Witness(self.store), Compared()
        for task in self.tasks:
            # An id may have been taken by another source, so each candidate is followed.
            candidates: dict[str, list[_Candidate]] = {}
            for event in events(task, self.options):
                if isinstance(event, Bad):
                    result.unreadable.append(event.reason)
                elif isinstance(event, Steps | End):
                    if event.episode not in candidates:
                        names = possible_ids(event.episode, self.source)
                        present = itertools.takewhile(self.store.episodes.__contains__, names)
                        candidates[event.episode] = [
                            _Candidate(self.store.episodes[n]) for n in present
                        ]
                    for candidate in candidates[event.episode]:
                        candidate.follow(event, witness)
                    if isinstance(event, End):
                        self._judge(task, event.episode, candidates.pop(event.episode), result)
        return result

    def _judge(
        self, task: Task, name: str, candidates: list["_Candidate"], result: Compared
    ) -> None:
        if not candidates:
            result.absent.append(name)
            return
        best = next((each for each in candidates if not each.fault), candidates[-1])
        result.matched.append(best.episode.index)
        if best.fault:
            cause, field_name = best.fault
            message = f"{self.store.path}: {cause} in {task.files[0]}."
            result.differences.append(
                Finding(message, str(task.files[0]), field_name, [best.episode.id])
            )


class _Candidate:
    """An episode of the store that a replay's may be. `fault` is a difference, and its field."""

    def __init__(self, episode: Episode) -> None:
        self.episode = episode
        self.fault: tuple[str, str | None] | None = None
        self._steps = 0

    def follow(self, event: Steps | End, witness: "_Witness") -> None:
        if self.fault is None:
            if isinstance(event, Steps):
                self.fault = next(self._in_steps(event, witness), None)
            else:
                self.fault = next(self._in_end(event, witness), None)

    def _in_steps(self, event: Steps, witness: "_Witness") -> Iterator[tuple[str, str | None]]:
        kinds = kinds_of(event.fields)
        if mismatch := difference(kinds, witness.schema):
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
        for name, values in (event.final or {}).items():
            if witness.first_difference(name, "final", episode.index, values) is not None:
                yield "the final observation differs from that", name
        if json.dumps(json.loads(metadata_text(event.metadata))) != json.dumps(episode.metadata):
            yield "the metadata differs from that", None


class _Witness:
    """The store's values, as zarr-python reads them."""

    def __init__(self, store: Store) -> None:
        snapshot = index_of(store).snapshot
        self.schema = snapshot.manifest.schema
        self.starts, self.has_final = index_of(store).starts, snapshot.tables.has_final
        self._root: Path = store.path
        self._stored = snapshot.manifest.fields
        self._words = {
            n: np.array(f.categories, object) for n, f in store.fields.items() if f.categories
        }
        self._held: dict[str, tuple[Any, int, Array]] = {}

    def first_difference(self, name: str, which: str, start: int, values: Values) -> int | None:
        stored = self._rows(getattr(self._stored[name], which), start, start + len(values))
        if isinstance(values, Coded):
            unequal = np.asarray(values.words() != self._words[name][stored])
        elif name in self._words:
            words = np.frompyfunc(as_text, 1, 1)(values.astype(object))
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
