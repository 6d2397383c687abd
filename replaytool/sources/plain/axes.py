"""Arrays of `(episode, time, ...)` or `(time, environment, ...)`: which axis is time."""

import math
from collections.abc import Iterator, Mapping

from replaytool.sources.base import Note
from replaytool.sources.decoders.rows import Rows, length_of
from replaytool.sources.decoders.views import (
    View,
    is_numeric,
    preview,
    problem_of,
    row_of,
    within_rows,
)
from replaytool.sources.errors import MalformedError
from replaytool.sources.plain import evidence
from replaytool.sources.plain.names import FLAGS, Meaning

_CHOOSE = (
    "Pass --time-axis 0 if they are (time, environment, ...), or --time-axis 1 if they are "
    "(episode, time, ...)"
)
_TIME_FIRST = "--time-axis", "0"
_MAX_PREVIEW_BYTES = 256 << 20


class Axes:
    """The first two axes of the arrays that have a row for each step."""

    def __init__(self, arrays: Mapping[str, Rows], meanings: Mapping[str, Meaning]) -> None:
        self._arrays, self._meanings = arrays, meanings
        self._seen = self._having("observation")
        self._acts = [*self._having("action").values()]
        self._singles = [r for r in self._having("reward", *FLAGS).values() if r.shape]
        every = *self._acts, *self._singles, *self._seen.values()
        self._shape = next((rows.shape[:2] for rows in every if rows.shape), ())

    def _having(self, *roles: str) -> dict[str, Rows]:
        return {
            meaning.field or key: self._arrays[key]
            for key, meaning in self._meanings.items()
            if meaning.role in roles
            and not problem_of(self._arrays[key])
            and (meaning.is_sure or meaning.role != "not done" or len(roles) == 1)
        }

    def _spans_both(self, rows: Rows) -> bool:
        spare = [size - usual for size, usual in zip(rows.shape, self._shape, strict=False)]
        return len(spare) == 2 and spare in ([0, 0], [0, 1], [1, 0])

    @property
    def are_shared(self) -> bool:
        """Whether observations and actions have both axes in common."""
        shared = [*self._seen.values(), *self._acts]
        return len(self._shape) == 2 and all(map(self._spans_both, shared))

    @property
    def has_wide_singles(self) -> bool:
        """Whether what a step has one of, a reward or a flag, has both axes too."""
        wide = [
            r for r in self._singles if r.shape[:2] == self._shape and math.prod(r.shape[2:]) == 1
        ]
        return self.are_shared and self._shape[1] > 1 and bool(wide)

    @property
    def has_wide_flags(self) -> bool:
        flags = self._having(*FLAGS).values()
        return self.has_wide_singles and any(rows.shape[:2] == self._shape for rows in flags)

    @property
    def may_be_two(self) -> bool:
        """Two vectors of one size, such as a position and a move, are not enough."""
        is_deep = any(len(rows.shape) > 2 for rows in self._seen.values())
        return self.has_wide_singles or (self.are_shared and self._shape[1] > 1 and is_deep)

    def proofs(self) -> dict[int, str]:
        """For each axis that the data shows to be time, how it does."""
        found: dict[int, str] = {}
        following = self._having("next")
        pairs = [(r, following[n]) for n, r in self._seen.items() if n in following]
        pairs = [(seen, other) for seen, other in pairs if seen.shape == other.shape]
        shares = [evidence.share_following(pairs, axis) for axis in (0, 1)]
        for axis in (0, 1):
            if any(rows.shape[axis] == self._shape[axis] + 1 for rows in self._seen.values()):
                found[axis] = "the observations have one more row along it"
            elif shares[axis] > max(0.1, 2 * shares[1 - axis]):
                found[axis] = "next observations follow along it"
        if found:
            return found
        if self._shape[0] == 1:
            return {1: "the first has one row"}
        if any(rows.shape == self._shape[:1] for rows in self._having("lengths").values()):
            return {1: "each row has a length"}
        for rows in self._having("done", "terminated", "truncated").values():
            if rows.shape[:2] == self._shape and is_numeric(rows):
                flags = preview(rows)[0].reshape(-1, self._shape[1]) != 0
                if flags[:, -1].sum() > max(1, len(flags) / 2) and not flags[:, 0].any():
                    return {1: "the rows end with a flag"}
        return self._by_drift()

    def _by_drift(self) -> dict[int, str]:
        name = evidence.witness(self._seen)
        if name is None or 3 * math.prod(self._seen[name].shape[1:]) > _MAX_PREVIEW_BYTES:
            return {}
        values = preview(self._seen[name])[0]
        drifts = [evidence.drift(values), evidence.drift(values.swapaxes(0, 1))]
        smooth = {axis: share for axis, share in enumerate(drifts) if share < 0.8}
        if not smooth or (len(smooth) == 2 and max(smooth.values()) < 2 * min(smooth.values())):
            return {}
        return {min(smooth, key=lambda a: smooth[a]): "the observations change gradually along it"}

    def time_axis(self, told: int | None, is_lenient: bool) -> tuple[int | None, list[Note]]:
        """None if there is only one axis to speak of. `is_lenient` reads a doubtful file so too."""
        if told == 1 and not self.are_shared:
            cause = "its observations and actions do not share two axes, the second being time"
            raise MalformedError(cause, "Pass --time-axis 0", _TIME_FIRST)
        if told is not None:
            is_flat = told == 0 and (not self.may_be_two or self._has_flat_reward)
            return None if is_flat else told, []
        if not self.may_be_two:
            return None, self._doubt() if self._has_wide_reward else []
        if len(proofs := self.proofs()) > 1:
            cause = f"axis 0 may be time, as {proofs[0]}, and so may axis 1, as {proofs[1]}"
            raise MalformedError(cause, _CHOOSE, _TIME_FIRST)
        if self._has_flat_reward and (1 not in proofs or self._shape[0] == 1):
            return None, []
        if not proofs and self._are_listed_episodes:
            text = "Each item of the list was taken for an episode. If it is a step of several "
            return 1, [Note(f"{text}environments, pass --time-axis 0", warning=True)]
        if not proofs and (self.has_wide_flags or not is_lenient):
            cause = f"its arrays start with the axes {self._shape}, and nothing shows which is time"
            raise MalformedError(cause, _CHOOSE, _TIME_FIRST)
        if not proofs or (0 in proofs and not self.has_wide_flags):
            return None, self._doubt() if not proofs or self._has_wide_reward else []
        [(axis, why)] = proofs.items()
        is_weak = "gradually" in why
        if self._has_flat_reward and is_weak:
            cause = f"has one reward a row, yet axis 1 may be time, as {why}"
            raise MalformedError(cause, _CHOOSE, _TIME_FIRST)
        text = f"Axis {axis} is time, since {why}. For the other, pass --time-axis"
        return axis, [Note(text, warning=is_weak and not self.has_wide_singles)]

    @property
    def _has_flat_reward(self) -> bool:
        return any(r.shape[1:] in ((), (1,)) for r in self._having("reward").values())

    @property
    def _has_wide_reward(self) -> bool:
        return bool(self._having("reward")) and not self._has_flat_reward

    @property
    def _are_listed_episodes(self) -> bool:
        is_listed = all(isinstance(rows, View) and rows.is_listed for rows in self._seen.values())
        return is_listed and self._shape[1] > self._shape[0]

    def _doubt(self) -> list[Note]:
        text = "Files with a second axis in each step, whose first axis was taken to be time"
        return [Note(f"{text}. {_CHOOSE}", 1, warning=True)]

    def lanes(self, axis: int) -> Iterator[dict[str, Rows]]:
        """The arrays of each episode or environment. One without that axis is offered to each."""
        count = self._shape[1 - axis]
        for number in range(count):
            yield {key: self._lane(rows, axis, number, count) for key, rows in self._arrays.items()}

    def _lane(self, rows: Rows, axis: int, number: int, count: int) -> Rows:
        if axis == 1:
            return row_of(rows, number) if length_of(rows) == count else rows
        is_wide = rows.shape[1:2] == (count,) and rows.shape[0] >= self._shape[0]
        return within_rows(rows, number) if is_wide else rows
