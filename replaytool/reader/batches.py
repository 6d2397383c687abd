"""Batches of sequences, in order or shuffled."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np

from replaytool.errors import ArgumentError
from replaytool.fields import Array, Sample
from replaytool.reader.order import Permutation
from replaytool.reader.passes import Passes, Position, Schedule

# Shuffling and locating this many sequences at once spreads NumPy's cost per call.
_BLOCK = 16384

Places: TypeAlias = tuple[Array, Array]


class Samples(ABC):
    """Numbered samples that can be read many at a time."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def _locate(self, numbers: Array) -> Places:
        """The episode and the first row of these samples, as columns."""

    @abstractmethod
    def _load(self, places: Places) -> Sample: ...

    @abstractmethod
    def _prefetch(self, places: Places) -> None: ...

    @abstractmethod
    def _options(self) -> dict[str, Any]:
        """Whatever decides which sample has which number, as JSON values."""


class Batches(Passes[Places]):
    """Yields `{field: array of shape (batch_size, seq_len, ...)}`. See `Sequences.batches`."""

    def __init__(self, samples: Samples, schedule: Schedule, drop_last: bool) -> None:
        super().__init__(schedule)
        self._samples = samples
        self._drop_last = drop_last
        total, size, ranks = len(samples), schedule.batch_size, schedule.world_size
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

    def __reduce__(self) -> tuple[Any, ...]:
        return Batches, (self._samples, self._schedule, self._drop_last), self._progress()

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_sequences" in state:  # release 0.1.0 pickled the attributes
            Batches.__init__(self, state["_sequences"], state["_schedule"], state["_drop_last"])
        self._position, self._running = state["_position"], state["_running"]

    def __repr__(self) -> str:
        size = self._schedule.batch_size
        return f"<Batches: {self._per_epoch:,} of size {size} an epoch, from {self._samples!r}>"

    def _choose(self, position: Position) -> Iterator[tuple[Places, Position]]:
        schedule, samples = self._schedule, self._samples
        size, first_epoch, done = schedule.batch_size, position.first_epoch, position.batch
        skipped_epochs, batch = divmod(done, self._per_epoch)
        span = 1  # grows, so that the first batch comes at once
        for epoch in itertools.count(first_epoch + skipped_epochs):
            if schedule.epochs is not None and epoch >= first_epoch + schedule.epochs:
                return
            order = Permutation(len(samples), schedule.seed, epoch) if schedule.shuffle else None
            while batch < self._per_epoch:
                numbers = np.arange(batch * size, min((batch + span) * size, self._taken))
                numbers = numbers * schedule.world_size + schedule.rank
                episodes, rows = samples._locate(order(numbers) if order else numbers)
                for start in range(0, len(numbers), size):
                    done += 1
                    places = episodes[start : start + size], rows[start : start + size]
                    yield places, Position(first_epoch, done, epoch)
                batch += span
                span = min(4 * span, -(-_BLOCK // size))
            batch = 0

    def _load(self, choice: Places) -> Sample:
        return self._samples._load(choice)

    def _prefetch(self, choice: Places) -> None:
        self._samples._prefetch(choice)

    def _count(self, epochs: int) -> int:
        return self._per_epoch * epochs

    def _options(self) -> dict[str, Any]:
        return {"sampler": "batches", **self._samples._options(), "drop_last": self._drop_last}
