"""The codecs (raw, Zstd and JPEG) that turn a chunk of rows into bytes on disk, and back.

A chunk is a run of consecutive rows that is encoded as a unit. Every array in a store has one
codec. `store.codec_selection` decides which one a field gets.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar

import numpy as np

from replaytool import jpeg
from replaytool.fields import Array
from replaytool.lazy import late_import
from replaytool.wording import short_repr

LITTLE_ENDIAN = {"name": "bytes", "configuration": {"endian": "little"}}
LARGE_FRAME_BYTES = 32 << 10


class Codec(ABC):
    """A way of storing chunks. `str(codec)` is the name that users see, such as "jpeg:90".

    Attributes:
        name: The codec's name, without any quality.
        is_plain: Whether rows have the same bytes on disk as in memory, so they can be
            memory-mapped.
        is_lossy: Whether decoding only approximates the rows. Such a codec cannot detect damage
            itself, so a checksum follows each of its chunks in a shard.
        least_gain: The lowest compression ratio to expect. A shard may hold this many times the
            rows of a raw one.
        typical_compression: A typical compression ratio, for estimating the cost of a copy.
    """

    name: ClassVar[str]
    is_plain: ClassVar[bool] = False
    is_lossy: ClassVar[bool] = False
    least_gain: ClassVar[int] = 1
    typical_compression: ClassVar[int] = 1

    def __str__(self) -> str:
        return self.name

    @abstractmethod
    def encode(self, chunk: Array) -> bytes | Array:
        """Return the stored form of one whole chunk, which is given as a flat uint8 array."""

    @abstractmethod
    def decode_into(self, out: Array | memoryview, data: bytes | memoryview) -> None:
        """Decode one whole chunk into `out`. Raise ValueError if the data is damaged."""

    def chunk_rows(self, row_bytes: int, default: int) -> int:
        """Return how many rows a chunk should have, given the `default` for raw rows."""
        return default

    def zarr_metadata(self, itemsize: int) -> list[dict[str, Any]]:
        """Return the list of Zarr codecs with which other libraries can decode a chunk."""
        return [LITTLE_ENDIAN if itemsize > 1 else {"name": "bytes"}]


@dataclass(frozen=True)
class Raw(Codec):
    """No compression. Readers can map these rows into memory without copying them."""

    name = "raw"
    is_plain = True

    def encode(self, chunk: Array) -> Array:
        return chunk

    def decode_into(self, out: Array | memoryview, data: bytes | memoryview) -> None:
        memoryview(out)[:] = data  # type: ignore[arg-type, unused-ignore]


@dataclass(frozen=True)
class Zstd(Codec):
    """Lossless Zstandard compression."""

    name = "zstd"

    def encode(self, chunk: Array) -> bytes:
        return bytes(_zstd().Zstd(**_ZSTD_OPTIONS).encode(chunk))

    def decode_into(self, out: Array | memoryview, data: bytes | memoryview) -> None:
        try:
            _zstd().decompress(data, np.asarray(out))
        except (RuntimeError, OverflowError) as error:
            raise ValueError(error) from error

    def chunk_rows(self, row_bytes: int, default: int) -> int:
        """Return 1 for large rows, and at least 16 for small ones.

        Small frames compress much better together with their neighbours. Large ones gain little,
        and reading one would mean decoding all the others in its chunk.
        """
        return 1 if row_bytes >= LARGE_FRAME_BYTES else max(default, 16)

    def zarr_metadata(self, itemsize: int) -> list[dict[str, Any]]:
        zstd = {"name": "zstd", "configuration": _ZSTD_OPTIONS}
        return [*super().zarr_metadata(itemsize), zstd]


@dataclass(frozen=True)
class Jpeg(Codec):
    """Lossy compression, in which each chunk is one frame, stored as a JPEG file.

    Attributes:
        frame_shape: The shape of one row.
        quality: The quality of the frames, if replaytool encoded them all at the same one.
        asked: The quality that the user gave when creating the store, if any. Appends use it too,
            so that equal frames get equal bytes, which is how duplicate episodes are recognised.
    """

    frame_shape: tuple[int, ...]
    quality: int | None
    asked: int | None = None

    name = "jpeg"
    is_lossy = True
    least_gain = 4
    typical_compression = 16

    def __str__(self) -> str:
        return f"jpeg:{self.quality}" if self.quality else "jpeg"

    def encode(self, chunk: Array) -> bytes:
        return jpeg.encode(chunk.reshape(self.frame_shape), self.quality or jpeg.DEFAULT_QUALITY)

    def decode_into(self, out: Array | memoryview, data: bytes | memoryview) -> None:
        jpeg.decode_into(np.ndarray(self.frame_shape, np.uint8, out), data)

    def chunk_rows(self, row_bytes: int, default: int) -> int:
        return 1

    def zarr_metadata(self, itemsize: int) -> list[dict[str, Any]]:
        to_channels_last = {"name": "transpose", "configuration": {"order": [0, 2, 3, 1]}}
        jpeg_codec = {"name": "imagecodecs_jpeg", "configuration": {}}
        if jpeg.is_channel_first(self.frame_shape):
            return [to_channels_last, jpeg_codec]
        return [jpeg_codec]


def parse_codec(text: str, dtype: str, row_shape: tuple[int, ...], asked: int | None) -> Codec:
    """Return the codec whose `str` is `text`. Raise ValueError if there is none for such rows."""
    name, _, quality = text.partition(":")
    if name == Jpeg.name and dtype == "uint8" and jpeg.picture_shape(row_shape):
        return Jpeg(row_shape, int(quality) if quality else None, asked)
    for codec in (Raw(), Zstd()):
        if text == codec.name:
            return codec
    raise ValueError(f"there is no codec {short_repr(text)} for {dtype} rows of shape {row_shape}")


_ZSTD_OPTIONS = {"level": 3, "checksum": True}


@cache
def _zstd() -> Any:
    return late_import("numcodecs.zstd")
