"""Turns the columns of RLlib's records into NumPy arrays.

A column holds one quantity, such as `obs`, for every row of a batch. It may be compressed, and is
nested if its space is a Dict or a Tuple, in which case each leaf becomes an array. JSON keeps no
dtypes and does not tell tuples from lists, so both are inferred from the values. The `batches`
module does this through one `Columns` object for each policy.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from replaytool.fields import Array
from replaytool.sources.decoders.rows import merged
from replaytool.sources.errors import MalformedError
from replaytool.sources.formats.rllib.packing import is_packed, unpack
from replaytool.versions import to_array
from replaytool.wording import counted, short_repr

_ALWAYS_NUMERIC = ("rewards", "t", "dones", "terminateds", "truncateds")
_USUALLY_NUMERIC = ("obs", "new_obs", "actions")
_QUOTED_NUMBER = re.compile(r"\s*[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?\s*", re.IGNORECASE)
_PRINTED_ARRAY = re.compile(r"(array\()?[\[(][\s\[]*[-+.\d]")


class NotANumberError(MalformedError):
    """A numeric column holds text or a null. `row` is the number of the row that does."""

    def __init__(self, name: str, row: int, value: Any) -> None:
        if isinstance(value, str) and _PRINTED_ARRAY.match(value):
            cause = (
                f"{short_repr(name)} is an array printed as text ({value[:20]!r}), which may have "
                "lost digits"
            )
            super().__init__(cause, "Write the data again, and save each array as array.tolist()")
        else:
            shown = json.dumps(value, default=lambda other: type(other).__name__)[:40]
            super().__init__(
                f"{short_repr(name)} holds {shown}, not a number", "Correct that value"
            )
        self.row = row


class Columns:
    """Converts one policy's columns to arrays, and remembers what earlier lines showed of them.

    A Tuple space is saved as one list for each of its members. When there are as many members as
    rows, the column is square, and looks just like one list for each row. `square_columns` is the
    user's answer to that, "rows" or "members". Without one, `look_ahead` is called with the
    column's name, and returns whether other lines have it by member, or None if none of them shows.

    Attributes:
        is_by_member: Whether a column has one list for each member, where that is known.
        guesses: The same, for square columns where it had to be guessed.
        numeric: The names of the columns that have held numbers.
    """

    def __init__(
        self, square_columns: str | None, look_ahead: Callable[[str], bool | None] | None
    ) -> None:
        self.is_by_member: dict[str, bool] = {}
        self.guesses: dict[str, bool] = {}
        self.numeric: set[str] = set()
        self._text: set[str] = set()
        self._square_columns = square_columns
        self._look_ahead = look_ahead

    def arrays(self, value: Any, name: str, count: int) -> dict[str, Array]:
        """Return the arrays in a column of `count` rows, however it is packed or nested."""
        if is_packed(value):
            value = unpack(value)
        if isinstance(value, Mapping):
            return merged(self.arrays(part, f"{name}/{key}", count) for key, part in value.items())
        if not isinstance(value, list | tuple | np.ndarray):
            if isinstance(value, str) and _PRINTED_ARRAY.match(value):
                raise NotANumberError(name, 0, value)
            raise MalformedError(
                f"{short_repr(name)} is a single value, but it should have one for each row"
            )
        if isinstance(value, tuple) or (
            isinstance(value, list) and self._has_members(value, name, count)
        ):
            return self.arrays(dict(enumerate(value)), name, count)
        if len(value) != count:
            raise MalformedError(
                f"{short_repr(name)} has {counted(len(value), 'row')}, but it should have {count:,}"
            )
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            return {name: value}
        return self.stacked(list(value), name)

    def stacked(self, rows: Sequence[Any], name: str) -> dict[str, Array]:
        """Return the arrays in a column that is known to have one item for each row."""
        if is_packed(rows[0]):
            rows = [unpack(row) if is_packed(row) else row for row in rows]
        first = rows[0]
        if isinstance(first, Mapping | tuple):
            keys = first.keys() if isinstance(first, Mapping) else range(len(first))
            if any(type(row) is not type(first) or len(row) != len(first) for row in rows):
                raise MalformedError(
                    f"the rows of {short_repr(name)} do not all have the same keys"
                )
            return merged(self.stacked([row[key] for row in rows], f"{name}/{key}") for key in keys)
        try:
            values = to_array(rows)
        except ValueError:
            if error := next(_non_numbers(rows, name), None):
                raise error from None
            parts = first if isinstance(first, list) else []
            if not any(isinstance(part, list | dict | np.ndarray) for part in parts):
                raise MalformedError(
                    f"the rows of {short_repr(name)} do not all have the same shape"
                ) from None
            # Each row has parts of different shapes, so it is a Tuple that JSON made into a list.
            return self.stacked([tuple(row) for row in rows], name)
        if values.dtype.kind in "biuf":
            self.numeric.add(name)
        elif values.dtype.kind != "U" or not self._is_text(rows, name):
            if error := next(_non_numbers(rows, name), None):
                raise error
            raise MalformedError(f"{short_repr(name)} does not hold numbers")
        return {name: values}

    def _is_text(self, rows: Sequence[Any], name: str) -> bool:
        """Return whether a column that NumPy made into strings is really text.

        It may not be, because one stray word makes NumPy turn all the numbers into strings.
        Observations and actions whose strings all look like numbers are not text either, unless an
        earlier line showed that they are.
        """
        leaves = list(_leaves(rows))
        key = name.partition("/")[0]
        if name in self.numeric or key in _ALWAYS_NUMERIC:
            return False
        if not all(isinstance(leaf, str) for leaf in leaves):
            return False
        look_numeric = (
            _QUOTED_NUMBER.fullmatch(leaf) or _PRINTED_ARRAY.match(leaf) for leaf in leaves
        )
        if key not in _USUALLY_NUMERIC or not all(look_numeric):
            self._text.add(name)
        return name in self._text

    def _has_members(self, parts: list[Any], name: str, count: int) -> bool:
        """Return whether a list has one item for each member of a Tuple, rather than each row."""
        if len(parts) != count:
            is_by_member = bool(parts) and all(
                is_packed(part) or isinstance(part, list | dict | np.ndarray) for part in parts
            )
        elif not all(isinstance(part, list) and len(part) == count for part in parts):
            is_by_member = False
        elif count == 1 or name in self.is_by_member:
            # A square of one value shows nothing, so it is read as earlier lines were.
            return self.is_by_member.get(name, False)
        else:
            return self._square_has_members(parts, name)
        self.is_by_member.setdefault(name, is_by_member)
        return is_by_member

    def _square_has_members(self, square: list[list[Any]], name: str) -> bool:
        """Decide whether a square column has one list for each member, guessing if need be."""
        if self._square_columns:
            return self._square_columns == "members"
        if name not in self.guesses:
            kinds = {frozenset(map(_kind, part)) for part in square}
            is_by_member = self._look_ahead(name) if self._look_ahead else None
            if is_by_member is None and (len(kinds) > 1 or max(map(len, kinds)) > 1):
                # The values are of several kinds, and those of one member are all of one kind.
                is_by_member = max(map(len, kinds)) == 1
            if is_by_member is not None:
                self.is_by_member[name] = is_by_member
                return is_by_member
            # Observations are flattened by default, and a Tuple of Discrete is a usual action.
            self.guesses[name] = name.startswith("actions") and kinds == {frozenset([int])}
        return self.guesses[name]


def _kind(value: Any) -> Any:
    """Return a value's type, or for a list, its length and the kind of its first item."""
    return (len(value), *map(_kind, value[:1])) if isinstance(value, list) else type(value)


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple | np.ndarray):
        for part in value:
            yield from _leaves(part)
    else:
        yield value


def _non_numbers(rows: Sequence[Any], name: str) -> Iterator[NotANumberError]:
    """Yield an error for each null or string in the rows."""
    for number, row in enumerate(rows):
        for leaf in _leaves(row):
            if leaf is None or isinstance(leaf, str | bytes):
                yield NotANumberError(name, number, leaf)
