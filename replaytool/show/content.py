"""Choosing and reading what `replaytool show` displays of an episode.

A "camera" is any field that holds images. A "curve" is one number of any other field, followed over
the episode. The terminal view, the contact sheet and the clip all draw from one `Content`.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from replaytool.arguments import Names
from replaytool.errors import ArgumentError
from replaytool.fields import Array, is_observation, is_under, select_fields
from replaytool.images import image_axes, resize
from replaytool.reader.episodes import Episode
from replaytool.reader.index import index_of
from replaytool.reader.store import Store
from replaytool.reader.summary import task_field
from replaytool.wording import list_some, short_repr

_MAX_CURVES = 16
_IDLE_SHARE = 0.01  # of the widest range in a group, below which a curve is taken for noise
_MAX_TASK_CHARACTERS = 150


class Curve(NamedTuple):
    """One value for each step. For a text field, the values are indices into `categories`."""

    label: str
    group: str  # the first part of the field's name, such as "action"
    values: Array
    categories: list[str] | None


class Content:
    """The cameras and curves to show for one episode.

    Without `fields`, it shows every camera, the reward and the actions, and also the observations
    if there is no camera.

    Attributes:
        cameras: The names of the image fields.
        curves: At most 16 curves, which are those that move the most. Constant ones other than the
            reward are left out, unless that would leave none.
        hidden_curves: How many curves were left out.
    """

    def __init__(self, store: Store, episode: Episode, fields: Names | None) -> None:
        self.episode = episode
        self.fps = store.fps
        self._fields = store.fields
        self._index = index_of(store)
        metadata = store.metadata
        environment = str(metadata.get("environment") or metadata.get("robot_type") or "")
        self._environment = "" if environment in episode.id else environment
        names = list(store.fields) if fields is None else select_fields(fields, store.fields)
        self.cameras = [
            name for name in names if image_axes(store.fields[name].shape, store.fields[name].dtype)
        ]
        plotted = [name for name in names if name not in self.cameras]
        if fields is None:
            defaults = [name for name in plotted if name == "reward"]
            defaults += [name for name in plotted if is_under(name, "action")]
            if not self.cameras:
                defaults += [name for name in plotted if is_observation(name)]
            plotted = defaults or plotted
        curves = [curve for name in plotted for curve in self._curves(name)]
        varying = [
            curve
            for curve in curves
            if curve.label == "reward" or (curve.values != curve.values[0]).any()
        ]
        self.curves = _liveliest(varying or curves)
        total = sum(int(np.prod(store.fields[name].shape)) for name in plotted)
        self.hidden_curves = total - len(self.curves)

    @property
    def title(self) -> str:
        """One line with the episode's id, environment, length, return and ending."""
        episode = self.episode
        earned = "" if episode.total_reward is None else f", return {episode.total_reward:.6g}"
        where = f" in {self._environment}" if self._environment else ""
        return f"{episode.id}{where}: {len(episode):,} steps{earned}, {episode.ending}"

    @property
    def task(self) -> str:
        """One line with the episode's instructions, in their order, or "" if it has none."""
        field = task_field(self._fields)
        if field is None:
            return ""
        codes = dict.fromkeys(self.episode[field.name].ravel().tolist())
        tasks = [task for task in field.decode(list(codes)) if task.strip()]
        if not tasks:
            return ""
        if len(tasks) > 1:
            return shortened(f"Tasks: {list_some(list(map(repr, tasks)))}", _MAX_TASK_CHARACTERS)
        return shortened(f"Task: {tasks[0]}", _MAX_TASK_CHARACTERS)

    def _curves(self, name: str) -> list[Curve]:
        """Return curves for the elements of a field that have the widest ranges, in their order."""
        field = self._fields[name]
        low, high = np.array(np.inf), np.array(-np.inf)
        for table in self._tables(name):
            is_finite = np.isfinite(table)
            low = np.minimum(low, table.min(0, where=is_finite, initial=np.inf))
            high = np.maximum(high, table.max(0, where=is_finite, initial=-np.inf))
        chosen = np.sort(np.argsort(low / 2 - high / 2, kind="stable")[:_MAX_CURVES])
        columns = np.concatenate([table[:, chosen] for table in self._tables(name)]).T
        labels = [f"{name}[{field.names[i] if field.names else i}]" for i in chosen]
        return [
            Curve(label if field.shape else name, name.partition("/")[0], values, field.categories)
            for label, values in zip(labels, columns, strict=True)
        ]

    def _tables(self, name: str) -> Iterator[Array]:
        """Yield a field in blocks of steps, with a column of floats for each element."""
        length = len(self.episode)
        step = max(1, (1 << 20) // int(np.prod(self._fields[name].shape)))
        for start in range(0, length, step):
            rows = self._index.rows(self.episode.index, name, start, min(start + step, length))
            yield rows.reshape(len(rows), -1).real.astype(float)

    def steps(self, text: str | None) -> range:
        """Return the steps that a "START:STOP" argument selects, or all of them for None."""
        everything = range(len(self.episode))
        try:
            start, stop = (int(part) if part.strip() else None for part in (text or ":").split(":"))
        except ValueError:
            raise ArgumentError(
                f"--steps {short_repr(text)} is not a range of steps. "
                "Write it as START:STOP, such as 100:120."
            ) from None
        if not everything[start:stop]:
            raise ArgumentError(
                f"--steps {short_repr(text)} selects no steps. "
                f"Choose a range within the episode, which has steps 0:{len(everything)}."
            )
        return everything[start:stop]

    def size(self, camera: str, height: int) -> tuple[int, int]:
        """Return a camera's height and width after scaling it to `height`."""
        field = self._fields[camera]
        rows, columns = (field.shape[axis] for axis in image_axes(field.shape, field.dtype) or ())
        return height, max(1, round(columns * height / rows))

    def height(self, camera: str) -> int:
        """Return the height of a camera's stored images, in pixels."""
        field = self._fields[camera]
        return field.shape[(image_axes(field.shape, field.dtype) or (0,))[0]]

    def frame(self, camera: str, step: int, height: int) -> Array:
        """Return one step's image as uint8 RGB, scaled to `height`.

        Of a stack of frames, only the newest is shown.
        """
        image = self._index.rows(self.episode.index, camera, step, step + 1)[0]
        if image_axes(image.shape, image.dtype) == (1, 2):
            image = image.transpose(1, 2, 0)
        image = image.reshape(*image.shape[:2], -1)
        if image.dtype.kind == "f":
            stored = self._index.snapshot.manifest.fields[camera]
            low, high = min(stored.min or 0, 0), max(stored.max or 0, 1)
            scaled = np.nan_to_num((image.astype(float) - low) / (high - low)).clip(0, 1)
            image = (scaled * 255).astype(np.uint8)
        image = image[..., -3:] if image.shape[2] % 3 == 0 else image[..., -1:].repeat(3, 2)
        zoom = height // len(image)
        if zoom > 1:  # repeating pixels keeps a small image sharp
            image = image.repeat(zoom, 0).repeat(zoom, 1)
        return np.ascontiguousarray(resize(image[None], (0, 1), self.size(camera, height))[0])


def _liveliest(curves: list[Curve]) -> list[Curve]:
    """Return as many curves as fit, in their order, without those that move the least.

    Earlier groups come first, as actions do before observations, and then wider ranges. A curve
    that is tiny beside the others of its group, as those of an idle arm are, comes last.
    """
    ranges = [high - low for low, high in (extent(curve.values) for curve in curves)]
    widest: dict[str, float] = {}
    for curve, size in zip(curves, ranges, strict=True):
        widest[curve.group] = max(size, widest.get(curve.group, 0))
    ranks = [
        (size < _IDLE_SHARE * widest[curve.group], list(widest).index(curve.group), -size)
        for curve, size in zip(curves, ranges, strict=True)
    ]
    best = sorted(range(len(curves)), key=ranks.__getitem__)[:_MAX_CURVES]
    return [curves[number] for number in sorted(best)]


def shortened(text: str, limit: int) -> str:
    """Return text as one line of at most `limit` characters, keeping its start."""
    text = " ".join(text.split())
    return text if len(text) <= limit else f"{text[: limit - 3]}..."


def spread(steps: range, count: int) -> list[int]:
    """Return up to `count` of the steps, evenly spaced from the first to the last."""
    return [steps[round(index)] for index in np.linspace(0, len(steps) - 1, min(count, len(steps)))]


def extent(values: Array) -> tuple[float, float]:
    """Return the lowest and highest finite values, or two zeros if there are none."""
    finite = values[np.isfinite(values)]
    return (float(finite.min()), float(finite.max())) if len(finite) else (0.0, 0.0)


def heights(values: Array) -> Array:
    """Return the values scaled so that the lowest is 0 and the highest is 1. NaN stays NaN."""
    low, high = extent(values)
    return ((values - low) / ((high - low) or 1)).clip(0, 1)


def extent_labels(curve: Curve, values: Array) -> tuple[str, str]:
    """Return labels for the lowest and highest of `values`, which are part of `curve`."""
    low, high = extent(values)
    if curve.categories:
        return curve.categories[int(low)][:14], curve.categories[int(high)][:14]
    return f"{low + 0:.3g}", f"{high + 0:.3g}"  # adding 0 turns -0.0 into 0.0
