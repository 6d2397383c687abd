"""One field of all the steps of a store or a subset."""

import warnings

import numpy as np

from replaytool.arguments import fraction
from replaytool.errors import ArgumentTypeError, UnknownNameError, did_you_mean
from replaytool.fields import BLOCK_BYTES, Array
from replaytool.reader.computed import available_fields, origin, usable_lengths
from replaytool.reader.gather import Gather, RowSelection
from replaytool.reader.index import EpisodeIndex
from replaytool.reader.windows import Starts


def whole_field(index: EpisodeIndex, name: str, gamma: float) -> Array:
    gamma, known = fraction("gamma", gamma), available_fields(index)
    if not isinstance(name, str):
        raise ArgumentTypeError(f'array takes the name of one field, like "reward", not {name!r}.')
    if name not in known:
        raise UnknownNameError(f"There is no field {name!r}. {did_you_mean(name, known)}")
    steps, found = Starts(index, index.lengths), origin(index, name)
    if found and not found.is_next_observation and (index.shifts == index.shifts[0]).all():
        return index.rows(0, name, 0, steps.count)
    if unknown := int((index.lengths - usable_lengths(index, [name])).sum()):
        warnings.warn(
            f"{unknown:,} episodes have no final observation, so their last row of {name!r} "
            "repeats the observation. store.transitions() leaves those steps out.",
            stacklevel=3,
        )
    gather = Gather(index, [name], gamma)

    def block(start: int, stop: int) -> Array:
        episodes, rows = steps.locate(np.arange(start, min(stop, steps.count), dtype=np.int64))
        return gather(RowSelection(rows, episodes))[name]

    first = block(0, 1)
    values = np.empty((steps.count, *first.shape[1:]), first.dtype)
    size = max(1, BLOCK_BYTES // max(64, first.nbytes))
    for start in range(0, steps.count, size):
        values[start : start + size] = block(start, start + size)
    values.flags.writeable = False
    return values
