"""`Samples`, the base class of `Sequences` and `Transitions`.

It is a map-style dataset whose samples are numbered from 0, and can be read many at a time. A
subclass says where each sample starts, and which fields it has. `Batches` and `mix` work with
either subclass through this interface.
"""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np

from replaytool.arguments import position
from replaytool.errors import (
    ArgumentError,
    ArgumentTypeError,
    NotFoundError,
    ReplayWarning,
    UnreachableError,
)
from replaytool.fields import Array, Sample
from replaytool.reader.batch_plan import BatchPlan, Parts
from replaytool.reader.columns import Column
from replaytool.reader.computed import available_fields, origin
from replaytool.reader.index import EpisodeIndex
from replaytool.reader.remote_columns import RemoteColumn
from replaytool.reader.windows import Starts
from replaytool.urls import Url
from replaytool.wording import short_repr, size_text


class Samples(ABC):
    """A dataset of numbered samples from a store, each of which is a dict of arrays."""

    _noun: str  # what messages call one sample
    _index: EpisodeIndex
    _starts: Starts
    _rows_per_sample: int  # an estimate, for deciding how many samples to plan at once
    _names: list[str]  # of the fields that a sample has
    _reach: tuple[int, int]  # how many rows before its start, and after it, a sample may read

    @property
    def _columns(self) -> list[Column]:
        """The columns of the stored fields that the samples read."""
        known = set(available_fields(self._index))  # a transition's discount is not among them
        origins = filter(None, (origin(self._index, name) for name in self._names if name in known))
        return list(dict.fromkeys(self._index.snapshot.steps[found.field] for found in origins))

    @abstractmethod
    def _parts(self, episodes: Array, starts: Array) -> Parts:
        """Return the fields of the samples that start at these rows, as values or pending reads."""

    @abstractmethod
    def _options(self) -> dict[str, Any]:
        """Return the options that decide each sample's number and values, as JSON values."""

    def __len__(self) -> int:
        return self._starts.count

    def take(self, indices: Iterable[int]) -> Sample:
        """Return the samples with these numbers, stacked into one batch.

        Args:
            indices: A list, array or tensor of sample numbers. They may repeat, and negative ones
                count from the end.

        Returns:
            A dict from field names to writable arrays of shape `(len(indices), ...)`.

        Raises:
            ReplayError: If a number is out of range (it is also an `IndexError`), or if `indices`
                is not a list of integers (it is also a `TypeError`).
        """
        if isinstance(indices, np.ndarray) and indices.ndim == 1 and indices.dtype.kind == "i":
            numbers = indices.astype(np.int64)
            if len(numbers):
                # If the extremes are in range, all the numbers are.
                position(self._noun, numbers.min(), len(self))
                position(self._noun, numbers.max(), len(self))
        else:
            items = indices.tolist() if hasattr(indices, "tolist") else indices
            if not isinstance(items, Iterable):
                raise ArgumentTypeError(
                    f"take needs a list of {self._noun} numbers, not {short_repr(indices)}",
                    remedy="Pass a list, such as take([0, 5])",
                )
            numbers = np.array([position(self._noun, item, len(self)) for item in items], np.int64)
        if not len(numbers):
            return {name: values[:0].copy() for name, values in self.take([0]).items()}
        episodes, rows = self._starts.locate(numbers % len(self))
        return BatchPlan(self._parts(episodes, rows), self._index.snapshot.threads).load()

    def __getitems__(self, indices: Iterable[int]) -> list[Sample]:
        """Return writable copies of several samples. PyTorch's DataLoader calls this."""
        numbers = list(indices)
        batch = self.take(numbers)
        return [{name: rows[i, ...] for name, rows in batch.items()} for i in range(len(numbers))]


def warn_if_thrashing(samples: Samples) -> None:
    """Warn, once for each open store, if a full shuffle needs more than a remote store's cache."""
    if not isinstance(samples._index.snapshot.path, Url):
        return
    columns = [column for column in samples._columns if isinstance(column, RemoteColumn)]
    if not columns or columns[0].folder.has_warned:
        return
    folder, index = columns[0].folder, samples._index
    size = 0
    if sum(column.array.nbytes for column in columns) > folder.cache.limit:
        with suppress(NotFoundError, UnreachableError):  # reading will report these, if they matter
            size = sum(column.disk_bytes(index.starts, index.lasts) for column in columns)
    if size > folder.cache.limit:
        folder.has_warned = True
        text = (
            f"{folder.root}: these batches are drawn from about {size_text(size)} of files, but "
            f"the cache holds {size_text(folder.cache.limit)}, so the same files will be fetched "
            "again and again. Pass shuffle_bytes to batches(), with up to half of the cache for "
            "each rank, and use no weights or random goals. Or pass a larger cache_bytes."
        )
        warnings.warn(ReplayWarning(text, code="cache-too-small"), stacklevel=4)


def is_zero_fill(fill: str) -> bool:
    """Check a `fill` argument, and return whether it asks for padding with zeros."""
    if not isinstance(fill, str) or fill not in ("edge", "zero"):
        raise ArgumentError(
            f"fill={short_repr(fill)} is not a kind of padding",
            remedy='Use "edge" to repeat the nearest step of the episode, or "zero" for zeros',
        )
    return fill == "zero"
