"""All that depends on the operating system. The two halves below define the same names."""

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
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")

PAGE_BYTES = mmap.PAGESIZE
_PROC, _CGROUPS = Path("/proc"), Path("/sys/fs/cgroup")


def address_of(memory: Any) -> int:
    return int(np.frombuffer(memory, np.uint8).ctypes.data)


def check_free(path: Path) -> None:
    if held := held_file(path):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(held))


@cache
def max_mappings() -> int:
    """How many memory mappings the kernel allows a process."""
    try:
        return int((_PROC / "sys/vm/max_map_count").read_bytes())
    except (OSError, ValueError):
        return 65530


def usable_cores() -> int:
    """The cores that this process may run on, within its container's quota of CPU time."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min([cores or 1, *map(math.ceil, _cpu_quotas())])


def _cpu_quotas() -> Iterator[float]:
    """The quota, in cores, of each control group that holds this process."""
    groups = []
    with suppress(OSError):
        groups = [line.split(":", 2) for line in (_PROC / "self/cgroup").read_text().splitlines()]
    for _, controllers, path in groups:
        files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
        group = PurePosixPath(path.lstrip("/"))
        for folder in (_CGROUPS / controllers / each for each in (group, *group.parents)):
            with suppress(OSError, ValueError):  # no such file, or "max"
                quota, period = " ".join((folder / name).read_text() for name in files).split()
                if int(quota) > 0:
                    yield int(quota) / int(period)


if sys.platform != "win32":
    import fcntl
    import resource

    STOP_SIGNALS = (signal.SIGTERM,)  # which is how schedulers pre-empt
    WITHOUT_CTRL_C: dict[str, Any] = {"start_new_session": True}  # for `Popen`
    MORE_OPEN_FILES = "Allow more open files with `ulimit -n`"

    _MAP_FIXED = 0x10  # the same on Linux, macOS and the BSDs; Python does not export it
    _AT_FDCWD, _RENAME_EXCHANGE = -100, 2
    _THIS_THREAD = getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)

    pread, preadv, pwrite = os.pread, os.preadv, os.pwrite

    def open_file(path: str | Path, flags: int = os.O_RDONLY) -> int:
        return os.open(path, flags, 0o666)

    def retry_if_locked(action: Callable[[], T]) -> T:
        """Do something to a file that another program may have open for a moment."""
        return action()

    def replace(source: Path, target: Path) -> None:
        """Rename a file over a file, or a folder over an empty one."""
        os.replace(source, target)

    def exchange(first: Path, second: Path) -> bool:
        """Swap two paths in one step. False where the system or file system cannot."""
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
        """On macOS, `fsync` stops at the drive's cache, and not every file system offers more."""
        if full := getattr(fcntl, "F_FULLFSYNC", None):
            try:
                fcntl.fcntl(fd, full)
                return
            except OSError as error:
                if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOTTY):
                    raise
        os.fsync(fd)

    def sync_folder(folder: Path) -> None:
        fd = open_file(folder)
        try:
            sync(fd)
        except OSError as error:
            if error.errno != errno.EINVAL:  # some file systems cannot sync a folder
                raise
        finally:
            os.close(fd)

    def held_file(path: Path) -> Path | None:
        """A file at or under `path` that cannot be replaced or removed, since it is open."""
        return None

    def may_be_in_use(error: OSError) -> bool:
        """Whether a refusal may come from a holder that `held_file` cannot see."""
        return False

    def is_too_long(path: object) -> bool:
        """Whether a path that the system does not find may just be past its limit of length."""
        return False

    def lock(fd: int) -> bool:
        """False if another process has it. Unlike `flock`'s, a forked child does not inherit it."""
        try:
            fcntl.lockf(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            # A file system without locks lets everyone in, as docs/guarantees.md warns.
            return error.errno in (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP)
        return True

    def unlock(fd: int, path: Path) -> None:
        """Close a locked file, and remove it without taking it from its next holder."""
        with suppress(OSError):
            path.unlink()
        os.close(fd)

    def map_files(
        files: Iterable[tuple[int, int]], stride: int, total: int
    ) -> list[tuple[mmap.mmap, int]]:
        """Map the first bytes of each file, given as (fd, size). Returns each one's map and offset.

        Here they lie `stride` apart in one map of `total` bytes, and no descriptor stays open.
        """
        span, places = mmap.mmap(-1, total, mmap.MAP_PRIVATE, mmap.PROT_READ), []
        base, flags = address_of(span), mmap.MAP_SHARED | _MAP_FIXED
        for offset, (fd, size) in zip(range(0, total, stride), files, strict=False):
            if _libc().mmap(base + offset, size, mmap.PROT_READ, flags, fd, 0) != base + offset:
                raise OSError(code := ctypes.get_errno(), os.strerror(code))
            places.append((span, offset))
        return places

    def give_back(span: mmap.mmap) -> None:
        """Take a map's pages out of the process's resident memory. They return when touched."""
        span.madvise(mmap.MADV_DONTNEED)

    def will_need(fd: int, offset: int, size: int) -> None:
        """Ask the kernel to start reading a file's bytes, without waiting for them."""
        if sys.platform == "linux":
            step = 128 << 10  # each request is cut down to the device's read-ahead window
            for start in range(offset, offset + size, step):
                length = min(step, offset + size - start)
                os.posix_fadvise(fd, start, length, os.POSIX_FADV_WILLNEED)

    def blocks_read() -> int:
        """A count that grows when this thread's reads reach the disk."""
        return resource.getrusage(_THIS_THREAD).ru_inblock

    def max_open_files() -> int:
        allowed = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        return sys.maxsize if allowed == resource.RLIM_INFINITY else allowed

    def hold_across_forks(held: "threading.RLock") -> None:
        os.register_at_fork(
            before=held.acquire, after_in_parent=held.release, after_in_child=held.release
        )

    def is_broken_pipe(error: OSError) -> bool:
        return isinstance(error, BrokenPipeError)

    def command_line(words: Iterable[str]) -> str:
        """As the user's shell needs them quoted."""
        return shlex.join(words)

    def expanded(path: Path) -> list[Path]:
        """What a path on the command line stands for, where the shell leaves wildcards alone."""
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

    _PAUSES = (0.001, 0.004, 0.015, 0.06, 0.2, 0.7)  # enough to outlast a virus scanner's look
    _LOCKED_BYTE = 1 << 30  # far past the end, since nobody else may read a locked byte
    _MAX_FOLDER_CHARACTERS = 247
    _ACTIVE = re.compile(r'["“”„`\r\n]|(?<=\$)[({]|%(?=.*%)')
    _DELETE, _SHARE_ALL, _OPEN_EXISTING, _NO_HANDLE = 0x10000, 7, 3, HANDLE(-1).value
    _ACCESS_DENIED, _SHARING_VIOLATION, _END_OF_FILE = 5, 32, 38

    class _Overlapped(ctypes.Structure):
        _fields_ = (("status", LPVOID * 2), ("offset", ctypes.c_uint64), ("event", HANDLE))

    _kernel = ctypes.WinDLL("kernel32", use_last_error=True)
    _kernel.ReadFile.argtypes = _kernel.WriteFile.argtypes = HANDLE, LPVOID, DWORD, LPVOID, LPVOID
    _kernel.CreateFileW.argtypes = LPCWSTR, DWORD, DWORD, LPVOID, DWORD, DWORD, HANDLE
    _kernel.CreateFileW.restype = HANDLE
    _kernel.CloseHandle.argtypes = (HANDLE,)
    _kernel.VirtualUnlock.argtypes = LPVOID, ctypes.c_size_t

    def _transfer(function: Any, fd: int, memory: Any, offset: int) -> int:
        """The offset goes with the call, so threads can share a file."""
        size, done = min(memoryview(memory).nbytes, 1 << 30), DWORD()
        place = ctypes.byref(_Overlapped(offset=offset))
        handle = msvcrt.get_osfhandle(fd)
        succeeded = function(handle, address_of(memory), size, ctypes.byref(done), place)
        if not succeeded and (code := ctypes.get_last_error()) != _END_OF_FILE:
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
        for pause in _PAUSES:
            with suppress(PermissionError):
                return action()
            if pause == _PAUSES[2]:
                gc.collect()  # a store that is gone may be waiting in a cycle
            time.sleep(pause)
        return action()

    def replace(source: Path, target: Path) -> None:
        def attempt() -> None:
            if source.is_dir():
                # Not every file system refuses this itself, and none could finish the job.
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
        """Python cannot open a folder here. NTFS journals its renames, in order."""

    def held_file(path: Path) -> Path | None:
        for file in path.rglob("*") if path.is_dir() else [path]:
            handle = _kernel.CreateFileW(str(file), _DELETE, _SHARE_ALL, None, _OPEN_EXISTING, 0, 0)
            if handle != _NO_HANDLE:
                _kernel.CloseHandle(handle)
            elif ctypes.get_last_error() == _SHARING_VIOLATION:
                return file
        return None

    def may_be_in_use(error: OSError) -> bool:
        # A shell's working folder gives the first. A rename over any open file gives the second.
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

    def give_back(span: mmap.mmap) -> None:
        """Unlocking pages that were never locked reports a failure, and evicts them."""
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
        return (from_c_runtime and stat.S_ISFIFO(os.fstat(1).st_mode)) or isinstance(
            error, BrokenPipeError
        )

    def command_line(words: Iterable[str]) -> str:
        """For both cmd and PowerShell. What either would run even inside quotes becomes `?`."""
        return " ".join(_quoted(_ACTIVE.sub("?", word)) for word in words)

    def _quoted(word: str) -> str:
        backslashes = word[len(word.rstrip("\\")) :]  # are doubled, or they would escape the quote
        return word if re.fullmatch(r"[\w=./\\:+-]+", word) else f'"{word}{backslashes}"'

    def expanded(path: Path) -> list[Path]:
        pattern = str(path).replace("[", "[[]")  # only * and ? are wildcards here
        return [path] if path.exists() else [*map(Path, sorted(glob.glob(pattern)))] or [path]
