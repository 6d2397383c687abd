"""Validation of the arguments that users pass to public functions.

Most functions here take an argument's name and its value. They return the value as a plain Python
or NumPy type, or raise an error that names the argument.
"""

import operator
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from numbers import Real
from pathlib import Path
from typing import Any, TypeAlias, TypeVar, cast
from urllib.parse import unquote, urlsplit

import numpy as np
import numpy.typing as npt

from replaytool import system
from replaytool.errors import ArgumentError, ArgumentTypeError, OutOfRangeError
from replaytool.urls import Location, StorageOptions, Url, is_url
from replaytool.versions import to_array
from replaytool.wording import short_repr

T = TypeVar("T")
Names: TypeAlias = str | Iterable[str]

_MANGLED_URL = re.compile(r"[a-z][a-z0-9]+:[/\\]")  # what `Path` makes of a URL


def is_flag(value: Any) -> bool:
    """Return whether a value is a bool of Python or of an array library, and so not a number."""
    return isinstance(value, bool) or "bool" in str(getattr(value, "dtype", ""))


def integer(name: str, value: Any, least: int | None = 0, most: int | None = None) -> int:
    """Return `value` as an int, checking that it is an integer within the inclusive limits."""
    try:
        number = operator.index(None if is_flag(value) else value)  # type: ignore[arg-type]
    except TypeError:
        raise ArgumentTypeError(f"{name} must be an integer, not {short_repr(value)}.") from None
    if least is not None and number < least:
        raise ArgumentError(f"{name}={number} is too small. It must be at least {least}.")
    if most is not None and number > most:
        raise ArgumentError(f"{name}={number} is too large. It must be at most {most}.")
    return number


def byte_count(name: str, value: Any, least: int = 0) -> int:
    """Return a size as an int. A whole float, such as 4e9, is accepted too."""
    is_whole_float = isinstance(value, float) and value.is_integer()
    return integer(name, int(value) if is_whole_float else value, least)


def fraction(name: str, value: Any) -> float:
    """Return `value` as a float, checking that it is from 0 to 1."""
    if not isinstance(value, Real) or is_flag(value):
        raise ArgumentTypeError(f"{name} must be a number from 0 to 1, not {short_repr(value)}.")
    if not 0 <= float(value) <= 1:
        raise ArgumentError(f"{name}={value} is out of range. It must be from 0 to 1.")
    return float(value)


def flag(name: str, value: Any, remedy: str) -> bool:
    """Return `value` as a bool, checking that it is a single bool or number.

    A plain `bool(value)` would turn both `[False, False]` and "False" into True.
    """
    if type(value) is bool:
        return value
    array = as_array(name, value)
    if array.size != 1 or array.dtype.kind not in "biuf":
        cause = f"{name} must be one True or False value, not {short_repr(value, 60)}"
        raise ArgumentTypeError(cause, remedy=remedy)
    return bool(array.item())


def as_array(name: str, value: Any) -> npt.NDArray[Any]:
    """Return `value` as a NumPy array, or raise an error that names it."""
    try:
        return to_array(value)
    except (RuntimeError, TypeError, ValueError) as error:
        raise ArgumentError(
            f"{short_repr(name)} cannot be made into an array ({error}). "
            "Pass a NumPy array, a number, or nested lists of equal lengths."
        ) from error


def position(what: str, index: Any, count: int) -> int:
    """Return `index` as a position among `count` items. A negative index counts from the end.

    `what` names the items in errors, such as "episode".
    """
    number = integer(f"The {what} index", index, least=None)
    if not -count <= number < count:
        if count == 0:
            raise OutOfRangeError(f"There is no {what} {number}, because there are no {what}s.")
        raise OutOfRangeError(
            f"There is no {what} {number}. The valid indices run from 0 to {count - 1}."
        )
    return number % count


def span(what: str, chosen: slice, count: int) -> range:
    """Return the positions that a slice selects among `count` items, which errors call `what`."""
    try:
        return range(count)[chosen]
    except (TypeError, ValueError):
        raise ArgumentError(
            f"{short_repr(chosen)} is not a valid slice of {what}s. "
            "Use integers, and a step other than 0."
        ) from None


def plain_text(value: T) -> T:
    """Return a NumPy string as `str`, because NumPy 1 and 2 pickle and print it differently."""
    return cast(T, str(value)) if isinstance(value, np.str_) else value


def as_names(argument: str, value: Names) -> list[str]:
    """Return one string, or an iterable of strings, as a list of plain strings."""
    names = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if not all(isinstance(name, str) for name in names):
        raise ArgumentTypeError(
            f"{argument} takes a string or a list of strings, not {short_repr(value)}."
        )
    return list(map(plain_text, names))


def as_location(given: str | os.PathLike[str]) -> Location:
    """Return a URL as a `Url`, and anything else as `as_path` does."""
    if isinstance(given, Url):
        return given
    if isinstance(given, str) and given.startswith("file://"):
        parts = urlsplit(given)
        if parts.netloc not in ("", "localhost") or parts.query or parts.fragment:
            # Leaving that part out would name another file.
            raise ArgumentError(
                "A file:// URL cannot have a host, a '?' or a '#'", remedy="Pass a plain path"
            )
        return Path(system.path_in_url(unquote(parts.path)))
    return Url.parse(given) if isinstance(given, str) and is_url(given) else as_path(given)


def resolved(location: Location) -> Location:
    """Return a local path as an absolute one with no links in it, and a URL as it is."""
    return location.resolve() if isinstance(location, Path) else location


def with_storage_options(items: Sequence[T], options: StorageOptions) -> list[T]:
    """Return the items, with each `Url` among them given the options for its protocol."""
    if not isinstance(options, Mapping | None):
        raise ArgumentTypeError('storage_options must be a dict, such as {"anon": True}.')
    options = options or {}
    protocols = sorted({item.protocol for item in items if isinstance(item, Url)})
    is_by_protocol = any(isinstance(options.get(protocol), Mapping) for protocol in protocols)
    is_by_protocol &= all(isinstance(value, Mapping) for value in options.values())
    if options and not is_by_protocol and len(protocols) > 1:
        # Otherwise one service's token could be sent to the other.
        raise ArgumentError(
            f"The storage options do not say whether they are for {' or '.join(protocols)}",
            remedy=f"Name the protocol, as in --storage-option {protocols[0]}.NAME=VALUE, "
            f"or {{{protocols[0]!r}: {{...}}}} in Python",
        )

    def bound(url: Url) -> Url:
        return url.with_options(options.get(url.protocol, {}) if is_by_protocol else options)

    return [cast(T, bound(item)) if isinstance(item, Url) else item for item in items]


def as_path(path: str | os.PathLike[str]) -> Path:
    """Return a local path as a `Path`, with `~` expanded. URLs are refused."""
    if not isinstance(path, str | os.PathLike):
        raise ArgumentTypeError(f"Expected a path, not {short_repr(path)}. Pass a str or a Path.")
    text = os.fspath(as_location(path) if isinstance(path, str) and is_url(path) else path)
    if (mangled := _MANGLED_URL.match(text)) and not os.path.exists(mangled[0]):
        raise ArgumentError(
            f"A path that starts with {mangled[0]!r} looks like a URL that has lost a slash",
            remedy="Pass a URL as a str, and not as a Path",
        )
    if "\0" in text:
        raise ArgumentError(
            f"{short_repr(text)} is not a local path, because it has a NUL character. Remove it."
        )
    return Path(os.path.expanduser(path))


def matches(episode_id: str, pattern: str) -> bool:
    """Return whether a glob matches an episode id, or consecutive `/`-separated parts of it.

    The pattern is tried as plain text too, so that brackets in a name need no escaping.
    """
    padded = f"/{episode_id}/"
    return f"/{pattern}/" in padded or fnmatchcase(padded, f"*/{pattern}/*")
