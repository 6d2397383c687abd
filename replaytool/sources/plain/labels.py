"""Giving each array its meaning, such as observation, action or done flag.

`--map TARGET=SOURCE` comes first. Its source may be a name, a slice such as `data[:3]`, or several
of those separated by commas. The remaining arrays are guessed from their names by `names`, or from
their positions in a tuple by `positions`. `reader` makes one `Labels` for each file.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from replaytool.errors import ArgumentError, did_you_mean
from replaytool.fields import is_under
from replaytool.sources.base import Note
from replaytool.sources.containers.quoting import map_option, quoted, quoted_list, shortened
from replaytool.sources.decoders.rows import Rows
from replaytool.sources.decoders.views import (
    is_numeric,
    picked,
    preview,
    problem_of,
    side_by_side,
    within_rows,
)
from replaytool.sources.errors import MalformedError
from replaytool.sources.plain import names, positions
from replaytool.sources.plain.evidence import continuity
from replaytool.sources.plain.names import Meaning
from replaytool.sources.recipe import BOUNDARY_ROLES, MAP_BOUNDARIES, RECIPE_ONLY

# The `(target, source)` of each `--map`.
Pairs = Sequence[tuple[str, str]]

# In front of a source of flags, as in `done=~mask`, this inverts them.
INVERSE = "~"
# A source such as `data[3]`, `data[1:-1]` or `data[1::3]`.
_SLICE = re.compile(r"(.+)\[(?:(-?\d+)|(-?\d*):(-?\d*)(?::([1-9]\d*)?)?)\]")
# A numbered column such as `obs_3`, `obs[3]` or `obs2_3`, as its name and its number.
_NUMBERED_COLUMN = re.compile(r"(.*?[^\d\s_./\[-](?:[12](?=[_.\[]))?)[-_. \[]?(\d+)\]?")


def _split_source(source: str) -> list[str]:
    return [piece.strip() for piece in source.split(",")]


def mapped_names(pairs: Pairs, roles: Sequence[str] = ()) -> set[str]:
    """Return every array name that `--map` may refer to, for any target or only for these roles."""
    sources = [
        source for target, source in pairs if not roles or _meaning_of_target(target).role in roles
    ]
    pieces = {piece for source in sources for piece in (source, *_split_source(source))}
    pieces |= {piece.removeprefix(INVERSE) for piece in pieces}
    return pieces | {match[1] for match in map(_SLICE.fullmatch, pieces) if match}


def _meaning_of_target(target: str) -> Meaning:
    head = target.partition("/")[0]
    if head == "next_observation":
        return Meaning("next", target.removeprefix("next_"))
    if is_under(target, f"{RECIPE_ONLY}final_observation"):
        return Meaning("final", target.removeprefix(f"{RECIPE_ONLY}final_"))
    if target in MAP_BOUNDARIES or target.startswith(RECIPE_ONLY):
        return Meaning(BOUNDARY_ROLES[target.removeprefix(RECIPE_ONLY)])
    return Meaning(head if head in ("observation", "action", "reward") else "info", target)


def join_numbered_columns(arrays: Mapping[str, Rows], mapped: set[str]) -> dict[str, Rows]:
    """Return the arrays with columns such as `obs_0` to `obs_7` joined into one array, `obs`.

    The columns stay apart if `--map` refers to one of them.
    """
    families: dict[str, dict[int, str]] = defaultdict(dict)
    for key, rows in arrays.items():
        match = _NUMBERED_COLUMN.fullmatch(key)
        if match and len(rows.shape) == 1:
            families[match[1]][int(match[2])] = key
    taken_roles = {names.role_of(key) for key in arrays if not _NUMBERED_COLUMN.fullmatch(key)}
    result = dict(arrays)
    for name, keys in families.items():
        numbers = sorted(keys)
        role = names.role_of(name)
        columns = [arrays[keys[number]] for number in numbers]
        are_consecutive = numbers[0] < 2 and numbers[-1] - numbers[0] == len(numbers) - 1
        is_wanted = name in mapped or (role in names.STEP_ROLES and role not in taken_roles)
        are_numeric = all(is_numeric(rows) or problem_of(rows) for rows in columns)
        if not are_consecutive or not is_wanted or not are_numeric or name in arrays:
            continue
        # `s1` and `s2` may also be a state and the next state.
        is_pair = numbers == [1, 2] and not any(map(problem_of, columns))
        if is_pair and role != "action" and continuity([(columns[0], columns[1])]) > 0.5:
            continue
        if mapped.isdisjoint(keys.values()):
            for key in keys.values():
                del result[key]
            result[name] = side_by_side(columns)
    return result


class Labels:
    """A function that gives a file's arrays their meanings, and remembers its guesses.

    A file that keeps its episodes apart is labelled once for each, and the memory ensures that they
    are all read in the same way. `notes` is an ordered set of the notes that have been made. With
    `has_recipe`, the pairs say everything, and nothing is guessed.
    """

    def __init__(self, pairs: Pairs, is_lenient: bool, has_recipe: bool) -> None:
        self._has_recipe = has_recipe
        self._is_lenient = is_lenient
        self._pairs = pairs
        self._mapped = mapped_names(pairs)
        self._guesses_by_keys: dict[tuple[str, ...], dict[str, Meaning]] = {}
        self._by_position: dict[str, Meaning] | None = None
        self.notes: dict[Note, None] = {}

    def __call__(self, arrays: Mapping[str, Rows]) -> tuple[dict[str, Rows], dict[str, Meaning]]:
        """Return the arrays, with those that `--map` slices or joins, and the meanings found."""
        joined = join_numbered_columns(arrays, self._mapped)
        mapped_arrays: dict[str, Rows] = {}
        explicit: dict[str, Meaning] = {}
        used_keys: set[str] = set()
        unmatched_pairs = []
        for target, source in self._pairs:
            meaning = _meaning_of_target(target)
            if target in ("done", "terminated") and source[0] == INVERSE and source not in joined:
                meaning = Meaning(f"not {target}")
                source = source[1:]
            matches = list(_resolve_source(joined, source, used_keys))
            if not matches:
                unmatched_pairs.append((target, source))
            for subpath, rows in matches:
                key = source + subpath
                while key in mapped_arrays:  # a source with several targets needs a key for each
                    key += " "
                mapped_arrays[key] = rows
                explicit[key] = meaning.with_subpath(subpath)
        unmapped = {key: rows for key, rows in joined.items() if key not in used_keys}
        keys = tuple(joined)
        if keys not in self._guesses_by_keys:
            self._guesses_by_keys[keys] = self._guess(joined, unmapped, explicit)
        guessed = self._guesses_by_keys[keys]
        for target, source in unmatched_pairs:
            self._report_unmatched(target, source, joined, guessed)
        return unmapped | mapped_arrays, guessed | explicit

    def _report_unmatched(
        self, target: str, source: str, arrays: Mapping[str, Rows], guessed: Mapping[str, Meaning]
    ) -> None:
        """Raise an error for a `--map` source that is absent, or warn if the target was guessed."""
        wanted = _meaning_of_target(target)
        if self._has_recipe and is_under(target, "info"):
            return  # some episodes may lack such a field
        was_guessed = any(
            (meaning.role, meaning.field) == (wanted.role, wanted.field)
            for meaning in guessed.values()
        )
        option = map_option(target, source)
        if not was_guessed or "[" in source or "," in source:
            suggestion = shortened(did_you_mean(source, arrays), 100)
            choices = f"Its arrays are {quoted_list(arrays, 12)}" if arrays else "It has no arrays"
            purpose = option
            if self._has_recipe:
                purpose = f"the recipe's {quoted(target.removeprefix(RECIPE_ONLY))}"
            cause = f"the file has no {quoted(source)} for {purpose}"
            raise MalformedError(cause, f"{suggestion} {choices}".strip())
        rest = (
            f"no {quoted(source)} for {option}, so {quoted(target)} was found by its usual name. "
            "If you did not expect that, check the spelling"
        )
        note = Note.counted(
            "map-source-missing", 1, f"file has {rest}", f"files have {rest}", warning=True
        )
        self.notes[note] = None

    def _guess(
        self, arrays: dict[str, Rows], unmapped: dict[str, Rows], explicit: dict[str, Meaning]
    ) -> dict[str, Meaning]:
        """Return the meanings of the `unmapped` arrays, by their names or else by position."""
        if self._has_recipe:
            return names.info_meanings(unmapped)
        keys = [key for key, rows in unmapped.items() if not _is_frame_number(key, rows)]
        found = names.meanings(keys, explicit.values())
        if previous_keys := [key for key in keys if names.role_of(key) == "previous"]:
            found = self._resolve_previous(previous_keys, keys, found, explicit)
        roles = {meaning.role for meaning in (*found.values(), *explicit.values())}
        if "observation" not in roles and "action" in roles:
            unknown = {key: rows for key, rows in unmapped.items() if key not in found}
            found |= _images_as_observations(unknown)
        has_named_steps = any(meaning.role in names.STEP_ROLES for meaning in found.values())
        if has_named_steps or not any(map(positions.is_position, arrays)):
            return found
        return found | self._guess_by_position(arrays, unmapped, explicit)

    def _guess_by_position(
        self, arrays: dict[str, Rows], unmapped: dict[str, Rows], explicit: dict[str, Meaning]
    ) -> dict[str, Meaning]:
        """Return the meanings of those items of a tuple that `--map` has not settled."""
        if self._by_position is None and explicit:
            self._by_position = _confirmed_positions(arrays, explicit)
        elif self._by_position is None:
            self._by_position = positions.by_position(arrays)
        for key in names.keys_with_role(self._by_position, "observation"):
            if key in explicit and explicit[key].role != "observation":
                return {}  # the first item is something else, so this is none of the usual orders
        taken_roles = {meaning.role for meaning in explicit.values()}
        if taken_roles & {"done", "terminated", "not done", "not terminated"}:
            taken_roles |= {"done", "not done"}
        guessed = {
            key: meaning
            for key, meaning in self._by_position.items()
            if key in unmapped and meaning.role not in taken_roles
        }
        for key in names.keys_with_role(guessed, "done"):
            flags = preview(arrays[key])[0]
            if len(flags) > 2 and 0.5 < flags.mean() < 1:
                text = (
                    f"Item {key} is true at most steps, and was read as done. If it means that the "
                    f"episode goes on, pass {map_option('done', INVERSE + key)}, and name the "
                    "other items with --map too"
                )
                self.notes[Note(text, warning=True, code="mostly-done")] = None
        if guessed and not names.keys_with_role(self._by_position, "next"):
            text = (
                "The arrays have no names, so they were read in the usual order, which starts with "
                "the observation and the action. If yours differs, give their positions, as in "
                "--map observation=1 --map action=0 --map reward=2"
            )
            self.notes[Note(text, warning=True, code="assumed-tuple-order")] = None
        return guessed

    def _resolve_previous(
        self,
        previous_keys: list[str],
        keys: list[str],
        found: dict[str, Meaning],
        explicit: dict[str, Meaning],
    ) -> dict[str, Meaning]:
        """Choose between keys such as `prev_obs` and `obs` as the observation, and warn.

        The action may have been chosen from `prev_obs`, or that may only be history. Nothing in the
        data can tell. A lenient reader takes it for history if the other name is an exact one.
        """
        previous = previous_keys[0]
        current = next(iter(names.keys_with_role(found, "next")), None)
        if current is None or previous not in found or names.role_of(current) == "next":
            return found
        if self._is_lenient and names.is_exact(current):
            other_keys = [key for key in keys if key not in previous_keys]
            found = names.meanings(other_keys, explicit.values())
        chosen, other = (previous, current) if previous in found else (current, previous)
        text = (
            f"{quoted(chosen)} was read as the observation from which each action was chosen. If "
            f"that is {quoted(other)}, pass {map_option('observation', other)}"
        )
        self.notes[Note(text, warning=True, code="ambiguous-observation")] = None
        return found


def _confirmed_positions(
    arrays: Mapping[str, Rows], explicit: Mapping[str, Meaning]
) -> dict[str, Meaning]:
    """Return what the data shows about a tuple's items, for a user who has passed `--map`.

    A usual order is used only if `--map` gives no item a role that contradicts it. It must also be
    confirmed, by next states that match the following states, or by `--map` giving both the
    observation and the action.
    """
    proven = positions.observations_only(arrays)
    if not proven and not {"observation", "action"} <= {each.role for each in explicit.values()}:
        return {}
    try:
        usual = positions.by_position(arrays)
    except MalformedError:
        return proven
    given = {key: each.role for key, each in explicit.items() if each.role in names.STEP_ROLES}
    agrees = all(key in usual and usual[key].role == role for key, role in given.items())
    return usual if agrees else proven


def _is_frame_number(key: str, rows: Rows) -> bool:
    """Return whether an array called `frame` holds integers that count frames, and not images."""
    return key.lower() == "frame" and rows.dtype.kind in "iu" and len(rows.shape) <= 1


def _images_as_observations(arrays: Mapping[str, Rows]) -> dict[str, Meaning]:
    """Label the arrays that look like images as observations, for a file that names none."""
    keys = [
        key
        for key, rows in arrays.items()
        if rows.dtype == "uint8" and len(rows.shape) > 2 and min(rows.shape[1:3]) >= 8
    ]
    if len(keys) == 1:
        return {keys[0]: Meaning("observation", "observation")}
    return {key: Meaning("observation", f"observation/{key}") for key in keys}


def _resolve_source(
    arrays: Mapping[str, Rows], source: str, used_keys: set[str]
) -> Iterator[tuple[str, Rows]]:
    """Yield the arrays that a `--map` source refers to, and add their keys to `used_keys`.

    Each comes with its path below the source, which is "" unless the source names a group.
    """
    if keys := [key for key in arrays if is_under(key, source)]:
        used_keys.update(keys)
        yield from ((key.removeprefix(source), arrays[key]) for key in keys)
        return
    columns = [_resolve_piece(arrays, piece, used_keys) for piece in _split_source(source)]
    present = [rows for rows in columns if rows is not None]
    if len(present) == len(columns):
        yield "", present[0] if len(present) == 1 else side_by_side(present)


def _resolve_piece(arrays: Mapping[str, Rows], piece: str, used_keys: set[str]) -> Rows | None:
    """Return the array or slice that one comma-separated piece names, or None if it is absent."""
    match = None if piece in arrays else _SLICE.fullmatch(piece)
    name = match[1] if match else piece
    rows = arrays.get(name)
    if rows is None:
        return None
    used_keys.add(name)
    if not match or problem_of(rows):
        return rows
    index, start, stop, step = (int(text) if text else None for text in match.groups()[1:])
    # A vector has no columns, but a stride can pick every nth of its rows.
    is_vector = len(rows.shape) == 1
    width = rows.shape[-1] if rows.shape and (step or not is_vector) else 0
    is_outside = any(abs(end or 0) > width for end in (start, stop))
    if not range(width)[start:stop] or is_outside or not -width <= (index or 0) < width:
        cause = f"--map asks for {shortened(piece)}, but {quoted(name)} has the shape {rows.shape}"
        if width:
            remedy = f"Give a slice of its last axis that is not empty and is within [0:{width}]"
        else:
            remedy = "It has no columns, so leave out the brackets, or give a stride such as [1::3]"
        raise ArgumentError(cause, remedy=remedy)
    if is_vector:
        return picked(rows, np.arange(*slice(start, stop, step).indices(width), dtype=np.int64))
    return within_rows(rows, ..., slice(start, stop, step) if index is None else index)
