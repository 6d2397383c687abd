"""Guessing whether each row's observation is the result of that row's action."""

import math

import numpy as np

from replaytool.fields import Array
from replaytool.sources.base import Note
from replaytool.sources.decoders.rows import pieces
from replaytool.sources.decoders.views import is_numeric, preview
from replaytool.sources.infer.hypothesis import Basis, Hypothesis
from replaytool.sources.infer.measures import probe_field
from replaytool.sources.recipe.alignment import has_one_observation_per_row
from replaytool.sources.recipe.boundaries import Boundaries
from replaytool.sources.recipe.reading import Reading

_PLACEHOLDER_WORDS = frozenset({"", "none", "null", "nan", "reset", "start", "init", "initial"})
# The limits of `doubt_from_dynamics`: the values in a row, and the rows that it needs.
_MAX_VALUES = 128
_MIN_STEPS = 100
_CLEARLY = 4  # the ratio of two squared errors at which one model is clearly the better
_NEGLIGIBLE = 1e-4
_SLOT = "observation_after_action"
_NOT_SHOWN = Hypothesis(_SLOT, False, Basis.DATA, "no placeholder action starts the episodes")


def guess_observation_after_action(reading: Reading, boundaries: Boundaries) -> Hypothesis:
    """Return whether the action is NaN in the first row of each episode, and in no other row.

    Such a row only holds what `reset` returned, so the later observations follow their actions.
    Another placeholder, such as -1 or "reset", may be a real action, so it only raises a doubt.
    """
    actions = reading.columns.get("action")
    if actions is None or 0 in actions.shape or not _are_placeholders(np.asarray(actions[:1]))[0]:
        return _NOT_SHOWN
    if not has_one_observation_per_row(reading):
        return _NOT_SHOWN
    is_first = np.r_[True, boundaries.last[:-1]]
    is_placeholder = np.concatenate(list(map(_are_placeholders, pieces(actions))))
    is_only_at_starts = not is_first.all() and (is_placeholder == is_first).all()
    is_nan = actions.dtype.kind == "f"
    if not is_nan and not is_only_at_starts:
        return _NOT_SHOWN  # it is an ordinary action
    if is_nan and is_only_at_starts:
        evidence = "the action is NaN in the first row of each episode, and in no other row"
        return Hypothesis(_SLOT, True, Basis.DATA, evidence)
    text = (
        "The first action is NaN or a placeholder, and was stored as it is. If each row's "
        "observation is the result of that row's action, pass --observation-after-action"
    )
    warning = Note(text, warning=True, code="first-action-missing")
    return Hypothesis(_SLOT, False, Basis.DOUBT, "the first action is a placeholder", warning)


def doubt_from_dynamics(reading: Reading, boundaries: Boundaries) -> Note | None:
    """Return a warning if the observation seems to change with the action in its own row.

    A linear model predicts each change of the observation, once from the action before it and once
    from the action after it. A policy also ties the later action to the change, so it is no proof.
    """
    name = probe_field(reading.observed)
    actions = reading.columns.get("action")
    if name is None or actions is None or not has_one_observation_per_row(reading):
        return None
    num_values = math.prod(reading.columns[name].shape[1:]) + math.prod(actions.shape[1:])
    if not is_numeric(actions) or num_values > _MAX_VALUES or reading.length < _MIN_STEPS:
        return None
    observed, taken = (
        rows.reshape(len(rows), -1) for rows in preview(reading.columns[name], actions)
    )
    if taken.dtype.kind != "f" and taken.shape[1] == 1:
        taken = taken == np.unique(taken)[:_MAX_VALUES]
    observed, taken = observed.astype(np.float64), taken.astype(np.float64)
    rows = np.flatnonzero(~boundaries.last[: len(observed) - 1])
    num_inputs = observed.shape[1] + taken.shape[1]
    if len(rows) < 4 * num_inputs or not (np.isfinite(observed.sum()) and np.isfinite(taken.sum())):
        return None
    changes = observed[rows + 1] - observed[rows]
    before, after = (
        _typical_errors(np.c_[observed[rows], taken[rows + lag]], changes) for lag in (0, 1)
    )
    # A feature that the observation itself predicts has only rounding errors, which mean nothing.
    floor = _NEGLIGIBLE * np.square(changes).mean(0)
    if not (before > _CLEARLY * after + floor).any() or (after > _CLEARLY * before + floor).any():
        return None
    rest = (
        "observations that seem to change with the action in their own row, and not with the one "
        "before. Nothing was moved. If each observation was recorded after its row's action, pass "
        "--observation-after-action"
    )
    return Note.file_has(rest, code="possible-late-observations")


def _typical_errors(inputs: Array, targets: Array) -> Array:
    """Return the mean squared error for each column of `targets`, under a least-squares fit."""
    inputs = inputs - inputs.mean(0)
    targets = targets - targets.mean(0)
    weights = np.linalg.lstsq(inputs.T @ inputs, inputs.T @ targets, rcond=None)[0]
    return np.asarray(np.square(targets - inputs @ weights).mean(0))


def _are_placeholders(actions: Array) -> Array:
    """Return a mask of the actions that look as if they stand for no action."""
    if actions.dtype.kind == "f":
        is_placeholder = np.isnan(actions)
    elif actions.dtype.kind == "i":
        is_placeholder = actions == -1
    elif actions.dtype.kind in "UO":
        words = [str(word).lower() in _PLACEHOLDER_WORDS for word in actions.flat]
        is_placeholder = np.array(words, bool)
    else:
        is_placeholder = np.zeros(len(actions), bool)
    return np.asarray(is_placeholder.reshape(len(actions), -1).all(1))
