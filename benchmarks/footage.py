"""Data sets of any size, made from the corpus's one real robot video."""

import json
import shutil
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path

import av
import google_crc32c
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from av.video.reformatter import VideoReformatter

from benchmarks.harness import CORPUS
from replaytool.versions import single_thread_options

SAMPLE = CORPUS / "datasets/samples/lerobot/v21_g1_partial"
VIDEO = SAMPLE / "videos/chunk-000/observation.images.cam_high/episode_000029.mp4"
CAMERA = "observation/images/cam_high"


def frames_of(video: Path) -> Iterator[np.ndarray]:
    """Bare PyAV at its fastest: one thread for each file, and one reformatter."""
    with av.open(str(video)) as container:
        container.streams.video[0].codec_context.thread_count = 1
        reformatter = VideoReformatter()
        for frame in container.decode(video=0):
            yield reformatter.reformat(
                frame, format="rgb24", **single_thread_options()
            ).to_ndarray()


def write_lerobot(folder: Path, episodes: int, laps: int = 1, clip: Path = VIDEO) -> list[Path]:
    """Episodes that each show a clip of 221 frames `laps` times. Returns their videos."""
    info = json.loads((SAMPLE / "meta/info.json").read_text()) | {"total_episodes": episodes}
    table = pq.read_table(SAMPLE / "data/chunk-000/episode_000029.parquet")
    table = pa.concat_tables([table] * laps)
    videos, rows = [], np.arange(len(table))
    for number in range(episodes):
        place = {"episode_chunk": 0, "episode_index": number, "video_key": VIDEO.parent.name}
        data, video = (folder / info[key].format(**place) for key in ("data_path", "video_path"))
        for path in (data, video):
            path.parent.mkdir(parents=True, exist_ok=True)
        own = {"episode_index": rows * 0 + number, "frame_index": rows}
        for name, values in (own | {"timestamp": rows / info["fps"]}).items():
            table = table.set_column(table.column_names.index(name), name, [values])
        pq.write_table(table, data)
        repeat_video(video, laps, clip)
        videos.append(video)
    (folder / "meta").mkdir()
    shutil.copyfile(SAMPLE / "meta/tasks.jsonl", folder / "meta/tasks.jsonl")
    (folder / "meta/info.json").write_text(json.dumps(info))
    listed = (json.dumps({"episode_index": n, "length": len(rows)}) for n in range(episodes))
    (folder / "meta/episodes.jsonl").write_text("\n".join(listed))
    return videos


def repeat_video(path: Path, laps: int, clip: Path = VIDEO) -> None:
    """The video's own packets, several times over."""
    with av.open(str(path), "w") as output:
        for lap in range(laps):
            with av.open(str(clip)) as container:
                source = container.streams.video[0]
                if not lap:
                    stream = output.add_stream_from_template(source, opaque=True)
                for packet in container.demux(source):
                    if packet.size:
                        packet.pts += lap * source.duration
                        packet.dts += lap * source.duration
                        packet.stream = stream
                        output.mux(packet)


def write_rlds(folder: Path, files: Sequence[bytes], shape: tuple[int, ...], shards: int) -> None:
    """Shards of four episodes, each of which has all these JPEG files and seven floats a step."""

    def field(number: int, data: bytes) -> bytes:
        groups = [len(data) >> shift & 127 for shift in range(0, len(data).bit_length(), 7)]
        return bytes([number << 3 | 2, *(group | 128 for group in groups[:-1]), groups[-1]]) + data

    def checked(data: bytes) -> bytes:
        crc = google_crc32c.value(data)
        return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)

    lists = {
        b"steps/observation": field(1, b"".join(field(1, file) for file in files)),
        b"steps/action": field(2, field(1, np.ones((len(files), 7), np.float32).tobytes())),
    }
    example = field(1, b"".join(field(1, field(1, k) + field(2, v)) for k, v in lists.items()))
    folder.mkdir()
    for number in range(shards):
        path = folder / f"bench-train.tfrecord-{number:05}-of-{shards:05}"
        path.write_bytes(4 * (checked(struct.pack("<Q", len(example))) + checked(example)))
    split = {"name": "train", "shardLengths": [4] * shards, "numBytes": 4 * shards * len(example)}
    (folder / "dataset_info.json").write_text(json.dumps({"name": "bench", "splits": [split]}))
    members = {
        "observation": {"image": {"dtype": "uint8", "shape": {"dimensions": shape}}},
        "action": {"tensor": {"dtype": "float32", "shape": {"dimensions": [7]}}},
    }
    steps = {"sequence": {"feature": {"featuresDict": {"features": members}}}}
    features = {"featuresDict": {"features": {"steps": steps}}}
    (folder / "features.json").write_text(json.dumps(features))
