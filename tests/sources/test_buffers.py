"""Replay buffers that libraries saved, compared with what those libraries read from them."""

import gzip
import json
import pickle
import shutil
import tracemalloc

import h5py
import numpy as np
import pyarrow as pa
import pytest
from expectations import check_field, check_reading, ending
from helpers import lengths, message, values

from replaytool import ReplayError, convert, open_store

PARTIAL = "samples/dopamine/no_observations"
ENTRIES = {
    "generated/d3rlpy/cartpole_collect.h5": "d3rlpy",
    "generated/d3rlpy/tuple_observations.h5": "d3rlpy",
    "generated/decision_transformer/dones_no_next.pkl": "pickle",
    "generated/decision_transformer/hopper-medium-v2.pkl": "pickle",
    "generated/dopamine/Toy/1/replay_logs": "dopamine",
    "generated/dopamine/checkpoints": "dopamine",
    "generated/sb3/dqn_cartpole_two_runs.pkl": "stable-baselines",
    "generated/sb3/dqn_pixels_optimized_wrapped.pkl": "stable-baselines",
    "generated/sb3/sac_her_wrapped.pkl": "stable-baselines",
    "generated/sb3/sac_pendulum_3envs_wrapped.pkl": "stable-baselines",
    "generated/sb3/td3_dict_2envs.pkl": "stable-baselines",
}


def test_every_entry_of_these_formats_is_tested(expected):
    folders = ("d3rlpy", "decision_transformer", "dopamine", "sb3")
    listed = [path for path in expected if any(f"/{name}/" in path for name in folders)]
    assert sorted(listed) == sorted([*ENTRIES, PARTIAL])


@pytest.mark.parametrize("is_named", [False, True])
@pytest.mark.parametrize("path", ENTRIES)
def test_the_store_has_the_expected_values(collections, expected, converted, path, is_named):
    store = converted(collections / path, format=ENTRIES[path] if is_named else None)
    assert store.conversions[0]["sources"][0]["format"] == ENTRIES[path]
    check_reading(store, expected[path])


def test_scaled_actions_come_with_their_bounds(collections, expected, converted):
    path = "generated/sb3/sac_pendulum_3envs_wrapped.pkl"
    store = converted(collections / path)
    low, high = (np.array(store.episodes[0].metadata[f"action_{end}"]) for end in ("low", "high"))
    true = low + (values(store, "action") + 1) / 2 * (high - low)
    assert true.sum() == pytest.approx(expected[path]["action_sum_in_environment_units"], rel=1e-5)
    assert "action_low" in message(store, "stable-baselines-scaled-actions")


def test_a_checkpoint_names_the_files_that_it_lacks(collections, expected, out):
    with pytest.raises(ReplayError, match=r"'\$store\$_observation_ckpt.*--fields.*'observation'"):
        convert(collections / PARTIAL, out)
    convert(collections / PARTIAL, out, fields=["action", "reward"])
    store, truth = open_store(out), expected[PARTIAL]
    assert (len(store.episodes), lengths(store)[:20]) == (
        truth["episodes"],
        truth["lengths_first20"],
    )
    for name, field in truth["fields"].items():
        check_field(store, name, field)


def test_dopamines_frames_are_streamed(tmp_path, out):
    capacity = 30_000
    arrays = {
        "$store$_observation": np.zeros((capacity, 84, 84), np.uint8),
        "$store$_action": np.zeros(capacity, np.int32),
        "$store$_reward": np.zeros(capacity, np.float32),
        "$store$_terminal": np.zeros(capacity, np.uint8),
        "add_count": np.array(capacity - 1),
        "invalid_range": (capacity - 2 + np.arange(5)) % capacity,
    }
    (source := tmp_path / "logs").mkdir()
    for name, array in arrays.items():
        with gzip.open(source / f"{name}_ckpt.0.gz", "wb", compresslevel=1) as file:
            np.save(file, array)
    tracemalloc.start()
    try:
        assert convert(source, out, dry_run=True).num_steps == capacity - 4
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < arrays["$store$_observation"].nbytes / 3


def test_fields_is_not_suggested_for_a_file_that_is_always_needed(collections, tmp_path, out):
    source = tmp_path / "copy"
    shutil.copytree(
        collections / "generated/dopamine/checkpoints",
        source,
        ignore=shutil.ignore_patterns("add_count_ckpt.6.gz"),
        copy_function=shutil.copyfile,
    )
    with pytest.raises(ReplayError, match="'add_count_ckpt.6.gz'") as caught:
        convert(source, out)
    assert "--fields" not in str(caught.value)


def test_a_cut_off_checkpoint_is_named(collections, tmp_path, out):
    source = tmp_path / "copy"
    shutil.copytree(
        collections / "generated/dopamine/checkpoints", source, copy_function=shutil.copyfile
    )
    path = source / "$store$_observation_ckpt.6.gz"
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(ReplayError, match="observation_ckpt.6.gz: .*cut off"):
        convert(source, out)


def test_an_older_layout_of_d3rlpy_is_refused(tmp_path, out):
    with h5py.File(path := tmp_path / "buffer.h5", "w") as file:
        file.update(columns=[b"actions"], num_episodes=0, version="2.0")
    with pytest.raises(ReplayError, match="buffer.h5: .*'2.0'.*'2.1'"):
        convert(path, out)


def test_imitations_arrow_folder(tmp_path, converted):
    rows = [
        {"obs": [[t, -t] for t in range(n + 1)], "acts": list(range(n)), "rews": [0.5] * n}
        | {"infos": ["{}"] * n, "terminal": True}
        for n in (3, 2)
    ]
    table, folder = pa.Table.from_pylist(rows), tmp_path / "rollouts"
    folder.mkdir()
    with pa.ipc.new_stream(folder / "data-00000-of-00001.arrow", table.schema) as writer:
        writer.write_table(table)
    (folder / "state.json").write_text(json.dumps({"_data_files": []}))
    store = converted(folder)
    assert store.conversions[0]["sources"][0]["format"] == "imitation"
    assert values(store, "next_observation")[:, 0].tolist() == [1, 2, 3, 1, 2]


def test_a_part_filled_buffer_without_next_observations(tmp_path, converted):
    t = np.arange(16)[:, None]
    np.savez(
        path := tmp_path / "buffer.npz",
        observations=np.where(t <= 10, t + 1, 0)[..., None],
        actions=(t < 10)[..., None] * 1,
        rewards=(t < 10) * 1.0,
        dones=np.isin(t, [3, 7]) * 1.0,
        pos=10,
        full=False,
    )
    store = converted(path)
    assert lengths(store) == [4, 4, 2] and store.episodes[2].final_observation == {
        "observation": 11
    }


def test_a_sixth_tuple_item_that_is_not_a_flag_becomes_an_info(tmp_path, converted):
    steps = [(np.full(2, t), t % 2, 1.0, np.full(2, t + 1), t == 5, -0.7) for t in range(6)]
    (path := tmp_path / "steps.pkl").write_bytes(pickle.dumps(steps))
    [episode] = converted(path).episodes
    assert (len(episode), ending(episode), episode["info/5"][0]) == (6, "terminated", -0.7)
