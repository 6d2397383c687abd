"""An open store, and its subsets."""

import os
import re
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from replaytool.errors import (
    ArgumentError,
    ArgumentTypeError,
    DamagedStoreError,
    UnknownNameError,
    integer,
    nearest,
    span,
)
from replaytool.fields import Array, Field, Names, expand
from replaytool.ids import matches
from replaytool.layout.manifest import ACCOUNTS
from replaytool.reader.episodes import Episode, Episodes
from replaytool.reader.gather import available_fields
from replaytool.reader.index import EpisodeIndex
from replaytool.reader.lanes import Lanes
from replaytool.reader.order import shuffled
from replaytool.reader.passes import Schedule
from replaytool.reader.sequences import Sequences
from replaytool.reader.snapshot import Snapshot
from replaytool.reader.statistics import field_statistics

Selection: TypeAlias = int | str | slice | Iterable[int | str | Episode] | Callable[[Episode], Any]
# How a subset was made, small enough to pickle: a slice, a glob, packed episode numbers, or
# the seed and part of a split.
_Step: TypeAlias = slice | str | bytes | tuple[int, slice]


_NOT_LOCAL = re.compile(r"^\w+://|\0")


def open_store(
    path: str | os.PathLike[str], max_resident_bytes: float = 2**30, mmap: bool = True
) -> "Store":
    """Open a store for reading. There is nothing to close.

    At most `max_resident_bytes` of the store's files count in this process's resident memory.
    With `mmap=False` nothing is mapped, and sequences are copies made by positional reads.
    """
    if isinstance(max_resident_bytes, float) and max_resident_bytes.is_integer():
        max_resident_bytes = int(max_resident_bytes)
    budget = integer("max_resident_bytes", max_resident_bytes)
    return Store(EpisodeIndex(Snapshot(as_path(path).resolve(), budget, bool(mmap))))


def as_path(path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise ArgumentTypeError(f"Expected a path, not {path!r}.")
    if _NOT_LOCAL.search(os.fspath(path)):
        raise ArgumentError(f"{path!r} is not a local path. Download or mount the data first.")
    return Path(os.path.expanduser(path))


class Store:
    """The episodes that a store held when it was opened, or a subset of them."""

    def __init__(self, index: EpisodeIndex, steps: tuple[_Step, ...] = ()) -> None:
        self._index = index
        self._steps = steps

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
        return _Fields(self._index.snapshot.fields)

    @property
    def episodes(self) -> Episodes:
        return Episodes(self)

    @property
    def conversions(self) -> list[dict[str, Any]]:
        """The account of each conversion into this store: its format, notes and skipped replays."""
        return self._index.snapshot.lines(ACCOUNTS)

    def select(self, episodes: Selection) -> "Store":
        """A subset, by numbers and ids, a glob of ids, a slice, or a predicate on an episode."""
        if isinstance(episodes, str) and episodes in self._index.positions:
            episodes = [episodes]
        if isinstance(episodes, slice | str):
            return self._subset(episodes)
        if callable(episodes):
            positions = [episode.index for episode in self.episodes if episodes(episode)]
        else:
            keys = list(episodes) if isinstance(episodes, Iterable) else [episodes]
            if len(keys) == self.num_episodes and all(isinstance(k, bool | np.bool_) for k in keys):
                keys = np.flatnonzero(np.array(keys)).tolist()
            positions = [self.episodes._position(key) for key in keys]
        return self._subset(zlib.compress(np.diff(np.array([0, *positions], "<i8")).tobytes()))

    def split(self, fraction: float, seed: int = 0) -> tuple["Store", "Store"]:
        """Two subsets with no episode in common, the first holding `fraction` of the episodes.

        The count is rounded, and each side gets at least one.
        """
        if not isinstance(fraction, Real) or not 0 < fraction < 1:
            raise ArgumentError(f"fraction must be between 0 and 1, like 0.9, not {fraction!r}.")
        total, seed = self.num_episodes, integer("seed", seed, None)
        if total < 2:
            raise ArgumentError("One episode cannot be split. Select at least two.")
        cut = min(max(round(total * float(fraction)), 1), total - 1)
        return self._subset((seed, slice(cut))), self._subset((seed, slice(cut, None)))

    def statistics(self, fields: Names | None = None) -> dict[str, dict[str, Any]]:
        """For each field: mean, std, min, max, q01, q10, q50, q90, q99 and count.

        Figures have the shape of one step, or one value a channel for images. All are exact,
        except that quantiles come from a sample where `quantiles_estimated` is true.
        """
        stored = self._index.snapshot.steps
        names = list(stored) if fields is None else expand(fields, stored)
        return {name: field_statistics(self._index, name) for name in names}

    def sequences(
        self,
        seq_len: int,
        stride: int = 1,
        fields: Names | None = None,
        pad: Sequence[int] | None = None,
        offsets: Mapping[str, Iterable[int]] | None = None,
    ) -> Sequences:
        """Every run of `seq_len` steps inside one episode, ordered by episode and then by start.

        Arrays are read-only, and are views wherever the rows lie in order on disk.
        `pad=(before, after)` lets sequences hang over an episode's ends and adds `mask`.
        `offsets={name: rows}` gives those fields their own rows, counted from the sequence's
        start, and adds `mask/<name>`. Rows outside the episode repeat its edge.
        """
        return Sequences(self, seq_len, stride, fields, pad, offsets)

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
    ) -> Lanes:
        """Batches in which row b continues row b of the batch before; each step once an epoch.

        `is_first` marks where an episode starts, and `mask` is false once a lane has run dry.
        """
        schedule = Schedule(batch_size, shuffle, seed, epochs, rank, world_size)
        return Lanes(self, seq_len, fields, schedule)

    def _names(self, fields: list[str] | None, masked: bool = False) -> list[str]:
        """`masked` says that samples get a mask anyway, so that naming it is harmless."""
        if fields is None:
            return list(self._index.snapshot.steps)
        if masked:
            fields = [name for name in fields if name != "mask"]
        return expand(fields, available_fields(self._index))

    def _subset(self, step: _Step) -> "Store":
        index = self._index
        positions: Array
        if isinstance(step, slice):
            positions = np.array(span("episode", step, len(index)), int)
        elif isinstance(step, str):
            positions = np.flatnonzero([matches(episode_id, step) for episode_id in index.ids])
            if not len(positions):
                raise UnknownNameError(f"No episode id fits {step!r}. {nearest(step, index.ids)}")
        elif isinstance(step, bytes):
            positions = np.frombuffer(zlib.decompress(step), "<i8").cumsum()
        else:
            positions = np.sort(shuffled(len(index), step[0], "split")[step[1]])
        if not len(positions):
            raise ArgumentError(
                f"The selection is empty. Choose at least one of episodes 0 to {len(index) - 1}."
            )
        return Store(EpisodeIndex(index.snapshot, index.numbers[positions]), (*self._steps, step))

    def __reduce__(self) -> tuple[Any, ...]:
        snapshot = self._index.snapshot
        manifest = snapshot.manifest
        commit = manifest.store_id, manifest.num_episodes, manifest.num_steps
        options = str(self.path), snapshot.max_resident_bytes, snapshot.mmap
        return _reopen, (options, commit, self._steps)

    def __repr__(self) -> str:
        shapes = ", ".join(f"{f.name} {f.dtype}{list(f.shape)}" for f in self.fields.values())
        counts = f"{self.num_episodes:,} episodes, {self.num_steps:,} steps"
        return f"<Store {str(self.path)!r}: {counts}; {shapes}>"


class _Fields(dict[str, Field]):
    def __missing__(self, name: str) -> Field:
        raise UnknownNameError(f"There is no field {name!r}. {nearest(str(name), self)}")


def _reopen(
    options: tuple[str, int, bool], commit: tuple[str, int, int], steps: tuple[_Step, ...]
) -> Store:
    store = open_store(*options)
    store_id, num_episodes, num_steps = commit
    snapshot = store._index.snapshot
    ends = snapshot.ends[num_episodes - 1 : num_episodes].tolist()
    if snapshot.manifest.store_id != store_id or ends != [num_steps]:
        raise DamagedStoreError(
            f"{store.path}: this is no longer the store that was opened. Open it again."
        )
    if store.num_episodes > num_episodes:
        store = store._subset(slice(num_episodes))
    for step in steps:
        store = store._subset(step)
    return store
