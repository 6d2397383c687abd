"""File, memory and process operations that differ between operating systems.

The rest of replaytool calls these instead of testing the platform. After a few shared functions,
one branch for POSIX (Linux and macOS) and one for Windows define the same names. The POSIX branch
documents what each name means, and the Windows branch explains only what is different there.
"""

import ctypes
import errno
import gc
import glob
import math
import mmap
import os
import re
import shlex
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path, PurePosixPath
from typing import IO, Any, TypeVar

import numpy as np

T = TypeVar("T")

PAGE_BYTES = mmap.PAGESIZE
_LOCK_RETRY_SECONDS = 0.001
_PROC, _CGROUPS = Path("/proc"), Path("/sys/fs/cgroup")


def address_of(memory: Any) -> int:
    """Return the memory address of a buffer's first byte."""
    return int(np.frombuffer(memory, np.uint8).ctypes.data)


def check_free(path: Path) -> None:
    """Raise PermissionError if an open file at or under `path` blocks replacing or removing it."""
    if open_path := file_in_use(path):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(open_path))


@cache
def max_mappings() -> int:
    """Return how many memory mappings a process may have, or Linux's default if unknown."""
    try:
        return int((_PROC / "sys/vm/max_map_count").read_bytes())
    except (OSError, ValueError):
        return 65530


def is_in_memory(folder: Path) -> bool:
    """Return whether a folder is in a RAM file system. Only Linux usually has them."""
    try:
        lines = (_PROC / "self/mounts").read_text(errors="replace").splitlines()
    except OSError:
        return False
    types = {Path(point): kind for _, point, kind, *_ in map(str.split, lines)}
    mounted = (types[each] for each in (folder, *folder.parents) if each in types)
    return next(mounted, None) in ("tmpfs", "ramfs")


def around_forks(
    before: Callable[[], None], in_parent: Callable[[], None], in_child: Callable[[], None]
) -> None:
    """Call these functions before and after every fork, on a system that can fork."""
    if sys.platform != "win32":
        os.register_at_fork(before=before, after_in_parent=in_parent, after_in_child=in_child)


@contextmanager
def waiting_for_lock(path: Path, flags: int = 0) -> Iterator[IO[bytes]]:
    """Open a file for reading and writing, once no other process has it locked."""
    with open(open_file(path, os.O_RDWR | flags), "r+b", buffering=0) as file:
        while not lock(file.fileno()):
            time.sleep(_LOCK_RETRY_SECONDS)
        file.seek(0)  # on Windows, locking moves the position
        yield file


def sync_file(path: Path) -> None:
    """Sync a file that another library has written and closed."""
    with open(path, "r+b") as file:
        sync(file.fileno())


def path_in_url(path: str) -> str:
    """Return the local path for the path of a file:// URL, which on Windows starts as /C:."""
    return re.sub("^/(?=[A-Za-z]:)", "", path) if sys.platform == "win32" else path


def cache_home() -> Path:
    """Return the user's folder for files that programs can fetch again."""
    chosen = os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME")
    return Path(chosen) if chosen else Path.home() / ".cache"


def usable_cores() -> int:
    """Return how many cores this process may use, within its container's quota of CPU time."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min([cores or 1, *map(math.ceil, _cpu_quotas())])


def _cpu_quotas() -> Iterator[float]:
    """Yield the CPU quota, in cores, of each Linux control group that contains this process."""
    groups = []
    with suppress(OSError):
        groups = [line.split(":", 2) for line in (_PROC / "self/cgroup").read_text().splitlines()]
    for _, controllers, path in groups:
        files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
        group = PurePosixPath(path.lstrip("/"))
        for ancestor in (group, *group.parents):
            folder = _CGROUPS / controllers / ancestor
            with suppress(OSError, ValueError):  # no such file, or "max"
                quota, period = " ".join((folder / name).read_text() for name in files).split()
                if int(quota) > 0:
                    yield int(quota) / int(period)


if sys.platform != "win32":
    import fcntl
    import resource

    STOP_SIGNALS = (signal.SIGTERM,)  # job schedulers send this to pre-empt a job
    # The arguments of `Popen` that keep the terminal's Ctrl-C from reaching the child.
    WITHOUT_CTRL_C: dict[str, Any] = {"start_new_session": True}
    MORE_OPEN_FILES = "Allow more open files, as with `ulimit -n 4096`"

    _MAP_FIXED = 0x10  # the same on Linux, macOS and the BSDs; Python does not export it
    _AT_FDCWD, _RENAME_EXCHANGE = -100, 2
    _THIS_THREAD = getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)

    pread, preadv, pwrite = os.pread, os.preadv, os.pwrite

    def open_file(path: str | Path, flags: int = os.O_RDONLY) -> int:
        """Open a file in binary mode, and return its descriptor."""
        return os.open(path, flags, 0o666)

    def retry_if_locked(action: Callable[[], T]) -> T:
        """Return `action()`. On Windows, retry briefly if another program has the file open."""
        return action()

    def replace(source: Path, target: Path) -> None:
        """Rename a file over a file, or a folder over an empty one."""
        os.replace(source, target)

    def exchange(first: Path, second: Path) -> bool:
        """Swap two paths atomically. Return False if the system or the file system cannot."""
        function = getattr(_libc(), "renameat2", None)
        if function is None:
            return False
        if not function(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE):
            return True
        code = ctypes.get_errno()
        if code in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EXDEV):
            return False
        raise OSError(code, os.strerror(code))

    def sync(fd: int) -> None:
        """Flush a file to the disk.

        On macOS, `fsync` reaches only the drive's cache, so F_FULLFSYNC is used where the file
        system supports it.
        """
        if full_sync := getattr(fcntl, "F_FULLFSYNC", None):
            try:
                fcntl.fcntl(fd, full_sync)
                return
            except OSError as error:
                if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOTTY):
                    raise
        os.fsync(fd)

    def sync_folder(folder: Path) -> None:
        """Flush a folder's entries to the disk, so that new and renamed files survive a crash."""
        fd = open_file(folder)
        try:
            sync(fd)
        except OSError as error:
            if error.errno != errno.EINVAL:  # some file systems cannot sync a folder
                raise
        finally:
            os.close(fd)

    def file_in_use(path: Path) -> Path | None:
        """Return an open file at or under `path` that cannot be replaced or removed, or None.

        Only Windows has such files.
        """
        return None

    def may_be_in_use(error: OSError) -> bool:
        """Return whether an error may come from a use of the path that `file_in_use` cannot see."""
        return False

    def is_too_long(path: object) -> bool:
        """Return whether a path exceeds a length limit that makes the system report it missing."""
        return False

    def lock(fd: int) -> bool:
        """Lock a file without waiting. Return False if another process holds the lock.

        Unlike a lock from `flock`, this one is not inherited by a forked child.
        """
        try:
            fcntl.lockf(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            # On a file system without locks every writer succeeds, as docs/guarantees.md warns.
            return error.errno in (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP)
        return True

    def unlock(fd: int, path: Path) -> None:
        """Close and delete a lock file, in an order that cannot delete the next holder's lock."""
        with suppress(OSError):
            path.unlink()
        os.close(fd)

    def map_files(
        files: Iterable[tuple[int, int]], stride: int, total: int
    ) -> list[tuple[mmap.mmap, int]]:
        """Memory-map the start of each file, given as (fd, size), and return each (map, offset).

        On POSIX the files are mapped `stride` bytes apart inside one map of `total` bytes, and no
        descriptor stays open. On Windows each file gets a map of its own.
        """
        span = mmap.mmap(-1, total, mmap.MAP_PRIVATE, mmap.PROT_READ)
        base = address_of(span)
        flags = mmap.MAP_SHARED | _MAP_FIXED
        mapped = []
        for offset, (fd, size) in zip(range(0, total, stride), files, strict=False):
            if _libc().mmap(base + offset, size, mmap.PROT_READ, flags, fd, 0) != base + offset:
                code = ctypes.get_errno()
                raise OSError(code, os.strerror(code))
            mapped.append((span, offset))
        return mapped

    def release_pages(span: mmap.mmap) -> None:
        """Drop a map's pages from the process's resident memory. They reload when next read."""
        span.madvise(mmap.MADV_DONTNEED)

    def will_need(fd: int, offset: int, size: int) -> None:
        """Ask the kernel to start reading a file's bytes, without waiting for them."""
        if sys.platform == "linux":
            step = 128 << 10  # each request is cut down to the device's read-ahead window
            for start in range(offset, offset + size, step):
                length = min(step, offset + size - start)
                os.posix_fadvise(fd, start, length, os.POSIX_FADV_WILLNEED)

    def blocks_read() -> int:
        """Return a counter that grows when this thread reads from the disk, and not the cache."""
        return resource.getrusage(_THIS_THREAD).ru_inblock

    def max_open_files() -> int:
        """Return how many files this process may have open at once."""
        allowed = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        return sys.maxsize if allowed == resource.RLIM_INFINITY else allowed

    def hold_across_forks(held: "threading.RLock") -> None:
        """Make every fork wait for this lock, and release it in both processes afterwards."""
        os.register_at_fork(
            before=held.acquire, after_in_parent=held.release, after_in_child=held.release
        )

    def is_broken_pipe(error: OSError) -> bool:
        """Return whether a write failed because the program reading our output has closed it."""
        return isinstance(error, BrokenPipeError)

    def command_line(words: Iterable[str]) -> str:
        """Return the words as one command, quoted for the user's shell."""
        return shlex.join(words)

    def expanded(path: Path) -> list[Path]:
        """Return the paths that a command-line argument matches. POSIX shells expand it for us."""
        return [path]

    @cache
    def _libc() -> ctypes.CDLL:
        libc = ctypes.CDLL(None, use_errno=True)
        libc.mmap.restype = ctypes.c_void_p
        libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
        return libc

else:
    import msvcrt
    import stat
    import subprocess
    from ctypes.wintypes import DWORD, HANDLE, LPCWSTR, LPVOID

    STOP_SIGNALS = (signal.SIGTERM, signal.SIGBREAK)
    WITHOUT_CTRL_C: dict[str, Any] = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
    MORE_OPEN_FILES = "Have the program close some of its other files"

    _RETRY_SECONDS = (0.001, 0.004, 0.015, 0.06, 0.2, 0.7)  # enough to outlast a virus scan
    _LOCKED_BYTE = 1 << 30  # far past the end, because no other process may read a locked byte
    _MAX_FOLDER_CHARACTERS = 247
    _RUNS_INSIDE_QUOTES = re.compile(r'["“”„`\r\n]|(?<=\$)[({]|%(?=.*%)')

    # Constants of the Windows API.
    _DELETE = 0x10000
    _SHARE_ALL = 7
    _OPEN_EXISTING = 3
    _NO_HANDLE = HANDLE(-1).value
    _ACCESS_DENIED = 5
    _SHARING_VIOLATION = 32
    _END_OF_FILE = 38

    class _Overlapped(ctypes.Structure):
        _fields_ = (("status", LPVOID * 2), ("offset", ctypes.c_uint64), ("event", HANDLE))

    _kernel = ctypes.WinDLL("kernel32", use_last_error=True)
    _kernel.ReadFile.argtypes = _kernel.WriteFile.argtypes = HANDLE, LPVOID, DWORD, LPVOID, LPVOID
    _kernel.CreateFileW.argtypes = LPCWSTR, DWORD, DWORD, LPVOID, DWORD, DWORD, HANDLE
    _kernel.CreateFileW.restype = HANDLE
    _kernel.CloseHandle.argtypes = (HANDLE,)
    _kernel.VirtualUnlock.argtypes = LPVOID, ctypes.c_size_t

    def _transfer(function: Any, fd: int, memory: Any, offset: int) -> int:
        """Call ReadFile or WriteFile with an explicit offset, so that threads can share a file."""
        size = min(memoryview(memory).nbytes, 1 << 30)
        done = DWORD()
        overlapped = ctypes.byref(_Overlapped(offset=offset))
        handle = msvcrt.get_osfhandle(fd)
        succeeded = function(handle, address_of(memory), size, ctypes.byref(done), overlapped)
        if not succeeded:
            code = ctypes.get_last_error()
            if code != _END_OF_FILE:
                raise ctypes.WinError(code)
        return done.value

    def preadv(fd: int, buffers: Sequence[Any], offset: int) -> int:
        [out] = buffers
        return _transfer(_kernel.ReadFile, fd, out, offset)

    def pread(fd: int, size: int, offset: int) -> bytes:
        out = memoryview(bytearray(size))
        return bytes(out[: preadv(fd, [out], offset)])

    def pwrite(fd: int, data: Any, offset: int) -> int:
        return _transfer(_kernel.WriteFile, fd, data, offset)

    def open_file(path: str | Path, flags: int = os.O_RDONLY) -> int:
        return retry_if_locked(lambda: os.open(path, flags | os.O_BINARY, 0o666))

    def retry_if_locked(action: Callable[[], T]) -> T:
        for pause in _RETRY_SECONDS:
            with suppress(PermissionError):
                return action()
            if pause == _RETRY_SECONDS[2]:
                gc.collect()  # an unused store in a reference cycle may still have the file open
            time.sleep(pause)
        return action()

    def replace(source: Path, target: Path) -> None:
        def attempt() -> None:
            if source.is_dir():
                # Some file systems allow renaming a folder with open files, but none allows
                # deleting them afterwards, so refuse before anything has changed.
                check_free(source)
                if target.is_dir():
                    target.rmdir()
            os.replace(source, target)

        retry_if_locked(attempt)

    def exchange(first: Path, second: Path) -> bool:
        return False

    def sync(fd: int) -> None:
        os.fsync(fd)

    def sync_folder(folder: Path) -> None:
        """Do nothing: Python cannot open a folder here, and NTFS journals its renames in order."""

    def file_in_use(path: Path) -> Path | None:
        for file in path.rglob("*") if path.is_dir() else [path]:
            handle = _kernel.CreateFileW(str(file), _DELETE, _SHARE_ALL, None, _OPEN_EXISTING, 0, 0)
            if handle != _NO_HANDLE:
                _kernel.CloseHandle(handle)
            elif ctypes.get_last_error() == _SHARING_VIOLATION:
                return file
        return None

    def may_be_in_use(error: OSError) -> bool:
        # A folder that is a shell's working directory gives a sharing violation. A rename over
        # any open file gives "access denied".
        is_denied_rename = error.winerror == _ACCESS_DENIED and error.filename2 is not None
        return error.winerror == _SHARING_VIOLATION or is_denied_rename

    def is_too_long(path: object) -> bool:
        has_limit = not getattr(ctypes.windll.ntdll, "RtlAreLongPathsEnabled", bool)() & 1
        return has_limit and len(str(path)) > _MAX_FOLDER_CHARACTERS

    def lock(fd: int) -> bool:
        os.lseek(fd, _LOCKED_BYTE, os.SEEK_SET)
        try:
            msvcrt.locking(fd, msvcrt.LK_NBLCK, 1)
        except OSError as error:
            return error.errno != errno.EACCES
        return True

    def unlock(fd: int, path: Path) -> None:
        with suppress(OSError):
            msvcrt.locking(fd, msvcrt.LK_UNLCK, 1)
        os.close(fd)
        with suppress(OSError):
            path.unlink()

    def map_files(
        files: Iterable[tuple[int, int]], stride: int, total: int
    ) -> list[tuple[mmap.mmap, int]]:
        return [(mmap.mmap(fd, size, access=mmap.ACCESS_READ), 0) for fd, size in files]

    def release_pages(span: mmap.mmap) -> None:
        """Evict the pages by unlocking them, which works although it reports a failure."""
        _kernel.VirtualUnlock(address_of(span), len(span))

    def will_need(fd: int, offset: int, size: int) -> None:
        pass

    def blocks_read() -> int:
        return 0

    def max_open_files() -> int:
        return 8192  # the C runtime's limit

    def hold_across_forks(held: "threading.RLock") -> None:
        pass

    def is_broken_pipe(error: OSError) -> bool:
        from_c_runtime = error.errno == errno.EINVAL and not (error.filename or error.winerror)
        if from_c_runtime and stat.S_ISFIFO(os.fstat(1).st_mode):
            return True
        return isinstance(error, BrokenPipeError)

    def command_line(words: Iterable[str]) -> str:
        """Quote for both cmd and PowerShell. What either would run inside quotes becomes `?`."""
        return " ".join(_quoted(_RUNS_INSIDE_QUOTES.sub("?", word)) for word in words)

    def _quoted(word: str) -> str:
        # Trailing backslashes are doubled, because they would otherwise escape the closing quote.
        backslashes = word[len(word.rstrip("\\")) :]
        return word if re.fullmatch(r"[\w=./\\:+-]+", word) else f'"{word}{backslashes}"'

    def expanded(path: Path) -> list[Path]:
        pattern = str(path).replace("[", "[[]")  # only * and ? are wildcards here
        if path.exists():
            return [path]
        matches = [Path(match) for match in sorted(glob.glob(pattern))]
        return matches or [path]
