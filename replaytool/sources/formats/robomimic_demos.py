"""HDF5 files with a group `data/demo_<n>` for each episode."""

import json
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from replaytool.fields import is_observation, is_under
from replaytool.sources.base import Description, End, Event, Found, Note, Options, Task, or_bad
from replaytool.sources.decoders.hdf5 import child, leaves, names_in, open_hdf5
from replaytool.sources.decoders.rows import length_of, observation_at, steps, unequal_rows
from replaytool.sources.errors import expecting
from replaytool.sources.files import File, natural_key
from replaytool.sources.naming import as_columns, as_metadata, field_for, left_out
from replaytool.version_errors import tolerating

_NAMES = {
    "obs": "observation",
    "next_obs": "observation",
    "actions": "action",
    "rewards": "reward",
    "dones": "info/done",
}
_ESSENTIAL = ("obs", "next_obs", "actions", "rewards")
_PER_DEMO = ("src_demo_inds", "initial_state")  # MimicGen's and Isaac Lab's, whatever their length
_DEMOS_PER_TASK = 25


class DemoOptions(NamedTuple):
    """`outcomes` are the fields recorded after their row's action. `task` is for every step."""

    outcomes: tuple[str, ...] = ()
    task: str | None = None


def demo_names(data: Any) -> list[str]:
    return sorted((name for name in names_in(data) if name.startswith("demo_")), key=natural_key)


def tasks(file: File, options: Options, reading: DemoOptions) -> Found:
    with open_hdf5(file) as root:
        data = child(root, "data")
        names = demo_names(data)
        others = set(names_in(data)) - set(names)
        masks = leaves(child(root, "mask")) if "mask" in root else {}
        with expecting("a mask of demos"):
            members = {mask: set(rows[:].astype(str).tolist()) for mask, rows in masks.items()}
        shared, fps = {}, None
        with tolerating(KeyError, TypeError, ValueError):  # trimmed files lack these
            arguments = json.loads(data.attrs["env_args"])
            shared["environment"] = arguments["env_name"]
            fps = float(arguments["env_kwargs"]["control_freq"])
    if names:
        yield file
        yield from left_out(others, "not named as a demo", warning=True)
    demos = [
        (name, {**shared, "masks": sorted(mask for mask in members if name in members[mask])})
        for name in names
        if options.wants(f"{file.stem}/{name}")
    ]
    for start in range(0, len(demos), _DEMOS_PER_TASK):
        some = demos[start : start + _DEMOS_PER_TASK]
        episodes = [f"{file.stem}/{name}" for name, _ in some]
        read = partial(_read, file, some, reading, options)
        yield Task(episodes[0], [file], read, episodes, fps=fps, description=Description(shared))


def _read(
    file: File, demos: Sequence[tuple[str, dict[str, Any]]], reading: DemoOptions, options: Options
) -> Iterator[Event]:
    yield Note("Each demo is one episode. 'dones' marks success, not an end, and is in info/done")
    with open_hdf5(file) as root:
        data = child(root, "data")
        for name, metadata in demos:
            episode = f"{file.stem}/{name}"
            events = _demo(episode, data, name, metadata, reading, options)
            yield from or_bad(events, file, f", {name}", episode)


def _demo(
    episode: str,
    data: Any,
    group: str,
    metadata: dict[str, Any],
    reading: DemoOptions,
    options: Options,
) -> Iterator[Event]:
    arrays = leaves(child(data, group))
    length = length_of(arrays["actions"])
    wanted, successors, beside = {}, {}, {}
    for key, rows in arrays.items():
        head, name = key.partition("/")[0], field_for(key, _NAMES)
        if head not in _ESSENTIAL and (head in _PER_DEMO or length_of(rows) != length):
            beside[key] = rows
        elif (not length or length_of(rows) != length) and options.needs(name):
            raise unequal_rows(arrays)
        elif length_of(rows) == length and head == "next_obs":
            successors[name] = rows
        elif length_of(rows) == length:
            wanted[key] = name
    columns, renamed = as_columns(arrays, wanted)
    small, aside = as_metadata(beside, metadata)
    yield from (*arrays.notes, *renamed, *aside)
    if not any(map(is_observation, columns)):
        yield Note("Demos with simulator states (info/states) but no observations", 1, warning=True)
    if reading.task is not None:
        columns.setdefault("info/task", np.broadcast_to(np.array(reading.task, object), length))
    if reading.outcomes:
        # What was recorded after an action is the observation for the next one.
        later = (n for n in columns if not any(is_under(n, each) for each in reading.outcomes))
        yield from steps(episode, columns, 0, length - 1, dict.fromkeys(later, 1))
    else:
        yield from steps(episode, columns, 0, length)
    final = observation_at(columns if reading.outcomes else successors, length - 1)
    yield End(episode, final=final, metadata=small | metadata)
