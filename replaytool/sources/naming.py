"""Giving each of a replay's arrays a field of its own, and saying what was not kept."""

import itertools
import math
from collections.abc import Container, Iterable, Iterator, Mapping
from functools import lru_cache

import numpy as np

from replaytool.fields import Array
from replaytool.sources.base import Note
from replaytool.sources.decoders.rows import Rows, squeezed
from replaytool.wording import list_some

MAX_METADATA_VALUES = 256


def field_for(key: str, heads: Mapping[str, str]) -> str:
    """The key with its first part renamed by `heads`, or else put under `info`."""
    head, slash, rest = key.partition("/")
    return heads.get(head, f"info/{head}") + slash + rest


def as_columns(
    arrays: Mapping[str, Rows], wanted: Mapping[str, str]
) -> tuple[dict[str, Rows], tuple[Note, ...]]:
    """The wanted arrays under their `distinct` fields. A reward of shape (N, 1) becomes (N,)."""
    names, renamed = distinct(wanted)
    columns = {name: arrays[key] for key, name in names.items()}
    if "reward" in columns:
        columns["reward"] = squeezed(columns["reward"])
    return columns, renamed


def distinct(wanted: Mapping[str, str]) -> tuple[Mapping[str, str], tuple[Note, ...]]:
    """The field of each key: the one it wants, or one under `info` if an earlier key has that."""
    return _distinct(tuple(wanted.items()))


@lru_cache(maxsize=8)  # formats ask for each episode
def _distinct(wanted: tuple[tuple[str, str], ...]) -> tuple[dict[str, str], tuple[Note, ...]]:
    names: dict[str, str] = {}
    fields, groups, notes = set[str](), set[str](), []

    def is_free(name: str) -> bool:
        # A field cannot hold others, as `action` beside `action/gripper` would need.
        return name not in fields and name not in groups and fields.isdisjoint(_parents(name))

    # A key that is to be under `info` as it is spelled has nowhere else to go.
    for key, name in sorted(wanted, key=lambda pair: pair[1] != f"info/{pair[0]}"):
        flat = key.replace("/", ".")
        others = (
            f"{group}/{flat}{'_' * n}" for n in itertools.count() for group in ("info", "other")
        )
        names[key] = next(filter(is_free, itertools.chain([name], others)))
        fields.add(names[key])
        groups.update(_parents(names[key]))
        if names[key] != name:
            notes.append(Note(f"{key!r} is stored as {names[key]!r}, since {name!r} is taken"))
    return {key: names[key] for key, _ in wanted}, tuple(notes)


def _parents(name: str) -> Iterator[str]:
    return itertools.accumulate(name.split("/")[:-1], lambda parent, part: f"{parent}/{part}")


def left_out(keys: Iterable[str], why: str, warning: bool = False) -> Iterator[Note]:
    if names := sorted(map(repr, keys)):
        yield Note(f"Left out {list_some(names, 12)}: {why}", warning=warning)


def as_metadata(
    arrays: Mapping[str, Rows], taken: Container[str] = ()
) -> tuple[dict[str, Array], list[Note]]:
    """Of arrays that have no row for each step, the small ones, and what became of each."""
    small = {
        key: np.asarray(rows)
        for key, rows in arrays.items()
        if rows.dtype.kind in "biuf"
        and math.prod(rows.shape) <= MAX_METADATA_VALUES
        and key not in taken
    }
    kept = Note(f"Kept as metadata, since they are not per step: {list_some(sorted(small), 12)}")
    return small, [*[kept] * bool(small), *left_out(arrays.keys() - small.keys(), "not per step")]
