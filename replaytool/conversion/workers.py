"""Running jobs in this process, on local workers, or on the user's executor."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Executor, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from replaytool import interrupts
from replaytool.conversion.heartbeat import Heartbeats
from replaytool.conversion.pool import Pool
from replaytool.errors import ReplayError, require

T = TypeVar("T")

_TICK_SECONDS = 0.2
_AHEAD_PER_WORKER = 4


class WorkerDiedError(ReplayError):
    """A worker was killed, or the cluster was lost."""


class Workers:
    """`readers` decode replays and `writers` write shards. None means: here, one at a time."""

    def __init__(self, readers: Executor | None, writers: Executor | None, size: int) -> None:
        self.size = size
        self._readers, self._writers = readers, writers
        self._roll: Heartbeats | None = None
        self._futures: set[Future[Any]] = set()

    def read(self, jobs: Iterable[Callable[..., T]], tick: Callable[[int], None]) -> Iterator[T]:
        """The jobs' results in order, with only a few run ahead, so the spools stay small.

        `tick` is told how many steps the unfinished jobs have read.
        """
        if self._readers is None:
            yield from (job(tick) for job in jobs)
            return
        coming, pending = iter(jobs), deque[Future[T]]()
        while True:
            for job in itertools.islice(coming, _AHEAD_PER_WORKER * self.size - len(pending)):
                pending.append(self._submit(self._readers, partial(_read, self._roll, job)))
            if not pending:
                return
            _await(pending[0], lambda: tick(self._roll.steps() if self._roll else 0))
            yield self._result(pending.popleft())

    def write(self, jobs: Sequence[Callable[[], T]]) -> list[T]:
        if self._writers is None:
            return [_write(None, job) for job in jobs]
        futures = [self._submit(self._writers, partial(_write, self._roll, job)) for job in jobs]
        return list(map(self._result, futures))

    @contextmanager
    def _working(self, scratch: Path | None) -> Iterator["Workers"]:
        """When the block ends, no job is writing, and none ever will."""
        if scratch is not None and self._writers is not None:
            self._roll = Heartbeats.open(scratch)
        try:
            yield self
        finally:
            if isinstance(self._readers, Pool):
                self._readers.shutdown()
            if self._roll is not None:
                self._roll.close(lambda: not all(future.done() for future in self._futures))
            wait([future for future in self._futures if not future.done() and not future.cancel()])

    def _submit(self, executor: Executor, job: Callable[[], T]) -> Future[T]:
        try:
            future = executor.submit(_call, job)
        except BrokenExecutor as error:
            raise _died(error) from error
        self._futures.add(future)
        return future

    def _result(self, future: Future[T]) -> T:
        _await(future)
        try:
            return future.result()
        except Exception as error:
            # Dask's errors are recognised by name, since it may not be installed.
            kind = type(error)
            lost = kind.__module__.startswith("distributed") or "Cancelled" in kind.__name__
            if isinstance(error, BrokenExecutor) or lost:
                raise _died(error) from error
            raise
        finally:
            if future.done():
                self._futures.discard(future)


def _await(future: Future[Any], meanwhile: Callable[[], None] = lambda: None) -> None:
    """In short waits, since Ctrl-C cannot break one on Windows."""
    while not (future.done() or wait([future], _TICK_SECONDS).done):
        interrupts.check()
        meanwhile()


def _call(job: Callable[[], T]) -> T:
    """Run a job. This gives an executor a plain function to call, whatever the job is."""
    return job()


def _read(roll: Heartbeats | None, job: Callable[..., T]) -> T:
    if roll is None:
        return job()
    with roll.signed() as tick:
        return job(tick)


def _write(roll: Heartbeats | None, job: Callable[[], T]) -> T:
    interrupts.check()
    with roll.signed() if roll else nullcontext():
        return job()


def _died(error: Exception) -> WorkerDiedError:
    return WorkerDiedError(
        f"A worker died ({error}), perhaps for lack of memory. Run the same command again to "
        "carry on, with fewer --jobs if it recurs."
    )


@contextmanager
def start_workers(
    jobs: int,
    num_jobs: int,
    executor: Executor | None = None,
    scheduler: str | None = None,
    scratch: Path | None = None,
) -> Iterator[Workers]:
    """`num_jobs` is how much reading there is: a single piece needs no other process.

    `scratch` is where the jobs will write, if they do.
    """
    with ExitStack() as stack:
        if scheduler is not None:
            client = stack.enter_context(_connect(scheduler))
            cluster = client.get_executor(pure=False)
            workers = Workers(cluster, cluster, max(jobs, sum(client.nthreads().values())))
        elif executor is not None:
            workers = Workers(executor, executor, max(jobs, getattr(executor, "_max_workers", 8)))
        elif jobs == 1:
            workers = Workers(None, None, 1)
        else:
            # Copying, Zstd and checksums release the GIL, so threads suffice for the shards.
            threads = stack.enter_context(ThreadPoolExecutor(jobs))
            pool = stack.enter_context(Pool(min(jobs, num_jobs))) if num_jobs > 1 else None
            workers = Workers(pool, threads, jobs)
        yield stack.enter_context(workers._working(scratch))


def _connect(address: str) -> Any:
    distributed = require("distributed", "dask")
    try:
        return distributed.Client(address, timeout=10, set_as_default=False)
    except (OSError, ValueError) as error:
        raise ReplayError(
            f"{address}: no Dask scheduler answers there ({error}). Start one with "
            "`dask scheduler`, and pass the address it prints."
        ) from error
