"""Finding, for many numbers, the range that each lies in."""

import numpy as np

from replaytool.fields import Array
from replaytool.lazy import cached
from replaytool.reader.order import SCALE

_MANY = 512
_MIN_GUESSES = 1 << 17


class Ranges:
    """Ranges of whole numbers that lie end to end, from 0. Some may be empty."""

    def __init__(self, stops: Array) -> None:
        self.stops = stops
        self.total = int(stops[-1])

    @classmethod
    def of_weights(cls, weights: Array) -> "Ranges":
        """They share the numbers below `SCALE`, in proportion."""
        sums = np.cumsum(weights / weights.max())
        sums /= sums[-1]
        sums *= SCALE
        return cls(sums.astype(np.int64))

    def find(self, numbers: Array) -> Array:
        if len(numbers) < _MANY:
            return self.stops.searchsorted(numbers, "right")
        shift, guesses = self._guesses
        found = guesses.take(numbers >> shift)
        wrong = np.flatnonzero(self.stops.take(found) <= numbers)
        if len(wrong) >= _MANY:  # most are one short
            found[wrong] += 1
            wrong = wrong[self.stops.take(found[wrong]) <= numbers[wrong]]
        found[wrong] = self.stops.searchsorted(numbers[wrong], "right")
        return found

    @cached
    def _guesses(self) -> tuple[int, Array]:
        """The range of every 2**shift-th number, since random binary searches are slow."""
        count = max(min(_MIN_GUESSES, 64 * len(self.stops)), 2 * len(self.stops))
        shift = (self.total // count).bit_length()
        return shift, self.stops.searchsorted(
            np.arange(0, self.total, 1 << shift, dtype=np.int64), "right"
        )
