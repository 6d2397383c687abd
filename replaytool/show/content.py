"""Choosing what to show of an episode."""

from typing import NamedTuple

import numpy as np

from replaytool.arguments import Names
from replaytool.errors import ArgumentError
from replaytool.fields import Array, is_observation, is_under, select_fields
from replaytool.images import image_axes, resize
from replaytool.reader.episodes import Episode
from replaytool.reader.index import index_of
from replaytool.reader.store import Store

_MAX_CURVES = 16


class Curve(NamedTuple):
    label: str
    values: Array
    categories: list[str] | None


class Content:
    """An episode's cameras and curves: by default the reward and the actions that change."""

    def __init__(self, store: Store, episode: Episode, fields: Names | None) -> None:
        self.episode, self.fps, self._fields = episode, store.fps, store.fields
        self._index = index_of(store)
        setting = str(store.metadata.get("environment") or store.metadata.get("robot_type") or "")
        self._setting = "" if setting in episode.id else setting
        names = list(store.fields) if fields is None else select_fields(fields, store.fields)
        self.cameras = [
            n for n in names if image_axes(store.fields[n].shape, store.fields[n].dtype)
        ]
        rest = [name for name in names if name not in self.cameras]
        if fields is None:
            usual = [n for n in rest if n == "reward"] + [n for n in rest if is_under(n, "action")]
            rest = usual + [n for n in rest if is_observation(n) and not self.cameras] or rest
        curves = [curve for name in rest for curve in self._curves(name)]
        varying = [c for c in curves if c.label == "reward" or (c.values != c.values[0]).any()]
        self.curves = (varying or curves)[:_MAX_CURVES]
        total = sum(int(np.prod(store.fields[name].shape)) for name in rest)
        self.hidden_curves = total - len(self.curves)

    @property
    def title(self) -> str:
        episode = self.episode
        earned = "" if episode.total_reward is None else f", return {episode.total_reward:.6g}"
        where = f" in {self._setting}" if self._setting else ""
        return f"{episode.id}{where}: {len(episode):,} steps{earned}, {episode.ending}"

    def _curves(self, name: str) -> list[Curve]:
        field, length = self._fields[name], len(self.episode)
        step = max(1, (1 << 20) // int(np.prod(field.shape)))
        pieces = (
            self._index.rows(self.episode.index, name, i, min(i + step, length))
            for i in range(0, length, step)
        )
        table = np.concatenate(
            [rows.reshape(len(rows), -1)[:, :_MAX_CURVES].real.astype(float) for rows in pieces]
        )
        labels = [f"{name}[{i}]" for i in range(table.shape[1])] if field.shape else [name]
        if field.names and field.shape:
            labels = [f"{name}[{label}]" for label in field.names[:_MAX_CURVES]]
        return [
            Curve(label, values, field.categories)
            for label, values in zip(labels, table.T, strict=True)
        ]

    def steps(self, text: str | None) -> range:
        """The steps that "START:STOP" names, or all."""
        everything = range(len(self.episode))
        try:
            start, stop = (int(part) if part.strip() else None for part in (text or ":").split(":"))
        except ValueError:
            raise ArgumentError(
                f"{text!r} is not a range of steps. Write it like 100:120."
            ) from None
        if not everything[start:stop]:
            raise ArgumentError(
                f"{text!r} holds no step. The episode has steps 0:{len(everything)}."
            )
        return everything[start:stop]

    def size(self, camera: str, height: int) -> tuple[int, int]:
        """The camera's height and width when it is scaled to `height`."""
        field = self._fields[camera]
        rows, columns = (field.shape[axis] for axis in image_axes(field.shape, field.dtype) or ())
        return height, max(1, round(columns * height / rows))

    def height(self, camera: str) -> int:
        field = self._fields[camera]
        return field.shape[(image_axes(field.shape, field.dtype) or (0,))[0]]

    def frame(self, camera: str, step: int, height: int) -> Array:
        """One step's image as RGB bytes. Of a stack of grey frames, the newest is shown."""
        image = self._index.rows(self.episode.index, camera, step, step + 1)[0]
        if image_axes(image.shape, image.dtype) == (1, 2):
            image = image.transpose(1, 2, 0)
        image = image.reshape(*image.shape[:2], -1)
        if image.dtype.kind == "f":
            stored = self._index.snapshot.manifest.fields[camera]
            low, high = min(stored.min or 0, 0), max(stored.max or 0, 1)
            shares = np.nan_to_num((image.astype(float) - low) / (high - low)).clip(0, 1)
            image = (shares * 255).astype(np.uint8)
        image = image[..., -3:] if image.shape[2] % 3 == 0 else image[..., -1:].repeat(3, 2)
        if (zoom := height // len(image)) > 1:  # keep the pixels of small images square
            image = image.repeat(zoom, 0).repeat(zoom, 1)
        return np.ascontiguousarray(resize(image[None], (0, 1), self.size(camera, height))[0])


def spread(steps: range, count: int) -> list[int]:
    """Up to `count` of the steps, evenly from the first to the last."""
    return [steps[round(place)] for place in np.linspace(0, len(steps) - 1, min(count, len(steps)))]


def extent(values: Array) -> tuple[float, float]:
    finite = values[np.isfinite(values)]
    return (float(finite.min()), float(finite.max())) if len(finite) else (0.0, 0.0)


def heights(values: Array) -> Array:
    """Where each value lies in the extent of all, from 0 to 1. NaN stays NaN."""
    low, high = extent(values)
    return ((values - low) / ((high - low) or 1)).clip(0, 1)


def extent_labels(curve: Curve, values: Array) -> tuple[str, str]:
    low, high = (
        curve.categories[int(v)][:14] if curve.categories else f"{v + 0:.3g}"
        for v in extent(values)
    )
    return low, high
