"""The implementation of `Store.array`, which returns one field of all the steps as one array.

A stored field of episodes that are adjacent on disk is read in one piece, as a view if possible.
Anything else is gathered into a new array, a block at a time.
"""

import warnings

import numpy as np

from replaytool.arguments import fraction
from replaytool.errors import ArgumentTypeError, ReplayWarning
from replaytool.fields import BLOCK_BYTES, Array
from replaytool.reader.computed import check_single_field, origin, usable_lengths
from replaytool.reader.gather import Gather, RowSelection
from replaytool.reader.index import EpisodeIndex
from replaytool.reader.windows import Starts
from replaytool.wording import counted, short_repr


def whole_field(index: EpisodeIndex, name: str, gamma: float) -> Array:
    """Return one stored or computed field of all the episodes, end to end, read-only."""
    gamma = fraction("gamma", gamma)
    if not isinstance(name, str):
        raise ArgumentTypeError(
            f"array needs the name of one field, not {short_repr(name)}",
            remedy='Call it once for each field, as in store.array("reward")',
        )
    check_single_field(index, name)
    steps = Starts(index, index.lengths)
    found = origin(index, name)
    is_stored = found is not None and not found.is_next_observation
    # The episodes are adjacent on disk, and in order, if all their rows are shifted equally.
    if is_stored and (index.shifts == index.shifts[0]).all():
        return index.rows(0, name, 0, steps.count)
    if unknown := int((index.lengths - usable_lengths(index, [name])).sum()):
        verb = "has" if unknown == 1 else "have"
        text = (
            f"{counted(unknown, 'episode')} {verb} no final observation, so {name!r} repeats the "
            "current observation on the last step. Do not bootstrap from such steps, or use "
            "store.transitions(), which leaves them out."
        )
        warnings.warn(ReplayWarning(text, code="next-observation-repeated"), stacklevel=3)
    gather = Gather(index, [name], gamma)

    def read_block(start: int, stop: int) -> Array:
        episodes, rows = steps.locate(np.arange(start, min(stop, steps.count), dtype=np.int64))
        return gather(RowSelection(rows, episodes))[name]

    first = read_block(0, 1)
    values = np.empty((steps.count, *first.shape[1:]), first.dtype)
    block_rows = max(1, BLOCK_BYTES // max(64, first.nbytes))
    for start in range(0, steps.count, block_rows):
        values[start : start + block_rows] = read_block(start, start + block_rows)
    values.flags.writeable = False
    return values
