"""Finding the later steps of an episode or an environment, among rows that interleave them.

Sorted by environment, the steps of each episode are next to each other. Sorting a whole buffer for
every batch would be slow, so `Timeline` keeps the older rows sorted, and sorts only the newest
ones again. It is built when sequences or goals are first sampled, and takes 8 bytes a step.
"""

import numpy as np

from replaytool.buffer.table import Table
from replaytool.fields import Array

# The older rows are sorted again when the newer ones exceed both this and 1/64 of all rows.
_MIN_NEWER_ROWS = 1024


class _Sorted:
    """The rows from `start` to `stop`, sorted by environment. A rank is a place in that order."""

    def __init__(self, steps: Table, start: int, stop: int) -> None:
        self.start = start
        self.stop = stop
        pieces = steps.pieces(start, stop)
        envs = np.concatenate([piece["env"] for piece in pieces])
        dtype = np.int32 if stop - start < 2**31 else np.int64
        self._order: Array = np.argsort(envs, kind="stable").astype(dtype)
        self._ranks = np.empty_like(self._order)
        self._ranks[self._order] = np.arange(stop - start, dtype=dtype)
        envs = envs[self._order]
        is_first = np.concatenate([piece["previous"] < 0 for piece in pieces])[self._order]
        is_new_env = np.r_[True, envs[1:] != envs[:-1]][: len(envs)]
        self.env_starts = np.flatnonzero(is_new_env)
        self.envs = envs[self.env_starts]
        self.continues = ~is_first[self.env_starts]  # whether each goes on from an older row
        self._env_stops = np.r_[self.env_starts[1:], len(envs)]
        self._episode_stops = np.r_[np.flatnonzero(is_new_env | is_first)[1:], len(envs)]

    def ranks_of(self, rows: Array) -> Array:
        return np.asarray(self._ranks[rows - self.start], np.int64)

    def rows_at(self, ranks: Array) -> Array:
        return self._order[ranks].astype(np.int64) + self.start

    def steps_after(self, ranks: Array, cross_episodes: bool) -> Array:
        """Return how many of these rows come later in the same episode, or the same environment."""
        stops = self._env_stops if cross_episodes else self._episode_stops
        return np.asarray(stops[np.searchsorted(stops, ranks, "right")] - ranks - 1)


class Futures:
    """The steps that follow each of some rows, in its episode or its environment.

    Attributes:
        counts: How many there are for each row, up to the newest step.
    """

    def __init__(
        self, older: _Sorted, newer: _Sorted, rows: Array, envs: Array, cross_episodes: bool
    ) -> None:
        self._older = older
        self._newer = newer
        is_older = rows < older.stop
        # A row's run has a part among the older rows, then among the newer. Either may be empty.
        self._older_ranks = np.zeros(len(rows), np.int64)
        self._older_ranks[is_older] = ranks = older.ranks_of(rows[is_older])
        self._older_lengths = np.zeros(len(rows), np.int64)
        self._older_lengths[is_older] = older.steps_after(ranks, cross_episodes) + 1
        self._newer_ranks = np.zeros(len(rows), np.int64)
        self._newer_ranks[~is_older] = newer.ranks_of(rows[~is_older])
        has_newer = ~is_older
        if len(newer.envs):
            found = np.searchsorted(newer.envs, envs[is_older]).clip(max=len(newer.envs) - 1)
            goes_on = newer.envs[found] == envs[is_older]
            if not cross_episodes:
                reaches_end = self._older_lengths[is_older] > older.steps_after(ranks, True)
                goes_on &= reaches_end & newer.continues[found]
            has_newer[is_older] = goes_on
            self._newer_ranks[is_older] = newer.env_starts[found]
        self.counts = self._older_lengths - 1
        self.counts[has_newer] += (
            newer.steps_after(self._newer_ranks[has_newer], cross_episodes) + 1
        )

    def rows(self, offsets: Array) -> Array:
        """Return the rows that are this many steps later. The last axis runs over the rows."""
        beyond = offsets - self._older_lengths
        is_older = beyond < 0
        rows = np.empty(beyond.shape, np.int64)
        rows[is_older] = self._older.rows_at((self._older_ranks + offsets)[is_older])
        rows[~is_older] = self._newer.rows_at((self._newer_ranks + beyond)[~is_older])
        return rows


class Timeline:
    """The order of the steps in a table of step records, kept up to date on demand."""

    def __init__(self, steps: Table) -> None:
        self._steps = steps
        self._older = self._newer = _Sorted(steps, 0, 0)

    def futures(self, rows: Array, first: int, stop: int, cross_episodes: bool) -> Futures:
        """Return the steps that follow some rows, given that the buffer holds `first` to `stop`."""
        if self._newer.stop != stop:
            num_newer = stop - self._older.stop
            if self._older.stop <= first or num_newer > max(_MIN_NEWER_ROWS, (stop - first) // 64):
                self._older = _Sorted(self._steps, first, stop)
            self._newer = _Sorted(self._steps, self._older.stop, stop)
        envs = self._steps.column("env", rows)
        return Futures(self._older, self._newer, rows, envs, cross_episodes)
