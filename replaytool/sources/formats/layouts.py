"""The code that is shared by the formats which are only a layout of arrays.

Each of those formats states its layout as a `Recipe`. Most of them check their own arrays, because
their errors can name what the library writes, and then call this module in place of `recipe.apply`.
The sources in their recipes are plain names, so no character in a file's keys has a meaning here.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, cast

import numpy as np

from replaytool.fields import Array, is_observation, is_under
from replaytool.sources.base import End, Event, Note, Options
from replaytool.sources.decoders.rows import AnyRows, Rows, cut, length_of
from replaytool.sources.infer import names
from replaytool.sources.infer.choices import Inference
from replaytool.sources.naming import as_columns, field_for
from replaytool.sources.recipe.alignment import with_final_rows
from replaytool.sources.recipe.boundaries import Boundaries
from replaytool.sources.recipe.choices import Labelled
from replaytool.sources.recipe.fields import meaning_of_target, pairs_of
from replaytool.sources.recipe.reading import Reading
from replaytool.sources.recipe.schema import Recipe
from replaytool.sources.recipe.sorting import make_reading
from replaytool.sources.recipe.split import Table, split


def fields_of(keys: Iterable[str], recipe: Recipe, **aliases: str) -> dict[str, str]:
    """Return the field for each key, which is under `info` unless the recipe names the key.

    `aliases` gives the fields for other spellings of the recipe's sources.
    """
    heads = {source: field for field, source in recipe.fields.items() if source} | aliases
    return {key: field_for(key, heads) for key in keys}


def reading_of(arrays: Mapping[str, Rows], recipe: Recipe) -> Reading:
    """Return a file's arrays, sorted as a recipe says.

    If the file has an array that the library does not write, the meanings are inferred instead.
    """
    meanings = {source: meaning_of_target(target) for target, source in pairs_of(recipe)}
    if arrays.keys() <= meanings.keys():
        return make_reading(arrays, {key: meanings[key] for key in arrays})
    guessed = Labelled(arrays, names.meanings(arrays))
    return make_reading(arrays, Inference(Options(), is_lenient=True).confirm(guessed))


class EpisodeArrays(NamedTuple):
    """The arrays of one episode, sorted by what becomes of them.

    Attributes:
        columns: The arrays to store, by field name.
        next_observations: The next observations, under the field names of the observations.
        per_episode: The arrays that may become metadata, by key.
        misfits: The keys of the wanted fields that have the wrong number of rows.
        notes: Notes on the fields that were renamed.
    """

    columns: dict[str, Rows]
    next_observations: dict[str, Rows]
    per_episode: dict[str, Rows]
    misfits: list[str]
    notes: tuple[Note, ...]


def sort_episode(
    arrays: Mapping[str, Rows],
    fields: Mapping[str, str],
    per_step: Collection[str],
    constant: Collection[str],
    options: Options,
) -> EpisodeArrays:
    """Sort the arrays of one episode, given the field that `fields_of` chose for each.

    `per_step` has the keys whose number of rows is right, and `constant` those that are never
    fields. An array under `info` that has another number of rows describes the whole episode.
    """
    preferred = {}
    next_observations = {}
    per_episode = {}
    misfits = []
    for key, field in fields.items():
        name = field.removeprefix("next_")
        if key in constant or (key not in per_step and is_under(name, "info")):
            per_episode[key] = arrays[key]
        elif key not in per_step:
            if options.needs(name):
                misfits.append(key)
        elif name != field:
            next_observations[name] = arrays[key]
        else:
            preferred[key] = name
    columns, notes = as_columns(arrays, preferred)
    return EpisodeArrays(columns, next_observations, per_episode, misfits, notes)


def unfinished(last: Array) -> Boundaries:
    """Return boundaries at the marked rows, where episodes are neither terminated nor truncated."""
    return Boundaries(last, np.zeros_like(last), np.zeros_like(last))


def episodes(
    table: Table, recipe: Recipe, ids: Iterator[str], metadata: Mapping[str, Any] | None = None
) -> Iterator[Event]:
    """Yield the episodes of a table, after applying the recipe's `last_row` and `shift`.

    An episode that has only a final observation still takes an id. It gets an `End` with no steps
    before it, which the conversion reports as an empty episode.
    """
    last = table.boundaries.last
    if recipe.last_row == "final_observation" and len(last):
        lengths = np.diff(np.flatnonzero(np.r_[last[:-1], True]), prepend=-1).tolist()
        length_by_id = dict(zip(ids, lengths, strict=False))
        yield from (End(name) for name, length in length_by_id.items() if length == 1)
        ids = (name for name, length in length_by_id.items() if length > 1)
        table = with_final_rows(table.columns, table.boundaries, recipe.shift)
    yield from split([table], ids, metadata)


def one_episode(
    name: str,
    columns: Mapping[str, AnyRows],
    length: int,
    recipe: Recipe,
    metadata: Mapping[str, Any] | None = None,
    next_observations: Mapping[str, Rows] | None = None,
    ending: tuple[bool, bool] = (False, False),
) -> Iterator[Event]:
    """Return the events of the episode in the first `length` rows of some columns.

    Its final observation is the last of any `next_observations`, or the row that the observations
    have beyond `length`. `ending` says whether it was terminated, and whether it was truncated.
    """
    if not length:
        return iter([End(name)])
    # A slice of images may be their JPEG files, which `split` passes on without looking at them.
    rows = cast(Mapping[str, Rows], columns)
    final = cut(next_observations or {}, slice(length - 1, length))
    observed = {field: rows[field] for field in rows if is_observation(field)}
    if set(map(length_of, observed.values())) == {length + 1}:
        final = cut(observed, slice(length, length + 1))
    flags = np.zeros((3, length), bool)
    flags[:, -1] = True, *ending
    table = Table(rows, Boundaries(*flags), final_observations=final)
    return episodes(table, recipe, iter([name]), metadata)
