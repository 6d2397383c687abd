"""Passes over an iterable of batches that several processes share, as a DataLoader's workers do.

Worker k of n loads batches k, k + n, k + 2n and so on, so taking one from each worker in turn gives
the usual order. Every worker plans all the batches, which is cheap, and loads only its own.

A worker has a copy of the iterable, and may live for one loop or for all of them. The main process
is not told when a loop starts. So the position of the next pass is kept in a small temporary file,
which the first worker of each loop moves on. A file needs no helper process, as a lock from
`multiprocessing` does under spawn, and a worker that is killed cannot leave it locked.
"""

import itertools
import os
import pickle
import tempfile
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from multiprocessing.context import get_spawning_popen
from pathlib import Path
from typing import Any

from replaytool import system
from replaytool.arguments import integer
from replaytool.errors import ReplayError
from replaytool.fields import Sample
from replaytool.reader.passes import BatchIterable, Cursor, Position, load_batches

_REMEMBERED_LOOPS = 8  # a slow worker may join its loop after later ones have started


@dataclass
class _Pass:
    """Where a pass starts, and which workers have joined it."""

    start: Position
    was_set: bool = False  # whether `set_epoch` chose the start
    workers: set[int] = field(default_factory=set)


@dataclass
class _Record:
    """What the file holds: the next pass, and the latest that were started, by their loops."""

    upcoming: _Pass
    started: dict[Hashable, _Pass] = field(default_factory=dict)


class SharedPasses:
    """The passes over `batches`, from where they now stand. It never moves `batches` itself."""

    def __init__(self, batches: BatchIterable, start: Position | None = None) -> None:
        self.batches = batches
        self._loops = 0  # how many loops this copy has joined
        descriptor, path = tempfile.mkstemp(prefix="replaytool-epoch-")
        self._path = Path(path)
        weakref.finalize(self, _remove, self._path, os.getpid())
        with open(descriptor, "wb") as file:
            pickle.dump(_Record(_Pass(start or batches._next_start())), file)
        batches._followers.add(self)

    def __reduce__(self) -> str | tuple[Any, ...]:
        if get_spawning_popen():  # a worker shares the file, as a forked one does
            return object.__new__, (SharedPasses,), vars(self)
        # Any other copy may outlive the file, or be on another machine.
        with self._record() as record:
            return SharedPasses, (self.batches, record.upcoming.start)

    def join(
        self, launch: int, worker: int, num_workers: int, transform: Callable[[Sample], Any] | None
    ) -> "Share":
        """Return one worker's share of a loop's pass, and start that pass if no other has.

        `launch` is a number that is the same in workers that were started together.
        """
        self._loops += 1
        loop = launch, num_workers, self._loops
        with self._record() as record:
            current = record.started.pop(loop, None)
            # A program that seeds PyTorch before every loop gives them all the same `launch`.
            if current is None or worker in current.workers:
                current = record.upcoming
                record.upcoming = self._pass_after(current.start)
            current.workers.add(worker)
            latest = [*record.started.items(), (loop, current)]
            record.started = dict(latest[-_REMEMBERED_LOOPS:])
        return Share(self, current, worker, num_workers, transform)

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass start at this epoch, as `BatchIterable.set_epoch` does."""
        epoch = integer("epoch", epoch)
        with self._record() as record:
            start = record.upcoming.start
            start = start if start.first_epoch == epoch else Position.start(epoch)
            record.upcoming = _Pass(start, was_set=True)

    def move_to(self, position: Position) -> None:
        """Make the next pass start at this position."""
        with self._record() as record:
            record.upcoming = _Pass(position)

    def _resume(self, position: Position, replaced: _Pass) -> None:
        """Decide what follows a pass that resumes at `position`, in place of `replaced`."""
        # If the saved pass was over, torchdata drops it and starts another loop. That is then the
        # loop for which the program has set a later epoch.
        is_later = replaced.was_set and replaced.start.first_epoch > position.first_epoch
        with self._record() as record:
            record.upcoming = _Pass(replaced.start) if is_later else self._pass_after(position)

    def _pass_after(self, position: Position) -> _Pass:
        """Return the pass that follows the one that `position` is in.

        Workers read ahead, and are not told how many of their batches were used. So this ignores
        how far the pass gets, or the order would depend on their number and their speed.
        """
        return _Pass(Position.start(position.first_epoch + (self.batches._schedule.epochs or 1)))

    @contextmanager
    def _record(self) -> Iterator[_Record]:
        """Lock and read the file, and write the record back afterwards."""
        if not self._path.exists():
            raise ReplayError(
                f"{self._path}: this file held a BatchDataset's next epoch, and has been deleted",
                remedy="Make a new BatchDataset and call set_epoch. If your system clears old "
                "temporary files, set TMPDIR to a folder that it leaves alone",
            )
        with system.waiting_for_lock(self._path) as file:
            record = pickle.load(file)
            yield record
            file.seek(0)
            file.write(pickle.dumps(record))


class Share:
    """An iterator over one worker's batches of a pass, whose state torchdata saves and restores."""

    def __init__(
        self,
        passes: SharedPasses,
        current: _Pass,
        worker: int,
        num_workers: int,
        transform: Callable[[Sample], Any] | None,
    ) -> None:
        self._passes = passes
        self._pass = current
        self._num_workers = num_workers
        self._transform = transform
        self._options: dict[str, Any] | None = None
        self._start(current.start, worker)

    def _start(self, position: Position, skip: int) -> None:
        """Go to `position`, after which `skip` batches belong to other workers."""
        self._cursor = Cursor(position)
        self._skip = skip
        upcoming = self._passes.batches._plan_batches(position)
        own = itertools.islice(upcoming, skip, None, self._num_workers)
        self._batches = load_batches(own, self._cursor)

    def __iter__(self) -> "Share":
        return self

    def __next__(self) -> Any:
        batch = next(self._batches)
        self._skip = self._num_workers - 1
        try:
            return batch if self._transform is None else self._transform(batch)
        except StopIteration as error:  # which would look like the end of this worker's batches
            raise ReplayError(
                "The transform of a BatchDataset raised StopIteration",
                remedy="Check whether it calls next() on an iterator that has run out",
            ) from error

    def state_dict(self) -> dict[str, Any]:
        """Return the position after this worker's last batch."""
        # torchdata asks after every batch, so the options are worked out only once.
        self._options = self._options or self._passes.batches._all_options()
        return Position(*self._cursor.position).state(self._options) | {"skip": self._skip}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from a saved state, which is checked as in `BatchIterable.load_state_dict`."""
        position = self._passes.batches._saved_position(state)
        self._start(position, integer("skip", state.get("skip"), 0, self._num_workers - 1))
        self._passes._resume(position, self._pass)


def _remove(path: Path, owner: int) -> None:
    """Delete the file, unless this is a forked copy of the process that made it."""
    if os.getpid() == owner:
        path.unlink(missing_ok=True)
