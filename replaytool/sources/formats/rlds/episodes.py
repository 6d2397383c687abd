"""Read RLDS episodes: one from each record of a shard (a TFRecord file).

`Dataset` sorts the features into step fields, flags and metadata. `Record` gives access to one
episode's arrays, and `read` is what a worker runs for each shard. The flags in an episode's last
row give its ending. That row is either a real step or "filler", which only holds the final
observation; `last_row.py` decides which.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import IO, Any, Literal, TypeAlias

import numpy as np

from replaytool.errors import ReplayError
from replaytool.fields import Array, is_under, nest
from replaytool.sources.base import End, Event, Note, Options, or_bad
from replaytool.sources.decoders.rows import (
    AnyRows,
    flags,
    length_of,
    observation_at,
    steps,
    unequal_rows,
)
from replaytool.sources.errors import MalformedError
from replaytool.sources.files import File
from replaytool.sources.formats.rlds import records
from replaytool.sources.formats.rlds.columns import check_lengths, column
from replaytool.sources.formats.rlds.features import STEPS, Leaf
from replaytool.sources.formats.rlds.records import Span, ValueList
from replaytool.sources.naming import MAX_METADATA_VALUES, distinct, left_out
from replaytool.wording import short_repr

_FLAGS = ("is_first", "is_last", "is_terminal")

# What last rows are. With "mixed", one is filler if its action and reward are zero.
LastRow: TypeAlias = Literal["real", "filler", "mixed"]


@dataclass(frozen=True)
class Dataset:
    """The features of an RLDS dataset, sorted by how they are used.

    Attributes:
        fields: The wanted per-step features, by field name.
        action_and_reward: The features of the action and the reward, whether wanted or not. They
            are all zero in a last row that is filler.
        flags: Whichever of `is_first`, `is_last` and `is_terminal` the dataset has.
        metadata: The small features that describe a whole episode.
        keys: The key of every feature in features.json.
        has_unreadable_action: Whether part of the action cannot be read. If so, zeros in the rest
            of it do not show that a row is filler.
    """

    fields: Mapping[str, Leaf]
    action_and_reward: Sequence[Leaf]
    flags: Mapping[str, Leaf]
    metadata: Sequence[Leaf]
    keys: frozenset[str]
    has_unreadable_action: bool

    @classmethod
    def from_leaves(cls, leaves: Sequence[Leaf], options: Options) -> tuple["Dataset", list[Note]]:
        """Return the dataset, and notes on the features that were renamed or left out."""
        readable = [leaf for leaf in leaves if leaf.is_readable]
        per_step = {"/".join(leaf.path[1:]): leaf for leaf in readable if leaf.path[0] == STEPS}
        flag_leaves = {key: per_step.pop(key) for key in _FLAGS if key in per_step}
        names, rename_notes = distinct({key: _field_name(key) for key in per_step})
        fields = {name: per_step[key] for key, name in names.items()}
        per_episode = [leaf for leaf in readable if leaf.path[0] != STEPS]
        too_large = [
            leaf
            for leaf in per_episode
            if leaf.kind == "image" or math.prod(leaf.lengths + leaf.shape) > MAX_METADATA_VALUES
        ]
        ragged = [leaf.key for leaf in leaves if leaf.kind == "ragged"]
        unknown = [leaf.key for leaf in leaves if leaf.kind == "unknown"]
        notes = [
            *rename_notes,
            *left_out(
                (leaf.key for leaf in too_large),
                "images and large arrays outside 'steps' do not fit in episode metadata",
            ),
            *left_out(
                ragged,
                "features without a fixed shape cannot be stored. Keep the source if you need them",
                warning=True,
            ),
            *left_out(
                unknown,
                "features of this type cannot be read. Keep the source if you need them",
                warning=True,
            ),
        ]
        dataset = cls(
            fields={name: fields[name] for name in options.choose(fields)},
            action_and_reward=[
                leaf
                for name, leaf in fields.items()
                if is_under(name, "action") or is_under(name, "reward")
            ],
            flags=flag_leaves,
            metadata=[leaf for leaf in per_episode if leaf not in too_large],
            keys=frozenset(leaf.key for leaf in leaves),
            has_unreadable_action=any(
                leaf.path[:2] == (STEPS, "action") and not leaf.is_readable for leaf in leaves
            ),
        )
        return dataset, notes


def _field_name(key: str) -> str:
    is_standard = key.partition("/")[0] in ("observation", "action", "reward", "info")
    return key if is_standard else f"info/{key}"


class Record:
    """One episode as it is stored. Indexing it with a `Leaf` gives that feature's rows."""

    def __init__(self, stream: IO[bytes], span: Span, keeps_jpeg: bool = False) -> None:
        self._stream = stream
        self._keeps_jpeg = keeps_jpeg
        self._features = records.feature_spans(stream, span)
        self._columns: dict[str, AnyRows] = {}

    def __getitem__(self, leaf: Leaf) -> AnyRows:
        key = leaf.key
        if key not in self._columns:
            for level, length in enumerate(leaf.inner_lengths):
                check_lengths(leaf, length, self._values(f"{key}/ragged_row_lengths_{level}"))
            self._columns[key] = column(leaf, self._values(leaf.values_key), self._keeps_jpeg)
        return self._columns[key]

    def _values(self, key: str) -> ValueList:
        if key not in self._features:
            raise MalformedError(
                f"the record has no {short_repr(key)}, although features.json lists it",
                "Use the features.json that was written with these shards",
            )
        return ValueList(self._stream, self._features[key])

    def omits(self, leaf: Leaf) -> bool:
        """Return whether a feature is optional, and has no value in this episode."""
        return leaf.is_optional and leaf.values_key not in self._features

    def unlisted_keys(self, listed: frozenset[str]) -> list[str]:
        """Return the record's keys that are not among the `listed` ones."""
        # A sequence or a ragged array is stored as several keys under its listed key.
        others = self._features.keys() - listed
        return [key for key in others if not any(is_under(key, each) for each in listed)]

    def ends_in_zeros(self, leaves: Sequence[Leaf], before: int = 0) -> bool:
        """Return whether these features are all zeros in the last row, or `before` rows earlier."""
        columns = (self[leaf] for leaf in leaves if not self.omits(leaf))
        last_rows = (rows[-1 - before : -before or None] for rows in columns)
        return not any(np.asarray(row).astype(bool).any() for row in last_rows)

    def flag_columns(self, dataset: Dataset) -> dict[str, Array]:
        """Return the flags that the episode has, by name."""
        present = ((key, leaf) for key, leaf in dataset.flags.items() if not self.omits(leaf))
        return {key: flags(self[leaf]) for key, leaf in present}


@dataclass(frozen=True)
class Shard:
    """One TFRecord file, and how to read it.

    Attributes:
        file: The file.
        ids: The episode id of each record. Any records beyond these are not read.
        split: The name of the split that it belongs to, such as "train".
        last_row: Which episodes have a last row that only holds the final observation.
        is_explicit: Whether the user chose `last_row`, with `--option last_row`.
        has_false_finals: Whether the observation in such a row is known to be made up.
    """

    file: File
    ids: Sequence[str]
    split: str
    last_row: LastRow
    is_explicit: bool
    has_false_finals: bool


def read(dataset: Dataset, shard: Shard, options: Options) -> Iterator[Event]:
    """Yield the events of a shard's wanted episodes. A bad record does not stop the others."""
    file = shard.file
    with file.open_seekable() as stream:
        spans = itertools.islice(records.record_spans(stream, file.size), len(shard.ids))
        for number, (episode, span) in enumerate(zip(shard.ids, spans, strict=False)):
            if options.wants(episode):
                events = _read_episode(dataset, shard, episode, stream, span, options)
                yield from or_bad(events, file, f", record {number}", episode)


def _read_episode(
    dataset: Dataset, shard: Shard, episode: str, stream: IO[bytes], span: Span, options: Options
) -> Iterator[Event]:
    records.verify_checksum(stream, span)
    record = Record(stream, span, options.keeps_jpeg)
    columns = {
        name: record[leaf] for name, leaf in dataset.fields.items() if not record.omits(leaf)
    }
    if dataset.fields and not columns:
        raise MalformedError("the record has none of the features of a step that were asked for")
    flag_columns = record.flag_columns(dataset)
    num_rows, *other_lengths = set(map(length_of, (*columns.values(), *flag_columns.values())))
    if other_lengths:
        raise unequal_rows(columns | flag_columns)
    has_filler = shard.last_row == "filler"
    if shard.last_row == "mixed":
        has_filler = record.ends_in_zeros(dataset.action_and_reward)
    elif has_filler and not record.ends_in_zeros(dataset.action_and_reward):
        if not shard.is_explicit:
            # The record is valid, so this is not an error that --skip-bad may skip.
            raise ReplayError(
                f"{shard.file}: the last row of {episode!r} has an action or a reward, but last "
                "rows were being read as final observations, because they are zero in the "
                "episodes that were sampled",
                remedy="Pass --option last_row=real to keep every last row as a step, "
                "--option last_row=mixed to keep those that are not zero, or "
                "--option last_row=filler to drop their actions and rewards",
            )
        advice = "To keep last rows as steps, pass --option last_row=real"
        yield Note.counted(
            "rlds-nonzero-last-row",
            1,
            f"episode had a non-zero action or reward in its last row, which was dropped. {advice}",
            "episodes had a non-zero action or reward in their last row, which was dropped. "
            + advice,
            warning=True,
        )
    length = num_rows - 1 if has_filler else num_rows
    yield from steps(episode, columns, 0, length)
    is_terminal = flag_columns.get("is_terminal", np.zeros(0, bool))
    is_last = flag_columns.get("is_last", np.zeros(0, bool))
    is_first = flag_columns.get("is_first", np.zeros(0, bool))
    if is_terminal[:-1].any() or is_last[:-1].any() or is_first[1:].any():
        flag = "'is_first', 'is_last' or 'is_terminal' set in the middle"
        yield Note.counted(
            "rlds-early-end-flag",
            1,
            f"episode has {flag}. It was not split there, and those flags were not stored",
            f"episodes have {flag}. They were not split there, and those flags were not stored",
        )
    yield from left_out(
        record.unlisted_keys(dataset.keys),
        "only what features.json lists is read. Check that it belongs to these shards",
        warning=True,
    )
    final = observation_at(columns, length) if has_filler and length > 0 else None
    if final and shard.has_false_finals:
        final = None
        cause = (
            "because TFDS's D4RL builder writes zeros or another episode's observation there. To "
            "get final observations, convert D4RL's HDF5 file"
        )
        yield Note.counted(
            "rlds-false-final-observations",
            1,
            f"episode's final observation was left out, {cause}",
            f"episodes' final observations were left out, {cause}",
        )
    terminated = any(is_terminal[-1:])
    truncated = any(is_last[-1:]) and not terminated
    metadata = {"split": shard.split} | _episode_metadata(record, dataset.metadata)
    yield End(episode, terminated, truncated, final, metadata)


def _episode_metadata(record: Record, leaves: Sequence[Leaf]) -> dict[str, Any]:
    """Return the values of features that describe the whole episode, as nested dicts."""
    pairs = []
    for leaf in leaves:
        value = None
        if not record.omits(leaf):
            rows = np.asarray(record[leaf][:MAX_METADATA_VALUES])
            value = rows[0] if len(rows) == 1 else rows
        pairs.append((leaf.path, value))
    tree: dict[str, Any] = nest(pairs)
    return tree
