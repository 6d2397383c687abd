"""Choosing dtypes that hold every value of a column unchanged.

NumPy's own choices can lose data or waste memory. It rounds large integers to floats when it mixes
them with floats, or int64 with uint64. It pads every string to the length of the longest, and drops
NUL characters from the end of each. The containers use these functions in place of those choices.
"""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np

from replaytool.fields import BLOCK_BYTES, Array

# What a column holds if no dtype can, to complete the sentence "'name' holds ...".
TOO_LARGE = "numbers that are too large to be stored exactly in one dtype"
_EXACT_IN_FLOATS = 2**53
_SHORT_TEXT = 64  # padding to this many characters costs about as much as a few Python strings


def _fit_in_floats(integers: Iterable[int]) -> bool:
    try:
        return all(float(value) == value for value in integers)
    except OverflowError:
        return False


def has_large_values(values: Array) -> bool:
    """Return whether any value is so large that, as a float, it may be a rounded integer."""
    return bool((np.abs(values, dtype=np.float64) >= _EXACT_IN_FLOATS).any())


def number_array(numbers: Sequence[Any]) -> Array | None:
    """Return Python integers and floats as an array, or None if that would round an integer."""
    integers = [number for number in numbers if isinstance(number, int)]
    if len(integers) == len(numbers):
        low, high = min(integers), max(integers)
        for dtype in (np.int64, np.uint64):
            if np.iinfo(dtype).min <= low and high <= np.iinfo(dtype).max:
                return np.array(integers, dtype)
    return np.array(numbers, np.float64) if _fit_in_floats(integers) else None


def common_dtype(dtypes: Collection[np.dtype[Any]], parts: Iterable[Array]) -> np.dtype[Any] | None:
    """Return a dtype that holds all the parts of a column exactly, or None if there is none.

    `dtypes` are those of the `parts`, which are read only if the answer depends on their values.
    """
    dtype = np.result_type(*dtypes)
    has_wide_integers = any(other.kind in "iu" and other.itemsize == 8 for other in dtypes)
    if dtype.kind not in "fc" or not has_wide_integers:
        return dtype
    is_unsigned = all(other.kind in "biu" for other in dtypes)
    is_exact = True
    for part in parts:
        if part.dtype.kind in "iu":
            is_unsigned = is_unsigned and not (part < 0).any()
            if is_exact and has_large_values(part):
                is_exact = _fit_in_floats(part.ravel().tolist())
    if is_unsigned:
        return np.dtype(np.uint64)
    return dtype if is_exact else None


def padded_dtype(longest: int, count: int) -> np.dtype[Any]:
    """Return NumPy's dtype for `count` strings, or `object` if padding them would cost too much."""
    dtype = np.dtype(f"U{max(1, longest)}")
    is_cheap = longest <= _SHORT_TEXT or count * dtype.itemsize <= BLOCK_BYTES
    return dtype if is_cheap else np.dtype(object)


def text_dtype(texts: Sequence[str]) -> np.dtype[Any]:
    """Return a dtype that holds these strings unchanged, in memory that follows their size."""
    distinct = set(texts)
    if any(text.endswith("\0") for text in distinct):
        return np.dtype(object)
    return padded_dtype(max(map(len, distinct), default=0), len(texts))


def text_array(texts: Sequence[str]) -> Array:
    return np.array(texts, text_dtype(texts))


def with_text_dtype(values: Array) -> Array:
    """Return an array of Python strings in the dtype that suits them, and any other unchanged."""
    if values.dtype.hasobject and isinstance(next(values.flat, ""), str):
        return values.astype(text_dtype(values.ravel().tolist()))
    return values
