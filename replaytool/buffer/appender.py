"""Writing new steps into a replay buffer's records, and linking them to their episodes.

A step continues its environment's last one if that did not end the episode, and if its next
observation equals this step's observation. The two steps then share a state record.

There are two ways to add a batch, with the same result. Steps that fit wholly in their records are
added with a few NumPy calls. Those that have frames, and small batches, are added one at a time.
"""

from collections import OrderedDict
from collections.abc import Sequence
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from replaytool.buffer.frames import Written, read_member, write_array
from replaytool.buffer.segments import Segment
from replaytool.buffer.step_layout import Layout, Steps
from replaytool.buffer.table import Table
from replaytool.fields import Array, flatten

_FEW_STEPS = 6  # below this, a loop is faster than NumPy
# Each environment's last observation is kept in memory up to this total, and otherwise read again.
_MAX_REMEMBERED_BYTES = 64 << 20
_REMEMBERED_OVERHEAD = 1 << 10


class Checked(NamedTuple):
    """Steps whose values have been checked, as an array for each member of their records."""

    steps: Steps
    observation: list[Array]
    taken: list[Array]
    next_observation: list[Array]

    @property
    def groups(self) -> Sequence[list[Array]]:
        return self.observation, self.taken, self.next_observation

    @classmethod
    def of(cls, steps: Steps, layout: Layout) -> "Checked":
        """Check steps against a layout, and raise ArgumentError if they do not fit it."""
        leading = (len(steps.envs),) if steps.is_batch else ()
        observed = layout.observed
        return cls(
            steps,
            observed.arrays(flatten(steps.observation, "observation"), leading),
            layout.taken.arrays(steps.other_fields(), leading),
            observed.arrays(flatten(steps.next_observation, "observation"), leading, "next_"),
        )


class Links(NamedTuple):
    """Each environment's new last row, and the `rows` that continue the `previous` ones."""

    last_rows: dict[int, int]
    previous: Any
    rows: Any


class _Observation(NamedTuple):
    """An observation that has been stored: the number of its state record, and its arrays."""

    state: int
    arrays: list[Written]


class Appender:
    """The writer of a ring's records. It remembers the last step of each open episode.

    Args:
        layout: The buffer's layout.
        steps: Its step records.
        states: Its state records.
        capacity: Its capacity.
    """

    def __init__(self, layout: Layout, steps: Table, states: Table, capacity: int) -> None:
        self._layout = layout
        self._steps = steps
        self._states = states
        self._capacity = capacity
        self._last_rows: dict[int, int] = {}  # by environment; -1 if its episode has ended
        # The next observation of some of those rows, by row, with the oldest first.
        self._remembered: OrderedDict[int, _Observation] = OrderedDict()
        size = sum(kind.nbytes for kind in layout.schema.values()) + _REMEMBERED_OVERHEAD
        self._max_remembered = max(1, _MAX_REMEMBERED_BYTES // size)

    def forget_before(self, first: int) -> None:
        """Forget the environments whose last step is before the row `first`."""
        self._last_rows = {env: row for env, row in self._last_rows.items() if row >= first}
        while self._remembered and next(iter(self._remembered)) < first:
            self._remembered.popitem(last=False)

    def end_episode(self, env: int) -> None:
        """Make an environment's next step start an episode, whatever its observation is."""
        self._last_rows.pop(env, None)

    def write(self, checked: Checked, first: int, stop: int, segments: Sequence[Segment]) -> Links:
        """Write records from the row `stop` on. They count only once `link` has been called."""
        if self._steps.stop != stop:  # an earlier call was interrupted
            self._steps.stop = stop
            self._remembered.clear()
        steps = checked.steps
        has_frames = self._layout.observed.has_frames or self._layout.taken.has_frames
        if steps.is_batch and len(steps.envs) >= _FEW_STEPS and not has_frames:
            return self._write_together(checked, first, segments)
        envs, terminated, truncated = steps.envs, steps.terminated, steps.truncated
        if steps.is_batch:
            envs, terminated, truncated = envs.tolist(), terminated.tolist(), truncated.tolist()
        links = Links({}, [], [])
        groups: Sequence[list[Array]] = checked.groups
        for number, flags in enumerate(zip(envs, terminated, truncated, strict=True)):
            if steps.is_batch:
                groups = [[each[number, ...] for each in group] for group in checked.groups]
            self._write_step(groups, flags, first, segments, links)
        return links

    def link(self, links: Links) -> None:
        """Join the steps that `write` has written to the steps before them."""
        self._last_rows.update(links.last_rows)
        if isinstance(links.previous, list):
            for previous, row in zip(links.previous, links.rows, strict=True):
                self._steps.set("following", previous, row)
        else:
            self._steps.set("following", links.previous, links.rows)

    def _write_step(
        self,
        groups: Sequence[list[Array]],
        flags: tuple[int, bool, bool],
        first: int,
        segments: Sequence[Segment],
        links: Links,
    ) -> None:
        """Write one step, given its environment and its two endings as `flags`."""
        observation, taken, next_observation = groups
        env, terminated, truncated = flags
        row = self._steps.stop
        previous = links.last_rows.get(env, self._last_rows.get(env, -1))
        before = None
        if previous >= max(first, row - self._capacity):
            before = self._remembered.pop(previous, None) or self._recall(previous, segments)
        if before is None or not all(map(Written.equals, before.arrays, observation)):
            previous = -1
        if before is None or previous < 0 or not _is_within(before, _oldest_usable(segments)):
            before = self._write_observation(observation, before, segments)
        after = self._write_observation(next_observation, before, segments)
        values: list[Any] = taken
        if self._layout.taken.has_frames:
            values = [
                write_array(array, member.frames, None, segments[-1], 0).locations
                if member.frames
                else array
                for array, member in zip(taken, self._layout.taken.members, strict=True)
            ]
        record = (before.state, after.state, previous, -1, *flags, *values)
        self._steps.append(record, min(first, segments[-1].row))
        if previous >= 0:
            links.previous.append(previous)
            links.rows.append(row)
        if terminated or truncated:
            links.last_rows[env] = -1
            return
        links.last_rows[env] = row
        self._remembered[row] = after
        if len(self._remembered) > self._max_remembered:
            self._remembered.popitem(last=False)

    def _write_observation(
        self, arrays: list[Array], earlier: _Observation | None, segments: Sequence[Segment]
    ) -> _Observation:
        """Write a state record, and those of its frames that the `earlier` observation lacks."""
        oldest = _oldest_usable(segments).offset
        written = []
        record: list[Any] = []
        for number, member in enumerate(self._layout.observed.members):
            known = earlier.arrays[number] if earlier else None
            written.append(write_array(arrays[number], member.frames, known, segments[-1], oldest))
            record.append(written[-1].locations if member.frames else arrays[number])
        return _Observation(self._states.append(tuple(record), segments[0].state), written)

    def _recall(self, row: int, segments: Sequence[Segment]) -> _Observation:
        """Read a row's next observation again."""
        state = self._steps.get("next_state", row)
        record = self._states.since(state, state + 1)
        arrays = [
            Written(
                (),
                read_member(record, member, segments).tobytes(),
                record[member.name][0].tolist() if member.frames else [],
            )
            for member in self._layout.observed.members
        ]
        return _Observation(state, arrays)

    def _write_together(self, checked: Checked, first: int, segments: Sequence[Segment]) -> Links:
        """Write a batch of steps that have no frames."""
        layout, steps, states = self._layout, self._steps, self._states
        envs, terminated, truncated = (
            checked.steps.envs,
            checked.steps.terminated,
            checked.steps.truncated,
        )
        count = len(envs)
        env_list = envs.tolist()
        rows = np.arange(steps.stop, steps.stop + count, dtype=np.int64)
        open_rows = np.where(terminated | truncated, -1, rows)
        last_rows = dict(zip(env_list, open_rows.tolist(), strict=True))
        previous = np.fromiter(map(self._last_rows.get, env_list, repeat(-1)), np.int64, count)
        if len(last_rows) < count:  # an environment has several steps in this batch
            order = np.argsort(envs, kind="stable")
            repeats = np.flatnonzero(envs[order[1:]] == envs[order[:-1]])
            previous[order[repeats + 1]] = open_rows[order[repeats]]

        next_states = np.arange(states.stop, states.stop + count, dtype=np.int64)
        states.extend(_records(checked.next_observation, layout.state), segments[0].state)
        shared = np.where(
            previous >= rows[0],
            previous + (next_states[0] - rows[0]),
            steps.column("next_state", previous),
        )
        observations = _records(checked.observation, layout.state)
        previous[previous < np.maximum(first, rows - self._capacity)] = -1
        previous[_unequal_records(observations, states.take(shared))] = -1
        fresh = np.flatnonzero((previous < 0) | (shared < _oldest_usable(segments).state))
        shared[fresh] = np.arange(states.stop, states.stop + len(fresh), dtype=np.int64)
        states.extend(observations.take(fresh), segments[0].state)

        columns = [shared, next_states, previous, -1, envs, terminated, truncated, *checked.taken]
        steps.extend(_records(columns, layout.step), min(first, segments[-1].row))
        is_linked = previous >= 0
        return Links(last_rows, previous[is_linked], rows[is_linked])


def _oldest_usable(segments: Sequence[Segment]) -> Segment:
    """Return the oldest segment that a new step may refer to. Older ones are deleted before it."""
    return segments[max(0, len(segments) - 2)]


def _is_within(observation: _Observation, oldest: Segment) -> bool:
    """Return whether an observation's record and frames are all in this segment or a later one."""
    return observation.state >= oldest.state and all(
        min(array.locations)[0] >= oldest.offset for array in observation.arrays if array.locations
    )


def _records(columns: Sequence[Any], dtype: np.dtype[Any]) -> Array:
    """Return records that have these values for their members."""
    records = np.empty(len(columns[0]), dtype)
    for name, values in zip(dtype.names or (), columns, strict=True):
        records[name] = values
    return records


def _unequal_records(first: Array, second: Array) -> Array:
    """Return the positions, with repeats, at which two arrays of records differ in any bit."""
    word = next(size for size in (8, 4, 2, 1) if first.itemsize % size == 0)
    positions = np.flatnonzero(first.view(f"u{word}") != second.view(f"u{word}"))
    return positions // (first.itemsize // word)
