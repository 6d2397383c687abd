"""Testing the arrays whose names only hint that they mark episodes, such as `mask` or `trial`.

Such an array may hold flags, or be one of the indexes that `recipe.indexes` explains. Ids may also
show that the rows of several episodes or environments are interleaved, and a counter that the rows
are reversed.
"""

from collections.abc import Collection, Mapping

import numpy as np

from replaytool.fields import Array
from replaytool.sources.base import Note
from replaytool.sources.containers.quoting import map_option, quoted
from replaytool.sources.decoders.rows import Rows
from replaytool.sources.decoders.views import size_of
from replaytool.sources.errors import MalformedError
from replaytool.sources.infer.hypothesis import Basis, Hypothesis
from replaytool.sources.infer.measures import Trail, continuity
from replaytool.sources.recipe.indexes import Index, later_starts, order_by_ids
from replaytool.sources.recipe.reading import Reading
from replaytool.sources.recipe.roles import END_FLAGS, INVERTED, UPRIGHT, Role
from replaytool.sources.recipe.sorting import load_flags

_DONE_FLAGS = (Role.DONE, Role.TERMINATED)


def _verdict(key: str, role: Role, basis: Basis, evidence: str = "") -> Hypothesis:
    return Hypothesis("boundaries", role, basis, f"{quoted(key)} {evidence}", key=key)


def guess_flags(reading: Reading, key: str, role: Role, rows: Rows) -> Hypothesis:
    """Return what kind of flags an array holds, if any, given that its name suggests `role`.

    The reading has the flags that are already certain.
    """
    kind = UPRIGHT.get(role, role)
    if kind in reading.flags or size_of(rows) < reading.length:
        return _verdict(key, Role.INFO, Basis.DEFAULT)
    try:
        flags = load_flags(key, rows, reading.length)
    except MalformedError:
        return _verdict(key, Role.INFO, Basis.DATA, "is not a 0 or a 1 for each step")
    if role in _DONE_FLAGS and _looks_inverted(reading, flags):
        role = INVERTED[role]
    if role in UPRIGHT:
        flags = ~flags
    if not _are_credible(reading, kind, flags, is_inverted=role in UPRIGHT):
        verdict = _verdict(key, Role.INFO, Basis.DATA, "does not mark resets")
        if flags.all():  # this may be a single episode, whose flags are inverted
            verdict = verdict._replace(basis=Basis.DEFAULT)
        if kind in _DONE_FLAGS and reading.flags.keys().isdisjoint(_DONE_FLAGS):
            return verdict._replace(note=_unused_flags_note(key))
        return verdict
    if not flags[:-1].any():
        return _verdict(key, role, Basis.HINT, f"is named like {role.value} flags")
    return _verdict(key, role, Basis.DATA, f"holds {role.value} flags")


def _unused_flags_note(key: str) -> Note:
    text = (
        f"{quoted(key)} is named like done flags, but the data does not confirm that, so it ends "
        f"no episode. If it should, pass {map_option('done', key)}, or "
        f"{map_option('done', f'~{key}')} if it holds 1 - done"
    )
    return Note(text, warning=True, code="unused-flags")


def _looks_inverted(reading: Reading, flags: Array) -> bool:
    """Return whether an array with a name such as `terminal_memory` really holds `1 - done`."""
    is_mostly_set = flags[:-1].sum() / len(flags) > 0.5 and not flags.all()
    if not is_mostly_set or not reading.next_observations:
        return False
    trail = Trail.of_reading(reading)
    return trail is not None and trail.jumps_at(~flags)


def _are_credible(reading: Reading, kind: Role, flags: Array, is_inverted: bool) -> bool:
    """Return whether to believe an array whose name only hints at flags.

    It may instead be a mask of the valid rows, or mark some other event. So it must not come in
    long runs. If it is inverted, or other flags end episodes, the observations must jump at it too.
    """
    comes_in_runs = (flags[1:] & flags[:-1]).sum() > flags.sum() / 2
    if comes_in_runs and (is_inverted or flags.mean() > 0.25):
        return False
    trail = Trail.of_reading(reading)
    if trail is None or not (is_inverted or reading.ends.any()):
        return True
    ends = np.roll(flags, -1) if kind == Role.FIRST else flags
    return trail.jumps_at(ends & ~reading.ends)


def guess_index(reading: Reading, key: str, index: Index, is_trusted: bool) -> Hypothesis:
    """Return whether an array marks episodes, given that its name suggests an index.

    If flags already mark some ends, the observations must jump at the ends that ids or a counter
    would add, unless the name `is_trusted`.
    """
    starts = later_starts(index.role, index.values, reading.length)
    if starts is None:
        return _verdict(key, Role.INFO, Basis.DATA, "does not divide the steps into episodes")
    confirmed = _verdict(key, index.role, Basis.DATA, "divides the steps into episodes")
    if not len(starts):
        confirmed = _verdict(key, index.role, Basis.HINT, "is named like a mark of episodes")
    if is_trusted or index.role not in (Role.IDS, Role.COUNTER):
        return confirmed
    flagged_ends = reading.ends
    has_nothing_to_add = not len(starts) and (index.role is Role.IDS or flagged_ends.any())
    if has_nothing_to_add or 2 * len(starts) >= reading.length:
        return _verdict(key, Role.INFO, Basis.DEFAULT)
    if not flagged_ends.any():
        return confirmed
    trail = Trail.of_reading(reading)
    if trail is None:
        return _verdict(key, Role.INFO, Basis.DEFAULT)
    new_ends = np.zeros(reading.length, bool)
    new_ends[starts - 1] = ~flagged_ends[starts - 1]
    if not new_ends.any():
        # It agrees with the flags, which says nothing about any other place where it may change.
        return confirmed._replace(basis=Basis.HINT)
    if trail.jumps_at(new_ends):
        return confirmed
    return _verdict(key, Role.INFO, Basis.DATA, "changes where the observations do not jump")


def guess_reversal(reading: Reading, key: str, counter: Array) -> Hypothesis:
    """Return whether a step counter shows that the newest row comes first."""
    if _is_newest_first(reading, counter):
        return Hypothesis("rows.reverse", True, Basis.DATA, f"{quoted(key)} counts backwards")
    if len(counter) < 3:
        return Hypothesis("rows.reverse", False)
    evidence = f"{quoted(key)} does not show the newest step first"
    return Hypothesis("rows.reverse", False, Basis.DATA, evidence)


def _is_newest_first(reading: Reading, counter: Array) -> bool:
    """Return whether a step counter runs backwards, and nothing shows that it is a countdown."""
    backwards = counter[::-1].astype(float)
    is_last = np.diff(backwards) != 1
    start = backwards.min()
    is_counter = start in (0, 1) and (backwards[1:][is_last] == start).all()
    if len(counter) < 3 or not is_counter or 2 * is_last.sum() >= len(counter) - 1:
        return False
    ends = reading.marked(*END_FLAGS, Role.LAST)[::-1]
    starts = reading.marked(Role.FIRST)[::-1]
    if (ends[:-1] & ~is_last).any() or (starts[1:] & ~is_last).any():
        return False
    pairs = [(reading.columns.get(name), rows) for name, rows in reading.next_observations.items()]
    return continuity([(a, b) for a, b in pairs if a is not None and a.shape == b.shape]) < 0.5


def take_turns(ids: Array) -> bool:
    """Return whether the ids alternate, as in 0, 1, 0, 1. Long runs that reuse an id do not."""
    return _has_recurring_id(ids) and bool(2 * _count_changes(ids) >= len(ids) - 1)


def _has_recurring_id(ids: Array) -> bool:
    """Return whether some id comes back after a different one."""
    return _count_changes(ids) >= len(np.unique(ids))


def _count_changes(ids: Array) -> int:
    return int(np.count_nonzero(ids[1:] != ids[:-1]))


def guess_grouping(
    reading: Reading, indexes: Mapping[str, Index], counter: Array | None, trusted: Collection[str]
) -> Hypothesis | None:
    """Return the key of the ids by which to group the rows, or "". It is None if no id recurs.

    Among the ids that recur, it chooses those that make the observations change most smoothly. They
    must be clearly smoother than before, unless the ids are `trusted` and alternate.
    """
    recurring = {
        key: index.values
        for key, index in indexes.items()
        if index.role is Role.IDS and _has_recurring_id(index.values)
    }
    if not recurring:
        return None
    alternating = [key for key, ids in recurring.items() if key in trusted and take_turns(ids)]
    trail = Trail.of_reading(reading)
    if trail is None:
        chosen = next(iter(alternating), "")
    else:
        roughness = {
            key: trail.step_distances(order_by_ids(ids, counter)).mean()
            for key, ids in recurring.items()
        }
        best = min(roughness, key=lambda key: roughness[key])
        is_smoother = roughness[best] / (trail.step_distances().mean() or 1) < 0.8
        chosen = best if not reading.ends.all() and (is_smoother or best in alternating) else ""
    evidence = (
        f"the rows are interleaved by {quoted(chosen)}" if chosen else "no rows are interleaved"
    )
    return Hypothesis("rows.group_by", chosen, Basis.DATA, evidence)
