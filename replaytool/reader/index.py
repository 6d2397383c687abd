"""The episodes that a store or a subset consists of."""

import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from replaytool.arguments import matches, plain_text, span
from replaytool.errors import ArgumentError, DamagedStoreError, UnknownNameError, did_you_mean
from replaytool.fields import Array
from replaytool.layout.manifest import TERMINATED
from replaytool.lazy import cached
from replaytool.reader.order import shuffled
from replaytool.reader.snapshot import Snapshot

# How a subset was made, small enough to pickle: a slice, a glob, packed episode numbers, or
# the seed and part of a split.
SelectionStep: TypeAlias = slice | str | bytes | tuple[int, slice]


class EpisodeIndex:
    """Arrays with one entry for each selected episode. `numbers` are their places on disk."""

    def __init__(
        self,
        snapshot: Snapshot,
        numbers: Array | None = None,
        steps: tuple[SelectionStep, ...] = (),
    ) -> None:
        self.snapshot = snapshot
        self._selection = slice(None) if numbers is None else numbers
        self._steps = steps
        self.lengths: Array = snapshot.tables.lengths[self._selection]
        self.starts: Array = snapshot.tables.ends[self._selection] - self.lengths

    def __len__(self) -> int:
        return len(self.lengths)

    @cached
    def numbers(self) -> Array:
        return np.arange(self.snapshot.manifest.num_episodes, dtype=np.int64)[self._selection]

    @cached
    def lasts(self) -> Array:
        """The row of each episode's last step."""
        rows: Array = self.starts + self.lengths - 1
        return rows

    @cached
    def shifts(self) -> Array:
        """What makes a row on disk into a row among the selected episodes, end to end."""
        shifts: Array = np.cumsum(self.lengths) - self.lengths - self.starts
        return shifts

    @cached
    def endings(self) -> Array:
        return self.snapshot.tables.endings[self._selection]

    @cached
    def has_final(self) -> Array:
        return self.snapshot.tables.has_final[self._selection]

    @cached
    def returns(self) -> Array:
        return self.snapshot.tables.returns[self._selection]

    @cached
    def ids(self) -> list[str]:
        ids = self.snapshot.tables.ids
        return [ids[number] for number in self.numbers.tolist()]

    @cached
    def positions(self) -> dict[str, int]:
        return {episode_id: position for position, episode_id in enumerate(self.ids)}

    @cached
    def distinct(self) -> list[int]:
        """The numbers, each once. A selection may name an episode several times."""
        return list(dict.fromkeys(self.numbers.tolist()))

    @cached
    def lengths_with_next_observation(self) -> Array:
        """Lengths without a last step whose next observation is unknown and would matter."""
        lengths: Array = self.lengths - (~self.has_final & (self.endings != TERMINATED))
        return lengths

    def rows(self, episode: int, field: str, start: int, stop: int) -> Array:
        """Some steps of one episode's stored field, read-only."""
        first = int(self.starts[episode])
        return self.snapshot.steps[field].read(first + start, first + stop)

    def fingerprint(self) -> str:
        """Tells apart stores, subsets of a store, and a store before and after an append."""
        rows = zlib.crc32(self.lengths.tobytes(), zlib.crc32(self.starts.tobytes()))
        return f"{self.snapshot.manifest.store_id}-{rows:08x}"

    def pick(self, positions: Sequence[int]) -> "EpisodeIndex":
        return self.subset(zlib.compress(np.diff(np.array([0, *positions], "<i8")).tobytes()))

    def subset(self, step: SelectionStep) -> "EpisodeIndex":
        positions: Array
        if isinstance(step, slice):
            positions = np.array(span("episode", step, len(self)), np.int64)
            limits = step.start, step.stop, step.step  # pickled as ints, even if they were NumPy's
            step = slice(*(None if limit is None else int(limit) for limit in limits))
        elif isinstance(step, str):
            positions = np.flatnonzero([matches(episode_id, step) for episode_id in self.ids])
            if not len(positions):
                raise UnknownNameError(
                    f"No episode id fits {step!r}. {did_you_mean(step, self.ids)}"
                )
        elif isinstance(step, bytes):
            positions = np.frombuffer(zlib.decompress(step), "<i8").cumsum()
        else:
            seed, side = step
            order = shuffled(len(self.distinct), seed, "split")
            is_chosen = np.zeros(self.snapshot.manifest.num_episodes, bool)
            is_chosen[np.array(self.distinct)[order[side]]] = True
            positions = np.flatnonzero(is_chosen[self.numbers])
        if not len(positions):
            raise ArgumentError(
                f"The selection is empty. Choose at least one of episodes 0 to {len(self) - 1}."
            )
        return EpisodeIndex(
            self.snapshot, self.numbers[positions], (*self._steps, plain_text(step))
        )

    def __reduce__(self) -> tuple[Any, ...]:
        snapshot, manifest = self.snapshot, self.snapshot.manifest
        commit = manifest.store_id, manifest.num_episodes, manifest.num_steps, len(snapshot.steps)
        options = str(snapshot.path), snapshot.max_resident_bytes, snapshot.mmap, snapshot.threads
        return reopen, (options, commit, self._steps)


def reopen(
    options: tuple[Any, ...], commit: tuple[Any, ...], steps: tuple[SelectionStep, ...]
) -> EpisodeIndex:
    """The index that was pickled, without the episodes and fields that have been added since."""
    snapshot = Snapshot(Path(options[0]).resolve(), *options[1:])
    store_id, num_episodes, num_steps, *num_fields = commit  # release 0.1.0 gives no count
    ends = snapshot.tables.ends[num_episodes - 1 : num_episodes].tolist()
    if snapshot.manifest.store_id != store_id or ends != [num_steps]:
        raise DamagedStoreError(
            f"{snapshot.path}: this is no longer the store that was opened. Open it again."
        )
    if num_fields and num_fields[0] < len(snapshot.steps):
        snapshot.forget_fields(num_fields[0])
    index = EpisodeIndex(snapshot)
    if len(index) > num_episodes:
        index = index.subset(slice(num_episodes))
    for step in steps:
        index = index.subset(step)
    return index


class Indexed:
    """The base of `Store`, which keeps its index out of the public API."""

    def __init__(self, index: EpisodeIndex) -> None:
        self._index = index


def index_of(source: Indexed | EpisodeIndex) -> EpisodeIndex:
    """A store's index. The reader's classes take either, since released pickles hold stores."""
    return source if isinstance(source, EpisodeIndex) else source._index
