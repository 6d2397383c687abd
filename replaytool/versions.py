"""Checks and workarounds for everything that depends on the version of Python or of a library.

Three habits keep the rest of the code equal under NumPy 1 and 2:

- Give integer arrays a dtype, because NumPy 1's default on Windows has 32 bits.
- Give a dtype to arithmetic that mixes an array with a NumPy scalar, or a scalar with a Python
  number, because NumPy 1 chooses the result's dtype by the scalar's value.
- Keep arrays, NumPy scalars, generators and paths out of pickles, because NumPy 2 and Python 3.13
  pickle them under names that earlier versions do not have.
"""

import csv
import re
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np
import numpy.typing as npt

from replaytool.lazy import late_import

if sys.version_info >= (3, 11) or TYPE_CHECKING:
    from typing import Self as Self
else:
    Self = Any


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"\d+", version)[:3])


@cache
def version_of(module: str) -> tuple[int, ...]:
    """Import a library and return the numbers of its version."""
    return _numbers(late_import(module).__version__)


_ACCEPTS_RAGGED_LISTS = _numbers(np.__version__) < (1, 24)
_COMPARES_LOOSELY = _numbers(np.__version__) < (1, 25)
_HAS_32_BIT_DEFAULT = np.dtype(int).itemsize == 4
_MAX_AXES = 64
_NUMPY_BUFFER_VALUES = 8192


def _to_array_on_numpy_1(value: Any) -> npt.NDArray[Any]:
    """Return `np.asarray(value)` as NumPy 2 does.

    Python ints become int64, and lists of unequal lengths raise ValueError.
    """
    if isinstance(value, np.ndarray):
        return np.asarray(value)
    if _ACCEPTS_RAGGED_LISTS:
        _regular_shape(value)
    array = np.asarray(value)
    if _HAS_32_BIT_DEFAULT and array.dtype == np.int32 and _holds_python_int(value):
        return array.astype(np.int64)
    return array


def _is_nested(value: Any) -> bool:
    return isinstance(value, list | tuple | deque | range)


def _regular_shape(value: Any, depth: int = 0) -> tuple[int, ...]:
    if not _is_nested(value):
        return tuple(np.shape(value))
    if depth == _MAX_AXES:  # a pickled list may contain itself
        raise ValueError("it is nested too deeply")
    if set(map(type, value)) <= {bool, int, float, str}:  # a shortcut for the innermost lists
        return (len(value),)
    shape, *others = {_regular_shape(item, depth + 1) for item in value}
    if others:
        raise ValueError("its elements have different shapes")
    return len(value), *shape


def _holds_python_int(value: Any) -> bool:
    if _is_nested(value):
        return any(map(_holds_python_int, value))
    return isinstance(value, int) and not isinstance(value, bool)


# Use this for anything that may hold Python ints, or lists that came from a user or a file.
to_array = _to_array_on_numpy_1 if _ACCEPTS_RAGGED_LISTS or _HAS_32_BIT_DEFAULT else np.asarray


def not_equal(first: npt.NDArray[Any], second: Any) -> Any:
    """Return `first != second` as NumPy 1.25 and later do.

    Earlier versions compare int64 with uint64 as floats, and return a single value for text
    against numbers.
    """
    if not _COMPARES_LOOSELY:
        return first != second
    second = np.asarray(second)
    kinds = {first.dtype.kind, second.dtype.kind}
    if kinds == {"i", "u"}:
        return (first.astype(np.uint64) != second.astype(np.uint64)) | ((first < 0) != (second < 0))
    if len(kinds) == 1 or kinds <= set("biufc") or kinds & set("OV") or kinds <= set("bium"):
        return first != second
    return np.ones(np.broadcast_shapes(first.shape, second.shape), bool)


def sum_rows(values: npt.NDArray[Any]) -> Any:
    """Return the float64 sum along the first axis, rounded as NumPy 2.3 and later round it.

    Earlier versions add a long, contiguous float64 column in blocks. `reduceat` never does.
    """
    is_by_column = values.size == len(values) or values.flags.f_contiguous
    if len(values) <= _NUMPY_BUFFER_VALUES or values.dtype != np.float64 or not is_by_column:
        return values.sum(axis=0, dtype=np.float64)
    columns = values.reshape(len(values), -1).T
    sums = [np.add.reduceat(np.insert(column, 0, 0), [0])[0] for column in columns]
    return np.reshape(sums, values.shape[1:])


def add_note(error: BaseException, note: str) -> None:
    """Attach a note to an exception. Python 3.10 keeps it, but does not print it."""
    vars(error).setdefault("__notes__", []).append(note)


class _CsvReaderWithNul:
    """A `csv.reader` that accepts the NUL character, as that of Python 3.11 does."""

    _STAND_IN = "\ud800"  # a lone surrogate, which decoded text never holds

    def __init__(self, lines: Iterable[str], **options: Any) -> None:
        self._reader = csv.reader((line.replace("\0", self._STAND_IN) for line in lines), **options)
        self.line_num = 0

    def __iter__(self) -> Iterator[list[str]]:
        for row in self._reader:
            self.line_num = self._reader.line_num
            yield [cell.replace(self._STAND_IN, "\0") for cell in row]


csv_reader: Any = csv.reader if sys.version_info >= (3, 11) else _CsvReaderWithNul


def pyarrow_runs_pickles() -> bool:
    """Return whether pyarrow would run a pickle in a file's schema (CVE-2023-47248)."""
    return version_of("pyarrow") < (14, 0, 1)


def lacks_newer_file_features(library: str) -> bool:
    """Return whether h5py or pyarrow is too old for some of the files that its newest writes."""
    return version_of(library) < {"h5py": (3, 16), "pyarrow": (25,)}[library]


def import_advice(module: str) -> str:
    """Return what to do about a library that is installed, but fails to import."""
    if module.startswith("pyarrow") and version_of("numpy") < (2,):
        return 'With NumPy 1, run: pip install "pyarrow<26"'
    return "Install a version of it that is compatible with your other libraries, especially NumPy"


def video_open_options() -> dict[str, Any]:
    """Return the keywords that make `av.open` accept a video whose tags are not UTF-8."""
    return {"metadata_errors": "replace"} if version_of("av") < (19,) else {}


def single_thread_options() -> dict[str, Any]:
    """Return the keywords that keep PyAV's `reformat` on the calling thread."""
    return {"threads": 1} if version_of("av") >= (17,) else {}


def message_class(factory: Any, descriptor: Any) -> Any:
    """Return the class of a protobuf message. `factory` is protobuf's `message_factory`."""
    if hasattr(factory, "GetMessageClass"):
        return factory.GetMessageClass(descriptor)
    return factory.MessageFactory(descriptor.file.pool).GetPrototype(descriptor)


def protobuf_rejects_stray_end_tags() -> bool:
    """Return whether protobuf refuses a message that ends early, and does not merely warn."""
    return version_of("google.protobuf") >= (4,)


def decodes_zstd_of_unknown_size() -> bool:
    """Return whether numcodecs can decode a Zstd frame whose header does not state its size."""
    return version_of("numcodecs") >= (0, 16, 2)


def has_zarr_3() -> bool:
    """Return whether zarr-python can open a store, without importing it: version 2 may fail."""
    return _numbers(late_import("importlib.metadata").version("zarr")) >= (3,)


def gymnasium_autoreset_wrapper() -> Any:
    """Return the wrapper that resets a single Gymnasium environment by itself."""
    wrappers = late_import("gymnasium.wrappers")
    return wrappers.Autoreset if version_of("gymnasium") >= (1,) else wrappers.AutoResetWrapper


def gymnasium_vector_wrapper() -> Any:
    """Return the base class of vector wrappers, or `object` for a Gymnasium that is too old."""
    if gymnasium_states_autoreset_mode():
        return late_import("gymnasium.vector").VectorWrapper
    return object


def gymnasium_states_autoreset_mode() -> bool:
    """Return whether a vector environment says in which step it resets."""
    return version_of("gymnasium") >= (1, 1)


def sb3_uses_discounts() -> bool:
    """Return whether Stable-Baselines3's trainers take a discount for each sample."""
    return version_of("stable_baselines3") >= (2, 7)
