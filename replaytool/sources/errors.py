"""Saying why a replay could not be read, and no more than is known."""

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
_INSPECT = "Check it with the program that wrote it"

# These say nothing about the replay.
_MACHINE_LIMITS = {
    errno.ENOSPC: "Free some space in the temporary folder, or unpack the archive",
    errno.EMFILE: system.MORE_OPEN_FILES,
    errno.ENFILE: system.MORE_OPEN_FILES,
    errno.EIO: "Check the disk",
    errno.ESTALE: "Check the network file system",
}
# Whatever these raise, they raise about the bytes that they were given.
_PARSERS = {"PIL", "av", "h5py", "json", "lz4", "msgpack", "numcodecs", "pyarrow", "zipfile"}
_HDF5_DAMAGE = re.compile("truncated file|checksum|filter returned failure")


class MalformedError(ValueError):
    """The file may be whole, but it does not hold what its format should.

    `flags` are the options of `convert` that the remedy names, for `inspect` to suggest.
    """

    def __init__(self, cause: str, remedy: str = _INSPECT, flags: Sequence[str] = ()) -> None:
        super().__init__(cause)
        self.remedy, self.flags = remedy, list(flags)


class DamagedError(ValueError):
    """The file's own framing or checksums show that it is not what was written."""


class RefusedError(ValueError):
    """The file may be whole, but it asks for something that is never done, like running code."""


def bad(where: object, cause: str, remedy: str = _INSPECT) -> BadReplayError:
    return BadReplayError(f"{where}: {cause}", remedy=remedy)


def set_aside(key: str, cause: str, remedy: str) -> MalformedError:
    """For an array that cannot play its part, and that `--map` can set aside."""
    flags = ["--map", f"info/{key}={key}"]
    remedy = f"{remedy}, or set it aside with {system.command_line(flags)}"
    return MalformedError(cause, remedy, flags)


@contextmanager
def blaming(file: File, where: str = "") -> Iterator[None]:
    """Whatever goes wrong inside the block is `explained`."""
    try:
        yield
    except ReplayError:
        raise
    except Exception as error:
        raise explained(file, error, where) from error


@contextmanager
def expecting(what: str) -> Iterator[None]:
    """For code that walks untyped data, where a missing key or a wrong type is the data's."""
    try:
        yield
    except (ReplayError, MalformedError, DamagedError, RefusedError, json.JSONDecodeError):
        raise
    except (ArithmeticError, AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
        if is_version_error(error):
            raise
        if isinstance(error, KeyError):
            raise MalformedError(f"lacks {error}, which {what} should have") from error
        raise MalformedError(f"is not laid out as {what} should be ({_told(error)})") from error


def explained(file: File, error: Exception, where: str = "") -> BadReplayError:
    """An error that names the file, for whatever was raised while reading it.

    What is not the file's fault, and so must not be skipped, is raised instead.
    """
    interrupts.check()
    if isinstance(error, BadReplayError):
        return error
    if isinstance(error, ReplayError):
        raise error
    if isinstance(error, OSError) and (remedy := _MACHINE_LIMITS.get(error.errno or 0)):
        raise DiskError(f"{file}: cannot be read ({error.strerror})", remedy=remedy) from error
    place = f"{file}{where}"
    if library := library_older_than_file(error):
        raise MissingExtraError(
            f"{place}: the installed {library} does not know a feature of this file "
            f"({_told(error)}), so a newer version may have written it",
            remedy=f"Upgrade {library}, or convert the file in an environment that has a newer one",
        ) from error
    if is_version_error(error):
        raise reader_failed(place, error) from error
    if isinstance(error, MemoryError):
        remedy = "If the file is sound, use fewer --jobs or a larger machine"
        return bad(place, "needs more memory than there is", remedy)
    if impostor := file.impostor():
        return bad(file, *impostor)
    if isinstance(error, MalformedError):
        return bad(place, str(error), error.remedy)
    if isinstance(error, RefusedError):
        return bad(place, f"refused, since {error}", "Save it again as plain arrays")
    if _shows_damage(file, error):
        return bad(place, f"cut off or damaged ({_told(error)})", REFETCH)
    if _is_about_content(error):
        return bad(place, f"cannot be parsed ({_told(error)})")
    raise reader_failed(place, error) from error


def reader_failed(where: object, error: Exception) -> ReaderError:
    frames = traceback.extract_tb(error.__traceback__)[-1:]
    at = "".join(f", at {os.path.basename(frame.filename)}:{frame.lineno}" for frame in frames)
    remedy = "The replay may well be sound. Please report this, and move it aside to go on"
    if is_version_error(error):
        remedy = (
            "The likely cause is the version of an installed library, and not the replay. "
            "Run `pip check`, and try another version of the library that the error comes from"
        )
    return ReaderError(
        f"{where}: the code that reads it failed ({type(error).__name__}: {_told(error)}{at})",
        remedy=remedy,
    )


def _shows_damage(file: File, error: Exception) -> bool:
    if isinstance(error, json.JSONDecodeError):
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
    """Whether a parser raised it, or a user's format on purpose. NumPy acts for its caller."""
    frames = traceback.walk_tb(error.__traceback__)
    packages = [frame.f_globals.get("__name__", "").partition(".")[0] for frame, _ in frames]
    raiser = next((name for name in reversed(packages) if name != "numpy"), "replaytool")
    kind = type(error).__module__.partition(".")[0]
    if raiser in _PARSERS or kind not in ("builtins", "numpy"):
        return True
    return raiser != "replaytool" and isinstance(error, ValueError | OSError)


def _told(error: Exception) -> str:
    return " ".join(str(error).split())[:300] or type(error).__name__
