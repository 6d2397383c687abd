"""`shuffle_bytes`: every sample once, few files at a time, and an order that never changes."""

import itertools
import pickle
import zlib

import numpy as np
import pytest
from helpers import write_store
from hypothesis import given, settings
from hypothesis import strategies as st

from replaytool import ReplayError, mix
from replaytool.layout import arrays

FRAME, MARK = "observation/frame", "observation/mark"
SHARD_ROWS, SHARD_BYTES = 16, 16 << 10


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """Well over a hundred shards of frames, and 2 of marks."""
    lengths = [1 + number**2 * 37 % 129 for number in range(50)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(arrays, "CHUNK_BYTES", 4096)
        patch.setattr(arrays, "SHARD_BYTES", SHARD_BYTES)
        return write_store(tmp_path_factory.mktemp("shuffle") / "store.zarr", lengths)


def samples_of(batches):
    return [row.tobytes() for batch in batches for row in batch[MARK]]


DATASETS = [
    lambda store: store.sequences(1, fields="observation"),
    lambda store: store.sequences(5, stride=3, fields="observation"),
    lambda store: store.sequences(40, fields="observation", pad=(7, 39)),
    lambda store: store.sequences(2, stride=50, fields=MARK, offsets={FRAME: [-20, 3]}),
    lambda store: store.sequences(3, fields=MARK),
    lambda store: store.transitions(["observation", "next_observation"], n_step=3, stack=4),
]


@settings(max_examples=60)
@given(
    st.sampled_from(DATASETS),
    st.lists(st.integers(0, 49), min_size=4, max_size=12) | st.just(slice(None)),
    st.sampled_from([1, 50_000, 300_000, 10**12]),
    st.integers(1, 4),
    st.integers(0, 9),
)
def test_every_sample_comes_once(store, make, chosen, window, ranks, seed):
    dataset = make(store.select(chosen if isinstance(chosen, slice) else [*chosen, 7]))
    ranks = next(count for count in range(ranks, 0, -1) if len(dataset) % count == 0)
    found = [
        samples_of(dataset.batches(64, seed=seed, rank=n, world_size=ranks, shuffle_bytes=window))
        for n in range(ranks)
    ]
    assert len(set(map(len, found))) == 1
    assert sorted(itertools.chain(*found)) == sorted(samples_of(dataset.batches(500, False)))


@pytest.mark.parametrize("length", [1, 6])
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_small_cache_fetches_each_shard_about_once(store, length, ranks):
    """The cache here is a plain model, which holds as much as one window."""
    dataset = store.sequences(length, fields=[FRAME, "row_index"])
    fetches, mixed_shards, by_rank = 0, [], []
    for rank in range(ranks):
        cache = {}
        by_rank.append(set())
        for batch in dataset.batches(
            8, rank=rank, world_size=ranks, shuffle_bytes=10 * SHARD_BYTES
        ):
            shards = np.unique(batch["row_index"] // SHARD_ROWS).tolist()
            mixed_shards.append(len(shards))
            by_rank[-1].update(shards)
            for shard in shards:
                fetches += cache.pop(shard, True)
                cache[shard] = False
            cache = dict(list(cache.items())[-20:])
    total = -(-store.num_steps // SHARD_ROWS)
    assert fetches <= 1.15 * total and np.mean(mixed_shards) > 3
    assert sum(map(len, by_rank)) <= 1.1 * total


def test_epochs_differ_and_resume_exactly(store):
    def make():
        return store.sequences(4).batches(32, epochs=2, shuffle_bytes=1e5)

    whole, batches = samples_of(make()), make()
    assert whole[: len(whole) // 2] != whole[len(whole) // 2 :]
    seen = samples_of(itertools.islice(batches, 70))
    resumed = make()
    resumed.load_state_dict(batches.state_dict())
    assert seen + samples_of(resumed) == whole
    assert samples_of(pickle.loads(pickle.dumps(make()))) == whole
    with pytest.raises(ReplayError, match="shuffle_bytes"):
        store.sequences(4).batches(32, epochs=2).load_state_dict(batches.state_dict())


def test_each_source_of_a_mix_is_covered_before_it_repeats(store):
    sources = [store.select(slice(0, 6)).sequences(2), store.select(slice(6, 50)).sequences(2)]
    seen = []
    for rank in range(2):
        batches = mix(sources).batches(2, rank=rank, world_size=2, shuffle_bytes=2e5)
        copy = pickle.loads(pickle.dumps(batches))
        seen.append([batch[MARK][0].tobytes() for batch in itertools.islice(copy, len(sources[0]))])
    assert sorted(itertools.chain(*seen)) == sorted(2 * samples_of(sources[0].batches(99)))


def test_the_order_never_changes(store):
    def checksum(batches):
        return zlib.crc32(b"".join(samples_of(itertools.islice(batches, 50))))

    options = {"seed": 3, "rank": 1, "world_size": 3, "shuffle_bytes": 200_000}
    found = [checksum(make(store).batches(16, **options)) for make in DATASETS]
    found.append(checksum(mix([store.transitions()] * 2).batches(16, **options)))
    assert found == [
        1379050463,
        2661407861,
        4057688459,
        2584759451,
        4193504084,
        1558937892,
        1770014220,
    ]


@pytest.mark.parametrize(
    "options",
    [{"shuffle": False}, {"weights": np.ones(50)}, {"shuffle_bytes": 0}, {"shuffle_bytes": "1G"}],
)
def test_options_that_cannot_work_are_refused(store, options):
    with pytest.raises(ReplayError, match="shuffle_bytes"):
        store.sequences(2).batches(4, **{"shuffle_bytes": 10**6} | options)
