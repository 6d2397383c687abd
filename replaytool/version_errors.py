"""Functions that tell whether an exception was caused by the version of an installed library.

The code that reads replays uses them, so that it never reports a valid file as bad, or skips it,
when the real problem is a library that is too old or too new.
"""

import re
import traceback
from contextlib import suppress
from types import ModuleType
from typing import Any

from replaytool.versions import lacks_newer_file_features

# A file decides which kind of object h5py or pyarrow returns, and so which attributes it has.
# These libraries return the same kinds for every file.
_FIXED_INTERFACES = {"PIL", "av", "google", "lz4", "msgpack", "numcodecs"}
_UNKNOWN_KEYWORD = re.compile(r"(unexpected|invalid|takes no) keyword argument")
_WRONG_ARGUMENT_COUNT = re.compile(
    r"takes .*(arguments?|given)|missing .*required .*argument|got multiple values for"
)
# What each library says of a feature that was added to its format later. Damage can look the same.
_UNKNOWN_FEATURE = {
    "h5py": re.compile(r"bad \w* ?version number|wrong version number"),
    "pyarrow": re.compile(r"Unrecognized type|not recognized|only supports|[Uu]nknown encoding"),
}


def library_older_than_file(error: BaseException) -> str | None:
    """Return the name of the library, if an old one raised this about a feature that it lacks."""
    packages = _packages_in_traceback(error)
    for library, pattern in _UNKNOWN_FEATURE.items():
        is_its_error = library in packages and pattern.search(str(error))
        if is_its_error and lacks_newer_file_features(library):
            return library
    return None


def _packages_in_traceback(error: BaseException) -> set[str]:
    frames = traceback.walk_tb(error.__traceback__)
    return {frame.f_globals.get("__name__", "").partition(".")[0] for frame, _ in frames}


def is_version_error(error: BaseException | None) -> bool:
    """Return whether an exception shows a library that lacks something which its caller uses."""
    if isinstance(error, ImportError | DeprecationWarning | FutureWarning):
        return True
    if error is not None and library_older_than_file(error):
        return True
    if isinstance(error, AttributeError):
        package = type(error.obj).__module__.partition(".")[0]
        return isinstance(error.obj, ModuleType) or package in _FIXED_INTERFACES
    if not isinstance(error, TypeError):
        return False
    # A pickle chooses the arguments of the calls that it makes, so there the file is at fault.
    if "pickle" in _packages_in_traceback(error):
        return False
    return bool(_UNKNOWN_KEYWORD.search(str(error)) or _WRONG_ARGUMENT_COUNT.search(str(error)))


class tolerating(suppress):
    """`contextlib.suppress`, except that an error from a library's version is still raised.

    Use it to ignore what bad data may raise, if that includes TypeError or AttributeError.
    """

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> bool:
        if error is None or is_version_error(error):
            return False
        return bool(super().__exit__(kind, error, trace))
