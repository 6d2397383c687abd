"""Seeded orders are a promise: the pinned values here must never change."""

import hashlib

import numpy as np
import pytest
from helpers import write_store

from replaytool.reader.order import Permutation, random_words


def test_words_are_splitmix64():
    def splitmix(state):
        state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        state = (state ^ state >> 27) * 0x94D049BB133111EB % 2**64
        return state ^ state >> 31

    start = int.from_bytes(hashlib.blake2b(b"(7, 0)", digest_size=8).digest(), "little")
    expected = [splitmix((start + n * 0x9E3779B97F4A7C15) % 2**64) for n in range(1, 6)]
    assert random_words(5, 7, 0).tolist() == expected


def test_orders_are_pinned(out):
    store = write_store(out, [9, 4, 7, 5, 6, 8])
    batch = next(iter(store.sequences(2).batches(6, seed=0)))
    assert batch["observation/mark"][:, 0].tolist() == [2004, 1, 4, 4002, 5003, 1001]
    assert next(iter(store.lanes(3, 2, seed=0)))["observation/mark"][:, 0].tolist() == [
        1000,
        3000,
        4000,
    ]
    assert [episode.id for episode in store.split(0.5, seed=0)[0].episodes] == [
        "run/2",
        "run/3",
        "run/4",
    ]
    assert Permutation(10**9, 0, 0)(np.arange(4)).tolist() == [
        32412004,
        307357034,
        480673445,
        73831485,
    ]


@pytest.mark.parametrize("count", [1, 2, 3, 4096, 4097, 4225, 4226, 100_003])
def test_a_permutation_takes_every_value_once(count):
    assert np.array_equal(np.sort(Permutation(count, 1, 2)(np.arange(count))), np.arange(count))


@pytest.mark.parametrize("count", [4097, 65_536, 1_000_003])
def test_a_permutation_is_well_mixed(count):
    positions = np.arange(count)
    order, next_epoch = (Permutation(count, 0, epoch)(positions) for epoch in (0, 1))
    for first, second in [(positions, order), (order[:-1], order[1:]), (order, next_epoch)]:
        # Chi-squared with 225 degrees of freedom is within this range 999 times in 1000.
        cells = np.histogram2d(first, second, 16)[0]
        assert 160 < ((cells - cells.mean()) ** 2 / cells.mean()).sum() < 305
    assert len(np.unique(np.diff(order) % count)) > 0.6 * count  # a random one gives 1 - 1/e
