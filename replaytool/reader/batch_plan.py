"""Plans for batches: which rows each field needs, worked out before any of them is copied.

NumPy's overhead for each call would outweigh the copying of a small batch. So the samplers do the
index arithmetic for many batches at once, and keep the result in a `BatchPlan`. All that is left
for each batch is then one copy for each field. No batch is a view of a larger array, so keeping
one batch does not keep the others in memory.

A plan has one "part" for each field: either an array of finished values, or a `Read` that says
which rows to copy.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np

from replaytool.fields import Array, Sample
from replaytool.reader.buffer_pool import BufferPool
from replaytool.reader.columns import Column
from replaytool.reader.decoding import Decoding
from replaytool.reader.remote_columns import RemoteColumn

# Up to this size in one batch, copying a field twice is cheaper than gathering it for each batch.
SMALL_BYTES = 32 << 10
# The most that one plan holds of such fields.
PRELOAD_BYTES = 4 << 20


class FinalObservations(NamedTuple):
    """The entries of a `Read` that come from final observations, and not from steps.

    A final observation is the one after an episode's last action. `column` has a row for each
    episode of the store. `where` marks the entries, and `numbers` has each one's row in `column`.
    """

    column: Column
    where: Array
    numbers: Array


@dataclass
class Read:
    """A pending copy of some rows of one stored field.

    The first axis of `rows` runs over the samples. `zeroed` marks entries that are to be zeros.
    Under `shuffle_bytes`, `nearby` gives the starts and stops of the rows that are shuffled with a
    sample, so that a remote store can fetch them all at once.
    """

    column: Column
    buffers: BufferPool
    rows: Array
    finals: FinalObservations | None = None
    zeroed: Array | None = None
    nearby: Callable[[int], list[tuple[int, int]]] | None = None

    @property
    def is_local(self) -> bool:
        """Whether nothing has to be fetched from a server first."""
        return self.column.is_local and (self.finals is None or self.finals.column.is_local)

    def reads_for(self, samples: slice) -> Iterator[tuple["Read", slice]]:
        yield self, samples

    @property
    def sample_bytes(self) -> int:
        """The size of this field in one sample."""
        return self.rows[:1].size * self.column.array.row_bytes

    def load(self, samples: slice, decoding: Decoding, out: Array | None = None) -> Array:
        """Return the values of these samples, which are complete once `decoding` has finished."""
        column = self.column
        rows = self.rows[samples]
        finals = self.finals
        if out is None:
            out = self.buffers.lend(rows)
        if finals is not None and not np.count_nonzero(finals.where[samples]):
            finals = None
        if column.is_encoded and (finals is not None or self.zeroed is not None):
            # Decoding happens later and would overwrite them, so skip the entries filled below.
            wanted = np.ones(rows.shape, bool) if finals is None else ~finals.where[samples]
            if self.zeroed is not None:
                wanted &= ~self.zeroed[samples]
            if out is None:
                out = column.allocate(rows)
            column.gather_where(wanted, rows[wanted], out, decoding)
        else:
            out = column.gather(rows, out, decoding)
        if finals is not None:
            where = finals.where[samples]
            finals.column.gather_where(where, finals.numbers[samples][where], out, decoding)
        if self.zeroed is not None:
            out.reshape(rows.size, -1)[self.zeroed[samples].ravel().nonzero()[0]] = 0
        return out

    def load_all(self) -> Array:
        """Return the finished values of all the samples, in a new array."""
        decoding = Decoding(1)
        out = self.load(slice(None), decoding, self.column.allocate(self.rows))
        decoding.finish()
        return out

    def prefetch(self, samples: slice) -> None:
        """Ask the operating system to read these samples from disk in the background."""
        self.column.prefetch(self.rows[samples])

    def warm(self) -> None:
        """Read the whole field into the page cache, if that is faster than scattered reads."""
        self.column.warm(self.rows)


class Pending(Protocol):
    """What a plan needs of a part that is not read yet: a `Read`, or the `MixedRead` of a mix."""

    @property
    def is_local(self) -> bool: ...
    def reads_for(self, samples: slice) -> Iterator[tuple[Read, slice]]: ...
    def load(self, samples: slice, decoding: Decoding) -> Array: ...
    def prefetch(self, samples: slice) -> None: ...
    def warm(self) -> None: ...


Parts: TypeAlias = dict[str, Array | Read]


def preload_small_fields(parts: Parts, batch_size: int) -> Parts:
    """Return `parts` with its small, memory-resident fields read now, for all batches at once."""
    result = dict(parts)
    bytes_left = PRELOAD_BYTES
    for name, part in parts.items():
        if isinstance(part, Read) and len(part.rows) > batch_size:
            size = part.sample_bytes * len(part.rows)
            is_small = part.sample_bytes * batch_size <= SMALL_BYTES and size <= bytes_left
            if is_small and part.column.resident is not None:
                result[name] = part.load_all()
                bytes_left -= size
    return result


def _fetch(reads: Iterable[tuple[Read, slice]]) -> None:
    """Bring the shards that these samples need into their caches, with parallel requests."""
    by_folder = defaultdict(list)
    for read, samples in reads:
        if isinstance(read.column, RemoteColumn):
            by_folder[read.column.folder].append((read, read.column, samples))
    for folder, own in by_folder.items():
        shards = []
        for read, column, samples in own:
            shards += column.shards_at(read.rows[samples])
            finals = read.finals
            if finals is not None and isinstance(finals.column, RemoteColumn):
                shards += finals.column.shards_at(finals.numbers[samples][finals.where[samples]])
        if all(map(folder.is_cached, shards)):
            continue
        for read, column, samples in own:
            if read.nearby is not None:
                last = min(samples.stop, len(read.rows)) - 1
                shards += column.shards_between(read.nearby(last))
        folder.fetch(shards)


class BatchPlan:
    """The values of each field, or the rows to read them from, for one or more batches."""

    def __init__(self, parts: Mapping[str, Array | Pending], threads: int) -> None:
        self._parts = [(name, part, isinstance(part, np.ndarray)) for name, part in parts.items()]
        self._reads = [part for part in parts.values() if not isinstance(part, np.ndarray)]
        self._remote = [part for part in self._reads if not part.is_local]
        self._threads = threads

    def load(self, samples: slice = slice(None)) -> Sample:
        """Return these samples as one batch, in writable arrays that belong to the caller."""
        if not self._reads:
            return {name: part[samples].copy() for name, part, _ in self._parts}  # type: ignore[index]
        if self._remote:
            _fetch([pair for part in self._remote for pair in part.reads_for(samples)])
            self._remote = [part for part in self._remote if not part.is_local]
        decoding = Decoding(self._threads)
        batch = {
            name: part[samples].copy() if is_ready else part.load(samples, decoding)  # type: ignore[index, union-attr]
            for name, part, is_ready in self._parts
        }
        decoding.finish()
        return batch

    def prefetch(self, samples: slice = slice(None)) -> None:
        """Ask the operating system to read these samples from disk in the background."""
        for part in self._reads:
            part.prefetch(samples)

    def warm(self) -> None:
        """Read whole fields into the page cache, where that is faster than scattered reads."""
        for part in self._reads:
            part.warm()
