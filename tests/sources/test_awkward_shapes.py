"""Episodes with awkward shapes are read correctly, refused, or given a warning with a remedy."""

import random

import numpy as np
import pytest
from helpers import mostly_slow
from layouts import CONTAINERS, SPELLINGS

from replaytool import ReplayError, convert, open_store

OBSERVATION_SHAPES = [(), (1,), (2,), (3,), (4,), (2, 2), (3, 2), (3, 4, 4), (4, 4, 3)]
ACTION_SHAPES = [(), (1,), (2,), (3,)]
LENGTHS = [[1], [2], [3, 3, 3], [2, 2], [4, 3], [3, 4, 5, 4], [1, 1, 2, 1, 1, 1], [1] * 5, [9, 8]]


def awkward_episodes(seed):
    """Return terminated episodes as `layouts.walks` does, with small axes that often coincide."""
    choose = random.Random(seed).choice
    generator = np.random.default_rng(seed)
    observation_shape, action_shape = choose(OBSERVATION_SHAPES), choose(ACTION_SHAPES)
    motion = choose(["smooth", "noisy", "constant"])
    episodes = []
    for length in choose(LENGTHS):
        seen = generator.normal(size=(length + 1, *observation_shape))
        if motion == "smooth":
            seen = seen.cumsum(0) + 50 * generator.normal(size=observation_shape)
        elif motion == "constant":
            seen = np.ones_like(seen)
        actions = generator.normal(size=(length, *action_shape))
        done = np.arange(length) == length - 1
        episodes.append((seen[:-1], actions, generator.normal(size=length), seen[1:], done))
    return episodes


def is_right(store, episodes):
    """Return whether a store has exactly these episodes, in any order."""

    def summary(observations, actions, rewards, terminated):
        return [np.ravel(rows).tolist() for rows in (observations, actions, rewards)], terminated

    if not {"observation", "action", "reward"} <= set(store.fields):
        return False
    found = [
        summary(e["observation"], e["action"], e["reward"], e.terminated) for e in store.episodes
    ]
    return sorted(found) == sorted(summary(*episode[:3], True) for episode in episodes)


@pytest.mark.parametrize("seed", mostly_slow(range(600), 10))
def test_no_file_is_silently_misread(tmp_path, out, seed):
    choose = random.Random(-seed).choice
    name = choose([name for name in CONTAINERS if not name.startswith("a.pt")])
    layouts, save = CONTAINERS[name]
    layout = choose(list(layouts))
    episodes = awkward_episodes(seed)
    save(tmp_path / name, layouts[layout](choose(SPELLINGS), episodes))
    try:
        report = convert(tmp_path / name, out)
    except ReplayError as error:
        assert "bug in the reader" not in str(error)
        return
    has_advice = any("--" in warning or "recipe" in warning for warning in report.warnings)
    assert has_advice or is_right(open_store(out), episodes), (name, layout, report.notes)
