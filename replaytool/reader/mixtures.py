"""Batches that hold a fixed share of each of several sources."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NoReturn

import numpy as np
import numpy.typing as npt

from replaytool.errors import ArgumentError, ArgumentTypeError
from replaytool.fields import Array, Field, Fields
from replaytool.reader.batch_plan import BatchPlan, Joined, Parts, Read, gathered_if_small
from replaytool.reader.batches import spans
from replaytool.reader.computed import origin
from replaytool.reader.order import Permutation
from replaytool.reader.passes import BatchIterable, PlannedBatch, Position, Schedule
from replaytool.reader.samples import Samples
from replaytool.reader.weights import checked_weights
from replaytool.schema import TEXT, Kind, difference

SOURCE_INDEX = "source_index"


def mix(sources: Iterable[Samples], weights: npt.ArrayLike | None = None) -> "Mixture":
    """Sequences, or transitions, of several stores. Without `weights` their shares are equal."""
    return Mixture(sources, weights)


class Mixture:
    """`fields` are the stored fields that its batches hold, with the words of all the sources."""

    def __init__(self, sources: Iterable[Samples], weights: npt.ArrayLike | None) -> None:
        is_list = isinstance(sources, Iterable) and not isinstance(sources, Samples | Mapping)
        self._sources = sources = list(sources) if is_list else []
        if not sources or not all(isinstance(each, Samples) for each in sources):
            raise ArgumentTypeError(
                "mix takes a list of store.transitions(...), or of store.sequences(...)."
            )
        self._weights = checked_weights([1] * len(sources) if weights is None else weights)
        if len(self._weights) != len(sources) or not self._weights.any():
            raise ArgumentError(f"Give each of the {len(sources)} sources a weight, and not all 0.")
        self._weights /= self._weights.max()
        self._fields = _agreed(sources)

    @property
    def fields(self) -> Mapping[str, Field]:
        return self._fields

    def batches(
        self, batch_size: int, seed: int = 0, rank: int = 0, world_size: int = 1
    ) -> "MixedBatches":
        """Batches without end. Each has every source's share, to the nearest sample, in turn."""
        return MixedBatches(self, Schedule(batch_size, True, seed, None, rank, world_size))

    def __reduce__(self) -> tuple[Any, ...]:
        return Mixture, (self._sources, self._weights.tolist())

    def __repr__(self) -> str:
        shares = self._weights / self._weights.sum()
        pairs = zip(shares, self._sources, strict=True)
        return f"<Mixture: {', '.join(f'{share:.0%} of {each!r}' for share, each in pairs)}>"


def _stored(source: Samples) -> dict[str, Field]:
    """The stored field behind each key that has one."""
    index, keys = source._index, source._parts(*source._starts.locate(np.zeros(1, np.int64)))
    origins = {key: origin(index, key) for key in keys}
    fields = index.snapshot.fields
    return {key: fields[o.field] for key, o in origins.items() if o and o.field in fields}


def _layout(source: Samples) -> dict[str, Kind]:
    texts = [key for key, field in _stored(source).items() if field.categories is not None]
    return {
        key: Kind(TEXT if key in texts else values.dtype.name, values.shape[1:])
        for key, values in source.take([0]).items()
    }


def _agreed(sources: list[Samples]) -> dict[str, Field]:
    first = _layout(sources[0])
    if SOURCE_INDEX in first:
        raise ArgumentError(f"A mix adds {SOURCE_INDEX!r}. Leave the stored one out with fields=.")
    for number, source in enumerate(sources[1:], 1):
        if mismatch := difference(_layout(source), first):
            paths = [each._index.snapshot.path for each in (source, sources[0])]
            raise ArgumentError(
                f"Source {number} ({paths[0]}) {mismatch}, unlike source 0 ({paths[1]})",
                remedy="Give both the same fields= and lengths, or convert one again with --map, "
                "--resize or --dtype",
            )
    alike: dict[str, list[Field]] = {}
    for field in (field for source in sources for field in _stored(source).values()):
        alike.setdefault(field.name, []).append(field)
    return Fields({name: _joined(fields) for name, fields in alike.items()})


def _joined(fields: list[Field]) -> Field:
    words = dict.fromkeys(word for field in fields for word in field.categories or ())
    first, *others = [each.names for each in fields if each.names] or [[]]
    if other := next((names for names in others if names != first), None):
        text = f"The sources name the elements of {fields[0].name!r} {first} and {other}."
        warnings.warn(f"{text} They are mixed by position.", stacklevel=6)
    return replace(
        fields[0], categories=list(words) or None, names=None if other or not first else first
    )


def _counts(weights: Array, batch_size: int) -> list[int]:
    """Whole numbers that add up, with the samples left over going to the largest remainders."""
    exact = weights / weights.sum() * batch_size
    counts = exact.astype(np.int64)
    counts[np.argsort(counts - exact, kind="stable")[: batch_size - counts.sum()]] += 1
    if len(lost := np.flatnonzero((counts == 0) & (weights > 0))):
        raise ArgumentError(
            f"Source {lost[0]} would have {exact[lost[0]]:.2g} samples of {batch_size}, and so "
            "none. Use a larger batch, or give it more weight."
        )
    return list(map(int, counts))


class MixedBatches(BatchIterable):
    """Yields `{field: array of shape (batch_size, ...)}`. See `Mixture.batches`."""

    def __init__(self, mixture: Mixture, schedule: Schedule) -> None:
        super().__init__(schedule)
        self._mixture = mixture
        counts = _counts(mixture._weights, schedule.batch_size)
        self._counts = {number: count for number, count in enumerate(counts) if count}
        self._codes = [
            {
                key: _codes(field.categories, mixture.fields[field.name].categories or [])
                for key, field in _stored(source).items()
                if field.categories
            }
            for source in mixture._sources
        ]

    def __reduce__(self) -> tuple[Any, ...]:
        return MixedBatches, (self._mixture, self._schedule), self._progress()

    def __repr__(self) -> str:
        return f"<MixedBatches: of size {self._schedule.batch_size}, from {self._mixture!r}>"

    def _choose(self, position: Position) -> Iterator[PlannedBatch]:
        sources, size = self._mixture._sources, self._schedule.batch_size
        epoch, done, counts = position.first_epoch, position.batch, list(self._counts.values())
        threads = max(source._index.snapshot.threads for source in sources)
        orders = {number: self._order(number, epoch) for number in self._counts}
        for span in map(min, spans(max(counts), max(source._width for source in sources))):
            each = [self._parts(number, done, span, order) for number, order in orders.items()]
            plan = BatchPlan(
                {k: _side_by_side([p[k] for p in each], counts) for k in each[0]}, threads
            )
            for start in range(0, span * size, size):
                done += 1
                yield plan, slice(start, start + size), (epoch, done, epoch, ())

    def _order(self, number: int, epoch: int) -> Callable[[int], Permutation]:
        """That of each lap that a source makes through its samples."""
        count, seed = len(self._mixture._sources[number]), self._schedule.seed
        return lru_cache(1)(partial(Permutation, count, seed, epoch, number))

    def _parts(
        self, number: int, first: int, span: int, order: Callable[[int], Permutation]
    ) -> Parts:
        """One source's samples for some batches."""
        source, count = self._mixture._sources[number], self._counts[number]
        ranks, rank = self._schedule.world_size, self._schedule.rank
        numbers = np.arange(
            first * count * ranks + rank, (first + span) * count * ranks, ranks, dtype=np.int64
        )
        laps = range(numbers[0] // len(source), numbers[-1] // len(source) + 1)
        pieces = np.split(numbers, numbers.searchsorted([lap * len(source) for lap in laps[1:]]))
        for lap, piece in zip(laps, pieces, strict=True):
            piece[:] = order(lap)(piece - lap * len(source))
        parts = source._parts(*source._starts.locate(numbers))
        for key, codes in self._codes[number].items():
            blank = getattr(parts[key], "blank", None)
            parts[key] = recoded = codes[_whole(parts[key])]
            if blank is not None:
                recoded[blank] = 0
        return gathered_if_small(parts, count) | {
            SOURCE_INDEX: np.full(len(numbers), number, np.int64)
        }

    def __len__(self) -> NoReturn:
        raise ArgumentTypeError("A mix has no end, and so no length. Use itertools.islice.")

    def _count(self, epochs: int) -> int:
        return len(self)

    def _options(self) -> dict[str, Any]:
        sources = [source._options() for source in self._mixture._sources]
        stores = [options.pop("store") for options in sources]
        shares = [list(pair) for pair in self._counts.items()]
        return {"sampler": "mix", "store": stores, "sources": sources, "shares": shares}


def _codes(words: list[str], all_words: list[str]) -> Array:
    places = {word: code for code, word in enumerate(all_words)}
    return np.array([places[word] for word in words], np.int64)


def _whole(part: Array | Read) -> Array:
    return part.whole() if isinstance(part, Read) else part


def _side_by_side(parts: list[Array | Read], counts: list[int]) -> Array | Joined:
    reads = [part for part in parts if isinstance(part, Read)]
    if len(reads) == len(parts):
        return Joined(reads, counts)
    pairs = zip(map(_whole, parts), counts, strict=True)
    joined = np.concatenate([rows.reshape(-1, count, *rows.shape[1:]) for rows, count in pairs], 1)
    return joined.reshape(-1, *joined.shape[2:])
