import json
import os
import subprocess
import sys
from contextlib import suppress
from subprocess import PIPE

import av
import numpy as np
import pytest
from helpers import cli, posix_only, write_npz, write_store, write_stream
from PIL import Image

from replaytool import __version__, create_store
from replaytool.show.sheet import position


def on_a_terminal(*arguments):
    ours, theirs = os.openpty()
    command = [sys.executable, "-m", "replaytool", *map(str, arguments)]
    environment = os.environ | {"TERM": "xterm-256color", "COLUMNS": "100", "PYTHONUTF8": "1"}
    environment.pop("NO_COLOR", None)
    with (
        subprocess.Popen(command, stdout=theirs, stderr=theirs, env=environment),
        open(ours, "rb", 0) as screen,
    ):
        os.close(theirs)
        shown = b""
        with suppress(OSError):
            while data := screen.read(4096):
                shown += data
    return shown.decode()


def test_version():
    assert cli("--version").stdout == f"replaytool, version {__version__}\n"


@pytest.mark.parametrize(
    "arguments",
    [
        "convert only",
        "convert a b --jobs 0",
        "convert a b --resize 5",
        "convert a b --format xlsx",
        "convert a b --append --overwrite",
        "show -o a.txt",
        "fly",
    ],
)
def test_wrong_usage_exits_with_2(arguments):
    assert cli(*arguments.split()).exit_code == 2


@pytest.mark.slow
def test_the_demo_runs_twice_and_spares_other_files(tmp_path):
    for _ in range(2):
        assert "observation/pov (8, 50, 64, 64, 3)" in cli("demo", tmp_path / "demo").stdout
    write_npz(tmp_path / "data", [3])
    assert cli("demo", tmp_path).exit_code == 1


@posix_only("opens a pseudo-terminal")
@pytest.mark.slow
def test_a_terminal_gets_a_bar_and_colours(tmp_path, out):
    shown = on_a_terminal("convert", write_stream(tmp_path / "v3_a_1-2"), out)
    assert "━" in shown and "/s" in shown and "left" in shown
    assert "▀" in on_a_terminal("show", out)


def test_a_pipe_gets_no_bar(tmp_path, out):
    result = cli("convert", write_stream(tmp_path / "MineRLTreechop-v0" / "v3_a_1-2"), out)
    assert result.stdout.startswith("Wrote 1 episode and 20 steps")
    assert result.stderr == "Converting about 20 steps, into about 246 kB.\n"
    assert "duration 0:00:01 at 20 fps" in cli("stats", out).stdout


def test_stats(out, monkeypatch):
    monkeypatch.chdir(out.parent)
    assert "no *.zarr store here" in cli("stats").stderr
    write_store(out, [4, 4, 10])
    figures = json.loads(cli("stats", "--json", "--episodes").stdout)
    assert (figures["num_episodes"], figures["num_steps"]) == (3, 18)
    assert figures["endings"] == {"terminated": 2, "truncated": 0, "unfinished": 1}
    assert figures["lengths"] == {
        "min": 4,
        "median": 4,
        "mean": 6,
        "max": 10,
        "histogram": [2, *[0] * 14, 1],
    }
    assert figures["episodes"][1] == {
        "id": "run/1",
        "num_steps": 4,
        "total_reward": 1001.5,
        "ending": "unfinished",
    }
    reward = figures["fields"]["reward"]
    assert (reward["shape"], reward["dtype"], reward["min"], reward["max"]) == (
        [],
        "float32",
        0,
        502.25,
    )
    assert reward["disk_bytes"] == (out / "steps/reward/c.0").stat().st_size
    text = cli("stats", "--episodes").stdout
    assert "3 episodes, 18 steps" in text and "█" in text and "run/2" in text
    write_store(out.with_name("second.zarr"), [1])
    assert "several stores: out.zarr, second.zarr" in cli("stats").stderr


@pytest.mark.slow
def test_stats_survives_an_ascii_terminal_and_a_closed_pipe(out):
    write_store(out, [2] * 3000)
    command = [sys.executable, "-m", "replaytool", "stats", out, "--episodes"]
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    with subprocess.Popen(command, stdout=PIPE, stderr=PIPE, env=environment) as process:
        assert b"Length" in process.stdout.read(1000)
        process.stdout.close()
        assert not process.stderr.read()


@pytest.fixture
def flash(out):
    """Nine steps. Only step 4 has a white frame, and only step 4 earns a reward."""
    lit = np.arange(9) == 4
    with create_store(out, fps=10) as writer:
        frames = np.broadcast_to(255 * lit[:, None, None, None], (9, 15, 15, 3)).astype(np.uint8)
        writer.add_episode(
            {"observation": frames, "reward": lit * 1.0, "action": np.arange(18).reshape(9, 2)},
            id="flash",
        )
    return out


def test_show_in_a_terminal(flash):
    text = cli("show", flash).stdout
    assert "flash: 9 steps, return 1" in text and "@" * 20 in text
    assert "▁▁▁▁█▁▁▁▁" in text and "action[1]" in text
    assert (
        "▁█▁  " in cli("show", flash, "-e", "flash", "--steps", "3:6", "--fields", "reward").stdout
    )
    assert "Did you mean 'flash'" in cli("show", flash, "--episode", "flush").stderr


def test_the_contact_sheet_puts_frames_and_plots_on_one_axis(flash, tmp_path):
    assert cli("show", flash, "-o", tmp_path / "sheet.PNG").exit_code == 0
    with Image.open(tmp_path / "sheet.PNG") as image:
        sheet = np.asarray(image)
    columns = [round(position(step, range(9))) + 5 for step in range(9)]
    assert (sheet[80, columns, 0] == 255).tolist() == [step == 4 for step in range(9)]
    heights = [np.flatnonzero((sheet[:, x] == (0xC2, 0x41, 0x0C)).all(axis=1))[0] for x in columns]
    assert [height < max(heights) for height in heights] == [step == 4 for step in range(9)]


@pytest.mark.parametrize("suffix", ["mp4", "gif"])
def test_clips(flash, tmp_path, suffix):
    cli("show", flash, "-o", tmp_path / f"clip.{suffix}")
    with av.open(tmp_path / f"clip.{suffix}") as clip:
        frames = [
            (frame.to_ndarray(format="rgb24").mean() > 128, frame.time)
            for frame in clip.decode(video=0)
        ]
    assert frames == [(step == 4, pytest.approx(step / 10)) for step in range(9)]


@pytest.mark.parametrize("name", ["sheet.png", "clip.mp4"])
def test_show_without_images(out, tmp_path, name):
    with create_store(out) as writer:
        writer.add_episode(
            {"observation": [0.0, np.nan, np.inf, 2.0], "action": ["up", "down", "up", "up"]}
        )
    assert "up to down" in cli("show", out).stdout
    assert cli("show", out, "-o", tmp_path / name).exit_code == 0
    assert (tmp_path / name).stat().st_size > 1000
