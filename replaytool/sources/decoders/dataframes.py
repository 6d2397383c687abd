"""Reading a pickled pandas DataFrame as a dict of columns, without importing pandas.

pandas keeps columns in *blocks*. Each block has the values of one or more columns, and their
positions in the table. Pass `IN_PICKLES` as `functions` to `pickles.load`.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np

from replaytool.sources.decoders.pickles import StandIn
from replaytool.sources.errors import MalformedError, expecting, shortened

SAVE_AS_PARQUET = "Load it with pandas, write it with DataFrame.to_parquet, and convert that file"
_Spend = Callable[[int], None]


class UnsupportedDataFrameError(MalformedError):
    """A DataFrame has a feature that cannot be read. It becomes that DataFrame's `state`."""


def _unsupported(what: str) -> MalformedError:
    cause = f"the pickle holds a DataFrame with {what}, which only pandas can read"
    return UnsupportedDataFrameError(cause, SAVE_AS_PARQUET)


def _values(array: Any, spend: _Spend) -> Any:
    """Return a pandas array or index as a NumPy array, in which None is a missing value."""
    if isinstance(array, np.ndarray):
        spend(array.size)
        return array
    maker = array.arguments[0] if array.name.endswith(("Index", "NDArrayBacked")) else array
    kind = maker.name.rpartition(".")[2]
    if kind.endswith("Index") and "data" in array.arguments[1]:
        return _values(array.arguments[1]["data"], spend)
    if kind == "RangeIndex":
        numbers = range(*(array.arguments[1][part] for part in ("start", "stop", "step")))
        spend(len(numbers))
        return np.array(numbers)
    if kind in ("DatetimeArray", "TimedeltaArray", "StringArray", "StringArrayNumpySemantics"):
        return _values(array.state[1], spend)
    if kind == "Categorical":
        categories = _values(array.state[0].state["categories"], spend)
        codes = _values(array.state[1], spend)
        if (codes < 0).any():  # the code of a missing value is -1
            categories = np.fromiter([*categories, None], object)
        return categories[codes]
    if kind in ("IntegerArray", "FloatingArray", "BooleanArray"):
        data, missing = (_values(array.state[part], spend) for part in ("_data", "_mask"))
        if missing.shape == data.shape:
            return np.where(missing, np.array(None), data) if missing.any() else data
    if kind == "ArrowStringArray" and "_pa_array" in array.state:
        arrow_type, length, _, start, buffers, *_ = array.state["_pa_array"].arguments[0]
        valid, ends, text = (buffer.arguments[0] if buffer else b"" for buffer in buffers)
        width = {"string": "<i4", "large_string": "<i8"}[arrow_type.arguments[0]]
        offsets = np.frombuffer(ends, width, length + 1, start * np.dtype(width).itemsize)
        spend(len(offsets) + len(valid) + int(np.abs(np.diff(offsets.astype(float))).sum()))
        words = np.array([str(text[a:b], "utf-8") for a, b in pairwise(offsets.tolist())], object)
        if valid:
            is_valid = np.unpackbits(np.frombuffer(valid, np.uint8), bitorder="little")
            words[is_valid[start : start + length] == 0] = None
        return words
    raise _unsupported(f"a {shortened(kind)}")


class _DataFrame(StandIn):
    """A DataFrame whose `entries` are its columns, and its index if that has a name."""

    name = "pandas.DataFrame"

    def restore(self, state: Any, spend: _Spend) -> None:
        try:
            self._restore_columns(state, spend)
        except UnsupportedDataFrameError as error:
            self.state = error  # the rest of the pickle may not need this DataFrame

    @expecting("a pandas DataFrame")
    def _restore_columns(self, state: Any, spend: _Spend) -> None:
        manager = state.get("_mgr")
        if manager is None or not manager.arguments:
            raise _unsupported("the layout of pandas 1.2 or older")
        blocks, (header, index) = manager.arguments[:2]
        labels = _values(header, spend).tolist()
        columns: dict[int, Any] = {}
        for block in blocks:
            values, positions = block.arguments[:2]
            if isinstance(positions, StandIn):
                positions = range(len(labels))[slice(*positions.arguments)]
            rows = np.atleast_2d(_values(values, spend))
            spend(len(positions))
            columns.update(zip(map(int, positions), rows, strict=True))
        named = [(label, columns[position]) for position, label in enumerate(labels)]
        if index.arguments[1].get("name") is not None or "names" in index.arguments[1]:
            named.append((index.arguments[1].get("name"), _values(index, spend)))
        if not all(isinstance(label, str | int) for label, _ in named):
            raise _unsupported("column names that are neither text nor integers")
        # A dict whose keys are all numbers would be taken for a list of rows.
        prefix = "column_" if all(str(label).isdigit() for label, _ in named) else ""
        self.entries = {f"{prefix}{label}": column for label, column in named}
        if len(self.entries) < len(named):
            raise MalformedError("a DataFrame has two columns of one name", "Rename one of them")


def _timestamp(value: int, frequency: Any, zone: Any, unit: int = 10) -> Any:
    """Replace `pandas.Timestamp`, whose value is in UTC if it has a time zone."""
    return np.int64(int(value)).view(f"M8[{('s', 'ms', 'us', 'ns')[int(unit) - 7]}]")


IN_PICKLES: dict[str, Callable[..., Any]] = {
    "pandas.DataFrame": _DataFrame,
    "pandas.core.frame.DataFrame": _DataFrame,
    "pandas._libs.tslibs.timestamps._unpickle_timestamp": _timestamp,
}
