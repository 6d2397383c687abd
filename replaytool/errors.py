"""The errors a user can cause, and the checks that raise them."""

import difflib
import operator
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any


class ReplayError(Exception):
    """A failure with a cause outside replaytool. The message says where, what, and what to do."""

    def __str__(self) -> str:
        # KeyError would quote the message.
        return Exception.__str__(self)


class ArgumentError(ReplayError, ValueError):
    """An argument has a value that cannot work."""


class ArgumentTypeError(ReplayError, TypeError):
    """An argument is the wrong kind of thing."""


class UnknownNameError(ReplayError, KeyError):
    """No field or episode has this name."""


class OutOfRangeError(ReplayError, IndexError):
    """No episode or sequence has this number."""


class NotFoundError(ReplayError, FileNotFoundError):
    """A store or source does not exist."""


class ExistsError(ReplayError, FileExistsError):
    """The output path is taken."""


class DiskError(ReplayError, OSError):
    """The operating system refused a read or a write."""


class MissingExtraError(ReplayError, ImportError):
    """An optional dependency is not installed."""


class DamagedStoreError(ReplayError):
    """A file of a store is missing, changed, or belongs to another store."""


class BadReplayError(ReplayError):
    """One replay is unusable. These are the errors that `--skip-bad` steps over."""


def damaged(path: object, cause: str) -> DamagedStoreError:
    return DamagedStoreError(
        f"{path}: {cause}. Restore the store from a copy, or convert the replays again."
    )


@contextmanager
def explaining_paths() -> Iterator[None]:
    """Report the system's refusal of a path, where nothing closer to it has."""
    try:
        yield
    except OSError as error:
        if isinstance(error, ReplayError) or error.filename is None:
            raise
        remedy = "Check the path and its permissions"
        raise DiskError(f"{error.filename}: {error.strerror}. {remedy}.") from error


def nearest(name: str, choices: Iterable[str]) -> str:
    """A sentence that suggests the choice closest to a mistyped `name`."""
    return "".join(
        f"Did you mean {match!r}?" for match in difflib.get_close_matches(name, list(choices), 1, 0)
    )


def integer(name: str, value: Any, least: int | None = 0, most: int | None = None) -> int:
    """`value` as an int, if it is a whole number within the inclusive limits."""
    try:
        number = operator.index(None if isinstance(value, bool) else value)  # type: ignore[arg-type]
    except TypeError:
        raise ArgumentTypeError(f"{name} must be a whole number, not {value!r}.") from None
    if least is not None and number < least:
        raise ArgumentError(f"{name}={number} is too small. The least it can be is {least}.")
    if most is not None and number > most:
        raise ArgumentError(f"{name}={number} is too large. The most it can be is {most}.")
    return number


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


def require(module: str, extra: str) -> Any:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"This needs {module}, which comes with the extra replaytool[{extra}]. "
            f"In replaytool's checkout, run: pip install '.[{extra}]'"
        ) from error
