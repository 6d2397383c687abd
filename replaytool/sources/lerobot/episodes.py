"""Reading LeRobot episodes: rows from a table, and frames from each camera's video."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np

from replaytool.fields import Array, Coded, is_under
from replaytool.sources.base import Bad, End, Event, Steps, bad, explained
from replaytool.sources.decoders import arrow, images
from replaytool.sources.decoders.rows import rows_per_block
from replaytool.sources.files import File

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


@dataclass(frozen=True)
class Entry:
    id: str
    number: int
    length: int
    table: File
    videos: Mapping[str, tuple[File, int]]  # each camera's file, and the first frame in it
    metadata: Mapping[str, Any]


def field_names(features: Mapping[str, Any]) -> dict[str, str]:
    names: dict[str, str] = {}
    for key in sorted(features):
        if key in _BOOKKEEPING:
            continue
        name = _RENAMED.get(key, key.replace(".", "/"))
        if name.split("/")[0] not in ("observation", "action", "reward", "info"):
            seen = features[key]["dtype"] in ("image", "video")
            name = f"observation/{name}" if seen else f"info/{name.removeprefix('next/')}"
        # A field cannot hold others, as `action` beside `action.gripper` would need.
        clashes = any(is_under(name, taken) for taken in names.values())
        names[key] = f"info/{key}" if clashes else name
    return names


def read(dataset: DataSet, entries: Sequence[Entry]) -> Iterator[Event]:
    with arrow.open_parquet(entries[0].table, "lerobot") as table:
        numbers = [
            table.read_row_group(group, ["episode_index"], use_threads=False).column(0).to_numpy()
            for group in range(table.num_row_groups)
        ]
        cursor = _Cursor(table, [len(group) for group in numbers])
        owners = np.concatenate(numbers)
        for entry in entries:
            try:
                rows = np.flatnonzero(owners == entry.number)
                if not len(rows) or len(rows) != entry.length or rows[-1] - rows[0] >= len(rows):
                    cause = f"lacks the {entry.length} consecutive rows of episode {entry.number}"
                    raise bad(entry.table, cause)
                yield from _episode(dataset, entry, cursor.batches(int(rows[0]), int(rows[-1]) + 1))
            except Exception as error:
                cursor = _Cursor(table, [len(group) for group in numbers])
                reason = explained(entry.table, error, f", episode {entry.number}")
                yield Bad(str(reason), [entry.id])


class _Cursor:
    """Ranges of a table's rows. Ranges in rising order decode each row group once."""

    def __init__(self, table: Any, group_sizes: Sequence[int]) -> None:
        self._table = table
        self._borders = np.cumsum([0, *group_sizes])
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
                self._batch = next(self._coming)
                self._start, self._stop = self._stop, self._stop + len(self._batch)
            piece = self._batch.slice(start - self._start, stop - start)
            start += len(piece)
            yield piece


def _episode(dataset: DataSet, entry: Entry, batches: Iterator[Any]) -> Iterator[Event]:
    from replaytool.sources.decoders.video import open_video

    shapes = [dataset.features[key]["shape"] for key in dataset.names]
    step = rows_per_block(sum(math.prod(shape) for shape in shapes))
    done, seen = False, 0
    with ExitStack() as stack:
        videos = {
            key: stack.enter_context(open_video(file)) for key, (file, _) in entry.videos.items()
        }
        for key, video in videos.items():
            video.seek(entry.videos[key][1], dataset.fps)
        for rows in (b.slice(start, step) for b in batches for start in range(0, len(b), step)):
            if (rows.column("frame_index").to_numpy() != np.arange(seen, seen + len(rows))).any():
                raise bad(entry.table, f"the frames of episode {entry.number} are out of order")
            seen += len(rows)
            fields = {
                name: videos[key].read(len(rows)) if key in videos else _column(dataset, rows, key)
                for key, name in dataset.names.items()
            }
            if "next.done" in rows.schema.names:
                done = bool(np.any(rows.column("next.done")[-1].as_py()))
            yield Steps(entry.id, fields)
    yield End(entry.id, terminated=done, metadata=entry.metadata)


def _column(dataset: DataSet, rows: Any, key: str) -> Array | Coded:
    column, feature = rows.column(key), dataset.features[key]
    if feature["dtype"] == "image":
        return np.stack(
            [images.decode(data, "lerobot") for data in column.field("bytes").to_pylist()]
        )
    [values] = arrow.arrays(column, rows.schema.field(key), key).values()
    if key == "task_index":
        if not 0 <= values.min() <= values.max() < len(dataset.tasks):
            raise ValueError(f"task {values.max()} is not in meta/tasks")
        return Coded(values.reshape(-1), dataset.tasks)
    return values.reshape(-1) if list(feature["shape"]) == [1] else values
