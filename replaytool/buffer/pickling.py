"""Saving a replay buffer's files in a pickle, and restoring them to a folder.

The pickle contains the files themselves. One that only named them would soon be useless, because a
running buffer deletes its old files.
"""

import mmap
import pickle
import warnings
from pathlib import Path
from typing import Any

from replaytool.buffer import segments
from replaytool.buffer.ring import Ring, checkpoint_writer
from replaytool.errors import DamagedStoreError, ReplayWarning
from replaytool.store import disk
from replaytool.store.lock import Lock

Files = dict[str, Any]  # the contents of each file, by its name


def files_of(ring: Ring, protocol: int) -> Files:
    """Return the last checkpoint's files. From pickle protocol 5 on, they are mapped, not read."""
    logs = [log for segment in ring.segments for log in segment.logs.values() if log.size]
    if protocol < 5:
        return {log.path.name: log.read(0, log.size) for log in logs}
    # Another thread may rewrite a file of priorities before the pickle has been written.
    read = {log.path.name: log.read_all() for log in logs if log.path.suffix == ".priorities"}
    logs = [log for log in logs if log.path.name not in read]
    maps = {log.path.name: mmap.mmap(log.fd, log.size, access=mmap.ACCESS_READ) for log in logs}
    return read | {name: pickle.PickleBuffer(mapped) for name, mapped in maps.items()}


def restored(path: Path, saved: dict[str, Any] | None, files: Files) -> Path:
    """Return a folder that holds exactly the pickled buffer, writing its files if necessary.

    `saved` is the pickled manifest. Newer steps are never overwritten: if `path` has changed or is
    damaged, the buffer goes to `<path>.restored<n>`, with a warning.
    """
    folder = path
    copies = 0
    while not _can_restore_into(folder, saved):
        copies += 1
        folder = path.with_name(f"{path.name}.restored{copies}")
    if saved is not None and segments.read_manifest(folder) is None:
        lock = Lock(folder, folder)
        try:
            for name in filter(segments.is_own_file, files):
                disk.put(folder / name, files[name], folder)
            segments.write_manifest(folder, saved)
        finally:
            lock.release()
    if copies:
        text = (
            f"{path}: the folder has changed or been damaged since this buffer was pickled, so "
            f"the pickled steps were restored to {folder} instead. Use that path from now on."
        )
        warnings.warn(ReplayWarning(text, code="buffer-restored-elsewhere"), stacklevel=2)
    return folder


def _can_restore_into(folder: Path, saved: dict[str, Any] | None) -> bool:
    """Return whether a folder is empty, or holds an intact copy of the pickled checkpoint.

    Raises ExistsError for a folder of unrelated files.
    """
    checkpoint_writer(folder)
    try:
        if segments.read_manifest(folder) not in (None, saved):
            return False
        Ring(folder, None)  # opening it checks the files
    except DamagedStoreError:
        return False
    return True
