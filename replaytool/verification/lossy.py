"""Holding a JPEG field to the frames of its replays.

An error that allows for what JPEG loses would also allow a neighbouring frame. So a replay's
frame is put through JPEG again, and it is the two results that must agree.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from replaytool import jpeg
from replaytool.fields import Array
from replaytool.jpeg import Jpegs

# What another build of the JPEG library may change, in levels of 255.
MAX_ERROR = 2
MAX_MEAN_SQUARED_ERROR = 0.1


class Loss(NamedTuple):
    """The sum of some frames' mean squared errors against their replays."""

    frames: int = 0
    error: float = 0.0

    def join(self, other: "Loss") -> "Loss":
        return Loss(self.frames + other.frames, self.error + other.error)


def compare_frames(files: Sequence[bytes], values: Array | Jpegs) -> tuple[int | None, Loss]:
    """The first row whose file is not of that frame, and the loss in those before it."""
    own = values.files if isinstance(values, Jpegs) else [None] * len(values)
    rows = [row for row, file in enumerate(files) if file != own[row]]
    frames, loss = np.asarray(values) if rows else np.zeros(0), Loss()
    for row in rows:
        frame, file = frames[row], files[row]
        stored = jpeg.round_trip(frame, file)
        if not _is_encoding_of(frame, file, stored):
            return row, loss
        loss = loss.join(Loss(1, jpeg.squared_error(frame, stored)))
    return None, loss


def _is_encoding_of(frame: Array, file: bytes, stored: Array) -> bool:
    if quality := jpeg.quality_of(file):
        again = jpeg.encode(frame, quality)
        if again == file or _agree(jpeg.round_trip(frame, again), stored):
            return True
    return _agree(frame, stored)


def _agree(first: Array, second: Array) -> bool:
    largest = np.abs(np.subtract(first, second, dtype=np.int16)).max()
    return largest <= MAX_ERROR and jpeg.squared_error(first, second) <= MAX_MEAN_SQUARED_ERROR
