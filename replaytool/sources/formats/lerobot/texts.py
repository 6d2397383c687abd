"""Read the language of a LeRobot dataset: tasks, subtasks and annotations.

Most text is stored once, in a table under `meta/`, and the steps refer to it by number. A column
of the dtype "language" instead has a list of messages in each row.
"""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from replaytool.fields import Array, Coded
from replaytool.sources.decoders.arrow import open_parquet
from replaytool.sources.errors import MalformedError, bad, expecting
from replaytool.sources.files import File
from replaytool.sources.formats.lerobot.tables import matching, meta_rows
from replaytool.wording import short_repr

# The column whose messages hold from their own timestamps on, and not only at one step.
PERSISTENT = "language_persistent"
_UNANNOTATED = -1


@dataclass(frozen=True)
class Vocabulary:
    """The texts in one table under `meta/`, such as `meta/tasks`."""

    table: str
    codes: Mapping[int, int]  # the position in `texts` of each number that the table has
    texts: tuple[str, ...]

    def decode(self, key: str, numbers: Array) -> Coded:
        """Return the text for each number in the column `key`."""
        if key == "task_index":
            way_out = "leave out info/task with --fields"
        else:
            way_out = "keep the numbers with --option annotations=numbers"
        if numbers.dtype.kind not in "iu":
            raise MalformedError(
                f"the column {short_repr(key)} holds {numbers.dtype} values, not integers",
                f"Correct the column, or {way_out}",
            )
        used, positions = np.unique(numbers, return_inverse=True)
        codes, texts = [], self.texts
        for number in used.tolist():
            if number in self.codes:
                codes.append(self.codes[number])
            elif number == _UNANNOTATED and key != "task_index":
                texts = tuple(dict.fromkeys([*texts, ""]))
                codes.append(texts.index(""))
            else:
                raise MalformedError(
                    f"{short_repr(key)} is {number}, for which {self.table} has no text",
                    f"Use the {self.table} that belongs to this data, or {way_out}",
                )
        return Coded(np.array(codes, np.int64)[positions].reshape(numbers.shape), texts)


def read_vocabulary(by_path: Mapping[str, File], kind: str) -> Vocabulary:
    """Read `meta/tasks` or `meta/subtasks`, for the `kind` "task" or "subtask".

    The numbers may be in any order, and may have gaps.
    """
    index = f"{kind}_index"
    by_number: dict[int, str] = {}
    for file in matching(by_path, rf"meta/{kind}s\.(jsonl|parquet)").values():
        # LeRobot takes the text from the table's pandas index, whatever its name is.
        columns = [*(n for n in _pandas_index(file) if n != index), kind, "__index_level_0__"]
        for row in meta_rows(file):
            column = next((name for name in columns if name in row), None)
            if column is None:
                cause = f"the table does not say which column holds each {kind}'s text"
                raise bad(file, cause, f"Name that column {kind!r}")
            if row[column] is None:
                continue  # only the episodes that use it are bad
            text = str(row[column])
            if by_number.setdefault(row[index], text) != text:
                cause = f"two different texts have the {index!r} {short_repr(row[index])}"
                raise bad(file, cause, f"Give each {kind} a number of its own")
    texts = tuple(dict.fromkeys(by_number[number] for number in sorted(by_number)))
    positions = {text: position for position, text in enumerate(texts)}
    codes = {number: positions[text] for number, text in by_number.items()}
    return Vocabulary(f"meta/{kind}s", codes, texts)


def _pandas_index(file: File) -> list[str]:
    """Return the columns that pandas would make the index of a table."""
    if file.suffix != ".parquet":
        return []
    with open_parquet(file, "lerobot") as table:
        stated = (table.schema_arrow.pandas_metadata or {}).get("index_columns", [])
    return [name for name in stated if isinstance(name, str)]


def active_subtasks(column: Any, timestamps: Array) -> Array:
    """Return the subtask that began last before each step, or "" if none has begun."""
    texts = []
    with expecting("a column of language annotations"):
        for cell, time in zip(column, timestamps.tolist(), strict=True):
            messages = cell.as_py() or ()
            begun = [m for m in messages if m["style"] == "subtask" and m["timestamp"] <= time]
            begun.sort(key=lambda message: message["timestamp"])
            texts.append((begun[-1]["content"] or "") if begun else "")
    return np.array(texts, object)


@dataclass
class Transcript:
    """The messages in one episode's language columns, which become its metadata."""

    _messages: dict[str, list[Any]] = field(default_factory=dict)
    _seen: set[str] = field(default_factory=set)

    def add(self, key: str, column: Iterable[Any], timestamps: Array) -> None:
        """Add the next rows of a column. A message with no timestamp gets that of its row."""
        kept = self._messages.setdefault(key, [])
        with expecting("a column of language annotations"):
            for cell, time in zip(column, timestamps.tolist(), strict=True):
                messages = cell.as_py() or ()
                if key == PERSISTENT:  # every row repeats the episode's whole list
                    if (text := json.dumps(messages)) in self._seen:
                        continue
                    self._seen.add(text)
                kept += ({"timestamp": time, **message} for message in messages)

    def as_metadata(self) -> dict[str, list[Any]]:
        return self._messages
