"""Listing, reading and writing remote files, many at a time and with retries.

Every function returns when all its requests have ended. A failure that may pass is retried after a
growing pause. Any other failure, or the last of several, is raised as a `ReplayError`.
"""

import asyncio
import hashlib
import os
import random
import re
import shutil
from collections.abc import Awaitable, Callable, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from urllib.parse import unquote, urljoin

from replaytool.errors import NotFoundError, RemoteError, UnreachableError
from replaytool.lazy import late_import
from replaytool.remote import failures
from replaytool.remote.connection import MAX_REQUESTS, Connection, run
from replaytool.urls import Url

S = TypeVar("S")
T = TypeVar("T")

PAUSES = (0.25, 0.5, 1, 2, 4, 8)  # the seconds before each retry, at most
_MAX_UPLOADS = 4  # a back end may hold a whole file in memory
_MAX_DEPTH = 32
_COPY_BYTES = 16 << 20
_LINK = re.compile(r"""<a\s(?:[^>]*?\s)?href=(?:"([^"]*)"|'([^']*)'|([^\s>]+))""", re.IGNORECASE)
# What back ends call a value that changes with a file's content, from the most reliable on.
_VERSION_KEYS = ["ETag", "etag", "blob_id", "Last-Modified", "LastModified", "last_modified"]
_VERSION_KEYS += ["mtime", "modify", "created"]
_jitter = random.SystemRandom()  # leaves the program's own random numbers alone


class Stamp(NamedTuple):
    """Numbers that identify one version of a remote file.

    `version` is a hash of its ETag or the like, and `kind` says which of those it is. If the server
    gives none, `kind` is 0 and `version` is random, so the file never passes for a known one.
    """

    size: int
    kind: int
    version: int

    def contradicts(self, other: "Stamp") -> bool:
        """Return whether two stamps show that the file has changed."""
        is_comparable = self.kind == other.kind != 0
        return self.size != other.size or (is_comparable and self.version != other.version)


class Piece(NamedTuple):
    """The bytes from `start` to `stop` of a file that has `size` bytes."""

    url: Url
    start: int
    stop: int
    size: int


def listing(url: Url) -> dict[str, Stamp]:
    """Return the files under a URL, by their relative names. A URL of a file has the name ""."""

    async def list_files(connection: Connection, url: Url) -> dict[str, dict[str, Any]]:
        connection.fs.invalidate_cache()
        try:
            info = await connection.call("info", connection.path(url))
        except FileNotFoundError as error:
            # Some web servers know a folder only by its name with a slash.
            is_absent = url.is_http and isinstance(failures.explained(url, error), NotFoundError)
            if is_absent and (linked := await _linked_files(connection, url)):
                return linked
            raise
        is_page = url.is_http and info.get("mimetype") == "text/html"
        if is_page:
            return await _linked_files(connection, url) or {"": info}
        if info["type"] != "directory":
            return {"": info}
        prefix = connection.path(url).strip("/")
        return {
            name.lstrip("/").removeprefix(prefix).removeprefix("/"): found
            for name, found in (await _find(connection, connection.path(url))).items()
            if not name.endswith("/")  # an empty object that stands for a folder
        }

    [infos] = _each([url], list_files)
    unsized = [name for name, info in infos.items() if info.get("size") is None]
    asked = dict(zip(unsized, stamps([url / n if n else url for n in unsized]), strict=True))
    return {name: asked.get(name) or _stamp(info) for name, info in infos.items()}


async def _find(connection: Connection, path: str) -> dict[str, dict[str, Any]]:
    """Return the details of all the files under a folder."""
    # fsspec's general method leaves out any folder that it fails to list, so it is not used.
    is_async = connection.fs.async_impl
    method = getattr(type(connection.fs), "_find" if is_async else "find")
    if not method.__module__.startswith(("fsspec.asyn", "fsspec.spec")):
        return dict(await connection.call("find", path, detail=True))
    found = {}
    for info in await connection.call("ls", path, detail=True):
        if info["type"] != "directory":
            found[info["name"]] = info
        elif info["name"].rstrip("/") != path.rstrip("/"):
            found |= await _find(connection, info["name"])
    return found


async def _linked_files(connection: Connection, url: Url, depth: int = 0) -> dict[str, Any]:
    """Return the files that a web server's index page links to, with those of its subfolders."""
    page = await connection.call("cat_file", Url(f"{url}/", url.access).with_credentials)
    links = map("".join, _LINK.findall(page.decode(errors="replace")))
    targets = (urljoin(f"{url}/", link) for link in map(late_import("html").unescape, links))
    # These are compared unquoted, because servers differ in which characters they quote.
    folder = unquote(f"{url}/")
    found: dict[str, Any] = {}
    for target in dict.fromkeys(unquote(t) for t in targets if "?" not in t and "#" not in t):
        name = target.removeprefix(folder)
        if name in (target, ""):
            continue
        if not name.endswith("/"):
            found[name] = {}
        elif depth < _MAX_DEPTH:
            inner = await _linked_files(connection, url / name.rstrip("/"), depth + 1)
            found |= {name + each: {} for each in inner}
    return found


def stamps(urls: Sequence[Url]) -> list[Stamp]:
    """Return the current stamp of each file."""

    async def ask(connection: Connection, url: Url) -> Stamp:
        info = await connection.call("info", connection.path(url))
        if info["type"] == "directory":
            raise failures.not_found(url)
        if info.get("size") is None:
            cause = f"{url}: the server does not say how large the file is"
            raise RemoteError(cause, remedy="Download it, and use the local copy")
        return _stamp(info)

    return _each(urls, ask)


def _stamp(info: Mapping[str, Any]) -> Stamp:
    kind = next((n for n, key in enumerate(_VERSION_KEYS, 1) if info.get(key)), 0)
    value = info[_VERSION_KEYS[kind - 1]] if kind else os.urandom(8)
    if isinstance(value, datetime):
        value = int(value.timestamp())  # a listing may be more precise than a file's headers
    digest = hashlib.blake2b(str(value).strip('"').encode(), digest_size=8).digest()
    return Stamp(int(info["size"]), kind, int.from_bytes(digest, "little"))


def read(url: Url, retries: int | None = None) -> bytes:
    """Return the present content of a small file."""

    async def read_whole(connection: Connection, url: Url) -> bytes:
        return await _read(connection, url, None, None)

    return _each([url], read_whole, retries=retries)[0]


def read_pieces(pieces: Sequence[Piece]) -> list[bytes]:
    """Return the bytes of each piece. This raises `RangesIgnoredError` for the caller to handle."""

    async def read_piece(connection: Connection, piece: Piece) -> bytes:
        url, start, stop, size = piece
        # A whole file is asked for with no range, so that its length shows if it has grown.
        limits = (None, None) if stop - start == size else (start, stop)
        data = await _read(connection, url, *limits)
        if len(data) != stop - start:
            raise failures.ShortReplyError(
                f"a reply had {len(data):,} bytes and not {stop - start:,}, so the file may have "
                "changed since it was listed"
            )
        return data

    return _each(pieces, read_piece, lambda piece: piece.url)


async def _read(connection: Connection, url: Url, start: int | None, stop: int | None) -> bytes:
    path = connection.path(url)
    if connection.fs.async_impl:
        return bytes(await connection.call("cat_file", path, start=start, end=stop))

    def read_blocking() -> bytes:
        with connection.fs.open(path, "rb", cache_type="none") as file:
            file.seek(start or 0)
            return bytes(file.read(-1 if stop is None else stop - (start or 0)))

    return await asyncio.to_thread(read_blocking)


def download(paths: Mapping[Url, Path], finish: Callable[[Url, Path], None]) -> None:
    """Save each file at its path, and then call `finish` for it in another thread."""

    async def download_one(connection: Connection, url: Url) -> None:
        def copy_blocking() -> None:
            remote = connection.fs.open(connection.path(url), "rb", cache_type="none")
            with remote, open(paths[url], "wb") as local:
                shutil.copyfileobj(remote, local, _COPY_BYTES)

        if connection.fs.async_impl:
            await connection.call("get_file", connection.path(url), str(paths[url]))
        else:
            await asyncio.to_thread(copy_blocking)
        await asyncio.to_thread(finish, url, paths[url])

    _each(list(paths), download_one)


def upload(paths: Mapping[Url, Path], finish: Callable[[Path], None] = lambda path: None) -> None:
    """Send each local file to its URL, and then call `finish` for it."""

    async def upload_one(connection: Connection, url: Url) -> None:
        if not connection.fs.async_impl:  # object stores are asynchronous, and have no folders
            await connection.call("makedirs", connection.path(url.parent), exist_ok=True)
        await connection.call("put_file", str(paths[url]), connection.path(url))
        finish(paths[url])

    _each(list(paths), upload_one, limit=_MAX_UPLOADS)


def delete(urls: Sequence[Url]) -> None:
    """Delete exactly these files, of which any may be gone already."""

    async def delete_one(connection: Connection, url: Url) -> None:
        try:
            await connection.call("rm_file", connection.path(url))
        except Exception as error:
            if not isinstance(failures.explained(url, error), NotFoundError):
                raise

    _each(urls, delete_one)


def _each(
    items: Sequence[S],
    request: Callable[[Connection, S], Awaitable[T]],
    url_of: Callable[[Any], Url] = lambda url: url,
    limit: int = MAX_REQUESTS,
    retries: int | None = None,
) -> list[T]:
    """Return the result of a request for each item, all on one server. A failure stops the rest."""
    if not items:
        return []
    results: dict[int, T] = {}
    waiting = enumerate(items)

    async def work_through(connection: Connection) -> None:
        for number, item in waiting:
            results[number] = await _retrying(connection, request, item, url_of(item), retries)

    async def run_all(connection: Connection) -> None:
        await _retrying(connection, lambda *_: connection.open(), None, url_of(items[0]), retries)
        count = min(limit, len(items))
        workers = [asyncio.ensure_future(work_through(connection)) for _ in range(count)]
        try:
            await asyncio.gather(*workers)
        finally:
            for worker in workers:
                worker.cancel()
            await asyncio.gather(*workers, return_exceptions=True)

    run(url_of(items[0]), run_all)
    return [results[number] for number in range(len(items))]


async def _retrying(
    connection: Connection,
    request: Callable[[Connection, S], Awaitable[T]],
    item: S,
    url: Url,
    retries: int | None,
) -> T:
    """Make one request, and repeat it for as long as its failure may be temporary."""
    pauses = PAUSES[:retries]
    for pause in (*pauses, None):
        try:
            return await request(connection, item)
        except failures.RangesIgnoredError:
            raise
        except Exception as error:
            failure = error
        # These are raised outside the `except` block, so that they do not refer to the failure.
        if not failures.is_temporary(failure):
            raise failures.explained(url, failure)
        if pause is not None:
            asked = failures.requested_pause(failure)
            await asyncio.sleep(max(asked, pause * _jitter.uniform(0.5, 1)))
    raise UnreachableError(
        f"{url}: the request failed {len(pauses) + 1} times ({failures.details(url, failure)})",
        remedy="Check the network and the server, and then try again",
    )
