"""Read the steps of LeRobot episodes: rows from a Parquet table, and frames from the videos.

LeRobot calls each column or camera a "feature". This module names the field that each feature
becomes, and holds `read`, which a worker runs for the episodes that `find` gave it.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from replaytool.fields import Array, Coded
from replaytool.schema import Values
from replaytool.sources.base import Bad, End, Event, Note, Steps, or_bad
from replaytool.sources.decoders import arrow, images
from replaytool.sources.decoders.rows import rows_per_block
from replaytool.sources.errors import MalformedError, blaming, expecting
from replaytool.sources.files import File
from replaytool.sources.formats.lerobot.frames import Span, frame_times
from replaytool.sources.naming import distinct, left_out
from replaytool.wording import counted, short_repr

if TYPE_CHECKING:
    from replaytool.sources.decoders.video import Video

_INDEX_COLUMNS = ("index", "frame_index", "episode_index")
_FIELD_NAMES = {
    "next.reward": "reward",
    "reward": "reward",
    "actions": "action",
    "state": "observation/state",
    "task_index": "info/task",
}
_LEAVE_OUT = "Leave it out by naming the other fields with --fields"


@dataclass(frozen=True)
class Dataset:
    """What all the episodes of a LeRobot dataset have in common."""

    features: Mapping[str, Any]  # as meta/info.json describes them
    names: Mapping[str, str]  # the field name of each feature that is to be read
    tasks: tuple[str, ...]  # the language instructions, by `task_index`
    fps: float
    table_values: int  # how many values one step has in the table
    video_values: int  # how many values one step has in the videos


@dataclass(frozen=True)
class EpisodeEntry:
    """One episode as meta/episodes lists it, with the files that hold its data."""

    id: str
    number: int
    length: int
    table: File
    videos: Mapping[str, Span]
    metadata: Mapping[str, Any]


def field_names(features: Mapping[str, Any]) -> tuple[Mapping[str, str], Sequence[Note]]:
    """Return the field name of each feature, and notes on those whose usual name was taken."""
    preferred = {}
    for key in sorted(features.keys() - _INDEX_COLUMNS):
        name = _FIELD_NAMES.get(key, key.replace(".", "/"))
        if name.split("/")[0] not in ("observation", "action", "reward", "info"):
            is_camera = features[key]["dtype"] in ("image", "video")
            name = f"observation/{name}" if is_camera else f"info/{name.removeprefix('next/')}"
        preferred[key] = name
    return distinct(preferred)


def read_number_column(table: Any, key: str) -> Array:
    """Return all of a Parquet column that has one number in each row."""
    if key not in table.schema_arrow.names:
        raise MalformedError(f"the table has no column {key!r}")
    column = table.read([key], use_threads=False).column(0).combine_chunks()
    values = next(iter(arrow.arrays(column, table.schema_arrow.field(key), key).values()))
    if values.dtype.kind not in "iuf" or values.size != len(column):
        raise MalformedError(f"the column {key!r} does not hold one number in each row")
    return values.reshape(-1)


def read(dataset: Dataset, entries: Sequence[EpisodeEntry]) -> Iterator[Event]:
    """Yield the events of episodes that share one table. A bad episode does not stop the others."""
    from replaytool.sources.decoders.video import open_video

    file = entries[0].table
    with arrow.open_parquet(file, "lerobot") as table, ExitStack() as stack:
        video_of = cache(lambda video: stack.enter_context(open_video(video)))
        episode_indices = read_number_column(table, "episode_index")
        frame_indices = read_number_column(table, "frame_index")
        timestamps = frame_indices / dataset.fps
        if entries[0].videos:
            with suppress(MalformedError):  # without timestamps, frames go with rows in order
                timestamps = read_number_column(table, "timestamp")
        unlisted = set(table.schema_arrow.names) - dataset.features.keys() - set(_INDEX_COLUMNS)
        yield from left_out(
            unlisted,
            "only columns listed in meta/info.json are read. To keep another, add it there",
            warning=True,
        )
        order = np.argsort(episode_indices, kind="stable")
        sorted_indices = episode_indices[order]
        cursor = _TableCursor(table)

        def episode_events(entry: EpisodeEntry) -> Iterator[Event]:
            first = sorted_indices.searchsorted(entry.number)
            stop = sorted_indices.searchsorted(entry.number, "right")
            rows = order[first:stop]
            if len(rows) != entry.length:
                raise MalformedError(
                    f"the table has {counted(len(rows), 'row')} for this episode, but "
                    f"meta/episodes gives its length as {entry.length:,}"
                )
            if not len(rows):
                raise MalformedError("the episode has no rows")
            if rows[-1] - rows[0] >= len(rows):
                raise MalformedError("the episode's rows are mixed with those of other episodes")
            if (frame_indices[rows] != np.arange(len(rows), dtype=np.int64)).any():
                raise MalformedError("the episode's 'frame_index' does not count up from 0")
            batches = cursor.batches(int(rows[0]), int(rows[-1]) + 1)
            yield from _read_episode(dataset, entry, batches, timestamps[rows], video_of)

        for entry in entries:
            for event in or_bad(episode_events(entry), file, f", episode {entry.number}", entry.id):
                if isinstance(event, Bad):
                    cursor = _TableCursor(table)  # the error may have ended the old one's iterator
                yield event


class _TableCursor:
    """A reader of row ranges of a Parquet table.

    If the ranges are asked for in increasing order, each row group is decoded only once.
    """

    def __init__(self, table: Any) -> None:
        self._table = table
        sizes = [table.metadata.row_group(n).num_rows for n in range(table.num_row_groups)]
        self._group_starts = np.cumsum([0, *sizes], dtype=np.int64)
        self._next_batches: Iterator[Any] = iter(())
        self._batch: Any = None
        self._start = self._stop = 0  # the rows of the table that `_batch` holds

    def batches(self, start: int, stop: int) -> Iterator[Any]:
        """Yield the rows from `start` to `stop`, as Arrow record batches."""
        group = int(self._group_starts.searchsorted(start, "right")) - 1
        if self._batch is None or start < self._start or self._group_starts[group] > self._stop:
            groups = list(range(group, len(self._group_starts) - 1))
            self._next_batches = arrow.record_batches(self._table, groups)
            self._start = self._stop = int(self._group_starts[group])
        while start < stop:
            while start >= self._stop:
                self._batch = next(self._next_batches, None)
                if self._batch is None:
                    raise MalformedError("the table has fewer rows than its Parquet footer states")
                self._start = self._stop
                self._stop += len(self._batch)
            piece = self._batch.slice(start - self._start, stop - start)
            start += len(piece)
            yield piece


def _read_episode(
    dataset: Dataset,
    entry: EpisodeEntry,
    batches: Iterator[Any],
    timestamps: Array,
    video_of: Callable[[File], "Video"],
) -> Iterator[Event]:
    """Yield the events of one episode, whose rows are in `batches`."""
    cameras = {}
    notes = []
    for key, span in entry.videos.items():
        video = video_of(span.file)
        with blaming(span.file, f", episode {entry.number}"):
            times, frame_notes = frame_times(video, span, timestamps, dataset.fps)
        cameras[key] = video, times
        notes += frame_notes
    frame_values = sum(math.prod(video.shape) for video, _ in cameras.values())
    block_rows = rows_per_block(dataset.table_values + frame_values)
    image_keys = [key for key in dataset.names if dataset.features[key]["dtype"] == "image"]
    other_keys = [key for key in dataset.names if key not in cameras and key not in image_keys]
    rows_read = 0
    for batch in batches:
        columns = {key: _column(dataset, batch, key) for key in other_keys}
        for start in range(0, len(batch), block_rows):
            rows = slice(start, min(start + block_rows, len(batch)))
            block = {key: values[rows] for key, values in columns.items()}
            # Images are decoded one block at a time, because a whole batch may not fit in memory.
            block |= {key: _column(dataset, batch[rows], key) for key in image_keys}
            for key, (video, times) in cameras.items():
                block[key] = video.read_at(times[rows_read:][rows])
            yield Steps(entry.id, {name: block[key] for key, name in dataset.names.items()})
        rows_read += len(batch)
    # LeRobot's recorders set next.done at a time limit too, so it is not enough by itself.
    done = _last_flag(batch, "next.done")
    success = _last_flag(batch, "next.success")
    yield End(entry.id, terminated=done and success, metadata=entry.metadata)
    if done and not success:
        reason = "'next.done' is set without 'next.success', as it also is at a time limit"
        yield Note.counted(
            "lerobot-done-without-success",
            1,
            f"episode was not marked as terminated, because {reason}",
            f"episodes were not marked as terminated, because {reason}",
        )
    yield from notes
    for video, _ in cameras.values():
        yield from video.notes()


def _last_flag(batch: Any, key: str) -> bool:
    """Return whether the batch has this column, and it is set in the last row."""
    return key in batch.schema.names and bool(np.any(batch.column(key)[-1].as_py()))


def _column(dataset: Dataset, batch: Any, key: str) -> Values:
    """Return one feature's values from a record batch, with embedded images decoded."""
    if key not in batch.schema.names:
        raise MalformedError(
            f"the table has no column {short_repr(key)}, although meta/info.json lists it",
            _LEAVE_OUT,
        )
    column = batch.column(key)
    feature = dataset.features[key]
    if feature["dtype"] == "image":
        with expecting("a column of embedded images"):
            files = [bytes(data) for data in column.field("bytes").to_pylist()]
        shape, dtype = images.layout_of(files[0], "lerobot")
        decode = partial(images.decode, extra="lerobot")
        return images.Images(key, (len(files), *shape), dtype, files.__getitem__, decode)[:]
    values = arrow.arrays(column, batch.schema.field(key), key).get(key)
    if values is None:
        raise MalformedError(f"the column {short_repr(key)} holds structs, not arrays", _LEAVE_OUT)
    if key == "task_index":
        _check_task_indices(values, len(dataset.tasks))
        return Coded(values.reshape(-1), dataset.tasks)
    if list(feature["shape"]) == [1] and values.size == len(batch):
        return values.reshape(-1)
    return values


def _check_task_indices(indices: Array, num_tasks: int) -> None:
    remedy = "Use the meta/tasks that belongs to this data, or leave out info/task with --fields"
    if indices.dtype.kind not in "iu":
        raise MalformedError(
            f"the column 'task_index' holds {indices.dtype} values, not integers",
            "Correct the column, or leave out info/task with --fields",
        )
    for index in (indices.min(), indices.max()):
        if not 0 <= index < num_tasks:
            raise MalformedError(f"the episode has task {index}, which meta/tasks lacks", remedy)
