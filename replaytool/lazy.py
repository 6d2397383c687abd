"""Lazy imports and lazily computed attributes that are safe in a process that forks.

PyTorch's DataLoader forks its workers. A forked child inherits every lock, but not the thread that
holds it, so a lock that was held during the fork makes the child hang.
"""

import threading
from collections.abc import Callable
from importlib import import_module
from typing import Any, Generic, TypeVar

from replaytool import system

T = TypeVar("T")

# A fork waits for this lock, so that no child starts in the middle of one of our imports.
_importing = threading.RLock()
system.hold_across_forks(_importing)


def late_import(module: str) -> Any:
    """Import a module on first use, safely even if another thread forks meanwhile."""
    with _importing:
        try:
            return import_module(module)
        except (AttributeError, RuntimeError, TypeError, ValueError) as error:
            # A library that was built for another NumPy raises these. As an ImportError, the
            # failure cannot be mistaken for a bad replay.
            raise ImportError(f"{module} fails to import ({error})", name=module) from error


class cached(Generic[T]):
    """A `functools.cached_property` without the lock that it has up to Python 3.11.

    That lock can hang a forked child. Here, threads that race may each compute a value, but all of
    them get the first one that was stored.
    """

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute = compute
        self.__doc__ = compute.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        value: T = vars(instance).setdefault(self._compute.__name__, self._compute(instance))
        return value
