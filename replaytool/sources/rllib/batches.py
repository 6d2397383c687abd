"""Bringing RLlib's many encodings to one form: a batch of rows with named columns."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from replaytool.errors import require
from replaytool.fields import BLOCK_BYTES, Array, is_observation
from replaytool.sources.base import Bad, explained
from replaytool.sources.decoders import arrow, pickles
from replaytool.sources.decoders.lines import numbered_lines
from replaytool.sources.files import File
from replaytool.sources.rllib.packing import column, is_packed, stack, unpack

DEFAULT_POLICY = "default_policy"
_NAMES = {"obs": "observation", "new_obs": "observation", "actions": "action"}
_STRUCTURE = {"type", "t", "eps_id", "agent_index", "agent_id", "module_id", "unroll_id", "count"}
_STRUCTURE |= {"rewards", "dones", "terminateds", "truncateds", *_NAMES}
_NOT_STEPS = re.compile(r"infos|seq_lens|state_(in|out).*|prev_(actions|rewards)")
_MAX_TABLE_ROWS = 4096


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


Item = Batch | Bad


def _batch(columns: Mapping[str, Any], policy: str, by_row: bool = False) -> Iterator[Batch]:
    rewards = unpack(columns["rewards"]) if is_packed(columns["rewards"]) else columns["rewards"]
    count = len(rewards)
    if not count:
        return

    def leaves(key: str, name: str) -> dict[str, Array]:
        value = columns[key]
        if by_row and isinstance(value, list):
            return stack(value, name)
        return column(value, name, count)

    def scalars(key: str, kinds: str) -> Array | None:
        if columns.get(key) is None:
            return None
        values = leaves(key, key)[key].reshape(count)
        if values.dtype.kind == "f" and "f" not in kinds and (values % 1 == 0).all():
            values = values.astype(int)  # as pandas leaves whole numbers
        if values.dtype.kind not in kinds:
            raise ValueError(f"{key!r} holds {values.dtype} values")
        return values

    def flags(*keys: str) -> Array:
        found = [values for key in keys if (values := scalars(key, "biuf")) is not None]
        return found[0] != 0 if found else np.zeros(count, bool)

    fields = leaves("obs", "observation") | leaves("actions", "action")
    # JSON has no dtypes, and one line's rewards may all be whole numbers.
    dtype = None if isinstance(rewards, np.ndarray) else float
    fields["reward"] = np.asarray(rewards, dtype).reshape(count)
    successors = leaves("new_obs", "observation") if "new_obs" in columns else {}
    if successors and successors.keys() != set(filter(is_observation, fields)):
        raise ValueError("'new_obs' has other keys than 'obs'")
    left_out = []
    for key in columns.keys() - _STRUCTURE:
        extra = {}
        if not _NOT_STEPS.fullmatch(key):
            with suppress(ValueError, TypeError):
                extra = leaves(key, f"info/{key}")
        fields |= {name: values for name, values in extra.items() if values.size}
        if not extra and (key != "infos" or any(columns[key])):
            left_out.append(key)
    agents = scalars("agent_id" if columns.get("agent_id") is not None else "agent_index", "iuU")
    ids, t = scalars("eps_id", "iuUf"), scalars("t", "iu")
    terminated, truncated = flags("terminateds", "dones"), flags("truncateds")
    yield Batch(policy, fields, successors, terminated, truncated, ids, agents, t, left_out)


def _line_batches(line: Mapping[str, Any]) -> Iterator[Batch]:
    if line.get("policy_batches") is None:
        yield from _batch(line, DEFAULT_POLICY)
        return
    for policy, columns in line["policy_batches"].items():
        if columns is not None:
            yield from _batch(columns, policy)


def _parse(fast_json: Any, text: bytes) -> Any:
    try:
        return fast_json.loads(text)
    except ValueError:
        return json.loads(text)  # which accepts the bare NaN and Infinity that RLlib may write


def _unwrapped(record: Any) -> Any:
    if set(record) != {"value"}:
        return record
    return json.loads(record["value"]) if isinstance(record["value"], str) else record["value"]


def _is_transition(record: Mapping[str, Any]) -> bool:
    return "type" not in record and isinstance(record.get("rewards"), int | float)


def read_json(file: File) -> Iterator[Item]:
    """Lines are whole batches, or single transitions that are gathered into batches here."""
    table: list[tuple[int, dict[str, Any]]] = []
    size, fast_json = 0, require("orjson", "rllib")
    for number, text in numbered_lines(file):
        try:
            record = _unwrapped(_parse(fast_json, text))
            items: list[Item] = [] if _is_transition(record) else list(_line_batches(record))
        except Exception as error:
            record, items = {}, [Bad(str(explained(file, error, f", line {number}")))]
        if table and (items or size >= BLOCK_BYTES or len(table) >= _MAX_TABLE_ROWS):
            yield from _table_batches(file, table)
            table, size = [], 0
        if _is_transition(record):
            table.append((number, record))
            size += len(text)
        yield from items
    if table:
        yield from _table_batches(file, table)


def _table_batches(file: File, table: list[tuple[int, dict[str, Any]]]) -> Iterator[Item]:
    try:
        keys = table[0][1].keys()
        if any(record.keys() != keys for _, record in table):
            raise ValueError("its keys differ from those of its neighbours")
        columns = {key: [record[key] for _, record in table] for key in keys}
        known = {key: values for key, values in columns.items() if values[0] is not None}
        yield from list(_batch(known, DEFAULT_POLICY, by_row=True))
    except Exception as error:
        if len(table) == 1:
            yield Bad(str(explained(file, error, f", line {table[0][0]}")))
        else:  # halve it, to find the line at fault
            yield from _table_batches(file, table[: len(table) // 2])
            yield from _table_batches(file, table[len(table) // 2 :])


def read_parquet(file: File) -> Iterator[Item]:
    """Rows are chunks of episodes, whole batches, or single transitions."""
    with arrow.open_parquet(file, "rllib") as table:
        schema, row = table.schema_arrow, 0
        is_flat = "rewards" in schema.names and not schema.field("rewards").type.num_fields
        for rows in arrow.record_batches(table):
            if is_flat and "type" not in schema.names:
                columns = {
                    f.name: _arrow_column(rows.column(f.name), f)
                    for f in schema
                    if str(f.type) != "null"
                }
                yield from _batch(columns, DEFAULT_POLICY)
                continue
            for record in rows.to_pylist():
                row += 1
                try:
                    chunk = record.get("item")
                    yield from list(_chunk(chunk) if chunk else _line_batches(_unwrapped(record)))
                except Exception as error:
                    yield Bad(str(explained(file, error, f", row {row}")))


def _arrow_column(values: Any, field: Any) -> Any:
    kind = (field.metadata or {}).get(b"ARROW:extension:name") or str(field.type).encode()
    if b"arrow_pickled_object" in kind:
        return [pickles.loads(cell) for cell in getattr(values, "storage", values).to_pylist()]
    if field.name not in _STRUCTURE and values.null_count:
        return []
    try:
        found = arrow.arrays(values, field, "")
    except ValueError:
        if field.name in _STRUCTURE:
            raise
        return []
    return found[""] if "" in found else {path[1:]: leaf for path, leaf in found.items()}


def _numpy_value(encoded: dict[Any, Any]) -> Any:
    """msgpack-numpy's arrays and scalars, except the pickled ones that its own hook would load."""
    if b"nd" not in encoded:
        return encoded
    if encoded.get(b"kind") == b"O":
        return pickles.loads(encoded[b"data"])
    values = np.frombuffer(encoded[b"data"], np.dtype(str(encoded[b"type"])))
    return values.reshape(encoded[b"shape"]) if encoded[b"nd"] else values[0]


def _chunk(packed: bytes) -> Iterator[Batch]:
    msgpack = require("msgpack", "rllib")
    episode = msgpack.unpackb(packed, object_hook=_numpy_value, strict_map_key=False)
    count = episode["t"] - episode["t_started"]
    if count <= 0:
        return

    def leaves(buffer: Mapping[str, Any], name: str, rows: int) -> dict[str, Array]:
        data, lookback = buffer["data"], buffer["lookback"]
        if not buffer["finalized"] and len(data) != lookback + rows:
            raise ValueError(f"{name!r} has {len(data) - lookback} rows, not {rows}")
        found = column(data, name, lookback + rows) if buffer["finalized"] else stack(data, name)
        return {path: values[lookback:] for path, values in found.items()}

    seen = leaves(episode["observations"], "observation", count + 1)
    fields = {name: values[:-1] for name, values in seen.items()}
    fields |= leaves(episode["actions"], "action", count)
    fields["reward"] = leaves(episode["rewards"], "reward", count)["reward"].astype(float)
    infos = episode["infos"]["data"]
    left_out = ["infos"] if isinstance(infos, list) and any(infos) else []
    for key, buffer in (episode.get("extra_model_outputs") or {}).items():
        try:
            fields |= leaves(buffer, f"info/{key}", count)
        except (ValueError, TypeError):
            left_out.append(key)
    last, agent = np.arange(count) == count - 1, episode.get("agent_id")
    yield Batch(
        episode.get("module_id") or DEFAULT_POLICY,
        fields,
        {name: values[1:] for name, values in seen.items()},
        last & bool(episode["is_terminated"]),
        last & bool(episode["is_truncated"]),
        np.full(count, episode["id_"]),
        None if agent is None else np.full(count, str(agent)),
        np.arange(episode["t_started"], episode["t"]),
        left_out,
    )
