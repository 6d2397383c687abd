"""The roles that an array can have in an episode, such as observation, reward or done flag."""

from collections.abc import Mapping
from enum import Enum
from typing import NamedTuple


class Role(Enum):
    """What an array is for. The values are the words that messages use."""

    OBSERVATION = "observation"
    NEXT = "next observation"
    FINAL = "final observation"  # one row for each episode
    ACTION = "action"
    REWARD = "reward"
    INFO = "info"  # anything else that is stored for each step

    # Flags on an episode's last or first step, and their inverses, such as `masks`.
    DONE = "done"
    TERMINATED = "terminated"
    TRUNCATED = "truncated"
    LAST = "last"
    NOT_DONE = "not done"
    NOT_TERMINATED = "not terminated"
    FIRST = "first"
    NOT_FIRST = "not first"

    # The other ways to mark episodes, which `indexes` explains.
    IDS = "ids"
    COUNTER = "counter"
    PROGRESS = "progress"
    MARKS = "marks"
    STARTS = "starts"
    STOPS = "stops"
    LENGTHS = "lengths"

    # A name can suggest these, but a recipe's fields and boundaries never have them.
    VIEW = "view"  # `state` or `image`: an observation, unless a better name is present
    PREVIOUS = "previous observation"
    POSITION = "position"  # this and the next two describe a ring buffer
    SIZE = "size"
    FULL = "full"


STEP_ROLES = (Role.OBSERVATION, Role.VIEW, Role.NEXT, Role.ACTION, Role.REWARD)
END_FLAGS = (Role.DONE, Role.TERMINATED, Role.TRUNCATED)
FLAGS = (*END_FLAGS, Role.NOT_DONE, Role.NOT_TERMINATED, Role.LAST, Role.FIRST, Role.NOT_FIRST)
INDEXES = (Role.STOPS, Role.STARTS, Role.LENGTHS, Role.IDS, Role.MARKS, Role.COUNTER, Role.PROGRESS)
RING = (Role.POSITION, Role.SIZE, Role.FULL)
# The inverse of each kind of flag that may be stored inverted, and the other way round.
INVERTED = {
    Role.DONE: Role.NOT_DONE,
    Role.TERMINATED: Role.NOT_TERMINATED,
    Role.FIRST: Role.NOT_FIRST,
}
UPRIGHT = {inverse: role for role, inverse in INVERTED.items()}


class Meaning(NamedTuple):
    """An array's role and, if the array is to be stored, the name of its field.

    `is_sure` is false while only a name suggests the role, and the data has yet to confirm it.
    """

    role: Role
    field: str = ""
    is_sure: bool = True

    def with_subpath(self, subpath: str) -> "Meaning":
        """Return this meaning for a member of a group, such as the `/rgb` of `obs/rgb`."""
        return self._replace(field=self.field + subpath) if self.field else self


def keys_with_role(meanings: Mapping[str, Meaning], *roles: Role) -> list[str]:
    """Return the keys of the arrays that have any of these roles."""
    return [key for key, meaning in meanings.items() if meaning.role in roles]
