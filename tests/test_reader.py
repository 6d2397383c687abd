"""Tests of opening stores, and of their episodes, subsets, views, pickles and errors."""

import gc
import pickle
import shutil
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from helpers import WORDS, contents, episode, linux_only, posix_only, write_store
from numpy.testing import assert_array_equal

from replaytool import Goal, ReplayError, add_field, create_store, open_store, system
from replaytool.errors import ArgumentError, DamagedStoreError, UnknownNameError

pytestmark = pytest.mark.usefixtures("small_shards")


@pytest.fixture
def store(out):
    return write_store(out, [70, 3, 150, 40])


def test_a_store_describes_itself(store):
    assert (store.num_episodes, store.num_steps) == (4, 263)
    frame = store.fields["observation/frame"]
    assert (frame.shape, frame.dtype, frame.categories) == ((32, 32), np.uint8, None)
    assert store.fields["action"].categories == WORDS
    third = store.episodes["run/2"]
    assert (third.index, len(third), third.terminated, third.truncated) == (2, 150, True, False)
    assert third.total_reward == episode(2, 150)["reward"].sum()
    assert third.final_observation["observation/mark"] == 2150
    assert [each.id for each in store.episodes[-2:]] == ["run/2", "run/3"]
    assert third["is_last"].tolist() == [False] * 149 + [True]
    assert third["next_observation/mark"].tolist() == list(range(2001, 2151))


@posix_only("maps shards side by side")
def test_every_sequence_is_a_read_only_view_across_shards(store):
    whole = [each["observation/frame"] for each in store.episodes]
    assert len(list((store.path / "steps/observation/frame").glob("c.*"))) == 5
    for sample in store.sequences(40):
        number, start = divmod(int(sample["observation/mark"][0]), 1000)
        frames = sample["observation/frame"]
        assert np.shares_memory(frames, whole[number])
        assert_array_equal(
            frames, episode(number, len(whole[number]))["observation/frame"][start : start + 40]
        )
        assert not any(rows.flags.writeable for rows in sample.values())


def test_sequences_stay_views_in_a_store_larger_than_the_budget(store):
    sequences = open_store(store.path, max_resident_bytes=0).sequences(40)
    assert np.shares_memory(sequences[0]["observation/frame"], sequences[1]["observation/frame"])


def test_a_view_outlives_its_store_and_its_files(out):
    view = write_store(out, [200]).sequences(100)[50]["observation/frame"]
    gc.collect()
    write_store(out, [5], first=9, overwrite=True)
    shutil.rmtree(out)
    assert_array_equal(view, episode(0, 200)["observation/frame"][50:150])


def test_a_batch_is_never_overwritten_while_any_part_of_it_is_held(store):
    kept = []
    for number, batch in enumerate(store.sequences(30).batches(8)):
        assert all(rows.flags.writeable and rows.flags.c_contiguous for rows in batch.values())
        if number % 3 == 0:
            corner = batch["observation/frame"][2:4].T[:5]
            kept.append((corner if number % 2 else memoryview(corner), corner.copy()))
    assert len(kept) > 5
    for held, original in kept:
        assert_array_equal(held, original)


def test_threads_can_share_sequences(out):
    sequences = write_store(out, [300], compress=True).sequences(40)
    frames = episode(0, 300)["observation/frame"]

    def is_right(start):
        return (
            sequences.__getitems__([start] * 3)[2]["observation/frame"]
            == frames[start : start + 40]
        ).all()

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(is_right, list(range(len(sequences))) * 3))


def test_a_store_is_freed_without_the_cycle_collector(store):
    opened = open_store(store.path)
    next(iter(opened.sequences(5).batches(2)))
    snapshot = weakref.ref(opened._index.snapshot)
    del opened
    assert snapshot() is None


def test_where_mapping_fails_reads_are_positional(store, monkeypatch):
    map_files = system.map_files
    monkeypatch.setattr(system, "map_files", lambda _, *sizes: map_files([(9999, 1)], *sizes))
    unmapped = open_store(store.path)
    assert contents(unmapped) == contents(open_store(store.path, mmap=False))
    assert unmapped.episodes[0]["reward"].base is None


@pytest.mark.parametrize(
    ("selection", "expected"),
    [
        ([2, "run/0", -1], [2, 0, 3]),
        ("run/[13]", [1, 3]),
        ("run/2", [2]),
        (slice(None, None, -2), [3, 1]),
        (lambda each: len(each) > 50, [0, 2]),
        (np.array([False, True, False, True]), [1, 3]),
        (np.array([3]), [3]),
    ],
)
def test_select(store, selection, expected):
    subset = store.select(selection)
    assert contents(subset) == [contents(store)[number] for number in expected]
    assert contents(pickle.loads(pickle.dumps(subset))) == contents(subset)
    assert np.shares_memory(subset.episodes[0]["reward"], store.episodes[expected[0]]["reward"])


def test_splits_are_disjoint_and_compose(out):
    store = write_store(out, [2] * 40)
    first, second = store.select(slice(10, None)).split(0.9, seed=1)
    ids = [[each.id for each in part.episodes] for part in (first, second, first.split(0.5)[0])]
    assert (len(ids[0]), len(ids[1])) == (27, 3)
    assert sorted(ids[0] + ids[1]) == [f"run/{number}" for number in range(10, 40)]
    assert set(ids[2]) < set(ids[0])
    assert contents(store.split(0.9, seed=1)[1]) != contents(store.split(0.9, seed=2)[1])
    assert store.split(0.001)[0].num_episodes == 1


def test_pickles_are_small_whatever_the_store(out):
    with create_store(out) as writer:
        for _ in range(3000):
            writer.add_episode({"action": np.arange(3)})
    sequences = open_store(out).split(0.8)[0].select("episode_1*").sequences(2, pad=(1, 0))
    pickled = pickle.dumps(sequences)
    assert len(pickled) < 350 + len(str(out))
    assert len(pickle.loads(pickled)) == len(sequences)


def test_a_pickle_keeps_its_episodes_after_an_append_and_fails_after_an_overwrite(store):
    pickled = pickle.dumps(store.select(slice(-2, None)))
    write_store(store.path, [9], first=4, append=True)
    assert [each.id for each in pickle.loads(pickled).episodes] == ["run/2", "run/3"]
    write_store(store.path, [70, 3, 150, 40], overwrite=True)
    with pytest.raises(DamagedStoreError, match="out.zarr.*open_store"):
        pickle.loads(pickled)


@posix_only("replaces files that are open")
@pytest.mark.parametrize("mmap", [True, False])
def test_an_open_reader_never_mixes_two_stores(store, mmap):
    before = contents(store)
    untouched, doomed = open_store(store.path, mmap=mmap), open_store(store.path, mmap=mmap)
    write_store(store.path, [100], first=4, append=True)
    assert contents(untouched) == before
    write_store(store.path, [70, 3, 150, 40], first=5, overwrite=True)
    assert contents(untouched) == before
    with pytest.raises(DamagedStoreError, match="reward.*another store"):
        doomed.episodes[0]["reward"]


@pytest.mark.parametrize("stride", [2**62, 2**63 - 1, 10**30])
def test_an_enormous_stride_gives_each_episodes_first_sequence(store, stride):
    sequences = store.sequences(1, stride, ["episode_index", "step_index"])
    expected = [[number, 0] for number in range(4)]
    assert [np.concatenate(list(each.values())).tolist() for each in sequences] == expected
    [batch] = sequences.batches(4, shuffle=False)
    assert np.hstack(list(batch.values())).tolist() == expected


def test_mask_may_be_listed_in_fields_when_samples_have_one(store):
    fields = ["action", "mask"]
    assert list(store.sequences(3, fields=fields, pad=(1, 1))[0]) == fields
    assert list(next(iter(store.lanes(2, 3, fields)))) == ["action", "is_first", "mask"]


@pytest.mark.parametrize("change", [{"loads": [1]}, {"epoch": 7}, {"first_epoch": 1}])
def test_an_edited_state_is_refused(store, change):
    lanes = store.lanes(2, 3)
    with pytest.raises(ArgumentError, match="load_state_dict.*position"):
        lanes.load_state_dict(lanes.state_dict() | change)


def test_reprs_show_shapes(store):
    assert "observation/frame uint8[32, 32]" in repr(store)
    assert "observation/frame (50, 32, 32)" in repr(store.sequences(50))
    assert repr(store.episodes[0]) == "<Episode 'run/0': 70 steps, terminated>"


@pytest.mark.parametrize(
    ("call", "builtin", "message"),
    [
        (lambda s: s.sequences(0), ValueError, r"seq_len=0\b.* 1\b"),
        (lambda s: s.sequences(2.5), TypeError, r"seq_len.* 2\.5"),
        (lambda s: s.sequences(151), ValueError, r"seq_len=151\b.* 150\b"),
        (lambda s: s.sequences(10**12), ValueError, r"seq_len=10{12}\b.* 150\b"),
        (lambda s: s.sequences(5, fields=["mask"]), KeyError, "'mask'"),
        (lambda s: s.sequences(5, stride=0), ValueError, "stride=0"),
        (lambda s: s.sequences(5, fields=["rewards"]), KeyError, r"'rewards'.*'reward'\?"),
        (lambda s: s.sequences(5, fields=[]), ValueError, "fields.*empty"),
        (lambda s: s.sequences(5, pad=(5, 0)), ValueError, r"pad\[0\]=5\b.* 4\b"),
        (lambda s: s.sequences(5, pad=3), TypeError, r"pad.* 3\b.*\(before, after\)"),
        (lambda s: s.sequences(5, offsets={"acton": [0]}), KeyError, r"'acton'.*'action'\?"),
        (lambda s: s.sequences(5, offsets={"action": []}), ValueError, r"offsets\['action'\]"),
        (lambda s: s.sequences(5)[10**6], IndexError, r"sequence 1000000\b.* 247\b"),
        (lambda s: s.sequences(5).batches(4, rank=2, world_size=2), ValueError, r"rank=2\b.* 1\b"),
        (
            lambda s: s.sequences(5).batches(999, drop_last=True),
            ValueError,
            r"batch_size=999\b.* 248\b",
        ),
        (lambda s: s.sequences(150).batches(1, world_size=2), ValueError, "1 sequence .*size=2"),
        (lambda s: s.sequences(5).batches(4, epochs=0), ValueError, "epochs=0.*None"),
        (lambda s: len(s.sequences(5).batches(4, epochs=None)), TypeError, "epochs=None"),
        (lambda s: s.lanes(0, 5), ValueError, "batch_size=0"),
        (lambda s: s.lanes(1, 5, world_size=5), ValueError, "4 episodes.*world_size=5"),
        (lambda s: s.episodes[4], IndexError, r"episode 4\b.* 3\b"),
        (lambda s: s.episodes["rum/2"], KeyError, r"'rum/2'.*'run/2'\?"),
        (lambda s: s.episodes["walking"], KeyError, "'walking'.*'run/0', 'run/1'"),
        (lambda s: s.episodes[0]["rewrd"], KeyError, r"'rewrd'.*'reward'\?"),
        (lambda s: s.episodes[0]["xyz"], KeyError, "'xyz'.*'action', 'reward'"),
        (lambda s: s.episodes[0]["observation"], KeyError, "'observation/frame', 'observation/m"),
        (lambda s: s.episodes[0][3], TypeError, r'episode\["action"\]\[3\]'),
        (lambda s: s.fields["actions"], KeyError, r"'actions'.*'action'\?"),
        (lambda s: s.select([]), ValueError, "0 of 4 episodes"),
        (lambda s: s.select(slice("run/1", None)), ValueError, r"slice\('run/1', None, None\)"),
        (lambda s: s.episodes[::0], ValueError, r"slice\(None, None, 0\)"),
        (lambda s: s.select("walk*"), KeyError, r"'walk\*'.*'run/0'"),
        (lambda s: s.split(1), ValueError, r"fraction.* 1\b"),
        (lambda s: s.statistics("is_first"), KeyError, "'is_first'"),
        (lambda s: open_store(Path("s3://bucket/a.zarr")), ValueError, "lost a slash"),
        (lambda s: open_store(s.path / "nothing"), FileNotFoundError, "nothing"),
    ],
)
def test_bad_arguments_fail_at_the_call_and_name_a_valid_choice(store, call, builtin, message):
    with pytest.raises(ReplayError, match=message) as caught:
        call(store)
    assert isinstance(caught.value, builtin)


def test_an_episode_selected_twice_stays_on_one_side_of_a_split(store):
    for seed in range(10):
        sides = store.select([0, 0, 1, 1, 2, 2, 3]).split(0.5, seed)
        first, second = ([each.id for each in side.episodes] for side in sides)
        assert len(set(first)) == len(set(second)) == 2 == 4 - len(set(first) - set(second))
        assert len(first + second) == 7
    with pytest.raises(ArgumentError, match="1 distinct episode"):
        store.select([1, 1]).split(0.5)


def test_a_mask_of_another_length_is_refused(store):
    with pytest.raises(ArgumentError, match="mask.* 3 .* 4 episodes"):
        store.select(np.array([True, False, True]))


@pytest.mark.parametrize("budget", [0, 2**30])
def test_shards_that_are_not_whole_pages_give_views_within_each(out, budget):
    frames = np.random.default_rng(0).integers(256, size=(100, 33, 61), dtype=np.uint8)
    with create_store(out) as writer:
        writer.add_episode({"observation": frames, "action": np.arange(100)})
    sequences = open_store(out, budget).sequences(5)
    for start, sample in enumerate(sequences):
        assert_array_equal(sample["observation"], frames[start : start + 5])
        is_view = np.shares_memory(sample["observation"], sequences[start]["observation"])
        assert is_view == (start // 32 == (start + 4) // 32)
    for batch in sequences.batches(7):
        assert_array_equal(batch["observation"], frames[batch["action"]])


@linux_only
def test_open_stores_leave_mappings_for_the_rest_of_the_program(store, monkeypatch):
    expected = contents(open_store(store.path, mmap=False))
    gc.collect()
    monkeypatch.setattr(system, "max_mappings", lambda: 40)
    held = [open_store(store.path) for _ in range(20)]
    assert all(contents(each) == expected for each in held)
    assert 10 < Path("/proc/self/maps").read_text().count(str(store.path)) <= 30
    del held
    assert open_store(store.path).episodes[0]["reward"].base is not None


WAYS_TO_ASK_FOR_A_FIELD = {
    "sequences": lambda store, name: store.sequences(2, fields=["action", name]),
    "offsets": lambda store, name: store.sequences(2, offsets={name: [0]}),
    "transitions": lambda store, name: store.transitions(name),
    "lanes": lambda store, name: store.lanes(1, 2, name),
    "array": lambda store, name: store.array(name),
    "episode": lambda store, name: store.episodes[0][name],
}


def store_with(path, *names):
    """Return a store of one terminated episode, with actions and these other fields."""
    with create_store(path) as writer:
        writer.add_episode({name: np.ones(3) for name in ("action", *names)}, terminated=True)
    return open_store(path)


@pytest.mark.parametrize("way", WAYS_TO_ASK_FOR_A_FIELD)
@pytest.mark.parametrize(
    ("stored", "name", "facts"),
    [
        (
            ["reward/speed", "reward/fuel"],
            "return_to_go",
            "'reward/fuel', 'reward/speed'.*add_field",
        ),
        (["observation"], "return_to_go", "'reward'.*--map reward="),
        (["reward"], "next_observation", "'observation'.*--map observation="),
        (["reward"], "next_observation/image", "'observation'.*--map observation="),
    ],
)
def test_a_field_that_cannot_be_computed_names_what_the_store_lacks(out, way, stored, name, facts):
    store = store_with(out, *stored)
    with pytest.raises(UnknownNameError, match=f"'{name}'.*{facts}") as caught:
        WAYS_TO_ASK_FOR_A_FIELD[way](store, name)
    assert "truncated" not in str(caught.value)


@pytest.mark.parametrize(
    ("stored", "added", "expected"),
    [(["reward/speed", "reward/fuel"], "return_to_go", [1, 1, 1]), ([], "reward", [3, 2, 1])],
)
def test_adding_the_suggested_field_makes_return_to_go_readable(out, stored, added, expected):
    store_with(out, *stored)
    add_field(out, added, lambda episode: episode["action"])
    for ask in WAYS_TO_ASK_FOR_A_FIELD.values():
        ask(open_store(out), "return_to_go")
    assert open_store(out).array("return_to_go").tolist() == expected


def test_goals_need_a_stored_observation(out):
    with pytest.raises(UnknownNameError, match="goal.*'observation'.*--map observation="):
        store_with(out, "reward").transitions().batches(2, goals={"goal": Goal()})


@pytest.mark.parametrize("way", ["sequences", "offsets", "lanes"])
def test_unknown_next_observations_are_not_blamed_on_lengths_or_ranks(out, way):
    with create_store(out) as writer:
        writer.add_episode(episode(0, 1, final=False))
    with pytest.raises(ArgumentError, match="next_observation") as caught:
        WAYS_TO_ASK_FOR_A_FIELD[way](open_store(out), "next_observation")
    assert "seq_len" not in str(caught.value) and "world_size" not in str(caught.value)
