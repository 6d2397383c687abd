"""Cutting a batch into runs of consecutive steps, each of one trajectory."""

from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from replaytool.fields import Array
from replaytool.reader.order import random_words
from replaytool.sources.decoders.rows import cut
from replaytool.sources.decoders.transitions import differs
from replaytool.sources.formats.rllib.batches import Batch


class Key(NamedTuple):
    episode: Any
    agent: Any
    policy: str


class Fragment(NamedTuple):
    """Consecutive steps of one trajectory. `hashes` has four bytes for each."""

    t: int | None
    fields: Mapping[str, Array]
    successors: Mapping[str, Array]
    hashes: bytes
    terminated: bool
    truncated: bool

    @property
    def length(self) -> int:
        return len(self.hashes) // 4

    def after(self, count: int) -> "Fragment":
        rows = slice(count, None)
        parts = cut(self.fields, rows), cut(self.successors, rows), self.hashes[4 * count :]
        return Fragment(None if self.t is None else self.t + count, *parts, *self[4:])


def fragments(batch: Batch) -> Iterator[tuple[Key, Fragment]]:
    count = len(batch.terminated)
    labels = [values for values in (batch.ids, batch.agents) if values is not None]
    order = _grouped(labels, batch.t) if batch.ids is not None else None

    def ordered(values: Array) -> Array:
        return values if order is None else values[order]

    fields = {name: ordered(values) for name, values in batch.fields.items()}
    successors = {name: ordered(values) for name, values in batch.successors.items()}
    terminated, truncated = ordered(batch.terminated), ordered(batch.truncated)
    ids, agents, t = (v if v is None else ordered(v) for v in (batch.ids, batch.agents, batch.t))
    last = (terminated | truncated)[:-1]
    for values in (ids, agents):
        if values is not None:
            last |= values[1:] != values[:-1]
    if t is not None:
        last |= t[1:] != t[:-1] + 1
    if successors:
        last |= differs(cut(successors, slice(-1)), cut(fields, slice(1, None)))
    stops = [*(np.flatnonzero(last) + 1).tolist(), count]
    hashes = _row_hashes(fields, successors, np.stack([terminated, truncated], 1))
    for start, stop in zip([0, *stops], stops, strict=False):
        rows = slice(start, stop)
        episode, agent, first_t = (v if v is None else v[start].item() for v in (ids, agents, t))
        parts = cut(fields, rows), cut(successors, rows), hashes[4 * start : 4 * stop]
        ending = bool(terminated[stop - 1]), bool(truncated[stop - 1])
        yield Key(episode, agent, batch.policy), Fragment(first_t, *parts, *ending)


def _grouped(labels: list[Array], t: Array | None) -> Array | None:
    """An order that brings each trajectory's rows together and in time, if they are not yet."""
    changes = np.logical_or.reduce([values[1:] != values[:-1] for values in labels])
    starts = np.flatnonzero(changes) + 1
    runs = list(zip(*(values[np.r_[0, starts]].tolist() for values in labels), strict=True))
    if len(set(runs)) == len(runs) and (t is None or (changes | (t[1:] > t[:-1])).all()):
        return None
    numbers: dict[Any, int] = {}
    groups = np.repeat(
        [numbers.setdefault(run, len(numbers)) for run in runs],
        np.diff(np.r_[0, starts, len(changes) + 1]),
    )
    # Where a step number recurs, rows repeat or an id is reused, and only the file's order helps.
    if t is None or len(set(zip(groups.tolist(), t.tolist(), strict=True))) < len(t):
        return np.argsort(groups, kind="stable")
    return np.lexsort((t, groups))


def _row_hashes(
    fields: Mapping[str, Array], successors: Mapping[str, Array], endings: Array
) -> bytes:
    """Four bytes of each whole row, to tell a repeat from another episode under the same id."""
    columns = {name: values for name, values in fields.items() if not name.startswith("info/")}
    columns |= {f"next_{name}": values for name, values in successors.items()}
    total = np.zeros(len(endings), np.uint64)
    for name, values in (columns | {"ending": endings}).items():
        data = np.ascontiguousarray(values).reshape(len(values), -1).view(np.uint8)
        words = data if data.shape[1] % 4 else data.view(np.uint32)
        total += np.einsum("ij,j->i", words, _multipliers(name, words.shape[1]))
    # Multiply-shift hashing: only the high half depends on every bit.
    return (total >> np.uint64(32)).astype(np.uint32).tobytes()


@lru_cache(maxsize=64)
def _multipliers(name: str, count: int) -> Array:
    return random_words(count, name)
