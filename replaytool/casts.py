"""Functions that change an array's dtype, and detect whether that changed any of its values.

The writer, the converter and the replay buffer use them, so that no value is silently rounded.
"""

import numpy as np
import numpy.typing as npt

from replaytool.fields import Array


def cast_and_compare(values: Array, dtype: npt.DTypeLike) -> tuple[Array, Array]:
    """Return the values in another dtype, and a mask of those that the cast changed.

    Complex values must not be cast to a real dtype. A NaN that stays NaN counts as unchanged.
    """
    with np.errstate(all="ignore"):
        cast = values.astype(dtype)
        restored = (cast if values.dtype.kind == "c" else cast.real).astype(values.dtype)
    # The first comparison alone would round both sides alike, and the second alone would miss a
    # negative number that wraps around and back.
    changed = (cast != values) | (restored != values)
    if values.dtype.kind in "fc":
        changed &= ~(np.isnan(values) & np.isnan(cast))
    return cast, np.asarray(changed)


def exact_cast(values: Array, dtype: npt.DTypeLike) -> Array | None:
    """Return the values in another dtype, or None if that would change any of them."""
    if values.dtype.kind == "c" and np.dtype(dtype).kind != "c":
        return None
    cast, changed = cast_and_compare(values, dtype)
    return None if changed.any() else cast
