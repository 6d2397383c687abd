"""Decoding video to RGB frames, the same to the bit as OpenCV's."""

import struct
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, Any

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from replaytool.fields import Array
from replaytool.sources.base import bad, explained
from replaytool.sources.files import File

# PyAV 18, the last for Python 3.11, refuses a video whose tags are not UTF-8 unless told not to.
_ANY_TAGS: dict[str, Any] = {"metadata_errors": "replace"} if av.__version__[:3] == "18." else {}


class Video:
    """An open MP4 file, read from front to back."""

    def __init__(self, file: File, container: av.container.InputContainer) -> None:
        self._file = file
        self._container = container
        self._stream = stream = container.streams.video[0]
        # Conversions run one file for each core. And damage must fail, not be painted over.
        stream.codec_context.thread_count = 1
        stream.codec_context.options = {"err_detect": "explode"}
        self._reformatter = VideoReformatter()
        self._frames = container.decode(stream)
        self.shape = stream.codec_context.height, stream.codec_context.width, 3
        self.fps = float(stream.average_rate or 0)
        self.stated_frames = stream.frames
        self.position = 0

    def count_frames(self) -> int:
        """How many frames decoding will give, found without decoding. It uses up the video.

        The header's count is no use: it includes a lead-in that the file's edit list hides.
        """
        packets = self._container.demux(self._stream)
        return sum(1 for packet in packets if packet.size and not packet.is_discard)

    def skip(self, count: int) -> None:
        for _ in range(count):
            self._next()

    def seek(self, number: int, fps: float) -> None:
        """Go to a frame of a video whose frame n is shown at n / fps seconds."""
        stream = self._stream
        if number == self.position or stream.time_base is None:
            return
        with _reported(self._file):
            # Land on the frame before, so that the next one decoded is the one wanted.
            before = max(number - 1, 0) / fps
            self._container.seek(int(before / stream.time_base), stream=stream)
            self._frames, self.position = self._container.decode(stream), 0
            while self.position < number and (frame := next(self._frames, None)):
                self.position = round(frame.time * fps) + 1
        if self.position != number:
            raise bad(self._file, f"has no frame {number}, where an episode should start")

    def read(self, count: int) -> Array:
        height, width, _ = self.shape
        frames = np.empty((count, height, 3 * width), np.uint8)
        for index in range(count):
            # Handing a small frame to the converter's threads takes longer than converting it.
            frame = self._reformatter.reformat(self._next(), format="rgb24", threads=1)
            plane = frame.planes[0]
            lines = np.frombuffer(plane, np.uint8).reshape(-1, plane.line_size)  # type: ignore[call-overload, unused-ignore]
            frames[index] = lines[:height, : 3 * width]
        return frames.reshape(count, *self.shape)

    def expect_end(self) -> None:
        with _reported(self._file):
            if next(self._frames, None) is not None:
                raise bad(self._file, f"has more than the {self.position} frames expected")

    def _next(self) -> av.VideoFrame:
        try:
            frame = next(self._frames, None)
        except Exception as error:
            raise explained(self._file, error, f", frame {self.position}") from error
        if frame is None:
            raise bad(self._file, f"ends after {self.position} frames, too few for its steps")
        if frame.is_corrupt or (frame.height, frame.width) != self.shape[:2]:
            raise bad(self._file, f"frame {self.position} is damaged")
        self.position += 1
        return frame


@contextmanager
def _reported(file: File) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise explained(file, error) from error


@contextmanager
def open_video(file: File) -> Iterator[Video]:
    with ExitStack() as stack:
        with _reported(file):
            stream = stack.enter_context(file.open_seekable())
            _check_boxes(stream, file.size)
            # A fixed format, or FFmpeg would follow a playlist that poses as a video.
            container = av.open(stream, "r", format="mp4", **_ANY_TAGS)
            video = Video(file, stack.enter_context(container))
        yield video


def count_frames(file: File) -> int:
    with open_video(file) as video, _reported(file):
        return video.count_frames()


def _check_boxes(stream: IO[bytes], size: int) -> None:
    """A file with its index in front still opens when cut off, so check that its parts fit."""
    offset = 0
    while offset + 8 <= size:
        stream.seek(offset)
        header = stream.read(16).ljust(16, b"\0")
        length, _, long_length = struct.unpack(">I4sQ", header)
        length = {0: size - offset, 1: long_length}.get(length, length)
        if length < 8 or offset + length > size:
            raise ValueError(f"the MP4 box at byte {offset} does not fit in the file")
        offset += length
    stream.seek(0)
