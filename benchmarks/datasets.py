"""D4RL and Minari, beside the libraries that people read them with."""

import json
import statistics
import time
import warnings
from pathlib import Path

import h5py
import numpy as np

from benchmarks.harness import MB, fresh, report, timed_convert
from replaytool.system import usable_cores


def write_d4rl(path: Path, steps: int) -> None:
    """The fields of hopper-medium-v2, gzipped as D4RL's files are."""
    random, block = np.random.default_rng(0), 100_000
    seen = random.standard_normal((block + 1, 11), np.float32)
    arrays = {
        "observations": seen[:-1],
        "next_observations": seen[1:],
        "actions": random.random((block, 3), np.float32),
        "rewards": random.random(block, np.float32),
        "terminals": np.arange(block) % 500 == 499,
        "timeouts": np.zeros(block, bool),
        "infos/qpos": random.random((block, 6)),
        "infos/qvel": random.random((block, 6)),
    }
    with h5py.File(path, "w") as file:
        for name, values in arrays.items():
            shape = steps, *values.shape[1:]
            file.create_dataset(name, data=np.resize(values, shape), compression="gzip")


def read_with_h5py(path: str) -> float:
    began = time.perf_counter()
    with h5py.File(path) as file:
        names: list[str] = []
        file.visit(names.append)
        _ = [file[name][:] for name in names if isinstance(file[name], h5py.Dataset)]
    return time.perf_counter() - began


def write_minari(folder: Path, count: int) -> None:
    """One 20-step CartPole episode as Minari writes it, copied `count` times."""
    import gymnasium
    from minari.data_collector import EpisodeBuffer
    from minari.dataset.minari_storage import MinariStorage

    env, data = gymnasium.make("CartPole-v1"), folder / "data"
    folder.mkdir()
    storage = MinariStorage.new(data, env.observation_space, env.action_space)
    ends = [False] * 19 + [True]
    steps = np.ones((21, 4), np.float32), np.ones(20, int), [1.0] * 20, ends, [False] * 20
    storage.update_episodes([EpisodeBuffer(0, 0, None, *steps, {})])
    with h5py.File(data / "main_data.hdf5", "a") as file:
        for number in range(1, count):
            file.copy("episode_0", f"episode_{number}")
            file[f"episode_{number}"].attrs["id"] = number
    metadata = json.loads((data / "metadata.json").read_text())
    metadata |= {
        "total_episodes": count,
        "total_steps": 20 * count,
        "dataset_id": "bench-v0",
        "minari_version": "0.5.0",
    }
    (data / "metadata.json").write_text(json.dumps(metadata))


def iterate_with_minari(folder: str) -> float:
    from minari import MinariDataset

    began = time.perf_counter()
    for _ in MinariDataset(Path(folder) / "data").iterate_episodes():
        pass
    return time.perf_counter() - began


def run(folder: Path) -> None:
    warnings.simplefilter("ignore")
    output, options = folder / "out.zarr", {"jobs": usable_cores()}
    path = folder / "d4rl.hdf5"
    write_d4rl(path, 10**6)
    pairs = [
        (fresh(timed_convert, path, output, options)[0], fresh(read_with_h5py, path))
        for _ in range(3)
    ]
    ours, theirs = map(statistics.median, zip(*pairs, strict=True))
    report(
        "D4RL, a million steps, times h5py's read", ours / theirs, most=3, detail=f"{ours:.1f} s"
    )
    write_d4rl(path, 10**7)
    report(
        "D4RL, ten million steps, peak MB", fresh(timed_convert, path, output, {})[1] / MB, most=300
    )
    path = folder / "minari"
    write_minari(path, 10_000)
    pairs = [
        (fresh(timed_convert, path, output, options)[0], fresh(iterate_with_minari, path))
        for _ in range(3)
    ]
    ours, theirs = map(statistics.median, zip(*pairs, strict=True))
    report(
        "Minari, 10,000 episodes, times Minari's iteration",
        ours / theirs,
        most=1,
        detail=f"{ours:.1f} s",
    )
    write_minari(folder / "large", 100_000)
    report(
        "Minari, 100,000 episodes, peak MB",
        fresh(timed_convert, folder / "large", output, {})[1] / MB,
        most=300,
    )
