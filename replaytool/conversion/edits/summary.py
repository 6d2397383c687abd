"""The notes that say what the edits did, from the counts of the episodes that were stored."""

from collections.abc import Collection, Iterator, Mapping

from replaytool.conversion.edits.text import match_key
from replaytool.layout.edits import Edits
from replaytool.sources.base import Note
from replaytool.wording import list_some, short_repr

_ACTIONS_NOT_SUMMED = (
    "Rewards were summed, but actions were not, which suits absolute targets only, and not changes "
    "of position"
)
_CHECK_TRIMMING = "Check the result with `replaytool show`"

# `Edited.counts` has these notes' codes as its keys.
_COUNTED = [
    Note.counted(
        "cut-steps",
        0,
        "step was removed by the steps function",
        "steps were removed by the steps function",
    ),
    Note.counted(
        "dropped-episodes",
        0,
        "episode was dropped by the steps function",
        "episodes were dropped by the steps function",
    ),
    Note.counted(
        "cut-short-episodes",
        0,
        "episode is stored as unfinished, because the steps function cut off its end",
        "episodes are stored as unfinished, because the steps function cut off their ends",
    ),
    Note.counted(
        "trimmed-steps",
        0,
        "still step was removed by --trim-idle",
        "still steps were removed by --trim-idle",
    ),
    Note.counted(
        "still-episodes",
        0,
        "episode was kept whole, because --trim-idle found no movement in it. If it is useless, "
        "leave it out with --exclude",
        "episodes were kept whole, because --trim-idle found no movement in them. If they are "
        "useless, leave them out with --exclude",
        warning=True,
    ),
    Note.counted(
        "mostly-idle-episodes",
        0,
        f"episode lost more than half of its steps to --trim-idle. {_CHECK_TRIMMING}",
        f"episodes lost more than half of their steps to --trim-idle. {_CHECK_TRIMMING}",
        warning=True,
    ),
    Note.counted(
        "trimmed-without-state",
        0,
        "episode was trimmed by its actions alone, because no observation is a number or a vector. "
        f"Moving at a constant speed then looks like resting. {_CHECK_TRIMMING}",
        "episodes were trimmed by their actions alone, because no observation is a number or a "
        f"vector. Moving at a constant speed then looks like resting. {_CHECK_TRIMMING}",
        warning=True,
    ),
    Note.counted(
        "thinned-steps",
        0,
        f"step was removed by --every. {_ACTIONS_NOT_SUMMED}",
        f"steps were removed by --every. {_ACTIONS_NOT_SUMMED}",
    ),
    Note.counted(
        "relabelled-episodes",
        0,
        "episode had text replaced by relabel",
        "episodes had text replaced by relabel",
    ),
    Note.counted(
        "updated-metadata",
        0,
        "episode had its metadata changed to agree with the new text of its steps",
        "episodes had their metadata changed to agree with the new text of their steps",
    ),
]


def edit_notes(edits: Edits, counts: Mapping[str, int]) -> Iterator[Note]:
    """Yield a note for each count, and for each edit that could have removed steps but did not."""
    for note in _COUNTED:
        yield note._replace(amount=counts.get(note.code or "", 0))
    for is_used, code, name in (
        (edits.steps, "cut-steps", "the steps function"),
        (edits.trim_idle, "trimmed-steps", "--trim-idle"),
        (edits.every > 1, "thinned-steps", "--every"),
    ):
        if is_used and not counts.get(code):
            yield Note(f"0 steps were removed by {name}", code="no-steps-removed")


def unmatched_text_notes(edits: Edits, matched: Collection[str]) -> Iterator[Note]:
    """Yield a warning for each field in which `relabel` did not find some of its texts."""
    for name, pairs in edits.relabel:
        texts = [short_repr(old) for old, _ in pairs if match_key(name, old) not in matched]
        rest = (
            f"in no step of {short_repr(name)}: {list_some(texts)}. A text must match exactly, so "
            "compare it with the field's categories"
        )
        yield Note.counted(
            "unmatched-text",
            len(texts),
            f"text to relabel is {rest}",
            f"texts to relabel are {rest}",
            warning=True,
        )
