"""Imports and values that wait for their first use, safely across forks."""

import threading
from collections.abc import Callable
from importlib import import_module
from typing import Any, Generic, TypeVar

from replaytool import system

T = TypeVar("T")

# A forked child inherits locks without the threads that hold them. So a fork waits for our imports.
_importing = threading.RLock()
system.hold_across_forks(_importing)


def late_import(module: str) -> Any:
    """Import a module on first use, safely even if another thread forks meanwhile."""
    with _importing:
        try:
            return import_module(module)
        except (AttributeError, RuntimeError, TypeError, ValueError) as error:
            # A library that was built for another NumPy fails so, and no replay is to blame.
            raise ImportError(f"{module} fails to import ({error})", name=module) from error


class cached(Generic[T]):
    """`functools.cached_property` without Python 3.11's lock, which hangs forked children.

    Racing threads may each compute a value, and all get the first.
    """

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        value: T = vars(instance).setdefault(self._compute.__name__, self._compute(instance))
        return value
