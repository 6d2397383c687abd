"""HDF5 and Zarr datasets, built here with the quirks that their libraries really produce."""

import json

import h5py
import numpy as np
import pytest
from helpers import add_zarr_array, codes, lengths, message, values, zarr_group

from replaytool import ReplayError, convert, create_store, open_store
from replaytool.sources.naming import distinct
from replaytool.versions import has_zarr_3

T = np.arange(6.0)
FLAT = {"observations": T[:, None], "actions": T, "rewards": T}


@pytest.fixture
def saved(tmp_path):
    def save(arrays):
        with h5py.File(tmp_path / "a.hdf5", "w") as file:
            file.update(arrays)
        return tmp_path / "a.hdf5"

    return save


def minari(*episodes):
    arrays = {}
    for number, given in enumerate(episodes):
        defaults = {"actions": [0, 0], "rewards": [0, 0], "observations/x": T[:3]}
        defaults |= {"terminations": [False, True], "truncations": [False, False]}
        arrays |= {f"episode_{number}/{key}": rows for key, rows in (defaults | given).items()}
    return arrays


def test_minaris_sparse_rewards_are_all_kept(saved, converted):
    store = converted(saved(minari({}, {"rewards": [0, 0.9]}, {})), skip_bad=True)
    assert [episode.total_reward for episode in store.episodes] == [0, 0.9, 0]


def test_only_a_name_that_is_exactly_index_n_is_a_tuple_member(saved, converted):
    keys = ["left_index_tip", "_index_0/_index_1", "_index_x"]
    store = converted(saved(minari({f"observations/{key}": T[:3] for key in keys})))
    assert {"observation/left_index_tip", "observation/0/1", "observation/_index_x"} < {
        *store.fields
    }


def test_infos_that_only_some_episodes_have_are_left_out_unless_asked_for(saved, converted, out):
    infos = {"infos/x": T[:3], "infos/goal": T[:3], "infos/size": T[:3]}
    path = saved(minari(infos, {"infos/x": [1, 2, 3], "infos/size": np.ones((3, 2))}, infos))
    store = converted(path)
    assert (lengths(store), list(store.fields)[3:]) == ([2, 2, 2], ["info/x"])
    assert "'info/goal'" in message(store, "dropped-optional-field") and "'info/size'" in message(
        store, "dropped-optional-field"
    )
    with pytest.raises(ReplayError, match="episode_1'.*'info/goal'"):
        convert(path, out, fields=["action", "info/goal"])
    assert converted(path, fields=["action", "info/goal"], skip_bad=True).num_episodes == 2


def test_optional_infos_in_one_source_do_not_remove_those_of_another(saved, converted, tmp_path):
    steps = {"observation/x": T[:3], "action": [0, 0], "reward": [0, 0], "info/x": [1, 2]}
    with create_store(tmp_path / "a.zarr") as writer:
        writer.add_episode(steps)
    assert "info/x" in converted([tmp_path / "a.zarr", saved(minari({}))], skip_bad=True).fields


def test_many_infos_that_differ_cause_only_a_few_restarts(saved, out, monkeypatch):
    monkeypatch.setattr("replaytool.sources.formats.minari._EPISODES_PER_TASK", 1)
    monkeypatch.setattr("replaytool.conversion.plan._GROUP_BYTES", 1)
    path = saved(minari(*({f"infos/{k}": T[:3] for k in range(13) if k != n} for n in range(12))))
    starts = []
    convert(path, out, on_progress=lambda now: now.steps or starts.append(now))
    assert list(open_store(out).fields)[3:] == ["info/12"] and len(starts) == 4


@pytest.mark.parametrize(
    "arrays",
    [
        minari({"infos/x": T[:2], "x": T[1:3]}),
        FLAT | {"terminals": T == 5, "timeouts": T < 0, "infos/x": T, "x": T + 1},
        {"data/demo_0/actions": T, "data/demo_0/dones": T, "data/demo_0/done": T + 1},
    ],
)
def test_arrays_with_clashing_names_are_all_kept(saved, converted, arrays):
    store = converted(saved(arrays))
    firsts = [values(store, name)[0] for name in store.fields if name.startswith(("info", "other"))]
    assert sorted(firsts) == [0, 1] and "field-name-taken" in codes(store)


def test_distinct_names_never_nest():
    wanted = {"a": "action", "a.b": "action/b", "i": "info", "j": "info/j", "k": "info/j/k"}
    names, notes = distinct(wanted)
    assert list(names.values()) == ["action", "info/a.b", "info/i", "info/j", "info/k"]
    assert [note.code for note in notes] == ["field-name-taken"] * 3


def test_d3rlpy_1_is_split_on_its_episode_terminals_alone(saved, converted):
    flags = {"terminals": [0, 1, 1, 0, 0, 0], "episode_terminals": [0, 0, 1, 0, 0, 1]}
    store = converted(saved(FLAT | flags | {"version": "1.0", "discrete_action": False}))
    assert [(len(e), e.ending) for e in store.episodes] == [(3, "terminated"), (3, "truncated")]
    assert codes(store)["d3rlpy-early-terminals"] == 1


def test_d3rlpy_1_with_another_rule_is_advised_to_use_its_own_flag(saved, converted):
    flags = {"terminals": [0, 1, 1, 0, 0, 0], "episode_terminals": [0, 0, 1, 0, 0, 1]}
    store = converted(saved(FLAT | flags | {"version": "1.0"}), split_on="both")
    warning = message(store, "one-step-episodes")
    assert "'episode_terminals'" in warning and "--split-on timeouts" not in warning


@pytest.mark.parametrize("terminals", [T == 2, (T == 2) | (T == 3)])
def test_splitting_on_timeouts_is_not_suggested_without_timeouts(saved, converted, terminals):
    path = saved(FLAT | {"terminals": terminals, "next_observations": T[:, None] + 1})
    for options in ({}, {"max_episode_steps": 4}):
        store = converted(path, **options)
        assert "split-rule" in codes(store)
        assert not any("--split-on timeouts" in message(store, code) for code in codes(store))


@pytest.mark.parametrize(("terminals", "rule"), [(T == 2, "terminals"), (T < 0, "none")])
def test_the_rule_suggested_without_timeouts_suits_the_file(saved, out, terminals, rule):
    path = saved(FLAT | {"terminals": terminals})
    with pytest.raises(ReplayError, match=f"--max-episode-steps.*--split-on {rule}"):
        convert(path, out)
    assert convert(path, out, split_on=rule).num_steps == 6


@pytest.mark.parametrize("setting", ["create_mask", "discrete_action"])
def test_d3rlpy_0_has_its_rewards_one_row_late(saved, converted, setting):
    flags = {"terminals": T == 3, "episode_terminals": (T == 3) | (T == 5), setting: False}
    store = converted(saved(FLAT | flags | {"rewards": [0, 1, 2, 3, 0, 4]}))
    assert [e["reward"].tolist() for e in store.episodes] == [[1, 2, 3], [4]]
    assert [e["next_observation"].ravel().tolist() for e in store.episodes] == [[1, 2, 3], [5]]
    assert [e.ending for e in store.episodes] == ["terminated", "truncated"]
    assert "--option rewards=in_step" in message(store, "d3rlpy-late-rewards")


def test_terminals_that_end_nothing_come_with_advice(saved, converted):
    store = converted(saved(FLAT | {"terminals": (T > 1) & (T < 5), "timeouts": T == 5}))
    assert "transitions(terminal='info/terminal')" in message(store, "terminals-kept-as-field")


def test_neighbouring_timeouts_are_a_warning(saved, out):
    path = saved(FLAT | {"terminals": T < 0, "timeouts": (T == 2) | (T == 3)})
    report = convert(path, out)
    assert len(report.warnings) == 1 and "--split-on" in message(report, "one-step-episodes")


def test_per_demo_arrays_become_metadata(saved, converted):
    per_demo = {
        "src_demo_inds": [4] * 6,
        "initial_state/joints": np.ones((1, 2)),
        "mesh": np.ones(999),
    }
    arrays = {"actions": T, "obs/x": T} | per_demo
    store = converted(saved({f"data/demo_0/{key}": rows for key, rows in arrays.items()}))
    metadata = store.episodes[0].metadata
    assert (metadata["src_demo_inds"], metadata["initial_state/joints"]) == ([4] * 6, [[1, 1]])
    assert list(store.fields) == ["observation/x", "action"]
    assert "'mesh'" in message(store, "left-out")


@pytest.mark.parametrize("layout", [{"chunks": True}, {}])
@pytest.mark.parametrize("keys", [[*FLAT, "terminals"], ["data/demo_0/actions"], minari({})])
def test_a_size_that_hdf5_only_declares_is_refused(tmp_path, out, keys, layout):
    with h5py.File(tmp_path / "a.hdf5", "w") as file:
        for key in keys:
            file.create_dataset(key, (10**12,), "f4", **layout)
    with pytest.raises(ReplayError, match="shape.*never written"):
        convert(tmp_path / "a.hdf5", out)


def test_a_size_that_npz_only_declares_is_refused(tmp_path, out):
    np.savez(tmp_path / "a.npz", action=np.zeros((10**12, 0)))
    with pytest.raises(ReplayError, match="shape.*never written"):
        convert(tmp_path / "a.npz", out)


@pytest.fixture(params=[2, 3])
def sparse(tmp_path, request):
    """zarr-python 3 writes no file for a chunk of fill values."""
    if not has_zarr_3():
        pytest.skip("this is about the files that zarr-python 3 writes")
    group = zarr_group(tmp_path / "a.zarr", request.param)
    add_zarr_array(group, "data/action", data=np.arange(12.0).reshape(6, 2), chunks=(4, 1))
    add_zarr_array(group, "data/reward", data=np.where(T == 5, 1, -1), chunks=(2,), fill_value=-1)
    add_zarr_array(group, "meta/episode_ends", data=np.array([2, 6]))
    return group


def test_chunks_of_fill_values_are_read_with_a_warning(sparse, tmp_path, converted, out):
    store = converted(tmp_path / "a.zarr")
    assert values(store, "reward").tolist() == [-1] * 5 + [1]
    assert values(store, "action").ravel().tolist() == list(range(12))
    assert codes(store)["missing-chunks"] == 2
    assert "missing_chunks=refuse" in message(store, "missing-chunks")
    with pytest.raises(ReplayError, match="reward.*0: .*missing"):
        convert(tmp_path / "a.zarr", out, options={"missing_chunks": "refuse"})


def test_a_size_that_zarr_only_declares_is_refused(sparse, tmp_path, out):
    for name in ("data/action", "data/reward"):
        [meta] = [
            p for p in (tmp_path / "a.zarr" / name).iterdir() if p.name in (".zarray", "zarr.json")
        ]
        stated = json.loads(meta.read_bytes())
        meta.write_text(json.dumps(stated | {"shape": [10**12, *stated["shape"][1:]]}))
    with pytest.raises(ReplayError, match="shape.*never written"):
        convert(tmp_path / "a.zarr", out)


def test_a_file_with_timeouts_is_never_taken_for_d3rlpy_0(saved, converted):
    flags = {"terminals": T < 0, "timeouts": T == 2, "discrete_action": True}
    assert lengths(converted(saved(FLAT | flags | {"rewards": 0 * T}))) == [3, 3]


def test_chunks_that_were_never_written_are_mentioned(saved, converted):
    path = saved(FLAT | {"terminals": T < 0, "timeouts": T == 2})
    with h5py.File(path, "a") as file:
        file.create_dataset("infos/image", (6, 1 << 18), "u1", chunks=(1, 1 << 18))[0] = 1
    assert "'infos/image'" in message(converted(path), "hdf5-unwritten-data")


def test_a_d3rlpy_0_episode_of_one_row_is_reported_and_keeps_its_number(saved, converted):
    flags = {"terminals": T < 0, "episode_terminals": np.isin(T, [0, 3, 5]), "create_mask": False}
    store = converted(saved(FLAT | flags))
    assert [e.id for e in store.episodes] == ["a/episode_1", "a/episode_2"]
    assert codes(store)["empty-episodes"] == 1


@pytest.mark.parametrize(
    ("format", "observations", "arrays"),
    [
        ("d4rl", "observations", {"actions": T, "terminals": T == 5, "timeouts": T < 0}),
        ("robomimic", "data/demo_0/obs", {"data/demo_0/actions": T}),
        ("aloha", "observations", {"action": T}),
        ("maniskill", "traj_0/obs", {"traj_0/actions": T}),
    ],
)
def test_a_librarys_array_names_are_read_literally(saved, converted, format, observations, arrays):
    names = ["qpos", "a,b", "a[0]", "~a", "a b"]
    path = saved(arrays | {f"{observations}/{name}": T for name in names})
    store = converted(path, format=format)
    assert set(store.fields) == {"action", *(f"observation/{name}" for name in names)}
