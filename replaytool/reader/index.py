"""`EpisodeIndex`, which says which episodes a `Store` consists of, and where their rows are.

A store and its subsets share one `Snapshot` of the files, and each has an index of its own. An
episode has a "number", which counts all the episodes on disk, and a "position" in the index.

The index is also what gets pickled, as the store's path and the selections that made the subset.
Other packages reach a store's index with `index_of`.
"""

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
from replaytool.urls import Url
from replaytool.wording import counted, list_some, short_repr

# One selection in the making of a subset, in a form that is small enough to pickle: a slice, a glob
# of ids, compressed positions, or the seed of a split with the slice that is one of its sides.
SelectionStep: TypeAlias = slice | str | bytes | tuple[int, slice]


class EpisodeIndex:
    """The selected episodes of a store, as arrays with one entry for each episode.

    `starts` has each episode's first row in the step arrays, and `lengths` its number of steps.
    """

    def __init__(
        self,
        snapshot: Snapshot,
        numbers: Array | None = None,
        steps: tuple[SelectionStep, ...] = (),
    ) -> None:
        self.snapshot = snapshot
        self._selection = slice(None) if numbers is None else numbers
        self._selection_steps = steps
        self.lengths: Array = snapshot.tables.lengths[self._selection]
        self.starts: Array = snapshot.tables.ends[self._selection] - self.lengths

    def __len__(self) -> int:
        return len(self.lengths)

    @cached
    def numbers(self) -> Array:
        """Each episode's number among all the episodes on disk."""
        return np.arange(self.snapshot.manifest.num_episodes, dtype=np.int64)[self._selection]

    @cached
    def lasts(self) -> Array:
        """The row of each episode's last step."""
        rows: Array = self.starts + self.lengths - 1
        return rows

    @cached
    def shifts(self) -> Array:
        """What to add to an episode's rows on disk to get its rows in `Store.array`."""
        shifts: Array = np.cumsum(self.lengths) - self.lengths - self.starts
        return shifts

    @cached
    def endings(self) -> Array:
        """The code of each episode's ending, such as `TERMINATED`."""
        return self.snapshot.tables.endings[self._selection]

    @cached
    def has_final(self) -> Array:
        """Whether each episode has a final observation, which is the one after its last action."""
        return self.snapshot.tables.has_final[self._selection]

    @cached
    def returns(self) -> Array:
        """Each episode's total reward."""
        return self.snapshot.tables.returns[self._selection]

    @cached
    def ids(self) -> list[str]:
        """Each episode's id."""
        ids = self.snapshot.tables.ids
        return [ids[number] for number in self.numbers.tolist()]

    @cached
    def positions(self) -> dict[str, int]:
        """The position of each episode, by its id."""
        return {episode_id: position for position, episode_id in enumerate(self.ids)}

    @cached
    def unique_numbers(self) -> list[int]:
        """`numbers` without repeats. A selection may name an episode several times."""
        return list(dict.fromkeys(self.numbers.tolist()))

    @cached
    def lengths_with_next_observation(self) -> Array:
        """Each episode's length, without its last step if that has no known next observation.

        A terminated episode keeps its last step, because nothing is bootstrapped from there.
        """
        lengths: Array = self.lengths - (~self.has_final & (self.endings != TERMINATED))
        return lengths

    def rows(self, episode: int, field: str, start: int, stop: int) -> Array:
        """Return a stored field, read-only, from step `start` to `stop` of one episode."""
        first = int(self.starts[episode])
        return self.snapshot.steps[field].read(first + start, first + stop)

    def fingerprint(self) -> str:
        """Return a string that differs between stores, between subsets, and after an append."""
        checksum = zlib.crc32(self.lengths.tobytes(), zlib.crc32(self.starts.tobytes()))
        return f"{self.snapshot.manifest.store_id}-{checksum:08x}"

    def describe_ids(self) -> str:
        """Return a sentence that lists the first few ids, for an error about an unknown one."""
        return f"The ids are: {list_some([short_repr(episode_id) for episode_id in self.ids])}."

    def pick(self, positions: Sequence[int]) -> "EpisodeIndex":
        """Return the index of the episodes at these positions, in this order."""
        # Differences compress far better than the positions themselves.
        differences = np.diff(np.array([0, *positions], "<i8"))
        return self.subset(zlib.compress(differences.tobytes()))

    def subset(self, step: SelectionStep) -> "EpisodeIndex":
        """Return the index of the episodes that `step` selects, of which there must be some."""
        positions: Array
        if isinstance(step, slice):
            positions = np.array(span("episode", step, len(self)), np.int64)
            # The slice is pickled, so it must not hold NumPy's integers.
            limits = step.start, step.stop, step.step
            step = slice(*(None if limit is None else int(limit) for limit in limits))
        elif isinstance(step, str):
            positions = np.flatnonzero([matches(episode_id, step) for episode_id in self.ids])
            if not len(positions):
                advice = did_you_mean(step, self.ids) or self.describe_ids()
                raise UnknownNameError(f"No episode id matches {short_repr(step)}. {advice}")
        elif isinstance(step, bytes):
            positions = np.frombuffer(zlib.decompress(step), "<i8").cumsum()
        else:
            seed, side = step
            order = shuffled(len(self.unique_numbers), seed, "split")
            is_chosen = np.zeros(self.snapshot.manifest.num_episodes, bool)
            is_chosen[np.array(self.unique_numbers)[order[side]]] = True
            positions = np.flatnonzero(is_chosen[self.numbers])
        if not len(positions):
            raise ArgumentError(
                f"The selection is empty: it keeps 0 of {counted(len(self), 'episode')}",
                remedy="Change it so that it keeps at least one",
            )
        steps = (*self._selection_steps, plain_text(step))
        return EpisodeIndex(self.snapshot, self.numbers[positions], steps)

    def __reduce__(self) -> tuple[Any, ...]:
        snapshot = self.snapshot
        manifest = snapshot.manifest
        commit = manifest.store_id, manifest.num_episodes, manifest.num_steps, len(snapshot.steps)
        return reopen, (snapshot.arguments, commit, self._selection_steps)


def reopen(
    options: tuple[Any, ...], commit: tuple[Any, ...], steps: tuple[SelectionStep, ...]
) -> EpisodeIndex:
    """Rebuild a pickled index, without any episodes and fields that were added after pickling.

    `options` are the arguments of `open_store`. `commit` identifies the store as it was then, by
    its id and its numbers of episodes, steps and fields.
    """
    root, *others = options
    snapshot = Snapshot(root if isinstance(root, Url) else Path(root).resolve(), *others)
    store_id, num_episodes, num_steps, *num_fields = commit  # release 0.1.0 did not count fields
    ends = snapshot.tables.ends[num_episodes - 1 : num_episodes].tolist()
    if snapshot.manifest.store_id != store_id or ends != [num_steps]:
        raise DamagedStoreError(
            f"{snapshot.path}: the store was overwritten or replaced after it was opened, so an "
            "object that was pickled from it cannot be loaded",
            remedy="Call open_store again, and make the object from the new store",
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
    """The base class of `Store`, which lets `index_of` reach an index that is not public."""

    def __init__(self, index: EpisodeIndex) -> None:
        self._index = index


def index_of(source: Indexed | EpisodeIndex) -> EpisodeIndex:
    """Return a store's index, or `source` itself if it is an index.

    The reader's classes accept either, because the pickles of earlier releases hold stores.
    """
    return source if isinstance(source, EpisodeIndex) else source._index
