"""Keeping replay buffers consistent when a process forks, and saving them when a child exits."""

import os
import sys
import threading
import time
import weakref
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from replaytool import system
from replaytool.errors import close_or_warn

_PATIENCE_SECONDS = 0.2


class Closable(Protocol):
    """The part of a ring that is needed to close it."""

    path: Path

    def close(self) -> None: ...


# The mutex of every open buffer. Unlike a WeakSet, this can be copied while threads add to it.
_mutexes: dict[int, "weakref.ref[threading.RLock]"] = {}
_forking = threading.local()
_closed_at_exit: dict[int, "weakref.WeakSet[Closable]"] = {}  # by process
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


def close_when_child_exits(ring: Closable) -> None:
    """Close a ring when this `multiprocessing` child ends, since `atexit` may not run there."""
    process: Any = sys.modules.get("multiprocessing.process")
    if process is None or process.parent_process() is None:
        return
    if os.getpid() not in _closed_at_exit:
        rings = _closed_at_exit[os.getpid()] = weakref.WeakSet()
        sys.modules["multiprocessing.util"].Finalize(None, _close_all, (rings,), exitpriority=0)
    _closed_at_exit[os.getpid()].add(ring)


def _close_all(rings: Iterable[Closable]) -> None:
    for ring in list(rings):
        close_or_warn(ring.close, ring.path)


def _before_fork() -> None:
    global _num_forks
    _num_forks += 1
    _forking.number = _num_forks
    # A thread that holds one mutex may need any other, because collecting garbage can close a
    # buffer. So there is no safe order, and those already held are released if one is slow.
    while not _acquire_all():
        _after_fork()
        time.sleep(0.001)


def _acquire_all() -> bool:
    _forking.held = []
    for reference in list(_mutexes.values()):
        if mutex := reference():
            if not mutex.acquire(timeout=_PATIENCE_SECONDS):
                return False
            _forking.held.append(mutex)
    return True


def _after_fork() -> None:
    for mutex in vars(_forking).pop("held", ()):
        mutex.release()


def _after_fork_in_child() -> None:
    global _lineage
    _lineage += (getattr(_forking, "number", 0),)
    _after_fork()


system.around_forks(_before_fork, _after_fork, _after_fork_in_child)
