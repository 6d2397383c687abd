"""Guessing whether each row's observation is the result of that row's action."""

import numpy as np

from replaytool.fields import Array
from replaytool.sources.base import Note
from replaytool.sources.decoders.rows import Rows, pieces
from replaytool.sources.infer.hypothesis import Basis, Hypothesis
from replaytool.sources.recipe.alignment import has_one_observation_per_row
from replaytool.sources.recipe.boundaries import Boundaries
from replaytool.sources.recipe.reading import Reading

_SLOT = "observation_after_action"
_NOT_SHOWN = Hypothesis(_SLOT, False, Basis.DATA, "no episode starts with a row for its reset")


def guess_observation_after_action(reading: Reading, boundaries: Boundaries) -> Hypothesis:
    """Return whether the action is NaN in the first row of each episode, and in no other row.

    Such a row only holds what `reset` returned, so the later observations follow their actions.
    """
    actions = reading.columns.get("action")
    if actions is None or actions.dtype.kind != "f" or 0 in actions.shape:
        return _NOT_SHOWN
    if not has_one_observation_per_row(reading) or not np.isnan(actions[:1]).all():
        return _NOT_SHOWN
    is_first = np.r_[True, boundaries.last[:-1]]
    if not is_first.all() and (_nan_rows(actions) == is_first).all():
        evidence = "the action is NaN in the first row of each episode, and in no other row"
        return Hypothesis(_SLOT, True, Basis.DATA, evidence)
    text = (
        "The first action is NaN, and was stored as it is. If each row's observation is the "
        "result of that row's action, pass --observation-after-action"
    )
    warning = Note(text, warning=True, code="first-action-missing")
    return Hypothesis(_SLOT, False, Basis.DOUBT, "the first action is NaN", warning)


def _nan_rows(rows: Rows) -> Array:
    blocks = (np.isnan(block).reshape(len(block), -1).all(1) for block in pieces(rows))
    return np.concatenate(list(blocks))
