"""`Gather`, which turns row numbers into the fields of a batch. Every sampler uses it.

Given the rows that some samples cover, it works out the computed fields at once. For stored fields
and next observations it only records which rows to copy, so that `batch_plan` can copy them later,
one batch at a time.
"""

from typing import NamedTuple

import numpy as np

from replaytool.fields import Array, Sample
from replaytool.lazy import cached
from replaytool.reader.batch_plan import BatchPlan, FinalObservations, Parts, Read
from replaytool.reader.buffer_pool import BufferPool
from replaytool.reader.columns import Column
from replaytool.reader.computed import COMPUTED, Origin, RowContext, origin
from replaytool.reader.index import EpisodeIndex
from replaytool.reader.returns import ReturnsToGo, returns_to_go


class RowSelection(NamedTuple):
    """Some rows of a store's step arrays, and the episode that each belongs to.

    `episodes` are positions in the `EpisodeIndex`, and broadcast against `rows`. `zeroed` marks
    the entries that are to be zeros. When only next observations are read, a row may be the one
    just before its episode's first. Its next observation is then the episode's first observation.
    """

    rows: Array
    episodes: Array
    zeroed: Array | None = None


class Gather:
    """A reader of a fixed list of fields, at any rows. `gamma` discounts `return_to_go`."""

    def __init__(self, index: EpisodeIndex, names: list[str], gamma: float = 1.0) -> None:
        self.names = names
        self._index = index
        self._gamma = gamma
        origins = {name: origin(index, name) for name in names}
        self._origins = dict(sorted(origins.items(), key=lambda item: _key_order(item[1])))
        self._columns: dict[str, tuple[Column, BufferPool]] = {}
        for name, found in self._origins.items():
            if found is not None:
                column = index.snapshot.steps[found.field]
                self._columns[name] = column, BufferPool(column.array.row_shape, column.dtype)

    def __call__(self, selection: RowSelection) -> Sample:
        """Return the fields at these rows, in writable arrays that belong to the caller."""
        return self.plan(selection).load()

    def plan(self, selection: RowSelection) -> BatchPlan:
        """Return a plan that reads the fields at these rows."""
        return BatchPlan(self.parts(selection), self._index.snapshot.threads)

    def parts(self, selection: RowSelection) -> Parts:
        """Return the values of each computed field, and a pending `Read` of each other field."""
        rows, episodes, zeroed = selection
        context = RowContext(self._index, episodes, rows, lambda: self._returns)
        parts: Parts = {}
        next_rows = ends = None
        for name, found in self._origins.items():
            if found is None:
                values = COMPUTED[name].values(context)
                if zeroed is not None:
                    values = values.copy()
                    values[zeroed] = 0
                parts[name] = values
                continue
            column, buffers = self._columns[name]
            if not found.is_next_observation:
                parts[name] = Read(column, buffers, rows, None, zeroed)
                continue
            if next_rows is None:
                next_rows, ends = self._next_rows(context, zeroed)
            finals = None
            if ends is not None:
                finals = FinalObservations(self._index.snapshot.finals[found.field], *ends)
            parts[name] = Read(column, buffers, next_rows, finals, zeroed)
        return parts

    @cached
    def _returns(self) -> ReturnsToGo:
        return returns_to_go(self._index.snapshot, self._gamma)

    def _next_rows(
        self, context: RowContext, zeroed: Array | None
    ) -> tuple[Array, tuple[Array, Array] | None]:
        """Return the rows of the next observations, and where final observations replace them.

        An episode's last step keeps its own row, so its observation is repeated if there is no
        final observation. The second result is the `where` and `numbers` of `FinalObservations`,
        or None if no entry needs one.
        """
        index = self._index
        rows = context.rows + ~context.is_last
        where = context.is_last & index.has_final.take(context.episodes)
        if zeroed is not None:
            where &= ~zeroed
        if not where.any():
            return rows, None
        return rows, (where, np.broadcast_to(index.numbers.take(context.episodes), rows.shape))


def _key_order(found: Origin | None) -> int:
    """Return a sort key that puts stored fields first, then next observations, then the rest.

    Programs may rely on this order of a batch's keys.
    """
    if found is None:
        return 2
    return 1 if found.is_next_observation else 0
