"""Comparing the frames of a lossy field with the original frames in the replays, for `verify`.

A tolerance wide enough for a codec's loss would also accept a neighbouring frame of the episode. So
each codec has a stricter test of its own, `LossyCodec.is_encoding_of`.
"""

from typing import NamedTuple

import numpy as np

from replaytool.fields import Array
from replaytool.frames import EncodedFrames
from replaytool.images import squared_error
from replaytool.layout.codecs import LossyCodec


class Loss(NamedTuple):
    """A count of frames, and the sum of their mean squared errors against the replays."""

    frames: int = 0
    error: float = 0.0

    def join(self, other: "Loss") -> "Loss":
        """Return the total of two losses."""
        return Loss(self.frames + other.frames, self.error + other.error)


def compare_frames(
    codec: LossyCodec, stored: EncodedFrames, values: Array | EncodedFrames
) -> tuple[int | None, Loss]:
    """Compare a store's frames with a replay's.

    Returns the first row that differs, or None, and the loss in the rows before it. A frame that
    was copied unchanged from the replay does not count towards the loss.
    """
    rows = [row for row in range(len(values)) if not _is_copy(stored, values, row)]
    loss = Loss()
    if not rows:
        return None, loss
    frames, decoded = np.asarray(values), np.asarray(stored)
    for row in rows:
        if not codec.is_encoding_of(frames[row], stored.files[row] or b"", decoded[row]):
            return row, loss
        loss = loss.join(Loss(1, squared_error(frames[row], decoded[row])))
    return None, loss


def _is_copy(stored: EncodedFrames, values: Array | EncodedFrames, row: int) -> bool:
    if not isinstance(values, EncodedFrames):
        return False
    return (stored.files[row], stored.key(row)) == (values.files[row], values.key(row))
