"""The `lerobot` format: robot datasets in LeRobot's layout, versions 2 and 3.

A dataset is a folder. `meta/info.json` describes its features (columns and cameras), and gives
templates for the paths of its other files. `meta/episodes` lists the episodes, and `meta/tasks`
holds the language instructions. Steps are rows of Parquet tables under `data/`, and most cameras
are MP4 videos. In version 2 each episode has its own files, and in version 3 episodes share them.

This module checks that each episode's files are present, and divides the episodes into tasks
(units of work for one worker). `features.py` and `listing.py` read `meta/`, `episodes.py` reads the
steps, and `frames.py` matches video frames with rows. There are no final observations.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from replaytool.errors import BadReplayError
from replaytool.sources.base import Format, Found, Note, Options, Task, or_broken
from replaytool.sources.errors import bad, expecting
from replaytool.sources.files import File, files_under
from replaytool.sources.formats.lerobot import depth, listing, scores
from replaytool.sources.formats.lerobot.episodes import read
from replaytool.sources.formats.lerobot.features import SUBTASK_FIELD, Dataset, read_dataset
from replaytool.sources.formats.lerobot.frames import Span
from replaytool.sources.formats.lerobot.listing import Clip, EpisodeEntry, Listing
from replaytool.sources.formats.lerobot.tables import matching
from replaytool.sources.naming import left_out
from replaytool.wording import counted, list_some, short_repr

# A dataset with this storage format is a link to a store, which the file `LINK` describes.
LINK_FORMAT = "replaytool"
LINK = "meta/replaytool.json"
_STEPS_PER_TASK = 5000
_VALUES_PER_TASK = 256 << 20
_TASKS_PER_TABLE = 8
# The files that are read elsewhere, and those that only summarise the data or describe it in prose.
_ACCOUNTED_FOR = "|".join(
    [
        *(listing.PATTERN, listing.DATA_PATTERN, scores.PATTERN),
        r"meta/(info|modality)\.json|meta/(sub)?tasks\.(jsonl|parquet)",
        r"meta/[^/]*stats[^/]*\.jsonl?|(?i:README|LICEN[CS]E)[^/]*",
    ]
)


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
        _check_settings(info_file, info, by_path)
        listed = Listing(info_file, info, by_path)
        total_episodes = int(info.get("total_episodes", 0))
        lengths = {int(row["episode_index"]): row["length"] for row in listed.rows}
        all_scores, score_notes = scores.find_scores(by_path, lengths)
        dataset, description, notes = read_dataset(info, by_path, all_scores, options)
        clips = {key: listed.clips(key, dataset.fps) for key in dataset.keys_of("video")}
        found = _find_episodes(info_file, listed, clips, by_path, options)
        notes += [*score_notes, *_note_unread(listed, clips, dataset, by_path)]
    yield from notes
    for key, score in dataset.scores.items():
        yield from score.notes(dataset.names[key], {e.number: e.length for e in found.entries})
    advice = "The store has the right rows, but correct meta/episodes if other programs read it"
    yield Note.counted(
        "lerobot-wrong-data-file",
        found.num_moved,
        f"episode was found in a different data file from the one in meta/episodes. {advice}",
        f"episodes were found in different data files from those in meta/episodes. {advice}",
        warning=True,
    )
    if len(listed.rows) < total_episodes:
        cause = (
            f"the file states {counted(total_episodes, 'episode')}, but meta/episodes lists "
            f"only {len(listed.rows):,}"
        )
        remedy = "Download the rest of meta/episodes, or correct 'total_episodes'"
        yield Task.broken([info_file], bad(info_file, cause, remedy))
    if found.missing:
        num_others = len(found.entries) + len(found.broken)
        yield Task.broken([info_file], _partial_download(info_file, found.missing, num_others))
    yield from found.broken
    score_files = [score.file for score in dataset.scores.values()]
    for group in _group_into_tasks(found.entries, dataset):
        files = []
        for entry in group:
            files += [entry.table, *(span.file for span in entry.videos.values())]
        files = list(dict.fromkeys([*files, *score_files, info_file]))
        ids = [entry.id for entry in group]
        steps = sum(entry.length for entry in group)
        read_group = partial(read, dataset, group)
        yield Task(ids[0], files, read_group, ids, steps, dataset.fps, description=description)


def _check_settings(info_file: File, info: Mapping[str, Any], by_path: Mapping[str, File]) -> None:
    """Refuse a dataset whose version, storage format or frame rate cannot be used."""
    version = info["codebase_version"]
    storage = info.get("storage_format") or "lerobot"
    if not version.startswith(("v2.", "v3.")):
        cause = f"the dataset is LeRobot {short_repr(version)}, but only v2 and v3 can be read"
        raise bad(info_file, cause, "Use LeRobot to convert it to v2 or v3")
    if storage == LINK_FORMAT:
        store = short_repr(by_path[LINK].read_json()["store_paths"][-1], 400)
        cause = f"the dataset has no steps of its own, because it is a link to the store {store}"
        raise bad(info_file, cause, "Convert that store instead, or open it as it is")
    if storage not in ("lerobot", "parquet"):
        cause = f"the dataset is stored as {short_repr(storage)}, but only Parquet can be read"
        remedy = "Convert the dataset that it was made from, or a copy with Parquet tables"
        raise bad(info_file, cause, remedy)
    if not 0 < (fps := float(info["fps"])) < math.inf:
        raise bad(info_file, f"'fps' is {fps}", "Set it to the recording's frames per second")


@dataclass
class _Episodes:
    """The wanted episodes of a dataset, by whether they can be read."""

    entries: list[EpisodeEntry] = field(default_factory=list)
    missing: list[list[str]] = field(default_factory=list)  # the paths that each other one lacks
    broken: list[Task] = field(default_factory=list)  # those that meta/episodes lists wrongly
    num_moved: int = 0  # how many are in a different table from the one listed


def _find_episodes(
    info_file: File,
    listed: Listing,
    clips: Mapping[str, Mapping[int, Clip]],
    by_path: Mapping[str, File],
    options: Options,
) -> _Episodes:
    """Find the files of each wanted episode. `clips` has each camera's clips, by episode."""
    found = _Episodes()
    for row in listed.rows:
        number = int(row["episode_index"])
        episode = f"{info_file.location.parents[1].name}/episode_{number}"
        if not options.wants(episode):
            continue
        where = f"{info_file}, episode {number}"
        table_path = listed.path(row)
        actual_paths = listed.tables.get(number, [])
        if len(actual_paths) == 1 and actual_paths != [table_path]:
            found.num_moved += table_path is not None
            table_path = actual_paths[0]
        try:
            if table_path is None:
                cause = "meta/episodes does not say which data file holds the episode"
                raise bad(where, cause, "Fill in its 'data/chunk_index' and 'data/file_index'")
            own = {key: _usable_clip(where, key, clips[key].get(number), options) for key in clips}
        except BadReplayError as error:
            found.broken.append(Task.broken([info_file], error, episode))
            continue
        paths = (table_path, *(clip.path for clip in own.values()))
        if absent := [path for path in paths if path not in by_path]:
            found.missing.append(absent)
            continue
        videos = {key: Span(by_path[clip.path], clip.start, clip.stop) for key, clip in own.items()}
        table, metadata = by_path[table_path], listed.metadata(row)
        found.entries.append(EpisodeEntry(episode, number, row["length"], table, videos, metadata))
    return found


def _usable_clip(where: str, camera: str, clip: Clip | None, options: Options) -> Clip:
    """Return an episode's clip, unless meta/episodes gives it none, or not one of its own."""
    remedy = "Correct meta/episodes, or leave out this camera with --fields"
    if clip is None:
        cause = f"meta/episodes gives no video file or no start time for {short_repr(camera)}"
        raise bad(where, cause, remedy)
    if clip.shared_with is not None and options.switch("shared_frames") != "keep":
        cause = (
            f"meta/episodes gives this episode and episode {clip.shared_with} the same frames of "
            f"{short_repr(clip.path)}, as some versions of LeRobot's merge did by mistake"
        )
        raise bad(where, cause, f"{remedy}. If it is intended, pass --option shared_frames=keep")
    return clip


def _partial_download(
    info_file: File, missing: Sequence[Sequence[str]], num_others: int
) -> BadReplayError:
    """Return the error for missing files. `missing` has the paths that each episode lacks."""
    paths = list(dict.fromkeys(itertools.chain.from_iterable(missing)))
    cause = (
        f"the dataset is incomplete: {len(missing):,} of "
        f"{counted(len(missing) + num_others, 'episode')} cannot be read without "
        f"{list_some([f'{path:.200}' for path in paths])}"
    )
    remedy = "Finish the download"
    if any(all(not path.endswith(".parquet") for path in lacking) for lacking in missing):
        remedy += ", or use --fields to leave out the cameras whose videos are missing"
    return bad(info_file, cause, remedy)


def _note_unread(
    listed: Listing,
    clips: Mapping[str, Mapping[int, Clip]],
    dataset: Dataset,
    by_path: Mapping[str, File],
) -> Iterator[Note]:
    """Warn about the episodes and files that meta/ does not list."""
    if listed.tables:
        numbers = listed.tables.keys() - {row["episode_index"] for row in listed.rows}
        names = [f"episode_{number}" for number in numbers]
    else:
        tables = matching(by_path, listing.DATA_PATTERN)
        names = list(tables.keys() - {listed.path(row) for row in listed.rows})
    yield from left_out(
        names,
        "only the episodes that meta/episodes lists are read. Check that meta/ is complete",
        warning=True,
    )
    unread = by_path.keys() - matching(by_path, _ACCOUNTED_FOR).keys()
    unread -= {clip.path for by_episode in clips.values() for clip in by_episode.values()}
    if unread:
        unread -= {listed.path(row) for row in listed.rows}
    # Cameras that were not chosen are no surprise, and nor are the datasets inside this one.
    cameras = {key for key, each in dataset.features.items() if each.get("dtype") == "video"}
    unchosen = cameras - clips.keys()
    inner = tuple(
        p.removesuffix("meta/info.json") for p in matching(by_path, r".+/meta/info\.json")
    )
    yield from left_out(
        (p for p in unread if not p.startswith(inner) and unchosen.isdisjoint(p.split("/"))),
        "only the tables and videos of the listed episodes and features are read. Keep the source "
        "if you need its other files",
        warning=True,
    )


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


FORMAT = Format(
    "lerobot",
    find,
    options={
        "depth_unit": depth.UNITS,
        "annotations": ("text", "numbers"),
        "shared_frames": ("refuse", "keep"),
    },
    # These are added after recording, so datasets of one robot often differ in having them.
    optional=(scores.GROUP, SUBTASK_FIELD),
)
