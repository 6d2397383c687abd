"""After a kill, Ctrl-C or a full disk, the store is the old or the new one, and a rerun resumes."""

import os
import shutil
import signal
import sys
import time

import faults
import numpy as np
import probes
import psutil
import pytest
from helpers import WINDOWS, contents, files_of, posix_only, python, write_npz, write_stream

from replaytool import ReplayError, add_field, convert, create_store, open_store, system, verify
from replaytool.conversion import pipeline, plan
from replaytool.store import disk
from replaytool.store.transaction import Transaction


def two_episodes(first):
    for number in range(first, first + 2):
        yield f"ep{number}", {"action": np.full((9, 4096), number, np.uint8)}


@pytest.mark.slow
@pytest.mark.usefixtures("small_shards")
@pytest.mark.parametrize("failures", [faults.after_each_full_disk, faults.after_each_death])
@pytest.mark.parametrize(
    "scenario",
    [
        "convert",
        "overwrite",
        "overwrite by two renames",
        "overwrite in place",
        "append",
        "record",
        "add_field",
    ],
)
def test_failing_each_write_sync_and_rename(tmp_path, monkeypatch, scenario, failures):
    monkeypatch.setattr(plan, "_GROUP_BYTES", 1)
    monkeypatch.setattr(pipeline, "ROUND_BYTES", 0)
    monkeypatch.setattr(pipeline, "_NEW_PER_REWRITTEN", 0)
    if scenario.startswith("overwrite "):
        if WINDOWS:
            pytest.skip("every overwrite takes two renames there")
        monkeypatch.setattr(disk, "exchange", lambda first, second: False)
    if scenario == "overwrite in place":
        monkeypatch.setattr(disk, "move_folder", lambda source, target: False)
    for source, first in (("old", 0), ("new", 2)):
        (tmp_path / source).mkdir()
        for name, steps in two_episodes(first):
            np.savez(tmp_path / source / name, **steps)
    out, whole = tmp_path / "trial" / "out.zarr", tmp_path / "whole.zarr"
    out.parent.mkdir()
    if scenario != "convert":
        convert(tmp_path / "old", out)
        shutil.copytree(out, whole)

    def operate(path=out):
        if scenario == "record":
            with create_store(path, append=True, metadata={"site": "a"}) as writer:
                for name, steps in two_episodes(2):
                    writer.add_episode(steps, id=name)
        elif scenario != "add_field":
            options = {} if scenario == "convert" else {scenario.split()[0]: True}
            convert(tmp_path / "new", path, **options)
        elif not path.exists() or "sum" not in open_store(path).fields:
            add_field(path, "sum", lambda episode: episode["action"].sum(1))
        else:  # any later writer cleans up
            create_store(path, append=True).close()

    def state(path=out):
        return contents(path) if path.exists() else None

    operate(whole)
    legal = [state(), new := state(whole)]
    by_renames = sys.platform != "linux" and scenario in ("overwrite", "add_field")
    if by_renames or scenario.startswith("overwrite "):
        legal.append(None)
    verified = None
    for step in failures(out.parent, operate):
        assert state() in legal, step
        if out.exists() and (files := files_of(out)) != verified:
            assert verify(out).ok, step
            verified = files
        operate()
        verdict = verify(out)
        assert state() == new and verdict.ok and not verdict.remarks, step
        assert os.listdir(out.parent) == ["out.zarr"], step
    assert step > 30


@posix_only("syncs folders")
@pytest.mark.parametrize("mode", ["convert", "overwrite", "append"])
def test_data_is_synced_before_the_commit_that_names_it(tmp_path, out, monkeypatch, mode):
    """Check the order of syncs, because a test cannot lose the page cache as a power cut does."""
    if mode != "convert":
        convert(write_npz(tmp_path / "old", [5]), out)
    synced, unsynced_folders, commits = set(), set(), []
    fsync, replace, exchange = system.sync, os.replace, disk.exchange

    def watched_fsync(fd):
        fsync(fd)
        synced.add(os.fstat(fd).st_ino)
        unsynced_folders.discard(os.fstat(fd).st_ino)

    def watched(move):
        def call(source, target):
            if target in (out, out / "zarr.json"):
                commits.append(set(unsynced_folders))
                if source.is_dir():
                    assert {path.stat().st_ino for path in [source, *source.rglob("*")]} <= synced
            if "scratch" not in target.parts:
                assert source.stat().st_ino in synced, target
                unsynced_folders.add(target.parent.stat().st_ino)
            return move(source, target)

        return call

    monkeypatch.setattr(system, "sync", watched_fsync)
    monkeypatch.setattr(os, "replace", watched(replace))
    monkeypatch.setattr(disk, "exchange", watched(exchange))
    convert(
        write_npz(tmp_path / "new", [9], first=1), out, **{mode: True} if mode != "convert" else {}
    )
    assert commits == [set()] and not unsynced_folders


@pytest.fixture
def interrupted(tmp_path, out, monkeypatch):
    """A conversion of six files that Ctrl-C stopped after four, three of them in shards."""
    monkeypatch.setattr(plan, "_GROUP_BYTES", 1)
    monkeypatch.setattr(pipeline, "ROUND_BYTES", 25_000)
    monkeypatch.setattr(pipeline, "_NEW_PER_REWRITTEN", 0)
    data = write_npz(tmp_path / "data", [10] * 6)

    def stop(progress):
        if progress.steps >= 40:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        convert(data, out, on_progress=stop)
    assert not out.exists()
    return data


def test_a_rerun_resumes(interrupted, tmp_path, out):
    assert convert(interrupted, out).resumed_episodes == 4
    convert(interrupted, tmp_path / "unbroken.zarr")
    assert contents(out) == contents(tmp_path / "unbroken.zarr")
    assert sorted(os.listdir(tmp_path)) == ["data", "out.zarr", "unbroken.zarr"]


def corrupt_spools(work):
    for path in work.glob("scratch/*/*"):
        if len(path.name) == 16:
            path.write_bytes(bytes(path.stat().st_size))


@pytest.mark.parametrize(
    ("change", "options", "resumed"),
    [
        (lambda data, work: write_npz(data, [11], first=1), {}, 1),
        (lambda data, work: write_npz(data, [11], first=3), {}, 3),
        (lambda data, work: write_npz(data, [11], first=6), {}, 4),
        (lambda data, work: (data / "ep0.npz").unlink(), {}, 1),
        (lambda data, work: None, {"resize": "8x8"}, 0),
        (lambda data, work: None, {"compress": True}, 0),
        (lambda data, work: None, {"codec": {"observation/frame": "jpeg"}}, 0),
        (lambda data, work: corrupt_spools(work), {}, 3),
        (lambda data, work: shutil.rmtree(work / "store/steps/reward"), {}, 1),
    ],
)
def test_changed_sources_options_or_work_files_are_never_mixed_in(
    interrupted, tmp_path, out, change, options, resumed
):
    change(interrupted, tmp_path / ".out.zarr.partial")
    assert convert(interrupted, out, **options).resumed_episodes == resumed
    convert(interrupted, tmp_path / "unbroken.zarr", **options)
    assert contents(out) == contents(tmp_path / "unbroken.zarr")


def test_an_append_ignores_what_an_interrupted_overwrite_staged(interrupted, tmp_path, out):
    convert(write_npz(tmp_path / "old", [3], first=9), tmp_path / "old.zarr")
    (tmp_path / "old.zarr").rename(out)
    convert(interrupted, out, append=True)
    assert [each.id for each in open_store(out).episodes] == [
        f"ep{n}" for n in (9, 0, 1, 2, 3, 4, 5)
    ]


def test_a_bad_file_does_not_cost_the_work_already_done(interrupted, out):
    np.savez(interrupted / "ep5.npz", action=[1, 2], reward=[1])
    with pytest.raises(ReplayError, match="ep5.npz"):
        convert(interrupted, out)
    report = convert(interrupted, out, skip_bad=True)
    assert (report.num_episodes, report.resumed_episodes) == (5, 5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stop_by", "status"), [("Ctrl-C", 130), ("stop", 130), ("kill", None), ("kill a worker", 1)]
)
def test_signals_leave_no_worker_and_no_store(tmp_path, out, stop_by, status):
    if stop_by == "stop" and WINDOWS:
        pytest.skip("Windows has no SIGTERM to send")
    data = tmp_path / "MineRLTreechop-v0"
    stream = write_stream(data / "v3_copy_0-0", length=1500)
    for copy in range(1, 24):
        shutil.copytree(stream, data / f"v3_copy_{copy}-0")
    arguments = ["convert", str(data), str(out), "--jobs", "2"]
    with probes.in_a_terminal([sys.executable, "-m", "replaytool", *arguments]) as process:
        while not list(tmp_path.glob(".out.zarr.partial/scratch/*/outcome.json")):
            assert process.poll() is None
            time.sleep(0.01)
        workers = probes.children(process.pid)
        {
            "Ctrl-C": lambda: probes.press_ctrl_c(process),
            "stop": process.terminate,
            "kill": process.kill,
            "kill a worker": psutil.Process(workers[0]).kill,
        }[stop_by]()
        assert "Traceback" not in process.stderr.read()  # which ends when the workers have, too
    while any(map(probes.is_alive, workers)):
        assert stop_by == "kill"
    assert status in (None, process.returncode) and len(workers) == 2 and not out.exists()
    assert convert(data, out, jobs=2).resumed_episodes > 0
    assert open_store(out).num_episodes == 24


def test_a_resumed_run_without_skip_bad_does_not_inherit_a_skip(tmp_path, out, monkeypatch):
    monkeypatch.setattr(plan, "_GROUP_BYTES", 1)
    monkeypatch.setattr(pipeline, "ROUND_BYTES", 1)
    data = write_npz(tmp_path / "data", [10] * 4)
    np.savez(data / "ep1.npz", action=[1, 2], reward=[1])

    def stop(progress):
        if progress.steps >= 30:
            raise KeyboardInterrupt

    monkeypatch.setattr(pipeline, "_NEW_PER_REWRITTEN", 0)
    with pytest.raises(KeyboardInterrupt):
        convert(data, out, skip_bad=True, on_progress=stop)
    with pytest.raises(ReplayError, match="ep1.npz"):
        convert(data, out)


def test_a_run_that_died_before_publishing_includes_files_added_since(tmp_path, out, monkeypatch):
    data = write_npz(tmp_path / "data", [10] * 2)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Transaction, "commit", lambda _: signal.default_int_handler(2, None))
        convert(data, out)
    assert convert(write_npz(data, [7], first=2), out).num_episodes == 3
    assert open_store(out).num_steps == 27


@pytest.mark.parametrize("number", [signal.SIGINT, *system.STOP_SIGNALS])
@pytest.mark.parametrize("fate", ["lost in a destructor", "made another error"])
@pytest.mark.slow
def test_a_signal_stops_the_run_whatever_becomes_of_its_exception(tmp_path, out, number, fate):
    code = f"""
        import signal, sys, helpers
        from replaytool.sources.recipe import apply

        class Doomed:
            def __del__(self):
                signal.raise_signal({int(number)})

        def disturbed(*arguments, split=apply.find_boundaries):
            if "destructor" in {fate!r}:
                Doomed()
                return split(*arguments)
            try:
                signal.raise_signal({int(number)})
            except KeyboardInterrupt:
                raise OSError("a callback failed") from None

        apply.find_boundaries = disturbed
        signal.signal(signal.SIGINT, signal.default_int_handler)
        result = helpers.cli("convert", *sys.argv[1:], "--skip-bad")
        print(result.exit_code, result.stderr)
        """
    printed = python(code, write_npz(tmp_path / "data", [3, 3]), out)
    assert printed.startswith("130 Interrupted.") and not out.exists()
