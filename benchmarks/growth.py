"""Every command at a usual size and at ten times that, along each way that a job can grow."""

import json
import os
import shutil
import time
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.harness import MB, fresh, memory, report
from replaytool import create_store

STEPS = 20


def steps(number: int, count: int = STEPS) -> dict[str, np.ndarray]:
    rows = np.arange(count, dtype=np.float32) + number
    return {"observation": rows.repeat(8).reshape(-1, 8), "action": rows, "reward": rows}


def npz_files(folder: Path, count: int) -> None:
    for number in range(count):
        np.savez(folder / f"{number}.npz", **steps(number))


def stores(folder: Path, count: int) -> None:
    """All have the same id, so each must be distinguished from all earlier ones."""
    for number in range(count):
        with create_store(folder / f"{number}.zarr") as writer:
            writer.add_episode(steps(number))


def flat_episodes(folder: Path, count: int) -> None:
    with h5py.File(folder / "a.hdf5", "w") as file:
        file.update({f"{name}s": rows for name, rows in steps(0, count * STEPS).items()})
        file["terminals"] = file["timeouts"] = np.arange(count * STEPS) % STEPS == STEPS - 1


def one_episode(folder: Path, count: int) -> None:
    np.savez(folder / "a.npz", **steps(0, count))


def odd_frames(folder: Path, count: int) -> None:
    """No power of two of these rows is a whole number of pages."""
    np.savez(folder / "a.npz", observation=np.ones((count, 361, 641, 3), np.uint8))


def fields(folder: Path, count: int) -> None:
    np.savez(folder / "a.npz", **{f"obs/{n}": np.arange(STEPS) for n in range(count)})


def rllib_lines(folder: Path, count: int) -> None:
    """One episode, a step to a line."""
    with open(folder / "a.json", "w") as file:
        for t in range(count):
            line = {"eps_id": [1], "t": [t], "obs": [[t, 0.5]], "actions": [0], "rewards": [1]}
            print(json.dumps({"type": "SampleBatch", **line}), file=file)


def lerobot_episodes(folder: Path, count: int) -> None:
    """All in one row group, as converted sets have them."""
    (folder / "meta/episodes").mkdir(parents=True)
    (folder / "data").mkdir()
    numbers, frames = np.divmod(np.arange(count * STEPS), STEPS)
    table = {"episode_index": numbers, "frame_index": frames, "action": frames / 2}
    pq.write_table(pa.table(table), folder / "data/0.parquet")
    index = {"episode_index": range(count), "length": [STEPS] * count}
    pq.write_table(pa.table(index), folder / "meta/episodes/0.parquet")
    info = {"codebase_version": "v3.0", "fps": 10, "total_episodes": count}
    info |= {
        "data_path": "data/0.parquet",
        "features": {"action": {"dtype": "float64", "shape": [1]}},
    }
    (folder / "meta/info.json").write_text(json.dumps(info))


SOURCES: list[tuple[str, Callable[[Path, int], None], int]] = [
    ("npz files", npz_files, 1000),
    ("stores with equal ids", stores, 100),
    ("episodes in one D4RL file", flat_episodes, 10_000),
    ("steps in one episode", one_episode, 1_000_000),
    ("frames of 361x641", odd_frames, 200),
    ("fields", fields, 200),
    ("RLlib lines in one episode", rllib_lines, 5000),
    ("LeRobot episodes in one table", lerobot_episodes, 3000),
]
COMMANDS = {
    "dry run": "convert {source} {store} --dry-run -j1",
    "convert": "convert {source} {store} -j1",
    "append": "convert {source} {store} --append -j1",
    "stats": "stats {store} --episodes",
    "show": "show {store} -o {store}.png",
    "verify": "verify {store} --against {source} -j1",
}


def cost(arguments: list[str]) -> tuple[float, int]:
    """The processor seconds and peak resident bytes of a command."""
    from replaytool.cli import main

    with open(os.devnull, "w") as nowhere, redirect_stdout(nowhere), redirect_stderr(nowhere):
        began = time.process_time()
        status = main(arguments, standalone_mode=False)
    if status:
        raise RuntimeError(f"{arguments} failed")
    return time.process_time() - began, memory("VmHWM")


def run(folder: Path) -> None:
    places = {"source": folder / "case/data", "store": folder / "case/out.zarr"}
    for label, write, count in SOURCES:
        costs = []
        for size in (count, 10 * count):
            places["source"].mkdir(parents=True)
            write(places["source"], size)
            commands = {name: text.format(**places).split() for name, text in COMMANDS.items()}
            costs.append({name: fresh(cost, command) for name, command in commands.items()})
            shutil.rmtree(folder / "case")
        small, large = costs
        for kind, what in enumerate(["time", "memory"]):
            ratios = {name: large[name][kind] / small[name][kind] for name in COMMANDS}
            worst = max(ratios, key=ratios.__getitem__)
            before, after = small[worst][kind], large[worst][kind]
            change = (
                f"{before / MB:.0f} to {after / MB:.0f} MB"
                if kind
                else f"{before:.2g} to {after:.3g} s"
            )
            title = f"{count:,} {label}, then ten times as many: {what}"
            report(title, ratios[worst], most=10 if kind else 12, detail=f"{worst}, {change}")
