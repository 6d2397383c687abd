"""Pickling a buffer. A pickle that only named its files would go stale as they are dropped."""

import mmap
import pickle
import warnings
from pathlib import Path
from typing import Any

from replaytool.buffer import segments
from replaytool.buffer.ring import Ring, settle
from replaytool.errors import DamagedStoreError
from replaytool.store import disk
from replaytool.store.lock import Lock

Files = dict[str, Any]


def files_of(ring: Ring, protocol: int) -> Files:
    """The checkpoint's files. From protocol 5 on, they go into the pickle with no copy."""
    logs = (log for segment in ring.segments for log in segment.logs.values() if log.size)
    if protocol < 5:
        return {log.path.name: log.read(0, log.size) for log in logs}
    maps = {log.path.name: mmap.mmap(log.fd, log.size, access=mmap.ACCESS_READ) for log in logs}
    return {name: pickle.PickleBuffer(each) for name, each in maps.items()}


def restored(path: Path, saved: dict[str, Any] | None, files: Files) -> Path:
    """A folder that holds just what was pickled. What has come since is never replaced."""
    place, copies = path, 0
    while not _can_serve(place, saved):
        copies += 1
        place = path.with_name(f"{path.name}.restored{copies}")
    if saved is not None and segments.read_manifest(place) is None:
        lock = Lock(place, place)
        try:
            for name in filter(segments.is_own_file, files):
                disk.put(place / name, files[name], place)
            segments.write_manifest(place, saved)
        finally:
            lock.release()
    if copies:
        warnings.warn(
            f"{path}: has changed since it was saved, so the saved buffer is in {place}. "
            "Use that path from now on.",
            stacklevel=2,
        )
    return place


def _can_serve(folder: Path, saved: dict[str, Any] | None) -> bool:
    """Whether it is empty, or is sound and holds the same. A folder of other files is refused."""
    settle(folder)
    try:
        return segments.read_manifest(folder) in (None, saved) and bool(Ring(folder, None))
    except DamagedStoreError:
        return False
