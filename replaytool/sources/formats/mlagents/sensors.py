"""Decodes the observations in a record of an ML-Agents `.demo` file.

An agent observes through sensors, and a record has one reading from each: either float32 values
or PNG files. A PNG file has three channels, so an image with more is spread over several files,
and a grey one is saved as RGB. A channel mapping then says which channel of the image each PNG
channel belongs to, and PNG channels that belong to the same one are averaged. The ML-Agents format
uses this module to name the observation fields and to make their arrays.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from replaytool.fields import Array
from replaytool.sources.decoders import images
from replaytool.sources.errors import MalformedError
from replaytool.sources.formats.mlagents.messages import parser
from replaytool.wording import counted, short_repr


class SensorReading(NamedTuple):
    """One sensor's observation in one record, not yet decoded."""

    shape: tuple[int, ...]
    data: bytes  # PNG files back to back, or little-endian float32
    is_png: bool
    mapping: tuple[int, ...] = ()  # the image's channel for each PNG channel, or -1 to drop it
    name: bytes = b""


def readings(info: Any, cameras: Sequence[Any]) -> list[SensorReading]:
    """Return a record's sensor readings in a fixed order, without those that are empty.

    Older files keep images in `info.pngs`, with their sizes in `cameras`, and all other values in
    `info.vector`. Newer ones list every sensor in `info.observations`.
    """
    result = []
    if info.pngs:
        if len(cameras) != len(info.pngs):
            raise MalformedError(
                f"a record has {counted(len(info.pngs), 'image')}, but the agent has "
                f"{counted(len(cameras), 'camera')}"
            )
        for camera, png in zip(cameras, info.pngs, strict=True):
            channels = 1 if camera.gray_scale else 3
            result.append(SensorReading((camera.height, camera.width, channels), png, True))
    has_vector = False
    for sensor in info.observations:
        shape = tuple(sensor.shape)
        if min(shape, default=0) < 0:
            raise MalformedError(f"a sensor has a negative size in its shape, {short_repr(shape)}")
        size = math.prod(shape)
        if not size:
            continue
        if sensor.compression:
            mapping = tuple(sensor.channel_mapping)
            result.append(SensorReading(shape, sensor.png, True, mapping, sensor.name))
        else:
            data = _floats(sensor.floats, size)
            result.append(SensorReading(shape, data, False, (), sensor.name))
            has_vector = True
    # Some files have the vector both here and among the sensors.
    if info.vector and not has_vector:
        data = np.array(info.vector, "<f4").tobytes()
        result.append(SensorReading((len(info.vector),), data, False))
    return result


def _floats(message: bytes, count: int) -> bytes:
    """Return the `count` values of a Floats message, as little-endian float32 bytes."""
    size = 4 * count
    prefix = 1 + max(1, -(-size.bit_length() // 7))  # a tag, and the size at 7 bits a byte
    if len(message) == prefix + size and message[0] == 0x0A:
        return message[prefix:]  # every recorder packs the values, so they need no parsing
    values = np.array(parser("Floats")(message).data, "<f4")
    if len(values) != count:
        raise MalformedError(
            f"a sensor has {counted(len(values), 'value')}, but its shape needs {count:,}"
        )
    return values.tobytes()


def field_names(sensors: Sequence[SensorReading]) -> list[str]:
    """Return a field name for each sensor. They are numbered unless all have distinct names."""
    if len(sensors) == 1:
        return ["observation"]
    names = [sensor.name.decode(errors="replace").replace("/", "_") for sensor in sensors]
    if not all(names) or len(set(names)) < len(names):
        names = [str(number) for number in range(len(names))]
    return [f"observation/{name}" for name in names]


class Image(NamedTuple):
    """A decoded image, whose channels are each the mean of one or more PNG channels.

    `sums` has the total of those PNG channels at each pixel, and `counts` has how many there are.
    """

    sums: Array
    counts: Array

    @property
    def is_averaged(self) -> bool:
        """Whether any channel is the mean of several PNG channels."""
        return bool((self.counts > 1).any())

    @property
    def fits_uint8(self) -> bool:
        """Whether every mean is an integer, so that uint8 holds the image exactly."""
        return not self.is_averaged or not (self.sums % self.counts).any()

    def pixels(self, as_uint8: bool) -> Array:
        """Return the image as uint8, or as float32 from 0 to 1, which Unity's loader gives."""
        if not as_uint8:
            return np.asarray(self.sums / (self.counts * 255.0), np.float32)
        return np.asarray(self.sums // self.counts if self.is_averaged else self.sums, np.uint8)


def decode(reading: SensorReading) -> Image:
    """Decode a reading's PNG files into an image of the shape that the record states.

    That shape has its channels last before ML-Agents 1.0, and first from then on.
    """
    planes = [images.decode(png, "mlagents", "RGB") for png in images.split_pngs(reading.data)]
    if len({plane.shape for plane in planes}) != 1:
        raise MalformedError("a sensor has no PNG image, or has images of different sizes")
    decoded = planes[0] if len(planes) == 1 else np.concatenate(planes, axis=2)
    channels_last = reading.shape[:2] == decoded.shape[:2]
    if len(reading.shape) != 3 or not (channels_last or reading.shape[1:] == decoded.shape[:2]):
        raise MalformedError(
            f"a sensor's PNG image has the height and width {decoded.shape[:2]}, which do not "
            f"match its shape, {short_repr(reading.shape)}"
        )
    channels = reading.shape[2] if channels_last else reading.shape[0]
    mapping: Sequence[int]
    if reading.mapping:
        mapping = reading.mapping
    elif channels == 1:
        mapping = (0, 0, 0)
    else:
        mapping = range(min(channels, decoded.shape[2]))
    counts = np.bincount([target for target in mapping if 0 <= target < len(mapping)])
    if len(counts) != channels or not counts.all() or len(mapping) > decoded.shape[2]:
        raise MalformedError(
            f"a sensor's PNG images have {decoded.shape[2]} channels, which do not fit its shape, "
            f"{reading.shape}, and its channel mapping, {short_repr(tuple(mapping))}",
            "Record the demonstration again without compression, or leave this file out",
        )
    sources = [
        [source for source, target in enumerate(mapping) if target == channel]
        for channel in range(channels)
    ]
    if counts.max() == 1:
        in_order = list(mapping) == list(range(decoded.shape[2]))
        sums = decoded if in_order else decoded[..., np.ravel(sources)]
    else:
        sums = np.stack([decoded[..., group].sum(axis=2, dtype=np.int32) for group in sources], 2)
    if channels_last:
        return Image(sums, counts)
    return Image(sums.transpose(2, 0, 1), counts[:, None, None])
