"""Digests of what can be read from an object, and pickles that can move to another folder."""

import hashlib
import json
import pickle

import numpy as np

import replaytool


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


def dump(value, path, folder):
    """Pickle `value` to `path`, leaving out the location of the stores and buffers in `folder`."""

    class Pickler(pickle.Pickler):
        def persistent_id(self, item):
            if isinstance(item, str) and item.startswith(str(folder)):
                return item.removeprefix(str(folder))[1:]
            return None

    with open(path, "wb") as file:
        Pickler(file, 4).dump(value)


def load(path, folder):
    """Load what `dump` wrote, as if its stores and buffers had been in `folder`."""

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, name):
            # The pickles of 0.1.0 call their one store "path", and are named after it.
            return str(folder / (path.stem if name == "path" else name))

    with open(path, "rb") as file:
        return Unpickler(file).load()
