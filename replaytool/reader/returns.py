"""Discounted sums of rewards.

`discounted` and `discounts` give the n-step reward and the discount of a transition, for stores and
for `ReplayBuffer`. `ReturnsToGo` gives the `return_to_go` field, which is the sum from a step to
the end of its episode.
"""

import weakref
from typing import Any

import numpy as np

from replaytool.fields import Array
from replaytool.reader.snapshot import Snapshot

_BLOCK_ROWS = 1 << 16
_MIN_TABLE_BYTES = 1 << 20

# The table that was last made for each open store, which its episodes and samplers share.
_tables: "weakref.WeakKeyDictionary[Snapshot, ReturnsToGo]" = weakref.WeakKeyDictionary()


def sum_dtype(rewards: np.dtype[Any]) -> np.dtype[Any]:
    """Return the dtype for sums of such rewards: float32, unless the rewards need more bits."""
    return np.result_type(rewards, np.float32)


def powers(gamma: float, count: int) -> Array:
    """Return `gamma` to each power below `count`."""
    # The rounding of NumPy's own power function depends on its version and on the CPU.
    return np.array([gamma**step for step in range(count)], np.float64)


def discounts(gamma: float, longest: int, rewards: np.dtype[Any] | None) -> Array:
    """Return the discount after 0 to `longest` steps, as precisely as such rewards are summed."""
    is_double = rewards is not None and sum_dtype(rewards) == np.float64
    return powers(gamma, longest + 1).astype(np.float64 if is_double else np.float32)


def discounted(rewards: Array, counts: Array, gamma: float) -> Array:
    """Return the discounted sum of each sample's first `counts` rewards.

    The first axis of `rewards` is time, and the axes of `counts` come next.
    """
    total = rewards[0].astype(np.result_type(rewards.dtype, np.float64))
    counts = _add_axes(counts, total)
    for step, power in enumerate(powers(gamma, len(rewards))[1:], 1):
        term = np.multiply(power, rewards[step], dtype=total.dtype)
        np.add(total, term, out=total, where=counts > step)
    return np.asarray(total)


def _add_axes(values: Array, rewards: Array) -> Array:
    """Return `values` with trailing axes of size 1, to broadcast against vector rewards."""
    return values.reshape(values.shape + (1,) * (rewards.ndim - values.ndim))


class ReturnsToGo:
    """A table of every step's return, made by one backward scan of the rewards.

    If the full table would take over a quarter of the store's memory budget, it holds only every
    `stride`-th step. The rewards up to the next such step are then summed on request.
    """

    def __init__(self, snapshot: Snapshot, gamma: float) -> None:
        self.gamma = gamma
        self._rewards = rewards = snapshot.steps["reward"]
        self._dtype = sum_dtype(rewards.dtype)
        array = rewards.array
        full_bytes = array.nbytes // rewards.dtype.itemsize * self._dtype.itemsize
        allowed_bytes = max(snapshot.max_resident_bytes // 4, _MIN_TABLE_BYTES)
        self._stride = stride = -(-full_bytes // allowed_bytes)
        self._powers = powers(gamma, stride + 1)
        self._table = np.empty((-(-array.rows // stride), *array.row_shape), self._dtype)
        block_rows = stride * -(-_BLOCK_ROWS // stride)
        returns = np.zeros((1, *array.row_shape))
        for start in reversed(range(0, array.rows, block_rows)):
            stop = min(start + block_rows, array.rows)
            returns = self._scan(start, stop, returns[:1], snapshot.tables.ends)
            first = start // stride
            self._table[first : first + block_rows // stride] = returns[::stride]

    def _scan(self, start: int, stop: int, next_return: Array, ends: Array) -> Array:
        """Return the returns of these rows, given the return of the row at `stop`."""
        sums = np.concatenate([self._rewards.copy(start, stop), next_return])
        rows = np.arange(start, stop, dtype=np.int64)
        steps_left = _add_axes(ends[ends.searchsorted(rows, "right")] - 1 - rows, sums)
        # Each round doubles the number of rewards in every sum, so few rounds are needed.
        span = 1
        with np.errstate(all="ignore"):
            while span <= min(steps_left.max(), len(rows)):
                earlier = sums[:-span]
                in_episode = steps_left[: len(sums) - span] >= span
                np.add(earlier, self.gamma**span * sums[span:], out=earlier, where=in_episode)
                span *= 2
        return sums[:-1]

    def __call__(self, rows: Array, lasts: Array) -> Array:
        """Return the returns of these rows. `lasts` has the last row of each one's episode."""
        stride = self._stride
        if stride == 1:
            return self._table.take(rows, 0)
        entries = rows // stride + 1
        counts = np.minimum(entries * stride, lasts + 1) - rows
        ahead = np.minimum(np.add.outer(np.arange(stride, dtype=np.int64), rows), lasts)
        total = discounted(self._rewards.take(ahead), counts, self.gamma)
        discount = _add_axes(self._powers.take(counts), total)
        rest = discount * self._table.take(entries, 0, mode="clip")
        np.add(total, rest, out=total, where=_add_axes(entries * stride <= lasts, total))
        return total.astype(self._dtype)


def returns_to_go(snapshot: Snapshot, gamma: float) -> ReturnsToGo:
    """Return a store's table of returns, and reuse the last one if it has the same `gamma`."""
    table = _tables.get(snapshot)
    if table is None or table.gamma != gamma:
        table = _tables[snapshot] = ReturnsToGo(snapshot, gamma)
    return table
