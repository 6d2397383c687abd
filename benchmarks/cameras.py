"""Robot footage as JPEG and Zstd, beside seeking in its video, granular and Lance."""

import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import av
import cv2
import granular
import lance
import numpy as np
import pyarrow as pa
import simplejpeg
import zarr
from av.video.reformatter import VideoReformatter
from numcodecs import Zstd

from benchmarks.footage import CAMERA, VIDEO, frames_of, write_lerobot, write_rlds
from benchmarks.harness import CORPUS, MB, fresh, report, seconds_per_call, stepper, timed_convert
from benchmarks.sampling import record_atari
from replaytool import convert, open_store

BATCH, EPISODES = 64, 8
RANDOM = np.random.default_rng(0)


def encode(frame: np.ndarray) -> bytes:
    return simplejpeg.encode_jpeg(frame, 90, colorsubsampling="420")


def size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def picks(count: int, size: int = BATCH) -> list[int]:
    return RANDOM.choice(count, size, replace=False).tolist()


def ours(path: Path, threads: int = 1) -> Callable[[], Any]:
    sequences = open_store(path, threads=threads).sequences(1, fields=CAMERA)
    return stepper(sequences.batches(BATCH, epochs=None, drop_last=True))


@contextmanager
def one_core() -> Iterator[None]:
    """Lance reads on threads of its own, which no option turns off."""
    cores = os.sched_getaffinity(0)

    def allow(some: set[int]) -> None:
        for thread in os.listdir("/proc/self/task"):
            os.sched_setaffinity(int(thread), some)

    allow({min(cores)})
    try:
        yield
    finally:
        allow(cores)


def seeking(videos: Sequence[Path], batch: np.ndarray) -> Callable[[], None]:
    containers, reformatter = [av.open(str(path)) for path in videos], VideoReformatter()
    times = sorted(packet.pts for packet in containers[0].demux(video=0) if packet.size)
    height, width = batch.shape[1:3]
    for container in containers:
        container.streams.video[0].codec_context.thread_count = 1

    def read() -> None:
        for out, number in zip(batch, picks(len(videos) * len(times)), strict=True):
            container, wanted = containers[number // len(times)], times[number % len(times)]
            container.seek(wanted, stream=container.streams.video[0])
            frame = next(frame for frame in container.decode(video=0) if frame.pts == wanted)
            out[:] = reformatter.reformat(frame, width, height, "rgb24", threads=1).to_ndarray()

    return read


def rivals(folder: Path, files: list[bytes], batch: np.ndarray) -> dict[str, Callable[[], Any]]:
    """Each library with its usual decoder, and with simplejpeg writing into a reused batch."""
    with granular.DatasetWriter(folder / "granular", {"image": "jpg"}, {"jpg": bytes}) as writer:
        for file in files:
            writer.append({"image": file})
    usual = granular.DatasetReader(folder / "granular", granular.decoders)
    undecoded = granular.DatasetReader(folder / "granular", None)
    table = lance.write_dataset(pa.table({"image": files}), folder / "lance")

    def from_lance() -> list[pa.Buffer]:
        return [file.as_buffer() for file in table.take(picks(len(files)))["image"]]

    def decode(some: Sequence[Any]) -> None:
        for out, file in zip(batch, some, strict=True):
            simplejpeg.decode_jpeg(file, buffer=out)

    def with_opencv(file: pa.Buffer) -> np.ndarray:
        return cv2.imdecode(np.frombuffer(file, np.uint8), cv2.IMREAD_COLOR_RGB)

    return {
        "bare": lambda: decode([files[n] for n in picks(len(files))]),
        "granular": lambda: np.stack([usual[n]["image"] for n in picks(len(files))], out=batch),
        "granular+": lambda: decode([undecoded[n]["image"] for n in picks(len(files))]),
        "Lance": lambda: np.stack(list(map(with_opencv, from_lance())), out=batch),
        "Lance+": lambda: decode([memoryview(file).cast("B") for file in from_lance()]),
    }


def random_frames(folder: Path, source: Path, videos: list[Path], frames: list[np.ndarray]) -> None:
    size, path = "x".join(map(str, frames[0].shape[:2])), folder / "jpeg.zarr"
    psnr = convert(source, path, codec="jpeg", resize=size, jobs=2).psnr[CAMERA]
    stored, video = size_of(path / "steps" / CAMERA), sum(map(os.path.getsize, videos))
    raw = f"raw is {frames[0].nbytes * len(frames) * EPISODES / video:.0f}"
    report(f"{size} at quality 90, size in videos", stored / video, most=5.5, detail=raw)
    report(f"{size} at quality 90, PSNR in dB", psnr, 40)
    batch = np.ones((BATCH, *frames[0].shape), np.uint8)
    contenders = rivals(folder, list(map(encode, frames)) * EPISODES, batch)
    with one_core():
        times = seconds_per_call(
            contenders | {"ours": ours(path), "video": seeking(videos, batch)}, rounds=31
        )
    ratio = {name: seconds / times["ours"] for name, seconds in times.items()}
    speed = {name: f"{BATCH / seconds:,.0f} frames/s" for name, seconds in times.items()}
    report(f"{size}, share of bare simplejpeg", ratio["bare"], 0.9, detail=speed["ours"])
    report(f"{size}, times seeking in the video", ratio["video"], 3, detail=speed["video"])
    for name in ("granular", "Lance"):
        report(f"{size}, times {name}", ratio[name], 1, detail=speed[name])
        report(f"{size}, times {name} with simplejpeg", ratio[f"{name}+"], detail=speed[f"{name}+"])
    times = seconds_per_call({"one": ours(path), "two": ours(path, 2)}, rounds=15)
    least, detail = 1.7 if size == "480x640" else None, f"{BATCH / times['two']:,.0f} frames/s"
    report(
        f"{size}, `threads=2`, times one thread", times["one"] / times["two"], least, None, detail
    )


def share_of_bare(
    source: Path, work: Callable[[Any], Any], pieces: Sequence[Any]
) -> tuple[float, float]:
    """The command's speed as a share of the bare work's on two threads, and its seconds."""
    output = source.with_suffix(".zarr")
    command = [sys.executable, "-m", "replaytool", "convert", source, output, "--codec=jpeg", "-j2"]
    bare, whole = [], []
    for _ in range(3):
        shutil.rmtree(output, ignore_errors=True)
        began = time.perf_counter()
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(work, pieces))
        bare.append(time.perf_counter() - began)
        subprocess.run(command, check=True, capture_output=True)
        whole.append(time.perf_counter() - began - bare[-1])
    return statistics.median(bare) / statistics.median(whole), statistics.median(whole)


def converting_video(folder: Path, length: int) -> None:
    videos = write_lerobot(source := folder / "many", 64)
    share, seconds = share_of_bare(
        source, lambda v: sum(map(len, map(encode, frames_of(v)))), videos
    )
    detail = f"{len(videos) * length / seconds:,.0f} frames/s"
    report("video to JPEG, share of bare decoding and encoding", share, 0.8, detail=detail)
    for laps in (2, 20):
        write_lerobot(source := folder / f"laps{laps}", 1, laps)
        _, peak, steps = fresh(timed_convert, source, folder / "out.zarr", {"codec": "jpeg"})
        report(f"video to JPEG, an episode of {steps:,} steps, peak MB", peak / MB, most=400)


def converting_rlds(folder: Path, frames: list[np.ndarray]) -> None:
    files, shape = list(map(encode, frames)), frames[0].shape
    size, shards = f"{shape[0]}x{shape[1]}", 16 if shape[0] > 224 else 64
    write_rlds(source := folder / "rlds", files, shape, shards)

    def decode(_: int) -> None:
        out = np.empty(shape, np.uint8)
        for file in files:
            simplejpeg.decode_jpeg(file, buffer=out)

    share, seconds = share_of_bare(source, decode, range(4 * shards))
    detail = f"{4 * shards * len(files) / seconds:,.0f} frames/s"
    report(f"{size} RLDS with its JPEG kept, share of bare decoding", share, 0.7, detail=detail)
    growth = size_of(source.with_suffix(".zarr")) / size_of(source)
    report(f"{size} RLDS with its JPEG kept, size in sources", growth, most=1.15)


def zstd(path: Path, name: str, what: str, length: int, batches: Any) -> None:
    """A batch's `length` rows from each random start, against decoding each needed chunk once."""
    array, codec = zarr.open_array(path / "steps" / name), Zstd(3, checksum=True)
    rows, count, scratch = array.chunks[0], array.shape[0], np.empty(array.chunks, np.uint8)
    frames = array[:]
    chunks = [codec.encode(frames[start : start + rows]) for start in range(0, count, rows)]

    def bare() -> None:
        starts = picks(count - length - rows, 32)
        for number in {n for s in starts for n in range(s // rows, (s + length - 1) // rows + 1)}:
            codec.decode(chunks[number], scratch)

    times = seconds_per_call({"ours": stepper(batches), "bare": bare}, rounds=15)
    detail = f"{32 / times['ours']:,.0f} a second"
    report(f"Zstd, {what}, share of bare Zstd", times["bare"] / times["ours"], 0.8, detail=detail)


def run(folder: Path) -> None:
    if not VIDEO.exists():
        print(f"| robot footage | | | skipped: no corpus at {CORPUS} |")
        return
    cv2.setNumThreads(1)
    videos, frames = write_lerobot(source := folder / "robot", EPISODES), list(frames_of(VIDEO))
    for sized in (frames, [cv2.resize(frame, (224, 224)) for frame in frames]):
        (own := folder / "sized").mkdir()
        random_frames(own, source, videos, sized)
        converting_rlds(own, sized)
        shutil.rmtree(own)
    converting_video(folder, len(frames))
    endless = {"epochs": None, "drop_last": True}
    convert(source, path := folder / "zstd.zarr", codec="zstd", include="*_[01]")
    batches = open_store(path).sequences(1, fields=CAMERA).batches(32, **endless)
    zstd(path, CAMERA, "480x640 frames", 1, batches)
    record_atari(folder / "atari.zarr")
    convert(folder / "atari.zarr", path, codec="zstd", overwrite=True)
    stacks = open_store(path).sequences(4, fields=["observation", "next_observation"])
    zstd(
        path, "observation", "Atari stacks with next observations", 5, stacks.batches(32, **endless)
    )
