"""LeRobot v2 and v3: Parquet tables and videos, laid out as `meta/info.json` says."""

import json
import re
import string
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from replaytool.layout.names import is_inside
from replaytool.sources.base import Found, Note, Options, Task, bad, explained
from replaytool.sources.decoders.arrow import open_parquet
from replaytool.sources.decoders.lines import numbered_lines
from replaytool.sources.files import File, files_under
from replaytool.sources.lerobot.episodes import DataSet, Entry, field_names, read
from replaytool.units import some_of

_STEPS_PER_TASK = 5000
_PLACEHOLDERS = {"episode_chunk", "episode_index", "video_key", "chunk_index", "file_index"}


def find(files: Sequence[File], options: Options) -> Found:
    for info in files:
        if info.location.parts[-2:] != ("meta", "info.json"):
            continue
        own = files_under(info.location.parents[1], files)
        yield from own.values()
        try:
            yield from _tasks(info, own, options)
        except Exception as error:
            yield Task.broken([info], error)


def _tasks(file: File, own: Mapping[str, File], options: Options) -> Found:
    info = file.read_json()
    version, storage = info["codebase_version"], info.get("storage_format") or "lerobot"
    if not version.startswith(("v2.", "v3.")) or storage not in ("lerobot", "parquet"):
        cause = f"is LeRobot {version} stored as {storage!r}; only v2 and v3 with Parquet are read"
        raise bad(file, cause, "Export it with LeRobot as v3")
    features = info["features"]
    named = field_names(features)
    chosen = options.choose(named.values())
    names = {key: name for key, name in named.items() if name in chosen}
    for key in [key for key in names if _is_unsupported(features[key])]:
        del names[key]
        yield Note(f"Left out {key!r}: depth video and annotations are not read", warning=True)
    cameras = [key for key in names if features[key]["dtype"] == "video"]
    dataset = DataSet(features, names, _task_texts(own), float(info["fps"]))
    rows = list(_records(own, r"meta/episodes\.jsonl|meta/episodes/.*\.parquet"))
    if len(rows) < info["total_episodes"]:
        cause = f"states {info['total_episodes']} episodes, and meta/episodes lists {len(rows)}"
        yield Task.broken([file], bad(file, cause, "Finish the download"))
    prefix, missing, entries, incomplete = file.location.parents[1].name, [], [], 0
    for row in sorted(rows, key=lambda row: row["episode_index"]):
        episode = f"{prefix}/episode_{row['episode_index']}"
        if not options.wants(episode):
            continue
        paths = {key: _path(file, info, row, key) for key in [None, *cameras]}
        if absent := [path for path in paths.values() if path not in own]:
            missing += absent
            incomplete += 1
            continue
        starts = {key: row.get(f"videos/{key}/from_timestamp", 0) for key in cameras}
        videos = {key: (own[paths[key]], round(starts[key] * dataset.fps)) for key in cameras}
        metadata = {"tasks": row.get("tasks"), "robot_type": info.get("robot_type")}
        entries.append(
            Entry(episode, row["episode_index"], row["length"], own[paths[None]], videos, metadata)
        )
    if missing:
        cause = (
            f"a partial download: {incomplete} of {incomplete + len(entries)} episodes lack files, "
            f"namely {some_of(list(dict.fromkeys(missing)))}"
        )
        yield Task.broken(
            [file], bad(file, cause, "Finish the download, or drop cameras with --fields")
        )
    for some in _runs(entries):
        used = [f for e in some for f in (e.table, *(video for video, _ in e.videos.values()))]
        ids, steps = [entry.id for entry in some], sum(entry.length for entry in some)
        read_some = partial(read, dataset, some)
        yield Task(ids[0], list(dict.fromkeys([*used, file])), read_some, ids, steps, dataset.fps)


def _is_unsupported(feature: Mapping[str, Any]) -> bool:
    details = feature.get("info") or feature.get("video_info") or {}
    is_depth = details.get("video.is_depth_map") or details.get("is_depth_map")
    return feature["dtype"] == "language" or (feature["dtype"] == "video" and bool(is_depth))


def _runs(entries: Sequence[Entry]) -> Iterator[list[Entry]]:
    run: list[Entry] = []
    for entry in entries:
        if run and (entry.table != run[0].table or sum(e.length for e in run) >= _STEPS_PER_TASK):
            yield run
            run = []
        run.append(entry)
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
            try:
                yield json.loads(line)
            except ValueError as error:
                raise explained(file, error, f", line {number}") from error


def _task_texts(own: Mapping[str, File]) -> tuple[str, ...]:
    rows = _records(own, r"meta/tasks\.(jsonl|parquet)")
    texts = {row["task_index"]: row.get("task", row.get("__index_level_0__")) for row in rows}
    return tuple(str(texts[number]) for number in range(len(texts)))


def _path(file: File, info: Mapping[str, Any], row: Mapping[str, Any], camera: str | None) -> str:
    """Where an episode's table, or one camera's video, should be."""
    template = info["video_path" if camera else "data_path"]
    section = f"videos/{camera}" if camera else "data"
    for _, name, spec, conversion in string.Formatter().parse(template):
        plain = name in _PLACEHOLDERS and not conversion and re.fullmatch(r"(0?\d?d)?", spec or "")
        if name is not None and not plain:
            raise bad(file, f"the path {template!r} has an unknown placeholder", "Correct it")
    path: str = template.format(
        episode_index=row["episode_index"],
        episode_chunk=row["episode_index"] // info.get("chunks_size", 1000),
        video_key=camera,
        chunk_index=row.get(f"{section}/chunk_index"),
        file_index=row.get(f"{section}/file_index"),
    )
    if not is_inside(path):
        raise bad(file, f"the path {path!r} leads outside the data set's folder", "Correct it")
    return path
