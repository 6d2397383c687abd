"""Writing and reading a replay buffer's observations, without storing any frame twice.

Each observation gets a state record. A small array is held in the record itself. A large one is
split into frames, which are compressed with LZ4 and appended to a file, and the record holds their
locations. Consecutive frame stacks overlap, so a frame that was just written is reused.
"""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from replaytool.buffer.segments import Segment, damaged_buffer
from replaytool.buffer.step_layout import Layout
from replaytool.fields import Array, Sample
from replaytool.layout.checksums import crc32c
from replaytool.lazy import late_import

Frame = tuple[bytes, tuple[int, int]]  # its pixels, and their offset and size on disk


class StoredObservation(NamedTuple):
    """An observation that has been written, with what is needed to recognise it in the next step.

    Attributes:
        state: The number of its state record.
        raw: The axis order and bytes of each of its arrays.
        frames: The frames of its large arrays.
        offset: The disk offset of its oldest frame, or infinity if it has no frames.
    """

    state: int
    raw: list[tuple[tuple[int, ...], bytes]]
    frames: list[Frame]
    offset: float


def _raw_bytes(array: Array) -> tuple[tuple[int, ...], bytes]:
    """Return the order of an array's axes in memory, and its bytes in that order.

    Copying a transposed frame stack into C order would take longer than the rest of `add`.
    """
    if array.flags.c_contiguous:
        return (), array.tobytes()
    order = tuple(sorted(range(array.ndim), key=array.strides.__getitem__, reverse=True))
    return order, array.transpose(order).tobytes()


def is_same(arrays: Sequence[Array], stored: StoredObservation) -> bool:
    """Return whether the arrays equal a stored observation bit for bit, in any memory layout."""
    for array, (order, data) in zip(arrays, stored.raw, strict=True):
        if (array.transpose(order) if order else array).tobytes() != data:
            return False
    return True


def write_observation(
    arrays: Sequence[Array],
    layout: Layout,
    known: Sequence[Frame],
    segment: Segment,
    add_state: Callable[[tuple[Any, ...]], int],
) -> StoredObservation:
    """Append the frames that are not already `known`, and pass the state record to `add_state`."""
    record: list[Any] = []
    frames: list[Frame] = []
    log = segment.logs["frames"]
    for name, array in zip(layout.observed, arrays, strict=True):
        count = layout.frames.get(name)
        if not count:
            record.append(array)
            continue
        planes = np.ascontiguousarray(array) if count > 1 else [array]
        for plane in planes:
            pixels = plane.tobytes()
            location = next((at for other, at in (*known, *frames) if other == pixels), None)
            if location is None:
                packed = _lz4().compress(pixels, 1)
                location = segment.offset + log.size, len(packed) + 4
                log.append(packed + crc32c(packed).to_bytes(4, "little"))
            frames.append((pixels, location))
        record.append([location for _, location in frames[-count:]])
    oldest = min((location[0] for _, location in frames), default=np.inf)
    return StoredObservation(
        add_state(tuple(record)), list(map(_raw_bytes, arrays)), frames, oldest
    )


def read_observations(states: Array, layout: Layout, segments: Sequence[Segment]) -> Sample:
    """Return the observation arrays of these state records, by field name."""
    return {
        name: _decode_field(states[name], layout, name, segments)
        if name in layout.frames
        else states[name].copy()
        for name in layout.observed
    }


def _decode_field(
    locations: Array, layout: Layout, name: str, segments: Sequence[Segment]
) -> Array:
    """Read the frames at these locations, decompressing each distinct frame only once."""
    kind = layout.schema[name]
    decompress = _lz4().decompress
    offsets, sizes = locations["offset"].ravel().tolist(), locations["size"].ravel().tolist()
    starts = [segment.offset for segment in segments]
    frames: dict[int, bytes] = {}
    for offset, size in dict(zip(offsets, sizes, strict=True)).items():
        segment = segments[bisect_right(starts, offset) - 1]
        data = segment.logs["frames"].read(offset - segment.offset, size)
        packed = data[:-4]
        if crc32c(packed) != int.from_bytes(data[-4:], "little"):
            raise damaged_buffer(segment.logs["frames"].path, "a frame does not match its checksum")
        frames[offset] = decompress(packed)
    joined = bytearray().join(map(frames.__getitem__, offsets))
    return np.frombuffer(joined, kind.dtype).reshape(*locations.shape[:-1], *kind.shape)


@cache
def _lz4() -> Any:
    return late_import("numcodecs.lz4")
