"""Tests of looking at a robot's episode: single frames, the curves that are shown, and its task."""

import json

import numpy as np
import pytest
from helpers import assert_identical, cli, pictures, write_store
from PIL import Image

from replaytool import create_store, open_store
from replaytool.errors import ArgumentTypeError, OutOfRangeError
from replaytool.reader.columns import Column
from replaytool.show.content import Content


def write(path, *episodes, **options):
    with create_store(path, **options) as writer:
        for steps in episodes:
            writer.add_episode(steps)
    return open_store(path)


@pytest.mark.parametrize("compress", [False, True])
def test_some_steps_of_an_episode_equal_those_of_the_whole_array(out, compress):
    store = write_store(out, [3, 9], compress=compress).select([1, 0])
    selections = [0, -1, np.int64(2), slice(1, None), slice(None, None, -2), slice(99, None)]
    selections += [[2, 0, 2], np.array([-1, 1]), [], range(2)]
    for episode in store.episodes:
        for name in [*store.fields, "next_observation/frame", "return_to_go", "episode_index"]:
            for steps in selections:
                found = episode[name, steps]
                assert_identical(found, episode[name][steps], f"{name} {steps}")
                assert not found.flags.writeable
    with pytest.raises(OutOfRangeError, match="step 3.*0 to 2"):
        episode["reward", [0, 3]]
    for key in [("reward", 1.5), ("reward", [True, False]), (0, "reward"), ("reward", 0, 0)]:
        with pytest.raises(ArgumentTypeError):
            episode[key]


def test_only_the_named_frames_are_decoded(out, monkeypatch):
    episode = write(out, {"observation": pictures(30)}, codec="jpeg").episodes[0]
    decoded, decode = [], Column.decode_into
    monkeypatch.setattr(Column, "decode_into", lambda *a: (decoded.append(a[2]), decode(*a)))
    episode["observation", 5], episode["observation", 10::15]
    assert decoded == [5, 10, 25]


@pytest.mark.parametrize("layout", ["one field", "a field for each arm", "observations"])
def test_the_curves_are_those_of_the_arm_that_moves(out, layout):
    random = np.random.default_rng(0)
    idle = 3 + random.normal(0, 1e-4, (50, 20))
    moving = np.sin(np.arange(50)[:, None] / 5 + np.arange(14))
    idle[7, 0] = np.inf
    steps, name, first = {
        "one field": ({"action": np.hstack([idle, moving])}, "action", 20),
        "a field for each arm": ({"action/left": idle, "action/right": moving}, "action/right", 0),
        "observations": (
            {"action": np.c_[idle, moving[:, 0]], "observation": moving},
            "observation",
            0,
        ),
    }[layout]
    store = write(out, steps | {"reward": np.zeros(50)})
    curves = {c.label: c.values for c in Content(store, store.episodes[0], None).curves}
    assert len(curves) == 16 and "reward" in curves
    assert_identical(np.stack([curves[f"{name}[{first + n}]"] for n in range(14)], 1), moving)


@pytest.mark.parametrize("name", ["info/task", "observation/natural_language_instruction"])
def test_show_and_stats_give_the_task(out, tmp_path, name):
    tasks = [["[red]lift\nit"] * 3, ["open", "open", "close"], [""] * 3]
    write(out, *({name: words, "action": np.arange(3.0)} for words in tasks))
    assert "Task: [red]lift it\n" in cli("show", out).stdout
    assert "Tasks: 'open', 'close'\n" in cli("show", out, "-e", "1").stdout
    assert "Task" not in cli("show", out, "-e", "2").stdout
    cli("show", out, "-o", tmp_path / "sheet.png")
    with Image.open(tmp_path / "sheet.png") as sheet:
        below_title = np.asarray(sheet)[34:56]
    assert below_title[:, :100].min() < 100 and below_title[:, 200:].min() == 255
    header, *rows = cli("stats", out, "--episodes").stdout.splitlines()[-4:]
    assert [row[header.index("Task") :] for row in rows] == ["[red]lift it", "open", ""]
    listed = json.loads(cli("stats", out, "--episodes", "--json").stdout)["episodes"]
    assert [row["task"] for row in listed] == [words[0] for words in tasks]
