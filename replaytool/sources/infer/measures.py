"""Measurements of the observations, with which the other modules test their guesses.

They rest on one assumption: an observation changes little from one step to the next, and jumps
when the environment is reset. That shows which axis is time, where episodes end, and whether rows
are in order. Most measurements look only at the first few thousand rows.
"""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from replaytool.fields import Array
from replaytool.sources.decoders.compare import unequal
from replaytool.sources.decoders.rows import Rows, length_of
from replaytool.sources.decoders.views import is_numeric, picked, preview
from replaytool.sources.recipe.reading import Reading

# The number of pairs of rows from which features can be judged one by one.
_ENOUGH_PAIRS = 200
# Observations with more features than this, such as images, are judged by their mean.
_MAX_SEPARATE_FEATURES = 64
_MAX_COLUMNS_SEARCHED = 512


def probe_field(observed: Mapping[str, Rows]) -> str | None:
    """Return the name of the observation that best shows a jump, or None if none is numeric.

    Floats are preferred because they vary smoothly, and then arrays over single numbers.
    """
    names = [name for name, rows in observed.items() if is_numeric(rows) and 0 not in rows.shape]

    def merit(name: str) -> tuple[bool, bool]:
        return observed[name].dtype.kind == "f", len(observed[name].shape) > 1

    return max(names, key=merit, default=None)


def continuity(pairs: Iterable[tuple[Rows, Rows]], axis: int = 0) -> float:
    """Return the fraction of steps whose next observation equals the following observation.

    Each pair is `(observations, next observations)`, and `axis` is taken to be time. Of several
    pairs, the lowest fraction counts.
    """
    fractions = []
    for pair in pairs:
        observed, following = preview(*pair)
        if axis:
            observed, following = observed[:, 1:], following[:, :-1]
            observed = observed.reshape(-1, *observed.shape[2:])
            following = following.reshape(-1, *following.shape[2:])
        else:
            observed, following = observed[1:], following[:-1]
        fractions.append(1 - unequal(observed, following).mean() if len(observed) else 0)
    return float(min(fractions, default=0))


def distances(first: Array, second: Array) -> Array:
    """Return the mean absolute difference between each row of `first` and that of `second`."""
    differences: Array = np.abs(first.astype(np.float32) - second.astype(np.float32))
    if not len(differences):
        return differences
    means: Array = np.nan_to_num(differences).reshape(len(differences), -1).mean(1)
    return means


def _features(values: Array, num_leading_axes: int = 1) -> Array:
    """Return the values as a finite float32 matrix, with the leading axes merged into its rows."""
    num_rows = math.prod(values.shape[:num_leading_axes])
    return np.nan_to_num(values.astype(np.float32)).reshape(num_rows, -1)


def drift(values: Array) -> float:
    """Return how much neighbouring rows differ, as a fraction of how much distant rows differ.

    `values` has two leading axes, and rows are compared along the first. The result is small if
    that axis is time. Episodes and environments are in no particular order, and give about 1.
    """
    long_lag = len(values) // 2
    if long_lag < 2:
        return 1.0

    def mean_change(lag: int) -> Array:
        change: Array = np.abs(_features(values[lag:], 2) - _features(values[:-lag], 2)).mean(0)
        return change

    near, distant = mean_change(1), mean_change(long_lag)
    if not distant.any():
        return 1.0
    ratio = near.sum() / distant.sum()
    if long_lag * values.shape[1] >= _ENOUGH_PAIRS:
        # In the sum, a velocity that keeps flipping may hide a position that changes slowly.
        ratio = min(ratio, 2 * np.quantile(near[distant > 0] / distant[distant > 0], 0.25))
    return float(ratio)


def jump_rows(values: Array) -> Array:
    """Return the rows at which a feature that changes a little at most steps changes a lot."""
    if len(values) <= 20:
        return np.zeros(0, np.int64)
    changes = np.abs(np.diff(_features(values), axis=0))
    if changes.shape[1] > _MAX_SEPARATE_FEATURES:
        changes = changes.mean(1, keepdims=True)
    median, high = np.quantile(changes, [0.5, 0.9], axis=0)
    is_smooth = median > 0
    if not (changes.max(0) > 10 * high)[is_smooth].any():
        return np.zeros(0, np.int64)
    # Once the observations are known to jump, smaller jumps count too.
    return np.flatnonzero((changes > 3 * high)[:, is_smooth].any(1)) + 1


def progress_column(values: Array) -> int | None:
    """Return a column that moves one way, and several times goes back to where it started.

    A clock or a score does that at each reset. Of several, the one that goes back most is returned.
    """
    if len(values) <= 20 or values.ndim > 2 or values[:1].size > _MAX_COLUMNS_SEARCHED:
        return None
    values = _features(values)
    changes = np.diff(values, axis=0)
    changes *= np.where((changes > 0).sum(0) < (changes < 0).sum(0), np.float32(-1), np.float32(1))
    goes_back = changes < 0
    num_returns = goes_back.sum(0)
    is_progress = (
        (num_returns >= 2)
        & ((changes > 0).sum(0) >= 3 * num_returns)
        & ~(goes_back & (values[1:] != values[0])).any(0)
    )
    return int((num_returns * is_progress).argmax()) if is_progress.any() else None


def returns_to_start(values: Array) -> bool:
    """Return whether the first observation, if it is a vector, comes back at least twice."""
    if values[:1].size < 2:
        return False
    is_start = ~unequal(values, np.broadcast_to(values[:1], values.shape))
    return int((is_start[1:] & ~is_start[:-1]).sum()) >= 2


class Trail(NamedTuple):
    """One observation field, for measuring how well each step leads to another.

    `following` holds the next observations. If the file has none, it is `observed` itself.
    """

    observed: Rows
    following: Rows

    @classmethod
    def of(
        cls, observations: Mapping[str, Rows], next_observations: Mapping[str, Rows]
    ) -> "Trail | None":
        """Return the trail of the best observation field, or None if none can be measured."""
        name = probe_field(observations)
        if name is None or length_of(observations[name]) < 2:
            return None
        observed = observations[name]
        following = next_observations.get(name, observed)
        if following.shape != observed.shape or not is_numeric(following):
            following = observed
        return cls(observed, following)

    @classmethod
    def of_reading(cls, reading: Reading) -> "Trail | None":
        """Return the trail of a reading's observations, or None if none can be measured."""
        return cls.of(reading.observed, reading.next_observations)

    def distance(self, row: int, next_row: int) -> float:
        """Return how far the observation of `next_row` is from where the step at `row` led."""
        led_to = self.following[row : row + 1]
        return float(distances(led_to, self.observed[next_row : next_row + 1])[0])

    def step_distances(self, order: Array | None = None) -> Array:
        """Return the `distance` from each of the first rows to the next, in `order` if given."""
        if order is None:
            observed, following = preview(self.observed, self.following)
        else:
            observed, following = preview(
                picked(self.observed, order), picked(self.following, order)
            )
        return distances(following[:-1], observed[1:])

    def jumps_at(self, ends: Array) -> bool:
        """Return whether the observation jumps after the marked rows, as it does at a reset.

        The answer is also true if the first rows give nothing to compare.
        """
        jumps = self.step_distances()[: len(ends)]
        is_end = ends[: len(jumps)]
        at_ends, elsewhere = jumps[is_end], jumps[~is_end]
        if not len(at_ends) or not len(elsewhere):
            return True
        return bool(np.median(at_ends) > 2 * np.median(elsewhere))
