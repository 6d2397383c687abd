"""Making arrays of columns that JSON has left with no types, and sometimes with no clear axes."""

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

_NUMBERS = ("rewards", "t", "dones", "terminateds", "truncateds")
_VALUES = ("obs", "new_obs", "actions")
_QUOTED_NUMBER = re.compile(r"\s*[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?\s*", re.IGNORECASE)
_PRINTED_ARRAY = re.compile(r"(array\()?[\[(][\s\[]*[-+.\d]")


class OddValueError(MalformedError):
    def __init__(self, name: str, row: int, value: Any) -> None:
        if isinstance(value, str) and _PRINTED_ARRAY.match(value):
            cause = f"{name!r} is printed text ({value[:20]!r}), which may have lost digits"
            super().__init__(cause, "Write it again with lists, as by array.tolist()")
        else:
            shown = json.dumps(value, default=lambda other: type(other).__name__)[:40]
            super().__init__(f"{name!r} holds {shown}, not a number", "Correct that value")
        self.row = row


class Columns:
    """Reads one policy's columns, and remembers what each line shows of them.

    A Tuple space is saved as a list for each member, which looks just like a list for each row
    when there are as many members as rows. `look_ahead` gives what other lines show of a name.
    """

    def __init__(self, told: str | None, look_ahead: Callable[[str], bool | None] | None) -> None:
        self.is_by_member: dict[str, bool] = {}
        self.guesses: dict[str, bool] = {}
        self.numeric: set[str] = set()
        self._text: set[str] = set()
        self._told, self._look_ahead = told, look_ahead

    def whole(self, value: Any, name: str, count: int) -> dict[str, Array]:
        """The leaves of a whole column of `count` rows, however it is packed or nested."""
        if is_packed(value):
            value = unpack(value)
        if isinstance(value, Mapping):
            return merged(self.whole(part, f"{name}/{key}", count) for key, part in value.items())
        if not isinstance(value, list | tuple | np.ndarray):
            if isinstance(value, str) and _PRINTED_ARRAY.match(value):
                raise OddValueError(name, 0, value)
            raise MalformedError(f"{name!r} is one value, not a column")
        if isinstance(value, tuple) or (
            isinstance(value, list) and self._has_members(value, name, count)
        ):
            return self.whole(dict(enumerate(value)), name, count)
        if len(value) != count:
            raise MalformedError(f"{name!r} has {len(value)} rows where the others have {count}")
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            return {name: value}
        return self.stacked(list(value), name)

    def stacked(self, rows: Sequence[Any], name: str) -> dict[str, Array]:
        """The leaves of a column that is given row by row."""
        if is_packed(rows[0]):
            rows = [unpack(row) if is_packed(row) else row for row in rows]
        first = rows[0]
        if isinstance(first, Mapping | tuple):
            keys = first.keys() if isinstance(first, Mapping) else range(len(first))
            if any(type(row) is not type(first) or len(row) != len(first) for row in rows):
                raise MalformedError(f"the rows of {name!r} differ in their keys")
            return merged(self.stacked([row[key] for row in rows], f"{name}/{key}") for key in keys)
        try:
            values = to_array(rows)
        except ValueError:
            if odd := next(_odd_values(rows, name), None):
                raise odd from None
            parts = first if isinstance(first, list) else []
            if not any(isinstance(part, list | dict | np.ndarray) for part in parts):
                raise MalformedError(f"the rows of {name!r} differ in shape") from None
            return self.stacked([tuple(row) for row in rows], name)  # JSON makes lists of Tuples
        if values.dtype.kind in "biuf":
            self.numeric.add(name)
        elif values.dtype.kind != "U" or not self._is_text(rows, name):
            raise next(_odd_values(rows, name), MalformedError(f"{name!r} does not hold numbers"))
        return {name: values}

    def _is_text(self, rows: Sequence[Any], name: str) -> bool:
        """NumPy makes text of every number in a column that has one word."""
        leaves, key = list(_leaves(rows)), name.partition("/")[0]
        if name in self.numeric or key in _NUMBERS or not all(isinstance(v, str) for v in leaves):
            return False
        is_disguised = (_QUOTED_NUMBER.fullmatch(v) or _PRINTED_ARRAY.match(v) for v in leaves)
        if key not in _VALUES or not all(is_disguised):
            self._text.add(name)
        return name in self._text

    def _has_members(self, parts: list[Any], name: str, count: int) -> bool:
        if len(parts) != count:
            found = bool(parts) and all(
                is_packed(p) or isinstance(p, list | dict | np.ndarray) for p in parts
            )
        elif count == 1 or not all(isinstance(part, list) and len(part) == count for part in parts):
            if count == 1 and isinstance(parts[0], list) and len(parts[0]) == 1:
                return self.is_by_member.get(name, False)
            found = False
        elif name in self.is_by_member:
            return self.is_by_member[name]
        else:
            return self._settle(parts, name)
        self.is_by_member.setdefault(name, found)
        return found

    def _settle(self, square: list[list[Any]], name: str) -> bool:
        if self._told:
            return self._told == "members"
        if name not in self.guesses:
            kinds = {frozenset(map(_kind, part)) for part in square}
            shown = self._look_ahead(name) if self._look_ahead else None
            if shown is None and (len(kinds) > 1 or max(map(len, kinds)) > 1):
                shown = max(map(len, kinds)) == 1  # a member's values are all of one kind
            if shown is not None:
                self.is_by_member[name] = shown
                return shown
            # Observations are flattened by default, and a Tuple of Discrete is a usual action.
            self.guesses[name] = name.startswith("actions") and kinds == {frozenset([int])}
        return self.guesses[name]


def _kind(value: Any) -> Any:
    return (len(value), *map(_kind, value[:1])) if isinstance(value, list) else type(value)


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple | np.ndarray):
        for part in value:
            yield from _leaves(part)
    else:
        yield value


def _odd_values(rows: Sequence[Any], name: str) -> Iterator[OddValueError]:
    for number, row in enumerate(rows):
        for leaf in _leaves(row):
            if leaf is None or isinstance(leaf, str | bytes):
                yield OddValueError(name, number, leaf)
