"""A mix of two different robots, beside the same batches from stores that need no padding."""

from pathlib import Path

import numpy as np

from benchmarks.harness import report, seconds_when_warm, stepper
from replaytool import Store, create_store, mix, open_store

EPISODE_STEPS = 500


def write_robot(path: Path, joints: int, cameras: list[str], episodes: int = 16) -> Store:
    random = np.random.default_rng(0)
    frames = random.integers(256, size=(EPISODE_STEPS + 1, 64, 64, 3), dtype=np.uint8)
    with create_store(path) as writer:
        for _ in range(episodes):
            steps = {
                **{f"observation/{camera}": frames for camera in cameras},
                "observation/state": random.random((EPISODE_STEPS + 1, joints), np.float32),
                "action": random.random((EPISODE_STEPS, joints), np.float32),
                "reward": random.random(EPISODE_STEPS, np.float32),
            }
            writer.add_episode(steps, truncated=True)
    return open_store(path)


def padded_mixes(folder: Path) -> None:
    """The second robot has 7 joints and one camera, or else the first's 14 joints and two cameras.

    Both mixes therefore give batches of one size, apart from the `present/` keys.
    """
    first = write_robot(folder / "first.zarr", 14, ["top", "wrist"])
    alike = write_robot(folder / "alike.zarr", 14, ["top", "wrist"])
    smaller = write_robot(folder / "smaller.zarr", 7, ["cam"])
    rename = {"observation/top": "observation/cam"}
    vectors = ["observation/state", "action", "reward"]
    transition = [*vectors, "next_observation/state", "terminated", "truncated", "discount"]
    chunk = {"observation": [-1, 0], "action": range(16)}
    cases = {
        "two frames and 16 actions, 32": (lambda s: s.sequences(1, offsets=chunk), rename, 32),
        "vectors, 32 x 64": (lambda s: s.sequences(64, fields=vectors), {}, 32),
        "transitions of vectors, 256": (lambda s: s.transitions(transition), {}, 256),
    }
    for name, (samples, names, size) in cases.items():
        mixes = {
            "unpadded": mix([samples(first), samples(alike)]),
            "padded": mix([samples(first), samples(smaller)], maps=[{}, names], pad=True),
        }
        steps = {kind: stepper(mixed.batches(size)) for kind, mixed in mixes.items()}
        times = seconds_when_warm(folder, steps)
        report(
            f"padded mix, {name}, share of the same mix unpadded",
            times["unpadded"] / times["padded"],
            0.9,
            detail=f"{times['padded'] * 1e6:,.0f} µs against {times['unpadded'] * 1e6:,.0f}",
        )
