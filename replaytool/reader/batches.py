"""Batches of sequences or transitions: in order, shuffled, or drawn by weight."""

import itertools
from array import array
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import numpy.typing as npt

from replaytool.errors import ArgumentError
from replaytool.fields import Array
from replaytool.reader.batch_plan import BatchPlan, gathered_if_small
from replaytool.reader.goals import Goals
from replaytool.reader.order import Permutation
from replaytool.reader.passes import BatchIterable, PlannedBatch, Position, Schedule
from replaytool.reader.samples import Samples
from replaytool.reader.weights import Weights

# Working on this many at once spreads NumPy's cost per call, and stays in the processor's cache.
_BLOCK_SAMPLES, _PLANNED_SAMPLES, _PLANNED_ROWS = 16384, 8192, 1 << 16


def spans(batch_size: int, width: int) -> Iterator[tuple[int, int]]:
    """How many batches to locate at a time, and to plan. It grows, so the first comes at once."""
    planned = max(1, min(_PLANNED_SAMPLES, _PLANNED_ROWS // width) // batch_size)
    planned = 1 << planned.bit_length() - 1
    span = 1
    while True:
        yield span, planned
        span = min(4 * span, planned * max(1, _BLOCK_SAMPLES // (planned * batch_size)))


class Batches(BatchIterable):
    """Yields `{field: array of shape (batch_size, ...)}`. See `Sequences.batches`."""

    def __init__(
        self,
        samples: Samples,
        schedule: Schedule,
        drop_last: bool,
        weights: npt.ArrayLike | None = None,
        goals: Goals | None = None,
    ) -> None:
        super().__init__(schedule)
        self._samples = samples
        self._drop_last = drop_last
        total, size, ranks = len(samples), schedule.batch_size, schedule.world_size
        if total < ranks:
            raise ArgumentError(
                f"{total} {samples._noun}s cannot be shared by {ranks} ranks. Use at most {total}."
            )
        share = total // ranks
        self._per_epoch = share // size if drop_last else -(-share // size)
        if not self._per_epoch:
            raise ArgumentError(
                f"batch_size={size} with drop_last=True gives no batch from {share} "
                f"{samples._noun}s. Use a batch size of at most {share}."
            )
        self._taken = min(len(range(schedule.rank, total, ranks)), self._per_epoch * size)
        if weights is not None and not schedule.shuffle:
            raise ArgumentError("Samples are drawn at random by their weights. Drop shuffle=False.")
        self._weights = None if weights is None else Weights(samples._starts, weights)
        self._goals = goals

    def __reduce__(self) -> tuple[Any, ...]:
        # Python's own array pickles alike under every NumPy.
        weights = self._weights and array("d", self._weights.values.tobytes())
        arguments = self._samples, self._schedule, self._drop_last, weights, self._goals
        return Batches, arguments, self._progress()

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_sequences" in state:  # release 0.1.0 pickled the attributes
            Batches.__init__(self, state["_sequences"], state["_schedule"], state["_drop_last"])
        super().__setstate__(state)

    def __repr__(self) -> str:
        size = self._schedule.batch_size
        return f"<Batches: {self._per_epoch:,} of size {size} an epoch, from {self._samples!r}>"

    def _choose(self, position: Position) -> Iterator[PlannedBatch]:
        schedule, size = self._schedule, self._schedule.batch_size
        first_epoch, done = position.first_epoch, position.batch
        skipped_epochs, batch = divmod(done, self._per_epoch)
        coming = spans(size, self._samples._width)
        for epoch in itertools.count(first_epoch + skipped_epochs):
            if schedule.epochs is not None and epoch >= first_epoch + schedule.epochs:
                return
            order = self._order(epoch)
            while batch < self._per_epoch:
                span, planned = next(coming)
                positions = np.arange(
                    batch * size, min((batch := batch + span) * size, self._taken), dtype=np.int64
                )
                positions = positions * schedule.world_size + schedule.rank
                episodes, rows = self._samples._starts.locate(order(positions))
                for first in range(0, len(rows), planned * size):
                    some = slice(first, first + planned * size)
                    plan = self._plan(episodes[some], rows[some], positions[some], epoch)
                    for start in range(0, len(rows[some]), size):
                        done += 1
                        yield plan, slice(start, start + size), (first_epoch, done, epoch, ())
            batch = 0

    def _order(self, epoch: int) -> Callable[[Array], Array]:
        """The numbers of the samples at some places of this epoch."""
        weights, key = self._weights, (self._schedule.seed, epoch)
        if weights:
            return lambda positions: weights.draw(positions, *key)
        return Permutation(len(self._samples), *key) if self._schedule.shuffle else np.asarray

    def _plan(self, episodes: Array, rows: Array, positions: Array, epoch: int) -> BatchPlan:
        samples, schedule = self._samples, self._schedule
        parts = samples._parts(episodes, rows)
        if self._goals:
            parts |= self._goals.parts(episodes, rows, positions, schedule.seed, epoch)
        parts = gathered_if_small(parts, schedule.batch_size)
        return BatchPlan(parts, samples._index.snapshot.threads)

    def _count(self, epochs: int) -> int:
        return self._per_epoch * epochs

    def _options(self) -> dict[str, Any]:
        options = {"sampler": "batches", **self._samples._options(), "drop_last": self._drop_last}
        options |= {"weights": self._weights.checksum} if self._weights else {}
        return options | ({"goals": self._goals.to_json()} if self._goals else {})
