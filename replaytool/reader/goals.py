"""Goal sampling for goal-conditioned learning, as in hindsight experience replay.

A goal is an observation that is added to a transition: that of the same step, of a later step of
the same episode, or of any step. The public `Goal` says how often each kind is chosen. `Goals`
does the choosing for `Transitions.batches(goals=...)`.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import astuple, dataclass
from typing import Any, Protocol, TypeAlias

import numpy as np

from replaytool.arguments import fraction, plain_text
from replaytool.errors import ArgumentError, ArgumentTypeError
from replaytool.fields import Array, is_under
from replaytool.reader.batch_plan import Parts
from replaytool.reader.index import EpisodeIndex
from replaytool.reader.order import SCALE, random_below, random_draws
from replaytool.reader.search import Ranges
from replaytool.reader.windows import Starts
from replaytool.wording import short_repr

# A function from episodes and rows to the observations there.
ObservationReader: TypeAlias = Callable[[Array, Array], Parts]
STEPS_TO = "steps_to"


@dataclass(frozen=True)
class Goal:
    """A rule for choosing each transition's goal, for `Transitions.batches(goals=...)`.

    A goal is the observation of some step. `current`, `future` and `random` are the probabilities
    of three ways to choose that step, and must add up to 1. For example:

        goals = {"goal": Goal(current=0.2, future=0.5, random=0.3, discount=0.99)}
        for batch in store.transitions().batches(256, goals=goals):
            batch["goal"], batch["steps_to/goal"]

    Attributes:
        current: The probability that the goal is the transition's own observation.
        future: The probability that it comes from a later step of the same episode. It is never
            past the episode's last step, so that step is its own future goal. None means whatever
            probability the other two leave.
        random: The probability that it comes from any step of the store or subset.
        discount: How far ahead a future goal is. With None, all later steps are equally likely.
            With a number below 1, the distance is geometric, with the mean `1 / (1 - discount)`
            before it is cut short at the episode's last step.

    Raises:
        ReplayError: If a value is not from 0 to 1, if the probabilities do not add up to 1, or if
            `discount` is 1.
    """

    current: float = 0.0
    future: float | None = None
    random: float = 0.0
    discount: float | None = None

    def __post_init__(self) -> None:
        checked = {name: fraction(name, getattr(self, name)) for name in ("current", "random")}
        if self.future is None:
            checked["future"] = max(0.0, 1 - sum(checked.values()))
        else:
            checked["future"] = fraction("future", self.future)
        total = sum(checked.values())
        if not math.isclose(total, 1, abs_tol=1e-6):
            raise ArgumentError(
                f"A Goal's probabilities current, future and random add up to {total:g}",
                remedy="Choose values that add up to 1",
            )
        if self.discount is not None:
            checked["discount"] = fraction("discount", self.discount)
            if self.discount == 1:
                raise ArgumentError(
                    "A Goal cannot have discount=1, which would put goals infinitely far ahead",
                    remedy="Use a discount below 1, or None to make all later steps equally likely",
                )
        vars(self).update(checked)  # the dataclass is frozen, so assignment would fail


class GoalSource(Protocol):
    """The part of `Transitions` that `Goals` needs. `_names` are the keys of its samples."""

    _index: EpisodeIndex
    _names: list[str]

    def _observation_reader(self) -> ObservationReader: ...


class Goals:
    """A sampler of goals for transitions, with one `Goal` for each name that a batch gains."""

    def __init__(self, samples: GoalSource, goals: Mapping[str, Goal]) -> None:
        check_goals(goals, samples._names)
        index = samples._index
        self._samples = samples
        self._goals = {plain_text(name): goal for name, goal in goals.items()}
        self._index = index
        self._all_steps = Starts(index, index.lengths)
        # Each goal has a reader of its own, because a reader pools memory for only a few arrays.
        self._readers = {name: samples._observation_reader() for name in goals}
        longest = int(index.lengths.max())
        self._delays = {
            name: geometric_delays(goal.discount, longest)
            for name, goal in goals.items()
            if goal.discount is not None
        }

    def __reduce__(self) -> tuple[Any, ...]:
        return Goals, (self._samples, self._goals)

    @property
    def has_random(self) -> bool:
        """Whether a goal may come from anywhere in the store."""
        return any(goal.random for goal in self._goals.values())

    def to_json(self) -> dict[str, Any]:
        """Return the settings as JSON values, for a `state_dict`."""
        return {name: list(astuple(goal)) for name, goal in self._goals.items()}

    def observation_of(self, key: str) -> str | None:
        """Return the observation that a goal's key holds, or None if the key is not a goal."""
        names = (name for name in self._goals if is_under(key, name))
        return next(("observation" + key.removeprefix(name) for name in names), None)

    def parts(self, episodes: Array, rows: Array, positions: Array, *key: object) -> Parts:
        """Return the goal fields for the transitions at these rows.

        The choices depend on `key` and on the transitions' `positions` in their epoch.
        """
        parts: Parts = {}
        steps_left = self._index.lasts.take(episodes) - rows
        for name, goal in self._goals.items():
            steps = steps_to_goals(goal, self._delays.get(name), steps_left, positions, *key, name)
            goal_episodes = episodes.copy()
            goal_rows = rows + steps
            anywhere = np.flatnonzero(steps < 0)
            numbers = random_below(self._all_steps.count, positions[anywhere], *key, name, "random")
            goal_episodes[anywhere], goal_rows[anywhere] = self._all_steps.locate(numbers)
            for field, part in self._readers[name](goal_episodes, goal_rows).items():
                parts[name + field.removeprefix("observation")] = part
            parts[f"{STEPS_TO}/{name}"] = steps
        return parts


def steps_to_goals(
    goal: Goal, delays: Ranges | None, steps_left: Array, positions: Array, *key: object
) -> Array:
    """Return how many steps ahead each transition's goal is, or -1 if it may be any step.

    `steps_left` counts the later steps of each episode, and `delays` is from `geometric_delays` if
    the goal has a discount. The choices depend only on `key` and the `positions`.
    """
    # Give every transition a future goal, then replace those that drew another kind.
    steps: Array
    if delays:
        steps = delays.find(random_draws(positions, *key, "future"))
    else:
        steps = random_below(steps_left, positions, *key, "future")
    steps = np.asarray(np.minimum(steps + 1, steps_left))
    kinds = random_draws(positions, *key, "kind")
    steps[kinds < round(goal.current * SCALE)] = 0
    steps[kinds >= round((1 - goal.random) * SCALE)] = -1
    return steps


def check_goals(goals: Mapping[str, Goal], batch_keys: list[str]) -> None:
    """Raise unless `goals` maps names that a batch does not use yet to `Goal` objects."""
    is_valid = isinstance(goals, Mapping) and all(
        isinstance(name, str) and name and isinstance(goal, Goal) for name, goal in goals.items()
    )
    if not is_valid:
        raise ArgumentTypeError(
            f"goals must be a dict from names to Goal objects, not {short_repr(goals)}",
            remedy='Pass something like goals={"goal": Goal()}',
        )
    for name in goals:
        other_goals = [other for other in goals if other != name]
        for key in [*batch_keys, STEPS_TO, *other_goals]:
            if is_under(key, name) or is_under(name, key):
                raise ArgumentError(
                    f"The goal name {name!r} clashes with the key {key!r} of a batch",
                    remedy="Give that goal another name in goals",
                )


def geometric_delays(discount: float, longest: int) -> Ranges:
    """Return a table from random draws to how many steps after the next one a future goal is.

    A formula would need logarithms, whose rounding differs between machines.
    """
    reach = 2 + int(40 / (1 - discount))  # a longer delay has a probability below 1 / SCALE
    longer = np.cumprod(np.full(min(longest, reach), discount))
    return Ranges(np.r_[((1 - longer) * SCALE).astype(np.int64), SCALE])
