"""The `video` codec: one MPEG-2 packet for each frame, with a key frame every two.

A key frame is complete by itself. Its follower holds only what has changed, so it is far smaller,
and needs only the row before it. MPEG-2 decodes much faster than newer codecs, which would save
little more over runs of two frames.

Each pair gets a new encoder, so its packets depend on nothing but its two frames. Equal episodes
therefore get equal bytes, which is how an append recognises them.
"""

import re
import struct
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import lru_cache
from typing import Any

import numpy as np

from replaytool.fields import Array
from replaytool.frames import Chunk
from replaytool.images import channels_last, picture_shape, squared_error
from replaytool.layout.checksums import crc32c
from replaytool.layout.codecs.base import LossyCodec, Stream
from replaytool.lazy import cached, late_import
from replaytool.versions import single_thread_options

# Zarr's `vlen-bytes` codec starts a chunk with its number of byte strings, and the first's length.
_HEADER = struct.Struct("<II")
# MPEG-2 marks each part of a packet with a start code.
_SEQUENCE_HEADER = b"\0\0\1\xb3"  # only a key frame's packet starts with this
_USER_DATA = b"\0\0\1\xb2"
_FIRST_SLICE = b"\0\0\1\1"
_LABEL = re.compile(re.escape(_USER_DATA) + rb"([0-9a-f]{8}):(\d{1,3})")
_LOW_DELAY = {"flags": "+low_delay"}  # each packet gives its frame at once
# These choose the shorter codes for key frames, and never add a key frame for a change of scene.
_ENCODER_OPTIONS = _LOW_DELAY | {"intra_vlc": "1", "sc_threshold": "1000000000"}
_NEUTRAL_COLOUR = 128


@dataclass(frozen=True)
class Video(LossyCodec):
    """Lossy compression in which every other frame is predicted from the one before it."""

    name = "video"
    label = "video"
    format_version = 3
    default_quality = 75
    max_side = 16000
    group_size = 2
    least_gain = 16
    typical_compression = 64
    rows_are_byte_strings = True

    def zarr_metadata(self, itemsize: int) -> list[dict[str, Any]]:
        return [{"name": "vlen-bytes", "configuration": {}}]

    def encode_group(self, frames: Sequence[Array]) -> list[bytes]:
        av = late_import("av")
        quality = self.quality or self.default_quality
        quantiser = str(_quantiser(quality))
        encoder = av.CodecContext.create("mpeg2video", "w")
        encoder.height, encoder.width = self._coded_size
        encoder.pix_fmt = "yuv420p"
        encoder.time_base = Fraction(1, 25)
        encoder.thread_count = 1
        encoder.options = _ENCODER_OPTIONS | {"qmin": quantiser, "qmax": quantiser}
        chunks = []
        with _Converter.borrow(self._coded_size) as converter:
            for number, frame in enumerate(frames):
                picture = converter.to_yuv(self._padded(frame))
                picture.pts = number
                [packet] = encoder.encode(picture)
                # The label lets `verify` tell this frame from a neighbour that looks the same.
                label = _USER_DATA + b"%08x:%d" % (_checksum(frame), quality)
                data = bytes(packet).replace(_FIRST_SLICE, label + _FIRST_SLICE, 1)
                chunks.append(_HEADER.pack(1, len(data)) + data)
        return chunks

    def is_follower(self, chunk: Chunk) -> bool:
        return self.packet(chunk)[: len(_SEQUENCE_HEADER)] != _SEQUENCE_HEADER

    def quality_of(self, chunk: Chunk) -> int | None:
        label = _LABEL.search(chunk)
        return int(label[2]) if label else self.quality

    def decode_group(self, chunks: Sequence[Chunk], frames: Sequence[Array | None]) -> None:
        if self.is_follower(chunks[0]):
            raise ValueError("its key frame is missing")
        with _Converter.borrow(self._coded_size) as converter:
            for chunk, frame in zip(chunks, frames, strict=True):
                decoded = converter.decode(self.packet(chunk))
                if frame is not None:
                    converter.copy_pixels(decoded, channels_last(frame))

    def is_encoding_of(self, frame: Array, chunk: Chunk, decoded: Array) -> bool:
        """Compare the frame's checksum with the label, and its loss with that of a new encoding."""
        label = _LABEL.search(chunk)
        if label is None or int(label[1], 16) != _checksum(frame):
            return False
        codec = replace(self, quality=int(label[2]))
        [again] = codec.decoded(codec.encode_group([frame]))
        # A follower may leave out any change that is smaller than a step of the quantiser.
        allowance = 2 * _quantiser(int(label[2])) ** 2
        return squared_error(frame, decoded) <= 2 * squared_error(frame, again) + allowance

    @property
    def stream(self) -> Stream | None:
        is_unpadded_colour = picture_shape(self.frame_shape) == (*self._coded_size, 3)
        return Stream("mpeg2video", "yuv420p") if is_unpadded_colour else None

    def packet(self, chunk: Chunk) -> Chunk:
        return memoryview(chunk)[_HEADER.size :]

    @cached
    def _coded_size(self) -> tuple[int, int]:
        """The height and width in the packets, to which frames are padded.

        The height must be even. FFmpeg converts colours 16 pixels at a time, and some releases
        skip the pixels that are left over. MPEG-2 cannot state a multiple of 4,096.
        """
        height, width, _ = picture_shape(self.frame_shape) or (0, 0, 0)
        height += -height % 2
        width += -width % 16
        return height if height % 4096 else height + 2, width if width % 4096 else width + 16

    def _padded(self, frame: Array) -> Array:
        """Return a frame with its channels last, and its edges repeated up to the coded size."""
        picture = channels_last(frame)
        height, width = self._coded_size
        if picture.shape[:2] == (height, width):
            return np.ascontiguousarray(picture)
        margins = [(0, height - picture.shape[0]), (0, width - picture.shape[1]), (0, 0)]
        return np.ascontiguousarray(np.pad(picture, margins, "edge"))


def _quantiser(quality: int) -> int:
    """Return MPEG-2's quantiser, from 1 to 31, that loses about as much as JPEG at this quality."""
    percent = 200 - 2 * quality if quality >= 50 else 5000 / max(quality, 1)  # as in libjpeg
    return min(max(round(percent * 0.08), 1), 31)


def _checksum(frame: Array) -> int:
    return crc32c(np.ascontiguousarray(frame))


@lru_cache(maxsize=16)
def _idle_converters(size: tuple[int, int]) -> "deque[_Converter]":
    return deque(maxlen=64)


class _Converter:
    """FFmpeg's decoder and colour conversions for one size of frame. They start no thread.

    Setting them up takes longer than decoding a frame, so they are kept between calls. One that is
    in use is not among the idle ones, so neither another thread nor a forked child can get it. A
    key frame resets the decoder, so nothing that it decoded earlier affects the result.
    """

    def __init__(self, size: tuple[int, int]) -> None:
        self._av = av = late_import("av")
        self._size = size
        self._decoder = av.CodecContext.create("mpeg2video", "r")
        self._decoder.thread_count = 1
        self._decoder.options = _LOW_DELAY | {"err_detect": "explode"}
        self._to_rgb = av.video.reformatter.VideoReformatter()
        self._to_yuv = av.video.reformatter.VideoReformatter()
        self._one_thread = single_thread_options()

    @classmethod
    def borrow(cls, size: tuple[int, int]) -> "_Converter":
        """Return a converter to use in a `with` block, which gives it back unless it fails."""
        try:
            return _idle_converters(size).pop()
        except IndexError:
            return cls(size)

    def __enter__(self) -> "_Converter":
        return self

    def __exit__(self, error_type: object, *details: object) -> None:
        if error_type is None:
            _idle_converters(self._size).append(self)

    def to_yuv(self, picture: Array) -> Any:
        """Return a grey or RGB picture of the coded size as a frame for the encoder."""
        height, width = self._size
        if picture.shape[2] == 1:
            colour = np.full((height // 2, width), _NEUTRAL_COLOUR, np.uint8)
            planes = np.concatenate([picture[..., 0], colour])
            return self._av.VideoFrame.from_ndarray(planes, "yuv420p")
        rgb = self._av.VideoFrame.from_numpy_buffer(picture, "rgb24")
        frame = self._to_yuv.reformat(rgb, format="yuv420p", **self._one_thread)
        # FFmpeg's fast conversion back to RGB rounds down, by about one level of brightness. The
        # brightness goes up to only 235 here, so adding that level cannot overflow.
        np.frombuffer(frame.planes[0], np.uint8)[:] += 1
        return frame

    def decode(self, data: Chunk) -> Any:
        """Return the frame in a packet, or raise ValueError."""
        try:
            frames = self._decoder.decode(self._av.Packet(bytes(data)))
        except self._av.FFmpegError as error:
            raise ValueError(error.strerror) from error
        if len(frames) != 1 or frames[0].is_corrupt:
            raise ValueError("it does not hold one complete frame")
        if (frames[0].height, frames[0].width) != self._size:
            raise ValueError(f"it has {frames[0].height}x{frames[0].width} pixels")
        return frames[0]

    def copy_pixels(self, frame: Any, picture: Array) -> None:
        """Fill a grey or RGB picture, whose channels are last, from a decoded frame."""
        height, width, channels = picture.shape
        if channels == 3:
            frame = self._to_rgb.reformat(frame, format="rgb24", **self._one_thread)
        plane = frame.planes[0]
        lines = np.frombuffer(plane, np.uint8).reshape(-1, plane.line_size)
        picture[:] = lines[:height, : width * channels].reshape(picture.shape)
