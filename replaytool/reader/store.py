"""An open store, and its subsets."""

import copy
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import Any, TypeAlias

from replaytool.arguments import Names, as_path, integer, is_flag
from replaytool.errors import ArgumentError
from replaytool.fields import Array, Field, Fields, select_fields
from replaytool.layout.manifest import CONVERSION_LOG
from replaytool.reader.episodes import Episode, Episodes
from replaytool.reader.index import EpisodeIndex, Indexed, reopen
from replaytool.reader.lanes import Lanes
from replaytool.reader.passes import Schedule
from replaytool.reader.sequences import Sequences
from replaytool.reader.snapshot import Snapshot
from replaytool.reader.statistics import field_statistics
from replaytool.reader.summary import summary
from replaytool.reader.transitions import Transitions
from replaytool.reader.whole_field import whole_field

Selection: TypeAlias = int | str | slice | Iterable[int | str | Episode] | Callable[[Episode], Any]


def open_store(
    path: str | os.PathLike[str],
    max_resident_bytes: float = 2**30,
    mmap: bool = True,
    threads: int = 1,
) -> "Store":
    """Open a store for reading. There is nothing to close.

    At most `max_resident_bytes` of the store's files count in this process's resident memory.
    With `mmap=False` nothing is mapped, and sequences are copies made by positional reads.
    Compressed fields are decoded on up to `threads` threads, which end before each call returns.
    """
    if isinstance(max_resident_bytes, float) and max_resident_bytes.is_integer():
        max_resident_bytes = int(max_resident_bytes)
    budget = integer("max_resident_bytes", max_resident_bytes)
    threads = integer("threads", threads, 1)
    return Store(EpisodeIndex(Snapshot(as_path(path).resolve(), budget, bool(mmap), threads)))


class Store(Indexed):
    """The episodes that a store held when it was opened, or a subset of them."""

    @property
    def path(self) -> Path:
        return self._index.snapshot.path

    @property
    def num_episodes(self) -> int:
        return len(self._index)

    @property
    def num_steps(self) -> int:
        return int(self._index.lengths.sum())

    @property
    def fps(self) -> float | None:
        """Steps per second of recorded time, where the source says."""
        return self._index.snapshot.manifest.fps

    @property
    def fields(self) -> Mapping[str, Field]:
        return Fields(self._index.snapshot.fields)

    @property
    def metadata(self) -> dict[str, Any]:
        """What holds for every episode, such as the environment, its spaces, or the robot."""
        return copy.deepcopy(dict(self._index.snapshot.tables.description.metadata))

    @property
    def episodes(self) -> Episodes:
        return Episodes(self)

    @property
    def conversions(self) -> list[dict[str, Any]]:
        """The account of each conversion into this store: its format, notes and skipped replays."""
        return self._index.snapshot.tables.lines(CONVERSION_LOG)

    def select(self, episodes: Selection) -> "Store":
        """A subset, by numbers and ids, a glob of ids, a slice, a mask, or a predicate."""
        if isinstance(episodes, str) and episodes in self._index.positions:
            episodes = [episodes]
        if isinstance(episodes, slice | str):
            return Store(self._index.subset(episodes))
        if callable(episodes):
            positions = [episode.index for episode in self.episodes if episodes(episode)]
        else:
            positions = self._positions(episodes)
        return Store(self._index.pick(positions))

    def split(self, fraction: float, seed: int = 0) -> tuple["Store", "Store"]:
        """Two subsets with no episode in common, the first holding `fraction` of the episodes.

        The count is rounded, and each side gets at least one.
        """
        if not isinstance(fraction, Real) or not 0 < fraction < 1:
            raise ArgumentError(f"fraction must be between 0 and 1, like 0.9, not {fraction!r}.")
        total, seed = len(self._index.distinct), integer("seed", seed, None)
        if total < 2:
            raise ArgumentError("One episode cannot be split. Select at least two.")
        cut = min(max(round(total * float(fraction)), 1), total - 1)
        first, second = (
            self._index.subset((seed, side)) for side in (slice(cut), slice(cut, None))
        )
        return Store(first), Store(second)

    def summary(self, episodes: bool = False) -> dict[str, Any]:
        """What `replaytool stats` shows, as JSON values. Sizes and ranges are the whole store's."""
        return summary(self._index, episodes)

    def statistics(self, fields: Names | None = None) -> dict[str, dict[str, Any]]:
        """For each field: mean, std, min, max, q01, q10, q50, q90, q99 and count.

        Figures have the shape of one step, or one value a channel for images. All are exact,
        except that quantiles come from a sample where `quantiles_estimated` is true.
        """
        stored = self._index.snapshot.steps
        names = list(stored) if fields is None else select_fields(fields, stored)
        return {name: field_statistics(self._index, name) for name in names}

    def array(self, name: str, gamma: float = 1.0) -> Array:
        """One field of every step, read-only: a view where the bytes allow, and else a copy."""
        return whole_field(self._index, name, gamma)

    def sequences(
        self,
        seq_len: int,
        stride: int = 1,
        fields: Names | None = None,
        pad: Sequence[int] | None = None,
        offsets: Mapping[str, Iterable[int]] | None = None,
        gamma: float = 1.0,
        fill: str = "edge",
    ) -> Sequences:
        """Every run of `seq_len` steps inside one episode, ordered by episode and then by start.

        Arrays are read-only, and are views wherever the rows lie in order on disk.
        `pad=(before, after)` lets sequences hang over an episode's ends and adds `mask`.
        `offsets={name: rows}` gives those fields their own rows, counted from the sequence's
        start, and adds `mask/<name>`. Rows outside the episode repeat its edge, or are zeros with
        `fill="zero"`. `gamma` is the discount of `return_to_go`.
        """
        return Sequences(self, seq_len, stride, fields, pad, offsets, gamma, fill)

    def transitions(
        self,
        fields: Names | None = None,
        n_step: int = 1,
        gamma: float = 0.99,
        stack: int = 1,
        fill: str = "edge",
        terminal: str | None = None,
    ) -> Transitions:
        """Steps whose target is always `reward + discount * value(next_observation)`.

        `reward` is summed over up to `n_step` steps of one episode. `stack` gives observations
        a leading axis of their last rows, oldest first. `terminal` names a stored flag that also
        ends a window and bootstrapping.
        """
        return Transitions(self, fields, n_step, gamma, stack, fill, terminal)

    def lanes(
        self,
        batch_size: int,
        seq_len: int,
        fields: Names | None = None,
        shuffle: bool = True,
        seed: int = 0,
        epochs: int | None = 1,
        rank: int = 0,
        world_size: int = 1,
        gamma: float = 1.0,
    ) -> Lanes:
        """Batches in which row b continues row b of the batch before; each step once an epoch.

        `is_first` marks where an episode starts, and `mask` is false once a lane has run dry.
        """
        schedule = Schedule(batch_size, shuffle, seed, epochs, rank, world_size)
        return Lanes(self, seq_len, fields, schedule, gamma)

    def _positions(self, chosen: Any) -> list[int]:
        if hasattr(chosen, "tolist"):
            chosen = chosen.tolist()  # an array or a tensor
        keys = list(chosen) if isinstance(chosen, Iterable) else [chosen]
        if not keys or not all(map(is_flag, keys)):
            return list(map(self.episodes._position, keys))
        if len(keys) != self.num_episodes:
            raise ArgumentError(
                f"The mask has {len(keys):,} flags for {self.num_episodes:,} episodes. "
                "Give one for each."
            )
        return [position for position, flag in enumerate(keys) if flag]

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, (self._index,)

    def __repr__(self) -> str:
        shapes = ", ".join(f"{f.name} {f.dtype}{list(f.shape)}" for f in self.fields.values())
        counts = f"{self.num_episodes:,} episodes, {self.num_steps:,} steps"
        return f"<Store {str(self.path)!r}: {counts}; {shapes}>"


_Fields = Fields  # as the pickles of release 0.1.0 call it


def _reopen(*saved: Any) -> Store:
    """What the pickles of release 0.1.0 call."""
    return Store(reopen(*saved))
