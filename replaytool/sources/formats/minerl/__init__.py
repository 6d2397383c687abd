"""The source format for MineRL's datasets of human Minecraft play, from 2019 to 2021.

MineRL calls one recorded episode a stream, and keeps each in a folder `<environment>/<stream>/`
that has three files:

- `rendered.npz` has T actions and rewards, and T + 1 rows of each observation except the image.
- `recording.mp4` has the images, which MineRL calls `pov`. It starts some frames before the
  episode does, so it is aligned with the arrays at its end.
- `metadata.json` says whether the player succeeded, and how many frames the video has.

Each stream becomes one episode, with the id `<environment>/<stream>`. The `keys` module gives the
arrays the same field names in every version of the data. The format registry uses `FORMAT`.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from replaytool.fields import Array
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
from replaytool.sources.decoders.rows import length_of, rows_per_block
from replaytool.sources.errors import REFETCH, bad, blaming
from replaytool.sources.files import File
from replaytool.sources.formats.minerl import keys
from replaytool.wording import counted, short_repr

FPS = 20.0
POV = "observation/pov"
BLACKLISTED = "tempting_capers_shapeshifter-14"
_BLOCK_FRAMES = 64
_FILE_NAMES = ("recording.mp4", "rendered.npz", "metadata.json")
_STREAM_NAME = re.compile(r"v(\d+)_.*_\d+-\d+")
_ENVIRONMENT_NAME = re.compile(r"MineRL\w+-v\d+")


@dataclass(frozen=True)
class Stream:
    """One recorded episode: its id, its environment and its three files."""

    id: str
    environment: str
    video: File
    arrays: File
    metadata: File


def find(files: Sequence[File], options: Options) -> Found:
    """Yield a task for each selected stream, and the files of every stream, to claim them."""
    streams = _stream_folders(files, options)
    # MineRL's downloader leaves its archives beside what it unpacked from them.
    has_unpacked_streams = any(
        not file.member for by_name in streams.values() for file in by_name.values()
    )
    copies_by_id: dict[str, list[dict[str, File]]] = defaultdict(list)
    for folder, by_name in streams.items():
        yield from by_name.values()
        first = next(iter(by_name.values()))
        if has_unpacked_streams and first.member and "download" in first.name.split("/"):
            yield Note.counted(
                "minerl-archived-copies",
                1,
                "episode in an archive under download/ was skipped, because MineRL has "
                "normally unpacked that archive already. If it has not, convert the archive itself",
                "episodes in archives under download/ were skipped, because MineRL has "
                "normally unpacked those archives already. If it has not, convert each archive "
                "itself",
            )
        else:
            copies_by_id[f"{_environment(folder)}/{folder.name}"].append(by_name)
    for episode, copies in sorted(copies_by_id.items()):
        if not options.wants(episode):
            continue
        if BLACKLISTED in episode:
            yield Note(
                f"{episode} was skipped, because its recording lost key presses. MineRL's own "
                "loader skips it too, so there is nothing to fix",
                warning=True,
                code="minerl-blacklisted",
            )
            continue
        for by_name in copies:
            yield from or_broken(_task(episode, by_name, options), list(by_name.values()), episode)


def _stream_folders(
    files: Sequence[File], options: Options
) -> dict[PurePosixPath, dict[str, File]]:
    """Return the folders that hold a stream, each with its files by lower-case name."""
    folders: dict[PurePosixPath, dict[str, File]] = defaultdict(dict)
    for file in files:
        name = file.location.name.lower()
        if name in _FILE_NAMES:
            folders[file.folder][name] = file
    # Other programs use these file names too. So a lone video counts as a stream only if its
    # folder is named like one or is beside one, or if the user named this format.
    certain = {
        folder
        for folder, by_name in folders.items()
        if len(by_name) > 1 or "rendered.npz" in by_name or _STREAM_NAME.fullmatch(folder.name)
    }
    parents = {folder.parent for folder in certain}
    return {
        folder: by_name
        for folder, by_name in folders.items()
        if folder in certain
        or ("recording.mp4" in by_name and (options.format or folder.parent in parents))
    }


def _environment(folder: PurePosixPath) -> str:
    """Return the name of a stream's environment, taken from the folders above it."""
    for parent in folder.parents[:2]:
        if match := _ENVIRONMENT_NAME.search(parent.name):
            return match[0]
    return folder.parent.name


def _task(episode: str, by_name: dict[str, File], options: Options) -> Found:
    """Yield the task that reads one stream, after checking all but its video."""
    for name in _FILE_NAMES:
        if name not in by_name:
            sibling = next(iter(by_name.values()))
            missing = str(sibling)[: -len(sibling.location.name)] + name
            raise bad(
                missing,
                "this file is missing from the source, and a MineRL episode needs it",
                "If you passed a single file, pass its folder instead. Otherwise, download the "
                "episode's folder again",
            )
    environment = episode.rpartition("/")[0]
    stream = Stream(episode, environment, *(by_name[name] for name in _FILE_NAMES))
    metadata = _read_metadata(stream.metadata)
    with open_npz(stream.arrays) as arrays:
        if "reward" not in arrays:
            raise bad(
                stream.arrays,
                "the file has no 'reward' array, which every MineRL episode has",
                "If this is not MineRL data, name its format with --format",
            )
        length = length_of(arrays["reward"])
        names = {POV, *keys.field_names({key: rows.shape for key, rows in arrays.items()})}
    yield Task(
        episode,
        list(by_name.values()),
        partial(read, stream, metadata, options),
        episodes=[episode],
        steps=length,
        fps=FPS,
        environment=environment,
        field_names=frozenset(filter(options.needs, names)),
        description=Description({"environment": environment} if environment else {}),
    )


def _read_metadata(file: File) -> dict[str, Any]:
    """Return the contents of a stream's `metadata.json`, whose counts must be integers."""
    with blaming(file):
        metadata = file.read_json()
    if not isinstance(metadata, dict):
        raise bad(file, "the file does not hold a JSON object", "Restore MineRL's original file")
    for key in ("duration_steps", "true_video_frame_count"):
        if type(metadata.get(key, 0)) is not int:
            cause = f"{key!r} must be an integer, but it is {short_repr(metadata[key])}"
            raise bad(file, cause, "Correct that value, or remove it")
    return metadata


def read(stream: Stream, metadata: dict[str, Any], options: Options) -> Iterator[Event]:
    """Yield the events of one stream. Its video is opened only if the images are selected."""
    with open_npz(stream.arrays) as stored:
        arrays = {key: rows.load() for key, rows in stored.items()}
        length = length_of(stored["reward"])
        _check_lengths(stream.arrays, arrays, length)
        version = _data_version(stream, arrays)
        fields = keys.fields(arrays)
    final = {name: rows[length:] for name, rows in fields.items() if name.startswith("observation")}
    if options.needs(POV):
        for event in _steps_with_frames(stream, metadata, fields, length):
            if isinstance(event, Steps):
                # MineRL's loader repeats the last step's frame as the final observation, because
                # the frame after it often shows the player already teleported away.
                final[POV] = np.asarray(event.fields[POV])[-1:]
            yield event
    else:
        yield Steps(stream.id, {name: rows[:length] for name, rows in fields.items()})
    success = keys.success(metadata, stream.environment, version, np.asarray(arrays["reward"]))
    details = {"success": success, "environment": stream.environment, "data_version": version}
    # Success is the only ending that the data records: a death and a time-out look alike.
    yield End(stream.id, terminated=success, final=final or None, metadata=metadata | details)


def _check_lengths(file: File, arrays: dict[str, Array], length: int) -> None:
    """Raise unless every array has a row for each step, and observations have one more."""
    if not length:
        raise bad(file, "the 'reward' array has no rows, so the episode has no steps")
    for key, values in arrays.items():
        expected = length + 1 if key.startswith(("observation", "monitor")) else length
        if length_of(values) != expected:
            raise bad(
                file,
                f"{short_repr(key)} has {counted(length_of(values), 'row')}, but it should have "
                f"{expected:,} in an episode with {counted(length, 'reward')}",
            )


def _steps_with_frames(
    stream: Stream, metadata: dict[str, Any], fields: keys.Fields, length: int
) -> Iterator[Event]:
    """Yield the steps with their images, which are the last frames of the video."""
    from replaytool.sources.decoders.video import count_frames, open_video

    total = count_frames(stream.video)
    stated = metadata.get("true_video_frame_count", total)
    if total <= length:
        cause = (
            f"the video has {counted(total, 'frame')}, but an episode of "
            f"{counted(length, 'step')} needs at least {length + 1:,}"
        )
        raise bad(stream.video, cause, "Check that it belongs with the rendered.npz beside it")
    if total < stated:
        cause = (
            f"the video has {counted(total, 'frame')}, but metadata.json states {stated:,}, so its "
            "end may be missing"
        )
        raise bad(stream.video, cause, REFETCH)
    if total > stated:
        yield Note.counted(
            "minerl-extra-frames",
            1,
            "video has more frames than its metadata.json states. The extra frames were assumed "
            "to come before the episode, so check that its images match its actions",
            "videos have more frames than their metadata.json states. The extra frames were "
            "assumed to come before the episodes, so check that their images match their actions",
            warning=True,
        )
    lead_in = total - length - 1
    with open_video(stream.video) as video:
        video.skip(lead_in)
        block_rows = min(_BLOCK_FRAMES, rows_per_block(math.prod(video.shape)))
        for start in range(0, length, block_rows):
            stop = min(start + block_rows, length)
            block = {name: rows[start:stop] for name, rows in fields.items()}
            yield Steps(stream.id, {POV: video.read(stop - start), **block})
        video.skip(1)
        video.expect_end()
        yield from video.notes()
    # This is a detail because no step is lost: these frames have no action or reward.
    yield Note.counted(
        "minerl-lead-in-frames",
        lead_in,
        "video frame from before an episode began was skipped, as in MineRL's own loader",
        "video frames from before the episodes began were skipped, as in MineRL's own loader",
    )


def _data_version(stream: Stream, arrays: dict[str, Array]) -> int:
    """Return the version of MineRL's data that a stream is in: 1, 3 or 4.

    Only version 1 has no `$` in its keys. Versions 3 and 4 differ only in deeply nested keys, so
    the stream's name decides if there are none.
    """
    if not any("$" in key for key in arrays):
        return 1
    if any("compassAngle" in key or "equipped_items." in key for key in arrays):
        return 3
    nested_prefixes = ("observation$compass$", "observation$equipped_items$")
    if any(key.startswith(nested_prefixes) for key in arrays):
        return 4
    return 4 if stream.id.rpartition("/")[2].startswith("v4_") else 3


def _has_recording(files: Sequence[File]) -> bool:
    return any(file.location.name == "recording.mp4" for file in files)


FORMAT = Format("minerl", find, fallback=_has_recording)
