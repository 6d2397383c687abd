"""ManiSkill 2 and 3: a group `traj_<n>` for each episode, and a JSON file that describes them."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import PurePosixPath
from typing import Any

from replaytool import system
from replaytool.errors import ReplayError
from replaytool.fields import is_observation, is_under
from replaytool.sources.base import (
    Description,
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
from replaytool.sources.decoders.hdf5 import child, leaves, open_hdf5, root_keys, with_root_keys
from replaytool.sources.decoders.rows import (
    flags,
    length_of,
    lengths_text,
    observation_at,
    squeezed,
    steps,
)
from replaytool.sources.errors import MalformedError, bad, blaming, expecting
from replaytool.sources.files import File, natural_key
from replaytool.sources.naming import as_metadata, distinct, left_out
from replaytool.wording import list_some

_GROUP = re.compile(r"traj_\d+")
_REPLAYED = re.compile(r"\.[\w+]+\.\w*pd_\w+(\.\w+)*$")  # .<obs mode>.<control mode>.<backend>
_NAMES = {"obs": "observation", "actions": "action", "rewards": "reward"}
_EPISODES_PER_TASK = 25


def find(files: Sequence[File], options: Options) -> Found:
    described = {file.location.with_suffix(""): file for file in files if file.suffix == ".json"}
    versions: dict[PurePosixPath, dict[File, None]] = defaultdict(dict)
    modes: set[str] = set()
    forced = bool(options.format)
    for file in with_root_keys(files, lambda keys: any(map(_GROUP.fullmatch, keys)), forced):
        description = described.get(file.location.with_suffix(""))
        for item in or_broken(_tasks(file, description, modes, options), [file]):
            if isinstance(item, Task) and not item.problem:
                versions[file.folder / _REPLAYED.sub("", file.location.stem)][file] = None
            yield item
    for first, *others in versions.values():
        if others:
            raise ReplayError(
                f"{first}: its episodes are replayed in {list_some([f.name for f in others])}, "
                "with "
                "other observations or controls",
                remedy="Give one of these files as the source, or choose it with "
                + system.command_line(["--include", f"{first.stem}/*"]),
            )
    if len(modes) > 1:
        text = f"The actions are for different controllers: {list_some(sorted(modes))}"
        yield Note(text, warning=True)


def _tasks(file: File, description: File | None, modes: set[str], options: Options) -> Found:
    """Adds the wanted episodes' control modes to `modes`."""
    groups = sorted(filter(_GROUP.fullmatch, root_keys(file)), key=natural_key)
    if not groups:
        raise bad(file, "has no group traj_<n>", "Choose another --format")
    own = [file, description] if description else [file]
    entries = _entries(description) if description else {}
    yield from own
    yield from left_out(root_keys(file) - set(groups), "not named as an episode", warning=True)
    absent = sum(options.wants(f"{file.stem}/{name}") for name in entries.keys() - groups)
    yield Note("Episodes that the JSON file lists, and the HDF5 file lacks", absent, warning=True)
    wanted = [(g, entries.get(g, {})) for g in groups if options.wants(f"{file.stem}/{g}")]
    modes.update(str(entry["control_mode"]) for _, entry in wanted if "control_mode" in entry)
    for start in range(0, len(wanted), _EPISODES_PER_TASK):
        some = wanted[start : start + _EPISODES_PER_TASK]
        ids = [f"{file.stem}/{group}" for group, _ in some]
        counts: list[Any] = [entry.get("elapsed_steps") for _, entry in some]
        stated = sum(counts) if all(isinstance(count, int) for count in counts) else None
        each = [
            {"environment": e.get("env_id"), "control_mode": e.get("control_mode")} for _, e in some
        ]
        known = {k: v for k, v in each[0].items() if v and all(other[k] == v for other in each)}
        read_some = partial(read, file, some, options)
        yield Task(ids[0], own, read_some, ids, stated, description=Description(known))


def _entries(description: File) -> dict[str, dict[str, Any]]:
    with blaming(description), expecting("the description of ManiSkill trajectories"):
        stated = description.read_json()
        shared = {"env_id": (stated.get("env_info") or {}).get("env_id")}
        return {f"traj_{entry['episode_id']}": shared | entry for entry in stated["episodes"]}


def read(
    file: File, groups: Sequence[tuple[str, Mapping[str, Any]]], options: Options
) -> Iterator[Event]:
    yield Note("Each trajectory is one episode, and the flags on its last step give its ending")
    with open_hdf5(file) as root:
        for group, entry in groups:
            episode = f"{file.stem}/{group}"
            events = _episode(episode, root, group, entry, options)
            yield from or_bad(events, file, f", {group}", episode)


def _episode(
    episode: str, root: Any, group: str, entry: Mapping[str, Any], options: Options
) -> Iterator[Event]:
    arrays = leaves(child(root, group))
    actions = [rows for key, rows in arrays.items() if is_under(key, "actions")]
    length = length_of(actions[0] if actions else arrays["actions"])
    if isinstance(stated := entry.get("elapsed_steps"), int) and stated != length:
        cause = f"has {length} steps, and its JSON file states {stated}"
        raise MalformedError(cause, "Put the right JSON file beside it, or none")
    heads = _NAMES
    if not any(is_under(key, "obs") and 0 not in rows.shape for key, rows in arrays.items()):
        heads = _NAMES | {"env_states": "observation/env_states"}
        has_states = any(is_under(key, "env_states") for key in arrays)
        what = ", so that simulator states stand in" if has_states else " or states"
        yield Note(f"Episodes with no observations{what}", 1, warning=True)
    wanted, beside = {}, {}
    for key, rows in arrays.items():
        head, slash, rest = key.partition("/")
        name = heads.get(head, f"info/{head}") + slash + rest
        counts = (length,) if head in ("actions", "rewards") else (length, length + 1)
        if 0 in rows.shape[1:] or (head == "obs" and 0 in rows.shape):
            beside[key] = rows
        elif rows.shape and length_of(rows) in counts:
            wanted[key] = name
        elif head not in heads:
            beside[key] = rows
        elif options.needs(name):
            raise MalformedError(f"{length} steps do not fit its arrays: {lengths_text(arrays)}")
    names, renamed = distinct(wanted)
    columns = {n: squeezed(arrays[k]) if n == "reward" else arrays[k] for k, n in names.items()}
    observed = {length_of(rows) for name, rows in columns.items() if is_observation(name)}
    if len(observed) > 1:
        raise MalformedError(f"its observations differ in their rows: {lengths_text(arrays)}")
    small, aside = as_metadata(beside, entry)
    yield from (*arrays.notes, *renamed, *aside)
    yield from steps(episode, columns, 0, length)
    terminated, truncated = (
        key in wanted and any(flags(arrays[key])[-1:]) for key in ("terminated", "truncated")
    )
    final = observation_at(columns, length) if observed == {length + 1} else None
    yield End(episode, terminated, truncated and not terminated, final, small | dict(entry))


FORMAT = Format("maniskill", find, optional=("info",))
