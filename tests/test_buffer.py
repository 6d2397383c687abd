"""Tests of `ReplayBuffer`. Many compare its samples with a plain list of the added steps."""

import errno
import gc
import itertools
import json
import os
import pickle
import shutil
import tempfile
import tracemalloc
from contextlib import contextmanager

import faults
import numpy as np
import probes
import pytest
from helpers import ROOT, files_of, lengths, posix_only, python, tries
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal, assert_equal

from replaytool import (
    Goal,
    ReplayBuffer,
    ReplayError,
    ReplayWarning,
    create_store,
    open_store,
    system,
)
from replaytool.buffer import ring
from replaytool.buffer.memory import ring_of
from replaytool.errors import (
    ArgumentError,
    ArgumentTypeError,
    DamagedStoreError,
    DiskError,
    ExistsError,
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "buffer"


@pytest.fixture
def small_segments(monkeypatch):
    monkeypatch.setattr(ring, "LEAST_SEGMENT_ROWS", 4)


@contextmanager
def warns(code, match):
    """Expect exactly one ReplayWarning, with this code and a text that matches."""
    with pytest.warns(ReplayWarning, match=match) as caught:
        yield
    assert [warning.message.code for warning in caught] == [code]


def play(seed, envs=1, oddities=0.1):
    """Yield steps whose stacks mostly shift by one, with endings, unflagged resets and jumps."""
    random = np.random.default_rng(seed)

    def frames(count):
        return random.integers(256, size=(count, 12, 12), dtype=np.uint8)

    def observation(stack):
        if random.random() < 0.5:  # as Stable-Baselines3 has it in memory
            stack = np.ascontiguousarray(stack.transpose(1, 2, 0)).transpose(2, 0, 1)
        return {"stack": stack, "state": {"x": np.float32([random.normal(), -0.0, np.nan])}}

    seen = {}
    while True:
        env = int(random.integers(envs))
        if env not in seen or random.random() < oddities:
            seen[env] = observation(frames(1).repeat(4, 0))
        is_shift = random.random() >= oddities
        following = observation(np.r_[seen[env]["stack"][1:], frames(1)] if is_shift else frames(4))
        ending = (random.random(2) < oddities).tolist()
        yield seen[env], random.integers(9, size=2), random.normal(), following, *ending, env
        seen[env] = following
        if any(ending):
            del seen[env]


def expected(steps, row, n_step, gamma):
    window, later = [steps[row]], (step for step in steps[row + 1 :] if step[6] == steps[row][6])
    for step in itertools.islice(later, n_step - 1):
        if any(window[-1][4:6]) or step[0] is not window[-1][3]:
            break
        window.append(step)
    (seen, action, *_), (*_, following, terminated, truncated, _) = window[0], window[-1]
    return {
        "observation/stack": seen["stack"],
        "observation/state/x": seen["state"]["x"],
        "action": action,
        # In order: `sum` compensates for rounding from Python 3.12 on.
        "reward": np.cumsum([gamma**k * step[2] for k, step in enumerate(window)])[-1],
        "next_observation/stack": following["stack"],
        "next_observation/state/x": following["state"]["x"],
        "terminated": terminated,
        "truncated": truncated,
        "discount": 0.0 if terminated else gamma ** len(window),
    }


def check(buffer, steps, n_step=1, gamma=0.5):
    """Check that every row the buffer should hold is sampled bit for bit, and no other row."""
    batch = buffer.sample(20 * len(buffer), n_step, gamma)
    rows, places = np.unique(batch["row_index"], return_index=True)
    assert rows.tolist() == list(range(len(steps)))[-buffer.capacity :]
    for row, place in zip(rows, places, strict=True):
        for name, value in expected(steps, row, n_step, gamma).items():
            assert batch[name][place].tobytes() == np.asarray(value).tobytes(), (name, row)


@settings(max_examples=tries(40))
@given(
    st.integers(0, 99),
    st.integers(1, 30),
    st.integers(1, 12),
    st.integers(1, 4),
    st.sampled_from([1, 4, None]),
)
def test_whatever_is_added_comes_back(tmp_path_factory, seed, capacity, envs, n_step, stack):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ring, "LEAST_SEGMENT_ROWS", 4)
        path, steps = tmp_path_factory.mktemp("buffer"), []
        with ReplayBuffer(path, capacity, stack) as buffer:
            for step in itertools.islice(play(seed, envs), 90):
                buffer.add(*step)
                steps.append(step)
                if len(steps) in (1, 17, 90):
                    check(buffer, steps, n_step)
        check(ReplayBuffer(path, capacity), steps, n_step)


def filled(path, count, capacity=1000, **options):
    buffer, steps = (
        ReplayBuffer(path, capacity, 4, **options),
        list(itertools.islice(play(0), count)),
    )
    for step in steps:
        buffer.add(*step)
    return buffer, steps


def test_a_store_converted_from_a_buffer_has_the_same_transitions(path, converted):
    buffer, _ = filled(path, 300, capacity=250)
    buffer.checkpoint()
    store = converted(path)
    assert store.conversions[0]["sources"][0]["format"] == "buffer" and store.num_steps == 250
    batch = buffer.sample(500, n_step=3, gamma=0.9)
    found = store.transitions(n_step=3, gamma=0.9).take(batch["row_index"] - 50)
    batch["truncated"] &= ~batch["terminated"]
    assert list(batch) == [*found, "row_index", "weight"]
    assert_equal({name: batch[name] for name in found}, found)


def test_each_frame_is_kept_once_and_the_disk_levels_off(path, small_segments):
    buffer, sizes = ReplayBuffer(path, 320, stack=4), []
    for lap in range(4):
        for step in itertools.islice(play(lap, envs=3, oddities=0), 320):
            buffer.add(*step)
        sizes.append(sum(each.stat().st_size for each in path.glob("*.frames")))
    assert max(sizes) < 1.3 * 320 * (12 * 12 + 12) and len(list(path.iterdir())) < 70
    assert probes.children() == []


def test_priorities(path):
    buffer, _ = filled(path, 70, capacity=40, alpha=0.5)
    priorities = np.arange(70.0) % 5
    buffer.update_priorities(np.arange(70), np.r_[np.full(30, 1e9), priorities[30:]])
    buffer.close()
    for each in (buffer, ReplayBuffer(path, 40, alpha=0.5, seed=1)):
        batch = each.sample(40_000, beta=0.7)
        chances = np.sqrt(priorities) * (np.arange(70) >= 30)
        assert_allclose(
            np.bincount(batch["row_index"], minlength=70) / 40_000,
            chances / chances.sum(),
            rtol=0.15,
        )
        assert_allclose(batch["weight"], np.sqrt(priorities[batch["row_index"]]) ** -0.7, rtol=1e-6)
    buffer.update_priorities(np.arange(30, 70), np.r_[np.zeros(39), 1e-3])
    buffer.add(*next(play(5)))
    assert set(buffer.sample(99)["row_index"]) == {69, 70}


def test_opening_neither_wipes_nor_locks_and_a_second_writer_is_refused(path):
    first, steps = filled(path, 20)
    first.checkpoint()
    before, second = files_of(path), ReplayBuffer(path, resume=True)
    assert len(second) == 20 and files_of(path) == before
    with pytest.raises(ReplayError, match="another writer"):
        second.add(*steps[0])
    first.add(*steps[0])
    del first
    gc.collect()
    second.add(*steps[1])
    assert len(second) == 22


def test_a_killed_writer_leaves_its_last_checkpoint(path):
    code = """
        import itertools, os, sys
        from replaytool import ReplayBuffer
        from test_buffer import play

        buffer = ReplayBuffer(sys.argv[1], 1000, stack=4)
        for step in itertools.islice(play(0), 600):
            buffer.add(*step)
        os._exit(0)
    """
    python(code, path)
    check(ReplayBuffer(path, 1000), list(itertools.islice(play(0), 512)))


@pytest.mark.parametrize("carries_on", [False, True])
@pytest.mark.slow
def test_failing_each_write_sync_and_rename(tmp_path, small_segments, monkeypatch, carries_on):
    steps = list(itertools.islice(play(3, envs=2), 22))
    for failing in itertools.count():
        calls, path, done, durable = itertools.count(), tmp_path / str(failing), 0, 0
        buffer = ReplayBuffer(path, 6, stack=4, alpha=1)
        with monkeypatch.context() as patch:
            for module, name in faults.STEPS:
                real = getattr(module, name)

                def call(*arguments, real=real, calls=calls, failing=failing):
                    if next(calls) < failing:
                        return real(*arguments)
                    if len(arguments) == 3:  # half of it is written
                        real(arguments[0], arguments[1][: len(arguments[1]) // 2], arguments[2])
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

                patch.setattr(module, name, call)
            try:
                for step in steps:
                    buffer.add(*step)
                    if (done := done + 1) % 5 == 0:
                        buffer.checkpoint()
                        durable = done
            except ReplayError as error:
                assert isinstance(error, DiskError) and os.strerror(errno.ENOSPC) in str(error)
        if not carries_on:  # the folder as a kill would have left it
            buffer = ReplayBuffer(
                shutil.copytree(path, tmp_path / f"killed{failing}"), 6, stack=4, resume=True
            )
            assert durable <= ring_of(buffer).stop <= done
        for step in steps[ring_of(buffer).stop :]:
            buffer.add(*step)
        buffer.close()
        check(ReplayBuffer(buffer.path, 6), steps)
        if done == len(steps):
            break
    assert failing > 70


def test_a_checkpoint_writes_only_what_is_new(path, monkeypatch):
    buffer, steps = filled(path, 900, alpha=1)
    buffer.checkpoint()
    written, pwrite = [], system.pwrite
    monkeypatch.setattr(system, "pwrite", lambda *a: written.append(len(a[1])) or pwrite(*a))
    buffer.checkpoint()
    assert written == []
    buffer.add(*steps[0])
    buffer.update_priorities([3], [2])
    buffer.checkpoint()
    assert 0 < sum(written) < 3000


@pytest.mark.parametrize("protocol", [2, 5])
def test_a_pickle_holds_the_steps_and_replaces_nothing(path, small_segments, protocol):
    buffer, steps = filled(path, 30, capacity=10)
    pickled = pickle.dumps(buffer, protocol)
    assert_equal(pickle.loads(pickled).sample(5), buffer.sample(5))
    for step in steps:
        buffer.add(*step)
    buffer.close()
    with warns("buffer-restored-elsewhere", "buffer.restored1"):
        check(pickle.loads(pickled), steps)
    check(ReplayBuffer(path, 10), steps * 2)
    del buffer
    shutil.rmtree(path)
    restored = pickle.loads(pickled)
    check(restored, steps)
    assert restored.path == path


@pytest.mark.parametrize("name", ["0.steps", "0.states", "0.frames", "buffer.json"])
@pytest.mark.parametrize("change", ["flip", "cut"])
def test_damage_names_its_file_and_gives_advice_for_a_buffer(path, name, change):
    filled(path, 9)[0].close()
    data = bytearray((path / name).read_bytes())
    middle = len(data) // 2
    if change == "flip":
        data[middle] ^= 1
    else:
        del data[middle:]
    (path / name).write_bytes(data)
    with pytest.raises(DamagedStoreError, match=name) as caught:
        ReplayBuffer(path).sample(200)
    assert "buffer" in caught.value.remedy and "convert" not in caught.value.remedy


def test_a_missing_file_gives_advice_for_a_buffer(path):
    filled(path, 9)[0].close()
    (path / "0.states").unlink()
    with pytest.raises(DamagedStoreError, match="0.states.*missing") as caught:
        ReplayBuffer(path)
    assert "buffer" in caught.value.remedy and "convert" not in caught.value.remedy


@pytest.mark.parametrize(
    ("call", "error", "facts"),
    [
        (lambda b: b.add([1, 2], 0.5, 0, [1, 2]), ArgumentError, "'action'.*float64.*int64"),
        (
            lambda b: b.add([1, 2], 0, 0, [1, 2, 3]),
            ArgumentError,
            r"'next_observation'.*\(3,\).*\(2,\)",
        ),
        (
            lambda b: b.add({"x": 1}, 0, 0, {"x": 1}),
            ArgumentError,
            "'observation'.*'observation/x'",
        ),
        (lambda b: b.add([1, 2], 0, 0, [1, 2], [True, False]), ArgumentTypeError, "^terminated"),
        (lambda b: b.update_priorities([7], [1]), ArgumentError, "row_index.* 7"),
        (lambda b: b.update_priorities([0], [np.nan]), ArgumentError, "priorities.*nan"),
        (lambda b: b.update_priorities([0], [1e308]), ArgumentError, "priorities.*limit"),
        (lambda b: b.update_priorities([0], [-2]), ArgumentError, "priorities.*-2"),
        (lambda b: b.update_priorities([0], [1, 1]), ArgumentError, "row_index.*1.*priorities.*2"),
        (lambda b: ReplayBuffer(b.path.with_name("new")).sample(1), ArgumentError, "new: .*empty"),
        (lambda b: ReplayBuffer(b.path.parent), ExistsError, "not a replay buffer"),
    ],
)
def test_a_refused_call_changes_nothing(path, call, error, facts):
    buffer = ReplayBuffer(path)
    buffer.add([0, 1], 1, 1, [1, 2])
    with pytest.raises(error, match=facts):
        call(buffer)
    buffer.add([1, 2], True, 0.5, [2, 3])
    assert set(buffer.sample(50, n_step=2, gamma=1)["reward"]) == {1.5, 0.5}


def test_a_buffer_of_version_1_opens_and_a_newer_one_is_refused(path, converted):
    shutil.copytree(ROOT / "tests/stores/buffer_v1", path)
    batch = ReplayBuffer(path, 4, alpha=1).sample(20, n_step=2, gamma=0.5)
    assert set(batch["row_index"]) == {3} and batch["reward"][0] == 3 + 0.5 * 4
    assert_array_equal(batch["next_observation"][0, :, 0, 0], [5, 6])
    assert lengths(open_store(converted(path).path)) == [4]
    saved = json.loads((path / "buffer.json").read_bytes())
    (path / "buffer.json").write_text(json.dumps(saved | {"replaytool_buffer": 3}))
    with pytest.raises(ReplayError, match="Upgrade replaytool"):
        ReplayBuffer(path)


def add_numbers(buffer, values):
    for value in values:
        buffer.add(float(value), 0, 0.0, value + 1.0)
    return buffer


def observations_in(buffer):
    return sorted(set(buffer.sample(500)["observation"].tolist()))


def test_clearing_forgets_what_an_earlier_buffer_had_not_checkpointed(path):
    earlier, later = ReplayBuffer(path, 9), ReplayBuffer(path, 9)
    add_numbers(earlier, range(3))
    assert observations_in(ReplayBuffer(path)) == [0, 1, 2]
    with pytest.raises(ReplayError, match="in this program"):
        later.clear()
    del earlier
    later.clear()
    assert observations_in(add_numbers(later, [7])) == [7]


@pytest.mark.parametrize("saved", [0, 3])
def test_a_loaded_pickle_excludes_the_steps_added_after_it(path, saved):
    buffer = add_numbers(ReplayBuffer(path, 9), range(saved))
    data = pickle.dumps(buffer)
    add_numbers(buffer, [5, 6])
    with warns("buffer-restored-elsewhere", "restored1"):
        buffer = pickle.loads(data)
    assert observations_in(add_numbers(buffer, [8])) == [*range(saved), 8]


def test_a_pickle_restores_a_buffer_whose_folder_is_damaged(path):
    with add_numbers(ReplayBuffer(path, 9), range(3)) as buffer:
        data = pickle.dumps(buffer)
    del buffer
    (path / "0.steps").unlink()
    with warns("buffer-restored-elsewhere", "restored1"):
        assert observations_in(pickle.loads(data)) == [0, 1, 2]


def test_priorities_are_kept_by_a_buffer_that_added_nothing(path):
    add_numbers(ReplayBuffer(path, 9, alpha=1), range(3)).close()
    with ReplayBuffer(path, alpha=1) as buffer:
        buffer.update_priorities([], [])
        buffer.update_priorities([0, 1, 2], [0, 5, 0])
    assert observations_in(ReplayBuffer(path, alpha=1)) == [1]
    with warns("buffer-priorities-ignored", "alpha=0"):
        ReplayBuffer(path).update_priorities([0], [1])


def test_a_folder_keeps_its_capacity_and_a_smaller_one_gives_a_warning(path):
    add_numbers(ReplayBuffer(path, 9), range(5)).close()
    assert ReplayBuffer(path).capacity == 9
    with warns("buffer-capacity-reduced", "3 steps .*capacity=2"):
        assert observations_in(ReplayBuffer(path, 2)) == [3, 4]


def test_an_empty_observation_and_an_integer_that_would_be_rounded_are_refused(path):
    with pytest.raises(ArgumentError, match="observation is empty"):
        ReplayBuffer(path).add({}, 0, 0.0, {})
    with pytest.raises(ArgumentError, match="'observation'.*int64.*float64"):
        add_numbers(ReplayBuffer(path, 9), [0]).add(2**53 + 1, 0, 0.0, 0.0)


@posix_only("removes open files, and limits their size")
@pytest.mark.parametrize(
    ("mishap", "warnings"),
    [("shutil.rmtree('buffer')", 0), ("resource.setrlimit(resource.RLIMIT_FSIZE, (1, 1))", 1)],
)
def test_a_last_checkpoint_that_fails_at_exit_prints_no_traceback(tmp_path, mishap, warnings):
    code = f"""
        import os, resource, shutil, warnings, replaytool

        warnings.simplefilter("default")
        os.dup2(1, 2)
        buffer = replaytool.ReplayBuffer("buffer", 9)
        buffer.add(0.0, 0, 0.0, 1.0)
        buffer.checkpoint()
        buffer.add(1.0, 0, 0.0, 2.0)
        {mishap}
        """
    printed = python(code, cwd=tmp_path)
    assert "Traceback" not in printed and printed.count("ReplayWarning:") == warnings


def test_resume_says_what_becomes_of_the_steps_in_a_folder(path):
    add_numbers(ReplayBuffer(path), range(3)).close()
    with warns("buffer-resumed", "3 steps"):
        add_numbers(ReplayBuffer(path), [3, 4]).close()
    add_numbers(ReplayBuffer(path, resume=True), [5]).close()
    with ReplayBuffer(path, resume=False) as fresh:
        with pytest.raises(ArgumentError):
            fresh.add("text", 0, 0.0, "text")
        assert (len(fresh), len(ReplayBuffer(path))) == (0, 6)
        fresh.add([1, 2], 0, 0.0, [3, 4])
    assert ReplayBuffer(path).sample(9)["observation"].tolist() == [[1, 2]] * 9


def test_resume_false_deletes_nothing_but_a_buffer(tmp_path):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(ExistsError):
        ReplayBuffer(tmp_path, resume=False)
    (tmp_path / "buffer.json").write_text("{}")
    with pytest.raises(ReplayError, match="buffer.json"):
        add_numbers(ReplayBuffer(tmp_path, resume=False), [1])
    assert (tmp_path / "buffer.json").exists()


def test_a_buffer_without_a_path_is_removed_and_its_pickle_gets_another_folder():
    with add_numbers(ReplayBuffer(), range(3)) as buffer:
        copy = pickle.loads(pickle.dumps(buffer))
        assert buffer.path.is_dir() and copy.path != buffer.path
    assert not buffer.path.exists() and len(buffer) == 0
    assert observations_in(add_numbers(copy, [3])) == [0, 1, 2, 3]
    folder = copy.path
    del copy
    assert not folder.exists()


@posix_only("has Linux's table of mounts")
def test_a_temporary_folder_is_not_put_in_memory(tmp_path, monkeypatch):
    (ram := tmp_path.resolve() / "ram").mkdir()
    (tmp_path / "self").mkdir()
    (tmp_path / "self/mounts").write_text(f"/dev/sda / ext4 rw 0 0\ntmpfs {ram} tmpfs rw 0 0\n")
    monkeypatch.setattr(system, "_PROC", tmp_path)
    for parent, is_used in ((ram, False), (tmp_path.resolve(), True)):
        monkeypatch.setattr(tempfile, "tempdir", str(parent))
        with ReplayBuffer() as buffer:
            assert (buffer.path.parent == parent) == is_used


@pytest.mark.parametrize("terminated", [False, True])
def test_memory_does_not_grow_with_the_ids_of_environments(path, small_segments, terminated):
    buffer, frame = ReplayBuffer(path, 64), np.zeros(4000, np.uint8)
    tracemalloc.start()
    try:
        sizes = []
        for env in range(768):
            buffer.add(frame, 0, 0.0, frame + 1, terminated, env=env)
            if env % 256 == 255:
                gc.collect()
                sizes.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert sizes[2] - sizes[1] < 10_000


def test_many_small_arrays_and_large_extras_stay_on_disk(path, converted):
    observation = {f"sensor{number}": np.float32([number]) for number in range(200)}
    with ReplayBuffer(path) as buffer:
        buffer.add(observation, 0, 0.0, observation, extras={"hidden": np.arange(512.0)})
        layout = ring_of(buffer).layout
        assert layout.state.itemsize + layout.step.itemsize < 100
    episode = converted(path).episodes[0]
    assert episode["observation/sensor7"].tolist() == [[7]]
    assert_array_equal(episode["info/hidden"], [np.arange(512.0)])


def test_the_folder_does_not_grow_with_priority_updates(path):
    with add_numbers(ReplayBuffer(path, 300, alpha=1), range(300)) as buffer:
        for chosen in range(20):
            buffer.update_priorities(np.arange(300), (np.arange(300) == chosen) * 1.0)
            buffer.checkpoint()
            assert sum(each.stat().st_size for each in path.glob("*.priorities")) <= 3 * 300 * 16
            assert observations_in(ReplayBuffer(path, alpha=1)) == [chosen]
    assert json.loads((path / "buffer.json").read_bytes())["replaytool_buffer"] == 1


def test_a_buffer_of_version_2_opens_and_takes_steps(path):
    shutil.copytree(ROOT / "tests/stores/buffer_v2", path)
    with ReplayBuffer(path, resume=True) as buffer:
        batch = buffer.sample_sequences(1, 3)
        assert batch["next_observation/b"][0, :, -1].tolist() == [-1, -2, -3]
        assert batch["info/hidden"][0, :, 0].tolist() == [0, 10, 20]
        observation = {"a": np.ones(40), "b": np.ones(40)}
        buffer.add(observation, 0, 0.0, observation, extras={"hidden": np.ones(64)})
    assert len(ReplayBuffer(path)) == 4


def test_sequence_starts_are_uniform_even_where_few_fit(path):
    buffer = ReplayBuffer(path)
    ends = np.arange(20_000) >= 12
    values = np.arange(20_000.0)
    buffer.add_batch(
        values, values, values, values + 1, ends, np.zeros(20_000), np.zeros(20_000, int)
    )
    starts = np.concatenate([buffer.sample_sequences(8, 10)["row_index"][:, 0] for _ in range(100)])
    assert_allclose(np.bincount(starts) / 800, [0.25] * 4, atol=0.06)


@pytest.mark.parametrize("discount", [None, 0.7])
def test_goals_are_drawn_as_a_store_draws_them(path, converted, discount):
    add_numbers(ReplayBuffer(path), range(12)).close()
    goals = {"goal": Goal(current=0.2, random=0.1, discount=discount)}
    ours = ReplayBuffer(path).sample(24_000, goals=goals)["steps_to/goal"]
    batches = converted(path).transitions().batches(12, goals=goals, epochs=500)
    theirs = np.concatenate([batch["steps_to/goal"] for batch in batches])
    shares = [np.bincount(steps + 1, minlength=13) / len(steps) for steps in (ours, theirs)]
    assert_allclose(*shares, atol=0.025)


def test_add_episodes_gives_the_stores_transitions(path, out):
    with create_store(out) as writer:
        for length, terminated in ((5, True), (4, False), (3, False)):
            rows = np.arange(length, dtype=np.float32)
            fields = {"observation": rows * 0, "action": rows, "reward": rows, "info/cost": rows}
            writer.add_episode(fields, terminated=terminated)
    store, buffer = open_store(out), ReplayBuffer(path, 40)
    assert buffer.add_episodes(store, extras=["cost"]) == len(buffer) == 5 + 3 + 2
    batch = buffer.sample(200)
    assert_equal(batch["info/cost"], batch["action"])
    for name, values in store.transitions().take(batch["row_index"]).items():
        assert_allclose(batch[name], values, err_msg=name)
    # The observations are all equal, and yet the episodes stay apart.
    assert set(buffer.sample_sequences(50, 4)["row_index"][:, 0]) == {0, 1}
    buffer.add(0.0, 0.0, 0.1, 0.0, extras={"cost": 1})
    assert buffer.add_episodes(store) == 10
    with pytest.raises(ArgumentError, match="lacks 'info/other'"):
        other = ReplayBuffer()
        other.add(0.0, 0.0, 0.0, 0.0, extras={"other": 1})
        other.add_episodes(store)


@pytest.mark.parametrize(
    ("changes", "facts"),
    [
        ({"actions": np.zeros(7)}, r"'action'.*\(7,\).*8 steps"),
        ({"next_observations": np.zeros((8, 3))}, "'next_observation'"),
        ({"truncated": False}, "truncated"),
        ({"envs": np.arange(8) - 1}, "envs=-1"),
        ({"envs": np.zeros(8)}, "envs.*integer"),
        ({"extras": {"log_prob": np.zeros(8)}}, "info/log_prob"),
        ({"extras": [1]}, "extras must be a dict"),
    ],
)
def test_a_refused_batch_adds_nothing(path, changes, facts):
    names = ("observations", "actions", "rewards", "next_observations", "terminated", "truncated")
    buffer, arguments = ReplayBuffer(path), dict.fromkeys(names, np.zeros(8))
    buffer.add_batch(**arguments)
    with pytest.raises(ReplayError, match=facts):
        buffer.add_batch(**arguments | changes)
    assert len(buffer) == 8


def test_converting_a_pickle_of_a_buffer_points_to_its_folder(path, tmp_path, converted):
    (tmp_path / "saved.pkl").write_bytes(pickle.dumps(add_numbers(ReplayBuffer(path), range(3))))
    with pytest.raises(ReplayError, match="saved.pkl: .*buffer's folder"):
        converted(tmp_path / "saved.pkl")


@pytest.mark.parametrize("call", [ReplayBuffer.refresh, lambda buffer: add_numbers(buffer, [9])])
def test_a_reload_that_fails_changes_nothing_and_can_be_tried_again(path, call):
    add_numbers(ReplayBuffer(path), range(2)).close()
    reader = ReplayBuffer(path, resume=True)
    add_numbers(ReplayBuffer(path, resume=True), range(2, 5)).close()
    intact = (path / "0.steps").read_bytes()
    (path / "0.steps").write_bytes(intact[:-1] + b"?")
    for _ in range(2):
        with pytest.raises(DamagedStoreError):
            call(reader)
        assert observations_in(reader) == [0, 1]
    (path / "0.steps").write_bytes(intact)
    call(reader)
    reader.close()
    assert observations_in(reader)[:5] == observations_in(ReplayBuffer(path))[:5] == [*range(5)]


def test_a_temporary_buffer_does_not_reuse_rows_after_it_is_closed():
    with add_numbers(ReplayBuffer(alpha=1), range(3)) as buffer:
        buffer.close()
        add_numbers(buffer, [7]).update_priorities([0, 2], [0, 0])
        assert set(pickle.loads(pickle.dumps(buffer)).sample(9)["row_index"]) == {3}
