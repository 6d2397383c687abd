"""What `batches` and `lanes` share: passes over epochs, saved positions, and reading ahead."""

import itertools
import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple, NoReturn, TypeAlias

from replaytool import system
from replaytool.arguments import integer
from replaytool.errors import ArgumentError, ArgumentTypeError
from replaytool.fields import Sample
from replaytool.reader.batch_plan import BatchPlan

_READ_AHEAD = 2
_COLD_FOR = 3
_CHECK_EVERY = 8

# A batch of a plan, and the position after it, as a plain tuple since that is made faster.
PlannedBatch: TypeAlias = tuple[BatchPlan, slice, tuple[int, int, int, tuple[int, ...]]]


@dataclass
class Schedule:
    """The checked options that decide which data comes when, and to whom."""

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
                raise ArgumentError(f"epochs={self.epochs}. Pass at least 1, or None for no end.")
        self.world_size = integer("world_size", self.world_size, 1)
        self.rank = integer("rank", self.rank, 0, self.world_size - 1)


class Position(NamedTuple):
    """A place in a pass. `loads` are the lanes' lengths before `epoch`; batches have none."""

    first_epoch: int
    batch: int
    epoch: int
    loads: tuple[int, ...] = ()

    @classmethod
    def start(cls, epoch: int) -> "Position":
        return cls(epoch, 0, epoch)


class BatchIterable(ABC):
    """An iterable of batches. Like a DataLoader, it can be iterated again and again."""

    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule
        self._position = Position.start(0)
        self._running = False

    @property
    def _position(self) -> Position:
        return Position(*self._reached)

    @_position.setter
    def _position(self, position: Position) -> None:
        self._reached: tuple[int, int, int, tuple[int, ...]] = position

    @abstractmethod
    def _choose(self, position: Position) -> Iterator[PlannedBatch]:
        """Each batch from `position` on."""

    @abstractmethod
    def _count(self, epochs: int) -> int:
        """The number of batches in a pass of this many epochs."""

    @abstractmethod
    def _options(self) -> dict[str, Any]:
        """Whatever decides the order, apart from the schedule, as JSON values."""

    def __len__(self) -> int:
        """The batches in a whole pass. It is the same for every pass, seed and rank."""
        if self._schedule.epochs is None:
            raise ArgumentTypeError("With epochs=None there is no length. Pass a number of epochs.")
        return self._count(self._schedule.epochs)

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, index: object) -> NoReturn:
        raise ArgumentTypeError(
            f"{type(self).__name__} cannot be indexed. Loop over them directly, since they need no "
            "DataLoader. To use one all the same, pass it store.sequences(...) and a batch_size."
        )

    def __iter__(self) -> Iterator[Sample]:
        if self._running:
            self._position = Position.start(self._position.epoch + 1)
        self._running = True
        return self._run(self._position)

    def _run(self, start: Position) -> Iterator[Sample]:
        choices = self._choose(start)
        ahead: deque[PlannedBatch] = deque()
        cold, unchecked, blocks_read = 0, 0, system.blocks_read()
        while choice := (ahead.popleft() if ahead else next(choices, None)):
            batch = choice[0].load(choice[1])
            # Hints cost time when the data is cached, so give them only while the disk is busy.
            if cold or (unchecked := unchecked - 1) < 0:
                before, blocks_read, unchecked = blocks_read, system.blocks_read(), _CHECK_EVERY
                cold = _COLD_FOR if blocks_read > before else cold and cold - 1
            if cold:
                for coming in itertools.islice(choices, _READ_AHEAD - len(ahead)):
                    coming[0].prefetch(coming[1])
                    ahead.append(coming)
            self._reached = choice[2]
            yield batch
            del batch  # so that its memory is free for the next one, if the caller is done too
            if cold:
                choice[0].warm()
        self._position = Position.start(start.first_epoch + (self._schedule.epochs or 0))
        self._running = False

    def set_epoch(self, epoch: int) -> None:
        """Start the next pass at this epoch. A position just loaded for that pass is kept."""
        epoch = integer("epoch", epoch)
        if self._running or epoch != self._position.first_epoch:
            self._position, self._running = Position.start(epoch), False

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch given, as JSON values. It is the same on every rank."""
        position = self._position._asdict() | {"loads": list(self._position.loads)}
        return {"options": self._identity(), **position}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass carry on from where `state` was taken."""
        try:
            theirs = dict(state["options"])
            numbers = [integer(key, state[key]) for key in ("first_epoch", "batch", "epoch")]
            loads = tuple(integer("loads", load) for load in state["loads"])
        except (KeyError, TypeError, ValueError) as error:
            raise ArgumentError("This is not a state. Pass what state_dict() returned.") from error
        identity = self._identity()
        for key in identity | theirs:
            if theirs.get(key) == (ours := identity.get(key)):
                continue
            if key == "store":
                raise ArgumentError(
                    "The state is from another store or subset, or from before an append. "
                    "Open the store it came from, or start afresh with set_epoch()."
                )
            is_plain = key != "weights" and key in identity and key in theirs
            told = f"{key}={theirs.get(key)!r}, not {ours!r}" if is_plain else f"other {key}"
            raise ArgumentError(
                f"The state was saved with {told}. "
                "Use the same options, or start afresh with set_epoch()."
            )
        position, schedule = Position(numbers[0], numbers[1], numbers[2], loads), self._schedule
        in_pass = 0 <= position.epoch - position.first_epoch < (schedule.epochs or math.inf)
        if not in_pass or len(loads) not in (0, schedule.batch_size * schedule.world_size):
            raise ArgumentError("This state was changed. Pass what state_dict() returned.")
        self._position, self._running = position, False

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._position, self._running = state["_position"], state["_running"]

    def _progress(self) -> dict[str, Any]:
        return {"_position": self._position, "_running": self._running}

    def _identity(self) -> dict[str, Any]:
        schedule = asdict(self._schedule)
        del schedule["rank"]  # ranks move in step, so one rank's checkpoint serves them all
        return self._options() | schedule
