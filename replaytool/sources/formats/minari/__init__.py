"""The `minari` format: datasets of Minari, the Farama Foundation's library for offline RL.

A dataset has a `data/` folder, whose `metadata.json` gives the dataset's id, size and Gymnasium
spaces. The steps are either in `main_data.hdf5`, with a group `episode_<n>` for each episode, or in
a numbered folder for each episode, as `part-<n>.arrow` or `part-<n>.parquet`.

This module finds datasets, reads their metadata, and divides the episodes into tasks (units of work
for one worker). `episodes.py` reads the steps.
"""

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
from replaytool.wording import counted

_EPISODES_PER_TASK = 250
_GROUP = re.compile(r"episode_\d+")
_PART = re.compile(r"part-\d+\.(arrow|parquet)", re.IGNORECASE)


def find(files: Sequence[File], options: Options) -> Found:
    """Yield the tasks of each Minari dataset among the files."""
    # Entries are removed as they are used, so that those left over show which data is missing.
    metadata_files = {
        file.folder: file for file in files if file.location.name.lower() == "metadata.json"
    }
    tables: dict[PurePosixPath, dict[int, list[File]]] = defaultdict(lambda: defaultdict(list))
    hdf5_files = []
    for file in files:
        in_episode_folder = file.folder.name.isdecimal() and file.folder.parent in metadata_files
        if _PART.fullmatch(file.location.name) and in_episode_folder:
            tables[file.folder.parent][int(file.folder.name)].append(file)
        elif is_hdf5(file) and _is_minari_hdf5(file, options):
            hdf5_files.append(file)
    for file in hdf5_files:
        is_main_data = file.location.stem == "main_data"
        metadata_file = metadata_files.pop(file.folder, None) if is_main_data else None
        yield from or_broken(_hdf5_tasks(file, metadata_file, options), [file])
    for folder, episodes in tables.items():
        metadata_file = metadata_files.pop(folder)
        dataset_files = [metadata_file, *(file for parts in episodes.values() for file in parts)]
        tasks = _table_tasks(metadata_file, episodes, metadata_files, options)
        yield from or_broken(tasks, dataset_files)
    for folder, file in metadata_files.items():
        if folder.name == "data" and b'"total_episodes"' in file.read(1 << 20):
            cause = (
                "the file describes a Minari dataset, but there is neither a main_data.hdf5 nor "
                "an episode's folder beside it"
            )
            remedy = "Give the dataset's whole folder as the source, or finish its download"
            yield Task.broken([file], bad(file, cause, remedy))


def _is_minari_hdf5(file: File, options: Options) -> bool:
    if options.format or file.location.stem == "main_data":
        return True
    try:
        first = min(filter(_GROUP.fullmatch, root_keys(file)), default=None)
        if first is None:
            return False
        # The name is not enough, because people call their own groups `episode_<n>` too.
        with open_hdf5(file) as root:
            return {"terminations", "truncations"} <= set(names_in(child(root, first)))
    except BadReplayError:
        return False  # the last HDF5 format to look at the file reports the problem


class _Metadata(NamedTuple):
    """What a dataset's metadata says. A count that it does not give is 0."""

    dataset_id: str
    shapes: Shapes
    total_episodes: int
    total_steps: int
    description: Description


def _read_metadata(file: File, attributes: Mapping[str, Any] | None = None) -> _Metadata:
    """Parse a metadata.json or, for an old dataset, the `attributes` of its HDF5 file."""
    folder = file.folder.parent if file.folder.name == "data" else file.folder
    with blaming(file), expecting("a Minari dataset's metadata"):
        saved = file.read_json() if attributes is None else attributes
        shapes: Shapes = {}
        facts = {}
        if env_spec := saved.get("env_spec"):
            facts["environment"] = json.loads(env_spec)["id"]
        for name in ("observation", "action"):
            if space := saved.get(f"{name}_space"):
                shapes |= leaf_shapes(json.loads(space), name)
                facts[f"{name}_space"] = json.loads(space, object_hook=_shorten_bounds)
        return _Metadata(
            str(saved.get("dataset_id") or folder.name),
            shapes,
            int(saved.get("total_episodes") or 0),
            int(saved.get("total_steps") or 0),
            Description(facts),
        )


def _shorten_bounds(space: dict[str, Any]) -> dict[str, Any]:
    """Return a space with a Box's bounds in short form, because Minari saves every element's."""
    if space.get("type") != "Box":
        return space
    return space | {key: bounds(to_array(space[key])) for key in ("low", "high") if key in space}


def _check_episode_count(file: File, expected: int, found: int, options: Options) -> Found:
    """Yield a broken task if episodes are missing, unless --include asks for only some."""
    if found < expected and not options.include:
        cause = f"the metadata states {counted(expected, 'episode')}, but the data has {found:,}"
        yield Task.broken([file], bad(file, cause, "Finish the download"))


def _hdf5_tasks(file: File, metadata_file: File | None, options: Options) -> Found:
    with open_hdf5(file) as root:
        if metadata_file:
            metadata = _read_metadata(metadata_file)
        else:
            metadata = _read_metadata(file, dict(root.attrs))
        groups = filter(_GROUP.fullmatch, names_in(root))
        numbers = sorted(int(name.removeprefix("episode_")) for name in groups)
    files = [file, metadata_file] if metadata_file else [file]
    prefix = metadata.dataset_id if file.location.stem == "main_data" else file.stem
    yield from files
    yield from _check_episode_count(files[-1], metadata.total_episodes, len(numbers), options)
    wanted = [n for n in numbers if options.wants(f"{prefix}/episode_{n}")]
    mean_length = metadata.total_steps / max(1, len(numbers))
    for start in range(0, len(wanted), _EPISODES_PER_TASK):
        ids = [f"{prefix}/episode_{n}" for n in wanted[start : start + _EPISODES_PER_TASK]]
        steps = round(mean_length * len(ids)) or None
        read = partial(read_hdf5, file, ids, metadata.shapes)
        yield Task(ids[0], files, read, ids, steps, description=metadata.description)


def _table_tasks(
    metadata_file: File,
    episodes: dict[int, list[File]],
    metadata_files: dict[PurePosixPath, File],
    options: Options,
) -> Found:
    """Yield a task for each episode's folder, and take its metadata.json from `metadata_files`."""
    metadata = _read_metadata(metadata_file)
    yield from _check_episode_count(metadata_file, metadata.total_episodes, len(episodes), options)
    mean_length = round(metadata.total_steps / len(episodes)) or None
    for number, parts in sorted(episodes.items()):
        episode = f"{metadata.dataset_id}/episode_{number}"
        episode_metadata = metadata_files.pop(parts[0].folder, None)
        files = [*parts, metadata_file]
        if episode_metadata:
            files.append(episode_metadata)
        read = partial(read_tables, parts, episode_metadata, episode, metadata.shapes)
        yield Task(episode, files, read, [episode], mean_length, description=metadata.description)


FORMAT = Format("minari", find, optional=("info",))
