"""Drawing rows in proportion to their priorities."""

import numpy as np

from replaytool.buffer.step_layout import PRIORITY
from replaytool.fields import Array

_FAN = 32


class Priorities:
    """A tree of sums with many children a node, which NumPy walks for a whole batch at once.

    Each sum is computed afresh from its children, so rounding errors do not build up.
    """

    def __init__(self, capacity: int, alpha: float) -> None:
        self._capacity, self._alpha = capacity, alpha
        sizes = [-(-capacity // _FAN)]
        while sizes[-1] > 1:
            sizes.append(-(-sizes[-1] // _FAN))
        self._sums, self._peaks = ([np.zeros((n, _FAN)) for n in sizes] for _ in range(2))
        self._unsaved = np.zeros(capacity, bool)
        self._stop = 0

    @property
    def greatest(self) -> float:
        return float(self._peaks[-1].max())

    @property
    def total(self) -> float:
        return float(self._sums[-1].sum())

    def follow(self, first: int, stop: int) -> None:
        """Give the rows that are new the greatest priority, so that each is soon drawn."""
        if self._stop < stop:
            self.set(
                np.arange(max(first, self._stop), stop, dtype=np.int64),
                np.array(self.greatest or 1.0),
            )
            self._stop = stop

    def set(self, rows: Array, priorities: Array) -> None:
        places = rows % self._capacity
        self._unsaved[places] = True
        self._peaks[0].ravel()[places] = priorities
        self._sums[0].ravel()[places] = priorities**self._alpha
        for level in range(1, len(self._sums)):
            places = np.unique(places // _FAN)
            self._sums[level].ravel()[places] = self._sums[level - 1][places].sum(1)
            self._peaks[level].ravel()[places] = self._peaks[level - 1][places].max(1)

    def draw(self, fractions: Array, first: int) -> tuple[Array, Array]:
        """The rows at these fractions of the total, and the probability of each."""
        targets, places = fractions * self.total, np.zeros(len(fractions), np.int64)
        each = np.arange(len(fractions), dtype=np.int64)
        for level in reversed(self._sums):
            children = level[places]
            sums = children.cumsum(1)
            # Rounding must not lead past the last child that has any weight.
            targets = np.clip(targets, 0, np.nextafter(sums[:, -1], 0))
            chosen = (sums <= targets[:, None]).sum(1)
            targets -= sums[each, chosen] - children[each, chosen]
            places = places * _FAN + chosen
        return self._rows(places, first), self._sums[0].ravel()[places] / self.total

    @property
    def has_changed(self) -> bool:
        return bool(self._unsaved.any())

    def unsaved(self, first: int) -> Array:
        places = np.flatnonzero(self._unsaved)
        records = np.empty(len(places), PRIORITY)
        records["row"], records["priority"] = (
            self._rows(places, first),
            self._peaks[0].ravel()[places],
        )
        return records

    def mark_saved(self) -> None:
        self._unsaved[:] = False

    def _rows(self, places: Array, first: int) -> Array:
        rows: Array = first + (places - first) % self._capacity
        return rows
