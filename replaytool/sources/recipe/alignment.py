"""Pairing each action with the observation that it was chosen from, and finding final observations.

A store's row holds an observation and the action that followed it. Many loops instead log an action
with the observation that it led to, or log the final observation as if it were a step. Some keep
final observations in an array of their own. `apply` calls `align` once it knows where episodes end.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from replaytool.fields import is_observation, is_under
from replaytool.sources.base import Note
from replaytool.sources.containers.quoting import quoted
from replaytool.sources.decoders.compare import is_blank
from replaytool.sources.decoders.rows import Rows, length_of
from replaytool.sources.decoders.views import picked
from replaytool.sources.errors import MalformedError
from replaytool.sources.naming import distinct
from replaytool.sources.recipe.boundaries import Boundaries
from replaytool.sources.recipe.reading import Reading
from replaytool.sources.recipe.schema import Recipe
from replaytool.sources.recipe.split import Table
from replaytool.wording import counted


def align(
    reading: Reading, boundaries: Boundaries, recipe: Recipe, is_vectorised: bool
) -> tuple[Reading, Boundaries]:
    """Pair the observations with the actions and the episodes, as a recipe says."""
    num_episodes = int(boundaries.last[:-1].sum()) + 1
    if recipe.observation_after_action:
        effect = "each action was paired with the observation in the row before it"
        note = Note.counted(
            "observation-after-action",
            num_episodes,
            f"episode lost the action and reward of its first row, because {effect}",
            f"episodes lost the action and reward of their first rows, because {effect}",
        )
        shifted = reading.columns.keys() - reading.observed.keys()
        option = "--observation-after-action"
        return _take_last_rows(reading.with_notes(note), boundaries, shifted, option)
    if recipe.last_row == "final_observation":
        note = Note.counted(
            "last-rows-as-final-observations",
            num_episodes,
            "episode's last row became its final observation, and is not a step",
            "episodes' last rows became their final observations, and are not steps",
        )
        shifted = _shifted_fields(reading, recipe)
        option = '"last_row": "final_observation"'
        return _take_last_rows(reading.with_notes(note), boundaries, shifted, option)
    if reading.final_observations:
        return _fit_final_observations(reading, boundaries, is_vectorised), boundaries
    if recipe.breaks == "ignore":
        return _ignore_breaks(reading, boundaries), boundaries
    return reading, boundaries


def has_one_observation_per_row(reading: Reading) -> bool:
    """Return whether there are observations, and nothing else gives next or final ones."""
    lengths = set(map(length_of, reading.observed.values()))
    has_others = reading.next_observations or reading.final_observations
    return lengths == {reading.length} and not has_others


def with_final_rows(
    columns: Mapping[str, Rows], boundaries: Boundaries, shifted: Collection[str]
) -> Table:
    """Return a table whose final observations are those in each episode's last row.

    Each step takes the `shifted` fields from the following row, and the ending from the last row.
    An episode of one row has no step, and is left out.
    """
    is_last = np.r_[boundaries.last[:-1], True]
    is_alone = is_last & np.r_[True, is_last[:-1]]
    steps = np.flatnonzero(~is_last)
    following = steps + 1
    aligned = dict(columns)
    for name, rows in columns.items():
        if not is_observation(name):
            aligned[name] = picked(rows, following if name in shifted else steps)
        elif is_alone.any():
            aligned[name] = picked(rows, np.flatnonzero(~is_alone))
    boundaries = Boundaries(*(flags[following] for flags in boundaries))
    return Table(aligned, boundaries, has_final_row=is_last[following])


def _shifted_fields(reading: Reading, recipe: Recipe) -> set[str]:
    """Return the fields that a recipe's `shift` names, alone or as a group."""
    shifted = set()
    for group in recipe.shift:
        names = {name for name in reading.columns if is_under(name, group)}
        if not names or is_observation(group):
            raise MalformedError(
                f"the recipe shifts {quoted(group)}, which is an observation or is not a field",
                "List fields such as action, reward or info/NAME there",
            )
        shifted |= names
    return shifted


def _take_last_rows(
    reading: Reading, boundaries: Boundaries, shifted: Collection[str], option: str
) -> tuple[Reading, Boundaries]:
    """Apply `with_final_rows` to a reading. `option` is what errors blame."""
    if not has_one_observation_per_row(reading):
        raise MalformedError(
            f"{option} needs exactly one observation in each row, but the file has none, or also "
            "has next or final observations",
            "Leave the option out, or choose other arrays with --map observation=NAME",
        )
    table = with_final_rows(reading.columns, boundaries, shifted)
    length = len(table.boundaries.last)
    if not length:
        raise MalformedError(
            f"every episode has only one row, so {option} leaves no steps",
            "Leave the option out, or check which flags end the episodes",
        )
    note = Note.counted(
        "empty-episodes",
        int(boundaries.last[:-1].sum() - table.boundaries.last[:-1].sum()),
        "episode was dropped because it has only one row, and so no step",
        "episodes were dropped because each has only one row, and so no step",
        warning=True,
    )
    reading = replace(
        reading.with_notes(note),
        length=length,
        columns=table.columns,
        flags={},  # the boundaries have replaced them
        has_final_row=table.has_final_row,
    )
    return reading, table.boundaries


def _ignore_breaks(reading: Reading, boundaries: Boundaries) -> Reading:
    """Use the next observations only as final observations, so that they split no episode.

    They are also kept under `info`, because they may differ from the following observations.
    """
    ends = np.flatnonzero(np.r_[boundaries.last[:-1], True])
    wanted = {f"info/next_{name}": rows for name, rows in reading.next_observations.items()}
    in_use = {f" {name}": name for name in reading.columns}
    fields, notes = distinct(in_use | {name: name for name in wanted})
    return replace(
        reading.with_notes(*notes),
        columns={**reading.columns, **{fields[name]: rows for name, rows in wanted.items()}},
        next_observations={},
        final_observations={
            name: picked(rows, ends) for name, rows in reading.next_observations.items()
        },
    )


def _fit_final_observations(
    reading: Reading, boundaries: Boundaries, is_vectorised: bool
) -> Reading:
    """Check a recipe's arrays of final observations, and keep the rows that episodes use."""
    if reading.next_observations or reading.is_reordered or is_vectorised:
        raise MalformedError(
            "the recipe has final_observation, which cannot be matched to the episodes of a file "
            "that has next observations or several environments, or whose rows are reordered",
            "Remove final_observation from the recipe",
        )
    if reading.final_observations.keys() != reading.observed.keys():
        raise MalformedError(
            "the recipe's observations and final observations have different fields",
            "Give it one final_observation for each observation",
        )
    num_finished = int(boundaries.last.sum())
    num_episodes = num_finished if boundaries.last[-1] else num_finished + 1
    fitted = {}
    for name, rows in reading.final_observations.items():
        row_shape = reading.columns[name].shape[1:]
        if rows.shape == row_shape:
            rows = np.asarray(rows[:] if rows.shape else rows)[None]
        count = num_finished
        is_valid = rows.shape[1:] == row_shape and length_of(rows) >= num_finished
        if is_valid and length_of(rows) > num_finished:
            # Any further rows must be blank, but one may belong to an unfinished last episode.
            are_blank = is_blank([rows], slice(num_finished, length_of(rows)))
            count = num_finished if are_blank[0] else num_episodes
            is_valid = bool(are_blank[count - num_finished :].all())
        if not is_valid:
            raise MalformedError(
                f"the final observations of {quoted(name)} have the shape {rows.shape}, but the "
                f"file has {counted(num_episodes, 'episode')} and observations of the "
                f"shape {row_shape}",
                "Choose an array with one row for each episode, and check the recipe's boundaries",
            )
        fitted[name] = picked(rows, np.arange(count, dtype=np.int64))
    return replace(reading, final_observations=fitted)
