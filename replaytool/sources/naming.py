"""Choosing a field name for each array of a replay, and reporting the arrays that were not kept.

A *key* is an array's name in the source file, such as "obs/image". A *field* is its name in the
store, such as "observation/image". Formats use these functions so that two keys never get the same
field, and so that the summary describes renamed and dropped arrays in one way.
"""

import itertools
import math
from collections.abc import Container, Iterable, Iterator, Mapping
from functools import lru_cache

import numpy as np

from replaytool.fields import Array
from replaytool.sources.base import Note
from replaytool.sources.decoders.rows import Rows, squeezed
from replaytool.wording import list_some, short_repr

MAX_METADATA_VALUES = 256
_MAX_METADATA_BYTES = 4 << 20  # only texts of a fixed width can reach this
_MAX_LISTED_KEYS = 12
_MAX_RENAMING_NOTES = 4


def field_for(key: str, heads: Mapping[str, str]) -> str:
    """Return the field for a key, by looking up the key's first part in `heads`.

    A key whose first part is not in `heads` goes under `info`.
    """
    head, slash, rest = key.partition("/")
    return heads.get(head, f"info/{head}") + slash + rest


def as_columns(
    arrays: Mapping[str, Rows], wanted: Mapping[str, str]
) -> tuple[dict[str, Rows], tuple[Note, ...]]:
    """Return the arrays by field, with notes on any that `distinct` had to rename.

    `wanted` gives the preferred field of each key to keep. A reward of shape (N, 1) becomes (N,).
    """
    names, renamed = distinct(wanted)
    columns = {name: arrays[key] for key, name in names.items()}
    if "reward" in columns:
        columns["reward"] = squeezed(columns["reward"])
    return columns, renamed


def distinct(wanted: Mapping[str, str]) -> tuple[Mapping[str, str], tuple[Note, ...]]:
    """Return a unique field for each key, with notes on any that missed their preferred field.

    `wanted` gives each key's preferred field. If an earlier key has taken that, the key goes under
    `info`, or failing that under `other`.
    """
    return _distinct(tuple(wanted.items()))


@lru_cache(maxsize=8)  # formats ask again for every episode
def _distinct(wanted: tuple[tuple[str, str], ...]) -> tuple[dict[str, str], tuple[Note, ...]]:
    names: dict[str, str] = {}
    fields: set[str] = set()
    groups: set[str] = set()
    notes = []

    def is_free(name: str) -> bool:
        # A name cannot be both a field and a group, as `action` beside `action/gripper` would be.
        return name not in fields and name not in groups and fields.isdisjoint(_parents(name))

    # Keys that already prefer `info/<key>` choose first, so that no renamed key takes their field.
    for key, preferred in sorted(wanted, key=lambda pair: pair[1] != f"info/{pair[0]}"):
        name = preferred if is_free(preferred) else next(filter(is_free, _fallback_names(key)))
        names[key] = name
        fields.add(name)
        groups.update(_parents(name))
        if name != preferred:
            text = (
                f"{short_repr(key)} is stored as {short_repr(name)}, "
                f"because the field name {short_repr(preferred)} is taken"
            )
            notes.append(Note(text, code="field-name-taken"))
    if len(notes) > _MAX_RENAMING_NOTES + 1:
        text = (
            f"{len(notes) - _MAX_RENAMING_NOTES:,} more arrays are stored under info/ or other/, "
            "because their field names are taken. `replaytool stats` lists the store's fields"
        )
        notes[_MAX_RENAMING_NOTES:] = [Note(text, code="field-name-taken")]
    return {key: names[key] for key, _ in wanted}, tuple(notes)


def _fallback_names(key: str) -> Iterator[str]:
    """Yield an endless series of fields to try for a key whose preferred field is taken."""
    name = key.replace("/", ".")
    while True:
        yield f"info/{name}"
        yield f"other/{name}"
        name += "_"


def _parents(name: str) -> Iterator[str]:
    """Return the groups that contain a field: "a" and "a/b" for "a/b/c"."""
    return itertools.accumulate(name.split("/")[:-1], lambda parent, part: f"{parent}/{part}")


def left_out(keys: Iterable[str], why: str, warning: bool = False) -> Iterator[Note]:
    """Yield a note that names the keys that were not kept and says why, if there are any."""
    if names := sorted(map(short_repr, keys)):
        text = f"Left out {list_some(names, _MAX_LISTED_KEYS)}: {why}"
        yield Note(text, warning=warning, code="left-out")


def attributes_left_out(keys: Iterable[str]) -> Iterator[Note]:
    """Yield a note that names the attributes that a format does not read, if there are any."""
    return left_out(keys, "these attributes are not read. Keep the source if you need them")


def small_arrays(arrays: Mapping[str, Rows], taken: Container[str] = ()) -> dict[str, Array]:
    """Return the arrays of a few numbers or texts, except for those whose keys are `taken`."""
    small = {
        key: np.asarray(rows)
        for key, rows in arrays.items()
        if math.prod(rows.shape) <= MAX_METADATA_VALUES
        and math.prod(rows.shape) * rows.dtype.itemsize <= _MAX_METADATA_BYTES
        and key not in taken
    }
    return {
        key: values
        for key, values in small.items()
        if values.dtype.kind in "biuf" or all(map(_is_text, values.flat))
    }


def _is_text(value: object) -> bool:
    """Return whether a value is a string, or bytes that metadata can hold unchanged as one."""
    if isinstance(value, bytes):
        return value.decode(errors="replace").encode() == value
    return isinstance(value, str)


def as_metadata(
    arrays: Mapping[str, Rows], taken: Container[str] = ()
) -> tuple[dict[str, Array], list[Note]]:
    """Return the arrays that can be kept as episode metadata, and notes on what was kept and lost.

    `arrays` are those that do not have one row for each step. An array is kept if it has at most
    `MAX_METADATA_VALUES` numbers or texts, and its key is not already in `taken`.
    """
    small = small_arrays(arrays, taken)
    notes = []
    if small:
        names = list_some([short_repr(key) for key in sorted(small)], _MAX_LISTED_KEYS)
        text = f"Arrays without a row for each step were kept as episode metadata: {names}"
        notes.append(Note(text, code="kept-as-metadata", detail=True))
    why = "an array without a row for each step is kept only if it fits in the episode's metadata"
    notes += left_out(arrays.keys() - small.keys(), why)
    return small, notes
