"""What a process holds, as Linux reports it."""

import gc
import os
from pathlib import Path


def kilobytes(key):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{key}:"))


def children(pid="self"):
    parent = str(os.getpid() if pid == "self" else pid)
    return [int(p.name) for p in Path("/proc").glob("[0-9]*") if _status(p)[1:2] == [parent]]


def is_alive(pid):
    return _status(Path(f"/proc/{pid}"))[:1] not in ([], ["Z"])


def _status(folder):
    try:
        return (folder / "stat").read_text().rpartition(")")[2].split()
    except OSError:
        return []


def held():
    gc.collect()
    return {
        "threads": len(os.listdir("/proc/self/task")),
        "children": children(),
        "descriptors": len(os.listdir("/proc/self/fd")),
        "mappings": Path("/proc/self/maps").read_text().count(".zarr/"),
    }
