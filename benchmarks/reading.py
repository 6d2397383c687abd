"""Shuffled batches from a 0.8 GB store, beside a memory copy and the usual alternatives."""

import itertools
import logging
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import tensorstore
import zarr

from benchmarks.harness import (
    MemoryCopy,
    nbytes,
    random_numbers,
    report,
    seconds_per_call,
    stepper,
    warm,
)
from benchmarks.stores import (
    EPISODE_STEPS,
    EVERYTHING,
    NO_FRAME,
    random_starts,
    write_memmaps,
    write_store,
)
from replaytool import open_store

EPISODES = 64
WORKLOADS = [
    ("pixels", 32, 64, EVERYTHING, 0.85),
    ("pixels", 64, 64, EVERYTHING, 0.7),
    ("frames", 256, 1, EVERYTHING, 0.45),
    ("state", 256, 20, NO_FRAME, 0.4),
    ("transitions", 256, 1, NO_FRAME, None),
]


def stacked(arrays: dict[str, Any], names: list[str], size: int, length: int) -> Iterator[Any]:
    for starts in random_starts(EPISODES, size, length):
        yield {name: np.stack([arrays[name][s : s + length] for s in starts]) for name in names}


def concurrent(arrays: dict[str, Any], names: list[str], size: int, length: int) -> Iterator[Any]:
    """TensorStore at its best: every read of a batch is started before any is awaited."""
    for starts in random_starts(EPISODES, size, length):
        reads = {name: [arrays[name][s : s + length].read() for s in starts] for name in names}
        yield {name: np.stack([read.result() for read in reads[name]]) for name in names}


def torchrl_sampler(arrays: dict[str, Any], names: list[str], folder: Path) -> Callable[..., Any]:
    import torch
    from tensordict import TensorDict
    from torchrl.data import LazyMemmapStorage, RandomSampler, ReplayBuffer, SliceSampler

    logging.getLogger("torchrl").setLevel(logging.ERROR)
    steps = EPISODES * EPISODE_STEPS
    data = {name.replace("/", "_"): torch.from_numpy(np.array(arrays[name])) for name in names}
    data["episode"] = torch.arange(steps) // EPISODE_STEPS
    storage = LazyMemmapStorage(steps, scratch_dir=folder)
    ReplayBuffer(storage=storage).extend(TensorDict(data, [steps]))

    def sampler(size: int, length: int) -> Callable[[], Any]:
        slices = partial(SliceSampler, slice_len=length, traj_key="episode", cache_values=True)
        chosen = slices() if length > 1 else RandomSampler()
        return ReplayBuffer(storage=storage, sampler=chosen, batch_size=size * length).sample

    return sampler


def run(folder: Path) -> None:
    warnings.simplefilter("ignore")
    path = folder / "store.zarr"
    write_store(path, EPISODES)
    store, copy = open_store(path), MemoryCopy()
    maps = {
        k: np.load(v, mmap_mode="r") for k, v in write_memmaps(folder / "npy", EPISODES).items()
    }
    with h5py.File(folder / "store.h5", "w") as file:
        for name, values in maps.items():
            file.create_dataset(name, data=values)
    hdf5 = h5py.File(folder / "store.h5")
    others = {
        "np.memmap": partial(stacked, maps),
        "h5py": partial(stacked, {name: hdf5[name] for name in maps}),
        "zarr-python": partial(stacked, {n: zarr.open_array(path / "steps" / n) for n in maps}),
        "TensorStore": partial(concurrent, {n: _tensorstore(path / "steps" / n) for n in maps}),
    }
    torchrl = {
        len(n): torchrl_sampler(maps, n, folder / f"torchrl{len(n)}")
        for n in (EVERYTHING, NO_FRAME)
    }
    for label, size, length, names, target in WORKLOADS:
        ours = stepper(store.sequences(length, fields=names).batches(size, epochs=None))
        batch_bytes = nbytes(ours())
        warm(folder)
        times = seconds_per_call(
            {
                "copy": copy.of(batch_bytes),
                "ours": ours,
                "TorchRL": torchrl[len(names)](size, length),
            }
            | {name: stepper(batches(names, size, length)) for name, batches in others.items()}
        )
        title = f"{label} {size} x {length}"
        shares = ", ".join(f"{n} {times['copy'] / times[n]:.2g}" for n in ("TorchRL", *others))
        speed = f"{batch_bytes / times['ours'] / 1e9:.1f} GB/s"
        report(
            f"{title}, share of a memory copy",
            times["copy"] / times["ours"],
            target,
            detail=f"{speed}; {shares}",
        )
        report(f"{title}, times TorchRL", times["TorchRL"] / times["ours"], 4)
        report(f"{title}, times `np.memmap`", times["np.memmap"] / times["ours"], 0.9)
    single_sequences(
        store.sequences(50), {name: np.asarray(values) for name, values in maps.items()}
    )


def _tensorstore(path: Path) -> Any:
    return tensorstore.open(
        {"driver": "zarr3", "kvstore": {"driver": "file", "path": str(path)}}
    ).result()


def single_sequences(sequences: Any, arrays: dict[str, np.ndarray]) -> None:
    numbers = list(itertools.islice(random_numbers(len(sequences)), 1000))
    frame, state, reward = arrays.values()

    def ours() -> None:
        for i in numbers:
            _ = sequences[i]

    def bare() -> None:
        for i in numbers:
            _ = {
                "frame": frame[i : i + 50],
                "state": state[i : i + 50],
                "reward": reward[i : i + 50],
            }

    times = seconds_per_call({"ours": ours, "bare": bare})
    detail = f"{times['ours'] * 1e3:.2f} µs"
    report(
        "`sequences[i]`, cost in three bare slices",
        times["ours"] / times["bare"],
        most=4,
        detail=detail,
    )
