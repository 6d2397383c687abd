"""Timing contenders in turn, measuring fresh processes, and reporting against targets."""

import json
import os
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

CORPUS = Path(os.environ.get("REPLAYTOOL_CORPUS", Path(__file__).parents[2] / "shared" / "corpus"))
MB = 10**6


def seconds_per_call(
    contenders: Mapping[str, Callable[[], Any]], rounds: int = 7, seconds: float = 0.15
) -> dict[str, float]:
    """Each contender's median over rounds that alternate, so that drift hits all alike."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds + 1):
        for name, call in contenders.items():
            calls, began = 0, time.perf_counter()
            while not calls or time.perf_counter() - began < seconds:
                call()
                calls += 1
            times[name].append((time.perf_counter() - began) / calls)
    return {name: statistics.median(values[1:]) for name, values in times.items()}


def stepper(batches: Iterable[Any]) -> Callable[[], Any]:
    """One batch a call, with the previous one still held, as in a `for` loop."""
    iterator, held = iter(batches), [None]

    def step() -> Any:
        held[0] = next(iterator)
        return held[0]

    return step


def aligned(size: int) -> np.ndarray:
    raw = np.ones(size + 64, np.uint8)
    return raw[-raw.ctypes.data % 64 :][:size]


class MemoryCopy:
    """The yardstick: one contiguous copy between aligned buffers, from anywhere in 0.8 GB."""

    def __init__(self) -> None:
        self._source = aligned(800 * MB)

    def of(self, size: int) -> Callable[[], None]:
        target, places = aligned(size), random_numbers((len(self._source) - size) // 64)

        def copy() -> None:
            start = next(places) * 64
            target[:] = self._source[start : start + size]

        return copy


def random_numbers(limit: int) -> Iterator[int]:
    random = np.random.default_rng(0)
    while True:
        yield from random.integers(limit, size=4096).tolist()


def nbytes(batch: Mapping[str, np.ndarray]) -> int:
    return sum(values.nbytes for values in batch.values())


def size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def memory(key: str) -> int:
    """A figure of /proc/self/status, in bytes."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(f"{key}:"))


def fresh(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a module-level function in a new interpreter. Arguments and result are JSON."""
    code = (
        f"import json, sys; from {function.__module__} import {function.__name__} as f; "
        "print(json.dumps(f(*json.loads(sys.argv[1]))))"
    )
    command = [sys.executable, "-c", code, json.dumps(arguments, default=str)]
    return json.loads(subprocess.check_output(command).splitlines()[-1])


def timed_convert(source: str, output: str, options: dict[str, Any]) -> tuple[float, int, int]:
    """Seconds, peak resident bytes and steps of a conversion. With one job, it is the worker."""
    from replaytool import convert

    began = time.perf_counter()
    steps = convert(source, output, overwrite=True, **options).num_steps
    return time.perf_counter() - began, memory("VmHWM"), steps


def warm(folder: Path) -> None:
    """Read a folder's files, which brings back any that the kernel has dropped from its cache."""
    buffer = bytearray(1 << 20)
    for path in folder.rglob("*"):
        if path.is_file():
            with open(path, "rb", buffering=0) as file:
                while file.readinto(buffer):
                    pass


def seconds_when_warm(
    folder: Path, contenders: Mapping[str, Callable[[], Any]]
) -> dict[str, float]:
    """`seconds_per_call`, repeated if the kernel dropped some of the folder's pages meanwhile."""
    for _ in range(6):
        warm(folder)
        before = resource.getrusage(resource.RUSAGE_SELF).ru_inblock
        times = seconds_per_call(contenders)
        if resource.getrusage(resource.RUSAGE_SELF).ru_inblock == before:
            break
    return times


def evict(folder: Path) -> None:
    """Drop a folder's files from the page cache."""
    for path in folder.rglob("*"):
        if path.is_file():
            with open(path, "rb") as file:
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def report(
    what: str, value: float, least: float | None = None, most: float | None = None, detail: str = ""
) -> None:
    """One row of a Markdown table."""
    target = f"at least {least:g}" if least else f"at most {most:g}" if most else ""
    missed = (least and value < least) or (most and value > most)
    figure = f"{value:,.0f}" if value >= 100 else f"{value:.3g}" if value >= 1 else f"{value:.2g}"
    print(
        f"| {what} | {figure} | {target}{' (**missed**)' * bool(missed)} | {detail} |", flush=True
    )
