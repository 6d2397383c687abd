"""Splitting a flat table of transitions into episodes.

Replay buffers and datasets such as D4RL keep the steps of all their episodes in one table, with
*terminal* and *timeout* flags on the rows where episodes end. `choose_boundaries` decides which of
those flags to use. `episodes` then yields the events of a table that has next observations or no
final observations at all, and `episodes_with_final_rows` those of a table in which each episode's
final observation has a row of its own.
"""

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
TERMINAL = "info/terminal"  # the field that keeps terminal flags which do not end an episode
_RULE_DESCRIPTIONS = {
    "both": "split on terminals and timeouts",
    "terminals": "split on terminals only",
    "timeouts": "split on timeouts only",
    "none": "not split on terminals or timeouts",
}


class Boundaries(NamedTuple):
    """Three bool arrays that say, for each row, whether an episode ends there, and if so, how."""

    last: Array
    terminated: Array
    truncated: Array

    def cut(self, rows: slice) -> "Boundaries":
        return Boundaries(*(flags[rows] for flags in self))


class Transitions(NamedTuple):
    """A block of consecutive steps, which may span several episodes.

    `next_observations` is keyed by the names of the observation fields. It is empty if the file
    has none.
    """

    fields: Mapping[str, Array]
    next_observations: Mapping[str, Array]
    boundaries: Boundaries


def differs(first: Mapping[str, Array], second: Mapping[str, Array]) -> Array:
    """Return a bool for each row: whether any array of `first` differs from `second` there.

    NaN counts as equal to NaN, and floats of two precisions are compared at the lower one.
    """
    unequal = []
    for name, a in first.items():
        a, b = np.asarray(a), np.asarray(second[name])
        if a.dtype != b.dtype and a.dtype.kind == b.dtype.kind == "f":
            # One of the two was rounded as it was saved.
            narrower = min(a.dtype, b.dtype, key=lambda dtype: dtype.itemsize)
            a, b = a.astype(narrower), b.astype(narrower)
        positions = np.flatnonzero(not_equal(a, b))  # usually few, so the NaN test is cheap
        if a.dtype.kind == b.dtype.kind == "f":
            positions = positions[~(np.isnan(a.take(positions)) & np.isnan(b.take(positions)))]
        rows = np.zeros(len(a), bool)
        rows[positions // max(1, a[:1].size)] = True
        unequal.append(rows)
    result: Array = np.logical_or.reduce(unequal)
    return result


def check_next_observations(
    fields: Mapping[str, Array], next_observations: Mapping[str, Array]
) -> None:
    """Raise an error if next observations differ from observations in names, shapes or kinds."""

    def describe(block: Mapping[str, Array]) -> dict[str, str]:
        return {
            name: f"{_NOT_NUMBERS.get(rows.dtype.kind, 'numbers')} {rows.shape[1:]}"
            for name, rows in block.items()
            if is_observation(name)
        }

    if not next_observations:
        return
    if mismatch := difference(describe(next_observations), describe(fields)):
        raise MalformedError(
            f"the next observation {mismatch}, unlike the observation",
            "Save observations and next observations with the same keys and shapes",
        )


def from_columns(
    columns: Mapping[str, Rows], next_observations: Mapping[str, Rows], boundaries: Boundaries
) -> Iterator[Transitions]:
    """Yield the columns of a whole table as blocks of `Transitions`, for `episodes`."""
    for rows in blocks(columns, 0, len(boundaries.last)):
        yield Transitions(cut(columns, rows), cut(next_observations, rows), boundaries.cut(rows))


def episodes(
    prefix: str, stream: Iterable[Transitions], metadata: Mapping[str, Any] | None = None
) -> Iterator[Event]:
    """Yield the events of a stream of transitions, as episodes named `<prefix>/episode_<n>`.

    An episode ends at each boundary. It also ends, as unfinished, wherever a step's next
    observation is not the observation of the following row, because the environment must have been
    reset there.
    """
    number = 0
    num_breaks = 0
    ended = True
    pending: dict[str, Array] = {}  # the last next observation of an episode that is still open
    for fields, next_observations, boundaries in stream:
        check_next_observations(fields, next_observations)
        if not ended and pending and differs(pending, cut(fields, slice(1)))[0]:
            yield End(f"{prefix}/episode_{number}", final=pending, metadata=metadata)
            number += 1
            num_breaks += 1
        last = boundaries.last.copy()
        if next_observations:
            last[:-1] |= differs(cut(next_observations, slice(-1)), cut(fields, slice(1, None)))
            num_breaks += int(last.sum() - boundaries.last.sum())
        start = 0
        for row in np.flatnonzero(last).tolist():
            episode = f"{prefix}/episode_{number}"
            yield Steps(episode, cut(fields, slice(start, row + 1)))
            final = cut(next_observations, slice(row, row + 1)) or None
            yield End(
                episode, boundaries.terminated[row], boundaries.truncated[row], final, metadata
            )
            number += 1
            start = row + 1
        ended = bool(last[-1])
        pending = cut(next_observations, slice(-1, None))
        if not ended:
            yield Steps(f"{prefix}/episode_{number}", cut(fields, slice(start, None)))
    if not ended:
        yield End(f"{prefix}/episode_{number}", final=pending or None, metadata=metadata)
    if num_breaks:
        where = (
            "at an unflagged break in the observations, where a step's next observation differs "
            "from the following step's observation. The environment was probably reset there"
        )
        yield Note.counted(
            "unflagged-resets",
            num_breaks,
            f"episode was ended {where}",
            f"episodes were ended {where}",
        )


def episodes_with_final_rows(
    prefix: str,
    columns: Mapping[str, Rows],
    boundaries: Boundaries,
    shifts: Mapping[str, int] | None = None,
    metadata: Mapping[str, Any] | None = None,
) -> Iterator[Event]:
    """Yield the events of a table in which each episode ends with a final-observation row.

    That row is not a step. Only its observation is used, and any field that `shifts` reads from a
    later row, as in `rows.steps`.
    """
    is_final = boundaries.last.copy()
    is_final[-1:] = True  # the table's last row ends an episode, even without a flag
    finals = np.flatnonzero(is_final).tolist()
    for number, (previous_final, final) in enumerate(zip([-1, *finals], finals, strict=False)):
        episode = f"{prefix}/episode_{number}"
        yield from steps(episode, columns, previous_final + 1, final, shifts)
        ending = boundaries.terminated[final], boundaries.truncated[final]
        yield End(episode, *ending, observation_at(columns, final), metadata)


def choose_boundaries(
    terminals: Array,
    timeouts: Array | None,
    options: Options,
    goal_flags: bool,
    other_ends: Array | None = None,
) -> tuple[Boundaries, list[Note], bool]:
    """Decide where episodes end, from the flags, `--split-on` and `--max-episode-steps`.

    `timeouts` is None if the file has no such array. `goal_flags` says that this format may set
    the terminal flag on every step that is spent at a goal, while the episode continues.
    `other_ends` marks where something else ends an episode, and so restarts the count of steps.

    Returns:
        The boundaries, notes about the rule, and whether any terminal flag ends no episode. If so,
        the caller must keep the terminal flags in the field `TERMINAL`.
    """
    rule = options.split_on
    if rule == "auto":
        marks_goals = goal_flags and timeouts is not None and _comes_in_runs(terminals)
        rule = "timeouts" if marks_goals else "both"
    no_flags = np.zeros_like(terminals)
    truncated = no_flags if timeouts is None else timeouts
    flags_by_rule = {"both": terminals | truncated, "terminals": terminals, "timeouts": truncated}
    last = flags_by_rule.get(rule, no_flags)
    limit = options.max_episode_steps
    if limit:
        rows = np.arange(len(last), dtype=np.int64)
        ends = last if other_ends is None else last | other_ends
        starts = np.maximum.accumulate(np.where(np.r_[True, ends[:-1]], rows, 0))
        at_limit = (rows - starts + 1) % limit == 0
        last = last | at_limit
        truncated = truncated | at_limit
    if len(last):
        # The table ends here anyway, so any flag on its last row counts, whatever the rule.
        last = np.r_[last[:-1], last[-1] | terminals[-1] | truncated[-1]]

    notes = [_rule_note(rule, options.split_on != "auto", timeouts is not None)]
    if limit != 1 and _count_adjacent(last):
        notes.append(_one_step_warning(rule, terminals, timeouts))
    has_unused_terminals = bool((terminals & ~last).any())
    if has_unused_terminals:
        text = (
            f"Terminal flags that end no episode were kept in {TERMINAL}, and 'terminated' is "
            f"false on those steps. For Q-learning, use store.transitions(terminal={TERMINAL!r})"
        )
        notes.append(Note(text, code="terminals-kept-as-field"))
    return Boundaries(last, terminals & last, truncated & last), notes, has_unused_terminals


def _count_adjacent(flags: Array) -> int:
    """Return how many set flags directly follow another set flag."""
    return int((flags[1:] & flags[:-1]).sum())


def _comes_in_runs(flags: Array) -> bool:
    """Return whether at least half of the set flags directly follow another."""
    return 2 * _count_adjacent(flags) >= max(1, int(flags.sum()))


def _rule_note(rule: str, is_explicit: bool, has_timeouts: bool) -> Note:
    """Return the note that says which flags were used. Only a guess is shown in the summary."""
    if is_explicit:
        text = f"Episodes were {_RULE_DESCRIPTIONS[rule]}, because of --split-on {rule}"
    elif rule == "timeouts":
        text = (
            "Episodes were split on timeouts only, because the terminal flags come in runs, as if "
            "they mark the time spent at a goal. To split on terminals too, pass --split-on both"
        )
        return Note(text, code="guessed-split-on-timeouts")
    elif has_timeouts:
        text = f"Episodes were {_RULE_DESCRIPTIONS[rule]}, which is the default"
    else:
        text = "Episodes were split on terminals, and no timeout flags were found"
    return Note(text, code="split-rule", detail=True)


def _one_step_warning(rule: str, terminals: Array, timeouts: Array | None) -> Note:
    """Return the warning about one-step episodes, with the rules that would avoid them."""
    alternatives = [
        f"--split-on {name}"
        for name, flags in (("timeouts", timeouts), ("terminals", terminals))
        if rule == "both" and flags is not None and flags.any() and not _count_adjacent(flags)
    ]
    if rule != "none":
        alternatives.append("--split-on none, which ignores all end flags")
    text = (
        "Some episodes are only one step long, because end flags are set on consecutive rows. "
        "That is right if the environment was reset each time. Otherwise "
    )
    if alternatives:
        text += f"pass {' or '.join(alternatives)}"
    else:
        text += "check the value of --max-episode-steps"
    return Note(text, warning=True, code="one-step-episodes")
