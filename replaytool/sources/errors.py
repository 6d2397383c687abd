"""The errors that formats raise, and the code that turns any exception into a message for users.

Reading a replay can fail in several ways, and each needs different advice. `explained` tells them
apart:

- The file is damaged, malformed or unsafe. That gives a `BadReplayError`, which `--skip-bad` skips.
- The machine, an installed library or the format's own code is at fault. That gives another
  `ReplayError`, which is never skipped, because valid data would be lost.

A file is called "cut off or damaged" only if its own framing or checksums prove it. Decoders, which
often do not know the file's name, raise `MalformedError`, `DamagedError` or `RefusedError`, and a
surrounding `blaming` block adds the name.
"""

import errno
import gzip
import json
import os
import re
import tarfile
import traceback
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from replaytool import interrupts, system
from replaytool.errors import BadReplayError, DiskError, MissingExtraError, ReaderError, ReplayError
from replaytool.sources.files import File
from replaytool.version_errors import is_version_error, library_older_than_file

REFETCH = "Download or copy it again"
# Default remedies must hold for every file that gets them, including one that is intact.
_FIX_OR_REPORT = (
    "Fix the file, or leave it out of the conversion. "
    "If you believe that it is valid, please report this as a bug"
)
_RESAVE_AS_ARRAYS = (
    "If you trust the file, load it with the library that wrote it, "
    "save its arrays with numpy.savez, and convert those"
)
_MAX_QUOTED_CHARACTERS = 120

# The remedies for errors of the operating system that say nothing about the replay.
_MACHINE_LIMITS = {
    errno.ENOSPC: "Free some space in the temporary folder, or unpack the archive",
    errno.EMFILE: system.MORE_OPEN_FILES,
    errno.ENFILE: system.MORE_OPEN_FILES,
    errno.EIO: "Check the disk",
    errno.ESTALE: "Check the network file system",
}
_NETWORK_ERRORS = {errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTUNREACH, errno.ENOTCONN}
# Any exception from these packages is about the bytes that they were given.
_PARSERS = {"PIL", "av", "h5py", "json", "lz4", "msgpack", "numcodecs", "pyarrow", "zipfile"}
_HDF5_DAMAGE = re.compile("truncated file|checksum|filter returned failure")


class MalformedError(ValueError):
    """A file does not hold what its format requires, although it may be intact.

    `cause` is a clause that will follow the file's path, and `remedy` says what to do. `flags` are
    the arguments of `convert` that the remedy names, which `inspect` puts in its suggested command.
    """

    def __init__(self, cause: str, remedy: str = _FIX_OR_REPORT, flags: Sequence[str] = ()) -> None:
        super().__init__(cause)
        self.remedy = remedy
        self.flags = list(flags)


class DamagedError(ValueError):
    """A file's own framing or checksums show that it was cut off or changed after writing."""


class RefusedError(ValueError):
    """A file asks for something unsafe, such as running code, although it may be intact.

    Args:
        *args: The reason, as a clause that can follow "the file was refused, because".
        remedy: What the user can do, as a sentence without its full stop.
    """

    def __init__(self, *args: object, remedy: str = _RESAVE_AS_ARRAYS) -> None:
        super().__init__(*args)
        self.remedy = remedy


def shortened(text: str) -> str:
    """Return text from a file, cut to a length that suits a message."""
    if len(text) <= _MAX_QUOTED_CHARACTERS:
        return text
    # The end of a path or a key is often the part that tells it from others.
    half = _MAX_QUOTED_CHARACTERS // 2
    return f"{text[:half]}...{text[-half:]}"


def bad(where: object, cause: str, remedy: str = _FIX_OR_REPORT) -> BadReplayError:
    """Make the error to raise for a replay that cannot be used. `--skip-bad` skips such errors.

    Args:
        where: The `File`, or text that names it and a position in it.
        cause: What is wrong, as a clause such as "the file has no 'actions' array".
        remedy: What the user can do, as a sentence. Neither this nor `cause` ends in a full stop.

    Returns:
        An error with the message "WHERE: CAUSE. REMEDY."
    """
    return BadReplayError(f"{where}: {cause}", remedy=remedy)


def set_aside(key: str, cause: str, remedy: str) -> MalformedError:
    """Return the error for an array that cannot have the role that its name suggests.

    The remedy is extended with the `--map` argument that keeps the array as an `info` field.
    """
    flags = ["--map", f"info/{key}={key}"]
    remedy = f"{remedy}, or treat the array as extra information with {system.command_line(flags)}"
    return MalformedError(cause, remedy, flags)


@contextmanager
def blaming(file: File, where: str = "") -> Iterator[None]:
    """Return a context manager that reports any exception in its block against a file.

    Args:
        file: The file that the block reads.
        where: Text that follows the file's path in the message, such as ", line 3".

    Raises:
        ReplayError: The block raised an exception. A `ReplayError` passes through unchanged, and
            any other is converted by `explained`.
    """
    try:
        yield
    except ReplayError:
        raise
    except Exception as error:
        raise explained(file, error, where) from error


@contextmanager
def expecting(what: str) -> Iterator[None]:
    """Turn errors such as `KeyError` and `TypeError` in the block into a `MalformedError`.

    Use it around code that walks untyped data, such as JSON or a pickle, where a missing key or a
    wrong type is the fault of the data. `what` names the expected content: "a replay buffer".
    """
    try:
        yield
    except (ReplayError, MalformedError, DamagedError, RefusedError, json.JSONDecodeError):
        raise
    except (ArithmeticError, AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
        if is_version_error(error):
            raise
        if isinstance(error, KeyError):
            cause = f"the data lacks {shortened(str(error))}, which {what} should have"
        else:
            cause = f"the data is not laid out as {what} should be ({_one_line(error)})"
        raise MalformedError(cause) from error


def explained(file: File, error: Exception, where: str = "") -> BadReplayError:
    """Convert an exception that was raised while reading a file into an error for the user.

    Args:
        file: The file that was being read.
        error: The exception.
        where: Text that follows the file's path in the message, such as ", line 3".

    Returns:
        An error that names the file, the cause and a remedy, if the file is at fault or is too
        large for memory.

    Raises:
        ReplayError: The file is not at fault, so it must not be skipped. This is a `DiskError` for
            a problem with the machine, a `MissingExtraError` for a library that is too old, a
            `ReaderError` for a bug in the format, or `error` itself if it is already a
            `ReplayError`.
    """
    interrupts.check()
    if isinstance(error, BadReplayError):
        return error
    if isinstance(error, ReplayError):
        raise error
    if isinstance(error, OSError) and (remedy := _MACHINE_LIMITS.get(error.errno or 0)):
        cause = f"{file}: the file cannot be read ({error.strerror})"
        raise DiskError(cause, remedy=remedy) from error
    has_network_errno = isinstance(error, OSError) and error.errno in _NETWORK_ERRORS
    if has_network_errno or isinstance(error, TimeoutError | ConnectionError):
        cause = f"{file}: the file cannot be read ({_one_line(error)})"
        raise DiskError(cause, remedy="Check the network, and run the command again") from error
    location = f"{file}{where}"
    if library := library_older_than_file(error):
        raise MissingExtraError(
            f"{location}: the installed {library} does not know a feature of this file "
            f"({_one_line(error)}), so a newer version may have written it",
            remedy=f"Upgrade {library}, or convert the file in an environment that has a newer one",
        ) from error
    if is_version_error(error):
        raise reader_failed(location, error) from error
    if isinstance(error, MemoryError):
        remedy = "Pass a smaller --jobs, or use a machine with more memory"
        return bad(location, "reading the file needs more memory than is available", remedy)
    if impostor := file.impostor():
        return bad(file, *impostor)
    if isinstance(error, MalformedError):
        return bad(location, str(error), error.remedy)
    if isinstance(error, RefusedError):
        return bad(location, f"the file was refused, because {error}", error.remedy)
    if _shows_damage(file, error):
        remedy = f"{REFETCH}. If there is no intact copy, leave it out of the conversion"
        return bad(location, f"the file is cut off or damaged ({_one_line(error)})", remedy)
    if _is_about_content(error):
        return bad(location, f"the file cannot be parsed ({_one_line(error)})")
    raise reader_failed(location, error) from error


def reader_failed(where: object, error: Exception) -> ReaderError:
    """Return the error for an exception that shows a bug in a format, or an unsuitable library."""
    frames = traceback.extract_tb(error.__traceback__)[-1:]
    origin = ""
    if frames:
        origin = f", at {os.path.basename(frames[0].filename)}:{frames[0].lineno}"
    remedy = (
        "This is probably a bug in the reader, and not a fault in the replay, so please report it. "
        "To convert the other replays, move this one out of the source"
    )
    if is_version_error(error):
        remedy = (
            "The likely cause is the version of an installed library, and not the replay. "
            "Run `pip check`, and try another version of the library that the error comes from"
        )
    details = f"{type(error).__name__}: {_one_line(error)}{origin}"
    return ReaderError(f"{where}: the code that reads it failed ({details})", remedy=remedy)


def _shows_damage(file: File, error: Exception) -> bool:
    """Return whether an exception proves damage, as opposed to a file of some other kind."""
    if isinstance(error, json.JSONDecodeError):
        # JSON counts as cut off if it starts as an object, and is valid until its last token.
        stops_short = re.fullmatch(r"[\w.+-]*\s*", error.doc[error.pos :]) is not None
        is_open = re.match(r'\s*\{\s*"', error.doc) is not None and error.msg != "Extra data"
        return is_open and (stops_short or error.msg.startswith("Unterminated string"))
    if isinstance(error, zipfile.BadZipFile):
        return file.head.startswith(b"PK") or "CRC" in str(error)
    if isinstance(error, tarfile.ReadError):
        return file.head[257:262] == b"ustar"
    if isinstance(error, OSError) and _HDF5_DAMAGE.search(str(error)):
        return True
    return isinstance(error, DamagedError | EOFError | gzip.BadGzipFile | zlib.error)


def _is_about_content(error: Exception) -> bool:
    """Return whether an exception is about the file's content, as opposed to a bug in a reader.

    It is if a parsing library raised it, or if a third-party format raised a `ValueError` or an
    `OSError`. An exception from NumPy counts as coming from the code that called NumPy.
    """
    frames = traceback.walk_tb(error.__traceback__)
    packages = [frame.f_globals.get("__name__", "").partition(".")[0] for frame, _ in frames]
    raising_package = next((name for name in reversed(packages) if name != "numpy"), "replaytool")
    defining_package = type(error).__module__.partition(".")[0]
    if raising_package in _PARSERS or defining_package not in ("builtins", "numpy"):
        return True
    return raising_package != "replaytool" and isinstance(error, ValueError | OSError)


def _one_line(error: Exception) -> str:
    """Return an exception's message as one line of limited length."""
    return " ".join(str(error).split())[:300] or type(error).__name__
