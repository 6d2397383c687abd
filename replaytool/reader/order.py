"""Seeded random numbers and shuffles, for the samplers and for `Store.split`.

Every result is a pure function of a `key`, such as `(seed, epoch)`, and a position. So a run can
resume at any batch without replaying the earlier ones, and a large shuffle needs no table of all
its items. NumPy's generators are not used, because their output may change between versions.

Users rely on these orders to repeat their runs, so any change to them is a breaking change. That
includes the keys that callers pass: a key is hashed by its `repr`.
"""

import hashlib
import math

import numpy as np

from replaytool.fields import Array

# Random draws are integers below this, all of which a float64 holds exactly.
SCALE = 1 << 52
_ROUNDS = 6
_MAX_TABLE_SIZE = 4096


def random_words(count: int, *key: object) -> Array:
    """Return the first `count` random 64-bit words for this key."""
    return _words_at(np.arange(count, dtype=np.int64), *key)


def random_draws(positions: Array, *key: object) -> Array:
    """Return a random integer below `SCALE` for each position."""
    return (_words_at(positions, *key) >> np.uint64(12)).view(np.int64)


def random_below(limits: Array | int, positions: Array, *key: object) -> Array:
    """Return a random integer for each position, below that position's limit."""
    # Division and multiplication of doubles round the same way on every machine.
    numbers: Array = (random_draws(positions, *key) / SCALE * limits).astype(np.int64)
    return numbers


def _words_at(positions: Array, *key: object) -> Array:
    """Return the outputs at these positions of a SplitMix64 generator seeded by a hash of `key`."""
    start = int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=8).digest(), "little")
    words = (positions + 1).astype(np.uint64)
    words *= np.uint64(0x9E3779B97F4A7C15)
    words += np.uint64(start)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        words ^= words >> np.uint64(shift)
        words *= np.uint64(factor)
    words ^= words >> np.uint64(31)
    return words


def shuffled(count: int, *key: object) -> Array:
    """Return the integers below `count`, in a random order."""
    return np.argsort(random_words(count, *key), kind="stable")


class Permutation:
    """A shuffle of `range(count)` that can be read at any positions, without listing all of it.

    A position is split into two digits of about sqrt(count) each. A Feistel network then adds to
    each digit in turn a random function of the other, which is a one-to-one mapping. The few
    results that are `count` or more go through the network again.
    """

    def __init__(self, count: int, *key: object) -> None:
        self._count = count
        # A Feistel network on tiny digits mixes poorly, and a small table costs nothing.
        self._table = shuffled(count, *key) if count <= _MAX_TABLE_SIZE else None
        if self._table is None:
            self._base = base = math.isqrt(count - 1) + 1
            words = random_words(_ROUNDS * base, *key) >> np.uint64(32)
            offsets = (words * np.uint64(base)) >> np.uint64(32)
            self._offsets = offsets.astype(np.uint32).reshape(_ROUNDS, base)

    def __call__(self, positions: Array) -> Array:
        """Return the items at these positions of the shuffle."""
        if self._table is not None:
            return self._table[positions]
        values = self._feistel(positions)
        while True:
            outside = np.flatnonzero(values >= self._count)
            if not len(outside):
                return values
            values[outside] = self._feistel(values[outside])

    def _feistel(self, values: Array) -> Array:
        """Return the result of the network, which permutes the integers below `base ** 2`."""
        base = self._base
        quotient = values // base
        high = quotient.astype(np.uint32)
        low = (values - quotient * base).astype(np.uint32)
        for offsets in self._offsets:
            high += offsets.take(low)
            # Modulo without a division: where the subtraction wraps round, the sum was in range.
            high, low = low, np.minimum(high, high - np.uint32(base))
        result: Array = high.astype(np.int64) * base + low
        return result
