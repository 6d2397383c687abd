"""What fields an episode has, and whether a store can hold them."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from replaytool.errors import ArgumentError
from replaytool.fields import Array, Coded, in_order
from replaytool.jpeg import Jpegs
from replaytool.wording import list_some

DTYPES = frozenset(
    {"bool", "float16", "float32", "float64", "complex64", "complex128"}
    | {f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}
)
# No name may be added, or stores that use it could not be appended to.
RESERVED = frozenset(
    {"terminated", "truncated", "is_first", "is_last", "episode_index", "step_index"}
    | {"next_observation", "mask"}
)
TEXT = "text"
CODE_DTYPE = "int64"
MAX_FIELDS = 4096

Values: TypeAlias = Array | Coded | Jpegs


class Kind(NamedTuple):
    """The dtype and shape of one step of a field."""

    dtype: str
    shape: tuple[int, ...]

    @property
    def stored_dtype(self) -> str:
        return CODE_DTYPE if self.dtype == TEXT else self.dtype

    @property
    def nbytes(self) -> int:
        return np.dtype(self.stored_dtype).itemsize * math.prod(self.shape)

    def __str__(self) -> str:
        return f"{self.dtype} {self.shape}"


Schema: TypeAlias = dict[str, Kind]

_DTYPE_NAMES = {np.dtype(name): name for name in DTYPES}  # `dtype.name` is slow


def kind_of(name: str, values: Values) -> Kind:
    if isinstance(values, Coded):
        return Kind(TEXT, values.codes.shape[1:])
    dtype = _DTYPE_NAMES.get(values.dtype) or _DTYPE_NAMES.get(values.dtype.newbyteorder())
    if dtype is None and not _is_text(np.asarray(values)):
        raise ArgumentError(
            f"{name!r} holds {values.dtype} values, and a field takes only numbers, booleans or "
            "text of one shape",
            remedy="Convert it, or leave it out",
        )
    return Kind(dtype or TEXT, values.shape[1:])


def kinds_of(block: Mapping[str, Values]) -> Schema:
    return {name: kind_of(name, values) for name, values in block.items()}


def _is_text(values: Array) -> bool:
    if values.dtype.kind == "O":
        return all(isinstance(value, str | bytes) for value in values.flat)
    return values.dtype.kind in "UST"


def schema_of(block: Mapping[str, Values]) -> Schema:
    """The schema of a block of steps, checked for what no store can hold."""
    if not 0 < len(block) <= MAX_FIELDS:
        raise ArgumentError(
            f"There are {len(block)} fields, and a store takes 1 to {MAX_FIELDS}",
            remedy="Choose other fields",
        )
    schema = {name: kind_of(name, block[name]) for name in in_order(block)}
    for name, kind in schema.items():
        parts = name.split("/")
        if parts[0] in RESERVED:
            raise ArgumentError(
                f"{name!r} is a field that the reader computes",
                remedy=f"Store yours as 'info/{name}'",
            )
        if 0 in kind.shape:
            raise ArgumentError(f"{name!r} has the empty shape {kind.shape}", remedy="Leave it out")
        for depth in range(1, len(parts)):
            if (parent := "/".join(parts[:depth])) in schema:
                raise ArgumentError(
                    f"{parent!r} is a field, and also holds {name!r}", remedy="Rename one"
                )
    return schema


def difference(found: Mapping[str, Any], expected: Mapping[str, Any]) -> str:
    """How `found` departs from `expected`, to follow a subject such as "the episode"."""
    clauses = [
        f"has {name!r} as {found[name]}, not {expected[name]}"
        for name in found
        if name in expected and found[name] != expected[name]
    ][:3]
    if missing := [repr(name) for name in expected if name not in found]:
        clauses.append(f"lacks {list_some(missing)}")
    if extra := [repr(name) for name in found if name not in expected]:
        clauses.append(f"adds {list_some(extra)}")
    return " and ".join(clauses)
