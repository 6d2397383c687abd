"""Finding the arrays in nested Python data, such as a loaded pickle or JSON document.

`arrays_in` walks a tree of dicts, lists, tuples and objects, and returns a flat dict of arrays:

    {"data": {"obs": array}}            ->  data/obs
    [{"obs": ..., "action": ...}, ...]  ->  obs, action         (a list of steps becomes columns)
    [(obs, action, reward), ...]        ->  0, 1, 2             (tuple items are named by position)
    [episode, episode, ...]             ->  #0/obs, #1/obs ...  (episodes are kept apart)

Most of the work is to tell these kinds of list apart. Here a "record" is a tuple or a short list
whose items are different things, such as `(obs, action, reward)`, as opposed to a vector.
"""

import json
import math
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from replaytool.fields import Array
from replaytool.sources.base import Note
from replaytool.sources.containers import cells
from replaytool.sources.containers.base import Contents, ReadHints
from replaytool.sources.containers.encoded import decoded, is_image_file
from replaytool.sources.containers.quoting import quoted
from replaytool.sources.containers.stacking import MIXTURE, stack_lazily
from replaytool.sources.decoders.dataframes import UnsupportedDataFrameError
from replaytool.sources.decoders.pickles import StandIn
from replaytool.sources.decoders.rows import Rows
from replaytool.sources.decoders.views import problem_of, unusable
from replaytool.sources.errors import MalformedError
from replaytool.versions import to_array

_MAX_DEPTH = 32
_MAX_RECORD_ITEMS = 12
# Each row of a ragged list gets its own name, so a long list with no known use is not split.
MAX_UNUSED_RAGGED_ROWS = 4096
# A pickle can refer to one object many times, as frame stacks do, and so expand without limit.
# The walk therefore has a budget of bytes and one of nodes, which both grow with the file's size.
_MAX_EXPANSION = 256
_MIN_BYTE_BUDGET = 256 << 20
_MIN_NODE_BUDGET = 2048
_JSON_VALUE_BYTES = 64  # what each value in an action costs to write as JSON, for the budget
_SCALARS = (bool, int, float, complex, np.number, np.bool_, np.datetime64, str)


def arrays_in(tree: Any, size: int, hints: ReadHints) -> Contents:
    """Return the arrays in a tree by their `/`-separated names. A bare array is called `0`.

    `size` is the number of bytes that the tree was read from, which limits how far it may expand.
    """
    walker = TreeWalker(hints)
    contents = Contents(walker.walk(tree, size))
    if varied := walker.varied_actions:
        # Every episode must be read in the same way, including those before the first difference.
        contents = Contents(TreeWalker(hints, json_names=varied).walk(tree, size))
        contents.add_notes(map(_json_actions_note, sorted(varied)))
    return decoded(contents, hints.name)


def _json_actions_note(name: str) -> Note:
    text = (
        f"The keys or types of {quoted(name)} differ between steps, so each action was stored as "
        "JSON text, which json.loads turns back into its value. If they should not differ, fix "
        "the file and convert it again"
    )
    return Note(text, warning=True, code="actions-as-json")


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
        return np.shape(value) if np.asarray(value).dtype.kind in "biufcUSMm" else None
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


class TreeWalker:
    """A walker that collects the arrays in a tree, or in each block of a long list of steps.

    Args:
        hints: What the caller knows about the names.
        json_names: The names of the actions to read as JSON text.
        max_ragged_rows: The most rows that a ragged list with no known use may be split into.

    Attributes:
        varied_actions: The names of the actions whose keys or types differ between steps.
        is_consistent: Whether the columns of every tree so far were taken apart in the same way, so
            that the trees give the same arrays as they would if they were one list.
        order: A key for each column, which sorts them as one walk through all the trees would.
    """

    def __init__(
        self,
        hints: ReadHints,
        json_names: Collection[str] = (),
        max_ragged_rows: int = MAX_UNUSED_RAGGED_ROWS,
    ) -> None:
        self.varied_actions: set[str] = set()
        self.is_consistent = True
        self.order: dict[str, tuple[int, ...]] = {}
        self._root = hints.name
        self._json_names = json_names
        self._wanted_as_json = tuple(f"/{name}" for name in hints.json_names)
        self._max_ragged_rows = max_ragged_rows
        self._is_step_data = hints.is_step_data
        self._is_needed = hints.is_needed
        self._is_action = hints.is_action
        self._arrays: dict[str, Rows] = {}
        self._bytes_left = 0
        self._nodes_left = 0
        self._ancestors: set[int] = set()  # ids of the objects being visited, to break cycles
        self._action_keys: dict[str, set[frozenset[Any]]] = defaultdict(set)
        self._column_forms: dict[str, str] = {}

    def walk(self, tree: Any, size: int) -> dict[str, Rows]:
        """Return the arrays in a tree that was read from `size` bytes."""
        self._arrays = {}
        self._bytes_left = max(_MIN_BYTE_BUDGET, _MAX_EXPANSION * size)
        self._nodes_left = max(_MIN_NODE_BUDGET, size)
        self.visit(tree, self._root)
        return {self._without_root(name): rows for name, rows in self._arrays.items()}

    def _without_root(self, name: str) -> str:
        return name.removeprefix(self._root).lstrip("/") or "0"

    def _spend(self, num_bytes: int, name: str, num_nodes: int = 1) -> None:
        """Charge some bytes and nodes to the budgets, and refuse a tree that exceeds a limit."""
        self._bytes_left -= num_bytes
        self._nodes_left -= num_nodes
        if self._bytes_left < 0 or self._nodes_left < 0:
            cause = "the data expands too far beyond the file's size to be read safely"
        elif name.count("/") > _MAX_DEPTH:
            cause = f"the data is nested more than {_MAX_DEPTH} levels deep"
        else:
            return
        raise MalformedError(cause, "Write only the episodes' arrays to a file, with numpy.savez")

    def _add(self, name: str, rows: Rows) -> None:
        if name in self._arrays:
            cause = f"the file has two arrays called {quoted(name)}"
            raise MalformedError(cause, "Rename one of them")
        self._arrays[name] = rows

    def _is_in_field(self, name: str) -> bool:
        """Return whether a path passes through step data, such as `obs`, or a tuple's position."""
        return any(part.isdigit() or self._is_step_data(part) for part in name.split("/"))

    def _action_path(self, name: str) -> list[str]:
        """Return the parts of a path from the name of an action on, or [] if it is not in one."""
        parts = name.split("/")
        for number, part in enumerate(parts):
            if self._is_step_data(part):
                return parts[number:] if self._is_action(part) else []
        return []

    def _record_form(self, name: str, form: str) -> None:
        if "#" not in name and self._column_forms.setdefault(name, form) != form:
            self.is_consistent = False

    def _may_be_per_episode(self, name: str, items: Sequence[Any]) -> bool:
        """Return whether a ragged list is worth splitting into one array for each row."""
        return self._is_needed(name.rpartition("/")[2]) or len(items) <= self._max_ragged_rows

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
        elif isinstance(value, UnsupportedDataFrameError):
            self._add(name, unusable(name, "a DataFrame that only pandas can read"))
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
        if (self._json_names or self._wanted_as_json) and self._is_json(present, name):
            self._visit_as_json(items, name)
        elif all(isinstance(item, dict) for item in present):
            self._record_form(name, "dicts")
            self._compare_action_keys(present, name)
            self._visit_dicts(items, originals, name)
        elif all(_holds_records(item, in_field) or _length(item) == 0 for item in present):
            self._record_form(name, "episodes")
            self._visit_episodes(items, name)
        elif _is_record(first, in_field) and {_length(item) for item in present} == {len(first)}:
            self._record_form(name, f"records of {len(first)}")
            by_position = [None if item is None else dict(enumerate(item)) for item in items]
            self._visit_dicts(by_position, originals, name)
        else:
            self._record_form(name, "values")
            self._visit_values(items, name)

    def _compare_action_keys(self, items: list[dict[Any, Any]], name: str) -> None:
        """Note an action whose keys vary. As columns, it would seem to be missing at some steps."""
        if not (path := self._action_path(name)):
            return
        key_sets = self._action_keys["/".join(part for part in path if not part.startswith("#"))]
        key_sets.update(
            frozenset(key for key, value in item.items() if value is not None)
            for item in items
            if len(path) > 1 or not _is_no_action(item)
        )
        if len(key_sets) > 1:
            self.varied_actions.add(path[0])

    def _is_json(self, items: list[Any], name: str) -> bool:
        """Return whether these are steps' values to write as JSON, and not lists of them."""
        path = [part for part in self._action_path(name) if not part.startswith("#")]
        is_chosen = len(path) == 1 and path[0] in self._json_names
        is_chosen |= re.sub(r"/#\d+", "", f"/{name}").endswith(self._wanted_as_json)
        return is_chosen and not all(isinstance(item, list | np.ndarray) for item in items)

    def _visit_as_json(self, items: list[Any], name: str) -> None:
        """Add a column of each item's JSON text, in which equal values have equal texts."""

        def plain(value: Any, path: str) -> Any:
            value = _unwrap(value)
            size = len(value) if isinstance(value, str) else 0
            self._spend(_JSON_VALUE_BYTES + size, path, num_nodes=0)
            if isinstance(value, np.ndarray | np.generic):
                self._spend(_JSON_VALUE_BYTES * value.size, path, num_nodes=0)
                return value.tolist()
            if isinstance(value, dict):
                return {key: plain(member, f"{path}/") for key, member in value.items()}
            if isinstance(value, list | tuple):
                return [plain(member, f"{path}/") for member in value]
            return value

        encode = json.JSONEncoder(ensure_ascii=False, sort_keys=True).encode
        try:
            texts = [None if _is_no_action(item) else encode(plain(item, name)) for item in items]
        except TypeError:
            problem = "values that differ in their keys or types, and cannot be written as JSON"
            self._add(name, unusable(name, problem, (len(items),)))
        else:
            if any(texts):
                self._add(name, stack_lazily(texts, name, (), _unwrap))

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
            if "#" not in name:
                parent = () if name == self._root else self.order.get(self._without_root(name), ())
                position = *parent, len(self.order)
                self.order.setdefault(self._without_root(_join(name, key)), position)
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
        if is_image_file(present[0]) and all(
            isinstance(item, bytes | np.ndarray) for item in present
        ):
            self._spend(sum(map(len, present)), name)
            files = [None if item is None else bytes(item) for item in items]
            self._add(name, stack_lazily(files, name, (), _unwrap))
            return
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
            rows: Rows = unusable(name, problem, (len(items),))
        else:
            rows = self._stack(items, name, row_shape)
        mixes_types = problem_of(rows) == MIXTURE or (
            problem_of(rows) and any(isinstance(item, str | dict) for item in present)
        )
        if mixes_types and (path := self._action_path(name)):
            self.varied_actions.add(path[0])
        self._add(name, rows)

    def _stack(self, items: list[Any], name: str, row_shape: tuple[int, ...]) -> Rows:
        """Return the items as one array. In step data, text that spells numbers becomes numbers."""
        # One byte for each value is charged first, because finding the dtype reads them all.
        count = len(items) * math.prod(row_shape)
        self._spend(count, name)
        rows = stack_lazily(items, name, row_shape, _unwrap)
        if rows.problem:
            return rows
        if rows.dtype.kind not in "UO" or not isinstance(_unwrap(items[0]), str | list | None):
            self._spend(count * (rows.dtype.itemsize - 1), name, num_nodes=0)
        is_complete = not any(item is None for item in items)
        if rows.dtype.kind in "UO" and count and is_complete and self._is_in_field(name):
            is_number = cells.is_number(rows[:1].flat[0])
            numbers = cells.parse_numbers(rows[:].ravel().tolist()) if is_number else None
            if numbers is not None:
                self.is_consistent = False  # the same column may have words in another tree
                return numbers.reshape(rows.shape)
        return rows


def _is_no_action(item: Any) -> bool:
    """Return whether an action is None, or is a dict that has None under every key."""
    if isinstance(item, dict):
        return bool(item) and all(value is None for value in item.values())
    return item is None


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
