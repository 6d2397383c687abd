"""`Lanes`, the iterable of batches for recurrent models that `Store.lanes` returns.

A lane is one index along the batch axis, followed from batch to batch. It plays whole episodes
back to back, `seq_len` steps in each batch, much as one environment of a vector environment does.
A model can therefore carry its hidden state from one batch to the next.

This module assigns each epoch's episodes to lanes, and finds the steps that each batch shows.
A lane's "load" is the number of steps assigned to it so far, and "time" counts steps along a lane.
"""

import heapq
import itertools
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from replaytool.arguments import Names, as_names, fraction, integer
from replaytool.errors import ArgumentError
from replaytool.fields import Array
from replaytool.reader.batch_plan import BatchPlan
from replaytool.reader.computed import COMPUTED, chosen_fields, usable_lengths
from replaytool.reader.gather import Gather, RowSelection
from replaytool.reader.index import EpisodeIndex, Indexed, index_of
from replaytool.reader.order import shuffled
from replaytool.reader.passes import BatchIterable, PlannedBatch, Position, Schedule
from replaytool.wording import counted

_FLAGS = [name for name, field in COMPUTED.items() if field.is_flag]
_LANE_SPAN = 1 << 44  # longer than any lane, so that `lane * _LANE_SPAN + time` sorts by both


class LaneAssignment(NamedTuple):
    """The lane and start time of each episode in one epoch, for all ranks.

    Lane number g belongs to rank `g % world_size`.
    """

    epoch: int
    loads_before: tuple[int, ...]  # each lane's steps before this epoch; empty means all 0
    loads: Array  # each lane's steps, including this epoch's
    keys: Array  # `lane * _LANE_SPAN + start time` for each of `episodes`, sorted
    episodes: Array


class Lanes(BatchIterable):
    """An iterable of batches for recurrent models, in which each batch continues the one before.

    Get one from `Store.lanes`, which describes the options. Each batch is a dict from field names
    to writable NumPy arrays of shape `(batch_size, seq_len, ...)`. Row b of a batch follows on from
    row b of the previous batch. Reset the model's state where "is_first" is true, and multiply
    the loss by "mask", which is false on padding.

    One `for` loop over this object is a pass, which covers `epochs` epochs. The next loop moves on
    to the next epoch, even if the previous loop was left early. `len()` is the number of batches
    in a pass. Use `set_epoch` to choose the epoch, and `state_dict` and `load_state_dict` to resume
    from a checkpoint.
    """

    def __init__(
        self,
        store: Indexed | EpisodeIndex,
        seq_len: int,
        fields: Names | None,
        schedule: Schedule,
        gamma: float = 1.0,
    ) -> None:
        super().__init__(schedule)
        self._index = index = index_of(store)
        self._seq_len = integer("seq_len", seq_len, 1)
        self._fields = None if fields is None else as_names("fields", fields)
        names = list(dict.fromkeys([*chosen_fields(index, self._fields, masked=True), "is_first"]))
        self._gamma = fraction("gamma", gamma)
        self._gather = Gather(index, names, self._gamma)
        self._lengths = usable_lengths(index, names)
        self._usable_episodes = np.flatnonzero(self._lengths)
        self._num_lanes = schedule.batch_size * schedule.world_size
        self._pass_length: int | None = None
        usable = len(self._usable_episodes)
        if not usable:
            raise ArgumentError(
                "No step has a known next observation, because every episode has only one step, "
                "did not terminate, and has no final observation",
                remedy="Leave next_observation out of fields",
            )
        if usable < schedule.world_size:
            raise ArgumentError(
                f"{counted(usable, 'episode')} with these fields cannot be divided among "
                f"world_size={schedule.world_size} ranks, because lanes play whole episodes",
                remedy=f"Use a world_size of at most {usable}, or use store.sequences(...)",
            )

    def __reduce__(self) -> tuple[Any, ...]:
        arguments = self._index, self._seq_len, self._fields, self._schedule, self._gamma
        return Lanes, arguments, self._progress()

    def __repr__(self) -> str:
        shape = self._schedule.batch_size, self._seq_len
        return f"<Lanes: batches of {shape} from {counted(len(self._usable_episodes), 'episode')}>"

    def _assign(self, epoch: int, loads_before: tuple[int, ...]) -> LaneAssignment:
        """Give each episode of an epoch to the lane that is shortest so far.

        When shuffling, the longest episodes are assigned first. That makes the lanes end together,
        and makes the number of batches independent of the seed. Each lane is then shuffled.
        """
        schedule = self._schedule
        episodes = self._usable_episodes
        lanes = np.arange(self._num_lanes, dtype=np.int64)
        if schedule.shuffle:
            episodes = episodes[shuffled(len(episodes), schedule.seed, epoch, "ties")]
            episodes = episodes[np.argsort(-self._lengths[episodes], kind="stable")]
            # Ties go to each rank in turn, so that all have work even with few episodes.
            rows = shuffled(schedule.batch_size, schedule.seed, epoch, "rows")
            ranks = shuffled(schedule.world_size, schedule.seed, epoch, "ranks")
            lanes = (rows[:, None] * schedule.world_size + ranks).ravel()

        # Choose each episode's lane. A slot is a position in `lanes`, and breaks ties.
        before = np.array(loads_before or [0] * len(lanes), np.int64)
        heap = sorted(zip(before[lanes].tolist(), range(len(lanes)), strict=True))
        slots = []
        for length in self._lengths[episodes].tolist():
            load, slot = heap[0]
            heapq.heapreplace(heap, (load + length, slot))
            slots.append(slot)
        episode_lanes = lanes[slots]

        # Sort the episodes by lane, and within a lane by the order in which they are played.
        order = np.arange(len(episodes), dtype=np.int64)
        if schedule.shuffle:
            order = shuffled(len(episodes), schedule.seed, epoch, "plays")
        order = order[np.argsort(episode_lanes[order], kind="stable")]
        episodes = episodes[order]
        episode_lanes = episode_lanes[order]

        # The running total of lengths covers all lanes, so each lane's own start is subtracted.
        lengths = self._lengths[episodes]
        added = np.zeros_like(before)
        np.add.at(added, episode_lanes, lengths)
        lane_shifts = before - np.cumsum(added) + added
        start_times = np.cumsum(lengths) - lengths + lane_shifts[episode_lanes]
        keys = episode_lanes * _LANE_SPAN + start_times
        return LaneAssignment(epoch, loads_before, before + added, keys, episodes)

    def _assignments(
        self, epoch: int, loads: tuple[int, ...], stop: int | None
    ) -> Iterator[LaneAssignment]:
        """Yield the assignment of each epoch from `epoch` up to `stop`, or for ever."""
        epochs = itertools.count(epoch) if stop is None else range(epoch, stop)
        for number in epochs:
            assignment = self._assign(number, loads)
            loads = tuple(assignment.loads.tolist())
            yield assignment

    def _plan_batches(self, position: Position) -> Iterator[PlannedBatch]:
        schedule = self._schedule
        seq_len = self._seq_len
        stop = None if schedule.epochs is None else position.first_epoch + schedule.epochs
        upcoming = self._assignments(position.epoch, position.loads, stop)
        # Lanes reach the next epoch at different times, so a batch may span several epochs.
        active = deque(itertools.islice(upcoming, 1))
        lanes = np.arange(schedule.rank, self._num_lanes, schedule.world_size, dtype=np.int64)
        lanes = lanes[:, None]
        timeline = None
        for batch in itertools.count(position.batch):
            now = batch * seq_len
            while active[-1].loads.min() < now + seq_len:
                assignment = next(upcoming, None)
                if assignment is None:
                    break
                active.append(assignment)
                timeline = None
            if active[-1].loads.max() <= now:
                return
            while active[0].loads.max() <= now:
                active.popleft()
            if timeline is None:
                timeline = _merge_assignments(active)
            keys, episodes = timeline
            times = np.arange(now, now + seq_len, dtype=np.int64)
            oldest = active[0]
            after = Position(position.first_epoch, batch + 1, oldest.epoch, oldest.loads_before)
            yield self._plan(keys, episodes, lanes, times, active[-1].loads), slice(None), after

    def _plan(
        self, keys: Array, episodes: Array, lanes: Array, times: Array, loads: Array
    ) -> BatchPlan:
        """Return the plan for the batch that shows these lanes at these times."""
        wanted = lanes * _LANE_SPAN + times
        entries = keys.searchsorted(wanted, "right") - 1
        mask = times < loads[lanes]
        # Padding is always the first usable step, so it does not depend on which epochs are active.
        playing = np.where(mask, episodes[entries], self._usable_episodes[0])
        steps = np.where(mask, wanted - keys[entries], 0)
        parts = self._gather.parts(RowSelection(self._index.starts[playing] + steps, playing))
        parts |= {flag: np.asarray(parts[flag]) & mask for flag in _FLAGS if flag in parts}
        return BatchPlan(parts | {"mask": mask}, self._index.snapshot.threads)

    def _count_batches(self, epochs: int) -> int:
        if self._pass_length is None:
            [last] = deque(self._assignments(0, (), epochs), maxlen=1)
            self._pass_length = -(-int(last.loads.max()) // self._seq_len)
        return self._pass_length

    def _options(self) -> dict[str, Any]:
        options: dict[str, Any] = {
            "sampler": "lanes",
            "store": self._index.fingerprint(),
            "seq_len": self._seq_len,
            "fields": self._fields,
        }
        if self._gamma != 1:  # the saved states of release 0.1.0 have no gamma
            options["gamma"] = self._gamma
        return options


def _merge_assignments(assignments: deque[LaneAssignment]) -> tuple[Array, Array]:
    """Return the `keys` and `episodes` of several epochs together, sorted by key."""
    keys = np.concatenate([assignment.keys for assignment in assignments])
    episodes = np.concatenate([assignment.episodes for assignment in assignments])
    order = keys.argsort()
    return keys[order], episodes[order]
