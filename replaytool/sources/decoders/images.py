"""Decoding the PNG, JPEG and TIFF files that replays embed."""

import io
import struct
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from replaytool import jpeg
from replaytool.errors import require
from replaytool.fields import Array
from replaytool.jpeg import Jpegs
from replaytool.lazy import cached
from replaytool.sources.errors import MalformedError

MAX_PIXELS = 1 << 26
JPEG_MAGIC = b"\xff\xd8\xff"
PNG_MAGIC = b"\x89PNG"
_PADDED = "extraneous bytes before marker"  # as webcams write them, with every pixel whole


def decode(data: bytes, extra: str, mode: str | None = None) -> Array:
    image_module = require("PIL.Image", extra)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", image_module.DecompressionBombWarning)
        with image_module.open(io.BytesIO(data), formats=("PNG", "JPEG", "TIFF")) as image:
            if image.width * image.height > MAX_PIXELS:
                raise MalformedError(f"an image of {image.size} pixels is past the limit of 2**26")
            if not mode and image.mode.startswith("RGB") and ";16" in str(image.tile):
                cause = "an image has 16 bits in each colour, and only 8 would be read"
                raise MalformedError(cause, "Leave its field out with --fields")
            mode = mode or ("RGB" if image.mode == "P" else image.mode)
            if mode == "I" and image.format == "PNG":  # 16 bits, which Pillow widens before 10.3
                return np.asarray(image).astype(np.uint16)
            return np.asarray(image if image.mode == mode else image.convert(mode))


def layout_of(file: bytes, extra: str) -> tuple[tuple[int, ...], np.dtype[Any]]:
    """The shape and dtype that `decode` would give."""
    if (stated := _jpeg_shape(file)) is None or stated[0] * stated[1] > MAX_PIXELS:
        image = decode(file, extra)
        return image.shape, image.dtype
    return stated if stated[2] == 3 else stated[:2], np.dtype(np.uint8)


@dataclass(frozen=True)
class Images:
    """Rows that are each an image file, seen as the images. JPEG files come along where they can.

    `files` gives those of some rows. `other` decodes any that is not a JPEG file of the right size.
    `is_bgr` says that the files have red and blue exchanged. `is_lazy` says that the pixels are
    unlikely to be wanted, so that files which can be kept need only be checked.
    """

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    files: Callable[[slice], Sequence[bytes]]
    other: Callable[[bytes], Array]
    is_bgr: bool = False
    is_lazy: bool = False

    def __getitem__(self, rows: slice) -> Array | Jpegs:
        files = self.files(rows)
        if self.is_lazy and not self.is_bgr and all(map(self._is_sound_jpeg, files)):
            return Jpegs(files, self.shape[1:])
        pixels = np.empty((len(files), *self.shape[1:]), self.dtype)
        kept = [
            self._decode_into(frame, file, f"image {number} of {self.name!r}")
            for number, (frame, file) in enumerate(zip(pixels, files, strict=True), rows.start or 0)
        ]
        return Jpegs(kept, self.shape[1:], pixels) if any(kept) else pixels

    def _is_sound_jpeg(self, file: bytes) -> bool:
        if self.dtype != np.uint8 or _jpeg_shape(file) != self._picture:
            return False
        try:
            jpeg.check(file)
        except ValueError:
            return False
        return True

    @cached
    def _picture(self) -> tuple[int, ...]:
        """The height, width and channels that a file must have, or nothing if none would do."""
        shape = self.shape[1:]
        return () if jpeg.is_channel_first(shape) else (*shape, 1) if len(shape) == 2 else shape

    def _decode_into(self, frame: Array, file: bytes, which: str) -> bytes | None:
        """Returns the file if every JPEG decoder would give this frame for it."""
        wanted = self._picture
        is_bgr = self.is_bgr and wanted[2:] == (3,)
        stated = _jpeg_shape(file) if self.dtype == np.uint8 else None
        if stated and wanted in (stated, (*stated[:2], 3)):
            try:
                jpeg.decode_into(frame, file, "BGR" if is_bgr else "RGB")
            except ValueError as error:
                if _PADDED not in str(error):
                    raise MalformedError(f"{which} is a broken JPEG file ({error})") from error
            else:
                return file if wanted == stated and not is_bgr else None
        try:
            image = self.other(file)
        except (OSError, SyntaxError) as error:
            raise MalformedError(f"{which} is not a whole PNG or JPEG file") from error
        if (image.squeeze().shape, image.dtype) != (frame.squeeze().shape, frame.dtype):
            raise MalformedError(
                f"{which} is {image.dtype} {image.shape}, not {frame.dtype} {frame.shape}"
            )
        frame[:] = (image[..., ::-1] if is_bgr else image).reshape(frame.shape)
        return None


def _jpeg_shape(file: bytes) -> tuple[int, int, int] | None:
    """None unless it is a JPEG file of a kind that a store can hold."""
    try:
        shape = jpeg.stated_shape(file) if file.startswith(JPEG_MAGIC) else None
    except ValueError:
        return None
    return shape if shape and shape[2] in (1, 3) else None


def split_pngs(data: bytes) -> list[bytes]:
    """PNG files that lie back to back. Searching for the signature could find it in pixels."""
    files, start, offset = [], 0, 8
    while start < len(data):
        length, kind = struct.unpack_from(">I4s", data, offset)
        offset += 12 + length
        if kind == b"IEND":
            files.append(data[start:offset])
            start, offset = offset, offset + 8
    return files
