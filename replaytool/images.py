"""Functions that recognise image fields by their shape and dtype, and compare and resize frames.

They are used by `convert --resize`, `replaytool show`, field statistics, codecs and exporters.
"""

from functools import lru_cache
from typing import Any

import numpy as np

from replaytool.fields import Array

_WEIGHT_ONE = 2048  # OpenCV's fixed-point scale for 8-bit images
_BAND_VALUES = 1 << 20  # how many output values are computed at a time


def image_axes(shape: tuple[int, ...], dtype: np.dtype[Any]) -> tuple[int, int] | None:
    """Return the height and width axes of one step, or None if it does not look like an image."""
    if len(shape) == 2:
        return (0, 1) if dtype == np.uint8 and min(shape) >= 8 else None
    if len(shape) != 3 or not (dtype == np.uint8 or dtype.kind == "f"):
        return None
    height, width = plane_axes(shape) or (0, 1)
    if min(shape[height], shape[width]) < 4:
        return None
    if dtype.kind == "f" and shape[3 - height - width] > 4:
        return None
    return height, width


def plane_axes(shape: tuple[int, ...]) -> tuple[int, int] | None:
    """Return the height and width axes of a step that is known to be an image, if it can be one."""
    if len(shape) not in (2, 3):
        return None
    channels_last = len(shape) == 2 or shape[2] <= 4 or shape[2] <= shape[0]
    return (0, 1) if channels_last else (1, 2)


def picture_shape(shape: tuple[int, ...]) -> tuple[int, int, int] | None:
    """Return the height, width and channels of a frame, or None unless it is grey or RGB."""
    if len(shape) == 2:
        shape = (*shape, 1)
    elif is_channel_first(shape):
        shape = (*shape[1:], shape[0])
    if len(shape) != 3 or shape[2] not in (1, 3):
        return None
    return shape[0], shape[1], shape[2]


def is_channel_first(shape: tuple[int, ...]) -> bool:
    return len(shape) == 3 and shape[0] in (1, 3) and shape[2] not in (1, 3)


def channels_last(frame: Array) -> Array:
    """Return a view of a frame with the axes height, width and channels."""
    if frame.ndim == 2:
        return frame[..., None]
    return frame.transpose(1, 2, 0) if is_channel_first(frame.shape) else frame


def squared_error(first: Array, second: Array) -> float:
    """Return the mean squared difference between two uint8 arrays."""
    errors = np.subtract(first, second, dtype=np.int16).reshape(-1)
    return int(np.einsum("i,i", errors, errors, dtype=np.int64)) / errors.size


def psnr(mean_squared_error: float) -> float:
    """Return the peak signal-to-noise ratio of 8-bit images, in decibels."""
    return float(10 * np.log10(255**2 / mean_squared_error)) if mean_squared_error else np.inf


def resize(frames: Array, axes: tuple[int, int], size: tuple[int, int]) -> Array:
    """Resize a block of frames to `size`, a height and a width, by bilinear interpolation.

    `axes` is the result of `image_axes`. For uint8, the result equals OpenCV's INTER_LINEAR bit for
    bit. Pretrained models need exactly that filter, and neither FFmpeg nor Pillow has it. Bools and
    other integers are depths or labels, which must not be mixed, so they take the nearest pixel.
    """
    height_axis, width_axis = axes[0] + 1, axes[1] + 1
    if (frames.shape[height_axis], frames.shape[width_axis]) == size:
        return frames
    if frames.dtype.kind in "biu" and frames.dtype != np.uint8:
        for axis, length in zip((height_axis, width_axis), size, strict=True):
            centres = 2 * np.arange(length, dtype=np.int64) + 1
            frames = frames.take(centres * frames.shape[axis] // (2 * length), axis)
        return frames
    top, bottom, down = _source_pixels(frames.shape[height_axis], size[0], clamp_weight=False)
    left, right, across = _source_pixels(frames.shape[width_axis], size[1], clamp_weight=True)
    is_fixed_point = frames.dtype == np.uint8

    def weights(fraction: Array, axis: int) -> tuple[Array, Array]:
        fraction = fraction.reshape((-1,) + (1,) * (frames.ndim - 1 - axis))
        if not is_fixed_point:
            return 1 - fraction, fraction
        near, far = np.rint([(1 - fraction) * _WEIGHT_ONE, fraction * _WEIGHT_ONE]).astype(np.int32)
        return near, far

    def resize_rows(rows: Array) -> Array:
        picked = frames.take(rows, height_axis)
        near, far = weights(across, width_axis)
        mixed: Array = picked.take(left, width_axis) * near + picked.take(right, width_axis) * far
        return mixed

    shape = list(frames.shape)
    shape[height_axis], shape[width_axis] = size
    result = np.empty(shape, frames.dtype)
    # The sums have a wider dtype than the pixels, so a band of rows at a time bounds the memory.
    band_rows = max(1, _BAND_VALUES * size[0] // max(1, result.size))
    for first in range(0, size[0], band_rows):
        band = slice(first, first + band_rows)
        near, far = weights(down[band], height_axis)
        upper, lower = resize_rows(top[band]), resize_rows(bottom[band])
        if is_fixed_point:
            mixed = (((upper >> 4) * near >> 16) + ((lower >> 4) * far >> 16) + 2) >> 2
        else:
            mixed = upper * near + lower * far
        result[(slice(None),) * height_axis + (band,)] = mixed
    return result


@lru_cache(maxsize=16)
def _source_pixels(source: int, target: int, clamp_weight: bool) -> tuple[Array, Array, Array]:
    """Return the two source pixels of each target pixel on one axis, and the second's weight."""
    centre = ((np.arange(target, dtype=np.int64) + 0.5) * (1 / (target / source)) - 0.5).astype(
        np.float32
    )
    first = np.floor(centre).astype(np.intp)
    fraction = (centre - first).astype(np.float32)
    if clamp_weight:
        fraction[(first < 0) | (first >= source - 1)] = 0
    return first.clip(0, source - 1), (first + 1).clip(0, source - 1), fraction
