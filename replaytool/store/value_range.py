"""The minimum and maximum of a field's values, which the store's manifest records.

They are measured while the data is written, so that `stats` can show them without reading it again.
"""

from typing import NamedTuple

import numpy as np

from replaytool.fields import Array


class ValueRange(NamedTuple):
    """The smallest and largest finite values in some data, and a count of NaNs and infinities.

    `min` and `max` are None if no value is finite, or if the values are complex.
    """

    min: float | None = None
    max: float | None = None
    non_finite: int = 0

    @classmethod
    def of(cls, values: Array) -> "ValueRange":
        """Return the range of a flat array that is not empty."""
        if values.dtype.kind == "c":
            return cls(non_finite=int(np.count_nonzero(~np.isfinite(values))))
        if values.dtype.kind == "b":
            values = values.view(np.uint8)
        with np.errstate(invalid="ignore"):
            smallest, largest = values.min(), values.max()
        if np.isfinite(smallest) and np.isfinite(largest):
            # Adding 0 turns -0.0 into 0.0. Which of the two NumPy finds depends on its version.
            return cls(smallest.item() + 0, largest.item() + 0)
        finite = values[np.isfinite(values)]
        extremes = cls.of(finite) if len(finite) else cls()
        return extremes._replace(non_finite=len(values) - len(finite))

    def join(self, other: "ValueRange") -> "ValueRange":
        """Return the range of both sets of values together."""
        known = [value for value in (self.min, self.max, other.min, other.max) if value is not None]
        non_finite = self.non_finite + other.non_finite
        return ValueRange(min(known, default=None), max(known, default=None), non_finite)
