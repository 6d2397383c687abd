"""Holding a reading against its data, and taking out the rows that are no steps."""

import numpy as np

from replaytool.fields import Array, is_observation
from replaytool.sources.base import Note
from replaytool.sources.decoders.rows import length_of, lengths_text, squeezed
from replaytool.sources.decoders.views import gaps_of, preview
from replaytool.sources.errors import MalformedError
from replaytool.sources.plain import evidence
from replaytool.sources.plain.reading import Reading

_FEW_ROWS = 32


def settle_gaps(reading: Reading) -> None:
    """A row with no action holds a final observation. One with no next observation is an end."""
    gaps = {name: g for name, rows in reading.columns.items() if (g := gaps_of(rows)) is not None}
    gaps = {name: marks for name, marks in gaps.items() if not name.startswith("info/")}
    for rows in reading.successors.values():
        if (unknown := gaps_of(rows)) is not None:
            reading.unknown = unknown
    idle = next((marks for name, marks in gaps.items() if name.startswith("action")), None)
    for name, marks in gaps.items():
        if is_observation(name) or idle is None or (marks & ~idle).any():
            raise _gap(name, marks if is_observation(name) or idle is None else marks & ~idle)
    if idle is not None:
        _drop_idle_rows(reading, idle)
    if reading.unknown is not None and (reading.unknown & ~reading.last).any():
        if reading.flags.keys() & {"done", "terminated"}:
            reading.flags["last"] = reading.marked("last") | reading.unknown
        else:
            reading.flags["done"] = reading.unknown
        reading.notes.append(Note("Episodes were also ended where a next observation is missing"))


def _gap(name: str, marks: Array) -> MalformedError:
    cause = f"row {marks.argmax() + 1} has no value for {name!r}"
    return MalformedError(cause, "Fill it in, or remove that episode")


def _drop_idle_rows(reading: Reading, idle: Array) -> None:
    """Each episode may have a row for its last observation, or one for that of its reset."""
    is_flat = all(length_of(rows) == reading.length for rows in reading.observed.values())
    last = reading.last
    first = np.r_[True, last[:-1]]
    if not is_flat or idle.all() or (idle[1:] & idle[:-1]).any():
        raise _gap("action", idle)
    if idle[0] and (idle | ~first).all() and not reading.successors:
        spare, what = np.r_[idle[1:], True], "resets, so each action is moved one row earlier"
        reading.flags["first"] = np.r_[False, idle[:-1]]
    elif not idle[0] and (last | np.r_[False, last[:-1]] | ~idle)[:-1].all():
        spare, what = np.r_[idle[1:], False], "final observations"
        for role in reading.flags.keys() - {"first"}:
            reading.flags[role] = reading.flags[role] | np.roll(reading.flags[role] & idle, -1)
        reading.flags["first"] = reading.marked("first") & ~idle | np.r_[False, idle[:-1]]
    else:
        raise _gap("action", idle)
    reading.notes.append(Note(f"Rows with no action, which hold {what}", int(idle.sum())))
    reading.drop_idle(idle, spare)
    if "reward" in reading.columns:
        reading.columns["reward"] = squeezed(reading.columns["reward"])


def settle_spare_rows(reading: Reading, last: Array) -> None:
    """Observations may have one more row than there are steps, or one more for each episode."""
    length, observed = reading.length, reading.observed
    if reading.successors and reading.successors.keys() != observed.keys():
        cause = "its next observations have other keys than its observations"
        raise MalformedError(cause, "Save both, or choose them with --map")
    if reading.spare is not None:
        return
    ends = np.r_[last[:-1], True]
    extra = {rows.shape[0] - length for rows in observed.values()} or {0}
    if len(extra) > 1 or not extra <= ({0, 1} if reading.successors else {0, 1, ends.sum()}):
        cause = f"{length} steps need {length} or {length + 1} observations"
        raise MalformedError(f"{cause}, but {lengths_text(observed)}", "Save it again")
    count = extra.pop()
    reading.spare = (
        ends if count == ends.sum() else np.arange(length, dtype=np.int64) >= length - count
    )


def note_lack_of_borders(reading: Reading) -> None:
    """For a file's only stream. If nothing in it speaks of episodes, it may still hold several."""
    has_final = any(length_of(rows) > reading.length for rows in reading.observed.values())
    if reading.flags or reading.successors or has_final:
        return
    name = evidence.witness(reading.observed)
    vectors = [rows for rows in reading.columns.values() if rows.dtype.kind == "f"]
    if (
        reading.length <= _FEW_ROWS
        and all(len(r.shape) == 1 for r in vectors)
        and len(vectors) == 2
        and "reward" not in reading.columns
    ):
        text = "Files read as a few steps of one number each. If each is one step, stack them first"
        reading.notes.append(Note(text, 1, warning=True))
    jumps = name is not None and evidence.has_jumps(preview(reading.columns[name])[0])
    though = ", though its observations jump as at a reset" * jumps
    text = (
        f"Files that mark no episodes, so that each is one{though}. To split it, pass --map "
        "done=NAME, --map episode=NAME or --max-episode-steps"
    )
    reading.notes.append(Note(text, 1, warning=jumps))
