"""The codecs that lose nothing: `raw` and `zstd`."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from replaytool.fields import Array
from replaytool.layout.codecs.base import Codec
from replaytool.lazy import late_import

_LARGE_FRAME_BYTES = 32 << 10
_ZSTD_OPTIONS = {"level": 3, "checksum": True}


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
        return 1 if row_bytes >= _LARGE_FRAME_BYTES else max(default, 16)

    def zarr_metadata(self, itemsize: int) -> list[dict[str, Any]]:
        zstd = {"name": "zstd", "configuration": _ZSTD_OPTIONS}
        return [*super().zarr_metadata(itemsize), zstd]


@cache
def _zstd() -> Any:
    return late_import("numcodecs.zstd")
