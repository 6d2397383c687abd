"""Discounted sums of rewards: over a few steps, and to an episode's end."""

import weakref
from typing import Any

import numpy as np

from replaytool.fields import Array
from replaytool.reader.snapshot import Snapshot

_BLOCK_ROWS = 1 << 16
_LEAST_TABLE_BYTES = 1 << 20

# The table that was last made for each open store, which its episodes and samplers share.
_tables: "weakref.WeakKeyDictionary[Snapshot, ReturnsToGo]" = weakref.WeakKeyDictionary()


def sum_dtype(rewards: np.dtype[Any]) -> np.dtype[Any]:
    return np.result_type(rewards, np.float32)


def powers(gamma: float, count: int) -> Array:
    """Return `gamma` to each power below `count`. NumPy's own power rounds by version and CPU."""
    return np.array([gamma**step for step in range(count)], np.float64)


def discounts(gamma: float, longest: int, rewards: np.dtype[Any] | None) -> Array:
    """The discount after each number of steps, as precise as the sums of such rewards."""
    is_double = rewards is not None and sum_dtype(rewards) == np.float64
    return powers(gamma, longest + 1).astype(np.float64 if is_double else np.float32)


def discounted(rewards: Array, counts: Array, gamma: float) -> Array:
    """For each sample, the sum of its first `counts` rewards. Their first axis is time."""
    total = rewards[0].astype(np.result_type(rewards.dtype, np.float64))
    counts = _like(counts, total)
    for step, power in enumerate(powers(gamma, len(rewards))[1:], 1):
        term = np.multiply(power, rewards[step], dtype=total.dtype)
        np.add(total, term, out=total, where=counts > step)
    return np.asarray(total)


def _like(values: Array, others: Array) -> Array:
    """With an axis of one for each that a step's reward has."""
    return values.reshape(values.shape + (1,) * (others.ndim - values.ndim))


class ReturnsToGo:
    """A table of each step's return, made by one pass over the rewards.

    Where that would take over a quarter of the store's budget of memory, it has only every
    `stride`-th step, and the rewards before that step are summed when they are asked for.
    """

    def __init__(self, snapshot: Snapshot, gamma: float) -> None:
        self.gamma = gamma
        self._rewards = rewards = snapshot.steps["reward"]
        self._dtype, array = sum_dtype(rewards.dtype), rewards.array
        size = array.nbytes // rewards.dtype.itemsize * self._dtype.itemsize
        self._stride = stride = -(
            -size // max(snapshot.max_resident_bytes // 4, _LEAST_TABLE_BYTES)
        )
        self._powers = powers(gamma, stride + 1)
        self._table = np.empty((-(-array.rows // stride), *array.row_shape), self._dtype)
        step, after = stride * -(-_BLOCK_ROWS // stride), np.zeros((1, *array.row_shape))
        for start in reversed(range(0, array.rows, step)):
            after = self._scan(
                start, min(start + step, array.rows), after[:1], snapshot.tables.ends
            )
            self._table[start // stride :][: step // stride] = after[::stride]

    def _scan(self, start: int, stop: int, after: Array, ends: Array) -> Array:
        """The returns of these rows, given that of the next. Each pass doubles the steps summed."""
        sums, rows = (
            np.concatenate([self._rewards.copy(start, stop), after]),
            np.arange(start, stop, dtype=np.int64),
        )
        later = _like(ends[ends.searchsorted(rows, "right")] - 1 - rows, sums)
        span = 1
        with np.errstate(all="ignore"):
            while span <= min(later.max(), len(rows)):
                own, goes_on = sums[:-span], later[: len(sums) - span] >= span
                np.add(own, self.gamma**span * sums[span:], out=own, where=goes_on)
                span *= 2
        return sums[:-1]

    def __call__(self, rows: Array, lasts: Array) -> Array:
        """`lasts` are the last rows of their episodes."""
        stride = self._stride
        if stride == 1:
            return self._table.take(rows, 0)
        entries = rows // stride + 1
        counts = np.minimum(entries * stride, lasts + 1) - rows
        ahead = np.minimum(np.add.outer(np.arange(stride, dtype=np.int64), rows), lasts)
        total = discounted(self._rewards.take(ahead), counts, self.gamma)
        rest = _like(self._powers.take(counts), total) * self._table.take(entries, 0, mode="clip")
        np.add(total, rest, out=total, where=_like(entries * stride <= lasts, total))
        return total.astype(self._dtype)


def returns_to_go(snapshot: Snapshot, gamma: float) -> ReturnsToGo:
    table = _tables.get(snapshot)
    if table is None or table.gamma != gamma:
        table = _tables[snapshot] = ReturnsToGo(snapshot, gamma)
    return table
