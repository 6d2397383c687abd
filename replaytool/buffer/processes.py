"""Keeping replay buffers consistent when a process forks, and saving them when a child exits."""

import sys
import threading
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from replaytool import system

# The mutex of every open buffer. Unlike a WeakSet, this can be copied while threads add to it.
_mutexes: dict[int, "weakref.ref[threading.RLock]"] = {}
_forking = threading.local()
_num_forks = 0
_lineage: tuple[int, ...] = ()


def new_mutex() -> "threading.RLock":
    """Return a re-entrant lock that a fork waits for, so that no child gets half of an `add`."""
    mutex = threading.RLock()
    key = id(mutex)
    _mutexes[key] = weakref.ref(mutex, partial(_mutexes.pop, key))
    return mutex


def lineage() -> tuple[int, ...]:
    """Return which of its parent's forks this process is, and so on up. It is () if none."""
    return _lineage


def call_when_child_exits(function: Callable[[], None]) -> None:
    """Call a function when this `multiprocessing` child ends, since `atexit` may not run there."""
    process: Any = sys.modules.get("multiprocessing.process")
    if process and process.parent_process() is not None:
        sys.modules["multiprocessing.util"].Finalize(None, function, exitpriority=0)


def _before_fork() -> None:
    global _num_forks
    _num_forks += 1
    _forking.number = _num_forks
    _forking.held = []
    for reference in list(_mutexes.values()):
        if mutex := reference():
            mutex.acquire()
            _forking.held.append(mutex)


def _after_fork() -> None:
    for mutex in vars(_forking).pop("held", ()):
        mutex.release()


def _after_fork_in_child() -> None:
    global _lineage
    _lineage += (getattr(_forking, "number", 0),)
    _after_fork()


system.around_forks(_before_fork, _after_fork, _after_fork_in_child)
