"""Comparing the frames of a JPEG field with the original frames in the replays, for `verify`.

A tolerance wide enough for JPEG's loss would also accept a neighbouring frame of the episode. So
the replay's frame is encoded again at the same quality, and the two JPEG results must agree.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from replaytool import jpeg
from replaytool.fields import Array
from replaytool.jpeg import Jpegs

# How much the pixels from two builds of the JPEG library may differ, on a scale of 0 to 255.
MAX_ERROR = 2
MAX_MEAN_SQUARED_ERROR = 0.1


class Loss(NamedTuple):
    """A count of frames, and the sum of their mean squared errors against the replays."""

    frames: int = 0
    error: float = 0.0

    def join(self, other: "Loss") -> "Loss":
        """Return the total of two losses."""
        return Loss(self.frames + other.frames, self.error + other.error)


def compare_frames(files: Sequence[bytes], values: Array | Jpegs) -> tuple[int | None, Loss]:
    """Compare a store's JPEG `files` with a replay's frames.

    Returns the first row that differs, or None, and the loss in the rows before it. A file that was
    copied unchanged from the replay is not decoded, and does not count towards the loss.
    """
    source_files = values.files if isinstance(values, Jpegs) else [None] * len(values)
    rows = [row for row, file in enumerate(files) if file != source_files[row]]
    loss = Loss()
    if not rows:
        return None, loss
    frames = np.asarray(values)
    for row in rows:
        frame, file = frames[row], files[row]
        stored = jpeg.round_trip(frame, file)
        if not _is_encoding_of(frame, file, stored):
            return row, loss
        loss = loss.join(Loss(1, jpeg.squared_error(frame, stored)))
    return None, loss


def _is_encoding_of(frame: Array, file: bytes, stored: Array) -> bool:
    """Return whether `file`, which decodes to `stored`, is a JPEG of `frame`."""
    if quality := jpeg.quality_of(file):
        again = jpeg.encode(frame, quality)
        if again == file or _agree(jpeg.round_trip(frame, again), stored):
            return True
    return _agree(frame, stored)


def _agree(first: Array, second: Array) -> bool:
    """Return whether two frames differ by no more than two builds of the JPEG library may."""
    largest = np.abs(np.subtract(first, second, dtype=np.int16)).max()
    return largest <= MAX_ERROR and jpeg.squared_error(first, second) <= MAX_MEAN_SQUARED_ERROR
