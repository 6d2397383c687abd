"""Tests that reading leaks no memory, files or threads, and is safe across forks.

Most of them run in a fresh process.
"""

import numpy as np
import pytest
from helpers import bound_by_permissions, linux_only, python, write_npz, write_store

from replaytool import create_store, system

pytestmark = linux_only

MODES = [({}, True), ({}, False), ({"compress": True}, True)]


@pytest.mark.parametrize(("options", "mmap"), MODES)
@pytest.mark.slow
def test_opening_and_dropping_a_thousand_times(out, options, mmap):
    write_store(out, [300, 200], **options)
    python(
        f"""
        import multiprocessing, sys, probes
        from replaytool import open_store

        def once():
            next(iter(open_store(sys.argv[1], mmap={mmap}).sequences(50).batches(8)))

        before = probes.held()
        once()
        private = probes.kilobytes("RssAnon")
        for _ in range(1000):
            once()
        assert probes.held() == before, (probes.held(), before)
        assert probes.kilobytes("RssAnon") - private < 5000
        assert multiprocessing.get_start_method(allow_none=True) is None
        """,
        out,
    )


@pytest.mark.parametrize(
    "sampler", ["sequences(20).batches(8, epochs=None)", "lanes(8, 20, epochs=None)"]
)
@pytest.mark.parametrize(("options", "mmap"), MODES)
@pytest.mark.slow
def test_ten_thousand_batches_add_no_memory(out, sampler, options, mmap):
    write_store(out, [100, 60, 30], **options)
    python(
        f"""
        import itertools, sys, probes
        from replaytool import open_store

        threads = probes.held()["threads"]
        batches = iter(open_store(sys.argv[1], mmap={mmap}).{sampler})
        next(batches)
        private = probes.kilobytes("RssAnon")
        assert sum(1 for _ in itertools.islice(batches, 10_000)) == 10_000
        assert probes.kilobytes("RssAnon") - private < 5000
        assert probes.held()["threads"] == threads and not probes.children()
        """,
        out,
    )


def test_reading_imports_numpy_alone(out):
    write_store(out, [60])
    loaded = python(
        """
        import sys, replaytool
        store = replaytool.open_store(sys.argv[1])
        list(store.sequences(5).batches(4)), list(store.lanes(2, 5)), store.statistics()
        print(*sys.modules)
        """,
        out,
    )
    assert not {"zarr", "av", "click", "rich", "numcodecs", "google_crc32c"} & set(loaded.split())


@pytest.mark.parametrize("reading", ["sequences.batches(4)", "sequences", "store.episodes"])
@pytest.mark.slow
def test_resident_memory_stays_within_the_budget(out, reading):
    with create_store(out) as writer:
        for _ in range(30):
            writer.add_episode({"observation": np.ones((64, 256, 256), np.uint8)})  # 126 MB in all
    python(
        f"""
        import sys, probes
        from replaytool import open_store

        store = open_store(sys.argv[1], max_resident_bytes=16 << 20)
        sequences, before = store.sequences(8, stride=8), probes.kilobytes("VmRSS")
        assert all(item["observation"].min() == 1 for item in {reading})
        assert probes.kilobytes("VmHWM") - before < 32_000
        """,
        out,
    )


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_sequences_work_in_child_processes(out, method):
    write_store(out, [60])
    python(
        f"""
        import multiprocessing, operator, sys, warnings
        from replaytool import open_store

        warnings.filterwarnings("ignore", ".*multi-threaded.*")  # NumPy's own threads
        sequences = open_store(sys.argv[1]).sequences(5)
        sequences[0]
        with multiprocessing.get_context({method!r}).Pool(1) as pool:
            sample = pool.apply(operator.getitem, (sequences, 7))
        assert sample["observation/mark"].tolist() == [7, 8, 9, 10, 11]
        """,
        out,
    )


@pytest.mark.slow
def test_everything_works_with_few_open_files_and_reads_a_read_only_folder(tmp_path):
    write_npz(tmp_path / "data", [70] * 300)
    wide = {f"info/{number}": np.arange(3) for number in range(300)}
    np.savez(tmp_path / "wide.npz", action=np.arange(3), **wide)
    python(
        """
        import os, resource, subprocess, probes
        from replaytool import convert, open_store, verify
        from replaytool.layout import arrays

        arrays.CHUNK_BYTES, arrays.SHARD_BYTES = 4096, 65536
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        convert("wide.npz", "wide.zarr")
        convert("data", "raw.zarr", jobs=2, exclude="ep7")
        convert("data", "raw.zarr", append=True)
        convert("raw.zarr", "packed.zarr", compress=True)
        assert len(os.listdir("raw.zarr/steps/observation/frame")) > 300
        assert verify("raw.zarr", "data").ok
        subprocess.run("chmod -R a-w .", shell=True, check=True)
        listing = lambda: subprocess.check_output("find . -printf '%p %T@ %s\\n'", shell=True)
        before = listing()
        paths = "wide.zarr", "raw.zarr", "packed.zarr"
        stores = [open_store(path, mmap=mmap) for path in paths for mmap in (True, False)]
        for store in stores:
            assert sum(b["mask"].sum() for b in store.lanes(16, 50)) == store.num_steps
            assert verify(store.path).ok
        assert probes.held()["descriptors"] < 50
        assert listing() == before
        subprocess.run("chmod -R u+w .", shell=True, check=True)
        """,
        prefix=bound_by_permissions(),
        cwd=tmp_path,
    )


@pytest.mark.slow
def test_a_cold_store_is_read_ahead_and_a_warm_one_is_not(out):
    with create_store(out) as writer:
        writer.add_episode({"observation": np.ones((4096, 128, 128), np.uint8)})
    counts = python(
        """
        import os, pathlib, resource, sys
        from replaytool import open_store

        hints, advise = [], os.posix_fadvise
        for path in pathlib.Path(sys.argv[1]).rglob("c.*"):
            with open(path, "rb") as file:
                advise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        os.posix_fadvise = lambda *arguments: hints.append(advise(*arguments))
        batches = open_store(sys.argv[1], mmap=False).sequences(16, stride=16).batches(4)
        for _ in range(2):
            hints.clear()
            before = resource.getrusage(resource.RUSAGE_SELF).ru_inblock
            assert all(batch["observation"].all() for batch in batches)
            print(len(hints), resource.getrusage(resource.RUSAGE_SELF).ru_inblock - before)
        """,
        out,
    )
    cold_hints, cold_reads, warm_hints, _ = map(int, counts.split())
    if not cold_reads:
        pytest.skip("this file system has no disk behind it")
    assert cold_hints > 256 > warm_hints


@pytest.mark.parametrize("pause_in", ["map_shards", "numcodecs", "google_crc32c"])
@pytest.mark.slow
def test_a_child_reads_though_it_was_forked_during_another_threads_first_read(out, pause_in):
    write_store(out, [40], compress=["observation/frame"])
    python(
        """
        import os, signal, sys, threading, time, warnings
        from replaytool import open_store

        warnings.simplefilter("ignore", DeprecationWarning)
        paused = threading.Event()

        def pause(frame, event, argument):
            names = frame.f_code.co_name, frame.f_globals.get("__name__")
            if sys.argv[2] in names and not paused.is_set():
                paused.set()
                time.sleep(0.3)

        def read():
            return open_store(sys.argv[1]).sequences(4)[9]["observation/mark"][0]

        threading.Thread(target=lambda: [sys.setprofile(pause), read()]).start()
        assert paused.wait(20)
        if not (child := os.fork()):
            signal.alarm(20)
            os._exit(int(read()))
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 9
        """,
        out,
        pause_in,
    )


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "50000 100000"}, 1),
        ("3:cpu:/docker/x", {"cpu/cpu.cfs_quota_us": "400", "cpu/cpu.cfs_period_us": "100"}, 4),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, 64),
    ],
)
def test_the_default_number_of_jobs_respects_a_cpu_quota(
    tmp_path, monkeypatch, groups, files, cores
):
    for name, text in (files | {"self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(system, "_PROC", tmp_path)
    monkeypatch.setattr(system, "_CGROUPS", tmp_path)
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: range(64))
    assert system.usable_cores() == cores


def test_every_import_during_reading_holds_the_fork_lock(out):
    write_store(out, [40], compress=["observation/frame"])
    python(
        """
        import sys
        from replaytool import lazy, open_store

        unguarded = []
        sys.addaudithook(
            lambda event, details: event == "import"
            and not lazy._importing._is_owned()
            and unguarded.append(details[0])
        )
        store = open_store(sys.argv[1])
        store.summary(episodes=True), store.statistics(), store.episodes[0].metadata
        list(store.select("*0").sequences(4, pad=(1, 1)).batches(9)), list(store.lanes(1, 9))
        assert unguarded == []
        """,
        out,
    )
