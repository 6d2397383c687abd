"""Every run of steps of one length, as a lazy sequence of samples."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from replaytool.arguments import Names, as_names, fraction, integer, plain_text, position
from replaytool.errors import ArgumentError, ArgumentTypeError
from replaytool.fields import Array, Sample
from replaytool.lazy import cached
from replaytool.reader.batch_plan import BatchPlan, Parts, Read
from replaytool.reader.batches import Batches
from replaytool.reader.computed import chosen_fields, origin
from replaytool.reader.index import EpisodeIndex, Indexed, index_of
from replaytool.reader.passes import Schedule
from replaytool.reader.samples import Samples, is_zero_fill
from replaytool.reader.windows import Windows


class Sequences(Samples):
    """A map-style data set of `{field: read-only array}` samples. See `Store.sequences`."""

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
        self._gamma, self._fill = fraction("gamma", gamma), plain_text(fill)
        names = chosen_fields(index, self._fields, masked=self._pad is not None)
        shape = self._seq_len, self._stride, self._pad, self._offsets
        self._windows = windows = Windows(index, names, *shape, self._gamma, is_zero_fill(fill))
        self._starts = starts = windows.starts
        self._width = sum(len(group.offsets) for group in windows.groups)
        # Indexing a memoryview gives Python ints, which slice faster than NumPy's.
        self._stops, self._shifts = starts.ranges.stops.data, starts.shifts.data
        self._count = starts.count

    def __getitem__(self, index: int) -> Sample:
        if type(index) is not int or not 0 <= index < self._count:
            index = position("sequence", index, self._count)
        episode = bisect_right(self._stops, index)
        start = index * self._starts.stride + self._shifts[episode]
        arrays = self._plain_arrays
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
    ) -> Batches:
        """Stack the sequences into writable batches, each sequence once an epoch.

        A batch belongs to the caller. The order is a pure function of `seed` and the epoch, and
        `epochs=None` goes on for ever. Ranks get disjoint sequences and equally many batches,
        which can leave out up to `world_size - 1` sequences of an epoch.

        `weights` has a value for each step or for each episode. Sequences are then drawn with
        replacement, in proportion to the weight of their first real step.
        """
        schedule = Schedule(batch_size, shuffle, seed, epochs, rank, world_size)
        return Batches(self, schedule, bool(drop_last), weights)

    def __reduce__(self) -> tuple[Any, ...]:
        options = self._seq_len, self._stride, self._fields, self._pad, self._offsets
        return Sequences, (self._index, *options, self._gamma, self._fill)

    def __repr__(self) -> str:
        steps = self._index.snapshot.steps
        shapes = []
        for group in self._windows.groups:
            for name in group.gather.names:
                found = origin(self._index, name)
                row_shape = steps[found.field].array.row_shape if found else ()
                shapes.append(f"{name} {(len(group.offsets), *row_shape)}")
        return f"<Sequences: {self._count:,} of {', '.join(shapes)}>"

    def _parts(self, episodes: Array, starts: Array) -> Parts:
        return self._windows.parts(episodes, starts)

    def _options(self) -> dict[str, Any]:
        return {
            "store": self._index.fingerprint(),
            "seq_len": self._seq_len,
            "stride": self._stride,
            "fields": self._fields,
            "pad": self._pad and list(self._pad),
            "offsets": self._offsets,
            # Saved states of release 0.1.0 have neither.
            **({} if self._gamma == 1 else {"gamma": self._gamma}),
            **({} if self._fill == "edge" else {"fill": self._fill}),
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

    def _sample(self, episode: int, start: int) -> Sample:
        """A sample with a view for each field whose rows lie in order on disk."""
        parts = self._parts(np.array([episode], np.int64), np.array([start], np.int64))
        views = {n: v for n, part in parts.items() if (v := _view(part)) is not None}
        others = {name: part for name, part in parts.items() if name not in views}
        copies = BatchPlan(others, self._index.snapshot.threads).load()
        keys = (k for each in self._windows.groups for k in (*each.gather.names, each.mask) if k)
        sample = {key: views[key] if key in views else copies[key][0] for key in keys}
        for values in sample.values():
            values.flags.writeable = False
        return sample


def _view(part: Array | Read) -> Array | None:
    if not isinstance(part, Read) or part.column.is_encoded or part.finals is not None:
        return None
    rows, is_blank = part.rows[0].tolist(), part.blank is not None and part.blank.any()
    if is_blank or rows != list(range(rows[0], rows[0] + len(rows))):
        return None
    return part.column.read(rows[0], rows[-1] + 1)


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
        plain_text(name): [integer(f"An offset of {name!r}", row, -(2**40), 2**40) for row in rows]
        for name, rows in offsets.items()
    }
    for name, rows in checked.items():
        if not rows:
            raise ArgumentError(f"offsets[{name!r}] is empty. List at least one row, such as [0].")
    return checked
