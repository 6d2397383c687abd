"""Finding the frame of a camera's video that goes with each row of an episode."""

import math
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from replaytool.fields import Array
from replaytool.sources.base import Note
from replaytool.sources.errors import MalformedError
from replaytool.sources.files import File

if TYPE_CHECKING:
    from replaytool.sources.decoders.video import Video

_EXACT_SECONDS = 1e-3
_BY_COUNT = "Videos whose frames go with the rows in order, though the rows' timestamps stray"
_BY_TIME = "Videos whose frames were picked by timestamp, not taken in order"


class Span(NamedTuple):
    """The part of a video that shows one episode, in seconds."""

    file: File
    start: float = 0.0
    stop: float = math.inf


def frame_times(video: "Video", span: Span, stamps: Array, fps: float) -> tuple[Array, list[Note]]:
    """For rows with these timestamps, the time in the video of each one's frame."""
    slack = 0.5 / max(fps, video.fps)
    times, count = video.times(span.start - slack, span.stop - slack), len(stamps)
    if len(times) < count:
        raise MalformedError(
            f"its video span has {len(times)} frames for {count} rows, so some were lost",
            "Record or encode the episode again",
        )
    wanted = span.start + stamps.astype(float)
    nearest = ((times[1:] + times[:-1]) / 2).searchsorted(wanted)
    errors, rises = np.abs(times[nearest] - wanted), bool((np.diff(nearest) > 0).all())
    # LeRobot's own loader demands a frame at the very time. float32 drifts in long episodes.
    is_exact = rises and bool((errors <= _EXACT_SECONDS + stamps * 2.0**-22).all())
    period = float(np.median(np.diff(times))) if len(times) > 1 else 1 / fps
    # A slice, because NumPy 1 would compare a float32 scalar as float64.
    keeps_step = abs(period * fps - 1) < 0.02 and (np.abs(stamps[:1]) < slack).all()
    fits = rises and bool((errors <= period / 2 + _EXACT_SECONDS).all())
    spare = len(times) - count
    notes = [Note("Video frames left out, which no row shows", spare)]
    # Recorders that write wall-clock times add one frame for each row.
    is_one_each = not spare or (spare == 1 and (keeps_step or not fits))
    if is_exact or (fits and not is_one_each):
        return times[nearest], [*notes, Note(_BY_TIME, int(nearest[-1] != count - 1))]
    if not is_one_each and not keeps_step:
        raise MalformedError(
            f"its {count} rows' timestamps do not fit the {len(times)} frames of its video span"
        )
    return times[:count], [*notes, Note(_BY_COUNT, 1, warning=spare > 0)]
