"""Finding the arrays in nested Python data, such as a loaded pickle or JSON document.

`arrays_in` walks a tree of dicts, lists, tuples and objects, and returns a flat dict of arrays:

    {"data": {"obs": array}}            ->  data/obs
    [{"obs": ..., "action": ...}, ...]  ->  obs, action         (a list of steps becomes columns)
    [(obs, action, reward), ...]        ->  0, 1, 2             (tuple items are named by position)
    [episode, episode, ...]             ->  #0/obs, #1/obs ...  (episodes are kept apart)

Most of the work is to tell these kinds of list apart. Here a "record" is a tuple or a short list
whose items are different things, such as `(obs, action, reward)`, as opposed to a vector.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from replaytool.fields import Array
from replaytool.sources.containers import cells
from replaytool.sources.containers.base import ReadHints
from replaytool.sources.containers.quoting import quoted
from replaytool.sources.decoders.pickles import StandIn
from replaytool.sources.decoders.rows import Rows
from replaytool.sources.decoders.views import View, unusable
from replaytool.sources.errors import MalformedError
from replaytool.versions import to_array

_MAX_DEPTH = 32
_MAX_RECORD_ITEMS = 12
# Each row of a ragged list gets its own name, so a long list with no known use is not split.
_MAX_UNUSED_RAGGED_ROWS = 4096
# A pickle can refer to one object many times, as frame stacks do, and so expand without limit.
# The walk therefore has a budget of bytes and one of nodes, which both grow with the file's size.
_MAX_EXPANSION = 256
_MIN_BYTE_BUDGET = 256 << 20
_MIN_NODE_BUDGET = 2048
_SCALARS = (bool, int, float, complex, np.number, np.bool_, str)


def arrays_in(tree: Any, size: int, hints: ReadHints) -> dict[str, Rows]:
    """Return the arrays in a tree by their `/`-separated names. A bare array is called `0`.

    `size` is the number of bytes that the tree was read from, which limits how far it may expand.
    """
    walker = _TreeWalker(size, hints)
    walker.visit(tree, hints.name)
    return {
        name.removeprefix(hints.name).lstrip("/") or "0": rows
        for name, rows in walker.arrays.items()
    }


def _unwrap(value: Any) -> Any:
    """Return the dict, list, tuple or value inside an unpickled object or an object array."""
    if isinstance(value, np.ndarray):
        if not value.dtype.hasobject:
            return value
        value = value.tolist()
    if not isinstance(value, StandIn):
        return value
    state = value.state
    if isinstance(state, tuple) and len(state) == 2 and isinstance(state[1], dict):
        # An object with `__slots__` is pickled as its `__dict__`, if any, and its slots.
        attributes, slots = state
        state = (attributes if isinstance(attributes, dict) else {}) | slots
    if value.items or value.entries:
        return value.items or value.entries
    if value.name.endswith("LazyFrames"):
        return _LazyFrames(state if isinstance(state, dict) else {})
    if state or not value.arguments:
        return state
    is_enum = len(value.arguments) == 1 and isinstance(value.arguments[0], int | str)
    return value.arguments[0] if is_enum else value.arguments


class _LazyFrames:
    """A pickled frame stack, which shares frames with its neighbours and is joined when read."""

    def __init__(self, state: dict[str, Any]) -> None:
        self._frames = state.get("_frames") or [state.get("_out")]
        # Gym stacks the frames on a new axis. OpenAI Baselines concatenates their channels.
        self._is_stacked = "frame_shape" in state

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        is_channels_first = np.shape(self._frames[0])[:1] == (1,)
        if self._is_stacked or np.ndim(self._frames[0]) == 2:
            return np.stack(self._frames)
        return np.concatenate(self._frames, 0 if is_channels_first else -1)


def _shape(value: Any, depth: int = 0) -> tuple[int, ...] | None:
    """Return a value's shape, judged by its first items, or None if it is not numbers or text."""
    if isinstance(value, _SCALARS):
        return ()
    if isinstance(value, np.ndarray | _LazyFrames):
        return np.shape(value) if np.asarray(value).dtype.kind in "biufcUS" else None
    if not isinstance(value, list | tuple) or depth > _MAX_DEPTH:
        return None
    inner = _shape(_unwrap(value[0]), depth + 1) if value else ()
    return None if inner is None else (len(value), *inner)


def _length(value: Any) -> int | None:
    """Return the number of rows in a value, or None if it has none. A dict's first item counts."""
    for _ in range(_MAX_DEPTH):
        value = _unwrap(value)
        if not isinstance(value, dict) or not value:
            break
        value = next(iter(value.values()))
    is_sized = isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim > 0)
    return len(value) if is_sized else None


def _shape_or_type(value: Any) -> Any:
    """Return the shape of numeric data, or the type of anything else, for comparing items."""
    value = _unwrap(value)
    shape = _shape(value)
    return type(value) if shape is None or isinstance(value, str) else shape


def _is_record(value: Any, in_field: bool) -> bool:
    """Return whether the items of a tuple or list are different things, and not rows or a vector.

    Inside a field such as `obs` (`in_field`), a tuple of similar items is a vector.
    """
    if not isinstance(value, list | tuple) or not 1 < len(value) <= _MAX_RECORD_ITEMS:
        return False
    kinds = {_shape_or_type(item) for item in value}
    mixes_bools = len({isinstance(item, bool | np.bool_) for item in value}) > 1
    return len(kinds) > 1 or (not in_field and (isinstance(value, tuple) or mixes_bools))


def _holds_records(value: Any, in_field: bool) -> bool:
    """Return whether a value is a list of records or dicts, such as a list of steps."""
    if not isinstance(value, list | tuple) or not value:
        return False
    first = _unwrap(value[0])
    sample = [_unwrap(item) for item in (*value[:_MAX_RECORD_ITEMS], value[-1])]
    if all(isinstance(item, list | tuple | None) for item in sample) and first is not None:
        return _is_record(first, in_field) or _shape(first) is None
    return all(isinstance(item, dict) for item in sample[:-1])


def _is_tuple_of_columns(items: Sequence[Any], in_field: bool) -> bool:
    """Return whether this is like `(states, actions)`, where the states are a list of dicts."""
    lists = [item for item in items[:2] if isinstance(item, list) and item]
    kinds = {_shape_or_type(item[0]) for item in lists}
    return isinstance(items, tuple) and not in_field and len(kinds) > 1


class _TreeWalker:
    """One walk through a tree, which collects what it finds in `arrays`."""

    def __init__(self, size: int, hints: ReadHints) -> None:
        self.arrays: dict[str, Rows] = {}
        self._bytes_left = max(_MIN_BYTE_BUDGET, _MAX_EXPANSION * size)
        self._nodes_left = max(_MIN_NODE_BUDGET, size)
        self._is_step_data = hints.is_step_data
        self._is_needed = hints.is_needed
        self._ancestors: set[int] = set()  # ids of the objects being visited, to break cycles

    def _spend(self, num_bytes: int, name: str) -> None:
        """Charge one node and some bytes to the budgets, and refuse a tree that exceeds a limit."""
        self._bytes_left -= num_bytes
        self._nodes_left -= 1
        if self._bytes_left < 0 or self._nodes_left < 0:
            cause = "the data expands too far beyond the file's size to be read safely"
        elif name.count("/") > _MAX_DEPTH:
            cause = f"the data is nested more than {_MAX_DEPTH} levels deep"
        else:
            return
        raise MalformedError(cause, "Write only the episodes' arrays to a file, with numpy.savez")

    def _add(self, name: str, rows: Rows) -> None:
        if name in self.arrays:
            cause = f"the file has two arrays called {quoted(name)}"
            raise MalformedError(cause, "Rename one of them")
        self.arrays[name] = rows

    def _is_in_field(self, name: str) -> bool:
        """Return whether a path passes through step data, such as `obs`, or a tuple's position."""
        return any(part.isdigit() or self._is_step_data(part) for part in name.split("/"))

    def _may_be_per_episode(self, name: str, items: Sequence[Any]) -> bool:
        """Return whether a ragged list is worth splitting into one array for each row."""
        return self._is_needed(name.rpartition("/")[2]) or len(items) <= _MAX_UNUSED_RAGGED_ROWS

    def visit(self, original: Any, name: str) -> None:
        """Collect all the arrays in one node of the tree, under `name`."""
        self._spend(0, name)
        if original is None or id(original) in self._ancestors:
            return
        self._ancestors.add(id(original))
        value = _unwrap(original)
        if isinstance(value, dict) and len(value) > 1 and all(str(key).isdigit() for key in value):
            value = [value[key] for key in sorted(value, key=int)]
        if isinstance(value, dict):
            for key, member in value.items():
                self.visit(member, _join(name, key))
        elif isinstance(value, list | tuple):
            self._visit_sequence(value, name)
        elif isinstance(value, (*_SCALARS, np.ndarray)):
            array = to_array(value)
            self._spend(array.nbytes, name)
            self._add(name, array)
        elif value is not None:
            self._add(name, unusable(name, f"an object of type {type(value).__name__}"))
        self._ancestors.discard(id(original))

    def _visit_sequence(self, items: Sequence[Any], name: str) -> None:
        """Visit a list or tuple, either as a column of rows or as one record of separate items."""
        in_field = self._is_in_field(name)
        # A ring buffer may be preallocated with None.
        filled = [item for item in items if item is not None]
        row_shapes = {(_shape(_unwrap(item)) or ())[1:] for item in items[:_MAX_RECORD_ITEMS]}
        # Items that differ only in their first axis may be episodes of different lengths.
        may_be_episodes = isinstance(items, list) and len(row_shapes) == 1
        if _holds_records(filled, in_field) and not _is_tuple_of_columns(items, in_field):
            self._visit_column(items if in_field else filled, name)
        elif _is_record(items, in_field) and not in_field and not may_be_episodes:
            for number, item in enumerate(items):
                self.visit(item, _join(name, number))
        elif filled:
            self._visit_column(items, name)

    def _visit_column(self, originals: Sequence[Any], name: str) -> None:
        """Visit a list that has one item for each step, or one for each episode."""
        self._spend(8 * len(originals), name)
        items = _without_reset_infos(list(map(_unwrap, originals)))
        in_field = self._is_in_field(name)
        present = [item for item in items if item is not None]
        if not present or id(originals[0]) in self._ancestors:
            return
        first = present[0]
        if all(isinstance(item, dict) for item in present):
            self._visit_dicts(items, originals, name)
        elif all(_holds_records(item, in_field) or _length(item) == 0 for item in present):
            self._visit_episodes(items, name)
        elif _is_record(first, in_field) and {_length(item) for item in present} == {len(first)}:
            by_position = [None if item is None else dict(enumerate(item)) for item in items]
            self._visit_dicts(by_position, originals, name)
        else:
            self._visit_values(items, name)

    def _visit_dicts(self, items: Sequence[Any], originals: Sequence[Any], name: str) -> None:
        """Visit a list of dicts as one column for each key, unless each dict is an episode."""
        keys = dict.fromkeys(key for item in items for key in item or ())
        self._spend(8 * len(keys) * len(items), name)
        columns = {key: [(item or {}).get(key) for item in items] for key in keys}
        if not self._is_in_field(name) and self._are_episodes(columns, name):
            self._visit_episodes(originals, name)
            return
        if not columns and self._is_step_data(name) and "/" not in name:
            self._add(name, unusable(name, "only empty dicts", (len(items),)))
        for key, column in columns.items():
            self._visit_column(column, _join(name, key))

    def _are_episodes(self, columns: dict[Any, list[Any]], name: str) -> bool:
        """Return whether the dicts that gave these columns are episodes, and not steps.

        They are if their step data is itself lists of steps, or varies in length from one dict to
        the next. A single dict is an episode if its members have about the same length.
        """
        step_data = [column for key, column in columns.items() if self._is_step_data(str(key))]
        chosen = step_data or list(columns.values())[:2]
        lengths = [{_length(item) for item in column if item is not None} for column in chosen]
        if not chosen or any(None in column_lengths for column_lengths in lengths):
            return False
        if any(_holds_records(_unwrap(column[0]), in_field=True) for column in chosen):
            return True
        if len(chosen[0]) > 1:
            return all(len(column_lengths) > 1 for column_lengths in lengths)
        sizes = {size for column_lengths in lengths for size in column_lengths if size}
        return "#" not in name and max(sizes, default=0) - min(sizes, default=0) < 2

    def _visit_episodes(self, items: Sequence[Any], name: str) -> None:
        for number, item in enumerate(items):
            self.visit(item, _join(name, f"#{number}"))

    def _visit_values(self, items: list[Any], name: str) -> None:
        """Stack numbers, text or arrays into one array, or keep ragged arrays apart as episodes."""
        present = [item for item in items if item is not None]
        shapes = {_shape(item) for item in present}
        row_shape = _shape(present[0])
        if len(shapes) > 1:
            if all(shape is not None and math.prod(shape) == 1 for shape in shapes):
                # Single numbers may come both as 1.0 and as [1.0].
                row_shape = min(shapes, key=lambda shape: len(shape or ()))
            else:
                is_ragged = all(shapes) and len({(shape or ())[1:] for shape in shapes}) == 1
                if is_ragged and (
                    self._is_in_field(name) or not name or self._may_be_per_episode(name, items)
                ):
                    self._visit_episodes(items, name)
                    return
                row_shape = None
        if row_shape is None:
            problem = (
                "objects that are not arrays" if None in shapes else "rows of different shapes"
            )
            self._add(name, unusable(name, problem, (len(items),)))
            return
        self._spend(len(items) * math.prod(row_shape), name)
        rows: Rows = _stack_lazily(items, name, row_shape)
        if rows.dtype.kind == "U" and self._is_in_field(name) and len(present) == len(items):
            numbers = cells.parse_numbers(rows[:].ravel().tolist())
            if numbers is not None:
                rows = numbers.reshape(rows.shape)
        self._add(name, rows)


def _join(name: str, key: Any) -> str:
    return f"{name}/{key}" if name else str(key)


def _without_reset_infos(items: list[Any]) -> list[Any]:
    """Replace each `(observation, info)` pair by its observation, unless all items are such pairs.

    Loops often keep everything that `env.reset()` returns as an episode's first observation.
    """

    def is_pair(item: Any) -> bool:
        return isinstance(item, tuple) and len(item) == 2 and isinstance(item[1], dict)

    if all(is_pair(item) for item in items):
        return items
    return [_unwrap(item[0]) if is_pair(item) else item for item in items]


def _stack_lazily(items: list[Any], name: str, shape: tuple[int, ...]) -> View:
    """Return the items as the rows of one array, in which each None is a gap.

    Rows are copied only as they are read, so the data is never in memory twice.
    """
    try:
        dtypes = {_as_array(item).dtype for item in items if item is not None}
    except ValueError:
        return unusable(name, "rows of different shapes", (len(items),))
    kinds = {"number" if dtype.kind in "biufc" else dtype.kind for dtype in dtypes}
    if len(kinds) > 1 or "O" in kinds:
        return unusable(name, "a mixture of numbers and other values", (len(items),))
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
    """Convert one row to an array, and unwrap any unpickled objects inside it."""
    values = to_array(item)
    if values.dtype.hasobject and isinstance(item, list | tuple):
        return to_array([_as_array(_unwrap(member)) for member in item])
    return values
