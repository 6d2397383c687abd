"""Splitting a file's arrays into parts, when their names show that it keeps its episodes apart.

A part is a set of arrays that is read on its own, and holds one or more episodes. A flat file is
a single part. Other files have one part for each:

    group         run_0/obs, run_0/action, run_1/obs ...
    list item     #0/obs, #0/action, #1/obs ...        (`containers.trees` makes these names)
    number        obs_0, action_0, obs_1 ...   or   obs/#0, action/#0, obs/#1 ...

In each of these examples, every part has arrays called `obs` and `action`.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping

from replaytool.sources.decoders.rows import Rows, length_of
from replaytool.sources.decoders.views import row_of, unusable
from replaytool.sources.files import natural_key
from replaytool.sources.infer import names
from replaytool.sources.infer.tuples import is_position
from replaytool.sources.recipe.choices import Part
from replaytool.sources.recipe.roles import STEP_ROLES, Role

# A key with a number in it. `word` is what marks that as an episode's number, if anything does.
_NUMBERED_KEY = re.compile(
    r"(?P<before>.*?)[-_ /]?"
    r"(?P<word>#|(?<![a-z])(?:episode|ep|trajectory|traj|demo|rollout)[-_ ]?)?"
    r"(?!(?<=[a-z])[12]_\d+$)"  # the 2 of `obs2_7` is part of its name
    r"(?P<number>\d+)(?P<after>[-_ /].*)?",
    re.I,
)
# The same for a key with a list item's number, which takes precedence over other numbers.
_LIST_ITEM_KEY = re.compile(r"(?P<before>.*?)/?(?P<word>#)(?P<number>\d+)(?P<after>/.*)?")
_LIST_ITEM = re.compile(r"(^|/)#\d+")


class Parts:
    """An iterable of the parts of one file, in natural order.

    Arrays that are outside all the groups, such as settings, are included in every part.
    """

    def __init__(self, arrays: Mapping[str, Rows], is_step_data: Callable[[str], bool]) -> None:
        self._is_step_data = is_step_data
        self._groups: dict[str, dict[str, Rows]] = {}
        self._outside: dict[str, Rows] = {}
        group_prefixes = self._find_group_prefixes(arrays)
        for key, rows in arrays.items():
            prefix = next((prefix for prefix in _splits(key) if prefix in group_prefixes), None)
            if prefix is None:
                self._outside[key] = rows
            else:
                self._groups.setdefault(prefix, {})[key.removeprefix(prefix)] = rows

    def _find_group_prefixes(self, arrays: Mapping[str, Rows]) -> set[str]:
        """Return the prefixes of the groups that hold steps, such as `run_0/`, or "" for the root.

        The best sign is a member with a name like `obs` or `action`. Failing that, the groups are
        those that hold a tuple's items, then the items of a list, then any with a numbered name.
        """
        with_actions: set[str] = set()  # these include any step data that only `--map` names
        with_other_data: set[str] = set()
        tuples: set[str] = set()
        list_items: set[str] = set()
        numbered: set[str] = set()
        for key in arrays:
            splits = _splits(key)
            for prefix, rest in splits.items():
                if self._is_step_data(rest):
                    if names.role_of(rest) in (Role.ACTION, None):
                        with_actions.add(prefix)
                    else:
                        with_other_data.add(prefix)
                    break
            # The outermost tuple and numbered group count, but the innermost list does.
            tuples.update([prefix for prefix, rest in splits.items() if is_position(rest)][:1])
            list_items.update([prefix for prefix in splits if re.search(r"#\d+/$", prefix)][-1:])
            numbered.update([prefix for prefix in splits if re.search(r"\d/$", prefix)][:1])
        # A name inside a tuple's item, as in `0/image`, is only a member of that item. But if such
        # an item has both actions and other step data, it is an episode.
        inside_tuples = {
            prefix
            for prefix in with_actions | with_other_data
            if any(map(is_position, prefix.split("/")))
        }
        with_both = with_actions & with_other_data
        if with_both & inside_tuples:
            named = with_both
        else:
            named = (with_actions - inside_tuples) or (with_other_data - inside_tuples)
        prefixes = named or tuples or list_items or numbered or {""}
        # The other items of a list of episodes are episodes too, however odd they look.
        matches = (re.fullmatch(r"(.*)#\d+/", prefix) for prefix in prefixes)
        episode_lists = {match[1] for match in matches if match}
        items = (re.match(r"([^#]*)#\d+/", key) for key in arrays)
        return prefixes | {item[0] for item in items if item and item[1] in episode_lists}

    def _is_in_steps(self, key: str) -> bool:
        """Return whether a group's member is step data or a tuple's item, or a list item of one."""
        name = _LIST_ITEM.sub("", key).strip("/") or "0"
        return self._is_step_data(name) or is_position(name)

    def __iter__(self) -> Iterator[Part]:
        prefixes = sorted(self._groups, key=natural_key)
        for number, prefix in enumerate(prefixes):
            shared = _shared_arrays(self._outside, number, len(prefixes))
            label = _LIST_ITEM.sub("", prefix).strip("/") if len(prefixes) > 1 else ""
            group = self._groups[prefix]
            is_list_item = any(
                _LIST_ITEM.search(prefix + key) for key in group if self._is_in_steps(key)
            )
            for arrays in _split_by_number(group, self._is_step_data):
                yield Part(label, shared | arrays, is_list_item)
        if not prefixes:
            yield Part("", {})


def _splits(key: str) -> dict[str, str]:
    """Return each way to split a key into a prefix and the rest: `{"": "a/b", "a/": "b"}`."""
    starts = [0, *(match.end() for match in re.finditer("/", key))]
    return {key[:start]: key[start:] for start in starts}


def _shared_arrays(arrays: Mapping[str, Rows], number: int, count: int) -> dict[str, Rows]:
    """Return the shared arrays for part `number`. One with a row for each part gives that row."""
    return {
        key: row_of(rows, number) if count > 1 and length_of(rows) == count else rows
        for key, rows in arrays.items()
    }


def _split_by_number(
    arrays: dict[str, Rows], is_step_data: Callable[[str], bool]
) -> Iterator[dict[str, Rows]]:
    """Yield the arrays of each episode, if their names number them, as `obs_3` and `obs/#3` do.

    Otherwise yield all the arrays together.
    """
    by_number: dict[int, dict[str, Rows]] = defaultdict(dict)
    unnumbered = {}
    is_called_episode = False
    is_nested = False
    for key, rows in arrays.items():
        match = _LIST_ITEM_KEY.fullmatch(key) or _NUMBERED_KEY.fullmatch(key)
        if not match:
            unnumbered[key] = rows
            continue
        name = (match["before"] + (match["after"] or "")).strip("-_ /")
        if not name and key.startswith("#"):
            name = "0"  # this is what the containers call an array that has no name
        number = int(match["number"])
        if not name or name in by_number[number]:
            unnumbered[key] = rows
            continue
        by_number[number][name] = rows
        if is_step_data(name) or is_position(name):
            is_called_episode |= bool(match["word"])
            is_nested |= "/" in key
    groups = [by_number[number] for number in sorted(by_number)]
    # Actions that have no number must then be a stack, with one row for each episode.
    actions = [rows for key, rows in unnumbered.items() if names.role_of(key) == Role.ACTION]
    is_called_episode &= all(
        length_of(rows) == len(groups) and len(rows.shape) > 1 for rows in actions
    )
    if not is_called_episode and not _are_episodes(groups, unnumbered, is_nested):
        yield _collapse_ragged_lists(arrays)
        return
    episodes = [
        group for group in groups if any(is_step_data(key) or is_position(key) for key in group)
    ]
    for number, episode in enumerate(episodes):
        yield _shared_arrays(unnumbered, number, len(episodes)) | _collapse_ragged_lists(episode)


def _are_episodes(
    groups: list[dict[str, Rows]], unnumbered: dict[str, Rows], is_nested: bool
) -> bool:
    """Return whether numbered arrays are episodes, and not a table's columns or a tuple's items."""
    by_role = [{names.role_of(key): rows for key, rows in group.items()} for group in groups]
    by_role = [group for group in by_role if not group.keys().isdisjoint(STEP_ROLES)]
    are_complete = all(
        Role.ACTION in group and (Role.OBSERVATION in group or Role.VIEW in group)
        for group in by_role
    )
    unnumbered_roles = set(map(names.role_of, unnumbered))
    if not by_role or not are_complete or Role.ACTION in unnumbered_roles:
        return False
    if len({length_of(group[Role.ACTION]) for group in by_role}) > 1:
        return True
    if is_nested or Role.REWARD in unnumbered_roles:
        return False
    return any(role == Role.REWARD or len(rows.shape) > 1 for role, rows in by_role[0].items())


def _collapse_ragged_lists(arrays: dict[str, Rows]) -> dict[str, Rows]:
    """Replace the items `x/#0`, `x/#1`... of a list that is not episodes by one unusable `x`."""
    kept = {key: rows for key, rows in arrays.items() if not _LIST_ITEM.search(key)}
    for key in arrays.keys() - kept.keys():
        name = _LIST_ITEM.split(key)[0] or "0"
        kept.setdefault(name, unusable(name, "rows of different shapes"))
    return kept
