"""Turning row numbers into a batch. Every sampler ends here."""

from typing import NamedTuple

import numpy as np

from replaytool.fields import Array, Sample
from replaytool.reader.buffers import Buffers
from replaytool.reader.columns import Column
from replaytool.reader.computed import COMPUTED, Place, origin
from replaytool.reader.decoding import Decoding
from replaytool.reader.index import EpisodeIndex


class Picks(NamedTuple):
    """Rows of the step arrays, and each one's episode. `episodes` broadcasts against `rows`."""

    rows: Array
    episodes: Array


class Gather:
    """Copies stored and computed fields into arrays that belong to the caller."""

    def __init__(self, index: EpisodeIndex, names: list[str]) -> None:
        self.names = names
        self._index = index
        self._stored: list[tuple[str, Column, Buffers]] = []
        self._successors: list[tuple[str, Column, Buffers, Column]] = []
        self._computed: list[str] = []
        for name in names:
            if (found := origin(index, name)) is None:
                self._computed.append(name)
                continue
            column = index.snapshot.steps[found.field]
            reading = name, column, Buffers(column.array.row_shape, column.dtype)
            if found.is_successor:
                self._successors.append((*reading, index.snapshot.finals[found.field]))
            else:
                self._stored.append(reading)

    def __call__(self, picks: Picks) -> Sample:
        decoding = Decoding(self._index.snapshot.threads)
        batch = self.begin(picks, decoding)
        decoding.finish()
        return batch

    def begin(self, picks: Picks, decoding: Decoding) -> Sample:
        """A batch that is whole once `decoding` has finished, which other gathers may share."""
        rows = picks.rows
        batch = {
            name: column.gather(rows, room.lend(rows), decoding)
            for name, column, room in self._stored
        }
        if self._successors or self._computed:
            index, episodes = self._index, picks.episodes
            steps = rows - index.starts[episodes]
            place = Place(index, episodes, steps, steps == index.lengths[episodes] - 1)
            if self._successors:
                batch |= self._following(picks, place.is_last, decoding)
            for name in self._computed:
                batch[name] = COMPUTED[name].values(place)
        return batch

    def prefetch(self, picks: Picks) -> None:
        for column in {each[1] for each in self._stored} | {each[1] for each in self._successors}:
            column.prefetch(picks.rows)

    def _following(self, picks: Picks, is_last: Array, decoding: Decoding) -> Sample:
        index, rows, batch = self._index, picks.rows + ~is_last, {}
        final = is_last & index.has_final[picks.episodes]
        numbers = None
        if final.any():
            numbers = index.numbers[np.broadcast_to(picks.episodes, rows.shape)[final]]
        for name, column, room, finals in self._successors:
            out = room.lend(rows)
            if numbers is not None and column.is_encoded:  # which must not fill a place twice
                out = column.room_for(rows) if out is None else out
                column.gather_where(~final, rows[~final], out, decoding)
            else:
                out = column.gather(rows, out, decoding)
            if numbers is not None:
                finals.gather_where(final, numbers, out, decoding)
            batch[name] = out
        return batch
