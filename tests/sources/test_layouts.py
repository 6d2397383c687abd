"""Whatever the layout, the container and the spelling, the same episodes give the same store."""

import random

import pytest
from expectations import ending
from helpers import assert_identical, mostly_slow
from layouts import CONTAINERS, SPELLINGS, flat, walks

from replaytool import convert, open_store

PAIRS = [(name, layout) for name, (layouts, _) in CONTAINERS.items() for layout in layouts]
FIELDS = ("observation", "action", "reward", "next_observation")


def check(path, episodes):
    """Assert that the store at `path` holds exactly these episodes."""
    store = open_store(path)
    assert [len(each) for each in store.episodes] == [len(each[0]) for each in episodes]
    for found, columns in zip(store.episodes, episodes, strict=True):
        assert ending(found) == "terminated"
        for name, rows in zip(FIELDS, columns, strict=False):
            assert_identical(found[name], rows)


@pytest.mark.parametrize(("name", "layout"), mostly_slow(PAIRS, 23))
def test_one_file(tmp_path, out, name, layout):
    if name in ("a.pt", "a.pth"):
        pytest.importorskip("torch")
    layouts, save = CONTAINERS[name]
    for seed in range(4):
        seeded = random.Random(f"{name} {layout} {seed}")
        lengths = [
            seeded.randint(1 if seed % 2 and n else 4, 9) for n in range(seeded.randint(2, 5))
        ]
        episodes, names = walks(lengths, seed), seeded.choice(SPELLINGS)
        save(tmp_path / name, layouts[layout](names, episodes))
        convert(tmp_path / name, out, overwrite=True)
        check(out, episodes)


@pytest.mark.parametrize("name", mostly_slow(CONTAINERS, 7))
def test_a_file_for_each_episode(tmp_path, out, name):
    if name in ("a.pt", "a.pth"):
        pytest.importorskip("torch")
    (source := tmp_path / "runs").mkdir()
    episodes = walks([4, 2, 3, 1, 5, 6, 2, 2, 7, 3, 4], 0)
    for number, episode in enumerate(episodes):
        CONTAINERS[name][1](source / f"run{number}{name[1:]}", flat(SPELLINGS[0], [episode]))
    convert(source, out)
    check(out, episodes)
