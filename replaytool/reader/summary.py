"""The overview of a store that `Store.summary` returns and `replaytool stats` prints.

It is built from the store's manifest and its tables of episodes. No step is read, except for each
listed episode's task, so it is fast however large the store is. For the means and quantiles of
fields, see `statistics`.
"""

import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from replaytool.fields import Array, Field
from replaytool.layout.manifest import CONVERSION_LOG, ENDING_NAMES
from replaytool.lazy import late_import
from replaytool.reader.index import EpisodeIndex
from replaytool.versions import sum_rows

_BINS = 16


def summary(index: EpisodeIndex, episodes: bool) -> dict[str, Any]:
    """Return the overview as JSON values. If `episodes` is true, it also lists each episode."""
    snapshot = index.snapshot
    num_steps = int(index.lengths.sum())
    fps = snapshot.manifest.fps
    fields = {}
    for name, field in snapshot.fields.items():
        stored = snapshot.manifest.fields[name]
        paths = [path for path in (stored.steps, stored.final, stored.categories) if path]
        fields[name] = {
            "shape": list(field.shape),
            "dtype": field.dtype.name,
            "min": stored.min,
            "max": stored.max,
            "non_finite": stored.non_finite,
            "categories": field.categories,
            "names": field.names,
            "compressed": not snapshot.steps[name].array.codec.is_plain,
            "codec": field.codec,
            "disk_bytes": sum(snapshot.folder.array_bytes[path] for path in paths),
        }
    result = {
        "path": str(snapshot.path),
        "format_version": snapshot.manifest.version,
        "num_episodes": len(index),
        "num_steps": num_steps,
        "fps": fps,
        "duration_seconds": num_steps / fps if fps else None,
        "disk_bytes": sum(snapshot.folder.array_bytes.values()),
        "lengths": _distribution(index.lengths),
        "returns": _distribution(index.returns) if "reward" in fields else None,
        "endings": {
            name: int((index.endings == code).sum()) for code, name in ENDING_NAMES.items()
        },
        "metadata": _strict_json(snapshot.tables.description.metadata),
        "fields": fields,
        "conversions": snapshot.tables.lines(CONVERSION_LOG),
    }
    if episodes:
        result["episodes"] = _episode_summaries(index)
    return result


def _strict_json(metadata: Mapping[str, Any]) -> Any:
    """Return `metadata` with None in place of infinity and NaN.

    JSON has neither, but the bounds of a Gymnasium space are often infinite.
    """
    return json.loads(json.dumps(metadata), parse_constant=lambda name: None)


def _episode_summaries(index: EpisodeIndex) -> list[dict[str, Any]]:
    """Return each episode's id, number of steps, total reward and ending, and any task."""
    has_reward = "reward" in index.snapshot.steps
    rows: list[dict[str, Any]] = [
        {
            "id": episode_id,
            "num_steps": length,
            "total_reward": total if has_reward and math.isfinite(total) else None,
            "ending": ENDING_NAMES.get(ending, "unfinished"),
        }
        for episode_id, length, total, ending in zip(
            index.ids,
            index.lengths.tolist(),
            index.returns.tolist(),
            index.endings.tolist(),
            strict=True,
        )
    ]
    if field := task_field(index.snapshot.fields):
        codes = index.snapshot.steps[field.name].take(index.starts).ravel()
        for row, task in zip(rows, field.decode(codes), strict=True):
            row["task"] = task
    return rows


def task_field(fields: Mapping[str, Field]) -> Field | None:
    """Return the text field that tells the agent what to do, or None if there is none.

    Most formats call it "info/task". RLDS keeps a dataset's own name, such as
    "language_instruction".
    """
    names = ["info/task", *(name for name in fields if name.endswith("instruction"))]
    found = (fields[name] for name in names if name in fields)
    return next((field for field in found if field.categories and field.shape in ((), (1,))), None)


def _distribution(values: Array) -> dict[str, Any] | None:
    """Return the extremes, median, mean and histogram of the finite values, or None if none is."""
    values = values[np.abs(values) < 1e300]  # so that their sum is finite too
    if not len(values):
        return None
    late_import("numpy.ma")  # otherwise np.median imports it, which is not safe during a fork
    minimum, maximum = values.min().item(), values.max().item()
    extent = (maximum - minimum) or 1
    bins = ((values - minimum) / extent * _BINS).astype(np.int64).clip(0, _BINS - 1)
    return {
        "min": minimum,
        "median": float(np.median(values)),
        "mean": float(sum_rows(values) / len(values)),
        "max": maximum,
        "histogram": np.bincount(bins, minlength=_BINS if maximum > minimum else 1).tolist(),
    }
