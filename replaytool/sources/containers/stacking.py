"""Presenting a Python list of rows as one array, for `trees`.

The rows may be numbers, text, arrays or nested lists. They are copied only as they are read, so the
data is never in memory twice.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from replaytool.fields import Array
from replaytool.sources.decoders import exact
from replaytool.sources.decoders.views import View, unusable
from replaytool.versions import to_array

MIXTURE = "a mixture of numbers and other values"
_BATCH_VALUES = 4096

Unwrap = Callable[[Any], Any]


class _TooLargeError(Exception):
    """No dtype holds all the numbers exactly."""


def stack_lazily(items: list[Any], name: str, shape: tuple[int, ...], unwrap: Unwrap) -> View:
    """Return the items as the rows of one array, in which each None is a gap.

    `shape` is that of one row. `unwrap` returns the data inside an unpickled object.
    """
    gaps = np.array([item is None for item in items])
    present = [item for item in items if item is not None]
    if (strings := _strings_in(present, shape)) is not None:
        return _stack_strings(strings, gaps)

    def parts(rows: list[Any]) -> Iterator[Array]:
        """Yield the rows as arrays. Small rows of numbers are much faster to convert in batches."""
        size = max(1, _BATCH_VALUES // max(1, math.prod(shape)))
        for start in range(0, len(rows), size):
            batch = rows[start : start + size]
            if len(batch) > 1 and (values := _as_numbers(batch, unwrap)) is not None:
                yield values.reshape(len(batch), *shape)
            else:
                yield from (_as_array(row, unwrap).reshape(1, *shape) for row in batch)

    try:
        dtypes = {part.dtype for part in parts(present)}
        kinds = {"number" if dtype.kind in "biufc" else dtype.kind for dtype in dtypes}
        if len(kinds) > 1 or "O" in kinds:
            return unusable(name, MIXTURE, (len(items),))
        dtype = exact.common_dtype(dtypes, parts(present))
    except ValueError:
        return unusable(name, "rows of different shapes", (len(items),))
    except _TooLargeError:
        dtype = None
    if dtype is None:
        return unusable(name, exact.TOO_LARGE, (len(items),))

    def read(rows: slice) -> Array:
        filled = [item for item in items[rows] if item is not None]
        block = np.zeros((len(filled), *shape), dtype)
        start = 0
        for part in parts(filled):
            block[start : start + len(part)] = part
            start += len(part)
        return _with_gaps(block, gaps[rows], np.zeros((), dtype))

    return View((len(items), *shape), dtype, read, gaps, is_listed=True)


def _with_gaps(filled: Array, gaps: Array, blank: Any) -> Array:
    if len(filled) == len(gaps):
        return filled
    values = np.full((len(gaps), *filled.shape[1:]), blank, filled.dtype)
    values[~gaps] = filled
    return values


def _strings_in(rows: list[Any], shape: tuple[int, ...]) -> Array | None:
    """Return the rows as an array of objects if they hold only strings, or only bytes."""
    first = rows[0]
    for _ in shape:
        first = first[0] if isinstance(first, list | tuple) and first else None
    if not isinstance(first, str | bytes):
        return None
    try:
        values = np.array(rows, object)
    except ValueError:
        return None
    kind = str if isinstance(first, str) else bytes
    is_regular = values.shape[1:] == shape and all(isinstance(item, kind) for item in values.flat)
    return values if is_regular else None


def _stack_strings(strings: Array, gaps: Array) -> View:
    blank = strings.flat[0][:0]
    is_text = isinstance(blank, str)
    dtype = exact.text_dtype(strings.ravel().tolist()) if is_text else strings.dtype
    values = _with_gaps(strings, gaps, blank)
    return View(values.shape, dtype, lambda rows: values[rows].astype(dtype), gaps, is_listed=True)


def _as_numbers(rows: list[Any], unwrap: Unwrap) -> Array | None:
    """Return several rows as one array, or None unless they are numbers that fit in one."""
    try:
        values = _as_array(rows, unwrap)
    except (ValueError, _TooLargeError):
        return None
    return values if values.dtype.kind in "biuf" else None


def _as_array(item: Any, unwrap: Unwrap) -> Array:
    """Convert a row to an array without rounding, and unwrap any unpickled objects inside it."""
    try:
        values = to_array(item)
    except ValueError:
        # Single numbers may come both as 1.0 and as [1.0].
        members = [_as_array(unwrap(member), unwrap) for member in item]
        if any(member.size != 1 for member in members):
            raise
        return _as_array([member.reshape(())[()] for member in members], unwrap)
    if not isinstance(item, list | tuple | int):
        return values
    if values.dtype.hasobject or (values.dtype == np.float64 and exact.has_large_values(values)):
        leaves = np.array(item, object).ravel().tolist()
        numbers = [leaf.item() if isinstance(leaf, np.number) else leaf for leaf in leaves]
        if all(isinstance(number, int | float) for number in numbers):
            if (exact_values := exact.number_array(numbers)) is None:
                raise _TooLargeError
            return exact_values.reshape(values.shape)
    if values.dtype.hasobject and isinstance(item, list | tuple):
        return to_array([_as_array(unwrap(member), unwrap) for member in item])
    return values
