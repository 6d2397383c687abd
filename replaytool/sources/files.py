"""`File`, through which formats read a source's files, whether in folders or inside an archive.

`scan` creates the `File` objects. Tar and zip archives and remote files are read in place, so a
format never needs to know where a file is. This module also has small helpers for grouping, sorting
and caching files.
"""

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
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import lru_cache, wraps
from pathlib import PurePosixPath
from typing import IO, Any, Concatenate, ParamSpec, TypeVar

from replaytool.lazy import cached
from replaytool.remote import streams
from replaytool.remote.streams import RemoteFile, RemoteStream
from replaytool.remote.transfers import Stamp
from replaytool.seekable import SeekableStream
from replaytool.urls import Location, Url
from replaytool.version_errors import tolerating

P = ParamSpec("P")
T = TypeVar("T")

GZIP_MAGIC = b"\x1f\x8b"
_HEAD_BYTES = 512
_IN_MEMORY_BYTES = 32 << 20
_ERROR_PAGE = re.compile(rb'<(!doctype|html|head|\?xml|error)|\{\s*"error"|[45]0\d:? \w|entry not')

# Set by `lookalikes` while the format of a remote source is detected.
choose_representative: ContextVar[Callable[["File"], "File"] | None] = ContextVar(
    "choose_representative", default=None
)


@dataclass(frozen=True)
class File:
    """One file of a source: on disk or at a URL, and perhaps a member of a tar or zip archive.

    Read it with `open`, `open_seekable` or `read`, which work in every case. It is hashable and
    picklable, and holds no open handle.

    Attributes:
        path: The path or URL of the file, or of the archive that contains it.
        name: The file's path relative to the source, with forward slashes.
        location: The absolute path that the file would have if every archive were unpacked into a
            folder of the same name. Use it to find neighbouring files, and never open it.
        size: The size of the content in bytes.
        stamp: Numbers that change whenever the content may have changed.
        member: The file's name inside the archive, or None if it is not in one.
        tar_offset: The position of the content in a tar archive, or None if it is not in one.
    """

    path: Location
    name: str
    location: PurePosixPath
    size: int
    stamp: tuple[int, ...]
    member: str | None = None
    tar_offset: int | None = None

    def __str__(self) -> str:
        return f"{self.path}:{self.member}" if self.member else str(self.path)

    @property
    def folder(self) -> PurePosixPath:
        """The folder that contains `location`."""
        return self.location.parent

    @cached
    def suffix(self) -> str:
        """The extension in lower case, with its dot."""
        return self.location.suffix.lower()

    @property
    def stem(self) -> str:
        """`name` without its extension, which is the usual start of an episode's id."""
        return self.name.removesuffix(self.location.suffix)

    @property
    def remote(self) -> RemoteFile | None:
        """The remote file that holds the content, or None if that is on this machine."""
        return RemoteFile(self.path, Stamp(*self.stamp)) if isinstance(self.path, Url) else None

    @property
    def representative(self) -> "File":
        """The file to look at in order to recognise this one, which is usually this one itself."""
        choose = choose_representative.get()
        return choose(self) if choose else self

    def open(self) -> IO[bytes]:
        """Return a binary stream for reading from start to end. The caller closes it."""
        if self.member is None:
            return _open(self.path, self.stamp)
        if self.tar_offset is not None:
            archive = _open(self.path, self.stamp)
            return io.BufferedReader(_ByteRange(archive, self.tar_offset, self.size))
        return _zip_archive(self.path, self.stamp).open(self.member)

    def open_seekable(self) -> IO[bytes]:
        """Return a binary stream that can seek quickly. The caller closes it.

        Seeking in a zip member is slow, so one is first copied to memory or to a temporary file.
        """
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
        """Return the content as bytes.

        Args:
            size: The largest number of bytes to read from the start, or -1 for all of them.
        """
        with self.open() as stream:
            return stream.read(size)

    def read_json(self) -> Any:
        """Return the content, parsed as JSON.

        Raises:
            ValueError: The content is not valid JSON.
        """
        return json.loads(self.read())

    @property
    def head(self) -> bytes:
        """The first 512 bytes, for recognising a format. It is empty if the file is unreadable."""
        return self.representative.own_head

    @property
    def zip_names(self) -> frozenset[str]:
        """The names of the members if this is a valid zip file, and otherwise an empty set."""
        return self.representative.own_zip_names

    @cached
    def own_head(self) -> bytes:
        with tolerating(Exception):
            return self.read(_HEAD_BYTES)
        return b""

    @cached
    def own_zip_names(self) -> frozenset[str]:
        if not self.own_head.startswith(b"PK"):
            return frozenset()
        with (
            tolerating(Exception),
            self.open_seekable() as stream,
            zipfile.ZipFile(stream) as archive,
        ):
            return frozenset(archive.namelist())
        return frozenset()

    def impostor(self) -> tuple[str, str] | None:
        """Check whether the file is unreadable, or is what a failed download leaves behind.

        Returns:
            A cause and a remedy to pass to `bad`, if the file is missing, not permitted, empty, a
            Git LFS pointer or a web server's error page. Otherwise None.
        """
        head = self.own_head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
        if not self.remote and not os.path.exists(self.path):
            return "the file is missing, or is a link to nothing", "Restore it, or remove the link"
        if not self.remote and not os.access(self.path, os.R_OK):
            return "you do not have permission to read the file", "Check its permissions"
        if not self.size:
            remedy = "Download or copy it again, or remove it if nothing was recorded"
            return "this is an empty file", remedy
        if head.startswith(b"version https://git-lfs"):
            return "this is a Git LFS pointer, not the data", "Run `git lfs pull` in its repository"
        if _ERROR_PAGE.match(head):
            remedy = "Check the address and your access to it, and download the file again"
            return "this is an error page from a web server, not the data", remedy
        return None

    def __reduce__(self) -> tuple[Any, ...]:
        # Cached properties, such as `head`, stay out of the pickle.
        fields = self.path, self.name, self.location, self.size, self.stamp
        return File, (*fields, self.member, self.tar_offset)


def _open(path: Location, stamp: tuple[int, ...]) -> IO[bytes]:
    if isinstance(path, Url):
        return io.BufferedReader(RemoteStream(RemoteFile(path, Stamp(*stamp))))
    return open(path, "rb")


def reading_files(files: Iterable[File]) -> AbstractContextManager[None]:
    """Return the context in which a job reads its files. See `streams.reading`."""
    remote = [each for file in files if (each := file.remote)]
    return streams.reading((each.url for each in remote), remote)


@lru_cache(maxsize=2)
def _zip_archive(path: Location, stamp: tuple[int, ...]) -> zipfile.ZipFile:
    """Return an open zip file from a cache, which `stamp` invalidates if the file changes.

    Opening a zip file reads its whole directory, which is too slow to repeat for each member.
    """
    return zipfile.ZipFile(_open(path, stamp) if isinstance(path, Url) else path)


@contextmanager
def unpacked(file: File) -> Iterator[Any]:
    """Open a file as a binary stream, and decompress it if it is gzipped."""
    with file.open() as stream:
        yield gzip.GzipFile(fileobj=stream) if file.own_head.startswith(GZIP_MAGIC) else stream


_last_loaded: dict[tuple[Any, ...], Any] = {}


def last_loaded(load: Callable[Concatenate[File, P], T]) -> Callable[Concatenate[File, P], T]:
    """Decorate a function that parses a whole file, so that its results are reused.

    Some files are parsed to detect their format, to infer a recipe, and to read them. Only the
    results for the latest file are kept. Any further arguments must be hashable and positional.
    """

    @wraps(load)
    def cached_load(file: File, /, *arguments: P.args, **keywords: P.kwargs) -> T:
        key = file, load, *arguments
        result: T | None = _last_loaded.get(key)
        if result is None:
            if any(other[0] != file for other in list(_last_loaded)):
                _last_loaded.clear()  # before loading, so that two files are never in memory
            result = load(file, *arguments, **keywords)
            _last_loaded[key] = result
        return result

    return cached_load


@contextmanager
def closing_archives() -> Iterator[None]:
    """Release the cached zip files, fetched bytes and parsed file when the block ends."""
    try:
        yield
    finally:
        _zip_archive.cache_clear()
        _last_loaded.clear()
        streams.forget_blocks()


class _ByteRange(SeekableStream):
    """A read-only stream over a range of bytes in a larger file, such as a member of a tar."""

    def __init__(self, file: Any, start: int, size: int) -> None:
        super().__init__(size)
        self._file = file
        self._start = start

    def readinto(self, buffer: Any) -> int:
        self._file.seek(self._start + self.position)
        remaining = max(0, self.size - self.position)
        count = self._file.readinto(memoryview(buffer)[:remaining]) or 0
        self.position += count
        return count

    def close(self) -> None:
        self._file.close()
        super().close()


def files_under(
    roots: Iterable[PurePosixPath], files: Iterable[File]
) -> dict[PurePosixPath, dict[str, File]]:
    """Return the files below each root folder, keyed by their paths relative to that root."""
    by_root: dict[str, dict[str, File]] = {str(root).rstrip("/"): {} for root in roots}
    if not by_root:
        return {}
    for file in files:
        folder = location = str(file.location)
        while folder:
            folder = folder.rpartition("/")[0]
            if folder in by_root:
                by_root[folder][location[len(folder) + 1 :]] = file
    return {PurePosixPath(root or "/"): members for root, members in by_root.items()}


def natural_key(name: str) -> tuple[list[str | int], str]:
    """Return a sort key that compares numbers by value, so `episode_2` precedes `episode_10`."""
    parts = re.split(r"([0-9]{1,30})", name)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], name


def normalised(name: str) -> str:
    """Return a name in Unicode's NFC form, because macOS and Linux store accents differently."""
    return unicodedata.normalize("NFC", name)
