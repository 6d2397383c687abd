"""The files of a source, whether they lie in folders or inside a tar or zip archive."""

import gzip
import io
import json
import os
import re
import shutil
import tempfile
import unicodedata
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache, wraps
from pathlib import Path, PurePosixPath
from typing import IO, Any, TypeVar

from replaytool.lazy import cached
from replaytool.version_errors import tolerating

T = TypeVar("T")

GZIP_MAGIC = b"\x1f\x8b"
_HEAD_BYTES = 512
_IN_MEMORY_BYTES = 32 << 20
_ERROR_PAGE = re.compile(rb'<(!doctype|html|head|\?xml|error)|\{\s*"error"|[45]0\d:? \w|entry not')


@dataclass(frozen=True)
class File:
    """A file at `path`, or its `member` if `path` is an archive.

    `name` is relative to the source as the user gave it. `location` is where the file would be
    with every archive unpacked into a folder of its own name. It is never opened.
    """

    path: Path
    name: str
    location: PurePosixPath
    size: int
    stamp: tuple[int, ...]  # changes whenever the content may have
    member: str | None = None
    tar_offset: int | None = None

    def __str__(self) -> str:
        return f"{self.path}:{self.member}" if self.member else str(self.path)

    @property
    def folder(self) -> PurePosixPath:
        return self.location.parent

    @cached
    def suffix(self) -> str:
        return self.location.suffix.lower()

    @property
    def stem(self) -> str:
        """The name without its extension: the usual start of an episode's id."""
        return self.name.removesuffix(self.location.suffix)

    def open(self) -> IO[bytes]:
        """The content, for reading from front to back."""
        if self.member is None:
            return open(self.path, "rb")
        if self.tar_offset is not None:
            return io.BufferedReader(_Window(self.path, self.tar_offset, self.size))
        return _zip_archive(self.path, self.stamp).open(self.member)

    def open_seekable(self) -> IO[bytes]:
        """The content, for jumping about in. A zip member is slow at that, so it is copied."""
        if self.member is None or self.tar_offset is not None:
            return self.open()
        copy: IO[bytes] = io.BytesIO() if self.size < _IN_MEMORY_BYTES else tempfile.TemporaryFile()  # noqa: SIM115
        try:
            with self.open() as source:
                shutil.copyfileobj(source, copy)
        except BaseException:
            copy.close()
            raise
        copy.seek(0)
        return copy

    def read(self, size: int = -1) -> bytes:
        with self.open() as stream:
            return stream.read(size)

    def read_json(self) -> Any:
        return json.loads(self.read())

    @cached
    def head(self) -> bytes:
        """The first bytes, or none if the file cannot be read."""
        with tolerating(Exception):
            return self.read(_HEAD_BYTES)
        return b""

    @cached
    def zip_names(self) -> frozenset[str]:
        """The members, if this is a sound zip file."""
        if not self.head.startswith(b"PK"):
            return frozenset()
        with (
            tolerating(Exception),
            self.open_seekable() as stream,
            zipfile.ZipFile(stream) as archive,
        ):
            return frozenset(archive.namelist())
        return frozenset()

    def impostor(self) -> tuple[str, str] | None:
        """The cause and remedy, if this is unreadable, or what a failed download leaves."""
        head = self.head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
        if not os.path.exists(self.path):
            return "missing, or a link to nothing", "Restore it"
        if not os.access(self.path, os.R_OK):
            return "you may not read it", "Check its permissions"
        if not self.size:
            return "an empty file", "Download or copy it again"
        if head.startswith(b"version https://git-lfs"):
            return "a Git LFS pointer, not the data", "Run `git lfs pull` in its repository"
        if _ERROR_PAGE.match(head):
            return "an error page from a web server, not the data", "Download it again"
        return None

    def __reduce__(self) -> tuple[Any, ...]:
        fields = self.path, self.name, self.location, self.size, self.stamp
        return File, (*fields, self.member, self.tar_offset)


@lru_cache(maxsize=2)
def _zip_archive(path: Path, stamp: tuple[int, ...]) -> zipfile.ZipFile:
    """Opening a zip file reads its whole directory, which is too slow to do for each member."""
    return zipfile.ZipFile(path)


@contextmanager
def unpacked(file: File) -> Iterator[Any]:
    """The content, through gzip if it is packed so."""
    with file.open() as stream:
        yield gzip.GzipFile(fileobj=stream) if file.head.startswith(GZIP_MAGIC) else stream


_last_loaded: dict[tuple[Any, File], Any] = {}


def last_loaded(load: Callable[[File], T]) -> Callable[[File], T]:
    """For a file that is parsed whole to detect it, and then again to read it."""

    @wraps(load)
    def remembering(file: File) -> T:
        found: T | None = _last_loaded.get((load, file))
        if found is None:
            _last_loaded.clear()  # first, so that two are never held
            found = _last_loaded[load, file] = load(file)
        return found

    return remembering


@contextmanager
def closing_archives() -> Iterator[None]:
    try:
        yield
    finally:
        _zip_archive.cache_clear()
        _last_loaded.clear()


class _Window(io.RawIOBase):
    """A run of bytes in a larger file."""

    def __init__(self, path: Path, start: int, size: int) -> None:
        self._file = io.FileIO(path)
        self._start, self._size, self._position = start, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._size)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        self._file.seek(self._start + self._position)
        count = self._file.readinto(memoryview(buffer)[: max(0, self._size - self._position)]) or 0
        self._position += count
        return count

    def close(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()
        super().close()


def files_under(
    roots: Iterable[PurePosixPath], files: Iterable[File]
) -> dict[PurePosixPath, dict[str, File]]:
    """For each root, the files whose location is below it, by their path from there."""
    found: dict[str, dict[str, File]] = {str(root).rstrip("/"): {} for root in roots}
    for file in files if found else ():
        folder = location = str(file.location)
        while folder:
            folder = folder.rpartition("/")[0]
            if folder in found:
                found[folder][location[len(folder) + 1 :]] = file
    return {PurePosixPath(root or "/"): own for root, own in found.items()}


def natural_key(name: str) -> tuple[list[str | int], str]:
    """Sorts `episode_2` before `episode_10`."""
    parts = re.split(r"([0-9]{1,30})", name)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], name


def normalised(name: str) -> str:
    """One spelling for accents, which macOS and Linux store differently."""
    return unicodedata.normalize("NFC", name)
