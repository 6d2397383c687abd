"""The store that the reading benchmarks share: a 64x64x3 frame, 64 floats and a reward a step."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from replaytool import create_store

EPISODE_STEPS = 1000
FRAME, STATE = "observation/pov", "observation/state"
EVERYTHING, NO_FRAME = [FRAME, STATE, "reward"], [STATE, "reward"]


def episodes(count: int) -> Iterator[dict[str, np.ndarray]]:
    random = np.random.default_rng(0)
    frames = random.integers(256, size=(EPISODE_STEPS + 1, 64, 64, 3), dtype=np.uint8)
    for number in range(count):
        frames[:, 0, 0, 0] = number % 256
        yield {
            FRAME: frames,
            STATE: random.random((EPISODE_STEPS + 1, 64), np.float32),
            "reward": random.random(EPISODE_STEPS, np.float32),
        }


def write_store(path: Path, count: int, append: bool = False) -> None:
    """64 episodes make 0.8 GB."""
    with create_store(path, append=append) as writer:
        for episode in episodes(count):
            writer.add_episode(episode, terminated=True)


def write_memmaps(folder: Path, count: int) -> dict[str, Path]:
    """The same steps, as one .npy file for each field."""
    folder.mkdir()
    paths, everything = (
        {},
        [{k: v[:EPISODE_STEPS].copy() for k, v in e.items()} for e in episodes(count)],
    )
    for name in EVERYTHING:
        paths[name] = folder / f"{name.replace('/', '.')}.npy"
        np.save(paths[name], np.concatenate([episode[name] for episode in everything]))
    return paths


def random_starts(count: int, size: int, length: int) -> Iterator[list[int]]:
    random = np.random.default_rng(0)
    while True:
        within = random.integers(EPISODE_STEPS - length + 1, size=size)
        yield (random.integers(count, size=size) * EPISODE_STEPS + within).tolist()
