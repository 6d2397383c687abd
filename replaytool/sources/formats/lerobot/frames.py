"""Match each row of a LeRobot episode with a frame of a camera's video.

Each row has a timestamp, and LeRobot's own loader takes the frame at exactly that time. Some
recorders write wall-clock timestamps instead, which drift away from the frames' times, so this
module chooses between matching by timestamp and taking the frames in order. `episodes.py` uses it.
"""

import math
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from replaytool.fields import Array
from replaytool.sources.base import Note
from replaytool.sources.errors import MalformedError
from replaytool.sources.files import File
from replaytool.wording import counted

if TYPE_CHECKING:
    from replaytool.sources.decoders.video import Video

_EXACT_SECONDS = 1e-3


class Span(NamedTuple):
    """The part of a video file that shows one episode, in seconds."""

    file: File
    start: float = 0.0
    stop: float = math.inf


def frame_times(
    video: "Video", span: Span, timestamps: Array, fps: float
) -> tuple[Array, list[Note]]:
    """Return the time in the video of each row's frame, and notes on how they were matched.

    `timestamps` count seconds from the start of the episode, and `fps` is the dataset's rate.
    """
    half_frame = 0.5 / max(fps, video.fps)
    times = video.times(span.start - half_frame, span.stop - half_frame)
    num_rows = len(timestamps)
    if len(times) < num_rows:
        raise MalformedError(
            f"the video has only {counted(len(times), 'frame')} for the episode's "
            f"{counted(num_rows, 'row')}, so some frames were lost",
            "Record or encode the episode again, or leave out this camera with --fields",
        )
    row_times = span.start + timestamps.astype(float)
    nearest = ((times[1:] + times[:-1]) / 2).searchsorted(row_times)
    errors = np.abs(times[nearest] - row_times)
    is_increasing = bool((np.diff(nearest) > 0).all())
    # The tolerance grows with time, because float32 timestamps lose precision in long episodes.
    is_exact = is_increasing and bool((errors <= _EXACT_SECONDS + timestamps * 2.0**-22).all())
    period = float(np.median(np.diff(times))) if len(times) > 1 else 1 / fps
    is_close = is_increasing and bool((errors <= period / 2 + _EXACT_SECONDS).all())
    has_same_rate = abs(period * fps - 1) < 0.02
    # This takes a slice, because NumPy 1 would compare a float32 scalar as float64.
    is_in_step = has_same_rate and (np.abs(timestamps[:1]) < half_frame).all()
    extra_frames = len(times) - num_rows
    # Recorders that write wall-clock timestamps add one frame for each row.
    has_frame_per_row = not extra_frames or (extra_frames == 1 and (is_in_step or not is_close))
    unused = Note.counted(
        "lerobot-unused-frames",
        extra_frames,
        "video frame was left out, because it belongs to no row",
        "video frames were left out, because they belong to no row",
    )
    if is_exact or (is_close and not has_frame_per_row):
        by_timestamp = Note.counted(
            "lerobot-frames-by-timestamp",
            int(nearest[-1] != num_rows - 1),
            "episode video had its frames chosen by the rows' timestamps, which skip some frames",
            "episode videos had their frames chosen by the rows' timestamps, which skip some "
            "frames",
        )
        return times[nearest], [unused, by_timestamp]
    if not has_frame_per_row and not is_in_step:
        raise MalformedError(
            f"the rows' timestamps do not fit the video, which has {counted(len(times), 'frame')} "
            f"for the episode's {counted(num_rows, 'row')}",
            "Correct the 'timestamp' column, or leave out this camera with --fields",
        )
    reason = "frames paired with the rows in order, because the timestamps do not match the frames"
    if extra_frames:
        reason += ". Check with `replaytool show` that the images agree with the actions"
    in_order = Note.counted(
        "lerobot-frames-in-order",
        1,
        f"episode video had its {reason}",
        f"episode videos had their {reason}",
        warning=extra_frames > 0,
    )
    return times[:num_rows], [unused, in_order]
