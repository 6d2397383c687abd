"""Decoding the PNG, JPEG and TIFF files that replays embed."""

import io
import struct
import warnings

import numpy as np

from replaytool.errors import require
from replaytool.fields import Array
from replaytool.sources.blame import MalformedError

MAX_PIXELS = 1 << 26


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
            return np.asarray(image if image.mode == mode else image.convert(mode))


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
