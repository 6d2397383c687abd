"""Understanding the keys that people give their own arrays."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from replaytool.fields import Array
from replaytool.sources.base import Note
from replaytool.sources.blame import bad
from replaytool.sources.decoders.npy import NpyRows
from replaytool.sources.decoders.rows import Rows, flags, lengths_text, squeezed
from replaytool.sources.files import File

_OBSERVATION = "obs|obses|observations?"
_VIEW = "states?|images?|imgs?|frames?|pixels|rgb|pov|s|o"
_EPISODE = "(eps?|episodes?|traj|trajectory)"
_ROLES = {
    "observation": _OBSERVATION,
    "view": _VIEW,
    "next": f"(next|new)_?({_OBSERVATION}|{_VIEW})|({_OBSERVATION}|{_VIEW})_?(next|2|tp1)",
    "action": "acts?|acs|actions?|a",
    "reward": "rews?|rewards?|r",
    "done": "dones?|d|is_done",
    "not done": "not_?dones?",
    "terminated": "terminals?|terminateds?|terminations?|is_terminal|absorbing",
    "truncated": "truncateds?|truncations?|timeouts?|time_outs?",
    "last": "is_last|last",
    "first": "is_first|episode_starts?",
    "stops": f"{_EPISODE}_ends",
    "lengths": f"({_EPISODE}_)?(lens|lengths)",
    "ids": f"episode|{_EPISODE}_(ids?|idx|index)",
    "marks": "dones_float",  # set at every kind of ending
    "info": "infos?",
}
_FLAGS = ("done", "not done", "terminated", "truncated", "last", "first")
_INDEXES = ("stops", "lengths", "ids", "marks")
_MAX_METADATA_VALUES = 256


@dataclass
class Understood:
    """An npz file's arrays by their meaning. `length` counts the actions."""

    length: int = 0
    columns: dict[str, Rows] = field(default_factory=dict)
    successors: dict[str, Rows] = field(default_factory=dict)
    flags: dict[str, Array] = field(default_factory=dict)
    metadata: dict[str, Any] = field(default_factory=dict)
    meanings: dict[str, str] = field(default_factory=dict)

    def note(self) -> Note:
        pairs = ", ".join(f"{key} -> {meaning}" for key, meaning in sorted(self.meanings.items()))
        return Note(f"Keys were understood as: {pairs}")


def _role(key: str) -> str | None:
    head = key.split("/")[0].lower()
    return next((role for role, words in _ROLES.items() if re.fullmatch(words, head)), None)


def is_step_data(key: str) -> bool:
    return _role(key) in ("observation", "view", "next", "action", "reward")


def understand(file: File, arrays: Mapping[str, NpyRows]) -> Understood:
    roles = {key: _role(key) for key in arrays}
    views = {key.split("/")[0] for key, role in roles.items() if role == "view"}
    if "observation" in roles.values():
        views = set()
    result, names = Understood(), {}
    for key, role in roles.items():
        head, slash, rest = key.partition("/")
        if role == "next":
            head = re.sub(r"(?i)^(next|new)_?|_?(next|2|tp1)$", "", head)
        seen = role in ("observation", "next") or head in views
        if seen:
            names[key] = "observation" + f"/{head}" * (len(views) > 1) + slash + rest
        elif role in ("action", "reward") or (role == "info" and rest):
            names[key] = role + slash + rest
    essential = {key: arrays[key] for key in names if roles[key] != "info"}
    if not any(names[key] != "reward" for key in essential):
        cause = f"has no key for observations or actions, only {', '.join(arrays) or 'nothing'}"
        raise bad(file, cause, "Save them as 'observations' and 'actions'")
    for key, rows in essential.items():
        if rows.dtype.hasobject or not rows.shape:
            cause = "pickled Python objects, which are never loaded" if rows.shape else "no rows"
            raise bad(file, f"{key!r} holds {cause}", "Save plain arrays, with 'a/b' keys to nest")
    counted = [
        rows for key, rows in essential.items() if roles[key] in ("action", "reward", "next")
    ]
    result.length = (counted or list(essential.values()))[0].shape[0]
    if not result.length or any(rows.shape[0] != result.length for rows in counted):
        cause = f"needs one action and reward for each step, but {lengths_text(essential)}"
        raise bad(file, cause, "Save it again")
    for key, rows in arrays.items():
        result.meanings[key] = _place(file, result, key, roles[key], names.get(key), rows)
    for key, rows in arrays.items():
        if starts := _later_starts(roles[key], rows, result.length):
            result.flags.setdefault("first", np.zeros(result.length, bool))[starts] = True
            result.meanings[key] += " and episode borders"
    return result


def _later_starts(role: str | None, rows: NpyRows, length: int) -> list[int]:
    """The rows after the first where an episode starts, if this array is an index that fits."""
    if role not in _INDEXES or len(rows.shape) != 1 or rows.dtype.hasobject:
        return []
    values = rows.load()
    if role in ("ids", "marks"):
        last = values[1:] != values[:-1] if role == "ids" else values[:-1]
        stops = np.r_[np.flatnonzero(last) + 1, len(values)]
    elif values.dtype.kind in "iuf":
        stops = (np.cumsum(values) if role == "lengths" else values).astype(np.int64)
    else:
        return []
    fits = stops[-1:].tolist() == [length] and (np.diff(stops, prepend=0) > 0).all()
    return stops[:-1].tolist() if fits else []


def _place(
    file: File, result: Understood, key: str, role: str | None, name: str | None, rows: NpyRows
) -> str:
    """Put an array where it belongs, and say where that is."""
    length = result.length
    if rows.dtype.hasobject:
        return "left out (pickled objects)"
    if role in _FLAGS:
        meaning = role.removeprefix("not ")
        if meaning in result.flags:
            raise bad(file, f"{key!r} repeats the meaning of another key", "Keep one of them")
        result.flags[meaning] = _flags(file, key, rows, length, negated=meaning != role)
        return {"first": "episode starts", "last": "episode ends"}.get(role, f"{role} flags")
    if name is None or role == "info":
        if rows.shape[:1] not in ((length,), (length + 1,)) or 0 in rows.shape:
            if math.prod(rows.shape) > _MAX_METADATA_VALUES or rows.dtype.kind not in "biufUS":
                return "left out (not one row a step)"
            result.metadata[key] = rows.load().tolist()
            return "metadata"
        name = name or f"info/{key}"
    target = result.successors if role == "next" else result.columns
    if name in target:
        raise bad(file, f"{key!r} repeats the meaning of another key", "Keep one of them")
    target[name] = squeezed(rows) if name == "reward" else rows
    if name.startswith("info/") and rows.shape[0] > length:
        return f"{name} (without its last row)"
    return f"next_{name}" if role == "next" else name


def _flags(file: File, key: str, rows: NpyRows, length: int, negated: bool) -> Array:
    """A flag for each step. A single value speaks for the last."""
    size = math.prod(rows.shape)
    if size != 1 and rows.shape[0] != length:
        raise bad(file, f"{key!r} has {rows.shape[0]} rows for {length} steps", "Save it again")
    if size not in (1, length) or rows.dtype.kind not in "biuf":
        cause = f"{key!r} is {rows.dtype} of shape {rows.shape}, not one flag for each step"
        raise bad(file, cause, "Save bools, in a file for each episode or environment")
    return np.pad(flags(rows.load().reshape(size)) ^ negated, (length - size, 0))
