"""Programs keep working: what each release wrote, and offered, is held against today's code."""

import json
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, WINDOWS, contents
from released import buffers, interface, sequences, training
from released.values import digest, load

from replaytool import ReplayBuffer, create_store, open_store, verify
from replaytool.sources import FORMATS

FIRST_RELEASE, *LATER_RELEASES = sorted((ROOT / "tests/released").glob("[0-9]*"))
# What `released.record` wrote with today's code, under other versions of Python and the libraries.
if recordings := os.environ.get("REPLAYTOOL_RECORDINGS"):
    LATER_RELEASES += sorted(Path(recordings).iterdir())
RELEASES = [FIRST_RELEASE, *LATER_RELEASES]

each_store = pytest.mark.parametrize("name", sequences.STORES)
after_the_first = pytest.mark.parametrize("release", LATER_RELEASES, ids=lambda folder: folder.name)
each_buffer = pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=pytest.mark.slow if kind.trainer else ())
        for name, kind in buffers.KINDS.items()
    ],
)


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    return request.param


@pytest.fixture
def facts(release):
    return json.loads((release / "facts.json").read_bytes())


def digests(objects):
    return {key: digest(item) for key, item in objects.items()}


def needs_numpy_2(release, name):
    """Release 0.2.0 put NumPy's own objects in some pickles, and MushroomRL's `Parameter` does."""
    may_hold_arrays = release.name == "0.2.0" or name == "prioritised_mushroom"
    if not may_hold_arrays or np.lib.NumpyVersion(np.__version__) >= "2.0.0":
        return False
    return b"numpy._core" in training.pickle_path(release, name).read_bytes()


@each_store
def test_stores_give_the_same_values(release, facts, name):
    assert verify(release / name).damage == []
    assert digests(sequences.objects(open_store(release / name))) == facts["values"][name]


@each_store
def test_pickles_load_and_pickle_again(release, facts, name):
    loaded = load(release / f"{name}.pickle", release)
    again = pickle.loads(pickle.dumps(loaded))
    assert digests(loaded) == digests(again) == facts["values"][name]


@each_store
@pytest.mark.parametrize("sampler", ["batches", "lanes"])
def test_saved_states_resume(release, facts, name, sampler):
    saved = facts["states"][name][sampler]
    resumed = sequences.objects(open_store(release / name))[sampler]
    assert resumed.state_dict() == saved["state"]
    resumed.load_state_dict(saved["state"])
    assert digest(resumed) == saved["rest"]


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
    sequences.write_store(tmp_path / name, sequences.STORES[name])
    for old in (release / name).rglob("zarr.json" if sequences.STORES[name] else "*"):
        new = tmp_path / old.relative_to(release)
        assert old.is_dir() or new.read_bytes() == old.read_bytes(), new


def test_orders_never_change(facts, tmp_path):
    assert sequences.orders(tmp_path) == facts["orders"]


@after_the_first
def test_training_samplers_give_the_same_values(release, facts):
    assert [verify(release / name).damage for name in training.STORES] == [[], []]
    found = {name: training.contents(item) for name, item in training.objects(release).items()}
    assert found == facts["training"]["values"]


@after_the_first
def test_training_stores_are_written_with_the_same_values(release, facts, tmp_path):
    training.write_stores(tmp_path)
    for name in ("jpeg store", "added store"):
        found = training.contents(training.objects(tmp_path)[name])
        assert found == facts["training"]["values"][name], name


@after_the_first
def test_training_pickles_load_and_pickle_again(release, facts):
    for name, expected in facts["training"]["values"].items():
        if needs_numpy_2(release, name):
            continue
        loaded = load(training.pickle_path(release, name), release)
        again = pickle.loads(pickle.dumps(loaded))
        assert training.contents(loaded) == training.contents(again) == expected, name


@after_the_first
def test_training_states_resume(release, facts):
    made = training.objects(release)
    for name, state in facts["training"]["states"].items():
        assert made[name].state_dict() == state, name
        made[name].set_epoch(7)
        made[name].load_state_dict(state)
        assert training.contents(made[name]) == facts["training"]["values"][name], name


@after_the_first
@pytest.mark.parametrize("name", ["report", "inspection", "exported", "verdict"])
def test_pickled_results_keep_their_attributes(release, facts, name):
    if WINDOWS and release.name == "0.2.0" and name in ("report", "exported"):
        pytest.skip("0.2.0 pickled a POSIX path, which Python cannot load on Windows")
    loaded = load(training.pickle_path(release, name), release)
    again = pickle.loads(pickle.dumps(loaded))
    assert again == loaded and training.result_facts(loaded) == facts["training"]["results"][name]


def recorded_buffer(facts, name):
    """Return the kind of buffer and its facts, if its trainer is installed and was recorded."""
    kind = buffers.KINDS[name]
    if kind.trainer:
        pytest.importorskip(kind.trainer)
    if name not in facts["buffers"]:
        pytest.skip(f"{kind.trainer} was not installed where this was recorded")
    return kind, facts["buffers"][name]


@after_the_first
def test_buffer_folders_open_and_take_new_steps(release, facts, tmp_path):
    for name, expected in facts["buffers"].items():
        path = shutil.copytree(release / name, tmp_path / name)
        assert buffers.folder_contents(path) == expected["folder"], name
    observation = {"frames": buffers.frames(200), "speed": np.float32([9])}
    with ReplayBuffer(tmp_path / "buffer", resume=True) as buffer:
        buffer.add(observation, 7, np.float32(1), observation)
    assert 7 in ReplayBuffer(tmp_path / "buffer").sample(500)["action"]


@after_the_first
@each_buffer
def test_buffers_draw_the_same_batches(release, facts, tmp_path, name):
    kind, expected = recorded_buffer(facts, name)
    assert digest(kind.sample(kind.fill(tmp_path / name))) == expected["batches"]
    assert_still_binds(expected["signatures"], buffers.DROP_INS.get(kind.trainer, {}))


@after_the_first
@each_buffer
def test_pickled_buffers_restore_their_folders(release, facts, tmp_path, name):
    kind, expected = recorded_buffer(facts, name)
    if needs_numpy_2(release, name):
        pytest.skip("the pickle holds an object of NumPy 2, which NumPy 1 cannot load")
    loaded = load(training.pickle_path(release, name), tmp_path)
    again = pickle.loads(pickle.dumps(loaded))
    assert digest(kind.sample(loaded)) == digest(kind.sample(again)) == expected["batches"]


def test_every_call_that_worked_still_binds(facts):
    assert_still_binds(facts["signatures"], interface.MODULES)


def assert_still_binds(signatures, modules):
    now = interface.signatures(modules)
    for name, released in signatures.items():
        # A parameter that was required may have gained a default.
        by_name = {parameter.split()[0]: parameter for parameter in now[name]}
        released = [
            parameter.replace(" required", " None")
            if by_name.get(parameter.split()[0], "").endswith(" None")
            else parameter
            for parameter in released
        ]
        positional = [parameter for parameter in released if " POSITIONAL" in parameter]
        assert now[name][: len(positional)] == positional, name
        assert set(released) <= set(now[name]), name
        added = set(now[name]) - set(released)
        assert not [p for p in added if p.endswith(" required") and " VAR_" not in p], name


def test_commands_keep_their_options_and_formats(facts):
    now = interface.command_options()
    for command, options in facts["commands"].items():
        # An option may become repeatable, since every earlier use of it still works.
        once = {option.replace("many=True", "many=False") for option in now[command]}
        assert set(options) <= {*now[command], *once}, command
    assert set(facts["formats"]) <= set(FORMATS)


@pytest.mark.parametrize(
    "name", ["conversion.verify Verdict", "store.damage Finding", "store.schema Kind"]
)
def test_classes_that_moved_are_found_by_old_pickles(name):
    module, kind = name.split()
    assert pickle.loads(f"creplaytool.{module}\n{kind}\n.".encode()).__name__ == kind
