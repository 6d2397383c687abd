"""The figures that `stats` shows. None of them needs a step to be read."""

import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from replaytool.fields import Array
from replaytool.layout.manifest import CONVERSION_LOG, ENDING_NAMES
from replaytool.lazy import late_import
from replaytool.reader.index import EpisodeIndex
from replaytool.versions import sum_rows

_BINS = 16


def summary(index: EpisodeIndex, episodes: bool) -> dict[str, Any]:
    snapshot, num_steps = index.snapshot, int(index.lengths.sum())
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
            "disk_bytes": sum(snapshot.disk_bytes[path] for path in paths),
        }
    return {
        "path": str(snapshot.path),
        "format_version": snapshot.manifest.version,
        "num_episodes": len(index),
        "num_steps": num_steps,
        "fps": fps,
        "duration_seconds": num_steps / fps if fps else None,
        "disk_bytes": sum(snapshot.disk_bytes.values()),
        "lengths": _distribution(index.lengths),
        "returns": _distribution(index.returns) if "reward" in fields else None,
        "endings": {
            name: int((index.endings == code).sum()) for code, name in ENDING_NAMES.items()
        },
        "metadata": _finite(snapshot.tables.description.metadata),
        "fields": fields,
        "conversions": snapshot.tables.lines(CONVERSION_LOG),
        **({"episodes": _episode_rows(index)} if episodes else {}),
    }


def _finite(metadata: Mapping[str, Any]) -> Any:
    """JSON has no infinity, which many a space has for a bound."""
    return json.loads(json.dumps(metadata), parse_constant=lambda name: None)


def _episode_rows(index: EpisodeIndex) -> list[dict[str, Any]]:
    has_reward = "reward" in index.snapshot.steps
    columns = index.ids, index.lengths.tolist(), index.returns.tolist(), index.endings.tolist()
    return [
        {
            "id": episode_id,
            "num_steps": length,
            "total_reward": total if has_reward and math.isfinite(total) else None,
            "ending": ENDING_NAMES.get(ending, "unfinished"),
        }
        for episode_id, length, total, ending in zip(*columns, strict=True)
    ]


def _distribution(values: Array) -> dict[str, Any] | None:
    values = values[np.abs(values) < 1e300]  # finite, and still so when added up
    if not len(values):
        return None
    late_import("numpy.ma")  # which np.median would import with no care for forks
    least, most = values.min().item(), values.max().item()
    bins = ((values - least) / ((most - least) or 1) * _BINS).astype(np.int64).clip(0, _BINS - 1)
    return {
        "min": least,
        "median": float(np.median(values)),
        "mean": float(sum_rows(values) / len(values)),
        "max": most,
        "histogram": np.bincount(bins, minlength=_BINS if most > least else 1).tolist(),
    }
