"""Giving each array its meaning: as `--map` says, or else by its name or its place in a tuple."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from replaytool.errors import ArgumentError, did_you_mean
from replaytool.fields import is_under
from replaytool.sources.base import Note
from replaytool.sources.decoders.rows import Rows
from replaytool.sources.decoders.views import is_numeric, problem_of, side_by_side, within_rows
from replaytool.sources.errors import MalformedError
from replaytool.sources.plain import names, positions
from replaytool.sources.plain.evidence import share_following
from replaytool.sources.plain.names import Meaning
from replaytool.wording import list_some

Pairs = Sequence[tuple[str, str]]

_ROLES = {
    **{name: name for name in ("terminated", "truncated", "done")},
    "is_first": "first",
    "episode": "ids",
}
_SLICE = re.compile(r"(.+)\[(?:(-?\d+)|(-?\d*):(-?\d*))\]")
_COLUMN = re.compile(r"(.*?[^\d\s_./\[-](?:[12](?=[_.\[]))?)[-_. \[]?(\d+)\]?")


def _pieces(source: str) -> list[str]:
    return [piece.strip() for piece in source.split(",")]


def mapped_names(pairs: Pairs, roles: Sequence[str] = ()) -> set[str]:
    """The names that `--map` may be asking for, for any target or for these roles."""
    sources = [source for target, source in pairs if not roles or _meaning(target).role in roles]
    every = {piece for source in sources for piece in (source, *_pieces(source))}
    return every | {match[1] for piece in every if (match := _SLICE.fullmatch(piece))}


def _meaning(target: str) -> Meaning:
    head = target.partition("/")[0]
    if head == "next_observation":
        return Meaning("next", target.removeprefix("next_"))
    if target in _ROLES:
        return Meaning(_ROLES[target])
    return Meaning(head if head in ("observation", "action", "reward") else "info", target)


def joined_columns(arrays: Mapping[str, Rows], kept: set[str]) -> dict[str, Rows]:
    """Columns such as `obs_0` to `obs_7` as one array, `obs`, unless one is to be `kept` apart."""
    families: dict[str, dict[int, str]] = defaultdict(dict)
    for key, rows in arrays.items():
        if (match := _COLUMN.fullmatch(key)) and len(rows.shape) == 1:
            families[match[1]][int(match[2])] = key
    taken = {names.role_of(key) for key in arrays if not _COLUMN.fullmatch(key)}
    result = dict(arrays)
    for name, keys in families.items():
        numbers, role = sorted(keys), names.role_of(name)
        columns = [arrays[keys[number]] for number in numbers]
        is_run = numbers[0] < 2 and numbers[-1] - numbers[0] == len(numbers) - 1
        is_wanted = name in kept or (role in names.STEP_ROLES and role not in taken)
        are_numbers = all(is_numeric(rows) or problem_of(rows) for rows in columns)
        if not is_run or not is_wanted or not are_numbers or name in arrays:
            continue
        # `s1` and `s2` may also be a state and the next.
        is_pair = numbers == [1, 2] and not any(map(problem_of, columns))
        if is_pair and role != "action" and share_following([(columns[0], columns[1])]) > 0.5:
            continue
        if kept.isdisjoint(keys.values()):
            for key in keys.values():
                del result[key]
            result[name] = side_by_side(columns)
    return result


class Labels:
    """The meanings of a file's arrays. They are settled once, and hold for all its parts."""

    def __init__(self, pairs: Pairs, is_lenient: bool = False) -> None:
        self._is_lenient = is_lenient
        self._pairs, self._asked = pairs, mapped_names(pairs)
        self._known: dict[tuple[str, ...], dict[str, Meaning]] = {}
        self._places: dict[str, Meaning] | None = None
        self.notes: dict[Note, None] = {}

    def __call__(self, arrays: Mapping[str, Rows]) -> tuple[dict[str, Rows], dict[str, Meaning]]:
        """The arrays, with those that `--map` makes of others, and the meanings that they have."""
        joined = joined_columns(arrays, self._asked)
        made, given, used = dict[str, Rows](), dict[str, Meaning](), set[str]()
        absent = []
        for target, source in self._pairs:
            found = list(_sources(joined, source, used))
            if not found:
                absent.append((target, source))
            for rest, rows in found:
                meaning, key = _meaning(target), source + rest
                while key in made:  # it has several targets
                    key += " "
                made[key] = rows
                given[key] = meaning._replace(field=meaning.field and meaning.field + rest)
        others = {key: rows for key, rows in joined.items() if key not in used}
        if (guessed := self._known.get(tuple(joined))) is None:
            guessed = self._known[tuple(joined)] = self._guess(joined, others, given)
        for target, source in absent:
            is_usual = any(each[:2] == _meaning(target)[:2] for each in guessed.values())
            if not is_usual or not set("[,").isdisjoint(source):
                cause = f"has no {source!r} for --map {target}={source}"
                held = list_some(list(map(repr, joined)), 12)
                hint = f"{did_you_mean(source, joined)} It has {held}"
                raise MalformedError(cause, hint.strip())
            text = f"Files with no {source!r}, where {target} was found by its usual name"
            self.notes[Note(text, 1, warning=True)] = None
        return others | made, guessed | given

    def _guess(
        self, arrays: dict[str, Rows], others: dict[str, Rows], given: dict[str, Meaning]
    ) -> dict[str, Meaning]:
        # In a table beside other observations, a `frame` is a number.
        numbers = [k for k in others if k.lower() == "frame" and others[k].dtype.kind in "iu"]
        keys = [key for key in others if key not in numbers or len(others[key].shape) > 1]
        found = names.meanings(keys, given.values())
        if earlier := [key for key in keys if names.role_of(key) == "previous"]:
            found = self._beside_earlier(earlier, keys, found, given)
        roles = {each.role for each in (*found.values(), *given.values())}
        if "observation" not in roles and "action" in roles:
            found |= _cameras({key: rows for key, rows in others.items() if key not in found})
        is_named = any(meaning.role in names.STEP_ROLES for meaning in found.values())
        if is_named or not any(map(positions.is_position, arrays)):
            return found
        if self._places is None:
            try:
                self._places = positions.by_position(arrays)
            except MalformedError:
                if not given:
                    raise
                self._places = positions.states(arrays)
        roles = {each.role for each in given.values()}
        roles |= {"done", "not done"} if roles & {"done", "terminated"} else set()
        mine = {
            k: each for k, each in self._places.items() if k in others and each.role not in roles
        }
        if any(given.get(k, e).role != e.role == "observation" for k, e in self._places.items()):
            mine = {}  # the first item is something else, so the order is none of the usual ones
        if mine and not given and not any(each.role == "next" for each in mine.values()):
            text = "Items with no name were taken in the usual order. If it is another, pass --map"
            self.notes[Note(text, warning=True)] = None
        return found | mine

    def _beside_earlier(
        self,
        earlier: list[str],
        keys: list[str],
        found: dict[str, Meaning],
        given: dict[str, Meaning],
    ) -> dict[str, Meaning]:
        """`prev_obs` may be where the action was taken, or only history. No data can tell."""
        later = next((key for key, each in found.items() if each.role == "next"), None)
        if later is None or earlier[0] not in found or names.role_of(later) == "next":
            return found
        if self._is_lenient and names.is_exact(later):
            found = names.meanings([key for key in keys if key not in earlier], given.values())
        ours, other = (earlier[0], later) if earlier[0] in found else (later, earlier[0])
        text = f"Actions were taken to follow {ours!r}. If not, pass --map observation={other}"
        self.notes[Note(text, warning=True)] = None
        return found


def _cameras(arrays: Mapping[str, Rows]) -> dict[str, Meaning]:
    """Where nothing is called an observation, images are."""
    keys = [
        k
        for k, rows in arrays.items()
        if rows.dtype == "uint8" and min(rows.shape[1:3] or (0,)) >= 8
    ]
    keys = [key for key in keys if len(arrays[key].shape) > 2]
    names = {key: "observation" if len(keys) == 1 else f"observation/{key}" for key in keys}
    return {key: Meaning("observation", name) for key, name in names.items()}


def _sources(arrays: Mapping[str, Rows], source: str, used: set[str]) -> Iterator[tuple[str, Rows]]:
    """The arrays that a source names, each with its path under that name."""
    if under := [key for key in arrays if is_under(key, source)]:
        used.update(under)
        yield from ((key.removeprefix(source), arrays[key]) for key in under)
        return
    columns = [_piece(arrays, piece, used) for piece in _pieces(source)]
    found = [rows for rows in columns if rows is not None]
    if len(found) == len(columns):
        yield "", found[0] if len(found) == 1 else side_by_side(found)


def _piece(arrays: Mapping[str, Rows], piece: str, used: set[str]) -> Rows | None:
    match = None if piece in arrays else _SLICE.fullmatch(piece)
    if (rows := arrays.get(name := match[1] if match else piece)) is None:
        return None
    used.add(name)
    if not match or problem_of(rows):
        return rows
    width = rows.shape[-1] if rows.shape[1:] else 0
    one, start, stop = (int(text) if text else None for text in match.groups()[1:])
    is_outside = any(abs(end or 0) > width for end in (start, stop))
    if not range(width)[start:stop] or is_outside or not -width <= (one or 0) < width:
        cause = f"--map asks for {piece}, and {name!r} has the shape {rows.shape}"
        raise ArgumentError(cause, remedy="Give a slice of its last axis")
    return within_rows(rows, ..., slice(start, stop) if one is None else one)
