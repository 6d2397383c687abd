"""MineRL 2019 to 2021: a folder for each stream, with a video, an npz file and metadata."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from replaytool.sources.base import (
    Description,
    End,
    Event,
    Format,
    Found,
    Note,
    Options,
    Steps,
    Task,
    or_broken,
)
from replaytool.sources.decoders.npy import open_npz
from replaytool.sources.decoders.rows import length_of, lengths_text, rows_per_block
from replaytool.sources.errors import REFETCH, bad, blaming
from replaytool.sources.files import File
from replaytool.sources.formats.minerl import keys

FPS = 20.0
POV = "observation/pov"
BLACKLISTED = "tempting_capers_shapeshifter-14"
_BLOCK_FRAMES = 64
_NAMES = ("recording.mp4", "rendered.npz", "metadata.json")
_STREAM = re.compile(r"v(\d+)_.*_\d+-\d+")
_ENVIRONMENT = re.compile(r"MineRL\w+-v\d+")


@dataclass(frozen=True)
class Stream:
    id: str
    environment: str
    video: File
    arrays: File
    metadata: File


def find(files: Sequence[File], options: Options) -> Found:
    folders: dict[PurePosixPath, dict[str, File]] = defaultdict(dict)
    for file in files:
        if (name := file.location.name.lower()) in _NAMES:
            folders[file.folder][name] = file
    # Other things have these names too, so one such file makes a stream only in the right place.
    certain = {
        folder
        for folder, found in folders.items()
        if len(found) > 1 or "rendered.npz" in found or _STREAM.fullmatch(folder.name)
    }
    parents = {folder.parent for folder in certain}
    streams = {
        folder: found
        for folder, found in folders.items()
        if folder in certain
        or ("recording.mp4" in found and (options.format or folder.parent in parents))
    }
    # MineRL's downloader leaves its archives beside what it unpacked from them.
    unpacked = any(not file.member for found in streams.values() for file in found.values())
    by_id: dict[str, list[dict[str, File]]] = defaultdict(list)
    for folder, found in streams.items():
        yield from found.values()
        first = next(iter(found.values()))
        if unpacked and first.member and "download" in first.name.split("/"):
            yield Note("Streams passed over in the downloader's archives, beside unpacked ones", 1)
        else:
            by_id[f"{_environment(folder)}/{folder.name}"].append(found)
    for episode, copies in sorted(by_id.items()):
        if not options.wants(episode):
            continue
        if BLACKLISTED in episode:
            yield Note(
                f"Skipped {episode}: MineRL blacklists it for lost key presses", warning=True
            )
            continue
        for found in copies:
            yield from or_broken(_task(episode, found, options), list(found.values()), episode)


def _environment(folder: PurePosixPath) -> str:
    for parent in folder.parents[:2]:
        if match := _ENVIRONMENT.search(parent.name):
            return match[0]
    return folder.parent.name


def _task(episode: str, found: dict[str, File], options: Options) -> Found:
    for name in _NAMES:
        if name not in found:
            other = next(iter(found.values()))
            missing = str(other)[: -len(other.location.name)] + name
            raise bad(missing, "missing", "Download the stream again, and give its whole folder")
    stream = Stream(episode, episode.rpartition("/")[0], *(found[name] for name in _NAMES))
    metadata = _metadata(stream.metadata)
    with open_npz(stream.arrays) as arrays:
        if "reward" not in arrays:
            raise bad(stream.arrays, "has no 'reward', so it is not a MineRL episode")
        length = length_of(arrays["reward"])
        names = {POV, *keys.field_names({key: rows.shape for key, rows in arrays.items()})}
    yield Task(
        episode,
        list(found.values()),
        partial(read, stream, metadata, options),
        episodes=[episode],
        steps=length,
        fps=FPS,
        environment=stream.environment,
        field_names=frozenset(filter(options.needs, names)),
        description=Description({"environment": stream.environment} if stream.environment else {}),
    )


def _metadata(file: File) -> dict[str, Any]:
    with blaming(file):
        metadata = file.read_json()
    if not isinstance(metadata, dict):
        raise bad(file, "holds no JSON object")
    for key in ("duration_steps", "true_video_frame_count"):
        if type(metadata.get(key, 0)) is not int:
            raise bad(file, f"{key} is {metadata[key]!r}, not a whole number")
    return metadata


def read(stream: Stream, metadata: dict[str, Any], options: Options) -> Iterator[Event]:
    with open_npz(stream.arrays) as arrays:
        raw = {key: rows.load() for key, rows in arrays.items()}
        length = length_of(arrays["reward"])
        rows = {key: length + key.startswith(("observation", "monitor")) for key in raw}
        if not length or any(length_of(values) != rows[key] for key, values in raw.items()):
            cause = f"needs T rewards and actions and T+1 observations, but {lengths_text(raw)}"
            raise bad(stream.arrays, cause)
        version = _data_version(stream, raw)
        fields = keys.fields(raw)
    final = {name: rows[length:] for name, rows in fields.items() if name.startswith("observation")}
    if options.needs(POV):
        for event in _with_frames(stream, metadata, fields, length):
            if isinstance(event, Steps):
                # MineRL repeats the last frame: the one that follows is often a teleport shot.
                final[POV] = np.asarray(event.fields[POV])[-1:]
            yield event
    else:
        yield Steps(stream.id, {name: rows[:length] for name, rows in fields.items()})
    success = keys.success(metadata, stream.environment, version, np.asarray(raw["reward"]))
    details = {"success": success, "environment": stream.environment, "data_version": version}
    # Only success says how an episode ended: death and time-out look alike.
    yield End(stream.id, terminated=success, final=final or None, metadata=metadata | details)


def _with_frames(
    stream: Stream, metadata: dict[str, Any], fields: keys.Fields, length: int
) -> Iterator[Event]:
    from replaytool.sources.decoders.video import count_frames, open_video

    total = count_frames(stream.video)
    stated = metadata.get("true_video_frame_count", total)
    if total <= length:
        raise bad(stream.video, f"has {total} frames, and {length} steps need {length + 1}")
    if total < stated:
        cause = f"has {total} frames where metadata.json states {stated}, so its end may be lost"
        raise bad(stream.video, cause, REFETCH)
    if total > stated:
        yield Note("Videos with more frames than their metadata states", 1, warning=True)
    lead_in = total - length - 1
    with open_video(stream.video) as video:
        video.skip(lead_in)
        step = min(_BLOCK_FRAMES, rows_per_block(math.prod(video.shape)))
        for start in range(0, length, step):
            stop = min(start + step, length)
            block = {name: rows[start:stop] for name, rows in fields.items()}
            yield Steps(stream.id, {POV: video.read(stop - start), **block})
        video.skip(1)
        video.expect_end()
        yield from video.notes()
    yield Note("Frames dropped from the start of videos, which align at the end", lead_in)


def _data_version(stream: Stream, raw: dict[str, Any]) -> int:
    """Keys tell version 1 from the rest and, where they nest deeply, 3 from 4."""
    if not any("$" in key for key in raw):
        return 1
    if any("compassAngle" in key or "equipped_items." in key for key in raw):
        return 3
    if any(key.startswith(("observation$compass$", "observation$equipped_items$")) for key in raw):
        return 4
    return 4 if stream.id.rpartition("/")[2].startswith("v4_") else 3


FORMAT = Format(
    "minerl", find, fallback=lambda files: any(f.location.name == "recording.mp4" for f in files)
)
