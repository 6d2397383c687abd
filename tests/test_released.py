"""Programs keep working: what each release wrote, and offered, is held against today's code."""

import json
import os
import pickle
import shutil

import pytest
from helpers import ROOT, contents
from released import record

from replaytool import create_store, open_store, verify
from replaytool.sources import FORMATS

RELEASES = [ROOT / "tests/released" / version for version in ["0.1.0"]]
each_store = pytest.mark.parametrize("name", record.STORES)


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    return request.param


@pytest.fixture
def facts(release):
    return json.loads((release / "facts.json").read_bytes())


def digests(objects):
    return {key: record.digest(item) for key, item in objects.items()}


@each_store
def test_stores_give_the_same_values(release, facts, name):
    assert verify(release / name).damage == []
    assert digests(record.objects(open_store(release / name))) == facts["values"][name]


@each_store
def test_pickles_load_and_pickle_again(release, facts, name):
    with open(release / f"{name}.pickle", "rb") as file:
        loaded = record.load(file, release / name)
    again = pickle.loads(pickle.dumps(loaded))
    assert digests(loaded) == digests(again) == facts["values"][name]


@each_store
@pytest.mark.parametrize("sampler", ["batches", "lanes"])
def test_saved_states_resume(release, facts, name, sampler):
    saved = facts["states"][name][sampler]
    resumed = record.objects(open_store(release / name))[sampler]
    assert resumed.state_dict() == saved["state"]
    resumed.load_state_dict(saved["state"])
    assert record.digest(resumed) == saved["rest"]


@each_store
def test_stores_grow_and_know_their_episodes(release, tmp_path, name):
    path = shutil.copytree(release / name, tmp_path / name)
    steps = {"observation/frame": open_store(release / name).episodes[1]["observation/frame"]}
    steps |= {"observation/room": ["cellar"], "action": ["up"], "reward": [0.5]}
    with create_store(path, append=True) as writer:
        assert writer.add_episode(steps)
    assert verify(path).ok and open_store(path).fps == 20
    assert contents(path)[:-1] == contents(release / name)


@each_store
def test_the_same_episodes_are_written_as_the_same_bytes(release, tmp_path, monkeypatch, name):
    """So the release reads what is written today. Zstd's output may vary with its version."""
    root = json.loads((release / name / "zarr.json").read_bytes())["attributes"]["replaytool"]
    random = os.urandom
    store_id = bytes.fromhex(root["store_id"])
    monkeypatch.setattr("os.urandom", lambda size: store_id if size == 16 else random(size))
    record.write_store(tmp_path / name, record.STORES[name])
    for old in (release / name).rglob("zarr.json" if record.STORES[name] else "*"):
        new = tmp_path / old.relative_to(release)
        assert old.is_dir() or new.read_bytes() == old.read_bytes(), new


def test_orders_never_change(facts, tmp_path):
    assert record.orders(tmp_path) == facts["orders"]


def test_every_call_that_worked_still_binds(facts):
    now = record.signatures()
    for name, released in facts["signatures"].items():
        positional = [parameter for parameter in released if " POSITIONAL" in parameter]
        assert now[name][: len(positional)] == positional, name
        assert set(released) <= set(now[name]), name
        added = set(now[name]) - set(released)
        assert not [p for p in added if p.endswith(" required") and " VAR_" not in p], name


def test_commands_keep_their_options_and_formats(facts):
    now = record.command_options()
    for command, options in facts["commands"].items():
        assert set(options) <= set(now[command]), command
    assert set(facts["formats"]) <= set(FORMATS)


@pytest.mark.parametrize(
    "name", ["conversion.verify Verdict", "store.damage Finding", "store.schema Kind"]
)
def test_classes_that_moved_are_found_by_old_pickles(name):
    module, kind = name.split()
    assert pickle.loads(f"creplaytool.{module}\n{kind}\n.".encode()).__name__ == kind
