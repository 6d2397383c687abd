"""`mix`, which makes batches with a fixed share of samples from each of several sources.

A source is the sequences or transitions of one store or subset, such as expert demonstrations in
one source and random play in another. `Mixture` has the sources and their shares, and
`MixedBatches` is the endless stream of their batches. `alignment` works out how the sources' fields
fit together, and `mixed_plan` copies them.
"""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NoReturn, cast

import numpy as np
import numpy.typing as npt

from replaytool.arguments import Names, flag
from replaytool.errors import ArgumentError, ArgumentTypeError, ReplayWarning
from replaytool.fields import Array, Field, Fields, is_observation, select_fields
from replaytool.reader.alignment import SOURCE_INDEX, Alignment, checked_maps
from replaytool.reader.batch_plan import Parts, Read
from replaytool.reader.batches import block_sizes
from replaytool.reader.goals import Goal, Goals
from replaytool.reader.mixed_plan import MixedArrays, MixedPlan, MixedRead
from replaytool.reader.order import Permutation
from replaytool.reader.passes import (
    FOR_A_DATA_LOADER,
    BatchIterable,
    PlannedBatch,
    Position,
    Schedule,
)
from replaytool.reader.samples import Samples, warn_if_thrashing
from replaytool.reader.shard_shuffle import (
    ShardOrder,
    ShardShuffle,
    checked_shuffle_bytes,
    mark_windows,
)
from replaytool.reader.statistics import Statistics, field_statistics, padded_statistics
from replaytool.reader.transitions import Transitions
from replaytool.reader.weights import checked_weights
from replaytool.wording import counted, list_some, short_repr


def mix(
    sources: Iterable[Samples],
    weights: npt.ArrayLike | None = None,
    maps: Iterable[Mapping[str, str]] | None = None,
    pad: bool = False,
) -> "Mixture":
    """Combine several stores, so that every batch has a fixed share of samples from each.

    For example:

        mixture = mix([expert.transitions(), random.transitions()], weights=[0.75, 0.25])
        for batch in itertools.islice(mixture.batches(256), 10_000):
            ...

    Args:
        sources: A list of `store.transitions(...)`, or a list of `store.sequences(...)`. Without
            `pad`, their samples must have the same keys, shapes and dtypes, after any renaming.
        weights: Each source's share of a batch. They need not add up to 1, and a source with the
            weight 0 is not used. By default the shares are equal, whatever the sources' sizes.
        maps: A dict for each source, from new names to old ones, such as
            `[{}, {"observation/top": "observation/cam"}]`. An old name is a stored field or a
            group. Next observations, goals and masks are renamed with their fields.
        pad: Whether the sources may have different fields, as different robots do. A field that a
            source lacks is zeros, and a shorter vector is padded with zeros. Each such field adds
            the key "present/<name>", which is false on those zeros. Its shape is `(batch_size,)`,
            or `(batch_size, length)` for a padded vector. Differing dtypes are widened to one that
            changes no value. Images must still have one size and dtype.

    Returns:
        A `Mixture`. Call its `batches` method to get the batches.

    Raises:
        ReplayError: If the sources' samples do not fit together, if a map names a field that its
            source does not read, or if there is not one non-negative weight for each source, with
            at least one above 0.

    Warns:
        ReplayWarning: If the sources label the elements of a field differently, such as a robot's
            joints. The code is "mix-different-element-names".
    """
    return Mixture(sources, weights, maps, pad)


class Mixture:
    """Several sources of samples, each with its share of a batch. Get one from `mix`."""

    def __init__(
        self,
        sources: Iterable[Samples],
        weights: npt.ArrayLike | None,
        maps: Iterable[Mapping[str, str]] | None = None,
        pad: bool = False,
    ) -> None:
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
        self._maps = checked_maps(maps, len(sources))
        self._pad = flag(
            "pad", pad, "Pass pad=True. To pad in time, use store.sequences(pad=(before, after))"
        )
        self._alignment = Alignment(sources, self._maps, self._pad)
        self._fields = _merged_fields(self._alignment)

    @property
    def fields(self) -> Mapping[str, Field]:
        """The stored fields that the batches hold, with their names, shapes and dtypes in the mix.

        A text field has the categories of all the sources. Decode a batch's text with these
        fields, and not with those of one store: `mixture.fields[name].decode(batch[name])`.
        """
        return self._fields

    def statistics(self, fields: Names | None = None) -> list[Statistics]:
        """Compute each source's own statistics, under the names and shapes of the mix.

        Pass the result to `normalize`, `unnormalize` or `save_statistics`.

        Args:
            fields: A name or a list of names from `Mixture.fields`. None means all of them. Text is
                left out, because its codes differ between the stores and the mix.

        Returns:
            For each source, what `Store.statistics` returns for its episodes. Padding has zeros
            for statistics, and so has a field that the source lacks, whose "count" is 0.

        Raises:
            ReplayError: If a name is not that of a field of the mix, or if a field is complex.
        """
        names = self._fields if fields is None else select_fields(fields, self._fields)
        numeric = [self._fields[name] for name in names if self._fields[name].categories is None]
        by_source: list[Statistics] = []
        for source, own in zip(self._sources, self._alignment.fields, strict=True):
            by_source.append({})
            for field in numeric:
                stored = own.get(field.name)
                figures = field_statistics(source._index, stored.name) if stored else None
                by_source[-1][field.name] = padded_statistics(figures, field)
        return by_source

    def batches(
        self,
        batch_size: int,
        seed: int = 0,
        rank: int = 0,
        world_size: int = 1,
        goals: Mapping[str, Goal] | None = None,
        shuffle_bytes: float | None = None,
    ) -> "MixedBatches":
        """Return an endless stream of shuffled batches.

        Every batch has each source's share, rounded to a number of samples, in the order of the
        sources. A source that runs out of samples is shuffled again.

        Args:
            batch_size: The number of samples in a batch, from all the sources together.
            seed: The seed of the shuffle. Use the same seed on every rank.
            rank: This process's number in distributed training, from 0 to `world_size - 1`.
            world_size: The number of processes, which divide each source's samples among them.
            goals: For transitions, a dict from names to `Goal` objects, as in
                `Transitions.batches`. A sample's goals come from its own source.
            shuffle_bytes: As in `Sequences.batches`. The sources divide it by their shares.

        Returns:
            An iterable of dicts from field names to writable arrays of shape `(batch_size, ...)`.
            The extra key "source_index" has the position of each sample's source in the list.
            It has no `len()`, but can be resumed with `state_dict` and `load_state_dict`.

        Raises:
            ReplayError: If an argument is out of range, if a source with a weight above 0 would
                get no sample in a batch, or if goals come with sequences or with no observation.
        """
        schedule = Schedule(batch_size, True, seed, None, rank, world_size)
        return MixedBatches(self, schedule, goals, shuffle_bytes)._warn_if_thrashing()

    def __len__(self) -> NoReturn:
        """Raise a `TypeError` that explains why this cannot be a DataLoader's dataset."""
        raise ArgumentTypeError(
            "A mix has no len(), and cannot be given to a DataLoader, because it only makes whole "
            "batches",
            remedy=f"Get them with batches = mixture.batches(batch_size). {FOR_A_DATA_LOADER}",
        )

    def __bool__(self) -> bool:
        return True  # otherwise Python would call `__len__`

    def __reduce__(self) -> tuple[Any, ...]:
        return Mixture, (self._sources, self._weights.tolist(), self._maps, self._pad)

    def __repr__(self) -> str:
        shares = self._weights / self._weights.sum()
        pairs = zip(shares, self._sources, strict=True)
        return f"<Mixture: {', '.join(f'{share:.0%} of {source!r}' for share, source in pairs)}>"


def _merged_fields(alignment: Alignment) -> dict[str, Field]:
    """Return the fields of a mixture, with the longest shape and all the text of its sources."""
    merged = Fields()
    for name in dict.fromkeys(name for fields in alignment.fields for name in fields):
        fields = [own[name] for own in alignment.fields if name in own]
        widest = max(fields, key=lambda field: field.shape)
        merged[name] = replace(
            widest,
            name=name,
            dtype=np.result_type(*(field.dtype for field in fields)),
            categories=alignment.categories.get(name),
            names=_element_names(name, fields, widest.shape),
        )
    return merged


def _element_names(name: str, fields: list[Field], shape: tuple[int, ...]) -> list[str] | None:
    """Return the labels of a field's elements, or None unless the sources agree on them all."""
    all_names = [field.names for field in fields if field.names]
    longest = max(all_names, key=len, default=[])
    if conflicting := [other for other in all_names if other != longest[: len(other)]]:
        first, second = (
            list_some([short_repr(label, 60) for label in labels], 8)
            for labels in (longest, conflicting[0])
        )
        text = (
            f"The sources of the mix give the elements of {name!r} different names: "
            f"[{first}] in one, and [{second}] in another. Elements are mixed by position, not by "
            "name, so check that each position means the same in every store."
        )
        warnings.warn(ReplayWarning(text, code="mix-different-element-names"), stacklevel=5)
        return None
    return longest if any(field.names and field.shape == shape for field in fields) else None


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

    def __init__(
        self,
        mixture: Mixture,
        schedule: Schedule,
        goals: Mapping[str, Goal] | None = None,
        shuffle_bytes: float | None = None,
    ) -> None:
        super().__init__(schedule)
        self._mixture = mixture
        counts = _samples_per_source(mixture._weights, schedule.batch_size)
        self._counts = {number: count for number, count in enumerate(counts) if count}
        self._goals = [] if goals is None else _goal_samplers(mixture._sources, goals)
        self._alignment = alignment = (
            Alignment(mixture._sources, mixture._maps, mixture._pad, self._goals)
            if self._goals
            else mixture._alignment
        )
        shares = list(self._counts.values())
        self._arrays = {key: MixedArrays(kind, shares) for key, kind in alignment.kinds.items()}
        sources = np.arange(len(counts), dtype=np.int64).repeat(counts)
        self._constants = {key: rows[sources] for key, rows in alignment.present.items()}
        self._constants[SOURCE_INDEX] = sources
        self._shuffle_bytes = window = checked_shuffle_bytes(shuffle_bytes)
        self._shards = {
            number: ShardShuffle(
                mixture._sources[number], window * count // schedule.batch_size, schedule.world_size
            )
            for number, count in self._counts.items()
            if window is not None
        }

    def _warn_if_thrashing(self) -> "MixedBatches":
        """Return these batches, after a warning if they are scattered over too many files."""
        if not self._shards or any(goals.has_random for goals in self._goals):
            for number in self._counts:
                warn_if_thrashing(self._mixture._sources[number])
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        goals = self._goals[0]._goals if self._goals else None
        arguments = self._mixture, self._schedule, goals, self._shuffle_bytes
        return MixedBatches, arguments, self._progress()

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
                self._parts(number, epoch, batches_done, num_batches, order)
                for number, order in orders.items()
            ]
            reads = {
                key: MixedRead(arrays, [parts.get(key) for parts in by_source])
                for key, arrays in self._arrays.items()
            }
            plan = MixedPlan(reads, num_batches, self._constants, threads)
            for start in range(0, num_batches * size, size):
                batches_done += 1
                yield plan, slice(start, start + size), (epoch, batches_done, epoch, ())

    def _order(self, number: int, epoch: int) -> Callable[[int], Permutation | ShardOrder]:
        """Return a function from a cycle's number to this source's shuffle in that cycle.

        A cycle uses each of the source's samples once.
        """
        key = self._schedule.seed, epoch, number
        if self._shards:
            return lru_cache(1)(partial(self._shards[number].order, *key))
        return lru_cache(1)(partial(Permutation, len(self._mixture._sources[number]), *key))

    def _parts(
        self,
        number: int,
        epoch: int,
        first_batch: int,
        num_batches: int,
        order: Callable[[int], Permutation | ShardOrder],
    ) -> Parts:
        """Return the samples that one source contributes to these batches, by the mix's keys."""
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
        own = source._parts(episodes, rows)
        positions = np.arange(start, stop, ranks, dtype=np.int64)
        if self._shards:

            def rows_near(position: int) -> list[tuple[int, int]]:
                return cast(ShardOrder, order(position // total)).rows_near(position % total)

            mark_windows(own, positions, rows_near)
        if self._goals:
            seed = self._schedule.seed
            own |= self._goals[number].parts(episodes, rows, positions, seed, epoch, number)
        parts = {key: own[entry.key] for key, entry in self._alignment.entries[number].items()}
        for key, table in self._alignment.code_tables[number].items():
            part = parts[key]
            recoded = table[part.load_all() if isinstance(part, Read) else part]
            if isinstance(part, Read) and part.zeroed is not None:
                recoded[part.zeroed] = 0  # padding is not a code, so it must not be translated
            parts[key] = recoded
        return parts

    def __len__(self) -> NoReturn:
        """Raise a `TypeError`, because the batches never end."""
        raise ArgumentTypeError(
            "The batches of a mix never end, so they have no len()",
            remedy="To take a fixed number of them, use itertools.islice(batches, count). "
            + FOR_A_DATA_LOADER,
        )

    def _count_batches(self, epochs: int) -> int:
        return len(self)

    def _options(self) -> dict[str, Any]:
        sources = [source._options() for source in self._mixture._sources]
        stores = [options.pop("store") for options in sources]
        shares = [list(pair) for pair in self._counts.items()]
        options: dict[str, Any] = {
            "sampler": "mix",
            "store": stores,
            "sources": sources,
            "shares": shares,
        }
        # The defaults are left out, because the saved states of release 0.2.0 lack these keys.
        if any(self._mixture._maps):
            options["maps"] = [dict(names) for names in self._mixture._maps]
        if self._mixture._pad:
            options["pad"] = True
        if self._shuffle_bytes is not None:
            options["shuffle_bytes"] = self._shuffle_bytes
        if self._goals:
            options["goals"] = self._goals[0].to_json()
        return options


def _goal_samplers(sources: list[Samples], goals: Mapping[str, Goal]) -> list[Goals]:
    """Return a sampler of these goals for each source."""
    transitions = [source for source in sources if isinstance(source, Transitions)]
    if len(transitions) < len(sources):
        raise ArgumentError(
            "goals were given to a mix of sequences, but only transitions take goals",
            remedy="Mix store.transitions(...), or leave goals out",
        )
    for number, source in enumerate(transitions):
        # Otherwise the goals would hold fields that the mix has no maps, text or statistics for.
        if not any(map(is_observation, source._names)):
            raise ArgumentError(
                f"goals were given, but source {number} of the mix reads no observation",
                remedy='Add "observation" to its fields',
            )
    return [Goals(source, goals) for source in transitions]
