"""Pairing each action with the observation that it was chosen from, and finding final observations.

A store's row holds an observation and the action that followed it. Many loops instead log an action
with the observation that it led to, and some keep final observations in an array of their own.
`reader` calls these functions once it knows where the episodes end.
"""

import numpy as np

from replaytool.fields import Array
from replaytool.sources.base import Note
from replaytool.sources.containers.quoting import quoted
from replaytool.sources.decoders.rows import Rows, length_of, pieces
from replaytool.sources.decoders.transitions import Boundaries
from replaytool.sources.decoders.views import picked
from replaytool.sources.errors import MalformedError
from replaytool.sources.naming import distinct
from replaytool.sources.plain import evidence
from replaytool.sources.plain.reading import Reading
from replaytool.wording import counted


def _has_one_observation_per_row(reading: Reading) -> bool:
    """Return whether there are observations, and nothing else gives next or final ones."""
    lengths = set(map(length_of, reading.observed.values()))
    has_others = reading.next_observations or reading.final_observations
    return lengths == {reading.length} and not has_others


def _nan_rows(rows: Rows) -> Array:
    blocks = (np.isnan(block).reshape(len(block), -1).all(1) for block in pieces(rows))
    return np.concatenate(list(blocks))


def infer_observation_after_action(reading: Reading, boundaries: Boundaries) -> bool:
    """Return whether the action is NaN in the first row of each episode, and in no other row.

    Such a row only holds what `reset` returned, so the later observations follow their actions.
    """
    actions = reading.columns.get("action")
    if actions is None or actions.dtype.kind != "f" or 0 in actions.shape:
        return False
    if not _has_one_observation_per_row(reading) or not np.isnan(actions[:1]).all():
        return False
    is_first = np.r_[True, boundaries.last[:-1]]
    if not is_first.all() and (_nan_rows(actions) == is_first).all():
        return True
    text = (
        "The first action is NaN, and was stored as it is. If each row's observation is the "
        "result of that row's action, pass --observation-after-action"
    )
    reading.notes.append(Note(text, warning=True, code="first-action-missing"))
    return False


def shift_actions(reading: Reading, boundaries: Boundaries) -> Boundaries:
    """Pair each observation with the following row's action, and return the new boundaries.

    Each episode loses the action and the reward of its first row, and its last observation becomes
    the final one. An episode of one row has no step left.
    """
    if not _has_one_observation_per_row(reading):
        raise MalformedError(
            "--observation-after-action needs exactly one observation in each row, but the file "
            "has none, or also has next or final observations",
            "Leave the option out, or choose other arrays with --map observation=NAME",
        )
    is_last = np.r_[boundaries.last[:-1], True]
    is_first = np.r_[True, is_last[:-1]]
    is_alone = is_first & is_last
    if is_alone.all():
        raise MalformedError(
            "every episode has only one row, so --observation-after-action leaves no steps",
            "Leave the option out, or check which flags end the episodes",
        )
    if is_alone.any():
        for name, rows in reading.observed.items():
            reading.columns[name] = picked(rows, np.flatnonzero(~is_alone))
    steps = np.flatnonzero(~is_first)
    reading.select_rows(steps, keeps_all_observations=True)
    reading.has_final_row = is_last[steps]
    effect = "each action was paired with the observation in the row before it"
    reading.notes += [
        Note.counted(
            "observation-after-action",
            int(is_first.sum()),
            f"episode lost the action and reward of its first row, because {effect}",
            f"episodes lost the action and reward of their first rows, because {effect}",
        ),
        Note.counted(
            "empty-episodes",
            int(is_alone.sum()),
            "episode was dropped because it has only one row, and so no step",
            "episodes were dropped because each has only one row, and so no step",
            warning=True,
        ),
    ]
    return Boundaries(*(flags[steps] for flags in boundaries))


def ignore_breaks(reading: Reading, boundaries: Boundaries) -> None:
    """Use the next observations only as final observations, so that they split no episode.

    They are also kept under `info`, because they may differ from the following observations.
    """
    ends = np.flatnonzero(np.r_[boundaries.last[:-1], True])
    wanted = {f"info/next_{name}": rows for name, rows in reading.next_observations.items()}
    in_use = {f" {name}": name for name in reading.columns}
    fields, notes = distinct(in_use | {name: name for name in wanted})
    reading.columns |= {fields[name]: rows for name, rows in wanted.items()}
    reading.notes += notes
    reading.final_observations = {
        name: picked(rows, ends) for name, rows in reading.next_observations.items()
    }
    reading.next_observations = {}


def fit_final_observations(reading: Reading, boundaries: Boundaries, is_vectorised: bool) -> None:
    """Check a recipe's arrays of final observations, and keep the rows that episodes use."""
    if reading.next_observations or reading.is_reordered or is_vectorised:
        raise MalformedError(
            "the recipe has final_observation, which cannot be matched to the episodes of a file "
            "that has next observations or several environments, or whose rows are reordered",
            "Remove final_observation from the recipe",
        )
    if reading.final_observations.keys() != reading.observed.keys():
        raise MalformedError(
            "the recipe's observations and final observations have different fields",
            "Give it one final_observation for each observation",
        )
    num_finished = int(boundaries.last.sum())
    num_episodes = num_finished if boundaries.last[-1] else num_finished + 1
    for name, rows in reading.final_observations.items():
        row_shape = reading.columns[name].shape[1:]
        if rows.shape == row_shape:
            rows = np.asarray(rows[:] if rows.shape else rows)[None]
        count = num_finished
        is_valid = rows.shape[1:] == row_shape and length_of(rows) >= num_finished
        if is_valid and length_of(rows) > num_finished:
            # Any further rows must be blank, but one may belong to an unfinished last episode.
            is_blank = evidence.is_blank([rows], slice(num_finished, length_of(rows)))
            count = num_finished if is_blank[0] else num_episodes
            is_valid = bool(is_blank[count - num_finished :].all())
        if not is_valid:
            raise MalformedError(
                f"the final observations of {quoted(name)} have the shape {rows.shape}, but the "
                f"file has {counted(num_episodes, 'episode')} and observations of the "
                f"shape {row_shape}",
                "Choose an array with one row for each episode, and check the recipe's boundaries",
            )
        reading.final_observations[name] = picked(rows, np.arange(count, dtype=np.int64))
