"""Guessing whether each row's observation is the result of that row's action."""

import numpy as np

from replaytool.fields import Array
from replaytool.sources.base import Note
from replaytool.sources.decoders.rows import pieces
from replaytool.sources.infer.hypothesis import Basis, Hypothesis
from replaytool.sources.recipe.alignment import has_one_observation_per_row
from replaytool.sources.recipe.boundaries import Boundaries
from replaytool.sources.recipe.reading import Reading

_PLACEHOLDER_WORDS = frozenset({"", "none", "null", "nan", "reset", "start", "init", "initial"})
_SLOT = "observation_after_action"
_NOT_SHOWN = Hypothesis(_SLOT, False, Basis.DATA, "the first action is a real one")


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
