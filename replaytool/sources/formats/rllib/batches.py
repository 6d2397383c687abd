"""Brings each of RLlib's encodings of steps to one form, the `Batch`.

RLlib writes steps either as named columns, such as `obs`, `actions` and `rewards`, or as a chunk:
a part of one episode in msgpack, which the new API stack writes. `from_columns` and `from_chunk`
turn these into arrays under replaytool's field names, with any extra columns under `info/`. The
`records` module calls them for each line or row that it reads.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from replaytool.errors import require
from replaytool.fields import Array
from replaytool.sources.base import Note
from replaytool.sources.decoders import pickles, rows
from replaytool.sources.errors import MalformedError
from replaytool.sources.formats.rllib.columns import Columns
from replaytool.sources.formats.rllib.packing import is_packed, unpack
from replaytool.sources.recipe.split import check_next_observations
from replaytool.version_errors import tolerating
from replaytool.wording import counted, short_repr

DEFAULT_POLICY = "default_policy"
# The columns that have one value for each row. The first that a batch has gives its row count.
SCALARS = ("rewards", "t", "eps_id", "dones", "terminateds", "truncateds")
# The keys that have a fixed meaning. Any other column is stored under info/, if it can be.
STRUCTURE = {*SCALARS, "type", "count", "obs", "new_obs", "actions"}
STRUCTURE |= {"agent_index", "agent_id", "module_id", "unroll_id"}
# These are not stored: free-form infos, recurrent states, and shifted copies of other columns.
_NEVER_STORED = re.compile(r"infos|seq_lens|state_(in|out)(_\d+)?|prev_(actions|rewards)")
_ONLY_DONES = Note(
    "Episodes that end with 'dones' were marked as terminated, because the data has no "
    "'terminateds' column. Some of them may really have reached a time limit",
    code="rllib-dones-as-terminated",
)


@dataclass
class Batch:
    """Steps of one policy, as arrays with a row for each step. They may be from many episodes.

    `next_observations` uses the names of the observation fields, and is empty if the file has none.
    `ids`, `agents` and `t` are each row's episode id, agent and step number, or None if the file
    does not have them. `skipped_columns` names the columns that are not stored.
    """

    policy: str
    fields: dict[str, Array]
    next_observations: dict[str, Array]
    terminated: Array
    truncated: Array
    ids: Array | None
    agents: Array | None
    t: Array | None
    skipped_columns: list[str]
    notes: tuple[Note, ...] = ()


def from_columns(
    columns: Mapping[str, Any], policy: str, reader: Columns, by_row: bool = False
) -> Iterator[Batch]:
    """Yield the batch in RLlib's named columns, or nothing if they have no rows.

    `by_row` says that the columns were gathered from single transitions, so that a list is known to
    have one item for each row.
    """
    count = _row_count(columns)
    if not count:
        return

    def leaves(key: str, name: str) -> dict[str, Array]:
        """Return the arrays in the column `key`, under the field name `name`."""
        value = columns[key]
        if by_row and isinstance(value, list):
            arrays = reader.stacked(value, key)
        else:
            arrays = reader.arrays(value, key, count)
        return {name + path.removeprefix(key): values for path, values in arrays.items()}

    def has(key: str) -> bool:
        """Return whether a column is present. One of nulls counts only if it had numbers before."""
        value = columns.get(key)
        is_null = value is None or (isinstance(value, list) and all(v is None for v in value))
        return key in columns and (not is_null or key in reader.numeric)

    def scalars(key: str, kinds: str) -> Array | None:
        """Return a column of single values, if present. Its dtype must be of one of `kinds`."""
        if not has(key):
            return None
        values = leaves(key, key)[key].reshape(count)
        if values.dtype.kind == "f" and "f" not in kinds and (values % 1 == 0).all():
            values = values.astype(np.int64)  # pandas may have turned integers into floats
        if values.dtype.kind not in kinds:
            raise MalformedError(
                f"{key!r} should hold integers, but it holds {values.dtype} values"
            )
        return values

    def flags(key: str) -> Array:
        values = scalars(key, "biuf")
        return np.zeros(count, bool) if values is None else rows.flags(values)

    fields = leaves("obs", "observation") | leaves("actions", "action")
    if "rewards" in columns:
        reward = leaves("rewards", "reward")["reward"].reshape(count)
        # JSON has no dtypes, and one line's rewards may all be integers.
        fields["reward"] = reward.astype(float) if isinstance(columns["rewards"], list) else reward
    next_observations = leaves("new_obs", "observation") if has("new_obs") else {}
    check_next_observations(fields, next_observations)
    skipped_columns = []
    for key in columns.keys() - STRUCTURE:
        extra = {}
        if not _NEVER_STORED.fullmatch(key):
            with tolerating(LookupError, TypeError, ValueError):
                extra = {name: v for name, v in leaves(key, f"info/{key}").items() if v.size}
        fields |= extra
        if not extra and (key != "infos" or _holds_anything(columns[key])):
            skipped_columns.append(key)
    agents = scalars("agent_id" if has("agent_id") else "agent_index", "iuU")
    ids = scalars("eps_id", "iuUf")
    t = scalars("t", "iu")
    truncated = flags("truncateds")
    notes: tuple[Note, ...] = ()
    if has("terminateds"):
        terminated = flags("terminateds")
    else:
        terminated = flags("dones") & ~truncated
        if terminated.any():
            notes = (_ONLY_DONES,)
    yield Batch(
        policy,
        fields,
        next_observations,
        terminated,
        truncated,
        ids,
        agents,
        t,
        skipped_columns,
        notes,
    )


def _row_count(columns: Mapping[str, Any]) -> int:
    """Return the number of rows, from the first column that has one value for each."""
    column: Any = next((columns[key] for key in SCALARS if _has_rows(columns.get(key))), None)
    if is_packed(column):
        column = unpack(column)
    if column is None:
        raise MalformedError(
            "the record's rows cannot be counted, because it has no list under any of these keys: "
            + ", ".join(SCALARS)
        )
    return len(column)


def _has_rows(value: Any) -> bool:
    return is_packed(value) or isinstance(value, list | np.ndarray)


def _holds_anything(infos: Any) -> bool:
    return any(map(bool, infos)) if isinstance(infos, list) else infos is not None


def _numpy_value(encoded: dict[Any, Any]) -> Any:
    """Decode an array or scalar that msgpack-numpy wrote, and return any other map unchanged.

    msgpack-numpy's own hook is not used, because it would run the code in a pickled array.
    """
    if b"nd" not in encoded:
        return encoded
    if encoded.get(b"kind") == b"O":
        return pickles.loads(encoded[b"data"])
    values = np.frombuffer(encoded[b"data"], np.dtype(str(encoded[b"type"])))
    return values.reshape(encoded[b"shape"]) if encoded[b"nd"] else values[0]


def _with_tuples(data: Any) -> Any:
    """Return stacked arrays with their Tuple spaces as tuples, which msgpack made into lists."""
    if isinstance(data, dict):
        return {key: _with_tuples(member) for key, member in data.items()}
    return tuple(map(_with_tuples, data)) if isinstance(data, list) else data


def from_chunk(packed: bytes, reader: Columns) -> Iterator[Batch]:
    """Yield the batch in a chunk of an episode, or nothing if the chunk has no steps."""
    msgpack = require("msgpack", "rllib")
    episode = msgpack.unpackb(packed, object_hook=_numpy_value, strict_map_key=False)
    count = episode["t"] - episode["t_started"]
    if count <= 0:
        return

    def leaves(buffer: Mapping[str, Any], name: str, length: int) -> dict[str, Array]:
        """Return a buffer's arrays, without the `lookback` rows that repeat the previous chunk."""
        data, lookback = buffer["data"], buffer["lookback"]
        if buffer["finalized"]:  # RLlib has already stacked the steps into arrays
            arrays = reader.arrays(_with_tuples(data), name, lookback + length)
        elif len(data) == lookback + length:
            arrays = reader.stacked(data, name)
        else:
            raise MalformedError(
                f"{short_repr(name)} has {counted(len(data) - lookback, 'row')}, but it should "
                f"have {length}"
            )
        return {path: values[lookback:] for path, values in arrays.items()}

    observations = leaves(episode["observations"], "observation", count + 1)
    fields = {name: values[:-1] for name, values in observations.items()}
    fields |= leaves(episode["actions"], "action", count)
    fields["reward"] = leaves(episode["rewards"], "reward", count)["reward"].astype(float)
    infos = episode["infos"]["data"]
    skipped_columns = ["infos"] if isinstance(infos, list) and any(infos) else []
    for key, buffer in (episode.get("extra_model_outputs") or {}).items():
        with tolerating(ValueError, TypeError):
            fields |= leaves(buffer, f"info/{key}", count)
            continue
        skipped_columns.append(key)
    is_last = np.arange(count, dtype=np.int64) == count - 1
    agent = episode.get("agent_id")
    yield Batch(
        policy=episode.get("module_id") or DEFAULT_POLICY,
        fields=fields,
        next_observations={name: values[1:] for name, values in observations.items()},
        terminated=is_last & bool(episode["is_terminated"]),
        truncated=is_last & bool(episode["is_truncated"]),
        ids=np.full(count, episode["id_"]),
        agents=None if agent is None else np.full(count, str(agent)),
        t=np.arange(episode["t_started"], episode["t"], dtype=np.int64),
        skipped_columns=skipped_columns,
    )
