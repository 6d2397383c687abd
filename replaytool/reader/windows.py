"""The arithmetic of sequences: how many there are, where each lies, and which rows it covers."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from replaytool.errors import ArgumentError
from replaytool.fields import Array, Sample, expand, is_under
from replaytool.reader.computed import available_fields, usable_lengths
from replaytool.reader.decoding import Decoding
from replaytool.reader.gather import Gather, Picks
from replaytool.reader.index import EpisodeIndex
from replaytool.system import cached

_MANY = 2048
_MAX_GUESSES = 1 << 17


class Group(NamedTuple):
    """Fields that cover the same rows, given relative to the sequence's start."""

    offsets: Array
    gather: Gather
    mask: str | None


class Windows:
    """Positions are computed, not listed: memory grows with episodes, never with sequences."""

    def __init__(
        self,
        index: EpisodeIndex,
        names: list[str],
        seq_len: int,
        stride: int,
        pad: tuple[int, int] | None,
        offsets: dict[str, list[int]],
    ) -> None:
        self.index = index
        named = expand(offsets, available_fields(index)) if offsets else []
        self.names = list(dict.fromkeys([*names, *named]))
        self.lengths = usable_lengths(index, self.names)
        before, after = pad or (0, 0)
        longest = int(self.lengths.max())
        if not longest or seq_len > longest + before + after:
            raise ArgumentError(
                f"No episode is long enough for sequences of {seq_len} steps: the longest gives "
                f"{longest}. Use a length of at most {longest + before + after}, or more padding."
            )
        self.groups = _group(index, self.names, seq_len, pad is not None, offsets)
        self._is_plain = pad is None and not offsets
        # Any longer stride picks the same sequences, and could overflow.
        self.stride = stride = min(stride, longest + before + after)
        counts = self.lengths + (before + after - seq_len + stride)
        if stride > 1:
            counts //= stride
        np.maximum(counts, 0, out=counts)
        if pad:
            counts[self.lengths == 0] = 0
        self.stops = np.cumsum(counts)
        self.count = int(self.stops[-1])
        # Sequence n of the whole set starts at row `n * stride + shifts[its episode]`.
        counts -= self.stops
        counts *= stride
        counts += index.starts
        counts -= before
        self.shifts: Array = counts

    def locate(self, numbers: Array) -> tuple[Array, Array]:
        """The episode and the first row of these sequences, as columns."""
        if len(numbers) < _MANY:
            episodes = self.stops.searchsorted(numbers, "right")
        else:
            shift, guesses = self._guesses
            episodes = guesses.take(numbers >> shift)
            wrong = np.flatnonzero(self.stops.take(episodes) <= numbers)
            episodes[wrong] = self.stops.searchsorted(numbers[wrong], "right")
        rows = numbers * self.stride + self.shifts[episodes]
        return episodes[:, None], rows[:, None]

    @cached
    def _guesses(self) -> tuple[int, Array]:
        """The episode of every 2**shift-th sequence, since random binary searches are slow."""
        shift = (self.count // min(_MAX_GUESSES, 64 * len(self.stops))).bit_length()
        return shift, self.stops.searchsorted(np.arange(0, self.count, 1 << shift), "right")

    def load(self, episodes: Array, starts: Array) -> Sample:
        if self._is_plain:  # the general way takes as long as copying a small batch
            offsets, gather, _ = self.groups[0]
            return gather(Picks(starts + offsets if len(offsets) > 1 else starts, episodes))
        batch: Sample = {}
        decoding = Decoding(self.index.snapshot.threads)
        for group, picks, mask in self._picks(episodes, starts):
            batch |= group.gather.begin(picks, decoding)
            if group.mask and mask is not None:
                batch[group.mask] = mask
        decoding.finish()
        return batch

    def prefetch(self, episodes: Array, starts: Array) -> None:
        for group, picks, _ in self._picks(episodes, starts):
            group.gather.prefetch(picks)

    def _picks(self, episodes: Array, starts: Array) -> Iterator[tuple[Group, Picks, Array | None]]:
        for group in self.groups:
            rows, mask = starts + group.offsets, None
            if group.mask:
                first = self.index.starts[episodes]
                inside = np.minimum(np.maximum(rows, first), first + self.lengths[episodes] - 1)
                rows, mask = inside, inside == rows
            yield group, Picks(rows, episodes), mask


def _group(
    index: EpisodeIndex, names: list[str], seq_len: int, padded: bool, offsets: dict[str, list[int]]
) -> list[Group]:
    members: dict[str | None, list[str]] = {key: [] for key in (None, *offsets)}
    for name in names:
        # A field under two keys follows the more specific one.
        owners = [key for key in offsets if is_under(name, key)]
        members[max(owners, key=len, default=None)].append(name)
    groups = [Group(np.arange(seq_len), Gather(index, members[None]), "mask" if padded else None)]
    for key, rows in offsets.items():
        groups.append(Group(np.array(rows), Gather(index, members[key]), f"mask/{key}"))
    return groups
