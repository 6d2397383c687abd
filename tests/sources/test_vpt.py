"""Converting VPT and BASALT 2022 recordings."""

import json
import shutil

import cv2
import numpy as np
import pytest
from helpers import cli, codes, contents, lengths, values
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from replaytool import convert
from replaytool.errors import BadReplayError
from replaytool.show.clip import write_clip

IDLE = {
    "mouse": {"dx": 0.0, "dy": 0.0, "x": 0, "y": 0, "buttons": [], "newButtons": []},
    "keyboard": {"keys": []},
    "isGuiOpen": False,
}


def write_pair(stem, lines, frames=None, fps=20, size=(36, 64)):
    stem.parent.mkdir(exist_ok=True)
    stem.with_suffix(".jsonl").write_text("\n".join(map(json.dumps, lines)))
    texture = np.random.default_rng(0).integers(40, size=(*size, 3), dtype=np.uint8)
    count = len(lines) + 1 if frames is None else frames
    write_clip(
        stem.with_suffix(".mp4"), (texture + np.uint8(20 * n % 200) for n in range(count)), fps
    )
    return stem.parent


@pytest.mark.slow
def test_real_inputs_agree_with_vpts_own_code(corpus, tmp_path, converted):
    folder = corpus / "minerl/samples/basalt2022-jsonl"
    for name, truth in json.loads((folder / "ground_truth.json").read_bytes()).items():
        source = write_pair(tmp_path / name[:5] / name, [], truth["lines"] + 1, size=(16, 16))
        shutil.copyfile(folder / name, source / name)
        store = converted(source)
        assert lengths(store) == [truth["lines"]] and "reward" not in store.fields
        assert {key: values(store, f"action/{key}").sum() for key in truth["button_sums"]} == truth[
            "button_sums"
        ]
        assert values(store, "info/is_null").sum() == truth["null_lines"]
        assert values(store, "info/gui_open").sum() == truth["gui_lines"]
        # VPT's loader truncates the camera to integer degrees, losing two movements in five.
        camera = values(store, "action/camera")
        assert_allclose(camera.sum(0, dtype=float), truth["camera_sum_float"], atol=1e-3)
        assert camera.any(axis=1).sum() == truth["lines_with_mouse_motion"]


@pytest.mark.parametrize("extra_frames", [0, 1])
def test_frames_align_at_the_start_and_resize_as_in_vpts_loader(tmp_path, converted, extra_frames):
    source = write_pair(tmp_path / "data/a", [IDLE] * 4, 4 + extra_frames, size=(360, 640))
    [episode] = converted(source, resize="128x128").episodes
    capture = cv2.VideoCapture(str(source / "a.mp4"))
    frames = [
        cv2.resize(cv2.cvtColor(capture.read()[1], cv2.COLOR_BGR2RGB), (128, 128))
        for _ in range(4 + extra_frames)
    ]
    assert_array_equal(episode["observation/pov"], frames[:4])
    assert_array_equal(list((episode.final_observation or {}).values()), frames[4:])
    assert not episode.terminated


def test_the_size_is_printed_before_starting(tmp_path, out):
    result = cli("convert", write_pair(tmp_path / "data/a", [IDLE] * 10, size=(360, 640)), out)
    first_line = result.stderr.splitlines()[0]
    assert "10 steps" in first_line and "6.91 MB" in first_line


def test_idle_steps_and_menus_without_a_cursor_are_counted(tmp_path, converted):
    store = converted(write_pair(tmp_path / "data/a", [IDLE, IDLE | {"isGuiOpen": True}]))
    assert codes(store)["vpt-null-steps"] == 2
    assert codes(store)["vpt-missing-cursor"] == 1


def test_the_cursor_is_drawn_in_menus(tmp_path, converted):
    Image.new("RGBA", (20, 20), (255, 0, 0, 255)).save(tmp_path / "cursor.png")
    menus = [IDLE | {"isGuiOpen": True, "mouse": {"x": x, "y": 200}} for x in (400, -100, 1270)]
    [episode] = converted(
        write_pair(tmp_path / "data/a", [IDLE, *menus]), cursor=tmp_path / "cursor.png"
    ).episodes
    red = (episode["observation/pov"] == (255, 0, 0)).all(axis=3)
    assert red.sum(axis=(1, 2)).tolist() == [0, 256, 11 * 16, 16] and red[1, 10:26, 20:36].all()


def test_files_as_they_are_really_saved(tmp_path, converted):
    lines = [
        IDLE,
        {"mouse": None, "keyboard": None, "isGuiOpen": False},
        IDLE | {"keyboard": {"keys": ["key.keyboard.w"], "chars": "@"}},
    ]
    source = write_pair(tmp_path / "data/a", lines)
    expected, text = contents(converted(source)), (source / "a.jsonl").read_bytes()
    (source / "a.jsonl").unlink()
    (source / "a.JSONL").write_bytes(
        b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n\r\n").replace(b"@", b"\xe9") + b"\n"
    )
    (source / "a-options.json").write_text("{}")
    (source / "a.zip").write_text("a world save")
    assert contents(converted(source)) == expected


@pytest.mark.parametrize(
    ("harm", "facts"),
    [
        (lambda b: b.with_suffix(".jsonl").unlink(), "b.mp4: .*no .jsonl"),
        (lambda b: b.with_suffix(".mp4").unlink(), "b.jsonl: .*no .mp4.*--fields action"),
        (
            lambda b: b.with_suffix(".jsonl").write_text(json.dumps(IDLE) + '\n{"mouse": {"x'),
            "b.jsonl, line 2: .*cut off",
        ),
        (lambda b: b.with_suffix(".jsonl").write_text(""), "b.jsonl: .*empty"),
        (lambda b: b.with_suffix(".mp4").write_text("<html>"), "b.mp4: .*error page"),
        (lambda b: write_pair(b, [IDLE] * 5, 4), "b.mp4: .*4 frames.*b.jsonl.*5 lines"),
        (lambda b: write_pair(b, [IDLE] * 5, fps=30), "b.mp4: .*30 frames a second.*20"),
    ],
)
def test_a_bad_pair_is_named_or_skipped(tmp_path, converted, out, harm, facts):
    for name in "ab":
        source = write_pair(tmp_path / "data" / name, [IDLE] * 3)
    harm(source / "b")
    with pytest.raises(BadReplayError, match=facts):
        convert(source, out)
    assert [each.id for each in converted(source, skip_bad=True).episodes] == ["a"]
