"""Tianshou, TorchRL and TD-MPC2. test_built_examples.py checks the values in the real files."""

import json
import pickle
import random
import shutil

import h5py
import numpy as np
import pytest
from builders.saved import unpack
from builders.story import WALKS, instance, joined, pickled
from helpers import codes, contents, lengths
from test_mutations import count_refusals

from replaytool import ReplayError, convert, open_store
from replaytool.sources.formats import saved_buffers

TIANSHOU, TORCHRL = "tianshou-2.1.0", "torchrl-0.15.0"


def format_of(store):
    return store.conversions[0]["sources"][0]["format"]


def saved(folder, value):
    (path := folder / "saved.pkl").write_bytes(pickled(value))
    return path


def steps(shape=(12,), **changes):
    """Return the walks as TorchRL's nested dicts, with these batch axes."""

    def column(get):
        rows = joined(get)
        return rows.reshape(*shape, -1)

    after = {"observation": column(lambda w: w.seen[1:]), "reward": column(lambda w: w.rewards)}
    after |= {"done": column(lambda w: w.done), "terminated": column(lambda w: w.terminated)}
    root = {"observation": column(lambda w: w.seen[:-1]), "action": column(lambda w: w.actions)}
    return root | {"next": after} | changes


def tensordict(shape, **arrays):
    return instance("tensordict._td.TensorDict", _tensordict=arrays, _batch_size=shape)


@pytest.mark.parametrize(
    ("archive", "name", "facts"),
    [
        (TIANSHOU, "empty.hdf5", "is empty"),
        (TIANSHOU, "empty.pkl", "is empty"),
        (TORCHRL, "buffer.pt", r"dumps\("),
        (TORCHRL, "state_dict.pt", r"dumps\("),
        (TORCHRL, "consolidated.pt", r"to_dict\("),
        (TORCHRL, "ranked", "time order.*torch.save"),
        (TORCHRL, "compact", "checkpointer.*torch.save"),
    ],
)
def test_a_variant_that_cannot_be_read_is_refused(tmp_path, out, archive, name, facts):
    with pytest.raises(ReplayError, match=f"{name}.*: .*{facts}"):
        convert(unpack(archive, name, tmp_path), out)


@pytest.mark.parametrize(
    ("archive", "name", "format"),
    [
        (TIANSHOU, "wrapped.hdf5", "hdf5"),
        (TIANSHOU, "wrapped.pkl", "pickle"),
        (TIANSHOU, "wrapped.hdf5", "tianshou"),
        (TORCHRL, "dicts.pt", "pickle"),
        (TORCHRL, "dicts.pt", "torchrl"),
        (TORCHRL, "wrapped", "torchrl"),
    ],
)
def test_the_format_can_be_chosen(tmp_path, out, archive, name, format):
    convert(unpack(archive, name, tmp_path), out, format=format)
    assert format_of(open_store(out)) == format


@pytest.mark.parametrize("kind", ["tar", "zip"])
def test_a_dumped_buffer_is_read_inside_an_archive(tmp_path, converted, kind):
    folder = unpack(TORCHRL, "two_axes", tmp_path / "source")
    archive = shutil.make_archive(str(tmp_path / "packed"), kind, folder.parent)
    assert contents(converted(archive), ids=False) == contents(converted(folder), ids=False)


def test_other_pickles_are_not_loaded_to_detect_these_formats(tmp_path, converted, monkeypatch):
    monkeypatch.setattr(saved_buffers, "unpickled", None)
    arrays = {"obs": np.ones((500, 3)), "action": np.ones(500), "reward": np.ones(500)}
    assert format_of(converted(saved(tmp_path, arrays))) == "pickle"


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_a_next_group_is_found_after_large_arrays(tmp_path, converted, protocol):
    data = {"noise": np.ones((12, 20_000))} | steps()
    (path := tmp_path / "a.pkl").write_bytes(pickle.dumps(data, protocol))
    store = converted(path)
    assert [episode.ending for episode in store.episodes] == [walk.ending for walk in WALKS]


def test_a_key_called_next_is_not_enough(tmp_path, converted):
    data = steps(next=joined(lambda walk: walk.seen[1:]))
    assert format_of(converted(saved(tmp_path, data))) == "pickle"


def test_a_list_of_rollouts_is_read_and_other_members_are_named(tmp_path, converted):
    store = converted(saved(tmp_path, [steps(), "notes", steps()]))
    assert lengths(store) == [4, 3, 5] * 2
    assert "left-out" in codes(store)


def test_an_episode_does_not_continue_into_the_next_environment(tmp_path, converted):
    assert lengths(converted(saved(tmp_path, steps((2, 6))))) == [4, 2, 1, 5]


def test_a_time_axis_that_nothing_shows_must_be_given(tmp_path, out):
    data = steps((2, 6))
    data["observation"] = data["next"]["observation"] = np.ones((2, 6, 3))
    with pytest.raises(ReplayError, match="--time-axis"):
        convert(path := saved(tmp_path, data), out)
    convert(path, out, time_axis=1)
    assert lengths(open_store(out)) == [4, 2, 1, 5]


def test_bookkeeping_is_not_an_observation(tmp_path, converted):
    data = steps(step_count=np.arange(12), pixels=np.ones((12, 2)))
    data["next"] |= {"step_count": np.arange(1, 13), "pixels": np.ones((12, 2))}
    assert set(converted(saved(tmp_path, data)).fields) == {
        *("observation/observation", "observation/pixels", "action", "reward"),
        *("info/step_count", "info/next/step_count"),
    }


def test_n_step_returns_and_groups_of_agents_are_refused(tmp_path, out):
    with pytest.raises(ReplayError, match="MultiStep"):
        convert(saved(tmp_path, steps(steps_to_next_obs=np.ones(12))), out)
    team = tensordict((12,), agents=steps(), next={"done": np.zeros((12, 1), bool)})
    with pytest.raises(ReplayError, match="multi-agent"):
        convert(saved(tmp_path, team), out)


def test_rows_that_may_be_padding_give_a_warning(tmp_path, converted):
    data = steps()
    assert not any(code.startswith("torchrl") for code in codes(converted(saved(tmp_path, data))))
    for rows in saved_buffers.leaves(data).values():
        rows[-2:] = 0
    data["done"] = data["next"]["done"]
    found = codes(converted(saved(tmp_path, data)))
    assert "torchrl-zero-rows" in found
    assert found["torchrl-steps-after-end"] == 2


def test_real_one_step_episodes_are_not_taken_for_repeats(tmp_path, converted):
    data = steps((2, 6))
    data["next"]["done"][0, 4:] = True
    data["next"]["done"][1] = False
    assert lengths(converted(saved(tmp_path, data))) == [4, 1, 1, 1, 5]
    for rows in saved_buffers.leaves(data).values():
        rows[:] = 1
    convert(saved(tmp_path, data), tmp_path / "bandit.zarr", time_axis=1)
    assert lengths(open_store(tmp_path / "bandit.zarr")) == [1] * 12


def test_a_full_storage_without_its_writer_gives_a_warning(tmp_path, converted):
    assert "torchrl-no-cursor" in codes(converted(unpack(TORCHRL, "wrapped", tmp_path) / "storage"))


def test_a_length_that_has_two_meanings_is_refused(tmp_path, out):
    """Ten items are either all ten rows, or five rows of two environments."""
    folder = unpack(TORCHRL, "two_axes", tmp_path)
    (folder / "storage/storage_metadata.json").write_text(json.dumps({"metadata": {}, "len": 10}))
    (folder / "writer/metadata.json").write_text(json.dumps({"cursor": 5}))
    with pytest.raises(ReplayError, match=r"length \(10\)"):
        convert(folder, out)


def test_an_incomplete_folder_names_the_file(tmp_path, out):
    folder = unpack(TORCHRL, "wrapped", tmp_path)
    (folder / "storage/action.memmap").write_bytes(b"1234")
    with pytest.raises(ReplayError, match=r"action\.memmap: .*4 bytes"):
        convert(folder, out)
    (folder / "storage/action.memmap").unlink()
    with pytest.raises(ReplayError, match=r"lacks .*action\.memmap"):
        convert(folder, out)


def test_only_done_flags_give_a_warning(tmp_path, converted):
    path = unpack("tianshou-0.4.8", "wrapped.hdf5", tmp_path)
    assert "only-done-flags" not in codes(converted(path))
    with h5py.File(path, "a") as root:
        del root["_meta/info"]
    store = converted(path)
    assert "only-done-flags" in codes(store)
    assert [episode.ending for episode in store.episodes][:2] == ["terminated"] * 2


def test_a_write_position_outside_the_buffer_is_refused(tmp_path, out):
    with h5py.File(path := unpack(TIANSHOU, "partial.hdf5", tmp_path), "a") as root:
        root.attrs["_insertion_idx"] = 15
    with pytest.raises(ReplayError, match=r"\(15\).*\(12\)"):
        convert(path, out)


def test_a_her_buffer_with_replaced_goals_is_refused(tmp_path, out):
    buffer = instance("tianshou.data.buffer.her.HERReplayBuffer", _meta={}, _altered_indices=[1])
    with pytest.raises(ReplayError, match="save_hdf5"):
        convert(saved(tmp_path, buffer), out)


def test_tdmpc2_needs_nan_in_the_first_action_too(tmp_path, converted):
    rows = np.tile([np.nan, 1, 2, 3], (2, 1))
    seen = np.arange(24.0).reshape(2, 4, 3)
    data = tensordict((2, 4), obs=seen, action=np.ones((2, 4, 2)), reward=rows)
    assert format_of(converted(saved(tmp_path, data))) == "pickle"


def test_tdmpc2_episodes_may_be_listed_but_not_padded(tmp_path, converted, out):
    def episode(*values):
        rows = np.array([np.nan, *values])
        return tensordict(rows.shape, obs=np.ones((len(rows), 3)), action=rows, reward=rows)

    store = converted(saved(tmp_path, [episode(1, 2), episode(3, 4, 5)]))
    assert [each["action"].tolist() for each in store.episodes] == [[1, 2], [3, 4, 5]]
    with pytest.raises(ReplayError, match="padded"):
        convert(saved(tmp_path, episode(1, np.nan, np.nan)), out)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("archive", "name"),
    [
        (TIANSHOU, "vector.hdf5"),
        ("tianshou-0.4.8", "vector.pkl"),
        (TORCHRL, "collected.pkl"),
        (TORCHRL, "two_axes"),
        ("tensordict-0.16.2", "episodic.pt"),
    ],
)
def test_mutations(tmp_path, out, archive, name):
    unpack(archive, name, source := tmp_path / "source")
    files = sorted(path for path in source.rglob("*") if path.is_file())
    assert count_refusals(source, files, out, random.Random(name))
