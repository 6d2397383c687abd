"""Fields that are computed on request and not stored, and the checking of field names.

Wherever a field can be named, the user may name a stored field, a next observation, or one of
`COMPUTED`, such as `terminated`, `step_index` or `return_to_go`. A next observation is the
following row of a stored observation. On an episode's last step it is the final observation,
which is the one that the environment returned after the last action.

Episodes and samplers check names with this module, and `gather` computes the values with it.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from replaytool.errors import UnknownNameError, did_you_mean
from replaytool.fields import Array, is_observation, is_under, select_fields
from replaytool.layout.manifest import TERMINATED, TRUNCATED
from replaytool.lazy import cached
from replaytool.reader.index import EpisodeIndex
from replaytool.reader.returns import ReturnsToGo
from replaytool.wording import list_some, short_repr

_NEXT = "next_"


class RowContext:
    """Some rows and their episodes, with the intermediate results that computed fields share.

    `episodes` broadcasts against `rows`. `returns` is a function, so that the table of returns is
    only built if a field needs it.
    """

    def __init__(
        self, index: EpisodeIndex, episodes: Array, rows: Array, returns: Callable[[], ReturnsToGo]
    ) -> None:
        self.index = index
        self.episodes = episodes
        self.rows = rows
        self.returns = returns

    @cached
    def steps(self) -> Array:
        """Each row's step number within its episode."""
        steps: Array = self.rows - self.index.starts.take(self.episodes)
        return steps

    @cached
    def is_last(self) -> Array:
        """Whether each row is the last step of its episode."""
        flags: Array = self.rows == self.index.lasts.take(self.episodes)
        return flags

    def ends_as(self, ending: int) -> Array:
        """Return whether each row is the last step of an episode that has this ending."""
        flags: Array = self.is_last & (self.index.endings.take(self.episodes) == ending)
        return flags


class Computed(NamedTuple):
    """How to compute one field. A flag marks an event, so lanes make it false on padding."""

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
    """Return the stored field that `name` reads, or None if it is one of `COMPUTED`.

    A stored field takes precedence over a computed field of the same name.
    """
    if name in index.snapshot.steps:
        return Origin(name, False)
    if name in COMPUTED:
        return None
    return Origin(name.removeprefix(_NEXT), True)


def available_fields(index: EpisodeIndex) -> list[str]:
    """Return every field that can be read: stored ones, next observations, then computed ones."""
    snapshot = index.snapshot
    excluded = {name.partition("/")[0] for name in snapshot.steps}
    if "reward" not in snapshot.steps:
        excluded.add("return_to_go")
    computed = (name for name in COMPUTED if name not in excluded)
    return [*snapshot.steps, *(_NEXT + name for name in snapshot.finals), *computed]


def chosen_fields(index: EpisodeIndex, fields: list[str] | None, masked: bool = False) -> list[str]:
    """Return the fields that a `fields` argument selects. None selects all the stored fields.

    `masked` says that the samples get a "mask" anyway, so that naming it is not an error.
    """
    if fields is None:
        return list(index.snapshot.steps)
    if masked:
        fields = [name for name in fields if name != "mask"]
    return select_available(index, fields, available_fields(index))


def select_available(index: EpisodeIndex, names: list[str], available: list[str]) -> list[str]:
    """Return what `select_fields` does, but say why if a computed field cannot be computed."""
    for name in names:
        if not any(is_under(field, name) for field in available):
            _check_computable(index, name)
    return select_fields(names, available)


def check_single_field(index: EpisodeIndex, name: str) -> None:
    """Raise `UnknownNameError` unless `name` is one field that can be read, and not a group."""
    available = available_fields(index)
    if name in available:
        return
    if members := [short_repr(field) for field in available if is_under(field, name)]:
        raise UnknownNameError(
            f"{name!r} is a group of fields, but only one field can be read here",
            remedy=f"Name one of its fields: {list_some(members)}",
        )
    _check_computable(index, name)
    listing = f"The fields are: {list_some([short_repr(field) for field in available], 20)}."
    advice = did_you_mean(name, available) or listing
    raise UnknownNameError(f"There is no field {short_repr(name)}. {advice}")


def check_has_observation(index: EpisodeIndex, purpose: str) -> None:
    """Raise `UnknownNameError` if the store has no observation. `purpose` is what needs one."""
    stored = index.snapshot.steps
    if not any(map(is_observation, stored)):
        raise UnknownNameError(
            f"{index.snapshot.path}: {purpose} cannot be computed, because the store has no "
            f"'observation' field, only {list_some([short_repr(name) for name in stored])}",
            remedy="If the observation has another name, convert the data again with "
            "--map observation=NAME. Otherwise, do not ask for it",
        )


def _check_computable(index: EpisodeIndex, name: str) -> None:
    """Raise `UnknownNameError` if the unavailable `name` needs a field that the store lacks."""
    if is_under(name, "next_observation"):
        check_has_observation(index, short_repr(name))
    if name != "return_to_go":
        return
    problem = f"{index.snapshot.path}: 'return_to_go' cannot be computed"
    if rewards := [
        short_repr(field) for field in index.snapshot.steps if is_under(field, "reward")
    ]:
        raise UnknownNameError(
            f"{problem}, because the store has no single 'reward' field. Its rewards are separate "
            f"values: {list_some(rewards)}",
            remedy="Compute the return that you want from those, and store it with "
            'replaytool.add_field(path, "return_to_go", function)',
        )
    raise UnknownNameError(
        f"{problem}, because the store has no 'reward' field",
        remedy="If the reward has another name, convert the data again with --map reward=NAME. "
        'Otherwise, add one with replaytool.add_field(path, "reward", function)',
    )


def usable_lengths(index: EpisodeIndex, names: Iterable[str]) -> Array:
    """Return how many steps of each episode have values for all these fields."""
    for name in names:
        found = origin(index, name)
        if found is not None and found.is_next_observation:
            return index.lengths_with_next_observation
    return index.lengths
