"""A real Dask scheduler with two worker processes, all on loopback."""

import gc
import os
import re
import subprocess
import sys
import time
from functools import partial

import pytest
import servers
from helpers import WINDOWS, cli, contents, files_of, linux_only, write_npz

from replaytool import Format, convert, verify
from replaytool.sources.base import Steps, Task

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(WINDOWS, reason="Dask's scheduler does not start under Wine"),
    pytest.mark.filterwarnings("ignore:unclosed (event loop|<socket):ResourceWarning"),
]

LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


@pytest.fixture(autouse=True)
def collect_event_loops():
    """An old Dask's client leaves its event loop open, and a later test would get the warning."""
    yield
    gc.collect()


@pytest.fixture
def cluster(tmp_path):
    def start(*arguments):
        command = [sys.executable, "-m", "dask", *map(str, arguments), *LOOPBACK]
        return subprocess.Popen(command, stderr=subprocess.DEVNULL, cwd=tmp_path)

    file = tmp_path / "scheduler.json"
    processes = [start("scheduler", "--port", 0, "--scheduler-file", file)]
    try:
        address = None
        while not address:
            assert processes[0].poll() is None
            time.sleep(0.1)
            words = file.read_text().split('"') if file.exists() else []
            address = next((word for word in words if word.startswith("tcp://")), None)
        options = "--nthreads", 1, "--no-nanny", "--local-directory", tmp_path
        processes += [start("worker", address, *options) for _ in range(2)]
        yield address, processes[1:]
    finally:
        for process in processes:
            process.kill()
            process.wait()


def written_bytes(pid):
    with open(f"/proc/{pid}/io") as file:
        return next(int(line.split()[1]) for line in file if line.startswith("wchar"))


@linux_only
def test_a_conversion_survives_losing_a_worker(cluster, tmp_path, out):
    address, workers = cluster
    data = write_npz(tmp_path / "data", [600] * 120)
    command = [sys.executable, "-m", "replaytool", "convert", data, out, "--scheduler", address]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as client:
        victim = None
        while not victim:
            assert client.poll() is None, client.stderr.read()
            victim = next((w for w in workers if written_bytes(w.pid) > 5_000_000), None)
        victim.kill()
        assert not out.exists()
        os.waitid(os.P_PID, client.pid, os.WEXITED | os.WNOWAIT)
        by_client = written_bytes(client.pid)
        assert client.wait() == 0, client.stderr.read()
    assert by_client < 5_000_000  # of 75 MB, so the workers wrote the data
    convert(data, tmp_path / "local.zarr")
    assert contents(out) == contents(tmp_path / "local.zarr")
    assert verify(out).ok


@pytest.mark.parametrize("lossy", ["jpeg", "video"])
def test_frames_are_encoded_on_a_cluster(cluster, tmp_path, out, lossy):
    data, codec = write_npz(tmp_path / "data", [300] * 4), f"observation/frame={lossy}"
    command = [sys.executable, "-m", "replaytool", "convert", data, out, "--codec", codec]
    subprocess.run([*command, "--scheduler", cluster[0]], check=True, capture_output=True)
    assert contents(out) == contents(convert(data, tmp_path / "local.zarr", codec=codec).output)


def test_a_bad_replay_on_a_cluster_is_reported_as_it_is_locally(cluster, tmp_path, out):
    data = write_npz(tmp_path / "data", [300] * 4)
    (data / "ep1.npz").write_bytes(b"PK")
    command = [sys.executable, "-m", "replaytool", "convert", data, out, "--scheduler", cluster[0]]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (
        done.returncode == 1
        and re.search("ep1.npz: .*damaged", done.stderr)
        and "Traceback" not in done.stderr
    )
    assert not list(tmp_path.glob("*out.zarr*"))


def test_a_malformed_address(tmp_path, out):
    result = cli(
        "convert", write_npz(tmp_path / "data", [3]), out, "--scheduler", "nonsense://127.0.0.1:1"
    )
    assert result.exit_code == 1 and re.search("nonsense://127.0.0.1:1: .*Dask", result.stderr)


def test_a_stopped_run_waits_for_the_jobs_that_are_writing(cluster, tmp_path, out):
    data, events = write_npz(tmp_path / "data", [300] * 6), tmp_path / "events"

    def read(name):
        with open(events, "a", buffering=1) as log:
            log.write("began\n")
            try:
                for _ in range(60):
                    time.sleep(1)
                    yield Steps(name, {"action": [0]})
            finally:
                log.write("ended\n")

    def stop(progress):
        if events.exists() and events.read_text():
            raise KeyboardInterrupt

    slow = Format(
        "slow", lambda files, _: (Task(f.name, [f], partial(read, f.name)) for f in files)
    )
    with pytest.raises(KeyboardInterrupt):
        convert(data, out, format=slow, scheduler=cluster[0], on_progress=stop)
    released = events.read_text(), files_of(tmp_path / ".out.zarr.partial")
    assert released[0].count("began") == released[0].count("ended") > 0
    time.sleep(2)
    assert (events.read_text(), files_of(tmp_path / ".out.zarr.partial")) == released


@pytest.fixture
def keys_in_the_environment(monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", servers.KEY)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", servers.SECRET)


def test_workers_fetch_remote_files_for_themselves(
    keys_in_the_environment, bucket, cluster, tmp_path, out, monkeypatch
):
    data = write_npz(bucket.folder / "data", [3000] * 4)
    convert(data, tmp_path / "local.zarr")
    fetched_here = []
    monkeypatch.setattr("replaytool.conversion.jobs.reading_files", fetched_here.append)
    convert(f"{bucket.url}/data", out, scheduler=cluster[0], storage_options=bucket.options)
    assert contents(out) == contents(tmp_path / "local.zarr") and not fetched_here
