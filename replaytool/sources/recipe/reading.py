"""A `Reading`, which is one sequence of steps on its way from a file's arrays to episodes.

`sorting` makes a reading, and each later stage of `apply` returns a changed copy, for example one
without the rows that are not steps. Only the flags and the metadata are in memory.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np

from replaytool.fields import Array, is_observation
from replaytool.sources.base import Note
from replaytool.sources.containers.quoting import shortened
from replaytool.sources.decoders.rows import Rows
from replaytool.sources.decoders.views import picked
from replaytool.sources.recipe.roles import END_FLAGS, Role

_MAX_KEYS_LISTED = 12
_FLAG_DESCRIPTIONS = {Role.FIRST: "episode starts", Role.LAST: "episode ends"}


class Outcome(Enum):
    """What can become of an array."""

    FIELD = auto()
    FLAGS = auto()
    METADATA = auto()
    LEFT_OUT = auto()


class Use(NamedTuple):
    """What became of one array. `str()` gives the description that users see.

    Attributes:
        outcome: The kind of use.
        target: The name of the field, if it became one.
        role: The kind of flags, if it became flags.
        reason: Why the array was left out, if it was.
        drops_last_row: Whether it is a field with one row too many, which is not stored.
        gives_boundaries: Whether episode boundaries were also taken from it.
    """

    outcome: Outcome
    target: str = ""
    role: Role = Role.INFO
    reason: str = ""
    drops_last_row: bool = False
    gives_boundaries: bool = False

    def __str__(self) -> str:
        if self.outcome is Outcome.FIELD:
            text = self.target
        elif self.outcome is Outcome.FLAGS:
            text = _FLAG_DESCRIPTIONS.get(self.role, f"{self.role.value} flags")
        elif self.outcome is Outcome.METADATA:
            text = "metadata"
        else:
            text = f"left out ({self.reason})"
        if self.drops_last_row:
            text += " (without its last row)"
        if self.gives_boundaries:
            text += " and episode boundaries"
        return text


@dataclass(frozen=True)
class Reading:
    """One flat stream of steps, which may hold several episodes end to end.

    Attributes:
        length: The number of steps, which is the number of actions.
        columns: The arrays to store, by field name. Observations may have extra rows.
        next_observations: The next observations, under the field names of the observations.
        final_observations: One row for each episode, under the field names of the observations, if
            the final observations are kept apart.
        flags: One bool for each step, for each kind of flag. None of them is inverted.
        metadata: Small values that are stored with each of the episodes.
        uses: What became of each array, by its key in the file.
        notes: The notes for the conversion's summary.
        has_final_row: Marks the steps whose observation is followed by an extra row, which holds
            the episode's final observation. It is None until that has been worked out.
        next_is_unknown: Marks the steps whose next observation is missing or is not to be trusted.
        is_reordered: Whether the rows are no longer in the file's order.
    """

    length: int
    columns: Mapping[str, Rows]
    next_observations: Mapping[str, Rows] = field(default_factory=dict)
    final_observations: Mapping[str, Rows] = field(default_factory=dict)
    flags: Mapping[Role, Array] = field(default_factory=dict)
    metadata: Mapping[str, Any] = field(default_factory=dict)
    uses: Mapping[str, Use] = field(default_factory=dict)
    notes: tuple[Note, ...] = ()
    has_final_row: Array | None = None
    next_is_unknown: Array | None = None
    is_reordered: bool = False

    @property
    def observed(self) -> dict[str, Rows]:
        """The columns that are observations."""
        return {name: rows for name, rows in self.columns.items() if is_observation(name)}

    def marked(self, *roles: Role) -> Array:
        """Return a new mask of the steps at which any of these flags is set."""
        result = np.zeros(self.length, bool)
        for role in roles:
            if role in self.flags:
                result |= self.flags[role]
        return result

    @property
    def ends(self) -> Array:
        """A mask of the steps at which any flag ends an episode, or the next step starts one."""
        ends = self.marked(*END_FLAGS, Role.LAST)
        ends[:-1] |= self.marked(Role.FIRST)[1:]
        return ends

    def with_notes(self, *notes: Note) -> "Reading":
        """Return the reading with more notes."""
        return replace(self, notes=(*self.notes, *notes)) if notes else self

    def with_flags(self, role: Role, flags: Array) -> "Reading":
        """Return the reading with one kind of flags added or replaced."""
        return replace(self, flags={**self.flags, role: flags})

    def with_rows(self, order: Array, keeps_all_observations: bool = False) -> "Reading":
        """Return the reading with only the rows that have these numbers, in this order."""
        kept_whole = self.observed if keeps_all_observations else {}
        return replace(
            self,
            length=len(order),
            columns={
                name: rows if name in kept_whole else picked(rows, order)
                for name, rows in self.columns.items()
            },
            next_observations={
                name: picked(rows, order) for name, rows in self.next_observations.items()
            },
            flags={role: flags[order] for role, flags in self.flags.items()},
            next_is_unknown=None if self.next_is_unknown is None else self.next_is_unknown[order],
        )

    def without_non_steps(self, is_non_step: Array, has_final_row: Array) -> "Reading":
        """Return the reading without the marked rows, which are not steps.

        If the file has no next observations, every observation is kept, and `has_final_row` marks
        the steps that are followed by a final observation.
        """
        steps = np.flatnonzero(~is_non_step)
        if self.next_observations:
            return self.with_rows(steps)
        reading = self.with_rows(steps, keeps_all_observations=True)
        return replace(reading, has_final_row=has_final_row[steps])

    def note(self) -> Note:
        """Return the note that says what each key was read as. Of many keys, it lists only some."""
        by_importance = sorted(self.uses, key=lambda key: (_listing_rank(self.uses[key]), key))
        listed = sorted(by_importance[:_MAX_KEYS_LISTED])
        unlisted = by_importance[_MAX_KEYS_LISTED:]
        text = ", ".join(
            f"{shortened(key.strip())} -> {shortened(str(self.uses[key]), 120)}" for key in listed
        )
        if unlisted:
            text += f" and {len(unlisted):,} more"
            if num_left_out := sum(self.uses[key].outcome is Outcome.LEFT_OUT for key in unlisted):
                text += f" ({num_left_out:,} of them left out)"
            text += ". To see more of them, run `replaytool inspect` on the file"
        return Note(f"Keys were understood as: {text}", code="key-meanings")


def _listing_rank(use: Use) -> int:
    """Return how much a user needs to check this use. Lower ranks are listed first."""
    if use.outcome is Outcome.FLAGS or use.gives_boundaries:
        return 0
    if use.outcome is Outcome.FIELD:
        if use.target in ("observation", "next_observation", "action", "reward"):
            return 0
        return 3 if use.target.startswith("info/") else 1
    return 2 if use.outcome is Outcome.LEFT_OUT else 4
