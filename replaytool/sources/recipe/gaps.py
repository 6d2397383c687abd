"""Accounting for missing values and extra observations in a `Reading`.

An episode of T steps has T + 1 observations, and people save the last one, the final observation,
in different ways. It may be in a row whose action is missing, or the observations may simply be
longer than the actions. These functions accept both, and raise an error for any other missing
value or difference in length.
"""

from dataclasses import replace

import numpy as np

from replaytool.fields import Array, is_observation
from replaytool.sources.base import Note
from replaytool.sources.containers.quoting import quoted, quoted_list
from replaytool.sources.decoders.rows import length_of, lengths_text, squeezed
from replaytool.sources.decoders.views import gaps_of
from replaytool.sources.errors import MalformedError
from replaytool.sources.recipe.reading import Reading
from replaytool.sources.recipe.roles import Role
from replaytool.wording import counted


def resolve_gaps(reading: Reading) -> Reading:
    """Return the reading with its missing values interpreted. They are an error if they cannot be.

    A row with no action is not a step, and is dropped. A step with no next observation ends its
    episode. Fields under `info` may have gaps anywhere.
    """
    gaps_by_field = {}
    for name, rows in reading.columns.items():
        gaps = gaps_of(rows)
        if gaps is not None and not name.startswith("info/"):
            gaps_by_field[name] = gaps
    for rows in reading.next_observations.values():
        gaps = gaps_of(rows)
        if gaps is not None:
            reading = replace(reading, next_is_unknown=gaps)
    action_gaps = (gaps for name, gaps in gaps_by_field.items() if name.startswith("action"))
    no_action = next(action_gaps, None)
    for name, gaps in gaps_by_field.items():
        if is_observation(name) or no_action is None:
            raise _missing_value_error(name, gaps)
        if (gaps & ~no_action).any():
            raise _missing_value_error(name, gaps & ~no_action)
    if no_action is not None:
        reading = _drop_rows_without_action(reading, no_action)
    next_is_unknown = reading.next_is_unknown
    if next_is_unknown is not None and (next_is_unknown & ~reading.ends).any():
        if reading.flags.keys() & {Role.DONE, Role.TERMINATED}:
            reading = reading.with_flags(Role.LAST, reading.marked(Role.LAST) | next_is_unknown)
        else:
            reading = reading.with_flags(Role.DONE, next_is_unknown)
        text = "An episode was ended at each step whose next observation is missing"
        reading = reading.with_notes(Note(text, code="missing-next-observations"))
    return reading


def _missing_value_error(name: str, gaps: Array) -> MalformedError:
    cause = f"row {gaps.argmax() + 1} has no value for {quoted(name)}"
    return MalformedError(
        cause,
        "Fill in the value, or remove that episode from the file. If a nested value has other "
        "keys at some steps, list it under as_json in a recipe",
    )


def _drop_rows_without_action(reading: Reading, no_action: Array) -> Reading:
    """Drop the rows that hold only an observation, which must all start or all end an episode."""
    is_aligned = all(length_of(rows) == reading.length for rows in reading.observed.values())
    if not is_aligned or no_action.all() or (no_action[1:] & no_action[:-1]).any():
        raise _missing_value_error("action", no_action)
    ends = reading.ends
    starts = np.r_[True, ends[:-1]]
    follows_end = np.r_[False, ends[:-1]]
    follows_gap = np.r_[False, no_action[:-1]]
    count = int(no_action.sum())
    if no_action[0] and (no_action | ~starts).all() and not reading.next_observations:
        # Each episode starts with a row for its reset. The other rows then hold the observation
        # that their action led to, so the last of them is the final observation.
        has_final_row = np.r_[no_action[1:], True]
        reading = reading.with_flags(Role.FIRST, follows_gap)
        effect = "so each action was paired with the observation in the row before it"
        note = Note.counted(
            "reset-observation-rows",
            count,
            f"row has no action and starts an episode, {effect}",
            f"rows have no action and start an episode, {effect}",
        )
    elif not no_action[0] and (ends | follows_end | ~no_action)[:-1].all():
        # Each such row holds a final observation. Its flags belong to the step before it.
        has_final_row = np.r_[no_action[1:], False]
        moved = {
            role: flags | np.roll(flags & no_action, -1) for role, flags in reading.flags.items()
        }
        moved[Role.FIRST] = (reading.marked(Role.FIRST) & ~no_action) | follows_gap
        reading = replace(reading, flags=moved)
        note = Note.counted(
            "final-observation-rows",
            count,
            "row has no action, so it was read as an episode's final observation",
            "rows have no action, so each was read as an episode's final observation",
        )
    else:
        raise _missing_value_error("action", no_action)
    reading = reading.with_notes(note).without_non_steps(no_action, has_final_row)
    columns = dict(reading.columns)
    if "reward" in columns:
        columns["reward"] = squeezed(columns["reward"])
    return replace(reading, columns=columns)


def locate_final_rows(reading: Reading, last: Array) -> Reading:
    """Check the number of observations, and return the reading with `has_final_row` to match.

    The observations may have as many rows as there are steps, or one more, or one more for each
    episode. `last` marks the last step of each episode.
    """
    length = reading.length
    observed = reading.observed
    if reading.next_observations and reading.next_observations.keys() != observed.keys():
        unpaired = quoted_list(sorted(reading.next_observations.keys() ^ observed.keys()))
        raise MalformedError(
            "the observations and next observations have different fields: only one of the two "
            f"has {unpaired}",
            "Choose matching arrays with --map observation=NAME --map next_observation=NAME",
        )
    if reading.has_final_row is not None:
        return reading
    ends = np.r_[last[:-1], True]
    num_episodes = int(ends.sum())
    allowed = {0, 1} if reading.next_observations else {0, 1, num_episodes}
    extra_rows = {rows.shape[0] - length for rows in observed.values()} or {0}
    choose = "choose other arrays with --map observation=NAME"
    if len(extra_rows) > 1:
        cause = f"the observation arrays differ in their numbers of rows: {lengths_text(observed)}"
        raise MalformedError(cause, f"Give them all the same length, or {choose}")
    extra = extra_rows.pop()
    if extra not in allowed:
        lengths = " or ".join(str(length + count) for count in sorted(allowed))
        cause = (
            f"the file has {counted(length, 'step')}, so the observations need {lengths} rows, "
            f"but {lengths_text(observed)}"
        )
        remedy = f"Check that the observations and actions come from the same run, or {choose}"
        raise MalformedError(cause, remedy)
    if extra == num_episodes:
        return replace(reading, has_final_row=ends)
    return replace(reading, has_final_row=np.arange(length, dtype=np.int64) >= length - extra)
