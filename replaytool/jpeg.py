"""Frames as JPEG files. A frame is uint8, and grey or RGB, with its channels first or last."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np

from replaytool.fields import Array
from replaytool.lazy import late_import

DEFAULT_QUALITY = 90
MAX_SIDE = 65500
_FULL_COLOUR_FROM = 95  # at such qualities, halving the colours' resolution would be the main loss
_LUMA_TABLE = slice(20, 89)  # of a file that `encode` wrote


def picture_shape(shape: tuple[int, ...]) -> tuple[int, int, int] | None:
    """The height, width and channels of a frame, if a JPEG file can hold it."""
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
    picture = np.ascontiguousarray(_as_picture(frame))
    if picture.shape[2] == 1:
        return bytes(_library().encode_jpeg(picture, quality, "GRAY", "Gray"))
    subsampling = "444" if quality >= _FULL_COLOUR_FROM else "420"
    return bytes(_library().encode_jpeg(picture, quality, "RGB", subsampling))


def decode_into(frame: Array, file: bytes | memoryview, order: str = "RGB") -> None:
    """Raises ValueError for any flaw, even one that viewers would paint over in grey."""
    picture = _as_picture(frame)
    room = picture if picture.flags.c_contiguous else None
    decoded = _library().decode_jpeg(file, order if picture.shape[2] == 3 else "GRAY", buffer=room)
    if decoded.shape != picture.shape:
        raise ValueError(f"it has {decoded.shape[0]}x{decoded.shape[1]} pixels")
    if room is None:
        picture[:] = decoded


def check(file: bytes) -> None:
    """Finds the flaws that `decode_into` would, in half the time, by decoding to a small size."""
    _library().decode_jpeg(file, "GRAY", min_height=1, min_width=1)


def round_trip(frame: Array, file: bytes) -> Array:
    """What a frame's file decodes to."""
    decoded = np.empty(frame.shape, np.uint8)
    decode_into(decoded, file)
    return decoded


def stated_shape(file: bytes) -> tuple[int, int, int]:
    """The height, width and channels in a file's header. Raises ValueError if it has none."""
    try:
        height, width, colours, _ = _library().decode_jpeg_header(file)
    except KeyError:
        raise ValueError("its colours are sampled in an unknown way") from None
    return height, width, {"Gray": 1, "YCbCr": 3, "RGB": 3}.get(colours, 4)


def quality_of(file: bytes) -> int | None:
    """The quality at which `encode` wrote a file."""
    return _qualities().get(file[_LUMA_TABLE])


def squared_error(first: Array, second: Array) -> float:
    """The mean over all values."""
    errors = np.subtract(first, second, dtype=np.int16).reshape(-1)
    return int(np.einsum("i,i", errors, errors, dtype=np.int64)) / errors.size


def psnr(mean_squared_error: float) -> float:
    return float(10 * np.log10(255**2 / mean_squared_error)) if mean_squared_error else np.inf


@dataclass(frozen=True)
class Jpegs:
    """A block of frames that came as JPEG files, which a store may keep. NumPy sees the pixels.

    A file is None where it would not decode to its frame. Without `pixels`, all are there and
    known to be sound. A store, whose files are `is_stored`, may know their `quality`.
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


def _as_picture(frame: Array) -> Array:
    if frame.ndim == 2:
        return frame[..., None]
    return frame.transpose(1, 2, 0) if is_channel_first(frame.shape) else frame


@cache
def _qualities() -> dict[bytes, int]:
    blank = np.zeros((8, 8), np.uint8)
    return {encode(blank, quality)[_LUMA_TABLE]: quality for quality in range(1, 101)}


@cache
def _library() -> Any:
    return late_import("simplejpeg")
