"""The figures that `stats` shows. None of them needs a step to be read."""

import math
from typing import Any

import numpy as np

from replaytool.fields import Array
from replaytool.layout.manifest import ENDING_NAMES, FORMAT_VERSION
from replaytool.reader.store import Store

_BINS = 16


def summary(store: Store) -> dict[str, Any]:
    """A whole store's counts, distributions, fields and history, as JSON values."""
    snapshot = store._index.snapshot
    fields = {}
    for name, field in store.fields.items():
        stored = snapshot.manifest.fields[name]
        paths = [path for path in (stored.steps, stored.final, stored.categories) if path]
        fields[name] = {
            "shape": list(field.shape),
            "dtype": field.dtype.name,
            "min": stored.min,
            "max": stored.max,
            "non_finite": stored.non_finite,
            "categories": field.categories,
            "compressed": snapshot.steps[name].array.compressed,
            "disk_bytes": sum(snapshot.disk_bytes[path] for path in paths),
        }
    return {
        "path": str(store.path),
        "format_version": FORMAT_VERSION,
        "num_episodes": store.num_episodes,
        "num_steps": store.num_steps,
        "fps": store.fps,
        "duration_seconds": store.num_steps / store.fps if store.fps else None,
        "disk_bytes": sum(snapshot.disk_bytes.values()),
        "lengths": _distribution(snapshot.lengths),
        "returns": _distribution(snapshot.returns) if "reward" in fields else None,
        "endings": {
            name: int((snapshot.endings == code).sum()) for code, name in ENDING_NAMES.items()
        },
        "fields": fields,
        "conversions": store.conversions,
    }


def episode_rows(store: Store) -> list[dict[str, Any]]:
    snapshot = store._index.snapshot
    has_reward = "reward" in snapshot.steps
    columns = (
        snapshot.ids,
        snapshot.lengths.tolist(),
        snapshot.returns.tolist(),
        snapshot.endings.tolist(),
    )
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
    least, most = values.min().item(), values.max().item()
    bins = ((values - least) / ((most - least) or 1) * _BINS).astype(int).clip(0, _BINS - 1)
    return {
        "min": least,
        "median": float(np.median(values)),
        "mean": float(values.mean()),
        "max": most,
        "histogram": np.bincount(bins, minlength=_BINS if most > least else 1).tolist(),
    }
