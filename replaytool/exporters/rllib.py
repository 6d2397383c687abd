"""Exporting a store as a Parquet file that RLlib reads with `input_read_episodes=True`.

The file has one binary column, "item", with one episode in each row. An item is the state dict of
RLlib's `SingleAgentEpisode`, packed with msgpack. Neither Ray nor RLlib is imported.
"""

from collections.abc import Iterator, Mapping
from typing import IO, Any

import numpy as np

from replaytool.errors import ReplayError, require
from replaytool.exporters.base import ExportEpisode, Exporter, check_single_reward
from replaytool.fields import BLOCK_BYTES, Array, is_observation, is_under, nest
from replaytool.reader.store import Store
from replaytool.sources.base import Note
from replaytool.wording import list_some, short_repr, size_text

_MAX_EPISODE_BYTES = 1 << 30


def write(store: Store, stream: IO[bytes]) -> Iterator[int | Note]:
    """Write the store's episodes, and yield the number of steps in each, and notes."""
    arrow = require("pyarrow", "rllib")
    parquet = require("pyarrow.parquet", "rllib")
    pack = require("msgpack", "rllib").Packer(default=_as_msgpack).pack
    fields = store.fields
    check_single_reward(store, "RLlib")
    if text_fields := [short_repr(name) for name, field in fields.items() if field.categories]:
        text = (
            f"The text in {list_some(text_fields)} was written as integer codes. "
            "To get the words back, look the codes up in store.fields[name].categories"
        )
        yield Note(text, warning=True, code="rllib-export-text-as-codes")
    text = (
        "Read the file in RLlib with input_read_episodes=True. "
        "It has the episodes' ids, but not their metadata"
    )
    yield Note(text, code="rllib-export-usage")
    step_bytes = sum(field.dtype.itemsize * int(np.prod(field.shape)) for field in fields.values())
    schema = arrow.schema([("item", arrow.binary())])
    items = []  # the packed episodes of the next row group
    items_bytes = 0
    with parquet.ParquetWriter(
        stream, schema, use_dictionary=False, write_statistics=False
    ) as writer:
        for stored in store.episodes:
            episode = ExportEpisode(store, stored)
            yield from episode.notes()
            episode_bytes = episode.length * step_bytes
            if episode_bytes > _MAX_EPISODE_BYTES:
                raise ReplayError(
                    f"{store.path}: episode {short_repr(stored.id)} takes "
                    f"{size_text(episode_bytes)}, but an episode must fit in a row of 1 GiB",
                    remedy="Convert the store to a smaller one with --resize or --fields, "
                    "and export that",
                )
            if episode.length:
                items.append(pack(_episode_state(episode, list(fields))))
                items_bytes += len(items[-1])
                yield episode.length
            if items and (items_bytes >= BLOCK_BYTES or stored.index == store.num_episodes - 1):
                writer.write_table(arrow.table([items], schema=schema))
                items = []
                items_bytes = 0


def _episode_state(episode: ExportEpisode, names: list[str]) -> dict[str, Any]:
    """Return the dict that RLlib's `SingleAgentEpisode.get_state` would give for an episode."""
    length = episode.length
    final = episode.final
    rows = {name: episode.rows(name, 0, length) for name in names}
    observations = {
        name: np.concatenate([rows.pop(name), final[name][None]])
        for name in names
        if is_observation(name)
    }
    actions = {name: rows.pop(name) for name in names if is_under(name, "action")}
    rewards = rows.pop("reward", np.zeros(length, np.float32)).reshape(length)
    return {
        "id_": episode.episode.id,
        **dict.fromkeys(("agent_id", "module_id", "multi_agent_episode_id")),
        "observations": _lookback_buffer(_nested(observations)),
        "actions": _lookback_buffer(_nested(actions)),
        "rewards": _lookback_buffer(rewards),
        "infos": _lookback_buffer([{}] * (length + 1)),
        "extra_model_outputs": {
            name.removeprefix("info/"): _lookback_buffer(values) for name, values in rows.items()
        },
        "is_terminated": episode.episode.terminated,
        "is_truncated": not episode.episode.terminated,
        "t_started": 0,
        "t": length,
        **dict.fromkeys(("_observation_space", "_action_space", "_start_time", "_last_step_time")),
        "custom_data": {},
    }


def _lookback_buffer(data: Any) -> dict[str, Any]:
    """Return the state of the `InfiniteLookbackBuffer` in which RLlib keeps a column."""
    return {"data": data, "lookback": 0, "finalized": not isinstance(data, list), "space": None}


def _nested(arrays: Mapping[str, Array]) -> Any:
    """Return the fields of one group as nested dicts, without the group's own name."""
    return nest((name.split("/")[1:], values) for name, values in arrays.items())


def _as_msgpack(array: Array) -> dict[bytes, Any]:
    """Return an array in the encoding of msgpack-numpy, which RLlib uses to unpack it."""
    layout = {b"nd": True, b"type": array.dtype.str, b"kind": b"", b"shape": array.shape}
    return layout | {b"data": array.tobytes()}


EXPORTER = Exporter(".parquet", write)
