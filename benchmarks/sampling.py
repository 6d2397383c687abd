"""Lanes, padding, the MineRL drop-in, a cold cache and compression."""

import itertools
import shutil
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from numcodecs import Zstd

from benchmarks.harness import MemoryCopy, evict, nbytes, report, seconds_per_call, stepper
from benchmarks.stores import EVERYTHING, random_starts, write_memmaps, write_store
from replaytool import convert, create_store, open_store
from replaytool.compat import minerl
from replaytool.sources.formats.minerl.keys import OBTAIN_ENUMS

TRAINING_STEP_SECONDS = 0.05


def run(folder: Path) -> None:
    copy = MemoryCopy()
    write_store(folder / "store.zarr", 64)
    samplers(folder / "store.zarr", copy)
    drop_in(folder / "minerl.zarr", copy)
    for episodes in (64, 256):
        cold_cache(folder / "cold", episodes)
        shutil.rmtree(folder / "cold")
    compression(folder)


def samplers(path: Path, copy: MemoryCopy) -> None:
    store = open_store(path)
    steps = {
        "plain": stepper(store.sequences(64).batches(32, epochs=None)),
        "lanes": stepper(store.lanes(32, 64, epochs=None)),
        "padded batches": stepper(store.sequences(64, pad=(16, 16)).batches(32, epochs=None)),
        "batches with `next_observation`": stepper(
            store.sequences(64, fields=[*EVERYTHING, "next_observation"]).batches(32, epochs=None)
        ),
    }
    sizes = {name: nbytes(step()) for name, step in steps.items()}
    times = seconds_per_call({"copy": copy.of(sizes["lanes"]), **steps})
    report("lanes, pixels 32 x 64, share of a memory copy", times["copy"] / times["lanes"], 0.8)
    for name in list(steps)[2:]:
        share = sizes[name] / times[name] / (sizes["plain"] / times["plain"])
        report(f"{name}, share of plain batches' bytes a second", share, 0.7)


def drop_in(path: Path, copy: MemoryCopy) -> None:
    """On the 36 fields of ObtainDiamond, the environment with the most."""
    random, length = np.random.default_rng(0), 1000
    episode = {
        "observation/pov": random.integers(256, size=(length + 1, 64, 64, 3), dtype=np.uint8),
        **{f"observation/inventory/item{n}": np.zeros(length + 1, int) for n in range(20)},
        **{f"action/button{n}": np.zeros(length, int) for n in range(8)},
        **{
            name: random.choice(words, length + name.startswith("obs"))
            for name, words in OBTAIN_ENUMS.items()
        },
        "action/camera": np.zeros((length, 2), np.float32),
        "reward": np.zeros(length, np.float32),
    }
    with create_store(path) as writer:
        for _ in range(48):
            writer.add_episode(episode, terminated=True)
    ours = stepper(minerl.data.make(data_dir=path).batch_iter(6, 50))
    times = seconds_per_call({"copy": copy.of(2 * ours()[0]["pov"].nbytes), "ours": ours})
    what = "drop-in `batch_iter(6, 50)`, share of a copy of its frames"
    report(what, times["copy"] / times["ours"], 0.25, detail=f"{300 / times['ours']:,.0f} steps/s")


def cold_cache(folder: Path, episodes: int) -> None:
    """The first 16 batches from a store that the page cache does not hold.

    They add up to 0.4 GB, so a small store is largely cached by the end of them.
    """
    folder.mkdir()
    write_store(folder / "store.zarr", episodes)
    paths = write_memmaps(folder / "npy", episodes)

    def ours() -> Iterator[Any]:
        return iter(open_store(folder / "store.zarr").sequences(64).batches(32))

    def memmap() -> Iterator[Any]:
        arrays = [np.load(path, mmap_mode="r") for path in paths.values()]
        for starts in random_starts(episodes, 32, 64):
            yield [np.stack([array[s : s + 64] for s in starts]) for array in arrays]

    waits: dict[Any, list[float]] = {ours: [], memmap: []}
    for _, contender in itertools.product(range(5), waits):
        evict(folder)
        batches, waited = contender(), 0.0
        for _ in range(16):
            began = time.perf_counter()
            next(batches)
            waited += time.perf_counter() - began
            time.sleep(TRAINING_STEP_SECONDS)
        waits[contender].append(waited / 16 * 1000)
        del batches
    mine, theirs = map(statistics.median, waits.values())
    detail = f"{mine:.1f} ms a batch against {theirs:.1f} ms"
    report(
        f"cold {episodes / 80:.1f} GB store, 50 ms step, wait as a share of `np.memmap`'s",
        mine / theirs,
        most=0.5,
        detail=detail,
    )


def record_atari(path: Path) -> None:
    import ale_py
    import gymnasium

    from replaytool.compat.gymnasium import RecordEpisodes

    gymnasium.register_envs(ale_py)
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    game = gymnasium.wrappers.AtariPreprocessing(gymnasium.make("ALE/Pong-v5", frameskip=1))
    with RecordEpisodes(game, path) as env:
        env.action_space.seed(0)
        for seed in range(20):
            env.reset(seed=seed)
            while not any(env.step(env.action_space.sample())[2:4]):
                pass


def compression(folder: Path) -> None:
    """84x84 grey frames of Pong under random play."""
    record_atari(folder / "atari.zarr")
    convert(folder / "atari.zarr", folder / "packed.zarr", compress=True)
    raw, packed = (
        sum(f.stat().st_size for f in (folder / name / "steps/observation").iterdir())
        for name in ("atari.zarr", "packed.zarr")
    )
    report("compressed Atari frames, times smaller", raw / packed, 30)
    array = zarr.open_array(folder / "packed.zarr/steps/observation")
    codec, rows, frames = Zstd(3, checksum=True), array.chunks[0], array[:]
    chunks = [codec.encode(frames[start : start + rows]) for start in range(0, len(frames), rows)]
    random, scratch = np.random.default_rng(0), np.empty(array.chunks, np.uint8)

    def starts() -> list[int]:
        return random.integers(len(frames) - 64 - rows, size=32).tolist()

    def bare() -> None:
        for start in starts():
            for chunk in chunks[start // rows : (start + 63) // rows + 1]:
                codec.decode(chunk, scratch)

    sequences = open_store(folder / "packed.zarr").sequences(64, fields="observation")
    times = seconds_per_call(
        {
            "ours": stepper(sequences.batches(32, epochs=None, drop_last=True)),
            "bare": bare,
            "zarr": lambda: np.stack([array[start : start + 64] for start in starts()]),
        }
    )
    speed = f"{32 * 64 * frames[0].nbytes / times['ours'] / 1e9:.1f} GB/s"
    report(
        "compressed 32 x 64, share of bare Zstd decoding",
        times["bare"] / times["ours"],
        0.6,
        detail=speed,
    )
    report("compressed 32 x 64, times zarr-python", times["zarr"] / times["ours"], 3)
