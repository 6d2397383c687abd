"""Decide what a LeRobot dataset's features become: their fields, labels, texts and units.

LeRobot calls each column or camera a "feature", and describes them in `meta/info.json`. Datasets
for Isaac-GR00T add `meta/modality.json`, which names parts of the state and of the action.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from replaytool.sources.base import Description, Note, Options
from replaytool.sources.errors import blaming, expecting
from replaytool.sources.files import File
from replaytool.sources.formats.lerobot.depth import Depth, depth_notes, is_depth, read_depth
from replaytool.sources.formats.lerobot.scores import Score
from replaytool.sources.formats.lerobot.tables import INDEX_COLUMNS, matching
from replaytool.sources.formats.lerobot.texts import PERSISTENT, Vocabulary, read_vocabulary
from replaytool.sources.naming import distinct

SUBTASK_FIELD = "info/subtask"
_FIELD_NAMES = {
    "next.reward": "reward",
    "reward": "reward",
    "actions": "action",
    "state": "observation/state",
    "task_index": "info/task",
    PERSISTENT: SUBTASK_FIELD,
}
# The settings in meta/info.json that only say how the dataset is laid out.
_LAYOUT_SETTINGS = {
    *("codebase_version", "storage_format", "features", "fps", "splits"),
    *("data_path", "video_path", "chunks_size", "data_files_size_in_mb", "video_files_size_in_mb"),
    *("total_episodes", "total_frames", "total_tasks", "total_videos", "total_chunks"),
}


@dataclass(frozen=True)
class Dataset:
    """What all the episodes of a LeRobot dataset have in common."""

    features: Mapping[str, Any]  # as meta/info.json describes them
    names: Mapping[str, str]  # the field name of each feature and score that is to be read
    vocabularies: Mapping[str, Vocabulary]  # for the features that hold the numbers of texts
    depths: Mapping[str, Depth]
    scores: Mapping[str, Score]
    fps: float
    table_values: int  # how many values one step has in the table
    video_values: int  # how many values one step has in the videos

    def keys_of(self, dtype: str) -> list[str]:
        """Return the features of one dtype that are to be read."""
        return [key for key in self.names if self.features.get(key, {}).get("dtype") == dtype]


def read_dataset(
    info: Mapping[str, Any],
    by_path: Mapping[str, File],
    scores: Mapping[str, Score],
    options: Options,
) -> tuple[Dataset, Description, list[Note]]:
    """Choose the features and scores to read. `info` is the content of meta/info.json."""
    features = info["features"]
    preferred = dict(_preferred_names(features)) | {k: score.field for k, score in scores.items()}
    all_names, rename_notes = distinct(preferred)
    chosen = set(options.choose(all_names.values()))
    names = {key: name for key, name in all_names.items() if name in chosen}
    unit = options.switch("depth_unit")
    all_depths = {
        key: read_depth(key, feature, unit)
        for key, feature in features.items()
        if key in names and is_depth(feature)
    }
    notes = [*rename_notes, *depth_notes({names[k]: d for k, d in all_depths.items()}, unit)]
    depths = {key: depth for key, depth in all_depths.items() if depth}
    names = {key: name for key, name in names.items() if key in depths or key not in all_depths}
    modality = _Modality.read(by_path.get("meta/modality.json"))
    kinds = {"task_index": "task"}
    if options.switch("annotations") != "numbers":
        kinds |= _numbered_annotations(features, modality, by_path)
    vocabulary_of = cache(partial(read_vocabulary, by_path))
    vocabularies = {key: vocabulary_of(kind) for key, kind in kinds.items() if key in names}
    scores = {key: score for key, score in scores.items() if key in names}
    sizes = {key: int(math.prod(features[key].get("shape") or ())) for key in names.keys() - scores}
    video_values = sum(size for key, size in sizes.items() if features[key]["dtype"] == "video")
    table_values = sum(sizes.values()) - video_values
    fps = float(info["fps"])
    dataset = Dataset(
        features, names, vocabularies, depths, scores, fps, table_values, video_values
    )
    return dataset, _description(info, dataset, modality), notes


def _preferred_names(features: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield the field name that each feature gets, unless another has taken it."""
    for key in sorted(features.keys() - INDEX_COLUMNS):
        dtype = features[key]["dtype"]
        if dtype == "language" and key != PERSISTENT:
            continue  # it becomes metadata only
        name = _FIELD_NAMES.get(key, key.replace(".", "/"))
        if name.split("/")[0] not in ("observation", "action", "reward", "info"):
            is_camera = dtype in ("image", "video")
            name = f"observation/{name}" if is_camera else f"info/{name.removeprefix('next/')}"
        yield key, name


@dataclass(frozen=True)
class _Modality:
    """What meta/modality.json says. A dataset without that file has an empty one."""

    stated: Mapping[str, Any]
    annotations: frozenset[str]  # the columns that it names as annotations
    parts: Mapping[str, list[tuple[int, int, str]]]  # each column's (start, end, name) triples

    @classmethod
    def read(cls, file: File | None) -> "_Modality":
        if file is None:
            return cls({}, frozenset(), {})
        with blaming(file), expecting("Isaac-GR00T's list of modalities"):
            stated = file.read_json()
            annotations = (stated.get("annotation") or {}).values()
            columns = frozenset((each or {}).get("original_key") or "" for each in annotations)
            parts: dict[str, list[tuple[int, int, str]]] = {}
            for section, usual_key in (("state", "observation.state"), ("action", "action")):
                for name, part in (stated.get(section) or {}).items():
                    key = part.get("original_key") or usual_key
                    parts.setdefault(key, []).append((int(part["start"]), int(part["end"]), name))
        return cls(stated, columns, parts)

    def labels(self, key: str, size: int) -> list[str]:
        """Return labels such as "arm.0" for a column, if its parts cover each element once."""
        labels: list[str] = []
        for start, end, name in sorted(self.parts.get(key, [])):
            if start != len(labels) or end > size:
                return []
            labels += [name] if end - start == 1 else [f"{name}.{n}" for n in range(end - start)]
        return labels if len(labels) == size else []


def _numbered_annotations(
    features: Mapping[str, Any], modality: _Modality, by_path: Mapping[str, File]
) -> dict[str, str]:
    """Return the columns that hold the numbers of texts, each with "task" or "subtask"."""
    kinds = {
        key: "task"
        for key, feature in features.items()
        if key.startswith("annotation.") or key in modality.annotations
        if feature["dtype"].startswith(("int", "uint"))
    }
    if matching(by_path, r"meta/subtasks\.(jsonl|parquet)"):
        kinds["subtask_index"] = "subtask"
    return kinds


def _description(info: Mapping[str, Any], dataset: Dataset, modality: _Modality) -> Description:
    """Return facts such as the robot's type, and labels such as the names of its joints."""
    names = {}
    for key, feature in dataset.features.items():
        # A camera's "names" are those of its axes, not of its components.
        if key in dataset.names and feature["dtype"] not in ("image", "video"):
            size = math.prod(feature.get("shape") or ())
            labels = _flatten_labels(feature.get("names"))
            if len(labels) != size:
                labels = modality.labels(key, size) or labels
            if labels:
                names[dataset.names[key]] = labels
    units = {dataset.names[key]: depth.unit for key, depth in dataset.depths.items() if depth.unit}
    metadata = {key: value for key, value in info.items() if key not in _LAYOUT_SETTINGS}
    metadata = {key: value for key, value in metadata.items() if value not in (None, "")}
    added = {"modality": modality.stated, "depth_units": units}
    return Description(metadata | {key: value for key, value in added.items() if value}, names)


def _flatten_labels(names: Any) -> list[str]:
    """Return a feature's "names" as a flat list.

    They may be a list, groups of lists such as `{"motors": [...]}`, or a dict of positions.
    """
    if isinstance(names, dict):
        are_positions = all(isinstance(value, int) for value in names.values())
        names = sorted(names, key=names.__getitem__) if are_positions else list(names.values())
    if not isinstance(names, list):
        return [names] if isinstance(names, str) else []
    return [label for member in names for label in _flatten_labels(member)]
