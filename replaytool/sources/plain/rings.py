"""Preallocated arrays and ring buffers: which rows hold steps, and in what order."""

import re
from collections.abc import Mapping

import numpy as np

from replaytool.fields import Array
from replaytool.sources.base import Note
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
from replaytool.sources.plain.names import STEP_ROLES, Meaning

_MASK = re.compile(r"(attention_|valid_|loss_)?masks?|(is_)?valids?|filled", re.IGNORECASE)
KEEP = "If they are steps, pass --option filler=keep"


class _Buffer:
    def __init__(self, arrays: Mapping[str, Rows], meanings: Mapping[str, Meaning]) -> None:
        self.arrays, self._meanings = arrays, meanings
        self.steps = [rows for rows in self.having(*STEP_ROLES).values() if rows.shape]
        self.capacity = min(map(length_of, self.steps), default=0)

    def having(self, *roles: str) -> dict[str, Rows]:
        keys = (key for key, meaning in self._meanings.items() if meaning.role in roles)
        return {key: self.arrays[key] for key in keys if not problem_of(self.arrays[key])}

    def stated(self, *roles: str) -> dict[str, int]:
        """The single whole numbers of these roles."""
        singles = {k: v for k, v in self.having(*roles).items() if size_of(v) == 1 < self.capacity}
        values = {key: whole(rows).item() for key, rows in singles.items() if is_numeric(rows)}
        return {key: int(value) for key, value in values.items() if value >= 0 and value % 1 == 0}

    def is_blank_from(self, row: int) -> bool:
        """The row itself may hold a final observation."""
        acts = [rows for rows in self.having("action", "reward", "next").values() if rows.shape]
        later = slice(row + 1, min(row + 3, self.capacity))
        is_idle = not acts or evidence.is_blank(acts, slice(row, row + 1)).all()
        is_idle = is_idle or self.blank(slice(row, row + 1)).all()
        return bool(is_idle and (later.start == later.stop or self.blank(later).all()))

    def blank(self, rows: slice) -> Array:
        """Which of these rows hold nothing, or an observation that is all NaN."""
        marks = evidence.is_blank(self.steps, rows)
        for seen in self.having("observation").values():
            if seen.dtype.kind == "f" and seen.shape[1:] and len(self.having("observation")) == 1:
                marks |= np.isnan(seen[rows]).reshape(len(marks), -1).all(1)
        return marks

    def is_seam(self, oldest: int) -> bool | None:
        """Whether the last row leads to the first better than rows do across this one."""
        seen, following = (
            {self._meanings[key].field: rows for key, rows in self.having(role).items()}
            for role in ("observation", "next")
        )
        if (trail := evidence.Trail.of(seen, following)) is None:
            return None
        wrap, seam = trail.gap(self.capacity - 1, 0), trail.gap(oldest - 1, oldest)
        if trail.following is not trail.seen and bool(wrap) != bool(seam):
            return not wrap
        return True if 3 * wrap < seam else None

    def cut(self, count: int) -> dict[str, Rows]:
        """An array with a spare row keeps one."""
        return {
            key: first_rows(rows, count + spare) if spare in (0, 1) else rows
            for key, rows in self.arrays.items()
            for spare in [length_of(rows) - self.capacity]
        }


def with_lengths_for_a_mask(
    arrays: dict[str, Rows], meanings: dict[str, Meaning]
) -> tuple[dict[str, Rows], dict[str, Meaning]]:
    """In a stack of episodes, a mask of the real steps only gives their lengths."""
    for key, rows in arrays.items():
        is_told = key in meanings and meanings[key].is_sure
        if _MASK.fullmatch(key) and not is_told and is_numeric(rows) and len(rows.shape) == 2:
            mask = whole(rows)
            lengths = np.count_nonzero(mask, axis=1)
            is_prefix = (
                mask == (np.arange(mask.shape[1], dtype=np.int64) < lengths[:, None])
            ).all()
            # With no more than one zero in a row, it may as well be `1 - done`.
            if is_prefix and lengths.min() < mask.shape[1] - 1:
                return arrays | {key: lengths}, meanings | {key: Meaning("lengths", is_sure=False)}
    return arrays, meanings


def in_time_order(
    arrays: Mapping[str, Rows], meanings: Mapping[str, Meaning], is_padded: bool, drops_filler: bool
) -> tuple[Mapping[str, Rows], list[Note]]:
    """The rows that are in use. With `is_padded`, they are one episode of a stack of them."""
    buffer = _Buffer(arrays, meanings)
    capacity = buffer.capacity
    positions, sizes = buffer.stated("position"), buffer.stated("size")
    fulls = set(buffer.stated("full").values())
    lengths = buffer.stated("lengths") if is_padded else {}
    for key, count in (lengths | sizes | positions).items():
        is_agreed = (
            key in lengths or 0 in fulls or count in {*sizes.values()} & {*positions.values()}
        )
        if count >= capacity or 1 in fulls:
            continue
        if (is_blank := buffer.is_blank_from(count)) or (is_agreed and drops_filler):
            if not count and not is_padded:
                raise MalformedError(
                    f"holds no steps, as its {key!r} is 0", "Save it when it has some"
                )
            is_sure = is_blank or key in lengths
            text = f"Unused rows dropped, past {key!r}" + f". {KEEP}" * (not is_sure)
            return buffer.cut(count), [Note(text, capacity - count, warning=not is_sure)]
    is_full = 1 in fulls or capacity in sizes.values()
    for key, position in positions.items():
        if not (oldest := position % capacity):
            continue
        is_seam = buffer.is_seam(oldest)
        if is_seam or (is_full and is_seam is None):
            return _rolled(buffer, key, oldest)
        if is_seam is None:
            text = f"Rows were kept in their order. If {key!r} is where a full ring writes next, "
            return arrays, [Note(f"{text}save it again with full=True", warning=True)]
    if drops_filler and (count := _filled(buffer, is_padded)) < capacity:
        text = f"Rows dropped as padding, after the last that holds anything new. {KEEP}"
        return buffer.cut(count), [Note(text, capacity - count, warning=True)]
    return arrays, []


def _rolled(buffer: _Buffer, key: str, oldest: int) -> tuple[dict[str, Rows], list[Note]]:
    if any(length_of(rows) != buffer.capacity for rows in buffer.steps):
        cause = f"is a ring by its {key!r}, and its arrays differ in length"
        raise set_aside(key, cause, "Save them at one length")
    order = np.roll(np.arange(buffer.capacity, dtype=np.int64), -oldest)
    rolled = {
        key: picked(rows, order) if length_of(rows) == buffer.capacity else rows
        for key, rows in buffer.arrays.items()
    }
    text = f"Ring buffers put in time order by {key!r}; their first episode may lack its start"
    return rolled, [Note(text, 1)]


def _filled(buffer: _Buffer, is_padded: bool) -> int:
    """How many rows come before a tail of zeros, or of an ending that stays set."""
    capacity = buffer.capacity
    endings = [
        whole(rows).reshape(-1) != 0
        for rows in buffer.having("done", "terminated", "truncated").values()
        if is_numeric(rows) and size_of(rows) == length_of(rows) == capacity
    ]
    ended = np.logical_or.reduce([np.zeros(capacity, bool), *endings])
    seen = [rows for rows in buffer.having("observation").values() if rows.shape]
    if is_padded and ended.any():
        first = int(ended.argmax())
        later = slice(first + 2, capacity)  # the row between may hold a final observation
        is_idle = bool(seen) and first + 2 < capacity and evidence.is_blank(seen, later).all()
        if is_idle or ended[first:].all():
            return first + 1
    last = slice(capacity - 1, capacity)
    if not seen or not capacity or not buffer.blank(last)[0]:
        return capacity
    count = 0
    for rows in blocks(buffer.having(*STEP_ROLES), 0, capacity):
        used = np.flatnonzero(~buffer.blank(rows))
        count = rows.start + int(used[-1]) + 1 if len(used) else count
    # With a spare row for each array of observations, the last that is filled is the final one.
    has_spare = all(length_of(rows) > capacity for rows in seen)
    if has_spare and count > 1 and buffer.is_blank_from(count - 1) and not ended[count - 1]:
        count -= 1
    is_rich = sum(size_of(rows) // length_of(rows) for rows in seen) > 1
    is_plain = count > 0 and (ended[count - 1] or capacity - count > 1) and not ended[count:].any()
    return (
        count if is_plain and (is_rich or is_padded or capacity - count > count / 4) else capacity
    )
