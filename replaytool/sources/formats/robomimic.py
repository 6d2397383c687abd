"""The `robomimic` format: HDF5 files of robot demonstrations, from robomimic and its relatives.

Each group `data/demo_<n>` is one episode, with the arrays `actions`, `rewards`, `dones`, `states`,
`obs/<key>` and sometimes `next_obs/<key>`, whose last row gives the final observation. `dones`
marks success rather than the end of an episode, so episodes are neither terminated nor truncated.
The arrays under `mask/` name subsets of the demos, such as "train", and become episode metadata.

LIBERO's files have the same layout, so `libero.py` reads them through `demo_tasks`.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from replaytool.fields import is_observation, is_under
from replaytool.sources.base import (
    Description,
    Event,
    Format,
    Found,
    Note,
    Options,
    Task,
    or_bad,
    or_broken,
)
from replaytool.sources.decoders.hdf5 import child, is_hdf5, leaves, names_in, open_hdf5, root_keys
from replaytool.sources.decoders.rows import length_of, unequal_rows
from replaytool.sources.errors import expecting
from replaytool.sources.files import File, natural_key
from replaytool.sources.formats import layouts
from replaytool.sources.naming import as_metadata, left_out
from replaytool.sources.recipe.schema import Recipe
from replaytool.version_errors import tolerating

RECIPE = Recipe(
    fields={
        "observation": "obs",
        "next_observation": "next_obs",
        "action": "actions",
        "reward": "rewards",
        "info/done": "dones",
    }
)
# MimicGen and Isaac Lab write these once for a demo, but their length may equal the demo's.
_NEVER_PER_STEP = ("src_demo_inds", "initial_state")
_DEMOS_PER_TASK = 25


class DemoOptions(NamedTuple):
    """How a relative of robomimic differs from it.

    Attributes:
        after_action: The fields that were recorded after the action in their row. If there are
            any, each step takes all other fields from the next row.
        instruction: A language instruction, which every step gets as `info/task`.
    """

    after_action: tuple[str, ...] = ()
    instruction: str | None = None


def find(files: Sequence[File], options: Options) -> Found:
    """Yield the tasks of each HDF5 file that has groups named `data/demo_<n>`."""
    for file in filter(is_hdf5, files):
        yield from or_broken(_tasks(file, options), [file])


def _tasks(file: File, options: Options) -> Found:
    if options.format or "data" in root_keys(file):
        yield from demo_tasks(file, options, DemoOptions())


def demo_names(data: Any) -> list[str]:
    """Return the names of the demos in the HDF5 group `data`, in numerical order."""
    return sorted((name for name in names_in(data) if name.startswith("demo_")), key=natural_key)


def demo_tasks(file: File, options: Options, demo_options: DemoOptions) -> Found:
    """Yield tasks that read the wanted demos of a file, a few demos each."""
    with open_hdf5(file) as root:
        data = child(root, "data")
        names = demo_names(data)
        other_names = set(names_in(data)) - set(names)
        masks = leaves(child(root, "mask")) if "mask" in root else {}
        with expecting("a mask of demos"):
            members = {mask: set(rows[:].astype(str).tolist()) for mask, rows in masks.items()}
        shared = {}
        fps = None
        with tolerating(KeyError, TypeError, ValueError):  # trimmed files have no `env_args`
            arguments = json.loads(data.attrs["env_args"])
            shared["environment"] = arguments["env_name"]
            fps = float(arguments["env_kwargs"]["control_freq"])
    if names:
        yield file
        yield from left_out(
            other_names,
            "only groups named data/demo_<n> are read. Rename any other that is a demo",
            warning=True,
        )
    demos = [
        (name, {**shared, "masks": sorted(mask for mask in members if name in members[mask])})
        for name in names
        if options.wants(f"{file.stem}/{name}")
    ]
    for start in range(0, len(demos), _DEMOS_PER_TASK):
        task_demos = demos[start : start + _DEMOS_PER_TASK]
        episodes = [f"{file.stem}/{name}" for name, _ in task_demos]
        read = partial(_read, file, task_demos, demo_options, options)
        yield Task(episodes[0], [file], read, episodes, fps=fps, description=Description(shared))


def _read(
    file: File,
    demos: Sequence[tuple[str, dict[str, Any]]],
    demo_options: DemoOptions,
    options: Options,
) -> Iterator[Event]:
    """Yield the events of demos, given by name and metadata. A bad one does not stop the rest."""
    yield Note(
        "Each demo is one episode. 'dones' marks success rather than the end of an episode, so it "
        "is stored as info/done",
        code="robomimic-dones",
        detail=True,
    )
    with open_hdf5(file) as root:
        data = child(root, "data")
        for name, metadata in demos:
            episode = f"{file.stem}/{name}"
            events = _read_demo(episode, data, name, metadata, demo_options, options)
            yield from or_bad(events, file, f", {name}", episode)


def _read_demo(
    episode: str,
    data: Any,
    group: str,
    metadata: dict[str, Any],
    demo_options: DemoOptions,
    options: Options,
) -> Iterator[Event]:
    arrays = leaves(child(data, group))
    length = length_of(arrays["actions"])
    fields = layouts.fields_of(arrays, RECIPE)
    per_step = {key for key, rows in arrays.items() if length_of(rows) == length}
    constant = {key for key in arrays if key.partition("/")[0] in _NEVER_PER_STEP}
    demo = layouts.sort_episode(arrays, fields, per_step, constant, options)
    columns = demo.columns
    if demo.misfits or (not length and any(map(options.needs, columns))):
        raise unequal_rows(arrays)
    array_metadata, metadata_notes = as_metadata(demo.per_episode, metadata)
    yield from (*arrays.notes, *demo.notes, *metadata_notes)
    if not any(map(is_observation, columns)):
        advice = (
            "Simulator states, if any, are in info/states. To get observations, replay the states "
            "in the simulator first, as robomimic's dataset_states_to_obs.py does"
        )
        yield Note.counted(
            "robomimic-no-observations",
            1,
            f"demo has no observations. {advice}",
            f"demos have no observations. {advice}",
            warning=True,
        )
    if demo_options.instruction is not None:
        instruction = np.array(demo_options.instruction, object)
        columns.setdefault("info/task", np.broadcast_to(instruction, length))
    recipe = RECIPE
    if after_action := demo_options.after_action:
        # What was recorded after one action is the observation for the next action.
        shift = [name for name in columns if not any(is_under(name, each) for each in after_action)]
        recipe = replace(RECIPE, last_row="final_observation", shift=shift)
    yield from layouts.one_episode(
        episode, columns, length, recipe, array_metadata | metadata, demo.next_observations
    )


FORMAT = Format("robomimic", find, optional=("info",))
