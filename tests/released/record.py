"""What a release does, in a form that later releases are held to.

To pin a release, run this with that release installed: `python record.py NEW_FOLDER`.
"""

import hashlib
import importlib
import inspect
import itertools
import json
import os
import pickle
import sys
import tempfile
from pathlib import Path

import numpy as np

import replaytool
from replaytool.cli import main

STORES = {"raw.zarr": False, "compressed.zarr": ["observation", "action"]}
LENGTHS = [7, 1, 12, 4, 9]
# Up to 4,096 sequences are shuffled by a table, and more by a network.
ORDERS = list(itertools.product([50, 4096, 4097, 30_000], [0, 1, 2**40 + 5]))
MODULES = {
    "replaytool": None,
    "replaytool.compat.gymnasium": ["RecordEpisodes", "RecordVectorEpisodes"],
    "replaytool.compat.mushroom": ["RecordDataset"],
    "replaytool.compat.minerl.data": ["make", "DataPipeline", "BufferedBatchIter"],
    "replaytool.sources.base": [
        *("Options", "Steps", "End", "Note", "Bad", "Task", "RefusedError", "bad", "explained")
    ],
}
# Users get these from functions, and never build them.
RETURNED = {"Batches", "Episode", "Lanes", "Sequences", "Store", "Writer"}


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


def plain(value):
    """Everything that can be read from an object, as JSON values."""
    if isinstance(value, np.ndarray):
        return f"{value.dtype} {value.shape} {hashlib.sha256(value.tobytes()).hexdigest()[:12]}"
    if isinstance(value, replaytool.Store):
        return plain([value.fps, value.num_steps, value.fields, value.episodes])
    if isinstance(value, replaytool.Field):
        return [value.name, list(value.shape), value.dtype.name, value.categories]
    if isinstance(value, replaytool.Episode):
        names = ["observation/frame", "observation/room", "action", "reward"]
        facts = [value.id, value.index, value.terminated, value.truncated, value.total_reward]
        return plain([*facts, value.metadata, value.final_observation, *(value[n] for n in names)])
    if isinstance(value, dict):
        return {key: plain(member) for key, member in value.items()}
    if value is None or isinstance(value, str | int | float):
        return value
    return [plain(member) for member in value]


def digest(value):
    return hashlib.sha256(json.dumps(plain(value), sort_keys=True).encode()).hexdigest()[:16]


def orders(folder):
    """The first numbers and a hash of all, over two epochs of batches and of lanes."""
    found = {}
    for count, seed in ORDERS:
        path = folder / f"{count}.zarr"
        if not path.exists():
            with replaytool.create_store(path) as writer:
                for rows in np.array_split(np.arange(count), [3, 4, 17, 30, count - 8]):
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


def parameters(function):
    def default(value):
        if value is inspect.Parameter.empty:
            return "required"
        if isinstance(value, str) and " " in value:
            return "message"
        return "callable" if callable(value) else repr(value)

    signature = inspect.signature(function).parameters.values()
    return [f"{p.name} {p.kind.name} {default(p.default)}" for p in signature]


def signatures():
    """Each public function's and method's parameters. A property has none."""
    found = {}
    for module_name, names in MODULES.items():
        module = importlib.import_module(module_name)
        for name in names or module.__all__:
            item, path = getattr(module, name), f"{module_name}.{name}"
            is_class = inspect.isclass(item)
            is_built = name in RETURNED or (is_class and issubclass(item, Exception))
            found[path] = [] if is_built else parameters(item)
            own = [c for c in item.__mro__ if "replaytool" in c.__module__] if is_class else []
            for key in {key for base in own for key in vars(base) if not key.startswith("_")}:
                member = getattr(item, key)
                found[f"{path}.{key}"] = parameters(member) if callable(member) else []
    return found


def command_options():
    return {
        name: sorted(
            f"{spelling} flag={getattr(p, 'is_flag', False)} many={p.multiple or p.nargs == -1}"
            for p in command.params
            for spelling in p.opts
        )
        for name, command in main.commands.items()
    }


def dump(value, file, store):
    """A pickle holds its store's absolute path, which is left for `load` to fill in."""
    pickler = type(
        "Pickler",
        (pickle.Pickler,),
        {"persistent_id": lambda _, v: "path" if isinstance(v, str) and v == str(store) else None},
    )
    pickler(file, 4).dump(value)


def load(file, store):
    unpickler = type("Unpickler", (pickle.Unpickler,), {"persistent_load": lambda *_: str(store)})
    return unpickler(file).load()


def record(folder):
    from replaytool.sources import FORMATS

    os.makedirs(folder)
    values, states = {}, {}
    for name, compress in STORES.items():
        write_store(folder / name, compress)
        made = objects(store := replaytool.open_store(folder / name))
        with open(folder / f"{name}.pickle", "wb") as file:
            dump(made, file, store.path)
        states[name] = {}
        for key in ("batches", "lanes"):
            state, sampler = made[key].state_dict(), objects(store)[key]
            sampler.load_state_dict(state)
            states[name][key] = {"state": state, "rest": digest(sampler)}
        values[name] = {key: digest(item) for key, item in made.items()}
    with tempfile.TemporaryDirectory() as scratch:
        facts = {"values": values, "states": states, "orders": orders(Path(scratch))}
    facts |= {"signatures": signatures(), "commands": command_options(), "formats": list(FORMATS)}
    (folder / "facts.json").write_text(json.dumps(facts, indent=1, sort_keys=True) + "\n")


if __name__ == "__main__":
    record(Path(sys.argv[1]))
