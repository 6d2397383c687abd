"""Encoding frames one by one, on their way into a spool."""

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

_MEASURED_EVERY = 64


class FrameStats(NamedTuple):
    """What is known of some encoded frames, and could not be had later without decoding them.

    `quality` is that of all of them, if they have one. `error` is the sum of the mean squared
    errors of those that were `measured`.
    """

    encoded: int = 0
    kept: int = 0
    quality: int | None = None
    measured: int = 0
    error: float = 0.0
    range: ValueRange = ValueRange()

    @classmethod
    def from_json(cls, saved: Sequence[Any]) -> "FrameStats":
        return cls(*saved)._replace(range=ValueRange(*saved[-1]))

    def join(self, other: "FrameStats") -> "FrameStats":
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
    """A chunk for each row. `content` is what the episode's checksum covers."""

    chunks: list[bytes]
    content: Sequence[bytes | Array]
    frames: FrameStats


def encode_frames(values: Array | Jpegs, encoding: Encoding, first_step: int) -> Encoded:
    codec = encoding.codec
    if isinstance(codec, Jpeg):
        return _as_jpeg(values, encoding, codec.quality or jpeg.DEFAULT_QUALITY, first_step)
    rows = np.ascontiguousarray(values, values.dtype.name)
    chunks = [bytes(codec.encode(as_bytes(row))) for row in rows]
    return Encoded(
        chunks, [as_bytes(rows)], FrameStats(len(rows), range=ValueRange.of(rows.reshape(-1)))
    )


def _as_jpeg(values: Array | Jpegs, encoding: Encoding, quality: int, first_step: int) -> Encoded:
    files: Sequence[bytes | None] = [None] * len(values)
    frames = FrameStats()
    if isinstance(values, Jpegs) and _are_kept(values, encoding, quality):
        files = values.files
        frames = FrameStats(kept=sum(file is not None for file in files), quality=values.quality)
    pixels = np.asarray(values) if None in files else np.zeros(0)
    chunks, errors = [], list[float]()
    for row, file in enumerate(files):
        if file is None:
            file = jpeg.encode(pixels[row], quality)
            is_odd_one = isinstance(values, Jpegs) and values.files[row] is None and not errors
            if (first_step + row) % _MEASURED_EVERY == 0 or is_odd_one:
                errors.append(jpeg.squared_error(pixels[row], jpeg.round_trip(pixels[row], file)))
        chunks.append(file)
    if encoded := len(chunks) - frames.kept:
        frames = frames.join(FrameStats(encoded, 0, quality, len(errors), sum(errors)))
    return Encoded(chunks, chunks, frames)


def _are_kept(values: Jpegs, encoding: Encoding, quality: int) -> bool:
    if encoding.keeps == "any":
        return True
    return values.is_stored and (encoding.keeps == "stored" or values.quality == quality)
