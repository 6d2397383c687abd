"""Stores and sources in a bucket, beside downloading them first. Each request is delayed by 30 ms.

The server is `rclone serve s3` on loopback, in a process of its own with the relay that delays it.
"""

import json
import multiprocessing
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import s3fs

from benchmarks.footage import CAMERA, VIDEO, write_lerobot
from benchmarks.harness import MB, report, seconds_when_warm, size_of, stepper
from benchmarks.stores import write_store
from benchmarks.training import write_locomotion
from replaytool import convert, create_store, open_store
from tests import servers
from tests.startup import loopback

DOWNLOAD = """
import json, sys, s3fs
s3fs.S3FileSystem(**json.loads(sys.argv[1])).get(sys.argv[2], sys.argv[3], recursive=True)
"""


def serve(root: Path, pipe: Connection) -> None:
    # An MD5 of each file would make the server the slowest part. A real one has it stored.
    with servers.s3_server(root, "--etag-hash", "") as server:
        server.delay = 0.03
        pipe.send(server.options)
        while pipe.recv():
            pipe.send((len(server.requests), server.sent_bytes))
            server.reset()


class Bucket:
    def __init__(self, folder: Path, pipe: Connection) -> None:
        self.folder, self._pipe = folder, pipe
        self.options = pipe.recv()

    def traffic(self) -> tuple[int, int]:
        """The requests, and the bytes that were sent, since the last call."""
        self._pipe.send(True)
        return self._pipe.recv()

    def open(self, name: str, cache: Path, **options: Any) -> Any:
        return open_store(
            f"s3://lab/{name}", cache_dir=cache, storage_options=self.options, **options
        )


@contextmanager
def start_bucket(folder: Path) -> Iterator[Bucket]:
    (folder / "lab").mkdir(parents=True)
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.Process(target=serve, args=(folder, theirs))
    process.start()
    try:
        yield Bucket(folder / "lab", ours)
    finally:
        ours.send(False)
        process.join()


def medians(contenders: Mapping[str, Callable[[], Any]], scratch: Path, rounds: int) -> list[float]:
    """Each contender's time, from an empty scratch folder."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, call in contenders.items():
            shutil.rmtree(scratch, ignore_errors=True)
            scratch.mkdir()
            os.sync()
            began = time.perf_counter()
            call()
            times[name].append(time.perf_counter() - began)
    return [statistics.median(each) for each in times.values()]


def epochs(
    bucket: Bucket, scratch: Path, what: str, name: str, batches: Callable[..., Any]
) -> None:
    files = s3fs.S3FileSystem(**bucket.options, use_listings_cache=False)

    def download_and_read() -> None:
        files.get(f"lab/{name}", str(scratch / "copy"), recursive=True)
        for _ in batches(open_store(scratch / "copy")):
            pass

    def read_remote() -> None:
        for _ in batches(bucket.open(name, scratch)):
            pass

    plain, ours = medians({"plain": download_and_read, "ours": read_remote}, scratch, 5)
    what_first = f"{what}: first epoch, times a parallel download and a local epoch"
    report(what_first, ours / plain, most=1.25, detail=f"{ours:.2f} s against {plain:.2f}")
    stores = {"local": open_store(bucket.folder / name), "cached": bucket.open(name, scratch)}
    steps = {key: stepper(batches(store, epochs=None)) for key, store in stores.items()}
    times = seconds_when_warm(scratch.parent, steps)
    report(f"{what}: later epochs, share of a local store", times["local"] / times["cached"], 0.95)


def streaming(bucket: Bucket, scratch: Path) -> None:
    """Each rank has its own cache, as on separate machines."""
    write_store(bucket.folder / "large.zarr", 320)
    size = size_of(bucket.folder / "large.zarr/steps")
    for ranks, length in ((1, 16), (2, 16), (2, 1)):
        bucket.traffic()
        for rank in range(ranks):
            shutil.rmtree(scratch)
            samples = bucket.open("large.zarr", scratch, cache_bytes=size // 10).sequences(length)
            for _ in samples.batches(64, rank=rank, world_size=ranks, shuffle_bytes=size // 20):
                pass
        report(
            f"sequences of {length}, `world_size={ranks}`, a cache a tenth of the store: bytes "
            "fetched, in sizes of the fields",
            bucket.traffic()[1] / size,
            most=1.2,
            detail=f"a store of {size / MB:,.0f} MB",
        )


def opening(bucket: Bucket, scratch: Path) -> None:
    counts, shards = [], []
    for length in (1000, 102_000):
        with create_store(bucket.folder / f"{length}.zarr", codec="zstd") as writer:
            for _ in range(length // 1000):
                writer.add_episode({"action": np.zeros((1000, 32 << 10), np.uint8)})
        shards.append(len(list((bucket.folder / f"{length}.zarr/steps").rglob("c.*"))))
        bucket.traffic()
        bucket.open(f"{length}.zarr", scratch).sequences(8)
        counts.append(bucket.traffic()[0])
    detail = f"{counts[1]} for {shards[1]} shards, and {counts[0]} for {shards[0]}"
    report("requests to open a store, times", counts[1] / counts[0], most=1, detail=detail)


def converting(bucket: Bucket, scratch: Path, what: str, name: str, *flags: str) -> None:
    """Whole commands, each in a new process."""
    command = [sys.executable, "-m", "replaytool", "convert", "-j2", *flags]
    options = [f"--storage-option={key}={value}" for key, value in bucket.options.items()]
    download = [sys.executable, "-c", DOWNLOAD, json.dumps(bucket.options), f"lab/{name}"]

    def call(*words: Any) -> None:
        subprocess.run(words, check=True, capture_output=True)

    def download_and_convert() -> None:
        call(*download, scratch / name)
        call(*command, scratch / name, scratch / "out.zarr")

    def convert_remote() -> None:
        call(*command, f"s3://lab/{name}", scratch / "out.zarr", *options)

    plain, ours = medians({"plain": download_and_convert, "ours": convert_remote}, scratch, 3)
    what = f"converting {what}, times a download and a local conversion"
    report(what, ours / plain, most=1.25, detail=f"{ours:.1f} s against {plain:.1f}")


def run(folder: Path) -> None:
    loopback.enforce()
    scratch = folder / "scratch"
    with start_bucket(folder / "buckets") as bucket:
        write_store(bucket.folder / "pixels.zarr", 64)
        write_locomotion(bucket.folder / "d4rl.zarr")
        cases = {
            "Frames, 256 x 1": ("pixels.zarr", lambda s, **k: s.sequences(1).batches(256, **k)),
            "D4RL transitions": ("d4rl.zarr", lambda s, **k: s.transitions().batches(256, **k)),
        }
        if VIDEO.exists():
            write_lerobot(bucket.folder / "robot", 16)
            convert(bucket.folder / "robot", bucket.folder / "robot.zarr", codec="video", jobs=2)
            cases["Video, 64 x 1"] = (
                "robot.zarr",
                lambda s, **k: s.sequences(1, fields=CAMERA).batches(64, drop_last=True, **k),
            )
            converting(bucket, scratch, "16 LeRobot episodes", "robot", "--codec=video")
        (bucket.folder / "npz").mkdir()
        random = np.random.default_rng(0)
        for number in range(1000):
            steps = {"obs": random.random((1001, 17)), "action": random.random((1000, 6))}
            np.savez(bucket.folder / f"npz/episode_{number}.npz", **steps)
        converting(bucket, scratch, "1,000 npz files", "npz")
        for what, (name, batches) in cases.items():
            epochs(bucket, scratch, what, name, batches)
        opening(bucket, scratch)
        streaming(bucket, scratch)
    assert loopback.take_attempts() == []
