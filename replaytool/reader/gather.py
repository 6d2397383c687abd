"""Turning row numbers into a batch. Every sampler ends here."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from replaytool.fields import COMPUTED, Array, Sample, is_under
from replaytool.layout.manifest import TERMINATED, TRUNCATED
from replaytool.reader.buffers import Buffers
from replaytool.reader.index import EpisodeIndex


class Picks(NamedTuple):
    """Rows of the step arrays, and each one's episode. `episodes` broadcasts against `rows`."""

    rows: Array
    episodes: Array


def available_fields(index: EpisodeIndex) -> list[str]:
    snapshot = index.snapshot
    return [*snapshot.steps, *(f"next_{name}" for name in snapshot.finals), *COMPUTED]


def usable_lengths(index: EpisodeIndex, names: Iterable[str]) -> Array:
    """How many steps of each episode can give these fields."""
    if any(is_under(name, "next_observation") for name in names):
        return index.lengths_with_successor
    return index.lengths


class Gather:
    """Copies stored and computed fields into arrays that belong to the caller."""

    def __init__(self, index: EpisodeIndex, names: list[str]) -> None:
        self.names = names
        self._index = index
        steps = index.snapshot.steps
        self._columns = {
            name: steps[name if name in steps else name.removeprefix("next_")]
            for name in names
            if name not in COMPUTED
        }
        self._buffers = {
            name: Buffers(column.array.row_shape, column.dtype)
            for name, column in self._columns.items()
        }
        self._stored = [
            (name, self._columns[name], self._buffers[name]) for name in names if name in steps
        ]
        self._next = [name for name in self._columns if name not in steps]
        self._computed = [name for name in names if name in COMPUTED]

    def __call__(self, picks: Picks) -> Sample:
        rows = picks.rows
        batch = {name: column.gather(rows, room.lend(rows)) for name, column, room in self._stored}
        if self._next or self._computed:
            index = self._index
            steps = rows - index.starts[picks.episodes]
            is_last = steps == index.lengths[picks.episodes] - 1
            if self._next:
                batch |= self._successors(picks, is_last)
            for name in self._computed:
                batch[name] = self._compute(name, picks.episodes, steps, is_last)
        return batch

    def prefetch(self, picks: Picks) -> None:
        for column in set(self._columns.values()):
            column.prefetch(picks.rows)

    def _successors(self, picks: Picks, is_last: Array) -> Sample:
        index = self._index
        rows = picks.rows + ~is_last
        batch = {
            name: self._columns[name].gather(rows, self._buffers[name].lend(rows))
            for name in self._next
        }
        final = is_last & index.has_final[picks.episodes]
        if final.any():
            numbers = index.numbers[np.broadcast_to(picks.episodes, rows.shape)[final]]
            for name, values in batch.items():
                values[final] = index.snapshot.finals[name.removeprefix("next_")].gather(numbers)
        return batch

    def _compute(self, name: str, episodes: Array, steps: Array, is_last: Array) -> Array:
        values: Array
        if name == "episode_index":
            values = np.broadcast_to(episodes, steps.shape).copy()
        elif name == "step_index":
            values = steps
        elif name == "is_first":
            values = steps == 0
        elif name == "is_last":
            values = is_last
        else:
            ending = TERMINATED if name == "terminated" else TRUNCATED
            values = is_last & (self._index.endings[episodes] == ending)
        return values
