"""The formats of robot learning: four in HDF5, diffusion_policy's Zarr, and LeRobot."""

import json
import shutil

import h5py
import numpy as np
import pyarrow as pa
from helpers import add_zarr_array, zarr_group
from layouts import save_hdf5
from test_lerobot_layouts import film, save

from builders.story import (
    WALKS,
    Reading,
    builds,
    decoded,
    encoded,
    greys,
    joined,
    only_terminated,
    place,
    write_json,
)


@builds("aloha", "raw", "compressed")
def aloha(folder, variant):
    """The compressed files are padded with zeros, and have red and blue exchanged."""
    expected = []
    for walk, number in zip(WALKS, (0, 2, 10), strict=True):
        frames, stored, more = walk.pixels, walk.pixels[:-1], {}
        if variant == "compressed":
            files = walk.jpegs()[:-1]
            frames = decoded(files)[..., ::-1]
            stored = np.array([list(file.ljust(1000, b"\0")) for file in files], np.uint8)
            more = {"compress_len": np.float32([list(map(len, files))])}
        arrays = {"observations": {"qpos": walk.seen[:-1], "images": {"top": stored}}}
        arrays |= {"action": walk.actions, "base_action": -walk.actions}
        save_hdf5(folder / f"episode_{number}.hdf5", arrays | more)
        fields = {"observation/qpos": walk.seen, "observation/images/top": frames}
        fields |= {"info/base_action": -walk.actions, "reward": None}
        expected.append(walk.reading(fields, final=False, ending="unfinished"))
    return expected


@builds("maniskill", "3", "3 with no observations", "2")
def maniskill(folder, variant):
    arrays, expected = {}, []
    for walk in WALKS:
        solved = walk.terminated | (np.arange(walk.length) == 1)  # and lost again
        group, fields = {"actions": walk.actions, "success": solved}, {"info/success": solved}
        if variant == "2":
            group |= {"obs": walk.seen, "env_states": -walk.seen}
            fields |= {"info/env_states": -walk.seen, "reward": None}
        else:
            group |= {"rewards": walk.rewards, "terminated": solved, "truncated": walk.truncated}
            group["env_states/actors/cube"] = walk.seen
            fields |= {"info/terminated": solved, "info/truncated": walk.truncated}
            fields[f"{'info' if variant == '3' else 'observation'}/env_states/actors/cube"] = (
                walk.seen
            )
        if variant == "3":
            group["obs/sensor_data/base/rgb"] = walk.pixels
            fields["observation/sensor_data/base/rgb"] = walk.pixels
        arrays[f"traj_{walk.number}"] = group
        expected.append(walk.reading(fields, ending="unfinished" if variant == "2" else None))
    save_hdf5(folder / "trajectory.h5", arrays)
    with h5py.File(folder / "trajectory.h5", "a") as file:
        for group in file.values():
            if "obs" not in group:
                group.create_group("obs")
    episodes = [{"episode_id": w.number, "elapsed_steps": w.length} for w in WALKS]
    write_json(
        folder / "trajectory.json", {"env_info": {"env_id": "Walk-v1"}, "episodes": episodes}
    )
    return expected


@builds("robomimic", "with next_obs", "without next_obs")
def robomimic(folder, variant):
    arrays, expected, final = {"mask/train": [b"demo_1"]}, [], variant == "with next_obs"
    for walk, number in zip(WALKS, (1, 2, 10), strict=True):
        dones = np.int64(np.arange(walk.length) > 1)  # success, which ends nothing
        demo = {"actions": walk.actions, "rewards": walk.rewards, "dones": dones}
        demo |= {"obs/object": walk.seen[:-1]} | (
            {"next_obs/object": walk.seen[1:]} if final else {}
        )
        arrays[f"data/demo_{number}"] = demo
        fields = {"observation/object": walk.seen, "info/done": dones}
        expected.append(walk.reading(fields, final=final, ending="unfinished"))
    save_hdf5(folder / "low_dim.hdf5", arrays)
    return expected


@builds("libero", "original", "regenerated")
def libero(folder, variant):
    """The original recorder looks after it acts, so its first action has no observation."""
    is_original, arrays, expected = variant == "original", {}, []
    for walk in WALKS:
        states = walk.marks[:, None] + np.arange(9) / 16
        before, after = slice(-1), slice(1, None)
        seen = {"joint_states": states[:, 1:8], "agentview_rgb": walk.pixels}
        seen["eye_in_hand_rgb"] = walk.pixels + 1
        seen = {key: rows[after if is_original else before] for key, rows in seen.items()}
        steps = {"actions": walk.actions, "rewards": np.uint8(walk.last), "states": states[before]}
        robot = states[after if is_original else before, :2]
        arrays[f"data/demo_{walk.number}"] = steps | {
            "obs": seen,
            "dones": np.uint8(walk.last),
            "robot_states": robot,
        }
        kept = slice(is_original, None)
        fields = {f"observation/{key}": rows for key, rows in seen.items()}
        fields |= {"action": walk.actions[kept], "info/states": steps["states"][kept]}
        fields |= dict.fromkeys(["reward", "info/done"], steps["rewards"][kept])
        fields["info/robot_states"] = robot[: walk.length - is_original]
        fields["info/task"] = np.array(["open the drawer"] * walk.length)[kept]
        expected.append(Reading(fields, "unfinished"))
    save_hdf5(path := folder / "KITCHEN_SCENE1_open_the_drawer_demo.hdf5", arrays)
    if is_original:
        with h5py.File(path, "a") as file:
            file["data"].attrs["problem_info"] = json.dumps(
                {"language_instruction": "open the drawer"}
            )
    return expected


@builds("diffusion-policy", "Zarr 2", "Zarr 3", "zipped")
def diffusion_policy(folder, variant):
    path = folder / "walks.zarr"
    group = zarr_group(path, 3 if variant == "Zarr 3" else 2)
    blosc = {} if variant == "Zarr 3" else {"compressors": {"id": "blosc", "cname": "lz4"}}
    for name, rows in {
        "data/state": joined(lambda walk: walk.seen[:-1]),
        "data/action": joined(lambda walk: walk.actions),
        "meta/episode_ends": np.array([4, 7, 12]),
    }.items():
        add_zarr_array(group, name, rows, chunks=(5, *rows.shape[1:]), **blosc)
    if variant == "zipped":
        shutil.make_archive(str(path), "zip", path)
        shutil.rmtree(path)
    return [
        w.reading({"observation/state": w.seen, "reward": None}, final=False, ending="unfinished")
        for w in WALKS
    ]


TOP, TASKS = "observation.images.top", ["push", "pull"]


def lerobot_rows(walks):
    def vectors(column):
        rows = joined(column, walks)
        return pa.FixedSizeListArray.from_arrays(rows.ravel(), rows.shape[1])

    frames = joined(lambda walk: np.arange(walk.length), walks)
    pictures = joined(lambda walk: walk.pixels[:-1], walks)
    return {
        "observation.state": vectors(lambda walk: walk.seen[:-1]),
        "observation.images.wrist": [{"bytes": encoded(p), "path": "a.png"} for p in pictures],
        "action": vectors(lambda walk: walk.actions),
        "next.reward": joined(lambda walk: walk.rewards, walks),
        "next.done": joined(lambda walk: walk.done, walks),
        "next.success": joined(lambda walk: walk.terminated, walks),
        "timestamp": np.float32(frames / 10),
        "frame_index": frames,
        "episode_index": joined(lambda walk: [walk.number] * walk.length, walks),
        "index": (0, 4, 7)[walks[0].number] + np.arange(len(frames)),
        "task_index": joined(lambda walk: [walk.number % 2] * walk.length, walks),
    }


def lerobot_2(folder, episodes):
    """A table and a video for each episode, two episodes to a chunk."""
    stem = "chunk-{episode_chunk:03d}/%sepisode_{episode_index:06d}"
    data, video = f"data/{stem % ''}.parquet", f"videos/{stem % '{video_key}/'}.mp4"
    for walk in WALKS:
        where = {"episode_chunk": walk.number // 2, "episode_index": walk.number, "video_key": TOP}
        save(folder / data.format(**where), lerobot_rows([walk]))
        (film(folder, walk.length) / "a.mp4").rename(place(folder / video.format(**where)))
    write_json(folder / "meta/episodes.jsonl", *episodes)
    tasks = [{"task_index": number, "task": task} for number, task in enumerate(TASKS)]
    write_json(folder / "meta/tasks.jsonl", *tasks)
    return data, video, (0, 0, 0)


def lerobot_3(folder, episodes):
    """Two tables and one video for all the episodes."""
    stem = "chunk-{chunk_index:03d}/file-{file_index:03d}"
    data, video = f"data/{stem}.parquet", f"videos/{{video_key}}/{stem}.mp4"
    for number, walks in enumerate([WALKS[:2], WALKS[2:]]):
        save(folder / data.format(chunk_index=0, file_index=number), lerobot_rows(walks))
    path = place(folder / video.format(video_key=TOP, chunk_index=0, file_index=0))
    (film(folder, 12) / "a.mp4").rename(path)
    edges = np.array([0, 4, 7, 12])
    index = {key: [episode[key] for episode in episodes] for key in episodes[0]}
    index |= {"data/chunk_index": [0, 0, 0], "data/file_index": [0, 0, 1]}
    index |= {"dataset_from_index": edges[:-1], "dataset_to_index": edges[1:]}
    span = {"chunk_index": [0, 0, 0], "file_index": [0, 0, 0]}
    span |= {"from_timestamp": edges[:-1] / 10, "to_timestamp": edges[1:] / 10}
    index |= {f"videos/{TOP}/{key}": column for key, column in span.items()}
    save(folder / "meta/episodes/chunk-000/file-000.parquet", index)
    save(folder / "meta/tasks.parquet", {"task_index": [0, 1], "__index_level_0__": TASKS})
    return data, video, edges[:-1]


@builds("lerobot", "v2.1", "v3.0")
def lerobot(folder, variant):
    episodes = [
        {"episode_index": w.number, "tasks": [TASKS[w.number % 2]], "length": w.length}
        for w in WALKS
    ]
    data, video, firsts = (lerobot_3 if variant == "v3.0" else lerobot_2)(folder, episodes)
    kinds = {
        key: (np.asarray(column).dtype.name, [1])
        for key, column in lerobot_rows(WALKS).items()
        if isinstance(column, np.ndarray)
    }
    kinds |= {"observation.state": ("float32", [3]), "action": ("float32", [2])}
    kinds |= {"observation.images.wrist": ("image", [4, 6, 3]), TOP: ("video", [16, 16, 3])}
    stated = {"codebase_version": variant, "fps": 10, "total_episodes": 3, "total_frames": 12}
    stated |= {"chunks_size": 2, "data_path": data, "video_path": video}
    features = {key: {"dtype": dtype, "shape": shape} for key, (dtype, shape) in kinds.items()}
    write_json(folder / "meta/info.json", stated | {"features": features})
    return [
        w.reading(
            {"observation/state": w.seen, "observation/images/wrist": w.pixels}
            | {"observation/images/top": greys(6 * (first + np.arange(w.length)), 16)}
            | {"info/task": np.array([TASKS[w.number % 2]] * w.length)}
            | {"info/timestamp": np.float32(np.arange(w.length) / 10)}
            | {"info/done": w.done, "info/success": w.terminated},
            final=False,
            ending=only_terminated(w),
            videos=["observation/images/top"],
        )
        for w, first in zip(WALKS, firsts, strict=True)
    ]
