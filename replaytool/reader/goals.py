"""Goals for goal-conditioned learning: observations of this step, a later one, or any."""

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
from replaytool.reader.order import SCALE, below, draws
from replaytool.reader.search import Ranges
from replaytool.reader.windows import Starts

Observer: TypeAlias = Callable[[Array, Array], Parts]  # the observations of episodes at rows
STEPS_TO = "steps_to"


@dataclass(frozen=True)
class Goal:
    """How often a goal is the step's own observation, a later one of its episode, or any.

    `future` is by default the rest. A later step is geometric with `discount`, and uniform without.
    """

    current: float = 0.0
    future: float | None = None
    random: float = 0.0
    discount: float | None = None

    def __post_init__(self) -> None:
        shares = {name: fraction(name, getattr(self, name)) for name in ("current", "random")}
        rest = max(0.0, 1 - sum(shares.values()))
        shares["future"] = rest if self.future is None else fraction("future", self.future)
        if not math.isclose(total := sum(shares.values()), 1, abs_tol=1e-6):
            raise ArgumentError(f"current, future and random add up to {total:g}. Make it 1.")
        if self.discount is not None:
            shares["discount"] = fraction("discount", self.discount)
            if self.discount == 1:
                raise ArgumentError("discount=1 never stops. For uniform goals, pass None.")
        vars(self).update(shares)


class Observed(Protocol):
    """Samples with keys of these `_names`. Each goal gets an `_observer` of its own."""

    _index: EpisodeIndex
    _names: list[str]

    def _observer(self) -> Observer: ...


class Goals:
    def __init__(self, samples: Observed, goals: Mapping[str, Goal]) -> None:
        self._samples, index = samples, samples._index
        pairs = goals.items() if isinstance(goals, Mapping) else [("", goals)]
        if not all(isinstance(name, str) and name and isinstance(g, Goal) for name, g in pairs):
            raise ArgumentTypeError(f'goals takes a dict like {{"goal": Goal()}}, not {goals!r}.')
        for name in goals:
            others = [*samples._names, STEPS_TO, *(other for other in goals if other != name)]
            if clash := [k for k in others if is_under(k, name) or is_under(name, k)]:
                raise ArgumentError(f"A batch already has {clash[0]!r}. Rename the goal {name!r}.")
        self.given = {plain_text(name): goal for name, goal in goals.items()}
        self._index, self._steps = index, Starts(index, index.lengths)
        self._observers = {name: samples._observer() for name in goals}
        longest = int(index.lengths.max())
        self._delays = {
            name: _geometric(goal.discount, longest)
            for name, goal in goals.items()
            if goal.discount is not None
        }

    def __reduce__(self) -> tuple[Any, ...]:
        return Goals, (self._samples, self.given)

    def to_json(self) -> dict[str, Any]:
        return {name: list(astuple(goal)) for name, goal in self.given.items()}

    def parts(self, episodes: Array, rows: Array, positions: Array, *key: object) -> Parts:
        """The goals of the steps at these rows, which have these places in their epoch."""
        parts: Parts = {}
        left = self._index.lasts.take(episodes) - rows
        for name, goal in self.given.items():
            if delays := self._delays.get(name):
                steps = delays.find(draws(positions, *key, name, "future"))
            else:
                steps = below(left, positions, *key, name, "future")
            steps = np.minimum(steps + 1, left)
            kinds = draws(positions, *key, name, "kind")
            steps *= kinds >= round(goal.current * SCALE)
            own, targets = episodes.copy(), rows + steps
            anywhere = np.flatnonzero(kinds >= round((1 - goal.random) * SCALE))
            numbers = below(self._steps.count, positions[anywhere], *key, name, "random")
            own[anywhere], targets[anywhere] = self._steps.locate(numbers)
            steps[anywhere] = -1
            for field, part in self._observers[name](own, targets).items():
                parts[name + field.removeprefix("observation")] = part
            parts[f"{STEPS_TO}/{name}"] = steps
        return parts


def _geometric(discount: float, longest: int) -> Ranges:
    """How many steps past the next a goal lies. A table, since logarithms differ by machine."""
    reach = 2 + int(40 / (1 - discount))  # what is left beyond is below one in `SCALE`
    beyond = np.cumprod(np.full(min(longest, reach), discount))
    return Ranges(np.r_[((1 - beyond) * SCALE).astype(np.int64), SCALE])
