"""Reading Minari episodes: T+1 observations and infos, and T of everything else."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from replaytool.errors import require
from replaytool.fields import Array, is_observation
from replaytool.sources.base import Bad, End, Event, Note, bad, explained
from replaytool.sources.decoders import arrow, images
from replaytool.sources.decoders.hdf5 import child, leaves, open_hdf5
from replaytool.sources.decoders.rows import Rows, flags, lengths_text, observation_at, steps
from replaytool.sources.files import File

Shapes: TypeAlias = dict[str, tuple[int, ...]]

_NAMES = {"observations": "observation", "actions": "action", "rewards": "reward", "infos": "info"}
_FLAGS = ("terminations", "truncations")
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
        return {name: tuple(np.atleast_1d(space["n"]).tolist())}
    return {name: np.shape(space["nvec"])} if space["type"] == "MultiDiscrete" else {}


def _field_name(key: str) -> str:
    head, slash, rest = key.partition("/")
    return _NAMES.get(head, head) + slash + rest.replace("_index_", "")


class _Jpegs:
    """Rows that are each a JPEG file, seen as the images."""

    def __init__(self, rows: Rows, shape: tuple[int, ...] | None) -> None:
        self._rows = rows
        self.dtype = np.dtype(np.uint8)
        self.shape = (rows.shape[0], *(shape or self._decode(rows[:1][0]).shape))

    def __getitem__(self, rows: slice) -> Array:
        images = np.stack([self._decode(row) for row in self._rows[rows]])
        return images.reshape(-1, *self.shape[1:])

    @staticmethod
    def _decode(row: Any) -> Array:
        return images.decode(bytes(row), "minari")


def _decoded(name: str, rows: Rows, shapes: Shapes) -> Rows:
    """Whether a leaf is JPEG shows in the leaf itself: old files do not say."""
    shape = shapes.get(name)
    if rows.shape[1:] == shape or not rows.shape[0] or name.startswith("info/"):
        return rows
    if rows.dtype.hasobject or (rows.dtype == np.uint8 and len(rows.shape) == 2):
        first = rows[:1][0]
        if not isinstance(first, str) and bytes(first[:3]) == b"\xff\xd8\xff":
            return _Jpegs(rows, shape)
    if shape is not None and isinstance(rows, np.ndarray) and rows[0].size == math.prod(shape):
        return rows.reshape(-1, *shape)
    return rows


def _end(
    episode: str,
    ends: Sequence[Array],
    columns: Mapping[str, Rows],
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
        last_info = {
            name.removeprefix("info/"): rows[row : row + 1][0]
            for name, rows in columns.items()
            if name.startswith("info/")
            and rows.shape[0] > row
            and math.prod(rows.shape[1:]) <= _MAX_FINAL_INFO_VALUES
        }
        metadata |= {"final_info": last_info} if last_info else {}
    yield End(episode, terminations[-1], truncations[-1], final, metadata)


def read_hdf5(file: File, episodes: Sequence[str], shapes: Shapes) -> Iterator[Event]:
    with open_hdf5(file) as root:
        for episode in episodes:
            name = episode.rpartition("/")[2]
            try:
                yield from _hdf5_episode(f"{file}, {name}", episode, child(root, name), shapes)
            except Exception as error:
                yield Bad(str(explained(file, error, f", {name}")), [episode])


def _hdf5_episode(where: str, episode: str, group: Any, shapes: Shapes) -> Iterator[Event]:
    arrays = leaves(group)
    ends = [flags(arrays.pop(key)) for key in _FLAGS]
    length, columns = len(ends[0]), {}
    for key, rows in arrays.items():
        name = _field_name(key)
        if name.split("/")[0] not in _NAMES.values():
            name = f"info/{name}"
        per_step = rows.shape[:1] in ((length,), (length + 1,)) and 0 not in rows.shape
        if name.startswith("info/") and not per_step:
            yield Note(f"Left out {key!r}, which has no row for each step")
        else:
            columns[name] = _decoded(name, rows, shapes)
    observed = {rows.shape[0] for name, rows in columns.items() if is_observation(name)}
    taken = {r.shape[0] for name, r in columns.items() if name.startswith(("action", "reward"))}
    if not length or taken != {length} or observed not in ({length}, {length + 1}):
        raise bad(where, f"{length} steps do not fit its arrays: {lengths_text(columns)}")
    yield from steps(episode, columns, 0, length)
    attributes = group.attrs
    metadata = {key: attributes[key] for key in attributes if key.startswith(("seed", "options"))}
    yield from _end(episode, ends, columns, length if observed != {length} else None, metadata)


def read_tables(
    parts: Sequence[File], described: File | None, episode: str, shapes: Shapes
) -> Iterator[Event]:
    """Every column has T+1 rows, and the last action, reward and flags are filler."""
    held: Any = None  # the last row so far, which may be the filler
    ends: list[list[Array]] = [[], []]
    for file in parts:
        try:
            for batch in _record_batches(file):
                for rows in (held, batch.slice(0, len(batch) - 1)):
                    if rows is not None and len(rows):
                        columns = _table_columns(rows, rows.schema.names, shapes)
                        for flags_so_far, key in zip(ends, _FLAGS, strict=True):
                            flags_so_far.append(flags(columns.pop(key)))
                        yield from steps(episode, columns, 0, len(rows))
                held = batch.slice(len(batch) - 1)
        except Exception as error:
            raise explained(file, error) from error
    try:
        description = dict(described.read_json()) if described else {}
    except Exception as error:
        raise explained(described or parts[0], error) from error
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
        return
    with file.open_seekable() as stream:
        reader = require("pyarrow.ipc", "minari").open_file(stream)
        for number in range(reader.num_record_batches):
            batch = reader.get_batch(number)
            batch.validate(full=True)
            if len(batch):
                yield batch


def _table_columns(batch: Any, keys: Any, shapes: Shapes) -> dict[str, Rows]:
    columns: dict[str, Rows] = {}
    for key in keys:
        found = arrow.arrays(batch.column(key), batch.schema.field(key), _field_name(key))
        columns |= {name: _decoded(name, rows, shapes) for name, rows in found.items()}
    return columns
