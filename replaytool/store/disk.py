"""The file operations that change a store or a replay buffer: write, sync, rename and delete.

Each one turns an `OSError` into a `DiskError` that says what to do. They are all in this module so
that the crash tests can make each of them fail in turn. To "sync" is to wait until data is on the
disk itself, where it survives a power cut.
"""

import errno
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from replaytool import system
from replaytool.errors import DiskError, InUseError, path_too_long

_LINKS_UNSUPPORTED = errno.EPERM, errno.ENOTSUP, errno.EXDEV, errno.ENOSYS, errno.EINVAL
_IN_USE = "a program has it open, and Windows cannot replace a file that is in use"
_CLOSE_READERS = (
    "Close the program that is reading the store, then try again. If it is this program, first "
    "`del` the store, its samplers and the arrays that were read from it"
)
_MAX_WRITE_BYTES = 1 << 30  # macOS refuses a single write of 2 GiB


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn an `OSError` in the `with` block into a `DiskError` about `path`, with advice."""
    try:
        yield
    except DiskError:
        raise
    except OSError as error:
        raise _as_disk_error(path, error) from error


def _as_disk_error(path: Path, error: OSError) -> DiskError:
    for name in filter(None, (error.filename2, error.filename)):
        if isinstance(error, PermissionError):
            open_file = system.file_in_use(Path(name))
            if open_file:
                return InUseError(f"{open_file}: {_IN_USE}", remedy=_CLOSE_READERS)
        if isinstance(error, FileNotFoundError):
            length_error = path_too_long(name)
            if length_error:
                return length_error
    if system.may_be_in_use(error):
        return InUseError(
            f"{path}: either this path is read-only, or {_IN_USE}",
            remedy=f"Check that it is writable. {_CLOSE_READERS}",
        )
    is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
    remedy = "Free some disk space" if is_full else "Check the path and its permissions"
    cause = error.strerror or error
    return DiskError(f"{path}: writing failed ({cause}). {remedy}, then try again.")


def check_replaceable(path: Path) -> None:
    """Raise `InUseError` if Windows would refuse to replace this folder, because it is in use."""
    with writing(path):
        system.retry_if_locked(lambda: system.check_free(path))


def write_at(path: Path, fd: int, data: Any, offset: int) -> int:
    """Write all of `data` at `offset` in the open file, and return the offset at which it ends."""
    rest = memoryview(data).cast("B")
    with writing(path):
        while rest:
            written = system.pwrite(fd, rest[:_MAX_WRITE_BYTES], offset)
            rest = rest[written:]
            offset += written
    return offset


class NewFile:
    """A file that is created, and then written once from start to end."""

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
        fd = self._fd
        self._fd = -1
        if fd >= 0:
            with writing(self.path):
                os.close(fd)


def unique_path(folder: Path) -> Path:
    """Return a random path in `folder`, for a temporary file."""
    return folder / os.urandom(8).hex()


def put(path: Path, data: bytes, scratch: Path, sync: bool = True) -> None:
    """Create or replace a file atomically, by writing it in `scratch` and renaming it.

    To make the new name survive a power cut, the caller must also sync the file's folder.
    """
    file = NewFile(unique_path(scratch))
    try:
        file.append(data)
        if sync:
            file.sync()
    finally:
        file.close()
    rename(file.path, path)


def rename(source: Path, target: Path) -> None:
    """Move a file or folder, creating the target's parents and replacing any file there."""
    with writing(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        system.replace(source, target)


def link(source: Path, target: Path) -> None:
    """Hard-link a file, or copy it if the file system does not support hard links."""
    with writing(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            os.link(source, target)
        except OSError as error:
            if error.errno not in _LINKS_UNSUPPORTED:
                raise
            with open(source, "rb") as old, closing(NewFile(target)) as new:
                while data := old.read(1 << 20):
                    new.append(data)
                new.sync()


def move_folder(source: Path, target: Path) -> bool:
    """Rename a folder. Return False if it cannot be moved, as in a container image's layer."""
    with writing(source):
        try:
            system.replace(source, target)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            return False
    return True


def exchange(first: Path, second: Path) -> bool:
    """Swap two paths atomically. Return False if the system or file system cannot do that."""
    with writing(second):
        return system.exchange(first, second)


def sync_folders(root: Path, files: Iterable[str] = ()) -> None:
    """Sync `root` and the folders that lead to `files`, so that their names survive a power cut."""
    folders = {root / parent for file in files for parent in Path(file).parents}
    for folder in sorted({root, *folders}):
        with writing(folder):
            system.sync_folder(folder)


def remove(path: Path) -> None:
    """Delete a file or a whole folder, if it exists."""
    with writing(path):
        if path.is_dir() and not path.is_symlink():
            system.retry_if_locked(lambda: shutil.rmtree(path))
        else:
            system.retry_if_locked(lambda: path.unlink(missing_ok=True))
