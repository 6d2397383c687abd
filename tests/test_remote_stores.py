"""`open_store(url)`: the same batches as a local store, through a bounded and shared cache."""

import asyncio
import itertools
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import cli, contents, posix_only, python, write_store
from released.values import digest
from servers import SECRET

from replaytool import Goal, ReplayError, ReplayWarning, create_store, mix, open_store, verify
from replaytool.errors import DamagedStoreError, RemoteError

pytestmark = pytest.mark.usefixtures("small_shards")
FRAME = "observation/frame"
LENGTHS = [90, 1, 200, 64, 45]


@pytest.fixture
def local(site):
    return write_store(site.folder / "a.zarr", LENGTHS)


@pytest.fixture
def url(site, local):
    return f"{site.url}/a.zarr"


def cached_bytes(cache):
    sizes = []
    for path in (cache / "shards").iterdir():
        try:
            sizes.append(path.stat().st_size)
        except FileNotFoundError:
            return 0  # it changed while it was measured
    return sum(sizes)


def everything(store):
    goals = {"goal": Goal(random=0.5)}
    return [
        contents(store),
        store.array("reward").tobytes(),
        store.episodes[2].metadata,
        digest(store.sequences(5, pad=(2, 2)).batches(50)),
        digest(store.sequences(3).batches(48, shuffle_bytes=1e5, rank=1, world_size=2)),
        digest(store.transitions(n_step=3, stack=2).batches(64, goals=goals)),
        digest(store.lanes(3, 50, fields=["observation", "return_to_go"])),
        digest(itertools.islice(mix([store.sequences(2)] * 2).batches(8, shuffle_bytes=2e5), 9)),
        {name: rows.tobytes() for name, rows in store.sequences(70)[30].items()},
        {**store.summary(), "path": None},
    ]


@pytest.mark.filterwarnings("ignore:.*again and again")
@pytest.mark.parametrize("codec", [None, "zstd", {FRAME: "jpeg"}, {FRAME: "video"}], ids=str)
@pytest.mark.parametrize("cache_bytes", [None, 200_000])
def test_a_store_in_a_bucket_reads_as_a_local_one(bucket, cache, codec, cache_bytes):
    local = write_store(bucket.folder / "a.zarr", LENGTHS, codec=codec)
    options = {"cache_bytes": cache_bytes, "storage_options": bucket.options, "threads": 2}
    assert everything(open_store(f"{bucket.url}/a.zarr/", **options)) == everything(local)
    assert cached_bytes(cache) <= (cache_bytes or np.inf)


def test_opening_takes_as_many_requests_for_any_number_of_shards(site):
    counts = []
    for name, length in (("small", 20), ("large", 2000)):
        write_store(site.folder / name, [length] * 3)
        site.reset()
        store = open_store(f"{site.url}/{name}")
        assert FRAME in store.fields and len(store.sequences(4)) == 3 * (length - 3)
        assert not [path for path in site.fetched() if "/steps/" in path]
        counts.append(len(site.requests))
    assert counts[0] == counts[1]


def test_only_what_is_read_is_fetched_once_and_is_then_mapped(site, url):
    store = open_store(url)
    list(store.sequences(2, fields="reward").batches(32))
    assert {path for path in site.fetched() if "/steps/" in path} == {"/a.zarr/steps/reward/c.0"}
    list(store.sequences(2).batches(32))
    shards = [path for path in site.fetched() if "/c." in path]
    assert len(shards) == len(set(shards))
    site.reset()
    assert np.shares_memory(store.sequences(5)[6][FRAME], store.sequences(2)[7][FRAME])
    assert site.requests == []


def test_what_is_cached_works_offline(site, local, url):
    list(open_store(url).sequences(2, fields="reward").batches(32))
    site.fault = lambda method, path: "drop"
    with pytest.warns(ReplayWarning) as caught:
        store = open_store(url)
    assert (caught[0].message.code, caught[0].filename) == ("store-offline", __file__)
    assert (store.array("reward") == local.array("reward")).all()
    with pytest.raises(RemoteError, match="steps/observation/frame.*failed 4 times"):
        store.array(FRAME)
    site.fault = lambda method, path: 403
    with pytest.raises(RemoteError, match="access was refused"):
        open_store(url)


@posix_only("deletes a file that is mapped")
def test_an_array_outlives_its_shard(site, cache, local, url):
    store = open_store(url, cache_bytes=150_000)
    store.array("reward")
    held = store.array("reward")
    [entry] = [p for p in (cache / "shards").iterdir() if held.tobytes() in p.read_bytes()]
    other = open_store(url, cache_bytes=150_000)
    list(other.sequences(1, fields=FRAME).batches(8, shuffle=False))
    assert not held.flags.owndata and not entry.exists()
    assert (held == local.array("reward")).all()


@pytest.mark.parametrize("ranks", [1, 2])
def test_shuffle_bytes_fetches_little_more_than_the_store(site, cache, ranks):
    write_store(site.folder / "big", [320] * 24)
    size = open_store(site.folder / "big").summary()["disk_bytes"]
    for rank in range(ranks):
        store = open_store(f"{site.url}/big", cache_dir=cache / str(rank), cache_bytes=size // 10)
        for _ in store.sequences(8).batches(32, rank=rank, world_size=ranks, shuffle_bytes=4e5):
            assert cached_bytes(cache / str(rank)) <= size // 10
    assert site.sent_bytes < 1.2 * size


def test_a_shuffle_that_would_thrash_warns_once(url):
    store = open_store(url, cache_bytes=200_000)
    store.sequences(2, fields="reward").batches(4)
    store.select([3]).sequences(2).batches(4)
    store.sequences(2).batches(4, shuffle=False)
    with pytest.warns(ReplayWarning, match="shuffle_bytes") as caught:
        store.sequences(2).batches(4)
    assert (caught[0].message.code, caught[0].filename) == ("cache-too-small", __file__)
    store.transitions().batches(4)
    with pytest.raises(ReplayError, match="larger cache_bytes"):
        open_store(url, cache_dir=None, cache_bytes=30_000).array(FRAME)


@pytest.mark.parametrize("change", ["overwrite", "append", "delete"])
def test_a_store_that_changes_is_never_mixed_with_its_old_self(site, url, change):
    store = open_store(url)
    first = store.episodes[0][FRAME][0].copy()
    if change == "delete":
        shutil.rmtree(site.folder / "a.zarr")
    else:
        write_store(site.folder / "a.zarr", LENGTHS, first=7, **{change: True})
    with pytest.raises(RemoteError, match="changed, replaced or deleted"):
        store.array(FRAME)
    assert (store.episodes[0][FRAME][0] == first).all()
    if change != "delete":
        assert contents(open_store(url)) == contents(site.folder / "a.zarr")


def test_damage_on_the_server_never_enters_the_cache(site, url):
    shard = site.folder / "a.zarr/steps/observation/frame/c.1.0.0"
    intact = shard.read_bytes()
    store = open_store(url)
    for data in (b"\1" + intact[1:], intact[:-9], shard.with_name("c.2.0.0").read_bytes(), None):
        shard.unlink() if data is None else shard.write_bytes(data)
        with pytest.raises(DamagedStoreError, match=f"{url}/steps/observation/frame/c.1.0.0"):
            store.array(FRAME)
        assert [finding.code for finding in verify(url).damage] == ["damaged-shard"]
    shard.write_bytes(intact)
    assert contents(store) == contents(site.folder / "a.zarr") and verify(url).ok


def test_a_damaged_or_deleted_cache_is_fetched_again(cache, local, url):
    contents(open_store(url))
    for entry in (cache / "shards").glob("*-*"):
        entry.write_bytes(entry.read_bytes()[:100])
    assert contents(open_store(url, mmap=False)) == contents(local)
    store = open_store(url, cache_dir=cache / "other")
    shutil.rmtree(cache / "other")
    assert contents(store) == contents(local)


@posix_only("deletes a file that is open")
@pytest.mark.parametrize("moment", ["/steps/", "zarr.json"])
def test_a_cache_can_be_deleted_during_a_fetch(site, cache, local, url, moment):
    store = open_store(url)

    def delete_once(method, path):
        if moment in path:
            site.fault = None
            shutil.rmtree(cache)

    site.fault = delete_once
    assert store.array("reward").tobytes() == local.array("reward").tobytes()
    assert site.fault is None


@pytest.mark.parametrize("fault", ["drop", "short", "flip", 429, 500, 503])
def test_a_fault_that_passes_is_retried(site, local, url, fault):
    store = open_store(url)
    seen = set()
    site.fault = lambda method, path: (
        fault if "/c.1" in path and path not in seen and not seen.add(path) else None
    )
    assert contents(store) == contents(local) and seen


def test_a_server_that_stays_silent_is_given_up_on(site, url, monkeypatch):
    monkeypatch.setattr("replaytool.remote.connection.SILENCE_SECONDS", 0.05)
    site.fault = lambda method, path: "stall"
    with pytest.raises(RemoteError, match="(?i)failed 4 times.*timeout"):
        open_store(url)


def test_verify_does_not_call_a_failed_request_damage(site, url):
    site.fault = lambda method, path: 503 if "/steps/reward/c" in path else None
    with pytest.raises(RemoteError, match="503"):
        verify(url)


def test_threads_and_a_running_event_loop_can_read(local, url):
    store = open_store(url, cache_bytes=250_000)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(contents, [store] * 4)) == [contents(local)] * 4

    async def as_in_a_notebook():
        return contents(open_store(url))

    assert asyncio.run(as_in_a_notebook()) == contents(local)


@posix_only("forks")
@pytest.mark.slow
def test_processes_share_a_cache_and_leave_no_thread(bucket):
    write_store(bucket.folder / "a.zarr", [300] * 6)
    code = """
        import multiprocessing, os, sys, threading
        from helpers import contents
        from replaytool import open_store

        def read(store, expected):
            assert contents(store) == expected and threading.active_count() == 1

        url, path, key, secret, endpoint = sys.argv[1:]
        options = {"key": key, "secret": secret, "endpoint_url": endpoint}
        store, expected = open_store(url, storage_options=options), contents(path)
        store.array("reward")
        assert threading.active_count() == 1
        fork = multiprocessing.get_context("fork")
        children = [fork.Process(target=read, args=(store, expected)) for _ in range(3)]
        children.append(multiprocessing.get_context("spawn").Process(target=contents, args=[store]))
        for child in children:
            child.start()
        read(store, expected)
        for child in children:
            child.join()
            assert child.exitcode == 0
    """
    python(code, f"{bucket.url}/a.zarr", bucket.folder / "a.zarr", *bucket.options.values())
    shards = [path for path in bucket.server.fetched() if "/c." in path]
    assert len(shards) == len(set(shards))


@posix_only("kills with a signal")
@pytest.mark.slow
def test_a_killed_reader_leaves_no_torn_entry_and_blocks_nobody(site, cache, local, url):
    code = """
        import os, subprocess, sys
        reader = '''if True:
            import os, sys
            from replaytool import open_store
            from replaytool import system
            store = open_store(sys.argv[1])
            system.sync_file = lambda path: (os.truncate(path, 500), os.kill(os.getpid(), 9))
            store.array("observation/frame")
        '''
        assert subprocess.call([sys.executable, "-c", reader, sys.argv[1]]) == -9
    """
    python(code, url)
    assert list((cache / "shards").glob("*.part"))
    assert contents(open_store(url)) == contents(local)
    assert not list((cache / "shards").glob("*.*"))


def test_a_pickle_holds_no_credentials(bucket, monkeypatch):
    local = write_store(bucket.folder / "a.zarr", LENGTHS)
    store = open_store(f"{bucket.url}/a.zarr", storage_options=bucket.options)
    saved = pickle.dumps(store.select([2, 0]).sequences(3).batches(9))
    assert SECRET.encode() not in saved and SECRET not in repr(
        (store, store.path, store.path.access)
    )
    expected = digest(local.select([2, 0]).sequences(3).batches(9))
    assert digest(pickle.loads(saved)) == expected
    monkeypatch.setattr("replaytool.urls._known", {})  # as in another program
    with pytest.raises(RemoteError, match="left out of pickles"):
        pickle.loads(saved)


def test_the_commands_take_a_url(bucket, tmp_path):
    with create_store(bucket.folder / "a.zarr", fps=10) as writer:
        steps = np.arange(12, dtype=np.float32).reshape(6, 2)
        writer.add_episode({"observation": steps, "action": steps[:5], "reward": steps[:5, 0]})
    url = f"{bucket.url}/a.zarr"
    for command in ("stats", "show", "verify", "inspect"):
        assert cli(command, url, *bucket.flags).exit_code == 0
    assert (
        cli("export", url, tmp_path / "a.demo", "--format=mlagents", *bucket.flags).exit_code == 0
    )
    assert cli("convert", url, tmp_path / "copy.zarr", *bucket.flags).exit_code == 0
    assert contents(tmp_path / "copy.zarr") == contents(bucket.folder / "a.zarr")
