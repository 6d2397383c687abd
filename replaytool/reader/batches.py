"""Batches of sequences, in order or shuffled."""

import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from replaytool.errors import ArgumentError
from replaytool.fields import Array, Sample
from replaytool.reader.order import Permutation
from replaytool.reader.passes import Passes, Position, Schedule

if TYPE_CHECKING:
    from replaytool.reader.sequences import Sequences

# Shuffling and locating this many sequences at once spreads NumPy's cost per call.
_BLOCK = 16384

Places: TypeAlias = tuple[Array, Array]


class Batches(Passes[Places]):
    """Yields `{field: array of shape (batch_size, seq_len, ...)}`. See `Sequences.batches`."""

    def __init__(self, sequences: "Sequences", schedule: Schedule, drop_last: bool) -> None:
        super().__init__(schedule)
        self._sequences = sequences
        self._drop_last = drop_last
        total, size, ranks = len(sequences), schedule.batch_size, schedule.world_size
        if total < ranks:
            raise ArgumentError(
                f"{total} sequences cannot be shared by {ranks} ranks. Use at most {total}."
            )
        share = total // ranks
        self._per_epoch = share // size if drop_last else -(-share // size)
        if not self._per_epoch:
            raise ArgumentError(
                f"batch_size={size} with drop_last=True gives no batch from {share} sequences. "
                f"Use a batch size of at most {share}."
            )
        self._taken = min(len(range(schedule.rank, total, ranks)), self._per_epoch * size)

    def __repr__(self) -> str:
        size = self._schedule.batch_size
        return f"<Batches: {self._per_epoch:,} of size {size} an epoch, from {self._sequences!r}>"

    def _choose(self, position: Position) -> Iterator[tuple[Places, Position]]:
        schedule, windows = self._schedule, self._sequences._windows
        size, first_epoch, done = schedule.batch_size, position.first_epoch, position.batch
        skipped_epochs, batch = divmod(done, self._per_epoch)
        span = 1  # grows, so that the first batch comes at once
        for epoch in itertools.count(first_epoch + skipped_epochs):
            if schedule.epochs is not None and epoch >= first_epoch + schedule.epochs:
                return
            order = Permutation(windows.count, schedule.seed, epoch) if schedule.shuffle else None
            while batch < self._per_epoch:
                numbers = np.arange(batch * size, min((batch + span) * size, self._taken))
                numbers = numbers * schedule.world_size + schedule.rank
                episodes, rows = windows.locate(order(numbers) if order else numbers)
                for start in range(0, len(numbers), size):
                    done += 1
                    places = episodes[start : start + size], rows[start : start + size]
                    yield places, Position(first_epoch, done, epoch)
                batch += span
                span = min(4 * span, -(-_BLOCK // size))
            batch = 0

    def _load(self, choice: Places) -> Sample:
        return self._sequences._windows.load(*choice)

    def _prefetch(self, choice: Places) -> None:
        self._sequences._windows.prefetch(*choice)

    def _count(self, epochs: int) -> int:
        return self._per_epoch * epochs

    def _options(self) -> dict[str, Any]:
        return {"sampler": "batches", **self._sequences._options(), "drop_last": self._drop_last}
