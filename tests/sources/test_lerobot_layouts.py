"""LeRobot datasets, built here with the quirks that recorders and converters really produce."""

import io
import json
import re
import shutil
import struct
from datetime import date
from fractions import Fraction

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import simplejpeg
from helpers import assert_identical, codes, lengths, message, messages, mostly_slow, values
from PIL import Image

from replaytool import ReplayError, convert, open_store

CAMERA = "observation.image"


def save(path, columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path)


@pytest.fixture
def build(tmp_path):
    """Return a function that writes a version 3 dataset.

    Each episode is given as its timestamps. `spans` are the episodes' (from, to) in one video.
    `columns` go in the table of steps, and `rows` in meta/episodes.
    """

    def write(
        episodes, spans=(), files=None, listed=None, columns=None, features=None, rows=(), **info
    ):
        root = tmp_path / info.pop("name", "set")
        numbers = np.repeat(range(len(episodes)), list(map(len, episodes)))
        table = {
            "episode_index": numbers,
            "frame_index": np.concatenate([np.arange(len(each)) for each in episodes]),
            "timestamp": np.concatenate(episodes).astype(np.float32),
            **(columns or {}),
        }
        files = np.array(files or [0] * len(episodes))
        for file in set(files):
            held = np.flatnonzero(files[numbers] == file)
            save(
                root / f"data/0/{file}.parquet",
                {k: pa.array(v).take(held) for k, v in table.items()},
            )
        index = {"episode_index": range(len(episodes)), "length": list(map(len, episodes))}
        index["data/file_index"] = listed or files
        described = {key: {"dtype": "float32", "shape": [1]} for key in table} | (features or {})
        if spans:
            described[CAMERA] = {"dtype": "video", "shape": [16, 16, 3]} | described.get(CAMERA, {})
            for edge, times in zip(("from", "to"), zip(*spans, strict=True), strict=True):
                index[f"videos/{CAMERA}/{edge}_timestamp"] = times
        save(root / "meta/episodes/0.parquet", index | dict(rows))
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


def edit_info(root, **changes):
    """Change settings in meta/info.json, and remove those that are given as None."""
    stated = json.loads((root / "meta/info.json").read_bytes()) | changes
    stated = {key: value for key, value in stated.items() if value is not None}
    (root / "meta/info.json").write_text(json.dumps(stated))
    return root


def encode(root, frames, codec, pix_fmt, options=None):
    with av.open(root / "a.mp4", "w") as container:
        size = {"width": frames[0].width, "height": frames[0].height}
        stream = container.add_stream(codec, 10, options, pix_fmt=pix_fmt, **size)
        for frame in [*frames, None]:
            container.mux(stream.encode(frame))
    return root


def mux_jpegs(root, pictures, pix_fmt):
    """Write a video whose packets are ordinary JPEG files."""
    with av.open(root / "a.mp4", "w") as container:
        size = {"width": pictures.shape[2], "height": pictures.shape[1]}
        stream = container.add_stream("mjpeg", 10, pix_fmt=pix_fmt, **size)
        for number, picture in enumerate(pictures):
            packet = av.Packet(simplejpeg.encode_jpeg(picture, 95, colorsubsampling=pix_fmt[4:7]))
            packet.stream, packet.time_base, packet.is_keyframe = stream, Fraction(1, 10), True
            packet.pts = packet.dts = number
            container.mux(packet)


@pytest.mark.parametrize(
    ("codec", "pix_fmt", "size"),
    [
        ("mjpeg", "yuvj420p", (17, 23)),
        ("mjpeg", "yuvj444p", (17, 23)),
        ("libx264", "yuv420p", (18, 22)),
        ("libx264", "yuvj420p", (18, 22)),
        ("libx264", "yuvj444p", (17, 23)),
    ],
)
def test_full_range_and_odd_sized_videos_keep_their_colours(build, converted, codec, pix_fmt, size):
    colours = np.uint8([[0, 0, 0], [255, 255, 255], [20, 20, 20], [200, 40, 90], [30, 220, 140]])
    pictures = np.tile(colours[:, None, None], (1, *size, 1))
    root = build([times(2), times(3)], [(0, 0.2), (0.2, 0.5)])
    if codec == "mjpeg":
        mux_jpegs(root, pictures, pix_fmt)
    else:
        frames = [av.VideoFrame.from_ndarray(picture, "rgb24") for picture in pictures]
        encode(root, frames, codec, pix_fmt, {"qmax": "2"})
    store = converted(root)
    np.testing.assert_allclose(values(store, "observation/image"), pictures.astype(float), atol=4)


def test_a_sound_track_is_mentioned(build, converted):
    root = build([times(1)], [(0, 0.1)])
    with av.open(root / "a.mp4", "w") as container:
        video = container.add_stream("libx264", 10, width=16, height=16)
        sound = container.add_stream("aac", 8000)
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 800), np.float32), "fltp", "mono")
        silence.sample_rate = 8000
        black = av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8), "rgb24")
        container.mux([*video.encode(black), *video.encode()])
        container.mux([*sound.encode(silence), *sound.encode()])
    assert codes(converted(root))["video-sound-left-out"] == 1


@pytest.mark.parametrize("has_video", [False, True])
@pytest.mark.parametrize("stamps", [[0, 0.1, 0.4], [0, 0.2, 0.1]])
def test_a_gap_in_timestamps_names_its_episode(build, converted, stamps, has_video):
    spans = [(0, 0.3), (0.3, 0.8)] if has_video else ()
    root = build([[0, 0.12, 0.19], stamps], spans)
    store = converted(film(root, 8) if has_video else root)
    assert codes(store)["lerobot-timestamp-gap"] == 1
    assert "set/episode_1" in message(store, "lerobot-timestamp-gap")


@pytest.mark.parametrize("start", [0.3, 0.5])
def test_episodes_may_not_share_frames_unless_the_user_says_so(build, converted, out, start):
    root = film(build([times(3)] * 3, [(0, 0.3), (0.3, 0.6), (start, start + 0.3)]), 8)
    with pytest.raises(ReplayError, match="episode 2: .*episode 1 .*a.mp4.*shared_frames=keep"):
        convert(root, out, include="episode_2")
    assert shown(converted(root, skip_bad=True)) == [[0, 1, 2]]
    kept = converted(root, options={"shared_frames": "keep"})
    assert [frames[0] for frames in shown(kept)] == [0, 3, round(10 * start)]


@pytest.mark.parametrize("stop", [None, np.nan, 0.6])
def test_a_span_needs_no_exact_end(build, converted, stop):
    store = converted(film(build([times(3)] * 2, [(0, stop), (0.3, 0.6)]), 6))
    assert shown(store) == [[0, 1, 2], [3, 4, 5]]
    assert ("lerobot-unused-frames" in codes(store)) == (stop == 0.6)


@pytest.mark.parametrize("gap", [None, np.nan])
def test_an_episode_with_no_number_for_its_table_is_found(build, converted, gap):
    root = build([times(2), times(3), times(1)], files=[0, 1, 1], listed=[0.0, gap, 1.0])
    assert lengths(converted(root)) == [2, 3, 1]


@pytest.mark.parametrize("column", ["chunk_index", "file_index", "from_timestamp"])
def test_an_episode_with_no_place_in_the_videos_is_the_only_bad_one(build, converted, out, column):
    rows = {f"videos/{CAMERA}/file_index": [0, 0], f"videos/{CAMERA}/{column}": [0, np.nan]}
    template = "{chunk_index:d}{file_index:03d}.mp4"
    root = film(build([times(2)] * 2, [(0, 0.2), (0.2, 0.4)], rows=rows, video_path=template), 4)
    (root / "a.mp4").rename(root / "0000.mp4")
    with pytest.raises(ReplayError, match=f"episode 1: .*{CAMERA}"):
        convert(root, out)
    assert shown(converted(root, skip_bad=True)) == [[0, 1]]


def test_what_lerobot_can_load_without_is_not_needed(build, converted):
    root = film(build([times(2), times(3)], [(0, 0.2), (0.2, 0.5)]), 5)
    (video := root / f"videos/{CAMERA}/chunk-000/file-000.mp4").parent.mkdir(parents=True)
    (root / "a.mp4").rename(video)
    index = {"dataset_from_index": [0, 2], "dataset_to_index": [2, 5]}
    index |= {f"videos/{CAMERA}/file_index": [0, 0], f"videos/{CAMERA}/from_timestamp": [0, 0.2]}
    save(root / "meta/episodes/0.parquet", index)
    store = converted(edit_info(root, data_path=None, video_path=None, total_episodes=None))
    assert shown(store) == [[0, 1], [2, 3, 4]] and not any(m.warning for m in messages(store))


def test_a_writers_own_columns_and_settings_become_metadata(build, converted):
    rows = {"remarks": ["slow", None], "day": [date(2025, 1, 2)] * 2, "stats/action/min": [0, 0]}
    splits = {"train": "0:1", "test": "1:2"}
    store = converted(build([times(1)] * 2, rows=rows, splits=splits, lab="north"))
    usual = {"tasks": None, "robot_type": None, "day": "2025-01-02"}
    assert [episode.metadata for episode in store.episodes] == [
        usual | {"remarks": "slow", "split": "train"},
        usual | {"remarks": None, "split": "test"},
    ]
    assert store.metadata == {"lab": "north"}


def test_every_file_that_is_not_read_is_named(build, converted):
    root = film(build([times(2)], [(0, 0.2)]), 2)
    build([times(1)], name="set/inner")
    for path in ("README.md", "meta/stats.json", "masks/0.npz", "meta/notes.jsonl", "b.mp4"):
        (root / path).parent.mkdir(exist_ok=True)
        (root / path).write_text("{}")
    text = message(converted(root, fields="info/timestamp", skip_bad=True), "left-out")
    assert {"'b.mp4'", "'masks/0.npz'", "'meta/notes.jsonl'"} <= set(re.findall("'.*?'", text))
    shutil.rmtree(root / "inner")
    text = message(converted(root), "left-out")
    assert re.findall("'(.*?)'", text) == ["b.mp4", "masks/0.npz", "meta/notes.jsonl"]


def test_scores_join_their_steps(build, converted):
    root = build([times(2), times(3), times(1)])
    every = {"episode_index": [0, 0, 1, 1, 1, 2], "frame_index": [0, 1, 0, 1, 2, 0]}
    save(root / "scores/stage.parquet", every | {"n": range(6), "why": list("abcdef")})
    some = {"episode_index": [1, 1, 2], "frame_index": [0, 2, 0]}
    save(root / "scores/critic.parquet", some | {"q": np.float32([1, 2, 3]), "rank": [3, 2, 1]})
    save(root / "scores/stale.parquet", {"episode_index": [0], "frame_index": [2], "q": [1.0]})
    store = converted(root)
    expected = np.float32([np.nan, np.nan, 1, np.nan, 2, 3])
    assert_identical(values(store, "info/scores/critic/q"), expected)
    assert values(store, "info/scores/stage/n").tolist() == list(range(6))
    assert codes(store)["lerobot-unscored-steps"] == 3
    assert all(name in message(store, "left-out") for name in ("why", "rank", "stale.parquet"))
    assert values(converted(root, include="episode_2"), "info/scores/critic/q").tolist() == [3]


def test_a_scored_dataset_merges_with_one_that_is_not(build, out):
    scored, plain = build([times(1)], name="a"), build([times(2)], name="b")
    save(scored / "scores/c.parquet", {"episode_index": [0], "frame_index": [0], "q": [1.0]})
    assert codes(convert([scored, plain], out))["dropped-optional-field"] == 1


NUMBER = {"dtype": "int64", "shape": [1]}


def save_texts(path, columns, index=None):
    """Write a table of texts, and mark one column as the index in the way that pandas does."""
    marks = {"pandas": json.dumps({"index_columns": [index], "columns": []})} if index else None
    pq.write_table(pa.table(columns).replace_schema_metadata(marks), path)


@pytest.mark.parametrize(
    ("column", "index"), [("task", None), ("task", "task_index"), ("order", "order")]
)
def test_tasks_are_looked_up_by_number(build, converted, column, index):
    root = build([times(3)], columns={"task_index": [7, 0, 2]})
    tasks = {"task_index": [7, 2, 0, 9], column: ["push", "lift", "lift", None]}
    save_texts(root / "meta/tasks.parquet", tasks, index)
    store = converted(root)
    assert values(store, "info/task").tolist() == ["push", "lift", "lift"]
    assert store.fields["info/task"].categories == ["lift", "push"]


@pytest.mark.parametrize(
    ("tasks", "pattern"),
    [
        ({"task_index": [1], "order": ["lift"]}, "tasks.parquet: .*'task'"),
        ({"task_index": [1, 1], "task": ["lift", "push"]}, "tasks.parquet: .*'task_index' 1"),
        ({"task_index": [0, 1], "task": ["lift", None]}, "episode 0: .* 1, .*meta/tasks"),
        ({"task_index": [0, 2], "task": ["lift", "push"]}, "episode 0: .* 1, .*meta/tasks"),
    ],
)
def test_a_task_is_never_given_a_doubtful_text(build, converted, out, tasks, pattern):
    root = build([times(1)], columns={"task_index": [1]})
    save(root / "meta/tasks.parquet", tasks)
    with pytest.raises(ReplayError, match=pattern):
        convert(root, out)
    assert lengths(converted(root, fields="info/timestamp")) == [1]


def test_annotations_and_subtasks_are_text(build, converted, out):
    columns = {"annotation.human.goal": [1, 0], "subtask_index": [-1, 0]}
    features = dict.fromkeys(columns, NUMBER)
    columns["annotation.quality"] = [0.5, 1.0]
    roots = [build([times(2)], columns=columns, features=features, name=n) for n in ("a", "b")]
    for root, verb in zip(roots, ("open", "close"), strict=True):
        save(root / "meta/tasks.parquet", {"task_index": [0, 1], "task": ["wait", verb]})
        save_texts(root / "meta/subtasks.parquet", {"subtask_index": [0], "s": ["reach"]}, "s")
    convert(roots, out)
    store = open_store(out)
    assert values(store, "info/annotation/human/goal").tolist() == ["open", "wait", "close", "wait"]
    assert values(store, "info/subtask_index").tolist() == ["", "reach"] * 2
    assert values(store, "info/annotation/quality").tolist() == [0.5, 1] * 2
    (roots[0] / "meta/tasks.parquet").unlink()
    with pytest.raises(ReplayError, match="annotation.human.goal.*annotations=numbers"):
        convert(roots[0], out, overwrite=True)
    store = converted(roots[0], options={"annotations": "numbers"})
    assert values(store, "info/annotation/human/goal").tolist() == [1, 0]


def test_language_columns_give_subtasks_and_metadata(build, converted):
    def said(content, style, **more):
        return {"role": "assistant", "content": content, "style": style} | more

    plan = [said("grasp", "subtask", timestamp=0.25), said("reach", "subtask", timestamp=0.0625)]
    plan.append(said("reach, then grasp", "plan", timestamp=0.0))
    columns = {"language_persistent": [plan] * 4 + [[]]}
    columns["language_events"] = [[], [], [said("stop", "interjection")], None, []]
    features = {key: {"dtype": "language", "shape": [1]} for key in columns}
    store = converted(build([np.arange(4) / 8, times(1)], columns=columns, features=features))
    assert values(store, "info/subtask").tolist() == ["", "reach", "grasp", "grasp", ""]
    first, second = (episode.metadata for episode in store.episodes)
    assert first["language_persistent"] == plan
    assert first["language_events"] == [said("stop", "interjection", timestamp=0.25)]
    assert second["language_persistent"] == second["language_events"] == []


def test_the_schema_of_isaac_gr00t(tmp_path, converted):
    root = tmp_path / "set"
    state = np.arange(12.0).reshape(3, 4)
    columns = {"observation.state": state.tolist(), "action": state[:, :2].tolist()}
    columns |= {"timestamp": times(3) + 0.1, "next.reward": [0.0, 0, 1], "index": range(3)}
    numbers = {"episode_index": 0, "task_index": 0, "annotation.human.validity": 3, "aim": 0}
    columns |= {key: [number] * 3 for key, number in numbers.items()}
    save(root / "data/chunk-000/episode_000000.parquet", columns)
    (video := root / f"videos/chunk-000/{CAMERA}/episode_000000.mp4").parent.mkdir(parents=True)
    (film(root, 3) / "a.mp4").rename(video)
    features = {
        key: {"dtype": np.asarray(rows).dtype.name, "shape": np.shape(rows)[1:] or [1]}
        for key, rows in columns.items()
    }
    features[CAMERA] = {"dtype": "video", "shape": [16, 16, 3]}
    modality = {
        "state": {"hand": {"start": 3, "end": 4}, "arm": {"start": 0, "end": 3}},
        "action": {"hand": {"start": 1, "end": 2}},
        "video": {"ego": {"original_key": CAMERA}},
        "annotation": {"human.validity": {}, "human.aim": {"original_key": "aim"}},
    }
    (root / "meta").mkdir()
    for name, records in {
        "info.json": [{"codebase_version": "v2.0", "fps": 10.0, "features": features}],
        "modality.json": [modality],
        "episodes.jsonl": [{"episode_index": 0, "tasks": ["lift", "valid"], "length": 3}],
        "tasks.jsonl": [{"task_index": 0, "task": "lift"}, {"task_index": 3, "task": "valid"}],
    }.items():
        (root / "meta" / name).write_text("\n".join(map(json.dumps, records)))
    store = converted(root)
    assert shown(store) == [[0, 1, 2]] and "left-out" not in codes(store)
    assert_identical(values(store, "observation/state"), state)
    assert values(store, "info/annotation/human/validity").tolist() == ["valid"] * 3
    assert values(store, "info/aim").tolist() == ["lift"] * 3
    assert list(store.fields["observation/state"].names) == ["arm.0", "arm.1", "arm.2", "hand"]
    assert not store.fields["action"].names and store.metadata == {"modality": modality}


def depth_images(build, value, name="set", **info):
    Image.fromarray(np.full((8, 8), value)).save(tiff := io.BytesIO(), "TIFF")
    feature = {"dtype": "image", "shape": [8, 8, 1], "info": {"is_depth_map": True} | info}
    columns = {CAMERA: [{"bytes": tiff.getvalue(), "path": ""}]}
    return build([times(1)], columns=columns, features={CAMERA: feature}, name=name)


def test_depth_images_keep_their_unit_unless_one_is_chosen(build, converted, out):
    millimetres = depth_images(build, np.uint16(1500), "a", depth_unit="mm")
    metres = depth_images(build, np.float32(1.5), "b", depth_unit="m")
    store = converted(metres)
    assert_identical(values(store, "observation/image"), np.full((1, 8, 8), 1.5, np.float32))
    assert "lerobot-depth-in-metres" in codes(store)
    for unit, distance in (("mm", 1500), ("m", 1.5)):
        report = convert([millimetres, metres], out, overwrite=True, options={"depth_unit": unit})
        store = open_store(out)
        assert np.unique(values(store, "observation/image")).tolist() == [distance]
        assert store.metadata == {"depth_units": {"observation/image": unit}}
        assert "lerobot-depth-in-metres" not in codes(report)
    store = converted(depth_images(build, np.uint16(7)), options={"depth_unit": "m"})
    assert values(store, "observation/image").max() == 7
    assert "lerobot-depth-unit-unknown" in codes(store)


CURVE = {"video.depth_min": 1, "video.depth_max": 8, "video.shift": 0, "video.use_log": True}


def depth_video(build, info):
    """Write two lossless frames, whose columns have levels a third of the range apart."""
    levels = np.tile(np.uint16([0, 1365, 2730, 4095]), (64, 17))
    frames = [av.VideoFrame(68, 64, "gray12le") for _ in range(2)]
    for frame, each in zip(frames, (levels, 4095 - levels), strict=True):
        np.frombuffer(frame.planes[0], np.uint16).reshape(64, -1)[:, :68] = each  # for av 14 too
    root = build([times(2)], [(0, 0.2)], features={CAMERA: {"info": {"is_depth_map": True} | info}})
    settings = {"x265-params": "lossless=1:bframes=0:log-level=none:pools=none"}
    return encode(root, frames, "libx265", "gray12le", settings)


@pytest.mark.parametrize(
    ("info", "expected"),
    [
        (CURVE, np.uint16([1000, 2000, 4000, 8000])),
        (CURVE | {"depth_unit": "m"}, np.float32([1, 2, 4, 8])),
        (CURVE | {"video.shift": 1, "video.depth_max": 15}, np.uint16([1000, 3000, 7000, 15000])),
        (
            CURVE | {"video.use_log": False, "video.depth_max": 91},
            np.float32([1, 31, 61, 91]) * 1000,
        ),
        ({"video.pix_fmt": "gray12le"}, np.uint16([10, 1999, 5116, 10000])),
    ],
)
def test_depth_video_is_read_as_distances(build, converted, info, expected):
    store = converted(depth_video(build, info))
    frames = [np.tile(row, (64, 17)) for row in (expected, expected[::-1])]
    assert_identical(values(store, "observation/image"), np.stack(frames))
    assert ("lerobot-depth-range-assumed" in codes(store)) == ("video.shift" not in info)
    assert "video-depth-reduced" not in codes(store)


@pytest.mark.parametrize(
    "marks",
    [
        {"info": {"video.is_depth_map": True}},
        {"info": {"video.is_depth_map": False}, "video_info": {"video.is_depth_map": True}},
    ],
)
def test_a_depth_video_with_no_known_curve_is_left_out(build, converted, marks):
    store = converted(film(build([times(2)], [(0, 0.2)], features={CAMERA: marks}), 2))
    assert "observation/image" not in store.fields
    assert "'observation/image'" in message(store, "left-out")


@pytest.mark.parametrize(
    ("info", "pattern"),
    [
        (CURVE, "a.mp4: .*yuv420p.*12"),
        (CURVE | {"video.shift": -1}, f"info.json: .*{CAMERA}.*-1"),
        (CURVE | {"depth_unit": "cm"}, "info.json: .*'cm'"),
    ],
)
def test_depth_that_cannot_be_right_is_refused(build, out, info, pattern):
    features = {CAMERA: {"info": {"is_depth_map": True} | info}}
    with pytest.raises(ReplayError, match=pattern):
        convert(film(build([times(2)], [(0, 0.2)], features=features), 2), out)
