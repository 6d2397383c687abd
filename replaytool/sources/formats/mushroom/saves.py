"""Finds the transitions inside a file that MushroomRL, or a user of it, saved.

Transitions always have the same six parts: state, action, reward, next state, absorbing and last.
But they may be in a plain list, a `CollectDataset` callback, a version 2 `Dataset` or a replay
memory, which may itself be inside an agent. The file is a pickle, an `.npy` array of objects, or
an `.msh` zip archive from MushroomRL's `save` method. `load_samples` gives the MushroomRL format
the six columns from any of these, without importing MushroomRL or running code from the file.
"""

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
from replaytool.wording import counted, short_repr

_COLUMNS = ("_states", "_actions", "_rewards", "_next_states", "_absorbing", "_last")
# The attributes in which one object keeps another that has the transitions. In a SumTree, `_tree`
# holds priorities and `_data` holds the transitions, so the order matters.
_CONTAINERS = ("_replay_memory", "_data_list", "_dataset", "_data", "_tree")
_INFOS = ("_info", "_episode_info")  # version 2's infos, which are not read
_CLASSES = r"mushroom(_rl)?\.[\w.]+"
_WHAT_TO_PICKLE = "Pickle the list that Core.evaluate or CollectDataset.get returns"


@dataclass
class Samples:
    """One environment's transitions, as six columns that are each a list or an array.

    `order` lists the rows that are in use, in time order. `infos` has the infos that have numbers
    for every step, and `unread` has the names of the others.
    """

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
    """Return the transitions in a file, separately for each environment of a vectorised run."""
    with file.open_seekable() as stream:
        if file.head.startswith(b"PK"):
            with zipfile.ZipFile(stream) as archive:
                return _samples(file, _Saved(archive, ""))
        try:
            if file.head.startswith(b"\x93NUMPY"):
                read_header(stream)
            saved = pickles.load(stream, classes=_CLASSES)
            # Several lists may have been pickled into one file, one after another.
            while isinstance(saved, list) and stream.tell() < file.size:
                saved += pickles.load(stream, classes=_CLASSES)
        except Exception as error:
            raise explained(file, error, f", byte {stream.tell()}") from error
    return _samples(file, saved)


def _samples(file: File, saved: Any) -> list[Samples]:
    """Return the transitions in a loaded object, or in the objects that it contains."""
    if isinstance(saved, tuple) and len(saved) == 2 and isinstance(saved[1], dict):
        # Core.evaluate returns such a pair when it is asked for the environment's infos.
        return [_with_infos(samples, saved[1]) for samples in _samples(file, saved[0])]
    if isinstance(saved, list | np.ndarray):
        used = [row for row in saved if row is not None]
        if not all(isinstance(row, tuple | list | np.ndarray) and len(row) == 6 for row in used):
            cause = (
                "the file holds a list whose items are not all "
                "(state, action, reward, next state, absorbing, last)"
            )
            raise bad(file, cause, _WHAT_TO_PICKLE)
        columns = [[row[column] for row in used] for column in range(6)]
        return [_as_samples(columns, np.arange(len(used), dtype=np.int64))]
    members = saved if isinstance(saved, _Saved) else pickles.attributes(saved)
    if all(members.get(name) is not None for name in _COLUMNS):
        by_env = _from_columns(members)
    elif container := next((name for name in _CONTAINERS if members.get(name) is not None), None):
        by_env = _samples(file, members[container])
    elif members:
        return []
    else:
        type_name = short_repr(type(saved).__name__)
        cause = f"the file holds an object of type {type_name}, not MushroomRL transitions"
        raise bad(file, cause, _WHAT_TO_PICKLE)
    for samples in by_env:
        samples.unread += [name for name in _INFOS if name in list(members)]
    if members.get("_full"):  # a ring buffer, whose oldest row is the next to be overwritten
        return [
            replace(samples, order=np.roll(samples.order, -members["_idx"])) for samples in by_env
        ]
    if members.get("_idx") is not None:
        return [replace(samples, order=samples.order[: members["_idx"]]) for samples in by_env]
    return by_env


def _as_samples(columns: list[Any], order: Array) -> Samples:
    states, actions, rewards, next_states, absorbing, last = columns
    return Samples(states, actions, rewards, next_states, absorbing, last, order)


def _from_columns(members: Mapping[str, Any]) -> list[Samples]:
    """Return the transitions of an object that has the six columns as its attributes."""
    columns = [members[name] for name in _COLUMNS]
    # Past `_len`, arrays hold uninitialised memory.
    length = members.get("_len", len(columns[0]))
    if not 0 <= length <= min(map(len, columns)):
        raise MalformedError(
            f"the file states a length of {length!s:.40}, but its shortest column has "
            f"{counted(min(map(len, columns)), 'row')}"
        )
    # A vectorised dataset has a second axis for the environments, and a mask of its valid steps.
    mask = members.get("_mask")
    if mask is None:
        return [_as_samples(columns, np.arange(length, dtype=np.int64))]
    return [
        _as_samples([column[:, env] for column in columns], np.flatnonzero(mask[:length, env]))
        for env in range(mask.shape[1])
    ]


def _with_infos(samples: Samples, infos: Mapping[str, Any]) -> Samples:
    """Add the infos that have numbers of one shape at every step to `samples`, and return it."""
    for key, values in infos.items():
        if len(values) != len(samples.order):
            continue
        if len({to_array(value).shape for value in values}) == 1:
            stacked = to_array(values)
            if stacked.dtype.kind in "biuf" and stacked.size:
                samples.infos[str(key)] = stacked
    samples.unread += [str(key) for key in infos if str(key) not in samples.infos]
    return samples


class _Saved(Mapping[str, Any]):
    """The attributes of an object in an `.msh` archive, as a mapping from their names.

    The object's folder has a pickled `config`, which holds its simple attributes and says by which
    method each other one was saved, as `<name>.<method>`. Those are loaded only when they are asked
    for, so an agent's networks never are.
    """

    def __init__(self, archive: zipfile.ZipFile, folder: str) -> None:
        self._archive = archive
        self._folder = folder
        # The config of an agent names its class, which may be the user's own.
        is_agent = not folder and any("_replay_memory." in name for name in archive.namelist())
        with self._open(f"{folder}config") as stream:
            config = pickles.load(stream, classes=".*" if is_agent else _CLASSES)
        # A "!" marks an attribute that is saved only with full_save=True.
        self._methods = {
            key: method.rstrip("!") for key, method in config["save_attributes"].items()
        }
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
        """Load one attribute from the archive, or raise KeyError if it was not saved."""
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
                if method == "torch":
                    return tensors.load_zip(stream)
                return pickles.load(stream, classes=_CLASSES)
        except KeyError as error:  # otherwise `get` would treat a damaged attribute as absent
            raise MalformedError(
                f"{short_repr(name)} in the archive has no entry {error!s:.80}"
            ) from error

    def _open(self, name: str) -> IO[bytes]:
        return tensors.member(self._archive, name)
