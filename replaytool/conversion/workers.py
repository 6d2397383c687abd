"""Running jobs in this process, in local worker processes, or on an executor or Dask cluster.

There are two kinds of job. Reading jobs decode the sources into temporary files, and writing jobs
copy from those into the store's files. `start_workers` chooses where each kind runs, and makes sure
that no job is still writing when its block ends. Conversions and `verify` use it.
"""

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
    """A worker process was killed, or the connection to the cluster was lost."""


class Workers:
    """Runs reading jobs on the executor `readers`, and writing jobs on `writers`.

    If an executor is None, its jobs run one at a time in the calling thread. `size` is the number
    of jobs that can run at once.
    """

    def __init__(self, readers: Executor | None, writers: Executor | None, size: int) -> None:
        self.size = size
        self._readers = readers
        self._writers = writers
        self._heartbeats: Heartbeats | None = None
        self._futures: set[Future[Any]] = set()

    def read(self, jobs: Iterable[Callable[..., T]], tick: Callable[[int], None]) -> Iterator[T]:
        """Run reading jobs, and yield their results in order.

        Only a few jobs run ahead of the caller, which limits their temporary files. While it waits,
        `tick` is called with the number of steps that the unfinished jobs have read.
        """
        if self._readers is None:
            yield from (job(tick) for job in jobs)
            return
        unsubmitted = iter(jobs)
        pending: deque[Future[T]] = deque()
        while True:
            for job in itertools.islice(unsubmitted, _AHEAD_PER_WORKER * self.size - len(pending)):
                pending.append(
                    self._submit(self._readers, partial(_run_reader, self._heartbeats, job))
                )
            if not pending:
                return
            _await(pending[0], lambda: tick(self._heartbeats.steps() if self._heartbeats else 0))
            yield self._result(pending.popleft())

    def write(self, jobs: Sequence[Callable[[], T]]) -> list[T]:
        """Run writing jobs, and return their results in order."""
        if self._writers is None:
            return [_run_writer(None, job) for job in jobs]
        futures = [
            self._submit(self._writers, partial(_run_writer, self._heartbeats, job)) for job in jobs
        ]
        return list(map(self._result, futures))

    @contextmanager
    def _working(self, scratch: Path | None) -> Iterator["Workers"]:
        """Cancel the jobs when the block ends, and wait until none of them can write any more."""
        if scratch is not None and self._writers is not None:
            self._heartbeats = Heartbeats.open(scratch)
        try:
            yield self
        finally:
            if isinstance(self._readers, Pool):
                self._readers.shutdown()
            if self._heartbeats is not None:
                self._heartbeats.close(lambda: not all(future.done() for future in self._futures))
            wait([future for future in self._futures if not future.done() and not future.cancel()])

    def _submit(self, executor: Executor, job: Callable[[], T]) -> Future[T]:
        try:
            future = executor.submit(_call, job)
        except BrokenExecutor as error:
            raise _worker_died(error) from error
        self._futures.add(future)
        return future

    def _result(self, future: Future[T]) -> T:
        """Wait for a job and return its result. A lost worker raises `WorkerDiedError`."""
        _await(future)
        try:
            return future.result()
        except Exception as error:
            # Dask's errors are recognised by name, because Dask may not be installed.
            kind = type(error)
            lost = kind.__module__.startswith("distributed") or "Cancelled" in kind.__name__
            if isinstance(error, BrokenExecutor) or lost:
                raise _worker_died(error) from error
            raise
        finally:
            if future.done():
                self._futures.discard(future)


def _await(future: Future[Any], meanwhile: Callable[[], None] = lambda: None) -> None:
    """Wait for a future in short intervals, because Ctrl-C cannot interrupt a wait on Windows."""
    while not (future.done() or wait([future], _TICK_SECONDS).done):
        interrupts.check()
        meanwhile()


def _call(job: Callable[[], T]) -> T:
    """Run a job. This gives an executor a plain function to call, whatever the job is."""
    return job()


def _run_reader(heartbeats: Heartbeats | None, job: Callable[..., T]) -> T:
    """Run a reading job, with a heartbeat file if the run has them."""
    if heartbeats is None:
        return job()
    with heartbeats.running() as tick:
        return job(tick)


def _run_writer(heartbeats: Heartbeats | None, job: Callable[[], T]) -> T:
    """Run a writing job, with a heartbeat file if the run has them."""
    interrupts.check()
    with heartbeats.running() if heartbeats else nullcontext():
        return job()


def _worker_died(error: Exception) -> WorkerDiedError:
    return WorkerDiedError(
        f"A worker died ({str(error)[:300]}), perhaps because it ran out of memory. Run the same "
        "command again to continue. If it happens again, use fewer --jobs."
    )


@contextmanager
def start_workers(
    jobs: int,
    num_jobs: int,
    executor: Executor | None = None,
    scheduler: str | None = None,
    scratch: Path | None = None,
) -> Iterator[Workers]:
    """Start workers for the duration of a block.

    Args:
        jobs: The number of workers that the user asked for.
        num_jobs: The number of reading jobs. A single one does not need another process.
        executor: The user's executor, if any.
        scheduler: The address of a Dask scheduler, if any.
        scratch: The folder that the jobs write to, or None if they do not write.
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
            # Copying, Zstd and checksums release the GIL, so threads are enough for writing.
            threads = stack.enter_context(ThreadPoolExecutor(jobs))
            pool = stack.enter_context(Pool(min(jobs, num_jobs))) if num_jobs > 1 else None
            workers = Workers(pool, threads, jobs)
        yield stack.enter_context(workers._working(scratch))


def _connect(address: str) -> Any:
    """Return a Dask client that is connected to the scheduler at this address."""
    distributed = require("distributed", "dask")
    try:
        return distributed.Client(address, timeout=10, set_as_default=False)
    except (OSError, ValueError) as error:
        raise ReplayError(
            f"{address}: no Dask scheduler answers there ({error}). Start one with "
            "`dask scheduler`, and pass the address it prints."
        ) from error
