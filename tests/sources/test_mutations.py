"""However a file's bytes are changed, converting it succeeds or reports a fault in that file."""

import itertools
import os
import random
import shutil

import h5py
import numpy as np
import pytest
from layouts import CONTAINERS, SPELLINGS, walks

from replaytool import ReplayError, convert, verify
from replaytool.errors import ReaderError

pytestmark = pytest.mark.slow

TRIALS = int(os.environ.get("REPLAYTOOL_MUTATIONS", "30"))
SOURCES = [
    "frameworks/samples/mlagents/genA_Basic.demo",
    "frameworks/samples/mlagents/genC_test4.demo",
    "frameworks/generated/mlagents/chw_5ch_mapping.demo",
    "frameworks/generated/rllib/json_batch_builder",
    "frameworks/generated/rllib/json_dict_nested_plain",
    "frameworks/generated/rllib/json_ray080_pyarrow",
    "frameworks/generated/rllib/parquet_episodes_complete",
    "frameworks/generated/rllib/parquet_tabular_dict",
    "frameworks/samples/rllib/cartpole/cartpole-v1.jsonl",
    "frameworks/generated/mushroom/v1_cartpole_callback_object.pkl",
    "frameworks/generated/mushroom/v1_caronhill_object_array.npy",
    "frameworks/generated/mushroom/v2_dataset.pkl",
    "frameworks/generated/mushroom/v2_dataset_torch.msh",
    "datasets/generated/dreamer/v2_episodes",
    "datasets/generated/dreamer/v3_chunks",
    "datasets/generated/minari/dictimage/arrow-v0",
    "datasets/generated/lerobot/v30",
    "datasets/generated/minari/stillimage/hdf5-v0",
    "datasets/samples/d4rl/hopper_medium_replay-v1.hdf5",
    "datasets/samples/robomimic/robomimic_test.hdf5",
    "collections/generated/aloha/mobile_compressed",
    "collections/generated/libero/original",
    "collections/generated/maniskill/v3_no_obs",
    "collections/generated/rlds/dmlab_like_legacy",
    "collections/generated/rlds/encodings",
    "collections/generated/rlds/envlogger_walk",
    "collections/generated/d3rlpy/tuple_observations.h5",
    "collections/generated/decision_transformer/dones_no_next.pkl",
    "collections/generated/dopamine/checkpoints",
    "collections/generated/sb3/td3_dict_2envs.pkl",
    "minerl/composed/v1/MineRLObtainDiamond-v0/v1_made_up_player-2_100-301",
]


def mutated(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 3, 10])):
        at = rng.randrange(min(len(data), rng.choice([300, len(data)])) or 1)
        data[at : at + rng.choice([0, 1, 1, 1, 4, len(data)])] = rng.choice(
            [
                b"",
                rng.randbytes(1),
                rng.randbytes(1),
                b"\xff" * 4,
                b"\0" * 4,
                b"9",
                b"-",
                data[at : at + 20],
            ]
        )
    return data


def conversion_errors(source, out, **options):
    """Convert a source, and return the messages about bad files. A bug in a reader is raised."""
    try:
        skipped = convert(source, out, overwrite=True, **options).skipped
    except ReaderError:
        raise
    except ReplayError as error:
        return [str(error)]
    assert verify(out, source).damage == []
    return skipped


@pytest.mark.parametrize("path", SOURCES)
def test_mutations(corpus, tmp_path, out, path):
    source, rng = tmp_path / "source", random.Random(path)
    originals = sorted(p for p in [corpus / path, *(corpus / path).rglob("*")] if p.is_file())
    copies = [source / original.relative_to((corpus / path).parent) for original in originals]
    for original, copy in zip(originals, copies, strict=True):
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(original, copy)
    assert count_refusals(source, copies, out, rng)


@pytest.mark.parametrize("name", [name for name in CONTAINERS if name != "a.zarr"])
def test_mutations_of_users_own_files(tmp_path, out, name):
    if name in ("a.pt", "a.pth"):
        pytest.importorskip("torch")
    (layouts, save), rng, refused = CONTAINERS[name], random.Random(name), 0
    for layout in rng.sample(sorted(layouts), 2):
        save(path := tmp_path / name, layouts[layout](SPELLINGS[0], walks([4, 3], 0)))
        refused += count_refusals(path, [path], out, rng)
    assert refused


def count_refusals(source, copies, out, rng):
    """Mutate one of the files in each trial, and return how many trials reported a bad file."""
    refused = 0
    for trial in range(TRIALS):
        victim = rng.choice(copies)
        data = victim.read_bytes()
        victim.write_bytes(mutated(data, rng))
        refused += bool(conversion_errors(source, out, skip_bad=trial % 2))
        victim.write_bytes(data)
    return refused


T = np.arange(6.0)
LAST, PAIRS = T == 5, np.stack([T, T], 1)
STEPS = {"observations": PAIRS, "actions": T, "rewards": T, "terminals": LAST}
DREAMER = {"image": PAIRS, "action": T, "reward": T, "is_first": T == 0, "is_last": LAST}
DREAMER |= {"is_terminal": LAST}
RING = {name: np.ones((6, 2)) for name in ("actions", "rewards", "dones", "timeouts")}
RING |= dict.fromkeys(["observations", "next_observations"], np.ones((6, 2, 3)))
INTACT_FILES = {
    "plain.npz": STEPS | {"next_obs": PAIRS + 1, "timeouts": LAST, "episode_ends": [6], "seed": 1},
    "ogbench-v0.npz": {"observations": PAIRS, "actions": T, "terminals": LAST},
    "expert.npz": {"obs": PAIRS, "actions": T, "rewards": T}
    | {"episode_starts": T == 0, "episode_returns": [15.0]},
    "ring.npz": RING | {"pos": 2, "full": True},
    "stack.npz": {key: np.stack([rows] * 2) for key, rows in STEPS.items()} | {"lengths": [6, 4]},
    "buffer.h5": {"s": PAIRS, "a": T, "s2": PAIRS + 1, "ptr": 2, "size": 6, "episode": T, "t": T},
    "imitation.npz": {"obs": np.ones(8), "acts": T, "indices": [2], "terminal": [True, False]},
    "episode-5.npz": DREAMER | {"discount": T},
    f"20240101T000000F1-{'a' * 22}-{'0' * 22}-6.npz": DREAMER,
    "d4rl.hdf5": STEPS | {"next_observations": PAIRS + 1, "timeouts": LAST, "infos/x": T},
    "d3rlpy.h5": STEPS | {"episode_terminals": LAST, "create_mask": False},
    "robomimic.hdf5": {
        f"data/demo_0/{key}": T for key in ("actions", "obs/x", "next_obs/x", "dones")
    }
    | {"mask/train": [b"demo_0"]},
    "libero.hdf5": {
        f"data/demo_0/{key}": np.ones((6, 7 + (key == "states")))
        for key in ("actions", "states", "robot_states", "obs/joint_states")
    }
    | dict.fromkeys(["data/demo_0/obs/agentview_rgb", "data/demo_0/obs/eye_in_hand_rgb"], T),
    "aloha.hdf5": dict.fromkeys(["action", "base_action", "observations/qpos"], PAIRS)
    | {"observations/images/top": np.ones((6, 4, 4, 3), np.uint8)},
    "maniskill.h5": {f"traj_0/{key}": T for key in ("actions", "rewards", "terminated")}
    | dict.fromkeys(["traj_0/obs", "traj_0/env_states"], np.ones(7)),
    "minari.hdf5": {f"episode_0/{key}": T for key in ("actions", "rewards", "infos/x")}
    | {"episode_0/observations": np.ones(7)}
    | dict.fromkeys(["episode_0/terminations", "episode_0/truncations"], LAST),
}
ODDITIES = [
    lambda rows: None,
    lambda rows: np.ravel(rows)[0],
    lambda rows: np.atleast_1d(rows)[:0],
    lambda rows: np.atleast_1d(rows)[1:],
    lambda rows: np.stack([rows, rows], -1),
    lambda rows: np.zeros((6, 0)),
    lambda rows: np.full(np.shape(rows), b"word"),
    lambda rows: np.full(np.shape(rows), np.nan),
    lambda rows: np.full(np.shape(rows), -7),
    lambda rows: np.zeros(np.shape(rows), "i1,f4"),
]


@pytest.mark.parametrize("name", INTACT_FILES)
def test_an_intact_file_with_an_odd_array_is_never_called_damaged(tmp_path, out, name):
    path, arrays, refused = tmp_path / name, INTACT_FILES[name], 0
    for key, change in itertools.product(arrays, ODDITIES):
        changed = {k: v for k, v in (arrays | {key: change(arrays[key])}).items() if v is not None}
        if path.suffix == ".npz":
            np.savez(path, **changed)
        else:
            with h5py.File(path, "w") as file:
                file.update(changed)
        try:
            convert(path, out, dry_run=True)
        except ReplayError as error:
            assert not isinstance(error, ReaderError), (key, changed.get(key), str(error))
            assert "damaged" not in str(error).replace(str(tmp_path), "")
            refused += 1
    assert 0 < refused < len(arrays) * len(ODDITIES)
