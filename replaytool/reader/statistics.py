"""Means, spreads and quantiles of a field over any subset, in bounded memory."""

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

QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
_ARRAYS = ("mean", "std", "min", "max", *QUANTILES)
SAMPLE_BYTES = 64 << 20
_BLOCK_VALUES = 1 << 19
_LEAST_STD = 1e-8
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2


Statistics: TypeAlias = dict[str, dict[str, Any]]


@reporting_path_errors()
def save_statistics(
    statistics: Mapping[str, Mapping[str, Any]], path: str | os.PathLike[str]
) -> None:
    """Write what `Store.statistics` gave as JSON, with no loss."""
    as_path(path).write_text(json.dumps(statistics, default=lambda values: values.tolist()))


@reporting_path_errors()
def load_statistics(path: str | os.PathLike[str]) -> Statistics:
    """Read what `save_statistics` wrote, with the figures as arrays again."""
    text = as_path(path).read_bytes()
    try:
        return {
            name: figures | {key: np.array(figures[key], np.float64) for key in _ARRAYS}
            for name, figures in json.loads(text).items()
        }
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        remedy = "Give a file that save_statistics wrote"
        raise ArgumentError(f"{path}: does not hold statistics", remedy=remedy) from error


def normalize(batch: Mapping[str, Array], statistics: Mapping[str, Mapping[str, Any]]) -> Sample:
    """The batch with `(values - mean) / std` for each field that has statistics, as float32.

    Next observations and goals follow their observations. Values that never vary become 0.
    Flags and whole numbers other than images, such as discrete actions and text, are left alone,
    and so is `discount`.
    """
    if not isinstance(batch, Mapping) or not isinstance(statistics, Mapping):
        raise ArgumentTypeError("normalize takes a batch, and what Store.statistics gave.")
    goals = [key.removeprefix(f"{STEPS_TO}/") for key in batch if is_under(key, STEPS_TO)]
    names: dict[str, str] = {}
    for key in batch.keys() - {"discount"}:
        group = next((g for g in ("next_observation", *goals) if is_under(key, g)), None)
        name = key if group is None else "observation" + key.removeprefix(group)
        names |= {key: name} if name in statistics else {}
    if not names:
        cause = f"The statistics are of {', '.join(statistics)}, and the batch has none of those"
        raise ArgumentError(cause, remedy="Pass all that Store.statistics gave")
    result = dict(batch)
    for key, name in names.items():
        if not isinstance(values := batch[key], np.ndarray):
            raise ArgumentTypeError(f"{key!r} is no NumPy array. Normalize before making tensors.")
        mean, std = (np.asarray(statistics[name][each]) for each in ("mean", "std"))
        # Any other field has at most two more axes than its statistics: batch and time.
        is_image = values.dtype == np.uint8 and values.ndim - mean.ndim > 2
        if values.dtype.kind != "f" and not is_image:
            continue
        if values.shape[values.ndim - mean.ndim :] != mean.shape:
            if values.shape[-3:-2] != mean.shape:
                raise ArgumentError(
                    f"{key!r} has the shape {values.shape}, and its statistics {mean.shape}",
                    remedy="Use the statistics of a store with the same fields",
                )
            mean, std = mean[:, None, None], std[:, None, None]  # channels come first
        exact = np.result_type(values.dtype, np.float32)
        centred = np.subtract(values, mean.astype(exact), dtype=exact)
        scaled = centred / np.where(std > _LEAST_STD, std, 1).astype(exact)
        result[key] = scaled.astype(np.float32, copy=False)
    return result


def field_statistics(index: EpisodeIndex, name: str) -> dict[str, Any]:
    column = index.snapshot.steps[name]
    if column.dtype.kind == "c":
        raise ArgumentError(f"{name!r} is complex, so it has no order. Name the other fields.")
    row_shape = column.array.row_shape
    pooled = image_axes(row_shape, column.dtype) or ()
    shape = tuple(size for axis, size in enumerate(row_shape) if axis not in pooled)
    width = math.prod(shape)
    count = int(index.lengths.sum()) * math.prod(row_shape) // width
    to_front = [axis + 1 for axis in pooled], range(1, len(pooled) + 1)
    tables = (np.moveaxis(block, *to_front).reshape(-1, width) for block in _blocks(index, column))
    with np.errstate(invalid="ignore"):
        if column.dtype.itemsize == 1 and width <= 1024:
            figures, estimated = _from_histograms(tables, column.dtype, width), False
        else:
            kept = max(1, SAMPLE_BYTES // (width * column.dtype.itemsize))
            figures, estimated = _from_moments(tables, count, kept), count > kept
    shaped = {key: np.asarray(values, np.float64).reshape(shape) for key, values in figures.items()}
    return {**shaped, "count": count, "quantiles_estimated": estimated}


def _blocks(index: EpisodeIndex, column: Column) -> Iterator[Array]:
    """The subset's rows, with neighbouring episodes read together."""
    starts, stops = index.starts, index.starts + index.lengths
    apart = starts[1:] != stops[:-1]
    step = max(1, _BLOCK_VALUES // math.prod(column.array.row_shape))
    for start, stop in zip(starts[np.r_[True, apart]], stops[np.r_[apart, True]], strict=True):
        for first in range(start, stop, step):
            yield column.copy(first, min(first + step, int(stop)))


def _from_histograms(tables: Iterator[Array], dtype: np.dtype[Any], width: int) -> dict[str, Array]:
    """Exact figures for one-byte values, however many there are."""
    counts = np.zeros((width, 256), np.int64)
    for table in tables:
        for channel, values in enumerate(table.view(np.uint8).T):
            counts[channel] += np.bincount(values, minlength=256)
    levels = np.arange(256, dtype=np.float64)
    if dtype == np.int8:
        counts, levels = np.roll(counts, 128, axis=1), levels - 128
    total = int(counts[0].sum())
    below = counts.cumsum(axis=1)
    mean = (counts * levels).sum(axis=1) / total

    def quantile(share: float) -> Array:
        rank = share * (total - 1)
        low, high = (levels[(below <= r).sum(axis=1)] for r in (math.floor(rank), math.ceil(rank)))
        value: Array = low + (high - low) * (rank % 1)
        return value

    std = np.sqrt((counts * (levels - mean[:, None]) ** 2).sum(axis=1) / total)
    shares = {"min": 0.0, "max": 1.0, **QUANTILES}
    return {"mean": mean, "std": std, **{key: quantile(share) for key, share in shares.items()}}


def _from_moments(tables: Iterator[Array], count: int, kept: int) -> dict[str, Array]:
    """Exact moments and extremes, with the quantiles of at most `kept` rows.

    Past that, one row is taken from each run of equally many, at places that follow no period.
    """
    stride = -(-count // kept)
    seen, pieces = 0, []
    mean = squares = total = np.zeros(1)
    least, most = np.array([np.inf]), np.array([-np.inf])
    for table in tables:
        values, size = table.astype(np.float64), len(table)
        # Chan's update, which stays accurate where the mean dwarfs the spread.
        block_total = sum_rows(values)
        total, block_mean = total + block_total, block_total / size
        shift = block_mean - mean
        squares = squares + sum_rows((values - block_mean) ** 2)
        squares += shift**2 * (seen * size / (seen + size))
        mean = mean + shift * (size / (seen + size))
        least, most = np.minimum(least, values.min(axis=0)), np.maximum(most, values.max(axis=0))
        if stride > 1:
            runs = np.arange(seen // stride, (seen + size - 1) // stride + 1, dtype=np.int64)
            rows = runs * stride + ((runs + 1) * _GOLDEN_RATIO % 1 * stride).astype(np.int64) - seen
            table = table[rows[(rows >= 0) & (rows < size)]]
        if len(table):
            pieces.append(table)
        seen += size
    shares = list(QUANTILES.values())
    late_import("numpy.ma")  # which np.quantile would import with no care for forks
    width, step = len(mean), max(1, _BLOCK_VALUES * stride // count)
    quantiles = np.empty((len(shares), width))
    for first in range(0, width, step):
        sample = np.concatenate([p[:, first : first + step] for p in pieces], dtype=np.float64)
        quantiles[:, first : first + step] = np.quantile(sample, shares, 0, overwrite_input=True)
    mean = np.where(np.isfinite(mean), mean, total / count)  # the update turns infinity into NaN
    figures = {"mean": mean, "std": np.sqrt(squares / count), "min": least, "max": most}
    return figures | dict(zip(QUANTILES, quantiles, strict=True))
