"""Batches that have been worked out and not yet copied.

NumPy's cost for each call would outweigh a small batch. So the arithmetic is done for many batches
at once, and all that is left for each is one copy a field. No batch is a view of a larger array.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from replaytool.fields import Array, Sample
from replaytool.reader.buffer_pool import BufferPool
from replaytool.reader.columns import Column
from replaytool.reader.decoding import Decoding

_SMALL_BYTES = 32 << 10  # a batch's field of this size is cheaper copied twice than gathered alone
_AHEAD_BYTES = 4 << 20


class Finals(NamedTuple):
    """The places that get a final observation, and each place's episode on disk."""

    column: Column
    where: Array
    numbers: Array


@dataclass
class Read:
    """Rows of a stored field, with a first axis of samples. `blank` marks those that are zero."""

    column: Column
    buffers: BufferPool
    rows: Array
    finals: Finals | None = None
    blank: Array | None = None

    @property
    def sample_bytes(self) -> int:
        return self.rows[:1].size * self.column.array.row_bytes

    def load(self, some: slice, decoding: Decoding, out: Array | None = None) -> Array:
        column, rows, finals = self.column, self.rows[some], self.finals
        out = self.buffers.lend(rows) if out is None else out
        if finals is not None and not np.count_nonzero(finals.where[some]):
            finals = None
        if column.is_encoded and (finals is not None or self.blank is not None):
            # Decoding comes later, so no place may be filled twice.
            wanted = np.ones(rows.shape, bool) if finals is None else ~finals.where[some]
            wanted &= True if self.blank is None else ~self.blank[some]
            out = column.room_for(rows) if out is None else out
            column.gather_where(wanted, rows[wanted], out, decoding)
        else:
            out = column.gather(rows, out, decoding)
        if finals is not None:
            where = finals.where[some]
            finals.column.gather_where(where, finals.numbers[some][where], out, decoding)
        if self.blank is not None:
            out.reshape(rows.size, -1)[self.blank[some].ravel().nonzero()[0]] = 0
        return out

    def whole(self) -> Array:
        out = self.load(slice(None), decoding := Decoding(1), self.column.room_for(self.rows))
        decoding.finish()
        return out

    def prefetch(self, some: slice) -> None:
        self.column.prefetch(self.rows[some])

    def warm(self) -> None:
        self.column.warm(self.rows)


@dataclass
class Joined:
    """One field of several sources. Each batch has `counts` samples of them, in turn."""

    parts: list[Read]
    counts: list[int]

    def load(self, some: slice, decoding: Decoding) -> Array:
        first, size = self.parts[0], sum(self.counts)
        like = np.broadcast_to(0, (size, *first.rows.shape[1:]))
        out = first.buffers.lend(like)
        out, done = first.column.room_for(like) if out is None else out, 0
        for part, own in zip(self.parts, self._shares(some), strict=True):
            part.load(own, decoding, out[done : (done := done + own.stop - own.start)])
        return out

    def prefetch(self, some: slice) -> None:
        for part, own in zip(self.parts, self._shares(some), strict=True):
            part.prefetch(own)

    def warm(self) -> None:
        for part in self.parts:
            part.warm()

    def _shares(self, some: slice) -> list[slice]:
        batch = some.start // sum(self.counts)
        return [slice(batch * count, (batch + 1) * count) for count in self.counts]


Parts: TypeAlias = dict[str, Array | Read]


def gathered_if_small(parts: Parts, batch_size: int) -> Parts:
    """With the small fields that are in memory gathered now, for all batches at once."""
    result, room = dict(parts), _AHEAD_BYTES
    for name, part in parts.items():
        if isinstance(part, Read) and len(part.rows) > batch_size:
            size = part.sample_bytes * len(part.rows)
            is_small = part.sample_bytes * batch_size <= _SMALL_BYTES and size <= room
            if is_small and part.column.resident is not None:
                result[name], room = part.whole(), room - size
    return result


class BatchPlan:
    """Each field's values for some samples, or the way to read them."""

    def __init__(self, parts: Mapping[str, Array | Read | Joined], threads: int) -> None:
        self._parts = [(name, part, isinstance(part, np.ndarray)) for name, part in parts.items()]
        self._reads = [part for part in parts.values() if not isinstance(part, np.ndarray)]
        self._threads = threads

    def load(self, some: slice = slice(None)) -> Sample:
        """These samples, in arrays that belong to the caller."""
        if not self._reads:
            return {name: part[some].copy() for name, part, _ in self._parts}  # type: ignore[index]
        decoding = Decoding(self._threads)
        batch = {
            name: part[some].copy() if is_ready else part.load(some, decoding)  # type: ignore[index, union-attr]
            for name, part, is_ready in self._parts
        }
        decoding.finish()
        return batch

    def prefetch(self, some: slice = slice(None)) -> None:
        for part in self._reads:
            part.prefetch(some)

    def warm(self) -> None:
        for part in self._reads:
            part.warm()
