"""How the rows of a chunk become bytes on disk, and come back."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar

from replaytool.fields import Array
from replaytool.system import late_import

LITTLE_ENDIAN = {"name": "bytes", "configuration": {"endian": "little"}}


class Codec(ABC):
    """`is_plain` says that rows lie on disk as in memory, so that any of them can be mapped."""

    is_plain: ClassVar[bool] = False

    @abstractmethod
    def encode(self, chunk: Array) -> bytes | Array:
        """The stored form of one whole chunk, which is given as flat bytes."""

    @abstractmethod
    def decode_into(self, out: Array | memoryview, data: bytes) -> None:
        """Fill the bytes of one whole chunk. Raises ValueError if the data is damaged."""

    def least_chunk_rows(self, row_bytes: int) -> int:
        return 1

    def zarr_metadata(self, itemsize: int) -> list[dict[str, Any]]:
        return [LITTLE_ENDIAN if itemsize > 1 else {"name": "bytes"}]


@dataclass(frozen=True)
class Raw(Codec):
    is_plain = True

    def encode(self, chunk: Array) -> Array:
        return chunk

    def decode_into(self, out: Array | memoryview, data: bytes) -> None:
        memoryview(out)[:] = data  # type: ignore[arg-type, unused-ignore]


@dataclass(frozen=True)
class Zstd(Codec):
    level: int = 3

    def encode(self, chunk: Array) -> bytes:
        return bytes(_zstd(self.level).encode(chunk))

    def decode_into(self, out: Array | memoryview, data: bytes) -> None:
        try:
            _zstd(self.level).decode(data, out)
        except (RuntimeError, OverflowError) as error:
            raise ValueError(error) from error

    def least_chunk_rows(self, row_bytes: int) -> int:
        """Zstd finds most of its gain between neighbouring frames."""
        return min(16, (4 << 20) // row_bytes)

    def zarr_metadata(self, itemsize: int) -> list[dict[str, Any]]:
        zstd = {"name": "zstd", "configuration": {"level": self.level, "checksum": True}}
        return [*super().zarr_metadata(itemsize), zstd]


@cache
def _zstd(level: int) -> Any:
    return late_import("numcodecs").Zstd(level=level, checksum=True)
