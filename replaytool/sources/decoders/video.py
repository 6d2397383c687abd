"""Decoding MP4 video with PyAV, for the MineRL, VPT and LeRobot formats.

For 8-bit video, the frames are identical to those that OpenCV gives. PyAV is an optional
dependency, so import this module only when a video is about to be read.
"""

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
_REORDERED_FRAMES = 17  # how far decoding order can differ from display order


class Video:
    """An open MP4 file, which `open_video` creates.

    Read it either in order, with `read` and `skip`, or by timestamp, with `times` and `read_at`.

    Attributes:
        shape: The shape of one frame: (height, width, 3).
        is_jpeg: Whether each frame is a JPEG image.
        fps: The average number of frames in a second, or 0 if it is unknown.
        stated_frames: The number of frames according to the header. See `count_frames`.
        position: The number of frames that have been decoded so far.
    """

    def __init__(self, file: File, container: av.container.InputContainer) -> None:
        self._file = file
        self._container = container
        if not container.streams.video or container.streams.video[0].codec_context is None:
            raise MalformedError(
                "the file has no video stream that FFmpeg can decode",
                "Encode the video with a common codec, such as H.264",
            )
        stream = container.streams.video[0]
        self._stream = stream
        # A conversion already reads one file on each core, so more threads would not help.
        stream.codec_context.thread_count = 1
        # By default FFmpeg conceals damage, which would put wrong pixels in the store.
        stream.codec_context.options = {"err_detect": "explode"}
        self._reformatter = VideoReformatter()
        self._frames = container.decode(stream)
        self.shape = stream.codec_context.height, stream.codec_context.width, 3
        self.is_jpeg = stream.codec_context.name == "mjpeg"
        self.fps = float(stream.average_rate or 0)
        self._reorder_seconds = _REORDERED_FRAMES / self.fps if self.fps else math.inf
        self.stated_frames = stream.frames
        self.position = 0
        self._rotation = 0
        self._bits = 0
        self._tick = float(stream.time_base or 1)  # seconds in one unit of a timestamp
        self._time = -math.inf  # when the frame that `_frame_at` last decoded is shown

    def count_frames(self) -> int:
        """Count the frames without decoding them. This consumes the video.

        The header's count cannot be used, because it includes any opening frames that the file's
        edit list hides.
        """
        packets = self._container.demux(self._stream)
        return sum(1 for packet in packets if packet.size and not packet.is_discard)

    def skip(self, count: int) -> None:
        """Decode and discard the next `count` frames."""
        for _ in range(count):
            self._next_frame()

    def times(self, start: float, stop: float) -> Array:
        """Return the sorted times, in seconds, of the frames shown from `start` up to `stop`.

        Nothing is decoded.
        """
        found = []
        with blaming(self._file):
            self._seek(start - self._reorder_seconds)
            for packet in self._container.demux(self._stream):
                if packet.size and not packet.is_discard and packet.pts is not None:
                    found.append(packet.pts * self._tick)
                    if found[-1] > stop + self._reorder_seconds:
                        break
        self._time = math.inf  # so that the decoder seeks before it goes on
        times = np.sort(np.array(found, float))
        return times[(start <= times) & (times < stop)]

    def read(self, count: int) -> Array:
        """Return the next `count` frames as a uint8 array of shape (count, height, width, 3)."""
        return self._to_rgb((self._next_frame() for _ in range(count)), count)

    def read_at(self, times: Array) -> Array:
        """Return the frames at these times, which must be increasing values from `Video.times`."""
        return self._to_rgb(map(self._frame_at, times.tolist()), len(times))

    def packets_at(self, times: Array) -> list[bytes]:
        """Return the encoded frames at these times, in a video that has only key frames."""
        wanted = set(times.tolist())
        found = []
        with blaming(self._file):
            self._seek(times[0])
            for packet in self._container.demux(self._stream):
                if packet.pts is not None and packet.pts * self._tick in wanted:
                    found.append(bytes(packet))
                    if len(found) == len(times):
                        return found
        raise bad(self._file, "the video lacks frames that its index lists")

    def read_levels_at(self, times: Array, bits: int) -> Array:
        """Return the grey levels of the frames at these times, exactly as they were encoded.

        The result is uint16, of shape (count, height, width). The video must have `bits` bits in
        each level, which is from 9 to 16.
        """
        height, width, _ = self.shape
        levels = np.empty((len(times), height, width), np.uint16)
        for index, frame in enumerate(map(self._frame_at, times.tolist())):
            grey = frame.format.components[0]
            if grey.bits != bits or not grey.is_luma:
                raise bad(
                    self._file,
                    f"the video's pixel format is {frame.format.name}, but it should hold "
                    f"{bits}-bit grey levels",
                    "Use the video as it was recorded, or leave it out with --fields",
                )
            self._rotation = frame.rotation
            levels[index] = _lines(frame.planes[0]).view(np.uint16)[:height, :width]
        return levels

    def notes(self) -> Iterator[Note]:
        """Yield notes on how the frames read so far differ from what a player would play."""
        if self._container.streams.audio:
            rest = "a sound track, which was left out"
            yield Note.counted(
                "video-sound-left-out", 1, f"video has {rest}", f"videos have {rest}"
            )
        if self._rotation:
            rest = (
                f"tagged to be rotated by {self._rotation} degrees, but the frames were stored "
                "without rotation. If you need them upright, rotate them when you read them"
            )
            yield Note.counted(
                "video-rotation-ignored", 1, f"video is {rest}", f"videos are {rest}", warning=True
            )
        if self._bits > 8:
            rest = (
                f"{self._bits} bits in each channel, which were reduced to 8. "
                "If you need the full precision, keep the original video"
            )
            yield Note.counted(
                "video-depth-reduced", 1, f"video has {rest}", f"videos have {rest}", warning=True
            )

    def expect_end(self) -> None:
        """Raise an error if the video has frames that have not been read."""
        with blaming(self._file):
            if next(self._frames, None) is not None:
                cause = f"the video's index lists {self.position} frames, but decoding gives more"
                raise bad(self._file, cause, REFETCH)

    def _to_rgb(self, decoded: Iterator[av.VideoFrame], count: int) -> Array:
        height, width, _ = self.shape
        frames = np.empty((count, height, 3 * width), np.uint8)
        for index, frame in enumerate(decoded):
            if not index:
                self._rotation, self._bits = frame.rotation, frame.format.components[0].bits
            plane = self._reformatter.reformat(frame, format="rgb24", **_ONE_THREAD).planes[0]
            frames[index] = _lines(plane)[:height, : 3 * width]
        return frames.reshape(count, *self.shape)

    def _frame_at(self, time: float) -> av.VideoFrame:
        """Return the frame that is shown at `time`, seeking further back on each failed attempt."""
        # The first attempt does not seek. After a seek, the key frame may be shown too late, or may
        # need the frames before it. So only a failure to decode from the very start shows damage.
        for margin in (None, 0, self._reorder_seconds, math.inf):
            if margin is not None:
                with blaming(self._file):
                    self._seek(time - margin)
            with nullcontext() if margin == math.inf else suppress(BadReplayError):
                while self._time < time:
                    frame = self._next_frame()
                    self._time = (frame.pts or 0) * self._tick
                    if self._time == time:
                        return frame
        raise bad(self._file, f"the video has no frame at {time:g} s, although its index lists one")

    def _seek(self, time: float) -> None:
        offset = round(min(time / self._tick, 2**62)) if time > 0 else 0
        self._container.seek(offset, stream=self._stream)
        self._frames = self._from_key_frame()
        self._time = -math.inf

    def _from_key_frame(self) -> Iterator[av.VideoFrame]:
        """Yield the frames from the key frame that a seek arrived at.

        Frames that are shown before it are dropped, because they may depend on skipped frames.
        """
        first = None
        for packet in self._container.demux(self._stream):
            first = packet.pts if first is None else first
            if packet.pts is None or first is None or packet.pts >= first:
                yield from self._stream.decode(packet)

    def _next_frame(self) -> av.VideoFrame:
        try:
            frame = next(self._frames, None)
        except Exception as error:
            if isinstance(error, av.InvalidDataError):
                error = DamagedError(f"the decoder found errors: {error.strerror}")
            raise explained(self._file, error, f", frame {self.position}") from error
        if frame is None:
            raise bad(
                self._file,
                f"the video ends after {self.position} frames, too few for the episode's steps",
            )
        if frame.is_corrupt:
            raise bad(self._file, f"frame {self.position} is damaged", REFETCH)
        if (frame.height, frame.width) != self.shape[:2]:
            raise bad(
                self._file,
                f"the video changes its size at frame {self.position}",
                "Encode it at one size, or leave it out of the conversion",
            )
        self.position += 1
        return frame


def _lines(plane: av.video.plane.VideoPlane) -> Array:
    """Return a plane's bytes, with a row for each line of pixels. FFmpeg may pad the lines."""
    data: Array = np.frombuffer(plane, np.uint8)  # type: ignore[call-overload, unused-ignore]
    return data.reshape(-1, plane.line_size)


@contextmanager
def open_video(file: File) -> Iterator[Video]:
    """Open an MP4 file as a `Video`, after checking that it is not cut off."""
    with ExitStack() as stack:
        with blaming(file):
            stream = stack.enter_context(file.open_seekable())
            _check_boxes(stream, file.size)
            # Without a fixed format, FFmpeg would follow a playlist that poses as a video.
            container = av.open(stream, "r", format="mp4", **video_open_options())
            video = Video(file, stack.enter_context(container))
        yield video


def count_frames(file: File) -> int:
    """Return the number of frames in an MP4 file, without decoding them."""
    with open_video(file) as video, blaming(file):
        return video.count_frames()


def _check_boxes(stream: IO[bytes], size: int) -> None:
    """Raise an error unless each top-level section ("box") of an MP4 file fits in the file.

    FFmpeg opens a file that is cut off without complaint, if its index is at the start.
    """
    offset = 0
    while offset + 8 <= size:
        stream.seek(offset)
        header = stream.read(16).ljust(16, b"\0")
        length, kind, long_length = struct.unpack(">I4sQ", header)
        if length == 0:  # the box runs to the end of the file
            length = size - offset
        elif length == 1:  # a 64-bit length follows the type
            length = long_length
        if length < 8 or offset + length > size:
            if not offset and kind != b"ftyp":
                raise MalformedError("the video is not an MP4 file", "Convert it to MP4")
            raise DamagedError(f"the MP4 box at byte {offset} does not fit in the file")
        offset += length
    stream.seek(0)
