"""A contact sheet: frames above plots, on one time axis."""

from typing import Any

import numpy as np

from replaytool.errors import require
from replaytool.fields import Array
from replaytool.show.content import Content, Curve, extent_labels, heights, spread

_PLOT_WIDTH, _LEFT, _RIGHT = 1040, 230, 16
_FRAME_HEIGHT, _ROW_HEIGHT, _GAP = 96, 40, 8
_INK, _FAINT, _PAPER, _PANEL = "#1f2933", "#7b8794", "#ffffff", "#f3f5f7"
_REWARD, _OTHER, _GUIDE = "#c2410c", "#1d4ed8", "#c5ccd3"


def position(step: int, steps: range) -> float:
    """The middle of a step on the time axis, in pixels from the sheet's left edge."""
    return _LEFT + (step - steps.start + 0.5) / len(steps) * _PLOT_WIDTH


def contact_sheet(content: Content, steps: range) -> Any:
    """A Pillow image. Step t spans one interval of the axis, and its frame points at its middle."""
    images = require("PIL.Image", "show")
    from PIL import ImageDraw, ImageFont

    widest = max(
        (content.size(camera, _FRAME_HEIGHT)[1] for camera in content.cameras), default=100
    )
    shown = spread(steps, max(1, _PLOT_WIDTH // (widest + _GAP)))
    plots_top = 40 + len(content.cameras) * (_FRAME_HEIGHT + _GAP) + 20 * bool(content.cameras)
    bottom = plots_top + len(content.curves) * (_ROW_HEIGHT + _GAP)
    sheet = images.new("RGB", (_LEFT + _PLOT_WIDTH + _RIGHT, bottom + 26), _PAPER)
    draw, font = ImageDraw.Draw(sheet), ImageFont.load_default(13)
    draw.text((12, 10), _one_line(content.title), _INK, ImageFont.load_default(16))
    marks = [position(step, steps) for step in shown]
    centres = [_LEFT + (number + 0.5) / len(shown) * _PLOT_WIDTH for number in range(len(shown))]
    for row, camera in enumerate(content.cameras):
        top = 40 + row * (_FRAME_HEIGHT + _GAP)
        draw.text((12, top + _FRAME_HEIGHT / 2), _one_line(camera, 30), _INK, font, "lm")
        for step, centre in zip(shown, centres, strict=True):
            frame = images.fromarray(content.frame(camera, step, _FRAME_HEIGHT))
            sheet.paste(frame, (round(centre - frame.width / 2), top))
    for row, curve in enumerate(content.curves):
        _plot(
            draw,
            font,
            curve,
            curve.values[steps.start : steps.stop],
            plots_top + row * (_ROW_HEIGHT + _GAP),
            marks,
        )
    for step, centre, mark in zip(shown, centres, marks, strict=True):
        if content.cameras:
            draw.line([(centre, plots_top - 20 - _GAP), (mark, plots_top)], _FAINT)
        draw.text((mark, bottom), f"{step:,}", _INK, font, "ma")
    draw.text((12, bottom), "step", _FAINT, font)
    return sheet


def _plot(draw: Any, font: Any, curve: Curve, values: Array, top: int, marks: list[float]) -> None:
    bottom = top + _ROW_HEIGHT
    draw.rectangle([_LEFT, top, _LEFT + _PLOT_WIDTH, bottom], _PANEL)
    for mark in marks:
        draw.line([(mark, top), (mark, bottom + _GAP)], _GUIDE)
    low_label, high_label = extent_labels(curve, values)
    draw.text((12, (top + bottom) / 2), _one_line(curve.label, 30), _INK, font, "lm")
    draw.text((_LEFT - 6, top - 1), _one_line(high_label), _FAINT, font, "ra")
    draw.text((_LEFT - 6, bottom + 2), _one_line(low_label), _FAINT, font, "rd")
    levels = bottom - 3 - np.nan_to_num(heights(values)) * (_ROW_HEIGHT - 6)
    if len(levels) > 4 * _PLOT_WIDTH:  # a column of pixels shows only its extremes
        columns = np.arange(_PLOT_WIDTH, dtype=np.int64) * len(levels) // _PLOT_WIDTH
        levels = np.stack(
            [f.reduceat(levels, columns) for f in (np.minimum, np.maximum)], 1
        ).ravel()
    edges = _LEFT + np.linspace(0, _PLOT_WIDTH, len(levels) + 1)
    points = np.stack([edges.repeat(2)[1:-1], levels.repeat(2)], 1).ravel().tolist()
    draw.line(points, _REWARD if curve.label == "reward" else _OTHER, 2 if len(values) < 300 else 1)


def _one_line(text: str, limit: int = 160) -> str:
    text = " ".join(text.encode(errors="replace").decode().split())
    return text if len(text) <= limit else f"...{text[3 - limit :]}"
