"""Detecting how a training loop recorded its resets, from the rows around each done flag.

A vector environment resets itself when an episode ends, in one of two ways. With Gymnasium's
next-step autoreset, the row after the done flag only performs the reset, so it is dropped here.
With same-step autoreset, the last step's next observation is really the first of the next episode,
so it is not kept as a final observation. `--option filler=keep` turns both corrections off.
`infer_autoreset` finds the mode, and `undo_autoreset` makes the correction.

This module also notices done flags that are one row late.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from replaytool.fields import Array
from replaytool.sources.base import Note
from replaytool.sources.containers.quoting import map_option, quoted
from replaytool.sources.decoders.rows import length_of
from replaytool.sources.decoders.views import is_numeric, preview
from replaytool.sources.errors import MalformedError
from replaytool.sources.plain import evidence
from replaytool.sources.plain.reading import Outcome, Reading

# A reset must move the observation this many times as far as an ordinary step. It has the dtype of
# the distances, because otherwise NumPy 1 would multiply in float64 and settle ties differently.
_JUMP_FACTOR = np.float32(3)
# The columns of the arrays in `_Around`.
_BEFORE, _AT, _AFTER = range(3)


class _Around(NamedTuple):
    """Measurements around the done flags.

    Each array but the last two has a row for each flag. Its three columns describe the step before
    the flag, the flagged step, and the step after it.

    Attributes:
        moves: How far the observation moves from that step to the following one.
        breaks: Whether the step's next observation differs from the following observation.
        restarts: Whether the following observation equals the very first one in the file.
        has_reward: Whether the step's reward is not zero.
        lacks_usual_reward: Whether its reward is zero, although that of most steps is not.
        all_moves: How far the observation moves at every step, for comparison.
        may_really_restart: For each flag, whether some step with no flag also leads from the
            flagged step's observation to the first one.
    """

    moves: Array
    breaks: Array
    restarts: Array
    has_reward: Array
    lacks_usual_reward: Array
    all_moves: Array
    may_really_restart: Array


def _measure(reading: Reading) -> _Around | None:
    """Return the measurements for a reading's first rows, or None if they could show nothing."""
    name = evidence.probe_field(reading.observed)
    if name is None or reading.has_final_row is not None or reading.next_is_unknown is not None:
        return None
    observations = reading.columns[name]
    next_observations = reading.next_observations.get(name)
    max_rows = reading.length + 1 if next_observations is None else reading.length
    if not 4 <= reading.length <= length_of(observations) <= max_rows:
        return None
    if next_observations is None:
        observed = preview(observations)[0][: reading.length]
        following = None
    elif next_observations.shape == observations.shape and is_numeric(next_observations):
        observed, following = preview(observations, next_observations)
    else:
        return None
    ends = np.flatnonzero(_done_flags(reading)[1 : len(observed) - 2]) + 1
    if not len(ends) or 2 * (np.diff(ends) < 3).sum() >= len(ends):
        return None  # in very short episodes, the rows around one flag overlap those of the next
    moves = evidence.distances(observed[1:], observed[:-1])
    if following is None:
        breaks = np.zeros(len(moves), bool)
    else:
        breaks = evidence.unequal(following[:-1], observed[1:])
    restarts = ~evidence.unequal(observed[1:], np.broadcast_to(observed[:1], observed[1:].shape))
    has_reward: Any = np.zeros(len(observed), bool)
    rewards = reading.columns.get("reward")
    if rewards is not None and is_numeric(rewards):
        has_reward = rewards[: len(observed)].reshape(len(observed), -1).any(axis=1)
    lacks_usual_reward = ~has_reward & (has_reward.mean() > 0.5)
    rows = np.add.outer(ends, [-1, 0, 1])
    at_flags = (each[rows] for each in (moves, breaks, restarts, has_reward, lacks_usual_reward))
    is_ordinary = restarts & ~_done_flags(reading)[: len(moves)]
    before_restarts = {row.tobytes() for row in observed[:-1][is_ordinary]}
    may_really_restart = np.array([row.tobytes() in before_restarts for row in observed[ends]])
    return _Around._make([*at_flags, moves, may_really_restart])


def _done_flags(reading: Reading) -> Array:
    return reading.marked("done", "terminated", "truncated")


def _is_jump(move: Any, *ordinary_moves: Any) -> bool:
    return bool(move > _JUMP_FACTOR * max(ordinary_moves) > 0)


def infer_autoreset(readings: Sequence[Reading], trusts_flags: bool, drops_filler: bool) -> str:
    """Return the autoreset mode that the data shows: "next_step", "same_step" or "none".

    The readings are environments that one loop ran side by side, so they are judged together.
    Flags that seem to mark first steps are an error, unless `trusts_flags` is set because the user
    chose them. Without `drops_filler`, the mode is always "none".
    """
    measurements = [around for around in map(_measure, readings) if around is not None]
    if not measurements:
        return "none"
    around = _Around(*map(np.concatenate, zip(*measurements, strict=True)))
    if around.breaks[:, _AT].any():
        return "none"  # the next observation at a flag is a real final observation
    first = readings[0]
    move_before, move_at, move_after = np.median(around.moves, 0)
    usual_move = np.median(around.all_moves)
    has_next = bool(first.next_observations)
    has_several_ends = len(around.moves) > 1
    always_restarts = np.asarray(around.restarts.all(0))

    if has_next:
        resets_before_flag = bool(around.breaks[:, _BEFORE].all())
    else:
        is_float = first.columns[evidence.probe_field(first.observed) or ""].dtype.kind == "f"
        jumps_before = is_float and _is_jump(move_before, move_at, move_after, usual_move)
        restarts_before = always_restarts[_BEFORE] and not always_restarts[_AT:].any()
        resets_before_flag = has_several_ends and (jumps_before or restarts_before)
    if resets_before_flag and not trusts_flags:
        raise _late_flags_error(first)
    if not drops_filler:
        return "none"

    restarts_after = always_restarts[_AFTER] and not always_restarts[_AT]
    jumps_after = _is_jump(move_after, move_at, usual_move)
    lacks_reward_after = around.lacks_usual_reward[:, _AFTER].all()
    resets_after_flag = (lacks_reward_after and move_after > max(move_at, usual_move)) or (
        (has_next or has_several_ends) and (jumps_after or restarts_after)
    )
    only_ends_restart = always_restarts[_AT] and not around.may_really_restart.all()
    if resets_after_flag and not around.has_reward[:, _AFTER].any():
        return "next_step"
    if has_next and (_is_jump(move_at, move_after, usual_move) or only_ends_restart):
        return "same_step"
    if (jumps_after or restarts_after) and not around.has_reward[:, _AFTER].any():
        rest = (
            "a row after its only done flag that may just reset the environment, and it was kept. "
            'To drop such rows, convert with a recipe that has "autoreset": "next_step"'
        )
        note = Note.counted(
            "possible-autoreset", 1, f"file has {rest}", f"files each have {rest}", warning=True
        )
        first.notes.append(note)
    elif has_next and usual_move > 0:
        rest = (
            "episodes that start from the final observation of the episode before. Nothing was "
            "changed. Check that the flags really mark resets of the environment. If the final "
            'observations are those of the resets, use a recipe with "autoreset": "same_step"'
        )
        note = Note.counted(
            "episodes-without-reset", 1, f"file has {rest}", f"files have {rest}", warning=True
        )
        first.notes.append(note)
    elif len(readings) > 1 and has_several_ends and around.lacks_usual_reward[:, _AT].all():
        rest = (
            "no reward on the last step of each episode, unlike on most other steps. If the done "
            "flags were recorded one row late, those rows are only resets, so move the flags one "
            "row earlier and convert again"
        )
        note = Note.counted(
            "possible-late-flags", 1, f"file has {rest}", f"files have {rest}", warning=True
        )
        first.notes.append(note)
    return "none"


def undo_autoreset(reading: Reading, mode: str) -> None:
    """Drop what an autoreset mode adds to the real steps."""
    if mode == "next_step":
        _drop_reset_rows(reading)
    elif mode == "same_step" and reading.next_observations:
        _drop_final_observations(reading)


def check_reset_rows(reading: Reading) -> None:
    """Raise an error if a reading contradicts a recipe that says it has next-step autoreset."""
    rewards = reading.columns.get("reward")
    if reading.has_final_row is not None or any(
        length_of(rows) > reading.length + 1 for rows in reading.observed.values()
    ):
        cause = "the file has separate rows for its final observations"
    elif rewards is not None and (rewards[:][_reset_rows(reading)] != 0).any():
        cause = "a row that follows the end of an episode has a reward, so it is a real step"
    else:
        return
    raise MalformedError(
        f'the recipe has "autoreset": "next_step", but {cause}',
        'Change it to "none", or convert this file with a recipe of its own',
    )


def _reset_rows(reading: Reading) -> Array:
    done = _done_flags(reading)
    is_reset: Array = np.r_[False, done[:-1]] & ~done
    return is_reset


def _late_flags_error(reading: Reading) -> MalformedError:
    key = next(
        key
        for key, use in reading.uses.items()
        if use.outcome is Outcome.FLAGS and use.target not in ("first", "last")
    )
    return MalformedError(
        f"{quoted(key)} seems to mark the first step of each episode and not the last, because the "
        "observations reset just before the rows that it marks",
        f"If it marks first steps, pass {map_option('is_first', key)}. If it does mark last steps, "
        f"pass {map_option('done', key)}",
        ["--map", f"is_first={key}"],
    )


def _drop_reset_rows(reading: Reading) -> None:
    """Drop the row after each done flag, which next-step autoreset spends on the reset."""
    is_reset = _reset_rows(reading)
    has_extra_row = any(length_of(rows) > reading.length for rows in reading.observed.values())
    has_final_row = np.r_[is_reset[1:], has_extra_row]
    reading.flags["first"] = reading.marked("first") & ~is_reset
    reading.drop_non_steps(is_reset, has_final_row)
    note = Note.counted(
        "autoreset-rows",
        int(is_reset.sum()),
        "row was dropped because it only resets the environment after an episode. If it is a real "
        "step, pass --option filler=keep",
        "rows were dropped because they only reset the environment after an episode. If they are "
        "real steps, pass --option filler=keep",
        warning=True,
    )
    reading.notes.append(note)


def _drop_final_observations(reading: Reading) -> None:
    """Discard the next observation at each done flag, which same-step autoreset has replaced."""
    done = _done_flags(reading)
    reading.next_is_unknown = done
    note = Note.counted(
        "autoreset-final-observations",
        int(done.sum()),
        "final observation was dropped because it is the first observation of the next episode. "
        "If it is real, pass --option filler=keep",
        "final observations were dropped because each is the first observation of the next "
        "episode. If they are real, pass --option filler=keep",
        warning=True,
    )
    reading.notes.append(note)
