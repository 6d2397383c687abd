"""Drawing an episode as a contact sheet, for `replaytool show -o sheet.png`.

A contact sheet is one picture: a row of evenly spaced frames for each image field, above plots of
values such as the reward and the actions. All of them share one time axis.
"""

from typing import Any

import numpy as np

from replaytool.errors import require
from replaytool.fields import Array
from replaytool.show.content import Content, Curve, extent_labels, heights, spread

# Sizes, in pixels.
_PLOT_WIDTH = 1040
_LEFT_MARGIN = 230
_RIGHT_MARGIN = 16
_FRAME_HEIGHT = 96
_ROW_HEIGHT = 40
_GAP = 8

# Colours.
_TEXT = "#1f2933"
_FAINT_TEXT = "#7b8794"
_BACKGROUND = "#ffffff"
_PLOT_BACKGROUND = "#f3f5f7"
_REWARD_LINE = "#c2410c"
_OTHER_LINE = "#1d4ed8"
_GUIDE_LINE = "#c5ccd3"


def position(step: int, steps: range) -> float:
    """Return the middle of a step on the time axis, in pixels from the sheet's left edge."""
    return _LEFT_MARGIN + (step - steps.start + 0.5) / len(steps) * _PLOT_WIDTH


def header_height(content: Content) -> int:
    """Return the height of the title, and of the task below it, in pixels."""
    return 62 if content.task else 40


def contact_sheet(content: Content, steps: range) -> Any:
    """Return the contact sheet of these steps as a Pillow image.

    Each step spans an interval of the time axis, and a line joins its frame to the middle of that.
    """
    images = require("PIL.Image", "show")
    from PIL import ImageDraw, ImageFont

    widest = max(
        (content.size(camera, _FRAME_HEIGHT)[1] for camera in content.cameras), default=100
    )
    shown = spread(steps, max(1, _PLOT_WIDTH // (widest + _GAP)))
    header = header_height(content)
    plots_top = header + len(content.cameras) * (_FRAME_HEIGHT + _GAP)
    if content.cameras:
        plots_top += 20  # for the lines that join the frames to the time axis
    bottom = plots_top + len(content.curves) * (_ROW_HEIGHT + _GAP)
    sheet = images.new(
        "RGB", (_LEFT_MARGIN + _PLOT_WIDTH + _RIGHT_MARGIN, bottom + 26), _BACKGROUND
    )
    draw, font = ImageDraw.Draw(sheet), ImageFont.load_default(13)
    draw.text((12, 10), _one_line(content.title), _TEXT, ImageFont.load_default(16))
    draw.text((12, 34), _one_line(content.task), _TEXT, ImageFont.load_default(15))
    marks = [position(step, steps) for step in shown]
    centres = [
        _LEFT_MARGIN + (number + 0.5) / len(shown) * _PLOT_WIDTH for number in range(len(shown))
    ]
    for row, camera in enumerate(content.cameras):
        top = header + row * (_FRAME_HEIGHT + _GAP)
        draw.text((12, top + _FRAME_HEIGHT / 2), _one_line(camera, 30), _TEXT, font, "lm")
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
            draw.line([(centre, plots_top - 20 - _GAP), (mark, plots_top)], _FAINT_TEXT)
        draw.text((mark, bottom), f"{step:,}", _TEXT, font, "ma")
    draw.text((12, bottom), "step", _FAINT_TEXT, font)
    return sheet


def _plot(draw: Any, font: Any, curve: Curve, values: Array, top: int, marks: list[float]) -> None:
    """Draw one curve and its labels at the height `top`, with a guide line at each mark."""
    bottom = top + _ROW_HEIGHT
    draw.rectangle([_LEFT_MARGIN, top, _LEFT_MARGIN + _PLOT_WIDTH, bottom], _PLOT_BACKGROUND)
    for mark in marks:
        draw.line([(mark, top), (mark, bottom + _GAP)], _GUIDE_LINE)
    low_label, high_label = extent_labels(curve, values)
    draw.text((12, (top + bottom) / 2), _one_line(curve.label, 30), _TEXT, font, "lm")
    draw.text((_LEFT_MARGIN - 6, top - 1), _one_line(high_label), _FAINT_TEXT, font, "ra")
    draw.text((_LEFT_MARGIN - 6, bottom + 2), _one_line(low_label), _FAINT_TEXT, font, "rd")
    levels = bottom - 3 - np.nan_to_num(heights(values)) * (_ROW_HEIGHT - 6)
    if len(levels) > 4 * _PLOT_WIDTH:  # a column of pixels shows only its extremes
        columns = np.arange(_PLOT_WIDTH, dtype=np.int64) * len(levels) // _PLOT_WIDTH
        levels = np.stack(
            [f.reduceat(levels, columns) for f in (np.minimum, np.maximum)], 1
        ).ravel()
    edges = _LEFT_MARGIN + np.linspace(0, _PLOT_WIDTH, len(levels) + 1)
    points = np.stack([edges.repeat(2)[1:-1], levels.repeat(2)], 1).ravel().tolist()
    colour = _REWARD_LINE if curve.label == "reward" else _OTHER_LINE
    width = 2 if len(values) < 300 else 1
    draw.line(points, colour, width)


def _one_line(text: str, limit: int = 160) -> str:
    """Return text as one line that can be drawn, keeping its end if it is longer than `limit`."""
    text = " ".join(text.encode(errors="replace").decode().split())
    return text if len(text) <= limit else f"...{text[3 - limit :]}"
