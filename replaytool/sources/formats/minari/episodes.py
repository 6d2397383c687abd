"""Read Minari episodes from an HDF5 file, or from Arrow or Parquet tables.

An episode of T steps has T + 1 observations and infos, and T actions, rewards and flags. The last
observation becomes the episode's final observation, and the last info goes into its metadata.
Workers run `read_hdf5` and `read_tables` for the episodes that `find` gave them.
"""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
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
from replaytool.wording import counted, short_repr

# The shape of one step of each field, as the dataset's spaces declare it.
Shapes: TypeAlias = dict[str, tuple[int, ...]]

_NAMES = {"observations": "observation", "actions": "action", "rewards": "reward", "infos": "info"}
_FLAGS = ("terminations", "truncations")
_TUPLE_MEMBER = re.compile(r"/_index_(?=\d+(/|$))")  # Minari calls member 0 of a Tuple "_index_0"
_MAX_FINAL_INFO_VALUES = 16


def leaf_shapes(space: Mapping[str, Any], name: str) -> Shapes:
    """Return the shape of each array in a Gymnasium space that Minari saved as JSON."""
    if "subspaces" in space:
        members = space["subspaces"]
        pairs = members.items() if isinstance(members, dict) else enumerate(members)
        shapes: Shapes = {}
        for key, subspace in pairs:
            shapes |= leaf_shapes(subspace, f"{name}/{key}")
        return shapes
    if space["type"] == "Box":
        return {name: tuple(space["shape"])}
    if space["type"] == "MultiBinary":
        return {name: tuple(np.atleast_1d(to_array(space["n"])).tolist())}
    if space["type"] == "MultiDiscrete":
        return {name: to_array(space["nvec"]).shape}
    return {}


def _field_name(key: str) -> str:
    head, slash, rest = key.partition("/")
    return _NAMES.get(head, head) + _TUPLE_MEMBER.sub("/", slash + rest)


def _as_images(name: str, rows: Rows, shape: tuple[int, ...] | None) -> images.Images:
    """Wrap an array that has a JPEG file in each row, so that slicing it gives pixels."""

    def files(wanted: slice) -> list[bytes]:
        return list(map(bytes, rows[wanted]))

    shape = shape or images.layout_of(files(slice(1))[0], "minari")[0]
    decode = partial(images.decode, extra="minari")
    return images.Images(name, (rows.shape[0], *shape), np.dtype(np.uint8), files, decode)


def _in_declared_shape(name: str, rows: Rows, shapes: Shapes) -> AnyRows:
    """Return an array in the shape of its space, by decoding JPEG files or reshaping flat rows.

    JPEG is recognised from the bytes, because old datasets do not say whether they use it.
    """
    shape = shapes.get(name)
    if rows.shape[1:] == shape or not length_of(rows) or name.startswith("info/"):
        return rows
    if rows.dtype.hasobject or (rows.dtype == np.uint8 and len(rows.shape) == 2):
        first = rows[:1][0]
        if isinstance(first, bytes | np.ndarray) and bytes(first[:3]) == images.JPEG_MAGIC:
            return _as_images(name, rows, shape)
    if shape is not None and isinstance(rows, np.ndarray) and rows[0].size == math.prod(shape):
        return rows.reshape(-1, *shape)
    return rows


def _end_episode(
    episode: str,
    terminations: Array,
    truncations: Array,
    columns: Mapping[str, AnyRows],
    final_row: int | None,
    metadata: dict[str, Any],
) -> Iterator[Event]:
    """Yield an episode's `End`, after any notes about it.

    `final_row` is the row of `columns` that holds the final observation and info, if there is one.
    """
    if (terminations[:-1] | truncations[:-1]).any():
        advice = "Check that the recorder reset the environment when an episode ended"
        yield Note.counted(
            "minari-early-end-flag",
            1,
            f"episode is terminated or truncated before its last step, and was not split. {advice}",
            "episodes are terminated or truncated before their last step, and were not split. "
            + advice,
            warning=True,
        )
    final = None
    if final_row is not None:
        final = observation_at(columns, final_row)
        infos = {
            name: rows
            for name, rows in columns.items()
            if name.startswith("info/") and rows.shape[0] > final_row
        }
        too_large = [
            name
            for name, rows in infos.items()
            if math.prod(rows.shape[1:]) > _MAX_FINAL_INFO_VALUES
        ]
        yield from left_out(
            too_large,
            "only the value after the last step is lost, because it is too large for metadata",
        )
        final_info = {
            name.removeprefix("info/"): np.asarray(rows[final_row : final_row + 1])[0]
            for name, rows in infos.items()
            if name not in too_large
        }
        if final_info:
            metadata["final_info"] = final_info
    yield End(episode, terminations[-1], truncations[-1], final, metadata)


def read_hdf5(file: File, episodes: Sequence[str], shapes: Shapes) -> Iterator[Event]:
    """Yield the events of the episodes with these ids. A bad episode does not stop the others."""
    with open_hdf5(file) as root:
        for episode in episodes:
            group_name = episode.rpartition("/")[2]
            events = _read_hdf5_episode(episode, root, group_name, shapes)
            yield from or_bad(events, file, f", {group_name}", episode)


def _read_hdf5_episode(episode: str, root: Any, group_name: str, shapes: Shapes) -> Iterator[Event]:
    group = child(root, group_name)
    arrays = leaves(group)
    terminations = flags(arrays.take("terminations"))
    truncations = flags(arrays.take("truncations"))
    length = len(terminations)
    preferred = {}
    for key, rows in arrays.items():
        name = _field_name(key)
        if name.split("/")[0] not in _NAMES.values():
            name = f"info/{name}"
        is_per_step = length_of(rows) in (length, length + 1) and 0 not in rows.shape
        if is_per_step or not name.startswith("info/"):
            preferred[key] = name
    names, rename_notes = distinct(preferred)
    yield from arrays.notes
    yield from rename_notes
    yield from left_out(
        arrays.keys() - preferred.keys(), "only arrays with a row for each step are kept"
    )
    columns = {name: _in_declared_shape(name, arrays[key], shapes) for key, name in names.items()}
    if not length:
        raise MalformedError("the episode has no steps, because 'terminations' is empty")
    observation_lengths = {
        length_of(rows) for name, rows in columns.items() if is_observation(name)
    }
    step_lengths = {len(truncations)} | {
        length_of(rows) for name, rows in columns.items() if name.startswith(("action", "reward"))
    }
    if step_lengths != {length} or observation_lengths not in ({length}, {length + 1}):
        raise MalformedError(
            f"'terminations' has {counted(length, 'row')}, so the other arrays need as many "
            f"(observations may have one more), but "
            f"{lengths_text(columns | {'truncations': truncations})}"
        )
    yield from steps(episode, columns, 0, length)
    attributes = group.attrs
    metadata = {
        key: attributes[key] for key in names_in(attributes) if key.startswith(("seed", "options"))
    }
    final_row = length if observation_lengths == {length + 1} else None
    yield from _end_episode(episode, terminations, truncations, columns, final_row, metadata)


def read_tables(
    parts: Sequence[File], metadata_file: File | None, episode: str, shapes: Shapes
) -> Iterator[Event]:
    """Yield the events of one episode, whose table is in the Arrow or Parquet files `parts`.

    Every column has T + 1 rows. In the last row, the action, reward and flags are only padding.
    """
    last_row: Any = None  # held back until more rows show that it is a step
    terminations: list[Array] = []
    truncations: list[Array] = []
    for file in parts:
        with blaming(file):
            for batch in _record_batches(file):
                for rows in (last_row, batch.slice(0, len(batch) - 1)):
                    if rows is not None and len(rows):
                        columns = _table_columns(rows, rows.schema.names, shapes)
                        terminations.append(flags(columns.take("terminations")))
                        truncations.append(flags(columns.take("truncations")))
                        yield from steps(episode, columns, 0, len(rows))
                last_row = batch.slice(len(batch) - 1)
    with blaming(metadata_file or parts[0]), expecting("an episode's metadata"):
        saved = dict(metadata_file.read_json()) if metadata_file else {}
    length = sum(map(len, terminations))
    if saved.get("total_steps", length) != length:
        raise bad(
            parts[0],
            f"the episode has {counted(length, 'step')}, but its metadata.json gives "
            f"'total_steps' as {short_repr(saved['total_steps'])}",
            "Check that the folder has all of the episode's part files, and no others",
        )
    if not length:
        raise bad(parts[0], "the episode has no steps", "Remove its folder")
    final_keys = {"observations", "infos"} & set(last_row.schema.names)
    final = _table_columns(last_row, final_keys, shapes)
    metadata = {key: saved[key] for key in ("seed", "options") if key in saved}
    yield from _end_episode(
        episode, np.concatenate(terminations), np.concatenate(truncations), final, 0, metadata
    )


def _record_batches(file: File) -> Iterator[Any]:
    """Yield the record batches of a Parquet or Arrow file, apart from empty ones."""
    if file.suffix == ".parquet":
        with arrow.open_parquet(file, "minari") as table:
            yield from filter(len, arrow.record_batches(table))
    else:
        with arrow.open_batches(file, "minari") as batches:
            yield from filter(len, batches)


def _table_columns(batch: Any, keys: Iterable[str], shapes: Shapes) -> Arrays[AnyRows]:
    """Return the arrays in the given columns of a record batch, by field name."""
    columns: Arrays[AnyRows] = Arrays()
    for key in keys:
        arrays = arrow.arrays(batch.column(key), batch.schema.field(key), _field_name(key))
        columns |= {name: _in_declared_shape(name, rows, shapes) for name, rows in arrays.items()}
    return columns
