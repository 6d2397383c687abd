"""Statistics of a store's fields, and the files that they are saved in.

`field_statistics` computes the mean, standard deviation, extremes and quantiles that
`Store.statistics` returns. It reads a field in blocks, so that its memory use is bounded.
`normalization` scales batches with the result.
"""

import json
import math
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from replaytool.arguments import as_path
from replaytool.errors import ArgumentError, ReplayWarning, reporting_path_errors
from replaytool.fields import Array, Field
from replaytool.images import image_axes
from replaytool.lazy import late_import
from replaytool.reader.columns import Column
from replaytool.reader.index import EpisodeIndex
from replaytool.reader.normalization import StoreStatistics
from replaytool.reader.normalization import normalize as normalize  # pickles of 0.2.0 look here
from replaytool.versions import sum_rows
from replaytool.wording import counted

QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
_ARRAY_KEYS = ("mean", "std", "min", "max", *QUANTILES)
SAMPLE_BYTES = 64 << 20  # about the most of a field that is kept for computing its quantiles
_BLOCK_VALUES = 1 << 19
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2


Statistics: TypeAlias = dict[str, dict[str, Any]]


@reporting_path_errors()
def save_statistics(
    statistics: StoreStatistics | Sequence[StoreStatistics], path: str | os.PathLike[str]
) -> None:
    """Write statistics to a JSON file without losing precision, such as beside a checkpoint.

    Args:
        statistics: What `Store.statistics` or `Mixture.statistics` returned. NaN and infinity are
            written as Python's `json` module writes them.
        path: The file to write. An existing file is replaced.

    Raises:
        ReplayError: If the file cannot be written. It is also an `OSError`.
    """
    as_path(path).write_text(json.dumps(statistics, default=lambda values: values.tolist()))


@reporting_path_errors()
def load_statistics(path: str | os.PathLike[str]) -> Any:
    """Read statistics from a file that `save_statistics` wrote.

    Args:
        path: The JSON file.

    Returns:
        The statistics as they were saved, with NumPy arrays: a dict for a store, or a list of dicts
        for a mix.

    Raises:
        ReplayError: If the file cannot be read, or does not hold statistics.
    """
    text = as_path(path).read_bytes()
    try:
        saved = json.loads(text)
        if saved and isinstance(saved, list):
            return list(map(_with_arrays, saved))
        return _with_arrays(saved)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise ArgumentError(
            f"{path}: the file does not hold statistics",
            remedy="Pass a file that was written by save_statistics(store.statistics(), path)",
        ) from error


def _with_arrays(saved: Mapping[str, Any]) -> Statistics:
    return {
        name: figures | {key: np.array(figures[key], np.float64) for key in _ARRAY_KEYS}
        for name, figures in saved.items()
    }


def padded_statistics(figures: Mapping[str, Any] | None, field: Field) -> dict[str, Any]:
    """Return statistics with zeros added to suit a mix's `field`. None gives only zeros."""
    shape = _statistics_shape(field.shape, field.dtype)
    padded = {key: np.zeros(shape) for key in _ARRAY_KEYS}
    if figures is None:
        return {**padded, "count": 0, "quantiles_estimated": False}
    for key, values in padded.items():
        values[tuple(map(slice, figures[key].shape))] = figures[key]
    return {**figures, **padded}


def _statistics_shape(row_shape: tuple[int, ...], dtype: np.dtype[Any]) -> tuple[int, ...]:
    """Return the shape of one step, or just the channels if it is an image."""
    pixel_axes = image_axes(row_shape, dtype) or ()
    return tuple(size for axis, size in enumerate(row_shape) if axis not in pixel_axes)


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
    shape = _statistics_shape(row_shape, column.dtype)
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
            figures, num_finite = _from_moments(tables, count, max_rows)
            is_estimated = count > max_rows
            if skipped := count * width - num_finite:
                text = (
                    f"{counted(skipped, 'value')} of {name!r} in {index.snapshot.path} "
                    f"{'is' if skipped == 1 else 'are'} NaN or infinite, so the statistics "
                    "describe only the others."
                )
                warnings.warn(ReplayWarning(text, code="statistics-skipped-values"), stacklevel=3)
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


def _from_moments(
    tables: Iterator[Array], count: int, max_rows: int
) -> tuple[dict[str, Array], int]:
    """Return each column's exact mean, std and extremes, and quantiles of up to `max_rows` rows.

    `tables` have `count` rows in all. If that is more than `max_rows`, the rows are divided into
    equal runs, and one is kept from each. Its offset varies, so that periodic data causes no bias.
    Only finite values are used, and the second result is their number.
    """
    stride = -(-count // max_rows)
    done = 0
    kept = []
    mean = squares = used = np.zeros(1)
    minimum = np.array([np.inf])
    maximum = np.array([-np.inf])
    for table in tables:
        values = table.astype(np.float64)
        size = len(table)
        skipped = np.divmod(np.flatnonzero(~np.isfinite(table)), table.shape[1])  # rows, columns
        sizes = size - np.bincount(skipped[1], minlength=table.shape[1])
        values[skipped] = np.inf
        minimum = np.minimum(minimum, values.min(axis=0))
        values[skipped] = -np.inf
        maximum = np.maximum(maximum, values.max(axis=0))
        values[skipped] = 0
        # This is Chan's update, which stays accurate even if the mean is far larger than the std.
        block_mean = sum_rows(values) / np.maximum(sizes, 1)
        values[skipped] = block_mean[skipped[1]]  # so that they add nothing to the squares
        shift = block_mean - mean
        total = np.maximum(used + sizes, 1)
        squares = squares + sum_rows((values - block_mean) ** 2)
        squares += shift**2 * (used * sizes / total)
        mean = mean + shift * (sizes / total)
        used = used + sizes
        if stride > 1:
            runs = np.arange(done // stride, (done + size - 1) // stride + 1, dtype=np.int64)
            offsets = ((runs + 1) * _GOLDEN_RATIO % 1 * stride).astype(np.int64)
            rows = runs * stride + offsets - done
            table = table[rows[(rows >= 0) & (rows < size)]]
        if len(table):
            kept.append(table)
        done += size
    width = len(mean)
    # Only a few columns at a time are converted to float64, to bound the memory.
    block_columns = max(1, _BLOCK_VALUES * stride // count)
    quantiles = np.empty((len(QUANTILES), width))
    for first in range(0, width, block_columns):
        columns = slice(first, first + block_columns)
        sample = np.concatenate([table[:, columns] for table in kept], dtype=np.float64)
        quantiles[:, columns] = _quantiles(sample)
    figures = {"mean": mean, "std": np.sqrt(squares / used), "min": minimum, "max": maximum}
    figures |= dict(zip(QUANTILES, quantiles, strict=True))
    return {key: np.where(used, each, np.nan) for key, each in figures.items()}, int(used.sum())


def _quantiles(sample: Array) -> Array:
    """Return the `QUANTILES` of each column's finite values. This overwrites `sample`."""
    shares = list(QUANTILES.values())
    is_finite = np.isfinite(sample)
    if is_finite.all():
        late_import("numpy.ma")  # otherwise np.quantile imports it, which is not safe during a fork
        return np.asarray(np.quantile(sample, shares, 0, overwrite_input=True))
    # np.nanquantile would loop over the columns in Python, and a depth image has very many.
    sample[~is_finite] = np.nan
    sample.sort(axis=0)  # which puts NaN last
    ranks = np.outer(shares, np.maximum(is_finite.sum(axis=0) - 1, 0))
    low, high = (
        np.take_along_axis(sample, rows.astype(np.int64), 0) for rows in (ranks, np.ceil(ranks))
    )
    return np.asarray(low + (high - low) * (ranks % 1))
