"""Finding the six columns of transitions in each of MushroomRL's containers."""

import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import IO, Any

import numpy as np

from replaytool.fields import Array
from replaytool.sources.decoders import pickles, tensors
from replaytool.sources.decoders.npy import NpyRows, read_header
from replaytool.sources.errors import MalformedError, bad, explained
from replaytool.sources.files import File
from replaytool.versions import to_array

_COLUMNS = ("_states", "_actions", "_rewards", "_next_states", "_absorbing", "_last")
# In a SumTree, `_tree` holds priorities and `_data` the samples, so the order matters.
_HOLDERS = ("_replay_memory", "_data_list", "_dataset", "_data", "_tree")
_INFOS = ("_info", "_episode_info")  # of version 2
_CLASSES = r"mushroom(_rl)?\.[\w.]+"


@dataclass
class Samples:
    """One environment's transitions. `order` lists the rows that are in use, in time order."""

    states: Any
    actions: Any
    rewards: Any
    next_states: Any
    absorbing: Any
    last: Any
    order: Array
    infos: dict[str, Array] = field(default_factory=dict)
    unread: list[str] = field(default_factory=list)


def load_samples(file: File) -> list[Samples]:
    with file.open_seekable() as stream:
        if file.head.startswith(b"PK"):
            with zipfile.ZipFile(stream) as archive:
                return _samples(file, _Saved(archive, ""))
        try:
            if file.head.startswith(b"\x93NUMPY"):
                read_header(stream)
            saved = pickles.load(stream, classes=_CLASSES)
            while isinstance(saved, list) and stream.tell() < file.size:  # dumped piece by piece
                saved += pickles.load(stream, classes=_CLASSES)
        except Exception as error:
            raise explained(file, error, f", byte {stream.tell()}") from error
    return _samples(file, saved)


def _samples(file: File, saved: Any) -> list[Samples]:
    if isinstance(saved, tuple) and len(saved) == 2 and isinstance(saved[1], dict):
        return [_with_infos(samples, saved[1]) for samples in _samples(file, saved[0])]
    if isinstance(saved, list | np.ndarray):
        used = [row for row in saved if row is not None]
        if not all(isinstance(row, tuple | list | np.ndarray) and len(row) == 6 for row in used):
            cause = "is not a list of (state, action, reward, next state, absorbing, last)"
            raise bad(file, cause, "Pickle what Core.evaluate or CollectDataset.get returns")
        return [
            _of(
                [[row[column] for row in used] for column in range(6)],
                np.arange(len(used), dtype=np.int64),
            )
        ]
    members = saved if isinstance(saved, _Saved) else pickles.attributes(saved)
    if all(members.get(name) is not None for name in _COLUMNS):
        streams = _from_columns(members)
    elif holder := next((name for name in _HOLDERS if members.get(name) is not None), None):
        streams = _samples(file, members[holder])
    elif members:
        return []
    else:
        cause = f"holds a {type(saved).__name__}, not MushroomRL's transitions"
        raise bad(file, cause, "Pickle what Core.evaluate or CollectDataset.get returns")
    for each in streams:
        each.unread += [name for name in _INFOS if name in list(members)]
    if members.get("_full"):  # a ring buffer, whose oldest row is the next to be overwritten
        return [replace(each, order=np.roll(each.order, -members["_idx"])) for each in streams]
    if members.get("_idx") is not None:
        return [replace(each, order=each.order[: members["_idx"]]) for each in streams]
    return streams


def _of(columns: list[Any], order: Array) -> Samples:
    states, actions, rewards, next_states, absorbing, last = columns
    return Samples(states, actions, rewards, next_states, absorbing, last, order)


def _from_columns(members: Mapping[str, Any]) -> list[Samples]:
    columns = [members[name] for name in _COLUMNS]
    # Past `_len`, arrays hold uninitialised memory.
    length = members.get("_len", len(columns[0]))
    if not 0 <= length <= min(map(len, columns)):
        raise MalformedError(f"it counts {length} steps, more than its arrays hold")
    mask = members.get("_mask")
    if mask is None:
        return [_of(columns, np.arange(length, dtype=np.int64))]
    return [
        _of([column[:, env] for column in columns], np.flatnonzero(mask[:length, env]))
        for env in range(mask.shape[1])
    ]


def _with_infos(samples: Samples, infos: Mapping[str, Any]) -> Samples:
    for key, values in infos.items():
        if len(values) == len(samples.order) and len({to_array(v).shape for v in values}) == 1:
            stacked = to_array(values)
            if stacked.dtype.kind in "biuf" and stacked.size:
                samples.infos[str(key)] = stacked
    samples.unread += [str(key) for key in infos if str(key) not in samples.infos]
    return samples


class _Saved(Mapping[str, Any]):
    """An object in an `.msh` archive. Members load when asked for, so networks never do."""

    def __init__(self, archive: zipfile.ZipFile, folder: str) -> None:
        self._archive, self._folder = archive, folder
        # The config of an agent names its class, which may be the user's own.
        is_agent = not folder and any("_replay_memory." in name for name in archive.namelist())
        with self._open(f"{folder}config") as stream:
            config = pickles.load(stream, classes=".*" if is_agent else _CLASSES)
        self._methods = {key: how.rstrip("!") for key, how in config["save_attributes"].items()}
        self._values = dict(config["primitive_dictionary"])

    def __iter__(self) -> Iterator[str]:
        return iter(self._methods)

    def __len__(self) -> int:
        return len(self._methods)

    def __getitem__(self, key: str) -> Any:
        if key not in self._values:
            self._values[key] = self._load(key, self._methods[key])
        return self._values[key]

    def _load(self, key: str, method: str) -> Any:
        name = f"{self._folder}{key}.{method}"
        member = f"{name}/config" if method == "mushroom" else name
        if member not in self._archive.namelist():
            raise KeyError(key)
        try:
            if method == "mushroom":
                return _Saved(self._archive, f"{name}/")
            with self._open(name) as stream:
                if method == "numpy":
                    return NpyRows(stream, self._archive.getinfo(name).file_size).load(limit=None)
                return (
                    tensors.load_zip(stream)
                    if method == "torch"
                    else pickles.load(stream, classes=_CLASSES)
                )
        except KeyError as error:  # or `get` would take damage for absence
            raise MalformedError(f"{name} lacks {error}") from error

    def _open(self, name: str) -> IO[bytes]:
        return tensors.member(self._archive, name)
