"""Statistics of a store's fields, and the normalisation of batches with them.

`field_statistics` computes the mean, standard deviation, extremes and quantiles that
`Store.statistics` returns. It reads a field in blocks, so that its memory use is bounded. The
public functions `save_statistics`, `load_statistics` and `normalize` work with that result.
"""

import json
import math
import os
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np

from replaytool.arguments import as_path
from replaytool.errors import ArgumentError, ArgumentTypeError, reporting_path_errors
from replaytool.fields import Array, Sample, is_under
from replaytool.images import image_axes
from replaytool.lazy import late_import
from replaytool.reader.columns import Column
from replaytool.reader.goals import STEPS_TO
from replaytool.reader.index import EpisodeIndex
from replaytool.versions import sum_rows
from replaytool.wording import list_some, short_repr

QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
_ARRAY_KEYS = ("mean", "std", "min", "max", *QUANTILES)
SAMPLE_BYTES = 64 << 20  # about the most of a field that is kept for computing its quantiles
_BLOCK_VALUES = 1 << 19
_MIN_STD = 1e-8
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2


Statistics: TypeAlias = dict[str, dict[str, Any]]


@reporting_path_errors()
def save_statistics(
    statistics: Mapping[str, Mapping[str, Any]], path: str | os.PathLike[str]
) -> None:
    """Write statistics to a JSON file without losing precision, such as beside a checkpoint.

    Args:
        statistics: What `Store.statistics` returned. NaN and infinity are written as Python's
            `json` module writes them.
        path: The file to write. An existing file is replaced.

    Raises:
        ReplayError: If the file cannot be written. It is also an `OSError`.
    """
    as_path(path).write_text(json.dumps(statistics, default=lambda values: values.tolist()))


@reporting_path_errors()
def load_statistics(path: str | os.PathLike[str]) -> Statistics:
    """Read statistics from a file that `save_statistics` wrote.

    Args:
        path: The JSON file.

    Returns:
        The statistics as `Store.statistics` returned them, with NumPy arrays.

    Raises:
        ReplayError: If the file cannot be read, or does not hold statistics.
    """
    text = as_path(path).read_bytes()
    try:
        return {
            name: figures | {key: np.array(figures[key], np.float64) for key in _ARRAY_KEYS}
            for name, figures in json.loads(text).items()
        }
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise ArgumentError(
            f"{path}: the file does not hold statistics",
            remedy="Pass a file that was written by save_statistics(store.statistics(), path)",
        ) from error


def normalize(batch: Mapping[str, Array], statistics: Mapping[str, Mapping[str, Any]]) -> Sample:
    """Return a batch with its floating-point fields and images scaled to `(values - mean) / std`.

    Next observations and goals use the statistics of the observation. Where the standard deviation
    is 1e-8 or less, only the mean is subtracted, so a value that never varies becomes 0.

    These are left unchanged: fields without statistics, "discount", flags, and integers other than
    uint8 images, such as discrete actions and the codes of text.

    Args:
        batch: A dict of NumPy arrays, such as a batch of sequences or transitions. It is not
            modified. It may also be a single sample, such as one observation at inference.
        statistics: What `Store.statistics` or `load_statistics` returned. To recognise a single
            grey image, they must also include a field that is not an image.

    Returns:
        A new dict with the same keys, in which the normalised fields are float32.

    Raises:
        ReplayError: If no field of the batch has statistics, or if one that has is not a NumPy
            array or does not match their shape.
    """
    if not isinstance(batch, Mapping) or not isinstance(statistics, Mapping):
        raise ArgumentTypeError(
            f"normalize needs two dicts, but was given {type(batch).__name__} and "
            f"{type(statistics).__name__}",
            remedy="Call it like normalize(batch, store.statistics())",
        )
    names = _statistics_names(batch, statistics)
    if not names:
        known = list_some([short_repr(name) for name in statistics]) or "nothing"
        keys = list_some([short_repr(key) for key in batch]) or "nothing"
        raise ArgumentError(
            f"No field of the batch has statistics: the batch has {keys}, but the statistics are "
            f"for {known}",
            remedy="Pass the whole dict that store.statistics() returns, and make sure that it "
            "includes the batch's fields",
        )
    result = dict(batch)
    for key, name in names.items():
        values = batch[key]
        if not isinstance(values, np.ndarray):
            raise ArgumentTypeError(
                f"The batch's {key!r} is of type {type(values).__name__}, not a NumPy array",
                remedy="Call normalize before you convert the batch to tensors",
            )
        mean = np.asarray(statistics[name]["mean"])
        std = np.asarray(statistics[name]["std"])
        if values.dtype.kind != "f" and not _is_uint8_image(values, name, statistics):
            continue
        if values.shape[values.ndim - mean.ndim :] != mean.shape:
            if values.shape[-3:-2] != mean.shape:
                raise ArgumentError(
                    f"The batch's {key!r} has the shape {values.shape}, which does not match the "
                    f"shape {mean.shape} of its statistics",
                    remedy="Use statistics from a store whose field has the same shape, and call "
                    "normalize before you reshape the batch",
                )
            mean, std = mean[:, None, None], std[:, None, None]  # the image's channels come first
        dtype = np.result_type(values.dtype, np.float32)
        centred = np.subtract(values, mean.astype(dtype), dtype=dtype)
        scaled = centred / np.where(std > _MIN_STD, std, 1).astype(dtype)
        result[key] = scaled.astype(np.float32, copy=False)
    return result


def _is_uint8_image(values: Array, name: str, statistics: Mapping[str, Mapping[str, Any]]) -> bool:
    """Return whether an array holds one or more uint8 images of the field `name`."""
    shape = np.shape(statistics[name]["mean"])
    extra_axes = values.ndim - len(shape)
    if values.dtype != np.uint8 or extra_axes < 2:
        return False
    if extra_axes > 2:
        return True
    # The two extra axes are either height and width, or batch and time. The statistics of an image
    # count its pixels, where those of other fields count steps.
    axes = image_axes(values.shape, values.dtype)
    count = statistics[name].get("count")
    if axes is None or not count:
        return False
    num_steps, remainder = divmod(count, values.shape[axes[0]] * values.shape[axes[1]])
    counts = {other.get("count") for other in statistics.values()}
    has_only_images = bool(shape) and all(
        is_under(key, "observation") and np.shape(other["mean"]) == shape
        for key, other in statistics.items()
    )
    return not remainder and (num_steps in counts or has_only_images)


def _statistics_names(batch: Mapping[str, Array], statistics: Mapping[str, Any]) -> dict[str, str]:
    """Return the field whose statistics apply to each key of a batch. Other keys are omitted."""
    goals = [key.removeprefix(f"{STEPS_TO}/") for key in batch if is_under(key, STEPS_TO)]
    observation_groups = ("next_observation", *goals)
    names = {}
    for key in batch.keys() - {"discount"}:
        name = key
        for group in observation_groups:
            if is_under(key, group):
                name = "observation" + key.removeprefix(group)
                break
        if name in statistics:
            names[key] = name
    return names


def field_statistics(index: EpisodeIndex, name: str) -> dict[str, Any]:
    """Return the statistics of one stored field over these episodes. See `Store.statistics`."""
    column = index.snapshot.steps[name]
    if column.dtype.kind == "c":
        raise ArgumentError(
            f"The field {name!r} holds complex numbers, which have no extremes or quantiles",
            remedy="Name only the other fields, as in store.statistics(fields=[...])",
        )
    row_shape = column.array.row_shape
    # An image has one value for each channel, so its pixels are treated like more steps.
    pixel_axes = image_axes(row_shape, column.dtype) or ()
    shape = tuple(size for axis, size in enumerate(row_shape) if axis not in pixel_axes)
    width = math.prod(shape)
    count = int(index.lengths.sum()) * math.prod(row_shape) // width
    old_axes = [axis + 1 for axis in pixel_axes]
    new_axes = range(1, len(pixel_axes) + 1)
    tables = (
        np.moveaxis(block, old_axes, new_axes).reshape(-1, width)
        for block in _blocks(index, column)
    )
    with np.errstate(invalid="ignore"):
        if column.dtype.itemsize == 1 and width <= 1024:
            figures = _from_histograms(tables, column.dtype, width)
            is_estimated = False
        else:
            max_rows = max(1, SAMPLE_BYTES // (width * column.dtype.itemsize))
            figures = _from_moments(tables, count, max_rows)
            is_estimated = count > max_rows
    shaped = {key: np.asarray(values, np.float64).reshape(shape) for key, values in figures.items()}
    return {**shaped, "count": count, "quantiles_estimated": is_estimated}


def _blocks(index: EpisodeIndex, column: Column) -> Iterator[Array]:
    """Yield the episodes' rows in blocks. Episodes that are adjacent on disk are read together."""
    stops = index.starts + index.lengths
    has_gap = index.starts[1:] != stops[:-1]
    run_starts = index.starts[np.r_[True, has_gap]]
    run_stops = stops[np.r_[has_gap, True]]
    block_rows = max(1, _BLOCK_VALUES // math.prod(column.array.row_shape))
    for start, stop in zip(run_starts, run_stops, strict=True):
        for first in range(start, stop, block_rows):
            yield column.copy(first, min(first + block_rows, int(stop)))


def _from_histograms(tables: Iterator[Array], dtype: np.dtype[Any], width: int) -> dict[str, Array]:
    """Return exact statistics for each column of one-byte values, by counting each value."""
    counts = np.zeros((width, 256), np.int64)
    for table in tables:
        for channel, values in enumerate(table.view(np.uint8).T):
            counts[channel] += np.bincount(values, minlength=256)
    levels = np.arange(256, dtype=np.float64)
    if dtype == np.int8:
        counts = np.roll(counts, 128, axis=1)
        levels = levels - 128
    total = int(counts[0].sum())
    cumulative = counts.cumsum(axis=1)
    mean = (counts * levels).sum(axis=1) / total

    def quantile(share: float) -> Array:
        rank = share * (total - 1)
        low = levels[(cumulative <= math.floor(rank)).sum(axis=1)]
        high = levels[(cumulative <= math.ceil(rank)).sum(axis=1)]
        value: Array = low + (high - low) * (rank % 1)
        return value

    std = np.sqrt((counts * (levels - mean[:, None]) ** 2).sum(axis=1) / total)
    shares = {"min": 0.0, "max": 1.0, **QUANTILES}
    return {"mean": mean, "std": std, **{key: quantile(share) for key, share in shares.items()}}


def _from_moments(tables: Iterator[Array], count: int, max_rows: int) -> dict[str, Array]:
    """Return each column's exact mean, std and extremes, and quantiles of up to `max_rows` rows.

    `tables` have `count` rows in all. If that is more than `max_rows`, the rows are divided into
    equal runs, and one is kept from each. Its offset varies, so that periodic data causes no bias.
    """
    stride = -(-count // max_rows)
    done = 0
    kept = []
    mean = squares = total = np.zeros(1)
    minimum = np.array([np.inf])
    maximum = np.array([-np.inf])
    for table in tables:
        values = table.astype(np.float64)
        size = len(table)
        # This is Chan's update, which stays accurate even if the mean is far larger than the std.
        block_total = sum_rows(values)
        total = total + block_total
        block_mean = block_total / size
        shift = block_mean - mean
        squares = squares + sum_rows((values - block_mean) ** 2)
        squares += shift**2 * (done * size / (done + size))
        mean = mean + shift * (size / (done + size))
        minimum = np.minimum(minimum, values.min(axis=0))
        maximum = np.maximum(maximum, values.max(axis=0))
        if stride > 1:
            runs = np.arange(done // stride, (done + size - 1) // stride + 1, dtype=np.int64)
            offsets = ((runs + 1) * _GOLDEN_RATIO % 1 * stride).astype(np.int64)
            rows = runs * stride + offsets - done
            table = table[rows[(rows >= 0) & (rows < size)]]
        if len(table):
            kept.append(table)
        done += size
    shares = list(QUANTILES.values())
    late_import("numpy.ma")  # otherwise np.quantile imports it, which is not safe during a fork
    width = len(mean)
    # Only a few columns at a time are converted to float64, to bound the memory.
    block_columns = max(1, _BLOCK_VALUES * stride // count)
    quantiles = np.empty((len(shares), width))
    for first in range(0, width, block_columns):
        columns = slice(first, first + block_columns)
        sample = np.concatenate([table[:, columns] for table in kept], dtype=np.float64)
        quantiles[:, columns] = np.quantile(sample, shares, 0, overwrite_input=True)
    mean = np.where(np.isfinite(mean), mean, total / count)  # the update turns infinity into NaN
    figures = {"mean": mean, "std": np.sqrt(squares / count), "min": minimum, "max": maximum}
    return figures | dict(zip(QUANTILES, quantiles, strict=True))
