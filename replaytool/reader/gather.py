"""Turning row numbers into a batch. Every sampler ends here."""

from typing import NamedTuple

import numpy as np

from replaytool.fields import Array, Sample
from replaytool.lazy import cached
from replaytool.reader.batch_plan import BatchPlan, Finals, Parts, Read
from replaytool.reader.buffer_pool import BufferPool
from replaytool.reader.computed import COMPUTED, RowContext, origin
from replaytool.reader.index import EpisodeIndex
from replaytool.reader.returns import ReturnsToGo, returns_to_go


class RowSelection(NamedTuple):
    """Rows of the step arrays, and each one's episode. `episodes` broadcasts against `rows`.

    `blank` marks the places that are to be zero. The successor of the row before an episode's
    first is that first row.
    """

    rows: Array
    episodes: Array
    blank: Array | None = None


class Gather:
    """Reads stored and computed fields. `gamma` is the discount of `return_to_go`."""

    def __init__(self, index: EpisodeIndex, names: list[str], gamma: float = 1.0) -> None:
        self.names = names
        self._index, self._gamma = index, gamma
        origins = {name: origin(index, name) for name in names}
        # Programs may rely on this order of a batch's keys: stored, following, computed.
        self._origins = dict(
            sorted(origins.items(), key=lambda p: 2 if p[1] is None else p[1].is_next_observation)
        )
        columns = {name: index.snapshot.steps[o.field] for name, o in self._origins.items() if o}
        self._columns = {n: (c, BufferPool(c.array.row_shape, c.dtype)) for n, c in columns.items()}

    def __call__(self, picks: RowSelection) -> Sample:
        """Arrays that belong to the caller."""
        return self.plan(picks).load()

    def plan(self, picks: RowSelection) -> BatchPlan:
        return BatchPlan(self.parts(picks), self._index.snapshot.threads)

    def parts(self, picks: RowSelection) -> Parts:
        place = RowContext(self._index, picks.episodes, picks.rows, lambda: self._returns)
        parts: Parts = {}
        following = None
        for name, found in self._origins.items():
            if found is None:
                parts[name] = values = COMPUTED[name].values(place)
                if picks.blank is not None:
                    parts[name] = values = values.copy()
                    values[picks.blank] = 0
            elif found.is_next_observation:
                rows, ends = following = following or self._following(place, picks.blank)
                finals = ends and Finals(self._index.snapshot.finals[found.field], *ends)
                parts[name] = Read(*self._columns[name], rows, finals, picks.blank)
            else:
                parts[name] = Read(*self._columns[name], picks.rows, None, picks.blank)
        return parts

    @cached
    def _returns(self) -> ReturnsToGo:
        return returns_to_go(self._index.snapshot, self._gamma)

    def _following(
        self, place: RowContext, blank: Array | None
    ) -> tuple[Array, tuple[Array, Array] | None]:
        """The following rows, and the places and episodes of those that are final instead."""
        index, rows = self._index, place.rows + ~place.is_last
        where = place.is_last & index.has_final.take(place.episodes)
        if blank is not None:
            where &= ~blank
        if not where.any():
            return rows, None
        return rows, (where, np.broadcast_to(index.numbers.take(place.episodes), rows.shape))
