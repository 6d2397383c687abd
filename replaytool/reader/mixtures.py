"""`mix`, which makes batches with a fixed share of samples from each of several sources.

A source is the sequences or transitions of one store or subset, such as expert demonstrations in
one source and random play in another. `Mixture` checks that the sources have the same fields, and
`MixedBatches` is the endless stream of their batches.

Text fields need care. Each store holds text as integer codes into its own list of categories, so
a mixture merges those lists and translates the codes.
"""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NoReturn

import numpy as np
import numpy.typing as npt

from replaytool.errors import ArgumentError, ArgumentTypeError, ReplayWarning
from replaytool.fields import Array, Field, Fields
from replaytool.reader.batch_plan import BatchPlan, MixedRead, Parts, Read, preload_small_fields
from replaytool.reader.batches import block_sizes
from replaytool.reader.computed import origin
from replaytool.reader.order import Permutation
from replaytool.reader.passes import BatchIterable, PlannedBatch, Position, Schedule
from replaytool.reader.samples import Samples
from replaytool.reader.weights import checked_weights
from replaytool.schema import TEXT, Kind, difference
from replaytool.wording import counted, list_some, short_repr

SOURCE_INDEX = "source_index"


def mix(sources: Iterable[Samples], weights: npt.ArrayLike | None = None) -> "Mixture":
    """Combine several stores, so that every batch has a fixed share of samples from each.

    For example:

        mixture = mix([expert.transitions(), random.transitions()], weights=[0.75, 0.25])
        for batch in itertools.islice(mixture.batches(256), 10_000):
            ...

    Args:
        sources: A list of `store.transitions(...)`, or a list of `store.sequences(...)`. Their
            samples must have the same keys, shapes and dtypes.
        weights: Each source's share of a batch. They need not add up to 1, and a source with the
            weight 0 is not used. By default the shares are equal, whatever the sources' sizes.

    Returns:
        A `Mixture`. Call its `batches` method to get the batches.

    Raises:
        ReplayError: If the sources' samples differ in keys, shapes or dtypes, or if there is not
            one non-negative weight for each source, with at least one above 0.

    Warns:
        ReplayWarning: If the sources label the elements of a field differently, such as a robot's
            joints. The code is "mix-different-element-names".
    """
    return Mixture(sources, weights)


class Mixture:
    """Several sources of samples, each with its share of a batch. Get one from `mix`."""

    def __init__(self, sources: Iterable[Samples], weights: npt.ArrayLike | None) -> None:
        is_list = isinstance(sources, Iterable) and not isinstance(sources, Samples | Mapping)
        sources = list(sources) if is_list else []
        if not sources or not all(isinstance(source, Samples) for source in sources):
            raise ArgumentTypeError(
                "mix needs a list of store.transitions(...), or a list of store.sequences(...)",
                remedy="Call it like mix([first.transitions(), second.transitions()])",
            )
        self._sources = sources
        self._weights = checked_weights([1] * len(sources) if weights is None else weights)
        if len(self._weights) != len(sources):
            raise ArgumentError(
                f"mix was given {counted(len(self._weights), 'weight')} for "
                f"{counted(len(sources), 'source')}",
                remedy="Pass one weight for each source",
            )
        if not self._weights.any():
            raise ArgumentError(
                "All the weights given to mix are 0",
                remedy="Give at least one source a weight above 0",
            )
        self._weights /= self._weights.max()
        self._fields = _merged_fields(sources)

    @property
    def fields(self) -> Mapping[str, Field]:
        """The stored fields that the batches hold, by name.

        A text field has the categories of all the sources. Decode a batch's text with these
        fields, and not with those of one store: `mixture.fields[name].decode(batch[name])`.
        """
        return self._fields

    def batches(
        self, batch_size: int, seed: int = 0, rank: int = 0, world_size: int = 1
    ) -> "MixedBatches":
        """Return an endless stream of shuffled batches.

        Every batch has each source's share, rounded to a number of samples, in the order of the
        sources. A source that runs out of samples is shuffled again.

        Args:
            batch_size: The number of samples in a batch, from all the sources together.
            seed: The seed of the shuffle. Use the same seed on every rank.
            rank: This process's number in distributed training, from 0 to `world_size - 1`.
            world_size: The number of processes, which divide each source's samples among them.

        Returns:
            An iterable of dicts from field names to writable arrays of shape `(batch_size, ...)`.
            The extra key "source_index" has the position of each sample's source in the list.
            It has no `len()`, but can be resumed with `state_dict` and `load_state_dict`.

        Raises:
            ReplayError: If an argument is out of range, or if a source with a weight above 0
                would get no sample in a batch.
        """
        return MixedBatches(self, Schedule(batch_size, True, seed, None, rank, world_size))

    def __reduce__(self) -> tuple[Any, ...]:
        return Mixture, (self._sources, self._weights.tolist())

    def __repr__(self) -> str:
        shares = self._weights / self._weights.sum()
        pairs = zip(shares, self._sources, strict=True)
        return f"<Mixture: {', '.join(f'{share:.0%} of {source!r}' for share, source in pairs)}>"


def _stored_fields(source: Samples) -> dict[str, Field]:
    """Return the stored field that each key of a sample is read from. Other keys are omitted."""
    fields = source._index.snapshot.fields
    episodes, rows = source._starts.locate(np.zeros(1, np.int64))
    stored = {}
    for key in source._parts(episodes, rows):
        found = origin(source._index, key)
        if found is not None and found.field in fields:
            stored[key] = fields[found.field]
    return stored


def _sample_schema(source: Samples) -> dict[str, Kind]:
    """Return the dtype and shape of each key of a sample."""
    texts = [key for key, field in _stored_fields(source).items() if field.categories is not None]
    return {
        key: Kind(TEXT if key in texts else values.dtype.name, values.shape[1:])
        for key, values in source.take([0]).items()
    }


def _merged_fields(sources: list[Samples]) -> dict[str, Field]:
    """Return the fields of a mixture, after checking that its sources have the same schema."""
    first = _sample_schema(sources[0])
    if SOURCE_INDEX in first:
        raise ArgumentError(
            f"Source 0 of the mix has a stored field {SOURCE_INDEX!r}, but mix adds a key of that "
            "name to every batch",
            remedy="Give each source a fields= argument that leaves it out",
        )
    for number, source in enumerate(sources[1:], 1):
        if mismatch := difference(_sample_schema(source), first):
            raise ArgumentError(
                f"Source {number} of the mix ({source._index.snapshot.path}) {mismatch}, unlike "
                f"source 0 ({sources[0]._index.snapshot.path})",
                remedy="Make both sources with the same arguments, such as fields and seq_len. If "
                "the stores themselves differ, convert one again with --map, --resize or --dtype",
            )
    by_name: dict[str, list[Field]] = {}
    for source in sources:
        for field in _stored_fields(source).values():
            by_name.setdefault(field.name, []).append(field)
    # A comprehension is a stack frame only before Python 3.12, which would move the warning's line.
    return Fields(zip(by_name, map(_merge_field, by_name.values()), strict=True))


def _merge_field(fields: list[Field]) -> Field:
    """Return one field with all the sources' categories, and their element names if they agree."""
    categories = dict.fromkeys(word for field in fields for word in field.categories or ())
    all_names = [field.names for field in fields if field.names]
    names = all_names[0] if all_names else None
    if conflicting := [other for other in all_names if other != names]:
        first, second = (
            list_some([short_repr(name, 60) for name in labels], 8)
            for labels in (all_names[0], conflicting[0])
        )
        text = (
            f"The sources of the mix give the elements of {fields[0].name!r} different names: "
            f"[{first}] in one, and [{second}] in another. Elements are mixed by position, not by "
            "name, so check that each position means the same in every store."
        )
        warnings.warn(ReplayWarning(text, code="mix-different-element-names"), stacklevel=5)
        names = None
    return replace(fields[0], categories=list(categories) or None, names=names)


def _samples_per_source(weights: Array, batch_size: int) -> list[int]:
    """Return how many samples of a batch come from each source.

    Each share is rounded down, and the samples left over go to the largest remainders.
    """
    exact = weights / weights.sum() * batch_size
    counts = exact.astype(np.int64)
    counts[np.argsort(counts - exact, kind="stable")[: batch_size - counts.sum()]] += 1
    starved = np.flatnonzero((counts == 0) & (weights > 0))
    if len(starved):
        raise ArgumentError(
            f"Source {starved[0]} of the mix would never be sampled, because its share of "
            f"batch_size={batch_size} is {exact[starved[0]]:.2g} samples, which rounds to 0",
            remedy="Use a larger batch_size, or give that source a larger weight",
        )
    return list(map(int, counts))


class MixedBatches(BatchIterable):
    """An endless iterable of batches from several sources. Get one from `Mixture.batches`.

    Each batch is a dict from field names to writable NumPy arrays of shape `(batch_size, ...)`.
    Use `state_dict` and `load_state_dict` to resume from a checkpoint.
    """

    def __init__(self, mixture: Mixture, schedule: Schedule) -> None:
        super().__init__(schedule)
        self._mixture = mixture
        counts = _samples_per_source(mixture._weights, schedule.batch_size)
        self._counts = {number: count for number, count in enumerate(counts) if count}
        self._code_tables = [
            {
                key: _code_table(field.categories, mixture.fields[field.name].categories or [])
                for key, field in _stored_fields(source).items()
                if field.categories
            }
            for source in mixture._sources
        ]

    def __reduce__(self) -> tuple[Any, ...]:
        return MixedBatches, (self._mixture, self._schedule), self._progress()

    def __repr__(self) -> str:
        return f"<MixedBatches: of size {self._schedule.batch_size}, from {self._mixture!r}>"

    def _plan_batches(self, position: Position) -> Iterator[PlannedBatch]:
        sources = self._mixture._sources
        size = self._schedule.batch_size
        epoch = position.first_epoch
        batches_done = position.batch
        counts = list(self._counts.values())
        threads = max(source._index.snapshot.threads for source in sources)
        rows_per_sample = max(source._rows_per_sample for source in sources)
        orders = {number: self._order(number, epoch) for number in self._counts}
        for per_block, per_plan in block_sizes(max(counts), rows_per_sample):
            num_batches = min(per_block, per_plan)
            by_source = [
                self._parts(number, batches_done, num_batches, order)
                for number, order in orders.items()
            ]
            combined = {
                key: _interleave([parts[key] for parts in by_source], counts)
                for key in by_source[0]
            }
            plan = BatchPlan(combined, threads)
            for start in range(0, num_batches * size, size):
                batches_done += 1
                yield plan, slice(start, start + size), (epoch, batches_done, epoch, ())

    def _order(self, number: int, epoch: int) -> Callable[[int], Permutation]:
        """Return a function from a cycle's number to this source's shuffle in that cycle.

        A cycle uses each of the source's samples once.
        """
        count = len(self._mixture._sources[number])
        return lru_cache(1)(partial(Permutation, count, self._schedule.seed, epoch, number))

    def _parts(
        self, number: int, first_batch: int, num_batches: int, order: Callable[[int], Permutation]
    ) -> Parts:
        """Return the fields of the samples that one source contributes to these batches."""
        source = self._mixture._sources[number]
        total = len(source)
        count = self._counts[number]
        ranks = self._schedule.world_size
        start = first_batch * count * ranks + self._schedule.rank
        stop = (first_batch + num_batches) * count * ranks
        # These start as positions in the source's endless stream, and become sample numbers.
        numbers = np.arange(start, stop, ranks, dtype=np.int64)
        cycles = range(numbers[0] // total, numbers[-1] // total + 1)
        pieces = np.split(numbers, numbers.searchsorted([cycle * total for cycle in cycles[1:]]))
        for cycle, piece in zip(cycles, pieces, strict=True):
            piece[:] = order(cycle)(piece - cycle * total)
        episodes, rows = source._starts.locate(numbers)
        parts = source._parts(episodes, rows)
        for key, table in self._code_tables[number].items():
            part = parts[key]
            recoded = table[_values(part)]
            if isinstance(part, Read) and part.zeroed is not None:
                recoded[part.zeroed] = 0  # padding is not a code, so it must not be translated
            parts[key] = recoded
        parts = preload_small_fields(parts, count)
        parts[SOURCE_INDEX] = np.full(len(numbers), number, np.int64)
        return parts

    def __len__(self) -> NoReturn:
        """Raise a `TypeError`, because the batches never end."""
        raise ArgumentTypeError(
            "The batches of a mix never end, so they have no len()",
            remedy="To take a fixed number of them, use itertools.islice(batches, count)",
        )

    def _count_batches(self, epochs: int) -> int:
        return len(self)

    def _options(self) -> dict[str, Any]:
        sources = [source._options() for source in self._mixture._sources]
        stores = [options.pop("store") for options in sources]
        shares = [list(pair) for pair in self._counts.items()]
        return {"sampler": "mix", "store": stores, "sources": sources, "shares": shares}


def _code_table(categories: list[str], merged: list[str]) -> Array:
    """Return an array that maps a source's text codes to those of the mixture."""
    codes = {word: code for code, word in enumerate(merged)}
    return np.array([codes[word] for word in categories], np.int64)


def _values(part: Array | Read) -> Array:
    """Return the values of a part, and read them now if they are still pending."""
    return part.load_all() if isinstance(part, Read) else part


def _interleave(parts: list[Array | Read], counts: list[int]) -> Array | MixedRead:
    """Combine one field of all the sources, so that each batch has `counts` samples of them."""
    reads = [part for part in parts if isinstance(part, Read)]
    if len(reads) == len(parts):
        return MixedRead(reads, counts)
    by_batch = [
        values.reshape(-1, count, *values.shape[1:])
        for values, count in zip(map(_values, parts), counts, strict=True)
    ]
    joined = np.concatenate(by_batch, 1)
    return joined.reshape(-1, *joined.shape[2:])
