"""Recognising the exceptions that come from a library's version, and so not from a replay."""

import re
import traceback
from contextlib import suppress
from types import ModuleType
from typing import Any

# A file decides which kind of object h5py or pyarrow returns, and so which attributes it has.
# These libraries return the same kinds for every file.
_FIXED_INTERFACES = {"PIL", "av", "google", "lz4", "msgpack", "numcodecs"}
_UNKNOWN_KEYWORD = re.compile(r"(unexpected|invalid|takes no) keyword argument")
_WRONG_ARGUMENT_COUNT = re.compile(
    r"takes .*(arguments?|given)|missing .*required .*argument|got multiple values for"
)


def is_version_error(error: BaseException | None) -> bool:
    """Return whether an exception shows a library that lacks something which its caller uses."""
    if isinstance(error, ImportError | DeprecationWarning | FutureWarning):
        return True
    if isinstance(error, AttributeError):
        package = type(error.obj).__module__.partition(".")[0]
        return isinstance(error.obj, ModuleType) or package in _FIXED_INTERFACES
    if not isinstance(error, TypeError):
        return False
    # A pickle chooses the arguments of the calls that it makes, so there the file is at fault.
    frames = traceback.walk_tb(error.__traceback__)
    if any(frame.f_globals.get("__name__") == "pickle" for frame, _ in frames):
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
