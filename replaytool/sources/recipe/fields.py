"""Finding the arrays that a recipe's fields and boundaries, or `--map`, refer to.

Both are read as `(target, source)` pairs. A source may be a name, a slice such as `data[:3]`, or
several of those separated by commas. The name `obs` also stands for columns such as `obs_0` to
`obs_7`.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from replaytool.errors import ArgumentError, did_you_mean
from replaytool.fields import is_under
from replaytool.sources.containers.quoting import quoted, quoted_list, shortened
from replaytool.sources.decoders.rows import Rows, length_of
from replaytool.sources.decoders.views import (
    is_numeric,
    picked,
    problem_of,
    row_of,
    side_by_side,
    within_rows,
)
from replaytool.sources.errors import MalformedError
from replaytool.sources.recipe.roles import INVERTED, STEP_ROLES, Meaning, Role, keys_with_role
from replaytool.sources.recipe.schema import BOUNDARY_ROLES, MAP_BOUNDARIES, Recipe

Pairs = Sequence[tuple[str, str]]

# This starts each target that only a recipe can give. No target of `--map` may start with it.
RECIPE_ONLY = "/"
# In front of a source of flags, as in `done=~mask`, this inverts them.
INVERSE = "~"
# A source such as `data[3]`, `data[1:-1]` or `data[1::3]`.
_SLICE = re.compile(r"(.+)\[(?:(-?\d+)|(-?\d*):(-?\d*)(?::([1-9]\d*)?)?)\]")
# A numbered column such as `obs_3`, `obs[3]` or `obs2_3`, as its name and its number.
_NUMBERED_COLUMN = re.compile(r"(.*?[^\d\s_./\[-](?:[12](?=[_.\[]))?)[-_. \[]?(\d+)\]?")
_STEP_TARGETS = {"observation": Role.OBSERVATION, "action": Role.ACTION, "reward": Role.REWARD}


class Resolved(NamedTuple):
    """A file's arrays, once the sources of some pairs have been looked up in them.

    Attributes:
        mapped: The arrays that the sources refer to, with any slices taken and columns joined.
        meanings: The meaning of each of those.
        others: The arrays that no source refers to.
        missing: The pairs whose source the file lacks.
    """

    mapped: dict[str, Rows]
    meanings: dict[str, Meaning]
    others: dict[str, Rows]
    missing: Pairs


def pairs_of(recipe: Recipe) -> Pairs:
    """Return the pairs for a recipe's fields and boundaries, if they name arrays."""
    pairs = [
        (RECIPE_ONLY + target if is_under(target, "final_observation") else target, source)
        for target, source in recipe.fields.items()
        if source is not None
    ]
    for kind, sources in recipe.boundaries.items():
        target = kind if kind in MAP_BOUNDARIES else RECIPE_ONLY + kind
        pairs += [(target, source) for source in sources or () if isinstance(source, str)]
    return pairs


def _split_source(source: str) -> list[str]:
    return [piece.strip() for piece in source.split(",")]


def mapped_names(pairs: Pairs, roles: Sequence[Role] = ()) -> set[str]:
    """Return every array name that `--map` may refer to, for any target or only for these roles."""
    sources = [
        source for target, source in pairs if not roles or meaning_of_target(target).role in roles
    ]
    pieces = {piece for source in sources for piece in (source, *_split_source(source))}
    pieces |= {piece.removeprefix(INVERSE) for piece in pieces}
    return pieces | {match[1] for match in map(_SLICE.fullmatch, pieces) if match}


def meaning_of_target(target: str) -> Meaning:
    """Return the meaning that a pair's target gives to its source."""
    head = target.partition("/")[0]
    if head == "next_observation":
        return Meaning(Role.NEXT, target.removeprefix("next_"))
    if is_under(target, f"{RECIPE_ONLY}final_observation"):
        return Meaning(Role.FINAL, target.removeprefix(f"{RECIPE_ONLY}final_"))
    if target in MAP_BOUNDARIES or target.startswith(RECIPE_ONLY):
        return Meaning(BOUNDARY_ROLES[target.removeprefix(RECIPE_ONLY)])
    return Meaning(_STEP_TARGETS.get(head, Role.INFO), target)


def default_field(key: str) -> str:
    """Return the field for an array that has no role. Both `x` and `infos/x` become `info/x`."""
    head, _, rest = key.partition("/")
    return f"info/{rest}" if rest and head.lower() in ("info", "infos") else f"info/{key}"


def is_numbered_column(key: str) -> bool:
    """Return whether a key is a name and a number, as `obs_3` is."""
    return _NUMBERED_COLUMN.fullmatch(key) is not None


def numbered_columns(arrays: Mapping[str, Rows], mapped: set[str]) -> dict[str, dict[int, str]]:
    """Return the keys of each series of columns that could be joined, by its name and number.

    The columns stay apart if one of them is among the `mapped` names.
    """
    series: dict[str, dict[int, str]] = defaultdict(dict)
    for key, rows in arrays.items():
        match = _NUMBERED_COLUMN.fullmatch(key)
        if match and len(rows.shape) == 1:
            series[match[1]][int(match[2])] = key
    return {
        name: dict(sorted(keys.items()))
        for name, keys in series.items()
        if name not in arrays
        and min(keys) < 2
        and max(keys) - min(keys) == len(keys) - 1
        and mapped.isdisjoint(keys.values())
        and all(is_numeric(arrays[key]) or problem_of(arrays[key]) for key in keys.values())
    }


def join_columns(
    arrays: Mapping[str, Rows], mapped: set[str], wanted: set[str] | None = None
) -> dict[str, Rows]:
    """Return the arrays with each `mapped` or `wanted` series of columns joined into one."""
    result = dict(arrays)
    for name, keys in numbered_columns(arrays, mapped).items():
        if name in mapped or name in (wanted or ()):
            result[name] = side_by_side([result.pop(key) for key in keys.values()])
    return result


def resolve_pairs(arrays: Mapping[str, Rows], pairs: Pairs) -> Resolved:
    """Look up the source of each pair in a file's arrays."""
    mapped: dict[str, Rows] = {}
    meanings: dict[str, Meaning] = {}
    used_keys: set[str] = set()
    missing = []
    for target, source in pairs:
        meaning = meaning_of_target(target)
        if meaning.role in INVERTED and source[0] == INVERSE and source not in arrays:
            meaning = Meaning(INVERTED[meaning.role])
            source = source[1:]
        matches = list(_resolve_source(arrays, source, used_keys))
        if not matches:
            missing.append((target, source))
        for subpath, rows in matches:
            key = source + subpath
            while key in mapped:  # a source with several targets needs a key for each
                key += " "
            mapped[key] = rows
            meanings[key] = meaning.with_subpath(subpath)
    others = {key: rows for key, rows in arrays.items() if key not in used_keys}
    return Resolved(mapped, meanings, others, missing)


def without_batch_axes(
    arrays: Mapping[str, Rows], meanings: Mapping[str, Meaning]
) -> Mapping[str, Rows]:
    """Return the arrays, with any step data of shape (1, T, ...) made (T, ...) like the rest.

    That array could not be read otherwise, because it has one row where the others have T.
    """
    lengths = {key: length_of(arrays[key]) for key in keys_with_role(meanings, *STEP_ROLES)}
    longest = max(lengths.values(), default=0)
    batched = {
        key: row_of(arrays[key], 0)
        for key, length in lengths.items()
        if length == 1 and longest > 2 and arrays[key].shape[1:2] in ((longest,), (longest + 1,))
    }
    return {**arrays, **batched} if batched else arrays


def missing_source_error(source: str, purpose: str, arrays: Mapping[str, Rows]) -> MalformedError:
    """Return the error for a source that is not among the arrays. `purpose` says what needs it."""
    suggestion = shortened(did_you_mean(source, arrays), 100)
    choices = f"Its arrays are {quoted_list(arrays, 12)}" if arrays else "It has no arrays"
    cause = f"the file has no {quoted(source)} for {purpose}"
    return MalformedError(cause, f"{suggestion} {choices}".strip())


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
