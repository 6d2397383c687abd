"""Weighted sampling with replacement, for the `weights` argument of `batches`.

The user gives a weight for each step or for each episode. `Weights` turns those into a probability
for each sequence or transition, and draws samples reproducibly from the seed.
"""

import zlib

import numpy as np
import numpy.typing as npt

from replaytool.errors import ArgumentError, ArgumentTypeError
from replaytool.fields import Array
from replaytool.reader.order import random_below, random_draws
from replaytool.reader.search import Ranges
from replaytool.reader.windows import Starts
from replaytool.wording import counted

_BLOCK_SAMPLES = 1 << 18


def checked_weights(weights: npt.ArrayLike) -> Array:
    """Check a `weights` argument, and return it as a new float64 array.

    It is a copy, so that changing the original cannot change the order in the middle of a loop.
    """
    try:
        values = np.asarray(weights).astype(np.float64, casting="same_kind")
    except (RuntimeError, TypeError, ValueError) as error:
        raise ArgumentTypeError(
            f"weights cannot be read as an array of real numbers ({error!s:.200})",
            remedy="Pass a list or a NumPy array of numbers",
        ) from error
    if values.ndim != 1:
        raise ArgumentError(
            f"weights has the shape {values.shape}, but must have exactly one axis",
            remedy="Pass a flat list or array",
        )
    invalid = np.flatnonzero(~np.isfinite(values) | (values < 0))
    if len(invalid):
        raise ArgumentError(
            f"weights[{invalid[0]}] is {values[invalid[0]]}",
            remedy="Make every weight finite and at least 0",
        )
    return values


class Weights:
    """A probability distribution over the samples of a dataset.

    `values` has a weight for each step or for each episode. A sample has the weight of its first
    step that is not padding, or that of its episode. `checksum` stands for them in a saved state.
    """

    def __init__(self, starts: Starts, weights: npt.ArrayLike) -> None:
        self.values = values = checked_weights(weights)
        self.checksum = zlib.crc32(values.data)
        self._starts = starts
        self._samples_per_episode = None
        index = starts.index
        num_steps = int(index.lengths.sum())
        if len(values) == len(index):
            # Drawing an episode and then a sample in it avoids a table of all the samples.
            self._samples_per_episode = np.diff(starts.ranges.stops, prepend=0)
            shares = values / (values.max() or 1) * self._samples_per_episode
        elif len(values) == num_steps:
            shares = np.empty(starts.count)
            for first in range(0, starts.count, _BLOCK_SAMPLES):
                stop = min(first + _BLOCK_SAMPLES, starts.count)
                episodes, rows = starts.locate(np.arange(first, stop, dtype=np.int64))
                rows = np.maximum(rows, index.starts[episodes]) + index.shifts[episodes]
                shares[first:stop] = values[rows]
        else:
            raise ArgumentError(
                f"weights has {counted(len(values), 'value')}, but the store or subset has "
                f"{counted(num_steps, 'step')} in {counted(len(index), 'episode')}",
                remedy="Pass one weight for each step, in the order of store.array(...), or one "
                "for each episode",
            )
        if not shares.any():
            raise ArgumentError(
                "Every sample has the weight 0, so none can be drawn",
                remedy="Give a weight above 0 to a step or an episode in which a sample starts",
            )
        self._ranges = Ranges.of_weights(shares)

    def draw(self, positions: Array, *key: object) -> Array:
        """Return the numbers of the samples that are drawn at these positions of an epoch."""
        found = self._ranges.find(random_draws(positions, *key, "weights"))
        if self._samples_per_episode is None:
            return found
        within = random_below(self._samples_per_episode.take(found), positions, *key, "steps")
        numbers: Array = self._starts.ranges.stops.take(found) - 1 - within
        return numbers
