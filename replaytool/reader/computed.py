"""The fields that a sample can have besides the stored ones."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from replaytool.fields import Array, select_fields
from replaytool.layout.manifest import TERMINATED, TRUNCATED
from replaytool.lazy import cached
from replaytool.reader.index import EpisodeIndex
from replaytool.reader.returns import ReturnsToGo

_NEXT = "next_"


class RowContext:
    """Where some rows lie in their episodes. `episodes` broadcasts against `rows`."""

    def __init__(
        self, index: EpisodeIndex, episodes: Array, rows: Array, returns: Callable[[], ReturnsToGo]
    ) -> None:
        self.index, self.episodes, self.rows, self.returns = index, episodes, rows, returns

    @cached
    def steps(self) -> Array:
        steps: Array = self.rows - self.index.starts.take(self.episodes)
        return steps

    @cached
    def is_last(self) -> Array:
        flags: Array = self.rows == self.index.lasts.take(self.episodes)
        return flags

    def ends_as(self, ending: int) -> Array:
        flags: Array = self.is_last & (self.index.endings.take(self.episodes) == ending)
        return flags


class Computed(NamedTuple):
    """A flag marks an event, so it is false on rows that only fill a batch."""

    values: Callable[[RowContext], Array]
    is_flag: bool = False


COMPUTED = {
    "terminated": Computed(lambda at: at.ends_as(TERMINATED), is_flag=True),
    "truncated": Computed(lambda at: at.ends_as(TRUNCATED), is_flag=True),
    "is_first": Computed(lambda at: at.steps == 0, is_flag=True),
    "is_last": Computed(lambda at: at.is_last, is_flag=True),
    "episode_index": Computed(lambda at: np.broadcast_to(at.episodes, at.rows.shape)),
    "step_index": Computed(lambda at: at.steps),
    "row_index": Computed(lambda at: at.rows + at.index.shifts.take(at.episodes)),
    "return_to_go": Computed(lambda at: at.returns()(at.rows, at.index.lasts.take(at.episodes))),
}


class Origin(NamedTuple):
    """The stored field that a name reads, and whether it reads the following row."""

    field: str
    is_next_observation: bool


def origin(index: EpisodeIndex, name: str) -> Origin | None:
    """None for a computed field. A stored field wins over any other of its name."""
    if name in index.snapshot.steps:
        return Origin(name, False)
    return None if name in COMPUTED else Origin(name.removeprefix(_NEXT), True)


def available_fields(index: EpisodeIndex) -> list[str]:
    snapshot = index.snapshot
    groups = {name.partition("/")[0] for name in snapshot.steps}
    groups |= set() if "reward" in snapshot.steps else {"return_to_go"}
    computed = (name for name in COMPUTED if name not in groups)
    return [*snapshot.steps, *(_NEXT + name for name in snapshot.finals), *computed]


def chosen_fields(index: EpisodeIndex, fields: list[str] | None, masked: bool = False) -> list[str]:
    """`masked` says that samples get a mask anyway, so that naming it is harmless."""
    if fields is None:
        return list(index.snapshot.steps)
    if masked:
        fields = [name for name in fields if name != "mask"]
    return select_fields(fields, available_fields(index))


def usable_lengths(index: EpisodeIndex, names: Iterable[str]) -> Array:
    """How many steps of each episode can give these fields."""
    if any((found := origin(index, name)) and found.is_next_observation for name in names):
        return index.lengths_with_next_observation
    return index.lengths
