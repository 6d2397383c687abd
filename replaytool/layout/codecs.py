"""How the rows of a chunk become bytes on disk, and come back."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar

import numpy as np

from replaytool import jpeg
from replaytool.fields import Array
from replaytool.lazy import late_import

LITTLE_ENDIAN = {"name": "bytes", "configuration": {"endian": "little"}}
LARGE_FRAME_BYTES = 32 << 10


class Codec(ABC):
    """`str` gives the name that users see.

    `is_plain` says that rows lie on disk as in memory, so that any of them can be mapped. A codec
    that `is_lossy` cannot tell damage from data, so in a shard a checksum follows each chunk.
    """

    name: ClassVar[str]
    is_plain: ClassVar[bool] = False
    is_lossy: ClassVar[bool] = False
    least_gain: ClassVar[int] = 1  # a shard may hold this many times the rows of a raw one
    usual_gain: ClassVar[int] = 1  # for judging what it costs to copy a shard

    def __str__(self) -> str:
        return self.name

    @abstractmethod
    def encode(self, chunk: Array) -> bytes | Array:
        """The stored form of one whole chunk, which is given as flat bytes."""

    @abstractmethod
    def decode_into(self, out: Array | memoryview, data: bytes | memoryview) -> None:
        """Fill the bytes of one whole chunk. Raises ValueError if the data is damaged."""

    def chunk_rows(self, row_bytes: int, usual: int) -> int:
        return usual

    def zarr_metadata(self, itemsize: int) -> list[dict[str, Any]]:
        return [LITTLE_ENDIAN if itemsize > 1 else {"name": "bytes"}]


@dataclass(frozen=True)
class Raw(Codec):
    name = "raw"
    is_plain = True

    def encode(self, chunk: Array) -> Array:
        return chunk

    def decode_into(self, out: Array | memoryview, data: bytes | memoryview) -> None:
        memoryview(out)[:] = data  # type: ignore[arg-type, unused-ignore]


@dataclass(frozen=True)
class Zstd(Codec):
    name = "zstd"

    def encode(self, chunk: Array) -> bytes:
        return bytes(_zstd().Zstd(**_ZSTD_OPTIONS).encode(chunk))

    def decode_into(self, out: Array | memoryview, data: bytes | memoryview) -> None:
        try:
            _zstd().decompress(data, np.asarray(out))
        except (RuntimeError, OverflowError) as error:
            raise ValueError(error) from error

    def chunk_rows(self, row_bytes: int, usual: int) -> int:
        """Small frames gain most from their neighbours. Large ones gain little, and cost much."""
        return 1 if row_bytes >= LARGE_FRAME_BYTES else max(usual, 16)

    def zarr_metadata(self, itemsize: int) -> list[dict[str, Any]]:
        zstd = {"name": "zstd", "configuration": _ZSTD_OPTIONS}
        return [*super().zarr_metadata(itemsize), zstd]


@dataclass(frozen=True)
class Jpeg(Codec):
    """A file for each frame. It has a `quality` only if all were encoded here, at that one.

    `asked` is the quality that the store was made with, if its maker gave one. Appends follow it,
    so that the same frames always get the same bytes, by which duplicates are known.
    """

    frame_shape: tuple[int, ...]
    quality: int | None
    asked: int | None = None

    name = "jpeg"
    is_lossy = True
    least_gain = 4
    usual_gain = 16

    def __str__(self) -> str:
        return f"jpeg:{self.quality}" if self.quality else "jpeg"

    def encode(self, chunk: Array) -> bytes:
        return jpeg.encode(chunk.reshape(self.frame_shape), self.quality or jpeg.DEFAULT_QUALITY)

    def decode_into(self, out: Array | memoryview, data: bytes | memoryview) -> None:
        jpeg.decode_into(np.ndarray(self.frame_shape, np.uint8, out), data)

    def chunk_rows(self, row_bytes: int, usual: int) -> int:
        return 1

    def zarr_metadata(self, itemsize: int) -> list[dict[str, Any]]:
        to_last = {"name": "transpose", "configuration": {"order": [0, 2, 3, 1]}}
        files = {"name": "imagecodecs_jpeg", "configuration": {}}
        return [to_last, files] if jpeg.is_channel_first(self.frame_shape) else [files]


def codec_named(text: str, dtype: str, row_shape: tuple[int, ...], asked: int | None) -> Codec:
    """The codec whose `str` this is. Raises ValueError if there is none for such rows."""
    name, _, quality = text.partition(":")
    if name == Jpeg.name and dtype == "uint8" and jpeg.picture_shape(row_shape):
        return Jpeg(row_shape, int(quality) if quality else None, asked)
    for codec in (Raw(), Zstd()):
        if text == codec.name:
            return codec
    raise ValueError(f"there is no codec {text!r} for {dtype} {row_shape}")


_ZSTD_OPTIONS = {"level": 3, "checksum": True}


@cache
def _zstd() -> Any:
    return late_import("numcodecs.zstd")
