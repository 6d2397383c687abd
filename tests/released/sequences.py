"""The stores, samplers and batch orders that every release has had."""

import itertools
import tempfile
from pathlib import Path

import numpy as np
from released.values import digest, dump

import replaytool

STORES = {"raw.zarr": False, "compressed.zarr": ["observation", "action"]}
LENGTHS = [7, 1, 12, 4, 9]
# Up to 4,096 sequences are shuffled by a table, and more by a network.
ORDERS = list(itertools.product([50, 4096, 4097, 30_000], [0, 1, 2**40 + 5]))


def write_store(path, compress):
    with replaytool.create_store(path, compress=compress, fps=20) as writer:
        for number, length in enumerate(LENGTHS):
            marks = 100 * number + np.arange(length + (number != 3))
            steps = {
                "observation/frame": (marks[:, None, None] + np.eye(4)).astype(np.uint8),
                "observation/room": np.array(["hall", "café", "attic"])[marks % 3],
                "action": np.array(["left", "right"])[marks[:length] % 2],
                "reward": (marks[:length] / 4).astype(np.float32),
            }
            ending = {"terminated": number % 3 == 0, "truncated": number % 3 == 1}
            writer.add_episode(steps, id=f"run/{number}", metadata={"seed": number}, **ending)


def objects(store):
    """One of each thing that pickles. The samplers are part of the way through a pass."""
    subset = store.select("run/*").select([4, 2, 0, 3]).select(slice(1, None)).split(0.7, 3)[0]
    windows = store.sequences(
        3, 2, ["reward", "next_observation", "is_last"], (1, 1), {"action": [-1, 2]}
    )
    batches = windows.batches(2, seed=5, epochs=2, rank=1, world_size=2)
    lanes = store.lanes(2, 3, seed=5, epochs=2)
    for sampler in (batches, lanes):
        list(itertools.islice(sampler, 3))
    return {
        "store": store,
        "subset": subset,
        "fields": store.fields,
        "episodes": subset.episodes,
        "episode": subset.episodes[1],
        "sequences": windows,
        "batches": batches,
        "fresh batches": subset.sequences(2).batches(4, drop_last=True),
        "lanes": lanes,
    }


def orders(folder):
    """The first numbers and a hash of all, over two epochs of batches and of lanes."""
    found = {}
    for count, seed in ORDERS:
        path = folder / f"{count}.zarr"
        if not path.exists():
            with replaytool.create_store(path) as writer:
                for rows in np.array_split(
                    np.arange(count, dtype=np.int64), [3, 4, 17, 30, count - 8]
                ):
                    writer.add_episode({"action": rows})
        store = replaytool.open_store(path)
        for name, sampler in {
            "batches": store.sequences(1).batches(37, seed=seed, epochs=2),
            "rank 2 of 3": store.sequences(1).batches(5, seed=seed, rank=2, world_size=3),
            "lanes": store.lanes(3, 500, seed=seed, epochs=2),
        }.items():
            numbers = np.concatenate([batch["action"].ravel() for batch in sampler])
            found[f"{name}, {count} steps, seed {seed}"] = (
                f"{numbers[:6].tolist()} {digest(numbers)}"
            )
    return found


def record(folder):
    values, states = {}, {}
    for name, compress in STORES.items():
        write_store(folder / name, compress)
        store = replaytool.open_store(folder / name)
        made = objects(store)
        dump(made, folder / f"{name}.pickle", folder)
        states[name] = {}
        for key in ("batches", "lanes"):
            state, sampler = made[key].state_dict(), objects(store)[key]
            sampler.load_state_dict(state)
            states[name][key] = {"state": state, "rest": digest(sampler)}
        values[name] = {key: digest(item) for key, item in made.items()}
    with tempfile.TemporaryDirectory() as scratch:
        return {"values": values, "states": states, "orders": orders(Path(scratch))}
