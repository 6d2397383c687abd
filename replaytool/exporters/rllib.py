"""Exporting a store as a Parquet file that RLlib reads with `input_read_episodes=True`.

The file has one binary column, "item", with one episode in each row. An item is the state dict of
RLlib's `SingleAgentEpisode`, packed with msgpack. Neither Ray nor RLlib is imported.
"""

import zlib
from collections.abc import Iterator, Mapping
from typing import IO, Any

import numpy as np

from replaytool.errors import ReplayError, require
from replaytool.exporters.base import ExportEpisode, Exporter, check_single_reward
from replaytool.fields import BLOCK_BYTES, Array, is_observation, is_under, nest
from replaytool.reader.index import index_of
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
    layout = _Layout(store)
    yield from layout.notes()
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
                items.append(pack(_episode_state(episode, layout)))
                items_bytes += len(items[-1])
                yield episode.length
            if items and (items_bytes >= BLOCK_BYTES or stored.index == store.num_episodes - 1):
                writer.write_table(arrow.table([items], schema=schema))
                items = []
                items_bytes = 0


class _Layout:
    """Where a store's fields and ids go in RLlib's episodes.

    Attributes:
        names: The names of all the fields.
        id_suffix: What follows each id. RLlib keeps only the first episode that it meets with an
            id, so the exports of two stores must not share any.
        extras: For each field that RLlib has no place for, its key among the extra model outputs.
    """

    def __init__(self, store: Store) -> None:
        self.names = list(store.fields)
        self.id_suffix = f"-{zlib.crc32(index_of(store).fingerprint().encode()):08x}"
        self.extras = _extra_keys(self.names)
        self._metadata = store.metadata

    def nested(
        self, group: str, arrays: Mapping[str, Any], guesses: list[str] | None = None
    ) -> Any:
        """Return the fields of a group, such as "action", in the dicts and tuples of its space."""
        tree = nest((name.split("/")[1:], values) for name, values in arrays.items())
        space = self._metadata.get(f"{group}_space")
        return _with_tuples(tree, space, group, [] if guesses is None else guesses)

    def notes(self) -> Iterator[Note]:
        """Yield notes on how to read the file, and on the names and structures that changed."""
        text = (
            "Read the file in RLlib with input_read_episodes=True. It has no metadata. The "
            f"episodes' ids end in {self.id_suffix!r}, so that they differ from other exports'"
        )
        yield Note(text, code="rllib-export-usage")
        for name, key in self.extras.items():
            if key != name.removeprefix("info/"):
                text = (
                    f"{short_repr(name)} was written as the extra model output {short_repr(key)}, "
                    "because another field has its usual name"
                )
                yield Note(text, code="rllib-export-name-taken")
        guesses: list[str] = []
        for group in ("observation", "action"):
            self.nested(group, {name: 0 for name in self.names if is_under(name, group)}, guesses)
        for name in guesses:
            text = (
                f"{short_repr(name)} was written as a Tuple, because its members are numbered from "
                "0 and the store's metadata does not describe its space"
            )
            yield Note(text, code="rllib-export-guessed-tuple")


def _extra_keys(names: list[str]) -> dict[str, str]:
    """Return a distinct key for each extra field, which is its name without "info/" if possible."""
    extras = [
        name
        for name in names
        if not (is_observation(name) or is_under(name, "action") or name == "reward")
    ]
    outside_info = {name.split("/")[0] for name in extras if not name.startswith("info/")}
    taken = {name.removeprefix("info/").split("/")[0] for name in extras}
    prefix = "info_"
    while any(prefix + head in taken for head in outside_info):
        prefix += "_"
    keys = {name: name.removeprefix("info/") for name in extras}
    return {
        name: prefix + key if key != name and key.split("/")[0] in outside_info else key
        for name, key in keys.items()
    }


def _with_tuples(tree: Any, space: Any, name: str, guesses: list[str]) -> Any:
    """Return nested dicts in which the members of each Tuple space have become a tuple.

    `space` is the store's description of the space, if any. The `name` of a tuple that it does not
    confirm is added to `guesses`.
    """
    if not isinstance(tree, dict):
        return tree
    subspaces = space.get("subspaces") if isinstance(space, dict) else None
    if isinstance(subspaces, list):
        by_key = {str(number): member for number, member in enumerate(subspaces)}
    else:
        by_key = subspaces if isinstance(subspaces, dict) else {}
    members = {
        key: _with_tuples(member, by_key.get(key), f"{name}/{key}", guesses)
        for key, member in tree.items()
    }
    numbers = [str(number) for number in range(len(members))]
    if members.keys() != set(numbers) or isinstance(subspaces, dict):
        return members
    if not isinstance(subspaces, list):
        guesses.append(name)
    return tuple(members[number] for number in numbers)


def _episode_state(episode: ExportEpisode, layout: _Layout) -> dict[str, Any]:
    """Return the dict that RLlib's `SingleAgentEpisode.get_state` would give for an episode."""
    names = layout.names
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
        "id_": episode.episode.id + layout.id_suffix,
        **dict.fromkeys(("agent_id", "module_id", "multi_agent_episode_id")),
        "observations": _lookback_buffer(layout.nested("observation", observations)),
        "actions": _lookback_buffer(layout.nested("action", actions)),
        "rewards": _lookback_buffer(rewards),
        "infos": _lookback_buffer([{}] * (length + 1)),
        "extra_model_outputs": {
            layout.extras[name]: _lookback_buffer(values) for name, values in rows.items()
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


def _as_msgpack(array: Array) -> dict[bytes, Any]:
    """Return an array in the encoding of msgpack-numpy, which RLlib uses to unpack it."""
    layout = {b"nd": True, b"type": array.dtype.str, b"kind": b"", b"shape": array.shape}
    return layout | {b"data": array.tobytes()}


EXPORTER = Exporter(".parquet", write)
