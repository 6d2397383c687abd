"""The `robomimic` format: HDF5 files of robot demonstrations, from robomimic and its relatives.

Each group `data/demo_<n>` is one episode, with the arrays `actions`, `rewards`, `dones`, `states`,
`obs/<key>` and sometimes `next_obs/<key>`, whose last row gives the final observation. `dones`
marks success rather than the end of an episode, so episodes are neither terminated nor truncated.
The arrays under `mask/` name subsets of the demos, such as "train", and become episode metadata.
So do the attributes of the file and of each demo, except for those that set up the simulator.

LIBERO's files have the same layout, so `libero.py` reads them through `demo_tasks`.
"""

import json
from collections.abc import Container, Iterator, Sequence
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
from replaytool.sources.containers.base import Contents
from replaytool.sources.containers.encoded import decoded
from replaytool.sources.decoders.compare import unequal
from replaytool.sources.decoders.hdf5 import (
    attribute_metadata,
    child,
    is_hdf5,
    leaves,
    names_in,
    open_hdf5,
    root_keys,
)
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
# Only the simulator can use these attributes, and a `model_file` is often larger than its demo.
_SIMULATOR_SETUP = (
    *("model_file", "init_state", "env_args", "env_info", "env_name"),
    *("problem_info", "bddl_file_name", "bddl_file_content", "macros_image_convention"),
)
_COUNTS = ("num_samples", "num_demos", "total")  # attributes that a store works out for itself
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
        if not names:
            return
        metadata: dict[str, Any] = {**shared, "masks": []}
        yield file
        for group in (data, root):
            attributes, notes = _attributes(group, metadata)
            metadata |= attributes
            yield from notes
        yield from left_out(
            set(names_in(root)) - {"data", "mask"}, "only the groups 'data' and 'mask' are read"
        )
        yield from left_out(
            other_names,
            "only groups named data/demo_<n> are read. Rename any other that is a demo",
            warning=True,
        )
    demos = [
        (name, {**metadata, "masks": sorted(mask for mask in members if name in members[mask])})
        for name in names
        if options.wants(f"{file.stem}/{name}")
    ]
    for start in range(0, len(demos), _DEMOS_PER_TASK):
        task_demos = demos[start : start + _DEMOS_PER_TASK]
        episodes = [f"{file.stem}/{name}" for name, _ in task_demos]
        read = partial(_read, file, task_demos, demo_options, options)
        yield Task(episodes[0], [file], read, episodes, fps=fps, description=Description(shared))


def _attributes(group: Any, taken: Container[str]) -> tuple[dict[str, Any], list[Note]]:
    """Return the metadata in a group's attributes, with notes on those that are left out."""
    metadata: dict[str, Any]
    metadata, notes = attribute_metadata(group, (*_SIMULATOR_SETUP, *_COUNTS), taken)
    notes += left_out(
        (name for name in _SIMULATOR_SETUP if name in group.attrs),
        "attributes that set up the simulator are not stored. Keep the source if you need them",
    )
    with tolerating(KeyError, TypeError, ValueError):  # robosuite saves a dict as JSON text
        metadata["ep_meta"] = json.loads(metadata["ep_meta"].item())
    return metadata, notes


def _robocasa_instruction(metadata: dict[str, Any]) -> str | None:
    """Return the language instruction in a demo's `ep_meta`, if it has one."""
    details = metadata.get("ep_meta")
    instruction = details.get("lang") if isinstance(details, dict) else None
    return instruction if isinstance(instruction, str) else None


def _has_gaps(demo: layouts.EpisodeArrays) -> bool:
    """Return whether a `next_obs` is not the next row's `obs`. Large arrays are not compared."""
    return any(
        isinstance(following, np.ndarray)
        and isinstance(rows := demo.columns.get(name), np.ndarray)
        and rows.shape == following.shape
        and unequal(rows[1:], following[:-1]).any()
        for name, following in demo.next_observations.items()
    )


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
    node = child(data, group)
    stored = leaves(node, notes_attributes=True)
    arrays = decoded(Contents(stored))
    length = length_of(arrays["actions"])
    fields = layouts.fields_of(arrays, RECIPE)
    per_step = {key for key, rows in arrays.items() if length_of(rows) == length}
    constant = {key for key in arrays if key.partition("/")[0] in _NEVER_PER_STEP}
    demo = layouts.sort_episode(arrays, fields, per_step, constant, options)
    columns = demo.columns
    if demo.misfits or (not length and any(map(options.needs, columns))):
        raise unequal_rows(arrays)
    attributes, attribute_notes = _attributes(node, taken=("masks",))
    attribute_notes += left_out(
        attributes.keys() & metadata.keys(), "the file's value gave way to each demo's own"
    )
    metadata = metadata | attributes
    array_metadata, array_notes = as_metadata(demo.per_episode, metadata)
    yield from (*stored.notes, *demo.notes, *array_notes, *attribute_notes)
    if _has_gaps(demo):
        problem = (
            "rows whose 'next_obs' is not the next row's 'obs', as when steps were removed. Only "
            "the last 'next_obs' was kept, so transitions across those gaps are wrong"
        )
        yield Note.counted(
            "robomimic-gaps", 1, f"demo has {problem}", f"demos have {problem}", warning=True
        )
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
    instruction = demo_options.instruction
    if instruction is None:
        instruction = _robocasa_instruction(metadata)
        if instruction is not None and "reward" in columns and not demo.next_observations:
            yield Note(
                "Rewards were kept in their rows. If RoboCasa's own dataset_states_to_obs.py wrote "
                "them, each row has the reward and 'dones' of the previous row's action",
                code="robomimic-robocasa-rewards",
            )
    if instruction is not None:
        columns.setdefault("info/task", np.broadcast_to(np.array(instruction, object), length))
    recipe = RECIPE
    if after_action := demo_options.after_action:
        # What was recorded after one action is the observation for the next action.
        shift = [name for name in columns if not any(is_under(name, each) for each in after_action)]
        recipe = replace(RECIPE, last_row="final_observation", shift=shift)
    yield from layouts.one_episode(
        episode, columns, length, recipe, array_metadata | metadata, demo.next_observations
    )


FORMAT = Format("robomimic", find, revision=2, optional=("info",))
