"""Decoding the observations of a `.demo` record."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from replaytool.fields import Array
from replaytool.sources.decoders import images
from replaytool.sources.errors import MalformedError
from replaytool.sources.formats.mlagents.messages import parser


class SensorReading(NamedTuple):
    """One sensor's entry in a record, in whichever generation's form."""

    shape: tuple[int, ...]
    data: bytes  # PNG files back to back, or little-endian float32
    is_png: bool
    mapping: tuple[int, ...] = ()
    name: bytes = b""


def readings(info: Any, cameras: Sequence[Any]) -> list[SensorReading]:
    """A record's sensors in a fixed order, without those that hold nothing."""
    found = []
    if info.pngs:
        if len(cameras) != len(info.pngs):
            raise MalformedError(f"a record has {len(info.pngs)} images for {len(cameras)} cameras")
        for camera, png in zip(cameras, info.pngs, strict=True):
            channels = 1 if camera.gray_scale else 3
            found.append(SensorReading((camera.height, camera.width, channels), png, True))
    has_vector = False
    for sensor in info.observations:
        shape = tuple(sensor.shape)
        if min(shape, default=0) < 0:
            raise MalformedError(f"a sensor has the shape {shape}")
        if size := math.prod(shape):
            data = sensor.png if sensor.compression else _floats(sensor.floats, size)
            mapping = tuple(sensor.channel_mapping) if sensor.compression else ()
            found.append(SensorReading(shape, data, bool(sensor.compression), mapping, sensor.name))
            has_vector |= not sensor.compression
    if info.vector and not has_vector:
        found.append(
            SensorReading((len(info.vector),), np.array(info.vector, "<f4").tobytes(), False)
        )
    return found


def _floats(message: bytes, count: int) -> bytes:
    size = 4 * count
    prefix = 1 + max(1, -(-size.bit_length() // 7))
    if len(message) == prefix + size and message[0] == 0x0A:
        return message[prefix:]  # one packed run, as every recorder writes it
    values = np.array(parser("Floats")(message).data, "<f4")
    if len(values) != count:
        raise MalformedError(f"an observation has {len(values)} values for a shape of {count}")
    return values.tobytes()


def field_names(sensors: Sequence[SensorReading]) -> list[str]:
    if len(sensors) == 1:
        return ["observation"]
    names = [sensor.name.decode(errors="replace").replace("/", "_") for sensor in sensors]
    if not all(names) or len(set(names)) < len(names):
        names = [str(number) for number in range(len(names))]
    return [f"observation/{name}" for name in names]


class Image(NamedTuple):
    """A decoded image: the sum of the PNG channels behind each channel, and how many those are."""

    sums: Array
    counts: Array

    @property
    def is_averaged(self) -> bool:
        return bool((self.counts > 1).any())

    @property
    def is_whole(self) -> bool:
        return not self.is_averaged or not (self.sums % self.counts).any()

    def pixels(self, whole: bool) -> Array:
        """uint8 if every mean is a whole number, and else float32 from 0 to 1, as Unity gives."""
        if not whole:
            return np.asarray(self.sums / (self.counts * 255.0), np.float32)
        return np.asarray(self.sums // self.counts if self.is_averaged else self.sums, np.uint8)


def decode(reading: SensorReading) -> Image:
    """The image in the shape that the record states: HWC before ML-Agents 1.0, and CHW since."""
    planes = [images.decode(png, "mlagents", "RGB") for png in images.split_pngs(reading.data)]
    if len({plane.shape for plane in planes}) != 1:
        raise MalformedError("a sensor has no image, or images of several sizes")
    decoded = planes[0] if len(planes) == 1 else np.concatenate(planes, axis=2)
    channels_last = reading.shape[:2] == decoded.shape[:2]
    if len(reading.shape) != 3 or not (channels_last or reading.shape[1:] == decoded.shape[:2]):
        raise MalformedError(f"a PNG of {decoded.shape[:2]} pixels does not fit {reading.shape}")
    count = reading.shape[2 if channels_last else 0]
    mapping = reading.mapping or ((0, 0, 0) if count == 1 else range(min(count, decoded.shape[2])))
    counts = np.bincount([target for target in mapping if 0 <= target < len(mapping)])
    if len(counts) != count or not counts.all() or len(mapping) > decoded.shape[2]:
        raise MalformedError(f"the channel mapping {tuple(mapping)} does not fit {reading.shape}")
    sources = [[i for i, target in enumerate(mapping) if target == k] for k in range(count)]
    if counts.max() == 1:
        in_order = list(mapping) == list(range(decoded.shape[2]))
        sums = decoded if in_order else decoded[..., np.ravel(sources)]
    else:
        sums = np.stack([decoded[..., group].sum(axis=2, dtype=np.int32) for group in sources], 2)
    if channels_last:
        return Image(sums, counts)
    return Image(sums.transpose(2, 0, 1), counts[:, None, None])
