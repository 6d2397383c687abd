"""robomimic: one HDF5 file with a group for each demonstration."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from replaytool.fields import is_observation
from replaytool.sources.base import Bad, End, Event, Found, Note, Options, Task, bad, explained
from replaytool.sources.decoders.hdf5 import child, is_hdf5, leaves, open_hdf5, root_keys
from replaytool.sources.decoders.rows import Rows, lengths_text, observation_at, squeezed, steps
from replaytool.sources.files import File, natural_key

_NAMES = {"obs": "observation", "actions": "action", "rewards": "reward", "dones": "info/done"}
_DEMOS_PER_TASK = 25


def find(files: Sequence[File], options: Options) -> Found:
    for file in filter(is_hdf5, files):
        try:
            if options.format or "data" in root_keys(file):
                yield from _tasks(file, options)
        except Exception as error:
            yield Task.broken([file], error)


def _tasks(file: File, options: Options) -> Found:
    with open_hdf5(file) as root:
        data = child(root, "data")
        names = [name for name in getattr(data, "keys", list)() if name.startswith("demo_")]
        masks = leaves(child(root, "mask")) if "mask" in root else {}
        members = {mask: set(rows[:].astype(str).tolist()) for mask, rows in masks.items()}
        shared, fps = {}, None
        with suppress(KeyError, TypeError, ValueError):  # trimmed files lack these
            arguments = json.loads(data.attrs["env_args"])
            shared["environment"] = arguments["env_name"]
            fps = float(arguments["env_kwargs"]["control_freq"])
    if names:
        yield file
    demos = [
        (name, {**shared, "masks": sorted(mask for mask in members if name in members[mask])})
        for name in sorted(names, key=natural_key)
        if options.wants(f"{file.stem}/{name}")
    ]
    for start in range(0, len(demos), _DEMOS_PER_TASK):
        some = demos[start : start + _DEMOS_PER_TASK]
        episodes = [f"{file.stem}/{name}" for name, _ in some]
        yield Task(episodes[0], [file], partial(read, file, some), episodes, fps=fps)


def read(file: File, demos: Sequence[tuple[str, dict[str, Any]]]) -> Iterator[Event]:
    yield Note("Each demo is one episode. 'dones' marks success, not an end, and is in info/done")
    with open_hdf5(file) as root:
        data = child(root, "data")
        for name, metadata in demos:
            episode = f"{file.stem}/{name}"
            try:
                yield from _demo(f"{file}, {name}", episode, leaves(child(data, name)), metadata)
            except Exception as error:
                yield Bad(str(explained(file, error, f", {name}")), [episode])


def _demo(
    where: str, episode: str, arrays: dict[str, Rows], metadata: dict[str, Any]
) -> Iterator[Event]:
    length = arrays["actions"].shape[0]
    if not length or any(rows.shape[:1] != (length,) for rows in arrays.values()):
        raise bad(where, f"its arrays need equally many rows, but {lengths_text(arrays)}")
    columns, successors = {}, {}
    for key, rows in arrays.items():
        head, slash, rest = key.partition("/")
        if head == "next_obs":
            successors[f"observation{slash}{rest}"] = rows
        else:
            name = _NAMES.get(head, f"info/{head}") + slash + rest
            columns[name] = squeezed(rows) if name == "reward" else rows
    if not any(map(is_observation, columns)):
        yield Note("Demos with simulator states (info/states) but no observations", 1, warning=True)
    yield from steps(episode, columns, 0, length)
    yield End(episode, final=observation_at(successors, length - 1), metadata=metadata)
