"""A folder of downloaded files that stays within a size, and that processes can share.

An entry is a file that never changes, whose modification time says when it was last used. It is
downloaded under another name and then renamed, so it is whole or absent. Readers take no lock.

A process first claims the entries that it will download, which reserves their space and keeps other
processes from downloading them too. The folder holds:

    lock                    The file that is locked while entries are claimed, added or removed.
    NAME                    An entry.
    OWNER.owner             A file that is locked for as long as a claim's process lives.
    NAME.SIZE.OWNER.part    An entry that is claimed, and perhaps partly downloaded.
"""

import os
import re
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from replaytool import system
from replaytool.errors import ArgumentError, DiskError, ReplayError
from replaytool.wording import size_text

_MAX_DEFAULT_BYTES = 100 * 10**9
_WAIT_SECONDS = 0.02
_ENTRY = re.compile(r"[0-9a-f]{32}(-\d+)?")
_PART = re.compile(rf"({_ENTRY.pattern})\.(?P<size>\d+)\.(?P<owner>[0-9a-f]+)\.part")

# A file's lock belongs to a whole process, so the threads of one take turns.
_turn = threading.Lock()


def _renew_turn() -> None:
    global _turn
    _turn = threading.Lock()


system.around_forks(lambda: None, lambda: None, _renew_turn)


def default_folder() -> Path:
    """Return the folder for downloads and unfinished uploads, unless the user passes another."""
    chosen = os.environ.get("REPLAYTOOL_CACHE")
    return Path(chosen).expanduser().resolve() if chosen else system.cache_home() / "replaytool"


@contextmanager
def temporary_folder() -> Iterator[Path]:
    """Give a folder for an empty cache, on the default one's disk, and delete it afterwards."""
    default_folder().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=default_folder(), ignore_cleanup_errors=True) as folder:
        yield Path(folder)


class Cache:
    """The entries in a folder, which may take up to `limit` bytes.

    An entry's name is 32 hexadecimal digits, and optionally a dash and a number. The default limit
    is half of the space that the cache could take, and at most 100 GB.
    """

    def __init__(self, parent: Path | None, limit: int | None) -> None:
        self.folder = (parent or default_folder()) / "shards"
        self._prefix = f"{self.folder}{os.sep}"
        with self._reporting_errors():
            self.folder.mkdir(parents=True, exist_ok=True)
            if limit is None:
                used = sum(size for _, size in self._entries().values())
                limit = min((shutil.disk_usage(self.folder).free + used) // 2, _MAX_DEFAULT_BYTES)
        self.limit = limit

    def path(self, name: str) -> str:
        return self._prefix + name

    def use(self, name: str) -> bool:
        """Return whether an entry is there, and if so, make it the last to be evicted."""
        now = time.time_ns()
        try:
            os.utime(self.path(name), ns=(now, now))
        except OSError as error:  # it may be there, but belong to another user
            return not isinstance(error, FileNotFoundError)
        return True

    def discard(self, name: str) -> None:
        with suppress(OSError):
            os.unlink(self.path(name))

    def fill(self, sizes: Mapping[str, int], write: Callable[[dict[str, Path]], None]) -> None:
        """Add the entries that have these sizes, or as many of the first as fit together.

        `write` is given a path for each entry that no other process is adding, and must fill those
        files. This returns when the others have arrived too.
        """
        wanted = {}
        room = self.limit
        for name, size in sizes.items():
            if size > self.limit:
                raise ArgumentError(
                    f"The cache is limited to {size_text(self.limit)}, but one of the store's "
                    f"files has {size_text(size)}",
                    remedy="Pass a larger cache_bytes, or a cache_dir on a disk with more space",
                )
            if size <= room:
                wanted[name] = size
                room -= size
        with _turn, self._reporting_errors():
            while wanted := {name: size for name, size in wanted.items() if not self.use(name)}:
                owner_file = self.folder / f"{os.urandom(8).hex()}.owner"
                with self._claim(wanted, owner_file) as parts:
                    if not parts:
                        time.sleep(_WAIT_SECONDS)
                        continue
                    try:
                        write(parts)
                        self._publish(parts)
                    except (OSError, ReplayError):
                        if owner_file.exists():
                            raise
                        continue  # the cache was deleted meanwhile, and the claim with it
                wanted = {name: size for name, size in wanted.items() if name not in parts}

    @contextmanager
    def _claim(self, sizes: Mapping[str, int], owner_file: Path) -> Iterator[dict[str, Path]]:
        """Make room for those entries that nobody has or is adding, and give each a file."""
        with ExitStack() as stack:
            with self._locked():
                claimed = self._live_claims()
                room = self.limit - sum(claimed.values())
                parts = {}
                for name, size in sizes.items():
                    if name not in claimed and size <= room and not self.use(name):
                        parts[name] = self.folder / f"{name}.{size}.{owner_file.stem}.part"
                        room -= size
                if parts:
                    self._evict_down_to(room)
                    fd = system.open_file(owner_file, os.O_RDWR | os.O_CREAT)
                    stack.callback(system.unlock, fd, owner_file)
                    system.lock(fd)
                for part in parts.values():
                    stack.callback(self.discard, part.name)
                    part.touch()
            yield parts

    def _publish(self, parts: Mapping[str, Path]) -> None:
        with self._locked():
            for name, part in parts.items():
                system.replace(part, self.folder / name)
                self.use(name)

    def _live_claims(self) -> dict[str, int]:
        """Return the size of each claimed entry, after deleting what dead processes have left."""
        names = os.listdir(self.folder)
        live_owners = set()
        for name in (name for name in names if name.endswith(".owner")):
            with suppress(FileNotFoundError, PermissionError):  # its claim has just ended
                fd = system.open_file(self.folder / name, os.O_RDWR)
                if system.lock(fd):
                    system.unlock(fd, self.folder / name)
                else:
                    os.close(fd)
                    live_owners.add(name.removesuffix(".owner"))
        claimed = {}
        for part in filter(None, map(_PART.fullmatch, names)):
            if part["owner"] in live_owners:
                claimed[part[1]] = int(part["size"])
            else:
                self.discard(part[0])
        return claimed

    def _entries(self) -> dict[str, tuple[int, int]]:
        """Return when each entry was last used, and its size."""
        entries = {}
        for name in filter(_ENTRY.fullmatch, os.listdir(self.folder)):
            with suppress(FileNotFoundError):
                status = os.stat(self.path(name))
                entries[name] = status.st_mtime_ns, status.st_size
        return entries

    def _evict_down_to(self, limit: int) -> None:
        entries = self._entries()
        used = sum(size for _, size in entries.values())
        for name in sorted(entries, key=entries.__getitem__):
            if used <= limit:
                return
            with suppress(PermissionError):  # Windows cannot delete a file that is in use
                Path(self.path(name)).unlink(missing_ok=True)
                used -= entries[name][1]

    @contextmanager
    def _locked(self) -> Iterator[None]:
        self.folder.mkdir(parents=True, exist_ok=True)  # the user may delete a cache at any time
        with system.waiting_for_lock(self.folder / "lock", os.O_CREAT):
            yield

    @contextmanager
    def _reporting_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if isinstance(error, ReplayError):
                raise
            raise DiskError(
                f"{self.folder}: the cache cannot be written ({error.strerror})",
                remedy="Choose another folder with cache_dir, or with the environment variable "
                "REPLAYTOOL_CACHE",
            ) from error
