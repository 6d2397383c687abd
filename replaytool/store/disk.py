"""Every write, sync and rename, so that the tests can fail each in turn."""

import ctypes
import errno
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from replaytool.errors import DiskError

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn the system's refusal into an error that a user can act on."""
    try:
        yield
    except DiskError:
        raise
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        remedy = "Free some space" if full else "Check the folder and its permissions"
        cause = error.strerror or error
        raise DiskError(
            f"{path}: cannot be written ({cause}). {remedy}, then run again."
        ) from error


def write_at(path: Path, fd: int, data: Any, offset: int) -> int:
    """Returns where the data ends."""
    rest = memoryview(data).cast("B")
    with writing(path):
        while rest:
            written = os.pwrite(fd, rest, offset)
            rest, offset = rest[written:], offset + written
    return offset


class NewFile:
    """A file that is written once, from front to back."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.size = 0
        with writing(path):
            self._fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)

    def append(self, data: Any) -> None:
        self.size = write_at(self.path, self._fd, data, self.size)

    def sync(self) -> None:
        with writing(self.path):
            os.fsync(self._fd)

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
        os.replace(source, target)


def link(source: Path, target: Path) -> None:
    """Give a file a second name or, on a file system that has none, a copy."""
    with writing(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            os.link(source, target)
        except OSError as error:
            if error.errno not in (errno.EPERM, errno.ENOTSUP, errno.EXDEV, errno.ENOSYS):
                raise
            with open(source, "rb") as old, closing(NewFile(target)) as new:
                while data := old.read(1 << 20):
                    new.append(data)
                new.sync()


def move_folder(source: Path, target: Path) -> bool:
    """False where a folder cannot move, as in a layer of a container's image."""
    with writing(source):
        try:
            os.replace(source, target)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            return False
    return True


def exchange(first: Path, second: Path) -> bool:
    """Swap two paths in one step. False where the system or file system cannot."""
    function = getattr(ctypes.CDLL(None, use_errno=True), "renameat2", None)
    if function is None:
        return False
    if not function(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE):
        return True
    code = ctypes.get_errno()
    if code in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EXDEV):
        return False
    with writing(second):
        raise OSError(code, os.strerror(code))


def sync_folders(root: Path, files: Iterable[str] = ()) -> None:
    """Make the names of these files under `root` durable, with those of their folders."""
    folders = {root / parent for file in files for parent in Path(file).parents}
    for folder in sorted({root, *folders}):
        with writing(folder):
            fd = os.open(folder, os.O_RDONLY)
            try:
                os.fsync(fd)
            except OSError as error:
                if error.errno != errno.EINVAL:  # some file systems cannot sync a folder
                    raise
            finally:
                os.close(fd)


def remove(path: Path) -> None:
    with writing(path):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
