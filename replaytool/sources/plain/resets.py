"""What a loop saved around each ending, as the observations and rewards show it.

A vector environment resets by itself. It then either spends the next row on the reset, or gives
the next episode's first observation in place of the final one.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from replaytool.fields import Array
from replaytool.sources.base import Note
from replaytool.sources.decoders.rows import length_of
from replaytool.sources.decoders.views import is_numeric, preview
from replaytool.sources.errors import MalformedError
from replaytool.sources.plain import evidence
from replaytool.sources.plain.reading import Reading

# How many times an ordinary step a reset must move the observation. It has the dtype of the
# distances, or NumPy 1 would multiply them as float64 and settle ties differently.
_JUMP = np.float32(3)
_KEEP = "pass --option filler=keep"


class _Around(NamedTuple):
    """Measures with a row for each ending. Columns are the row before, its own, and the next.

    `moves` is how far the observation then moves, `breaks` whether the next observation is not
    that following one, and `restarts` whether that is the very first again. `unpaid` says that
    a row has no reward though most have one, and `paid` that it has one.
    """

    moves: Array
    breaks: Array
    restarts: Array
    paid: Array
    unpaid: Array
    usual_moves: Array


def _around(reading: Reading) -> _Around | None:
    name = evidence.witness(reading.observed)
    if name is None or reading.spare is not None or reading.unknown is not None:
        return None
    observed, following = reading.columns[name], reading.successors.get(name)
    if not 4 <= reading.length <= length_of(observed) <= reading.length + (following is None):
        return None
    if following is not None and (following.shape != observed.shape or not is_numeric(following)):
        return None
    seen, *after = preview(observed) if following is None else preview(observed, following)
    seen = seen[: reading.length]
    ends = np.flatnonzero(_flagged(reading)[1 : len(seen) - 2]) + 1
    if not len(ends) or 2 * (np.diff(ends) < 3).sum() >= len(ends):
        return None
    moves, rows = evidence.distances(seen[1:], seen[:-1]), np.add.outer(ends, [-1, 0, 1])
    breaks = evidence.unequal(after[0][:-1], seen[1:]) if after else np.zeros(len(moves), bool)
    restarts = ~evidence.unequal(seen[1:], np.broadcast_to(seen[:1], seen[1:].shape))
    paid: Any = np.zeros(len(seen), bool)
    if (rewards := reading.columns.get("reward")) is not None and is_numeric(rewards):
        paid = rewards[: len(seen)].reshape(len(seen), -1).any(axis=1)
    unpaid = ~paid & (paid.mean() > 0.5)
    return _Around(moves[rows], breaks[rows], restarts[rows], paid[rows], unpaid[rows], moves)


def _flagged(reading: Reading) -> Array:
    return reading.marked("done", "terminated", "truncated")


def settle(readings: Sequence[Reading], is_told: bool, drops_filler: bool) -> None:
    """One loop wrote all these environments, so one verdict holds. `is_told` trusts the flags."""
    if not (measured := list(filter(None, map(_around, readings)))):
        return
    around, first = _Around(*map(np.concatenate, zip(*measured, strict=True))), readings[0]
    (before, at, later), usual = np.median(around.moves, 0), np.median(around.usual_moves)
    has_next, are_several = bool(first.successors), len(around.moves) > 1
    if around.breaks[:, 1].any():
        return
    is_smooth = first.columns[evidence.witness(first.observed) or ""].dtype.kind == "f"
    jumps_early = is_smooth and are_several and before > _JUMP * max(at, later, usual) > 0
    restarts_early = (
        are_several and around.restarts[:, 0].all() and not around.restarts[:, 1:].all(0).any()
    )
    if not is_told and (around.breaks[:, 0].all() if has_next else jumps_early or restarts_early):
        key = next(key for key, to in first.account.items() if to.endswith(" flags"))
        raise MalformedError(
            f"the observations start afresh on the rows that {key!r} marks, and not after them",
            f"If it marks first rows, pass --map is_first={key}, and otherwise --map done={key}",
            ["--map", f"is_first={key}"],
        )
    if not drops_filler:
        return
    restarts_late = around.restarts[:, 2].all() and not around.restarts[:, 1].all()
    jumps_late = later > _JUMP * max(at, usual) > 0
    lacks_pay = around.unpaid[:, 2].all() and later > max(at, usual)
    is_shown = lacks_pay or ((has_next or are_several) and (jumps_late or restarts_late))
    if is_shown and not around.paid[:, 2].any():
        for reading in readings:
            _drop_resets(reading)
    elif has_next and (at > _JUMP * max(later, usual) > 0 or around.restarts[:, 1].all()):
        for reading in readings:
            reading.unknown = flagged = _flagged(reading)
            text = "Final observations dropped, as each is the next episode's first. If they are "
            reading.notes.append(Note(f"{text}real, {_KEEP}", int(flagged.sum()), warning=True))
    elif has_next and usual > 0:
        text = "Files whose episodes start on the final observation of the one before"
        first.notes.append(Note(text, 1, warning=True))
    elif len(readings) > 1 and are_several and around.unpaid[:, 1].all():
        text = (
            "Files whose last steps have no reward, unlike the rest. If their flags are one row "
            "late, those rows only reset the environment: save the flags with their own step"
        )
        first.notes.append(Note(text, 1, warning=True))


def _drop_resets(reading: Reading) -> None:
    flagged = _flagged(reading)
    idle = np.r_[False, flagged[:-1]] & ~flagged
    has_last = any(length_of(rows) > reading.length for rows in reading.observed.values())
    spare = np.r_[idle[1:], has_last]
    reading.flags["first"] = reading.marked("first") & ~idle
    reading.drop_idle(idle, spare)
    text = (
        f"Rows dropped that only reset the environment, after an ending. If they are steps, {_KEEP}"
    )
    reading.notes.append(Note(text, int(idle.sum()), warning=True))
