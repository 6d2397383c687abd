"""Finding the still steps at an episode's start and end, for `--trim-idle`.

A robot at rest repeats its action, whether that is an absolute target or a change of zero. So does
one that moves at a constant speed, and only its observations tell the two apart. docs/editing.md
states the rule.
"""

from collections.abc import Iterable

import numpy as np

from replaytool.conversion.edits.stream import is_text
from replaytool.fields import Array

# The share of its range by which a value may wander while it is still. An operator who holds a
# teleoperated arm "still" drifts by nearly this much.
_TOLERANCE = 0.1
_NOISE_TOLERANCE = 5  # in median second differences, which for white noise is 8 standard deviations
_CREEP = 0.005  # the share of the tolerance that a step must cover to be part of a movement
_STRIDES = 500  # a movement is followed back by one of this many parts of an episode at a time


def moving_steps(actions: Iterable[Array], observations: Iterable[Array]) -> range | None:
    """Return the steps from the last one at rest to the first that is at rest again.

    Each argument has an array for each field. The result is None if nothing ever moves.
    """
    with np.errstate(all="ignore"):
        distances = [_distances(values, allows_noise=False) for values in actions]
        distances += [_distances(values, allows_noise=True) for values in observations]
    leading = [_still_steps(first) for first, _ in distances if first.max() > 1]
    trailing = [_still_steps(last[::-1]) for _, last in distances if last.max() > 1]
    if not leading or not trailing:
        return None
    return range(min(leading), distances[0].shape[1] - min(trailing)) or None


def _distances(values: Array, allows_noise: bool) -> Array:
    """Return how far each step is from the first step, and from the last, in tolerances."""
    values = values.reshape(len(values), -1)
    if is_text(values):
        values = np.concatenate([values != values[0], values != values[-1]], axis=1)
    values = _without_gaps(values)
    ranges = np.ptp(values, axis=0)
    # An idle joint's own range is only its jitter, so the other joints set its scale. The widest
    # must not, because that is often a gripper, in other units.
    upper_quartile = np.sort(ranges)[3 * (len(ranges) - 1) // 4]
    tolerance = _TOLERANCE * np.maximum(ranges, upper_quartile)
    if allows_noise and len(values) > 2:
        noise = np.median(np.abs(np.diff(values, 2, axis=0)), axis=0)
        tolerance = np.maximum(tolerance, _NOISE_TOLERANCE * noise)
    tolerance[tolerance == 0] = np.inf
    return np.array([(np.abs(values - values[end]) / tolerance).max(axis=1) for end in (0, -1)])


def _without_gaps(values: Array) -> Array:
    """Return a table as floats, with NaN and infinity interpolated from the steps around them.

    A fixed stand-in, such as 0, could widen an element's range until real movement looked still.
    """
    values = values.real.astype(np.float64)
    is_known = np.isfinite(values)
    for element in np.flatnonzero(~is_known.all(axis=0)):
        known = np.flatnonzero(is_known[:, element])
        column = values[:, element]
        column[:] = (
            np.interp(np.arange(len(values), dtype=np.int64), known, column[known])
            if len(known)
            else 0
        )
    return values


def _still_steps(distances: Array) -> int:
    """Return how many steps come before the one at which the first movement starts."""
    step = int((distances > 1).argmax())
    # A movement starts slowly, so it is followed back to where it began. At a high frame rate,
    # no single step moves far enough to show that.
    stride = max(1, len(distances) // _STRIDES)
    while distances[step] - distances[earlier := max(step - stride, 0)] > _CREEP:
        step = earlier
    return step
