"""What depends on the process and the machine: forks, and limits."""

import math
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from importlib import import_module
from pathlib import Path, PurePosixPath
from typing import Any, Generic, TypeVar

T = TypeVar("T")

_PROC, _CGROUPS = Path("/proc"), Path("/sys/fs/cgroup")

# A forked child inherits locks without the threads that hold them. So a fork waits for our imports.
_importing = threading.RLock()
os.register_at_fork(
    before=_importing.acquire, after_in_parent=_importing.release, after_in_child=_importing.release
)


def late_import(module: str) -> Any:
    """Import a module on first use, safely even if another thread forks meanwhile."""
    with _importing:
        return import_module(module)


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


@cache
def max_mappings() -> int:
    """How many memory mappings the kernel allows a process."""
    try:
        return int((_PROC / "sys/vm/max_map_count").read_bytes())
    except (OSError, ValueError):
        return 65530


def usable_cores() -> int:
    """The cores that this process may run on, within its container's quota of CPU time."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min([cores or 1, *map(math.ceil, _cpu_quotas())])


def _cpu_quotas() -> Iterator[float]:
    """The quota, in cores, of each control group that holds this process."""
    groups = []
    with suppress(OSError):
        groups = [line.split(":", 2) for line in (_PROC / "self/cgroup").read_text().splitlines()]
    for _, controllers, path in groups:
        files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
        group = PurePosixPath(path.lstrip("/"))
        for folder in (_CGROUPS / controllers / each for each in (group, *group.parents)):
            with suppress(OSError, ValueError):  # no such file, or "max"
                quota, period = " ".join((folder / name).read_text() for name in files).split()
                if int(quota) > 0:
                    yield int(quota) / int(period)
