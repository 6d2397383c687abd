"""Exports to Minari, read back by replaytool and, where it is installed, by Minari itself."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from helpers import assert_identical, codes, contents, lengths, message, values
from robot_stores import robot_steps

from replaytool import create_store, export, open_store
from replaytool.compat.gymnasium import RecordEpisodes
from replaytool.errors import ArgumentError


@pytest.fixture
def minari():
    return pytest.importorskip("minari", reason="Minari is installed in CI's `trainers` job")


def write_store(path, codec):
    with create_store(path, codec=codec) as writer:
        for number, length in enumerate([3, 1, 6]):
            steps = robot_steps(10 * number + np.arange(length + 1))
            steps["observation/phase"] = steps["info/task"]
            steps["observation/contact"] = steps["reward"] > 1
            for name in ("action", "reward", "info/task"):
                steps[name] = steps[name][:length]
            ending = {"terminated": number == 0, "truncated": number > 0}
            writer.add_episode(steps, metadata={"seed": 2**63 + number}, **ending)
    return open_store(path)


def record(path, name):
    env = RecordEpisodes(gymnasium.make(name), path)
    for seed in range(3):
        env.reset(seed=seed)
        env.action_space.seed(seed)
        while not any(env.step(env.action_space.sample())[2:4]):
            pass
    env.close()
    return env, open_store(path)


@pytest.mark.parametrize("codec", ["raw", "jpeg", "video"])
def test_converting_an_export_back_gives_the_same_steps(tmp_path, converted, codec):
    store = write_store(tmp_path / "a.zarr", codec)
    assert not export(store, tmp_path / "out", "minari").warnings
    back = converted(tmp_path / "out")
    assert contents(back, ids=False) == contents(store, ids=False)
    assert back.episodes[2].id == "out-v0/episode_2"
    assert back.episodes[2].metadata["seed"] == 2**63 + 2


def test_what_had_to_be_assumed_is_in_the_summary(tmp_path, converted):
    with create_store(tmp_path / "a.zarr") as writer:
        writer.add_episode({"observation": np.arange(4.0), "action": np.int32([0, 4, 1, 2])})
    result = export(tmp_path / "a.zarr", tmp_path / "out", "minari")
    assert "Discrete(5)" in message(result, "minari-export-guessed-space")
    assert {"export-no-reward", "export-last-step-dropped"} <= codes(result).keys()
    back = converted(tmp_path / "out")
    assert lengths(back) == [3] and back.episodes[0].final_observation["observation"] == 3
    with pytest.raises(ArgumentError, match="namespace/name-v0"):
        export(tmp_path / "a.zarr", tmp_path / "other", "minari", options={"id": "a/b-v0"})


@pytest.mark.parametrize("codec", ["raw", "jpeg"])
def test_minari_reads_the_same_values(minari, tmp_path, monkeypatch, codec):
    store = write_store(tmp_path / "a.zarr", codec)
    export(store, tmp_path / "all/lab/arm-v1", "minari", options={"id": "lab/arm-v1"})
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "all"))
    assert list(minari.list_local_datasets()) == ["lab/arm-v1"]
    dataset = minari.load_dataset("lab/arm-v1")
    assert (dataset.total_episodes, dataset.total_steps) == (3, 10)
    for found, episode in zip(dataset.iterate_episodes(), store.episodes, strict=True):
        top = found.observations["images"]["top"]
        assert_identical(top[:-1], episode["observation/images/top"])
        assert_identical(top[-1], episode.final_observation["observation/images/top"])
        assert_identical(found.actions, episode["action"])
        assert_identical(found.terminations, episode["terminated"])
        assert_identical(found.truncations, episode["truncated"])
        assert found.observations["phase"][-1] in dataset.observation_space["phase"]
        assert found.observations["contact"][:1].reshape(()) in dataset.observation_space["contact"]
    assert isinstance(dataset.observation_space["images"]["top"], spaces.Box)


@pytest.mark.parametrize("name", ["CartPole-v1", "Blackjack-v1", "Pendulum-v1"])
def test_minari_gets_the_recorded_spaces_back(minari, tmp_path, name):
    env, store = record(tmp_path / "a.zarr", name)
    assert not export(store, tmp_path / "out", "minari").warnings
    dataset = minari.MinariDataset(tmp_path / "out/data")
    assert dataset.observation_space == env.observation_space
    assert dataset.action_space == env.action_space
    assert_identical(np.concatenate([e.rewards for e in dataset]), values(store, "reward"))
