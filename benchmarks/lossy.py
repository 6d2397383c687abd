"""The `video` codec beside JPEG and beside the source video, as read by PyAV and by torchcodec."""

import itertools
import math
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np
import simplejpeg
from av.video.reformatter import VideoReformatter

from benchmarks.feeding import waiting
from benchmarks.footage import CAMERA, VIDEO, frames_of, write_lerobot
from benchmarks.harness import MB, fresh, report, seconds_per_call, size_of, stepper, timed_convert
from replaytool import convert, open_store
from replaytool.versions import single_thread_options

BATCH, EPISODES, LENGTH, WINDOW = 64, 4, 221, 16
RANDOM = np.random.default_rng(0)


def panned(frame: np.ndarray, number: int) -> np.ndarray:
    """What a camera sees that sweeps over the scene, by up to eight pixels in each frame."""
    top = round(40 + 40 * math.sin(number / 7))
    left = round(53 + 53 * math.cos(number / 9))
    return np.ascontiguousarray(frame[top : top + 400, left : left + 534])


def write_clip(path: Path, is_moving: bool, height: int, width: int) -> Path:
    """The robot footage at this size, encoded as LeRobot does by default."""
    os.environ["SVT_LOG"] = "1"
    with av.open(str(path), "w") as output:
        stream = output.add_stream("libsvtav1", 30, {"g": "2", "crf": "30", "preset": "12"})
        stream.height, stream.width = height, width
        for number, pixels in enumerate(frames_of(VIDEO)):
            frame = av.VideoFrame.from_ndarray(panned(pixels, number) if is_moving else pixels)
            output.mux(stream.encode(frame.reformat(width, height, "yuv420p")))
        output.mux(stream.encode())
    return path


def ours(path: Path, length: int = 1, threads: int = 1) -> Callable[[], Any]:
    sequences = open_store(path, threads=threads).sequences(length, fields=CAMERA)
    return stepper(sequences.batches(BATCH // length, epochs=None, drop_last=True))


def with_pyav(clip: Path, batch: np.ndarray) -> Callable[[], None]:
    container, reformatter = av.open(str(clip)), VideoReformatter()
    times = sorted(packet.pts for packet in container.demux(video=0) if packet.size)
    container.streams.video[0].codec_context.thread_count = 1

    def read() -> None:
        for out, wanted in zip(batch, RANDOM.choice(times, BATCH).tolist(), strict=True):
            container.seek(wanted, stream=container.streams.video[0])
            frame = next(frame for frame in container.decode(video=0) if frame.pts == wanted)
            rgb = reformatter.reformat(frame, format="rgb24", **single_thread_options())
            out[:] = rgb.to_ndarray()

    return read


def with_torchcodec(clip: Path, batch: np.ndarray) -> Callable[[], None]:
    """One frame a call, as a real dataset's batch has each from a different place."""
    from torchcodec.decoders import VideoDecoder

    decoder = VideoDecoder(str(clip), dimension_order="NHWC", num_ffmpeg_threads=1)

    def read() -> None:
        for out, number in zip(batch, RANDOM.integers(LENGTH, size=BATCH).tolist(), strict=True):
            out[:] = decoder[number].numpy()

    return read


def reading(folder: Path, what: str, clip: Path) -> None:
    write_lerobot(source := folder / "source", EPISODES, clip=clip)
    paths = {codec: folder / f"{codec}.zarr" for codec in ("jpeg", "video")}
    sizes, psnr = {}, {}
    for codec, path in paths.items():
        psnr[codec] = convert(source, path, codec=codec, jobs=2).psnr[CAMERA]
        sizes[codec] = size_of(path / "steps" / CAMERA) / (EPISODES * clip.stat().st_size)
    is_target = clip == VIDEO
    most, detail = 1.7 if is_target else None, f"JPEG {sizes['jpeg']:.2f}"
    report(f"{what}: size in source videos", sizes["video"], most=most, detail=detail)
    least, detail = 40 if is_target else None, f"JPEG {psnr['jpeg']:.1f}"
    report(f"{what}: PSNR in dB", psnr["video"], least, detail=detail)
    batch = np.ones((BATCH, *open_store(paths["video"]).fields[CAMERA].shape), np.uint8)
    contenders = {codec: ours(path) for codec, path in paths.items()}
    contenders |= {f"{codec} windows": ours(path, WINDOW) for codec, path in paths.items()}
    contenders |= {"PyAV": with_pyav(clip, batch), "torchcodec": with_torchcodec(clip, batch)}
    contenders["two threads"] = ours(paths["video"], threads=2)
    speed = {name: BATCH / each for name, each in seconds_per_call(contenders, 11, 0.15).items()}

    def row(name: str, first: str, others: Sequence[str], least: float) -> None:
        rivals = " and ".join(f"{speed[other]:,.0f}" for other in others)
        ratio = speed[first] / max(speed[other] for other in others)
        report(f"{what}: {name}", ratio, least, detail=f"{speed[first]:,.0f} against {rivals}")

    row("random frames a second, share of JPEG", "video", ["jpeg"], 0.85)
    row("the same, times the faster of PyAV and torchcodec", "video", ["PyAV", "torchcodec"], 3)
    row("windows of 16, times JPEG", "video windows", ["jpeg windows"], 1.2)
    row("`threads=2`, times one thread", "two threads", ["video"], 1.7)


def share_of_bare(
    source: Path, codec: str, work: Callable[[Any], Any], pieces: Sequence[Any]
) -> tuple[float, float]:
    """The command's speed as a share of the bare work's on two threads, and its seconds."""
    output = source.with_suffix(".zarr")
    command = [sys.executable, "-m", "replaytool", "convert", source, output, "--codec", codec]
    bare, whole = [], []
    for _ in range(3):
        shutil.rmtree(output, ignore_errors=True)
        began = time.perf_counter()
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(work, pieces))
        bare.append(time.perf_counter() - began)
        subprocess.run([*command, "-j2"], check=True, capture_output=True)
        whole.append(time.perf_counter() - began - bare[-1])
    return statistics.median(bare) / statistics.median(whole), statistics.median(whole)


def bare_jpeg(video: Path) -> None:
    for frame in frames_of(video):
        simplejpeg.encode_jpeg(frame, 90, colorsubsampling="420")


def bare_mpeg(video: Path) -> None:
    encoder, reformatter = av.CodecContext.create("mpeg2video", "w"), VideoReformatter()
    encoder.height, encoder.width, encoder.pix_fmt, encoder.thread_count = 480, 640, "yuv420p", 1
    encoder.time_base = Fraction(1, 25)
    encoder.options = {"g": "2", "qmin": "4", "qmax": "4", "flags": "+low_delay"}
    for pixels in frames_of(video):
        frame = av.VideoFrame.from_numpy_buffer(pixels, "rgb24")
        encoder.encode(reformatter.reformat(frame, format="yuv420p", **single_thread_options()))


def converting(folder: Path, codec: str, bare: Callable[[Path], None]) -> None:
    videos = write_lerobot(source := folder / f"to_{codec}", 64)
    share, seconds = share_of_bare(source, codec, bare, videos)
    detail = f"{len(videos) * LENGTH / seconds:,.0f} frames/s"
    report(
        f"converting to `{codec}`, share of bare decoding and encoding", share, 0.8, None, detail
    )
    peaks = []
    for laps in (1, 10):
        write_lerobot(source := folder / f"{codec}{laps}", 1, laps)
        peaks.append(fresh(timed_convert, source, folder / "out.zarr", {"codec": codec})[1] / MB)
    what = f"converting to `{codec}`, peak memory for an episode ten times as long, times"
    report(what, peaks[1] / peaks[0], most=1.2, detail=f"{peaks[1]:.0f} MB against {peaks[0]:.0f}")


def run(folder: Path) -> None:
    for is_moving, (height, width) in itertools.product([False, True], [(480, 640), (224, 224)]):
        name = "moving camera" if is_moving else "robot"
        (own := folder / f"{name} {height}").mkdir(parents=True)
        is_original = not is_moving and height == 480
        clip = VIDEO if is_original else write_clip(own / "clip.mp4", is_moving, height, width)
        reading(own, f"{name}, {height}x{width}", clip)
    converting(folder, "video", bare_mpeg)
    converting(folder, "jpeg", bare_jpeg)
    waiting(folder / "robot 480/video.zarr", CAMERA)


if __name__ == "__main__":
    run(Path(sys.argv[1]))
