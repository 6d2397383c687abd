"""Guessing which rows of a preallocated buffer or of stacked episodes hold steps.

Names such as `pos`, `size`, `full` and `mask` are only hints, so each is checked against the data.
`recipe.rows` explains the layouts, and applies the rules that are found here.
"""

import re
from collections.abc import Mapping

from replaytool.sources.base import Note
from replaytool.sources.containers.quoting import quoted
from replaytool.sources.decoders.rows import Rows
from replaytool.sources.decoders.views import is_numeric, size_of, whole
from replaytool.sources.infer import measures
from replaytool.sources.infer.hypothesis import Basis, Hypothesis
from replaytool.sources.recipe.roles import Meaning, Role
from replaytool.sources.recipe.rows import Buffer, mask_lengths
from replaytool.sources.recipe.schema import RowRules

_MASK = re.compile(r"(attention_|valid_|loss_)?masks?|(is_)?valids?|filled", re.IGNORECASE)


class _Ring(Buffer):
    """A buffer, with the tests for its size and its write position."""

    def integers(self, role: Role) -> dict[str, int]:
        """Return the values of this role that are single non-negative integers, by key."""
        if self.capacity <= 1:
            return {}  # a single value may then be a column with one step
        values = {
            key: whole(rows).item()
            for key, rows in self.with_role(role).items()
            if size_of(rows) == 1 and is_numeric(rows)
        }
        return {key: int(value) for key, value in values.items() if value >= 0 and value % 1 == 0}

    def has_wrapped(self, oldest: int) -> bool | None:
        """Return whether the steps start at row `oldest` and wrap around, or None if unclear.

        If they do, the last row leads on to row 0, and there is a jump just before `oldest`.
        """

        def by_field(role: Role) -> dict[str, Rows]:
            return {self._meanings[key].field: rows for key, rows in self.with_role(role).items()}

        trail = measures.Trail.of(by_field(Role.OBSERVATION), by_field(Role.NEXT))
        if trail is None:
            return None
        jump_at_end = trail.distance(self.capacity - 1, 0)
        jump_at_oldest = trail.distance(oldest - 1, oldest)
        has_next_observations = trail.following is not trail.observed
        if has_next_observations and (jump_at_end == 0) != (jump_at_oldest == 0):
            return jump_at_end == 0
        return True if 3 * jump_at_end < jump_at_oldest else None


def guess_mask(arrays: Mapping[str, Rows], meanings: Mapping[str, Meaning]) -> Hypothesis:
    """Return the key of the mask that marks the real steps of stacked episodes, or ""."""
    for key, rows in arrays.items():
        has_other_meaning = key in meanings and meanings[key].is_sure
        if _MASK.fullmatch(key) and not has_other_meaning:
            lengths = mask_lengths(rows)
            # With no more than one zero in each row, it may as well be `1 - done`.
            if lengths is not None and lengths.min() < rows.shape[1] - 1:
                evidence = f"each row of {quoted(key)} is ones followed by zeros"
                return Hypothesis("rows.mask", key, Basis.DATA, evidence)
    return Hypothesis("rows.mask", "")


def guess_rules(
    arrays: Mapping[str, Rows], meanings: Mapping[str, Meaning], is_padded: bool, drops_filler: bool
) -> tuple[RowRules, Hypothesis | None]:
    """Return the rules for the rows in use that the data confirms, and any doubt.

    A doubt is about the write position of a buffer that may have wrapped around. `is_padded` says
    that the arrays are one episode from a stack of them. Without `drops_filler`, a stored size
    counts only if the rows that it excludes are also blank.
    """
    buffer = _Ring(arrays, meanings, is_padded)
    capacity = buffer.capacity
    positions = buffer.integers(Role.POSITION)
    sizes = buffer.integers(Role.SIZE)
    full_flags = buffer.integers(Role.FULL)
    lengths = buffer.integers(Role.LENGTHS) if is_padded else {}
    rules = RowRules(padding="drop" if drops_filler else "keep")

    def key_of(values: Mapping[str, int], wanted: int) -> str:
        return next((key for key, value in values.items() if value == wanted), "")

    # A buffer that is not full says how many rows are in use. Names such as `size` and `index` are
    # common, so blank rows or a second value must confirm it.
    for key, count in (lengths | sizes | positions).items():
        if count >= capacity or key_of(full_flags, 1):
            continue
        is_confirmed = (
            key in lengths
            or key_of(full_flags, 0)
            or (count in sizes.values() and count in positions.values())
        )
        if buffer.is_unused_from(count) or (is_confirmed and drops_filler):
            if key in positions:
                return rules._replace(position=key, full=key_of(full_flags, 0)), None
            return rules._replace(used=key, position=key_of(positions, count)), None

    rules = rules._replace(used=key_of(lengths | sizes, capacity), full=key_of(full_flags, 1))
    is_full = bool(rules.full) or capacity in sizes.values()
    for key, position in positions.items():
        oldest = position % capacity
        if not oldest:
            rules = rules._replace(position=key) if is_full else rules
            continue
        has_wrapped = buffer.has_wrapped(oldest)
        if has_wrapped or (is_full and has_wrapped is None):
            return rules._replace(position=key), None
        if has_wrapped is None:
            text = (
                f"The rows were kept in their saved order, although {quoted(key)} may be the write "
                "position of a full ring buffer. If it is, save a recipe with `replaytool inspect "
                "--save-recipe`, and name it there as rows.position"
            )
            warning = Note(text, warning=True, code="possible-ring-buffer")
            evidence = f"{quoted(key)} may be a write position"
            doubt = Hypothesis("rows.position", "", Basis.DOUBT, evidence, warning)
            return rules._replace(padding="keep"), doubt
    return rules, None
