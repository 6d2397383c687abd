"""robomimic: one HDF5 file with a group for each demonstration."""

import json
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from replaytool.fields import is_observation
from replaytool.sources.base import (
    End,
    Event,
    Format,
    Found,
    Note,
    Options,
    Task,
    or_bad,
    or_broken,
)
from replaytool.sources.blame import MalformedError, expecting
from replaytool.sources.decoders.hdf5 import child, is_hdf5, leaves, names_in, open_hdf5, root_keys
from replaytool.sources.decoders.rows import (
    Rows,
    length_of,
    lengths_text,
    observation_at,
    squeezed,
    steps,
)
from replaytool.sources.files import File, natural_key
from replaytool.sources.naming import distinct, left_out
from replaytool.units import some_of

_NAMES = {"obs": "observation", "actions": "action", "rewards": "reward", "dones": "info/done"}
_ESSENTIAL = ("obs", "next_obs", "actions", "rewards")
_PER_DEMO = ("src_demo_inds", "initial_state")  # MimicGen's and Isaac Lab's, whatever their length
_MAX_METADATA_VALUES = 256
_DEMOS_PER_TASK = 25


def find(files: Sequence[File], options: Options) -> Found:
    for file in filter(is_hdf5, files):
        yield from or_broken(_tasks(file, options), [file])


def _tasks(file: File, options: Options) -> Found:
    if not options.format and "data" not in root_keys(file):
        return
    with open_hdf5(file) as root:
        data = child(root, "data")
        names = [name for name in names_in(data) if name.startswith("demo_")]
        others = [name for name in names_in(data) if not name.startswith("demo_")]
        masks = leaves(child(root, "mask")) if "mask" in root else {}
        with expecting("a mask of demos"):
            members = {mask: set(rows[:].astype(str).tolist()) for mask, rows in masks.items()}
        shared, fps = {}, None
        with suppress(KeyError, TypeError, ValueError):  # trimmed files lack these
            arguments = json.loads(data.attrs["env_args"])
            shared["environment"] = arguments["env_name"]
            fps = float(arguments["env_kwargs"]["control_freq"])
    if names:
        yield file
        yield from left_out(others, "not named as a demo", warning=True)
    demos = [
        (name, {**shared, "masks": sorted(mask for mask in members if name in members[mask])})
        for name in sorted(names, key=natural_key)
        if options.wants(f"{file.stem}/{name}")
    ]
    for start in range(0, len(demos), _DEMOS_PER_TASK):
        some = demos[start : start + _DEMOS_PER_TASK]
        episodes = [f"{file.stem}/{name}" for name, _ in some]
        yield Task(episodes[0], [file], partial(read, file, some, options), episodes, fps=fps)


def read(
    file: File, demos: Sequence[tuple[str, dict[str, Any]]], options: Options
) -> Iterator[Event]:
    yield Note("Each demo is one episode. 'dones' marks success, not an end, and is in info/done")
    with open_hdf5(file) as root:
        data = child(root, "data")
        for name, metadata in demos:
            episode = f"{file.stem}/{name}"
            yield from or_bad(
                _demo(episode, data, name, metadata, options), file, f", {name}", episode
            )


def _demo(
    episode: str, data: Any, group: str, metadata: dict[str, Any], options: Options
) -> Iterator[Event]:
    arrays = leaves(child(data, group))
    length = length_of(arrays["actions"])
    wanted, successors, beside = {}, {}, {}
    for key, rows in arrays.items():
        head, slash, rest = key.partition("/")
        name = _NAMES.get(head.replace("next_obs", "obs"), f"info/{head}") + slash + rest
        if head not in _ESSENTIAL and (head in _PER_DEMO or length_of(rows) != length):
            beside[key] = rows
        elif (not length or length_of(rows) != length) and options.needs(name):
            raise MalformedError(f"its arrays need equally many rows, but {lengths_text(arrays)}")
        elif length_of(rows) == length and head == "next_obs":
            successors[name] = rows
        elif length_of(rows) == length:
            wanted[key] = name
    names, renamed = distinct(wanted)
    columns = {n: squeezed(arrays[k]) if n == "reward" else arrays[k] for k, n in names.items()}
    kept = [key for key, rows in beside.items() if _is_small(rows) and key not in metadata]
    small = {key: np.asarray(beside[key]) for key in kept}
    if small:
        yield Note(f"Kept as metadata, since they are not per step: {some_of(sorted(small), 12)}")
    yield from (*arrays.notes, *renamed, *left_out(beside.keys() - small.keys(), "not per step"))
    if not any(map(is_observation, columns)):
        yield Note("Demos with simulator states (info/states) but no observations", 1, warning=True)
    yield from steps(episode, columns, 0, length)
    yield End(episode, final=observation_at(successors, length - 1), metadata=small | metadata)


def _is_small(rows: Rows) -> bool:
    return rows.dtype.kind in "biuf" and math.prod(rows.shape) <= _MAX_METADATA_VALUES


FORMAT = Format("robomimic", find, optional=("info",))
