"""Decoding the PNG and JPEG files that replays embed."""

import io
import struct
import warnings

import numpy as np

from replaytool.errors import require
from replaytool.fields import Array

MAX_PIXELS = 1 << 26


def decode(data: bytes, extra: str, mode: str | None = None) -> Array:
    image_module = require("PIL.Image", extra)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", image_module.DecompressionBombWarning)
        with image_module.open(io.BytesIO(data), formats=("PNG", "JPEG")) as image:
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(f"an image of {image.size} pixels is past the limit of 2**26")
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
