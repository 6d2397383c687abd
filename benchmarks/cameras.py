"""Robot footage as JPEG and Zstd, beside granular and Lance. `lossy` then adds the video codec."""

import os
import shutil
import subprocess
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import cv2
import granular
import lance
import numpy as np
import pyarrow as pa
import simplejpeg
import zarr
from numcodecs import Zstd

from benchmarks.footage import CAMERA, VIDEO, frames_of, write_lerobot, write_rlds
from benchmarks.harness import CORPUS, report, seconds_per_call, size_of, stepper
from benchmarks.lossy import share_of_bare
from benchmarks.sampling import record_atari
from replaytool import convert, open_store

BATCH, EPISODES = 64, 8
RANDOM = np.random.default_rng(0)


def encode(frame: np.ndarray) -> bytes:
    return simplejpeg.encode_jpeg(frame, 90, colorsubsampling="420")


def picks(count: int, size: int = BATCH) -> list[int]:
    return RANDOM.choice(count, size, replace=False).tolist()


def ours(path: Path) -> Callable[[], Any]:
    sequences = open_store(path).sequences(1, fields=CAMERA)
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


def random_frames(folder: Path, source: Path, frames: list[np.ndarray]) -> None:
    size, path = "x".join(map(str, frames[0].shape[:2])), folder / "jpeg.zarr"
    convert(source, path, codec="jpeg", resize=size, jobs=2)
    batch = np.ones((BATCH, *frames[0].shape), np.uint8)
    contenders = rivals(folder, list(map(encode, frames)) * EPISODES, batch)
    with one_core():
        times = seconds_per_call(contenders | {"ours": ours(path)}, rounds=15)
    ratio = {name: seconds / times["ours"] for name, seconds in times.items()}
    speed = {name: f"{BATCH / seconds:,.0f} frames/s" for name, seconds in times.items()}
    report(f"{size}, share of bare simplejpeg", ratio["bare"], 0.9, detail=speed["ours"])
    for name in ("granular", "Lance"):
        report(f"{size}, times {name}", ratio[name], 1, detail=speed[name])
        report(f"{size}, times {name} with simplejpeg", ratio[f"{name}+"], detail=speed[f"{name}+"])


def converting_rlds(folder: Path, frames: list[np.ndarray]) -> None:
    files, shape = list(map(encode, frames)), frames[0].shape
    size, shards = f"{shape[0]}x{shape[1]}", 16 if shape[0] > 224 else 64
    write_rlds(source := folder / "rlds", files, shape, shards)

    def decode(_: int) -> None:
        out = np.empty(shape, np.uint8)
        for file in files:
            simplejpeg.decode_jpeg(file, buffer=out)

    share, seconds = share_of_bare(source, "jpeg", decode, range(4 * shards))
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
    write_lerobot(source := folder / "robot", EPISODES)
    frames = list(frames_of(VIDEO))
    for sized in (frames, [cv2.resize(frame, (224, 224)) for frame in frames]):
        (own := folder / "sized").mkdir()
        random_frames(own, source, sized)
        converting_rlds(own, sized)
        shutil.rmtree(own)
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
    command = [os.environ["REPLAYTOOL_LEROBOT"], "-m", "benchmarks.lossy", folder / "lossy"]
    subprocess.run(command, check=True)  # torchcodec is installed only beside LeRobot
