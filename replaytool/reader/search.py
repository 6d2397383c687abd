"""`Ranges`, a faster `np.searchsorted` for many random lookups in the same sorted array.

The samplers use it to find the episode that a sample's number belongs to, and to turn uniform
random draws into weighted choices.
"""

import numpy as np

from replaytool.fields import Array
from replaytool.lazy import cached
from replaytool.reader.order import SCALE

_MANY_LOOKUPS = 512  # for fewer, a plain binary search is as fast
_MIN_GUESSES = 1 << 17


class Ranges:
    """Consecutive ranges of integers, starting at 0. Range i ends just before `stops[i]`.

    A range may be empty.
    """

    def __init__(self, stops: Array) -> None:
        self.stops = stops
        self.total = int(stops[-1])

    @classmethod
    def of_weights(cls, weights: Array) -> "Ranges":
        """Return ranges that divide the integers below `SCALE` in proportion to `weights`."""
        sums = np.cumsum(weights / weights.max())
        sums /= sums[-1]
        sums *= SCALE
        return cls(sums.astype(np.int64))

    def find(self, numbers: Array) -> Array:
        """Return the index of the range that contains each number."""
        if len(numbers) < _MANY_LOOKUPS:
            return self.stops.searchsorted(numbers, "right")
        shift, guesses = self._guesses
        found = guesses.take(numbers >> shift)
        wrong = np.flatnonzero(self.stops.take(found) <= numbers)
        if len(wrong) >= _MANY_LOOKUPS:
            found[wrong] += 1  # most wrong guesses are too low by just one
            wrong = wrong[self.stops.take(found[wrong]) <= numbers[wrong]]
        found[wrong] = self.stops.searchsorted(numbers[wrong], "right")
        return found

    @cached
    def _guesses(self) -> tuple[int, Array]:
        """A `shift`, and a table of the range that contains every `2**shift`-th integer.

        Binary searches in a random order are slow, and one lookup here usually replaces them.
        """
        count = max(min(_MIN_GUESSES, 64 * len(self.stops)), 2 * len(self.stops))
        shift = (self.total // count).bit_length()
        numbers = np.arange(0, self.total, 1 << shift, dtype=np.int64)
        return shift, self.stops.searchsorted(numbers, "right")
