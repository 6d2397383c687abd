"""Reading RLDS episodes: one from each record of a shard."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from replaytool.errors import ReplayError
from replaytool.fields import is_under, nest
from replaytool.sources.base import End, Event, Note, Options, or_bad
from replaytool.sources.decoders.rows import (
    AnyRows,
    flags,
    length_of,
    lengths_text,
    observation_at,
    steps,
)
from replaytool.sources.errors import MalformedError
from replaytool.sources.files import File
from replaytool.sources.formats.rlds import records
from replaytool.sources.formats.rlds.columns import column
from replaytool.sources.formats.rlds.features import STEPS, Leaf
from replaytool.sources.formats.rlds.records import Span, ValueList
from replaytool.sources.naming import MAX_METADATA_VALUES, distinct, left_out

_FLAGS = ("is_first", "is_last", "is_terminal")


@dataclass(frozen=True)
class DataSet:
    """The leaves by their use.

    `taken` are the action's and the reward's, wanted or not. `hides_action` says that a part of
    the action cannot be read, so that zeros in the rest prove nothing.
    """

    fields: Mapping[str, Leaf]
    taken: Sequence[Leaf]
    flags: Mapping[str, Leaf]
    metadata: Sequence[Leaf]
    keys: frozenset[str]
    hides_action: bool

    @classmethod
    def of(cls, leaves: Sequence[Leaf], options: Options) -> tuple["DataSet", list[Note]]:
        per_step = {
            "/".join(leaf.path[1:]): leaf
            for leaf in leaves
            if leaf.path[0] == STEPS and leaf.is_readable
        }
        marks = {key: per_step.pop(key) for key in _FLAGS if key in per_step}
        names, renamed = distinct({key: _field_name(key) for key in per_step})
        fields = {name: per_step[key] for key, name in names.items()}
        taken = [
            leaf for n, leaf in fields.items() if is_under(n, "action") or is_under(n, "reward")
        ]
        outer = [leaf for leaf in leaves if leaf.path[0] != STEPS and leaf.is_readable]
        large = [e for e in outer if e.kind == "image" or math.prod(e.shape) > MAX_METADATA_VALUES]
        notes = [*renamed, *left_out((leaf.key for leaf in large), "too large for metadata")]
        for kind, why in (
            ("ragged", "of no fixed size"),
            ("unknown", "of a kind that is not read"),
        ):
            notes += left_out((leaf.key for leaf in leaves if leaf.kind == kind), why, warning=True)
        wanted = {name: fields[name] for name in options.choose(fields)}
        metadata = [leaf for leaf in outer if leaf not in large]
        hidden = any(leaf.path[:2] == (STEPS, "action") and not leaf.is_readable for leaf in leaves)
        keys = frozenset(leaf.key for leaf in leaves)
        return cls(wanted, taken, marks, metadata, keys, hidden), notes


def _field_name(key: str) -> str:
    is_own = key.partition("/")[0] in ("observation", "action", "reward", "info")
    return key if is_own else f"info/{key}"


class Record:
    """One episode as it is stored."""

    def __init__(self, stream: IO[bytes], span: Span, keeps_jpeg: bool = False) -> None:
        self._stream, self._keeps_jpeg = stream, keeps_jpeg
        self._features = records.features(stream, span)
        self._columns: dict[str, AnyRows] = {}

    def __getitem__(self, leaf: Leaf) -> AnyRows:
        if (key := leaf.key) not in self._columns:
            if key not in self._features:
                raise MalformedError(f"lacks {key!r}, which features.json lists")
            values = ValueList(self._stream, self._features[key])
            self._columns[key] = column(leaf, values, self._keeps_jpeg)
        return self._columns[key]

    def unlisted(self, keys: frozenset[str]) -> list[str]:
        """A ragged leaf is stored under keys that extend its own."""
        return [key for key in self._features.keys() - keys if key.rpartition("/")[0] not in keys]

    def ends_in_zeros(self, leaves: Sequence[Leaf]) -> bool:
        lasts = (self[leaf][max(0, length_of(self[leaf]) - 1) :] for leaf in leaves)
        return not any(np.asarray(last).astype(bool).any() for last in lasts)


@dataclass(frozen=True)
class Shard:
    """`ids` are those of its first records. `is_sure` says that the user chose `has_filler`."""

    file: File
    ids: Sequence[str]
    split: str
    has_filler: bool
    is_sure: bool


def read(dataset: DataSet, shard: Shard, options: Options) -> Iterator[Event]:
    file = shard.file
    with file.open_seekable() as stream:
        spans = itertools.islice(records.records(stream, file.size), len(shard.ids))
        for number, (episode, span) in enumerate(zip(shard.ids, spans, strict=False)):
            if options.wants(episode):
                events = _episode(dataset, shard, episode, stream, span, options)
                yield from or_bad(events, file, f", record {number}", episode)


def _episode(
    dataset: DataSet, shard: Shard, episode: str, stream: IO[bytes], span: Span, options: Options
) -> Iterator[Event]:
    records.check(stream, span)
    record = Record(stream, span, options.keeps_jpeg)
    columns = {name: record[leaf] for name, leaf in dataset.fields.items()}
    marks = {key: flags(record[leaf]) for key, leaf in dataset.flags.items()}
    rows, *others = set(map(length_of, (*columns.values(), *marks.values())))
    if others:
        raise MalformedError(
            f"its steps need equally many rows, but {lengths_text(columns | marks)}"
        )
    if shard.has_filler and not record.ends_in_zeros(dataset.taken):
        if not shard.is_sure:
            raise ReplayError(
                f"{shard.file}: the last row of {episode!r} has an action or a reward, where the "
                "episodes that were sampled have only zeros",
                remedy="Pass --option last_row=real to keep all last rows, or last_row=filler",
            )
        yield Note("Last rows whose action or reward was dropped, though not zero", 1, warning=True)
    length = rows - shard.has_filler
    yield from steps(episode, columns, 0, length)
    terminal, last = (marks.get(key, np.zeros(0, bool)) for key in ("is_terminal", "is_last"))
    is_early = bool(terminal[:-1].any() or last[:-1].any())
    yield Note("Episodes with is_terminal or is_last before their last row, kept whole", is_early)
    yield from left_out(record.unlisted(dataset.keys), "not in features.json", warning=True)
    final = observation_at(columns, length) if shard.has_filler and length > 0 else None
    terminated, is_last = any(terminal[-1:]), any(last[-1:])
    metadata = {"split": shard.split} | _metadata(record, dataset.metadata)
    yield End(episode, terminated, is_last and not terminated, final, metadata)


def _metadata(record: Record, leaves: Sequence[Leaf]) -> dict[str, Any]:
    found = ((leaf.path, np.asarray(record[leaf][:MAX_METADATA_VALUES])) for leaf in leaves)
    tree: dict[str, Any] = nest((path, rows[0] if len(rows) == 1 else rows) for path, rows in found)
    return tree
