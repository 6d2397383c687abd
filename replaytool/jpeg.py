"""Encoding and decoding of single frames as JPEG, for image fields that are stored lossily.

A frame is a uint8 array, grey or RGB, with its channels first or last. A "file" here is the bytes
of one JPEG image. `Jpegs` carries a source's own JPEG files through a conversion, so that a store
can keep them without encoding them a second time.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np

from replaytool.fields import Array
from replaytool.lazy import late_import

DEFAULT_QUALITY = 90
MAX_SIDE = 65500
# From this quality on, chroma subsampling would be the main loss, so it is turned off.
_FULL_COLOUR_FROM = 95
_LUMA_TABLE = slice(20, 89)  # where `encode` puts the quantisation table for brightness


def picture_shape(shape: tuple[int, ...]) -> tuple[int, int, int] | None:
    """Return the height, width and channels of a frame, or None if JPEG cannot hold it."""
    if len(shape) == 2:
        shape = (*shape, 1)
    elif is_channel_first(shape):
        shape = (*shape[1:], shape[0])
    if len(shape) != 3 or shape[2] not in (1, 3) or max(shape) > MAX_SIDE:
        return None
    return shape[0], shape[1], shape[2]


def is_channel_first(shape: tuple[int, ...]) -> bool:
    return len(shape) == 3 and shape[0] in (1, 3) and shape[2] not in (1, 3)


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
    """Raise ValueError for the damage that `decode_into` finds. A small decode halves the time."""
    _simplejpeg().decode_jpeg(file, "GRAY", min_height=1, min_width=1)


def round_trip(frame: Array, file: bytes) -> Array:
    """Return the decoded `file`, as a new array with the shape of `frame`."""
    decoded = np.empty(frame.shape, np.uint8)
    decode_into(decoded, file)
    return decoded


def stated_shape(file: bytes) -> tuple[int, int, int]:
    """Return the height, width and channels in a file's header, or raise ValueError."""
    try:
        height, width, colours, _ = _simplejpeg().decode_jpeg_header(file)
    except KeyError:
        raise ValueError("it uses an unknown kind of chroma subsampling") from None
    return height, width, {"Gray": 1, "YCbCr": 3, "RGB": 3}.get(colours, 4)


def quality_of(file: bytes) -> int | None:
    """Return the quality at which `encode` wrote a file, or None if no quality matches it."""
    return _quality_by_table().get(file[_LUMA_TABLE])


def squared_error(first: Array, second: Array) -> float:
    """Return the mean squared difference between two uint8 arrays."""
    errors = np.subtract(first, second, dtype=np.int16).reshape(-1)
    return int(np.einsum("i,i", errors, errors, dtype=np.int64)) / errors.size


def psnr(mean_squared_error: float) -> float:
    """Return the peak signal-to-noise ratio of 8-bit images, in decibels."""
    return float(10 * np.log10(255**2 / mean_squared_error)) if mean_squared_error else np.inf


@dataclass(frozen=True)
class Jpegs:
    """A block of frames that the source held as JPEG files. `np.asarray` gives the pixels.

    Attributes:
        files: Each frame's JPEG file, or None where that file would not decode to the frame.
        frame_shape: The shape of one decoded frame.
        pixels: The decoded frames. If this is None, every file is present and known to be valid.
        quality: The quality at which the files were encoded, if they come from a store that knows.
        is_stored: Whether the files come from a replaytool store.
    """

    files: Sequence[bytes | None]
    frame_shape: tuple[int, ...]
    pixels: Array | None = None
    quality: int | None = None
    is_stored: bool = False

    dtype = np.dtype(np.uint8)

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.files), *self.frame_shape

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, rows: slice) -> "Jpegs":
        pixels = None if self.pixels is None else self.pixels[rows]
        return replace(self, files=self.files[rows], pixels=pixels)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if self.pixels is not None:
            return np.array(self.pixels, dtype) if copy else np.asarray(self.pixels, dtype)
        pixels = np.empty(self.shape, np.uint8)
        for frame, file in zip(pixels, self.files, strict=True):
            decode_into(frame, file or b"")
        return np.asarray(pixels, dtype)


def channels_last(frame: Array) -> Array:
    """Return a view of a frame with the axes height, width and channels."""
    if frame.ndim == 2:
        return frame[..., None]
    return frame.transpose(1, 2, 0) if is_channel_first(frame.shape) else frame


@cache
def _quality_by_table() -> dict[bytes, int]:
    blank = np.zeros((8, 8), np.uint8)
    return {encode(blank, quality)[_LUMA_TABLE]: quality for quality in range(1, 101)}


@cache
def _simplejpeg() -> Any:
    return late_import("simplejpeg")
