"""`EncodedFrames`, a block of images that are still compressed.

It carries a source's JPEG files, or a store's own chunks, through a conversion, so that the new
store can keep them without a second loss of quality.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, TypeAlias

import numpy as np

from replaytool.fields import Array

Chunk: TypeAlias = bytes | memoryview


class FrameCodec(Protocol):
    """The part of `LossyCodec` that encoded frames need."""

    @property
    def frame_shape(self) -> tuple[int, ...]: ...
    @property
    def quality(self) -> int | None: ...
    def quality_of(self, chunk: Chunk) -> int | None: ...
    def decode_group(self, chunks: Sequence[Chunk], frames: Sequence[Array | None]) -> None: ...


@dataclass(frozen=True)
class EncodedFrames:
    """A block of encoded frames. Slicing it keeps them encoded, and `np.asarray` gives the pixels.

    Attributes:
        files: Each frame's bytes, or None where the source's would not decode to the frame.
        codec: The codec that they are in, with their quality if a store knows it.
        keys: For each frame that is predicted from a key frame, that key frame's bytes, so that it
            can be decoded in any slice. It is empty if every frame stands alone.
        pixels: The decoded frames. If this is None, every file is present and known to be valid.
        is_stored: Whether the frames come from a replaytool store.
    """

    files: Sequence[bytes | None]
    codec: FrameCodec
    keys: Sequence[bytes | None] = ()
    pixels: Array | None = None
    is_stored: bool = False

    dtype = np.dtype(np.uint8)

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.files), *self.codec.frame_shape

    def key(self, row: int) -> bytes | None:
        """Return the key frame that a row is predicted from, or None if it stands alone."""
        return self.keys[row] if self.keys else None

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, rows: slice) -> "EncodedFrames":
        pixels = None if self.pixels is None else self.pixels[rows]
        return replace(self, files=self.files[rows], keys=self.keys[rows], pixels=pixels)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if self.pixels is not None:
            return np.array(self.pixels, dtype) if copy else np.asarray(self.pixels, dtype)
        pixels = np.empty(self.shape, np.uint8)
        row = len(self) - 1
        while row >= 0:  # backwards, so that a key frame is decoded together with its follower
            file, key = self.files[row] or b"", self.key(row)
            has_key = key is not None and row > 0 and self.files[row - 1] == key
            if key is None:
                self.codec.decode_group([file], [pixels[row]])
            else:
                frames = [pixels[row - 1] if has_key else None, pixels[row]]
                self.codec.decode_group([key, file], frames)
            row -= 2 if has_key else 1
        return np.asarray(pixels, dtype)
