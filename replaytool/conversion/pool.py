"""A pool of local worker processes that cannot outlive their parent.

`workers` uses it when `jobs` is more than 1. The standard `ProcessPoolExecutor` is unsuitable: it
would leave a resource tracker running, import the user's script again in every worker, and keep its
workers after the parent is killed. Forking is unsuitable too, because it hangs once FFmpeg has run.
"""

import os
import pickle
import queue
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Executor, Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, ParamSpec, TypeVar

import cloudpickle

from replaytool import system
from replaytool.urls import sending_to_worker
from replaytool.versions import add_note

P = ParamSpec("P")
T = TypeVar("T")

_WORKER_SCRIPT = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"


class Pool(Executor):
    """An executor of new Python processes, each driven through its pipes by one thread."""

    def __init__(self, size: int) -> None:
        self._threads = ThreadPoolExecutor(size)
        self._workers: list[subprocess.Popen[bytes]] = []
        self._idle: queue.SimpleQueue[subprocess.Popen[bytes]] = queue.SimpleQueue()
        # There is a worker for each core, so extra linear algebra threads would only compete.
        environment = {**os.environ, "OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
        for _ in range(size):
            worker = subprocess.Popen(
                [sys.executable, "-c", _WORKER_SCRIPT, *sys.path],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=environment,
                **system.WITHOUT_CTRL_C,
            )
            self._workers.append(worker)
            self._idle.put(worker)

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        return self._threads.submit(self._call, (fn, args, kwargs))

    def _call(self, call: Any) -> Any:
        """Send a call to an idle worker, and return its result or raise its exception."""
        # Workers cannot import a format from the user's script, so cloudpickle sends its code.
        with sending_to_worker():
            message = cloudpickle.dumps(call)
        worker = self._idle.get()
        assert worker.stdin and worker.stdout
        try:
            pickle.dump(message, worker.stdin)
            worker.stdin.flush()
            succeeded, value = pickle.load(worker.stdout)
        except (EOFError, OSError, pickle.UnpicklingError) as error:
            raise BrokenExecutor(f"exit status {worker.wait()}") from error
        finally:
            self._idle.put(worker)
        if not succeeded:
            raise value
        return value

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Kill the workers at once, which is safe because they write only scratch files."""
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in self._workers:
            worker.kill()
        self._threads.shutdown()
        for worker in self._workers:
            # Leaving a `Popen` block closes its pipes, which can fail once the process is dead.
            with suppress(OSError), worker:
                pass
            worker.wait()


def serve() -> None:
    """Run the main loop of a worker process: receive a call, run it, and send back the result.

    The process exits as soon as the pipe from its parent closes, even in the middle of a call.
    """
    requests = os.fdopen(os.dup(0), "rb")
    results = os.fdopen(os.dup(1), "wb")
    # On Windows, loading a library hangs while a thread waits on standard input.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # whatever a library prints must not get mixed into the results
    calls: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def listen() -> None:
        try:
            while True:
                calls.put(pickle.load(requests))
        finally:
            os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    while True:
        try:
            function, args, kwargs = pickle.loads(calls.get())
            result = True, function(*args, **kwargs)
        except Exception as error:
            add_note(error, f"In a worker:\n{traceback.format_exc()}")
            result = False, error
        with suppress(OSError):
            pickle.dump(result, results)
            results.flush()
        del result  # frees its memory while the worker waits
