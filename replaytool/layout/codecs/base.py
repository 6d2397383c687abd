"""The interfaces of codecs: `Codec` for any array, and `LossyCodec` for images."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from replaytool.fields import Array
from replaytool.frames import Chunk
from replaytool.images import picture_shape

LITTLE_ENDIAN = {"name": "bytes", "configuration": {"endian": "little"}}


class Codec(ABC):
    """A way of storing chunks. `str(codec)` is the name that users see, such as "jpeg:90".

    Attributes:
        name: The codec's name, without any quality.
        is_plain: Whether rows have the same bytes on disk as in memory, so they can be
            memory-mapped.
        format_version: The oldest version of the store format that has the codec.
        needs_checksums: Whether it cannot detect damage itself, so that a checksum must follow
            each of its chunks in a shard.
        rows_are_byte_strings: Whether other Zarr libraries see each row as a string of bytes,
            because they have no codec for it.
        least_gain: The lowest compression ratio to expect. A shard may hold this many times the
            rows of a raw one.
        typical_compression: A typical compression ratio, for estimating the cost of a copy.
    """

    name: ClassVar[str]
    is_plain: ClassVar[bool] = False
    format_version: ClassVar[int] = 1
    needs_checksums: ClassVar[bool] = False
    rows_are_byte_strings: ClassVar[bool] = False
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


class Stream(NamedTuple):
    """FFmpeg's names for the codec and the pixel format of a video stream."""

    codec: str
    pixel_format: str


@dataclass(frozen=True)
class LossyCodec(Codec):
    """A codec for grey or RGB frames, which only approximates them. Each chunk is one frame.

    Frames are encoded in groups. A group is a key frame, which can be decoded by itself, and
    perhaps one follower, which needs that key frame. An episode starts with a key frame.

    Attributes:
        frame_shape: The shape of one row.
        quality: The quality of the frames, if replaytool encoded them all at the same one.
        asked: The quality that the user gave when creating the store, if any. Appends use it too,
            so that equal frames get equal bytes, which is how duplicate episodes are recognised.
        label: What messages call the codec.
        default_quality: The quality, from 1 to 100, for a user who gives none.
        max_side: The largest height or width that it can hold.
        group_size: 2 if it has followers, and otherwise 1.
    """

    frame_shape: tuple[int, ...]
    quality: int | None = None
    asked: int | None = None

    label: ClassVar[str]
    default_quality: ClassVar[int]
    max_side: ClassVar[int]
    group_size: ClassVar[int] = 1
    needs_checksums = True

    def __str__(self) -> str:
        return f"{self.name}:{self.quality}" if self.quality else self.name

    @classmethod
    def holds(cls, dtype: str, shape: tuple[int, ...]) -> bool:
        """Return whether the codec can store frames of this dtype and shape."""
        picture = picture_shape(shape)
        return dtype == "uint8" and picture is not None and max(picture) <= cls.max_side

    @abstractmethod
    def encode_group(self, frames: Sequence[Array]) -> list[bytes]:
        """Return a chunk for each of up to `group_size` frames. The first is a key frame."""

    @abstractmethod
    def decode_group(self, chunks: Sequence[Chunk], frames: Sequence[Array | None]) -> None:
        """Decode a group's chunks into `frames`, in which None stands for an unwanted one.

        Raise ValueError if a chunk is damaged.
        """

    @abstractmethod
    def is_encoding_of(self, frame: Array, chunk: Chunk, decoded: Array) -> bool:
        """Return whether a chunk was made from exactly this frame. It decodes to `decoded`."""

    @property
    @abstractmethod
    def stream(self) -> Stream | None:
        """The video stream that the chunks' packets make up, or None if they would not make one."""

    def packet(self, chunk: Chunk) -> Chunk:
        """Return the part of a chunk that a video file would hold."""
        return chunk

    def is_follower(self, chunk: Chunk) -> bool:
        """Return whether a chunk can only be decoded after the one before it."""
        return False

    def quality_of(self, chunk: Chunk) -> int | None:
        """Return the quality that a chunk was encoded at, or None if that is not known."""
        return self.quality

    def decoded(self, chunks: Sequence[Chunk]) -> list[Array]:
        """Return the frames of a group, as new arrays."""
        frames = [np.empty(self.frame_shape, np.uint8) for _ in chunks]
        self.decode_group(chunks, frames)
        return frames

    def encode(self, chunk: Array) -> bytes:
        return self.encode_group([chunk.reshape(self.frame_shape)])[0]

    def decode_into(self, out: Array | memoryview, data: Chunk) -> None:
        self.decode_group([data], [np.ndarray(self.frame_shape, np.uint8, out)])

    def chunk_rows(self, row_bytes: int, default: int) -> int:
        return 1
