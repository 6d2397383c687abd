"""What differs between Linux, macOS and Windows."""

import errno
import itertools
import json
import multiprocessing
import operator
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    cli,
    contents,
    episode,
    files_of,
    lengths,
    posix_only,
    python,
    windows_only,
    write_npz,
    write_store,
)
from numpy.testing import assert_array_equal

from replaytool import (
    ReplayBuffer,
    ReplayError,
    add_field,
    convert,
    create_store,
    open_store,
    system,
    verify,
)
from replaytool.errors import DiskError, InUseError, ReplayWarning
from replaytool.layout.names import field_paths, is_inside
from replaytool.store import recording
from replaytool.store.transaction import Transaction, has_waiting_episodes, work_folder

# The advice that an error gives when episodes are left waiting.
HOW_TO_COMMIT = r"create_store\(path, append=True\)"


def test_names_that_windows_forbids_are_escaped_on_every_system(out):
    names = ["info/aux", "info/NUL.x", "info/com1/a", "info/a:b", "info/dot.", "info/A", "info/a"]
    with create_store(out) as writer:
        writer.add_episode({name: [number] for number, name in enumerate(names)})
    assert [open_store(out).episodes[0][name][0] for name in names] == list(range(7))
    expected = ["%4EUL.x", "%61ux", "%63om1", "A", "a%3Ab", "a~2", "dot%2E", "zarr.json"]
    assert sorted(os.listdir(out / "steps/info")) == expected
    assert verify(out).ok
    kept = ["auxiliary", "console", "com10", "x.nul"]
    assert list(field_paths(kept).values()) == kept
    assert field_paths(["x" * 119 + ". more"]).popitem()[1] == "x" * 119


@pytest.mark.parametrize("path", ["C:/x", "c:x", "//host/share/x", "a\\..\\..", "/x", "a/../.."])
def test_paths_that_leave_a_store_on_any_system_are_rejected(path):
    assert not is_inside(path)


def test_ids_have_forward_slashes(tmp_path, converted):
    write_npz(tmp_path / "data/day 1/é", [3])
    assert [each.id for each in converted(tmp_path / "data").episodes] == ["day 1/é/ep0"]


def test_wildcards_name_sources_but_never_turn_a_glob_of_ids_into_files(tmp_path, out):
    data = write_npz(tmp_path / "data", [3, 4, 5])
    sources = ["*.npz"] if sys.platform == "win32" else os.listdir(data)
    command = [sys.executable, "-m", "replaytool", "convert", *sources, out, "--exclude", "ep1*"]
    subprocess.run(command, cwd=data, check=True, capture_output=True)
    assert sorted(lengths(open_store(out))) == [3, 5]


def test_output_in_a_narrow_code_page_stays_legible(out):
    write_store(out, [5, 5, 9])
    command = [sys.executable, "-m", "replaytool", "stats", out]
    printed = subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "cp1252"})
    assert b"#" in printed and b"?" not in printed


@pytest.mark.usefixtures("small_shards")
@pytest.mark.parametrize("page", [system.PAGE_BYTES, 16384, 65536])
@pytest.mark.parametrize("width", [1024, 1000, 3])
def test_sequences_within_a_shard_are_views_with_any_size_of_page(out, monkeypatch, page, width):
    monkeypatch.setattr(system, "PAGE_BYTES", max(page, system.PAGE_BYTES))
    rows = np.random.default_rng(0).integers(0, 256, (200_000 // width, width), np.uint8)
    with create_store(out) as writer:
        writer.add_episode({"action": rows})
    assert len(os.listdir(out / "steps/action")) > 3
    for budget in (0, 2**30):
        sequences = open_store(out, budget).sequences(8, stride=4 * (1 + len(rows) // 400))
        for sample, start in zip(sequences, itertools.count(0, 4 * (1 + len(rows) // 400))):
            assert_array_equal(sample["action"], rows[start : start + 8])
            assert start % 8 or not sample["action"].flags.owndata


@pytest.mark.usefixtures("small_shards")
def test_threads_that_share_files_read_their_own_rows(out):
    write_store(out, [400])
    sequences = open_store(out, mmap=False).sequences(3)
    with ThreadPoolExecutor(4) as threads:
        found = threads.map(lambda n: sequences[n % 398]["observation/mark"][0], range(4000))
        assert list(found) == [n % 398 for n in range(4000)]


def test_a_spawned_process_reads(out):
    sequences = write_store(out, [60]).sequences(5)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        sample = pool.apply(operator.getitem, (sequences, 7))
    assert sample["observation/mark"].tolist() == [7, 8, 9, 10, 11]


@posix_only("uses fcntl")
@pytest.mark.parametrize("refusal", [None, errno.ENOTSUP, errno.EIO])
def test_a_full_sync_is_used_wherever_there_is_one(out, monkeypatch, refusal):
    calls = []

    def fcntl(fd, command):
        calls.append(command)
        if refusal:
            raise OSError(refusal, os.strerror(refusal))

    monkeypatch.setattr("fcntl.F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr("fcntl.fcntl", fcntl)
    monkeypatch.setattr(os, "fsync", lambda fd: calls.append("fsync"))
    if refusal == errno.EIO:
        with pytest.raises(ReplayError, match="Input/output error"):
            write_store(out, [3])
    else:
        write_store(out, [3])
        with ReplayBuffer(out.with_name("buffer"), 9) as buffer:
            buffer.add([0], 0, 0, [1], False, False)
    assert calls and calls == [51, "fsync"][: 1 + (refusal == errno.ENOTSUP)] * calls.count(51)


def test_nothing_needs_proc(tmp_path, out, monkeypatch):
    monkeypatch.setattr(system, "_PROC", tmp_path / "none")
    monkeypatch.setattr(system, "max_mappings", system.max_mappings.__wrapped__)
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    assert system.usable_cores() == os.cpu_count()
    assert not write_store(out, [9]).episodes[0]["reward"].flags.owndata


def test_a_path_past_the_limit_is_not_called_damaged(out, monkeypatch):
    write_store(out, [3])
    (out / "steps/reward/zarr.json").unlink()
    monkeypatch.setattr(system, "is_too_long", lambda path: "reward" in str(path))
    with pytest.raises(DiskError, match="LongPathsEnabled"):
        open_store(out)


@windows_only
@pytest.mark.parametrize("mmap", [True, False])
@pytest.mark.parametrize("flag", ["--append", "--overwrite"])
def test_a_reader_blocks_a_conversion_which_then_resumes(tmp_path, out, flag, mmap):
    convert(write_npz(tmp_path / "old", [5]), out)
    reader = open_store(out, mmap=mmap)
    before = contents(reader)
    result = cli("convert", new := write_npz(tmp_path / "new", [7], first=1), out, flag)
    assert result.exit_code == 1 and "Windows" in result.stderr and str(out) in result.stderr
    assert contents(reader) == contents(out) == before and verify(out).ok
    del reader
    assert convert(new, out, **{flag.removeprefix("--"): True}).resumed_episodes == 1
    assert lengths(open_store(out)) == ([7] if flag == "--overwrite" else [5, 7])
    assert verify(out).ok


@windows_only
def test_a_view_blocks_add_field_before_any_work(out):
    view = write_store(out, [5]).episodes[0]["reward"]
    before = files_of(out)
    with pytest.raises(InUseError):
        add_field(out, "twice", pytest.fail)
    assert files_of(out) == before and os.listdir(out.parent) == ["out.zarr"]
    del view
    add_field(out, "twice", lambda episode: 2 * episode["reward"])
    assert open_store(out).episodes[0]["twice"][2] == 1


@windows_only
@pytest.mark.parametrize("mode", ["append", "overwrite"])
@pytest.mark.parametrize("reader_stays", [False, True])
def test_a_recording_survives_being_blocked_by_a_reader(out, monkeypatch, mode, reader_stays):
    monkeypatch.setattr(recording, "COMMIT_BYTES", 1)
    view = write_store(out, [5]).episodes[0]["reward"]
    writer = create_store(out, **{mode: True})
    for length in (6, 7):
        with pytest.warns(ReplayWarning) as caught:
            writer.add_episode(episode(length, length))
        assert caught.pop(ReplayWarning).message.code == "commit-postponed"
    assert lengths(open_store(out)) == [5] and verify(out).ok
    if reader_stays:
        with pytest.raises(InUseError, match=HOW_TO_COMMIT):
            writer.close()
        with pytest.raises(InUseError):
            create_store(out, append=True)
    del view
    (create_store(out, append=True) if reader_stays else writer).close()
    assert lengths(open_store(out)) == [5, 6, 7][mode == "overwrite" :] and verify(out).ok
    assert os.listdir(out.parent) == ["out.zarr"]


def waiting(out, **mode):
    """Return a writer whose commit a reader has blocked, and a list that keeps that reader open."""
    views = [write_store(out, [5]).episodes[0]["reward"]]
    writer = create_store(out, **mode or {"append": True})
    writer.add_episode(episode(6, 6))
    with pytest.raises(InUseError):
        writer.commit()
    return writer, views


def committed(out):
    """Publish any waiting episodes, and return the lengths of the store's episodes."""
    create_store(out, append=True).close()
    assert verify(out).remarks == [] and os.listdir(out.parent) == [out.name]
    return lengths(open_store(out))


def stored_manifest(path):
    return json.loads((path / "zarr.json").read_bytes())["attributes"]["replaytool"]


def leave_waiting_episodes_as_0_2_0_did(out, mode):
    """Write a store with 5 steps, and by hand a work folder in which an episode of 6 waits."""
    write_store(out, [5])
    staged = shutil.copytree(out, out.with_name("staged.zarr"))
    write_store(staged, [6], first=1, **{mode: True})
    published = stored_manifest(out)["checksum"]
    record = {
        "base": published if mode == "append" else None,
        "manifest": stored_manifest(staged),
        "progress": published,
    }
    for metadata in list(staged.rglob("zarr.json")):
        metadata.unlink()  # only shards are staged
    work = out.with_name(".out.zarr.partial")
    (work / "scratch").mkdir(parents=True)
    staged.rename(work / "store")
    (work / "postponed").write_text(json.dumps(record))


@pytest.mark.parametrize(("mode", "expected"), [("append", [5, 6]), ("overwrite", [6])])
def test_episodes_that_release_0_2_0_left_waiting_are_published(out, mode, expected):
    leave_waiting_episodes_as_0_2_0_did(out, mode)
    assert has_waiting_episodes(out)
    assert committed(out) == expected
    assert not has_waiting_episodes(out)


def test_a_damaged_record_of_waiting_episodes_stops_the_next_writer(out):
    leave_waiting_episodes_as_0_2_0_did(out, "append")
    (work_folder(out) / "postponed").write_text("{")
    before = files_of(out.parent)
    with pytest.raises(ReplayError, match="partial: recorded episodes.*'postponed'"):
        create_store(out, append=True)
    assert files_of(out.parent) == before


@pytest.mark.parametrize("mode", ["append", "overwrite"])
def test_waiting_episodes_are_recorded_where_release_0_2_0_looks_for_them(out, monkeypatch, mode):
    """That release would delete episodes that were described anywhere else."""

    def blocked(transaction):
        if transaction.manifest != transaction.base:
            raise InUseError("a reader has the store open")

    write_store(out, [5])
    with monkeypatch.context() as patch, pytest.raises(InUseError):
        patch.setattr(Transaction, "commit", blocked)
        write_store(out, [6], first=1, **{mode: True})
    record = json.loads((out.with_name(".out.zarr.partial") / "postponed").read_bytes())
    published = stored_manifest(out)["checksum"]
    assert record.pop("manifest")["num_steps"] == (11 if mode == "append" else 6)
    assert record == {"base": published if mode == "append" else None, "progress": published}
    assert committed(out) == ([5, 6] if mode == "append" else [6])


@windows_only
def test_waiting_episodes_survive_ctrl_c(out, monkeypatch):
    writer, views = waiting(out)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(system.time, "sleep", lambda _: signal.default_int_handler(2, None))
        writer.close()
    assert str(work_folder(out)) in [remark.file for remark in verify(out).remarks]
    views.clear()
    assert committed(out) == [5, 6]


@windows_only
@pytest.mark.parametrize("ending", ["os._exit(0)", "sys.exit()"])
def test_waiting_episodes_survive_their_program(out, ending):
    view = write_store(out, [5]).episodes[0]["reward"]
    code = f"""
        import contextlib, os, sys, warnings, helpers, replaytool

        warnings.simplefilter("default")
        os.dup2(1, 2)
        writer = replaytool.create_store(sys.argv[1], append=True)
        for length in (6, 7):
            writer.add_episode(helpers.episode(length, length))
            with contextlib.suppress(replaytool.ReplayError):
                writer.commit()
        {ending}
        """
    assert "Traceback" not in python(code, out)
    del view
    assert committed(out) == [5, 6, 7]


@windows_only
def test_a_program_that_works_in_a_store_only_postpones_its_overwrite(out):
    write_store(out, [5])
    command = [sys.executable, "-c", "print(flush=True); input()"]
    with subprocess.Popen(command, cwd=out, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as shell:
        shell.stdout.readline()
        with pytest.raises(InUseError, match=HOW_TO_COMMIT):
            write_store(out, [6], overwrite=True)
        shell.communicate(b"\n")
    assert committed(out) == [6]


@windows_only
@pytest.mark.parametrize("mode", ["append", "overwrite"])
@pytest.mark.parametrize("obstacle", ["another store", "a missing file"])
def test_waiting_episodes_are_neither_dropped_nor_forced_in(tmp_path_factory, out, mode, obstacle):
    writer, views = waiting(out, **{mode: True})
    with pytest.raises(InUseError):
        writer.close()
    views.clear()
    moved = out.with_name(".out.zarr.partial") / "store/steps/reward/c.0"
    moved, aside = out if obstacle == "another store" else moved, tmp_path_factory.mktemp("aside")
    moved.rename(aside / "moved")
    if obstacle == "another store":
        write_store(aside / "other.zarr", [9])
        (aside / "other.zarr").rename(out)
    before = contents(out)
    advice = "original store" if obstacle == "another store" else "c.0.*Restore"
    with pytest.raises(ReplayError, match=f"partial: recorded episodes.*{advice}"):
        create_store(out, append=True)
    assert contents(out) == before
    if obstacle == "another store":
        shutil.rmtree(out)
    (aside / "moved").rename(moved)
    assert committed(out) == [5, 6][mode == "overwrite" :]


@windows_only
def test_brackets_are_not_wildcards(tmp_path, out):
    write_npz(tmp_path / "run[1]", [3]), write_npz(tmp_path / "run1", [4])
    assert cli("convert", tmp_path / "run[1]/*.npz", out).exit_code == 0
    assert lengths(open_store(out)) == [3]


def test_a_buffer_drops_its_old_files_once_no_reader_holds_them(tmp_path):
    def add(count):
        for number in range(count):
            writer.add([number], 0, 0, [number + 1], False, False)
        writer.checkpoint()

    with ReplayBuffer(path := Path(tmp_path, "buffer"), 300) as writer:
        add(300)
        reader = ReplayBuffer(path, 300)
        add(1200)
        assert len(reader.sample(4)["reward"]) == 4
        del reader
        add(1)
        assert not list(path.glob("0.*"))
