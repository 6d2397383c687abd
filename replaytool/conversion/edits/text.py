"""Replacing texts for `relabel`, and updating the metadata that repeats a text field.

LeRobot's episodes list their instructions in the metadata "tasks", as well as in `info/task`, and
RoboCasa's have theirs as "lang" in "ep_meta". Those have to follow when `relabel` changes the
field, or when `--map` puts another in its place.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from replaytool.conversion.edits.stream import (
    Block,
    Edited,
    Stream,
    decoded,
    edit_episodes,
    is_text,
)
from replaytool.conversion.rename import no_such_field, renamed
from replaytool.errors import ArgumentError
from replaytool.fields import Coded, is_under
from replaytool.schema import Values
from replaytool.sources.base import End, Options, Steps, Task
from replaytool.wording import short_repr

_TASK_FIELD = "info/task"
_TASKS_KEY = "tasks"


def relabelled(stream: Stream, task: Task, options: Options) -> Stream:
    """Return the events with their texts replaced, and with metadata that agrees with them."""
    pairs = () if task.is_mapped else options.map
    has_new_task = any(is_under(_TASK_FIELD, new) and new != old for new, old in pairs)
    if not options.edits.relabel and not has_new_task:
        return stream
    tables = {name: _Table(name, dict(texts), options) for name, texts in options.edits.relabel}
    task_field = None if has_new_task else renamed(_TASK_FIELD, pairs)
    return edit_episodes(stream, task, lambda where: _Relabeller(where, tables, task_field))


def match_key(name: str, text: str) -> str:
    """Return the entry of `Options.matched` for a text that `relabel` has found in a field."""
    return f"{name}\0{text}"


class _Table:
    """The replacements for one field."""

    def __init__(self, name: str, texts: Mapping[str, str], options: Options) -> None:
        self._name = name
        self._texts = texts
        self._matched = options.matched
        # Blocks share their categories, of which a dataset may have very many.
        self._old_categories: tuple[str, ...] = ()
        self._new_categories: tuple[str, ...] = ()

    def apply(self, values: Values) -> tuple[Values, bool]:
        """Return the values with their texts replaced, and whether any was."""
        result: Values
        if isinstance(values, Coded):
            if values.categories is not self._old_categories:
                self._old_categories = values.categories
                self._new_categories = tuple(map(self.replace, values.categories))
            result = Coded(values.codes, self._new_categories)
        else:
            result = np.frompyfunc(self.replace, 1, 1)(decoded(values))
        found = [text for text in _distinct(values) if text in self._texts]
        self._matched.update(match_key(self._name, text) for text in found)
        return result, bool(found)

    def replace(self, value: Any) -> Any:
        return self._texts.get(value, value) if isinstance(value, str) else value

    def replace_in_metadata(self, value: Any) -> Any:
        """Return a text, or a list of texts, as it is after the replacements."""
        if not _is_texts(value):
            return self.replace(value)
        texts = list(map(self.replace, value))
        return value if texts == list(value) else list(dict.fromkeys(texts))


class _Relabeller:
    """Relabels one episode.

    `task_field` is the field that the metadata "tasks" describes. It is None if `--map` has
    replaced that field, and the list is then made again from the steps.
    """

    def __init__(self, where: str, tables: Mapping[str, _Table], task_field: str | None) -> None:
        self._where = where
        self._tables = tables
        self._task_field = task_field
        self._tasks: dict[str, None] = {}  # used as an ordered set
        self._is_changed = False

    def add(self, event: Steps, count: int) -> Stream:
        for name in self._tables:
            if name not in event.fields:
                raise no_such_field(self._where, "relabel", name, list(event.fields))
            if not is_text(event.fields[name]):
                raise ArgumentError(
                    f"{self._where}: {short_repr(name)} does not hold text",
                    remedy="Leave this field out of relabel",
                )
        block = self._replaced(event.fields)
        if self._task_field is None and _TASK_FIELD in block and is_text(block[_TASK_FIELD]):
            self._tasks |= dict.fromkeys(_distinct(block[_TASK_FIELD]))
        yield Steps(event.episode, block)

    def end(self, event: End) -> Stream:
        final = self._replaced(event.final) if event.final else None
        changes = self._metadata_changes(event.metadata or {})
        if changes:
            event = event._replace(metadata={**(event.metadata or {}), **changes})
        counts = {
            "relabelled-episodes": int(self._is_changed),
            "updated-metadata": int(bool(changes)),
        }
        yield Edited(event.episode, counts)
        yield event._replace(final=final)

    def _replaced(self, block: Block) -> Block:
        result = dict(block)
        for name, table in self._tables.items():
            if name in block and is_text(block[name]):
                result[name], is_changed = table.apply(block[name])
                self._is_changed |= is_changed
        return result

    def _metadata_changes(self, metadata: Mapping[str, Any]) -> dict[str, Any]:
        """Return new values for the keys that repeat `info/task` or a relabelled field."""
        if not isinstance(metadata, Mapping):
            return {}
        old = {key: value for key, value in metadata.items() if _is_texts(value, or_one=True)}
        new: dict[str, Any] = {}
        for name, table in self._tables.items():
            keys = {name.rpartition("/")[2], *([_TASKS_KEY] if name == self._task_field else [])}
            new |= {key: table.replace_in_metadata(old[key]) for key in keys & old.keys()}
        if self._tasks and _is_texts(old.get(_TASKS_KEY)):
            new[_TASKS_KEY] = list(self._tasks)
        details = metadata.get("ep_meta")
        if isinstance(details, dict) and isinstance(text := details.get("lang"), str):
            if self._task_field and self._task_field in self._tables:
                text = self._tables[self._task_field].replace(text)
            if (text := next(iter(self._tasks), text)) != details["lang"]:
                new["ep_meta"] = details | {"lang": text}
        return {key: value for key, value in new.items() if value != old.get(key)}


def _is_texts(value: Any, or_one: bool = False) -> bool:
    """Return whether a value is a list of strings or, with `or_one`, a single string."""
    if isinstance(value, list | tuple):
        return all(isinstance(item, str) for item in value)
    return or_one and isinstance(value, str)


def _distinct(values: Values) -> list[str]:
    """Return the different texts in a block, in the order of their first steps."""
    if isinstance(values, Coded):
        return [values.categories[code] for code in dict.fromkeys(values.codes.ravel().tolist())]
    return list(dict.fromkeys(text for text in decoded(values).flat if isinstance(text, str)))
