"""Decoding the PNG, JPEG and TIFF images that replays embed.

`decode` reads one image. `Images` presents a column of encoded images as an array of pixels, and
keeps the original JPEG bytes where it can, so that a store can hold them without compressing them
again. `extra` is always the name of the replaytool extra to suggest if Pillow is missing.
"""

import io
import struct
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from replaytool.errors import require
from replaytool.fields import Array
from replaytool.frames import EncodedFrames
from replaytool.images import is_channel_first
from replaytool.layout.codecs import jpeg
from replaytool.lazy import cached
from replaytool.sources.errors import MalformedError
from replaytool.wording import short_repr

MAX_PIXELS = 1 << 26
JPEG_MAGIC = b"\xff\xd8\xff"
PNG_MAGIC = b"\x89PNG"
# libjpeg says this of the padding that some webcams write. Every pixel of such a file is intact.
_PADDING_COMPLAINT = "extraneous bytes before marker"


def decode(data: bytes, extra: str, mode: str | None = None) -> Array:
    """Return the pixels of an encoded image, converted to a Pillow `mode` if one is given."""
    image_module = require("PIL.Image", extra)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", image_module.DecompressionBombWarning)
        with image_module.open(io.BytesIO(data), formats=("PNG", "JPEG", "TIFF")) as image:
            if image.width * image.height > MAX_PIXELS:
                raise MalformedError(
                    f"an image of {image.size} pixels is past the limit of 2**26",
                    "Save the images at a smaller size",
                )
            if not mode and image.mode.startswith("RGB") and ";16" in str(image.tile):
                cause = "an image has 16 bits in each colour channel, of which only 8 can be read"
                raise MalformedError(cause, "Use --fields to keep only the other fields")
            mode = mode or ("RGB" if image.mode == "P" else image.mode)
            if mode == "I" and image.format == "PNG":  # 16 bits, which Pillow widens before 10.3
                return np.asarray(image).astype(np.uint16)
            return np.asarray(image if image.mode == mode else image.convert(mode))


def layout_of(file: bytes, extra: str) -> tuple[tuple[int, ...], np.dtype[Any]]:
    """Return the shape and dtype that `decode` would give, using only the header of a JPEG file."""
    stated = _jpeg_shape(file)
    if stated is None or stated[0] * stated[1] > MAX_PIXELS:
        image = decode(file, extra)
        return image.shape, image.dtype
    shape = stated if stated[2] == 3 else stated[:2]
    return shape, np.dtype(np.uint8)


@dataclass(frozen=True)
class Images:
    """A column of encoded images, which are decoded when it is sliced.

    A slice is `EncodedFrames` if the store could keep any of its JPEG files unchanged, and
    otherwise an array of pixels.

    Attributes:
        name: The column's name, for messages.
        shape: The number of images, followed by the shape of one.
        dtype: The dtype of the pixels.
        files: A function that returns the encoded images in a slice of rows.
        other: A function that decodes any image that is not a JPEG file of the expected size.
        is_bgr: Whether the images were saved with red and blue exchanged.
        is_lazy: Whether the pixels are unlikely to be needed, so that JPEG files which can be kept
            are only checked, and not decoded.
    """

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    files: Callable[[slice], Sequence[bytes]]
    other: Callable[[bytes], Array]
    is_bgr: bool = False
    is_lazy: bool = False

    def __getitem__(self, rows: slice) -> Array | EncodedFrames:
        files = self.files(rows)
        if self.is_lazy and not self.is_bgr and all(map(self._is_valid_jpeg, files)):
            return EncodedFrames(files, jpeg.Jpeg(self.shape[1:]))
        pixels = np.empty((len(files), *self.shape[1:]), self.dtype)
        name = short_repr(self.name)
        kept = [
            self._decode_into(frame, file, f"image {number} of {name}")
            for number, (frame, file) in enumerate(zip(pixels, files, strict=True), rows.start or 0)
        ]
        return EncodedFrames(kept, jpeg.Jpeg(self.shape[1:]), (), pixels) if any(kept) else pixels

    def _is_valid_jpeg(self, file: bytes) -> bool:
        if self.dtype != np.uint8 or _jpeg_shape(file) != self._expected_jpeg_shape:
            return False
        try:
            jpeg.check(file)
        except ValueError:
            return False
        return True

    @cached
    def _expected_jpeg_shape(self) -> tuple[int, ...]:
        """The height, width and channels that a JPEG file must have, or () if none can match."""
        shape = self.shape[1:]
        if is_channel_first(shape):
            return ()
        return (*shape, 1) if len(shape) == 2 else shape

    def _decode_into(self, frame: Array, file: bytes, label: str) -> bytes | None:
        """Decode one image into `frame`, and return its bytes if the store can keep them.

        It can if they are a JPEG file for which any decoder would give this frame.
        """
        wanted = self._expected_jpeg_shape
        is_bgr = self.is_bgr and wanted[2:] == (3,)
        stated = _jpeg_shape(file) if self.dtype == np.uint8 else None
        if stated and wanted in (stated, (*stated[:2], 3)):
            try:
                jpeg.decode_into(frame, file, "BGR" if is_bgr else "RGB")
            except ValueError as error:
                if _PADDING_COMPLAINT not in str(error):
                    raise MalformedError(f"{label} is a broken JPEG file ({error})") from error
            else:
                return file if wanted == stated and not is_bgr else None
        try:
            image = self.other(file)
        except (OSError, SyntaxError) as error:
            raise MalformedError(f"{label} is not a complete PNG or JPEG file") from error
        if (image.squeeze().shape, image.dtype) != (frame.squeeze().shape, frame.dtype):
            raise MalformedError(
                f"{label} is {image.dtype} {image.shape}, not {frame.dtype} {frame.shape}",
                "Give all the images of a field the same size and dtype",
            )
        if is_bgr:
            image = image[..., ::-1]
        frame[:] = image.reshape(frame.shape)
        return None


def _jpeg_shape(file: bytes) -> tuple[int, int, int] | None:
    """Return the shape in a JPEG header, or None unless it is a JPEG with 1 or 3 channels."""
    try:
        shape = jpeg.stated_shape(file) if file.startswith(JPEG_MAGIC) else None
    except ValueError:
        return None
    return shape if shape and shape[2] in (1, 3) else None


def split_pngs(data: bytes) -> list[bytes]:
    """Split concatenated PNG files into a list.

    It follows each file's chunks, because the PNG signature could also occur in pixel data.
    """
    files = []
    start = 0
    offset = 8  # past the signature
    while start < len(data):
        length, kind = struct.unpack_from(">I4s", data, offset)
        offset += 12 + length  # a chunk's length, type and checksum take 12 bytes
        if kind == b"IEND":
            files.append(data[start:offset])
            start = offset
            offset += 8
    return files
