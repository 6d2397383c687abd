"""Finding which rows of a preallocated buffer hold steps, and putting them in time order.

Replay buffers are usually allocated at full size, and saved as they are. One that is not yet full
ends in unused rows. A full ring buffer has wrapped around, so its oldest step is at the write
position and not at row 0. Stacked episodes of different lengths are padded in a similar way.

`infer_rules` finds values such as `pos`, `size` and `full`, and checks them against the data.
`in_time_order` applies those rules, or a recipe's. Where none applies, a tail of blank rows is
taken for padding.
"""

import re
from collections.abc import Mapping

import numpy as np

from replaytool.fields import Array
from replaytool.sources.base import Note
from replaytool.sources.containers.quoting import quoted, quoted_list
from replaytool.sources.decoders.rows import Rows, blocks, length_of
from replaytool.sources.decoders.views import (
    first_rows,
    is_numeric,
    picked,
    problem_of,
    size_of,
    whole,
)
from replaytool.sources.errors import MalformedError, set_aside
from replaytool.sources.plain import evidence
from replaytool.sources.plain.names import STEP_ROLES, Meaning, keys_with_role
from replaytool.sources.recipe import RowRules

_MASK = re.compile(r"(attention_|valid_|loss_)?masks?|(is_)?valids?|filled", re.IGNORECASE)
_KEEP_ROW = "If it is a real step, pass --option filler=keep"
_KEEP_ROWS = "If they are real steps, pass --option filler=keep"


class _Buffer:
    """Flat arrays that may have unused rows. `capacity` is the length of the shortest step data."""

    def __init__(
        self, arrays: Mapping[str, Rows], meanings: Mapping[str, Meaning], is_padded: bool
    ) -> None:
        self.arrays = arrays
        self._is_padded = is_padded
        self._meanings = meanings
        self.step_data = [rows for rows in self.with_role(*STEP_ROLES).values() if rows.shape]
        self.capacity = min(map(length_of, self.step_data), default=0)

    def with_role(self, *roles: str) -> dict[str, Rows]:
        """Return the readable arrays that have one of these roles, by key."""
        keys = keys_with_role(self._meanings, *roles)
        return {key: self.arrays[key] for key in keys if not problem_of(self.arrays[key])}

    def integers(self, role: str) -> dict[str, int]:
        """Return the values of this role that are single non-negative integers, by key."""
        if self.capacity <= 1:
            return {}  # a single value may then be a column with one step
        values = {
            key: whole(rows).item()
            for key, rows in self.with_role(role).items()
            if size_of(rows) == 1 and is_numeric(rows)
        }
        return {key: int(value) for key, value in values.items() if value >= 0 and value % 1 == 0}

    def is_unused_from(self, row: int) -> bool:
        """Return whether this row and the next two are blank, apart from a final observation."""
        non_observations = [
            rows for rows in self.with_role("action", "reward", "next").values() if rows.shape
        ]
        this_row = slice(row, row + 1)
        later_rows = slice(row + 1, min(row + 3, self.capacity))
        has_no_step = (
            not non_observations
            or evidence.is_blank(non_observations, this_row).all()
            or self.blank(this_row).all()
        )
        is_last_row = later_rows.start == later_rows.stop
        return bool(has_no_step and (is_last_row or self.blank(later_rows).all()))

    def blank(self, rows: slice) -> Array:
        """Return a mask of those `rows` that hold nothing, or that are padding made of NaN."""
        is_blank = evidence.is_blank(self.step_data, rows)
        observations = list(self.with_role("observation").values())
        if len(observations) == 1:
            [observed] = observations
            if observed.dtype.kind == "f" and observed.shape[1:]:
                is_nan = np.isnan(observed[rows]).reshape(len(is_blank), -1).all(1)
                if is_nan.any():
                    is_blank |= is_nan & self._has_filler(rows)
        return is_blank

    def _has_filler(self, rows: slice) -> Array:
        """Return a mask of those `rows` that have the last row's action, and no reward.

        A sensor that fails gives NaN too, but the actions and rewards then go on.
        """
        is_filler = np.ones(rows.stop - rows.start, bool)
        for column in self.with_role("action", "reward").values():
            if column.shape:
                block = np.asarray(column[rows])
                last = np.broadcast_to(column[self.capacity - 1 : self.capacity], block.shape)
                is_filler &= ~evidence.unequal(block, last)
        rewards = [column for column in self.with_role("reward").values() if column.shape]
        if rewards and not self._is_padded:
            is_filler &= evidence.is_blank(rewards, rows)
        return is_filler

    def has_wrapped(self, oldest: int) -> bool | None:
        """Return whether the steps start at row `oldest` and wrap around, or None if unclear.

        If they do, the last row leads on to row 0, and there is a jump just before `oldest`.
        """

        def by_field(role: str) -> dict[str, Rows]:
            return {self._meanings[key].field: rows for key, rows in self.with_role(role).items()}

        trail = evidence.Trail.of(by_field("observation"), by_field("next"))
        if trail is None:
            return None
        jump_at_end = trail.distance(self.capacity - 1, 0)
        jump_at_oldest = trail.distance(oldest - 1, oldest)
        has_next_observations = trail.following is not trail.observed
        if has_next_observations and (jump_at_end == 0) != (jump_at_oldest == 0):
            return jump_at_end == 0
        return True if 3 * jump_at_end < jump_at_oldest else None

    def first_steps(self, count: int) -> dict[str, Rows]:
        """Return the arrays cut to `count` steps, and a final observation if one was written."""
        observations = [rows for rows in self.with_role("observation").values() if rows.shape]
        # A single number or a vector of integers may really be zero.
        floats = [rows for rows in observations if rows.dtype.kind == "f" and rows.shape[1:] > (1,)]
        lacks_final = bool(floats) and evidence.is_blank(observations, slice(count, count + 1))[0]
        result = dict(self.arrays)
        for key, rows in self.arrays.items():
            extra_rows = length_of(rows) - self.capacity
            if extra_rows in (0, 1):
                result[key] = first_rows(rows, count if lacks_final else count + extra_rows)
        return result


def _mask_lengths(rows: Rows) -> Array | None:
    """Return the number of ones in each row of a mask, or None unless only zeros follow them."""
    if not is_numeric(rows) or len(rows.shape) != 2:
        return None
    mask = whole(rows)
    lengths: Array = np.count_nonzero(mask, axis=1)
    expected = np.arange(mask.shape[1], dtype=np.int64) < lengths[:, None]
    return lengths if (mask == expected).all() else None


def infer_mask(arrays: Mapping[str, Rows], meanings: Mapping[str, Meaning]) -> str:
    """Return the key of the mask that marks the real steps of stacked episodes, or ""."""
    for key, rows in arrays.items():
        has_other_meaning = key in meanings and meanings[key].is_sure
        if _MASK.fullmatch(key) and not has_other_meaning:
            lengths = _mask_lengths(rows)
            # With no more than one zero in each row, it may as well be `1 - done`.
            if lengths is not None and lengths.min() < rows.shape[1] - 1:
                return key
    return ""


def mask_to_lengths(arrays: Mapping[str, Rows], key: str) -> dict[str, Rows]:
    """Return the arrays of stacked episodes, with their mask replaced by their lengths."""
    lengths = _mask_lengths(named_by_rule(arrays, key))
    if lengths is None:
        raise MalformedError(
            f"{quoted(key)} is the recipe's mask, but its rows are not ones followed by zeros",
            "Choose another array for rows.mask, or remove that rule",
        )
    return {**arrays, key: lengths}


def named_by_rule(arrays: Mapping[str, Rows], key: str) -> Rows:
    """Return the array that one of a recipe's row rules names."""
    if key not in arrays:
        raise MalformedError(
            f"the file has no {quoted(key)} for the recipe's rows",
            f"Its arrays are {quoted_list(arrays, 12)}",
        )
    return arrays[key]


def infer_rules(
    arrays: Mapping[str, Rows], meanings: Mapping[str, Meaning], is_padded: bool, drops_filler: bool
) -> tuple[RowRules, list[Note]]:
    """Return the rules for the rows in use that the data confirms, and a warning if in doubt.

    `is_padded` says that the arrays are one episode from a stack of them. Without `drops_filler`,
    a stored size counts only if the rows that it excludes are also blank.
    """
    buffer = _Buffer(arrays, meanings, is_padded)
    capacity = buffer.capacity
    positions = buffer.integers("position")
    sizes = buffer.integers("size")
    full_flags = buffer.integers("full")
    lengths = buffer.integers("lengths") if is_padded else {}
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
                return rules._replace(position=key, full=key_of(full_flags, 0)), []
            return rules._replace(used=key, position=key_of(positions, count)), []

    rules = rules._replace(used=key_of(lengths | sizes, capacity), full=key_of(full_flags, 1))
    is_full = bool(rules.full) or capacity in sizes.values()
    for key, position in positions.items():
        oldest = position % capacity
        if not oldest:
            rules = rules._replace(position=key) if is_full else rules
            continue
        has_wrapped = buffer.has_wrapped(oldest)
        if has_wrapped or (is_full and has_wrapped is None):
            return rules._replace(position=key), []
        if has_wrapped is None:
            text = (
                f"The rows were kept in their saved order, although {quoted(key)} may be the write "
                "position of a full ring buffer. If it is, save a recipe with `replaytool inspect "
                "--save-recipe`, and name it there as rows.position"
            )
            warning = Note(text, warning=True, code="possible-ring-buffer")
            return rules._replace(padding="keep"), [warning]
    return rules, []


def in_time_order(
    arrays: Mapping[str, Rows], meanings: Mapping[str, Meaning], rules: RowRules, is_padded: bool
) -> tuple[Mapping[str, Rows], list[Note]]:
    """Return the rows that are in use, oldest first, with notes on what was dropped or moved."""
    buffer = _Buffer(arrays, meanings, is_padded)
    capacity = buffer.capacity
    if not capacity:
        return arrays, []
    key = rules.mask or rules.used
    count = _integer(arrays, key) if key else capacity
    if count >= capacity and rules.position:
        key = rules.position
        position = _integer(arrays, key)
        if rules.full:
            is_filling = not _integer(arrays, rules.full)
        else:
            is_filling = position < capacity and buffer.is_unused_from(position)
        if is_filling:
            count = position
        elif position % capacity:
            return _unroll(buffer, key, position % capacity)
    if count < capacity:
        if not count and not is_padded:
            raise MalformedError(
                f"the buffer holds no steps, because {quoted(key)} is 0",
                "Remove the file from the source, or save the buffer after it has been filled",
            )
        is_sure = is_padded or buffer.is_unused_from(count)
        return buffer.first_steps(count), [_unused_rows_note(key, capacity - count, is_sure)]

    count = _count_rows_before_padding(buffer, is_padded) if rules.padding == "drop" else capacity
    if count < capacity:
        note = Note.counted(
            "padding-rows",
            capacity - count,
            "row was dropped from the end of the arrays because it looks like padding. "
            f"{_KEEP_ROW}",
            "rows were dropped from the end of the arrays because they look like padding. "
            f"{_KEEP_ROWS}",
            warning=True,
        )
        return buffer.first_steps(count), [note]
    return arrays, []


def _integer(arrays: Mapping[str, Rows], key: str) -> int:
    """Return the value of an array that a row rule names, which must be a single count."""
    rows = named_by_rule(arrays, key)
    value = whole(rows).item() if size_of(rows) == 1 and is_numeric(rows) else -1
    if not (value >= 0 and value % 1 == 0):
        raise MalformedError(
            f"{quoted(key)} is in the recipe's rows, but it is not one integer of at least 0",
            "Choose another array for that rule, or remove the rule",
        )
    return int(value)


def _unused_rows_note(key: str, count: int, is_sure: bool) -> Note:
    singular = f"row was dropped because {quoted(key)} shows that it is unused"
    plural = f"rows were dropped because {quoted(key)} shows that they are unused"
    if not is_sure:
        singular += f". {_KEEP_ROW}"
        plural += f". {_KEEP_ROWS}"
    return Note.counted("unused-rows", count, singular, plural, warning=not is_sure)


def _unroll(buffer: _Buffer, position_key: str, oldest: int) -> tuple[dict[str, Rows], list[Note]]:
    """Return the arrays of a full ring buffer, rotated so that row `oldest` comes first."""
    if any(length_of(rows) != buffer.capacity for rows in buffer.step_data):
        cause = (
            f"{quoted(position_key)} suggests a ring buffer that has wrapped around, but the "
            "arrays differ in length, so they cannot be put in time order"
        )
        raise set_aside(position_key, cause, "Give the arrays the same length")
    order = np.roll(np.arange(buffer.capacity, dtype=np.int64), -oldest)
    rotated = {
        key: picked(rows, order) if length_of(rows) == buffer.capacity else rows
        for key, rows in buffer.arrays.items()
    }
    rest = (
        f"put in time order by {quoted(position_key)}. The start of the oldest episode may have "
        "been overwritten"
    )
    note = Note.counted(
        "ring-buffer-reordered",
        1,
        f"file holds a ring buffer, which was {rest}",
        f"files hold ring buffers, which were {rest}",
    )
    return rotated, [note]


def _count_rows_before_padding(buffer: _Buffer, is_padded: bool) -> int:
    """Return how many rows come before the padding, or the capacity if there seems to be none.

    Padding is a tail of blank rows. In a stacked episode, it may be a done flag that stays set.
    """
    capacity = buffer.capacity
    flag_columns = [
        whole(rows).reshape(-1) != 0
        for rows in buffer.with_role("done", "terminated", "truncated").values()
        if is_numeric(rows) and size_of(rows) == length_of(rows) == capacity
    ]
    done = np.logical_or.reduce([np.zeros(capacity, bool), *flag_columns])
    observations = [rows for rows in buffer.with_role("observation").values() if rows.shape]
    if is_padded and done.any():
        end = int(done.argmax())
        later_rows = slice(end + 2, capacity)  # the row between may hold a final observation
        is_blank_later = (
            bool(observations)
            and end + 2 < capacity
            and evidence.is_blank(observations, later_rows).all()
        )
        if is_blank_later or done[end:].all():
            return end + 1
    if not observations or not capacity or not buffer.blank(slice(capacity - 1, capacity))[0]:
        return capacity

    count = 0
    for rows in blocks(buffer.with_role(*STEP_ROLES), 0, capacity):
        used = np.flatnonzero(~buffer.blank(rows))
        if len(used):
            count = rows.start + int(used[-1]) + 1
    # If the observations have an extra row, the last one that is filled may be the final one.
    has_final_row = all(length_of(rows) > capacity for rows in observations)
    if has_final_row and count > 1 and buffer.is_unused_from(count - 1) and not done[count - 1]:
        count -= 1
    looks_like_padding = (
        count > 0 and (done[count - 1] or capacity - count > 1) and not done[count:].any()
    )
    # An observation that is a single number may really be zero, so its blank tail must be long.
    has_several_features = sum(size_of(rows) // length_of(rows) for rows in observations) > 1
    is_convincing = has_several_features or is_padded or capacity - count > count / 4
    return count if looks_like_padding and is_convincing else capacity
