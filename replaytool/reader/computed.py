"""The fields that a sample can have besides the stored ones."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from replaytool.fields import Array, expand
from replaytool.layout.manifest import TERMINATED, TRUNCATED
from replaytool.reader.index import EpisodeIndex

_NEXT = "next_"


class Place(NamedTuple):
    """Where some rows lie in their episodes. `episodes` broadcasts against the others."""

    selection: EpisodeIndex
    episodes: Array
    steps: Array
    is_last: Array

    def ends_as(self, ending: int) -> Array:
        flags: Array = self.is_last & (self.selection.endings[self.episodes] == ending)
        return flags


class Computed(NamedTuple):
    """A flag marks an event, so it is false on rows that only fill a batch."""

    values: Callable[[Place], Array]
    is_flag: bool = False


COMPUTED = {
    "terminated": Computed(lambda at: at.ends_as(TERMINATED), is_flag=True),
    "truncated": Computed(lambda at: at.ends_as(TRUNCATED), is_flag=True),
    "is_first": Computed(lambda at: at.steps == 0, is_flag=True),
    "is_last": Computed(lambda at: at.is_last, is_flag=True),
    "episode_index": Computed(lambda at: np.broadcast_to(at.episodes, at.steps.shape).copy()),
    "step_index": Computed(lambda at: at.steps),
}


class Origin(NamedTuple):
    """The stored field that a name reads, and whether it reads the following row."""

    field: str
    is_successor: bool


def origin(index: EpisodeIndex, name: str) -> Origin | None:
    """None for a computed field. A stored field wins over any other of its name."""
    if name in index.snapshot.steps:
        return Origin(name, False)
    return None if name in COMPUTED else Origin(name.removeprefix(_NEXT), True)


def available_fields(index: EpisodeIndex) -> list[str]:
    snapshot = index.snapshot
    return [*snapshot.steps, *(_NEXT + name for name in snapshot.finals), *COMPUTED]


def chosen_fields(index: EpisodeIndex, fields: list[str] | None, masked: bool = False) -> list[str]:
    """`masked` says that samples get a mask anyway, so that naming it is harmless."""
    if fields is None:
        return list(index.snapshot.steps)
    if masked:
        fields = [name for name in fields if name != "mask"]
    return expand(fields, available_fields(index))


def usable_lengths(index: EpisodeIndex, names: Iterable[str]) -> Array:
    """How many steps of each episode can give these fields."""
    if any((found := origin(index, name)) and found.is_successor for name in names):
        return index.lengths_with_successor
    return index.lengths
