"""Checking the arguments that users pass."""

import operator
import os
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from numbers import Real
from pathlib import Path
from typing import Any, TypeAlias, TypeVar, cast

import numpy as np
import numpy.typing as npt

from replaytool.errors import ArgumentError, ArgumentTypeError, OutOfRangeError
from replaytool.versions import to_array

T = TypeVar("T")
Names: TypeAlias = str | Iterable[str]

_NOT_LOCAL = re.compile(r"^\w+://|\0")


def is_flag(value: Any) -> bool:
    """Whether this is a bool of Python or of an array library. Some would pass for 0 or 1."""
    return isinstance(value, bool) or "bool" in str(getattr(value, "dtype", ""))


def integer(name: str, value: Any, least: int | None = 0, most: int | None = None) -> int:
    """`value` as an int, if it is a whole number within the inclusive limits."""
    try:
        number = operator.index(None if is_flag(value) else value)  # type: ignore[arg-type]
    except TypeError:
        raise ArgumentTypeError(f"{name} must be a whole number, not {value!r}.") from None
    if least is not None and number < least:
        raise ArgumentError(f"{name}={number} is too small. The least it can be is {least}.")
    if most is not None and number > most:
        raise ArgumentError(f"{name}={number} is too large. The most it can be is {most}.")
    return number


def fraction(name: str, value: Any) -> float:
    """`value` as a float, if it is from 0 to 1."""
    if not isinstance(value, Real) or is_flag(value):
        raise ArgumentTypeError(f"{name} must be a number from 0 to 1, not {value!r}.")
    if not 0 <= float(value) <= 1:
        raise ArgumentError(f"{name}={value}. It must be from 0 to 1.")
    return float(value)


def flag(name: str, value: Any, remedy: str) -> bool:
    """Python's own truth would make True of `[False, False]`, and of "False"."""
    if type(value) is bool:
        return value
    array = as_array(name, value)
    if array.size != 1 or array.dtype.kind not in "biuf":
        raise ArgumentTypeError(f"{name} is one True or False", remedy=remedy)
    return bool(array.item())


def as_array(name: str, value: Any) -> npt.NDArray[Any]:
    try:
        return to_array(value)
    except (RuntimeError, TypeError, ValueError) as error:
        raise ArgumentError(f"{name!r} cannot be made into an array: {error}") from error


def position(what: str, index: Any, count: int) -> int:
    """`index` into `count` things, with negative numbers counted from the end."""
    number = integer(f"The {what} number", index, least=None)
    if not -count <= number < count:
        raise OutOfRangeError(f"There is no {what} {number}. They run from 0 to {count - 1}.")
    return number % count


def span(what: str, chosen: slice, count: int) -> range:
    """The positions that a slice picks among `count` things."""
    try:
        return range(count)[chosen]
    except (TypeError, ValueError):
        raise ArgumentError(
            f"{chosen} picks no {what} numbers. Use whole numbers, and a step other than 0."
        ) from None


def plain_text(value: T) -> T:
    """Return a NumPy string as `str`, since its pickle and `repr` differ between NumPy 1 and 2."""
    return cast(T, str(value)) if isinstance(value, np.str_) else value


def as_names(argument: str, value: Names) -> list[str]:
    names = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if not all(isinstance(name, str) for name in names):
        raise ArgumentTypeError(f"{argument} takes a string or a list of strings, not {value!r}.")
    return list(map(plain_text, names))


def as_path(path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise ArgumentTypeError(f"Expected a path, not {path!r}.")
    if _NOT_LOCAL.search(os.fspath(path)):
        raise ArgumentError(f"{path!r} is not a local path. Download or mount the data first.")
    return Path(os.path.expanduser(path))


def matches(episode_id: str, pattern: str) -> bool:
    """Whether `pattern` fits the id, or a run of its `/`-separated parts.

    The pattern is tried as plain text too, so that brackets in a name need no escaping.
    """
    padded = f"/{episode_id}/"
    return f"/{pattern}/" in padded or fnmatchcase(padded, f"*/{pattern}/*")
