"""Converting video: real MineRL footage, a very long episode, and VPT's 640x360."""

import json
import shutil
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from benchmarks.harness import CORPUS, MB, fresh, report, timed_convert
from replaytool.show.clip import write_clip
from replaytool.system import usable_cores


def write_arrays(stream: Path, frames: int) -> None:
    random, length = np.random.default_rng(0), frames - 30
    arrays = {
        "reward": np.zeros(length, np.float32),
        "observation$vector": random.random((length + 1, 64)),
        "action$vector": random.random((length, 64)),
    }
    np.savez_compressed(stream / "rendered.npz", **arrays)
    (stream / "metadata.json").write_text(json.dumps({"true_video_frame_count": frames}))


def decode(path: Path) -> int:
    """Bare PyAV at its fastest: one thread for each file, and one reformatter."""
    with av.open(str(path)) as container:
        container.streams.video[0].codec_context.thread_count = 1
        reformatter = VideoReformatter()
        frames = (
            reformatter.reformat(f, format="rgb24", threads=1) for f in container.decode(video=0)
        )
        return sum(frame.to_ndarray().ndim == 3 for frame in frames)


def run(folder: Path) -> None:
    footage = sorted(CORPUS.glob("minerl/samples/*/*.mp4"))
    if footage:
        real_footage(folder, footage)
    else:
        print(f"| real footage | | | skipped: no corpus at {CORPUS} |")
    stream = folder / "long" / "MineRLObtainDiamondVectorObf-v0" / "v3_long_0-47000"
    stream.mkdir(parents=True)
    write_clip(
        stream / "recording.mp4",
        (np.full((64, 64, 3), n % 256, np.uint8) for n in range(47030)),
        20,
    )
    write_arrays(stream, 47030)
    _, peak, _ = fresh(timed_convert, stream, folder / "out.zarr", {})
    report("one 47,000-step MineRL episode, peak MB", peak / MB, most=300)
    vpt(folder)


def real_footage(folder: Path, footage: list[Path]) -> None:
    counts, videos = [decode(path) for path in footage], []
    for number in range(48):
        stream = folder / "data" / "MineRLTreechopVectorObf-v0" / f"v3_copy-{number}_0-1"
        stream.mkdir(parents=True)
        videos.append(Path(shutil.copy(footage[number % len(footage)], stream / "recording.mp4")))
        write_arrays(stream, counts[number % len(footage)])
    command = [sys.executable, "-m", "replaytool", "convert", folder / "data", folder / "out.zarr"]
    bare, ours = [], []
    for _ in range(5):
        began = time.perf_counter()
        with ThreadPoolExecutor(usable_cores()) as pool:
            frames = sum(pool.map(decode, videos))
        bare.append(time.perf_counter() - began)
        began = time.perf_counter()
        subprocess.run(command, check=True, capture_output=True)
        ours.append(time.perf_counter() - began)
        shutil.rmtree(folder / "out.zarr")
    detail = f"{frames / statistics.median(ours):,.0f} frames/s, from start-up to last sync"
    report(
        "`convert` of real footage, share of bare PyAV",
        statistics.median(bare) / statistics.median(ours),
        0.8,
        detail=detail,
    )


def vpt(folder: Path) -> None:
    (folder / "vpt").mkdir()
    picture = (
        np.random.default_rng(0)
        .integers(256, size=(45, 80, 3), dtype=np.uint8)
        .repeat(8, 0)
        .repeat(8, 1)
    )
    write_clip(folder / "vpt" / "a.mp4", (np.roll(picture, n, 1) for n in range(3001)), 20)
    line = json.dumps(
        {"mouse": {"dx": 1.0, "dy": 0.0}, "keyboard": {"keys": []}, "isGuiOpen": False}
    )
    (folder / "vpt" / "a.jsonl").write_text(f"{line}\n" * 3000)
    for label, options in (("", {}), (" with `--resize 128x128`", {"resize": "128x128"})):
        seconds, peak, steps = fresh(timed_convert, folder / "vpt", folder / "out.zarr", options)
        report(
            f"640x360 video{label}, peak MB",
            peak / MB,
            most=300,
            detail=f"{steps / seconds:,.0f} frames/s on one core",
        )
