"""Checks on a `Reading` that deal with missing values, extra observations and missing boundaries.

An episode of T steps has T + 1 observations, and people save the last one, the final observation,
in different ways. It may be in a row whose action is missing, or the observations may simply be
longer than the actions. These functions recognise both, and raise an error for any other missing
value or difference in length. `reader` calls them on every reading.
"""

import numpy as np

from replaytool.fields import Array, is_observation, is_under
from replaytool.sources.base import Note
from replaytool.sources.containers.quoting import quoted, quoted_list
from replaytool.sources.decoders.rows import length_of, lengths_text, squeezed
from replaytool.sources.decoders.views import gaps_of, preview
from replaytool.sources.errors import MalformedError
from replaytool.sources.plain import evidence
from replaytool.sources.plain.reading import Reading
from replaytool.wording import counted

_FEW_ROWS = 32


def resolve_gaps(reading: Reading) -> None:
    """Interpret the missing values in a reading, or raise an error if they make no sense.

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
            reading.next_is_unknown = gaps
    action_gaps = (gaps for name, gaps in gaps_by_field.items() if name.startswith("action"))
    no_action = next(action_gaps, None)
    for name, gaps in gaps_by_field.items():
        if is_observation(name) or no_action is None:
            raise _missing_value_error(name, gaps)
        if (gaps & ~no_action).any():
            raise _missing_value_error(name, gaps & ~no_action)
    if no_action is not None:
        _drop_rows_without_action(reading, no_action)
    next_is_unknown = reading.next_is_unknown
    if next_is_unknown is not None and (next_is_unknown & ~reading.ends).any():
        if reading.flags.keys() & {"done", "terminated"}:
            reading.flags["last"] = reading.marked("last") | next_is_unknown
        else:
            reading.flags["done"] = next_is_unknown
        text = "An episode was ended at each step whose next observation is missing"
        reading.notes.append(Note(text, code="missing-next-observations"))


def _missing_value_error(name: str, gaps: Array) -> MalformedError:
    cause = f"row {gaps.argmax() + 1} has no value for {quoted(name)}"
    return MalformedError(cause, "Fill in the value, or remove that episode from the file")


def _drop_rows_without_action(reading: Reading, no_action: Array) -> None:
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
        reading.flags["first"] = follows_gap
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
        for role in reading.flags.keys() - {"first"}:
            flags = reading.flags[role]
            reading.flags[role] = flags | np.roll(flags & no_action, -1)
        reading.flags["first"] = (reading.marked("first") & ~no_action) | follows_gap
        note = Note.counted(
            "final-observation-rows",
            count,
            "row has no action, so it was read as an episode's final observation",
            "rows have no action, so each was read as an episode's final observation",
        )
    else:
        raise _missing_value_error("action", no_action)
    reading.notes.append(note)
    reading.drop_non_steps(no_action, has_final_row)
    if "reward" in reading.columns:
        reading.columns["reward"] = squeezed(reading.columns["reward"])


def locate_final_rows(reading: Reading, last: Array) -> None:
    """Check the number of observations, and set `reading.has_final_row` to match it.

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
        return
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
        reading.has_final_row = ends
    else:
        reading.has_final_row = np.arange(length, dtype=np.int64) >= length - extra


def note_missing_boundaries(reading: Reading, is_one_of_several_environments: bool) -> None:
    """Add a note if nothing in a file marks episodes, because it may still hold several.

    The note is a warning if the observations jump as they would at a reset.
    """
    has_final_row = any(length_of(rows) > reading.length for rows in reading.observed.values())
    if reading.flags or reading.next_observations or has_final_row:
        return
    if _may_be_a_single_step(reading):
        advice = "If each file is really one step, stack the steps of each episode into one file"
        note = Note.counted(
            "possible-single-step-files",
            1,
            f"file was read as a few steps with one number as each observation. {advice}",
            f"files were read as a few steps with one number as each observation. {advice}",
            warning=True,
        )
        reading.notes.append(note)
    name = evidence.probe_field(reading.observed)
    observations = np.zeros(0) if name is None else preview(reading.columns[name])[0]
    doubt = ""
    if flags := _possible_end_flags(reading):
        doubt = f", although {quoted(flags)} looks like flags that end episodes"
    elif evidence.has_jumps(observations):
        doubt = ", although the observations jump as they would at a reset"
    elif evidence.returns_to_start(observations):
        doubt = ", although the first observation comes back as it would at a reset"
    outcome = f"read as one episode{doubt}"
    advice = "pass --map done=NAME, --map episode=NAME or --max-episode-steps N"
    one, several = "it", "each"
    if is_one_of_several_environments:
        one, several = "each of its environments", "each of their environments"
    note = Note.counted(
        "no-boundaries",
        1,
        f"file has no episode boundaries, so {one} was {outcome}. To split it, {advice}",
        f"files have no episode boundaries, so {several} was {outcome}. To split them, {advice}",
        warning=bool(doubt),
    )
    reading.notes.append(note)


def _possible_end_flags(reading: Reading) -> str | None:
    """Return the key of a bool array that is set on the last row, and on a few separate others."""
    for key, use in reading.uses.items():
        rows = reading.columns.get(use.target)
        if rows is not None and rows.dtype == bool and rows.shape == (reading.length,):
            flags = rows[:]
            if flags[-1] and flags[:-1].any() and not (flags[1:] & flags[:-1]).any():
                return key
    return None


def _may_be_a_single_step(reading: Reading) -> bool:
    """Return whether the reading may really be one observation vector and one action vector."""
    floats = [rows for rows in reading.columns.values() if rows.dtype.kind == "f"]
    return (
        reading.length <= _FEW_ROWS
        and len(floats) == 2
        and all(len(rows.shape) == 1 for rows in floats)
        and "reward" not in reading.columns
    )


def note_missing_fields(reading: Reading) -> None:
    """Add a warning if the reading has no observations, and another if it has no actions."""
    if not any(is_under(name, "observation") for name in reading.columns):
        rest = "no recognised observations. If an array holds them, pass --map observation=NAME"
        reading.notes.append(
            Note.counted(
                "no-observations", 1, f"file has {rest}", f"files have {rest}", warning=True
            )
        )
    if not any(is_under(name, "action") for name in reading.columns):
        rest = "no recognised actions. If an array holds them, pass --map action=NAME"
        reading.notes.append(
            Note.counted("no-actions", 1, f"file has {rest}", f"files have {rest}", warning=True)
        )
