"""`Batches`, the iterable that `Sequences.batches` and `Transitions.batches` return.

This module decides which samples go into which batch: in order, shuffled (wholly, or by
`shard_shuffle`) or drawn by weight, and divided among the ranks of distributed training. Iterating
and resuming are in `passes`.
"""

import itertools
from array import array
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import numpy.typing as npt

from replaytool.errors import ArgumentError
from replaytool.fields import Array
from replaytool.reader.batch_plan import BatchPlan, preload_small_fields
from replaytool.reader.goals import Goals
from replaytool.reader.order import Permutation
from replaytool.reader.passes import BatchIterable, PlannedBatch, Position, Schedule
from replaytool.reader.samples import Samples, warn_if_thrashing
from replaytool.reader.shard_shuffle import (
    ShardOrder,
    ShardShuffle,
    checked_shuffle_bytes,
    mark_windows,
)
from replaytool.reader.weights import Weights
from replaytool.wording import counted

# Working on this many at once spreads NumPy's overhead per call, and stays in the CPU's cache.
_LOCATED_SAMPLES = 16384
_PLANNED_SAMPLES = 8192
_PLANNED_ROWS = 1 << 16


def block_sizes(batch_size: int, rows_per_sample: int) -> Iterator[tuple[int, int]]:
    """Yield, for ever, how many batches to locate next, and how many to put in each plan.

    To locate a sample is to find its episode and first row. That number of batches starts at 1 and
    grows, so that the first batch comes without delay.
    """
    per_plan = max(1, min(_PLANNED_SAMPLES, _PLANNED_ROWS // rows_per_sample) // batch_size)
    per_plan = 1 << (per_plan.bit_length() - 1)  # rounded down to a power of two
    largest = per_plan * max(1, _LOCATED_SAMPLES // (per_plan * batch_size))
    per_block = 1
    while True:
        yield per_block, per_plan
        per_block = min(4 * per_block, largest)


class Batches(BatchIterable):
    """An iterable of batches of sequences or transitions, used in place of a DataLoader.

    Get one from `Sequences.batches` or `Transitions.batches`, which describe the options. Each
    batch is a dict from field names to NumPy arrays of shape `(batch_size, ...)`. The arrays are
    writable, and are never overwritten while you hold them, so `torch.from_numpy` is safe.

    One `for` loop over this object is a pass, which covers `epochs` epochs. The next loop moves on
    to the next epoch, even if the previous loop was left early. `len()` is the number of batches
    in a pass. Use `set_epoch` to choose the epoch, and `state_dict` and `load_state_dict` to resume
    from a checkpoint.
    """

    def __init__(
        self,
        samples: Samples,
        schedule: Schedule,
        drop_last: bool,
        weights: npt.ArrayLike | None = None,
        goals: Goals | None = None,
        shuffle_bytes: float | None = None,
    ) -> None:
        super().__init__(schedule)
        self._samples = samples
        self._drop_last = drop_last
        total = len(samples)
        size = schedule.batch_size
        ranks = schedule.world_size
        if total < ranks:
            raise ArgumentError(
                f"{counted(total, samples._noun)} cannot be divided among world_size={ranks} "
                "ranks, because each rank needs at least one",
                remedy=f"Use a world_size of at most {total}, or more data",
            )
        per_rank = total // ranks
        self._per_epoch = per_rank // size if drop_last else -(-per_rank // size)
        if not self._per_epoch:
            whose = "an epoch has" if ranks == 1 else "each rank has"
            raise ArgumentError(
                f"batch_size={size} with drop_last=True gives no batches, because {whose} only "
                f"{counted(per_rank, samples._noun)}",
                remedy=f"Use a batch_size of at most {per_rank}, or drop_last=False",
            )
        # Every rank gives equally many batches, so a rank may leave its last samples unused.
        self._used_samples = min(len(range(schedule.rank, total, ranks)), self._per_epoch * size)
        if weights is not None and not schedule.shuffle:
            raise ArgumentError(
                "weights cannot be combined with shuffle=False, because weighted samples are "
                "drawn at random",
                remedy="Remove one of the two arguments",
            )
        self._weights = None if weights is None else Weights(samples._starts, weights)
        self._goals = goals
        self._shuffle_bytes = window = checked_shuffle_bytes(shuffle_bytes)
        if window is not None and (weights is not None or not schedule.shuffle):
            other = "shuffle=False" if weights is None else "weights"
            raise ArgumentError(
                f"shuffle_bytes cannot be combined with {other}, because each decides the order",
                remedy="Remove one of the two arguments",
            )
        self._shards = None if window is None else ShardShuffle(samples, window, ranks)

    def _warn_if_thrashing(self) -> "Batches":
        """Return these batches, after a warning if they are scattered over too many files."""
        is_scattered = self._schedule.shuffle and self._shards is None
        if is_scattered or (self._goals is not None and self._goals.has_random):
            warn_if_thrashing(self._samples)
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        # Unlike a NumPy array, Python's array has the same pickle under every version of NumPy.
        weights = None if self._weights is None else array("d", self._weights.values.tobytes())
        arguments = self._samples, self._schedule, self._drop_last, weights, self._goals
        return Batches, (*arguments, self._shuffle_bytes), self._progress()

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_sequences" in state:  # release 0.1.0 pickled the attributes
            Batches.__init__(self, state["_sequences"], state["_schedule"], state["_drop_last"])
        super().__setstate__(state)

    def __repr__(self) -> str:
        size = self._schedule.batch_size
        return f"<Batches: {self._per_epoch:,} of size {size} an epoch, from {self._samples!r}>"

    def _plan_batches(self, position: Position) -> Iterator[PlannedBatch]:
        schedule = self._schedule
        size = schedule.batch_size
        first_epoch = position.first_epoch
        batches_done = position.batch
        skipped_epochs, batch = divmod(batches_done, self._per_epoch)
        blocks = block_sizes(size, self._samples._rows_per_sample)
        for epoch in itertools.count(first_epoch + skipped_epochs):
            if schedule.epochs is not None and epoch >= first_epoch + schedule.epochs:
                return
            order = self._order(epoch)
            while batch < self._per_epoch:
                per_block, per_plan = next(blocks)
                stop = min((batch + per_block) * size, self._used_samples)
                positions = np.arange(batch * size, stop, dtype=np.int64)
                batch += per_block
                # The ranks take the positions of an epoch in turn.
                positions = positions * schedule.world_size + schedule.rank
                episodes, rows = self._samples._starts.locate(order(positions))
                for first in range(0, len(rows), per_plan * size):
                    planned = slice(first, first + per_plan * size)
                    located = episodes[planned], rows[planned], positions[planned]
                    plan = self._plan(*located, epoch, order)
                    for start in range(0, len(rows[planned]), size):
                        batches_done += 1
                        after = first_epoch, batches_done, epoch, ()
                        yield plan, slice(start, start + size), after
            batch = 0

    def _order(self, epoch: int) -> Callable[[Array], Array]:
        """Return a function from positions in this epoch to the numbers of the samples there."""
        weights = self._weights
        seed = self._schedule.seed
        if weights is not None:
            return lambda positions: weights.draw(positions, seed, epoch)
        if self._shards is not None:
            return self._shards.order(seed, epoch)
        if self._schedule.shuffle:
            return Permutation(len(self._samples), seed, epoch)
        return np.asarray

    def _plan(
        self, episodes: Array, rows: Array, positions: Array, epoch: int, order: object
    ) -> BatchPlan:
        """Return the plan for the samples that start at `rows`, with their goals if any."""
        parts = self._samples._parts(episodes, rows)
        if isinstance(order, ShardOrder):
            mark_windows(parts, positions, order.rows_near)
        if self._goals is not None:
            parts |= self._goals.parts(episodes, rows, positions, self._schedule.seed, epoch)
        parts = preload_small_fields(parts, self._schedule.batch_size)
        return BatchPlan(parts, self._samples._index.snapshot.threads)

    def _count_batches(self, epochs: int) -> int:
        return self._per_epoch * epochs

    def _options(self) -> dict[str, Any]:
        options = {"sampler": "batches", **self._samples._options(), "drop_last": self._drop_last}
        if self._weights is not None:
            options["weights"] = self._weights.checksum
        if self._goals is not None:
            options["goals"] = self._goals.to_json()
        if self._shuffle_bytes is not None:
            options["shuffle_bytes"] = self._shuffle_bytes
        return options
