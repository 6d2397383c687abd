"""The sum tree that a replay buffer uses to sample steps in proportion to their priorities."""

import numpy as np

from replaytool.buffer.step_layout import PRIORITY
from replaytool.fields import Array

_CHILDREN = 32  # of each node; a wide, shallow tree needs few NumPy calls


class Priorities:
    """The priorities of a buffer's rows, in a tree that NumPy descends for a whole batch at once.

    A row uses the leaf, or slot, `row % capacity`. `_sums` holds `priority ** alpha` and the sums
    above it, level by level, and `_maxima` holds the plain priorities and their maxima. Each sum is
    recomputed from its children, so rounding errors do not accumulate.
    """

    def __init__(self, capacity: int, alpha: float) -> None:
        self._capacity = capacity
        self._alpha = alpha
        sizes = [-(-capacity // _CHILDREN)]
        while sizes[-1] > 1:
            sizes.append(-(-sizes[-1] // _CHILDREN))
        self._sums = [np.zeros((size, _CHILDREN)) for size in sizes]
        self._maxima = [np.zeros((size, _CHILDREN)) for size in sizes]
        self._unsaved = np.zeros(capacity, bool)
        self._stop = 0

    @property
    def greatest(self) -> float:
        """The highest priority of any row."""
        return float(self._maxima[-1].max())

    @property
    def total(self) -> float:
        """The sum of `priority ** alpha` over all rows."""
        return float(self._sums[-1].sum())

    @property
    def least_probability(self) -> float:
        """The lowest probability of being drawn, among the rows that can be drawn at all."""
        leaves = self._sums[0]
        return float(leaves.min(where=leaves > 0, initial=np.inf)) / self.total

    def include_new_rows(self, first: int, stop: int) -> None:
        """Give the rows added since the last call the highest priority, so they are soon drawn."""
        if self._stop < stop:
            self.set(
                np.arange(max(first, self._stop), stop, dtype=np.int64),
                np.array(self.greatest or 1.0),
            )
            self._stop = stop

    def set(self, rows: Array, priorities: Array) -> None:
        """Set the priorities of these rows, and update the nodes above them."""
        slots = rows % self._capacity
        self._unsaved[slots] = True
        self._maxima[0].ravel()[slots] = priorities
        self._sums[0].ravel()[slots] = priorities**self._alpha
        for level in range(1, len(self._sums)):
            slots = np.unique(slots // _CHILDREN)
            self._sums[level].ravel()[slots] = self._sums[level - 1][slots].sum(1)
            self._maxima[level].ravel()[slots] = self._maxima[level - 1][slots].max(1)

    def draw(self, fractions: Array, first: int) -> tuple[Array, Array]:
        """Return the rows at these fractions of the total, and the probability of each.

        `first` is the oldest row that the buffer holds.
        """
        targets = fractions * self.total
        slots = np.zeros(len(fractions), np.int64)
        batch = np.arange(len(fractions), dtype=np.int64)
        for level in reversed(self._sums):
            children = level[slots]
            sums = children.cumsum(1)
            # Rounding must not lead past the last child that has any weight.
            targets = np.clip(targets, 0, np.nextafter(sums[:, -1], 0))
            chosen = (sums <= targets[:, None]).sum(1)
            targets -= sums[batch, chosen] - children[batch, chosen]
            slots = slots * _CHILDREN + chosen
        return self._rows(slots, first), self._sums[0].ravel()[slots] / self.total

    @property
    def has_changed(self) -> bool:
        """Whether any priority has been set since `mark_saved`."""
        return bool(self._unsaved.any())

    def unsaved(self, first: int) -> Array:
        """Return a record of the row and priority for each change since `mark_saved`."""
        return self.records(self._rows(np.flatnonzero(self._unsaved), first))

    def records(self, rows: Array) -> Array:
        """Return a record of the row and priority for each of these rows."""
        slots = rows % self._capacity
        records = np.empty(len(slots), PRIORITY)
        records["row"] = rows
        records["priority"] = self._maxima[0].ravel()[slots]
        return records

    def mark_saved(self) -> None:
        self._unsaved[:] = False

    def _rows(self, slots: Array, first: int) -> Array:
        """Return the row that now uses each slot."""
        rows: Array = first + (slots - first) % self._capacity
        return rows
