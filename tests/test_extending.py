"""Formats that users write themselves, and the rules that a conversion enforces on any format."""

import re
import subprocess
import sys
import zipfile
from dataclasses import replace

import numpy as np
import pytest
from helpers import ROOT, codes, lengths, message, python, with_python_path, write_npz

from replaytool import Format, ReplayError, convert, open_store, verify
from replaytool.conversion import plan
from replaytool.errors import ArgumentError, BadReplayError, ReaderError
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
        environment = with_python_path(str(folder / "site"))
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
    assert "Format: log" in printed and re.search("Warning: .*'broken'", printed)
    write_logs(data, [3])
    printed = run("convert", data, out, "--append", "--option", "ending=terminated")
    assert "Wrote 1 episode" in printed
    assert codes(open_store(out))["unchanged-files"] == 3
    assert "Compared 4 episodes" in run("verify", out, "--against", data, "--jobs", 2)
    assert all(each.terminated for each in open_store(out).episodes)


@pytest.mark.slow
def test_a_format_in_the_running_script_works_with_several_jobs(tmp_path, out):
    data = write_logs(tmp_path / "data", range(3), rows=50_000)
    use = """
import sys, replaytool
assert replaytool.convert(*sys.argv[1:], format=LOG, jobs=2).messages[0].code == "log-one-episode"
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
    ("options", "facts"),
    [
        ({"endin": "x"}, "no option 'endin'.*: ending"),
        ({"ending": 1}, "ending.*'1'.*unknown, terminated"),
    ],
)
def test_options_are_checked(log, tmp_path, out, options, facts):
    with pytest.raises(ArgumentError, match=facts):
        convert(write_logs(tmp_path / "data", [0]), out, format=log, options=options)


def test_a_flag_that_the_format_does_not_read_is_mentioned_and_changes_nothing(tmp_path, out):
    convert(data := write_npz(tmp_path / "data", [3]), out)
    report = convert(data, out, append=True, policy="a")
    assert report.warnings == [message(report, "ignored-flag")] and "--policy" in report.warnings[0]
    assert codes(report)["unchanged-files"] == 1


def test_options_of_a_later_release_are_ignored():
    options = Options(resize=(2, 3), switches=(("a", "b"),))
    assert Options.from_json(options.to_json() | {"later": 1}) == options


@pytest.fixture
def scripted(tmp_path, out):
    """Convert a format whose task yields these events after a valid episode, or raises them."""
    (tmp_path / "a.bin").write_text("valid")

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
    ("events", "facts"),
    [
        ([STEP], "episode 'odd': .*no End"),
        (
            [STEP, End("odd", final={"observation": [1, 2]})],
            "episode 'odd': .*final observation.*row",
        ),
        ([STEP, Bad("torn", ["odd"]), STEP, End("odd")], "torn"),
        ([STEP, lambda: float("word")], "a.bin: .*'word'"),
        ([lambda: np.loadtxt(["word"])], "a.bin: .*'word'"),
    ],
)
def test_a_bad_episode_is_reported_and_can_be_skipped(scripted, events, facts):
    with pytest.raises(BadReplayError, match=facts):
        scripted(*events)
    [reason] = scripted(*events, skip_bad=True).skipped
    assert re.search(facts, reason) and "damaged" not in reason and "Download" not in reason


VALID = [Steps("good", {"observation": [1, 2]}), End("good")]
UNSTORABLE = {"observation": np.zeros((1, 0))}


@pytest.mark.parametrize(
    ("events", "helps"),
    [
        ([STEP, Bad("torn", ["odd"])], False),
        ([Bad("torn", ["odd"]), Bad("torn", ["other"])], False),
        ([Steps("a", UNSTORABLE), End("a"), Steps("b", UNSTORABLE), End("b")], False),
        ([*VALID, STEP, Bad("torn", ["odd"])], True),
        ([STEP, Bad("torn", ["odd"]), *VALID], True),
        ([Steps("a", UNSTORABLE), End("a"), *VALID], True),
        ([*VALID, Steps("odd", {"action": [1]}), End("odd")], True),
    ],
)
def test_skip_bad_is_offered_for_one_file_only_if_it_has_a_valid_episode(
    tmp_path, out, events, helps
):
    (source := tmp_path / "a.bin").write_text("steps")
    format = Format("scripted", lambda files, _: [Task("a", files, lambda: iter(events))])
    with pytest.raises(BadReplayError) as caught:
        convert(source, out, format=format)
    assert ("--skip-bad" in str(caught.value)) == helps
    if helps:
        assert convert(source, out, format=format, skip_bad=True).num_episodes == 1
    else:
        with pytest.raises(ReplayError, match="no valid episode"):
            convert(source, out, format=format, skip_bad=True)


def test_a_notes_amount_may_be_a_numpy_integer(scripted):
    assert "Seen: 2." in scripted(Note("Seen", np.int64(2))).notes


def test_an_episode_of_no_steps_is_mentioned_and_an_excluded_one_is_not(scripted):
    empty = Steps("empty", {"observation": np.zeros(0, int)}), End("empty")
    report = scripted(*empty, Bad("torn", ["odd"]), exclude="odd")
    assert report.warnings == [message(report, "empty-episodes")]
    assert codes(report)["empty-episodes"] == 1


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
    with pytest.raises(ReaderError, match=r"a.bin: .*\w+Error") as caught:
        scripted(event, skip_bad=True)
    assert "damaged" not in str(caught.value) and "--skip-bad" not in str(caught.value)


@pytest.mark.parametrize(
    "where", ["recipe.apply.find_boundaries", "formats.general.is_npz", "decoders.npy.NpyRows"]
)
def test_a_fault_of_replaytool_is_not_blamed_on_the_file(tmp_path, out, monkeypatch, where):
    monkeypatch.setattr(f"replaytool.sources.{where}", None)
    with pytest.raises(ReaderError, match="TypeError"):
        convert(write_npz(tmp_path / "data", [3]), out, skip_bad=True)
