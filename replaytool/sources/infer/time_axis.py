"""Guessing which axis of a file's arrays is time.

Most files are flat: every array has one row for each step. Others have two leading axes, either
`(time, environment, ...)` from a vector environment, or `(episode, time, ...)` from stacked
episodes. `Axes` tells these three cases apart, unless `--time-axis` settles it.
"""

import math
from typing import NamedTuple

from replaytool.images import image_axes
from replaytool.sources.base import Note
from replaytool.sources.decoders.rows import Rows
from replaytool.sources.decoders.views import is_numeric, preview
from replaytool.sources.errors import MalformedError
from replaytool.sources.infer import measures
from replaytool.sources.infer.hypothesis import Basis, Hypothesis
from replaytool.sources.recipe.lanes import LeadingAxes
from replaytool.sources.recipe.roles import END_FLAGS, FLAGS, Role

_CHOOSE_AXIS = (
    "Pass --time-axis 0 if the arrays are (time, environment, ...), or --time-axis 1 if they are "
    "(episode, time, ...)"
)
_ANY_AXIS = ("--time-axis", "AXIS")
_MAX_PREVIEW_BYTES = 256 << 20
_MAX_CHANNELS = 4
# Few actions have this many elements, so an axis of this length is more likely to be time.
_LONG_AXIS = 16
_FLAT = Hypothesis("time_axis", "flat", Basis.DATA, "the arrays' shapes give one step to each row")


class _Clue(NamedTuple):
    """Why an axis seems to be time. A weak clue, such as smoothness, may also arise by chance.

    A local one is enough for the file that gives it, but says nothing about other files.
    """

    reason: str
    is_weak: bool = False
    is_local: bool = False


class Axes(LeadingAxes):
    """The leading axes of a file's arrays, with the tests for which of them is time."""

    @property
    def _scalars_have_two_axes(self) -> bool:
        """Whether a reward or a flag has both shared axes too."""
        has_both = any(
            rows.shape[:2] == self._shape and math.prod(rows.shape[2:]) == 1
            for rows in self._scalars
        )
        return self.are_shared and self._shape[1] > 1 and has_both

    @property
    def _flags_have_two_axes(self) -> bool:
        flags = self._with_role(*FLAGS).values()
        return self._scalars_have_two_axes and any(rows.shape[:2] == self._shape for rows in flags)

    @property
    def _may_have_two_axes(self) -> bool:
        """Whether the second axis may count environments or steps, and not features.

        It is not enough that the observation and the action are vectors of the same size.
        """
        if self._scalars_have_two_axes:
            return True
        has_third_axis = any(len(rows.shape) > 2 for rows in self._observations.values())
        return self.are_shared and self._shape[1] > 1 and has_third_axis

    @property
    def _second_axis_may_be_features(self) -> bool:
        """Whether no reward or flag has both axes, and no action has a third axis either."""
        return not self._scalars_have_two_axes and all(
            len(rows.shape) <= 2 for rows in self._actions
        )

    @property
    def _rows_are_images(self) -> bool:
        """Whether the second axis is only the channels or the height of one image in each row."""

        def is_image(rows: Rows) -> bool:
            shape = rows.shape[1:]
            if image_axes(shape, rows.dtype) is None:
                return False
            if len(shape) == 3 and shape[0] <= _MAX_CHANNELS:
                return True
            return not self._actions and (len(shape) == 2 or shape[2] <= _MAX_CHANNELS)

        return self._second_axis_may_be_features and all(map(is_image, self._observations.values()))

    @property
    def _has_environment_axis(self) -> bool:
        """Whether the second axis counts environments, given that the first is time."""
        sizes = {rows.shape[1:2] for rows in (*self._observations.values(), *self._actions)}
        is_only_frames = self._rows_are_images and not self._actions
        return (
            self._may_have_two_axes
            and len(sizes) == 1
            and not is_only_frames
            and not self._has_one_reward_per_row
        )

    @property
    def _has_one_reward_per_row(self) -> bool:
        return any(rows.shape[1:] in ((), (1,)) for rows in self._with_role(Role.REWARD).values())

    @property
    def _has_several_rewards_per_row(self) -> bool:
        return bool(self._with_role(Role.REWARD)) and not self._has_one_reward_per_row

    def _find_clues(self) -> dict[int, _Clue]:
        """Return a clue for each axis that the data shows to be time. Stronger tests come first."""
        observations = self._observations
        next_observations = self._with_role(Role.NEXT)
        pairs = [
            (rows, next_observations[name])
            for name, rows in observations.items()
            if name in next_observations and next_observations[name].shape == rows.shape
        ]
        continuity = [measures.continuity(pairs, axis) for axis in (0, 1)]
        clues: dict[int, _Clue] = {}
        # Observations of shape (T, 5, 3) may also have actions of shape (T, 4) by chance.
        may_be_chance = self._second_axis_may_be_features and self._shape[1] < _LONG_AXIS
        for axis in (0, 1):
            has_extra_row = any(
                rows.shape[axis] == self._shape[axis] + 1 for rows in observations.values()
            )
            if has_extra_row and not (axis == 1 and may_be_chance):
                clues[axis] = _Clue("the observations have one extra row along it")
            elif continuity[axis] > max(0.1, 2 * continuity[1 - axis]):
                clues[axis] = _Clue("next observations match the following observations along it")
        if clues:
            return clues
        if self._shape[0] == 1 and not self._rows_are_images:
            return {1: _Clue("axis 0 has a length of one", is_local=True)}
        if any(rows.shape == self._shape[:1] for rows in self._with_role(Role.LENGTHS).values()):
            return {1: _Clue("the file gives an episode length for each row")}
        for rows in self._with_role(*END_FLAGS).values():
            if rows.shape[:2] == self._shape and is_numeric(rows):
                flags = preview(rows)[0].reshape(-1, self._shape[1]) != 0
                if flags[:, -1].sum() > max(1, len(flags) / 2) and not flags[:, 0].any():
                    return {1: _Clue("most rows have an end flag at its last position")}
        if self._rows_are_images:
            return {}
        has_extra_step = any(rows.shape[1] == self._shape[1] + 1 for rows in observations.values())
        has_discrete_actions = all(rows.dtype.kind in "iu" for rows in self._actions)
        if has_extra_step and has_discrete_actions and not self._has_one_reward_per_row:
            return {1: _Clue("the observations have one extra row along it", is_weak=True)}
        return self._clue_from_drift()

    def _clue_from_drift(self) -> dict[int, _Clue]:
        """Return a weak clue if the observations change much more smoothly along one axis."""
        name = measures.probe_field(self._observations)
        if name is None:
            return {}
        rows = self._observations[name]
        if 3 * math.prod(rows.shape[1:]) > _MAX_PREVIEW_BYTES:  # a preview has at least three rows
            return {}
        values = preview(rows)[0]
        drifts = [measures.drift(values), measures.drift(values.swapaxes(0, 1))]
        smooth = {axis: drift for axis, drift in enumerate(drifts) if drift < 0.8}
        if not smooth or (len(smooth) == 2 and max(smooth.values()) < 2 * min(smooth.values())):
            return {}
        smoothest = min(smooth, key=lambda axis: smooth[axis])
        return {smoothest: _Clue("the observations change gradually along it", is_weak=True)}

    def explicit(self, axis: int) -> Hypothesis:
        """Return what `--time-axis` means for these arrays. 0 may also mean that they are flat."""
        if axis == 1 and not self.are_shared:
            cause = (
                "--time-axis 1 needs arrays of shape (episode, time, ...), but the observations "
                "and actions do not share their first two axes"
            )
            raise MalformedError(cause, "Pass --time-axis 0 instead", ("--time-axis", "0"))
        value = "flat" if axis == 0 and not self._has_environment_axis else axis
        return Hypothesis("time_axis", value, Basis.DATA, f"--time-axis {axis} was given")

    def guess(self, is_lenient: bool) -> Hypothesis:
        """Return the time axis that the data shows, which is "flat", 0 or 1.

        If nothing shows it, that is an error. But with `is_lenient` the arrays count as flat, with
        a warning, unless the flags have two axes.
        """
        if self._may_have_two_axes:
            return self._choose_between_axes(is_lenient)
        if not self._has_several_rewards_per_row:
            return _FLAT
        # `--time-axis 1` is worth suggesting only if the rewards share the two axes too.
        if self.are_shared and all(map(self._has_both_axes, self._with_role(Role.REWARD).values())):
            return _doubtful("flat", _assumed_flat_note())
        return _doubtful("flat", _several_rewards_note())

    def _choose_between_axes(self, is_lenient: bool) -> Hypothesis:
        clues = self._find_clues()
        if len(clues) > 1:
            cause = (
                f"either axis may be time: axis 0 because {clues[0].reason}, and axis 1 because "
                f"{clues[1].reason}"
            )
            raise MalformedError(cause, _CHOOSE_AXIS, _ANY_AXIS)
        if self._rows_are_images and 1 not in clues:
            return _FLAT
        if self._has_one_reward_per_row and (1 not in clues or self._shape[0] == 1):
            return _FLAT
        if not clues:
            if self.first_is_a_list and self._shape[1] > self._shape[0]:
                text = (
                    "Each item of the list of observations was read as an episode. If each is "
                    "one step of several environments, pass --time-axis 0"
                )
                return _doubtful(1, Note(text, warning=True, code="list-read-as-episodes"))
            if self._flags_have_two_axes or not is_lenient:
                cause = (
                    f"the arrays' shapes all start with {self._shape}, and nothing shows which "
                    "of those axes is time"
                )
                raise MalformedError(cause, _CHOOSE_AXIS, _ANY_AXIS)
            return _doubtful("flat", _assumed_flat_note())
        if 0 in clues and not self._flags_have_two_axes:
            # With no flag for each of them, the columns may as well be agents of one environment.
            return (
                _doubtful("flat", _assumed_flat_note())
                if self._has_several_rewards_per_row
                else _FLAT
            )
        [(axis, clue)] = clues.items()
        if self._has_one_reward_per_row and clue.is_weak:
            cause = (
                "either axis may be time: axis 0 because each row has one reward, and axis 1 "
                f"because {clue.reason}"
            )
            raise MalformedError(cause, _CHOOSE_AXIS, _ANY_AXIS)
        text = (
            f"Axis {axis} was read as time, because {clue.reason}. If that is wrong, pass "
            f"--time-axis {1 - axis}"
        )
        is_doubtful = clue.is_weak and not self._scalars_have_two_axes
        note = Note(text, warning=is_doubtful, code="time-axis")
        if is_doubtful:
            return _doubtful(axis, note)
        basis = Basis.HINT if clue.is_weak or clue.is_local else Basis.DATA
        return Hypothesis(
            "time_axis", axis, basis, f"axis {axis} is time, since {clue.reason}", note
        )


def _doubtful(axis: int | str, warning: Note) -> Hypothesis:
    return Hypothesis("time_axis", axis, Basis.DOUBT, "the data does not prove an axis", warning)


def _assumed_flat_note() -> Note:
    rest = (
        "read with each row as one step, although the second axis may count environments or "
        f"steps. {_CHOOSE_AXIS}"
    )
    return Note.counted(
        "ambiguous-time-axis", 1, f"file was {rest}", f"files were {rest}", warning=True
    )


def _several_rewards_note() -> Note:
    rest = (
        "several rewards in each row, and each row was read as one step. If that is right, pass "
        '--time-axis 0 to confirm it. Otherwise choose one reward, as in --map "reward=NAME[0]"'
    )
    return Note.file_has(rest, code="several-rewards-per-step")
