"""Comparing the rows of arrays with each other, and with rows that were never written."""

from collections.abc import Mapping, Sequence

import numpy as np

from replaytool.fields import Array
from replaytool.sources.decoders.rows import Rows, row_bytes
from replaytool.versions import not_equal


def differs(first: Mapping[str, Array], second: Mapping[str, Array]) -> Array:
    """Return a bool for each row: whether any array of `first` differs from `second` there.

    NaN counts as equal to NaN, and floats of two precisions are compared at the lower one.
    """
    masks = []
    for name, a in first.items():
        a, b = np.asarray(a), np.asarray(second[name])
        if a.dtype != b.dtype and a.dtype.kind == b.dtype.kind == "f":
            # One of the two was rounded as it was saved.
            narrower = min(a.dtype, b.dtype, key=lambda dtype: dtype.itemsize)
            a, b = a.astype(narrower), b.astype(narrower)
        positions = np.flatnonzero(not_equal(a, b))  # usually few, so the NaN test is cheap
        if a.dtype.kind == b.dtype.kind == "f":
            positions = positions[~(np.isnan(a.take(positions)) & np.isnan(b.take(positions)))]
        rows = np.zeros(len(a), bool)
        rows[positions // max(1, a[:1].size)] = True
        masks.append(rows)
    result: Array = np.logical_or.reduce(masks)
    return result


def unequal(first: Array, second: Array) -> Array:
    """Return a mask of the rows in which two arrays differ. NaN equals NaN."""
    return differs({"": first}, {"": second})


def is_blank(columns: Sequence[Rows], rows: slice) -> Array:
    """Return a mask of those `rows` that look unwritten: zero, None or NaN in every column."""
    are_blank = np.ones(rows.stop - rows.start, bool)
    # Reaching a late row of a zip member reads all the rows before it, so narrow ones go first.
    for column in sorted(columns, key=row_bytes):
        block = np.asarray(column[rows])
        unwritten = None if block.dtype == object else np.zeros((), block.dtype)
        is_not_nan = block == block  # unlike `np.isnan`, this works for any dtype
        are_blank &= ~((block != unwritten) & is_not_nan).reshape(len(block), -1).any(1)
        if not are_blank.any():
            break
    return are_blank
