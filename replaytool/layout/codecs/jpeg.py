"""The `jpeg` codec, in which each frame is a JPEG file, and functions that handle such files.

A frame is a uint8 array, grey or RGB, with its channels first or last. The formats whose replays
embed JPEG files use the functions too.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from replaytool.fields import Array
from replaytool.frames import Chunk
from replaytool.images import channels_last, is_channel_first, squared_error
from replaytool.layout.codecs.base import LossyCodec, Stream
from replaytool.lazy import late_import

# From this quality on, chroma subsampling would be the main loss, so it is turned off.
_FULL_COLOUR_FROM = 95
_LUMA_TABLE = slice(20, 89)  # where `encode` puts the quantisation table for brightness
# How much the pixels from two builds of the JPEG library may differ, on a scale of 0 to 255.
_MAX_ERROR = 2
_MAX_MEAN_SQUARED_ERROR = 0.1


@dataclass(frozen=True)
class Jpeg(LossyCodec):
    """Lossy compression in which each frame stands alone, as a JPEG file."""

    name = "jpeg"
    label = "JPEG"
    format_version = 2
    default_quality = 90
    max_side = 65500
    least_gain = 4
    typical_compression = 16

    def zarr_metadata(self, itemsize: int) -> list[dict[str, Any]]:
        to_channels_last = {"name": "transpose", "configuration": {"order": [0, 2, 3, 1]}}
        jpeg_codec = {"name": "imagecodecs_jpeg", "configuration": {}}
        if is_channel_first(self.frame_shape):
            return [to_channels_last, jpeg_codec]
        return [jpeg_codec]

    def encode_group(self, frames: Sequence[Array]) -> list[bytes]:
        return [encode(frame, self.quality or self.default_quality) for frame in frames]

    def decode_group(self, chunks: Sequence[Chunk], frames: Sequence[Array | None]) -> None:
        for chunk, frame in zip(chunks, frames, strict=True):
            if frame is not None:
                decode_into(frame, chunk)

    def is_encoding_of(self, frame: Array, chunk: Chunk, decoded: Array) -> bool:
        """Encode the frame again at the same quality, and compare the two results."""
        if quality := _quality_by_table().get(bytes(chunk[_LUMA_TABLE])):
            again = encode(frame, quality)
            if again == chunk or _agree(self.decoded([again])[0], decoded):
                return True
        return _agree(frame, decoded)

    @property
    def stream(self) -> Stream:
        return Stream("mjpeg", "yuvj420p")


def encode(frame: Array, quality: int) -> bytes:
    """Return a frame as a JPEG file, at a quality from 1 to 100."""
    picture = np.ascontiguousarray(channels_last(frame))
    if picture.shape[2] == 1:
        return bytes(_simplejpeg().encode_jpeg(picture, quality, "GRAY", "Gray"))
    subsampling = "444" if quality >= _FULL_COLOUR_FROM else "420"
    return bytes(_simplejpeg().encode_jpeg(picture, quality, "RGB", subsampling))


def decode_into(frame: Array, file: bytes | memoryview, order: str = "RGB") -> None:
    """Decode a JPEG file into the array `frame`, with its colour channels in the given order.

    Raises ValueError for any damage, even the kind that image viewers hide by filling in grey.
    """
    picture = channels_last(frame)
    buffer = picture if picture.flags.c_contiguous else None
    decoded = _simplejpeg().decode_jpeg(
        file, order if picture.shape[2] == 3 else "GRAY", buffer=buffer
    )
    if decoded.shape != picture.shape:
        raise ValueError(f"it has {decoded.shape[0]}x{decoded.shape[1]} pixels")
    if buffer is None:
        picture[:] = decoded


def check(file: bytes) -> None:
    """Raise ValueError if a file is damaged. It decodes at a small scale, which halves the time."""
    _simplejpeg().decode_jpeg(file, "GRAY", min_height=1, min_width=1)


def stated_shape(file: bytes) -> tuple[int, int, int]:
    """Return the height, width and channels in a file's header, or raise ValueError."""
    try:
        height, width, colours, _ = _simplejpeg().decode_jpeg_header(file)
    except KeyError:
        raise ValueError("it uses an unknown kind of chroma subsampling") from None
    return height, width, {"Gray": 1, "YCbCr": 3, "RGB": 3}.get(colours, 4)


def _agree(first: Array, second: Array) -> bool:
    """Return whether two frames differ by no more than two builds of the JPEG library may."""
    largest = np.abs(np.subtract(first, second, dtype=np.int16)).max()
    return largest <= _MAX_ERROR and squared_error(first, second) <= _MAX_MEAN_SQUARED_ERROR


@cache
def _quality_by_table() -> dict[bytes, int]:
    blank = np.zeros((8, 8), np.uint8)
    return {encode(blank, quality)[_LUMA_TABLE]: quality for quality in range(1, 101)}


@cache
def _simplejpeg() -> Any:
    return late_import("simplejpeg")
