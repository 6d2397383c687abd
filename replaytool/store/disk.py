"""Every write, sync and rename, so that the tests can fail each in turn."""

import errno
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from replaytool import system
from replaytool.errors import DiskError, InUseError, path_too_long

_NO_LINKS = errno.EPERM, errno.ENOTSUP, errno.EXDEV, errno.ENOSYS, errno.EINVAL
_IN_USE = "a program has it open, and Windows cannot replace a file that is in use"
_LET_GO = "End that program, or `del` the store and its arrays, then run again"
_MAX_WRITE_BYTES = 1 << 30  # macOS refuses twice as much


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn the system's refusal into an error that a user can act on."""
    try:
        yield
    except DiskError:
        raise
    except OSError as error:
        raise _explained(path, error) from error


def _explained(path: Path, error: OSError) -> DiskError:
    for name in filter(None, (error.filename2, error.filename)):
        if isinstance(error, PermissionError) and (held := system.held_file(Path(name))):
            return InUseError(f"{held}: {_IN_USE}", remedy=_LET_GO)
        if isinstance(error, FileNotFoundError) and (reason := path_too_long(name)):
            return reason
    if system.may_be_in_use(error):
        return InUseError(f"{path}: it is read-only, or {_IN_USE}", remedy=_LET_GO)
    full = error.errno in (errno.ENOSPC, errno.EDQUOT)
    remedy = "Free some space" if full else "Check the path and its permissions"
    cause = error.strerror or error
    return DiskError(f"{path}: cannot be written ({cause}). {remedy}, then run again.")


def check_free(path: Path) -> None:
    """Refuse now a folder that could not be replaced later."""
    with writing(path):
        system.retry_if_locked(lambda: system.check_free(path))


def write_at(path: Path, fd: int, data: Any, offset: int) -> int:
    """Returns where the data ends."""
    rest = memoryview(data).cast("B")
    with writing(path):
        while rest:
            written = system.pwrite(fd, rest[:_MAX_WRITE_BYTES], offset)
            rest, offset = rest[written:], offset + written
    return offset


class NewFile:
    """A file that is written once, from front to back."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.size = 0
        with writing(path):
            self._fd = system.open_file(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL)

    def append(self, data: Any) -> None:
        self.size = write_at(self.path, self._fd, data, self.size)

    def sync(self) -> None:
        with writing(self.path):
            system.sync(self._fd)

    def close(self) -> None:
        fd, self._fd = self._fd, -1
        if fd >= 0:
            with writing(self.path):
                os.close(fd)


def unique_path(folder: Path) -> Path:
    return folder / os.urandom(8).hex()


def put(path: Path, data: bytes, scratch: Path, sync: bool = True) -> None:
    """Create or replace a file in one step. The caller syncs its folder."""
    file = NewFile(unique_path(scratch))
    try:
        file.append(data)
        if sync:
            file.sync()
    finally:
        file.close()
    rename(file.path, path)


def rename(source: Path, target: Path) -> None:
    with writing(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        system.replace(source, target)


def link(source: Path, target: Path) -> None:
    """Give a file a second name or, on a file system that has none, a copy."""
    with writing(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            os.link(source, target)
        except OSError as error:
            if error.errno not in _NO_LINKS:
                raise
            with open(source, "rb") as old, closing(NewFile(target)) as new:
                while data := old.read(1 << 20):
                    new.append(data)
                new.sync()


def move_folder(source: Path, target: Path) -> bool:
    """False where a folder cannot move, as in a layer of a container's image."""
    with writing(source):
        try:
            system.replace(source, target)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            return False
    return True


def exchange(first: Path, second: Path) -> bool:
    """Swap two paths in one step. False where the system or file system cannot."""
    with writing(second):
        return system.exchange(first, second)


def sync_folders(root: Path, files: Iterable[str] = ()) -> None:
    """Make the names of these files under `root` durable, with those of their folders."""
    folders = {root / parent for file in files for parent in Path(file).parents}
    for folder in sorted({root, *folders}):
        with writing(folder):
            system.sync_folder(folder)


def remove(path: Path) -> None:
    with writing(path):
        if path.is_dir() and not path.is_symlink():
            system.retry_if_locked(lambda: shutil.rmtree(path))
        else:
            system.retry_if_locked(lambda: path.unlink(missing_ok=True))
