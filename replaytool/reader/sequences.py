"""`Sequences`, the dataset of fixed-length runs of steps that `Store.sequences` returns.

This module checks the arguments, and reads single sequences as views of the store's files where
it can. `windows` works out which rows each sequence covers, and `batches` makes batches of them.
"""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from replaytool.arguments import Names, as_names, fraction, integer, plain_text, position
from replaytool.errors import ArgumentError, ArgumentTypeError
from replaytool.fields import Array, Sample, is_under
from replaytool.lazy import cached
from replaytool.reader.batch_plan import BatchPlan, Parts, Read
from replaytool.reader.batches import Batches
from replaytool.reader.computed import chosen_fields, origin
from replaytool.reader.index import EpisodeIndex, Indexed, index_of
from replaytool.reader.passes import Schedule
from replaytool.reader.samples import Samples, is_zero_fill
from replaytool.reader.windows import Windows
from replaytool.wording import short_repr


class Sequences(Samples):
    """A map-style dataset of runs of consecutive steps, each from within one episode.

    Get one from `Store.sequences`, which describes the options. `sequences[i]` is a dict from
    field names to read-only arrays of shape `(seq_len, ...)`. To train, loop over `batches(...)`,
    or pass the dataset to a PyTorch DataLoader. It pickles as a path and its options, so it is
    cheap to send to worker processes.
    """

    _noun = "sequence"

    def __init__(
        self,
        store: Indexed | EpisodeIndex,
        seq_len: int,
        stride: int,
        fields: Names | None,
        pad: Sequence[int] | None,
        offsets: Mapping[str, Iterable[int]] | None,
        gamma: float = 1.0,
        fill: str = "edge",
    ) -> None:
        self._index = index = index_of(store)
        self._seq_len = integer("seq_len", seq_len, 1)
        self._stride = integer("stride", stride, 1)
        self._fields = None if fields is None else as_names("fields", fields)
        self._pad = _checked_pad(pad, self._seq_len)
        self._offsets = _checked_offsets(offsets)
        self._gamma = fraction("gamma", gamma)
        self._fill = plain_text(fill)
        self._windows = windows = Windows(
            index,
            names=chosen_fields(index, self._fields, masked=self._pad is not None),
            seq_len=self._seq_len,
            stride=self._stride,
            pad=self._pad,
            offsets=self._offsets,
            gamma=self._gamma,
            zero_fill=is_zero_fill(fill),
        )
        self._starts = starts = windows.starts
        self._rows_per_sample = sum(len(group.offsets) for group in windows.groups)
        self._names = windows.names
        offsets_read = np.concatenate([group.offsets for group in windows.groups])
        has_next = any(is_under(name, "next_observation") for name in windows.names)
        self._reach = -int(offsets_read.min()), int(offsets_read.max()) + has_next
        # Indexing a memoryview gives Python ints, which slice faster than NumPy's.
        self._stops = starts.ranges.stops.data
        self._shifts = starts.shifts.data
        self._count = starts.count

    def __getitem__(self, index: int) -> Sample:
        """Return one sequence.

        Args:
            index: The sequence's number. A negative one counts from the end.

        Returns:
            A dict from field names to read-only arrays, whose first axis is time. An array is a
            view of the store's files if the field is uncompressed and memory-mapped, and its rows
            are consecutive. Copy it before you change it or make a tensor of it.

        Raises:
            ReplayError: If there is no such sequence. It is also an `IndexError`.
        """
        if type(index) is not int or not 0 <= index < self._count:
            index = position("sequence", index, self._count)
        episode = bisect_right(self._stops, index)
        start = index * self._starts.stride + self._shifts[episode]
        arrays = self._sliceable_arrays
        if arrays is None:
            return self._sample(episode, start)
        rows = slice(start, start + self._seq_len)
        return {name: array[rows] for name, array in arrays}

    def __iter__(self) -> Iterator[Sample]:
        return map(self.__getitem__, range(self._count))

    def batches(
        self,
        batch_size: int,
        shuffle: bool = True,
        seed: int = 0,
        epochs: int | None = 1,
        drop_last: bool = False,
        rank: int = 0,
        world_size: int = 1,
        weights: npt.ArrayLike | None = None,
        shuffle_bytes: float | None = None,
    ) -> Batches:
        """Return an iterable of batches, which has every sequence once in each epoch.

        The order depends only on the seed, the epoch and the options. It is the same on every
        machine, and in later releases.

        Args:
            batch_size: The number of sequences in a batch, on each rank.
            shuffle: Whether to shuffle each epoch. Otherwise the sequences come in order.
            seed: The seed of the shuffle. Use the same seed on every rank.
            epochs: How many epochs one loop over the result covers. None means that it never ends.
            drop_last: Whether to drop an epoch's last batch if it is smaller than `batch_size`.
            rank: This process's number in distributed training, from 0 to `world_size - 1`.
            world_size: The number of processes. They get different sequences and equally many
                batches, which can leave out up to `world_size - 1` sequences of an epoch.
            weights: A non-negative number for each step of the store, in the order of
                `Store.array`, or one for each episode, which applies to all its steps. Sequences
                are then drawn with replacement, in proportion to the weight of their first step
                that is not padding. An epoch has as many sequences as it has without weights.
            shuffle_bytes: Shuffle the store's files, and then the samples within about this many
                bytes of them at a time, so that a store can be far larger than its cache. Ranks
                then read mostly different files. None shuffles all the samples together.

        Returns:
            A `Batches`, which yields dicts from field names to writable arrays of shape
            `(batch_size, seq_len, ...)`.

        Raises:
            ReplayError: If an argument is invalid, if a rank would get no batch, or if two of
                `weights`, `shuffle_bytes` and `shuffle=False` are combined.
        """
        schedule = Schedule(batch_size, shuffle, seed, epochs, rank, world_size)
        return Batches(
            self, schedule, bool(drop_last), weights, None, shuffle_bytes
        )._warn_if_thrashing()

    def __reduce__(self) -> tuple[Any, ...]:
        return Sequences, (
            self._index,
            self._seq_len,
            self._stride,
            self._fields,
            self._pad,
            self._offsets,
            self._gamma,
            self._fill,
        )

    def __repr__(self) -> str:
        columns = self._index.snapshot.steps
        shapes = []
        for group in self._windows.groups:
            for name in group.gather.names:
                found = origin(self._index, name)
                row_shape = columns[found.field].array.row_shape if found else ()
                shapes.append(f"{name} {(len(group.offsets), *row_shape)}")
        return f"<Sequences: {self._count:,} of {', '.join(shapes)}>"

    def _parts(self, episodes: Array, starts: Array) -> Parts:
        return self._windows.parts(episodes, starts)

    def _options(self) -> dict[str, Any]:
        options: dict[str, Any] = {
            "store": self._index.fingerprint(),
            "seq_len": self._seq_len,
            "stride": self._stride,
            "fields": self._fields,
            "pad": None if self._pad is None else list(self._pad),
            "offsets": self._offsets,
        }
        # These defaults are left out, because the saved states of release 0.1.0 have neither key.
        if self._gamma != 1:
            options["gamma"] = self._gamma
        if self._fill != "edge":
            options["fill"] = self._fill
        return options

    @cached
    def _sliceable_arrays(self) -> list[tuple[str, Array]] | None:
        """Each field's whole array, if a sample is just one slice of each, and otherwise None."""
        columns = self._index.snapshot.steps
        if self._pad or self._offsets:
            return None
        arrays = []
        for name in self._windows.names:
            array = columns[name].resident if name in columns else None
            if array is None:
                return None
            arrays.append((name, array))
        return arrays

    def _sample(self, episode: int, start: int) -> Sample:
        """Return one read-only sample, with views where they are possible and copies elsewhere."""
        parts = self._parts(np.array([episode], np.int64), np.array([start], np.int64))
        views = {}
        to_copy = {}
        for name, part in parts.items():
            view = _as_view(part)
            if view is None:
                to_copy[name] = part
            else:
                views[name] = view
        copies = BatchPlan(to_copy, self._index.snapshot.threads).load()
        sample = {}
        for group in self._windows.groups:
            for name in group.gather.names:
                sample[name] = views[name] if name in views else copies[name][0]
            if group.mask:
                sample[group.mask] = copies[group.mask][0]
        for values in sample.values():
            values.flags.writeable = False
        return sample


def _as_view(part: Array | Read) -> Array | None:
    """Return one sample's field if it is just consecutive uncompressed rows, and otherwise None."""
    if not isinstance(part, Read) or part.column.is_encoded or part.finals is not None:
        return None
    rows = part.rows[0].tolist()
    has_zeros = part.zeroed is not None and part.zeroed.any()
    if has_zeros or rows != list(range(rows[0], rows[0] + len(rows))):
        return None
    return part.column.read(rows[0], rows[-1] + 1)


def _checked_pad(pad: Sequence[int] | None, seq_len: int) -> tuple[int, int] | None:
    """Check the `pad` argument, and return it as two ints."""
    if pad is None:
        return None
    if not isinstance(pad, tuple | list) or len(pad) != 2:
        raise ArgumentTypeError(
            f"pad must be two numbers of steps, not {short_repr(pad)}",
            remedy=f"Pass (before, after), such as pad=(0, {seq_len - 1})",
        )
    # With any more padding, a sequence could consist of padding alone.
    return integer("pad[0]", pad[0], 0, seq_len - 1), integer("pad[1]", pad[1], 0, seq_len - 1)


def _checked_offsets(offsets: Mapping[str, Iterable[int]] | None) -> dict[str, list[int]]:
    """Check the `offsets` argument, and return it as a dict of non-empty lists of ints."""
    if offsets is None:
        return {}
    if not isinstance(offsets, Mapping) or not all(
        isinstance(rows, Iterable) for rows in offsets.values()
    ):
        raise ArgumentTypeError(
            f"offsets must be a dict of lists of integers, not {short_repr(offsets)}",
            remedy='Pass something like offsets={"action": [0, 1]}',
        )
    checked = {
        plain_text(name): [integer(f"An offset of {name!r}", row, -(2**40), 2**40) for row in rows]
        for name, rows in offsets.items()
    }
    for name, rows in checked.items():
        if not rows:
            raise ArgumentError(
                f"offsets[{name!r}] is empty", remedy="List at least one offset, such as [0]"
            )
    return checked
