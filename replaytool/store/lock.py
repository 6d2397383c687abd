"""The file lock that allows only one writer at a time for each store or replay buffer.

The filelock package would not keep the guarantees. Its `flock` does not exclude the `lockf` that
earlier releases use, and where `flock` is missing it falls back on a marker file, which a crashed
writer would leave behind.
"""

import os
from contextlib import suppress
from pathlib import Path

from replaytool import system
from replaytool.errors import ReplayError
from replaytool.store import disk

# A POSIX lock belongs to a whole process, so this table keeps out a second writer in the same one.
_active_locks: dict[tuple[int, Path], "Lock"] = {}


class Lock:
    """An exclusive lock on `folder`, taken on creation. The kernel releases it if the process dies.

    If another writer has the lock, this does not wait, but raises a `ReplayError` that names
    `store`.
    """

    def __init__(self, folder: Path, store: Path) -> None:
        self.path = folder / "lock"
        self._key = os.getpid(), folder
        busy = ReplayError(
            f"{store}: another writer has it open, and only one can write at a time. "
            "Wait for that writer to finish, or close it, then try again."
        )
        if _active_locks.setdefault(self._key, self) is not self:
            raise busy
        try:
            with disk.writing(store):
                self._fd = self._acquire(busy)
        except BaseException:
            del _active_locks[self._key]
            raise

    def _acquire(self, busy: ReplayError) -> int:
        """Return the descriptor of the locked file, or raise `busy` if another process has it."""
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

    @property
    def is_intact(self) -> bool:
        """Whether the lock's file is still there. If not, another writer may be in the folder."""
        try:
            return os.path.samestat(os.fstat(self._fd), os.stat(self.path))
        except OSError:
            return False

    def abandon(self) -> None:
        """Give up a lock that is not intact, without touching what is now at its path."""
        if _active_locks.get(self._key) is self:
            del _active_locks[self._key]
            os.close(self._fd)

    def release(self) -> None:
        """Unlock, and remove the folder if nothing else is in it."""
        if _active_locks.get(self._key) is not self:
            return
        system.unlock(self._fd, self.path)
        del _active_locks[self._key]
        with suppress(OSError):
            self.path.parent.rmdir()
