"""Guessing what the items of a tuple such as `(state, action, reward, next_state, done)` are.

The containers name such arrays by position: `0`, `1` and so on, or `0/image` inside a dict. Item 0
is assumed to be the state. The next state is the item that equals the following step's state. The
steps where it does not are "breaks", and a done flag is an item that is set at those breaks. The
first of the usual orders that agrees with all this is chosen. `labels` uses this module when no
array has a recognised name.
"""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from enum import Enum, auto

import numpy as np

from replaytool.fields import Array
from replaytool.sources.decoders.compare import unequal
from replaytool.sources.decoders.rows import Rows, length_of
from replaytool.sources.decoders.views import gaps_of, is_numeric, preview, problem_of
from replaytool.sources.errors import MalformedError
from replaytool.sources.infer.measures import Trail, continuity, drift
from replaytool.sources.recipe.roles import FLAGS, STEP_ROLES, Meaning, Role

# The orders that people use, commonest first. Each letter stands for a role.
_ORDERS = (
    *("sarnd", "sanrd", "snard", "sardn", "sadnr", "sandr"),
    *("sarn", "sanr", "snar", "sand", "sard", "san", "sna", "sar", "sad", "sa"),
)
_ROLE_OF_LETTER = {
    "s": Role.OBSERVATION,
    "a": Role.ACTION,
    "r": Role.REWARD,
    "n": Role.NEXT,
    "d": Role.DONE,
}
# If this fraction of the steps are breaks, the steps are shuffled and the breaks mean nothing.
_SHUFFLED_FRACTION = 0.9
# If this fraction of an item's rows equal the following state, it is shown to be the next state.
_PROVEN_CONTINUITY = 0.5
_SMOOTH_DRIFT = 0.6


class _FlagKind(Enum):
    """What the data shows about whether an item is a done flag."""

    NOT_A_FLAG = auto()
    POSSIBLE = auto()  # it holds only 0 and 1, and nothing more is known
    DONE = auto()  # it is set at the breaks
    NOT_DONE = auto()  # it is cleared at the breaks


def is_position(key: str) -> bool:
    """Return whether a key names an item of a tuple, as `0` and `3/image` do."""
    return re.match(r"\d{1,2}(/|$)", key) is not None


class _Items:
    """The items of a file's tuples.

    `members[position]` has an item's arrays by subpath, which is "" if the item is a single array.
    `num_leading_axes` is 2 if the arrays also have an axis of environments or episodes, else 1.
    """

    def __init__(self, arrays: Mapping[str, Rows]) -> None:
        self.members: dict[int, dict[str, Rows]] = defaultdict(dict)
        for key, rows in arrays.items():
            if is_position(key):
                position, slash, rest = key.partition("/")
                self.members[int(position)][slash + rest] = rows
        single_arrays = [item[""] for item in self.members.values() if "" in item]
        second_axes = {rows.shape[1:2] for rows in single_arrays[1:]}
        self.num_leading_axes = 1
        if len(single_arrays) > 2 and len(second_axes) == 1 and second_axes != {()}:
            # Three vectors of one size are one step only if one of them is the next state.
            has_next_state = any(
                (self.continuity(position) or 0) > 0.5 for position in self.members if position
            )
            if len(single_arrays) > 3 or not has_next_state:
                self.num_leading_axes = 2

    def scalars(self, position: int) -> Rows | None:
        """Return the item's array if it has one number for each step, and otherwise None."""
        rows = self.members[position].get("")
        if rows is None or not rows.shape or not is_numeric(rows):
            return None
        return rows if math.prod(rows.shape[self.num_leading_axes :]) == 1 else None

    def continuity(self, position: int) -> float | None:
        """Return how often the item equals the following step's state, or None if it cannot."""
        states, item = self.members[0], self.members[position]
        if _shapes(states) != _shapes(item) or not all(_shapes(item).values()):
            return None
        pairs = [(rows, item[subpath]) for subpath, rows in states.items() if not problem_of(rows)]
        if not pairs or not all(_may_be_next_state(*pair) for pair in pairs):
            return None
        return max(continuity(pairs, axis) for axis in range(self.num_leading_axes))

    def flags(self, position: int) -> Array | None:
        """Return the item's first rows as bools, or None unless they are all 0 or 1."""
        rows = self.scalars(position)
        if rows is None:
            return None
        values = preview(rows)[0]
        return values != 0 if np.isin(values, (0, 1)).all() else None

    def breaks(self, next_position: int | None) -> Array | None:
        """Return a mask of the breaks in the first steps, or None if there are none or too many."""
        if next_position is None or self.num_leading_axes > 1:
            return None
        next_states = self.members[next_position]
        pairs = [(rows, next_states[subpath]) for subpath, rows in self.members[0].items()]
        previews = [preview(*pair) for pair in pairs if not any(map(problem_of, pair))]
        count = min(len(states) for states, _ in previews)
        differences = [
            unequal(following[: count - 1], states[1:count]) for states, following in previews
        ]
        breaks = np.any(differences, 0)
        return np.asarray(breaks) if count > 2 and 0 < breaks.mean() < _SHUFFLED_FRACTION else None

    def flag_kind(self, position: int, breaks: Array | None) -> _FlagKind:
        """Return whether the item is a done flag, judged by the `breaks` if there are any."""
        flags = self.flags(position)
        if flags is None:
            return _FlagKind.NOT_A_FLAG
        rows = self.members[position][""]
        if breaks is None:
            # SARSA's tuples end with the next action, which may also be 0 or 1.
            actions = self.scalars(1)
            is_next_action = (
                actions is not None
                and actions.shape == rows.shape
                and 0.1 < flags.mean() < 0.9
                and continuity([(actions, rows)]) == 1
            )
            return _FlagKind.NOT_A_FLAG if is_next_action else _FlagKind.POSSIBLE
        flags = flags.reshape(-1)[: len(breaks)]
        breaks = breaks[: len(flags)]
        for kind, ends in ((_FlagKind.DONE, flags), (_FlagKind.NOT_DONE, ~flags)):
            # An episode may happen to end where the next one starts, so not every end is a break.
            agreement = breaks[ends].mean() if 0 < ends.mean() < 1 else 0
            if agreement > 0.8 or (agreement > 0.3 and ends[breaks].all()):
                return kind
        if 0 < flags.mean() < 1 and rows.dtype != bool:
            return _FlagKind.NOT_A_FLAG
        return _FlagKind.POSSIBLE

    def continues_at(self, flags: Array, order: str) -> bool:
        """Return whether the states show that the episode goes on after the flagged steps."""
        trail = Trail.of(self.members[0], {})
        if trail is not None and not trail.step_distances().any():
            return False  # a state that never changes shows nothing
        if "n" in order:
            return (self.continuity(order.index("n")) or 0) > _PROVEN_CONTINUITY
        if trail is None or flags.ndim > 1:
            return False
        if flags[:-1].all():  # this is either one episode, or many of one step
            return drift(preview(trail.observed)[0][:, None]) < _SMOOTH_DRIFT
        return trail.jumps_at(~flags)

    def may_be_reward(self, position: int) -> bool:
        rows = self.scalars(position)
        return rows is not None and rows.dtype != bool


def _shapes(item: Mapping[str, Rows]) -> dict[str, tuple[int, ...]]:
    return {subpath: rows.shape for subpath, rows in item.items()}


def _may_be_next_state(states: Rows, other: Rows) -> bool:
    is_flag = other.dtype == bool and states.dtype != bool
    return not problem_of(other) and not is_flag and is_numeric(states) == is_numeric(other)


def _find_next_state(items: _Items) -> int | None:
    """Return the position of the next state, or None if there seems to be none."""
    count = len(items.members)
    scores = {}
    for position in range(1, count):
        score = items.continuity(position)
        if score is not None:
            scores[position] = score
    best = max(scores, key=lambda position: scores[position], default=None)
    if best is None or scores[best] >= _PROVEN_CONTINUITY:
        return best
    # In shuffled steps and short episodes, only its shape shows it. That is enough in a long tuple,
    # or if the state is more than a single number.
    shape_is_enough = count > 4 or (items.scalars(0) is None and items.num_leading_axes == 1)
    candidates = [position for position in scores if position > 1 and shape_is_enough]
    if len(candidates) == 1:
        return candidates[0]
    if scores[best] > 0.2 and best in candidates:
        return best
    return 3 if 3 in candidates else None  # where the commonest order has it


def observations_only(arrays: Mapping[str, Rows]) -> dict[str, Meaning]:
    """Return the meanings of just the state and the next state, if the data shows them."""
    items = _Items(arrays)
    next_position = _find_next_state(items)
    if next_position is None or (items.continuity(next_position) or 0) < _PROVEN_CONTINUITY:
        return {}
    return _to_meanings(items, {0: Role.OBSERVATION, next_position: Role.NEXT})


def by_position(arrays: Mapping[str, Rows]) -> dict[str, Meaning]:
    """Return the meanings of a tuple's items, or an empty dict if the arrays are not one.

    Raise `MalformedError` if they are a tuple but match none of the usual orders.
    """
    items = _Items(arrays)
    count = len(items.members)
    if sorted(items.members)[:2] != [0, 1]:
        return {}
    lengths = {length_of(rows) for position in (0, 1) for rows in items.members[position].values()}
    if min(lengths) < 1 or max(lengths) - min(lengths) > 1:
        return {}
    next_position = _find_next_state(items)
    breaks = items.breaks(next_position)
    flag_kinds = {
        position: items.flag_kind(position, breaks)
        for position in range(2, min(count, 8))
        if position != next_position
    }
    for order in _ORDERS:
        if len(order) > count or _position_in(order, "n") != next_position:
            continue
        if "r" in order and not items.may_be_reward(order.index("r")):
            continue
        roles = _roles_for_order(items, order, flag_kinds)
        if roles and _is_plausible(items, order, roles):
            if _may_be_inverted(items, order, roles, flag_kinds):
                raise _done_or_inverse_error(order)
            meanings = _to_meanings(items, roles)
            # The members of any other dict, such as Gymnasium's `info`, go under `info`.
            for position, item in items.members.items():
                for subpath in item:
                    if subpath and position not in roles:
                        meanings[f"{position}{subpath}"] = Meaning(Role.INFO, f"info{subpath}")
            return meanings
    raise MalformedError(
        f"each step has {count} unnamed items, which match none of the usual orders, such as "
        "(observation, action, reward, next observation, done)",
        "Give the position of each item with --map observation=N --map action=N --map reward=N. "
        "Several positions may be joined with commas",
    )


def is_mostly_true(flags: Array) -> bool:
    """Return whether there are several flags, and more than half of them are set."""
    return len(flags) > 2 and bool(flags.mean() > 0.5)


def _may_be_inverted(
    items: _Items, order: str, roles: Mapping[int, Role], flag_kinds: Mapping[int, _FlagKind]
) -> bool:
    """Return whether the done flags are numbers that are mostly 1, for no reason that shows."""
    done = order.find("d")
    if flag_kinds.get(done) is not _FlagKind.POSSIBLE or roles[done] is Role.NOT_DONE:
        return False
    flags = items.flags(done)
    return flags is not None and items.members[done][""].dtype != bool and is_mostly_true(flags)


def _done_or_inverse_error(order: str) -> MalformedError:
    """Return the error for numbers that are mostly 1, and so may be `done` or `1 - done`."""
    done = order.index("d")
    targets = {"s": "observation", "a": "action", "r": "reward", "n": "next_observation"}
    others = [f"--map {targets[letter]}={order.index(letter)}" for letter in order if letter != "d"]
    return MalformedError(
        f"item {done} of each step is mostly 1, and nothing shows whether it is done or 1 - done",
        f'Pass {" ".join(others)}, and either --map done={done} or --map "done=~{done}"',
    )


def _position_in(order: str, letter: str) -> int | None:
    return order.index(letter) if letter in order else None


def _roles_for_order(
    items: _Items, order: str, flag_kinds: Mapping[int, _FlagKind]
) -> dict[int, Role] | None:
    """Return the role at each position, or None unless the order has its flag where the data does.

    A second flag just after the order's items makes the two Gymnasium's terminated and truncated.
    """
    roles = {position: _ROLE_OF_LETTER[letter] for position, letter in enumerate(order)}
    done = _position_in(order, "d")
    if done is not None:
        kind = flag_kinds.get(done, _FlagKind.NOT_A_FLAG)
        flags = None if kind is _FlagKind.NOT_A_FLAG else items.flags(done)
        if flags is None:
            return None
        is_mostly_set = kind is _FlagKind.POSSIBLE and is_mostly_true(flags)
        if is_mostly_set and not order.endswith("d"):
            return None  # it is more likely a reward of 1
        extra = len(order)
        extra_may_be_flag = flag_kinds.get(extra) in (_FlagKind.POSSIBLE, _FlagKind.DONE)
        if kind is _FlagKind.NOT_DONE or (is_mostly_set and items.continues_at(flags, order)):
            roles[done] = Role.NOT_DONE  # some people store `1 - done`
        elif extra_may_be_flag and _is_similar_flag(items, extra, done):
            roles |= {done: Role.TERMINATED, extra: Role.TRUNCATED}
    roles_of_proven_flags = [
        roles.get(position)
        for position, kind in flag_kinds.items()
        if kind in (_FlagKind.DONE, _FlagKind.NOT_DONE)
    ]
    if any(role in FLAGS for role in roles_of_proven_flags):
        return roles
    # A reward that comes only at the goal looks like a done flag too.
    if all(role == Role.REWARD and done is None for role in roles_of_proven_flags):
        return roles
    return None


def _is_similar_flag(items: _Items, position: int, done_position: int) -> bool:
    """Return whether an item has the done flag's dtype, or is bools with no gaps."""
    rows, done = items.members[position][""], items.members[done_position][""]
    return rows.dtype == done.dtype or (rows.dtype == bool and gaps_of(rows) is None)


def _is_plausible(items: _Items, order: str, roles: Mapping[int, Role]) -> bool:
    """Return False if an order that matches the data is still too doubtful to use."""
    has_unexplained_array = any(
        "" in item for position, item in items.members.items() if position not in roles
    )
    if len(order) < 5 and has_unexplained_array:
        return False  # too little is known to treat the rest as extras
    if "r" not in order:
        return True
    actions = items.scalars(order.index("a"))
    rewards = items.members[order.index("r")][""]
    # A single float as the action and an integer as the reward may be the other way round.
    action_is_float = actions is not None and actions.dtype.kind == "f" and len(actions.shape) == 1
    return not action_is_float or rewards.dtype.kind == "f"


def _to_meanings(items: _Items, roles: Mapping[int, Role]) -> dict[str, Meaning]:
    """Return a meaning for each array of the items that have a role."""
    meanings: dict[str, Meaning] = {}
    for position, role in roles.items():
        if role == Role.NEXT:
            meaning = Meaning(role, "observation")
        else:
            meaning = Meaning(role, role.value if role in STEP_ROLES else "")
        for subpath in items.members[position]:
            meanings[f"{position}{subpath}"] = meaning.with_subpath(subpath)
    return meanings
