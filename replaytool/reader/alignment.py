"""`Alignment`, which works out how the samples of a mix's sources fit into one batch.

It applies each source's map of names, and gives every key one shape and dtype. With `pad`, those
are the longest vector and the widest dtype of any source. Nothing is copied here: `mixtures` plans
the batches with the result.

Text fields need care. Each store holds text as integer codes into its own list of categories, so
those lists are merged, and each source gets a table that translates its codes.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from replaytool.arguments import plain_text
from replaytool.errors import ArgumentError, ArgumentTypeError, UnknownNameError, did_you_mean
from replaytool.fields import Array, Field, Sample, is_under
from replaytool.images import image_axes
from replaytool.reader.batch_plan import BatchPlan
from replaytool.reader.computed import origin
from replaytool.reader.goals import Goals
from replaytool.reader.samples import Samples
from replaytool.reader.snapshot import Snapshot
from replaytool.schema import RESERVED, TEXT, Kind, difference
from replaytool.wording import counted, list_some, short_repr

SOURCE_INDEX = "source_index"
PRESENT = "present"
_LARGEST_EXACT_INTEGER = 2**53  # in a float64

NameMap: TypeAlias = dict[str, str]  # from a new name to the old name of a field or a group


class Entry(NamedTuple):
    """What one source has for one key of a mixed batch."""

    key: str  # in the source's own samples
    kind: Kind  # of one sample, so the shape includes any axis of time
    field: Field | None  # the stored field that it is read from, or None if it is computed


class Alignment:
    """The keys of a mix's batches, and where each source has their values.

    Attributes:
        entries: For each source, its `Entry` for each key that it has.
        fields: For each source, the stored fields that it reads, by their names in the mix.
        kinds: The dtype and shape of one mixed sample, for each key that any source has.
        categories: The strings of all the sources, for each text field.
        code_tables: For each source, an array from its codes to those of the mix, by key.
        present: For each key "present/<name>", an array with a row for each source.
    """

    def __init__(
        self,
        sources: list[Samples],
        maps: list[NameMap],
        pad: bool,
        goals: Sequence[Goals] | None = None,
    ) -> None:
        self._sources = sources
        self.entries: list[dict[str, Entry]] = []
        self.fields: list[dict[str, Field]] = []
        for number, (source, names) in enumerate(zip(sources, maps, strict=True)):
            entries = _own_entries(source, goals[number] if goals else None)
            fields = {entry.field.name: entry.field for entry in entries if entry.field}
            _check_map(names, entries, source, self._describe(number))
            self.entries.append({_mixed_key(entry, names): entry for entry in entries})
            self.fields.append({renamed(name, names): field for name, field in fields.items()})
        if not pad:
            self._check_equal()
        self.kinds: dict[str, Kind] = {}
        self.present: Sample = {}
        for key in dict.fromkeys(key for entries in self.entries for key in entries):
            self._add(key)
        self._check_added_keys()
        self.categories = _merged_categories(self.fields)
        self.code_tables = [
            {
                key: _code_table(field.categories, self.categories[renamed(field.name, names)])
                for key, (_, _, field) in entries.items()
                if field and field.categories
            }
            for entries, names in zip(self.entries, maps, strict=True)
        ]

    def _describe(self, number: int) -> str:
        return f"{number} of the mix ({self._sources[number]._index.snapshot.path})"

    def _check_equal(self) -> None:
        """Raise unless all the sources have the same keys, shapes and dtypes."""
        schemas = [{key: entry.kind for key, entry in each.items()} for each in self.entries]
        for number, schema in enumerate(schemas):
            if mismatch := difference(schema, schemas[0]):
                raise ArgumentError(
                    f"Source {self._describe(number)} {mismatch}, unlike source "
                    f"{self._describe(0)}",
                    remedy="Make both sources with the same arguments, such as fields and seq_len. "
                    "If the stores themselves differ, pass maps= to rename fields and pad=True to "
                    "fill in what a source lacks, or convert one again with --map, --resize or "
                    "--dtype",
                )

    def _add(self, key: str) -> None:
        """Choose one key's shape and dtype, and record which sources have which of its values."""
        found = {number: each[key] for number, each in enumerate(self.entries) if key in each}
        widest = max(found, key=lambda number: found[number].kind.shape)
        for number, entry in found.items():
            if remedy := _obstacle(entry, found[widest]):
                raise ArgumentError(
                    f"Source {self._describe(number)} has {key!r} as {entry.kind}, but source "
                    f"{self._describe(widest)} has it as {found[widest].kind}",
                    remedy=remedy,
                )
        shape = found[widest].kind.shape
        self.kinds[key] = Kind(self._common_dtype(key, found), shape)
        if is_under(key, "mask"):
            self._check_mask(key, found)
        elif any(entry.kind.shape != shape for entry in found.values()):
            widths = [each[key].kind.shape[-1] if key in each else 0 for each in self.entries]
            elements = np.arange(shape[-1], dtype=np.int64)
            self.present[f"{PRESENT}/{key}"] = np.greater.outer(widths, elements)
        elif len(found) < len(self.entries):
            self.present[f"{PRESENT}/{key}"] = np.array([key in each for each in self.entries])

    def _common_dtype(self, key: str, found: Mapping[int, Entry]) -> str:
        """Return a dtype that holds every source's values exactly, or raise if there is none."""
        dtypes = {entry.kind.dtype for entry in found.values()}
        if len(dtypes) == 1:
            return dtypes.pop()
        common = np.result_type(*sorted(dtypes))
        for number, (_, kind, field) in found.items():
            # NumPy's promotion is exact, except that it takes 64-bit integers to float64.
            if field and kind.dtype.endswith("int64") and common.kind in "fc":
                extreme = _extreme(self._sources[number]._index.snapshot, field.name)
                if abs(extreme) >= _LARGEST_EXACT_INTEGER:
                    raise ArgumentError(
                        f"Source {self._describe(number)} has {key!r} as {kind.dtype}, with values "
                        f"as large as {extreme}. The other sources need {common}, which would "
                        "round such values",
                        remedy="Leave the field out with fields=, give it another name with maps=, "
                        "or convert the stores again with one --dtype",
                    )
        return common.name

    def _check_mask(self, key: str, found: Collection[int]) -> None:
        """Raise if a source has no such mask for real steps, which zeros would mark as padding."""
        group = key.removeprefix("mask/")
        for number, entries in enumerate(self.entries):
            has_steps = key == "mask" or any(is_under(name, group) for name in entries)
            if has_steps and number not in found:
                raise ArgumentError(
                    f"Source {self._describe(number)} has no {key!r}, unlike source "
                    f"{self._describe(min(found))}",
                    remedy="Give all the sequences a pad argument, or none of them, and list the "
                    "same fields in their offsets",
                )

    def _check_added_keys(self) -> None:
        """Raise if a source already has one of the keys that a mix adds."""
        for number, entries in enumerate(self.entries):
            for key in entries.keys() & {SOURCE_INDEX, *self.present}:
                raise ArgumentError(
                    f"Source {self._describe(number)} has a field {key!r}, but mix adds a key of "
                    "that name to every batch",
                    remedy="Give it another name with maps=, or leave it out with fields=",
                )


def checked_maps(maps: Iterable[Mapping[str, str]] | None, num_sources: int) -> list[NameMap]:
    """Check the `maps` argument of `mix`, and return it as a plain dict for each source."""
    if maps is None:
        return [{} for _ in range(num_sources)]
    listed = list(maps) if isinstance(maps, Iterable) else [maps]
    if not all(
        isinstance(names, Mapping)
        and all(isinstance(name, str) for pair in names.items() for name in pair)
        for names in listed
    ):
        raise ArgumentTypeError(
            f"maps must be a list of dicts from new names to old ones, not {short_repr(maps)}",
            remedy='Pass something like maps=[{}, {"observation/top": "observation/cam"}]',
        )
    if len(listed) != num_sources:
        raise ArgumentError(
            f"mix was given {counted(len(listed), 'map')} for {counted(num_sources, 'source')}",
            remedy="Pass one dict for each source, with {} for a source that keeps its names",
        )
    return [{plain_text(new): plain_text(old) for new, old in names.items()} for names in listed]


def renamed(name: str, names: NameMap) -> str:
    """Return a field's new name. An old name may be a group, and the longest that matches wins."""
    matches = [(len(old), new) for new, old in names.items() if is_under(name, old)]
    length, new = max(matches, default=(0, ""))
    return new + name[length:]


def _own_entries(source: Samples, goals: Goals | None) -> list[Entry]:
    """Return an entry for each key of a source's samples, by reading the first sample."""
    index = source._index
    first = np.zeros(1, np.int64)
    episodes, rows = source._starts.locate(first)
    parts = source._parts(episodes, rows)
    if goals:
        parts |= goals.parts(episodes, rows, first)
    entries = []
    for key, values in BatchPlan(parts, 1).load().items():
        found = origin(index, (goals and goals.observation_of(key)) or key)
        field = index.snapshot.fields.get(found.field) if found else None
        dtype = TEXT if field and field.categories is not None else values.dtype.name
        entries.append(Entry(key, Kind(dtype, values.shape[1:]), field))
    return entries


def _mixed_key(entry: Entry, names: NameMap) -> str:
    """Return an entry's key in the mix. Next observations, goals and masks follow their field."""
    key, _, field = entry
    if field is None:
        if not key.startswith("mask/"):
            return key
        prefix = "mask/next_" if is_under(key, "mask/next_observation") else "mask/"
        return prefix + renamed(key.removeprefix(prefix), names)
    if key == field.name:
        return renamed(key, names)
    group = key.removesuffix(field.name.removeprefix("observation"))
    return group + renamed(field.name, names).removeprefix("observation")


def _check_map(names: NameMap, entries: list[Entry], source: Samples, where: str) -> None:
    """Raise unless a map renames fields that the source reads, and changes nothing but names."""
    stored = list(dict.fromkeys(entry.field.name for entry in entries if entry.field))
    for new, old in names.items():
        if not any(is_under(name, old) for name in stored):
            if any(is_under(name, old) for name in source._index.snapshot.fields):
                raise UnknownNameError(
                    f"The map of source {where} renames {old!r}, which its samples do not include",
                    remedy="Add it to that source's fields=, or remove it from the map",
                )
            listing = list_some([short_repr(name) for name in stored], 20) or "none"
            raise UnknownNameError(
                f"Source {where} reads no stored field {short_repr(old)} for its map to rename",
                remedy=f"{did_you_mean(old, stored)} Write a map as {{new name: old name}}. The "
                f"stored fields that this source reads are: {listing}",
            )
        if "" in new.split("/") or new.partition("/")[0] in RESERVED:
            raise ArgumentError(
                f"The map of source {where} gives a field the name {short_repr(new)}, which has an "
                "empty part or belongs to a field that the reader computes",
                remedy="Choose another name",
            )
        if list(names.values()).count(old) > 1:
            raise ArgumentError(
                f"The map of source {where} gives {short_repr(old)} more than one new name",
                remedy="Keep one of them",
            )
    # The sampler has worked with the old names, so it is too late to change what it derives from.
    options = source._options()
    has_copies = any(field and key != field.name for key, _, field in entries)  # next, or a goal
    has_returns = any(key == "return_to_go" and field is None for key, _, field in entries)
    derives = {
        "observation": has_copies or options.get("stack", 1) > 1,
        "reward": has_returns or options.get("n_step", 1) > 1,
    }
    for name in stored:
        new = renamed(name, names)
        for group, is_used in derives.items():
            if is_used and is_under(name, group) != is_under(new, group):
                raise ArgumentError(
                    f"The map of source {where} renames {name!r} to {new!r}, but the samples have "
                    f"values that are computed from the store's own {group!r}",
                    remedy=f"Convert the store again with --map {new}={name}",
                )
    for key, count in Counter(_mixed_key(entry, names) for entry in entries).items():
        if count > 1:
            raise ArgumentError(
                f"The map of source {where} gives {count} fields the name {key!r}",
                remedy="Choose another name, or rename the other field too",
            )


def _obstacle(entry: Entry, widest: Entry) -> str:
    """Return the remedy if padding cannot put these two entries in one array, or otherwise ""."""
    if entry.kind == widest.kind:
        return ""
    keep_apart = "give the fields different names with maps="
    fields = [each.field for each in (entry, widest) if each.field]
    if (entry.kind.dtype == TEXT) != (widest.kind.dtype == TEXT):
        return f"Text and numbers cannot share an array, so {keep_apart}"
    time_axes = [
        kind.shape[: len(kind.shape) - len(field.shape)] if field else kind.shape
        for _, kind, field in (entry, widest)
    ]
    if time_axes[0] != time_axes[1]:
        return "Make both sources with the same seq_len, offsets and stack"
    if any(image_axes(field.shape, field.dtype) for field in fields):
        return (
            "Images must have one size and dtype. Convert one store again with --resize or "
            f"--dtype, or {keep_apart}"
        )
    if entry.kind.shape != widest.kind.shape and [len(each.shape) for each in fields] != [1, 1]:
        return f"Only vectors can be padded, so {keep_apart}"
    return ""


def _extreme(snapshot: Snapshot, name: str) -> float:
    """Return a field's value that is furthest from 0, in any step or final observation."""
    stored = snapshot.manifest.fields[name]
    limits = [stored.min or 0, stored.max or 0]
    if name in snapshot.finals:
        finals = snapshot.finals[name].read(0, snapshot.manifest.num_episodes)
        limits += finals.min().item(), finals.max().item()
    return max(limits, key=abs)


def _merged_categories(by_source: list[dict[str, Field]]) -> dict[str, list[str]]:
    """Return the strings of each text field, in the order in which the sources first have them."""
    merged: dict[str, dict[str, None]] = {}
    for fields in by_source:
        for name, field in fields.items():
            if field.categories:
                merged.setdefault(name, {}).update(dict.fromkeys(field.categories))
    return {name: list(words) for name, words in merged.items()}


def _code_table(categories: list[str], merged: list[str]) -> Array:
    """Return an array that maps a source's text codes to those of the mixture."""
    codes = {word: code for code, word in enumerate(merged)}
    return np.array([codes[word] for word in categories], np.int64)
