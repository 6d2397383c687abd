"""Frames and curves, reduced to what a terminal can show."""

from collections.abc import Iterable

import numpy as np

from replaytool.fields import Array
from replaytool.show.content import heights

_BARS = "▁▂▃▄▅▆▇█"


def bars(heights: Iterable[float | None]) -> str:
    """One character for each height from 0 to 1, and a gap for None."""
    return "".join(" " if h is None else _BARS[round(h * (len(_BARS) - 1))] for h in heights)


def sparkline(values: Array, columns: int) -> str:
    """Each character shows its steps' value furthest from the usual, so a lone reward shows."""
    levels = heights(values)
    usual = np.median(np.nan_to_num(levels))
    count = min(columns, len(values))
    pieces = [piece[~np.isnan(piece)] for piece in np.array_split(levels, count)]
    return bars(piece[np.abs(piece - usual).argmax()] if len(piece) else None for piece in pieces)


def shrunk(frame: Array, width: int) -> Array:
    """Averages of four by four pixels, since sampling alone would turn texture into noise."""
    frame = frame[:, np.linspace(0, frame.shape[1] - 1, 4 * width).round().astype(np.int64)]
    return np.asarray(frame.reshape(-1, 4, width, 4, 3).mean(axis=(1, 3)), np.uint8)
