"""Test inputs: the same episodes, arranged and saved in the many ways that people do it.

`walks` makes the episodes. A layout is a function `(names, episodes)` that arranges them as Python
data, where `names` is one of the `SPELLINGS`. `CONTAINERS` says which layouts each file type can
hold, and how to write it.
"""

import csv
import gzip
import json
import pickle
from collections import deque, namedtuple

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
from helpers import add_zarr_array, zarr_group

from replaytool.fields import flatten
from replaytool.versions import has_zarr_3

Transition = namedtuple("Transition", "state action next_state reward done")
SPELLINGS = [
    ("obs", "action", "reward", "next_obs", "done"),
    ("observations", "actions", "rewards", "next_observations", "terminals"),
    ("State", "Action", "Reward", "Next State", "Done"),
    ("expert_obs", "expert_actions", "rew", "expert_next_obs", "dones"),
    ("s", "a", "r", "s2", "d"),
    ("state_memory", "action_memory", "reward_memory", "new_state_memory", "terminal_memory"),
]


class Buffer:
    """A stand-in for a user's own replay buffer class."""

    def __init__(self, members):
        vars(self).update(members)


def walks(lengths, seed):
    """Return terminated episodes whose observations are random walks from far-apart starts.

    Each episode is a tuple of observations, actions, rewards, next observations and done flags.
    """
    random = np.random.default_rng(seed)
    result = []
    for length in lengths:
        seen = 50 * random.normal(size=3) + random.normal(size=(length + 1, 3)).cumsum(0)
        actions, rewards = random.normal(size=(length, 2)), random.normal(size=length)
        result.append((seen[:-1], actions, rewards, seen[1:], np.arange(length) == length - 1))
    return result


def joined(episodes):
    """Return the five columns of all the episodes, end to end."""
    return [np.concatenate(columns) for columns in zip(*episodes, strict=True)]


def named(names, columns):
    return dict(zip(names, columns, strict=True))


def tuples(columns):
    """Return a list with one tuple for each step."""
    return [(s, a, float(r), n, bool(d)) for s, a, r, n, d in zip(*columns, strict=True)]


def padded(rows, length):
    return np.concatenate([rows, np.zeros((length - len(rows), *rows.shape[1:]), rows.dtype)])


def with_final_row(names, episode):
    """Return an episode with one extra observation in place of its next observations."""
    seen, actions, rewards, following, done = episode
    return named([*names[:3], names[4]], [np.r_[seen, following[-1:]], actions, rewards, done])


def sizes(episodes):
    return np.array([len(episode[0]) for episode in episodes])


def flat(names, episodes):
    return named(names, joined(episodes))


def by_ids(names, episodes):
    return flat(names, episodes) | {
        "episode": np.arange(len(episodes), dtype=np.int64).repeat(sizes(episodes))
    }


def interleaved(names, episodes):
    """Return a table with the first step of every episode, then every second step, and so on."""
    order = np.concatenate([np.arange(size) for size in sizes(episodes)]).argsort(kind="stable")
    counter = np.concatenate([np.arange(size, dtype=np.int64) for size in sizes(episodes)])
    return {key: rows[order] for key, rows in (by_ids(names, episodes) | {"t": counter}).items()}


def final_rows(names, episodes):
    parts = [with_final_row(names, episode) for episode in episodes]
    return {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}


def with_reset_rows(episodes):
    """Return the arrays that a vector environment with next-step autoreset would give."""
    rows = tuples(episodes[0])
    for episode in episodes[1:]:
        rows += [(rows[-1][3], np.zeros(2), 0.0, episode[0][0], False), *tuples(episode)]
    arrays = named(SPELLINGS[0], map(np.array, zip(*rows, strict=True)))
    return {key: rows for key, rows in arrays.items() if key != "next_obs"}


def preallocated(names, episodes):
    count = sizes(episodes).sum()
    return {k: padded(v, count + 7) for k, v in flat(names, episodes).items()} | {"size": count}


def ring(names, episodes):
    """Return a full ring buffer whose oldest step is at row 2."""
    rolled = {key: np.roll(rows, 2, 0) for key, rows in flat(names, episodes).items()}
    return rolled | {"ptr": 2, "size": sizes(episodes).sum()}


def stacked(names, episodes):
    """Return arrays of shape (episode, time, ...), padded with zeros, and the real lengths."""
    longest = sizes(episodes).max()
    columns = [np.stack([padded(r, longest) for r in each]) for each in zip(*episodes, strict=True)]
    return named(names, columns) | {"lengths": sizes(episodes)}


def numbered_keys(names, episodes):
    return {f"{k}_{n}": v for n, e in enumerate(episodes) for k, v in named(names, e).items()}


TABLES = {"flat": flat, "ids": by_ids, "interleaved": interleaved}
ARRAYS = TABLES | {
    "final rows": final_rows,
    "lengths": lambda names, episodes: flat(names, episodes) | {"lengths": sizes(episodes)},
    "preallocated": preallocated,
    "ring": ring,
    "stacked": stacked,
    "numbered keys": numbered_keys,
    "groups": lambda names, episodes: {f"run_{n}": named(names, e) for n, e in enumerate(episodes)},
    "one group": lambda names, episodes: {"data": flat(names, episodes)},
}
LISTS = ARRAYS | {
    "step dicts": lambda names, episodes: [named(names, s) for s in tuples(joined(episodes))],
    "step tuples": lambda names, episodes: tuples(joined(episodes)),
    "episodes of columns": lambda names, episodes: [named(names, e) for e in episodes],
    "episodes with a final row": lambda names, episodes: [
        with_final_row(names, e) for e in episodes
    ],
    "episodes of tuples": lambda names, episodes: list(map(tuples, episodes)),
    "episodes of dicts": lambda names, episodes: [
        [named(names, s) for s in tuples(e)] for e in episodes
    ],
    "columns of episodes": lambda names, episodes: named(
        names, map(list, zip(*episodes, strict=True))
    ),
}
OBJECTS = LISTS | {
    "deque": lambda names, episodes: deque(tuples(joined(episodes)), 1000),
    "gymnasium": lambda names, episodes: [(*s, False, {}) for s in tuples(joined(episodes))],
    "named tuples": lambda names, episodes: [
        Transition(s, a, n, r, d) for s, a, r, n, d in tuples(joined(episodes))
    ],
    "tuple of columns": lambda names, episodes: tuple(joined(episodes)),
    "object of arrays": lambda names, episodes: Buffer(ring(names, episodes)),
    "object of a deque": lambda names, episodes: Buffer(
        {"memory": deque(tuples(joined(episodes))), "capacity": 1000}
    ),
}


def save_hdf5(path, tree):
    with h5py.File(path, "w") as file:
        file.update(flatten(tree))


def save_zarr(path, tree):
    group = zarr_group(path, 3 if has_zarr_3() else 2)
    for key, rows in flatten(tree).items():
        add_zarr_array(group, key, np.asarray(rows), write_empty_chunks=True)


def save_object_npy(path, tree):
    holder = np.empty((), object)
    holder[()] = tree
    np.save(path, holder)


def save_tensors(path, tree, **options):
    import torch

    def converted(value):
        if isinstance(value, dict):
            return {key: converted(member) for key, member in value.items()}
        if isinstance(value, list | tuple):
            return type(value)(map(converted, value))
        return torch.as_tensor(value) if isinstance(value, np.ndarray | np.generic) else value

    torch.save(converted(tree), path, **options)


def as_json(tree):
    return json.dumps(tree, default=lambda value: value.tolist())


def rows_of(table):
    return [named(table, row) for row in zip(*table.values(), strict=True)]


def save_csv(path, table, **options):
    with open(path, "w", newline="") as file:
        writer = csv.writer(file, **options)
        writer.writerow(table)
        writer.writerows(zip(*(rows.tolist() for rows in table.values()), strict=True))


def spread(table):
    """Return the table with each vector split into columns, such as `obs_0` and `obs_1`."""
    return {
        key if rows.ndim == 1 else f"{key}_{n}": column
        for key, rows in table.items()
        for n, column in enumerate(rows.reshape(len(rows), -1).T)
    }


def as_arrow(table):
    return pa.table({key: rows.tolist() for key, rows in table.items()})


# The name of a file, the layouts that it can hold, and how to write it.
CONTAINERS = {
    "a.npz": (ARRAYS, lambda path, tree: np.savez(path, **flatten(tree))),
    "a.h5": (ARRAYS, save_hdf5),
    "a.zarr": (ARRAYS, save_zarr),
    "a.npy": (OBJECTS, save_object_npy),
    "a.pkl": (OBJECTS, lambda path, tree: path.write_bytes(pickle.dumps(tree))),
    "a.pkl.gz": (
        OBJECTS,
        lambda path, tree: path.write_bytes(gzip.compress(pickle.dumps(tree, 2))),
    ),
    "a.pt": (LISTS, save_tensors),
    "a.pth": (
        LISTS,
        lambda path, tree: save_tensors(path, tree, _use_new_zipfile_serialization=False),
    ),
    "a.json": (LISTS, lambda path, tree: path.write_text(as_json(tree))),
    "a.jsonl": (
        TABLES,
        lambda path, table: path.write_text("\n".join(map(as_json, rows_of(table)))),
    ),
    "a.csv": (TABLES, save_csv),
    "a.tsv": (TABLES, lambda path, table: save_csv(path, spread(table), delimiter="\t")),
    "a.parquet": (TABLES, lambda path, table: pyarrow.parquet.write_table(as_arrow(table), path)),
    "a.arrow": (
        TABLES,
        lambda path, table: pyarrow.feather.write_feather(as_arrow(spread(table)), path),
    ),
}
