"""Minari, D4RL, d3rlpy and RLDS."""

import json
import zlib

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
from layouts import save_hdf5
from test_rlds import write_rlds

from builders.story import (
    WALKS,
    builds,
    decoded,
    encoded,
    joined,
    only_terminated,
    place,
    write_json,
    zero_first,
    zero_last,
)


def box(shape, dtype="float32", high=1000):
    bounds = {"low": np.zeros(shape, int).tolist(), "high": np.full(shape, high).tolist()}
    return {"type": "Box", "dtype": dtype, "shape": shape, **bounds}


def fixed_lists(rows):
    return pa.FixedSizeListArray.from_arrays(rows.ravel(), rows[0].size)


def words(walk):
    return [f"étape {mark}" for mark in walk.marks]


def minari_group(file, walk):
    group = file.create_group(f"episode_{walk.number}")
    group.attrs.update(id=walk.number, total_steps=walk.length)
    group.update({"observations/grid": walk.pixels, "infos/body": walk.seen})
    group.update({"actions/_index_0": walk.actions, "actions/_index_1": walk.choices})
    group.update(rewards=walk.rewards, terminations=walk.terminated, truncations=walk.truncated)
    group.create_dataset("observations/mission", data=words(walk), dtype=h5py.string_dtype())
    camera = group.create_dataset("observations/camera", len(walk.seen), h5py.vlen_dtype("u1"))
    for row, data in enumerate(walk.jpegs()):
        camera[row] = np.frombuffer(data, np.uint8)


def minari_table(walk):
    """Every column has a row for each observation."""
    seen = [pa.array(walk.jpegs()), fixed_lists(walk.pixels), pa.array(words(walk))]
    actions = [fixed_lists(zero_last(walk.actions)), pa.array(zero_last(walk.choices))]
    body = fixed_lists(walk.seen)
    info = pa.field("body", body.type, metadata={"shape": "3"})
    return pa.table(
        {
            "observations": pa.StructArray.from_arrays(seen, ["camera", "grid", "mission"]),
            "actions": pa.StructArray.from_arrays(actions, ["0", "1"]),
            "rewards": zero_last(walk.rewards),
            "terminations": zero_last(walk.terminated),
            "truncations": zero_last(walk.truncated),
            "infos": pa.StructArray.from_arrays([body], fields=[info]),
        }
    )


@builds("minari", "hdf5", "arrow", "parquet")
def minari(folder, variant):
    data = folder / "toy/walk-v0/data"
    seen = {"camera": box([32, 32, 3], "uint8", 255), "grid": box([4, 6, 3], "uint8", 255)}
    seen["mission"] = {"type": "Text", "min_length": 1, "max_length": 20}
    actions = [box([2]), {"type": "Discrete", "dtype": "int64", "start": 0, "n": 40}]
    stated = {"total_episodes": 3, "total_steps": 12, "data_format": variant}
    stated |= {"dataset_id": "toy/walk-v0", "minari_version": "0.5.4"}
    stated["observation_space"] = json.dumps({"type": "Dict", "subspaces": seen})
    stated["action_space"] = json.dumps({"type": "Tuple", "subspaces": actions})
    write_json(data / "metadata.json", stated)
    for walk in WALKS:
        if variant == "hdf5":
            with h5py.File(data / "main_data.hdf5", "a") as file:
                minari_group(file, walk)
            continue
        path = place(data / f"{walk.number}/part-0.{variant}")
        write = pyarrow.feather.write_feather if variant == "arrow" else pyarrow.parquet.write_table
        write(minari_table(walk), path)
        write_json(path.with_name("metadata.json"), {"id": walk.number, "total_steps": walk.length})
    return [
        w.reading(
            {"observation/camera": decoded(w.jpegs()), "observation/grid": w.pixels}
            | {"observation/mission": np.array(words(w)), "info/body": w.seen}
            | {"action/0": w.actions, "action/1": w.choices}
        )
        for w in WALKS
    ]


@builds("d4rl", "v0", "v2")
def d4rl(folder, variant):
    arrays = {
        "observations": joined(lambda walk: walk.seen[:-1]),
        "actions": joined(lambda walk: walk.actions),
        "rewards": joined(lambda walk: walk.rewards),
        "terminals": joined(lambda walk: walk.terminated),
        "timeouts": joined(lambda walk: walk.truncated),
        "infos/qpos": joined(lambda walk: walk.choices),
        "metadata/policy/bias": np.ones(12),  # as long as a step field, by chance
    }
    if variant == "v2":
        arrays["next_observations"] = joined(lambda walk: walk.seen[1:])
    save_hdf5(folder / "walker.hdf5", arrays)
    return [w.reading({"info/qpos": w.choices}, final=variant == "v2") for w in WALKS]


@builds("d4rl")
def d3rlpy_0(folder):
    arrays = {
        "observations": joined(lambda walk: walk.seen, WALKS[:2]),
        "actions": joined(lambda walk: zero_last(walk.actions), WALKS[:2]),
        "rewards": joined(lambda walk: zero_first(walk.rewards), WALKS[:2]),
        "terminals": joined(lambda walk: np.float32(zero_first(walk.terminated)), WALKS[:2]),
        "episode_terminals": joined(lambda walk: np.float32(zero_first(walk.last)), WALKS[:2]),
    }
    save_hdf5(folder / "a.h5", arrays | {"discrete_action": False, "create_mask": False})
    return [walk.reading() for walk in WALKS[:2]]


@builds("d3rlpy", "arrays", "tuples")
def d3rlpy_2(folder, variant):
    """Twelve episodes, so that their names do not sort as their numbers do."""
    arrays = {"columns": [b"observations", b"actions", b"rewards", b"terminated"]}
    expected = []
    for n, walk in enumerate(WALKS * 4):
        seen = {"": walk.seen} if variant == "arrays" else {"_0": walk.seen, "_1": walk.pixels}
        arrays |= {f"observations_{n}{member}": rows[:-1] for member, rows in seen.items()}
        arrays |= {f"actions_{n}": walk.actions, f"rewards_{n}": walk.rewards[:, None]}
        arrays[f"terminated_{n}"] = walk.terminated.any()
        fields = {f"observation{member.replace('_', '/')}": rows for member, rows in seen.items()}
        expected.append(walk.reading(fields, final=False, ending=only_terminated(walk)))
    save_hdf5(folder / "buffer.h5", arrays | {"num_episodes": 12, "version": "2.1"})
    return expected


@builds("rlds")
def envlogger(folder):
    """As the specification has it: the last row only holds the final observation."""
    episodes = [
        {"observation": w.seen, "action": zero_last(w.actions), "reward": zero_last(w.rewards)}
        | {"is_first": w.marks == w.marks[0], "is_last": zero_first(w.done)}
        | {"is_terminal": zero_first(w.terminated)}
        for w in WALKS
    ]
    write_rlds(folder, [episodes[:2], episodes[2:]])
    for shard in list(folder.glob("*-of-00002")):
        shard.rename(folder / shard.name.removesuffix("-of-00002"))
    stated = json.loads((folder / "dataset_info.json").read_bytes())
    stated["splits"][0]["filepathTemplate"] = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_INDEX}"
    write_json(folder / "dataset_info.json", stated | {"fileFormat": "tfrecord"})
    return [walk.reading() for walk in WALKS]


def feature(tree, is_old):
    """A node of `features.json`, from nested dicts of (kind, dtype, shape, encoding)."""
    if isinstance(tree, dict):
        members = {name: feature(member, is_old) for name, member in tree.items()}
        kind, content = "featuresDict", members if is_old else {"features": members}
    elif isinstance(tree, list):
        kind, content = "sequence", {"feature": feature(tree[0], is_old)}
        content["length"] = None if is_old else "-1"
    else:
        kind, dtype, shape, encoding = tree
        content = {"dtype": dtype, "shape": shape if is_old else {"dimensions": [*map(str, shape)]}}
        content |= {"encoding": encoding} if encoding else {}
    name = "Dataset" if kind == "sequence" else kind[0].upper() + kind[1:]
    name = f"tensorflow_datasets.core.features.{name}"
    return (
        {"type": name, "content": content} if is_old else {"pythonClassName": name, kind: content}
    )


@builds("rlds", "robot", "robot with old features")
def robot(folder, variant):
    """The last row is a step like any other, and is always flagged as terminal."""
    seen = {
        "wrist": ("image", "uint8", [4, 6, 3], None),
        "camera": ("image", "uint8", [-1, -1, 3], None),
        "millimetres": ("image", "uint16", [4, 6, 1], None),
        "metres": ("image", "float32", [4, 6, 1], None),
        "joints": ("tensor", "float64", [3], "zlib"),
        "grip": ("tensor", "float32", [3], "bytes"),
    }
    steps = {"observation": seen, "language_instruction": ("tensor", "string", [], "none")}
    steps |= {"action": ("tensor", "float32", [2], "none")}
    steps |= {"reward": ("tensor", "float32", [], "none")}
    steps |= dict.fromkeys(["is_last", "is_terminal"], ("tensor", "bool", [], "none"))
    episodes, expected = [], []
    for walk in WALKS:
        depth = 300 * np.uint16(walk.pixels[..., :1])
        metres, joints = np.float32(depth) / 1000, np.float64(walk.seen) / 3
        files = {
            "wrist": (walk.pixels, map(encoded, walk.pixels)),
            "camera": (decoded(walk.jpegs()), walk.jpegs()),
            "millimetres": (depth, map(encoded, depth[..., 0])),
            "metres": (metres, map(encoded, metres.view(np.uint8))),
            "joints": (joints, (zlib.compress(row.tobytes()) for row in joints)),
            "grip": (walk.seen, (row.tobytes() for row in walk.seen)),
        }
        columns = {f"observation/{k}": np.array([*v[1]][:-1], object) for k, v in files.items()}
        said = np.array([word.encode() for word in words(walk)[:-1]], object)
        columns |= {"action": walk.actions, "reward": walk.rewards, "language_instruction": said}
        episodes.append(columns | {"is_last": walk.last, "is_terminal": walk.last})
        fields = {f"observation/{name}": rows for name, (rows, _) in files.items()}
        fields["info/language_instruction"] = np.array(words(walk))
        expected.append(walk.reading(fields, final=False, ending="terminated"))
    root = write_rlds(folder / "toy/1.0.0", [episodes[:1], episodes[1:]])
    write_json(root / "features.json", feature({"steps": [steps]}, is_old=variant != "robot"))
    return expected
