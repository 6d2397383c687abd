"""What sequences and transitions share: numbered samples that can be read many at a time."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

import numpy as np

from replaytool.arguments import position
from replaytool.errors import ArgumentError, ArgumentTypeError
from replaytool.fields import Array, Sample
from replaytool.reader.batch_plan import BatchPlan, Parts
from replaytool.reader.index import EpisodeIndex
from replaytool.reader.windows import Starts


class Samples(ABC):
    """`_width` is about how many rows a sample has, for judging how many to plan at once."""

    _noun: str
    _index: EpisodeIndex
    _starts: Starts
    _width: int

    @abstractmethod
    def _parts(self, episodes: Array, starts: Array) -> Parts:
        """The fields of the samples that start at these rows."""

    @abstractmethod
    def _options(self) -> dict[str, Any]:
        """Whatever decides which sample has which number and values, as JSON values."""

    def __len__(self) -> int:
        return self._starts.count

    def take(self, indices: Iterable[int]) -> Sample:
        """A writable batch of these samples, in this order."""
        if isinstance(indices, np.ndarray) and indices.ndim == 1 and indices.dtype.kind == "i":
            numbers = indices.astype(np.int64)
            for extreme in (numbers.min(), numbers.max()) if len(numbers) else ():
                position(self._noun, extreme, len(self))
        else:
            given = indices.tolist() if hasattr(indices, "tolist") else indices
            if not isinstance(given, Iterable):
                raise ArgumentTypeError(f"take needs a list of numbers, not {indices!r}.")
            numbers = np.array([position(self._noun, each, len(self)) for each in given], np.int64)
        if not len(numbers):
            return {name: values[:0].copy() for name, values in self.take([0]).items()}
        parts = self._parts(*self._starts.locate(numbers % len(self)))
        return BatchPlan(parts, self._index.snapshot.threads).load()

    def __getitems__(self, indices: Iterable[int]) -> list[Sample]:
        """Writable copies of several samples. PyTorch's DataLoader asks for them this way."""
        batch = self.take(numbers := list(indices))
        return [{name: rows[i, ...] for name, rows in batch.items()} for i in range(len(numbers))]


def is_zero_fill(fill: str) -> bool:
    if not isinstance(fill, str) or fill not in ("edge", "zero"):
        raise ArgumentError(f'fill is {fill!r}. Choose "edge" or "zero".')
    return fill == "zero"
