"""The `maniskill` format: trajectories recorded in the ManiSkill simulator, versions 2 and 3.

An HDF5 file has a group `traj_<n>` for each episode, with T actions and T + 1 observations, of
which the last is the final observation. The flags `terminated` and `truncated` may be set on many
steps, so only those of the last step give the ending. An optional JSON file with the same stem
describes each episode, and becomes its metadata.

ManiSkill can replay a file with other observations or another controller, and writes the result
beside the original. Those files hold the same episodes, so the user must choose one of them.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import PurePosixPath
from typing import Any

from replaytool import system
from replaytool.errors import ReplayError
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
from replaytool.sources.decoders.hdf5 import (
    attribute_metadata,
    child,
    leaves,
    names_in,
    open_hdf5,
    root_keys,
    with_root_keys,
)
from replaytool.sources.decoders.rows import Rows, flags, length_of, lengths_text
from replaytool.sources.errors import MalformedError, bad, blaming, expecting
from replaytool.sources.files import File, natural_key
from replaytool.sources.formats import layouts
from replaytool.sources.naming import as_metadata, attributes_left_out, left_out
from replaytool.sources.recipe.schema import Recipe
from replaytool.wording import counted, list_some, short_repr

_GROUP = re.compile(r"traj_\d+")
# A replayed file adds .<obs mode>.<control mode>.<backend> to the stem of the original.
_REPLAY_SUFFIX = re.compile(r"\.[\w+]+\.\w*pd_\w+(\.\w+)*$")
RECIPE = Recipe(fields={"observation": "obs", "action": "actions", "reward": "rewards"})
_STATES_RECIPE = replace(RECIPE, fields={**RECIPE.fields, "observation/env_states": "env_states"})
_EPISODES_PER_TASK = 25


def find(files: Sequence[File], options: Options) -> Found:
    """Yield the tasks of each HDF5 file that has groups named `traj_<n>`."""
    json_files = {file.location.with_suffix(""): file for file in files if file.suffix == ".json"}
    # Each original and its replays. The inner dicts serve as ordered sets.
    variants: dict[PurePosixPath, dict[File, None]] = defaultdict(dict)
    control_modes: set[str] = set()
    is_forced = bool(options.format)
    for file in with_root_keys(files, lambda keys: any(map(_GROUP.fullmatch, keys)), is_forced):
        json_file = json_files.get(file.location.with_suffix(""))
        for item in or_broken(_tasks(file, json_file, control_modes, options), [file]):
            if isinstance(item, Task) and not item.problem:
                original = file.folder / _REPLAY_SUFFIX.sub("", file.location.stem)
                variants[original][file] = None
            yield item
    for first, *others in variants.values():
        if others:
            include = system.command_line(["--include", f"{first.stem}/*"])
            raise ReplayError(
                f"{first}: the same episodes are also in "
                f"{list_some([file.name for file in others])}, with other observations or "
                "another controller",
                remedy=f"Give one of these files as the source, or choose one, as in {include}",
            )
    if len(control_modes) > 1:
        modes = list_some([short_repr(mode) for mode in sorted(control_modes)])
        yield Note(
            f"The episodes use different controllers ({modes}), so their actions do not mean the "
            "same thing. Convert them separately, or select episodes by 'control_mode' in their "
            "metadata",
            warning=True,
            code="maniskill-mixed-controllers",
        )


def _tasks(file: File, json_file: File | None, control_modes: set[str], options: Options) -> Found:
    """Yield one file's notes and tasks, and add its wanted episodes' modes to `control_modes`."""
    groups = sorted(filter(_GROUP.fullmatch, root_keys(file)), key=natural_key)
    if not groups:
        cause = "the file has no group named traj_<n>, so it is not from ManiSkill"
        raise bad(file, cause, "Leave out --format, or choose another format")
    files = [file, json_file] if json_file else [file]
    entries, unread_keys = _json_entries(json_file) if json_file else ({}, [])
    yield from files
    yield from left_out(
        unread_keys, "only 'env_id' and each episode's own entry are kept from the JSON file"
    )
    with open_hdf5(file) as root:
        yield from attributes_left_out(names_in(root.attrs))
    yield from left_out(
        root_keys(file) - set(groups),
        "only groups named traj_<n> are read. Rename any other that is an episode",
        warning=True,
    )
    advice = "If you expected more episodes, check that the two files belong together"
    yield Note.counted(
        "maniskill-missing-episodes",
        sum(options.wants(f"{file.stem}/{group}") for group in entries.keys() - groups),
        f"episode is listed in a JSON file, but is missing from the HDF5 file. {advice}",
        f"episodes are listed in a JSON file, but are missing from the HDF5 file. {advice}",
        warning=True,
    )
    wanted = [
        (group, entries.get(group, {})) for group in groups if options.wants(f"{file.stem}/{group}")
    ]
    control_modes.update(
        str(entry["control_mode"]) for _, entry in wanted if "control_mode" in entry
    )
    for start in range(0, len(wanted), _EPISODES_PER_TASK):
        episodes = wanted[start : start + _EPISODES_PER_TASK]
        ids = [f"{file.stem}/{group}" for group, _ in episodes]
        lengths: list[Any] = [entry.get("elapsed_steps") for _, entry in episodes]
        num_steps = sum(lengths) if all(isinstance(length, int) for length in lengths) else None
        description = _shared_description([entry for _, entry in episodes])
        read_episodes = partial(read, file, episodes, options)
        yield Task(ids[0], files, read_episodes, ids, num_steps, description=description)


def _json_entries(json_file: File) -> tuple[dict[str, dict[str, Any]], list[str]]:
    """Return each episode's entry by its group's name, with `env_id` added, and the other keys."""
    with blaming(json_file), expecting("the description of ManiSkill trajectories"):
        content = json_file.read_json()
        settings = dict(content.pop("env_info", None) or {})
        shared = {"env_id": settings.pop("env_id", None)}
        entries = {f"traj_{each['episode_id']}": shared | each for each in content.pop("episodes")}
        return entries, [key for key, value in (content | settings).items() if value is not None]


def _shared_description(entries: Sequence[Mapping[str, Any]]) -> Description:
    """Return the environment and the control mode, each only if all the episodes agree on it."""
    shared = {}
    for name, key in (("environment", "env_id"), ("control_mode", "control_mode")):
        value = entries[0].get(key)
        if value and all(entry.get(key) == value for entry in entries):
            shared[name] = value
    return Description(shared)


def read(
    file: File, episodes: Sequence[tuple[str, Mapping[str, Any]]], options: Options
) -> Iterator[Event]:
    """Yield the events of episodes, each given by its group's name and its JSON entry."""
    yield Note(
        "Each trajectory is one episode. The flags on its last step say whether it was terminated "
        "or truncated",
        code="maniskill-endings",
        detail=True,
    )
    with open_hdf5(file) as root:
        for group, entry in episodes:
            episode = f"{file.stem}/{group}"
            events = _read_episode(episode, root, group, entry, options)
            yield from or_bad(events, file, f", {group}", episode)


def _read_episode(
    episode: str, root: Any, group: str, entry: Mapping[str, Any], options: Options
) -> Iterator[Event]:
    node = child(root, group)
    arrays = leaves(node, notes_attributes=True)
    # With several robots, `actions` is a group that has an array for each.
    actions = [rows for key, rows in arrays.items() if is_under(key, "actions")]
    length = length_of(actions[0] if actions else arrays["actions"])
    elapsed_steps = entry.get("elapsed_steps")
    if isinstance(elapsed_steps, int) and elapsed_steps != length:
        raise MalformedError(
            f"the episode has {counted(length, 'step')}, but the JSON file gives its "
            f"'elapsed_steps' as {elapsed_steps:,}",
            "Put the JSON file that belongs to this file beside it, or move the JSON file away",
        )
    recipe = RECIPE
    if not any(is_under(key, "obs") and 0 not in rows.shape for key, rows in arrays.items()):
        recipe = _STATES_RECIPE
        yield _no_observations_note(any(is_under(key, "env_states") for key in arrays))
    per_step = set()
    empty = set()
    for key, rows in arrays.items():
        head = key.partition("/")[0]
        valid_lengths = (length,) if head in ("actions", "rewards") else (length, length + 1)
        if 0 in rows.shape[1:] or (head == "obs" and 0 in rows.shape):
            empty.add(key)
        elif rows.shape and length_of(rows) in valid_lengths:
            per_step.add(key)
    found = layouts.sort_episode(
        arrays, layouts.fields_of(arrays, recipe), per_step, empty, options
    )
    if found.misfits:
        key = found.misfits[0]
        raise MalformedError(
            f"the episode has {counted(length, 'action')}, but {short_repr(key)} has "
            f"{counted(length_of(arrays[key]), 'row')}",
            "Record the episode again, or leave out that array with --fields",
        )
    observations = {name: rows for name, rows in found.columns.items() if is_observation(name)}
    if len(set(map(length_of, observations.values()))) > 1:
        raise MalformedError(
            f"the observations have different numbers of rows: {lengths_text(observations)}"
        )
    attributes, attribute_notes = attribute_metadata(node, taken=entry)
    array_metadata, array_notes = as_metadata(found.per_episode, {*entry, *attributes})
    yield from (*arrays.notes, *found.notes, *array_notes, *attribute_notes)
    yield from _loss_notes(found.columns, length, options)
    terminated = "terminated" in per_step and any(flags(arrays["terminated"])[-1:])
    truncated = "truncated" in per_step and any(flags(arrays["truncated"])[-1:])
    metadata = array_metadata | attributes | dict(entry)
    ending = terminated, truncated and not terminated
    yield from layouts.one_episode(episode, found.columns, length, recipe, metadata, ending=ending)


def _loss_notes(columns: Mapping[str, Rows], length: int, options: Options) -> Iterator[Note]:
    """Yield notes on the values that a store has no place for, or that the recorder has lost."""
    wanted = {name: rows for name, rows in columns.items() if options.needs(name)}
    longer = {
        name.split("/")[1]
        for name, rows in wanted.items()
        if is_under(name, "info") and length_of(rows) > length
    }
    if longer:
        yield Note(
            f"The row of {list_some(sorted(map(short_repr, longer)))} after each episode's last "
            "action was left out, because a store keeps that row only for observations",
            code="maniskill-final-states",
        )
    robots = (rows for name, rows in wanted.items() if name.startswith("action/"))
    if any(rows.dtype.kind == "f" and not rows.shape[1:] for rows in robots):
        problem = (
            "one number for each step in a robot's action. When there are several robots, "
            "ManiSkill 3.0.1 records only one element of each action, so check before you train"
        )
        yield Note.counted(
            "maniskill-partial-actions",
            1,
            f"episode has {problem}",
            f"episodes have {problem}",
            warning=True,
        )


def _no_observations_note(has_states: bool) -> Note:
    """Return the warning for an episode that was recorded with the observation mode "none"."""
    if has_states:
        code = "maniskill-states-as-observations"
        problem = "no observations, so simulator states are stored as observation/env_states"
    else:
        code = "maniskill-no-observations"
        problem = "neither observations nor simulator states"
    text = f"{problem}. To get observations, run ManiSkill's replay_trajectory on the file first"
    return Note.counted(code, 1, f"episode has {text}", f"episodes have {text}", warning=True)


FORMAT = Format("maniskill", find, optional=("info",))
