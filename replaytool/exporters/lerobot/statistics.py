"""The statistics of a LeRobot dataset's features, with which its policies normalise them."""

import math
import warnings
from typing import Any

import numpy as np

from replaytool.errors import ReplayWarning
from replaytool.exporters.lerobot.features import Feature
from replaytool.exporters.lerobot.steps import Steps
from replaytool.exporters.lerobot.videos import as_rgb
from replaytool.images import image_axes
from replaytool.reader.statistics import QUANTILES, field_statistics

_KEYS = ("min", "max", "mean", "std", *QUANTILES)
_MAX_VALUES = 4096  # a larger feature would bloat the JSON, and no policy normalises one
_DATASET_FRAMES = 32
_EPISODE_FRAMES = 3
_SAMPLED_SIDE = 32  # about how many rows and columns of each frame are used


def statistics(steps: Steps, episode: int | None = None) -> dict[str, dict[str, Any]]:
    """Return the statistics of each feature as JSON values, over one episode or all of them."""
    index = steps.index if episode is None else steps.index.pick([episode])
    fields = steps.index.snapshot.fields
    result = {}
    for feature in steps.features:
        members = [fields[name] for name in feature.fields]
        if feature.is_camera:
            result[feature.key] = _camera_statistics(steps, feature, episode)
            continue
        if members[0].categories is not None or math.prod(feature.shape) > _MAX_VALUES:
            continue
        # LeRobot rejects statistics for such a key unless they have a camera's shape.
        if "image" in feature.key or image_axes(members[0].shape, members[0].dtype):
            continue
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ReplayWarning)  # the export's summary says it once
            parts = [field_statistics(index, member.name) for member in members]
        figures = {
            key: np.concatenate([part[key].ravel() for part in parts]).reshape(feature.shape)
            for key in _KEYS
        }
        if episode is not None and np.isnan(figures["mean"]).any():
            continue  # an element is never finite here, so LeRobot must use the other episodes
        result[feature.key] = {
            key: np.nan_to_num(values).tolist() for key, values in figures.items()
        }
        result[feature.key]["count"] = [int(index.lengths.sum())]
    return result


def _camera_statistics(steps: Steps, camera: Feature, episode: int | None) -> dict[str, Any]:
    """Return each channel's statistics on a scale of 0 to 1, from a sample, as LeRobot does."""
    start, stop = steps.starts[[0, -1] if episode is None else [episode, episode + 1]].tolist()
    count = min(stop - start, _DATASET_FRAMES if episode is None else _EPISODE_FRAMES)
    indices = start + (2 * np.arange(count, dtype=np.int64) + 1) * (stop - start) // (2 * count)
    column = steps.index.snapshot.steps[camera.fields[0]]
    down, across = (max(1, side // _SAMPLED_SIDE) for side in camera.shape[:2])
    samples = [
        as_rgb(column.copy(row, row + 1)[0])[::down, ::across].reshape(-1, 3).copy()
        for row in steps.rows_of(indices).tolist()
    ]
    pixels = np.concatenate(samples).T.copy()
    quantiles = np.quantile(pixels, [0, 1, *QUANTILES.values()], axis=1)
    figures = dict(zip(("min", "max", *QUANTILES), quantiles, strict=True))
    figures |= {"mean": pixels.mean(axis=1), "std": pixels.std(axis=1)}
    scaled = {key: (figures[key] / 255).reshape(3, 1, 1).tolist() for key in _KEYS}
    return scaled | {"count": [count]}
