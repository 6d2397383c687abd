"""Schemas, which give the dtype and per-step shape of every field of an episode.

The writer, the converter and the replay buffer use this module to find the schema of a block of
steps (a dict of arrays with time on the first axis), to check that a store can hold it, and to
describe how two schemas differ.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from replaytool.errors import ArgumentError
from replaytool.fields import Array, Coded, in_order
from replaytool.frames import EncodedFrames
from replaytool.wording import list_some, short_repr

DTYPES = frozenset(
    {"bool", "float16", "float32", "float64", "complex64", "complex128"}
    | {f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}
)
# The reader computes these fields, so they cannot be stored. Never add a name here: existing
# stores that use it could no longer be appended to.
RESERVED = frozenset(
    {"terminated", "truncated", "is_first", "is_last", "episode_index", "step_index"}
    | {"next_observation", "mask"}
)
TEXT = "text"  # the `Kind.dtype` of a text field
CODE_DTYPE = "int64"  # text is stored as integer codes of this dtype
MAX_FIELDS = 4096

Values: TypeAlias = Array | Coded | EncodedFrames


class Kind(NamedTuple):
    """The dtype and shape of one step of a field."""

    dtype: str
    shape: tuple[int, ...]

    @property
    def stored_dtype(self) -> str:
        """The dtype on disk, which for text is that of its integer codes."""
        return CODE_DTYPE if self.dtype == TEXT else self.dtype

    @property
    def nbytes(self) -> int:
        """The uncompressed size of one step, in bytes."""
        return np.dtype(self.stored_dtype).itemsize * math.prod(self.shape)

    def __str__(self) -> str:
        return f"{self.dtype} {self.shape}"


Schema: TypeAlias = dict[str, Kind]

_DTYPE_NAMES = {np.dtype(name): name for name in DTYPES}  # `dtype.name` is slow


def kind_of(name: str, values: Values) -> Kind:
    """Return the dtype and per-step shape of some values, or raise if no field can hold them."""
    if isinstance(values, Coded):
        return Kind(TEXT, values.codes.shape[1:])
    dtype = _DTYPE_NAMES.get(values.dtype) or _DTYPE_NAMES.get(values.dtype.newbyteorder())
    if dtype is None and not _is_text(np.asarray(values)):
        raise ArgumentError(
            f"{short_repr(name)} holds {values.dtype} values, but a field can hold only numbers, "
            "booleans or text, with the same shape at every step",
            remedy="Convert it to one of those, or leave it out",
        )
    return Kind(dtype or TEXT, values.shape[1:])


def kinds_of(block: Mapping[str, Values]) -> Schema:
    """Return the `Kind` of each field of a block, without the further checks of `schema_of`."""
    return {name: kind_of(name, values) for name, values in block.items()}


def _is_text(values: Array) -> bool:
    if values.dtype.kind == "O":
        return all(isinstance(value, str | bytes) for value in values.flat)
    return values.dtype.kind in "UST"


def schema_of(block: Mapping[str, Values]) -> Schema:
    """Return the schema of a block of steps, or raise ArgumentError if no store can hold it."""
    if not 0 < len(block) <= MAX_FIELDS:
        raise ArgumentError(
            f"There are {len(block)} fields, but a store must have 1 to {MAX_FIELDS}",
            remedy="Keep fewer fields" if block else "Give at least one field",
        )
    schema = {name: kind_of(name, block[name]) for name in in_order(block)}
    for name, kind in schema.items():
        parts = name.split("/")
        if parts[0] in RESERVED:
            raise ArgumentError(
                f"{short_repr(name)} is a field that the reader computes, so it cannot be stored",
                remedy=f"Give yours another name, such as {short_repr('info/' + name)}",
            )
        if 0 in kind.shape:
            raise ArgumentError(
                f"{short_repr(name)} has the empty shape {kind.shape}, so it holds no values",
                remedy="Leave it out",
            )
        for depth in range(1, len(parts)):
            parent = "/".join(parts[:depth])
            if parent in schema:
                raise ArgumentError(
                    f"{short_repr(parent)} is a field, but also holds {short_repr(name)}, "
                    "and one name cannot be both a field and a group",
                    remedy="Rename one of the two",
                )
    return schema


def difference(found: Mapping[str, Any], expected: Mapping[str, Any]) -> str:
    """Describe how the schema `found` differs from `expected`, or return "" if they are equal.

    The text follows a subject such as "the episode": "lacks 'reward' and adds 'score'".
    """
    clauses = [
        f"has {short_repr(name)} as {found[name]}, not {expected[name]}"
        for name in found
        if name in expected and found[name] != expected[name]
    ][:3]
    if missing := [short_repr(name) for name in expected if name not in found]:
        clauses.append(f"lacks {list_some(missing)}")
    if extra := [short_repr(name) for name in found if name not in expected]:
        clauses.append(f"adds {list_some(extra)}")
    return " and ".join(clauses)


def ways_to_match(found: Schema, expected: Schema) -> list[str]:
    """Return the options of `convert` that could remove these differences, as clauses of advice."""
    ways = []
    if found.keys() != expected.keys():
        ways.append("keep only the shared fields with --fields")
    pairs = [(kind, expected[name]) for name, kind in found.items() if name in expected]
    if any(a.shape != b.shape and min(len(a.shape), len(b.shape)) >= 2 for a, b in pairs):
        ways.append("give images one size with --resize HxW")
    if any(a.dtype != b.dtype and TEXT not in (a.dtype, b.dtype) for a, b in pairs):
        ways.append("choose one dtype with --dtype FIELD=DTYPE")
    return ways
