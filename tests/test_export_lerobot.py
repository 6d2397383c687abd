"""Exports to LeRobot, read back by replaytool. `test_lerobot.py` reads them with LeRobot."""

import json
import os
import shutil
import threading

import av
import numpy as np
import pyarrow.parquet as pq
import pytest
from helpers import assert_identical, cli, codes, files_of, lengths, message, values
from numpy.testing import assert_allclose
from robot_stores import JOINTS, LENGTHS, awkward_fields, robot_steps, write_robot

from replaytool import ReplayError, add_field, create_store, export, open_store
from replaytool.errors import ArgumentError, DamagedStoreError, ExistsError, NotFoundError
from replaytool.exporters.lerobot import files
from replaytool.exporters.lerobot.link import open_link

CAMERAS = ["observation/images/top", "observation/images/wrist"]


@pytest.fixture
def robot(tmp_path):
    return write_robot(tmp_path / "robot.zarr")


def info_of(folder):
    return json.loads((folder / "meta/info.json").read_bytes())


def largest_frame_error(found, expected):
    return np.abs(found.astype(np.float64) - expected).mean(axis=(1, 2, 3)).max()


@pytest.mark.parametrize("version", ["3.0", "2.1"])
@pytest.mark.parametrize(
    ("codec", "frames", "tolerance"),
    [
        ("raw", "encode", 4),
        ("jpeg", "encode", 4),
        ("jpeg", "copy", 0),
        ("zstd", "copy", 0),
        ("video", "copy", 0),
    ],
)
def test_converting_an_export_back_gives_the_same_steps(
    tmp_path, converted, version, codec, frames, tolerance
):
    store = write_robot(tmp_path / "robot.zarr", codec=codec, fps=30000 / 1001)
    options = ["--option", f"version={version}", "--option", f"frames={frames}"]
    result = cli("export", store.path, tmp_path / "out", "--format", "lerobot", *options)
    assert result.exit_code == 0 and "4 episodes and 25 steps" in result.output
    assert "Warning" not in result.output
    back = converted(tmp_path / "out")
    assert lengths(back) == LENGTHS and back.fps == store.fps
    assert back.fields.keys() - store.fields.keys() == {"info/timestamp"}
    for name in store.fields.keys() - CAMERAS:
        assert_identical(values(back, name), values(store, name), name)
    for name in CAMERAS:
        assert largest_frame_error(values(back, name), values(store, name)) <= tolerance
    assert [e.ending for e in back.episodes] == [e.ending for e in store.episodes]
    assert back.fields["action"].names == JOINTS and back.metadata["robot_type"] == "arm"


def test_copied_frames_are_the_stored_jpeg_files(tmp_path):
    store = write_robot(tmp_path / "robot.zarr", codec="jpeg")
    export(store, tmp_path / "out", "lerobot", options={"frames": "copy"}, jobs=1)
    shard = next((store.path / "steps" / CAMERAS[0]).glob("c.*")).read_bytes()
    with av.open(str(next(tmp_path.glob("out/videos/*.top/*/*.mp4")))) as video:
        packets = [bytes(packet) for packet in video.demux() if packet.size]
    offsets = [shard.index(packet) for packet in packets]
    assert len(offsets) == 25 and offsets == sorted(set(offsets))


def test_the_default_videos_are_of_the_kind_that_browsers_play(robot, tmp_path):
    export(robot, tmp_path / "out", "lerobot", jobs=1)
    path = next(tmp_path.glob("out/videos/*.top/*/*.mp4"))
    with av.open(str(path)) as video:
        codec = video.streams.video[0].codec_context
        assert (codec.name, codec.pix_fmt) == ("h264", "yuv420p")
    assert path.read_bytes().index(b"moov") < path.read_bytes().index(b"mdat")


@pytest.mark.parametrize("version", ["3.0", "2.1"])
def test_a_subset_spread_over_many_folders_keeps_its_order(
    robot, tmp_path, converted, monkeypatch, version
):
    monkeypatch.setattr(files, "_VIDEO_PIXELS", 1)
    for module in ("files", "meta"):
        monkeypatch.setattr(f"replaytool.exporters.lerobot.{module}.FILES_PER_CHUNK", 2)
    subset = robot.select([3, 0, 2])
    repeating = robot.select([3, 0, 2, 2])
    options = {"version": version, "frames": "copy"}
    threads = threading.active_count()
    result = export(repeating, tmp_path / "out", "lerobot", options=options, jobs=3)
    assert codes(result)["export-repeats-left-out"] == 1
    assert threading.active_count() == threads
    assert len(list(tmp_path.glob("out/data/chunk-*"))) == 2
    back = converted(tmp_path / "out")
    for name in subset.fields:
        assert_identical(values(back, name), values(subset, name), name)


def test_statistics_equal_numpys(robot, tmp_path):
    export(robot, tmp_path / "out", "lerobot", options={"version": 2.1, "state": "reward,action"})
    stats = json.loads((tmp_path / "out/meta/stats.json").read_bytes())
    assert stats["action"]["min"] == robot.array("action").min(0).tolist()
    state = np.column_stack([robot.array("reward"), robot.array("action")]).astype(np.float64)
    assert_allclose(stats["observation.state"]["std"], state.std(0))
    assert_allclose(stats["observation.state"]["q99"], np.quantile(state, 0.99, 0))
    wrist = robot.array(CAMERAS[1]).mean(axis=(0, 1, 2)).reshape(3, 1, 1) / 255
    assert_allclose(stats["observation.images.wrist"]["mean"], wrist)
    lines = (tmp_path / "out/meta/episodes_stats.jsonl").read_bytes().splitlines()
    third = json.loads(lines[2])["stats"]["observation.state"]
    assert third["count"] == [12] and third["max"] == state[8:20].max(0).tolist()


def test_every_kind_of_field_is_kept_or_named_in_the_summary(tmp_path, converted):
    def extra(marks):
        return awkward_fields(marks) | {
            "info/spectrum": marks * 1j,
            "info/hash": (-marks).astype(np.uint64),
        }

    store = write_robot(tmp_path / "robot.zarr", extra=extra)
    result = export(store, tmp_path / "out", "lerobot", options={"frames": "copy"})
    assert "'info/spectrum'" in message(result, "lerobot-export-unsupported-fields")
    assert "'info/hash'" in message(result, "lerobot-export-unsupported-fields")
    assert "'observation/one'" in message(result, "lerobot-export-single-number")
    assert "'observation/depth'" in message(result, "lerobot-export-image-as-array")
    assert "'observation/planar'" in message(result, "lerobot-export-rgb")
    assert "'observation/phase'" in message(result, "lerobot-export-renamed-field")
    assert "lerobot-export-new-timestamps" in codes(result)
    back = converted(tmp_path / "out")
    for name in ("observation/depth", "observation/pose", "observation/odd", "info/count"):
        assert_identical(values(back, name), values(store, name), name)
    assert_identical(back.array("info/index"), store.array("info/index"))
    assert_identical(back.array("observation/grey")[..., 2], store.array("observation/grey"))
    assert_identical(back.array("observation/planar"), store.array(CAMERAS[0]))
    assert_identical(values(back, "info/phase"), values(store, "observation/phase"))
    table = pq.read_table(sorted(tmp_path.glob("out/data/*/*.parquet"))[0])
    assert table["info.timestamp"][1].as_py() == 1000 + 1 / 7


def test_the_parts_of_an_action_are_joined_and_a_missing_state_is_named(tmp_path):
    steps = {
        "observation/image": robot_steps(range(4))[CAMERAS[0]],
        "observation/joints": np.float32([[1, 2]] * 4),
        "observation/gripper": np.float32([3] * 4),
        "observation/language_instruction": ["lift"] * 4,
        "action/move": np.float32([[4, 5]] * 4),
        "action/close": np.array([True] * 4),
    }
    with create_store(tmp_path / "a.zarr") as writer:
        writer.add_episode(steps)
    with pytest.raises(ArgumentError, match="--option fps="):
        export(tmp_path / "a.zarr", tmp_path / "out", "lerobot")
    result = export(tmp_path / "a.zarr", tmp_path / "out", "lerobot", options={"fps": 5})
    assert "'observation/joints'" in message(result, "lerobot-export-no-state")
    assert info_of(tmp_path / "out")["features"]["action"]["names"] == ["close", "move.0", "move.1"]
    options = {"fps": 5, "state": ["observation/joints", "observation/gripper"]}
    result = export(
        tmp_path / "a.zarr", tmp_path / "out", "lerobot", options=options, overwrite=True
    )
    assert not result.warnings
    row = pq.read_table(next(tmp_path.glob("out/data/*/*.parquet"))).to_pylist()[0]
    assert (row["observation.state"], row["action"]) == ([1, 2, 3], [1, 4, 5])
    assert pq.read_table(tmp_path / "out/meta/tasks.parquet")["task"].to_pylist() == ["lift"]


def test_gr00ts_annotations_and_modalities_come_back(tmp_path, converted):
    def extra(marks):
        return {"info/annotation/human/validity": np.where(marks % 2, "valid", "pick it up")}

    modality = {"state": {"arm": {"start": 0, "end": 3}}}
    store = write_robot(tmp_path / "robot.zarr", extra=extra, metadata={"modality": modality})
    export(store, tmp_path / "out", "lerobot", options={"version": "2.1"})
    assert info_of(tmp_path / "out")["features"]["annotation.human.validity"]["dtype"] == "int64"
    back = converted(tmp_path / "out")
    for name in ("info/annotation/human/validity", "info/task"):
        assert values(back, name).tolist() == values(store, name).tolist()
    assert back.metadata["modality"] == modality


def test_a_nan_is_reported_once_and_left_out_of_the_statistics(tmp_path):
    def extra(marks):
        return {"reward": np.where(marks == 7, np.nan, 1.0)}  # the only step of its episode

    store = write_robot(tmp_path / "a.zarr", extra=extra)
    result = export(store, tmp_path / "out", "lerobot", options={"version": "2.1"})
    assert b"NaN" not in (tmp_path / "out/meta/episodes_stats.jsonl").read_bytes()
    assert "'reward'" in message(result, "lerobot-export-not-finite")
    assert json.loads((tmp_path / "out/meta/stats.json").read_bytes())["next.reward"]["max"] == [1]


def test_a_camera_name_cannot_leave_the_folder(tmp_path):
    def extra(marks):
        return {"observation/..\\..\\x:{0}": robot_steps(marks)[CAMERAS[1]]}

    export(write_robot(tmp_path / "robot.zarr", extra=extra), tmp_path / "out", "lerobot")
    assert "observation..._.._x__0_" in os.listdir(tmp_path / "out/videos")


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"verison": "2.1"}, "Did you mean 'version'"),
        ({"version": "2"}, "3.0, 2.1"),
        ({"data": "link", "version": "2.1"}, "version=2.1"),
        ({"data": "link", "frames": "copy"}, "frames"),
        ({"frames": "copy", "crf": 20}, "crf"),
        ({"crf": "high"}, "'high'"),
        ({"fps": "nan"}, "'nan'"),
        ({"task": "a\udce9"}, "not valid Unicode"),
        ({"state": "observation"}, "'observation/images/top'"),
        ({"state": "observation/stat"}, "Did you mean 'observation/state'"),
        ({"task_field": "action"}, "'info/task'"),
    ],
)
def test_a_bad_option_is_refused_and_nothing_is_written(robot, tmp_path, options, named):
    with pytest.raises(ReplayError, match=named):
        export(robot, tmp_path / "new/out", "lerobot", options=options)
    assert os.listdir(tmp_path) == ["robot.zarr"]


def test_only_the_files_of_an_earlier_export_are_overwritten(robot, tmp_path):
    out = tmp_path / "out"
    out.mkdir()
    export(robot, out, "lerobot")
    with pytest.raises(ExistsError, match="--overwrite"):
        export(robot, out, "lerobot")
    shutil.copytree(out, tmp_path / "theirs", ignore=shutil.ignore_patterns(".*"))
    with pytest.raises(ExistsError, match="not written by"):
        export(robot, tmp_path / "theirs", "lerobot", overwrite=True)
    export(robot.select([0]), out, "lerobot", overwrite=True)
    assert info_of(out)["total_episodes"] == 1
    (out / "data/notes.txt").write_text("mine")
    with pytest.raises(ExistsError, match="notes.txt"):
        export(robot, out, "lerobot", overwrite=True)
    assert sorted(os.listdir(tmp_path)) == ["out", "robot.zarr", "theirs"]


@pytest.mark.parametrize("format", ["lerobot", "minari"])
def test_an_interrupted_or_failed_export_leaves_the_old_one(tmp_path, format):
    store = write_robot(tmp_path / "robot.zarr", codec="jpeg")
    export(store.select([0]), tmp_path / "out", format)
    before = files_of(tmp_path / "out")
    threads = threading.active_count()

    def interrupt(fraction):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        export(store, tmp_path / "out", format, overwrite=True, on_progress=interrupt)
    shard = next((store.path / "steps" / CAMERAS[0]).glob("c.*"))
    with open(shard, "r+b") as file:
        file.seek(9000)
        file.write(b"damage")
    with pytest.raises(DamagedStoreError, match="checksum"):
        export(store.path, tmp_path / "out", format, overwrite=True)
    assert threading.active_count() == threads
    assert files_of(tmp_path / "out") == before
    assert sorted(os.listdir(tmp_path)) == ["out", "robot.zarr"]


def test_a_link_finds_its_store_until_the_store_changes(tmp_path):
    path = write_robot(tmp_path / "lab/robot.zarr").path
    export(path, tmp_path / "lab/link", "lerobot", options={"data": "link"}, include="*[23]")
    assert sorted(os.listdir(tmp_path / "lab/link")) == [".replaytool-export", "meta"]
    shutil.copytree(tmp_path / "lab/link", tmp_path / "elsewhere")
    assert lengths(open_link(tmp_path / "elsewhere").store) == LENGTHS[2:]
    (tmp_path / "lab").rename(tmp_path / "moved")
    assert lengths(open_link(tmp_path / "moved/link").store) == LENGTHS[2:]
    with pytest.raises(NotFoundError, match="robot.zarr"):
        open_link(tmp_path / "elsewhere")
    add_field(tmp_path / "moved/robot.zarr", "info/x", lambda episode: episode["reward"])
    with pytest.raises(DamagedStoreError, match="has changed"):
        open_link(tmp_path / "moved/link")


def test_converting_a_link_names_its_store(robot, tmp_path):
    export(robot, tmp_path / "link", "lerobot", options={"data": "link"})
    result = cli("convert", tmp_path / "link", tmp_path / "back.zarr")
    assert result.exit_code and "robot.zarr" in result.output


def test_a_real_dataset_gets_its_own_features_back(corpus, tmp_path, converted):
    source = corpus / "datasets/samples/lerobot/v21_g1_partial"
    store = converted(source, include="*_29", codec="jpeg", resize="48x64", fields=FIELDS)
    result = export(store, tmp_path / "out", "lerobot")
    assert "lerobot-export-renamed-field" not in codes(result)
    original = info_of(source)["features"]
    for key, feature in info_of(tmp_path / "out")["features"].items():
        assert feature["dtype"] == original[key]["dtype"]
    assert open_store(store.path).fps == info_of(tmp_path / "out")["fps"]


FIELDS = ["observation/images/cam_high", "observation/state", "action", "info"]
