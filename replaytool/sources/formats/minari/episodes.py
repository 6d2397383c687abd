"""Reading Minari episodes: T+1 observations and infos, and T of everything else."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from replaytool.fields import Array, is_observation
from replaytool.sources.base import End, Event, Note, or_bad
from replaytool.sources.decoders import arrow, images
from replaytool.sources.decoders.hdf5 import child, leaves, names_in, open_hdf5
from replaytool.sources.decoders.rows import (
    AnyRows,
    Arrays,
    Rows,
    flags,
    length_of,
    lengths_text,
    observation_at,
    steps,
)
from replaytool.sources.errors import MalformedError, bad, blaming, expecting
from replaytool.sources.files import File
from replaytool.sources.naming import distinct, left_out
from replaytool.versions import to_array

Shapes: TypeAlias = dict[str, tuple[int, ...]]

_NAMES = {"observations": "observation", "actions": "action", "rewards": "reward", "infos": "info"}
_FLAGS = ("terminations", "truncations")
_TUPLE_MEMBER = re.compile(r"/_index_(?=\d+(/|$))")
_MAX_FINAL_INFO_VALUES = 16


def leaf_shapes(space: Mapping[str, Any], name: str) -> Shapes:
    """The shape of one step of each array in a serialised space."""
    if "subspaces" in space:
        members = space["subspaces"]
        pairs = members.items() if isinstance(members, dict) else enumerate(members)
        return {k: v for key, sub in pairs for k, v in leaf_shapes(sub, f"{name}/{key}").items()}
    if space["type"] == "Box":
        return {name: tuple(space["shape"])}
    if space["type"] == "MultiBinary":
        return {name: tuple(np.atleast_1d(to_array(space["n"])).tolist())}
    return {name: to_array(space["nvec"]).shape} if space["type"] == "MultiDiscrete" else {}


def _field_name(key: str) -> str:
    head, slash, rest = key.partition("/")
    return _NAMES.get(head, head) + _TUPLE_MEMBER.sub("/", slash + rest)


def _images(name: str, rows: Rows, shape: tuple[int, ...] | None) -> images.Images:
    def files(some: slice) -> list[bytes]:
        return list(map(bytes, rows[some]))

    shape = shape or images.layout_of(files(slice(1))[0], "minari")[0]
    other = partial(images.decode, extra="minari")
    return images.Images(name, (rows.shape[0], *shape), np.dtype(np.uint8), files, other)


def _decoded(name: str, rows: Rows, shapes: Shapes) -> AnyRows:
    """Whether a leaf is JPEG shows in the leaf itself: old files do not say."""
    shape = shapes.get(name)
    if rows.shape[1:] == shape or not length_of(rows) or name.startswith("info/"):
        return rows
    if rows.dtype.hasobject or (rows.dtype == np.uint8 and len(rows.shape) == 2):
        first = rows[:1][0]
        if isinstance(first, bytes | np.ndarray) and bytes(first[:3]) == images.JPEG_MAGIC:
            return _images(name, rows, shape)
    if shape is not None and isinstance(rows, np.ndarray) and rows[0].size == math.prod(shape):
        return rows.reshape(-1, *shape)
    return rows


def _end(
    episode: str,
    ends: Sequence[Array],
    columns: Mapping[str, AnyRows],
    row: int | None,
    metadata: dict[str, Any],
) -> Iterator[Event]:
    """`row` of `columns` holds the final observation and info, if there are any."""
    terminations, truncations = ends
    if (terminations[:-1] | truncations[:-1]).any():
        yield Note(
            "Episodes with an ending flag before their last step, kept whole", 1, warning=True
        )
    final = None
    if row is not None:
        final = observation_at(columns, row)
        infos = {n: r for n, r in columns.items() if n.startswith("info/") and r.shape[0] > row}
        large = [
            n for n, rows in infos.items() if math.prod(rows.shape[1:]) > _MAX_FINAL_INFO_VALUES
        ]
        yield from left_out(large, "only at the final observation, as too large for metadata")
        last_info = {
            name.removeprefix("info/"): np.asarray(rows[row : row + 1])[0]
            for name, rows in infos.items()
            if name not in large
        }
        metadata |= {"final_info": last_info} if last_info else {}
    yield End(episode, terminations[-1], truncations[-1], final, metadata)


def read_hdf5(file: File, episodes: Sequence[str], shapes: Shapes) -> Iterator[Event]:
    with open_hdf5(file) as root:
        for episode in episodes:
            name = episode.rpartition("/")[2]
            yield from or_bad(
                _hdf5_episode(episode, root, name, shapes), file, f", {name}", episode
            )


def _hdf5_episode(episode: str, root: Any, name: str, shapes: Shapes) -> Iterator[Event]:
    arrays = leaves(group := child(root, name))
    ends = [flags(arrays.take(key)) for key in _FLAGS]
    length, wanted = len(ends[0]), {}
    for key, rows in arrays.items():
        name = _field_name(key)
        if name.split("/")[0] not in _NAMES.values():
            name = f"info/{name}"
        per_step = length_of(rows) in (length, length + 1) and 0 not in rows.shape
        if per_step or not name.startswith("info/"):
            wanted[key] = name
    names, renamed = distinct(wanted)
    yield from (*arrays.notes, *renamed, *left_out(arrays.keys() - wanted.keys(), "not per step"))
    columns = {name: _decoded(name, arrays[key], shapes) for key, name in names.items()}
    observed = {length_of(rows) for name, rows in columns.items() if is_observation(name)}
    taken = {length_of(r) for name, r in columns.items() if name.startswith(("action", "reward"))}
    if not length or {len(ends[1]), *taken} != {length} or observed not in ({length}, {length + 1}):
        raise MalformedError(f"{length} steps do not fit its arrays: {lengths_text(columns)}")
    yield from steps(episode, columns, 0, length)
    attributes = group.attrs
    metadata = {
        key: attributes[key] for key in names_in(attributes) if key.startswith(("seed", "options"))
    }
    yield from _end(episode, ends, columns, length if observed != {length} else None, metadata)


def read_tables(
    parts: Sequence[File], described: File | None, episode: str, shapes: Shapes
) -> Iterator[Event]:
    """Every column has T+1 rows, and the last action, reward and flags are filler."""
    held: Any = None  # the last row so far, which may be the filler
    ends: list[list[Array]] = [[], []]
    for file in parts:
        with blaming(file):
            for batch in _record_batches(file):
                for rows in (held, batch.slice(0, len(batch) - 1)):
                    if rows is not None and len(rows):
                        columns = _table_columns(rows, rows.schema.names, shapes)
                        for flags_so_far, key in zip(ends, _FLAGS, strict=True):
                            flags_so_far.append(flags(columns.take(key)))
                        yield from steps(episode, columns, 0, len(rows))
                held = batch.slice(len(batch) - 1)
    with blaming(described or parts[0]), expecting("an episode's metadata"):
        description = dict(described.read_json()) if described else {}
    length = sum(map(len, ends[0]))
    if not length or description.get("total_steps", length) != length:
        raise bad(
            parts[0], f"holds {length} steps, not the {description.get('total_steps')} stated"
        )
    last = _table_columns(held, {"observations", "infos"} & set(held.schema.names), shapes)
    metadata = {key: description[key] for key in ("seed", "options") if key in description}
    yield from _end(episode, [np.concatenate(pieces) for pieces in ends], last, 0, metadata)


def _record_batches(file: File) -> Iterator[Any]:
    if file.suffix == ".parquet":
        with arrow.open_parquet(file, "minari") as table:
            yield from filter(len, arrow.record_batches(table))
    else:
        with arrow.open_batches(file, "minari") as batches:
            yield from filter(len, batches)


def _table_columns(batch: Any, keys: Any, shapes: Shapes) -> Arrays[AnyRows]:
    columns: Arrays[AnyRows] = Arrays()
    for key in keys:
        found = arrow.arrays(batch.column(key), batch.schema.field(key), _field_name(key))
        columns |= {name: _decoded(name, rows, shapes) for name, rows in found.items()}
    return columns
