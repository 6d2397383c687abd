"""One writer for each store."""

import errno
import fcntl
import os
from contextlib import suppress
from pathlib import Path

from replaytool.errors import ReplayError
from replaytool.store import disk

# POSIX locks belong to a process, so writers within one are told apart here. Unlike flock, they
# are not inherited by forked children, which would keep a dead writer's lock alive.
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
            fd = os.open(self.path, os.O_RDWR | os.O_CREAT, 0o666)
            try:
                fcntl.lockf(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                if error.errno in (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP):
                    return fd  # a file system without locks, as docs/guarantees.md warns
                os.close(fd)
                raise busy from error
            # The previous holder may have removed the file between our opening and locking it.
            with suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(fd), os.stat(self.path)):
                    return fd
            os.close(fd)

    def release(self) -> None:
        """Unlock, and remove the work folder if nothing else is in it."""
        if _held.get(self._key) is not self:
            return
        with suppress(OSError):
            self.path.unlink()
        os.close(self._fd)
        del _held[self._key]
        with suppress(OSError):
            self.path.parent.rmdir()
