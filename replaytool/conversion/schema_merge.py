"""Bringing episodes to one schema, where they differ only in how a library happened to save them.

Numbers are widened to a dtype that holds them all, and optional fields that some episodes lack are
left out. What that schema is shows only on reading, so the conversion starts again when it learns
of one, and from then on gives it to every block.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path
from typing import TypeAlias

import numpy as np

from replaytool.casts import exact_cast
from replaytool.errors import ReplayError
from replaytool.fields import Coded, in_order, is_under
from replaytool.images import image_axes
from replaytool.schema import TEXT, Kind, Schema, Values, difference
from replaytool.sources.base import Note

SchemaShape: TypeAlias = frozenset[tuple[str, tuple[int, ...], bool]]


class SchemaChanged(Exception):
    """The episodes must be read again, and given the schemas that are its arguments."""


@dataclass(frozen=True)
class SchemaMerger:
    """`schemas` are those learnt so far. A published store's `is_fixed`, and nothing is learnt.

    `optional` names the groups of fields that may be left out, unless `asked_for` by name.
    `appends_to` is the store that must hold every episode which differs only in dtype.
    """

    optional: tuple[str, ...] = ()
    asked_for: tuple[str, ...] = ()
    schemas: tuple[Schema, ...] = ()
    is_fixed: bool = False
    appends_to: Path | None = None

    def learning(self, *schemas: Schema) -> "SchemaMerger":
        return replace(self, schemas=(*self.schemas, *schemas))

    def outline(self, schema: Schema) -> SchemaShape:
        """Equal for schemas that can be brought to agree."""
        needed = ((name, kind) for name, kind in schema.items() if not self._is_optional(name))
        return frozenset((name, kind.shape, kind.dtype == TEXT) for name, kind in needed)

    def target(self, schema: Schema) -> Schema | None:
        """The schema that this one is to be given, if any is known."""
        if schema in self.schemas[-1:]:
            return schema
        outline = self.outline(schema) if self.schemas else None
        return next((s for s in reversed(self.schemas) if self.outline(s) == outline), None)

    def proposals(self, schemas: Iterable[Schema]) -> list[Schema]:
        """What to learn, if reading again would bring more of these schemas to agree."""
        by_outline: dict[SchemaShape, list[Schema]] = defaultdict(list)
        for items in dict.fromkeys(tuple(schema.items()) for schema in schemas):
            by_outline[self.outline(dict(items))].append(dict(items))
        found = (self._proposal(alike) for alike in by_outline.values() if len(alike) > 1)
        return [] if self.is_fixed else [schema for schema in found if schema is not None]

    def reconcile(self, schemas: Iterable[Schema]) -> None:
        if proposals := self.proposals(schemas):
            raise SchemaChanged(*proposals)

    def _proposal(self, alike: list[Schema]) -> Schema | None:
        """The widest dtypes. If some values do not fit those, their own; failing that, back."""
        target = self.target(alike[0])
        widest = reduce(_common, alike, target or alike[0])
        if widest != target:
            return widest if self.schemas.count(widest) < 2 else None
        stubborn = {n: k for each in alike for n, k in each.items() if k != widest.get(n, k)}
        return None if widest | stubborn in self.schemas else widest | stubborn

    def conformed(self, block: Mapping[str, Values], target: Schema) -> dict[str, Values]:
        """As much of the target as can be had with no change of value."""
        kept = {k: v for k, v in block.items() if k in target or not self._is_optional(k)}
        for name, values in kept.items():
            if isinstance(values, Coded) or values.dtype.kind not in "biufc" or name not in target:
                continue
            wanted = target[name].dtype
            if wanted != TEXT and values.dtype != wanted:
                wider = Kind(_wider(values.dtype.name, wanted), target[name].shape)
                if self.is_fixed or any(schema.get(name) == wider for schema in self.schemas):
                    cast = exact_cast(np.asarray(values), wanted)
                    kept[name] = values if cast is None else cast
        return kept

    def check_held(self, where: str, conformed: Schema, target: Schema) -> None:
        """An episode that needs a wider store is not bad, so it must not be skipped."""
        if (
            self.appends_to
            and conformed != target
            and _common(conformed, target).keys() == target.keys()
        ):
            raise ReplayError(
                f"{where} {difference(conformed, target)}, and an append cannot widen the store",
                remedy=f"Convert {self.appends_to} and these replays into a new store",
            )

    def _is_optional(self, name: str) -> bool:
        asked = (each for each in self.asked_for if each not in self.optional)
        is_in_group = any(is_under(name, group) for group in self.optional)
        return is_in_group and not any(is_under(name, each) for each in asked)


def changes(given: Schema, conformed: Schema) -> Iterator[Note]:
    """What `SchemaMerger.conformed` did to an episode."""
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
