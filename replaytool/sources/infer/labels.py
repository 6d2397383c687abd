"""Guessing the meaning of each array that `--map` does not name.

The arrays are recognised by their names in `names`, or by their positions in a tuple in `tuples`.
"""

from collections.abc import Mapping
from typing import NamedTuple

from replaytool.sources.base import Note
from replaytool.sources.containers.quoting import map_option, quoted
from replaytool.sources.decoders.rows import Rows, length_of
from replaytool.sources.decoders.views import preview, problem_of, size_of
from replaytool.sources.errors import MalformedError
from replaytool.sources.infer import names, tuples
from replaytool.sources.infer.measures import continuity
from replaytool.sources.recipe import fields
from replaytool.sources.recipe.roles import (
    STEP_ROLES,
    Meaning,
    Role,
    keys_with_role,
)
from replaytool.sources.recipe.sorting import match_batch_axes

# Together, these are keys that a player presses, and not an action, a state and a done flag.
_KEYBOARD = frozenset("wasd")
# In fewer steps than this, some other item may equal the next states by chance.
_STEPS_FOR_PROOF = 8


class Guessed(NamedTuple):
    """Some meanings, the warnings to give if they are used, and whether the data proves them."""

    meanings: dict[str, Meaning]
    notes: tuple[Note, ...] = ()
    is_proven: bool = False


def join_numbered_columns(arrays: Mapping[str, Rows], mapped: set[str]) -> dict[str, Rows]:
    """Return the arrays with columns such as `obs_0` to `obs_7` joined into one array, `obs`."""
    series = fields.numbered_columns(arrays, mapped)
    if not series:
        return dict(arrays)
    taken_roles = {names.role_of(key) for key in arrays if not fields.is_numbered_column(key)}
    wanted = set()
    for name, keys in series.items():
        role = names.role_of(name)
        columns = [arrays[key] for key in keys.values()]
        # `s1` and `s2` may also be a state and the next state.
        is_pair = (
            list(keys) == [1, 2] and role is not Role.ACTION and not any(map(problem_of, columns))
        )
        if role not in STEP_ROLES or role in taken_roles:
            continue
        if not is_pair or continuity([(columns[0], columns[1])]) <= 0.5:
            wanted.add(name)
    return fields.join_columns(arrays, mapped, wanted)


def by_name(resolved: fields.Resolved, is_lenient: bool) -> Guessed:
    """Return the meanings that their names suggest for the arrays that `--map` left."""
    explicit = resolved.meanings
    keys = [key for key, rows in resolved.others.items() if not _is_frame_number(key, rows)]
    if _KEYBOARD.issubset(key.lower() for key in keys):
        keys = [key for key in keys if key.lower() not in _KEYBOARD]
    # An array such as `last_obs` that has a row for each episode is not a previous observation.
    longest = max(
        (length_of(resolved.others[key]) for key in keys if names.role_of(key) in STEP_ROLES),
        default=0,
    )
    keys = [
        key
        for key in keys
        if names.role_of(key) is not Role.PREVIOUS or length_of(resolved.others[key]) >= longest - 1
    ]
    found, notes, _ = _choose_observation(keys, explicit, is_lenient)
    roles = {meaning.role for meaning in (*found.values(), *explicit.values())}
    if Role.OBSERVATION not in roles and Role.ACTION in roles:
        unknown = {key: rows for key, rows in resolved.others.items() if key not in found}
        found |= _images_as_observations(unknown)
    return Guessed(found, notes)


def _choose_observation(
    keys: list[str], explicit: Mapping[str, Meaning], is_lenient: bool
) -> Guessed:
    """Return the keys' meanings, with a warning if both `prev_obs` and `obs` are among them.

    The action may have been chosen from `prev_obs`, or that may only be history. Nothing in the
    data can tell. A lenient reader takes it for history if the other name is an exact one.
    """
    found = names.meanings(keys, explicit.values())
    previous_keys = [key for key in keys if names.role_of(key) is Role.PREVIOUS]
    previous = next(iter(previous_keys), "")
    current = next(iter(keys_with_role(found, Role.NEXT)), None)
    if current is None or previous not in found or names.role_of(current) is Role.NEXT:
        return Guessed(found)
    if is_lenient and names.is_exact(current):
        found = names.meanings([key for key in keys if key not in previous_keys], explicit.values())
    chosen, other = (previous, current) if previous in found else (current, previous)
    text = (
        f"{quoted(chosen)} was read as the observation from which each action was chosen. If "
        f"that is {quoted(other)}, pass {map_option('observation', other)}"
    )
    return Guessed(found, (Note(text, warning=True, code="ambiguous-observation"),))


def by_position(arrays: Mapping[str, Rows], resolved: fields.Resolved) -> Guessed:
    """Return the meanings of those items of a tuple that `--map` has not settled."""
    explicit = resolved.meanings
    proven = tuples.observations_only(arrays)
    usual = (
        _confirmed_positions(arrays, explicit, proven) if explicit else tuples.by_position(arrays)
    )
    for key in keys_with_role(usual, Role.OBSERVATION):
        if key in explicit and explicit[key].role is not Role.OBSERVATION:
            return Guessed({})  # the first item is something else, so this is no usual order
    taken_roles = {meaning.role for meaning in explicit.values()}
    if not taken_roles.isdisjoint((Role.DONE, Role.TERMINATED, Role.NOT_DONE, Role.NOT_TERMINATED)):
        taken_roles |= {Role.DONE, Role.NOT_DONE}
    guessed = {
        key: meaning
        for key, meaning in usual.items()
        if key in resolved.others and meaning.role not in taken_roles
    }
    notes = []
    for key in keys_with_role(guessed, Role.DONE):
        flags = preview(arrays[key])[0]
        if tuples.is_mostly_true(flags) and not flags.all():
            text = (
                f"Item {key} is true at most steps, and was read as done. If it means that the "
                f"episode goes on, pass {map_option('done', fields.INVERSE + key)}, and name the "
                "other items with --map too"
            )
            notes.append(Note(text, warning=True, code="mostly-done"))
    if guessed and not keys_with_role(usual, Role.NEXT):
        text = (
            "The arrays have no names, so they were read in the usual order, which starts with "
            "the observation and the action. If yours differs, give their positions, as in "
            "--map observation=1 --map action=0 --map reward=2"
        )
        notes.append(Note(text, warning=True, code="assumed-tuple-order"))
    is_long = any(length_of(arrays[key]) >= _STEPS_FOR_PROOF for key in proven)
    return Guessed(guessed, tuple(notes), is_proven=is_long and not notes)


def _confirmed_positions(
    arrays: Mapping[str, Rows], explicit: Mapping[str, Meaning], proven: dict[str, Meaning]
) -> dict[str, Meaning]:
    """Return what the data shows about a tuple's items, for a user who has passed `--map`.

    A usual order is used only if `--map` gives no item a role that contradicts it. It must also be
    confirmed, by the `proven` states and next states, or by `--map` giving both the
    observation and the action.
    """
    if not proven and not {Role.OBSERVATION, Role.ACTION} <= {
        each.role for each in explicit.values()
    }:
        return {}
    try:
        usual = tuples.by_position(arrays)
    except MalformedError:
        return proven
    given = {key: each.role for key, each in explicit.items() if each.role in STEP_ROLES}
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
        return {keys[0]: Meaning(Role.OBSERVATION, "observation")}
    return {key: Meaning(Role.OBSERVATION, f"observation/{key}") for key in keys}


def without_mismatched_next(
    arrays: Mapping[str, Rows], meanings: Mapping[str, Meaning]
) -> Mapping[str, Meaning]:
    """Drop the guessed next observations, unless they match all the observations in shape."""
    doubtful = [key for key in keys_with_role(meanings, Role.NEXT) if not meanings[key].is_sure]
    if not doubtful:
        return meanings
    arrays = match_batch_axes(arrays, meanings)

    def shapes(role: Role) -> dict[str, tuple[int, ...]]:
        return {meanings[key].field: arrays[key].shape for key in keys_with_role(meanings, role)}

    if shapes(Role.OBSERVATION) == shapes(Role.NEXT):
        return meanings
    return {key: meaning for key, meaning in meanings.items() if key not in doubtful}


def with_offsets(
    arrays: Mapping[str, Rows], meanings: Mapping[str, Meaning], length: int
) -> dict[str, Meaning]:
    """Return the meanings, after telling flags on first steps from the numbers of first rows.

    Names such as `episode_starts` are used for both, but only flags have a row for each step.
    """
    result = dict(meanings)
    for key in keys_with_role(meanings, Role.FIRST, Role.STARTS):
        rows, meaning = arrays[key], meanings[key]
        if length_of(rows) == length:
            if meaning.role is Role.STARTS:
                del result[key]
        elif not meaning.is_sure or (
            1 < size_of(rows) == length_of(rows) < length and rows.dtype.kind in "iu"
        ):
            result[key] = meaning._replace(role=Role.STARTS)
    return result
