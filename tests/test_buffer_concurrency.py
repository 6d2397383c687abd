"""`ReplayBuffer` with several threads, with forked processes, and at exit."""

import re
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from helpers import ROOT, posix_only, python
from numpy.testing import assert_array_equal

from replaytool import ReplayBuffer, ReplayError
from replaytool.buffer import ring


def add_steps(buffer, values, env=0, width=2):
    """Add steps whose observation, action and next observation are t, t and t + 1."""
    for t in values:
        buffer.add(np.full(width, float(t)), t, 1.0, np.full(width, t + 1.0), env=env)


def assert_whole(batch):
    assert_array_equal(batch["observation"][..., -1], batch["action"])
    assert_array_equal(batch["next_observation"][..., -1], batch["action"] + batch["reward"])


@pytest.mark.parametrize("width", [2, 100])
def test_threads_add_sample_and_checkpoint_at_once(tmp_path, monkeypatch, request, width):
    monkeypatch.setattr(ring, "LEAST_SEGMENT_ROWS", 32)
    request.addfinalizer(partial(sys.setswitchinterval, sys.getswitchinterval()))
    sys.setswitchinterval(1e-5)
    buffer = ReplayBuffer(tmp_path / "buffer", 200, alpha=0.5)
    add_steps(buffer, range(200), env=9, width=width)
    is_done = threading.Event()

    def learn():
        while not is_done.is_set():
            batch = buffer.sample(64, n_step=3, gamma=1)
            assert_whole(batch)
            buffer.update_priorities(batch["row_index"], batch["reward"])
            sequences = buffer.sample_sequences(4, 5)
            assert_whole(sequences)
            assert (np.diff(sequences["action"]) == 1).all()

    def save():
        while not is_done.wait(0.01):
            buffer.checkpoint()
            assert_whole(ReplayBuffer(buffer.path).sample(200))

    with buffer, ThreadPoolExecutor(5) as pool:
        readers = [pool.submit(learn), pool.submit(save)]
        actors = [
            pool.submit(add_steps, buffer, range(env * 1000, env * 1000 + 300), env, width)
            for env in range(3)
        ]
        for actor in actors:
            actor.exception()
        is_done.set()
        for future in (*actors, *readers):
            future.result()
    assert ReplayBuffer(buffer.path).sample(4000)["row_index"].max() == 200 + 3 * 300 - 1


def test_the_checkpoint_at_exit_is_safe_while_a_daemon_thread_adds(tmp_path):
    code = """
        import itertools, os, sys, threading, time
        from replaytool import ReplayBuffer
        from test_buffer_concurrency import add_steps

        os.dup2(1, 2)
        buffer = ReplayBuffer(sys.argv[1], 10**5)
        arguments = buffer, itertools.count(), 0, 100
        threading.Thread(target=add_steps, args=arguments, daemon=True).start()
        while len(buffer) < 300:
            time.sleep(0.01)
    """
    assert python(code, tmp_path / "buffer").strip() == ""
    buffer = ReplayBuffer(tmp_path / "buffer")
    assert len(buffer) >= 300
    assert_whole(buffer.sample(10 * len(buffer)))


@posix_only("forks")
def test_a_child_keeps_its_steps_and_the_parent_can_refresh(tmp_path):
    code = """
        import multiprocessing, sys
        from replaytool import ReplayBuffer
        from test_buffer_concurrency import add_steps

        buffer = ReplayBuffer(sys.argv[1])
        context = multiprocessing.get_context("fork")
        child = context.Process(target=add_steps, args=(buffer, range(50)))
        child.start()
        child.join()
        before = len(buffer)
        buffer.refresh()
        print(before, len(buffer))
    """
    assert python(code, tmp_path / "buffer").split() == ["0", "50"]


@posix_only("forks")
def test_forks_beside_an_adding_thread_draw_whole_and_different_rows(tmp_path):
    code = """
        import itertools, multiprocessing, threading, warnings
        from replaytool import ReplayBuffer
        from test_buffer_concurrency import add_steps, assert_whole

        warnings.simplefilter("ignore", DeprecationWarning)
        context = multiprocessing.get_context("fork")
        drawn = context.SimpleQueue()
        still, busy = ReplayBuffer(), ReplayBuffer(capacity=300)
        add_steps(still, range(100))
        add_steps(busy, range(10), 1, 100)
        is_done = threading.Event()
        values = itertools.takewhile(lambda t: not is_done.is_set(), itertools.count())
        actor = threading.Thread(target=add_steps, args=(busy, values, 0, 100))
        actor.start()

        def draw():
            assert_whole(busy.sample(500))
            drawn.put(tuple(still.sample(16)["row_index"].tolist()))

        for _ in range(8):
            child = context.Process(target=draw)
            child.start()
            child.join()
            assert child.exitcode == 0
        is_done.set()
        actor.join()
        print(len({drawn.get() for _ in range(8)}), still.path.exists())
    """
    assert python(code).split() == ["8", "True"]


def test_refresh_shows_the_last_checkpoint_and_keeps_the_readers_priorities(tmp_path):
    with ReplayBuffer(tmp_path, alpha=1) as writer:
        add_steps(writer, range(3))
        reader = ReplayBuffer(tmp_path, alpha=1)
        reader.update_priorities([0, 1, 2], [0, 1, 0])
        add_steps(writer, [3])
        reader.refresh()
        assert len(reader) == 3
        writer.checkpoint()
        reader.refresh()
        assert set(reader.sample(99)["action"]) == {1, 3}
        reader.close()


@posix_only("removes open files")
def test_a_deleted_folder_takes_a_new_buffer_which_the_old_one_cannot_harm(tmp_path):
    old = ReplayBuffer(tmp_path / "buffer")
    add_steps(old, range(3), width=100)
    shutil.rmtree(old.path)
    with ReplayBuffer(old.path) as new:
        add_steps(new, [7], width=100)
        with pytest.raises(ReplayError, match="folder was deleted"):
            add_steps(old, [3], width=100)
        old.close()
    assert set(ReplayBuffer(old.path).sample(9)["action"]) == {7}


def test_the_manuals_actor_processes_fill_a_buffer(tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/buffer.md").read_text("utf-8"), re.S)
    (tmp_path / "actors.py").write_text(next(code for code in blocks if "Queue" in code))
    subprocess.run([sys.executable, "actors.py"], cwd=tmp_path, check=True)
    assert len(ReplayBuffer(tmp_path / "shared")) == 500


@posix_only("forks")
def test_a_fork_gives_way_to_a_thread_that_needs_two_buffers():
    code = """
        import os, threading, time, warnings
        from replaytool import ReplayBuffer
        from replaytool.buffer.memory import ring_of

        warnings.simplefilter("ignore", DeprecationWarning)
        old, new, has_new = ReplayBuffer(), ReplayBuffer(), threading.Event()

        def collect_while_adding():
            with ring_of(new).mutex:
                has_new.set()
                time.sleep(0.1)
                old.close()

        threading.Thread(target=collect_while_adding).start()
        has_new.wait()
        if os.fork() == 0:
            os._exit(0)
        print(os.wait()[1])
    """
    assert python(code).strip() == "0"


@posix_only("forks")
def test_a_child_removes_the_temporary_folder_that_it_never_used():
    code = """
        import multiprocessing
        from replaytool import ReplayBuffer

        context = multiprocessing.get_context("fork")
        paths, kept = context.SimpleQueue(), []

        def work():
            kept.append(ReplayBuffer())
            paths.put(kept[0].path)

        child = context.Process(target=work)
        child.start()
        child.join()
        print(paths.get().exists())
    """
    assert python(code).strip() == "False"
