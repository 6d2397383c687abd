"""One writer for each store.

The filelock package would not keep the guarantees: its `flock` does not exclude the `lockf` of an
earlier release, and where that is missing it falls back on a file that a dead writer leaves behind.
"""

import os
from contextlib import suppress
from pathlib import Path

from replaytool import system
from replaytool.errors import ReplayError
from replaytool.store import disk

# POSIX locks belong to a process, so writers within one are told apart here.
_held: dict[tuple[int, Path], "Lock"] = {}


class Lock:
    """A lock on a store's work folder. The kernel releases it when its process dies."""

    def __init__(self, folder: Path, store: Path) -> None:
        self.path = folder / "lock"
        self._key = os.getpid(), folder
        busy = ReplayError(f"{store}: another writer has it open. Wait for that one, or stop it.")
        if _held.setdefault(self._key, self) is not self:
            raise busy
        try:
            with disk.writing(store):
                self._fd = self._acquire(busy)
        except BaseException:
            del _held[self._key]
            raise

    def _acquire(self, busy: ReplayError) -> int:
        while True:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            fd = system.open_file(self.path, os.O_RDWR | os.O_CREAT)
            if not system.lock(fd):
                os.close(fd)
                raise busy
            # The previous holder may have removed the file between our opening and locking it.
            with suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(fd), os.stat(self.path)):
                    return fd
            os.close(fd)

    def release(self) -> None:
        """Unlock, and remove the work folder if nothing else is in it."""
        if _held.get(self._key) is not self:
            return
        system.unlock(self._fd, self.path)
        del _held[self._key]
        with suppress(OSError):
            self.path.parent.rmdir()
