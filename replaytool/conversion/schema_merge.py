"""Merging the schemas of episodes that differ only in how a library happened to save them.

A schema gives the dtype and per-step shape of each field, and all episodes of a store must share
one. Two differences can be resolved. Numbers are widened to a dtype that holds them all, as when
one episode's rewards are integers and another's are floats. Optional fields, such as those under
`info`, are left out if some episodes lack them.

A difference shows only while reading. So `SchemaMerger.reconcile` raises `SchemaChanged`, the
conversion starts again with the merged schema, and `transforms` then converts every block of steps
to it.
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
from replaytool.wording import short_repr

# For each required field: its name, its shape, and whether it is text.
SchemaShape: TypeAlias = frozenset[tuple[str, tuple[int, ...], bool]]


class SchemaChanged(Exception):
    """Tells the caller to read the episodes again, using the merged schemas in `args`."""


@dataclass(frozen=True)
class SchemaMerger:
    """Finds merged schemas, and converts blocks of steps to them.

    Attributes:
        optional: The groups of fields that may be left out.
        asked_for: The fields that the user named. A field that is named inside an optional group is
            never left out.
        schemas: The merged schemas that have been proposed so far. Later ones take precedence.
        is_fixed: Whether `schemas` come from a published store, so that no other can be proposed.
        appends_to: The path of the store that is appended to, if any. An episode that needs wider
            dtypes than it has is an error.
    """

    optional: tuple[str, ...] = ()
    asked_for: tuple[str, ...] = ()
    schemas: tuple[Schema, ...] = ()
    is_fixed: bool = False
    appends_to: Path | None = None

    def with_schemas(self, *schemas: Schema) -> "SchemaMerger":
        """Return a copy that also has these merged schemas."""
        return replace(self, schemas=(*self.schemas, *schemas))

    def shape_of(self, schema: Schema) -> SchemaShape:
        """Return a key that is equal for schemas that can be merged."""
        needed = ((name, kind) for name, kind in schema.items() if not self._is_optional(name))
        return frozenset((name, kind.shape, kind.dtype == TEXT) for name, kind in needed)

    def target(self, schema: Schema) -> Schema | None:
        """Return the merged schema that this one should be converted to, if there is one."""
        if schema in self.schemas[-1:]:
            return schema
        if not self.schemas:
            return None
        shape = self.shape_of(schema)
        return next(
            (known for known in reversed(self.schemas) if self.shape_of(known) == shape), None
        )

    def proposals(self, schemas: Iterable[Schema]) -> list[Schema]:
        """Return new merged schemas, if reading again with them could make more episodes agree."""
        by_shape: dict[SchemaShape, list[Schema]] = defaultdict(list)
        for items in dict.fromkeys(tuple(schema.items()) for schema in schemas):
            by_shape[self.shape_of(dict(items))].append(dict(items))
        found = (self._proposal(mergeable) for mergeable in by_shape.values() if len(mergeable) > 1)
        return [] if self.is_fixed else [schema for schema in found if schema is not None]

    def reconcile(self, schemas: Iterable[Schema]) -> None:
        """Raise `SchemaChanged` if these schemas differ in a way that merging could resolve."""
        if proposals := self.proposals(schemas):
            raise SchemaChanged(*proposals)

    def _proposal(self, mergeable: list[Schema]) -> Schema | None:
        """Return the next schema to try, or None if every candidate has been tried.

        The first candidate has the widest dtypes. Some values may not survive that cast, as large
        integers do not in float64, so the second has those values' own dtypes. If that fails too,
        the widest is proposed once more, and the episodes that still differ count as bad.
        """
        target = self.target(mergeable[0])
        widest = reduce(_common, mergeable, target or mergeable[0])
        if widest != target:
            return widest if self.schemas.count(widest) < 2 else None
        uncastable = {
            name: kind
            for schema in mergeable
            for name, kind in schema.items()
            if kind != widest.get(name, kind)
        }
        candidate = widest | uncastable
        return None if candidate in self.schemas else candidate

    def conformed(self, block: Mapping[str, Values], target: Schema) -> dict[str, Values]:
        """Return the block converted to `target`, except where that would change a value."""
        kept = {
            name: values
            for name, values in block.items()
            if name in target or not self._is_optional(name)
        }
        for name, values in kept.items():
            if isinstance(values, Coded) or values.dtype.kind not in "biufc" or name not in target:
                continue
            wanted = target[name].dtype
            if wanted != TEXT and values.dtype != wanted:
                wider = Kind(_wider(values.dtype.name, wanted), target[name].shape)
                # Narrow a dtype only if the schema is fixed, or the wider one was already tried.
                if self.is_fixed or any(schema.get(name) == wider for schema in self.schemas):
                    cast = exact_cast(np.asarray(values), wanted)
                    kept[name] = values if cast is None else cast
        return kept

    def check_appendable(self, where: str, conformed: Schema, target: Schema) -> None:
        """Raise if an episode could be appended only by widening the store's dtypes.

        Such an episode is valid, so the error is one that `--skip-bad` does not skip.
        """
        if (
            self.appends_to
            and conformed != target
            and _common(conformed, target).keys() == target.keys()
        ):
            raise ReplayError(
                f"{where} {difference(conformed, target)}. Casting would change its values, and "
                "an append cannot widen the store's dtypes",
                remedy=f"Convert {self.appends_to} and these replays together into a new store",
            )

    def _is_optional(self, name: str) -> bool:
        """Return whether a field may be left out.

        Naming the field in `--fields` makes it required, but naming its whole group does not.
        """
        required = (field for field in self.asked_for if field not in self.optional)
        is_in_group = any(is_under(name, group) for group in self.optional)
        return is_in_group and not any(is_under(name, field) for field in required)


def change_notes(original: Schema, conformed: Schema) -> Iterator[Note]:
    """Yield a note for each change that `SchemaMerger.conformed` made to one episode."""
    for name, kind in original.items():
        if name not in conformed:
            text = (
                f"had {short_repr(name)} left out, because other episodes lack it or give it "
                "another shape. To keep it, convert the episodes that have it into a separate "
                "store"
            )
            yield Note.counted(
                "dropped-optional-field", 1, f"episode {text}", f"episodes {text}", warning=True
            )
            continue
        dtype = conformed[name].dtype
        if dtype == kind.dtype:
            continue
        text = (
            f"had {short_repr(name)} cast from {kind.dtype} to {dtype} to match the other "
            "episodes, with no change of value"
        )
        if kind.dtype == "uint8" and image_axes(kind.shape, np.dtype(dtype)):
            text += ". Check that all these images use one scale, such as 0 to 255"
            yield Note.counted(
                "merged-image-dtype", 1, f"episode {text}", f"episodes {text}", warning=True
            )
        else:
            yield Note.counted("merged-dtype", 1, f"episode {text}", f"episodes {text}")


def _common(first: Schema, second: Schema) -> Schema:
    """Return the fields that two schemas share in the same shape, each with the wider dtype."""
    common = {}
    for name in in_order(first.keys() & second.keys()):
        a, b = first[name], second[name]
        if a == b:
            common[name] = a
        elif a.shape == b.shape and TEXT not in (a.dtype, b.dtype):
            common[name] = Kind(_wider(a.dtype, b.dtype), a.shape)
    return common


def _wider(first: str, second: str) -> str:
    """Return the dtype that best holds the values of both dtypes."""
    wider = np.promote_types(first, second)
    # NumPy promotes uint64 and a signed integer to float64, which rounds. Libraries use uint64 for
    # large seeds, which are never negative, so uint64 is the better choice.
    are_integers = {np.dtype(first).kind, np.dtype(second).kind} <= {"i", "u"}
    return "uint64" if are_integers and wider.kind == "f" else wider.name
