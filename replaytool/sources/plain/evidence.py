"""Measures of the observations, by which guesses about time and borders are tested."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from replaytool.fields import Array
from replaytool.sources.decoders.rows import Rows, length_of
from replaytool.sources.decoders.transitions import differs
from replaytool.sources.decoders.views import is_numeric, picked, preview

_ENOUGH_PAIRS, _FEW_FEATURES = 200, 64


def witness(observed: Mapping[str, Rows]) -> str | None:
    """The observation that best shows a jump: numbers that vary smoothly, and cheap to read."""
    names = [name for name, rows in observed.items() if is_numeric(rows) and 0 not in rows.shape]

    def merit(name: str) -> tuple[bool, bool]:
        return observed[name].dtype.kind == "f", len(observed[name].shape) > 1

    return max(names, key=merit, default=None)


def unequal(first: Array, second: Array) -> Array:
    return differs({"": first}, {"": second})


def share_following(pairs: Iterable[tuple[Rows, Rows]], axis: int = 0) -> float:
    """How often the second of each pair is, along this axis, the following row of the first."""
    shares = []
    for pair in pairs:
        seen, following = preview(*pair)
        if axis:
            seen, following = seen[:, 1:], following[:, :-1]
            seen, following = (each.reshape(-1, *each.shape[2:]) for each in (seen, following))
        else:
            seen, following = seen[1:], following[:-1]
        shares.append(1 - unequal(seen, following).mean() if len(seen) else 0)
    return float(min(shares, default=0))


def distances(first: Array, second: Array) -> Array:
    """The mean absolute difference of each row."""
    apart = np.abs(first.astype(np.float32) - second.astype(np.float32))
    result: Array = np.nan_to_num(apart).reshape(len(apart), -1).mean(1) if len(apart) else apart
    return result


def _features(values: Array, lead: int = 1) -> Array:
    return np.nan_to_num(values.astype(np.float32)).reshape(math.prod(values.shape[:lead]), -1)


def drift(values: Array) -> float:
    """How far apart neighbours are along the first of two axes, as a share of distant rows.

    Along time it is small. Episodes and environments have no such order, and give about 1.
    """
    if (far := len(values) // 2) < 2:
        return 1.0
    near, distant = (
        np.abs(_features(values[lag:], 2) - _features(values[:-lag], 2)).mean(0) for lag in (1, far)
    )
    if not distant.any():
        return 1.0
    share = near.sum() / distant.sum()
    if far * values.shape[1] >= _ENOUGH_PAIRS:  # a velocity that flips may hide a slow position
        share = min(share, 2 * np.quantile(near[distant > 0] / distant[distant > 0], 0.25))
    return float(share)


def has_jumps(values: Array) -> bool:
    """Whether some number that moves a little at most steps moves a lot at a few."""
    if len(values) <= 20:
        return False
    moves = np.abs(np.diff(_features(values), axis=0))
    moves = moves if moves.shape[1] <= _FEW_FEATURES else moves.mean(1, keepdims=True)
    middle, high = np.quantile(moves, [0.5, 0.9], axis=0)
    return bool(((moves.max(0) > 10 * high) & (middle > 0)).any())


def _unwritten(block: Array) -> Array | None:
    return None if block.dtype == object else np.zeros((), block.dtype)


def is_blank(columns: Sequence[Rows], rows: slice) -> Array:
    """Which of these rows are zero or NaN in every column."""
    blocks = [np.asarray(column[rows]) for column in columns]
    filled = [((b != _unwritten(b)) & (b == b)).reshape(len(b), -1).any(1) for b in blocks]
    return ~np.asarray(np.any(filled, 0))


class Trail(NamedTuple):
    """One observation, with the next observations if the file has them."""

    seen: Rows
    following: Rows

    @classmethod
    def of(cls, observed: Mapping[str, Rows], successors: Mapping[str, Rows]) -> "Trail | None":
        if (name := witness(observed)) is None or length_of(seen := observed[name]) < 2:
            return None
        following = successors.get(name, seen)
        return cls(
            seen, following if following.shape == seen.shape and is_numeric(following) else seen
        )

    def gap(self, row: int, then: int) -> float:
        """How far one row is from where the other led."""
        return float(distances(self.following[row : row + 1], self.seen[then : then + 1])[0])

    def gaps(self, order: Array | None = None) -> Array:
        """Those between the first rows, as they lie or in this order."""
        seen, following = preview(
            *(each if order is None else picked(each, order) for each in self)
        )
        return distances(following[:-1], seen[1:])

    def jumps_at(self, ends: Array) -> bool:
        """Whether the marked rows look like the ends of episodes, as far as the first rows show."""
        gaps = self.gaps()[: len(ends)]
        at, others = gaps[marks := ends[: len(gaps)]], gaps[~marks]
        return not len(at) or not len(others) or bool(np.median(at) > 2 * np.median(others))
