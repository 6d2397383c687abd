"""Read the steps of LeRobot episodes: rows from a Parquet table, and frames from the videos.

A worker runs `read` for the episodes that `find` gave it.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from replaytool.fields import Array
from replaytool.schema import Values
from replaytool.sources.base import Bad, End, Event, Note, Steps, or_bad
from replaytool.sources.decoders import arrow, images
from replaytool.sources.decoders.rows import rows_per_block
from replaytool.sources.errors import MalformedError, blaming, expecting
from replaytool.sources.files import File
from replaytool.sources.formats.lerobot import depth
from replaytool.sources.formats.lerobot.features import Dataset
from replaytool.sources.formats.lerobot.frames import frame_times
from replaytool.sources.formats.lerobot.listing import ENDING_COLUMN, EpisodeEntry
from replaytool.sources.formats.lerobot.tables import INDEX_COLUMNS, TableCursor, read_number_column
from replaytool.sources.formats.lerobot.texts import Transcript, active_subtasks
from replaytool.sources.naming import left_out
from replaytool.wording import counted, short_repr

if TYPE_CHECKING:
    from replaytool.sources.decoders.video import Video

_LEAVE_OUT = "Leave it out by naming the other fields with --fields"


def read(dataset: Dataset, entries: Sequence[EpisodeEntry]) -> Iterator[Event]:
    """Yield the events of episodes that share one table. A bad episode does not stop the others."""
    from replaytool.sources.decoders.video import open_video

    lengths = {entry.number: entry.length for entry in entries}
    scores = {key: score.read(lengths) for key, score in dataset.scores.items()}
    file = entries[0].table
    with arrow.open_parquet(file, "lerobot") as table, ExitStack() as stack:
        video_of = cache(lambda video: stack.enter_context(open_video(video)))
        episode_indices = read_number_column(table, "episode_index")
        frame_indices = timestamps = None
        if "frame_index" in table.schema_arrow.names:  # Isaac-GR00T's datasets lack it
            frame_indices = read_number_column(table, "frame_index")
        with suppress(MalformedError):  # without timestamps, frames go with rows in order
            timestamps = read_number_column(table, "timestamp")
        unlisted = set(table.schema_arrow.names) - dataset.features.keys() - set(INDEX_COLUMNS)
        yield from left_out(
            unlisted,
            "only columns listed in meta/info.json are read. To keep another, add it there",
            warning=True,
        )
        order = np.argsort(episode_indices, kind="stable")
        sorted_indices = episode_indices[order]
        cursor = TableCursor(table)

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
            steps = np.arange(len(rows), dtype=np.int64)
            if frame_indices is not None and (frame_indices[rows] != steps).any():
                raise MalformedError("the episode's 'frame_index' does not count up from 0")
            batches = cursor.batches(int(rows[0]), int(rows[-1]) + 1)
            times = steps / dataset.fps if timestamps is None else timestamps[rows]
            own_scores = {key: values[entry.number] for key, values in scores.items()}
            yield from _read_episode(dataset, entry, batches, times, own_scores, video_of)

        for entry in entries:
            for event in or_bad(episode_events(entry), file, f", episode {entry.number}", entry.id):
                if isinstance(event, Bad):
                    cursor = TableCursor(table)  # the error may have ended the old one's iterator
                yield event


def _read_episode(
    dataset: Dataset,
    entry: EpisodeEntry,
    batches: Iterator[Any],
    timestamps: Array,
    scores: Mapping[str, Array],
    video_of: Callable[[File], "Video"],
) -> Iterator[Event]:
    """Yield the events of one episode, whose rows are in `batches`."""
    metadata = dict(entry.metadata)
    ending = metadata.pop(ENDING_COLUMN, None)
    cameras = {}
    notes = [_note_gaps(timestamps, dataset.fps)]
    for key, span in entry.videos.items():
        video = video_of(span.file)
        with blaming(span.file, f", episode {entry.number}"):
            times, frame_notes = frame_times(video, span, timestamps, dataset.fps)
        cameras[key] = video, times
        notes += frame_notes
    frame_values = sum(math.prod(video.shape) for video, _ in cameras.values())
    block_rows = rows_per_block(dataset.table_values + frame_values)
    image_keys, language_keys = dataset.keys_of("image"), dataset.keys_of("language")
    other_keys = sorted(dataset.names.keys() - {*cameras, *scores, *image_keys, *language_keys})
    transcript = Transcript()
    rows_read = 0
    for batch in batches:
        in_batch = slice(rows_read, rows_read + len(batch))
        columns = {key: _column(dataset, batch, key) for key in other_keys}
        columns |= {key: values[in_batch] for key, values in scores.items()}
        for key in language_keys:
            columns[key] = active_subtasks(_listed_column(batch, key), timestamps[in_batch])
        for key, feature in dataset.features.items():
            if feature.get("dtype") == "language" and key in batch.schema.names:
                transcript.add(key, batch.column(key), timestamps[in_batch])
        for start in range(0, len(batch), block_rows):
            rows = slice(start, min(start + block_rows, len(batch)))
            block = {key: values[rows] for key, values in columns.items()}
            # Images are decoded one block at a time, because a whole batch may not fit in memory.
            block |= {key: _column(dataset, batch[rows], key) for key in image_keys}
            for key, (video, times) in cameras.items():
                if key in dataset.depths:
                    block[key] = video.read_levels_at(times[in_batch][rows], depth.BITS)
                elif video.is_jpeg and ending is not None:
                    # These are a store's own files, which FFmpeg would decode a little differently.
                    files = video.packets_at(times[in_batch][rows])
                    block[key] = _decoded(key, files, video.shape, np.dtype(np.uint8))
                else:
                    block[key] = video.read_at(times[in_batch][rows])
            for key, reading in dataset.depths.items():
                block[key] = reading.distances(np.asarray(block[key]))
            yield Steps(entry.id, {name: block[key] for key, name in dataset.names.items()})
        rows_read += len(batch)
    # LeRobot's recorders set next.done at a time limit too, so it is not enough by itself.
    done = _last_flag(batch, "next.done")
    success = _last_flag(batch, "next.success")
    terminated = done and success if ending is None else ending == "terminated"
    metadata |= transcript.as_metadata()
    yield End(entry.id, terminated, ending == "truncated", metadata=metadata)
    if done and not success and ending is None:
        reason = "'next.done' is set without 'next.success', as it also is at a time limit"
        yield Note.counted(
            "lerobot-done-without-success",
            1,
            f"episode was not marked as terminated, because {reason}",
            f"episodes were not marked as terminated, because {reason}",
        )
    yield from (note._replace(source=entry.id) for note in notes if note.amount)
    for video, _ in cameras.values():
        yield from video.notes()


def _note_gaps(timestamps: Array, fps: float) -> Note:
    """Return a note that counts the episode if its timestamps skip a step or go back."""
    with np.errstate(invalid="ignore", over="ignore"):
        periods = np.diff(timestamps.astype(float)) * fps
    rest = (
        "timestamps that skip a step or go back, so neighbouring steps are not always one period "
        "of the frame rate apart"
    )
    has_gap = bool(((periods > 1.5) | (periods < 0)).any())
    return Note.counted(
        "lerobot-timestamp-gap", int(has_gap), f"episode has {rest}", f"episodes have {rest}"
    )


def _last_flag(batch: Any, key: str) -> bool:
    """Return whether the batch has this column, and it is set in the last row."""
    return key in batch.schema.names and bool(np.any(batch.column(key)[-1].as_py()))


def _listed_column(batch: Any, key: str) -> Any:
    if key not in batch.schema.names:
        raise MalformedError(
            f"the table has no column {short_repr(key)}, although meta/info.json lists it",
            _LEAVE_OUT,
        )
    return batch.column(key)


def _decoded(key: str, files: list[bytes], shape: tuple[int, ...], dtype: np.dtype[Any]) -> Values:
    """Return the pixels of some image files."""
    decode = partial(images.decode, extra="lerobot")
    return images.Images(key, (len(files), *shape), dtype, files.__getitem__, decode)[:]


def _column(dataset: Dataset, batch: Any, key: str) -> Values:
    """Return one feature's values from a record batch, with images and texts decoded."""
    column = _listed_column(batch, key)
    feature = dataset.features[key]
    if feature["dtype"] == "image":
        with expecting("a column of embedded images"):
            files = [bytes(data) for data in column.field("bytes").to_pylist()]
        return _decoded(key, files, *images.layout_of(files[0], "lerobot"))
    values = arrow.arrays(column, batch.schema.field(key), key).get(key)
    if values is None:
        raise MalformedError(f"the column {short_repr(key)} holds structs, not arrays", _LEAVE_OUT)
    if values.size == len(batch) and (key == "task_index" or feature.get("shape") == [1]):
        values = values.reshape(-1)
    return dataset.vocabularies[key].decode(key, values) if key in dataset.vocabularies else values
