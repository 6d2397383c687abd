"""Cutting a flat stream of transitions into episodes."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from replaytool.fields import Array, is_observation
from replaytool.schema import difference
from replaytool.sources.base import End, Event, Note, Options, Steps
from replaytool.sources.decoders.rows import Rows, blocks, cut, observation_at, steps
from replaytool.sources.errors import MalformedError
from replaytool.versions import not_equal

_NOT_NUMBERS = {"S": "bytes", "U": "text", "O": "objects", "V": "records"}
TERMINAL = "info/terminal"
_KEPT_TERMINALS = (
    f"Terminal flags that end no episode are in {TERMINAL}, and 'terminated' is false there. "
    f"For Q-learning, use store.transitions(terminal={TERMINAL!r})"
)


class Boundaries(NamedTuple):
    """For each row: whether an episode ends there, and if so, how."""

    last: Array
    terminated: Array
    truncated: Array

    def cut(self, rows: slice) -> "Boundaries":
        return Boundaries(*(flags[rows] for flags in self))


class Transitions(NamedTuple):
    """A block of steps. `successors` are the next observations, under the observations' names."""

    fields: Mapping[str, Array]
    successors: Mapping[str, Array]
    boundaries: Boundaries


def differs(first: Mapping[str, Array], second: Mapping[str, Array]) -> Array:
    """Which rows of `first` are not those of `second`. NaN equals NaN."""
    unequal = []
    for name, a in first.items():
        a, b = np.asarray(a), np.asarray(second[name])
        if a.dtype != b.dtype and a.dtype.kind == b.dtype.kind == "f":
            # One of the two was rounded as it was saved.
            narrower = min(a.dtype, b.dtype, key=lambda dtype: dtype.itemsize)
            a, b = a.astype(narrower), b.astype(narrower)
        places = np.flatnonzero(not_equal(a, b))  # they are few, as a rule
        if a.dtype.kind == b.dtype.kind == "f":
            places = places[~(np.isnan(a.take(places)) & np.isnan(b.take(places)))]
        unequal.append(rows := np.zeros(len(a), bool))
        rows[places // max(1, a[:1].size)] = True
    result: Array = np.logical_or.reduce(unequal)
    return result


def check_next_observations(fields: Mapping[str, Array], successors: Mapping[str, Array]) -> None:
    def outline(block: Mapping[str, Array]) -> dict[str, str]:
        return {
            name: f"{_NOT_NUMBERS.get(rows.dtype.kind, 'numbers')} {rows.shape[1:]}"
            for name, rows in block.items()
            if is_observation(name)
        }

    if successors and (mismatch := difference(outline(successors), outline(fields))):
        raise MalformedError(f"its next observation {mismatch}, unlike its observation")


def from_columns(
    columns: Mapping[str, Rows], successors: Mapping[str, Rows], boundaries: Boundaries
) -> Iterator[Transitions]:
    for rows in blocks(columns, 0, len(boundaries.last)):
        yield Transitions(cut(columns, rows), cut(successors, rows), boundaries.cut(rows))


def episodes(
    prefix: str, stream: Iterable[Transitions], metadata: Mapping[str, Any] | None = None
) -> Iterator[Event]:
    """Episodes named `<prefix>/episode_<n>`.

    One also ends, unfinished, where a next observation is not the following observation: the
    environment was reset there, and no flag says so.
    """
    number = breaks = 0
    ended = True
    pending: dict[str, Array] = {}  # the last next observation of an episode that is still open
    for fields, successors, boundaries in stream:
        check_next_observations(fields, successors)
        if not ended and pending and differs(pending, cut(fields, slice(1)))[0]:
            yield End(f"{prefix}/episode_{number}", final=pending, metadata=metadata)
            number, breaks = number + 1, breaks + 1
        last = boundaries.last.copy()
        if successors:
            last[:-1] |= differs(cut(successors, slice(-1)), cut(fields, slice(1, None)))
            breaks += int(last.sum() - boundaries.last.sum())
        start = 0
        for row in np.flatnonzero(last).tolist():
            episode = f"{prefix}/episode_{number}"
            yield Steps(episode, cut(fields, slice(start, row + 1)))
            final = cut(successors, slice(row, row + 1)) or None
            yield End(
                episode, boundaries.terminated[row], boundaries.truncated[row], final, metadata
            )
            number, start = number + 1, row + 1
        ended, pending = bool(last[-1]), cut(successors, slice(-1, None))
        if not ended:
            yield Steps(f"{prefix}/episode_{number}", cut(fields, slice(start, None)))
    if not ended:
        yield End(f"{prefix}/episode_{number}", final=pending or None, metadata=metadata)
    if breaks:
        yield Note("Episodes ended at an unflagged break in the observations", breaks)


def episodes_with_final_rows(
    prefix: str,
    columns: Mapping[str, Rows],
    boundaries: Boundaries,
    shifts: Mapping[str, int] | None = None,
    metadata: Mapping[str, Any] | None = None,
) -> Iterator[Event]:
    """Episodes whose last row holds nothing but the final observation, and what is shifted."""
    finals = np.flatnonzero(np.r_[boundaries.last[:-1], True][: len(boundaries.last)]).tolist()
    for number, (before, final) in enumerate(zip([-1, *finals], finals, strict=False)):
        episode = f"{prefix}/episode_{number}"
        yield from steps(episode, columns, before + 1, final, shifts)
        ending = boundaries.terminated[final], boundaries.truncated[final]
        yield End(episode, *ending, observation_at(columns, final), metadata)


def choose_boundaries(
    terminals: Array, timeouts: Array | None, options: Options, goal_flags: bool
) -> tuple[Boundaries, list[Note], bool]:
    """Where flat flags end episodes, notes on the rule, and whether it passes over terminals.

    `goal_flags` says that files of this format may set terminals for all the time spent at a
    goal, while the trajectory carries on.
    """
    rule, reason = options.split_on, "as asked"
    adjacent = int((terminals[1:] & terminals[:-1]).sum())
    if rule == "auto":
        mostly_adjacent = 2 * adjacent >= max(1, int(terminals.sum()))
        in_runs = goal_flags and timeouts is not None and mostly_adjacent
        rule = "timeouts" if in_runs else "both"
        reason = "since the terminal flags come in runs" if in_runs else "as is usual"
    nothing = np.zeros_like(terminals)
    timeouts = nothing if timeouts is None else timeouts
    last = {"both": terminals | timeouts, "terminals": terminals, "timeouts": timeouts}.get(
        rule, nothing
    )
    if limit := options.max_episode_steps:
        rows = np.arange(len(last), dtype=np.int64)
        starts = np.maximum.accumulate(np.where(np.r_[True, last[:-1]], rows, 0))
        due = (rows - starts + 1) % limit == 0
        last, timeouts = last | due, timeouts | due
    if len(last):
        last = np.r_[last[:-1], last[-1] | terminals[-1] | timeouts[-1]]
    words = {"both": "terminals and timeouts", "none": "no flag"}.get(rule, f"{rule} only")
    other = "timeouts" if rule == "both" else "both"
    text = f"Episodes were split on {words}, {reason}. For another rule, pass --split-on {other}"
    one_step_runs = bool((last[1:] & last[:-1]).any()) and limit != 1
    if one_step_runs:
        text += " or none. Flags on neighbouring rows gave one-step episodes"
    notes = [Note(text, warning=one_step_runs)]
    if passes_over := bool((terminals & ~last).any()):
        notes.append(Note(_KEPT_TERMINALS))
    return Boundaries(last, terminals & last, timeouts & last), notes, passes_over
