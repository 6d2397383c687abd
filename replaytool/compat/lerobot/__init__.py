"""Lets LeRobot train from a store, through a link that `replaytool export` writes.

    replaytool export robot.zarr linked --format lerobot --option data=link
    lerobot-train --dataset.repo_id=local/robot --dataset.root=linked \\
        --dataset.discover_packages_path=replaytool.compat.lerobot ...

Importing this module registers its reader with LeRobot 0.7.1 or later. After that,
`LeRobotDataset("local/robot", root="linked")` works in Python too.
"""

# LeRobot can discover only a package, and not a single module.

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from replaytool.arguments import position
from replaytool.errors import ArgumentError, MissingExtraError
from replaytool.exporters.lerobot.features import INDEX_DTYPES, Feature
from replaytool.exporters.lerobot.link import open_link
from replaytool.fields import Array
from replaytool.images import is_channel_first
from replaytool.sources.formats.lerobot import LINK_FORMAT
from replaytool.wording import list_some, short_repr

try:
    import torch
    from lerobot.datasets.dataset_reader import BaseDatasetReader
    from lerobot.datasets.feature_utils import check_delta_timestamps, get_delta_indices
    from lerobot.datasets.storage import register_dataset_reader
    from lerobot.datasets.utils import resolve_episode_indices

    from replaytool.compat.lerobot.items import Item, Memory
except ImportError as error:
    raise MissingExtraError(
        f"A link needs LeRobot 0.7.1 or later, which cannot be imported ({error})",
        remedy='Run: pip install "lerobot[dataset]>=0.7.1". For an earlier LeRobot, export the '
        "store without --option data=link",
    ) from error


class StoreReader(BaseDatasetReader):  # type: ignore[misc, unused-ignore]
    """Reads the items of a `LeRobotDataset` from a store. LeRobot creates it, from a link.

    The items equal those of LeRobot's own reader. The arguments are those of `LeRobotDataset`, and
    `meta` is its metadata.

    Raises:
        ReplayError: If the link's store is missing or has changed, or if `delta_timestamps` names
            a feature that the dataset lacks.
    """

    def __init__(
        self,
        meta: Any,
        episodes: Sequence[int] | None = None,
        delta_timestamps: Mapping[str, Sequence[float]] | None = None,
        image_transforms: Callable[[Any], Any] | None = None,
        tolerance_s: float = 1e-4,
        return_uint8: bool = False,
        **unused: Any,
    ) -> None:
        self._steps = steps = open_link(Path(meta.root))
        self._return_uint8 = return_uint8
        self._memory = Memory()
        self.set_image_transforms(image_transforms)
        self.episodes = resolve_episode_indices(episodes, steps.store.num_episodes)
        self._selection = _Selection(steps.starts, self.episodes)
        check_delta_timestamps(delta_timestamps or {}, steps.fps, tolerance_s)
        self._offsets = {
            key: np.array(offsets, np.int64)
            for key, offsets in get_delta_indices(delta_timestamps or {}, steps.fps).items()
        }
        keys = [*(feature.key for feature in steps.features), *INDEX_DTYPES]
        for key in self._offsets.keys() - keys:
            raise ArgumentError(
                f"delta_timestamps names {short_repr(key)}, which the dataset does not have",
                remedy=f"Choose from: {list_some(list(map(short_repr, keys)), 20)}",
            )

    @property
    def num_frames(self) -> int:
        """The number of steps in the selected episodes."""
        return len(self._selection)

    @property
    def num_episodes(self) -> int:
        """The number of selected episodes."""
        return self._steps.store.num_episodes if self.episodes is None else len(self.episodes)

    @property
    def absolute_to_relative_idx(self) -> Mapping[int, int] | None:
        """Each selected step's position, by its index in the whole dataset, or None for all."""
        return None if self.episodes is None else self._selection

    def get_item(self, idx: int) -> dict[str, Any]:
        """Return the item at this position among the selected steps."""
        return self.get_items([idx])[0]

    def get_items(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        """Return the items at these positions among the selected steps."""
        if not len(indices):
            return []
        steps = self._steps
        positions = [position("item", index, self.num_frames) for index in indices]
        anchors = self._selection.indices_at(np.array(positions, np.int64))
        index_columns = steps.index_columns(anchors)
        episodes = index_columns["episode_index"][:, None]
        batch: dict[str, Any] = {key: _tensor(values) for key, values in index_columns.items()}
        batch["task"] = [steps.tasks.texts[task] for task in index_columns["task_index"].tolist()]
        windows = {}
        for key, offsets in self._offsets.items():
            wanted = anchors[:, None] + offsets
            windows[key] = wanted.clip(steps.starts[episodes], steps.starts[episodes + 1] - 1)
            batch[f"{key}_is_pad"] = _tensor(windows[key] != wanted)
            if key in INDEX_DTYPES:
                batch[key] = _tensor(steps.index_columns(windows[key])[key])
        for feature in steps.features:
            rows = steps.rows_of(windows.get(feature.key, anchors))
            if feature.is_camera:
                batch[feature.key] = self._frames(feature, rows)
            elif feature.dtype == "string":
                batch[feature.key] = steps.values(feature, rows).tolist()
            else:
                batch[feature.key] = _tensor(steps.values(feature, rows))
        items = zip(*batch.values(), strict=True)
        return [Item(zip(batch, item, strict=True), self._memory) for item in items]

    def _frames(self, camera: Feature, rows: Array) -> list[Any]:
        """Return each item's frames, with their channels first, after the image transforms."""
        if rows.shape[1:] == (1,):
            rows = rows[:, 0]  # LeRobot drops the time axis of a window of one frame
        column = self._steps.index.snapshot.steps[camera.fields[0]]
        out = self._memory.array(f"decoded {camera.key}", rows.shape + column.array.row_shape)
        frames = torch.from_numpy(column.take(rows, out))
        if len(column.array.row_shape) == 2:
            frames = frames.unsqueeze(-3)
        elif not is_channel_first(column.array.row_shape):
            frames = frames.movedim(-1, -3)
        if frames.shape[-3] == 1:
            frames = frames.repeat_interleave(3, -3)
        if not self._return_uint8:
            frames = frames / 255
        return list(map(self._image_transforms, frames) if self._image_transforms else frames)


class _Selection(Mapping[int, int]):
    """The position of each selected step, by its index. It takes memory only for each episode."""

    def __init__(self, starts: Array, episodes: Sequence[int] | None) -> None:
        # LeRobot keeps the dataset's order, whatever the order of `episodes`.
        chosen = slice(None) if episodes is None else np.unique(np.array(episodes, np.int64))
        self._starts = starts[:-1][chosen]
        self._stops = starts[1:][chosen]
        self._ends = np.cumsum(self._stops - self._starts)  # one past each one's last position

    def indices_at(self, positions: Array) -> Array:
        """Return the index in the whole dataset of the steps at these positions."""
        episodes = self._ends.searchsorted(positions, "right")
        indices: Array = positions + self._stops[episodes] - self._ends[episodes]
        return indices

    def __getitem__(self, index: int) -> int:
        episode = int(self._starts.searchsorted(index, "right")) - 1
        if episode < 0 or index >= self._stops[episode]:
            raise KeyError(index)
        return int(index - self._stops[episode] + self._ends[episode])

    def __iter__(self) -> Iterator[int]:
        for start, stop in zip(self._starts.tolist(), self._stops.tolist(), strict=True):
            yield from range(start, stop)

    def __len__(self) -> int:
        return int(self._ends[-1]) if len(self._ends) else 0


def _tensor(values: Array) -> Any:
    """Return an array as a tensor of the dtype that LeRobot gives: float32, int64 or bool."""
    dtype = {"f": np.float32, "b": np.bool_}.get(values.dtype.kind, np.int64)
    return torch.from_numpy(values.astype(dtype, copy=False))


def localize_root(repo_id: str | None, root: object, *args: Any, **options: Any) -> Path:
    """Decline a remote dataset. LeRobot offers each one to every registered reader."""
    raise FileNotFoundError(f"{root}: a link to a replaytool store must be a local folder")


DATASET_READER = StoreReader
register_dataset_reader(LINK_FORMAT, __name__)
