"""LeRobot's own dataset beside a link to a store, and exports beside the bare work."""

import os
import shutil
import statistics
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import av
import numpy as np
import simplejpeg
import torch
from av.video.reformatter import VideoReformatter
from lerobot.datasets.lerobot_dataset import LeRobotDataset

import replaytool.compat.lerobot  # noqa: F401
from benchmarks import mixing
from benchmarks.footage import CAMERA, VIDEO, repeat_video, write_lerobot
from benchmarks.harness import CORPUS, MB, report
from replaytool import add_field, convert, export, open_store
from replaytool.reader.index import index_of

BATCH, EPISODES, FPS = 32, 8, 30
WRIST = "observation/images/wrist"
OBSERVATIONS = ["observation.images.cam_high", "observation.images.wrist", "observation.state"]
WINDOWS = {
    "ACT": {"action": range(50)},
    "Diffusion": {"action": range(-1, 15)} | {key: [-1, 0] for key in OBSERVATIONS},
}


def median_seconds(
    contenders: Mapping[str, Callable[[int], Any]], rounds: int, clock: Callable[[], float]
) -> dict[str, float]:
    """Each contender's median over rounds that alternate. It is given the round's number."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for number in range(rounds + 1):
        for name, call in contenders.items():
            began = clock()
            call(number)
            times[name].append(clock() - began)
    return {name: statistics.median(values[1:]) for name, values in times.items()}


def write_datasets(folder: Path) -> Path:
    """A JPEG store of two cameras, a link to it, and a dataset of LeRobot's own AV1 packets."""
    write_lerobot(folder / "source", EPISODES)
    convert(folder / "source", path := folder / "robot.zarr", codec="jpeg", jobs=2)
    add_field(path, WRIST, lambda episode: episode[CAMERA], codec="jpeg")
    export(path, folder / "link", "lerobot", options={"data": "link"})
    export(path, folder / "own", "lerobot", options={"frames": "copy"}, jobs=1)
    for video in (folder / "own").rglob("*.mp4"):
        repeat_video(video, EPISODES)
    return path


def cpu_seconds() -> float:
    """The processor time of this process, and of the workers that have ended."""
    return sum(os.times()[:4])


def race(folder: Path, policy: str, least: float | None, workers: int = 0) -> None:
    deltas = {key: [offset / FPS for offset in offsets] for key, offsets in WINDOWS[policy].items()}
    options = {"delta_timestamps": deltas, "return_uint8": True, "video_backend": "torchcodec"}
    datasets = {n: LeRobotDataset("local/robot", folder / n, **options) for n in ("own", "link")}
    held = {}

    def epoch(name: str) -> Callable[[int], None]:
        def read(seed: int) -> None:
            indices = np.random.default_rng(seed).integers(len(datasets[name]), size=(4, BATCH))
            loader = torch.utils.data.DataLoader(
                datasets[name], batch_sampler=indices.tolist(), num_workers=workers
            )
            for batch in loader:
                held[name] = batch

        return read

    times = median_seconds({name: epoch(name) for name in datasets}, 5, cpu_seconds)
    speeds = {name: 4 * BATCH / seconds for name, seconds in times.items()}
    detail = f"{speeds['link']:.0f} against {speeds['own']:.0f}"
    place = " in a worker" if workers else ""
    what = f"{policy} samples a CPU second, collated{place}, times LeRobot's own"
    report(what, speeds["link"] / speeds["own"], least, detail=detail)


def exporting(folder: Path, path: Path, options: Mapping[str, str]) -> Callable[[int], Any]:
    return lambda number: export(
        path, folder / f"out/export{number}", "lerobot", options=options, jobs=2
    )


def copied_export(folder: Path, path: Path) -> None:
    shards = [file for name in (CAMERA, WRIST) for file in (path / "steps" / name).glob("c.*")]

    def copy(number: int) -> None:
        for position, shard in enumerate(shards):
            target = shutil.copyfile(shard, folder / f"out/copy{number}-{position}")
            with open(target, "rb") as file:
                os.fsync(file.fileno())

    (folder / "out").mkdir()
    contenders = {"bare": copy, "ours": exporting(folder, path, {"frames": "copy"})}
    times = median_seconds(contenders, 7, time.perf_counter)
    shutil.rmtree(folder / "out")
    detail = f"{sum(map(os.path.getsize, shards)) / MB / times['ours']:,.0f} MB/s"
    what = "export with frames copied, share of copying and syncing the same bytes"
    report(what, times["bare"] / times["ours"], 0.5, detail=detail)


def encoded_export(folder: Path, path: Path) -> None:
    store = open_store(path)
    files = index_of(store).snapshot.steps[CAMERA].files(0, len(store.episodes[0]))

    def encode(_: int) -> None:
        codec, reformatter = av.CodecContext.create("libx264", "w"), VideoReformatter()
        codec.height, codec.width, codec.pix_fmt, codec.thread_count = 480, 640, "yuv420p", 1
        codec.framerate = FPS
        codec.options = {"g": "2", "bf": "0", "crf": "23", "preset": "veryfast"}
        pixels = np.empty((480, 640, 3), np.uint8)
        for file in files:
            simplejpeg.decode_jpeg(file, buffer=pixels)
            frame = av.VideoFrame.from_numpy_buffer(pixels, "rgb24")
            codec.encode(reformatter.reformat(frame, format="yuv420p"))
        codec.encode()

    def bare(_: int) -> None:
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(encode, range(2 * EPISODES)))

    times = median_seconds(
        {"bare": bare, "ours": exporting(folder, path, {})}, 3, time.perf_counter
    )
    detail = f"{2 * store.num_steps / times['ours']:,.0f} frames/s"
    what = "export with encoding, two jobs, share of bare decoding and encoding"
    report(what, times["bare"] / times["ours"], 0.8, detail=detail)


def run(folder: Path) -> None:
    if VIDEO.exists():
        torch.set_num_threads(1)  # as in a DataLoader's worker
        path = write_datasets(folder)
        race(folder, "ACT", None, workers=1)  # first, since torchcodec does not survive a fork
        race(folder, "ACT", 3.5)
        race(folder, "Diffusion", 2.8)
        copied_export(folder, path)
        encoded_export(folder, path)
    else:
        print(f"| robot footage | | | skipped: no corpus at {CORPUS} |")
    mixing.padded_mixes(folder)
