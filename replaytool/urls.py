"""`Url`, the address of a remote file or folder, which keeps its credentials to itself.

A URL can hold a password or a signed query, and its storage options can hold keys. Those are kept
in an `Access`, apart from the text that is printed, compared and recorded. An ordinary pickle
leaves them out. They are only pickled into the pipe to a worker that this process starts, as
`multiprocessing` does with its own key.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any, NoReturn, TypeAlias
from urllib.parse import quote, unquote

from replaytool.errors import ArgumentError
from replaytool.lazy import late_import

StorageOptions: TypeAlias = Mapping[str, Any] | None

_URL = re.compile(r"((?:\w+::)*\w[\w+]+)://([^/?]*)([^?]*)\??(.*)", re.DOTALL)
_HOST = re.compile(r"(\[[^]]*\]|[^:]*)(:\d*)?")
_URL_CHARACTERS = "%/:@!$&'()*+,;=?"
_HTTP = ("http", "https")
# The storage options that are known not to be secret. Every other one is treated as a secret.
_PUBLIC_OPTIONS = {"access", "anon", "endpoint", "endpoint_url", "profile", "project"}
_PUBLIC_OPTIONS |= {"region_name", "requester_pays", "use_ssl", "version_aware"}
_PUBLIC_TOKENS = ("anon", "cache", "cloud", "google_default", False, True)

_is_sending_to_worker = ContextVar("is_sending_to_worker", default=False)
# The credentials that this process was last given for each address, for what it unpickles.
_known: dict[str, "Access"] = {}


@dataclass(frozen=True, eq=False)
class Access:
    """What it takes to reach the files under one URL.

    Attributes:
        root: The URL that the user gave, without its credentials.
        user: The `name:password@` that was before its host, or "".
        query: The text that followed its `?`, or "".
        options: The keyword arguments for fsspec's file system.
        lacks_secrets: Whether this came from a pickle that had left credentials out.
    """

    root: str
    user: str = field(default="", repr=False)
    query: str = field(default="", repr=False)
    options: Mapping[str, Any] = field(default_factory=dict, repr=False)
    lacks_secrets: bool = False

    @property
    def identity(self) -> str:
        """A text without secrets, which differs between servers that have a bucket of one name."""
        return _identity(self.root, _public(self.options))

    @property
    def secrets(self) -> list[str]:
        """Every text that must not appear in a message."""
        public = set(_texts(_public(self.options)))
        given = [self.query, self.user.rstrip("@"), self.user.rstrip("@").partition(":")[2]]
        return [text for text in (*given, *_texts(self.options)) if text and text not in public]

    def __reduce__(self) -> tuple[Any, ...]:
        is_spawning = late_import("multiprocessing.context").get_spawning_popen() is not None
        if is_spawning or _is_sending_to_worker.get():
            return Access, (self.root, self.user, self.query, self.options, self.lacks_secrets)
        return _unpickle, (
            self.root,
            _public(self.options),
            self.lacks_secrets or bool(self.secrets),
        )


def _unpickle(root: str, options: dict[str, Any], had_secrets: bool) -> Access:
    public = Access(root, options=options, lacks_secrets=had_secrets)
    return _known.get(public.identity, public)


def _identity(root: str, public_options: Mapping[str, Any]) -> str:
    return f"{root} {sorted(public_options.items())}"


def _public(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the storage options that may be saved, such as an endpoint."""
    public: dict[str, Any] = {}
    for name, value in options.items():
        if name == "client_kwargs" and isinstance(value, Mapping):
            public |= {name: _public(value)} if _public(value) else {}
        elif name in _PUBLIC_OPTIONS or (name == "token" and value in _PUBLIC_TOKENS):
            public |= {} if re.search("[@?]", str(value)) else {name: value}
    return public


def _texts(value: Any) -> Iterator[str]:
    """Yield the strings in nested options."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _texts(item)


@contextmanager
def sending_to_worker() -> Iterator[None]:
    """Let the pickles that are made in this block hold credentials. They must not be saved."""
    token = _is_sending_to_worker.set(True)
    try:
        yield
    finally:
        _is_sending_to_worker.reset(token)


@dataclass(frozen=True)
class Url:
    """The address of a remote file or folder. `str(url)` gives it without any credentials.

    Like a `Path`, it has a `name`, a `stem` and a `parent`, and `/` joins a name to it.
    """

    text: str
    access: Access = field(compare=False, repr=False)

    @classmethod
    def parse(cls, text: str) -> "Url":
        """Return the `Url` for a text of which `is_url` is true."""
        match = _URL.fullmatch(text)
        assert match is not None
        protocol, authority, path, query = match.groups()
        user, at, host = authority.rpartition("@")
        # These errors quote nothing, because it is not clear which part is the secret.
        if "::" in protocol or re.search(r"::\w+://", text):
            remedy = "Give only its last part. Zip and tar archives are read in place"
            raise ArgumentError("A URL that is chained with '::' cannot be used", remedy=remedy)
        if not _HOST.fullmatch(host):
            remedy = "If it has a password, percent-encode that, or pass it as a storage option"
            raise ArgumentError("A URL has an invalid host or port", remedy=remedy)
        protocol = protocol.lower()
        if protocol in _HTTP:
            path, query = quote(path, _URL_CHARACTERS), quote(query, _URL_CHARACTERS)
        elif ":" not in user:  # such as Azure's container@account
            host, user, at = authority, "", ""
        root = f"{protocol}://{host}{path.rstrip('/')}"
        return cls(root, Access(root, user + at, query))

    def with_options(self, options: Mapping[str, Any]) -> "Url":
        """Return this URL with storage options, and remember its credentials for unpickling."""
        old = self.access
        access = Access(old.root, old.user, old.query, {**old.options, **options})
        if access.secrets:
            _known[access.identity] = access
        return Url(self.text, access)

    def __str__(self) -> str:
        return self.text

    def __fspath__(self) -> NoReturn:
        raise ArgumentError(
            f"{self} is a URL, but a local path is needed here",
            remedy="Only sources, stores that are read, and the output of convert can be remote, "
            "so use a folder on this machine, and copy it yourself",
        )

    def __truediv__(self, name: str) -> "Url":
        return Url(f"{self.text}/{quote(name) if self.is_http else name}", self.access)

    @property
    def protocol(self) -> str:
        """The part before `://`, such as "s3"."""
        return self.text.partition("://")[0]

    @property
    def is_http(self) -> bool:
        return self.protocol in _HTTP

    @property
    def with_credentials(self) -> str:
        """The text to send to the server, which must never be shown or saved."""
        query = f"?{self.access.query}" if self.access.query else ""
        return self.text.replace("://", f"://{self.access.user}", 1) + query

    def as_posix(self) -> str:
        """Return an absolute path that stands for this URL, such as "/s3/bucket/key"."""
        text = unquote(self.text) if self.is_http else self.text
        return "/" + text.replace("://", "/", 1)

    @property
    def name(self) -> str:
        return PurePosixPath(self.as_posix()).name

    @property
    def stem(self) -> str:
        return PurePosixPath(self.as_posix()).stem

    @property
    def parent(self) -> "Url":
        return Url(self.text.rpartition("/")[0], self.access)


Location: TypeAlias = Path | Url


def is_url(text: str) -> bool:
    return _URL.fullmatch(text) is not None


def location_of(text: str) -> Location:
    """Return the path or the URL whose `str` is this text."""
    return Url.parse(text) if is_url(text) else Path(text)


def is_within(location: Location, folder: Location) -> bool:
    """Return whether a location is this folder, or lies under it."""
    if isinstance(location, Path) and isinstance(folder, Path):
        return location.is_relative_to(folder)
    return f"{location}/".startswith(f"{folder}/")
