"""Dreamer, OGBench, imitation, Stable-Baselines, people's own files, and replaytool's."""

import numpy as np
import pyarrow as pa
from layouts import CONTAINERS

from builders.story import (
    WALKS,
    builds,
    instance,
    joined,
    only_terminated,
    pickled,
    write_json,
    zero_first,
    zero_last,
)
from replaytool import ReplayBuffer, create_store


def dreamed(walk):
    """All but the action, whose row depends on the version."""
    return {
        "image": walk.pixels,
        "reward": zero_first(walk.rewards),
        "is_first": walk.marks == walk.marks[0],
        "is_last": zero_first(walk.done),
        "is_terminal": zero_first(walk.terminated),
    }


@builds("dreamer-v2", "DreamerV2", "discounts")
def dreamer_episodes(folder, variant):
    """Some of its relatives have no flags, and end a terminated episode on a discount of 0."""
    for walk in WALKS[:2]:
        arrays, name = dreamed(walk), f"20240101T00000{walk.number}-{'a' * 32}-{walk.length}"
        if variant == "discounts":
            arrays = {"observation": walk.pixels, "reward": arrays["reward"]}
            arrays["discount"] = np.float32(~zero_first(walk.terminated))
            name = f"20240101T000000_{walk.number}_{walk.length}"
        np.savez_compressed(folder / name, action=zero_first(walk.actions), **arrays)
    if variant == "discounts":
        return [
            w.reading(
                {"observation": w.pixels, "info/discount": np.float32(~w.terminated)},
                ending=only_terminated(w),
            )
            for w in WALKS[:2]
        ]
    return [walk.reading({"observation/image": walk.pixels}) for walk in WALKS[:2]]


@builds("dreamer-v3", "current", "2023")
def dreamer_chunks(folder, variant):
    """One chain, whose ids do not sort in its order. In 2023, unused rows were saved too."""
    columns = {key: joined(lambda w, key=key: dreamed(w)[key]) for key in dreamed(WALKS[0])}
    columns["action"] = joined(lambda walk: zero_last(walk.actions))
    columns["id" if variant == "2023" else "stepid"] = np.zeros((15, 20), np.uint8)
    ids = [letter * 22 for letter in "cabd"]
    for number, (start, stop) in enumerate([(0, 6), (6, 8), (8, 15)]):
        rows = np.arange(start, start + 7 if variant == "2023" else stop)
        name = f"20240101T000000F000000-{ids[number]}-{ids[number + 1]}-{stop - start}"
        np.savez_compressed(folder / name, **{key: each[rows] for key, each in columns.items()})
    return [walk.reading({"observation/image": walk.pixels}) for walk in WALKS]


@builds("ogbench")
def with_validation_split(folder):
    for name, walks in (("maze-v0-val", WALKS[:1]), ("maze-v0", WALKS[1:])):
        np.savez_compressed(
            folder / name,
            observations=joined(lambda walk: walk.seen, walks),
            actions=joined(lambda walk: zero_last(walk.actions), walks),
            terminals=joined(lambda walk: zero_first(walk.last), walks),
        )
    return [walk.reading({"reward": None}, ending="unfinished") for walk in WALKS]


@builds("imitation", "npz", "Arrow")
def imitation(folder, variant):
    rows = [{"obs": w.seen, "acts": w.actions, "rews": w.rewards} for w in WALKS]
    if variant == "npz":
        columns = {key: np.concatenate([row[key] for row in rows]) for key in rows[0]}
        np.savez(folder / "a.npz", indices=[4, 7], terminal=[True, True, False], **columns)
    else:
        lists = {key: [row[key].tolist() for row in rows] for key in rows[0]}
        lists["infos"] = [["{}"] * walk.length for walk in WALKS]
        table = pa.table(lists | {"terminal": [True, True, False]})
        with pa.ipc.new_stream(folder / "data-00000-of-00001.arrow", table.schema) as writer:
            writer.write_table(table)
        write_json(folder / "state.json", {"_data_files": []})
    dtype = np.float32 if variant == "npz" else np.float64
    names = ("observation", "action", "reward")
    return [
        walk.reading(dict(zip(names, map(dtype, row.values()), strict=True)), ending="unfinished")
        for walk, row in zip(WALKS, rows, strict=True)
    ]


@builds("stable-baselines")
def expert_file(folder):
    np.savez(
        folder / "expert.npz",
        obs=joined(lambda walk: walk.seen[:-1]),
        actions=joined(lambda walk: walk.actions),
        rewards=joined(lambda walk: walk.rewards),
        episode_starts=joined(lambda walk: walk.last[::-1]),
        episode_returns=[walk.rewards.sum() for walk in WALKS],
    )
    return [walk.reading(final=False, ending="unfinished") for walk in WALKS]


@builds("stable-baselines", "ReplayBuffer", "DictReplayBuffer", "HerReplayBuffer", "npz dump")
def wrapped_buffer(folder, variant):
    """Two environments. In the second, a new `learn()` reset an episode without a flag."""
    streams = [WALKS, WALKS[::-1]]

    def ring(column):
        return np.roll(np.stack([joined(column, walks) for walks in streams], 1), 5, 0)

    is_dict = variant in ("DictReplayBuffer", "HerReplayBuffer")
    saved = {
        "actions": ring(lambda walk: walk.actions),
        "rewards": ring(lambda walk: walk.rewards),
        "dones": ring(lambda walk: np.float32(walk.done)),
        "timeouts": ring(lambda walk: np.float32(walk.truncated)),
        "pos": 5,
        "full": True,
    }
    for key, rows in (("observations", slice(-1)), ("next_observations", slice(1, None))):
        seen = ring(lambda walk, rows=rows: walk.seen[rows])
        saved[key] = {"observation": seen, "desired_goal": -seen} if is_dict else seen
    if variant == "npz dump":
        np.savez(folder / "buffer.npz", **saved)
    else:
        module = "her.her_replay_buffer" if variant == "HerReplayBuffer" else "common.buffers"
        space = instance("gymnasium.spaces.box.Box", low=np.full(2, -2.0), high=np.full(2, 2.0))
        saved |= {"buffer_size": 12, "n_envs": 2, "action_space": space}
        buffer = instance(f"stable_baselines3.{module}.{variant}", **saved)
        (folder / "buffer.pkl").write_bytes(pickled(buffer, 5))
    return [
        w.reading(
            {"observation/observation": w.seen, "observation/desired_goal": -w.seen}
            if is_dict
            else {}
        )
        for walks in streams
        for w in walks
    ]


def own_files(folder, variant):
    table = {
        "obs": joined(lambda walk: np.float64(walk.seen[:-1])),
        "action": joined(lambda walk: walk.choices),
        "reward": joined(lambda walk: np.float64(walk.rewards)),
        "next_obs": joined(lambda walk: np.float64(walk.seen[1:])),
        "terminated": joined(lambda walk: walk.terminated),
        "truncated": joined(lambda walk: walk.truncated),
    }
    if variant == "a file for each array":
        for name, rows in table.items():
            np.save(folder / name, rows)
    else:
        CONTAINERS[variant][1](folder / variant, table)
    return [
        w.reading(
            {"observation": np.float64(w.seen), "action": w.choices}
            | {"reward": np.float64(w.rewards)}
        )
        for w in WALKS
    ]


for format, variants in {
    "npz": ["a.npz"],
    "npy": ["a file for each array"],
    "hdf5": ["a.h5"],
    "zarr": ["a.zarr"],
    "pickle": ["a.pkl"],
    "csv": ["a.csv"],
    "parquet": ["a.parquet"],
    "arrow": ["a.arrow"],
    "json": ["a.json", "a.jsonl"],
}.items():
    builds(format, *variants)(own_files)


@builds("pickle")
def decision_transformer(folder):
    episodes = [
        {"observations": w.seen[:-1], "next_observations": w.seen[1:], "actions": w.actions}
        | {"rewards": w.rewards, "terminals": w.terminated}
        for w in WALKS
    ]
    (folder / "walker-medium-v2.pkl").write_bytes(pickled(episodes))
    return [walk.reading(ending=only_terminated(walk)) for walk in WALKS]


@builds("replaytool")
def store(folder):
    with create_store(folder) as writer:
        for walk in WALKS:
            flags = {"terminated": walk.terminated.any(), "truncated": walk.truncated.any()}
            writer.add_episode(walk.reading().fields, **flags)
    return [walk.reading() for walk in WALKS]


@builds("buffer")
def ring(folder):
    buffer = ReplayBuffer(folder, capacity=100)
    for w in WALKS:
        for t in range(w.length):
            flags = {"terminated": w.terminated[t], "truncated": w.truncated[t]}
            buffer.add(w.seen[t], w.actions[t], w.rewards[t], w.seen[t + 1], **flags)
    buffer.close()
    return [walk.reading() for walk in WALKS]
