"""Naming the arrays in nested Python data, as pickles and JSON hold it.

A list of steps becomes columns: `obs` for the members of dicts, and `0`, `1`... for those of
tuples. Each item of a list of episodes stays whole, under `#0`, `#1`...
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from replaytool.fields import Array
from replaytool.sources.containers import cells
from replaytool.sources.containers.base import ReadHints
from replaytool.sources.decoders.pickles import StandIn
from replaytool.sources.decoders.rows import Rows
from replaytool.sources.decoders.views import View, unusable
from replaytool.sources.errors import MalformedError
from replaytool.versions import to_array

_MAX_DEPTH = 32
_MAX_TUPLE_ITEMS = 12
_MAX_IDLE_LISTS = 4096  # of ragged rows with no known use, each of which takes a name
# A pickle can refer to one object many times, as frame stacks do, and so expand without end.
_MIN_ROOM, _MAX_EXPANSION, _MIN_NAMES = 256 << 20, 256, 2048
_SCALARS = (bool, int, float, complex, np.number, np.bool_, str)


def arrays_in(tree: Any, size: int, hints: ReadHints) -> dict[str, Rows]:
    """`size` is the bytes that the tree was read from. A bare array is called `0`."""
    walk = _Walk(size, hints)
    walk.visit(tree, hints.name)
    return {key.removeprefix(hints.name).lstrip("/") or "0": v for key, v in walk.found.items()}


def plain(value: Any) -> Any:
    """An object as the dict, list, tuple or value that it amounts to."""
    if isinstance(value, np.ndarray):
        if not value.dtype.hasobject:
            return value
        value = value.tolist()
    if not isinstance(value, StandIn):
        return value
    state = value.state
    if isinstance(state, tuple) and len(state) == 2 and isinstance(state[1], dict):
        state = (state[0] if isinstance(state[0], dict) else {}) | state[1]  # it has slots
    if value.items or value.entries:
        return value.items or value.entries
    if value.name.endswith("LazyFrames"):
        return _Frames(state if isinstance(state, dict) else {})
    if state or not value.arguments:
        return state
    is_enum = len(value.arguments) == 1 and isinstance(value.arguments[0], int | str)
    return value.arguments[0] if is_enum else value.arguments


class _Frames:
    """A frame stack that shares its frames with its neighbours, and is joined only when read."""

    def __init__(self, state: dict[str, Any]) -> None:
        self._frames = state.get("_frames") or [state.get("_out")]
        self._is_stacked = "frame_shape" in state  # Gym's. Those of baselines join their channels

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        is_first = np.shape(self._frames[0])[:1] == (1,)
        if self._is_stacked or np.ndim(self._frames[0]) == 2:
            return np.stack(self._frames)
        return np.concatenate(self._frames, 0 if is_first else -1)


def _shape(value: Any, depth: int = 0) -> tuple[int, ...] | None:
    """The shape that the first items suggest, or None if they lead to no number or text."""
    if isinstance(value, _SCALARS):
        return ()
    if isinstance(value, np.ndarray | _Frames):
        return np.shape(value) if np.asarray(value).dtype.kind in "biufcUS" else None
    if not isinstance(value, list | tuple) or depth > _MAX_DEPTH:
        return None
    inner = _shape(plain(value[0]), depth + 1) if value else ()
    return None if inner is None else (len(value), *inner)


def _length(value: Any) -> int | None:
    """How many rows a member of an episode would have."""
    for _ in range(_MAX_DEPTH):
        if not isinstance(value := plain(value), dict) or not value:
            break
        value = next(iter(value.values()))
    is_sized = isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim)
    return len(value) if is_sized else None


def _kind(value: Any) -> Any:
    shape = _shape(value := plain(value))
    return type(value) if shape is None or isinstance(value, str) else shape


def _is_record(value: Any, is_named: bool) -> bool:
    """Whether the items of a tuple or list are different things, and not rows or coordinates."""
    if not isinstance(value, list | tuple) or not 1 < len(value) <= _MAX_TUPLE_ITEMS:
        return False
    kinds = {_kind(item) for item in value}
    is_mixed = len({isinstance(item, bool | np.bool_) for item in value}) > 1
    return len(kinds) > 1 or (not is_named and (isinstance(value, tuple) or is_mixed))


def _holds_records(value: Any, is_named: bool) -> bool:
    """Whether this is a list of steps, or of anything else that has members."""
    if not isinstance(value, list | tuple) or not value:
        return False
    first = plain(value[0])
    some = [plain(item) for item in (*value[:_MAX_TUPLE_ITEMS], value[-1])]
    if all(isinstance(item, list | tuple | None) for item in some) and first is not None:
        return _is_record(first, is_named) or _shape(first) is None
    return all(isinstance(item, dict) for item in some[:-1])


class _Walk:
    def __init__(self, size: int, hints: ReadHints) -> None:
        self.found: dict[str, Rows] = {}
        self._room, self._names = max(_MIN_ROOM, _MAX_EXPANSION * size), max(_MIN_NAMES, size)
        self._is_step_data, self._is_needed = hints.is_step_data, hints.is_needed
        self._ancestors: set[int] = set()

    def _spend(self, size: int, name: str) -> None:
        self._room, self._names = self._room - size, self._names - 1
        if min(self._room, self._names) < 0 or name.count("/") > _MAX_DEPTH:
            cause = "it nests too deeply, or expands too far beyond its size"
            raise MalformedError(cause, "Save only the replay, as plain arrays")

    def _put(self, name: str, rows: Rows) -> None:
        if name in self.found:
            raise MalformedError(f"two of its arrays are called {name!r}", "Rename one")
        self.found[name] = rows

    def _is_named(self, name: str) -> bool:
        return any(part.isdigit() or self._is_step_data(part) for part in name.split("/"))

    def _may_be_per_episode(self, name: str, items: Sequence[Any]) -> bool:
        return self._is_needed(name.rpartition("/")[2]) or len(items) <= _MAX_IDLE_LISTS

    def visit(self, original: Any, name: str) -> None:
        self._spend(0, name)
        if original is None or id(original) in self._ancestors:
            return
        self._ancestors.add(id(original))
        value = plain(original)
        if isinstance(value, dict) and len(value) > 1 and all(str(k).isdigit() for k in value):
            value = [value[key] for key in sorted(value, key=int)]
        if isinstance(value, dict):
            for key, member in value.items():
                self.visit(member, _under(name, key))
        elif isinstance(value, list | tuple):
            self._sequence(value, name)
        elif isinstance(value, (*_SCALARS, np.ndarray)):
            self._spend(to_array(value).nbytes, name)
            self._put(name, to_array(value))
        elif value is not None:
            self._put(name, unusable(name, f"an object of type {type(value).__name__}"))
        self._ancestors.discard(id(original))

    def _sequence(self, items: Sequence[Any], name: str) -> None:
        is_named = self._is_named(name)
        filled = [item for item in items if item is not None]  # a ring may be preallocated
        is_ragged = len({(_shape(plain(item)) or ())[1:] for item in items[:_MAX_TUPLE_ITEMS]}) == 1
        if _holds_records(filled, is_named) and not self._are_columns(items, is_named):
            self._column(items if is_named else filled, name)
        elif _is_record(items, is_named) and not (
            is_named or (is_ragged and isinstance(items, list))
        ):
            for number, item in enumerate(items):
                self.visit(item, _under(name, number))
        elif filled:
            self._column(items, name)

    def _are_columns(self, items: Sequence[Any], is_named: bool) -> bool:
        """Whether this is like `(states, actions)`, where the states are dicts."""
        kinds = {_kind(plain(item)[0]) for item in items[:2] if isinstance(item, list) and item}
        return isinstance(items, tuple) and not is_named and len(kinds) > 1

    def _column(self, originals: Sequence[Any], name: str) -> None:
        """One value for each step, or for each episode."""
        self._spend(8 * len(originals), name)
        items, is_named = _without_reset_infos(list(map(plain, originals))), self._is_named(name)
        present = [item for item in items if item is not None]
        if not present or id(originals[0]) in self._ancestors:
            return
        first = present[0]
        if all(isinstance(item, dict) for item in present):
            self._members(items, originals, name)
        elif all(_holds_records(item, is_named) or _length(item) == 0 for item in present):
            self._episodes(items, name)
        elif _is_record(first, is_named) and {_length(item) for item in present} == {len(first)}:
            numbered = [None if item is None else dict(enumerate(item)) for item in items]
            self._members(numbered, originals, name)
        else:
            self._values(items, name)

    def _members(self, items: Sequence[Any], originals: Sequence[Any], name: str) -> None:
        keys = dict.fromkeys(key for item in items for key in item or ())
        self._spend(8 * len(keys) * len(items), name)
        columns = {key: [(item or {}).get(key) for item in items] for key in keys}
        if not self._is_named(name) and self._are_episodes(columns, name):
            self._episodes(originals, name)
            return
        if not columns and self._is_step_data(name) and "/" not in name:
            self._put(name, unusable(name, "only empty dicts", (len(items),)))
        for key, column in columns.items():
            self._column(column, _under(name, key))

    def _are_episodes(self, columns: dict[Any, list[Any]], name: str) -> bool:
        """Whether the members that matter have lengths of their own, or are lists of steps."""
        named = [values for key, values in columns.items() if self._is_step_data(str(key))]
        chosen = named or list(columns.values())[:2]
        lengths = [{_length(each) for each in values if each is not None} for values in chosen]
        if not chosen or any(None in each for each in lengths):
            return False
        nest = any(_holds_records(plain(values[0]), True) for values in chosen)
        if len(chosen[0]) > 1:
            return nest or all(len(each) > 1 for each in lengths)
        sizes = {size for each in lengths for size in each if size}
        return nest or ("#" not in name and max(sizes, default=0) - min(sizes, default=0) < 2)

    def _episodes(self, items: Sequence[Any], name: str) -> None:
        for number, item in enumerate(items):
            self.visit(item, _under(name, f"#{number}"))

    def _values(self, items: list[Any], name: str) -> None:
        present = [item for item in items if item is not None]
        shapes = {_shape(item) for item in present}
        shape = _shape(present[0])
        if len(shapes) > 1 and all(each is not None and math.prod(each) == 1 for each in shapes):
            shape = min(shapes, key=lambda each: len(each or ()))
        elif len(shapes) > 1 and all(shapes) and len({(each or ())[1:] for each in shapes}) == 1:
            if self._is_named(name) or not name or self._may_be_per_episode(name, items):
                self._episodes(items, name)
                return
            shape = None
        elif len(shapes) > 1:
            shape = None
        if shape is None:
            what = "objects" if None in shapes else "rows of different shapes"
            self._put(name, unusable(name, what, (len(items),)))
            return
        self._spend(len(items) * math.prod(shape), name)
        rows: Rows = _stacked(items, name, shape)
        if rows.dtype.kind == "U" and self._is_named(name) and len(present) == len(items):
            numbers = cells.spelled(rows[:].ravel().tolist())
            rows = rows if numbers is None else numbers.reshape(rows.shape)
        self._put(name, rows)


def _under(name: str, key: Any) -> str:
    return f"{name}/{key}" if name else str(key)


def _without_reset_infos(items: list[Any]) -> list[Any]:
    """Loops often keep all that `reset` returns, `(observation, info)`, as a first observation."""

    def is_pair(item: Any) -> bool:
        return isinstance(item, tuple) and len(item) == 2 and isinstance(item[1], dict)

    if all(is_pair(item) for item in items):
        return items
    return [plain(item[0]) if is_pair(item) else item for item in items]


def _stacked(items: list[Any], name: str, shape: tuple[int, ...]) -> View:
    """Arrays are joined only as they are read, so the whole is never held twice."""
    try:
        dtypes = {_as_array(item).dtype for item in items if item is not None}
    except ValueError:
        return unusable(name, "rows of different shapes", (len(items),))
    kinds = {"number" if dtype.kind in "biufc" else dtype.kind for dtype in dtypes}
    if len(kinds) > 1 or "O" in kinds:
        return unusable(name, "a mixture of numbers and other things", (len(items),))
    dtype = np.result_type(*dtypes)

    def read(rows: slice) -> Array:
        block = np.zeros((rows.stop - rows.start, *shape), dtype)
        for number, item in enumerate(items[rows]):
            if item is not None:
                block[number] = _as_array(item).reshape(shape)
        return block

    gaps = np.array([item is None for item in items])
    return View((len(items), *shape), dtype, read, gaps, is_listed=True)


def _as_array(item: Any) -> Array:
    values = to_array(item)
    if values.dtype.hasobject and isinstance(item, list | tuple):
        return to_array([_as_array(plain(each)) for each in item])
    return values
