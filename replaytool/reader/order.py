"""Random orders that depend on the seed alone: no table of the items, and no NumPy generator.

Users rely on these orders to repeat their runs, so any change to them is a break.
"""

import hashlib
import math

import numpy as np

from replaytool.fields import Array

SCALE = 1 << 52
_ROUNDS = 6
_SORTED_UP_TO = 4096


def random_words(count: int, *key: object) -> Array:
    """`count` outputs of SplitMix64, started from a hash of `key`."""
    return words_at(np.arange(count, dtype=np.int64), *key)


def draws(positions: Array, *key: object) -> Array:
    """A random number below `SCALE` for each position."""
    return (words_at(positions, *key) >> np.uint64(12)).view(np.int64)


def below(limits: Array | int, positions: Array, *key: object) -> Array:
    """A random number below each limit. Doubles round alike on every machine."""
    numbers: Array = (draws(positions, *key) / SCALE * limits).astype(np.int64)
    return numbers


def words_at(positions: Array, *key: object) -> Array:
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
    """The numbers below `count`, in a random order."""
    return np.argsort(random_words(count, *key), kind="stable")


class Permutation:
    """A random bijection on `range(count)` that can be evaluated at any positions.

    A position is split into two digits of about sqrt(count) each, and a Feistel network adds to
    each in turn a random function of the other. The few results past `count` go round again.
    """

    def __init__(self, count: int, *key: object) -> None:
        self._count = count
        # A Feistel network on tiny digits mixes poorly, and a small table costs nothing.
        self._table = shuffled(count, *key) if count <= _SORTED_UP_TO else None
        if self._table is None:
            self._base = base = math.isqrt(count - 1) + 1
            words = random_words(_ROUNDS * base, *key) >> np.uint64(32)
            offsets = words * np.uint64(base) >> np.uint64(32)
            self._offsets = offsets.astype(np.uint32).reshape(_ROUNDS, base)

    def __call__(self, positions: Array) -> Array:
        if self._table is not None:
            return self._table[positions]
        values = self._encipher(positions)
        while len(outside := np.flatnonzero(values >= self._count)):
            values[outside] = self._encipher(values[outside])
        return values

    def _encipher(self, values: Array) -> Array:
        base = self._base
        quotient = values // base
        high, low = quotient.astype(np.uint32), (values - quotient * base).astype(np.uint32)
        for offsets in self._offsets:
            high += offsets.take(low)
            # Modulo without a division: where the subtraction wraps round, the sum was in range.
            high, low = low, np.minimum(high, high - np.uint32(base))
        result: Array = high.astype(np.int64) * base + low
        return result
