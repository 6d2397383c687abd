"""`BatchIterable`, the base class that gives every iterable of batches its loop and checkpoints.

A "pass" is one `for` loop over such an iterable, and covers one or more epochs. The subclasses
(`Batches`, `Lanes` and `MixedBatches`) decide what each batch holds. This module loads the batches,
reads ahead while data is coming from disk, and tracks the position that `state_dict` saves.
`shared_passes` divides the same passes among the workers of a DataLoader.
"""

import itertools
import math
import weakref
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple, NoReturn, Protocol, TypeAlias

from replaytool import system
from replaytool.arguments import integer
from replaytool.errors import ArgumentError, ArgumentTypeError
from replaytool.fields import Sample
from replaytool.reader.batch_plan import BatchPlan
from replaytool.wording import short_repr

# These are all numbers of batches.
_READ_AHEAD = 2  # how many are prefetched
_KEEP_PREFETCHING_FOR = 3  # how long prefetching goes on after the disk was last read
_CHECK_DISK_EVERY = 8  # how many are skipped between checks of the disk, when not prefetching

# A `Position`, or a plain tuple of its values, which is faster to create.
RawPosition: TypeAlias = tuple[int, int, int, tuple[int, ...]]
# A plan, the samples of it that make one batch, and the position after that batch.
PlannedBatch: TypeAlias = tuple[BatchPlan, slice, RawPosition]

FOR_A_DATA_LOADER = (
    "For a DataLoader, use DataLoader(replaytool.compat.torch.BatchDataset(batches), "
    "batch_size=None)"
)
_PASS_SAVED_STATE = "Pass the dict that state_dict() returned, unchanged"
_HOW_TO_START_OVER = "or skip load_state_dict and choose an epoch to start at with set_epoch"


@dataclass
class Schedule:
    """The validated options that all iterables of batches share. See `Sequences.batches`."""

    batch_size: int
    shuffle: bool
    seed: int
    epochs: int | None
    rank: int
    world_size: int

    def __post_init__(self) -> None:
        self.batch_size = integer("batch_size", self.batch_size, 1)
        self.shuffle = bool(self.shuffle)
        self.seed = integer("seed", self.seed, None)
        if self.epochs is not None:
            self.epochs = integer("epochs", self.epochs, None)
            if self.epochs < 1:
                raise ArgumentError(
                    f"epochs={self.epochs} is too small",
                    remedy="Pass at least 1, or None for batches that never end",
                )
        self.world_size = integer("world_size", self.world_size, 1)
        self.rank = integer("rank", self.rank, 0, self.world_size - 1)


class Position(NamedTuple):
    """How far a pass has got, which is all that is needed to resume it."""

    first_epoch: int  # the epoch that the pass started at
    batch: int  # how many batches the pass has given
    epoch: int  # the current epoch; for lanes, the earliest one that is still being played
    loads: tuple[int, ...] = ()  # for lanes, each lane's number of steps before `epoch`

    @classmethod
    def start(cls, epoch: int) -> "Position":
        """Return the position at the start of a pass that begins with this epoch."""
        return cls(epoch, 0, epoch)

    def state(self, options: dict[str, Any]) -> dict[str, Any]:
        """Return this position as a saved state of an iterable with these options."""
        return {"options": options, **self._asdict(), "loads": list(self.loads)}


@dataclass
class Cursor:
    """The position after the last batch that `load_batches` yielded."""

    position: RawPosition


def load_batches(upcoming: Iterator[PlannedBatch], cursor: Cursor) -> Iterator[Sample]:
    """Load and yield the planned batches, and move `cursor` past each."""
    prefetched: deque[PlannedBatch] = deque()
    prefetch_for = 0
    next_check_in = 0
    blocks_read = system.blocks_read()
    while planned := (prefetched.popleft() if prefetched else next(upcoming, None)):
        plan, samples, position = planned
        batch = plan.load(samples)
        # Prefetching wastes time when the data is cached, so do it only while the disk is busy.
        if prefetch_for or not next_check_in:
            blocks_before = blocks_read
            blocks_read = system.blocks_read()
            next_check_in = _CHECK_DISK_EVERY
            if blocks_read > blocks_before:
                prefetch_for = _KEEP_PREFETCHING_FOR
            elif prefetch_for:
                prefetch_for -= 1
        else:
            next_check_in -= 1
        if prefetch_for:
            for later in itertools.islice(upcoming, _READ_AHEAD - len(prefetched)):
                later_plan, later_samples, _ = later
                later_plan.prefetch(later_samples)
                prefetched.append(later)
        cursor.position = position
        yield batch
        del batch  # so that its memory is free for the next one, if the caller is done too
        if prefetch_for:
            plan.warm()


class Follower(Protocol):
    """Something that runs an iterable's passes elsewhere, and must know where the next starts."""

    def set_epoch(self, epoch: int) -> None: ...
    def move_to(self, position: Position) -> None: ...


class BatchIterable(ABC):
    """An iterable of batches that can be checkpointed, and looped over repeatedly."""

    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule
        self._cursor = Cursor(Position.start(0))
        self._running = False  # whether a pass has been started and not finished
        self._followers: weakref.WeakSet[Follower] = weakref.WeakSet()

    @property
    def _position(self) -> Position:
        return Position(*self._cursor.position)

    @_position.setter
    def _position(self, position: Position) -> None:
        self._cursor.position = position

    @abstractmethod
    def _plan_batches(self, position: Position) -> Iterator[PlannedBatch]:
        """Yield the plan of each batch, from `position` to the end of the pass."""

    @abstractmethod
    def _count_batches(self, epochs: int) -> int:
        """Return the number of batches in a pass of this many epochs."""

    @abstractmethod
    def _options(self) -> dict[str, Any]:
        """Return the options that decide the batches, apart from the schedule, as JSON values."""

    def __len__(self) -> int:
        """Return the number of batches in a whole pass, which is equal for all seeds and ranks.

        Raises:
            ReplayError: If `epochs` is None. It is also a `TypeError`.
        """
        if self._schedule.epochs is None:
            raise ArgumentTypeError(
                "With epochs=None the batches never end, so they have no len()",
                remedy="Pass a number of epochs, or use itertools.islice(batches, count). "
                + FOR_A_DATA_LOADER,
            )
        return self._count_batches(self._schedule.epochs)

    def __bool__(self) -> bool:
        return True  # otherwise Python would call `__len__`, which can raise

    def __getitem__(self, index: object) -> NoReturn:
        """Raise a `TypeError` that explains why this cannot be a DataLoader's dataset."""
        raise ArgumentTypeError(
            f"A {type(self).__name__} object cannot be indexed or given to a DataLoader, because "
            "it is already an iterable of batches",
            remedy=f"Loop over it directly. {FOR_A_DATA_LOADER}, or give it store.sequences(...) "
            "or store.transitions(...), and a batch_size",
        )

    def __iter__(self) -> Iterator[Sample]:
        """Start a pass: at the position that was loaded or set, or otherwise at the next epoch."""
        self._position = self._next_start()
        self._running = True
        return self._run(self._position)

    def _next_start(self) -> Position:
        """Return the position at which a loop would start now."""
        return Position.start(self._position.epoch + 1) if self._running else self._position

    def _run(self, start: Position) -> Iterator[Sample]:
        """Yield the batches of one pass, and record the position after each."""
        yield from load_batches(self._plan_batches(start), self._cursor)
        self._position = Position.start(start.first_epoch + (self._schedule.epochs or 0))
        self._running = False

    def set_epoch(self, epoch: int) -> None:
        """Make the next loop start at this epoch, as `DistributedSampler.set_epoch` does.

        This is optional, because each loop moves on to the next epoch by itself. If you have just
        loaded the state of a loop that started at this epoch, the loaded position is kept.

        Args:
            epoch: The epoch's number, from 0. Together with the seed, it decides the order.

        Raises:
            ReplayError: If `epoch` is negative, or is not an integer.
        """
        epoch = integer("epoch", epoch)
        if self._running or epoch != self._position.first_epoch:
            self._position = Position.start(epoch)
            self._running = False
        for follower in self._followers:
            follower.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last batch that was yielded, to save in a checkpoint.

        Returns:
            A small dict of JSON values, for `load_state_dict`. It is the same on every rank, so
            one rank's checkpoint serves them all.
        """
        return self._position.state(self._all_options())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next loop yield exactly the batches that were left when `state` was saved.

        The earlier batches are not read again, so resuming is fast.

        Args:
            state: What `state_dict` returned, for the same episodes and the same options. Only
                `rank` may differ.

        Raises:
            ReplayError: If the state comes from another store or subset, from before an append,
                or from other options, or if it is not a valid state. It is also a `ValueError`.
        """
        self._position = self._saved_position(state)
        self._running = False
        for follower in self._followers:
            follower.move_to(self._position)

    def _saved_position(self, state: Mapping[str, Any]) -> Position:
        """Return the position in a saved state, after checking that it is valid here."""
        try:
            saved_options = dict(state["options"])
            first_epoch = integer("first_epoch", state["first_epoch"])
            batch = integer("batch", state["batch"])
            epoch = integer("epoch", state["epoch"])
            loads = tuple(integer("loads", load) for load in state["loads"])
        except (KeyError, TypeError, ValueError) as error:
            raise ArgumentError(
                "The value given to load_state_dict is not a saved state of batches or lanes",
                remedy=_PASS_SAVED_STATE,
            ) from error
        _check_same_options(saved_options, self._all_options())
        schedule = self._schedule
        is_in_pass = 0 <= epoch - first_epoch < (schedule.epochs or math.inf)
        if not is_in_pass or len(loads) not in (0, schedule.batch_size * schedule.world_size):
            raise ArgumentError(
                "The state given to load_state_dict has an impossible position, so it was changed "
                "after it was saved",
                remedy=_PASS_SAVED_STATE,
            )
        return Position(first_epoch, batch, epoch, loads)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._position = state["_position"]
        self._running = state["_running"]

    def _progress(self) -> dict[str, Any]:
        """Return the state to pickle, which `__setstate__` restores."""
        return {"_position": self._position, "_running": self._running}

    def _all_options(self) -> dict[str, Any]:
        """Return everything that must be the same for a saved position to be valid here."""
        schedule = asdict(self._schedule)
        del schedule["rank"]  # ranks move in step, so one rank's checkpoint serves them all
        return self._options() | schedule


def _check_same_options(saved: dict[str, Any], current: dict[str, Any]) -> None:
    """Raise an error that names the first option in which a saved state differs, if any does."""
    for key in current | saved:
        if saved.get(key) == current.get(key):
            continue
        if key == "store":
            raise ArgumentError(
                "The state was saved from another store or subset, or before episodes were "
                "appended to this store",
                remedy=f"Use exactly the episodes that it was saved from, {_HOW_TO_START_OVER}",
            )
        # Weights are saved as a checksum, which would mean nothing to the user.
        if key != "weights" and key in current and key in saved:
            difference = f"{key}={short_repr(saved[key], 300)}, not {short_repr(current[key], 300)}"
        else:
            difference = f"a different value of {key}"
        raise ArgumentError(
            f"The state was saved with {difference}",
            remedy=f"Use the options that it was saved with, {_HOW_TO_START_OVER}",
        )
