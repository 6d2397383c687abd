"""LeRobot v2 and v3: Parquet tables and videos, laid out as `meta/info.json` says."""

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
    DataSet,
    Entry,
    field_names,
    read,
    whole_column,
)
from replaytool.sources.formats.lerobot.frames import Span
from replaytool.sources.naming import left_out
from replaytool.wording import list_some

_STEPS_PER_TASK = 5000
_VALUES_PER_TASK = 256 << 20
_TASKS_PER_TABLE = 8


def find(files: Sequence[File], options: Options) -> Found:
    described = (file for file in files if file.location.parts[-2:] == ("meta", "info.json"))
    infos = {file.location.parents[1]: file for file in described}
    for root, own in files_under(infos, files).items():
        yield from own.values()
        yield from or_broken(_tasks(infos[root], own, options), [infos[root]])


def _tasks(file: File, own: Mapping[str, File], options: Options) -> Found:
    with expecting("a LeRobot data set's meta folder"):
        info = file.read_json()
        dataset, notes = _data_set(file, info, own, options)
        rows = list(_records(own, r"meta/episodes\.jsonl|meta/episodes/.*\.parquet"))
        stated = int(info["total_episodes"])
        homes = _homes(own) if info["codebase_version"].startswith("v3.") else {}
        notes += _unlisted(file, info, rows, own, homes)
        description = _description(info, dataset)
        entries, missing, moved = _entries(file, info, rows, own, homes, dataset, options)
    yield from notes
    yield Note("Episodes found in another data file than meta/episodes names", moved, warning=True)
    if len(rows) < stated:
        cause = f"states {stated} episodes, and meta/episodes lists {len(rows)}"
        yield Task.broken([file], bad(file, cause, "Finish the download"))
    if missing:
        paths = list(dict.fromkeys(path for absent in missing for path in absent))
        cause = (
            f"a partial download: {len(missing)} of {len(missing) + len(entries)} episodes lack "
            f"files, namely {list_some(paths)}"
        )
        remedy = "Finish the download, or drop cameras with --fields"
        yield Task.broken([file], bad(file, cause, remedy))
    for some in _runs(entries, dataset):
        used = [f for e in some for f in (e.table, *(span.file for span in e.videos.values()))]
        ids, steps = [entry.id for entry in some], sum(entry.length for entry in some)
        read_some = partial(read, dataset, some)
        files = list(dict.fromkeys([*used, file]))
        yield Task(ids[0], files, read_some, ids, steps, dataset.fps, description=description)


def _description(info: Mapping[str, Any], dataset: DataSet) -> Description:
    names = {}
    for key, field in dataset.names.items():
        labels = _labels(dataset.features[key].get("names"))
        # Those of a camera name its axes.
        if labels and dataset.features[key]["dtype"] not in ("image", "video"):
            names[field] = labels
    return Description({"robot_type": robot} if (robot := info.get("robot_type")) else {}, names)


def _labels(names: Any) -> list[str]:
    """They come as a list, as lists of groups like `{"motors": [...]}`, or with their places."""
    if isinstance(names, dict):
        are_places = all(isinstance(each, int) for each in names.values())
        names = sorted(names, key=names.__getitem__) if are_places else list(names.values())
    if not isinstance(names, list):
        return [names] if isinstance(names, str) else []
    return [label for each in names for label in _labels(each)]


def _data_set(
    file: File, info: Mapping[str, Any], own: Mapping[str, File], options: Options
) -> tuple[DataSet, list[Note]]:
    version, storage = info["codebase_version"], info.get("storage_format") or "lerobot"
    if not version.startswith(("v2.", "v3.")) or storage not in ("lerobot", "parquet"):
        cause = f"is LeRobot {version} stored as {storage!r}; only v2 and v3 with Parquet are read"
        raise bad(file, cause, "Export it with LeRobot as v3")
    features, fps = info["features"], float(info["fps"])
    if not 0 < fps < math.inf:
        raise bad(file, f"states {fps} frames a second", "Correct it")
    named, renamed = field_names(features)
    chosen = [key for key, name in named.items() if name in options.choose(named.values())]
    unread = [key for key in chosen if _is_unsupported(features[key])]
    names = {key: named[key] for key in chosen if key not in unread}
    notes = [*renamed, *left_out(unread, "depth video and annotations are not read", warning=True)]
    sizes = [0, 0]
    for feature in map(features.get, names):
        sizes[feature["dtype"] == "video"] += int(math.prod(feature.get("shape") or ()))
    return DataSet(features, names, _task_texts(own), fps, *sizes), notes


def _entries(
    file: File,
    info: Mapping[str, Any],
    rows: Sequence[Mapping[str, Any]],
    own: Mapping[str, File],
    homes: Mapping[int, list[str]],
    dataset: DataSet,
    options: Options,
) -> tuple[list[Entry], list[list[str]], int]:
    """The whole episodes, the files that each other lacks, and how many were not where listed."""
    cameras = [key for key in dataset.names if dataset.features[key]["dtype"] == "video"]
    entries, missing, moved = [], [], 0
    for row in sorted(rows, key=lambda row: row["episode_index"]):
        number = int(row["episode_index"])
        episode = f"{file.location.parents[1].name}/episode_{number}"
        if not options.wants(episode):
            continue
        paths = {key: _path(file, info, row, key) for key in [None, *cameras]}
        if len(found := homes.get(number, [])) == 1 and found != [paths[None]]:
            paths[None], moved = found[0], moved + 1
        if absent := [path for path in paths.values() if path not in own]:
            missing.append(absent)
            continue
        videos = {
            key: Span(
                own[paths[key]],
                float(row.get(f"videos/{key}/from_timestamp", 0)),
                float(row.get(f"videos/{key}/to_timestamp", math.inf)),
            )
            for key in cameras
        }
        metadata = {"tasks": row.get("tasks"), "robot_type": info.get("robot_type")}
        entries.append(
            Entry(episode, number, int(row["length"]), own[paths[None]], videos, metadata)
        )
    return entries, missing, moved


def _unlisted(
    file: File,
    info: Mapping[str, Any],
    rows: Sequence[Mapping[str, Any]],
    own: Mapping[str, File],
    homes: Mapping[int, list[str]],
) -> Iterator[Note]:
    if homes:
        names = [f"episode_{n}" for n in homes.keys() - {row["episode_index"] for row in rows}]
    else:
        names = list(_tables(own).keys() - {_path(file, info, row, None) for row in rows})
    return left_out(names, "in data/, but not in meta/episodes", warning=True)


def _tables(own: Mapping[str, File]) -> dict[str, File]:
    return {
        path: f for path, f in own.items() if path.startswith("data/") and f.suffix == ".parquet"
    }


def _homes(own: Mapping[str, File]) -> dict[int, list[str]]:
    """The tables that have rows of each episode. LeRobot 0.4's converter lists some wrongly."""
    homes = defaultdict(list)
    for path, file in _tables(own).items():
        # Damage is reported with the episodes that it costs.
        with suppress(BadReplayError), open_parquet(file, "lerobot") as table:
            for number in set(whole_column(table, "episode_index").tolist()):
                homes[number].append(path)
    return homes


def _is_unsupported(feature: Mapping[str, Any]) -> bool:
    details = feature.get("info") or feature.get("video_info") or {}
    is_depth = details.get("video.is_depth_map") or details.get("is_depth_map")
    return feature["dtype"] == "language" or (feature["dtype"] == "video" and bool(is_depth))


def _runs(entries: Sequence[Entry], dataset: DataSet) -> Iterator[list[Entry]]:
    most = min(_STEPS_PER_TASK, _VALUES_PER_TASK // max(1, dataset.step_values + dataset.pixels))
    for _, group in itertools.groupby(entries, key=lambda entry: entry.table):
        some = list(group)
        # A task may decode its table from the start, which only video makes a small share.
        share = 0 if some[0].videos else sum(entry.length for entry in some) // _TASKS_PER_TABLE
        run, steps = [], 0
        for entry in some:
            run.append(entry)
            if (steps := steps + entry.length) >= max(most, share):
                yield run
                run, steps = [], 0
        if run:
            yield run


def _records(own: Mapping[str, File], pattern: str) -> Iterator[dict[str, Any]]:
    for path, file in own.items():
        if not re.fullmatch(pattern, path):
            continue
        if file.suffix == ".parquet":
            with open_parquet(file, "lerobot") as table:
                columns = [n for n in table.schema_arrow.names if not n.startswith("stats/")]
                yield from table.read(columns, use_threads=False).to_pylist()
            continue
        for number, line in numbered_lines(file):
            with blaming(file, f", line {number}"):
                record = parse_line(line)
            yield record


def _task_texts(own: Mapping[str, File]) -> tuple[str, ...]:
    rows = _records(own, r"meta/tasks\.(jsonl|parquet)")
    texts = {row["task_index"]: row.get("task", row.get("__index_level_0__")) for row in rows}
    if texts.keys() != set(range(len(texts))):
        raise MalformedError("the tasks in meta/tasks are not numbered from 0 with no gap")
    return tuple(str(texts[number]) for number in range(len(texts)))


def _path(file: File, info: Mapping[str, Any], row: Mapping[str, Any], camera: str | None) -> str:
    """Where an episode's table, or one camera's video, should be."""
    template = info["video_path" if camera else "data_path"]
    section = f"videos/{camera}" if camera else "data"
    chunk = row["episode_index"] // info.get("chunks_size", 1000)
    values = {
        "episode_index": row["episode_index"],
        "episode_chunk": chunk,
        "video_key": camera,
        "chunk_index": row.get(f"{section}/chunk_index", chunk),  # some v2 writers spell it so
        "file_index": row.get(f"{section}/file_index"),
    }
    for _, name, spec, conversion in string.Formatter().parse(template):
        plain = name in values and not conversion and re.fullmatch(r"(0?\d?d)?", spec or "")
        if name is not None and not plain:
            raise bad(file, f"the path {template!r} has an unknown placeholder", "Correct it")
        if name is not None and values[name] is None:
            raise bad(file, f"the path {template!r} needs {name}, which meta/ lacks", "Correct it")
    path: str = template.format(**values)
    if not is_inside(path):
        raise bad(file, f"the path {path!r} leads outside the data set's folder", "Correct it")
    return path


FORMAT = Format("lerobot", find)
