"""Keeping each observation once, and each frame of a stack once."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from replaytool.buffer.segments import Segment
from replaytool.buffer.step_layout import Layout
from replaytool.errors import damaged_store
from replaytool.fields import Array, Sample
from replaytool.layout.checksums import crc32c
from replaytool.lazy import late_import

Frame = tuple[bytes, tuple[int, int]]  # its pixels, and their offset and size on disk


class Seen(NamedTuple):
    """An observation that is kept: its state's number, its bytes, and its frames.

    `offset` is that of its oldest frame.
    """

    state: int
    images: list[tuple[tuple[int, ...], bytes]]
    frames: list[Frame]
    offset: float


def image_of(array: Array) -> tuple[tuple[int, ...], bytes]:
    """Its bytes as they lie, with their order: transposing a stack takes longer than the rest."""
    if array.flags.c_contiguous:
        return (), array.tobytes()
    order = tuple(sorted(range(array.ndim), key=array.strides.__getitem__, reverse=True))
    return order, array.transpose(order).tobytes()


def is_same(arrays: Sequence[Array], seen: Seen) -> bool:
    """Bit for bit, whatever the order of their axes in memory."""
    for array, (order, data) in zip(arrays, seen.images, strict=True):
        if (array.transpose(order) if order else array).tobytes() != data:
            return False
    return True


def keep(
    arrays: Sequence[Array],
    layout: Layout,
    known: Sequence[Frame],
    segment: Segment,
    enter: Callable[[tuple[Any, ...]], int],
) -> Seen:
    """Write the frames that are not `known`, and `enter` the observation as a state."""
    record: list[Any] = []
    frames: list[Frame] = []
    log = segment.logs["frames"]
    for name, array in zip(layout.observed, arrays, strict=True):
        if not (count := layout.frames.get(name)):
            record.append(array)
            continue
        for plane in np.ascontiguousarray(array) if count > 1 else [array]:
            pixels = plane.tobytes()
            place = next((at for other, at in (*known, *frames) if other == pixels), None)
            if place is None:
                packed = _lz4().compress(pixels, 1)
                place = segment.offset + log.size, len(packed) + 4
                log.append(packed + crc32c(packed).to_bytes(4, "little"))
            frames.append((pixels, place))
        record.append([place for _, place in frames[-count:]])
    oldest = min((place[0] for _, place in frames), default=np.inf)
    return Seen(enter(tuple(record)), list(map(image_of, arrays)), frames, oldest)


def observations(states: Array, layout: Layout, segments: Sequence[Segment]) -> Sample:
    """The arrays of these state records. Each frame is decoded once."""
    return {
        name: _decoded(states[name], layout, name, segments)
        if name in layout.frames
        else states[name].copy()
        for name in layout.observed
    }


def _decoded(places: Array, layout: Layout, name: str, segments: Sequence[Segment]) -> Array:
    kind, decompress = layout.schema[name], _lz4().decompress
    offsets, sizes = places["offset"].ravel().tolist(), places["size"].ravel().tolist()
    starts = [segment.offset for segment in segments]
    frames: dict[int, bytes] = {}
    for offset, size in dict(zip(offsets, sizes, strict=True)).items():
        segment = segments[bisect_right(starts, offset) - 1]
        data = segment.logs["frames"].read(offset - segment.offset, size)
        if crc32c(packed := data[:-4]) != int.from_bytes(data[-4:], "little"):
            raise damaged_store(segment.logs["frames"].path, "a frame does not match its checksum")
        frames[offset] = decompress(packed)
    joined = bytearray().join(map(frames.__getitem__, offsets))
    return np.frombuffer(joined, kind.dtype).reshape(*places.shape[:-1], *kind.shape)


@cache
def _lz4() -> Any:
    return late_import("numcodecs.lz4")
