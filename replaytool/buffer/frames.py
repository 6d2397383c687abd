"""Writing and reading a replay buffer's large arrays, without storing any frame twice.

A large array is split into frames, which are compressed with LZ4 and appended to a file. Its record
holds their locations. Consecutive frame stacks overlap, so a frame that was just written is reused.
"""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np

from replaytool.buffer.segments import Segment, damaged_buffer
from replaytool.buffer.step_layout import Group, Member
from replaytool.fields import Array, Sample
from replaytool.layout.checksums import crc32c
from replaytool.lazy import late_import

Location = tuple[int, int]  # a frame's offset and size on disk

# Any bytes that are followed by their own CRC-32C have this CRC-32C.
_CHECKSUM_OF_INTACT_FRAME = 0x48674BC7


class Written(NamedTuple):
    """An array that has been stored, with what is needed to recognise it in the next step.

    Attributes:
        order: The order of its axes in memory, or () for C order.
        data: Its bytes in that order. Copying a transposed frame stack into C order would take
            longer than all the rest of adding it.
        locations: The locations of its frames, if it has any.
    """

    order: tuple[int, ...]
    data: bytes
    locations: list[Location]

    def equals(self, array: Array) -> bool:
        """Return whether an array equals this one bit for bit, in any memory layout."""
        return (array.transpose(self.order) if self.order else array).tobytes() == self.data


def write_array(
    array: Array, count: int, earlier: Written | None, segment: Segment, oldest: int
) -> Written:
    """Store an array as `count` frames, and reuse any that the `earlier` value of its field has.

    Frames before the offset `oldest` are not reused, because they will be deleted too soon.
    """
    order: tuple[int, ...] = ()
    if not array.flags.c_contiguous:
        order = _axis_order(array.strides)
    data = (array.transpose(order) if order else array).tobytes()
    if not count:
        return Written(order, data, [])
    known: dict[bytes, Location] = {}
    if earlier is not None and min(earlier.locations)[0] >= oldest:
        if data == earlier.data and order == earlier.order:
            return earlier
        if count > 1 and order == earlier.order and _is_shifted(array, data, earlier):
            newest = _append_frame(np.ascontiguousarray(array[-1]).tobytes(), segment)
            return Written(order, data, [*earlier.locations[1:], newest])
        if count > 1:
            known = dict(zip(_planes(array, earlier), earlier.locations, strict=True))
    if count == 1:
        pixels = np.ascontiguousarray(array).tobytes() if order else data
        return Written(order, data, [_append_frame(pixels, segment)])
    written = Written(order, data, [])
    for pixels in _planes(array, written):
        if pixels not in known:
            known[pixels] = _append_frame(pixels, segment)
        written.locations.append(known[pixels])
    return written


@lru_cache(maxsize=8)
def _axis_order(strides: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(sorted(range(len(strides)), key=strides.__getitem__, reverse=True))


def _is_shifted(stack: Array, data: bytes, earlier: Written) -> bool:
    """Return whether a stack starts with all but the first frame of the one before it.

    It compares the two in their order in memory, where the stack's axis need not be the first.
    """
    inner = stack.itemsize * _values_inside(stack.shape, earlier.order)
    if inner * len(stack) == len(data):
        return data.startswith(memoryview(earlier.data)[inner:])
    differs = (
        np.frombuffer(data, np.uint8)[:-inner] != np.frombuffer(earlier.data, np.uint8)[inner:]
    )
    differs &= _all_but_newest(len(data), len(stack), inner)
    return not np.count_nonzero(differs)


@lru_cache(maxsize=8)
def _values_inside(shape: tuple[int, ...], order: tuple[int, ...]) -> int:
    """Return the stride in memory from one frame to the next, as a number of values."""
    axes = order[order.index(0) + 1 :] if order else range(1, len(shape))
    return math.prod(shape[axis] for axis in axes)


@lru_cache(maxsize=8)
def _all_but_newest(size: int, count: int, inner: int) -> Array:
    """Return a mask of a stack's bytes that are not in its last frame, without the last `inner`."""
    return np.resize(np.arange(count * inner, dtype=np.int64) < (count - 1) * inner, size - inner)


def _planes(like: Array, written: Written) -> list[bytes]:
    """Return the frames of a written stack, which has the shape and dtype of `like`."""
    order = written.order or tuple(range(like.ndim))
    stack = np.frombuffer(written.data, like.dtype).reshape([like.shape[axis] for axis in order])
    return [plane.tobytes() for plane in np.ascontiguousarray(stack.transpose(np.argsort(order)))]


def _append_frame(pixels: bytes, segment: Segment) -> Location:
    packed = _lz4().compress(pixels, 1)
    log = segment.logs["frames"]
    location = segment.offset + log.size + len(log.pending), len(packed) + 4
    log.pending += packed + crc32c(packed).to_bytes(4, "little")
    return location


def read_fields(records: Array, group: Group, segments: Sequence[Segment]) -> Sample:
    """Return the arrays that some state or step records hold or refer to, by field name."""
    arrays = {member.name: read_member(records, member, segments) for member in group.members}
    return group.fields(arrays)


def read_member(records: Array, member: Member, segments: Sequence[Segment]) -> Array:
    """Return one member's values. Each distinct frame is decompressed only once."""
    if not member.frames:
        return records[member.name].copy()
    locations = records[member.name].ravel()
    values = np.empty((*records.shape, *member.shape), member.dtype)
    frame_bytes = math.prod(member.shape) * member.dtype.itemsize // member.frames
    positions = defaultdict(list)
    offsets = locations["offset"].tolist()
    for offset, place in zip(offsets, range(0, values.nbytes, frame_bytes), strict=True):
        positions[offset].append(place)
    sizes = dict(zip(offsets, locations["size"].tolist(), strict=True))
    target = values.reshape(-1).view(np.uint8).data
    decompress = _lz4().decompress
    starts = [segment.offset for segment in segments]
    logs = [segment.logs["frames"] for segment in segments]
    for offset, places in positions.items():
        number = bisect_right(starts, offset) - 1
        data = logs[number].read(offset - starts[number], sizes[offset])
        if crc32c(data) != _CHECKSUM_OF_INTACT_FRAME:
            raise damaged_buffer(logs[number].path, "a frame does not match its checksum")
        pixels = decompress(data[:-4])
        for place in places:
            target[place : place + frame_bytes] = pixels
    return values


@cache
def _lz4() -> Any:
    return late_import("numcodecs.lz4")
