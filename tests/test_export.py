"""Exports, read back by replaytool and by the trainers' own loaders. Ray is never started."""

import importlib.util
import json
import os
import subprocess
import sys

import gymnasium
import msgpack
import numpy as np
import pyarrow.parquet as pq
import pytest
from helpers import (
    cli,
    codes,
    contents,
    files_of,
    lengths,
    message,
    pictures,
    values,
    with_python_path,
)
from numpy.testing import assert_allclose, assert_array_equal

from replaytool import ReplayError, add_field, convert, create_store, export, open_store
from replaytool.compat.gymnasium import RecordEpisodes
from replaytool.errors import ArgumentError, ExistsError

ENDINGS = [(True, True), (False, True), (True, False), (False, False)]  # terminated, has_final


@pytest.fixture
def store(tmp_path):
    with create_store(tmp_path / "a.zarr", metadata={"action_branches": [5]}) as writer:
        for number, (terminated, has_final) in enumerate(ENDINGS):
            t = 10 * number + np.arange(4 + has_final)
            observation = {
                "camera": pictures(len(t), first=t[0]).transpose(0, 3, 1, 2),
                "state": np.float32([t, -t]).T,
            }
            action = {
                "continuous": np.float32(t[:4, None] / 2),
                "discrete": np.int32(t[:4, None] % 3),
            }
            steps = {
                "observation": observation,
                "action": action,
                "reward": np.float32(t[:4] / 4),
                "info/t": t[:4],
            }
            writer.add_episode(steps, terminated=terminated, id=f"run/{number}")
    return open_store(tmp_path / "a.zarr")


def exported_steps(store, name):
    """Return a field without the store's last step, which has no next observation."""
    return values(store, name)[:15]


@pytest.mark.parametrize(("format", "output"), [("rllib", "out"), ("mlagents", "out.demo")])
def test_converting_an_export_back_gives_the_same_steps(store, tmp_path, converted, format, output):
    printed = cli("export", store.path, tmp_path / output, "--format", format).output
    assert "4 episodes and 15 steps" in printed
    result = export(store, tmp_path / "again", format)
    assert codes(result)["export-unfinished-as-truncated"] == 2
    assert codes(result)["export-last-step-dropped"] == 1
    assert codes(result)["export-last-observation-repeated"] == 1
    assert all(note in " ".join(printed.split()) for note in result.notes)
    back = converted(tmp_path / output)
    assert (
        lengths(back) == [4, 4, 4, 3] and [e.terminated for e in back.episodes] == [True, False] * 2
    )
    assert ("info/t" in back.fields) == (format == "rllib") == ("left-out" not in codes(result))
    if format == "mlagents":
        assert "'info/t'" in message(result, "left-out")
    for name in [*store.fields.keys() & back.fields.keys(), "next_observation/camera"]:
        assert_array_equal(values(back, name), exported_steps(store, name), err_msg=name)
    assert store.fields.keys() - back.fields.keys() <= {"info/t"}


@pytest.mark.parametrize(
    "name", ["samples/mlagents/genC_Food_hybrid.demo", "generated/mlagents/chw_5ch_mapping.demo"]
)
def test_a_real_demo_survives_a_round_trip(corpus, tmp_path, converted, name):
    store = converted(corpus / "frameworks" / name)
    assert export(store, tmp_path / "again.demo", "mlagents").warnings == []
    back = converted(tmp_path / "again.demo")
    assert [each[3:] for each in contents(back)] == [each[3:] for each in contents(store)]
    assert back.metadata == store.metadata


def test_unitys_loader_pairs_each_observation_with_its_action(store, tmp_path):
    if not importlib.util.find_spec("mlagents"):
        pytest.skip("ML-Agents is not installed")
    code = """if True:
        import json, sys, numpy as np
        from mlagents.trainers.demo_loader import demo_to_buffer
        spec, buffer = demo_to_buffer(sys.argv[1], 1)
        name = lambda key: str(getattr(key, "value", None) or key[1])
        found = {name(key): np.array(rows).tolist() for key, rows in buffer.items()}
        print(json.dumps([found, spec.action_spec]))
    """
    export(store, tmp_path / "demos", "mlagents")
    command = [sys.executable, "-c", code, tmp_path / "demos"]
    found, spec = json.loads(subprocess.check_output(command))
    keys = {"0": "observation/camera", "1": "observation/state", "environment_rewards": "reward"}
    keys |= {"continuous_action": "action/continuous", "discrete_action": "action/discrete"}
    for key, name in keys.items():
        rows = np.delete(found[key], [4, 9, 14], 0) * (255 if key == "0" else 1)
        assert_allclose(rows, exported_steps(store, name), atol=1e-4, err_msg=name)
    assert spec == [1, [5]]


def test_rllib_can_load_the_exported_episodes(store, tmp_path):
    items = pq.read_table(export(store, tmp_path / "out", "rllib").output)["item"].to_pylist()
    assert len(items) == 4
    if not (folder := os.environ.get("REPLAYTOOL_RLLIB")):
        pytest.skip("REPLAYTOOL_RLLIB does not name a folder that has RLlib")
    code = """if True:
        import json, sys, msgpack, msgpack_numpy, pyarrow.parquet, ray
        from ray.rllib.env.single_agent_episode import SingleAgentEpisode
        for item in pyarrow.parquet.read_table(sys.argv[1])["item"].to_pylist():
            state = msgpack.unpackb(item, object_hook=msgpack_numpy.decode)
            episode = SingleAgentEpisode.from_state(state)
            episode.validate()
            seen, action = episode.get_observations(-1), episode.get_actions(-1)
            last = seen["state"][0], action["continuous"][0]
            print(json.dumps([episode.id_, episode.is_done, len(episode), *map(float, last)]))
        assert not ray.is_initialized()
    """
    command = [sys.executable, "-c", code, tmp_path / "out"]
    lines = subprocess.check_output(command, env=with_python_path(folder)).splitlines()
    assert [[id_[:-9], *rest] for id_, *rest in map(json.loads, lines)][1::2] == [
        ["run/1", True, 4, 14, 6.5],
        ["run/3", True, 3, 33, 16],
    ]


def test_an_export_is_atomic_and_replaces_a_file_only_with_overwrite(store, tmp_path):
    export(store.path, target := tmp_path / "out", "mlagents", include="run/0")
    before = files_of(tmp_path)
    with pytest.raises(ExistsError, match="episodes.demo: .*--overwrite"):
        export(store, target, "mlagents")

    def stop(fraction):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        export(store, target, "mlagents", overwrite=True, on_progress=stop)
    assert files_of(tmp_path) == before
    assert export(store, target, "mlagents", overwrite=True).num_episodes == 4
    with pytest.raises(ArgumentError, match="'csv'.*rllib, mlagents"):
        export(store, target, "csv")


def test_the_other_formats_suffix_is_refused(store, tmp_path):
    with pytest.raises(ArgumentError, match=r"out\.parquet: .*\.demo"):
        export(store, tmp_path / "out.parquet", "mlagents")


@pytest.mark.parametrize(("format", "suffix"), [("rllib", "parquet"), ("mlagents", "demo")])
def test_the_advice_for_several_rewards_in_a_step_works(tmp_path, out, format, suffix):
    steps = {"observation": np.ones((4, 2)), "action": np.ones(3), "reward": np.ones((3, 2))}
    with create_store(out) as writer:
        writer.add_episode(steps, terminated=True)
    with pytest.raises(ReplayError, match=r"'reward'.*\(2,\).*--map reward=info/total"):
        export(out, tmp_path / "exported", format)
    add_field(out, "info/total", lambda episode: episode["reward"].sum(1))
    convert(out, tmp_path / "mapped.zarr", map={"reward": "info/total", "info/rewards": "reward"})
    export(tmp_path / "mapped.zarr", tmp_path / f"exported.{suffix}", format)
    convert(tmp_path / f"exported.{suffix}", tmp_path / "back.zarr")
    assert open_store(tmp_path / "back.zarr").array("reward").tolist() == [2, 2, 2]


def one_episode(path, observation, metadata=None, **others):
    with create_store(path, metadata=metadata) as writer:
        steps = {"observation": observation, "action": [0] * 3, "reward": [1.0] * 3}
        writer.add_episode(steps | others, terminated=True)
    return path


def states_in(result):
    return [msgpack.unpackb(item) for item in pq.read_table(result.output)["item"].to_pylist()]


@pytest.mark.parametrize(
    "names",
    [
        # Mono 6.12 gave this order, with StringComparison.InvariantCulture.
        [
            "camera",
            "écran",
            "Front",
            "Ray (1)",
            "Ray.x",
            "Ray_left",
            "Ray+",
            "Ray10",
            "ray2",
            "Ray2",
            "RayA",
            "Ray-b",
            "Rayc",
            "VectorSensor",
        ],
        list(map(str, range(12))),  # the positions of sensors that had no names
    ],
)
def test_sensors_are_in_unitys_order(tmp_path, out, names):
    seen = {name: np.full((4, 2), number, np.float32) for number, name in enumerate(names)}
    data = export(one_episode(out, seen), tmp_path / "a.demo", "mlagents").output.read_bytes()
    places = [data.index(np.float32([number, number]).tobytes()) for number in range(1, len(names))]
    assert places == sorted(places)
    assert data.index(bytes([len(names[0])]) + names[0].encode()) < places[0]


def test_rllib_gets_the_tuples_of_the_recorded_space(tmp_path, out, converted):
    with RecordEpisodes(gymnasium.make("Blackjack-v1"), out) as env:
        first, _ = env.reset(seed=0)
        env.step(0)
    result = export(out, tmp_path / "a.parquet", "rllib")
    assert "rllib-export-guessed-tuple" not in codes(result)
    assert isinstance(states_in(result)[0]["observations"]["data"], list)
    back = converted(result.output)
    assert tuple(values(back, f"observation/{member}")[0] for member in range(3)) == first
    if not (folder := os.environ.get("REPLAYTOOL_RLLIB")):
        pytest.skip("REPLAYTOOL_RLLIB does not name a folder that has RLlib")
    code = """if True:
        import json, sys, gymnasium, msgpack, msgpack_numpy, pyarrow.parquet
        from ray.rllib.env.single_agent_episode import SingleAgentEpisode
        [item] = pyarrow.parquet.read_table(sys.argv[1])["item"].to_pylist()
        state = msgpack.unpackb(item, object_hook=msgpack_numpy.decode)
        episode = SingleAgentEpisode.from_state(state)
        episode.validate()
        seen = episode.get_observations(0)
        assert seen in gymnasium.make("Blackjack-v1").observation_space
        print(json.dumps(list(map(int, seen))))
    """
    command = [sys.executable, "-c", code, result.output]
    printed = subprocess.check_output(command, env=with_python_path(folder))
    assert tuple(json.loads(printed)) == first


@pytest.mark.parametrize("members", [4, 12])  # there are four rows too
def test_numbered_members_are_a_tuple_unless_the_space_is_a_dict(tmp_path, converted, members):
    seen = {"arms": {str(n): np.arange(4) + 10 * n for n in range(members)}, "t": np.arange(4)}
    result = export(one_episode(tmp_path / "a.zarr", seen), tmp_path / "a.parquet", "rllib")
    assert "'observation/arms'" in message(result, "rllib-export-guessed-tuple")
    assert isinstance(states_in(result)[0]["observations"]["data"]["arms"], list)
    back = converted(result.output)
    for name, rows in seen["arms"].items():
        assert_array_equal(values(back, f"observation/arms/{name}"), rows[:3])
    arms = {"type": "Dict", "subspaces": {key: {"type": "Discrete"} for key in seen["arms"]}}
    stated = {"observation_space": {"type": "Dict", "subspaces": {"arms": arms}}}
    result = export(one_episode(tmp_path / "b.zarr", seen, stated), tmp_path / "b", "rllib")
    assert states_in(result)[0]["observations"]["data"]["arms"].keys() == seen["arms"].keys()


def test_fields_with_the_same_name_in_and_outside_info_are_all_exported(tmp_path, out, converted):
    names = ["value", "info/value", "info/info_value", "arm", "info/arm/x", "info/action_logp"]
    extras = {name: [float(number)] * 3 for number, name in enumerate(names)}
    result = export(one_episode(out, np.zeros(4), **extras), tmp_path / "a.parquet", "rllib")
    back = converted(result.output)
    keys = ["value", "info__value", "info_value", "arm", "info__arm/x", "action_logp"]
    assert [values(back, f"info/{key}")[0] for key in keys] == list(range(6))
    assert "'info__value'" in message(result, "rllib-export-name-taken")


def test_the_exports_of_two_stores_share_no_id(tmp_path):
    def ids(name, output):
        return [state["id_"] for state in states_in(export(tmp_path / name, output, "rllib"))]

    for name in "ab":
        one_episode(tmp_path / name, np.zeros(4))
    [first], [second] = ids("a", tmp_path / "1"), ids("b", tmp_path / "2")
    assert first != second and first.startswith("episode_0-") and second.startswith("episode_0-")
    assert ids("a", tmp_path / "3") == [first]
