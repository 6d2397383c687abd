"""Telling, from its names, that a file keeps its episodes apart, and which arrays are whose."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from replaytool.sources.decoders.rows import Rows, length_of
from replaytool.sources.decoders.views import row_of, unusable
from replaytool.sources.files import natural_key
from replaytool.sources.plain import names
from replaytool.sources.plain.positions import is_position

_NUMBER = re.compile(
    r"(?P<before>.*?)[-_ /]?"
    r"(?P<word>#|(?<![a-z])(?:episode|ep|trajectory|traj|demo|rollout)[-_ ]?)?"
    r"(?!(?<=[a-z])[12]_\d+$)"  # the 2 of `obs2_7` is part of its name
    r"(?P<number>\d+)(?P<after>[-_ /].*)?",
    re.I,
)
_LISTED = re.compile(r"(^|/)#\d+")


class Part(NamedTuple):
    """The arrays of one or more episodes. `label` is the group's name, if it has one."""

    label: str
    arrays: dict[str, Rows]


class Parts:
    """`outside` are the arrays that belong to no part, and are offered to each."""

    def __init__(self, arrays: Mapping[str, Rows], is_step_data: Callable[[str], bool]) -> None:
        self._is_step_data = is_step_data
        self._groups: dict[str, dict[str, Rows]] = {}
        self.outside: dict[str, Rows] = {}
        prefixes = self._prefixes(arrays)
        for key, rows in arrays.items():
            ends = [0, *(match.end() for match in re.finditer("/", key))]
            if (prefix := next((key[:n] for n in ends if key[:n] in prefixes), None)) is None:
                self.outside[key] = rows
            else:
                self._groups.setdefault(prefix, {})[key.removeprefix(prefix)] = rows

    def _prefixes(self, arrays: Mapping[str, Rows]) -> set[str]:
        """The groups that hold steps: by their members' names, by position, or by a number."""
        acting, seeing, placed, listed, numbered = (set[str]() for _ in range(5))
        for key in arrays:
            path = key.split("/")
            tails = {
                "".join(f"{p}/" for p in path[:n]): "/".join(path[n:]) for n in range(len(path))
            }
            if (
                at := next((p for p, t in tails.items() if self._is_step_data(t)), None)
            ) is not None:
                (seeing if names.role_of(tails[at]) not in ("action", None) else acting).add(at)
            placed.update([prefix for prefix, tail in tails.items() if is_position(tail)][:1])
            listed.update([prefix for prefix in tails if re.search(r"#\d+/$", prefix)][-1:])
            numbered.update([prefix for prefix in tails if re.search(r"\d/$", prefix)][:1])
        # A name inside a tuple's item, as in `0/image`, is one of that item's members.
        inside = {p for p in acting | seeing if any(is_position(each) for each in p.split("/"))}
        is_paired = not (acting & seeing & inside)
        named = (acting - inside or seeing - inside) if is_paired else acting & seeing
        found = named or placed or listed or numbered or {""}
        # The other items of a list of episodes are episodes too, however odd they look.
        lists = {match[1] for prefix in found if (match := re.fullmatch(r"(.*)#\d+/", prefix))}
        items = (re.match(r"([^#]*)#\d+/", key) for key in arrays)
        return found | {item[0] for item in items if item and item[1] in lists}

    def __iter__(self) -> Iterator[Part]:
        prefixes = sorted(self._groups, key=natural_key)
        for number, prefix in enumerate(prefixes):
            shared = _share(self.outside, number, len(prefixes))
            label = _LISTED.sub("", prefix).strip("/") if len(prefixes) > 1 else ""
            for own in _numbered(self._groups[prefix], self._is_step_data):
                yield Part(label, shared | own)
        if not prefixes:
            yield Part("", {})


def _share(arrays: Mapping[str, Rows], number: int, count: int) -> dict[str, Rows]:
    """Of an array with a row for each episode, this one's."""
    return {
        key: row_of(rows, number) if count > 1 and length_of(rows) == count else rows
        for key, rows in arrays.items()
    }


def _numbered(
    arrays: dict[str, Rows], is_step_data: Callable[[str], bool]
) -> Iterator[dict[str, Rows]]:
    """The arrays of each episode, if its number is in their names, as in `obs_3` and `obs/#3`."""
    by_number: dict[int, dict[str, Rows]] = defaultdict(dict)
    others, is_called_episode, is_nested = {}, False, False
    for key, rows in arrays.items():
        match = re.fullmatch(r"(?P<before>.*?)/?(?P<word>#)(?P<number>\d+)(?P<after>/.*)?", key)
        if not (match := match or _NUMBER.fullmatch(key)):
            others[key] = rows
            continue
        name = (match["before"] + (match["after"] or "")).strip("-_ /") or "0" * (key[0] == "#")
        if not name or name in by_number[int(match["number"])]:
            others[key] = rows
            continue
        by_number[int(match["number"])][name] = rows
        if is_step_data(name) or is_position(name):
            is_called_episode |= bool(match["word"])
            is_nested |= "/" in key
    episodes = [by_number[n] for n in sorted(by_number)]
    acts = [rows for key, rows in others.items() if names.role_of(key) == "action"]
    is_called_episode &= all(length_of(r) == len(episodes) and r.shape[1:] != () for r in acts)
    if not is_called_episode and not _are_episodes(episodes, others, is_nested):
        yield _without_lists(arrays)
        return
    episodes = [own for own in episodes if any(is_step_data(k) or is_position(k) for k in own)]
    for number, own in enumerate(episodes):
        yield _share(others, number, len(episodes)) | _without_lists(own)


def _are_episodes(
    numbered: list[dict[str, Rows]], others: dict[str, Rows], is_nested: bool
) -> bool:
    """They could also be the columns of a table, or the members of a tuple."""
    roles = [{names.role_of(key): rows for key, rows in own.items()} for own in numbered]
    roles = [own for own in roles if not own.keys().isdisjoint(names.STEP_ROLES)]
    is_whole = all("action" in own and own.keys() & {"observation", "view"} for own in roles)
    if not roles or not is_whole or any(names.role_of(key) == "action" for key in others):
        return False
    if len({length_of(own["action"]) for own in roles}) > 1:
        return True
    if is_nested or any(names.role_of(key) == "reward" for key in others):
        return False
    return any(role == "reward" or len(rows.shape) > 1 for role, rows in roles[0].items())


def _without_lists(arrays: dict[str, Rows]) -> dict[str, Rows]:
    """One name for a list whose items differ in length, where those are no episodes."""
    kept = {key: rows for key, rows in arrays.items() if not _LISTED.search(key)}
    for key in arrays.keys() - kept.keys():
        name = _LISTED.split(key)[0] or "0"
        kept.setdefault(name, unusable(name, "rows of different shapes"))
    return kept
