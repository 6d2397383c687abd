"""Whatever a robot's file has beside its steps is either stored, or named in the summary."""

import json

import h5py
import numpy as np
import pytest
from builders import robots
from builders.story import encoded
from helpers import (
    add_zarr_array,
    assert_identical,
    codes,
    lengths,
    message,
    pictures,
    values,
    zarr_group,
)

STEPS = {"actions": np.ones((3, 2)), "obs/position": np.arange(3.0)}


def write_demos(path, *demos):
    """Write a demo for each pair of its arrays and its attributes."""
    with h5py.File(path, "w") as file:
        for number, (arrays, attributes) in enumerate(demos):
            demo = file.create_group(f"data/demo_{number}")
            demo.update(arrays)
            demo.attrs.update(attributes)
    return path


def test_robocasas_instruction_and_other_attributes_are_kept(tmp_path, converted):
    details = [{"lang": "shut the tap", "layout_id": 3}, {"lang": "open it", "layout_id": 4}]
    demos = [
        (STEPS | {"rewards": np.zeros(3)}, {"ep_meta": json.dumps(each), "success": number == 1})
        for number, each in enumerate(details)
    ]
    store = converted(write_demos(tmp_path / "a.hdf5", *demos))
    assert values(store, "info/task").tolist() == ["shut the tap"] * 3 + ["open it"] * 3
    assert [episode.metadata for episode in store.episodes] == [
        {"ep_meta": details[0], "success": False, "masks": []},
        {"ep_meta": details[1], "success": True, "masks": []},
    ]
    assert "left-out" not in codes(store) and "robomimic-robocasa-rewards" in codes(store)


@pytest.mark.parametrize("text", ["{}", "[1]", '{"lang": 3}', "not JSON"])
def test_an_ep_meta_with_no_instruction_gives_no_task(tmp_path, converted, text):
    store = converted(write_demos(tmp_path / "a.hdf5", (STEPS, {"ep_meta": text})))
    assert "info/task" not in store.fields
    assert store.episodes[0].metadata["ep_meta"] in (text, {}, [1], {"lang": 3})


def test_everything_in_a_robomimic_file_is_kept_or_named(tmp_path, converted):
    attributes = {"model_file": "<mujoco/>", "num_samples": 3, "operator": "Ada", "tags": ["a"]}
    attributes |= {"mesh": np.ones(999), "raw": np.bytes_(b"\xff"), "void": h5py.Empty("f")}
    path = write_demos(tmp_path / "a.hdf5", (STEPS | {"remark": "slow"}, attributes))
    with h5py.File(path, "r+") as file:
        file["calibration/camera"] = np.eye(3)
        file.attrs["lab"] = "north"
        file["data"].attrs.update(date="1-2-2025", operator="nobody", env_info="{}", total=3)
        file["data/demo_0/obs/position"].attrs["unit"] = "m"
    store = converted(path)
    kept = {"lab": "north", "date": "1-2-2025", "operator": "Ada", "tags": ["a"], "remark": "slow"}
    assert store.episodes[0].metadata == kept | {"masks": []}
    lost = "model_file mesh raw void calibration operator env_info obs/position/unit"
    assert [name for name in lost.split() if repr(name) not in message(store, "left-out")] == []


def test_a_robomimic_camera_may_be_image_files(tmp_path, converted):
    files = np.array([encoded(frame) for frame in pictures(4)])
    arrays = {"actions": np.ones((3, 2)), "obs/top": files[:3], "next_obs/top": files[1:]}
    [episode] = converted(write_demos(tmp_path / "a.hdf5", (arrays, {}))).episodes
    assert_identical(episode["observation/top"], pictures(4)[:3])
    assert_identical(episode.final_observation["observation/top"], pictures(4)[3])


def test_next_observations_that_would_be_lost_get_a_warning(tmp_path, converted):
    demos = [(STEPS | {"next_obs/position": rows}, {}) for rows in ([1.0, 2, 3], [1.0, 1.5, 3])]
    assert codes(converted(write_demos(tmp_path / "a.hdf5", *demos)))["robomimic-gaps"] == 1


def test_liberos_raw_recordings_keep_their_first_action(tmp_path, converted):
    path = write_demos(tmp_path / "a.hdf5", ({"actions": [1.0, 2], "states": np.eye(2)}, {}))
    with h5py.File(path, "r+") as file:
        file["data"].attrs["problem_info"] = json.dumps({"language_instruction": "open it"})
    assert values(converted(path), "action").tolist() == [1, 2]


def test_everything_in_an_aloha_file_is_kept_or_named(tmp_path, converted):
    robots.aloha(tmp_path, "raw")
    with h5py.File(path := tmp_path / "episode_0.hdf5", "r+") as file:
        file.update({"instruction": ["fold it"], "rate": 25})
        file.attrs["rate"] = 50
        file["observations/images"].attrs["order"] = "bgr"
    store = converted(path)
    assert store.episodes[0].metadata == {"instruction": ["fold it"], "rate": 50}
    lost = message(store, "left-out")
    assert "'rate'" in lost and "'observations/images/order'" in lost


def test_everything_in_maniskills_files_is_kept_or_named(tmp_path, converted):
    (folder := tmp_path / "source").mkdir()
    robots.maniskill(folder, "3")
    with h5py.File(folder / "trajectory.h5", "r+") as file:
        file.attrs["lab"] = "north"
        file["traj_0"].attrs["operator"] = "Ada"
        file["traj_0/actions"].attrs["unit"] = "rad"
    stated = json.loads((folder / "trajectory.json").read_bytes())
    stated["env_info"]["max_episode_steps"] = 50
    (folder / "trajectory.json").write_text(json.dumps(stated | {"source_type": "rl"}))
    store = converted(folder)
    assert store.episodes[0].metadata["operator"] == "Ada"
    lost = "lab actions/unit max_episode_steps source_type"
    assert [name for name in lost.split() if repr(name) not in message(store, "left-out")] == []
    assert "'env_states'" in message(store, "maniskill-final-states")


def test_maniskills_partial_actions_of_several_robots_get_a_warning(tmp_path, converted):
    for shape, count in (((3,), 1), ((3, 8), None)):
        with h5py.File(path := tmp_path / f"rank{len(shape)}.h5", "w") as file:
            file.update({"traj_0/obs": np.ones(4), "traj_0/actions/panda-0": np.ones(shape, "f4")})
        assert codes(converted(path)).get("maniskill-partial-actions") == count


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_everything_in_a_diffusion_policy_group_is_kept_or_named(tmp_path, converted, zarr_format):
    group = zarr_group(path := tmp_path / "a.zarr", zarr_format)
    for name in ("data/action", "meta/episode_ends", "meta/seeds", "calibration/top"):
        add_zarr_array(group, name, np.array([1, 2]))
    group.attrs["fps"] = 10
    group["data/action"].attrs["unit"] = "m"
    store = converted(path)
    lost = "meta/seeds calibration/top fps data/action/unit"
    assert [name for name in lost.split() if repr(name) not in message(store, "left-out")] == []
    assert lengths(store) == [1, 1]
