"""LeRobot datasets, built here with the quirks that recorders and converters really produce."""

import io
import json
import struct

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import codes, lengths, message, mostly_slow, values
from PIL import Image

from replaytool import ReplayError, convert

CAMERA = "observation.image"


def save(path, columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path)


@pytest.fixture
def build(tmp_path):
    """Return a function that writes a version 3 dataset.

    Each episode is given as its timestamps. `spans` are the episodes' (from, to) in one video.
    """
    root = tmp_path / "set"

    def write(episodes, spans=(), files=None, listed=None, columns=None, features=None, **info):
        numbers = np.repeat(range(len(episodes)), list(map(len, episodes)))
        table = {
            "episode_index": numbers,
            "frame_index": np.concatenate([np.arange(len(each)) for each in episodes]),
            "timestamp": np.concatenate(episodes).astype(np.float32),
            **(columns or {}),
        }
        files = np.array(files or [0] * len(episodes))
        for file in set(files):
            rows = np.flatnonzero(files[numbers] == file)
            save(
                root / f"data/0/{file}.parquet",
                {k: pa.array(v).take(rows) for k, v in table.items()},
            )
        index = {"episode_index": range(len(episodes)), "length": list(map(len, episodes))}
        index["data/file_index"] = listed or files
        described = {key: {"dtype": "float32", "shape": [1]} for key in table} | (features or {})
        if spans:
            described[CAMERA] = {"dtype": "video", "shape": [16, 16, 3]}
            for edge, times in zip(("from", "to"), zip(*spans, strict=True), strict=True):
                index[f"videos/{CAMERA}/{edge}_timestamp"] = times
        save(root / "meta/episodes/0.parquet", index)
        stated = {"codebase_version": "v3.0", "fps": 10, "total_episodes": len(episodes)}
        stated |= {"data_path": "data/{chunk_index}/{file_index}.parquet", "video_path": "a.mp4"}
        (root / "meta/info.json").write_text(json.dumps(stated | {"features": described} | info))
        return root

    return write


def film(root, count, fps=10, pix_fmt="yuv420p", rotation=0, more=()):
    """Write a video whose frame n is grey 6n, with few key frames and out-of-order decoding."""
    with av.open(root / "a.mp4", "w") as container:
        options = {
            "g": "7",
            "bf": "3",
            "b_strategy": "0",
            "sc_threshold": "0",
            "qp": "4",
            **dict(more),
        }
        stream = container.add_stream("libx264", fps, options, width=16, height=16, pix_fmt=pix_fmt)
        for number in range(count):
            grey = np.full((16, 16, 3), 6 * number, np.uint8)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(grey, "rgb24")))
        container.mux(stream.encode())
    if rotation:
        tag_as_turned(root / "a.mp4", rotation)
    return root


def tag_as_turned(path, degrees):
    """Write the track's display matrix, which only the newest PyAV can set."""
    data = bytearray(path.read_bytes())
    sine, cosine = (round(65536 * f(np.radians(degrees))) for f in (np.sin, np.cos))
    struct.pack_into(">5i", data, data.rindex(b"tkhd") + 44, cosine, -sine, 0, sine, cosine)
    path.write_bytes(data)


def shown(store):
    """Return the numbers of the video frames in each episode."""
    means = [each["observation/image"].mean(axis=(1, 2, 3)) for each in store.episodes]
    return [np.rint(each / 6).astype(int).tolist() for each in means]


def times(count):
    return np.arange(count) / 10


@pytest.mark.parametrize(("fps", "more"), [(10, {}), (1, {"x264-params": "open-gop=1"})])
@pytest.mark.parametrize("first", mostly_slow(range(1, 16), 6))
def test_an_episode_may_start_at_any_frame(build, converted, first, fps, more):
    spans = [(0, first / fps), (first / fps, 20 / fps)]
    stamps = [np.arange(count) / fps for count in (first, 20 - first)]
    root = film(build(stamps, spans, fps=fps), 20, fps, more=more)
    assert shown(converted(root)) == [list(range(first)), list(range(first, 20))]
    assert shown(converted(root, include="episode_1")) == [list(range(first, 20))]


@pytest.mark.parametrize(
    ("stamps", "frames", "fps", "expected", "code"),
    [
        (times(4) + 0.5, 12, 10, [5, 6, 7, 8], "lerobot-frames-by-timestamp"),
        (times(4), 12, 20, [0, 2, 4, 6], "lerobot-frames-by-timestamp"),
        (times(4) + 0.01, 12, 30, [0, 3, 6, 9], "lerobot-frames-by-timestamp"),
        ([0, 0.1, 0.4, 0.5], 12, 10, [0, 1, 4, 5], "lerobot-frames-by-timestamp"),
        ([0, 0.13, 0.27, 0.38], 5, 10, [0, 1, 2, 3], "lerobot-frames-in-order"),
        (times(4) + 9000, 4, 10, [0, 1, 2, 3], "lerobot-frames-in-order"),
        ([0, 0.103, 0.402, 0.499], 8, 10, [0, 1, 4, 5], "lerobot-frames-by-timestamp"),
        (times(4) + 9000, 5, 10, [0, 1, 2, 3], "lerobot-frames-in-order"),
        (times(4), 6, 10, [0, 1, 2, 3], "lerobot-unused-frames"),
    ],
)
def test_timestamps_pick_the_frames(build, converted, stamps, frames, fps, expected, code):
    store = converted(film(build([stamps], [(0, frames / fps)]), frames, fps))
    assert shown(store) == [expected] and code in codes(store)
    assert codes(store).get("lerobot-unused-frames", 0) == frames - len(stamps)


def test_timestamps_that_match_no_frames_are_refused(build, out):
    with pytest.raises(ReplayError, match="12 frames.*4 rows.*'timestamp'"):
        convert(film(build([times(4) + 5], [(0, 1.2)]), 12), out)


def test_an_episode_never_ends_on_the_next_ones_frames(build, converted, out):
    root = film(build([times(5), times(3)], [(0, 0.4), (0.4, 0.7)]), 7)
    with pytest.raises(ReplayError, match="episode 0: .*4 frames.*5 rows"):
        convert(root, out)
    assert shown(converted(root, skip_bad=True)) == [[4, 5, 6]]


@pytest.mark.parametrize(
    ("how", "code", "fact"),
    [
        ({"rotation": 90}, "video-rotation-ignored", "90"),
        ({"pix_fmt": "yuv420p10le"}, "video-depth-reduced", "10"),
    ],
)
def test_rotated_and_deep_videos_are_mentioned(build, converted, how, code, fact):
    assert fact in message(converted(film(build([times(3)], [(0, 0.3)]), 3, **how)), code)


def test_done_is_an_ending_only_with_success_and_no_column_hides_another(build, converted):
    flags = {"next.done": [True, True, False], "next.success": [True, False, False]}
    store = converted(build([times(1)] * 3, columns=flags | {"success": [False, False, True]}))
    assert [each.ending for each in store.episodes] == ["terminated", "unfinished", "unfinished"]
    assert values(store, "info/next.success").tolist() == flags["next.success"]
    assert values(store, "info/success").tolist() == [False, False, True]
    assert "'info/next.success'" in message(store, "field-name-taken")
    assert codes(store)["lerobot-done-without-success"] == 1


def test_an_episode_is_found_in_another_file_than_is_listed(build, converted):
    store = converted(build([times(2), times(3), times(1)], files=[0, 1, 1], listed=[0, 0, 1]))
    assert lengths(store) == [2, 3, 1] and codes(store)["lerobot-wrong-data-file"] == 1


def test_depth_images_are_read_from_tiff(build, converted):
    depth = np.arange(900, 964, dtype=np.uint16).reshape(8, 8)
    Image.fromarray(depth).save(tiff := io.BytesIO(), "TIFF")
    columns = {"observation.depth": [{"bytes": tiff.getvalue(), "path": ""}]}
    features = {"observation.depth": {"dtype": "image", "shape": [8, 8, 1]}}
    store = converted(build([times(1)], columns=columns, features=features))
    assert values(store, "observation/depth").tolist() == [depth.tolist()]


@pytest.mark.parametrize(
    ("info", "pattern"),
    [
        (
            {"features": {"speed": {"dtype": "float32", "shape": [1]}}},
            "'speed'.*info.json.*--fields",
        ),
        ({"features": {"timestamp": {}}}, "info.json: .*'dtype'"),
        ({"fps": "ten"}, "info.json: .*'ten'"),
        ({"data_path": "{video_key}"}, "video_key.*'data_path'"),
    ],
)
def test_odd_metadata_is_named_and_not_called_damage(build, out, info, pattern):
    root = build([times(2)])
    stated = json.loads((root / "meta/info.json").read_bytes())
    (root / "meta/info.json").write_text(json.dumps(stated | info))
    with pytest.raises(ReplayError, match=pattern) as caught:
        convert(root, out)
    assert "Download" not in str(caught.value)


def test_what_meta_does_not_list_is_mentioned(build, converted):
    root = build([times(2)])
    rows = {"episode_index": [0, 0, 5], "frame_index": [0, 1, 0], "timestamp": [0, 0.1, 0]}
    save(root / "data/0/0.parquet", rows | {"next.reward": [0, 1, 2]})
    left_out = message(converted(root), "left-out")
    assert "'next.reward'" in left_out and "'episode_5'" in left_out


def test_fields_is_suggested_only_if_it_can_replace_a_missing_file(build, converted, out):
    root = build([times(2), times(2)], [(0, 0.2), (0.2, 0.4)])
    with pytest.raises(ReplayError, match="2 of 2 episodes.*a.mp4.*--fields"):
        convert(root, out)
    assert lengths(converted(root, fields="info/timestamp")) == [2, 2]
    (root / "data/0/0.parquet").unlink()
    with pytest.raises(ReplayError, match="2 of 2 episodes.*0.parquet") as caught:
        convert(root, out)
    assert "--fields" not in str(caught.value)
