"""A user's own format, and what the conversion holds every format to."""

import os
import re
import subprocess
import sys
import zipfile
from dataclasses import replace

import numpy as np
import pytest
from helpers import ROOT, lengths, python, write_npz

from replaytool import Format, ReplayError, convert, open_store, verify
from replaytool.conversion import plan
from replaytool.errors import BadReplayError, ReaderError
from replaytool.sources import FORMATS
from replaytool.sources.base import Bad, End, Note, Options, Steps, Task

PAGE = (ROOT / "docs/extending.md").read_text("utf-8")
CODE = re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1]


@pytest.fixture
def log():
    exec(CODE, namespace := {})
    return namespace["LOG"]


def write_logs(folder, numbers, rows=3):
    folder.mkdir(exist_ok=True)
    for number in numbers:
        (folder / f"{number}.log").write_text("action,reward\n" + f"{number},0.5\n" * rows)
    return folder


def install(folder, code, entries):
    with zipfile.ZipFile(wheel := folder / "my_package-1-py3-none-any.whl", "w") as files:
        files.writestr("my_package.py", code)
        for name, text in {
            "METADATA": "Metadata-Version: 2.1\nName: my_package\nVersion: 1\n",
            "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            "RECORD": "",
            "entry_points.txt": entries,
        }.items():
            files.writestr(f"my_package-1.dist-info/{name}", text)
    command = [sys.executable, "-m", "pip", "install", "--no-index", "--target", folder / "site"]
    subprocess.run([*command, wheel], check=True, capture_output=True)

    def run(*arguments):
        environment = os.environ | {"PYTHONPATH": str(folder / "site")}
        command = [sys.executable, "-m", "replaytool", *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, env=environment)
        assert done.returncode == 0, done.stderr
        return done.stdout + done.stderr

    return run


@pytest.mark.slow
def test_an_installed_format_is_detected_and_a_broken_one_is_named(tmp_path, out):
    group, entry = re.search(r'entry-points."(.*)"]\n(.*)', PAGE).groups()
    entries = f"[{group}]\n{entry}\nbroken = gone:FORMAT\n".replace('"', "")
    run = install(tmp_path, CODE, entries)
    data = write_logs(tmp_path / "data", range(3), rows=50_000)
    printed = run("convert", data, out, "--jobs", 2, "--option", "ending=terminated")
    assert "Format: log" in printed and "'broken' cannot be used" in printed
    write_logs(data, [3])
    printed = run("convert", data, out, "--append", "--option", "ending=terminated")
    assert "Wrote 1 episode" in printed and "all their episodes: 3" in printed
    assert "Equal to the replays: 4" in run("verify", out, "--against", data, "--jobs", 2)
    assert all(each.terminated for each in open_store(out).episodes)


@pytest.mark.slow
def test_a_format_in_the_running_script_works_with_several_jobs(tmp_path, out):
    data = write_logs(tmp_path / "data", range(3), rows=50_000)
    use = """
import sys, replaytool
assert replaytool.convert(*sys.argv[1:], format=LOG, jobs=2).notes[0].endswith("each: 3.")
assert replaytool.verify(*sys.argv[:0:-1], format=LOG, jobs=2).compared_episodes == 3
"""
    python(CODE + use, data, out)
    assert lengths(open_store(out)) == [50_000] * 3


@pytest.mark.parametrize(("revision", "resumed"), [(1, 2), (2, 0)])
def test_it_resumes_unless_its_revision_changed(log, tmp_path, out, monkeypatch, revision, resumed):
    monkeypatch.setattr(plan, "_GROUP_BYTES", 1)
    data = write_logs(tmp_path / "data", range(4))

    def stop(progress):
        if progress.steps == 6:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        convert(data, out, format=log, on_progress=stop)
    report = convert(data, out, format=replace(log, revision=revision))
    assert (report.resumed_episodes, report.num_episodes) == (resumed, 4)


def test_a_bare_function_in_the_list_is_a_format(log, tmp_path, converted, monkeypatch):
    monkeypatch.setitem(FORMATS, "log", log.find)
    assert lengths(converted(write_logs(tmp_path / "data", [0]))) == [3]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"endin": "x"}, "no option 'endin'. Its options are: ending"), ({"ending": 1}, "Choose one")],
)
def test_options_are_checked(log, tmp_path, out, options, message):
    with pytest.raises(ReplayError, match=message):
        convert(write_logs(tmp_path / "data", [0]), out, format=log, options=options)


def test_a_flag_that_the_format_does_not_read_is_mentioned_and_changes_nothing(tmp_path, out):
    convert(data := write_npz(tmp_path / "data", [3]), out)
    report = convert(data, out, append=True, policy="a")
    assert report.warnings == ["--policy has no effect on npz replays."]
    assert "passed over" in report.notes[0]


def test_options_of_a_later_release_are_passed_over():
    options = Options(resize=(2, 3), switches=(("a", "b"),))
    assert Options.from_json(options.to_json() | {"later": 1}) == options


@pytest.fixture
def scripted(tmp_path, out):
    """Convert a format whose task yields these events after a sound episode, or raises them."""
    (tmp_path / "a.bin").write_text("sound")

    def run(*events, **options):
        def read():
            yield from (Steps("good", {"observation": [1, 2]}), End("good"))
            for event in events:
                yield event() if callable(event) else event

        format = Format("scripted", lambda files, _: [Task("a", files, read)])
        report = convert(tmp_path / "a.bin", out, format=format, overwrite=True, **options)
        assert verify(out, tmp_path / "a.bin", format=format).ok
        assert [each.id for each in open_store(out).episodes] == ["good"]
        return report

    return run


STEP = Steps("odd", {"observation": np.array([7])})


@pytest.mark.parametrize(
    ("events", "message"),
    [
        ([STEP], "episode 'odd': has steps and no end"),
        ([STEP, End("odd", final={"observation": [1, 2]})], "not one row"),
        ([STEP, Bad("torn", ["odd"]), STEP, End("odd")], "torn"),
        ([STEP, lambda: float("word")], "cannot be parsed"),
        ([lambda: np.loadtxt(["word"])], "cannot be parsed"),
    ],
)
def test_a_bad_episode_is_reported_and_can_be_skipped(scripted, events, message):
    with pytest.raises(BadReplayError, match=message):
        scripted(*events)
    [reason] = scripted(*events, skip_bad=True).skipped
    assert message in reason and "damaged" not in reason and "Download" not in reason


def test_numpys_numbers_serve_as_amounts(scripted):
    assert "Seen: 2." in scripted(Note("Seen", np.int64(2))).notes


def test_an_episode_of_no_steps_is_mentioned_and_an_excluded_one_is_not(scripted):
    empty = Steps("empty", {"observation": np.zeros(0, int)}), End("empty")
    report = scripted(*empty, Bad("torn", ["odd"]), exclude="odd")
    assert report.warnings == ["Episodes dropped, as they have no step: 1."]


@pytest.mark.parametrize(
    "event",
    [
        lambda: {}["key"],
        lambda: 1 // 0,
        lambda: None.x,
        7,
        End(7),
        End("a", [False]),
        Bad("late", "good"),
    ],
)
def test_a_fault_of_the_format_is_not_blamed_on_the_file(scripted, event):
    with pytest.raises(ReaderError, match=r"the code that reads it failed \(\w+Error") as caught:
        scripted(event, skip_bad=True)
    assert "damaged" not in str(caught.value) and "--skip-bad" not in str(caught.value)


@pytest.mark.parametrize(
    "where", ["plain.episodes.borders_of", "plain.is_npz", "decoders.npy.NpyRows"]
)
def test_nor_is_a_fault_of_replaytool(tmp_path, out, monkeypatch, where):
    monkeypatch.setattr(f"replaytool.sources.{where}", None)
    with pytest.raises(ReaderError, match="TypeError.*may well be sound"):
        convert(write_npz(tmp_path / "data", [3]), out, skip_bad=True)
