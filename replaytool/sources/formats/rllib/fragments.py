"""Cuts a batch of RLlib's rows into fragments.

A fragment is a run of consecutive steps by one agent in one episode. A batch may mix the rows of
many episodes and agents, in any order. Each row also gets a short hash here, by which the
`assembly` module recognises rows that were written twice as it joins fragments into episodes.
"""

from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from replaytool.fields import Array
from replaytool.reader.order import random_words
from replaytool.sources.decoders.compare import differs
from replaytool.sources.decoders.rows import cut
from replaytool.sources.formats.rllib.batches import Batch

HASH_BYTES = 4  # for each row


class Key(NamedTuple):
    """Whose steps a fragment has. `episode` and `agent` are None if the file does not say."""

    episode: Any
    agent: Any
    policy: str


class Fragment(NamedTuple):
    """Consecutive steps by one agent in one episode.

    `t` is the step number of the first row, if the file has step numbers. `hashes` has `HASH_BYTES`
    for each row. `terminated` and `truncated` are the flags of the last row.
    """

    t: int | None
    fields: Mapping[str, Array]
    next_observations: Mapping[str, Array]
    hashes: bytes
    terminated: bool
    truncated: bool

    @property
    def length(self) -> int:
        return len(self.hashes) // HASH_BYTES

    def without_first(self, count: int) -> "Fragment":
        """Return the fragment without its first `count` rows."""
        rows = slice(count, None)
        return self._replace(
            t=None if self.t is None else self.t + count,
            fields=cut(self.fields, rows),
            next_observations=cut(self.next_observations, rows),
            hashes=self.hashes[HASH_BYTES * count :],
        )


def fragments(batch: Batch) -> Iterator[tuple[Key, Fragment]]:
    """Yield the fragments of a batch, each with its key.

    A fragment stops at an ending flag, a change of episode or agent, a gap in the step numbers, or
    a next observation that is not the following row's observation.
    """
    count = len(batch.terminated)
    labels = [values for values in (batch.ids, batch.agents) if values is not None]
    order = _grouping_order(labels, batch.t) if batch.ids is not None else None

    def ordered(values: Array) -> Array:
        return values if order is None else values[order]

    fields = {name: ordered(values) for name, values in batch.fields.items()}
    next_observations = {name: ordered(values) for name, values in batch.next_observations.items()}
    terminated, truncated = ordered(batch.terminated), ordered(batch.truncated)
    ids = None if batch.ids is None else ordered(batch.ids)
    agents = None if batch.agents is None else ordered(batch.agents)
    t = None if batch.t is None else ordered(batch.t)

    is_last = (terminated | truncated)[:-1]
    for values in (ids, agents):
        if values is not None:
            is_last |= values[1:] != values[:-1]
    if t is not None:
        is_last |= t[1:] != t[:-1] + 1
    if next_observations:
        is_last |= differs(cut(next_observations, slice(-1)), cut(fields, slice(1, None)))
    stops = [*(np.flatnonzero(is_last) + 1).tolist(), count]

    hashes = _row_hashes(fields, next_observations, np.stack([terminated, truncated], 1))
    for start, stop in zip([0, *stops], stops, strict=False):
        rows = slice(start, stop)
        key = Key(_value_at(ids, start), _value_at(agents, start), batch.policy)
        fragment = Fragment(
            _value_at(t, start),
            cut(fields, rows),
            cut(next_observations, rows),
            hashes[HASH_BYTES * start : HASH_BYTES * stop],
            bool(terminated[stop - 1]),
            bool(truncated[stop - 1]),
        )
        yield key, fragment


def _value_at(column: Array | None, row: int) -> Any:
    return None if column is None else column[row].item()


def _grouping_order(labels: list[Array], t: Array | None) -> Array | None:
    """Return an order that brings rows with equal labels together, and sorts them by `t`.

    Return None if the rows are already in such an order.
    """
    changes = np.logical_or.reduce([values[1:] != values[:-1] for values in labels])
    starts = np.flatnonzero(changes) + 1
    runs = list(zip(*(values[np.r_[0, starts]].tolist() for values in labels), strict=True))
    if len(set(runs)) == len(runs) and (t is None or (changes | (t[1:] > t[:-1])).all()):
        return None
    group_numbers: dict[Any, int] = {}
    groups = np.repeat(
        [group_numbers.setdefault(run, len(group_numbers)) for run in runs],
        np.diff(np.r_[0, starts, len(changes) + 1]),
    )
    # If a step number occurs twice, then rows were repeated or an id was reused. Only the file's
    # own order can sort that out.
    if t is None or len(set(zip(groups.tolist(), t.tolist(), strict=True))) < len(t):
        return np.argsort(groups, kind="stable")
    return np.lexsort((t, groups))


def _row_hashes(
    fields: Mapping[str, Array], next_observations: Mapping[str, Array], endings: Array
) -> bytes:
    """Return a hash of each row, which covers everything in it but its infos.

    The hashes tell a repeated row from a row of another episode that has the same id.
    """
    columns = {name: values for name, values in fields.items() if not name.startswith("info/")}
    columns |= {f"next_{name}": values for name, values in next_observations.items()}
    total = np.zeros(len(endings), np.uint64)
    for name, values in (columns | {"ending": endings}).items():
        data = np.ascontiguousarray(values).reshape(len(values), -1).view(np.uint8)
        words = data if data.shape[1] % 4 else data.view(np.uint32)
        total += np.einsum("ij,j->i", words, _multipliers(name, words.shape[1]))
    # This is multiply-shift hashing, in which only the high half depends on every bit.
    return (total >> np.uint64(32)).astype(np.uint32).tobytes()


@lru_cache(maxsize=64)
def _multipliers(name: str, count: int) -> Array:
    """Return `count` random 64-bit integers, which are always the same for a column's name."""
    return random_words(count, name)
