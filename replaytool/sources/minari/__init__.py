"""Minari: a `data/` folder with metadata.json, and one HDF5 file or a folder for each episode."""

import json
import re
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import PurePosixPath
from typing import Any

from replaytool.sources.base import Found, Options, Task, bad, explained
from replaytool.sources.decoders.hdf5 import is_hdf5, open_hdf5, root_keys
from replaytool.sources.files import File
from replaytool.sources.minari.episodes import Shapes, leaf_shapes, read_hdf5, read_tables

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
        try:
            yield from _hdf5_tasks(file, metadata, options)
        except Exception as error:
            yield Task.broken([file], error)
    for folder, episodes in tables.items():
        metadata = described.pop(folder)
        try:
            yield from _table_tasks(metadata, episodes, described, options)
        except Exception as error:
            yield Task.broken([metadata, *(f for parts in episodes.values() for f in parts)], error)
    for folder, file in described.items():
        if folder.name == "data" and b'"total_episodes"' in file.read(1 << 20):
            yield Task.broken(
                [file], bad(file, "describes a Minari data set whose data is missing")
            )


def _holds_episodes(file: File, options: Options) -> bool:
    if options.format or file.location.stem == "main_data":
        return True
    try:
        return any(map(_GROUP.fullmatch, root_keys(file)))
    except Exception:
        return False  # reported by the last HDF5 format to look at it


def _description(file: File) -> dict[str, Any]:
    try:
        return dict(file.read_json())
    except Exception as error:
        raise explained(file, error) from error


def _prefix(file: File, description: dict[str, Any]) -> str:
    folder = file.folder.parent if file.folder.name == "data" else file.folder
    return str(description.get("dataset_id") or folder.name)


def _shapes(description: dict[str, Any]) -> Shapes:
    shapes: Shapes = {}
    for name in ("observation", "action"):
        if space := description.get(f"{name}_space"):
            shapes |= leaf_shapes(json.loads(space), name)
    return shapes


def _missing(
    file: File, description: dict[str, Any], numbers: Sequence[int], options: Options
) -> Found:
    stated = int(description.get("total_episodes") or 0)
    if len(numbers) < stated and not options.include:
        cause = f"states {stated} episodes, and only {len(numbers)} are there"
        yield Task.broken([file], bad(file, cause, "Finish the download"))


def _hdf5_tasks(file: File, metadata: File | None, options: Options) -> Found:
    with open_hdf5(file) as root:
        description = _description(metadata) if metadata else dict(root.attrs)
        numbers = sorted(int(name[8:]) for name in root if _GROUP.fullmatch(name))
    files = [file, metadata] if metadata else [file]
    prefix = _prefix(file, description) if file.location.stem == "main_data" else file.stem
    shapes = _shapes(description)
    yield from files
    yield from _missing(files[-1], description, numbers, options)
    wanted = [n for n in numbers if options.wants(f"{prefix}/episode_{n}")]
    mean_length = int(description.get("total_steps") or 0) / max(1, len(numbers))
    for start in range(0, len(wanted), _EPISODES_PER_TASK):
        ids = [f"{prefix}/episode_{n}" for n in wanted[start : start + _EPISODES_PER_TASK]]
        steps = round(mean_length * len(ids)) or None
        yield Task(ids[0], files, partial(read_hdf5, file, ids, shapes), ids, steps)


def _table_tasks(
    metadata: File,
    episodes: dict[int, list[File]],
    described: dict[PurePosixPath, File],
    options: Options,
) -> Found:
    description = _description(metadata)
    prefix, shapes = _prefix(metadata, description), _shapes(description)
    yield from _missing(metadata, description, list(episodes), options)
    mean_length = round(int(description.get("total_steps") or 0) / len(episodes)) or None
    for number, parts in sorted(episodes.items()):
        episode, own = f"{prefix}/episode_{number}", described.pop(parts[0].folder, None)
        files = [*parts, metadata, *([own] if own else [])]
        read = partial(read_tables, parts, own, episode, shapes)
        yield Task(episode, files, read, [episode], mean_length)
