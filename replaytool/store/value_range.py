"""The range of a field's values, which the manifest states."""

from typing import NamedTuple

import numpy as np

from replaytool.fields import Array


class ValueRange(NamedTuple):
    """The extremes of some finite values, and how many others there were."""

    min: float | None = None
    max: float | None = None
    non_finite: int = 0

    @classmethod
    def of(cls, values: Array) -> "ValueRange":
        if values.dtype.kind == "c":
            return cls(non_finite=int(np.count_nonzero(~np.isfinite(values))))
        if values.dtype.kind == "b":
            values = values.view(np.uint8)
        with np.errstate(invalid="ignore"):
            least, most = values.min(), values.max()
        if np.isfinite(least) and np.isfinite(most):
            # Adding 0 turns -0.0 into 0.0. Which of the two NumPy finds depends on its version.
            return cls(least.item() + 0, most.item() + 0)
        finite = values[np.isfinite(values)]
        extremes = cls.of(finite) if len(finite) else cls()
        return extremes._replace(non_finite=len(values) - len(finite))

    def join(self, other: "ValueRange") -> "ValueRange":
        known = [value for value in (*self[:2], *other[:2]) if value is not None]
        non_finite = self.non_finite + other.non_finite
        return ValueRange(min(known, default=None), max(known, default=None), non_finite)
