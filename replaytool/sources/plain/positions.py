"""What the items of a tuple such as `(state, action, reward, next_state, done)` are."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from replaytool.sources.blame import MalformedError
from replaytool.sources.decoders.rows import Rows, length_of
from replaytool.sources.decoders.views import gaps_of, is_numeric, preview, problem_of
from replaytool.sources.plain.evidence import share_following
from replaytool.sources.plain.names import Meaning

# The orders that people use, commonest first: state, action, reward, next state and done.
_ORDERS = (
    *("sarnd", "sanrd", "snard", "sardn", "sadnr", "sandr"),
    *("sarn", "sanr", "snar", "sand", "sard", "san", "sna", "sar", "sad", "sa"),
)
_ROLES = {"s": "observation", "n": "next", "a": "action", "r": "reward"}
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
        self.lead = 2 if len(bare) > 3 and len(seconds) == 1 and seconds != {()} else 1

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

    def is_flag(self, number: int) -> bool:
        rows = self.single(number)
        return rows is not None and bool(np.isin(preview(rows)[0], (0, 1)).all())

    def fits(self, letter: str, number: int) -> bool:
        rows = self.single(number)
        if letter == "r":
            return rows is not None and rows.dtype != bool
        return letter != "d" or self.is_flag(number)


def _may_follow(seen: Rows, other: Rows) -> bool:
    is_flag = other.dtype == bool and seen.dtype != bool
    return not problem_of(other) and not is_flag and is_numeric(seen) == is_numeric(other)


def by_position(arrays: Mapping[str, Rows]) -> dict[str, Meaning]:
    items = _Items(arrays)
    count = len(items.members)
    rows = [rows for number in (0, 1) for rows in items.members.get(number, {}).values()]
    lengths = set(map(length_of, rows))
    is_tuple = count > 1 and sorted(items.members)[:2] == [0, 1]
    if not is_tuple or min(lengths) < 1 or max(lengths) - min(lengths) > 1:
        return {}
    shares = {n: s for n in range(1, count) if (s := items.share_following(n)) is not None}
    following = max(shares, key=lambda number: shares[number], default=None)
    if following is not None and shares[following] < 0.5:
        # In shuffled steps, only its shape shows the next state.
        alike = [n for n in shares if n > 1 and (items.single(0) is None or count > 4)]
        following = alike[0] if len(alike) == 1 else 3 if 3 in alike else None
    for order in _ORDERS:
        is_placed = order.find("n") == (-1 if following is None else following)
        if len(order) <= count and is_placed and all(map(items.fits, order, range(count))):
            found = _meanings(items, order, shares.get(following or 0))
            if found is not None:
                return found
    raise MalformedError(f"holds tuples of {count} items, in no order that is usual", _REMEDY)


def _meanings(items: _Items, order: str, share: float | None) -> dict[str, Meaning] | None:
    roles = {number: _ROLES.get(letter, "done") for number, letter in enumerate(order)}
    rest = [number for number in sorted(items.members) if number not in roles]
    if "d" in order:
        done = order.index("d")
        if _is_a_mask(items.members[done][""], share):
            roles[done] = "not done"
        elif rest and items.is_flag(rest[0]) and _is_like(items, rest[0], done):
            roles |= {done: "terminated", rest.pop(0): "truncated"}
    if len(order) < 5 and any("" in items.members[number] for number in rest):
        return None  # too little is known to call the rest extras
    if "r" in order:
        action, reward = items.single(order.index("a")), items.members[order.index("r")][""]
        if action is not None and action.dtype.kind == "f" and reward.dtype.kind != "f":
            values = preview(action)[0]
            if (values != values.round()).any() and len(action.shape) == 1:
                return None  # a reward may stand where the action should
    found: dict[str, Meaning] = {}
    for number, role in roles.items():
        field = {"next": "observation"}.get(role, role) if role in _ROLES.values() else ""
        found |= {
            f"{number}{key}": Meaning(role, field and field + key) for key in items.members[number]
        }
    for number in rest:
        own = items.members[number]
        found |= {f"{number}{key}": Meaning("info", f"info{key}") for key in own if key}
    return found


def _is_like(items: _Items, number: int, other: int) -> bool:
    rows, others = items.members[number][""], items.members[other][""]
    return rows.dtype == others.dtype or (rows.dtype == bool and gaps_of(rows) is None)


def _is_a_mask(rows: Rows, share: float | None) -> bool:
    """Some keep `1 - done`. Then it is mostly set, while the episode goes on."""
    values = preview(rows)[0]
    if len(values) < 3 or values.mean() <= 0.5:
        return False
    return bool(values.mean() < 1 if share is None else share >= 0.5 or values.mean() < 1)
