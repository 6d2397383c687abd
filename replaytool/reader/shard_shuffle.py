"""The order that `shuffle_bytes` gives, in which only a few shards are needed at any time.

A store's rows are divided into "blocks", each of which is one shard of the largest field that is
read. The blocks are shuffled and divided among the ranks. Each rank then takes a few blocks at a
time, which make a "window", and shuffles all their samples together.

Two things would make a plain shuffle of blocks fetch files again and again:

- A sample near the end of a block reaches into the next. So blocks stay in "runs" of neighbours,
  and a window takes one block from each of several runs. The next window moves on along them.
- A shard of a small field covers many blocks. So the runs under a few such shards come together.

As in `order`, any change here breaks users' runs. That includes each codec's `typical_compression`.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from replaytool.arguments import byte_count
from replaytool.fields import Array
from replaytool.layout.arrays import ArraySpec
from replaytool.reader.batch_plan import Parts, Read
from replaytool.reader.order import Permutation, random_words, shuffled
from replaytool.reader.samples import Samples
from replaytool.reader.search import Ranges
from replaytool.reader.windows import Starts

_MAX_RUN_BLOCKS = 16  # a run needs one block more than it has


def checked_shuffle_bytes(given: float | None) -> int | None:
    return None if given is None else byte_count("shuffle_bytes", given, 1)


def mark_windows(
    parts: Parts, positions: Array, rows_near: Callable[[int], list[tuple[int, int]]]
) -> None:
    """Tell the reads of the samples at these positions which rows each one's window has."""
    for part in parts.values():
        if isinstance(part, Read):
            part.nearby = lambda sample: rows_near(int(positions[sample]))


class _Blocks(NamedTuple):
    """The blocks in which some sample starts, in the order of their rows.

    Listing the samples block by block gives each one an "index". `pieces` divides the indices into
    ranges of consecutive samples, and adding a range's `piece_shifts` gives their numbers.
    """

    first_indices: Array
    counts: Array  # of samples
    first_rows: Array  # the rows that each block's samples read
    stop_rows: Array
    pieces: Ranges
    piece_shifts: Array


class ShardShuffle:
    """The shuffles of one dataset, with windows of about `window_bytes`."""

    def __init__(self, samples: Samples, window_bytes: int, ranks: int) -> None:
        self._total = len(samples)
        self._ranks = ranks
        columns = samples._columns
        arrays = sorted((column.array for column in columns), key=_stored_row_bytes)
        longest = int(samples._index.lengths.max())
        back, ahead = (min(rows, longest) for rows in samples._reach)
        if any(column.has_followers for column in columns):
            back += 1  # for a key frame
        block_rows = arrays[-1].shard_rows if arrays else samples._index.snapshot.manifest.num_steps
        while block_rows <= back + ahead:
            block_rows *= 2
        self._blocks = blocks = _divide(samples._starts, block_rows, back, ahead)
        # Where samples overlap, a window also needs the block after each of its own.
        overlaps = back + ahead > 0
        block_bytes = _stored_bytes(arrays, block_rows * (2 if overlaps else 1))
        self._width = max(1, window_bytes // block_bytes)
        run_blocks = min(len(blocks.counts) // self._width, _MAX_RUN_BLOCKS)
        self._run_blocks = max(1, run_blocks) if overlaps else 1
        coarse = [array for array in arrays if array.shard_rows > block_rows]
        group_rows = coarse[-1].shard_rows if coarse else int(blocks.stop_rows.max())
        self._groups = np.unique(blocks.first_rows // group_rows, return_inverse=True)[1]
        self._groups_at_once = max(1, window_bytes // 4 // _stored_bytes(coarse, group_rows))

    def order(self, *key: object) -> "ShardOrder":
        """Return the shuffle that this key, such as `(seed, epoch)`, decides."""
        return ShardOrder(self, key)

    def _shuffled_blocks(self, key: tuple[object, ...]) -> tuple[Array, Array, Array]:
        """Return all the blocks in shuffled runs, with each one's run and its place in that run."""
        count = len(self._blocks.counts)
        # The runs start at other blocks in each epoch, so that other blocks meet in a window.
        shift = int(random_words(1, *key, "shift")[0]) % self._run_blocks
        runs, places = np.divmod(np.arange(count, dtype=np.int64) + shift, self._run_blocks)
        first_blocks = np.flatnonzero(np.diff(runs, prepend=-1))
        turns = shuffled(int(self._groups.max()) + 1, *key, "groups") // self._groups_at_once
        draws = random_words(len(first_blocks), *key, "runs")
        run_order = np.lexsort((draws, turns[self._groups[first_blocks]]))
        runs = np.argsort(run_order).astype(np.int64)[runs]
        blocks = np.argsort(runs, kind="stable")
        return blocks, runs[blocks], places[blocks]


class _Share(NamedTuple):
    """One rank's blocks in an epoch, window by window. The first and last may be partial."""

    blocks: Array
    ranges: Ranges  # of the rank's samples, by block
    shifts: Array  # from a place among those samples to an index
    block_windows: Array
    windows: Ranges  # of the rank's samples, by window


class ShardOrder:
    """One epoch's shuffle, which like a `Permutation` can be read at any positions.

    The ranks take an epoch's positions in turn, and each call must be for one rank's.
    """

    def __init__(self, shuffle: ShardShuffle, key: tuple[object, ...]) -> None:
        self._shuffle = shuffle
        self._key = key
        self._share = lru_cache(1)(lambda rank: _share(shuffle, key, rank))

    def __call__(self, positions: Array) -> Array:
        """Return the numbers of the samples at these positions, which must be increasing."""
        places, ranks = np.divmod(positions, self._shuffle._ranks)
        if not len(places):
            return places
        share = self._share(int(ranks[0]))
        windows = share.windows.find(places)
        firsts = np.flatnonzero(np.diff(windows, prepend=-1))
        for window, own in zip(windows[firsts].tolist(), np.split(places, firsts[1:]), strict=True):
            start = int(share.windows.stops[window - 1]) if window else 0
            count = int(share.windows.stops[window]) - start
            own[:] = start + Permutation(count, *self._key, int(ranks[0]), window)(own - start)
        indices = places + share.shifts.take(share.ranges.find(places))
        blocks = self._shuffle._blocks
        numbers: Array = indices + blocks.piece_shifts.take(blocks.pieces.find(indices))
        return numbers

    def rows_near(self, position: int) -> list[tuple[int, int]]:
        """Return the starts and stops of the rows that the window of this position reads."""
        place, rank = divmod(position, self._shuffle._ranks)
        share = self._share(rank)
        own = share.blocks[share.block_windows == share.windows.stops.searchsorted(place, "right")]
        blocks = self._shuffle._blocks
        return list(
            zip(blocks.first_rows[own].tolist(), blocks.stop_rows[own].tolist(), strict=True)
        )


def _share(shuffle: ShardShuffle, key: tuple[object, ...], rank: int) -> _Share:
    """Cut a rank's samples out of the shuffled blocks, and arrange them in windows."""
    blocks, runs, places = shuffle._shuffled_blocks(key)
    per_rank, extra = divmod(shuffle._total, shuffle._ranks)
    start, stop = (each * per_rank + min(each, extra) for each in (rank, rank + 1))
    stops = shuffle._blocks.counts[blocks].cumsum()
    starts = stops - shuffle._blocks.counts[blocks]
    counts = stops.clip(start, stop) - starts.clip(start, stop)
    first_indices = shuffle._blocks.first_indices[blocks] + starts.clip(start, stop) - starts
    own = np.flatnonzero(counts)
    runs = runs[own] - runs[own[0]]
    num_runs = int(runs[-1]) + 1
    num_rounds = -(-num_runs // shuffle._width)
    windows = runs * num_rounds // num_runs * shuffle._run_blocks + places[own]
    by_window = np.argsort(windows, kind="stable")
    own, windows = own[by_window], windows[by_window]
    ends = counts[own].cumsum()
    is_last = np.diff(windows, append=-1) != 0
    shifts = first_indices[own] - (ends - counts[own])
    window_numbers = is_last.cumsum() - is_last
    return _Share(blocks[own], Ranges(ends), shifts, window_numbers, Ranges(ends[is_last]))


def _divide(starts: Starts, block_rows: int, back: int, ahead: int) -> _Blocks:
    """Give each sample to the block of the first row that it reads."""
    index = starts.index
    counts = np.diff(starts.ranges.stops, prepend=0)
    episodes = np.flatnonzero(counts)

    def rows_read(numbers: Array, episodes: Array, offset: int) -> Array:
        rows: Array = numbers * starts.stride + starts.shifts[episodes] + offset
        return rows.clip(index.starts[episodes], index.lasts[episodes])

    # A "piece" is the samples of one episode that belong to one block.
    stops = starts.ranges.stops[episodes]
    first_blocks = rows_read(stops - counts[episodes], episodes, -back) // block_rows
    num_pieces = rows_read(stops - 1, episodes, -back) // block_rows - first_blocks + 1
    steps = np.arange(num_pieces.sum(), dtype=np.int64)
    steps -= (num_pieces.cumsum() - num_pieces).repeat(num_pieces)
    episodes, blocks = episodes.repeat(num_pieces), first_blocks.repeat(num_pieces) + steps
    firsts = -((starts.shifts[episodes] - back - blocks * block_rows) // starts.stride)
    firsts = np.where(steps == 0, starts.ranges.stops[episodes] - counts[episodes], firsts)
    sizes = np.diff(firsts, append=starts.count)
    kept = np.flatnonzero(sizes)
    kept = kept[np.argsort(blocks[kept], kind="stable")]
    episodes, blocks, firsts, sizes = (each[kept] for each in (episodes, blocks, firsts, sizes))

    ends = sizes.cumsum()
    heads = np.flatnonzero(np.diff(blocks, prepend=-1))
    return _Blocks(
        first_indices=(ends - sizes)[heads],
        counts=np.add.reduceat(sizes, heads),
        first_rows=np.minimum.reduceat(rows_read(firsts, episodes, -back), heads),
        stop_rows=np.maximum.reduceat(rows_read(firsts + sizes - 1, episodes, ahead), heads) + 1,
        pieces=Ranges(ends),
        piece_shifts=firsts - (ends - sizes),
    )


def _stored_row_bytes(array: ArraySpec) -> float:
    return array.row_bytes / array.codec.typical_compression


def _stored_bytes(arrays: Sequence[ArraySpec], rows: int) -> int:
    """Estimate the size of this many rows from the manifest alone, so that any copy agrees."""
    return max(1, sum(rows * a.row_bytes // a.codec.typical_compression for a in arrays))
