"""The errors a user can meet."""

import difflib
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from replaytool import system
from replaytool.lazy import late_import
from replaytool.versions import import_advice


class ReplayError(Exception):
    """A failure that says where, what, and what to do.

    Where a caller may have better advice, the `remedy` is given apart from the `cause`.
    """

    def __init__(self, cause: object = "", *more: object, remedy: str = "") -> None:
        super().__init__(f"{cause}. {remedy}." if remedy else cause, *more)
        self.cause, self.remedy = str(cause), remedy

    def __str__(self) -> str:
        # KeyError would quote the message.
        return Exception.__str__(self)


class ReplayWarning(UserWarning):
    """A warning that replaytool gives through Python's `warnings` module.

    Its `code` names the kind of warning, and stays the same when the text is reworded.
    """

    def __init__(self, text: str, code: str | None = None) -> None:
        super().__init__(text)
        self.code = code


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


class InUseError(DiskError):
    """Windows refused to replace or remove a file, because a program has it open."""


class MissingExtraError(ReplayError, ImportError):
    """An optional dependency is not installed, is too old, or cannot be imported."""


class DamagedStoreError(ReplayError):
    """A file of a store is missing, changed, or belongs to another store."""


class BadReplayError(ReplayError):
    """One replay is unusable. These are the errors that `--skip-bad` steps over."""


class ReaderError(ReplayError):
    """A format's own code failed. That says nothing about the replay, so it is never skipped."""


def damaged_store(path: object, cause: str) -> DamagedStoreError:
    remedy = "Restore the store from a copy, or convert the replays again"
    return DamagedStoreError(f"{path}: {cause}", remedy=remedy)


def missing_file(path: object, cause: str = "missing") -> ReplayError:
    return path_too_long(path) or damaged_store(path, cause)


def path_too_long(path: object) -> DiskError | None:
    """For a path that was not found, if its length may be why."""
    if not system.is_too_long(path):
        return None
    remedy = "Use a shorter folder, or turn on the system's setting LongPathsEnabled"
    return DiskError(f"{path}: this path is longer than Windows allows", remedy=remedy)


def unreadable_file(path: object, error: OSError) -> DiskError:
    return DiskError(f"{path}: cannot be read ({error.strerror}). Check the disk and permissions.")


@contextmanager
def reporting_path_errors() -> Iterator[None]:
    """Report the system's refusal of a path, where nothing closer to it has."""
    try:
        yield
    except OSError as error:
        if isinstance(error, ReplayError) or error.filename is None:
            raise
        if isinstance(error, FileNotFoundError) and (reason := path_too_long(error.filename)):
            raise reason from error
        remedy = "Check the path and its permissions"
        raise DiskError(f"{error.filename}: {error.strerror}. {remedy}.") from error


def close_or_warn(close: Callable[[], None], folder: Path) -> None:
    """For a finalizer, which has no caller to raise to. Work in a removed `folder` is unwanted."""
    try:
        close()
    except ReplayError as error:
        if folder.exists():
            warnings.warn(str(error), stacklevel=1)


def did_you_mean(name: str, choices: Iterable[str]) -> str:
    """A sentence that suggests the choice closest to a mistyped `name`."""
    return "".join(
        f"Did you mean {match!r}?" for match in difflib.get_close_matches(name, list(choices), 1, 0)
    )


def require(module: str, extra: str) -> Any:
    """Import an optional dependency, or raise an error that says how to get a working one."""
    try:
        return late_import(module)
    except ImportError as error:
        is_absent = isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(
            f"{error.name}."
        )
        if is_absent:
            raise MissingExtraError(
                f"This needs {module}, which comes with the extra replaytool[{extra}]. "
                f'In replaytool\'s checkout, run: pip install ".[{extra}]"'
            ) from error
        raise MissingExtraError(
            f"{module}, which replaytool[{extra}] uses, is installed but cannot be imported "
            f"({error})",
            remedy=import_advice(module),
        ) from error
