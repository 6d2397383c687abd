"""Minari: a `data/` folder with metadata.json, and one HDF5 file or a folder for each episode."""

import json
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from replaytool.errors import BadReplayError
from replaytool.layout.descriptions import Description, bounds
from replaytool.sources.base import Format, Found, Options, Task, or_broken
from replaytool.sources.decoders.hdf5 import child, is_hdf5, names_in, open_hdf5, root_keys
from replaytool.sources.errors import bad, blaming, expecting
from replaytool.sources.files import File
from replaytool.sources.formats.minari.episodes import Shapes, leaf_shapes, read_hdf5, read_tables
from replaytool.versions import to_array

_EPISODES_PER_TASK = 250
_GROUP = re.compile(r"episode_\d+")
_PART = re.compile(r"part-\d+\.(arrow|parquet)", re.IGNORECASE)


def find(files: Sequence[File], options: Options) -> Found:
    described = {f.folder: f for f in files if f.location.name.lower() == "metadata.json"}
    tables: dict[PurePosixPath, dict[int, list[File]]] = defaultdict(lambda: defaultdict(list))
    payloads = []
    for file in files:
        in_episode_folder = file.folder.name.isdecimal() and file.folder.parent in described
        if _PART.fullmatch(file.location.name) and in_episode_folder:
            tables[file.folder.parent][int(file.folder.name)].append(file)
        elif is_hdf5(file) and _holds_episodes(file, options):
            payloads.append(file)
    for file in payloads:
        metadata = described.pop(file.folder, None) if file.location.stem == "main_data" else None
        yield from or_broken(_hdf5_tasks(file, metadata, options), [file])
    for folder, episodes in tables.items():
        metadata = described.pop(folder)
        every = [metadata, *(file for parts in episodes.values() for file in parts)]
        yield from or_broken(_table_tasks(metadata, episodes, described, options), every)
    for folder, file in described.items():
        if folder.name == "data" and b'"total_episodes"' in file.read(1 << 20):
            cause = "describes a Minari data set whose data is missing"
            yield Task.broken([file], bad(file, cause, "Finish the download"))


def _holds_episodes(file: File, options: Options) -> bool:
    if options.format or file.location.stem == "main_data":
        return True
    try:
        if (first := min(filter(_GROUP.fullmatch, root_keys(file)), default=None)) is None:
            return False
        with open_hdf5(file) as root:  # people number their own groups in the same way
            return {"terminations", "truncations"} <= set(names_in(child(root, first)))
    except BadReplayError:
        return False  # reported by the last HDF5 format to look at it


class _Description(NamedTuple):
    """What a data set states of itself. Counts are 0 where it does not."""

    prefix: str
    shapes: Shapes
    episodes: int
    steps: int
    known: Description


def _describe(file: File, attributes: Mapping[str, Any] | None = None) -> _Description:
    """From metadata.json or, for an old data set, from the `attributes` of its payload."""
    folder = file.folder.parent if file.folder.name == "data" else file.folder
    with blaming(file), expecting("a data set's metadata"):
        stated = file.read_json() if attributes is None else attributes
        shapes: Shapes = {}
        known = {"environment": json.loads(spec)["id"]} if (spec := stated.get("env_spec")) else {}
        for name in ("observation", "action"):
            if space := stated.get(f"{name}_space"):
                shapes |= leaf_shapes(json.loads(space), name)
                known[f"{name}_space"] = json.loads(space, object_hook=_compact)
        counts = (int(stated.get(key) or 0) for key in ("total_episodes", "total_steps"))
        prefix = str(stated.get("dataset_id") or folder.name)
        return _Description(prefix, shapes, next(counts), next(counts), Description(known))


def _compact(space: dict[str, Any]) -> dict[str, Any]:
    is_box = space.get("type") == "Box"
    return space | {
        key: bounds(to_array(space[key])) for key in ("low", "high") if is_box and key in space
    }


def _missing(file: File, stated: int, found: int, options: Options) -> Found:
    if found < stated and not options.include:
        cause = f"states {stated} episodes, and only {found} are there"
        yield Task.broken([file], bad(file, cause, "Finish the download"))


def _hdf5_tasks(file: File, metadata: File | None, options: Options) -> Found:
    with open_hdf5(file) as root:
        description = _describe(metadata) if metadata else _describe(file, dict(root.attrs))
        numbers = sorted(int(name[8:]) for name in names_in(root) if _GROUP.fullmatch(name))
    files = [file, metadata] if metadata else [file]
    prefix = description.prefix if file.location.stem == "main_data" else file.stem
    shapes = description.shapes
    yield from files
    yield from _missing(files[-1], description.episodes, len(numbers), options)
    wanted = [n for n in numbers if options.wants(f"{prefix}/episode_{n}")]
    mean_length = description.steps / max(1, len(numbers))
    for start in range(0, len(wanted), _EPISODES_PER_TASK):
        ids = [f"{prefix}/episode_{n}" for n in wanted[start : start + _EPISODES_PER_TASK]]
        steps = round(mean_length * len(ids)) or None
        read = partial(read_hdf5, file, ids, shapes)
        yield Task(ids[0], files, read, ids, steps, description=description.known)


def _table_tasks(
    metadata: File,
    episodes: dict[int, list[File]],
    described: dict[PurePosixPath, File],
    options: Options,
) -> Found:
    prefix, shapes, stated_episodes, stated_steps, known = _describe(metadata)
    yield from _missing(metadata, stated_episodes, len(episodes), options)
    mean_length = round(stated_steps / len(episodes)) or None
    for number, parts in sorted(episodes.items()):
        episode, own = f"{prefix}/episode_{number}", described.pop(parts[0].folder, None)
        files = [*parts, metadata, *([own] if own else [])]
        read = partial(read_tables, parts, own, episode, shapes)
        yield Task(episode, files, read, [episode], mean_length, description=known)


FORMAT = Format("minari", find, optional=("info",))
