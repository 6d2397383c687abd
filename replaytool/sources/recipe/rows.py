"""Applying a recipe's rules for which rows of a preallocated buffer hold steps.

Replay buffers are usually allocated at full size, and saved as they are. One that is not yet full
ends in unused rows. A full ring buffer has wrapped around, so its oldest step is at the write
position and not at row 0. Stacked episodes of different lengths are padded in a similar way. Where
no other rule applies, the rule for padding drops a tail of blank rows.
"""

from collections.abc import Mapping

import numpy as np

from replaytool.fields import Array
from replaytool.sources.base import Note
from replaytool.sources.containers.quoting import quoted, quoted_list
from replaytool.sources.decoders.compare import is_blank, unequal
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
from replaytool.sources.recipe.roles import END_FLAGS, STEP_ROLES, Meaning, Role, keys_with_role
from replaytool.sources.recipe.schema import RowRules
from replaytool.wording import counted

_KEEP_ROW = "If it is a real step, pass --option filler=keep"
_KEEP_ROWS = "If they are real steps, pass --option filler=keep"


class Buffer:
    """Flat arrays that may have unused rows. `capacity` is the length of the shortest step data."""

    def __init__(
        self, arrays: Mapping[str, Rows], meanings: Mapping[str, Meaning], is_padded: bool
    ) -> None:
        self.arrays = arrays
        self._is_padded = is_padded
        self._meanings = meanings
        self.step_data = [rows for rows in self.with_role(*STEP_ROLES).values() if rows.shape]
        self.capacity = min(map(length_of, self.step_data), default=0)

    def with_role(self, *roles: Role) -> dict[str, Rows]:
        """Return the readable arrays that have one of these roles, by key."""
        keys = keys_with_role(self._meanings, *roles)
        return {key: self.arrays[key] for key in keys if not problem_of(self.arrays[key])}

    def is_unused_from(self, row: int) -> bool:
        """Return whether this row and the next two are blank, apart from a final observation."""
        non_observations = [
            rows
            for rows in self.with_role(Role.ACTION, Role.REWARD, Role.NEXT).values()
            if rows.shape
        ]
        this_row = slice(row, row + 1)
        later_rows = slice(row + 1, min(row + 3, self.capacity))
        has_no_step = (
            not non_observations
            or is_blank(non_observations, this_row).all()
            or self.blank(this_row).all()
        )
        is_last_row = later_rows.start == later_rows.stop
        return bool(has_no_step and (is_last_row or self.blank(later_rows).all()))

    def blank(self, rows: slice) -> Array:
        """Return a mask of those `rows` that hold nothing, or that are padding made of NaN."""
        are_blank = is_blank(self.step_data, rows)
        observations = list(self.with_role(Role.OBSERVATION).values())
        if len(observations) == 1:
            [observed] = observations
            if observed.dtype.kind == "f" and observed.shape[1:]:
                has_filler = self._has_filler(rows)
                if has_filler.any():
                    is_nan = np.isnan(observed[rows]).reshape(len(are_blank), -1).all(1)
                    are_blank |= is_nan & has_filler
        return are_blank

    def _has_filler(self, rows: slice) -> Array:
        """Return a mask of those `rows` that have the last row's action, and no reward.

        A sensor that fails gives NaN too, but the actions and rewards then go on.
        """
        is_filler = np.ones(rows.stop - rows.start, bool)
        rewards = [column for column in self.with_role(Role.REWARD).values() if column.shape]
        if rewards and not self._is_padded:
            is_filler &= is_blank(rewards, rows)
        for column in self.with_role(Role.ACTION, Role.REWARD).values():
            if column.shape and is_filler.any():
                block = np.asarray(column[rows])
                last = np.broadcast_to(column[self.capacity - 1 : self.capacity], block.shape)
                is_filler &= ~unequal(block, last)
        return is_filler

    def first_steps(self, count: int) -> dict[str, Rows]:
        """Return the arrays cut to `count` steps, and a final observation if one was written."""
        observations = [rows for rows in self.with_role(Role.OBSERVATION).values() if rows.shape]
        # A single number or a vector of integers may really be zero.
        floats = [rows for rows in observations if rows.dtype.kind == "f" and rows.shape[1:] > (1,)]
        lacks_final = bool(floats) and is_blank(observations, slice(count, count + 1))[0]
        result = dict(self.arrays)
        for key, rows in self.arrays.items():
            extra_rows = length_of(rows) - self.capacity
            if extra_rows in (0, 1):
                result[key] = first_rows(rows, count if lacks_final else count + extra_rows)
        return result


def mask_lengths(rows: Rows) -> Array | None:
    """Return the number of ones in each row of a mask, or None unless only zeros follow them."""
    if not is_numeric(rows) or len(rows.shape) != 2:
        return None
    mask = whole(rows)
    lengths: Array = np.count_nonzero(mask, axis=1)
    expected = np.arange(mask.shape[1], dtype=np.int64) < lengths[:, None]
    return lengths if (mask == expected).all() else None


def mask_to_lengths(arrays: Mapping[str, Rows], key: str) -> dict[str, Rows]:
    """Return the arrays of stacked episodes, with their mask replaced by their lengths."""
    lengths = mask_lengths(named_by_rule(arrays, key))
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


def in_time_order(
    arrays: Mapping[str, Rows], meanings: Mapping[str, Meaning], rules: RowRules, is_padded: bool
) -> tuple[Mapping[str, Rows], list[Note]]:
    """Return the rows that are in use, oldest first, with notes on what was dropped or moved."""
    buffer = Buffer(arrays, meanings, is_padded)
    capacity = buffer.capacity
    if rules.steps:
        return _cut(buffer, rules.steps)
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


def _cut(buffer: Buffer, count: int) -> tuple[dict[str, Rows], list[Note]]:
    """Return the arrays cut to a number of steps, whether or not they are equally long."""
    if buffer.capacity < count:
        raise MalformedError(
            f"the recipe keeps {counted(count, 'step')}, but an array has only "
            f"{counted(buffer.capacity, 'row')}",
            "Lower rows.steps, or convert this file with a recipe of its own",
        )
    arrays = {
        key: first_rows(rows, count) if length_of(rows) >= buffer.capacity else rows
        for key, rows in buffer.arrays.items()
    }
    note = Note.counted(
        "unused-rows",
        max(map(length_of, buffer.step_data)) - count,
        "row was dropped because it comes after the recipe's rows.steps",
        "rows were dropped because they come after the recipe's rows.steps",
    )
    return arrays, [note]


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


def _unroll(buffer: Buffer, position_key: str, oldest: int) -> tuple[dict[str, Rows], list[Note]]:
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


def _count_rows_before_padding(buffer: Buffer, is_padded: bool) -> int:
    """Return how many rows come before the padding, or the capacity if there seems to be none.

    Padding is a tail of blank rows. In a stacked episode, it may be a done flag that stays set.
    """
    capacity = buffer.capacity
    flag_columns = [
        whole(rows).reshape(-1) != 0
        for rows in buffer.with_role(*END_FLAGS).values()
        if is_numeric(rows) and size_of(rows) == length_of(rows) == capacity
    ]
    done = np.logical_or.reduce([np.zeros(capacity, bool), *flag_columns])
    observations = [rows for rows in buffer.with_role(Role.OBSERVATION).values() if rows.shape]
    if is_padded and done.any():
        end = int(done.argmax())
        later_rows = slice(end + 2, capacity)  # the row between may hold a final observation
        is_blank_later = (
            bool(observations) and end + 2 < capacity and is_blank(observations, later_rows).all()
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
