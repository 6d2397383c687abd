"""Reading LeRobot episodes: rows from a table, and frames from each camera's video."""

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

if TYPE_CHECKING:
    from replaytool.sources.decoders.video import Video

_BOOKKEEPING = ("index", "frame_index", "episode_index")
_RENAMED = {
    **dict.fromkeys(("next.reward", "reward"), "reward"),
    "actions": "action",
    "state": "observation/state",
    "task_index": "info/task",
}


@dataclass(frozen=True)
class DataSet:
    features: Mapping[str, Any]
    names: Mapping[str, str]  # the field of each feature that is to be read
    tasks: tuple[str, ...]
    fps: float
    step_values: int  # in the table, as its features state
    pixels: int  # values in the videos


@dataclass(frozen=True)
class Entry:
    id: str
    number: int
    length: int
    table: File
    videos: Mapping[str, Span]
    metadata: Mapping[str, Any]


def field_names(features: Mapping[str, Any]) -> tuple[Mapping[str, str], Sequence[Note]]:
    wanted = {}
    for key in sorted(features.keys() - _BOOKKEEPING):
        name = _RENAMED.get(key, key.replace(".", "/"))
        if name.split("/")[0] not in ("observation", "action", "reward", "info"):
            seen = features[key]["dtype"] in ("image", "video")
            name = f"observation/{name}" if seen else f"info/{name.removeprefix('next/')}"
        wanted[key] = name
    return distinct(wanted)


def whole_column(table: Any, key: str) -> Array:
    if key not in table.schema_arrow.names:
        raise MalformedError(f"lacks the column {key!r}")
    column = table.read([key], use_threads=False).column(0).combine_chunks()
    values = next(iter(arrow.arrays(column, table.schema_arrow.field(key), key).values()))
    if values.dtype.kind not in "iuf" or values.size != len(column):
        raise MalformedError(f"{key!r} does not hold a number for each row")
    return values.reshape(-1)


def read(dataset: DataSet, entries: Sequence[Entry]) -> Iterator[Event]:
    from replaytool.sources.decoders.video import open_video

    file = entries[0].table
    with arrow.open_parquet(file, "lerobot") as table, ExitStack() as stack:
        video_of = cache(lambda video: stack.enter_context(open_video(video)))
        owners, counts = whole_column(table, "episode_index"), whole_column(table, "frame_index")
        stamps = counts / dataset.fps
        with suppress(MalformedError):  # without numbers there, frames go with rows in order
            stamps = whole_column(table, "timestamp") if entries[0].videos else stamps
        unlisted = set(table.schema_arrow.names) - dataset.features.keys() - set(_BOOKKEEPING)
        yield from left_out(unlisted, "columns that meta/info.json does not list", warning=True)
        order = np.argsort(owners, kind="stable")
        in_order, cursor = owners[order], _Cursor(table)

        def episode(entry: Entry) -> Iterator[Event]:
            rows = order[
                in_order.searchsorted(entry.number) : in_order.searchsorted(entry.number, "right")
            ]
            if not len(rows) or len(rows) != entry.length or rows[-1] - rows[0] >= len(rows):
                raise MalformedError(f"lacks the {entry.length} consecutive rows that meta/ lists")
            if (counts[rows] != np.arange(len(rows), dtype=np.int64)).any():
                raise MalformedError("its frames are out of order")
            batches = cursor.batches(int(rows[0]), int(rows[-1]) + 1)
            yield from _episode(dataset, entry, batches, stamps[rows], video_of)

        for entry in entries:
            for event in or_bad(episode(entry), file, f", episode {entry.number}", entry.id):
                if isinstance(event, Bad):
                    cursor = _Cursor(table)
                yield event


class _Cursor:
    """Ranges of a table's rows. Ranges in rising order decode each row group once."""

    def __init__(self, table: Any) -> None:
        self._table = table
        sizes = [table.metadata.row_group(n).num_rows for n in range(table.num_row_groups)]
        self._borders = np.cumsum([0, *sizes], dtype=np.int64)
        self._coming: Iterator[Any] = iter(())
        self._batch: Any = None
        self._start = self._stop = 0

    def batches(self, start: int, stop: int) -> Iterator[Any]:
        group = int(self._borders.searchsorted(start, "right")) - 1
        if self._batch is None or start < self._start or self._borders[group] > self._stop:
            groups = list(range(group, len(self._borders) - 1))
            self._coming = arrow.record_batches(self._table, groups)
            self._start = self._stop = int(self._borders[group])
        while start < stop:
            while start >= self._stop:
                self._batch = next(self._coming, None)
                if self._batch is None:
                    raise MalformedError("holds fewer rows than it states")
                self._start, self._stop = self._stop, self._stop + len(self._batch)
            piece = self._batch.slice(start - self._start, stop - start)
            start += len(piece)
            yield piece


def _episode(
    dataset: DataSet,
    entry: Entry,
    batches: Iterator[Any],
    stamps: Array,
    video_of: Callable[[File], "Video"],
) -> Iterator[Event]:
    cameras, notes, seen = {}, [], 0
    for key, span in entry.videos.items():
        video = video_of(span.file)
        with blaming(span.file, f", episode {entry.number}"):
            times, rule = frame_times(video, span, stamps, dataset.fps)
        cameras[key] = video, times
        notes += rule
    step = rows_per_block(
        dataset.step_values + sum(math.prod(v.shape) for v, _ in cameras.values())
    )
    embedded = [key for key in dataset.names if dataset.features[key]["dtype"] == "image"]
    plain = [key for key in dataset.names if key not in cameras and key not in embedded]
    for rows in batches:
        columns = {key: _column(dataset, rows, key) for key in plain}
        for start in range(0, len(rows), step):
            some = slice(start, min(start + step, len(rows)))
            block = {key: values[some] for key, values in columns.items()}
            block |= {key: _column(dataset, rows[some], key) for key in embedded}
            for key, (video, times) in cameras.items():
                block[key] = video.read_at(times[seen:][some])
            yield Steps(entry.id, {name: block[key] for key, name in dataset.names.items()})
        seen += len(rows)
    # LeRobot's recorders set next.done at a time limit too.
    done, success = (_last_flag(rows, key) for key in ("next.done", "next.success"))
    yield End(entry.id, terminated=done and success, metadata=entry.metadata)
    if done and not success:
        yield Note("Episodes with next.done and no next.success, so not known to terminate", 1)
    yield from (*notes, *(note for video, _ in cameras.values() for note in video.notes()))


def _last_flag(rows: Any, key: str) -> bool:
    return key in rows.schema.names and bool(np.any(rows.column(key)[-1].as_py()))


def _column(dataset: DataSet, rows: Any, key: str) -> Values:
    if key not in rows.schema.names:
        raise MalformedError(f"lacks the column {key!r}, which meta/info.json lists")
    column, feature = rows.column(key), dataset.features[key]
    if feature["dtype"] == "image":
        with expecting("a column of embedded images"):
            embedded = [bytes(data) for data in column.field("bytes").to_pylist()]
        shape, dtype = images.layout_of(embedded[0], "lerobot")
        files = embedded.__getitem__, partial(images.decode, extra="lerobot")
        return images.Images(key, (len(embedded), *shape), dtype, *files)[:]
    leaves = arrow.arrays(column, rows.schema.field(key), key)
    if (values := leaves.get(key)) is None:
        raise MalformedError(f"{key!r} holds records, not arrays", "Leave it out with --fields")
    if key == "task_index":
        if values.dtype.kind not in "iu" or not 0 <= values.min() <= values.max() < len(
            dataset.tasks
        ):
            raise MalformedError(f"task {values.max()} is not in meta/tasks")
        return Coded(values.reshape(-1), dataset.tasks)
    return (
        values.reshape(-1) if list(feature["shape"]) == [1] and values.size == len(rows) else values
    )
