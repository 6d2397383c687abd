"""Large stores: 8 GB of pixels, a hundred million steps, and a million recorded frames."""

import itertools
import os
import shutil
import time
from pathlib import Path

import numpy as np

from benchmarks.harness import (
    MB,
    MemoryCopy,
    fresh,
    memory,
    nbytes,
    random_numbers,
    report,
    seconds_per_call,
    seconds_when_warm,
    stepper,
    warm,
)
from benchmarks.stores import FRAME, write_store
from replaytool import create_store, open_store, verify


def run(folder: Path) -> None:
    for section in (eight_gigabytes, many_steps, recording):
        section(folder / "store.zarr")
        shutil.rmtree(folder / "store.zarr")


def peak_while_reading(path: str, how: str) -> int:
    sequences = open_store(path).sequences(64)
    if how == "batches":
        for _ in itertools.islice(sequences.batches(32), 400):
            pass
    else:
        for number in itertools.islice(random_numbers(len(sequences)), 12000):
            sequences[number][FRAME].max()
    return memory("VmHWM")


def eight_gigabytes(path: Path) -> None:
    began = time.perf_counter()
    write_store(path, 640)
    writing = time.perf_counter() - began
    ours = stepper(open_store(path).sequences(64).batches(32, epochs=None))
    copy = MemoryCopy().of(nbytes(ours()))
    times = seconds_when_warm(path, {"copy": copy, "ours": ours})
    report(
        "8 GB store, pixels 32 x 64, share of a memory copy", times["copy"] / times["ours"], 0.65
    )
    for how in ("batches", "views"):
        peak = fresh(peak_while_reading, path, how) / MB
        report(f"8 GB store, peak RSS in MB reading {how}", peak, most=round(2**30 / MB + 300))
    times = seconds_per_call({"read": lambda: warm(path), "verify": lambda: verify(path)}, rounds=3)
    speed = f"{sum(map(os.path.getsize, path.rglob('*'))) / times['verify'] / 1e9:.1f} GB/s"
    report(
        "`verify`, share of a plain read of the files",
        times["read"] / times["verify"],
        0.5,
        detail=speed,
    )
    began = time.perf_counter()
    write_store(path, 7, append=True)
    appending = time.perf_counter() - began
    detail = f"{appending:.2f} s against {writing:.1f} s"
    report(
        "appending 1% to 8 GB, share of the time to write it",
        appending / writing,
        most=0.1,
        detail=detail,
    )


def first_batch(path: str | Path) -> None:
    next(iter(open_store(path).sequences(20).batches(32)))


def memory_of_first_batch(path: str) -> list[int]:
    before = [memory(key) for key in ("RssAnon", "VmRSS")]
    batches = iter(open_store(path).sequences(20).batches(32))
    next(batches)
    return [memory(key) - was for key, was in zip(("RssAnon", "VmRSS"), before, strict=True)]


def many_steps(path: Path) -> None:
    small = path.with_name("small.zarr")
    episode = {
        "observation": np.ones((1000, 4), np.float32),
        "action": np.ones(1000, np.int8),
        "reward": np.ones(1000, np.float32),
    }
    for store, count in ((small, 100), (path, 100_000)):
        with create_store(store) as writer:
            for _ in range(count):
                writer.add_episode(episode)
    times = seconds_per_call(
        {"large": lambda: first_batch(path), "small": lambda: first_batch(small)}
    )
    detail = f"{times['large'] * 1e3:.1f} ms against {times['small'] * 1e3:.1f} ms"
    what = "100 million steps, open and first batch"
    report(
        f"{what}, times a store a thousandth the size",
        times["large"] / times["small"],
        most=5,
        detail=detail,
    )
    private, resident = fresh(memory_of_first_batch, path)
    report(
        f"{what}, MB of RSS", resident / MB, most=50, detail=f"{private / MB:.1f} MB of it private"
    )


def record_a_million(path: str) -> tuple[int, float]:
    import gymnasium

    from replaytool.compat.gymnasium import RecordEpisodes

    class Flicker(gymnasium.Env):
        observation_space = gymnasium.spaces.Box(0, 255, (84, 84), np.uint8)
        action_space = gymnasium.spaces.Discrete(4)

        def reset(self, *, seed: int | None = None, options: None = None) -> tuple:
            return np.zeros((84, 84), np.uint8), {}

        def step(self, action: int) -> tuple:
            return np.full((84, 84), action % 256, np.uint8), 1.0, action == 999, False, {}

    before, began = memory("VmRSS"), time.perf_counter()
    with RecordEpisodes(Flicker(), path) as env:
        for _ in range(1000):
            env.reset()
            for action in range(1000):
                env.step(action)
    return memory("VmHWM") - before, time.perf_counter() - began


def recording(path: Path) -> None:
    added, seconds = fresh(record_a_million, path)
    report(
        "recording a million 84x84 steps, MB added at the peak",
        added / MB,
        most=50,
        detail=f"{seconds:.0f} µs a step",
    )
