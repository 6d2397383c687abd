"""Writing the `meta` folder of a LeRobot dataset: its features, episodes, tasks and statistics."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from replaytool import interrupts
from replaytool.errors import require
from replaytool.exporters.base import valid_id
from replaytool.exporters.lerobot.features import INDEX_DTYPES, Feature
from replaytool.exporters.lerobot.files import DATA_PATHS, FILES_PER_CHUNK, VIDEO_PATHS
from replaytool.exporters.lerobot.statistics import statistics
from replaytool.exporters.lerobot.steps import Steps
from replaytool.exporters.lerobot.videos import Encoding
from replaytool.sources.formats.lerobot import LINK_FORMAT
from replaytool.sources.formats.lerobot.listing import ENDING_COLUMN

# LeRobot reads the tasks with pandas, and takes their text from the index that this declares.
_TASK_INDEX = {
    "index_columns": ["task"],
    "column_indexes": [],
    "columns": [
        {
            "name": name,
            "field_name": name,
            "pandas_type": kind,
            "numpy_type": dtype,
            "metadata": None,
        }
        for name, kind, dtype in [("task_index", "int64", "int64"), ("task", "unicode", "object")]
    ],
}


def write_meta(
    steps: Steps,
    folder: Path,
    version: str,
    runs: Sequence[range] | None,
    encodings: Mapping[str, Encoding],
) -> None:
    """Write the `meta` folder. `runs` is None for a link, which has no files of its own."""
    (folder / "meta").mkdir(parents=True)
    write_json(folder / "meta/info.json", _info(steps, version, runs is None, encodings))
    write_json(folder / "meta/stats.json", statistics(steps))
    if modality := steps.store.metadata.get("modality"):  # Isaac-GR00T's names for the parts
        write_json(folder / "meta/modality.json", modality)
    tasks = [{"task_index": number, "task": text} for number, text in enumerate(steps.tasks.texts)]
    if version == "2.1":
        episodes = range(steps.store.num_episodes)
        _write_lines(folder / "meta/tasks.jsonl", tasks)
        _write_lines(folder / "meta/episodes.jsonl", (_episode(steps, n) for n in episodes))
        figures = ({"episode_index": n, "stats": statistics(steps, n)} for n in episodes)
        _write_lines(folder / "meta/episodes_stats.jsonl", figures)
    else:
        _write_parquet(folder / "meta/tasks.parquet", tasks, {"pandas": json.dumps(_TASK_INDEX)})
        path = folder / "meta/episodes/chunk-000/file-000.parquet"
        _write_parquet(path, list(_episode_rows(steps, runs)))


def write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, indent=4), "ascii")


def _info(
    steps: Steps, version: str, is_link: bool, encodings: Mapping[str, Encoding]
) -> dict[str, Any]:
    store = steps.store
    robot_type = store.metadata.get("robot_type")
    index_features = [Feature(key, [], dtype, [1]) for key, dtype in INDEX_DTYPES.items()]
    info = {
        "codebase_version": f"v{version}",
        "robot_type": robot_type if isinstance(robot_type, str) else None,
        "total_episodes": store.num_episodes,
        "total_frames": store.num_steps,
        "total_tasks": len(steps.tasks.texts),
        "chunks_size": FILES_PER_CHUNK,
        "fps": steps.fps,
        "splits": {"train": f"0:{store.num_episodes}"},
        "data_path": DATA_PATHS[version],
        "video_path": VIDEO_PATHS[version] if encodings else None,
        "features": {
            feature.key: _feature_info(feature, encodings.get(feature.key), steps.fps)
            for feature in (*steps.features, *index_features)
        },
    }
    if version == "2.1":
        info["total_videos"] = store.num_episodes * len(encodings)
        info["total_chunks"] = -(-store.num_episodes // FILES_PER_CHUNK)
    if is_link:
        info["storage_format"] = LINK_FORMAT
    return info


def _feature_info(feature: Feature, encoding: Encoding | None, fps: float) -> dict[str, Any]:
    info: dict[str, Any] = {"dtype": feature.dtype, "shape": feature.shape, "names": feature.names}
    if encoding:
        info["info"] = {
            "video.height": feature.shape[0],
            "video.width": feature.shape[1],
            "video.channels": 3,
            "video.codec": encoding.codec,
            "video.pix_fmt": encoding.pixel_format,
            "video.fps": fps,
            "video.is_depth_map": False,
            "has_audio": False,
        }
    return info


def _episode(steps: Steps, number: int) -> dict[str, Any]:
    """Return what both versions record about an episode."""
    interrupts.check()
    episode = steps.store.episodes[number]
    return {
        "episode_index": number,
        "tasks": steps.task_texts(number),
        "length": len(episode),
        "replaytool_id": valid_id(episode),
        ENDING_COLUMN: episode.ending,
    }


def _episode_rows(steps: Steps, runs: Sequence[range] | None) -> Iterator[dict[str, Any]]:
    """Yield the rows of version 3's table of episodes, which say where each one's data is."""
    starts = steps.starts.tolist()
    for run_number, run in enumerate(runs or [range(steps.store.num_episodes)]):
        chunk, file = divmod(run_number, FILES_PER_CHUNK)
        for number in run:
            row = _episode(steps, number)
            start, stop = starts[number : number + 2]
            row |= {"dataset_from_index": start, "dataset_to_index": stop}
            row |= {"meta/episodes/chunk_index": 0, "meta/episodes/file_index": 0}
            if runs:
                row |= {"data/chunk_index": chunk, "data/file_index": file}
                for camera in steps.cameras:
                    place = {
                        "chunk_index": chunk,
                        "file_index": file,
                        "from_timestamp": (start - starts[run.start]) / steps.fps,
                        "to_timestamp": (stop - starts[run.start]) / steps.fps,
                    }
                    row |= {f"videos/{camera.key}/{key}": value for key, value in place.items()}
            yield row


def _write_lines(path: Path, rows: Iterable[Any]) -> None:
    with open(path, "wb") as file:
        for row in rows:
            interrupts.check()
            file.write(json.dumps(row).encode() + b"\n")


def _write_parquet(
    path: Path, rows: list[dict[str, Any]], metadata: Mapping[str, str] | None = None
) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    table = require("pyarrow", "lerobot").Table.from_pylist(rows, metadata=metadata)
    with open(path, "wb") as file:
        require("pyarrow.parquet", "lerobot").write_table(table, file)
