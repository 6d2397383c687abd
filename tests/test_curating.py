"""A store's metadata and names, converting a subset of a store, and `add_field`."""

import errno
import json
import os
import pickle
import sys

import gymnasium
import numpy as np
import pytest
from helpers import (
    cli,
    contents,
    episode,
    files_of,
    message,
    pictures,
    posix_only,
    values,
    write_npz,
    write_store,
)
from numpy.testing import assert_array_equal

from replaytool import ReplayError, add_field, convert, create_store, open_store, verify
from replaytool.compat.gymnasium import RecordEpisodes, RecordVectorEpisodes
from replaytool.errors import ArgumentError, ReplayWarning

ARM = {"action": np.arange(6.0).reshape(3, 2)}
JOINTS = {"action": ["wrist", "elbow"]}


def write_arm(path, **options):
    with create_store(path, **options) as writer:
        writer.add_episode(ARM, id=os.urandom(4).hex())
    return open_store(path)


def test_a_writer_records_metadata_and_names(out):
    store = write_arm(out, metadata={"robot_type": "[red]arm", "high": np.inf}, names=JOINTS)
    assert store.metadata == {"robot_type": "[red]arm", "high": np.inf}
    assert store.fields["action"].names == JOINTS["action"]
    assert store.summary()["format_version"] == 1 and verify(out).ok
    assert (
        "robot_type: [red]arm" in (printed := cli("stats", out).output)
        and "wrist, elbow" in printed
    )
    assert json.loads(cli("stats", out, "--json").output)["metadata"]["high"] is None
    assert "action[elbow]" in (shown := cli("show", out).output) and "in [red]arm" in shown
    with pytest.raises(ReplayError, match="'action' has 2 elements.* 1 name\\."):
        write_arm(out, overwrite=True, names={"action": ["wrist"]})


def test_an_append_keeps_the_metadata_that_is_still_true(out):
    write_arm(out)
    write_arm(out, append=True, metadata={"robot_type": "arm", "site": "a"}, names=JOINTS)
    assert write_arm(out, append=True).metadata == {"robot_type": "arm", "site": "a"}
    with pytest.warns(ReplayWarning, match="'site'") as caught:
        store = write_arm(out, append=True, metadata={"site": "b"})
    assert caught.pop(ReplayWarning).message.code == "metadata-differs"
    assert (
        store.metadata == {"robot_type": "arm"} and store.fields["action"].names and verify(out).ok
    )


def test_a_merge_keeps_the_metadata_that_all_sources_share(tmp_path, out):
    first = write_arm(
        tmp_path / "a.zarr", metadata={"robot_type": "arm", "site": "a"}, names=JOINTS
    )
    second = write_arm(tmp_path / "b.zarr", metadata={"robot_type": "arm"})
    convert([first.path, second.path], out, map={"info/command": "action"})
    store = open_store(out)
    assert store.metadata == {"robot_type": "arm"}
    assert "'site'" in message(store, "metadata-differs")
    assert store.fields["info/command"].names == JOINTS["action"]
    convert(write_arm(tmp_path / "c.zarr").path, out, append=True)
    assert open_store(out).metadata == {}


@pytest.mark.parametrize("is_vector", [False, True])
def test_the_recorders_record_the_spaces(out, is_vector):
    if is_vector and not hasattr(gymnasium.vector, "AutoresetMode"):
        pytest.skip("needs Gymnasium 1.1")
    make = gymnasium.make_vec if is_vector else gymnasium.make
    recorder = RecordVectorEpisodes if is_vector else RecordEpisodes
    env = recorder(make("CartPole-v1"), out, metadata={"policy": "random"})
    env.reset(seed=0)
    env.step(env.action_space.sample())
    env.close()
    metadata = open_store(out).metadata
    assert (metadata["environment"], metadata["policy"]) == ("CartPole-v1", "random")
    assert metadata["action_space"]["n"] == 2
    high = gymnasium.make("CartPole-v1").observation_space.high  # infinite, from Gymnasium 1.0 on
    assert metadata["observation_space"]["high"] == high.tolist()


@pytest.mark.parametrize(
    ("path", "keys"),
    [
        ("datasets/generated/minari/dictimage/arrow-v0", "observation_space action_space"),
        ("collections/generated/libero/original", "environment"),
        ("collections/samples/maniskill/pickcube", "environment control_mode"),
        ("collections/generated/rlds/envlogger_walk", "dataset"),
        ("minerl/composed/v1/MineRLObtainDiamond-v0", "environment"),
    ],
)
def test_metadata_is_read_from_sources(corpus, converted, path, keys):
    assert converted(corpus / path).metadata.keys() >= set(keys.split())


def test_a_robots_joints_and_an_agents_branches(corpus, converted):
    source = corpus / "datasets/samples/lerobot/v21_g1_partial"
    info = json.loads((source / "meta/info.json").read_bytes())
    store = converted(source, fields="action", skip_bad=True)
    assert store.metadata == {"robot_type": info["robot_type"]}
    assert store.fields["action"].names == np.ravel(info["features"]["action"]["names"]).tolist()
    store = converted(corpus / "frameworks/samples/mlagents/genA_Basic.demo")
    assert store.metadata["action_branches"] == [3]


def test_a_subset_is_a_source(tmp_path, out):
    store = write_store(tmp_path / "all.zarr", [3, 4, 5, 6], metadata={"site": "a"})
    convert(subset := store.select([3, 1]), out, jobs=2)
    assert contents(out) == contents(subset) and open_store(out).metadata == {"site": "a"}
    assert verify(out, store.path).ok and verify(out, subset).ok
    assert "1 episode" in verify(out, store.select([3, 1, 0])).damage[0].message
    report = convert([store.select([1]), store.select([0, 0])], out, append=True)
    assert (report.num_episodes, report.already_present) == (1, 2)
    with pytest.raises(ReplayError, match="all.zarr.*(input|source)"):
        convert(subset, store.path, overwrite=True)


def inodes(path):
    return {str(p): p.stat().st_ino for p in (path / "steps").rglob("c.*")}


def test_adding_a_field_rewrites_no_other_and_disturbs_no_reader(tmp_path, out, small_shards):
    convert(data := write_npz(tmp_path / "data", [90, 1, 200]), out)
    (out / "NOTES.txt").write_text("mine")
    before, files, expected = open_store(out, mmap=False), inodes(out), contents(out)
    pickled, state = pickle.dumps(before.sequences(2)), before.sequences(2).batches(4).state_dict()
    add_field(
        out, "info/bonus", lambda each: np.c_[each["reward"], each["step_index"]], names=["r", "t"]
    )
    add_field(
        out, "Action", lambda each: np.where(each["reward"] > 9, "late", "early"), codec="zstd"
    )
    store = open_store(out)
    assert_array_equal(values(store, "info/bonus")[:, 0], values(store, "reward"))
    assert store.fields["info/bonus"].names == ["r", "t"] and values(store, "Action")[0] == "early"
    assert inodes(out).items() > files.items() and (out / "NOTES.txt").read_text() == "mine"
    assert contents(before) == expected and list(pickle.loads(pickled)[0]) == list(before.fields)
    store.sequences(2).batches(4).load_state_dict(state)
    verdict = verify(out, data)
    assert verdict.ok and verdict.compared_episodes == 3 and store.summary()["format_version"] == 1
    convert(before.select([2]), copy := tmp_path / "copy.zarr")
    assert contents(copy) == expected[2:]
    del store  # Windows cannot write to a file that is mapped
    [shard] = (out / "steps/info/bonus").glob("c.*")
    shard.write_bytes(b"\1" + shard.read_bytes()[1:])
    assert [finding.field_name for finding in verify(out).damage] == ["info/bonus"]


def test_a_derived_observation_has_its_final_one(out):
    with create_store(out) as writer:
        for number, has_final in enumerate([True, False]):
            writer.add_episode(episode(number, 3, has_final))
    add_field(out, "observation/sum", lambda each: each["observation/mark"].cumsum())
    add_field(out, "observation/own", lambda each: np.arange(3 + (each.index == 0)))
    first, second = open_store(out).episodes
    assert first["next_observation/sum"].tolist() == [1, 3, 6] and second.final_observation is None
    assert first.final_observation["observation/own"] == 3 and verify(out).ok


def test_a_store_gains_a_reward_or_a_camera_and_can_still_grow(out):
    write_arm(out)
    add_field(out, "reward", lambda each: each["action"][:, 0])
    add_field(out, "info/camera", lambda each: pictures(3), codec="jpeg")
    with create_store(out, append=True) as writer:
        writer.add_episode(ARM | {"reward": np.ones(3), "info/camera": pictures(3)})
    store = open_store(out)
    assert [each.total_reward for each in store.episodes] == [6, 3] and verify(out).ok
    assert store.fields["info/camera"].codec == "jpeg:90"


def test_a_file_system_without_links(out, monkeypatch):
    def refuse(*paths):
        raise OSError(errno.EPERM, "no links")

    write_arm(out)
    monkeypatch.setattr(os, "link", refuse)
    add_field(out, "info/t", lambda each: each["step_index"])
    assert values(open_store(out), "info/t").tolist() == [0, 1, 2] and verify(out).ok


@pytest.mark.parametrize(
    ("name", "function", "pattern"),
    [
        ("reward", len, "field 'reward'.*--map"),
        ("info//x", len, "'info//x'.*empty"),
        ("reward/new", len, "'reward'.*'reward/new'"),
        ("observation", len, "'observation/frame'.*'observation'"),
        ("terminated", len, "info/terminated"),
        ("x", lambda each: each["reward"][1:], r"'run/0'.*shape \(2,\) for 3 steps"),
        ("x", lambda each: np.zeros((len(each), len(each))), "'run/1'.*dtype and row shape"),
        ("x", lambda each: [None] * len(each), "'x'.*object"),
        ("observation/x", lambda each: each["reward"], "reads 'reward'"),
        ("observation/x", lambda each: np.zeros(3), "'run/0'.*final observation"),
    ],
)
def test_a_field_that_cannot_be_added_changes_nothing(tmp_path, out, name, function, pattern):
    write_store(out, [3, 4])
    before = files_of(tmp_path)
    with pytest.raises(ReplayError, match=pattern):
        add_field(out, name, function)
    assert files_of(tmp_path) == before and os.listdir(tmp_path) == ["out.zarr"]


def test_a_full_store_is_not_told_to_choose_another_name(out, monkeypatch):
    write_arm(out)
    monkeypatch.setattr(sys.modules[add_field.__module__], "MAX_FIELDS", 1)
    with pytest.raises(ArgumentError, match="--fields"):
        add_field(out, "x", len)


def test_adding_is_refused_while_a_writer_is_open(out):
    write_arm(out)
    with create_store(out, append=True), pytest.raises(ReplayError, match="another writer"):
        add_field(out, "x", lambda each: each["action"])


@posix_only("sets permission bits")
def test_adding_keeps_permissions_and_refuses_a_linked_folder(tmp_path, out):
    write_store(out, [3])
    out.chmod(0o700)
    reused = np.zeros(4)

    def reusing(each):
        reused[: len(each)] = len(each)
        return reused[: len(each)]

    add_field(out, "observation/count", reusing)
    assert open_store(out).array("observation/count").tolist() == [3, 3, 3]
    assert out.stat().st_mode & 0o777 == 0o700
    (out / "steps/observation").rename(tmp_path / "elsewhere")
    (out / "steps/observation").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(ReplayError, match="observation: .*symbolic link"):
        add_field(out, "x", reusing)
    assert verify(out).ok
