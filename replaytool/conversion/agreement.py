"""Bringing episodes to one schema, where they differ only in how a library happened to save them.

Numbers are widened to a dtype that holds them all, and optional fields that some episodes lack are
left out. What that schema is shows only on reading, so the conversion starts again when it learns
of one, and from then on gives it to every block.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import reduce
from typing import TypeAlias

import numpy as np

from replaytool.fields import Array, Coded, in_order, is_under
from replaytool.images import image_axes
from replaytool.schema import TEXT, Kind, Schema, Values
from replaytool.sources.base import Note

Outline: TypeAlias = frozenset[tuple[str, tuple[int, ...], bool]]


class Disagreement(Exception):
    """The episodes must be read again, and given the schema that is this exception's argument."""


@dataclass(frozen=True)
class Agreement:
    """`schemas` are those learnt so far. A published store's `is_fixed`, and nothing is learnt.

    `optional` names the groups of fields that may be left out, unless `asked_for` by name.
    """

    optional: tuple[str, ...] = ()
    asked_for: tuple[str, ...] = ()
    schemas: tuple[Schema, ...] = ()
    is_fixed: bool = False

    def with_schemas(self, schemas: Iterable[Schema]) -> "Agreement":
        return replace(self, schemas=tuple(schemas))

    def outline(self, schema: Schema) -> Outline:
        """Equal for schemas that can be brought to agree."""
        needed = ((name, kind) for name, kind in schema.items() if not self._is_optional(name))
        return frozenset((name, kind.shape, kind.dtype == TEXT) for name, kind in needed)

    def target(self, schema: Schema) -> Schema | None:
        """The schema that this one is to be given, if any is known."""
        if schema in self.schemas[-1:]:
            return schema
        outline = self.outline(schema) if self.schemas else None
        return next((s for s in reversed(self.schemas) if self.outline(s) == outline), None)

    def reconcile(self, first: Schema, others: Iterable[Schema]) -> None:
        """Raise `Disagreement` if reading again would bring more of these schemas to agree."""
        unequal = [schema for schema in others if schema != first]
        if self.is_fixed or not unequal:
            return
        alike = [schema for schema in unequal if self.outline(schema) == self.outline(first)]
        target = self.target(first)
        if alike and (common := reduce(_common, [*alike, first], target or first)) != target:
            raise Disagreement(common)

    def conformed(self, block: Mapping[str, Values], target: Schema) -> dict[str, Values]:
        """As much of the target as can be had with no change of value."""
        kept = {k: v for k, v in block.items() if k in target or not self._is_optional(k)}
        for name, values in kept.items():
            wanted = target[name].dtype if name in target else TEXT
            if isinstance(values, Coded) or values.dtype.kind not in "biufc" or wanted == TEXT:
                continue
            if values.dtype != wanted and (
                self.is_fixed or _wider(values.dtype.name, wanted) == wanted
            ):
                kept[name] = _cast(values, wanted)
        return kept

    def _is_optional(self, name: str) -> bool:
        return name not in self.asked_for and any(is_under(name, group) for group in self.optional)


def changes(given: Schema, conformed: Schema) -> Iterator[Note]:
    """What `Agreement.conformed` did to an episode."""
    for name, kind in given.items():
        if name not in conformed:
            text = f"Episodes whose {name!r} was left out, as others lack it or differ in its shape"
            yield Note(text, 1, warning=True)
        elif (dtype := conformed[name].dtype) != kind.dtype:
            text = f"Episodes whose {name!r} went from {kind.dtype} to {dtype}, with equal values"
            if kind.dtype == "uint8" and image_axes(kind.shape, np.dtype(dtype)):
                yield Note(f"{text} (check that all these images have one scale)", 1, warning=True)
            else:
                yield Note(text, 1)


def _common(first: Schema, second: Schema) -> Schema:
    common = {}
    for name in in_order(first.keys() & second.keys()):
        a, b = first[name], second[name]
        if a == b:
            common[name] = a
        elif a.shape == b.shape and TEXT not in (a.dtype, b.dtype):
            common[name] = Kind(_wider(a.dtype, b.dtype), a.shape)
    return common


def _wider(first: str, second: str) -> str:
    wider = np.promote_types(first, second)
    # NumPy would round to float64. Libraries choose uint64 for large seeds, which have no sign.
    are_whole = {np.dtype(first).kind, np.dtype(second).kind} <= {"i", "u"}
    return "uint64" if are_whole and wider.kind == "f" else wider.name


def _cast(values: Array, dtype: str) -> Array:
    """The values in another dtype, or as they are if any would change."""
    if values.dtype.kind == "c" != np.dtype(dtype).kind:
        return values
    with np.errstate(all="ignore"):
        cast = values.astype(dtype)
        # Comparing alone would round both sides alike, and going back alone would undo a wrap.
        back = (cast if values.dtype.kind == "c" else cast.real).astype(values.dtype)
    is_equal = all(np.array_equal(each, values, equal_nan=True) for each in (cast, back))
    return cast if is_equal else values
