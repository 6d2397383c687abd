"""The arithmetic of sequences: how many there are, where each lies, and which rows it covers."""

from typing import NamedTuple

import numpy as np

from replaytool.errors import ArgumentError
from replaytool.fields import Array, is_under, select_fields
from replaytool.reader.batch_plan import Parts
from replaytool.reader.computed import available_fields, usable_lengths
from replaytool.reader.gather import Gather, RowSelection
from replaytool.reader.index import EpisodeIndex
from replaytool.reader.search import Ranges

_TILE = 128


class Starts:
    """Where each sample starts. They are computed, not listed, so memory goes by the episodes.

    An episode has `counts` samples, `stride` rows apart, from `before` rows ahead of its first.
    """

    def __init__(
        self, index: EpisodeIndex, counts: Array, stride: int = 1, before: int = 0
    ) -> None:
        self.index, self.stride = index, stride
        self.ranges = Ranges(np.cumsum(counts))
        self.count = self.ranges.total
        # Sample n of the whole set starts at row `n * stride + shifts[its episode]`.
        shifts = counts - self.ranges.stops
        shifts *= stride
        shifts += index.starts
        shifts -= before
        self.shifts: Array = shifts

    def locate(self, numbers: Array) -> tuple[Array, Array]:
        """The episode and the first row of these samples."""
        episodes = self.ranges.find(numbers)
        rows = self.shifts.take(episodes)
        rows += numbers if self.stride == 1 else numbers * self.stride
        return episodes, rows


class Group(NamedTuple):
    """Fields that cover the same rows, given relative to the sequence's start."""

    offsets: Array
    gather: Gather
    mask: str | None


class Windows:
    """With `is_zero`, rows outside the episode are zeros, and otherwise they repeat its edge."""

    def __init__(
        self,
        index: EpisodeIndex,
        names: list[str],
        seq_len: int,
        stride: int,
        pad: tuple[int, int] | None,
        offsets: dict[str, list[int]],
        gamma: float,
        is_zero: bool,
    ) -> None:
        self.index, self.is_zero = index, is_zero
        named = select_fields(offsets, available_fields(index)) if offsets else []
        self.names = list(dict.fromkeys([*names, *named]))
        self.lengths = usable_lengths(index, self.names)
        before, after = pad or (0, 0)
        longest = int(self.lengths.max())
        if not longest or seq_len > longest + before + after:
            raise ArgumentError(
                f"No episode is long enough for sequences of {seq_len} steps: the longest gives "
                f"{longest}. Use a length of at most {longest + before + after}, or more padding."
            )
        self.groups = _group(index, self.names, seq_len, pad is not None, offsets, gamma)
        # Any longer stride picks the same sequences, and could overflow.
        stride = min(stride, longest + before + after)
        counts = self.lengths + (before + after - seq_len + stride)
        if stride > 1:
            counts //= stride
        np.maximum(counts, 0, out=counts)
        if pad:
            counts[self.lengths == 0] = 0
        self.starts = Starts(index, counts, stride, before)

    def parts(self, episodes: Array, starts: Array) -> Parts:
        parts: Parts = {}
        for group in self.groups:
            picks, mask = self.picks(group, episodes, starts)
            parts |= group.gather.parts(picks)
            if group.mask and mask is not None:
                parts[group.mask] = mask
        return parts

    def picks(
        self, group: Group, episodes: Array, starts: Array
    ) -> tuple[RowSelection, Array | None]:
        """The rows of a group, and which of them are real."""
        rows = spread(starts, group.offsets)
        if not group.mask:
            return RowSelection(rows, episodes[:, None]), None
        firsts = self.index.starts.take(episodes)
        mask = keep_inside(
            rows, starts, group.offsets, firsts, firsts + self.lengths.take(episodes) - 1
        )
        return RowSelection(rows, episodes[:, None], ~mask if self.is_zero else None), mask


def spread(starts: Array, offsets: Array) -> Array:
    """`starts[:, None] + offsets`, which NumPy would add in one short run for each start."""
    if len(offsets) == 1 or len(starts) % _TILE:
        return np.add.outer(starts, offsets)
    rows = starts.repeat(len(offsets)).reshape(-1, _TILE * len(offsets))
    rows += np.tile(offsets, _TILE)
    return rows.reshape(len(starts), -1)


def keep_inside(rows: Array, starts: Array, offsets: Array, firsts: Array, lasts: Array) -> Array:
    """Move each sample's rows to within its limits, and return which were there already."""
    mask = np.ones(rows.shape, bool)
    near = np.flatnonzero((starts + offsets.min() < firsts) | (starts + offsets.max() > lasts))
    if len(near):  # as a rule, few are
        wanted = rows[near]
        rows[near] = inside = np.minimum(np.maximum(wanted, firsts[near, None]), lasts[near, None])
        mask[near] = inside == wanted
    return mask


def _group(
    index: EpisodeIndex,
    names: list[str],
    seq_len: int,
    padded: bool,
    offsets: dict[str, list[int]],
    gamma: float,
) -> list[Group]:
    members: dict[str | None, list[str]] = {key: [] for key in (None, *offsets)}
    for name in names:
        # A field under two keys follows the more specific one.
        owners = [key for key in offsets if is_under(name, key)]
        members[max(owners, key=len, default=None)].append(name)
    gathers = {key: Gather(index, own, gamma) for key, own in members.items()}
    groups = [Group(np.arange(seq_len, dtype=np.int64), gathers[None], "mask" if padded else None)]
    return groups + [
        Group(np.array(r, np.int64), gathers[key], f"mask/{key}") for key, r in offsets.items()
    ]
