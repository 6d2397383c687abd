"""`Steps`, which reads a store in LeRobot's terms.

LeRobot numbers the steps of a dataset from 0, with its episodes end to end, and calls that number
the "index". The tables of an export and the items of a link both come from here, so they agree.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from replaytool.exporters.lerobot.features import Feature
from replaytool.fields import Array, Sample
from replaytool.reader.index import index_of
from replaytool.reader.store import Store


class Tasks(NamedTuple):
    """The language instructions of a dataset, and which one each step has.

    Attributes:
        texts: The instructions, in the order of LeRobot's `task_index`.
        field: The text field whose codes are each step's `task_index`, if there is one.
        by_episode: Otherwise, each episode's `task_index`.
    """

    texts: Sequence[str]
    field: str | None = None
    by_episode: Sequence[int] = ()


class Steps:
    """A store, with the features, tasks and frame rate of its LeRobot dataset.

    Attributes:
        starts: The index of each episode's first step, followed by the number of steps.
    """

    def __init__(self, store: Store, features: Sequence[Feature], tasks: Tasks, fps: float) -> None:
        self.store = store
        self.features = features
        self.tasks = tasks
        self.fps = fps
        self.index = index_of(store)
        self.starts: Array = np.cumsum(np.r_[0, self.index.lengths], dtype=np.int64)
        self._episode_tasks = np.array(tasks.by_episode, np.int64)
        self._task_numbers = {text: number for number, text in enumerate(tasks.texts)}

    @property
    def cameras(self) -> list[Feature]:
        return [feature for feature in self.features if feature.is_camera]

    def episodes_of(self, indices: Array) -> Array:
        """Return the episode that each index is in."""
        episodes: Array = self.starts.searchsorted(indices, "right").astype(np.int64) - 1
        return episodes

    def rows_of(self, indices: Array) -> Array:
        """Return the row on disk of each index."""
        rows: Array = indices - self.index.shifts[self.episodes_of(indices)]
        return rows

    def index_columns(self, indices: Array) -> Sample:
        """Return the columns that every LeRobot dataset has, for these steps."""
        episodes = self.episodes_of(indices)
        frames = indices - self.starts[episodes]
        if self.tasks.field is None:
            tasks = self._episode_tasks[episodes]
        else:
            tasks = self.index.snapshot.steps[self.tasks.field].take(self.rows_of(indices))
        return {
            "timestamp": (frames / self.fps).astype(np.float32),
            "frame_index": frames,
            "episode_index": episodes,
            "index": indices,
            "task_index": tasks.astype(np.int64).reshape(indices.shape),
        }

    def values(self, feature: Feature, rows: Array) -> Array:
        """Return a feature that is not a camera, for an array of rows on disk of any shape.

        Text is an array of strings. A feature of shape (1,) has no axis of its own, as in LeRobot.
        """
        parts = [self.index.snapshot.steps[name].take(rows) for name in feature.fields]
        field = self.index.snapshot.fields[feature.fields[0]]
        if feature.dtype == "string":
            return np.asarray(field.decode(parts[0]))
        if field.categories is not None:  # an annotation, which is numbered like the tasks
            parts = [
                np.array([self._task_numbers[text] for text in field.categories], np.int64)[
                    parts[0]
                ]
            ]
        flat = [part.reshape(*rows.shape, -1).astype(feature.dtype, copy=False) for part in parts]
        joined = flat[0] if len(flat) == 1 else np.concatenate(flat, -1)
        shape = () if tuple(feature.shape) == (1,) else feature.shape
        return joined.reshape(*rows.shape, *shape)

    def task_texts(self, episode: int) -> list[str]:
        """Return the distinct instructions of an episode, in the order in which they appear."""
        if self.tasks.field is None:
            return [self.tasks.texts[self.tasks.by_episode[episode]]]
        codes = self.index.rows(episode, self.tasks.field, 0, int(self.index.lengths[episode]))
        return [self.tasks.texts[code] for code in dict.fromkeys(codes.ravel().tolist())]
