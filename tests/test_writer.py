"""`create_store` and `Writer`: dtypes, rejected input, appends, commits, threads and forks."""

import gc
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import (
    assert_identical,
    contents,
    episode,
    files_of,
    lengths,
    linux_only,
    posix_only,
    python,
    values,
    write_store,
)

from replaytool import ReplayError, create_store, open_store, verify
from replaytool.errors import ArgumentError, DamagedStoreError, ExistsError, ReplayWarning
from replaytool.schema import DTYPES
from replaytool.store import recording, spool


def warning_codes(caught):
    return [warning.message.code for warning in caught if warning.category is ReplayWarning]


@pytest.mark.parametrize("compress", [False, "action"])
@pytest.mark.parametrize("dtype", sorted(DTYPES))
def test_values_keep_their_dtype_and_bits(out, dtype, compress):
    data = np.random.default_rng(0).integers(0, 2 if dtype == "bool" else 256, 9600, np.uint8)
    rows = data.view(dtype).reshape(-1, 3, 2)  # NaNs with payloads among them
    with create_store(out, compress=compress) as writer:
        writer.add_episode({"action": rows[::2]})
        writer.add_episode({"action": rows.astype(rows.dtype.newbyteorder())})
    first, second = (each["action"] for each in open_store(out).episodes)
    assert first.dtype == second.dtype == dtype
    assert (first.tobytes(), second.tobytes()) == (rows[::2].tobytes(), rows.tobytes())


def test_steps_and_episodes_give_the_same_store(tmp_path, monkeypatch):
    monkeypatch.setattr(spool, "MAX_BUFFERED_BYTES", 5000)
    with create_store(tmp_path / "steps.zarr") as writer:
        for number, length in enumerate([30, 1]):
            data = episode(number, length)
            frame = np.empty((32, 32), np.uint8)  # reused, as environments do
            for t in range(length):
                frame[:] = data["observation/frame"][t]
                observation = {"frame": frame, "mark": data["observation/mark"][t]}
                writer.add_step(
                    {
                        "observation": observation,
                        "action": str(data["action"][t]),
                        "reward": data["reward"][t],
                    }
                )
            final = {"frame": data["observation/frame"][-1], "mark": 1000 * number + length}
            writer.end_episode(id=f"run/{number}", terminated=number == 0, final_observation=final)
    assert contents(tmp_path / "steps.zarr") == contents(
        write_store(tmp_path / "whole.zarr", [30, 1])
    )


@pytest.mark.parametrize("final", [{"x": 5}, {"observation/x": 5}, {"observation": {"x": 5}}])
def test_a_final_observation_may_be_bare_or_named(out, final):
    with create_store(out) as writer:
        writer.add_episode({"observation": {"x": np.zeros(2, np.int8)}}, final_observation=final)
    assert open_store(out).episodes[0].final_observation == {"observation/x": 5}


def test_python_numbers_take_their_fields_dtype_only_if_nothing_is_lost(out):
    with create_store(out) as writer:
        writer.add_step({"action": np.int8(1), "reward": 0})
        writer.add_step({"action": 100, "reward": 0.1})
        for action in (300, 0.5, np.int64(1)):
            with pytest.raises(ReplayError, match="'action'.*64.*int8"):
                writer.add_step({"action": action, "reward": 0})
    store = open_store(out)
    assert_identical(values(store, "action"), np.array([1, 100], np.int8))
    assert values(store, "reward").tolist() == [0, 0.1]
    assert not store.episodes[0].terminated  # closing kept the open episode, as unfinished


def test_metadata_and_no_reward(out):
    with create_store(out, fps=30) as writer:
        metadata = {"seed": np.uint64(2**63), "note": "two\nlines", "score": np.float32(0.5)}
        writer.add_episode({"action": [1]}, metadata=metadata, terminated=True, truncated=True)
    store = open_store(out)
    [only] = store.episodes
    assert only.metadata == {"seed": 2**63, "note": "two\nlines", "score": 0.5}
    assert (only.total_reward, only.final_observation, store.fps) == (None, None, 30)
    assert (only.terminated, only.truncated) == (True, False)


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"reward": np.zeros(5)}, {}, "'reward'.*float64.*float32"),
        ({"extra": np.zeros(5)}, {}, "'extra'"),
        ({"reward": np.zeros(3, np.float32)}, {}, "'reward' has 3"),
        ({"reward": 1.0}, {}, "'reward'.*metadata"),
        ({"reward": [[1], [1, 2]]}, {}, "'reward'.* array"),
        ({"reward": np.array([None] * 5)}, {}, "'reward'.*object"),
        ({}, {"final_observation": {"mark": 1}}, "final_observation"),
        ({}, {"metadata": {"f": print}}, "metadata.*JSON"),
        ({}, {"id": "run/0"}, "id 'run/0'"),
        ({}, {"id": 3}, "id .*string.* 3"),
        ({}, {"terminated": [False] * 5}, "terminated.*True or False"),
        ({}, {"truncated": "False"}, "truncated.*True or False"),
        ({"action": [2**63 + 1, -1, 0, 0, 0]}, {}, "'action'.*explicit dtype"),
    ],
)
def test_a_refused_episode_leaves_the_store_untouched(out, change, options, message):
    write_store(out, [4])
    before = files_of(out)
    with create_store(out, append=True) as writer, pytest.raises(ReplayError, match=message):
        writer.add_episode(episode(1, 5) | change, **options)
    assert files_of(out) == before


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ({"terminated": [True]}, "info/terminated"),
        ({"a": [1], "a/b": [1]}, "'a'.*'a/b'"),
        ({"a": {"b": [1]}, "a/b": [1]}, "'a/b'.*twice"),
        ({"a": np.zeros((1, 0))}, r"'a'.*\(0,\)"),
        ({"a": []}, "no steps"),
    ],
)
def test_fields_that_no_store_can_hold(out, steps, message):
    with pytest.raises(ReplayError, match=message), create_store(out) as writer:
        writer.add_episode(steps)
    assert list(out.parent.iterdir()) == []


def test_closing_with_no_episode_says_so(out):
    with pytest.warns(ReplayWarning) as caught:
        create_store(out).close()
    assert warning_codes(caught) == ["nothing-recorded"]


def test_an_error_about_lengths_is_short_and_names_the_odd_field(out):
    steps = {f"info/{number}": [0, 1] for number in range(200)} | {"reward": [0]}
    with (
        pytest.raises(ArgumentError, match="'reward' has 1") as caught,
        create_store(out) as writer,
    ):
        writer.add_episode(steps)
    assert len(str(caught.value)) < 400


def test_the_current_directory_cannot_become_a_store(tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    with pytest.raises(ExistsError, match="current directory"):
        create_store(".")


def test_append_adds_only_what_the_store_lacks_and_rewrites_only_last_shards(out, small_shards):
    write_store(out, [200, 100])
    inodes = {path: path.stat().st_ino for path in (out / "steps/observation/frame").glob("c.*")}
    store = write_store(out, [100, 7], first=1, append=True)
    assert lengths(store) == [200, 100, 7]
    assert [path.name for path, inode in inodes.items() if path.stat().st_ino != inode] == [
        "c.4.0.0"
    ]


def test_text_codes_never_change(out):
    for words in (["b", "a"], ["c", "a", "b"]):
        with create_store(out, append=True) as writer:
            writer.add_episode({"action": words})
    store = open_store(out)
    assert store.fields["action"].categories == ["b", "a", "c"]
    assert [each["action"].tolist() for each in store.episodes] == [[0, 1], [2, 1, 0]]


def test_an_append_does_not_give_damaged_rows_a_new_checksum(out):
    write_store(out, [4])
    with open(out / "steps/reward/c.0", "r+b") as file:
        file.write(b"\1")
    with pytest.raises(DamagedStoreError, match="steps.reward.c.0: .*checksum"):
        write_store(out, [4], first=1, append=True)
    assert open_store(out).num_episodes == 1


def test_finished_episodes_survive_an_exception(out):
    with pytest.raises(ZeroDivisionError), create_store(out) as writer:
        writer.add_episode({"action": [1, 2]})
        writer.add_step({"action": 3})
        raise ZeroDivisionError
    assert lengths(open_store(out)) == [2]
    assert [path.name for path in out.parent.iterdir()] == ["out.zarr"]


def test_finished_episodes_survive_a_writer_that_is_never_closed(out):
    create_store(out).add_episode({"action": [1]})
    gc.collect()
    code = """if True:
        import sys, replaytool
        writer = replaytool.create_store(sys.argv[1], append=True)
        writer.add_episode({"action": [2]})
        1 / 0
    """
    assert subprocess.run([sys.executable, "-c", code, out], capture_output=True).returncode == 1
    assert values(open_store(out), "action").tolist() == [1, 2]


def test_commits_happen_automatically(out, monkeypatch):
    monkeypatch.setattr(recording, "COMMIT_BYTES", 20_000)
    with create_store(out) as writer:
        for number in range(3):
            writer.add_episode(episode(number, 10))
        assert open_store(out).num_episodes == 2
    monkeypatch.setattr(recording, "COMMIT_SECONDS", 0)
    with create_store(out, append=True) as writer:
        writer.add_episode(episode(3, 1))
        assert open_store(out).num_episodes == 4


def test_one_writer_at_a_time_and_a_dead_one_does_not_block(out):
    code = """if True:
        import sys, replaytool
        writer = replaytool.create_store(sys.argv[1])
        writer.add_episode({"action": [1]})
        writer.commit()
        writer.add_episode({"action": [2]})
        print(flush=True)
        input()
    """
    with subprocess.Popen(
        [sys.executable, "-c", code, out], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as other:
        other.stdout.readline()
        with pytest.raises(ReplayError, match="another writer"):
            create_store(out, append=True)
        other.kill()
    with create_store(out, append=True) as writer:
        with pytest.raises(ReplayError, match="another writer"):
            create_store(out, overwrite=True)
        writer.add_episode({"action": [3]})
    assert values(open_store(out), "action").tolist() == [1, 3]
    assert [path.name for path in out.parent.iterdir()] == ["out.zarr"]


@posix_only("forks")
def test_a_forked_child_leaves_the_writer_alone(out):
    python(
        """
        import os, sys, warnings, replaytool
        warnings.filterwarnings("ignore", ".*multi-threaded.*")
        with replaytool.create_store(sys.argv[1]) as writer:
            writer.add_episode({"action": [1]})
            if not os.fork():
                sys.exit()
            os.wait()
            writer.add_episode({"action": [2]})
        """,
        out,
    )
    assert values(open_store(out), "action").tolist() == [1, 2]
    assert verify(out).ok


@linux_only
@pytest.mark.slow
def test_memory_does_not_grow_with_an_episode(out):
    python(
        """
        import sys, numpy as np, probes, replaytool
        frame = np.ones((84, 84), np.uint8)
        with replaytool.create_store(sys.argv[1]) as writer:
            before = probes.kilobytes("VmRSS")
            for step in range(20_000):  # 141 MB
                writer.add_step({"observation": frame, "action": step})
        assert probes.kilobytes("VmHWM") - before < 50_000
        """,
        out,
    )


@pytest.mark.parametrize("by_steps", [False, True])
def test_threads_that_share_a_writer_keep_their_own_values(out, monkeypatch, by_steps):
    monkeypatch.setattr(recording, "COMMIT_BYTES", 2 << 20)
    together = threading.Barrier(4)

    def act(first):
        for number in range(first, first + 12):
            rows = np.full((10, 8192), number, np.int32)
            together.wait(60)
            if not by_steps:
                writer.add_episode({"observation": rows}, id=str(number))
                continue
            for row in rows:
                writer.add_step({"observation": row})
                together.wait(60)
            writer.end_episode(id=str(number))

    with create_store(out) as writer, ThreadPoolExecutor(4) as threads:
        list(threads.map(act, [0, 12, 24, 36]))
    store = open_store(out)
    assert lengths(store) == [10] * 48 and verify(out).ok
    assert all((each["observation"] == int(each.id)).all() for each in store.episodes)


def test_a_thread_that_adds_no_steps_can_end_the_only_open_episode(out):
    with create_store(out) as writer, ThreadPoolExecutor(1) as camera:
        for action in (1, 2):
            camera.submit(writer.add_step, {"action": action}).result()
        writer.end_episode(terminated=True)
        camera.submit(writer.add_step, {"action": 3}).result()
    assert [(len(e), e.terminated) for e in open_store(out).episodes] == [(2, True), (1, False)]


@posix_only("forks")
def test_a_child_forked_during_a_write_is_refused_and_does_not_hang(out):
    python(
        """
        import os, signal, sys, threading, warnings
        import numpy as np, pytest
        from replaytool import ReplayError, create_store

        warnings.simplefilter("ignore", DeprecationWarning)
        inside, forked = threading.Event(), threading.Event()

        class Slow:
            def __array__(self, dtype=None, copy=None):
                inside.set(), forked.wait()
                return np.zeros(3)

        with create_store(sys.argv[1]) as writer:
            thread = threading.Thread(target=writer.add_episode, args=({"action": Slow()},))
            thread.start(), inside.wait()
            if not (child := os.fork()):
                signal.alarm(20)
                for use in (writer.commit, writer.end_episode, lambda: writer.add_step({"a": 1})):
                    with pytest.raises(ReplayError, match="fork"):
                        use()
                writer.close()
                os._exit(0)
            forked.set(), thread.join()
            assert os.waitpid(child, 0)[1] == 0
        """,
        out,
    )
    assert lengths(open_store(out)) == [3]


def test_an_episode_with_another_ending_is_a_different_one(out):
    with create_store(out) as writer:
        writer.add_episode({"action": [1]}, id="a", terminated=True)
        assert not writer.add_episode({"action": [1]}, id="a", terminated=True)
        with pytest.raises(ReplayError, match="id 'a'"):
            writer.add_episode({"action": [1]}, id="a", truncated=True)


def test_a_store_has_a_frame_rate_only_while_all_episodes_share_it(out):
    write_store(out, [2], fps=20)
    assert write_store(out, [2], first=1, append=True).fps == 20
    with pytest.warns(ReplayWarning, match="fps=20.0.*fps=60.0") as caught:
        assert write_store(out, [2], first=2, append=True, fps=60).fps is None
    assert warning_codes(caught) == ["frame-rates-differ"]
    with pytest.warns(ReplayWarning, match="fps=30.0 is ignored"):
        assert write_store(out, [2], first=3, append=True, fps=30).fps is None


def test_threads_that_follow_one_another_continue_one_episode(out):
    with create_store(out) as writer:
        for action in range(3):
            (thread := threading.Thread(target=writer.add_step, args=({"action": action},))).start()
            thread.join()
        writer.add_step({"action": 3})
        writer.end_episode()
    assert lengths(open_store(out)) == [4]


def test_live_threads_that_take_turns_at_one_episode_are_warned(out):
    with ThreadPoolExecutor(1) as other, pytest.warns(ReplayWarning) as caught:
        writer = create_store(out)
        other.submit(writer.add_step, {"action": 0}).result()
        writer.add_step({"action": 1})
        writer.end_episode()
        writer.close()
    assert warning_codes(caught) == ["unended-thread-episode"]
