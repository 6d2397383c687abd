"""What the items of a tuple such as `(state, action, reward, next_state, done)` are."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from replaytool.fields import Array
from replaytool.sources.decoders.rows import Rows, length_of
from replaytool.sources.decoders.views import gaps_of, is_numeric, preview, problem_of
from replaytool.sources.errors import MalformedError
from replaytool.sources.plain.evidence import share_following, unequal
from replaytool.sources.plain.names import FLAGS, Meaning

# The orders that people use, commonest first: state, action, reward, next state and done.
_ORDERS = (
    *("sarnd", "sanrd", "snard", "sardn", "sadnr", "sandr"),
    *("sarn", "sanr", "snar", "sand", "sard", "san", "sna", "sar", "sad", "sa"),
)
_ROLES = {"s": "observation", "n": "next", "a": "action", "r": "reward"}
_SHUFFLED = 0.9  # with more breaks than this, the steps are in no order
_REMEDY = "Say what each is, as in --map observation=0 --map action=1 --map reward=2"


def is_position(key: str) -> bool:
    return re.match(r"\d{1,2}(/|$)", key) is not None


class _Items:
    """The arrays of each position. `lead` counts the axes before those of one step."""

    def __init__(self, arrays: Mapping[str, Rows]) -> None:
        self.members: dict[int, dict[str, Rows]] = defaultdict(dict)
        for key, rows in arrays.items():
            if is_position(key):
                number, slash, rest = key.partition("/")
                self.members[int(number)][slash + rest] = rows
        bare = [own[""] for own in self.members.values() if "" in own]
        seconds = {rows.shape[1:2] for rows in bare[1:]}
        self.lead = 1
        if len(bare) > 2 and len(seconds) == 1 and seconds != {()}:
            # Three vectors of one size are one step only if one of them is the next state.
            follows = any((self.share_following(n) or 0) > 0.5 for n in self.members if n)
            self.lead = 2 if len(bare) > 3 or not follows else 1

    def single(self, number: int) -> Rows | None:
        """The item's array, if it has one number for each step."""
        rows = self.members[number].get("")
        is_single = rows is not None and math.prod(rows.shape[self.lead :]) == 1
        return rows if rows is not None and is_single and is_numeric(rows) else None

    def share_following(self, number: int) -> float | None:
        """How often the item is the following step's first item. None if it cannot be."""
        states, others = self.members[0], self.members[number]
        if {k: v.shape for k, v in states.items()} != {k: v.shape for k, v in others.items()}:
            return None
        pairs = [(rows, others[key]) for key, rows in states.items() if not problem_of(rows)]
        if not pairs or not all(_may_follow(*pair) for pair in pairs):
            return None
        return max(share_following(pairs, axis) for axis in range(self.lead))

    def flags(self, number: int) -> Array | None:
        """The item's first rows, if they are all 0 or 1."""
        rows = self.single(number)
        values = None if rows is None else preview(rows)[0]
        return values != 0 if values is not None and np.isin(values, (0, 1)).all() else None

    def breaks(self, following: int | None) -> Array | None:
        """Where a next state is not the following state, if the steps are in order and some are."""
        if following is None or self.lead > 1:
            return None
        pairs = [(rows, self.members[following][key]) for key, rows in self.members[0].items()]
        previews = [preview(*pair) for pair in pairs if not any(map(problem_of, pair))]
        count = min(len(seen) for seen, _ in previews)
        breaks = np.any([unequal(after[: count - 1], seen[1:count]) for seen, after in previews], 0)
        return np.asarray(breaks) if count > 2 and 0 < breaks.mean() < _SHUFFLED else None

    def sense(self, number: int, breaks: Array | None) -> str | None:
        """ "done" or "not done" if the breaks show the item to be that, and "" if nothing does.

        None if it is no flag.
        """
        if (flags := self.flags(number)) is None:
            return None
        if breaks is None:
            actions, own = self.single(1), self.members[number][""]
            may_repeat = (
                actions is not None and actions.shape == own.shape and 0.1 < flags.mean() < 0.9
            )
            is_next_action = may_repeat and share_following([(self.members[1][""], own)]) == 1
            return None if is_next_action else ""
        flags = flags.reshape(-1)[: len(breaks)]
        breaks = breaks[: len(flags)]
        for sense, marks in (("done", flags), ("not done", ~flags)):
            # An episode may happen to end where the next one starts, so not each end is a break.
            share = breaks[marks].mean() if 0 < marks.mean() < 1 else 0
            if share > 0.8 or (share > 0.3 and marks[breaks].all()):
                return sense
        return None if 0 < flags.mean() < 1 and self.members[number][""].dtype != bool else ""

    def fits(self, letter: str, number: int) -> bool:
        rows = self.single(number)
        return letter != "r" or (rows is not None and rows.dtype != bool)


def _may_follow(seen: Rows, other: Rows) -> bool:
    is_flag = other.dtype == bool and seen.dtype != bool
    return not problem_of(other) and not is_flag and is_numeric(seen) == is_numeric(other)


def _following(items: _Items) -> int | None:
    """The position of the next state."""
    count = len(items.members)
    shares = {n: s for n in range(1, count) if (s := items.share_following(n)) is not None}
    best = max(shares, key=lambda number: shares[number], default=None)
    if best is None or shares[best] >= 0.5:
        return best
    # In shuffled steps and short episodes, only its shape shows it.
    alike = [
        n for n in shares if n > 1 and (count > 4 or (items.single(0) is None and items.lead == 1))
    ]
    if len(alike) == 1:
        return alike[0]
    return next((n for n in [best] * (shares[best] > 0.2) + [3] if n in alike), None)


def states(arrays: Mapping[str, Rows]) -> dict[str, Meaning]:
    """The state and the next, which are known even in an unusual order."""
    items = _Items(arrays)
    following = _following(items)
    return {} if following is None else _labelled(items, {0: "observation", following: "next"})


def by_position(arrays: Mapping[str, Rows]) -> dict[str, Meaning]:
    items = _Items(arrays)
    count = len(items.members)
    rows = [rows for number in (0, 1) for rows in items.members.get(number, {}).values()]
    lengths = set(map(length_of, rows))
    is_tuple = count > 1 and sorted(items.members)[:2] == [0, 1]
    if not is_tuple or min(lengths) < 1 or max(lengths) - min(lengths) > 1:
        return {}
    following = _following(items)
    breaks = items.breaks(following)
    senses = {n: items.sense(n, breaks) for n in range(2, min(count, 8)) if n != following}
    for order in _ORDERS:
        is_placed = order.find("n") == (-1 if following is None else following)
        fits = len(order) <= count and is_placed and all(map(items.fits, order, range(count)))
        if fits and (roles := _roles(items, order, senses)) and _is_plausible(items, order, roles):
            infos = ((n, key) for n, own in items.members.items() if n not in roles for key in own)
            found = {f"{n}{key}": Meaning("info", f"info{key}") for n, key in infos if key}
            return _labelled(items, roles) | found
    raise MalformedError(f"holds tuples of {count} items, in no order that is usual", _REMEDY)


def _roles(items: _Items, order: str, senses: Mapping[int, str | None]) -> dict[int, str] | None:
    """None unless the order has its flag where the data shows one."""
    roles = {number: _ROLES.get(letter, "done") for number, letter in enumerate(order)}
    if (done := order.find("d")) >= 0:
        if (sense := senses.get(done)) is None or (flags := items.flags(done)) is None:
            return None
        beside = len(order)
        if sense == "not done" or (not sense and len(flags) > 2 and flags.mean() > 0.5):
            if not sense and not order.endswith("d"):
                return None  # more likely a reward of 1
            roles[done] = "not done"  # some keep `1 - done`
        elif senses.get(beside) in ("", "done") and _is_like(items, beside, done):
            roles |= {done: "terminated", beside: "truncated"}
    shown = [number for number, sense in senses.items() if sense]
    # A reward that only comes at a goal looks like a flag too.
    is_kept = any(roles.get(number) in FLAGS for number in shown)
    return roles if is_kept or all(roles.get(n) == "reward" and done < 0 for n in shown) else None


def _is_plausible(items: _Items, order: str, roles: Mapping[int, str]) -> bool:
    if len(order) < 5 and any("" in own for n, own in items.members.items() if n not in roles):
        return False  # too little is known to call the rest extras
    if "r" not in order:
        return True
    action, reward = items.single(order.index("a")), items.members[order.index("r")][""]
    is_bare_float = action is not None and action.dtype.kind == "f" and len(action.shape) == 1
    return not is_bare_float or reward.dtype.kind == "f"  # or the two may be the other way round


def _labelled(items: _Items, roles: Mapping[int, str]) -> dict[str, Meaning]:
    found: dict[str, Meaning] = {}
    for number, role in roles.items():
        field = {"next": "observation"}.get(role, role) if role in _ROLES.values() else ""
        found |= {f"{number}{k}": Meaning(role, field and field + k) for k in items.members[number]}
    return found


def _is_like(items: _Items, number: int, other: int) -> bool:
    rows, others = items.members[number][""], items.members[other][""]
    return rows.dtype == others.dtype or (rows.dtype == bool and gaps_of(rows) is None)
