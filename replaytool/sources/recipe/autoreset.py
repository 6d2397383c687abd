"""Removing what a vector environment's automatic resets add to the real steps.

With Gymnasium's next-step autoreset, the row after the done flag only performs the reset, so it is
dropped. With same-step autoreset, the last step's next observation is really the first of the next
episode, so it is not kept as a final observation.
"""

from dataclasses import replace

import numpy as np

from replaytool.fields import Array
from replaytool.sources.base import Note
from replaytool.sources.decoders.rows import length_of
from replaytool.sources.errors import MalformedError
from replaytool.sources.recipe.reading import Reading
from replaytool.sources.recipe.roles import END_FLAGS, Role

_ENDINGS = (*END_FLAGS, Role.LAST)


def undo_autoreset(reading: Reading, mode: str | None) -> Reading:
    """Return the reading without what an autoreset mode adds to the real steps."""
    if mode == "next_step":
        return _drop_reset_rows(reading)
    if mode == "same_step" and reading.next_observations:
        return _drop_final_observations(reading)
    return reading


def why_not_next_step(reading: Reading) -> str | None:
    """Return what shows that a reading has no rows that only reset, or None if nothing does."""
    rewards = reading.columns.get("reward")
    if reading.has_final_row is not None or any(
        length_of(rows) > reading.length + 1 for rows in reading.observed.values()
    ):
        return "the final observations have separate rows"
    is_reset = _reset_rows(reading)
    if rewards is not None and is_reset.any() and (rewards[:][is_reset] != 0).any():
        return "a row that follows the end of an episode has a reward, so it is a real step"
    return None


def check_has_end_flags(reading: Reading) -> None:
    """Raise an error if a reading lacks the flags at which an environment resets itself."""
    if reading.flags.keys().isdisjoint(_ENDINGS):
        raise MalformedError(
            "the recipe has an autoreset mode, but no flags on the last steps of episodes",
            'Add done, terminated, truncated or is_last to its boundaries, or make it "none"',
        )


def check_reset_rows(reading: Reading) -> None:
    """Raise an error if a reading contradicts a recipe that says it has next-step autoreset."""
    if cause := why_not_next_step(reading):
        raise MalformedError(
            f'the recipe has "autoreset": "next_step", but {cause}',
            'Change it to "none", or convert this file with a recipe of its own',
        )


def _reset_rows(reading: Reading) -> Array:
    done = reading.marked(*_ENDINGS)
    is_reset: Array = np.r_[False, done[:-1]] & ~done
    return is_reset


def _drop_reset_rows(reading: Reading) -> Reading:
    """Drop the row after each done flag, which next-step autoreset spends on the reset."""
    is_reset = _reset_rows(reading)
    if not is_reset.any():
        return reading
    has_extra_row = any(length_of(rows) > reading.length for rows in reading.observed.values())
    has_final_row = np.r_[is_reset[1:], has_extra_row]
    reading = reading.with_flags(Role.FIRST, reading.marked(Role.FIRST) & ~is_reset)
    reading = reading.without_non_steps(is_reset, has_final_row)
    note = Note.counted(
        "autoreset-rows",
        int(is_reset.sum()),
        "row was dropped because it only resets the environment after an episode. If it is a real "
        "step, pass --option filler=keep",
        "rows were dropped because they only reset the environment after an episode. If they are "
        "real steps, pass --option filler=keep",
        warning=True,
    )
    return reading.with_notes(note)


def _drop_final_observations(reading: Reading) -> Reading:
    """Discard the next observation at each done flag, which same-step autoreset has replaced."""
    done = reading.marked(*_ENDINGS)
    reading = replace(reading, next_is_unknown=done)
    note = Note.counted(
        "autoreset-final-observations",
        int(done.sum()),
        "final observation was dropped because it is the first observation of the next episode. "
        "If it is real, pass --option filler=keep",
        "final observations were dropped because each is the first observation of the next "
        "episode. If they are real, pass --option filler=keep",
        warning=True,
    )
    return reading.with_notes(note)
