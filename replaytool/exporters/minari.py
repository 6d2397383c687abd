"""Exporting a store as a Minari dataset: `data/main_data.hdf5` and `data/metadata.json`.

An episode of T steps has T + 1 observations, and T actions, rewards and flags. Minari is not
imported. `minari_spaces` describes the observations and actions as Gymnasium spaces.
"""

import json
import re
from collections.abc import Generator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from replaytool import interrupts
from replaytool.errors import ArgumentError, require
from replaytool.exporters.base import ExportEpisode, FolderExporter, FolderRequest, valid_id
from replaytool.exporters.minari_spaces import describe_space
from replaytool.fields import Array, Field, is_observation, is_under
from replaytool.layout.codecs import Jpeg
from replaytool.reader.index import index_of
from replaytool.sources.base import Note
from replaytool.wording import short_repr

_METADATA = "data/metadata.json"
_MINARI_VERSION = "0.5.4"  # the first release that reads "jpeg_encoding"
_ID = re.compile(r"([-\w][-\w/]*[-\w]/)?[-\w]+-v\d+")


def write(request: FolderRequest) -> Generator[int | Note, None, None]:
    """Write the dataset, and yield the number of steps in each episode, and notes."""
    h5py = require("h5py", "minari")
    store = request.store
    dataset_id = _dataset_id(request.options, request.final_folder)
    observations = describe_space(store, "observation")
    actions = describe_space(store, "action")
    paths = observations.paths | actions.paths | _other_paths(store.fields)
    # Minari reads either all of a dataset's images as JPEG files, or none of them.
    images = observations.images + actions.images
    columns = index_of(store).snapshot.steps
    are_jpeg = bool(images) and all(isinstance(columns[n].array.codec, Jpeg) for n in images)
    yield from observations.notes + actions.notes
    num_episodes = num_steps = 0
    data_path = request.folder / "data/main_data.hdf5"
    data_path.parent.mkdir(parents=True)
    # With a Python file, a full disk raises an ordinary OSError.
    with open(data_path, "w+b") as stream, h5py.File(stream, "w") as file:
        for stored in store.episodes:
            episode = ExportEpisode(store, stored)
            yield from episode.notes()
            if not episode.length:
                continue
            group = file.create_group(f"episode_{num_episodes}")
            _write_flags_and_attributes(group, episode, num_episodes)
            for name, path in paths.items():
                if are_jpeg and name in images:
                    _write_jpeg_files(h5py, group, path, episode, name)
                else:
                    _write_values(h5py, group, path, episode, store.fields[name])
            if "reward" not in paths:
                group["rewards"] = np.zeros(episode.length)
            num_episodes += 1
            num_steps += episode.length
            yield episode.length
    metadata = {
        "dataset_id": dataset_id,
        "minari_version": _MINARI_VERSION,
        "data_format": "hdf5",
        "jpeg_encoding": are_jpeg,
        "total_episodes": num_episodes,
        "total_steps": num_steps,
        "dataset_size": round(data_path.stat().st_size / 1e6, 1),
        "observation_space": json.dumps(observations.space),
        "action_space": json.dumps(actions.space),
    }
    (request.folder / _METADATA).write_text(json.dumps(metadata), "ascii")
    text = (
        "Open the dataset with minari.MinariDataset on its data folder, or with "
        f"minari.load_dataset({dataset_id!r}) once it has that path under MINARI_DATASETS_PATH. It "
        "has no environment specification, frame rate or joint names, and of the episodes' "
        "metadata it has only their ids and seeds"
    )
    yield Note(text, code="minari-export-usage")


def _dataset_id(options: Mapping[str, str], folder: Path) -> str:
    """Return the id that the user gave, or one made from the folder's name."""
    name = re.sub(r"[^-\w]", "_", folder.name)
    dataset_id = options.get("id", name if _ID.fullmatch(name) else f"{name}-v0")
    if not _ID.fullmatch(dataset_id):
        raise ArgumentError(
            f"{short_repr(dataset_id)} is not an id that Minari accepts",
            remedy="Write it as name-v0 or namespace/name-v0, with a namespace of at least two "
            "characters",
        )
    return dataset_id


def _other_paths(fields: Mapping[str, Field]) -> dict[str, str]:
    """Return the path in an episode's group of each field that is no observation or action."""
    names = [name for name in fields if not is_observation(name) and not is_under(name, "action")]
    # If any field is outside "info", they all keep their full names, so that no two can clash.
    are_infos = all(name.startswith("info/") or name == "reward" for name in names)
    paths = {name: f"infos/{name.removeprefix('info/') if are_infos else name}" for name in names}
    if "reward" in paths:
        paths["reward"] = "rewards"
    return paths


def _write_flags_and_attributes(group: Any, episode: ExportEpisode, number: int) -> None:
    stored = episode.episode
    is_last = np.arange(episode.length, dtype=np.int64) == episode.length - 1
    group["terminations"] = is_last & stored.terminated
    group["truncations"] = is_last & (not stored.terminated)
    group.attrs.update(id=number, total_steps=episode.length, replaytool_id=valid_id(stored))
    seed = stored.metadata.get("seed")
    if type(seed) is int and 0 <= seed < 2**64:
        group.attrs["seed"] = np.uint64(seed)


def _write_values(h5py: Any, group: Any, path: str, episode: ExportEpisode, field: Field) -> None:
    """Write one field of an episode, with its final value if it is an observation."""

    def as_saved(values: Array) -> Any:
        return values if field.categories is None else field.decode(values)

    has_final = is_observation(field.name)
    dtype = field.dtype if field.categories is None else h5py.string_dtype()
    dataset = group.create_dataset(path, (episode.length + has_final, *field.shape), dtype)
    start = 0
    for block in episode.blocks([field.name]):
        interrupts.check()
        values = block[field.name]
        dataset[start : start + len(values)] = as_saved(values)
        start += len(values)
    if has_final:
        dataset[start:] = as_saved(episode.final[field.name][None])


def _write_jpeg_files(h5py: Any, group: Any, path: str, episode: ExportEpisode, name: str) -> None:
    """Write an image field of an episode as the JPEG files that the store holds."""
    has_final = is_observation(name)
    dataset = group.create_dataset(path, (episode.length + has_final,), h5py.vlen_dtype(np.uint8))
    for row, file in enumerate(episode.files(name)):
        interrupts.check()
        dataset[row] = np.frombuffer(file, np.uint8)


EXPORTER = FolderExporter({"id": []}, write)
