"""Guessing how a training loop recorded its resets, from the rows around each done flag.

`recipe.autoreset` explains the modes, and corrects for them. This module also notices done flags
that are one row late.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from replaytool.fields import Array
from replaytool.sources.base import Note
from replaytool.sources.containers.quoting import map_option, quoted
from replaytool.sources.decoders.compare import unequal
from replaytool.sources.decoders.rows import length_of
from replaytool.sources.decoders.views import is_numeric, preview
from replaytool.sources.errors import MalformedError
from replaytool.sources.infer import measures
from replaytool.sources.infer.hypothesis import Basis, Hypothesis
from replaytool.sources.recipe.reading import Outcome, Reading
from replaytool.sources.recipe.roles import END_FLAGS, Role
from replaytool.wording import counted

# A reset must move the observation this many times as far as an ordinary step. It has the dtype of
# the distances, because otherwise NumPy 1 would multiply in float64 and settle ties differently.
_JUMP_FACTOR = np.float32(3)
# The columns of the arrays in `_Around`.
_BEFORE, _AT, _AFTER = range(3)
_NO_EVIDENCE = Hypothesis("autoreset", "none")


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
    name = measures.probe_field(reading.observed)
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
    ends = np.flatnonzero(reading.marked(*END_FLAGS)[1 : len(observed) - 2]) + 1
    if not len(ends) or 2 * (np.diff(ends) < 3).sum() >= len(ends):
        return None  # in very short episodes, the rows around one flag overlap those of the next
    moves = measures.distances(observed[1:], observed[:-1])
    if following is None:
        breaks = np.zeros(len(moves), bool)
    else:
        breaks = unequal(following[:-1], observed[1:])
    restarts = ~unequal(observed[1:], np.broadcast_to(observed[:1], observed[1:].shape))
    has_reward: Any = np.zeros(len(observed), bool)
    rewards = reading.columns.get("reward")
    if rewards is not None and is_numeric(rewards):
        has_reward = rewards[: len(observed)].reshape(len(observed), -1).any(axis=1)
    lacks_usual_reward = ~has_reward & (has_reward.mean() > 0.5)
    rows = np.add.outer(ends, [-1, 0, 1])
    at_flags = (each[rows] for each in (moves, breaks, restarts, has_reward, lacks_usual_reward))
    is_ordinary = restarts & ~reading.marked(*END_FLAGS)[: len(moves)]
    before_restarts = {row.tobytes() for row in observed[:-1][is_ordinary]}
    may_really_restart = np.array([row.tobytes() in before_restarts for row in observed[ends]])
    return _Around._make([*at_flags, moves, may_really_restart])


def _is_jump(move: Any, *ordinary_moves: Any) -> bool:
    return bool(move > _JUMP_FACTOR * max(ordinary_moves) > 0)


def guess_autoreset(
    readings: Sequence[Reading], trusts_flags: bool, drops_filler: bool
) -> Hypothesis:
    """Return the autoreset mode that the data shows: "next_step", "same_step" or "none".

    The readings are environments that one loop ran side by side, so they are judged together.
    Flags that seem to mark first steps are an error, unless `trusts_flags` is set because the user
    chose them. Without `drops_filler`, the mode is always "none".
    """
    measurements = [around for around in map(_measure, readings) if around is not None]
    if not measurements:
        return _NO_EVIDENCE
    around = _Around(*map(np.concatenate, zip(*measurements, strict=True)))
    if around.breaks[:, _AT].any():
        return _proven("none", "the next observation at a done flag is a real final observation")
    if not trusts_flags and _resets_before_flags(readings[0], around):
        raise _late_flags_error(readings[0])
    return _mode_of(readings, around) if drops_filler else _NO_EVIDENCE


def _resets_before_flags(reading: Reading, around: _Around) -> bool:
    """Return whether the observations reset just before the flagged steps, and not after them."""
    if reading.next_observations:
        return bool(around.breaks[:, _BEFORE].all())
    move_before, move_at, move_after = np.median(around.moves, 0)
    always_restarts = np.asarray(around.restarts.all(0))
    is_float = reading.columns[measures.probe_field(reading.observed) or ""].dtype.kind == "f"
    jumps = is_float and _is_jump(move_before, move_at, move_after, np.median(around.all_moves))
    restarts = always_restarts[_BEFORE] and not always_restarts[_AT:].any()
    return len(around.moves) > 1 and bool(jumps or restarts)


def _mode_of(readings: Sequence[Reading], around: _Around) -> Hypothesis:
    """Return the mode that the flagged steps, and the steps after them, show."""
    _, move_at, move_after = np.median(around.moves, 0)
    usual_move = np.median(around.all_moves)
    has_next = bool(readings[0].next_observations)
    has_several_ends = len(around.moves) > 1
    always_restarts = np.asarray(around.restarts.all(0))
    flags = counted(len(around.moves), "done flag")

    seems_to_reset_after = _is_jump(move_after, move_at, usual_move) or (
        always_restarts[_AFTER] and not always_restarts[_AT]
    )
    lacks_reward_after = around.lacks_usual_reward[:, _AFTER].all()
    resets_after = (lacks_reward_after and move_after > max(move_at, usual_move)) or (
        (has_next or has_several_ends) and seems_to_reset_after
    )
    has_reward_after = around.has_reward[:, _AFTER].any()
    if resets_after and not has_reward_after:
        return _proven("next_step", f"the observations reset one row late at {flags}")
    resets_at_flags = _is_jump(move_at, move_after, usual_move) or (
        always_restarts[_AT] and not around.may_really_restart.all()
    )
    if resets_at_flags and has_next:
        return _proven("same_step", f"the next observation starts a new episode at {flags}")

    if seems_to_reset_after and not has_reward_after:
        return _doubt(
            code="possible-autoreset",
            rest="a row after the only done flag that may just reset the environment, and it was "
            'kept. To drop such rows, convert with a recipe that has "autoreset": "next_step"',
        )
    if has_next and usual_move > 0:
        return _doubt(
            code="episodes-without-reset",
            rest="episodes that start from the final observation of the episode before. Nothing "
            "was changed. Check that the flags really mark resets of the environment. If the final "
            'observations are those of the resets, use a recipe with "autoreset": "same_step"',
        )
    if len(readings) > 1 and has_several_ends and around.lacks_usual_reward[:, _AT].all():
        return _doubt(
            code="possible-late-flags",
            rest="no reward on the last step of each episode, unlike on most other steps. If the "
            "done flags were recorded one row late, those rows are only resets, so move the flags "
            "one row earlier and convert again",
        )
    if resets_at_flags:
        return _proven("none", f"the observations reset straight after {flags}")
    if has_reward_after and not has_next:
        return _proven("none", "a row that follows a done flag has a reward, so it is a real step")
    if len(around.moves) > 1:
        return Hypothesis("autoreset", "none", Basis.HINT, f"no reset shows at {flags}")
    return _NO_EVIDENCE


def unshared_mode_warning(mode: str) -> Note:
    """Return the warning for a file that has several done flags, but not its source's mode."""
    rest = (
        "no sign of the automatic resets that other files with the same arrays show, so nothing "
        f'was dropped there. If they were recorded alike, use a recipe with "autoreset": "{mode}"'
    )
    return Note.file_has(rest, code="possible-autoreset")


def _proven(mode: str, evidence: str) -> Hypothesis:
    return Hypothesis("autoreset", mode, Basis.DATA, evidence)


def _doubt(code: str, rest: str) -> Hypothesis:
    note = Note.file_has(rest, code=code)
    return Hypothesis("autoreset", "none", Basis.DOUBT, "the data does not prove a mode", note)


def _late_flags_error(reading: Reading) -> MalformedError:
    key = next(
        key
        for key, use in reading.uses.items()
        if use.outcome is Outcome.FLAGS and use.role not in (Role.FIRST, Role.LAST)
    )
    return MalformedError(
        f"{quoted(key)} seems to mark the first step of each episode and not the last, because the "
        "observations reset just before the rows that it marks",
        f"If it marks first steps, pass {map_option('is_first', key)}. If it does mark last steps, "
        f"pass {map_option('done', key)}",
        ["--map", f"is_first={key}"],
    )
