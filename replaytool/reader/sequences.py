"""Every run of steps of one length, as a lazy sequence of samples."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from replaytool.arguments import Names, as_names, integer, position
from replaytool.errors import ArgumentError, ArgumentTypeError
from replaytool.fields import Array, Sample
from replaytool.reader.batches import Batches, Places, Samples
from replaytool.reader.computed import chosen_fields, origin
from replaytool.reader.decoding import Decoding
from replaytool.reader.gather import Gather, Picks
from replaytool.reader.index import EpisodeIndex, Indexed, index_of
from replaytool.reader.passes import Schedule
from replaytool.reader.windows import Windows
from replaytool.system import cached


class Sequences(Samples):
    """A map-style data set of `{field: read-only array}` samples. See `Store.sequences`."""

    def __init__(
        self,
        store: Indexed | EpisodeIndex,
        seq_len: int,
        stride: int,
        fields: Names | None,
        pad: Sequence[int] | None,
        offsets: Mapping[str, Iterable[int]] | None,
    ) -> None:
        self._index = index = index_of(store)
        self._seq_len = integer("seq_len", seq_len, 1)
        self._stride = integer("stride", stride, 1)
        self._fields = None if fields is None else as_names("fields", fields)
        self._pad = _checked_pad(pad, self._seq_len)
        self._offsets = _checked_offsets(offsets)
        names = chosen_fields(index, self._fields, masked=self._pad is not None)
        self._windows = windows = Windows(
            index, names, self._seq_len, self._stride, self._pad, self._offsets
        )
        # Indexing a memoryview gives Python ints, which slice faster than NumPy's.
        self._stops, self._shifts = windows.stops.data, windows.shifts.data
        self._count = windows.count

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Sample:
        if type(index) is not int or not 0 <= index < self._count:
            index = position("sequence", index, self._count)
        episode = bisect_right(self._stops, index)
        start = index * self._windows.stride + self._shifts[episode]
        arrays = self._plain_arrays
        if arrays is None:
            return self._sample(episode, start)
        rows = slice(start, start + self._seq_len)
        return {name: array[rows] for name, array in arrays}

    def __getitems__(self, indices: Iterable[int]) -> list[Sample]:
        """Writable copies of several samples. PyTorch's DataLoader asks for them this way."""
        numbers = np.array([position("sequence", index, self._count) for index in indices])
        if not len(numbers):
            return []
        batch = self._load(self._locate(numbers))
        return [{name: rows[i] for name, rows in batch.items()} for i in range(len(numbers))]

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
    ) -> Batches:
        """Stack the sequences into writable batches, each sequence once an epoch.

        A batch belongs to the caller. The order is a pure function of `seed` and the epoch, and
        `epochs=None` goes on for ever. Ranks get disjoint sequences and equally many batches,
        which can leave out up to `world_size - 1` sequences of an epoch.
        """
        schedule = Schedule(batch_size, shuffle, seed, epochs, rank, world_size)
        return Batches(self, schedule, bool(drop_last))

    def __reduce__(self) -> tuple[Any, ...]:
        options = self._seq_len, self._stride, self._fields, self._pad, self._offsets
        return Sequences, (self._index, *options)

    def __repr__(self) -> str:
        steps = self._index.snapshot.steps
        shapes = []
        for group in self._windows.groups:
            for name in group.gather.names:
                found = origin(self._index, name)
                row_shape = steps[found.field].array.row_shape if found else ()
                shapes.append(f"{name} {(len(group.offsets), *row_shape)}")
        return f"<Sequences: {self._count:,} of {', '.join(shapes)}>"

    def _locate(self, numbers: Array) -> Places:
        return self._windows.locate(numbers)

    def _load(self, places: Places) -> Sample:
        return self._windows.load(*places)

    def _prefetch(self, places: Places) -> None:
        self._windows.prefetch(*places)

    def _options(self) -> dict[str, Any]:
        return {
            "store": self._index.fingerprint(),
            "seq_len": self._seq_len,
            "stride": self._stride,
            "fields": self._fields,
            "pad": self._pad and list(self._pad),
            "offsets": self._offsets,
        }

    @cached
    def _plain_arrays(self) -> list[tuple[str, Array]] | None:
        """Each field's whole array, if a sample is nothing but one slice of each."""
        steps = self._index.snapshot.steps
        if self._pad or self._offsets:
            return None
        arrays = []
        for name in self._windows.names:
            array = steps[name].resident if name in steps else None
            if array is None:
                return None
            arrays.append((name, array))
        return arrays

    @cached
    def _gathers(self) -> dict[str, Gather]:
        return {name: Gather(self._index, [name]) for name in self._windows.names}

    def _sample(self, episode: int, start: int) -> Sample:
        """A sample with a view for each field whose rows lie in order on disk."""
        windows, index = self._windows, self._index
        first = int(index.starts[episode])
        stop = first + int(index.lengths[episode])
        sample: Sample = {}
        steps, decoding = index.snapshot.steps, Decoding(index.snapshot.threads)
        for group in windows.groups:
            wanted = start + group.offsets
            rows = np.minimum(np.maximum(wanted, first), first + windows.lengths[episode] - 1)
            low, high = int(rows[0]), int(rows[-1]) + 1
            in_order = bool((rows[1:] - rows[:-1] == 1).all())
            for name in group.gather.names:
                found = origin(index, name)
                is_plain = in_order and found and not steps[found.field].is_encoded
                if found and is_plain and high + (shift := found.is_successor) <= stop:
                    sample[name] = steps[found.field].read(low + shift, high + shift)
                else:
                    sample |= self._gathers[name].begin(Picks(rows, np.array([episode])), decoding)
            if group.mask:
                sample[group.mask] = rows == wanted
        decoding.finish()
        for values in sample.values():
            values.flags.writeable = False
        return sample


def _checked_pad(pad: Sequence[int] | None, seq_len: int) -> tuple[int, int] | None:
    if pad is None:
        return None
    if not isinstance(pad, tuple | list) or len(pad) != 2:
        raise ArgumentTypeError(f"pad takes two numbers, (before, after), not {pad!r}.")
    # Any more, and a sequence could consist of padding alone.
    return integer("pad[0]", pad[0], 0, seq_len - 1), integer("pad[1]", pad[1], 0, seq_len - 1)


def _checked_offsets(offsets: Mapping[str, Iterable[int]] | None) -> dict[str, list[int]]:
    if offsets is None:
        return {}
    lists = offsets.values() if isinstance(offsets, Mapping) else [None]
    if not all(isinstance(rows, Iterable) for rows in lists):
        raise ArgumentTypeError(f'offsets takes a dict like {{"action": [0, 1]}}, not {offsets!r}.')
    checked = {
        name: [integer(f"An offset of {name!r}", row, -(2**40), 2**40) for row in rows]
        for name, rows in offsets.items()
    }
    for name, rows in checked.items():
        if not rows:
            raise ArgumentError(f"offsets[{name!r}] is empty. List at least one row, such as [0].")
    return checked
