"""Batches whose rows each play whole episodes back to back, for recurrent models."""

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

_FLAGS = [name for name, field in COMPUTED.items() if field.is_flag]
_LANE_SPAN = 1 << 44  # longer than any lane, so that `lane * _LANE_SPAN + time` sorts by both


class LaneAssignment(NamedTuple):
    """One epoch's episodes, dealt to the lanes of all ranks. Lane g belongs to rank g % world."""

    epoch: int
    loads_before: tuple[int, ...]
    loads: Array  # each lane's length so far, in steps
    keys: Array  # sorted: where in which lane each episode begins
    episodes: Array


class Lanes(BatchIterable):
    """Yields `{field: array of shape (batch_size, seq_len, ...)}`. See `Store.lanes`."""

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
        self._playable = np.flatnonzero(self._lengths)
        self._num_lanes = schedule.batch_size * schedule.world_size
        self._pass_length: int | None = None
        if len(self._playable) < schedule.world_size:
            raise ArgumentError(
                f"{len(self._playable)} episodes with these fields cannot be shared by "
                f"{schedule.world_size} ranks. Use fewer ranks, or `sequences(...).batches`."
            )

    def __reduce__(self) -> tuple[Any, ...]:
        options = self._seq_len, self._fields, self._schedule, self._gamma
        return Lanes, (self._index, *options), self._progress()

    def __repr__(self) -> str:
        shape = self._schedule.batch_size, self._seq_len
        return f"<Lanes: batches of {shape} from {len(self._playable):,} episodes>"

    def _deal(self, epoch: int, loads_before: tuple[int, ...]) -> LaneAssignment:
        """Give each episode to the lane that is shortest so far.

        When shuffling, the longest episodes are dealt first, which makes the lanes end together
        and makes the number of batches independent of the seed. Each lane is then shuffled.
        """
        schedule, episodes = self._schedule, self._playable
        lanes = np.arange(self._num_lanes, dtype=np.int64)
        if schedule.shuffle:
            episodes = episodes[shuffled(len(episodes), schedule.seed, epoch, "ties")]
            episodes = episodes[np.argsort(-self._lengths[episodes], kind="stable")]
            # Ties go to each rank in turn, so that all have work even with few episodes.
            rows = shuffled(schedule.batch_size, schedule.seed, epoch, "rows")
            ranks = shuffled(schedule.world_size, schedule.seed, epoch, "ranks")
            lanes = (rows[:, None] * schedule.world_size + ranks).ravel()
        before = np.array(loads_before or [0] * len(lanes), np.int64)
        heap = sorted(zip(before[lanes].tolist(), range(len(lanes)), strict=True))
        slots = []
        for length in self._lengths[episodes].tolist():
            load, slot = heap[0]
            heapq.heapreplace(heap, (load + length, slot))
            slots.append(slot)
        order = np.arange(len(episodes), dtype=np.int64)
        if schedule.shuffle:
            order = shuffled(len(episodes), schedule.seed, epoch, "plays")
        owners = lanes[slots]
        order = order[np.argsort(owners[order], kind="stable")]
        episodes, owners = episodes[order], owners[order]
        lengths = self._lengths[episodes]
        added = np.zeros_like(before)
        np.add.at(added, owners, lengths)
        begins = np.cumsum(lengths) - lengths + (before - np.cumsum(added) + added)[owners]
        return LaneAssignment(
            epoch, loads_before, before + added, owners * _LANE_SPAN + begins, episodes
        )

    def _deals(
        self, epoch: int, loads: tuple[int, ...], stop: int | None
    ) -> Iterator[LaneAssignment]:
        for number in itertools.count(epoch) if stop is None else range(epoch, stop):
            deal = self._deal(number, loads)
            loads = tuple(deal.loads.tolist())
            yield deal

    def _choose(self, position: Position) -> Iterator[PlannedBatch]:
        schedule, seq_len = self._schedule, self._seq_len
        stop = None if schedule.epochs is None else position.first_epoch + schedule.epochs
        coming = self._deals(position.epoch, position.loads, stop)
        live = deque(itertools.islice(coming, 1))
        lanes = np.arange(schedule.rank, self._num_lanes, schedule.world_size, dtype=np.int64)[
            :, None
        ]
        timeline = None
        for batch in itertools.count(position.batch):
            now = batch * seq_len
            while live[-1].loads.min() < now + seq_len and (deal := next(coming, None)):
                live.append(deal)
                timeline = None
            if live[-1].loads.max() <= now:
                return
            while live[0].loads.max() <= now:
                live.popleft()
            if timeline is None:
                keys = np.concatenate([deal.keys for deal in live])
                order = keys.argsort()
                timeline = keys[order], np.concatenate([deal.episodes for deal in live])[order]
            times = np.arange(now, now + seq_len, dtype=np.int64)
            after = Position(position.first_epoch, batch + 1, live[0].epoch, live[0].loads_before)
            yield self._plan(*timeline, lanes, times, live[-1].loads), slice(None), after

    def _plan(
        self, keys: Array, episodes: Array, lanes: Array, times: Array, loads: Array
    ) -> BatchPlan:
        wanted = lanes * _LANE_SPAN + times
        plays = keys.searchsorted(wanted, "right") - 1
        mask = times < loads[lanes]
        # A dry lane shows the store's first usable step, whichever epochs are in memory.
        playing = np.where(mask, episodes[plays], self._playable[0])
        steps = np.where(mask, wanted - keys[plays], 0)
        parts = self._gather.parts(RowSelection(self._index.starts[playing] + steps, playing))
        parts |= {flag: np.asarray(parts[flag]) & mask for flag in _FLAGS if flag in parts}
        return BatchPlan(parts | {"mask": mask}, self._index.snapshot.threads)

    def _count(self, epochs: int) -> int:
        if self._pass_length is None:
            [last] = deque(self._deals(0, (), epochs), maxlen=1)
            self._pass_length = -(-int(last.loads.max()) // self._seq_len)
        return self._pass_length

    def _options(self) -> dict[str, Any]:
        store = self._index.fingerprint()
        return {
            "sampler": "lanes",
            "store": store,
            "seq_len": self._seq_len,
            "fields": self._fields,
        } | ({} if self._gamma == 1 else {"gamma": self._gamma})
