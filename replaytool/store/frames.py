"""Compressing image frames one at a time, before they are written to a temporary spool file.

JPEG fields, and Zstd fields with large rows, have one chunk for each frame. `Spool` therefore
compresses them as they arrive, and the raw frames never reach the disk. Frames that are already
JPEG files in the source are copied unchanged where possible, to avoid a second loss of quality.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from replaytool import jpeg
from replaytool.fields import Array
from replaytool.jpeg import Jpegs
from replaytool.layout.codecs import Jpeg
from replaytool.layout.shards import as_bytes
from replaytool.store.codec_selection import Encoding
from replaytool.store.value_range import ValueRange

_MEASURE_EVERY = 64  # measuring JPEG's error means decoding, so only 1 frame in 64 is measured


class FrameStats(NamedTuple):
    """Statistics of some encoded frames, which could not be found later without decoding them.

    Attributes:
        encoded: How many frames were encoded here.
        kept: How many were JPEG files that were copied unchanged.
        quality: The JPEG quality of the frames, if it is the same for all.
        measured: How many frames were compared with their originals.
        error: The sum of the mean squared errors of the measured frames.
        range: The range of the values, for a lossless codec.
    """

    encoded: int = 0
    kept: int = 0
    quality: int | None = None
    measured: int = 0
    error: float = 0.0
    range: ValueRange = ValueRange()

    @classmethod
    def from_json(cls, saved: Sequence[Any]) -> "FrameStats":
        """Return the statistics that were saved as a JSON list."""
        return cls(*saved)._replace(range=ValueRange(*saved[-1]))

    def join(self, other: "FrameStats") -> "FrameStats":
        """Return the statistics of both sets of frames together."""
        if not self.encoded + self.kept:
            return other
        return FrameStats(
            self.encoded + other.encoded,
            self.kept + other.kept,
            self.quality if self.quality == other.quality else None,
            self.measured + other.measured,
            self.error + other.error,
            self.range.join(other.range),
        )


class Encoded(NamedTuple):
    """Encoded frames, with one chunk for each. `content` is what the episode's checksum covers."""

    chunks: list[bytes]
    content: Sequence[bytes | Array]
    frames: FrameStats


def encode_frames(values: Array | Jpegs, encoding: Encoding, first_step: int) -> Encoded:
    """Encode each row as its own chunk. `first_step` is the first row's index in its episode."""
    codec = encoding.codec
    if isinstance(codec, Jpeg):
        return _as_jpeg(values, encoding, codec.quality or jpeg.DEFAULT_QUALITY, first_step)
    rows = np.ascontiguousarray(values, values.dtype.name)
    chunks = [bytes(codec.encode(as_bytes(row))) for row in rows]
    stats = FrameStats(encoded=len(rows), range=ValueRange.of(rows.reshape(-1)))
    return Encoded(chunks, [as_bytes(rows)], stats)


def _as_jpeg(values: Array | Jpegs, encoding: Encoding, quality: int, first_step: int) -> Encoded:
    """Return a JPEG file for each frame, reusing the source's own files where that is allowed."""
    files: Sequence[bytes | None] = [None] * len(values)
    frames = FrameStats()
    if isinstance(values, Jpegs) and _can_keep_files(values, encoding, quality):
        files = values.files
        frames = FrameStats(kept=sum(file is not None for file in files), quality=values.quality)
    pixels = np.asarray(values) if None in files else np.zeros(0)
    chunks = []
    errors: list[float] = []
    for row, file in enumerate(files):
        if file is None:
            file = jpeg.encode(pixels[row], quality)
            # A frame that has no file, among others that do, would rarely be sampled otherwise.
            is_first_without_file = (
                isinstance(values, Jpegs) and values.files[row] is None and not errors
            )
            if (first_step + row) % _MEASURE_EVERY == 0 or is_first_without_file:
                errors.append(jpeg.squared_error(pixels[row], jpeg.round_trip(pixels[row], file)))
        chunks.append(file)
    if encoded := len(chunks) - frames.kept:
        frames = frames.join(FrameStats(encoded, 0, quality, len(errors), sum(errors)))
    return Encoded(chunks, chunks, frames)


def _can_keep_files(values: Jpegs, encoding: Encoding, quality: int) -> bool:
    """Return whether the source's JPEG files may be stored without being encoded again."""
    if encoding.keeps == "any":
        return True
    return values.is_stored and (encoding.keeps == "stored" or values.quality == quality)
