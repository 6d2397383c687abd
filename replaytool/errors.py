"""The exceptions and the warning that replaytool raises, and helpers that build common ones.

Every exception derives from `ReplayError`. Most also derive from the built-in exception that a
caller would expect, so `except KeyError` or `except OSError` works too. A "replay" is a source
file of recorded episodes, and a "store" is the Zarr folder that replays are converted into.
"""

import difflib
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from replaytool import system
from replaytool.lazy import late_import
from replaytool.versions import import_advice
from replaytool.wording import short_repr

_MIN_SIMILARITY = 0.65  # which one wrong letter in a name of three letters still reaches


class ReplayError(Exception):
    """The base class of replaytool's errors.

    The message says where the problem is, what happened, and what to do next.

    Args:
        cause: What went wrong. With a `remedy`, it has no final full stop. Without one, it is
            the whole message.
        *more: Further arguments for `Exception`.
        remedy: What to do about it, as a sentence without its full stop.

    Attributes:
        cause: The message without the remedy, so that a caller with better advice can reuse it.
        remedy: The advice, or "" if it was not given separately.
    """

    def __init__(self, cause: object = "", *more: object, remedy: str = "") -> None:
        # An optional sentence, such as that of `did_you_mean`, leaves a space when it is empty.
        if isinstance(cause, str):
            cause = cause.rstrip(" ")
        remedy = remedy.strip(" ")
        super().__init__(f"{cause}. {remedy}." if remedy else cause, *more)
        self.cause = str(cause)
        self.remedy = remedy

    def __str__(self) -> str:
        # KeyError would quote the message.
        return Exception.__str__(self)


class ReplayWarning(UserWarning):
    """A warning that replaytool gives through Python's `warnings` module.

    Args:
        text: The message.
        code: A name for this kind of warning, such as "buffer-capacity-reduced".

    Attributes:
        code: The name of this kind of warning. It stays the same when the text is reworded.
    """

    def __init__(self, text: str, code: str | None = None) -> None:
        super().__init__(text)
        self.code = code


class ArgumentError(ReplayError, ValueError):
    """An argument has an invalid value."""


class ArgumentTypeError(ReplayError, TypeError):
    """An argument has the wrong type."""


class UnknownNameError(ReplayError, KeyError):
    """No field or episode has this name."""


class OutOfRangeError(ReplayError, IndexError):
    """The index of an episode, a sequence or a transition is out of range."""


class NotFoundError(ReplayError, FileNotFoundError):
    """A store or source does not exist."""


class ExistsError(ReplayError, FileExistsError):
    """Something already exists at the output path."""


class DiskError(ReplayError, OSError):
    """The operating system refused a read or a write."""


class InUseError(DiskError):
    """Windows refused to replace or remove a file, because a program has it open."""


class RemoteError(DiskError):
    """A remote file cannot be read or written. It may be valid, so it is never skipped."""


class UnreachableError(RemoteError):
    """A server did not give a proper answer, even after several attempts."""


class MissingExtraError(ReplayError, ImportError):
    """An optional dependency is not installed, is too old, or cannot be imported."""


class DamagedStoreError(ReplayError):
    """A file of a store or a replay buffer is missing, was changed, or belongs to another one."""


class BadReplayError(ReplayError):
    """One replay cannot be converted. These are the errors that `--skip-bad` skips."""


class ReaderError(ReplayError):
    """The code that reads a format failed. The replay may be valid, so it is never skipped."""


def damaged_store(path: object, cause: str) -> DamagedStoreError:
    """Return the error for a damaged file of a store, with advice on how to recover."""
    remedy = "Restore the store from a backup or, if it was made from replays, convert them again"
    return DamagedStoreError(f"{path}: {cause}", remedy=remedy)


def missing_file(path: object, cause: str = "the file is missing") -> ReplayError:
    """Return the error for a file of a store that was not found."""
    return path_too_long(path) or damaged_store(path, cause)


def path_too_long(path: object) -> DiskError | None:
    """Return an error if Windows may have failed to find a path because of its length, or None."""
    if not system.is_too_long(path):
        return None
    remedy = "Use a shorter folder path, or turn on the Windows setting LongPathsEnabled"
    return DiskError(f"{path}: this path is longer than Windows allows", remedy=remedy)


def unreadable_file(path: object, error: OSError) -> DiskError:
    """Return the error for a file that the operating system refused to read."""
    return DiskError(
        f"{path}: the file cannot be read ({error.strerror}). Check its permissions and the disk."
    )


@contextmanager
def reporting_path_errors() -> Iterator[None]:
    """Turn an OSError that names a path into a DiskError with advice.

    Public functions use this as a decorator, for the errors that no inner code has explained.
    """
    try:
        yield
    except OSError as error:
        if isinstance(error, ReplayError) or error.filename is None:
            raise
        if isinstance(error, FileNotFoundError):
            too_long = path_too_long(error.filename)
            if too_long:
                raise too_long from error
        remedy = "Check the path and its permissions"
        raise DiskError(f"{error.filename}: {error.strerror}. {remedy}.") from error


def close_or_warn(close: Callable[[], None], folder: Path) -> None:
    """Call `close`, and turn a ReplayError into a warning.

    This is for finalizers, which have no caller to raise to. There is no warning if `folder` has
    been deleted, because the unsaved data is then no longer wanted.
    """
    try:
        close()
    except ReplayError as error:
        if folder.exists():
            warnings.warn(ReplayWarning(str(error), code="close-failed"), stacklevel=1)


def did_you_mean(name: str, choices: Iterable[str]) -> str:
    """Return "Did you mean 'x'?" for the choice that `name` is probably a typo of, or else "".

    `ReplayError` strips spaces from the end of its cause and from both ends of its remedy, so the
    result can be put there whether or not it is empty.
    """
    choices = list(choices)
    for choice in difflib.get_close_matches(name, choices, 5, _MIN_SIMILARITY):
        if _is_close(name, choice):
            return f"Did you mean {short_repr(choice)}?"
    # The name may be right but for its case or its group, as "frame" for "observation/frame".
    ending = f"/{name}".lower()
    same_name = [choice for choice in choices if f"/{choice}".lower().endswith(ending)]
    if len(same_name) == 1:
        return f"Did you mean {short_repr(same_name[0])}?"
    return ""


def _is_close(name: str, choice: str) -> bool:
    """Return whether two names are still similar without the leading groups that they share.

    Otherwise the long prefix would make any two names under "observation/" look alike.
    """
    name_parts = name.split("/")
    choice_parts = choice.split("/")
    while name_parts and choice_parts and name_parts[0] == choice_parts[0]:
        del name_parts[0], choice_parts[0]
    if not name_parts or not choice_parts:  # one is a group that contains the other
        return True
    matcher = difflib.SequenceMatcher(None, "/".join(choice_parts), "/".join(name_parts))
    return matcher.ratio() >= _MIN_SIMILARITY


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
                f"This needs {module}, which is not installed. It comes with the extra "
                f"replaytool[{extra}]. In the folder of replaytool's source code, run: "
                f'pip install ".[{extra}]"'
            ) from error
        raise MissingExtraError(
            f"{module}, which replaytool[{extra}] uses, is installed but cannot be imported "
            f"({error})",
            remedy=import_advice(module),
        ) from error
