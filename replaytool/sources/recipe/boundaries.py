"""Deciding where episodes end, from their flags, `--split-on` and `--max-episode-steps`.

Replay buffers and datasets such as D4RL keep the steps of all their episodes in one table, with
*terminal* and *timeout* flags on the rows where episodes end. `split` then cuts such a table at the
`Boundaries` that are found here.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from replaytool.fields import Array
from replaytool.sources.base import Note
from replaytool.sources.naming import distinct
from replaytool.sources.recipe.reading import Reading
from replaytool.sources.recipe.roles import END_FLAGS, Role
from replaytool.sources.recipe.schema import Recipe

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


def find_boundaries(reading: Reading, recipe: Recipe) -> tuple[Reading, Boundaries]:
    """Return the reading with notes on the rule that was used, and where and how episodes end.

    If `--split-on` leaves terminal flags that end no episode, they are added to the reading as the
    field `info/terminal`.
    """
    truncated = reading.flags.get(Role.TRUNCATED)
    done = reading.marked(Role.DONE)
    terminated = reading.flags.get(
        Role.TERMINATED, done if truncated is None else done & ~truncated
    )
    uses_all_keys = recipe.split_on in ("auto", "both")
    precedes_start = np.r_[reading.marked(Role.FIRST)[1:], False]
    other_ends = reading.marked(Role.LAST) | (done & ~terminated)
    if recipe.max_episode_steps and recipe.last_row == "final_observation":
        recipe = replace(recipe, max_episode_steps=recipe.max_episode_steps + 1)
    boundaries, notes, keep_terminals = choose_boundaries(
        terminated,
        truncated,
        recipe,
        goal_flags=False,
        other_ends=precedes_start | other_ends if uses_all_keys else None,
    )
    at_limit = boundaries.truncated
    if uses_all_keys:
        if ((precedes_start | other_ends) & ~boundaries.last)[:-1].any():
            text = "Episodes were also split where other keys, such as ids, mark a start or an end"
            notes.append(Note(text, code="split-on-other-keys"))
        boundaries = Boundaries(
            boundaries.last | precedes_start | other_ends,
            boundaries.terminated,
            boundaries.truncated | other_ends,
        )
    if recipe.max_episode_steps and truncated is None and Role.TERMINATED not in reading.flags:
        # A done flag is set at the time limit too, so there it means truncated.
        boundaries = boundaries._replace(terminated=boundaries.terminated & ~at_limit)
    if keep_terminals:
        wanted = {name: name for name in reading.columns} | {"terminals": TERMINAL}
        fields, renaming_notes = distinct(wanted)
        reading = replace(reading, columns={**reading.columns, fields["terminals"]: terminated})
        notes += renaming_notes
    if reading.flags.keys().isdisjoint(END_FLAGS):
        notes = [note for note in notes if note.code != "split-rule"]
    if boundaries.last[:-1].any() or keep_terminals:
        reading = reading.with_notes(*notes)
    return reading, boundaries


def choose_boundaries(
    terminals: Array,
    timeouts: Array | None,
    recipe: Recipe,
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
    rule = recipe.split_on
    if rule == "auto":
        marks_goals = goal_flags and timeouts is not None and _comes_in_runs(terminals)
        rule = "timeouts" if marks_goals else "both"
    no_flags = np.zeros_like(terminals)
    truncated = no_flags if timeouts is None else timeouts
    flags_by_rule = {"both": terminals | truncated, "terminals": terminals, "timeouts": truncated}
    last = flags_by_rule.get(rule, no_flags)
    limit = recipe.max_episode_steps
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

    notes = [_rule_note(rule, recipe.split_on != "auto", timeouts is not None)]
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
