"""Drawing samples with replacement, in proportion to their weights."""

import zlib

import numpy as np
import numpy.typing as npt

from replaytool.errors import ArgumentError, ArgumentTypeError
from replaytool.fields import Array
from replaytool.reader.order import below, draws
from replaytool.reader.search import Ranges
from replaytool.reader.windows import Starts

_BLOCK = 1 << 18


def checked_weights(weights: npt.ArrayLike) -> Array:
    """A copy, so that the order cannot change under a loop."""
    try:
        values = np.asarray(weights).astype(np.float64, casting="same_kind")
    except (RuntimeError, TypeError, ValueError) as error:
        raise ArgumentTypeError(f"weights must be an array of real numbers ({error}).") from error
    if values.ndim != 1:
        raise ArgumentError(f"weights has the shape {values.shape}. Give it one axis.")
    if len(odd := np.flatnonzero(~np.isfinite(values) | (values < 0))):
        raise ArgumentError(f"weights[{odd[0]}] is {values[odd[0]]}. Give finite ones, from 0 up.")
    return values


class Weights:
    """`values` has one for each step, which a sample takes from its first real one, or episode."""

    def __init__(self, starts: Starts, weights: npt.ArrayLike) -> None:
        self.values = values = checked_weights(weights)
        self.checksum = zlib.crc32(values.data)
        self._starts, index = starts, starts.index
        self._counts = None
        if len(values) == len(index):
            self._counts = np.diff(starts.ranges.stops, prepend=0)
            shares = values / (values.max() or 1) * self._counts
        elif len(values) == (steps := int(index.lengths.sum())):
            shares = np.empty(starts.count)
            for first in range(0, starts.count, _BLOCK):
                episodes, rows = starts.locate(
                    np.arange(first, min(first + _BLOCK, starts.count), dtype=np.int64)
                )
                rows = np.maximum(rows, index.starts[episodes]) + index.shifts[episodes]
                shares[first : first + _BLOCK] = values[rows]
        else:
            raise ArgumentError(
                f"There are {len(values):,} weights. Give one for each of the {steps:,} steps, as "
                f"in store.array(...), or for each of the {len(index):,} episodes."
            )
        if not shares.any():
            raise ArgumentError(
                "Every sample has the weight 0. Give at least one a greater weight."
            )
        self._ranges = Ranges.of_weights(shares)

    def draw(self, positions: Array, *key: object) -> Array:
        """The numbers of the samples at these places of an epoch."""
        found = self._ranges.find(draws(positions, *key, "weights"))
        if self._counts is None:
            return found
        within = below(self._counts.take(found), positions, *key, "steps")
        numbers: Array = self._starts.ranges.stops.take(found) - 1 - within
        return numbers
