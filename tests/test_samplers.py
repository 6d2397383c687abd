"""Tests that compare sequences, batches and lanes with a plain-Python reference."""

import itertools
import json
import pickle
import tempfile
from collections import Counter
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import pytest
from helpers import WINDOWS, WORDS, episode, tries, write_store
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from replaytool import create_store, open_store
from replaytool.errors import ArgumentError

pytestmark = pytest.mark.usefixtures("small_shards")

STORED = ["observation/frame", "observation/mark", "action", "reward"]
NEXT = ["next_observation/frame", "next_observation/mark"]
COMPUTED = ["terminated", "truncated", "is_first", "is_last", "episode_index", "step_index"]


class Spec(NamedTuple):
    length: int
    ending: str
    final: bool


specs = st.lists(
    st.builds(
        Spec,
        st.integers(1, 6) | st.integers(1, 90),
        st.sampled_from(["terminated", "truncated", ""]),
        st.booleans(),
    ),
    min_size=1,
    max_size=7,
)
modes = st.sampled_from(["raw", "compressed", "unmapped", "large"])
field_lists = st.sampled_from([STORED, STORED + COMPUTED, STORED + NEXT + COMPUTED])


@contextmanager
def built(episodes, mode):
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=WINDOWS) as folder:
        with create_store(
            f"{folder}/s.zarr", compress=STORED if mode == "compressed" else False
        ) as writer:
            for number, spec in enumerate(episodes):
                ending = {spec.ending: True} if spec.ending else {}
                writer.add_episode(episode(number, spec.length, spec.final), **ending)
        budget = 5000 if mode == "large" else 2**30
        yield open_store(f"{folder}/s.zarr", budget, mmap=mode != "unmapped")


def usable(spec, names):
    unknown = NEXT[0] in names and not spec.final and spec.ending != "terminated"
    return spec.length - unknown


def value(episodes, name, number, step):
    """Return one step's value, worked out from the data model alone."""
    spec = episodes[number]
    last = step == spec.length - 1
    if name in NEXT:
        name, step = name.removeprefix("next_"), step if last and not spec.final else step + 1
    mark = 1000 * number + step
    return {
        "observation/frame": lambda: ((mark * 7 + np.arange(1024)) % 251).reshape(32, 32),
        "observation/mark": lambda: mark,
        "action": lambda: WORDS[mark % 4],
        "reward": lambda: mark / 4,
        "terminated": lambda: last and spec.ending == "terminated",
        "truncated": lambda: last and spec.ending == "truncated",
        "is_first": lambda: step == 0,
        "is_last": lambda: last,
        "episode_index": lambda: number,
        "step_index": lambda: step,
    }[name]()


def reference_sequences(episodes, names, seq_len, stride, pad, offsets):
    before, after = pad or (0, 0)
    for number, spec in enumerate(episodes):
        length = usable(spec, names)
        for start in range(-before, length - seq_len + after + 1, stride) if length else ():
            sample = {"mask": [0 <= start + i < length for i in range(seq_len)]} if pad else {}
            for name in names:
                rows = offsets.get(name, offsets.get(name.split("/")[0], range(seq_len)))
                steps = [min(max(start + row, 0), length - 1) for row in rows]
                sample[name] = [value(episodes, name, number, step) for step in steps]
            for key, rows in offsets.items():
                sample[f"mask/{key}"] = [0 <= start + row < length for row in rows]
            yield sample


def assert_sample(store, sample, expected):
    assert sample.keys() == expected.keys()
    for name, rows in sample.items():
        assert_array_equal(
            np.array(store.fields[name].categories)[rows] if name == "action" else rows,
            expected[name],
            name,
        )


@settings(max_examples=tries(50))
@given(specs, modes, field_lists, st.integers(1, 9), st.integers(1, 7), st.data())
def test_sequences_and_batches(episodes, mode, names, seq_len, stride, data):
    overhang = st.integers(0, seq_len - 1)
    pad = data.draw(st.none() | st.tuples(overhang, overhang))
    rows = st.lists(st.integers(-5, 12), min_size=1, max_size=4) | st.just([-1, 0, 1])
    keys = st.sampled_from(["observation", "observation/frame", "action"])
    offsets = data.draw(st.dictionaries(keys, rows, max_size=2))
    expected = list(reference_sequences(episodes, names, seq_len, stride, pad, offsets))
    with built(episodes, mode) as store:
        if not expected:
            has_steps = any(usable(spec, names) for spec in episodes)
            cause = f"seq_len={seq_len}" if has_steps else "next_observation"
            with pytest.raises(ArgumentError, match=cause):
                store.sequences(seq_len, stride, names, pad, offsets)
            return
        sequences = store.sequences(seq_len, stride, names, pad, offsets)
        batches = sequences.batches(data.draw(st.integers(1, 40)), shuffle=False)
        unbatched = [
            dict(zip(b, rows, strict=True))
            for b in batches
            for rows in zip(*b.values(), strict=True)
        ]
        for single, from_batch, reference in zip(sequences, unbatched, expected, strict=True):
            assert_sample(store, single, reference)
            assert_sample(store, from_batch, reference)


def marks(batches):
    return [batch["observation/mark"].tolist() for batch in batches]


@settings(max_examples=tries(60))
@given(
    specs,
    modes,
    st.integers(1, 9),
    st.integers(1, 4),
    st.booleans(),
    st.booleans(),
    st.integers(0, 5),
)
def test_ranks_share_an_epoch_in_equally_many_batches(
    episodes, mode, size, world, shuffle, drop_last, seed
):
    everything = Counter(
        1000 * n + step for n, spec in enumerate(episodes) for step in range(spec.length)
    )
    assume(len(everything) // world >= (size if drop_last else 1))
    with built(episodes, mode) as store:
        ranks = [
            store.sequences(1).batches(size, shuffle, seed, 1, drop_last, r, world)
            for r in range(world)
        ]
        taken = [marks(rank) for rank in ranks]
        assert {len(rank) for rank in ranks} == {len(each) for each in taken} == {len(taken[0])}
    seen = Counter(row[0] for rank in taken for batch in rank for row in batch)
    assert seen <= everything
    assert len(everything) - len(seen) < (world * size if drop_last else world)
    assert all(len(batch) == size for rank in taken for batch in (rank if drop_last else rank[:-1]))


@settings(max_examples=tries(50))
@given(
    specs,
    modes,
    field_lists,
    st.integers(1, 5),
    st.integers(1, 20),
    st.integers(1, 3),
    st.integers(1, 3),
    st.booleans(),
)
def test_lanes_play_whole_episodes_back_to_back(
    episodes, mode, names, size, seq_len, world, epochs, shuffle
):
    playable = [number for number, spec in enumerate(episodes) if usable(spec, names)]
    assume(len(playable) >= world)
    plays = Counter()
    with built(episodes, mode) as store:
        for rank in range(world):
            lanes = store.lanes(size, seq_len, names, shuffle, 3, epochs, rank, world)
            batches = list(lanes)
            assert len(batches) == len(
                store.lanes(size, seq_len, names, shuffle, 4, epochs, 0, world)
            )
            joined = {name: np.concatenate([b[name] for b in batches], 1) for name in batches[0]}
            assert joined["mask"].any()
            for lane in range(size):
                real = int(joined["mask"][lane].sum())
                assert joined["mask"][lane, :real].all()
                played = (
                    joined["observation/mark"][lane][joined["is_first"][lane]] // 1000
                ).tolist()
                steps = [(n, step) for n in played for step in range(usable(episodes[n], names))]
                expected = {name: [value(episodes, name, *at) for at in steps] for name in names}
                assert real == len(steps)
                if real:
                    assert_sample(
                        store, {name: joined[name][lane, :real] for name in names}, expected
                    )
                plays.update(played)
    assert plays == dict.fromkeys(playable, epochs)


@settings(max_examples=tries(80))
@given(
    specs,
    modes,
    st.booleans(),
    st.integers(1, 6),
    st.sampled_from([1, 3, None]),
    st.booleans(),
    st.data(),
)
@pytest.mark.slow
def test_resuming_gives_what_an_unbroken_run_would(
    episodes, mode, use_lanes, size, epochs, shuffle, data
):
    world = data.draw(st.integers(1, min(2, len(episodes))))
    options = {
        "shuffle": shuffle,
        "epochs": epochs,
        "rank": world - 1,
        "world_size": world,
        "seed": 5,
    }
    with built(episodes, mode) as store:

        def sampler():
            return (
                store.lanes(size, 7, **options)
                if use_lanes
                else store.sequences(1).batches(size, **options)
            )

        limit, unbroken = None if epochs else 60, sampler()
        first_pass, second_pass = (marks(itertools.islice(unbroken, limit)) for _ in range(2))
        stop, broken, resumed = data.draw(st.integers(0, len(first_pass))), sampler(), sampler()
        assert marks(itertools.islice(broken, stop)) == first_pass[:stop]
        resumed.load_state_dict(json.loads(json.dumps(broken.state_dict())))
        resumed.set_epoch(0)
        assert marks(itertools.islice(resumed, limit and limit - stop)) == first_pass[stop:]
        assert marks(itertools.islice(resumed, limit)) == second_pass


@pytest.fixture
def store(out):
    return write_store(out, [30, 5, 80, 12, 44, 61, 9, 23])


@pytest.mark.parametrize(
    "make", [lambda s, **o: s.lanes(2, 9, **o), lambda s, **o: s.sequences(3).batches(16, **o)]
)
def test_each_pass_moves_on_to_the_next_epoch(store, make):
    sampler, jumped = make(store), make(store)
    passes = [marks(sampler) for _ in range(3)]
    assert passes[0] != passes[1] != passes[2]
    jumped.set_epoch(1)
    next(iter(jumped))
    assert marks(jumped) == passes[2]  # a pass that is abandoned counts as done
    sampler.set_epoch(0)
    assert marks(sampler) == passes[0]
    jumped.load_state_dict(sampler.state_dict())
    assert marks(pickle.loads(pickle.dumps(jumped))) == passes[1]


def test_a_state_from_another_store_or_other_options_is_refused(store, tmp_path):
    state = store.sequences(3).batches(4).state_dict()
    assert len(json.dumps(state)) < 400
    twin = write_store(tmp_path / "twin.zarr", [30, 5, 80, 12, 44, 61, 9, 23])
    for other, message in [
        (twin.sequences(3).batches(4), "another store"),
        (store.select(slice(4)).sequences(3).batches(4), "another store or subset"),
        (store.sequences(4).batches(4), "seq_len=3.* 4"),
        (store.sequences(3).batches(4, seed=1), "seed=0.* 1"),
        (store.sequences(3).batches(4, world_size=2), "world_size=1.* 2"),
        (store.lanes(4, 3), "sampler='batches'"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            other.load_state_dict(state)
    with pytest.raises(ArgumentError, match=r"load_state_dict.* state_dict\(\)"):
        store.lanes(4, 3).load_state_dict({"batch": 3})


def test_lanes_hold_different_episodes_and_waste_little(out):
    lengths = np.random.default_rng(0).lognormal(3, 1, 150).astype(int) + 1
    batches = list(write_store(out, lengths.tolist()).lanes(10, 8, ["episode_index"]))
    for batch in batches:
        for column, real in zip(batch["episode_index"].T, batch["mask"].T, strict=True):
            assert len(set(column[real])) == real.sum()
    assert np.mean([batch["mask"].mean() for batch in batches]) > 0.97


def test_endless_lanes_have_no_padding_even_with_few_episodes(store):
    assert all(
        batch["mask"].all() for batch in itertools.islice(store.lanes(20, 9, epochs=None), 100)
    )


def test_large_shuffled_batches_locate_every_sequence(out):
    lengths = np.random.default_rng(0).integers(1, 400, 300)
    with create_store(out) as writer:
        for number, length in enumerate(lengths):
            writer.add_episode({"observation/mark": 1000 * number + np.arange(length)})
    batches = open_store(out).sequences(5, stride=2).batches(512)
    expected = [
        1000 * n + start for n, length in enumerate(lengths) for start in range(0, length - 4, 2)
    ]
    assert sorted(row[0] for batch in marks(batches) for row in batch) == expected
