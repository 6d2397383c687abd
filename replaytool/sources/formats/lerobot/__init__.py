"""The `lerobot` format: robot datasets in LeRobot's layout, versions 2 and 3.

A dataset is a folder. `meta/info.json` describes its features (columns and cameras), and gives
templates for the paths of its other files. `meta/episodes` lists the episodes, and `meta/tasks`
holds the language instructions. Steps are rows of Parquet tables under `data/`, and most cameras
are MP4 videos. In version 2 each episode has its own files, and in version 3 episodes share them.

This module reads `meta/`, checks that each episode's files are present, and divides the episodes
into tasks (units of work for one worker). `episodes.py` reads the steps, and `frames.py` matches
video frames with rows. There are no final observations.
"""

import itertools
import math
import re
import string
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from replaytool.errors import BadReplayError
from replaytool.layout.names import is_inside
from replaytool.sources.base import Description, Format, Found, Note, Options, Task, or_broken
from replaytool.sources.decoders.arrow import open_parquet
from replaytool.sources.decoders.text import numbered_lines, parse_line
from replaytool.sources.errors import MalformedError, bad, blaming, expecting
from replaytool.sources.files import File, files_under
from replaytool.sources.formats.lerobot.episodes import (
    Dataset,
    EpisodeEntry,
    field_names,
    read,
    read_number_column,
)
from replaytool.sources.formats.lerobot.frames import Span
from replaytool.sources.naming import left_out
from replaytool.wording import counted, list_some, short_repr

_STEPS_PER_TASK = 5000
_VALUES_PER_TASK = 256 << 20
_TASKS_PER_TABLE = 8


def find(files: Sequence[File], options: Options) -> Found:
    """Yield the files and tasks of each folder that has a `meta/info.json`."""
    info_files = {
        file.location.parents[1]: file
        for file in files
        if file.location.parts[-2:] == ("meta", "info.json")
    }
    for root, by_path in files_under(info_files, files).items():
        yield from by_path.values()
        yield from or_broken(_tasks(info_files[root], by_path, options), [info_files[root]])


def _tasks(info_file: File, by_path: Mapping[str, File], options: Options) -> Found:
    """Yield one dataset's notes and tasks. `by_path` has its files by their paths within it."""
    with expecting("a LeRobot dataset's meta folder"):
        info = info_file.read_json()
        dataset, notes = _read_dataset(info_file, info, by_path, options)
        rows = list(_meta_rows(by_path, r"meta/episodes\.jsonl|meta/episodes/.*\.parquet"))
        total_episodes = int(info["total_episodes"])
        is_version_3 = info["codebase_version"].startswith("v3.")
        episode_tables = _locate_episodes(by_path) if is_version_3 else {}
        notes += _note_unlisted_data(info_file, info, rows, by_path, episode_tables)
        description = _description(info, dataset)
        entries, missing, num_moved = _episode_entries(
            info_file, info, rows, by_path, episode_tables, dataset, options
        )
    yield from notes
    advice = "The store has the right rows, but correct meta/episodes if other programs read it"
    yield Note.counted(
        "lerobot-wrong-data-file",
        num_moved,
        f"episode was found in a different data file from the one in meta/episodes. {advice}",
        f"episodes were found in different data files from those in meta/episodes. {advice}",
        warning=True,
    )
    if len(rows) < total_episodes:
        cause = (
            f"the file states {counted(total_episodes, 'episode')}, but meta/episodes lists "
            f"only {len(rows):,}"
        )
        remedy = "Download the rest of meta/episodes, or correct 'total_episodes'"
        yield Task.broken([info_file], bad(info_file, cause, remedy))
    if missing:
        yield Task.broken([info_file], _partial_download(info_file, missing, len(entries)))
    for group in _group_into_tasks(entries, dataset):
        files = []
        for entry in group:
            files += [entry.table, *(span.file for span in entry.videos.values())]
        files = list(dict.fromkeys([*files, info_file]))
        ids = [entry.id for entry in group]
        steps = sum(entry.length for entry in group)
        read_group = partial(read, dataset, group)
        yield Task(ids[0], files, read_group, ids, steps, dataset.fps, description=description)


def _partial_download(
    info_file: File, missing: Sequence[Sequence[str]], num_complete: int
) -> BadReplayError:
    """Return the error for missing files. `missing` has the paths that each episode lacks."""
    paths = list(dict.fromkeys(itertools.chain.from_iterable(missing)))
    cause = (
        f"the dataset is incomplete: {len(missing):,} of "
        f"{counted(len(missing) + num_complete, 'episode')} cannot be read without "
        f"{list_some([f'{path:.200}' for path in paths])}"
    )
    remedy = "Finish the download"
    if any(all(not path.endswith(".parquet") for path in lacking) for lacking in missing):
        remedy += ", or use --fields to leave out the cameras whose videos are missing"
    return bad(info_file, cause, remedy)


def _description(info: Mapping[str, Any], dataset: Dataset) -> Description:
    """Return the robot's type, and the names of each field's components, such as its joints."""
    names = {}
    for key, field in dataset.names.items():
        labels = _flatten_labels(dataset.features[key].get("names"))
        # A camera's "names" are those of its axes, not of its components.
        if labels and dataset.features[key]["dtype"] not in ("image", "video"):
            names[field] = labels
    robot_type = info.get("robot_type")
    return Description({"robot_type": robot_type} if robot_type else {}, names)


def _flatten_labels(names: Any) -> list[str]:
    """Return a feature's "names" as a flat list.

    They may be a list, groups of lists such as `{"motors": [...]}`, or a dict of positions.
    """
    if isinstance(names, dict):
        are_positions = all(isinstance(value, int) for value in names.values())
        names = sorted(names, key=names.__getitem__) if are_positions else list(names.values())
    if not isinstance(names, list):
        return [names] if isinstance(names, str) else []
    return [label for member in names for label in _flatten_labels(member)]


def _read_dataset(
    info_file: File, info: Mapping[str, Any], by_path: Mapping[str, File], options: Options
) -> tuple[Dataset, list[Note]]:
    """Check the version, and choose the features to read."""
    version = info["codebase_version"]
    storage = info.get("storage_format") or "lerobot"
    if not version.startswith(("v2.", "v3.")):
        cause = f"the dataset is LeRobot {short_repr(version)}, but only v2 and v3 can be read"
        raise bad(info_file, cause, "Use LeRobot to convert it to v2 or v3")
    if storage not in ("lerobot", "parquet"):
        cause = f"the dataset is stored as {short_repr(storage)}, but only Parquet can be read"
        raise bad(info_file, cause, "Use LeRobot to export it as v3 with Parquet tables")
    features = info["features"]
    fps = float(info["fps"])
    if not 0 < fps < math.inf:
        raise bad(info_file, f"'fps' is {fps}", "Set it to the recording's frames per second")
    all_names, rename_notes = field_names(features)
    chosen = [key for key, name in all_names.items() if name in options.choose(all_names.values())]
    unsupported = [key for key in chosen if _is_unsupported(features[key])]
    names = {key: all_names[key] for key in chosen if key not in unsupported}
    notes = [
        *rename_notes,
        *left_out(
            unsupported,
            "depth videos and annotations cannot be read. Keep the source if you need them",
            warning=True,
        ),
    ]
    table_values = video_values = 0
    for key in names:
        is_video = features[key]["dtype"] == "video"
        size = int(math.prod(features[key].get("shape") or ()))
        if is_video:
            video_values += size
        else:
            table_values += size
    dataset = Dataset(features, names, _instructions(by_path), fps, table_values, video_values)
    return dataset, notes


def _episode_entries(
    info_file: File,
    info: Mapping[str, Any],
    rows: Sequence[Mapping[str, Any]],
    by_path: Mapping[str, File],
    episode_tables: Mapping[int, list[str]],
    dataset: Dataset,
    options: Options,
) -> tuple[list[EpisodeEntry], list[list[str]], int]:
    """Find the files of each wanted episode in `rows`, which come from meta/episodes.

    Return the episodes whose files are all present, the missing paths of each other episode, and
    the number of episodes that are in a different table from the one listed.
    """
    cameras = [key for key in dataset.names if dataset.features[key]["dtype"] == "video"]
    entries = []
    missing = []
    num_moved = 0
    for row in sorted(rows, key=lambda row: row["episode_index"]):
        number = int(row["episode_index"])
        episode = f"{info_file.location.parents[1].name}/episode_{number}"
        if not options.wants(episode):
            continue
        table_path = _listed_path(info_file, info, row, None)
        video_paths = {key: _listed_path(info_file, info, row, key) for key in cameras}
        actual_paths = episode_tables.get(number, [])
        if len(actual_paths) == 1 and actual_paths != [table_path]:
            table_path = actual_paths[0]
            num_moved += 1
        if absent := [path for path in (table_path, *video_paths.values()) if path not in by_path]:
            missing.append(absent)
            continue
        videos = {
            key: Span(
                by_path[path],
                float(row.get(f"videos/{key}/from_timestamp", 0)),
                float(row.get(f"videos/{key}/to_timestamp", math.inf)),
            )
            for key, path in video_paths.items()
        }
        metadata = {"tasks": row.get("tasks"), "robot_type": info.get("robot_type")}
        entries.append(
            EpisodeEntry(episode, number, int(row["length"]), by_path[table_path], videos, metadata)
        )
    return entries, missing, num_moved


def _note_unlisted_data(
    info_file: File,
    info: Mapping[str, Any],
    rows: Sequence[Mapping[str, Any]],
    by_path: Mapping[str, File],
    episode_tables: Mapping[int, list[str]],
) -> Iterator[Note]:
    """Warn about episodes (version 3) or tables (version 2) that meta/episodes does not list."""
    if episode_tables:
        listed = {row["episode_index"] for row in rows}
        names = [f"episode_{number}" for number in episode_tables.keys() - listed]
    else:
        listed = {_listed_path(info_file, info, row, None) for row in rows}
        names = list(_data_tables(by_path).keys() - listed)
    return left_out(
        names,
        "only the episodes that meta/episodes lists are read. Check that meta/ is complete",
        warning=True,
    )


def _data_tables(by_path: Mapping[str, File]) -> dict[str, File]:
    return {
        path: file
        for path, file in by_path.items()
        if path.startswith("data/") and file.suffix == ".parquet"
    }


def _locate_episodes(by_path: Mapping[str, File]) -> dict[int, list[str]]:
    """Return the paths of the tables that really hold each episode's rows.

    LeRobot 0.4's converter lists some episodes under the wrong table.
    """
    episode_tables = defaultdict(list)
    for path, file in _data_tables(by_path).items():
        # A damaged table is reported later, when its episodes are read.
        with suppress(BadReplayError), open_parquet(file, "lerobot") as table:
            for number in set(read_number_column(table, "episode_index").tolist()):
                episode_tables[number].append(path)
    return episode_tables


def _is_unsupported(feature: Mapping[str, Any]) -> bool:
    """Return whether a feature is a depth video or a language annotation."""
    details = feature.get("info") or feature.get("video_info") or {}
    is_depth = details.get("video.is_depth_map") or details.get("is_depth_map")
    return feature["dtype"] == "language" or (feature["dtype"] == "video" and bool(is_depth))


def _group_into_tasks(
    entries: Sequence[EpisodeEntry], dataset: Dataset
) -> Iterator[list[EpisodeEntry]]:
    """Yield the episodes of each task. They are consecutive, and share one table."""
    step_values = max(1, dataset.table_values + dataset.video_values)
    usual_steps = min(_STEPS_PER_TASK, _VALUES_PER_TASK // step_values)
    for _, same_table in itertools.groupby(entries, key=lambda entry: entry.table):
        table_entries = list(same_table)
        target_steps = usual_steps
        if not table_entries[0].videos:
            # Each task may have to decode its table from the start, so a table gets few tasks.
            # With videos, that cost is small beside the cost of decoding the frames.
            table_steps = sum(entry.length for entry in table_entries)
            target_steps = max(usual_steps, table_steps // _TASKS_PER_TABLE)
        group = []
        steps = 0
        for entry in table_entries:
            group.append(entry)
            steps += entry.length
            if steps >= target_steps:
                yield group
                group = []
                steps = 0
        if group:
            yield group


def _meta_rows(by_path: Mapping[str, File], pattern: str) -> Iterator[dict[str, Any]]:
    """Yield the rows of the Parquet and JSON Lines files whose paths match a regular expression."""
    for path, file in by_path.items():
        if not re.fullmatch(pattern, path):
            continue
        if file.suffix == ".parquet":
            with open_parquet(file, "lerobot") as table:
                columns = [n for n in table.schema_arrow.names if not n.startswith("stats/")]
                yield from table.read(columns, use_threads=False).to_pylist()
            continue
        for number, line in numbered_lines(file):
            with blaming(file, f", line {number}"):
                row = parse_line(line)
            yield row


def _instructions(by_path: Mapping[str, File]) -> tuple[str, ...]:
    """Return the language instructions in meta/tasks, in the order of their `task_index`."""
    rows = _meta_rows(by_path, r"meta/tasks\.(jsonl|parquet)")
    texts = {row["task_index"]: row.get("task", row.get("__index_level_0__")) for row in rows}
    if texts.keys() != set(range(len(texts))):
        raise MalformedError(
            "the values of 'task_index' in meta/tasks do not count up from 0 without a gap",
            "Add the missing tasks to meta/tasks",
        )
    return tuple(str(texts[number]) for number in range(len(texts)))


def _listed_path(
    info_file: File, info: Mapping[str, Any], row: Mapping[str, Any], camera: str | None
) -> str:
    """Return the path of an episode's video for `camera`, or of its table if that is None."""
    setting = "video_path" if camera else "data_path"
    template = info[setting]
    section = f"videos/{camera}" if camera else "data"
    chunk = row["episode_index"] // info.get("chunks_size", 1000)
    values = {
        "episode_index": row["episode_index"],
        "episode_chunk": chunk,
        "video_key": camera,
        # Some writers of version 2 use this name for `episode_chunk`.
        "chunk_index": row.get(f"{section}/chunk_index", chunk),
        "file_index": row.get(f"{section}/file_index"),
    }
    remedy = f"Correct {setting!r} in this file"
    # The template is not trusted, because `str.format` can read attributes and pad without limit.
    for _, name, spec, conversion in string.Formatter().parse(template):
        if name is None:
            continue
        if name not in values or conversion or not re.fullmatch(r"(0?\d?d)?", spec or ""):
            cause = f"the path template {short_repr(template)} has an unknown placeholder"
            raise bad(info_file, cause, remedy)
        if values[name] is None:
            cause = (
                f"the path template {short_repr(template)} needs {name}, which meta/ does not give"
            )
            raise bad(info_file, cause, remedy)
    path: str = template.format(**values)
    if not is_inside(path):
        raise bad(
            info_file, f"the path {short_repr(path)} leads outside the dataset's folder", remedy
        )
    return path


FORMAT = Format("lerobot", find)
