"""Rendering an episode as an MP4 video or an animated GIF, for `replaytool show -o`.

Frames are made and written one at a time, so a long episode needs no more memory than a short one.
"""

from collections.abc import Iterable, Iterator
from fractions import Fraction
from pathlib import Path

import av
import numpy as np

from replaytool import interrupts
from replaytool.fields import Array
from replaytool.show.content import Content
from replaytool.show.sheet import contact_sheet, header_height, position

_MIN_HEIGHT = 256
_DEFAULT_FPS = 20
_MAX_GIF_FPS = Fraction(50)
_CURSOR_COLOUR = (220, 38, 38)


def clip_frames(content: Content, steps: range) -> Iterator[Array]:
    """Yield an RGB frame for each step.

    It shows the image fields side by side or, if there are none, the plots with a moving cursor.
    """
    if content.cameras:
        height = max(map(content.height, content.cameras))
        height *= max(1, _MIN_HEIGHT // height)
        for step in steps:
            yield np.concatenate(
                [content.frame(camera, step, height) for camera in content.cameras], 1
            )
        return
    sheet = np.asarray(contact_sheet(content, steps))
    top = header_height(content) - 4
    for step in steps:
        frame = sheet.copy()
        x = round(position(step, steps))
        frame[top:-26, x - 1 : x + 1] = _CURSOR_COLOUR
        yield frame


def write_clip(path: Path, frames: Iterable[Array], fps: float | None, gif: bool = False) -> None:
    """Write RGB frames as an H.264 MP4 file or as a GIF, at 20 a second if `fps` is None."""
    rate = Fraction(fps or _DEFAULT_FPS).limit_denominator(1001)
    with open(path, "wb") as file, av.open(file, "w", format="gif" if gif else "mp4") as container:
        if gif:
            stream = container.add_stream("gif", min(rate, _MAX_GIF_FPS))
        else:
            stream = container.add_stream("h264", rate, {"crf": "16"})
        codec = stream.codec_context
        codec.pix_fmt = "rgb8" if gif else "yuv420p"
        for number, frame in enumerate(frames):
            interrupts.check()
            # yuv420p, the pixel format that every player supports, needs an even height and width.
            even = np.pad(frame, [(0, frame.shape[0] % 2), (0, frame.shape[1] % 2), (0, 0)], "edge")
            if number == 0:
                codec.height, codec.width = even.shape[:2]
            container.mux(stream.encode(av.VideoFrame.from_ndarray(even, "rgb24")))
        container.mux(stream.encode())
