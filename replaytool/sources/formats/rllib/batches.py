"""Bringing RLlib's many encodings to one form: a batch of rows with named columns."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from replaytool.errors import require
from replaytool.fields import Array
from replaytool.sources.base import Note
from replaytool.sources.decoders import pickles, rows
from replaytool.sources.decoders.transitions import check_next_observations
from replaytool.sources.errors import MalformedError
from replaytool.sources.formats.rllib.columns import Columns
from replaytool.sources.formats.rllib.packing import is_packed, unpack
from replaytool.version_errors import tolerating

DEFAULT_POLICY = "default_policy"
# Columns with one number for each row, the first of which that is there gives the count.
SCALARS = ("rewards", "t", "eps_id", "dones", "terminateds", "truncateds")
STRUCTURE = {*SCALARS, "type", "count", "obs", "new_obs", "actions"}
STRUCTURE |= {"agent_index", "agent_id", "module_id", "unroll_id"}
_NOT_STEPS = re.compile(r"infos|seq_lens|state_(in|out)(_\d+)?|prev_(actions|rewards)")
_ONLY_DONES = Note("'dones' counts as terminated, although time limits may have set it")


@dataclass
class Batch:
    """Rows of one policy. `ids`, `agents` and `t` are None where the file does not have them."""

    policy: str
    fields: dict[str, Array]
    successors: dict[str, Array]
    terminated: Array
    truncated: Array
    ids: Array | None
    agents: Array | None
    t: Array | None
    left_out: list[str]
    notes: tuple[Note, ...] = ()


def from_columns(
    given: Mapping[str, Any], policy: str, reader: Columns, by_row: bool = False
) -> Iterator[Batch]:
    """`by_row` says that the columns were gathered from single transitions."""
    counted: Any = next((given[key] for key in SCALARS if _has_rows(given.get(key))), None)
    counted = unpack(counted) if is_packed(counted) else counted
    if counted is None:
        raise MalformedError(f"has no list of {', '.join(SCALARS)} by which to count its rows")
    if not (count := len(counted)):
        return

    def leaves(key: str, name: str) -> dict[str, Array]:
        value = given[key]
        is_rows = by_row and isinstance(value, list)
        found = reader.stacked(value, key) if is_rows else reader.whole(value, key, count)
        return {name + path.removeprefix(key): values for path, values in found.items()}

    def has(key: str) -> bool:
        """A column of nulls stands for none, unless earlier lines had values in it."""
        value = given.get(key)
        is_null = value is None or (isinstance(value, list) and all(v is None for v in value))
        return key in given and (not is_null or key in reader.numeric)

    def scalars(key: str, kinds: str) -> Array | None:
        if not has(key):
            return None
        values = leaves(key, key)[key].reshape(count)
        if values.dtype.kind == "f" and "f" not in kinds and (values % 1 == 0).all():
            values = values.astype(np.int64)  # as pandas leaves whole numbers
        if values.dtype.kind not in kinds:
            raise MalformedError(f"{key!r} holds {values.dtype} values")
        return values

    def flags(key: str) -> Array:
        values = scalars(key, "biuf")
        return np.zeros(count, bool) if values is None else rows.flags(values)

    fields = leaves("obs", "observation") | leaves("actions", "action")
    if "rewards" in given:
        reward = leaves("rewards", "reward")["reward"].reshape(count)
        # JSON has no dtypes, and one line's rewards may all be whole numbers.
        fields["reward"] = reward.astype(float) if isinstance(given["rewards"], list) else reward
    successors = leaves("new_obs", "observation") if has("new_obs") else {}
    check_next_observations(fields, successors)
    left_out = []
    for key in given.keys() - STRUCTURE:
        extra = {}
        if not _NOT_STEPS.fullmatch(key):
            with tolerating(LookupError, TypeError, ValueError):
                extra = {name: v for name, v in leaves(key, f"info/{key}").items() if v.size}
        fields |= extra
        if not extra and (key != "infos" or _holds_anything(given[key])):
            left_out.append(key)
    agents = scalars("agent_id" if has("agent_id") else "agent_index", "iuU")
    ids, t = scalars("eps_id", "iuUf"), scalars("t", "iu")
    truncated = flags("truncateds")
    endings = flags("terminateds") if has("terminateds") else flags("dones") & ~truncated, truncated
    notes = (_ONLY_DONES,) if endings[0].any() and not has("terminateds") else ()
    yield Batch(policy, fields, successors, *endings, ids, agents, t, left_out, notes)


def _has_rows(value: Any) -> bool:
    return is_packed(value) or isinstance(value, list | np.ndarray)


def _holds_anything(infos: Any) -> bool:
    return any(map(bool, infos)) if isinstance(infos, list) else infos is not None


def _numpy_value(encoded: dict[Any, Any]) -> Any:
    """msgpack-numpy's arrays and scalars, except the pickled ones that its own hook would load."""
    if b"nd" not in encoded:
        return encoded
    if encoded.get(b"kind") == b"O":
        return pickles.loads(encoded[b"data"])
    values = np.frombuffer(encoded[b"data"], np.dtype(str(encoded[b"type"])))
    return values.reshape(encoded[b"shape"]) if encoded[b"nd"] else values[0]


def from_chunk(packed: bytes, reader: Columns) -> Iterator[Batch]:
    """A piece of an episode, as the new API stack packs it."""
    msgpack = require("msgpack", "rllib")
    episode = msgpack.unpackb(packed, object_hook=_numpy_value, strict_map_key=False)
    count = episode["t"] - episode["t_started"]
    if count <= 0:
        return

    def leaves(buffer: Mapping[str, Any], name: str, length: int) -> dict[str, Array]:
        data, lookback = buffer["data"], buffer["lookback"]
        if not buffer["finalized"] and len(data) != lookback + length:
            raise MalformedError(f"{name!r} has {len(data) - lookback} rows, not {length}")
        is_whole = buffer["finalized"]
        found = (
            reader.whole(data, name, lookback + length) if is_whole else reader.stacked(data, name)
        )
        return {path: values[lookback:] for path, values in found.items()}

    seen = leaves(episode["observations"], "observation", count + 1)
    fields = {name: values[:-1] for name, values in seen.items()}
    fields |= leaves(episode["actions"], "action", count)
    fields["reward"] = leaves(episode["rewards"], "reward", count)["reward"].astype(float)
    infos = episode["infos"]["data"]
    left_out = ["infos"] if isinstance(infos, list) and any(infos) else []
    for key, buffer in (episode.get("extra_model_outputs") or {}).items():
        with tolerating(ValueError, TypeError):
            fields |= leaves(buffer, f"info/{key}", count)
            continue
        left_out.append(key)
    last, agent = np.arange(count, dtype=np.int64) == count - 1, episode.get("agent_id")
    yield Batch(
        episode.get("module_id") or DEFAULT_POLICY,
        fields,
        {name: values[1:] for name, values in seen.items()},
        last & bool(episode["is_terminated"]),
        last & bool(episode["is_truncated"]),
        np.full(count, episode["id_"]),
        None if agent is None else np.full(count, str(agent)),
        np.arange(episode["t_started"], episode["t"], dtype=np.int64),
        left_out,
    )
