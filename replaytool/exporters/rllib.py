"""Writing Parquet with an episode in each row, as RLlib's `input_read_episodes=True` reads it."""

from collections.abc import Iterator, Mapping
from typing import IO, Any

import numpy as np

from replaytool.errors import ReplayError, require
from replaytool.exporters.base import ExportEpisode, Exporter
from replaytool.fields import BLOCK_BYTES, Array, is_observation, is_under, nest
from replaytool.reader.store import Store
from replaytool.sources.base import Note
from replaytool.wording import list_some, size_text

_MAX_EPISODE_BYTES = 1 << 30


def write(store: Store, stream: IO[bytes]) -> Iterator[int | Note]:
    arrow, parquet = require("pyarrow", "rllib"), require("pyarrow.parquet", "rllib")
    pack, fields = require("msgpack", "rllib").Packer(default=_as_msgpack).pack, store.fields
    if "reward" in fields and fields["reward"].shape not in ((), (1,)):
        raise ReplayError(
            f"{store.path}: has several rewards a step, and RLlib takes one. Convert it with --map."
        )
    if texts := [repr(name) for name, field in fields.items() if field.categories]:
        yield Note(
            f"Text is written as its codes, without the words: {list_some(texts)}", warning=True
        )
    yield Note("Read it with input_read_episodes=True. Ids are kept, and metadata is not")
    step_bytes = sum(field.dtype.itemsize * int(np.prod(field.shape)) for field in fields.values())
    schema, items, size = arrow.schema([("item", arrow.binary())]), [], 0
    with parquet.ParquetWriter(
        stream, schema, use_dictionary=False, write_statistics=False
    ) as writer:
        for episode in (ExportEpisode(store, each) for each in store.episodes):
            yield from episode.notes()
            if (needed := episode.length * step_bytes) > _MAX_EPISODE_BYTES:
                where = f"{store.path}: episode {episode.episode.id!r}"
                cause = f"{where} has {size_text(needed)}, past the 1 GiB of a row"
                raise ReplayError(cause, remedy="Convert the store with --resize or --fields first")
            if episode.length:
                items.append(pack(_state(episode, list(fields))))
                size += len(items[-1])
                yield episode.length
            if items and (size >= BLOCK_BYTES or episode.episode.index == store.num_episodes - 1):
                writer.write_table(arrow.table([items], schema=schema))
                items, size = [], 0


def _state(episode: ExportEpisode, names: list[str]) -> dict[str, Any]:
    """What `SingleAgentEpisode.get_state` gives."""
    length, final = episode.length, episode.final
    rows = {name: episode.rows(name, 0, length) for name in names}
    seen = {
        name: np.concatenate([rows.pop(name), final[name][None]])
        for name in names
        if is_observation(name)
    }
    actions = {name: rows.pop(name) for name in names if is_under(name, "action")}
    rewards = rows.pop("reward", np.zeros(length, np.float32)).reshape(length)
    return {
        "id_": episode.episode.id,
        **dict.fromkeys(("agent_id", "module_id", "multi_agent_episode_id")),
        "observations": _buffer(_nested(seen)),
        "actions": _buffer(_nested(actions)),
        "rewards": _buffer(rewards),
        "infos": _buffer([{}] * (length + 1)),
        "extra_model_outputs": {
            name.removeprefix("info/"): _buffer(values) for name, values in rows.items()
        },
        "is_terminated": episode.episode.terminated,
        "is_truncated": not episode.episode.terminated,
        "t_started": 0,
        "t": length,
        **dict.fromkeys(("_observation_space", "_action_space", "_start_time", "_last_step_time")),
        "custom_data": {},
    }


def _buffer(data: Any) -> dict[str, Any]:
    return {"data": data, "lookback": 0, "finalized": not isinstance(data, list), "space": None}


def _nested(arrays: Mapping[str, Array]) -> Any:
    """What lies under the first part of the names, which they share."""
    return nest((name.split("/")[1:], values) for name, values in arrays.items())


def _as_msgpack(array: Array) -> dict[bytes, Any]:
    """As msgpack-numpy has it."""
    layout = {b"nd": True, b"type": array.dtype.str, b"kind": b"", b"shape": array.shape}
    return layout | {b"data": array.tobytes()}


EXPORTER = Exporter(".parquet", write)
