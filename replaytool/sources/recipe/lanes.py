"""Separating arrays that have two leading axes into lanes.

Those axes are either `(time, environment, ...)` from a vector environment, or
`(episode, time, ...)` from stacked episodes. A lane is the flat arrays of one environment or
episode.
"""

from collections.abc import Iterator, Mapping

from replaytool.sources.decoders.rows import Rows, length_of
from replaytool.sources.decoders.views import View, problem_of, row_of, within_rows
from replaytool.sources.recipe.roles import FLAGS, Meaning, Role


class LeadingAxes:
    """The first two axes of a file's observations, actions, rewards and flags."""

    def __init__(self, arrays: Mapping[str, Rows], meanings: Mapping[str, Meaning]) -> None:
        self._arrays = arrays
        self._meanings = meanings
        self._observations = self._with_role(Role.OBSERVATION)
        self._actions = list(self._with_role(Role.ACTION).values())
        # A step has just one reward and one of each flag, so these show the leading axes best.
        self._scalars = [
            rows for rows in self._with_role(Role.REWARD, *FLAGS).values() if rows.shape
        ]
        candidates = [*self._actions, *self._scalars, *self._observations.values()]
        self._shape = next((rows.shape[:2] for rows in candidates if rows.shape), ())

    def _with_role(self, *roles: Role) -> dict[str, Rows]:
        """Return the readable arrays that have one of these roles, by field name or else by key.

        A name such as `mask`, which only may mean "not done", is not counted among the flags.
        """
        return {
            meaning.field or key: self._arrays[key]
            for key, meaning in self._meanings.items()
            if meaning.role in roles
            and not problem_of(self._arrays[key])
            and (meaning.is_sure or meaning.role != Role.NOT_DONE or len(roles) == 1)
        }

    def _has_both_axes(self, rows: Rows) -> bool:
        """Return whether an array starts with the two axes, allowing a final-observation row."""
        extra = [size - usual for size, usual in zip(rows.shape, self._shape, strict=False)]
        return extra in ([0, 0], [0, 1], [1, 0])

    @property
    def are_shared(self) -> bool:
        """Whether the observations and actions all start with the same two axes."""
        arrays = [*self._observations.values(), *self._actions]
        return len(self._shape) == 2 and all(map(self._has_both_axes, arrays))

    @property
    def first_is_a_list(self) -> bool:
        """Whether the rows of the observations were the items of a list in the file."""
        arrays = self._observations.values() or self._actions
        return all(isinstance(rows, View) and rows.is_listed for rows in arrays)

    def lanes(self, axis: int) -> Iterator[dict[str, Rows]]:
        """Yield the arrays of each episode or environment, given that `axis` is time.

        An array that has no axis of episodes or environments is included whole in every lane.
        """
        count = self._shape[1 - axis]
        for number in range(count):
            yield {key: self._lane(rows, axis, number, count) for key, rows in self._arrays.items()}

    def _lane(self, rows: Rows, axis: int, number: int, count: int) -> Rows:
        if axis == 1:
            return row_of(rows, number) if length_of(rows) == count else rows
        is_per_environment = rows.shape[1:2] == (count,) and rows.shape[0] >= self._shape[0]
        return within_rows(rows, number) if is_per_environment else rows
