"""Writing a camera's frames as an MP4 file, by encoding them or by copying their packets."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from replaytool.exporters.lerobot.features import Feature
from replaytool.fields import Array
from replaytool.images import channels_last
from replaytool.layout.codecs import LossyCodec
from replaytool.reader.columns import Column
from replaytool.sources.decoders.rows import rows_per_block
from replaytool.versions import single_thread_options

DEFAULT_CRF = 23
# As in LeRobot's own videos, every other frame is a key frame, so that random reads are quick.
_SEEKABLE = {"g": "2", "bf": "0"}
_BT_601 = 6  # FFmpeg's number for the colour matrix that it converts RGB with
_FILES_PER_BLOCK = 64


class Encoding(NamedTuple):
    """How a camera is written.

    Attributes:
        encoder: FFmpeg's name for the encoder.
        codec: The name of the codec, as LeRobot records it.
        pixel_format: FFmpeg's name for the layout of the pixels.
        options: The encoder's options.
        copied: The store's codec, if its packets are copied and the encoder is not used.
    """

    encoder: str
    codec: str
    pixel_format: str
    options: Mapping[str, str]
    copied: LossyCodec | None = None


LOSSLESS = Encoding("libx264rgb", "h264", "rgb24", _SEEKABLE | {"qp": "0", "preset": "ultrafast"})


def choose_encoding(camera: Feature, column: Column, copy: bool, crf: int) -> Encoding:
    """Return the encoding of a camera. With `copy`, it is one that loses nothing."""
    codec = column.array.codec
    if copy and isinstance(codec, LossyCodec) and codec.stream:
        # PyAV opens an encoder even so, and MPEG-2's would refuse an unusual frame rate.
        return Encoding(codec.stream.codec, *codec.stream, {"strict": "experimental"}, codec)
    if copy:
        return LOSSLESS
    # yuv420p, which every browser plays, halves the colour's height and width.
    is_even = camera.shape[0] % 2 == camera.shape[1] % 2 == 0
    options = _SEEKABLE | {"crf": str(crf), "preset": "veryfast"}
    return Encoding("libx264", "h264", "yuv420p" if is_even else "yuv444p", options)


def as_rgb(frame: Array) -> Array:
    """Return a grey or channel-first frame with the axes height, width and three channels."""
    picture = channels_last(frame)
    return np.ascontiguousarray(np.broadcast_to(picture, (*picture.shape[:2], 3)))


class VideoWriter:
    """An open MP4 file, to which rows of one camera are added. `open_video` makes one."""

    def __init__(
        self, container: Any, camera: Feature, column: Column, encoding: Encoding, rate: Fraction
    ) -> None:
        self._container = container
        self._column = column
        self._encoding = encoding
        self._time_base = 1 / rate
        self._num_frames = 0
        self._reformatter = VideoReformatter()
        self._stream = container.add_stream(encoding.encoder, rate, dict(encoding.options))
        codec = self._stream.codec_context
        codec.height, codec.width = camera.shape[:2]
        codec.pix_fmt = encoding.pixel_format
        codec.thread_count = 1  # each core already writes a file of its own
        if encoding.encoder == "libx264":
            codec.colorspace = _BT_601  # otherwise players assume another one for large frames

    def add(self, start: int, stop: int) -> Iterator[None]:
        """Add these rows on disk. This yields after each block, so that it can be stopped."""
        copied = self._encoding.copied
        size = _FILES_PER_BLOCK if copied else rows_per_block(self._column.array.row_bytes)
        for first in range(start, stop, size):
            last = min(first + size, stop)
            if copied:
                self._copy(copied, self._column.files(first, last))
            else:
                self._encode(self._column.copy(first, last))
            yield

    def finish(self) -> None:
        """Write the frames that the encoder still holds."""
        if not self._encoding.copied:
            self._container.mux(self._stream.encode())

    def _copy(self, codec: LossyCodec, files: Iterable[bytes]) -> None:
        for file in files:
            packet = av.Packet(bytes(codec.packet(file)))
            packet.stream = self._stream
            packet.time_base = self._time_base
            packet.pts = packet.dts = self._num_frames
            packet.duration = 1
            packet.is_keyframe = not codec.is_follower(file)
            self._container.mux_one(packet)
            self._num_frames += 1

    def _encode(self, frames: Array) -> None:
        for pixels in frames:
            frame = self._reformatter.reformat(
                av.VideoFrame.from_ndarray(as_rgb(pixels), "rgb24"),
                format=self._encoding.pixel_format,
                **single_thread_options(),
            )
            frame.time_base = self._time_base
            frame.pts = self._num_frames
            self._container.mux(self._stream.encode(frame))
            self._num_frames += 1


@contextmanager
def open_video(
    path: Path, camera: Feature, column: Column, encoding: Encoding, rate: Fraction
) -> Iterator[VideoWriter]:
    """Create an MP4 file for a camera, and finish it when the block ends."""
    # With the index first, a browser can start to play before it has the whole file.
    options = {"movflags": "faststart"} if encoding.encoder == "libx264" else {}
    with av.open(str(path), "w", format="mp4", options=options) as container:
        video = VideoWriter(container, camera, column, encoding, rate)
        yield video
        video.finish()
