"""The `tianshou` format: Tianshou's replay buffers, saved by `save_hdf5` or as pickles.

Both kinds of file hold the buffer's attributes. `_meta` has the arrays `obs`, `act`, `rew`,
`obs_next` and the end flags, with one row for each step. A `ReplayBuffer` is one ring buffer. A
`VectorReplayBuffer` divides the rows into one ring for each environment. The used rows of each ring
are put into time order, and split at the end flags.
"""

import io
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from replaytool.fields import Array, is_under
from replaytool.sources.base import Event, Format, Found, Note, Options, Task
from replaytool.sources.containers.base import NOTHING_TO_CONVERT
from replaytool.sources.containers.pickled import load_pickle
from replaytool.sources.decoders import hdf5, pickles
from replaytool.sources.decoders.rows import Rows, flags
from replaytool.sources.decoders.views import whole
from replaytool.sources.errors import MalformedError, blaming, expecting
from replaytool.sources.files import File
from replaytool.sources.formats import saved_buffers
from replaytool.sources.formats.saved_buffers import FLAGS
from replaytool.sources.naming import field_for

_MODULE = "tianshou.data.buffer"
_ROOT_KEYS = frozenset({"_meta", "_indices"})
_POSITIONS = ("last_index", "_lengths", "_extend_offset")
_HEADS = {"obs": "observation", "act": "action", "rew": "reward", "info": "info"}
_TIME_LIMIT = "info/TimeLimit.truncated"  # how Gym marked time limits before version 0.26
_WHAT = "a Tianshou buffer"


def find(files: Sequence[File], options: Options) -> Found:
    """Yield tasks only if --format names this format. Otherwise, `glean` finds the files."""
    if options.format:
        yield from glean(files, options)


def glean(files: Sequence[File], options: Options) -> Found:
    """Yield a task for each HDF5 file with a buffer's attributes, and each pickle of a buffer."""
    is_forced = options.format is not None
    for file in hdf5.with_root_keys(files, _ROOT_KEYS.issubset, is_forced):
        yield Task(file.name, [file], partial(read_hdf5, file))
    for file in filter(saved_buffers.is_pickle, files):
        if not is_forced and not saved_buffers.may_contain(file, b"tianshou"):
            continue
        names = saved_buffers.first_names(file, 100)
        is_marked = any(name.startswith(_MODULE.encode()) for name in names)
        if is_forced or is_marked:
            yield Task(file.name, [file], partial(read_pickle, file))


def read_hdf5(file: File) -> Iterator[Event]:
    """Yield the events of a file that `save_hdf5` wrote."""
    with hdf5.open_hdf5(file) as root:
        group = hdf5.child(root, "_meta")
        arrays = hdf5.leaves(group, is_lazy=True)
        yield from arrays.notes
        found: dict[str, Any] = dict(arrays)
        with expecting(_WHAT):
            state = dict(root.attrs)
            others = tuple(name for name in hdf5.names_in(root) if name not in _POSITIONS)
            state |= {key: whole(rows) for key, rows in hdf5.leaves(root, others).items()}
            for key, rows in arrays.items():
                # Tianshou stores whatever HDF5 cannot hold as the bytes of a pickle.
                if group[key].attrs.get("__data_type__", "ndarray") not in ("ndarray", "Tensor"):
                    found[key] = load_pickle(io.BytesIO(whole(rows).tobytes()))
        yield from _read_buffer(file.stem, state, found)


def _is_buffer(value: Any) -> bool:
    return "_meta" in pickles.attributes(value)


def read_pickle(file: File) -> Iterator[Event]:
    """Yield the events of a pickle that holds one or more buffers."""
    with blaming(file):
        buffers, notes = saved_buffers.buffers_in(file, _is_buffer)
        if not buffers:
            raise MalformedError(
                "the pickle is not a Tianshou buffer, nor a list or a dict of them",
                "Save the buffer on its own, or pass --format pickle if the file holds other data",
            )
        yield from notes
        for prefix, buffer in buffers.items():
            state = pickles.attributes(buffer)
            with expecting(_WHAT):
                parts = [state, *map(pickles.attributes, state.get("buffers", ()))]
                is_relabelled = any(len(part.get("_altered_indices", ())) for part in parts)
            if is_relabelled:
                raise MalformedError(
                    "the HER buffer was pickled while some of its goals and rewards were replaced",
                    "Load it with Tianshou, and save it with save_hdf5, which restores them",
                )
            yield from _read_buffer(prefix, state, saved_buffers.leaves(state["_meta"]))


@expecting(_WHAT)
def _rings(state: Mapping[str, Any], capacity: int) -> dict[str, Array]:
    """Return the used rows of each ring in time order, keyed by the ring's part of episode ids."""
    if "_extend_offset" not in state:
        cursor = state["_index"] if "_index" in state else state["_insertion_idx"]
        return {"": saved_buffers.ring_order(int(state["_size"]), int(cursor), capacity)}
    offsets = [int(offset) for offset in state["_extend_offset"]]
    if offsets != sorted(offsets) or offsets[0] != 0 or offsets[-1] != capacity:
        raise MalformedError(f"'_extend_offset' does not divide the buffer's {capacity:,} rows")
    rings = {}
    parts = zip(offsets[:-1], offsets[1:], state["_lengths"], state["last_index"], strict=True)
    for env, (start, stop, size, newest) in enumerate(parts):
        cursor = int(newest) + 1 - start if size else 0
        rings[f"/env_{env}"] = start + saved_buffers.ring_order(int(size), cursor, stop - start)
    return rings


def _as_text(rows: Any, used: Array, capacity: int) -> Any:
    """Return an array of objects as text if its used rows are all text, and anything else as is."""
    if not hasattr(rows, "dtype") or rows.dtype.kind != "O" or rows.shape != (capacity,):
        return rows
    items = whole(rows)[used]
    with expecting(_WHAT):
        words = [item.decode() if isinstance(item, bytes) else item for item in items]
    if not all(isinstance(word, str) for word in words):
        return rows
    text = np.zeros(capacity, np.array(words).dtype)
    text[used] = words
    return text


def _read_buffer(
    prefix: str, state: Mapping[str, Any], found: Mapping[str, Any]
) -> Iterator[Event]:
    """Yield the episodes of a buffer, given its attributes and the leaves of its `_meta`."""
    if not found:
        raise MalformedError("the buffer is empty", NOTHING_TO_CONVERT)
    if not all(any(is_under(key, head) for key in found) for head in ("obs", "act")):
        raise MalformedError("the buffer lacks 'obs' or 'act', which Tianshou always saves")
    with expecting(_WHAT):
        capacity = found["done"].shape[0]
    rings = _rings(state, capacity)
    used = np.concatenate(list(rings.values()))
    if not len(used):
        raise MalformedError("the buffer is empty", NOTHING_TO_CONVERT)
    found = {key: _as_text(rows, used, capacity) for key, rows in found.items()}

    def columns_of(fields: Mapping[str, str]) -> tuple[dict[str, Rows], list[Note]]:
        return saved_buffers.step_arrays(found, fields, (capacity,))

    ends, _ = columns_of({key: key for key in FLAGS if key in found})
    next_keys = [key for key in found if is_under(key, "obs_next")]
    next_observations, _ = columns_of(
        {key: field_for(key, {"obs_next": "observation"}) for key in next_keys}
    )
    columns, notes = columns_of(
        {key: field_for(key, _HEADS) for key in found if key not in (*FLAGS, *next_keys)}
    )
    if len(ends) == 1 and _TIME_LIMIT in columns:
        ends["truncated"] = flags(ends["done"]) & flags(columns[_TIME_LIMIT])
    boundaries, flag_notes = saved_buffers.endings(ends)
    yield from (*notes, *flag_notes)
    if np.any(state.get("stack_num", 1) != 1):
        yield Note(
            "Observations were kept as the buffer stores them, and were not stacked by its "
            "stack_num, which Tianshou applies only when it samples",
            code="tianshou-not-stacked",
        )
    if "action" in columns and columns["action"].dtype.kind == "f":
        yield Note(
            "Tianshou's collector stores each action as the policy gave it, before it is clipped "
            "or scaled for the environment. Actions were kept as they are stored",
            code="tianshou-policy-actions",
            detail=True,
        )
    for name, order in rings.items():
        yield from saved_buffers.episodes(
            prefix + name, columns, next_observations, boundaries, order
        )


FORMAT = Format("tianshou", find, optional=("info",), glean=glean)
