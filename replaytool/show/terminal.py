"""Reducing curves to lines of bar characters, and frames to a few pixels, for the terminal."""

from collections.abc import Iterable

import numpy as np

from replaytool.fields import Array
from replaytool.show.content import heights

_BARS = "▁▂▃▄▅▆▇█"


def bars(heights: Iterable[float | None]) -> str:
    """Return a bar character for each height from 0 to 1, and a space for each None."""
    return "".join(" " if h is None else _BARS[round(h * (len(_BARS) - 1))] for h in heights)


def sparkline(values: Array, columns: int) -> str:
    """Return a curve as at most `columns` bar characters.

    A character that covers several steps shows the value furthest from the curve's median, so that
    a sparse reward stays visible.
    """
    levels = heights(values)
    median = np.median(np.nan_to_num(levels))
    count = min(columns, len(values))
    pieces = [piece[~np.isnan(piece)] for piece in np.array_split(levels, count)]
    return bars(piece[np.abs(piece - median).argmax()] if len(piece) else None for piece in pieces)


def shrunk(frame: Array, width: int) -> Array:
    """Return an RGB frame with a quarter of its height and `width` columns.

    Each pixel is the mean of four by four, because plain sampling would turn texture into noise.
    """
    frame = frame[:, np.linspace(0, frame.shape[1] - 1, 4 * width).round().astype(np.int64)]
    return np.asarray(frame.reshape(-1, 4, width, 4, 3).mean(axis=(1, 3)), np.uint8)
