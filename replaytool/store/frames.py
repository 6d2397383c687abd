"""Compressing image frames as they arrive, before they are written to a temporary spool file.

Lossy fields, and Zstd fields with large rows, have one chunk for each frame. `Spool` therefore
compresses them at once, and the raw frames never reach the disk. Frames that the source already
has in the right codec are copied where possible, to avoid a second loss of quality.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from replaytool.fields import Array
from replaytool.frames import EncodedFrames
from replaytool.images import squared_error
from replaytool.layout.codecs import LossyCodec
from replaytool.layout.shards import as_bytes
from replaytool.store.codec_selection import Encoding
from replaytool.store.value_range import ValueRange

_MEASURE_EVERY = 64  # measuring the loss means decoding, so only 1 frame in 64 is measured


class FrameStats(NamedTuple):
    """Statistics of some encoded frames, which could not be found later without decoding them.

    Attributes:
        encoded: How many frames were encoded here.
        kept: How many were already in the codec, and were copied unchanged.
        quality: The quality of the frames, if it is the same for all.
        measured: How many frames were compared with their originals.
        error: The sum of the mean squared errors of the measured frames.
        orphaned: How many were encoded again because an edit had dropped their key frames.
        range: The range of the values, for a lossless codec.
    """

    encoded: int = 0
    kept: int = 0
    quality: int | None = None
    measured: int = 0
    error: float = 0.0
    orphaned: int = 0
    range: ValueRange = ValueRange()

    @classmethod
    def from_json(cls, saved: Sequence[Any]) -> "FrameStats":
        """Return the statistics that were saved as a JSON list."""
        return cls(*saved)._replace(range=ValueRange(*saved[-1]))

    def join(self, other: "FrameStats") -> "FrameStats":
        """Return the statistics of both sets of frames together."""
        is_first = not self.encoded + self.kept
        return FrameStats(
            self.encoded + other.encoded,
            self.kept + other.kept,
            other.quality if is_first or self.quality == other.quality else None,
            self.measured + other.measured,
            self.error + other.error,
            self.orphaned + other.orphaned,
            self.range.join(other.range),
        )


class Encoded(NamedTuple):
    """Encoded frames, with one chunk for each. `content` is what the episode's checksum covers."""

    chunks: Sequence[bytes]
    content: Sequence[bytes | Array]


class _Waiting(NamedTuple):
    """A frame that has yet to be encoded, by `codec`. `is_measured` is whether to find its loss."""

    pixels: Array
    codec: LossyCodec
    is_measured: bool


@dataclass
class FrameEncoder:
    """Encodes one field of one episode, a block at a time. A shallow copy continues by itself.

    A key frame waits for its follower, so the chunks that `add` returns may lag a frame behind.
    They do not depend on how the episode is divided into blocks.
    """

    encoding: Encoding
    stats: FrameStats = field(default_factory=FrameStats)
    _num_rows: int = 0
    _waiting: tuple[_Waiting, ...] = ()
    _last_copied: bytes | None = None  # the previous row, if it was copied from the source

    def add(self, values: Array | EncodedFrames) -> Encoded:
        """Take the episode's next frames, and return the chunks that are now complete."""
        codec = self.encoding.codec
        if isinstance(codec, LossyCodec):
            chunks = self._add_lossy(values, codec)
            return Encoded(chunks, chunks)
        rows = np.ascontiguousarray(values, values.dtype.name)
        self._count(FrameStats(encoded=len(rows), range=ValueRange.of(rows.reshape(-1))))
        return Encoded([bytes(codec.encode(as_bytes(row))) for row in rows], [as_bytes(rows)])

    def flush(self) -> Encoded:
        """Return the chunks of any frames that are still waiting. The next will be a key frame."""
        self._last_copied = None
        chunks = self._encode_waiting()
        return Encoded(chunks, chunks)

    def add_final(self, values: Array | EncodedFrames) -> Encoded:
        """Return the chunk of the episode's final observation. Call `flush` first."""
        steps_range = self.stats.range
        added, rest = self.add(values), self.flush()
        self.stats = self.stats._replace(range=steps_range)  # a field's range covers only its steps
        return Encoded([*added.chunks, *rest.chunks], [*added.content, *rest.content])

    def _add_lossy(self, values: Array | EncodedFrames, codec: LossyCodec) -> list[bytes]:
        """Return chunks for these frames, reusing the source's own where that is allowed."""
        source = values if isinstance(values, EncodedFrames) else None
        can_copy = source is not None and _can_copy(source, self.encoding, codec)
        pixels = None
        chunks = []
        has_measured = False
        for row in range(len(values)):
            file = source.files[row] if source is not None else None
            # A frame that has no file, among others that do, would rarely be sampled otherwise.
            is_first_without_file = source is not None and file is None and not has_measured
            is_measured = self._num_rows % _MEASURE_EVERY == 0 or is_first_without_file
            self._num_rows += 1
            if source is None or file is None or not can_copy:
                pixels = np.asarray(values) if pixels is None else pixels
                frame = _Waiting(pixels[row], codec, is_measured)
            elif source.key(row) in (None, self._last_copied):
                chunks += [*self._encode_waiting(), file]
                self._last_copied = file if codec.group_size > 1 else None
                self._count(FrameStats(kept=1, quality=source.codec.quality))
                continue
            else:  # an edit has dropped this follower's key frame
                quality = source.codec.quality_of(file) or codec.quality
                same_quality = replace(codec, quality=quality)
                frame = _Waiting(np.asarray(source[row : row + 1])[0], same_quality, is_measured)
                self.stats = self.stats._replace(orphaned=self.stats.orphaned + 1)
            has_measured |= is_measured
            self._last_copied = None
            self._waiting += (frame,)
            if len(self._waiting) == codec.group_size:
                chunks += self._encode_waiting()
        # The caller may reuse its memory, and one frame should not keep a whole block alive.
        self._waiting = tuple(each._replace(pixels=each.pixels.copy()) for each in self._waiting)
        return chunks

    def _encode_waiting(self) -> list[bytes]:
        group = self._waiting
        if not group:
            return []
        codec = group[0].codec
        frames = [each.pixels for each in group]
        chunks = codec.encode_group(frames)
        errors = []
        if any(each.is_measured for each in group):
            errors = list(map(squared_error, frames, codec.decoded(chunks)))
        self._waiting = ()
        self._count(FrameStats(len(chunks), 0, codec.quality, len(errors), sum(errors)))
        return chunks

    def _count(self, stats: FrameStats) -> None:
        self.stats = self.stats.join(stats)


def _can_copy(source: EncodedFrames, encoding: Encoding, codec: LossyCodec) -> bool:
    """Return whether a source's encoded frames may be stored without being encoded again."""
    if type(source.codec) is not type(codec):
        return False
    if encoding.keeps == "any":
        return True
    return source.is_stored and (
        encoding.keeps == "stored" or source.codec.quality == codec.quality
    )
