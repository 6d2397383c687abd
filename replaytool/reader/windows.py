"""The index arithmetic of samples: how many there are, where each starts, and its rows.

`Starts` maps a sample's number to its episode and first row, for sequences and transitions alike.
`Windows` gives each sequence its window of rows, allowing for padding and for fields that have
their own `offsets`. Nothing here reads any data.
"""

from typing import NamedTuple

import numpy as np

from replaytool.arguments import as_names
from replaytool.errors import ArgumentError
from replaytool.fields import Array, is_under
from replaytool.reader.batch_plan import Parts
from replaytool.reader.computed import available_fields, select_available, usable_lengths
from replaytool.reader.gather import Gather, RowSelection
from replaytool.reader.index import EpisodeIndex
from replaytool.reader.search import Ranges
from replaytool.wording import counted

_TILE = 128


class Starts:
    """A mapping from sample numbers to the episode and the row at which each sample starts.

    Episode e has `counts[e]` samples, `stride` rows apart. The first starts `before` rows before
    the episode does. Starts are computed and not listed, so the memory that this takes depends on
    the number of episodes, and not on the number of samples.
    """

    def __init__(
        self, index: EpisodeIndex, counts: Array, stride: int = 1, before: int = 0
    ) -> None:
        self.index = index
        self.stride = stride
        self.ranges = Ranges(np.cumsum(counts))
        self.count = self.ranges.total
        # Sample n of the whole dataset starts at row `n * stride + shifts[its episode]`.
        shifts = counts - self.ranges.stops
        shifts *= stride
        shifts += index.starts
        shifts -= before
        self.shifts: Array = shifts

    def locate(self, numbers: Array) -> tuple[Array, Array]:
        """Return the episode and the first row of each of these samples."""
        episodes = self.ranges.find(numbers)
        rows = self.shifts.take(episodes)
        rows += numbers if self.stride == 1 else numbers * self.stride
        return episodes, rows


class FieldGroup(NamedTuple):
    """The fields of a sequence that cover the same rows."""

    offsets: Array  # the rows, counted from the sequence's start
    gather: Gather
    mask: str | None  # the key of the group's mask, or None if it never needs padding


class Windows:
    """The rows that each sequence covers. The arguments are those of `Store.sequences`.

    With `zero_fill`, rows outside the episode are zeros. Otherwise they repeat its nearest step.
    """

    def __init__(
        self,
        index: EpisodeIndex,
        names: list[str],
        seq_len: int,
        stride: int,
        pad: tuple[int, int] | None,
        offsets: dict[str, list[int]],
        gamma: float,
        zero_fill: bool,
    ) -> None:
        self.index = index
        self.zero_fill = zero_fill
        with_offsets = []
        if offsets:
            keys = as_names("offsets", offsets)
            with_offsets = select_available(index, keys, available_fields(index))
        self.names = list(dict.fromkeys([*names, *with_offsets]))
        self.lengths = usable_lengths(index, self.names)
        before, after = pad or (0, 0)
        longest = int(self.lengths.max())
        if not longest:
            raise ArgumentError(
                "No step has a known next observation, because every episode has only one step, "
                "did not terminate, and has no final observation",
                remedy="Leave next_observation out of fields and offsets",
            )
        longest_padded = longest + before + after
        if seq_len > longest_padded:
            raise ArgumentError(
                f"No episode is long enough for seq_len={seq_len}: the longest has "
                f"{counted(longest, 'usable step')}",
                remedy=f"Use a seq_len of at most {longest_padded}, or add padding with "
                "pad=(before, after)",
            )
        self.groups = _group_fields(index, self.names, seq_len, pad is not None, offsets, gamma)
        # Any longer stride picks the same sequences, and could overflow.
        stride = min(stride, longest_padded)
        counts = self.lengths + (before + after - seq_len + stride)
        if stride > 1:
            counts //= stride
        np.maximum(counts, 0, out=counts)
        if pad:
            counts[self.lengths == 0] = 0  # such a sequence would be nothing but padding
        self.starts = Starts(index, counts, stride, before)

    def parts(self, episodes: Array, starts: Array) -> Parts:
        """Return the fields and masks of the sequences that start at these rows."""
        parts: Parts = {}
        for group in self.groups:
            selection, mask = self._select_rows(group, episodes, starts)
            parts |= group.gather.parts(selection)
            if group.mask and mask is not None:
                parts[group.mask] = mask
        return parts

    def _select_rows(
        self, group: FieldGroup, episodes: Array, starts: Array
    ) -> tuple[RowSelection, Array | None]:
        """Return the rows of a group, and a mask of those that are not padding, if it has one."""
        rows = add_offsets(starts, group.offsets)
        if not group.mask:
            return RowSelection(rows, episodes[:, None]), None
        firsts = self.index.starts.take(episodes)
        lasts = firsts + self.lengths.take(episodes) - 1
        mask = clamp_rows(rows, starts, group.offsets, firsts, lasts)
        return RowSelection(rows, episodes[:, None], ~mask if self.zero_fill else None), mask


def add_offsets(starts: Array, offsets: Array) -> Array:
    """Return `starts[:, None] + offsets`.

    NumPy would run one short loop for each start, so long rows are added instead where possible.
    """
    if len(offsets) == 1 or len(starts) % _TILE:
        return np.add.outer(starts, offsets)
    rows = starts.repeat(len(offsets)).reshape(-1, _TILE * len(offsets))
    rows += np.tile(offsets, _TILE)
    return rows.reshape(len(starts), -1)


def clamp_rows(rows: Array, starts: Array, offsets: Array, firsts: Array, lasts: Array) -> Array:
    """Clamp each sample's `rows`, in place, to the range from its `firsts` to its `lasts`.

    `rows` must be `add_offsets(starts, offsets)`. Return a mask of the rows that did not change.
    """
    mask = np.ones(rows.shape, bool)
    # Usually only a few samples cross a limit, so only those are clamped.
    crossing = np.flatnonzero((starts + offsets.min() < firsts) | (starts + offsets.max() > lasts))
    if len(crossing):
        wanted = rows[crossing]
        clamped = np.minimum(np.maximum(wanted, firsts[crossing, None]), lasts[crossing, None])
        rows[crossing] = clamped
        mask[crossing] = clamped == wanted
    return mask


def _group_fields(
    index: EpisodeIndex,
    names: list[str],
    seq_len: int,
    padded: bool,
    offsets: dict[str, list[int]],
    gamma: float,
) -> list[FieldGroup]:
    """Return a group for the fields without offsets, and then one for each key of `offsets`."""
    members: dict[str | None, list[str]] = {key: [] for key in (None, *offsets)}
    for name in names:
        # A field that is under two keys follows the more specific one.
        keys = [key for key in offsets if is_under(name, key)]
        members[max(keys, key=len, default=None)].append(name)
    all_steps = np.arange(seq_len, dtype=np.int64)
    groups = [
        FieldGroup(all_steps, Gather(index, members[None], gamma), "mask" if padded else None)
    ]
    for key, rows in offsets.items():
        gather = Gather(index, members[key], gamma)
        groups.append(FieldGroup(np.array(rows, np.int64), gather, f"mask/{key}"))
    return groups
