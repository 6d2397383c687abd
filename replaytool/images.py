"""Recognising image fields, and resizing them."""

from functools import lru_cache
from typing import Any

import numpy as np

from replaytool.fields import Array

_WEIGHT_ONE = 2048  # OpenCV's fixed-point scale for 8-bit images
_BAND_VALUES = 1 << 20


def image_axes(shape: tuple[int, ...], dtype: np.dtype[Any]) -> tuple[int, int] | None:
    """The height and width axes of one step, if its shape and dtype are those of a picture."""
    if len(shape) == 2:
        return (0, 1) if dtype == np.uint8 and min(shape) >= 8 else None
    if len(shape) != 3 or not (dtype == np.uint8 or dtype.kind == "f"):
        return None
    channels_last = shape[2] <= 4 or shape[2] <= shape[0]
    height, width = (0, 1) if channels_last else (1, 2)
    if min(shape[height], shape[width]) < 4:
        return None
    if dtype.kind == "f" and shape[3 - height - width] > 4:
        return None
    return height, width


def resize(frames: Array, axes: tuple[int, int], size: tuple[int, int]) -> Array:
    """Bilinear resize of a stack of frames; for uint8, bit for bit OpenCV's INTER_LINEAR.

    Pretrained models need exactly that filter, and neither FFmpeg nor Pillow has it.
    """
    height_axis, width_axis = axes[0] + 1, axes[1] + 1
    if (frames.shape[height_axis], frames.shape[width_axis]) == size:
        return frames
    top, bottom, down = _taps(frames.shape[height_axis], size[0], clamp_weight=False)
    left, right, across = _taps(frames.shape[width_axis], size[1], clamp_weight=True)
    exact = frames.dtype == np.uint8

    def weights(fraction: Array, axis: int) -> tuple[Array, Array]:
        fraction = fraction.reshape((-1,) + (1,) * (frames.ndim - 1 - axis))
        if not exact:
            return 1 - fraction, fraction
        near, far = np.rint([(1 - fraction) * _WEIGHT_ONE, fraction * _WEIGHT_ONE]).astype(np.int32)
        return near, far

    def line(rows: Array) -> Array:
        picked = frames.take(rows, height_axis)
        near, far = weights(across, width_axis)
        mixed: Array = picked.take(left, width_axis) * near + picked.take(right, width_axis) * far
        return mixed

    shape = list(frames.shape)
    shape[height_axis], shape[width_axis] = size
    result = np.empty(shape, frames.dtype)
    # The sums are wider than the pixels, so large results are made a band of lines at a time.
    lines = max(1, _BAND_VALUES * size[0] // max(1, result.size))
    for band in (slice(first, first + lines) for first in range(0, size[0], lines)):
        near, far = weights(down[band], height_axis)
        upper, lower = line(top[band]), line(bottom[band])
        if exact:
            mixed = (((upper >> 4) * near >> 16) + ((lower >> 4) * far >> 16) + 2) >> 2
        else:
            mixed = upper * near + lower * far
        result[(slice(None),) * height_axis + (band,)] = mixed
    return result


@lru_cache(maxsize=16)
def _taps(source: int, target: int, clamp_weight: bool) -> tuple[Array, Array, Array]:
    """For each target pixel: its two source pixels, and the weight of the second."""
    centre = ((np.arange(target, dtype=np.int64) + 0.5) * (1 / (target / source)) - 0.5).astype(
        np.float32
    )
    first = np.floor(centre).astype(np.intp)
    fraction = (centre - first).astype(np.float32)
    if clamp_weight:
        fraction[(first < 0) | (first >= source - 1)] = 0
    return first.clip(0, source - 1), (first + 1).clip(0, source - 1), fraction
