"""Running fsspec's file systems so that no thread exists between two calls.

fsspec's ordinary methods start a thread that never ends, and refuse to work after a fork. So each
`Connection` has an asynchronous file system on an event loop of its own, which runs only during a
call. Idle connections are kept, because making one costs more than a request does. They are closed
before a fork, so that two processes never share a socket.
"""

import asyncio
import atexit
import gc
import threading
from collections import deque
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures.thread import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from replaytool import system
from replaytool.errors import ArgumentError, MissingExtraError, require
from replaytool.remote.failures import RangesIgnoredError, details
from replaytool.urls import Url

T = TypeVar("T")

MAX_REQUESTS = 16  # at one time
CONNECT_SECONDS = 10
SILENCE_SECONDS = 30  # how long a reply may pause, however long the whole takes
_MAX_IDLE = 4
_WAKE_SECONDS = 0.2  # on Windows, Ctrl-C cannot interrupt a wait
# The package that serves each protocol, and the extra that installs it.
_BACK_ENDS = {
    **dict.fromkeys(("s3", "s3a"), ("s3fs", "s3")),
    **dict.fromkeys(("gs", "gcs"), ("gcsfs", "gcs")),
    **dict.fromkeys(("http", "https"), ("aiohttp", "http")),
    "hf": ("huggingface_hub", "hub"),
}

_idle: deque["Connection"] = deque()
_inherited: list["Connection"] = []  # a parent's, which must be neither used nor collected


def run(url: Url, work: Callable[["Connection"], Coroutine[Any, Any, T]]) -> T:
    """Return the result of `work` on a connection to the server of `url`."""
    connection = _borrow(url)
    try:
        return connection.finish(work(connection))
    finally:
        _idle.append(connection)
        _close_idle(_MAX_IDLE)


@contextmanager
def collector_paused() -> Iterator[None]:
    """Keep the garbage collector from running, for requests that are made with a lock held.

    It could run in the request's thread, and finalise an object that needs that lock. h5py has
    such a lock, which it holds while it reads a stream, and during a fork.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Connection:
    """One of fsspec's file systems, for one thread at a time."""

    def __init__(self, url: Url) -> None:
        self.key = _key(url)
        self._url = url
        self._kind = _file_system_class(url)
        self._loop = asyncio.SelectorEventLoop()
        self._session: Any = None
        self.fs: Any = None

    async def open(self) -> None:
        """Create the file system and its session, unless that has been done."""
        if self.fs is None:
            self.fs = self._create()
        start = getattr(self.fs, "set_session", None) or getattr(self.fs, "_set_session", None)
        if self._session is None and self.fs.async_impl and start:
            self._session = await start()

    def path(self, url: Url) -> str:
        """Return what the file system calls this URL."""
        return str(self._kind._strip_protocol(url.with_credentials))

    async def call(self, method: str, *arguments: Any, **keywords: Any) -> Any:
        """Call a method of the file system, in a thread if it would block."""
        if self.fs.async_impl:
            return await getattr(self.fs, f"_{method}")(*arguments, **keywords)
        return await asyncio.to_thread(getattr(self.fs, method), *arguments, **keywords)

    def finish(self, work: Coroutine[Any, Any, T]) -> T:
        """Run the event loop until `work` is done, and cancel that after Ctrl-C.

        The loop gets a thread, because the caller's may be running another, as a notebook's is.
        """
        task = self._loop.create_task(work)
        is_over = threading.Event()

        def spin() -> None:
            try:
                with ThreadPoolExecutor(MAX_REQUESTS) as threads:
                    self._loop.set_default_executor(threads)
                    self._loop.run_until_complete(asyncio.wait([task]))
            finally:
                is_over.set()

        thread = threading.Thread(target=spin)
        thread.start()
        try:
            while not is_over.wait(_WAKE_SECONDS):
                pass
        finally:
            if not is_over.is_set():
                self._loop.call_soon_threadsafe(task.cancel)
            thread.join()
        return task.result()

    def close(self, is_exiting: bool) -> None:
        """Close the sockets and the loop. A program that is exiting may start no thread."""
        with suppress(Exception), collector_paused():
            if self._session is not None:
                finish = self._loop.run_until_complete if is_exiting else self.finish
                finish(self._session.close())
        self._loop.close()

    def _create(self) -> Any:
        url = self._url
        options = {**self._kind._get_kwargs_from_urls(url.with_credentials), **url.access.options}
        for name, default in _default_options(url).items():
            given = options.get(name, default)
            options[name] = {**default, **given} if isinstance(default, dict) else given
        if self._kind.async_impl:
            options |= {"asynchronous": True, "loop": self._loop}
        try:
            fs = self._kind(**options, skip_instance_cache=True, use_listings_cache=False)
        except (TypeError, KeyError) as error:
            cause = f"{url}: the storage options cannot be used ({details(url, error)})"
            raise ArgumentError(cause, remedy="Check their names and values") from None
        if url.protocol in ("s3", "s3a"):
            fs.retries = 1
        return fs


def _default_options(url: Url) -> dict[str, Any]:
    """Return options that set time-outs, and leave retries and parallel requests to `transfers`."""
    if url.protocol in ("s3", "s3a"):
        config = {
            "connect_timeout": CONNECT_SECONDS,
            "read_timeout": SILENCE_SECONDS,
            "max_pool_connections": MAX_REQUESTS,
            "retries": {"total_max_attempts": 1},
        }
        return {"max_concurrency": 1, "config_kwargs": config}
    if url.is_http:
        timeouts = require("aiohttp", "http").ClientTimeout
        client = {
            "timeout": timeouts(sock_connect=CONNECT_SECONDS, sock_read=SILENCE_SECONDS),
            "headers": {"Accept-Encoding": "identity"},
            "raise_for_status": _refuse_ignored_range,
            "requote_redirect_url": False,  # which would break a signature
            "trust_env": True,
        }
        return {"encoded": True, "simple_links": False, "client_kwargs": client}
    return {}


async def _refuse_ignored_range(response: Any) -> None:
    """Stop a server from sending a whole file, of any size, in reply to a request for a part."""
    if response.status == 200 and "Range" in response.request_info.headers:
        raise RangesIgnoredError


def _file_system_class(url: Url) -> Any:
    """Return fsspec's class for a URL, or raise an error that says what to install."""
    package, extra = _BACK_ENDS.get(url.protocol, ("fsspec", "http"))
    require(package, extra)
    try:
        return require("fsspec", extra).get_filesystem_class(url.protocol)
    except ValueError:
        cause = f"{url}: fsspec does not know the protocol {url.protocol!r}"
        raise ArgumentError(cause, remedy="Use one such as s3, gs, hf or https") from None
    except MissingExtraError:
        raise
    except ImportError as error:
        cause = f"{url}: fsspec's back end for {url.protocol!r} is not installed ({error})"
        raise MissingExtraError(cause, remedy="Install it with pip") from None


def _key(url: Url) -> tuple[Any, ...]:
    """Return what two URLs must share to share a connection."""
    return url.text.split("/")[:3], url.access.user, url.access.options


def _borrow(url: Url) -> Connection:
    # A connection is off the list while it is examined, so two threads never get the same one.
    with suppress(IndexError):
        for _ in range(len(_idle)):
            connection = _idle.pop()
            if connection.key == _key(url):
                return connection
            _idle.appendleft(connection)
    return Connection(url)


def _close_idle(keep: int = 0, is_exiting: bool = False) -> None:
    with suppress(IndexError):
        while len(_idle) > keep:
            _idle.popleft().close(is_exiting)


def _disown_idle() -> None:
    """In a forked child, set aside any connection that another thread gave back meanwhile."""
    _inherited.extend(_idle)
    _idle.clear()


system.around_forks(_close_idle, lambda: None, _disown_idle)
atexit.register(_close_idle, is_exiting=True)
