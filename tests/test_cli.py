"""The command line: its output, its exit statuses, and the `stats`, `show` and `demo` commands."""

import json
import os
import re
import subprocess
import sys
from contextlib import suppress
from subprocess import PIPE

import av
import numpy as np
import pytest
from helpers import cli, posix_only, write_npz, write_store, write_stream
from PIL import Image

from replaytool import Format, __version__, create_store
from replaytool.demo_data import write_replays
from replaytool.layout import history
from replaytool.show.sheet import position
from replaytool.sources import FORMATS
from replaytool.sources.base import End, Note, Steps, Task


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
        "convert a b --resize top=5",
        "convert a b --crop 0:8",
        "convert a b --every 0",
        "convert a b --format xlsx",
        "convert a b --append --overwrite",
        "show -o a.txt",
        "fly",
    ],
)
def test_wrong_usage_exits_with_2(arguments):
    assert cli(*arguments.split()).exit_code == 2


@pytest.mark.slow
def test_the_demo_runs_twice_and_does_not_overwrite_other_files(tmp_path):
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
    assert re.fullmatch(r"Converting about 20 steps.* 246 kB\.\n", result.stderr)
    assert "duration 0:00:01 at 20 fps" in cli("stats", out).stdout


def test_converting_the_demo_data_prints_only_a_few_lines(tmp_path, out):
    (tmp_path / "data").mkdir()
    write_replays(tmp_path / "data")
    result = cli("convert", tmp_path / "data", out, "--jobs", 1)
    assert result.exit_code == 0
    assert len(result.output.splitlines()) <= 5, result.output


@pytest.fixture
def noisy(tmp_path, monkeypatch):
    """Return a function that makes a source whose format yields the given notes."""

    def make(*notes):
        def read():
            yield from (Steps("a", {"action": [1]}), End("a", terminated=True), *notes)

        format = Format("noisy", lambda files, _: [Task("a", files, read)])
        monkeypatch.setitem(FORMATS, "noisy", format)
        (tmp_path / "a.bin").write_text("steps")
        return tmp_path / "a.bin"

    return make


def test_details_are_left_to_inspect_and_stats(noisy, out):
    source = noisy(Note("Plain", code="plain"), Note("Minor", code="minor", detail=True))
    printed = cli("convert", source, out).output
    assert "Plain." in printed and "Minor" not in printed and "replaytool stats" not in printed
    assert "Minor." in cli("stats", out).stdout and "Minor." in cli("inspect", source).stdout


@pytest.mark.parametrize("texts", [["long " * 4000 + "end"], [f"Note {n}" for n in range(30)]])
def test_convert_limits_its_notes_but_not_its_warnings(noisy, out, texts):
    warnings = [Note(f"Look at {n}", warning=True, code="look", detail=True) for n in range(30)]
    source = noisy(*(Note(text, code="plain") for text in texts), *warnings)
    dry_run = cli("convert", source, out, "--dry-run").stdout
    assert texts[-1] in dry_run and "replaytool stats" not in dry_run
    result = cli("convert", source, out)
    lines = result.stdout.splitlines()
    assert len(lines) <= 11 and max(map(len, lines)) < 500 and texts[-1] not in result.stdout
    assert "replaytool stats" in lines[-1]
    assert result.stderr.count("Warning: Look at") == 30
    assert texts[-1] in cli("stats", out).stdout


def test_json_output_has_the_codes(tmp_path, out):
    np.savez(source := tmp_path / "a.npz", obs=np.arange(4.0), act=np.arange(3))
    inspected = json.loads(cli("inspect", source, "--json").stdout)["messages"]
    [meanings] = [note["text"] for note in inspected if note["code"] == "key-meanings"]
    assert meanings not in cli("inspect", source).stdout  # its table says the same
    printed = cli("convert", source, out).output
    [entry] = json.loads(cli("stats", out, "--json").stdout)["conversions"]
    [unfinished] = [note for note in entry["messages"] if note["code"] == "unfinished-episodes"]
    assert (unfinished["count"], unfinished["detail"]) == (1, True)
    assert unfinished["text"] not in printed and unfinished["text"] in cli("stats", out).stdout


def test_stats_shows_a_history_that_has_no_messages(tmp_path, out, monkeypatch):
    log_entry = history.log_entry

    def old_log_entry(*arguments):
        return {key: value for key, value in log_entry(*arguments).items() if key != "messages"}

    monkeypatch.setattr(history, "log_entry", old_log_entry)
    cli("convert", write_npz(tmp_path / "data", [3]), out)
    [entry] = json.loads(cli("stats", out, "--json").stdout)["conversions"]
    assert "messages" not in entry and entry["notes"][-1] in cli("stats", out).stdout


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
