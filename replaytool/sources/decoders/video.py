"""Decoding video to RGB frames. For 8-bit video they are OpenCV's, bit for bit."""

import math
import struct
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import IO

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from replaytool.errors import BadReplayError
from replaytool.fields import Array
from replaytool.sources.base import Note
from replaytool.sources.errors import REFETCH, DamagedError, MalformedError, bad, blaming, explained
from replaytool.sources.files import File
from replaytool.versions import single_thread_options, video_open_options

# Handing a small frame to the converter's threads takes longer than converting it.
_ONE_THREAD = single_thread_options()
_REORDERED_FRAMES = 17  # how far the order of decoding can stray from that of showing


class Video:
    """An open MP4 file, read from front to back."""

    def __init__(self, file: File, container: av.container.InputContainer) -> None:
        self._file = file
        self._container = container
        if not container.streams.video or container.streams.video[0].codec_context is None:
            raise MalformedError("has no video that FFmpeg can decode")
        self._stream = stream = container.streams.video[0]
        # Conversions run one file for each core. And damage must fail, not be painted over.
        stream.codec_context.thread_count = 1
        stream.codec_context.options = {"err_detect": "explode"}
        self._reformatter = VideoReformatter()
        self._frames = container.decode(stream)
        self.shape = stream.codec_context.height, stream.codec_context.width, 3
        self.fps = float(stream.average_rate or 0)
        self._lead = _REORDERED_FRAMES / self.fps if self.fps else math.inf
        self.stated_frames = stream.frames
        self.position = self._rotation = self._bits = 0
        self._tick, self._time = float(stream.time_base or 1), -math.inf

    def count_frames(self) -> int:
        """How many frames decoding will give, found without decoding. It uses up the video.

        The header's count is no use: it includes a lead-in that the file's edit list hides.
        """
        packets = self._container.demux(self._stream)
        return sum(1 for packet in packets if packet.size and not packet.is_discard)

    def skip(self, count: int) -> None:
        for _ in range(count):
            self._next()

    def times(self, start: float, stop: float) -> Array:
        """When each frame from `start` up to `stop` is shown, in seconds. Nothing is decoded."""
        found = []
        with blaming(self._file):
            self._seek(start - self._lead)
            for packet in self._container.demux(self._stream):
                if packet.size and not packet.is_discard and packet.pts is not None:
                    found.append(packet.pts * self._tick)
                    if found[-1] > stop + self._lead:
                        break
        self._time = math.inf  # so that the decoder seeks before it goes on
        times = np.sort(np.array(found, float))
        return times[(start <= times) & (times < stop)]

    def read(self, count: int) -> Array:
        """The next frames."""
        return self._converted((self._next() for _ in range(count)), count)

    def read_at(self, times: Array) -> Array:
        """The frames that are shown at some of the video's own `times`, in rising order."""
        return self._converted(map(self._frame_at, times.tolist()), len(times))

    def notes(self) -> Iterator[Note]:
        """How the frames so far differ from what a player would show."""
        if self._rotation:
            text = f"Videos tagged to be turned by {self._rotation} degrees, and stored unturned"
            yield Note(text, 1, warning=True)
        if self._bits > 8:
            yield Note(f"Videos of {self._bits} bits, reduced to 8", 1, warning=True)

    def expect_end(self) -> None:
        with blaming(self._file):
            if next(self._frames, None) is not None:
                raise bad(self._file, f"has more than the {self.position} frames expected")

    def _converted(self, decoded: Iterator[av.VideoFrame], count: int) -> Array:
        height, width, _ = self.shape
        frames = np.empty((count, height, 3 * width), np.uint8)
        for index, frame in enumerate(decoded):
            if not index:
                self._rotation, self._bits = frame.rotation, frame.format.components[0].bits
            plane = self._reformatter.reformat(frame, format="rgb24", **_ONE_THREAD).planes[0]
            lines = np.frombuffer(plane, np.uint8).reshape(-1, plane.line_size)  # type: ignore[call-overload, unused-ignore]
            frames[index] = lines[:height, : 3 * width]
        return frames.reshape(count, *self.shape)

    def _frame_at(self, time: float) -> av.VideoFrame:
        # A key frame may be shown too late, or need the frames before it. Only a failure in
        # decoding from the start shows damage.
        for lead in (None, 0, self._lead, math.inf):
            if lead is not None:
                with blaming(self._file):
                    self._seek(time - lead)
            with nullcontext() if lead == math.inf else suppress(BadReplayError):
                while self._time < time:
                    frame = self._next()
                    self._time = (frame.pts or 0) * self._tick
                    if self._time == time:
                        return frame
        raise bad(self._file, f"gives no frame at {time:g} s, where its index lists one")

    def _seek(self, time: float) -> None:
        offset = round(min(time / self._tick, 2**62)) if time > 0 else 0
        self._container.seek(offset, stream=self._stream)
        self._frames, self._time = self._from_key_frame(), -math.inf

    def _from_key_frame(self) -> Iterator[av.VideoFrame]:
        """Frames shown before it may refer to those that the seek passed over."""
        first = None
        for packet in self._container.demux(self._stream):
            first = packet.pts if first is None else first
            if packet.pts is None or first is None or packet.pts >= first:
                yield from self._stream.decode(packet)

    def _next(self) -> av.VideoFrame:
        try:
            frame = next(self._frames, None)
        except Exception as error:
            if isinstance(error, av.InvalidDataError):
                error = DamagedError(f"the decoder found errors: {error.strerror}")
            raise explained(self._file, error, f", frame {self.position}") from error
        if frame is None:
            raise bad(self._file, f"ends after {self.position} frames, too few for its steps")
        if frame.is_corrupt:
            raise bad(self._file, f"frame {self.position} is damaged", REFETCH)
        if (frame.height, frame.width) != self.shape[:2]:
            raise bad(self._file, f"changes its size at frame {self.position}")
        self.position += 1
        return frame


@contextmanager
def open_video(file: File) -> Iterator[Video]:
    with ExitStack() as stack:
        with blaming(file):
            stream = stack.enter_context(file.open_seekable())
            _check_boxes(stream, file.size)
            # A fixed format, or FFmpeg would follow a playlist that poses as a video.
            container = av.open(stream, "r", format="mp4", **video_open_options())
            video = Video(file, stack.enter_context(container))
        yield video


def count_frames(file: File) -> int:
    with open_video(file) as video, blaming(file):
        return video.count_frames()


def _check_boxes(stream: IO[bytes], size: int) -> None:
    """A file with its index in front still opens when cut off, so check that its parts fit."""
    offset = 0
    while offset + 8 <= size:
        stream.seek(offset)
        header = stream.read(16).ljust(16, b"\0")
        length, kind, long_length = struct.unpack(">I4sQ", header)
        length = {0: size - offset, 1: long_length}.get(length, length)
        if length < 8 or offset + length > size:
            if not offset and kind != b"ftyp":
                raise MalformedError("is not an MP4 file", "Give the video as MP4")
            raise DamagedError(f"the MP4 box at byte {offset} does not fit in the file")
        offset += length
    stream.seek(0)
