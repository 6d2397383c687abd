"""ML-Agents, RLlib and MushroomRL: time and memory as their files grow."""

import base64
import json
import os
import pickle
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import lz4.frame
import numpy as np

from benchmarks.harness import CORPUS, MB, fresh, memory, report, timed_convert
from replaytool.sources.formats.mlagents.messages import message_class

_UNITY = """
import sys, time
from mlagents.trainers.demo_loader import demo_to_buffer
began = time.perf_counter()
demo_to_buffer(sys.argv[1], 1)
print(time.perf_counter() - began)
"""


def write_demo(path: Path, size: int) -> None:
    """A real recording's records, over and over."""
    data = (CORPUS / "frameworks/samples/mlagents/genC_Food_hybrid.demo").read_bytes()
    meta = message_class("Meta").FromString(data[1 : 1 + data[0]])
    brain, records = data[33 : 34 + data[33]], data[34 + data[33] : -data[0]]
    meta.number_steps *= (copies := size // len(records))
    header = meta.SerializeToString()
    path.mkdir()
    with open(path / "food.demo", "wb") as file:
        file.write((bytes([len(header)]) + header).ljust(33, b"\0") + brain)
        file.writelines([records] * copies)


def write_rllib(path: Path, size: int) -> None:
    """A real run's 600-step lines, over and over under new ids, in files of 64 MB."""
    lines = [
        json.loads(line)
        for line in (CORPUS / "frameworks/samples/rllib/pendulum/large.json").open()
    ]
    templates = [json.dumps({**line, "eps_id": "IDS"}) + "\n" for line in lines]
    path.mkdir()
    for number in range(size // len(templates[0])):
        name = f"output-2024-01-01_00-00-00_worker-1_{number * len(templates[0]) >> 26}.json"
        ids = json.dumps([10**9 + 3 * number + step // 200 for step in range(600)])
        with open(path / name, "a") as file:
            file.write(templates[number % len(templates)].replace('"IDS"', ids))


def bare_rllib(folder: str) -> float:
    """Parsing each line and unpacking its columns into arrays, as RLlib's own reader does."""
    began = time.perf_counter()
    for path in Path(folder).iterdir():
        with open(path, "rb") as file:
            for line in file:
                for key, value in json.loads(line).items():
                    if isinstance(value, list):
                        np.array(value)
                    elif key != "type":
                        pickle.loads(lz4.frame.decompress(base64.b64decode(value)))
    return time.perf_counter() - began


def growth(label: str, write: Callable[[Path, int], None], folder: Path) -> None:
    results = []
    for size in (100 * MB, 1000 * MB):
        write(folder / "source", size)
        results.append(fresh(timed_convert, folder / "source", folder / "out.zarr", {}))
        shutil.rmtree(folder / "source")
    (small, _, _), (large, peak, steps) = results
    report(
        f"{label} of 1 GB, peak MB",
        peak / MB,
        most=300,
        detail=f"{steps / large:,.0f} steps/s on one core",
    )
    report(f"{label} of 1 GB, times the time of 100 MB", large / small, most=12)


def run(folder: Path) -> None:
    if not CORPUS.is_dir():
        print(f"| ML-Agents and RLlib | | | skipped: no corpus at {CORPUS} |")
        return
    growth("`.demo`", write_demo, folder)
    growth("RLlib folder", write_rllib, folder)
    write_demo(folder / "demo", 30 * MB)
    if unity := os.environ.get("REPLAYTOOL_MLAGENTS"):
        command = [sys.executable, "-c", _UNITY, folder / "demo" / "food.demo"]
        theirs = float(
            subprocess.check_output(command, env={**os.environ, "PYTHONPATH": unity}).split()[-1]
        )
        ours = fresh(timed_convert, folder / "demo", folder / "out.zarr", {})[0]
        report("`.demo` conversion, times `demo_to_buffer`", theirs / ours, 3)
    else:
        print("| `demo_to_buffer` | | | skipped: REPLAYTOOL_MLAGENTS is not set |")
    write_rllib(folder / "rllib", 100 * MB)
    shares = [
        fresh(bare_rllib, folder / "rllib")
        / fresh(timed_convert, folder / "rllib", folder / "out.zarr", {})[0]
        for _ in range(3)
    ]
    report("RLlib JSON, share of bare parsing and unpacking", statistics.median(shares), 0.5)
    pickles(folder)


def baseline_memory() -> int:
    from replaytool import convert  # noqa: F401

    return memory("VmHWM")


def peak_of_pickle_load(path: str) -> int:
    before = memory("VmHWM")
    with open(path, "rb") as file:
        pickle.load(file)
    return memory("VmHWM") - before


def pickles(folder: Path) -> None:
    states = np.random.default_rng(0).random((200_001, 4))
    rows = [
        (states[n].copy(), np.array([n % 2]), 1.0, states[n + 1].copy(), False, n % 200 == 199)
        for n in range(200_000)
    ]
    path = folder / "dataset.pkl"
    size = path.write_bytes(pickle.dumps(rows))
    seconds, peak, steps = fresh(timed_convert, path, folder / "out.zarr", {})
    plain = fresh(peak_of_pickle_load, path) / size
    report(
        "MushroomRL pickle of small states, memory in file sizes",
        (peak - fresh(baseline_memory)) / size,
        detail=f"{steps / seconds:,.0f} steps/s; `pickle.load` alone takes {plain:.1f}",
    )
