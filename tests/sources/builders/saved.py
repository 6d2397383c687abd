"""Files that the real Tianshou, TorchRL and TensorDict wrote, with saved_buffers/record.py."""

import zipfile
from pathlib import Path

import numpy as np

from builders.story import WALKS, Reading, builds

ARCHIVES = Path(__file__).parent.parent / "saved_buffers"
A, B, C = WALKS


def unpack(archive, name, folder):
    """Copy one file or folder out of an archive, and return its path."""
    with zipfile.ZipFile(ARCHIVES / f"{archive}.zip") as files:
        files.extractall(folder, [n for n in files.namelist() if n.split("/")[0] == name])
    return folder / name


def overwritten(reading, count):
    """Return an episode without its first steps."""
    return Reading({name: rows[count:] for name, rows in reading.fields.items()}, reading.ending)


TIANSHOU = {  # the episodes in each buffer, and how many of the oldest steps it has lost
    "wrapped": ([A, B, C], 2),
    "vector": ([A, B, C, B, C], 2),
    "partial": ([A, B, C], 0),
    "dict": ([A, B, C], 2),
    "text": ([A, B, C], 2),
    "no_next": ([A, B, C], 2),
    "stacked": ([A, B, C], 2),
    "prioritised": ([A, B, C], 2),
    "prioritised_vector": ([A, B, C, B, C], 2),
    "cached": ([A, B, B, C, C], 0),
    "from_data": ([A, B, C], 0),
}


@builds(
    "tianshou",
    *(f"2.1.0 {name}.{kind}" for name in TIANSHOU for kind in ("hdf5", "pkl")),
    *(f"0.4.8 {name}.{kind}" for name in ("wrapped", "vector") for kind in ("hdf5", "pkl")),
)
def tianshou(folder, variant):
    version, file = variant.split()
    name = unpack(f"tianshou-{version}", file, folder).stem

    def reading(walk):
        changes = {"reward": np.float64(walk.rewards), "info/mark": walk.marks[1:]}
        changes["info/TimeLimit.truncated"] = walk.truncated
        if name == "from_data":
            changes = {}
        elif name == "dict":
            changes |= {"observation/state": walk.seen, "observation/camera/top": walk.pixels}
        elif name == "text":
            changes["observation/mission"] = np.array([f"go {t}" for t in range(walk.length + 1)])
        return walk.reading(changes, final=name != "no_next")

    walks, num_lost = TIANSHOU[name]
    return [overwritten(reading(walks[0]), num_lost), *map(reading, walks[1:])]


ONE_ENV = [(A, 0), (B, 1), (C, 2)]  # each episode with the id that the collector gave it
TWO_ENVS = [(A, 0), (B, 3), (C, 4), (B, 1), (A, 2), (C, 5)]
TORCHRL = dict.fromkeys(["rollout.pt", "collected.pt", "collected.pkl", "dicts.pt"], ONE_ENV)
TORCHRL |= dict.fromkeys(["padded.pt", "memmap", "partial", "wrapped"], ONE_ENV)
TORCHRL |= dict.fromkeys(["pair.pt", "time_first.pt", "trajectories"], TWO_ENVS)
TORCHRL |= dict.fromkeys(["two_axes", "two_axes_partial"], TWO_ENVS)
TORCHRL["all_done.pt"] = ONE_ENV[:2]
TORCHRL["interleaved"] = [(A, 0), (B, 1), (A, 2), (B, 3), (C, 4), (C, 5)]


@builds("torchrl", *TORCHRL)
def torchrl(folder, variant):
    unpack("torchrl-0.15.0", variant, folder)
    readings = []
    for walk, number in TORCHRL[variant]:
        ids = (
            None
            if variant in ("rollout.pt", "all_done.pt")
            else np.full(walk.length, number, np.int64)
        )
        reading = walk.reading({"info/collector/traj_ids": ids})
        is_oldest = number == 0 or (number == 1 and variant == "two_axes")
        if is_oldest and variant in ("wrapped", "two_axes"):
            reading = overwritten(reading, 2)
        readings.append(reading)
    return readings


@builds("tdmpc2", "0.3.2 chunk_0.pt", "0.16.2 chunk_0.pt", "0.16.2 episodic.pt")
def tdmpc2(folder, variant):
    version, file = variant.split()
    unpack(f"tensordict-{version}", file, folder)
    return [
        Reading(
            {
                "observation": walk.seen[:4],
                "action": walk.actions[:3],
                "reward": walk.rewards[:3],
                "info/task_index": np.full(3, walk.number, np.int32),
            },
            "terminated" if walk is A and file == "episodic.pt" else "truncated",
        )
        for walk in WALKS
    ]
