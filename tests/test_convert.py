"""The behaviour of `convert` that is the same for every format."""

import errno
import io
import json
import os
import pickle
import re
import shutil
import tarfile
import tracemalloc
import zipfile
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import probes
import pytest
from helpers import (
    WINDOWS,
    bound_by_permissions,
    cli,
    codes,
    contents,
    episode,
    files_of,
    lengths,
    message,
    messages,
    python,
    values,
    write_npz,
    write_store,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from replaytool import ReplayError, convert, create_store, open_store, verify
from replaytool.conversion import estimate, pipeline, plan
from replaytool.conversion.jobs import OUTCOME
from replaytool.errors import BadReplayError
from replaytool.images import resize
from replaytool.sources.errors import explained
from replaytool.sources.scan import scan


@pytest.fixture
def data(tmp_path):
    return write_npz(tmp_path / "data", [30, 5, 12])


def ids(store):
    return [stored.id for stored in store.episodes]


@pytest.mark.slow
def test_any_number_of_workers_gives_the_same_arrays(tmp_path, small_shards, monkeypatch):
    monkeypatch.setattr(pipeline, "ROUND_BYTES", 500_000)
    data = write_npz(tmp_path / "data", [300, 7, 260, 1, 280, 90, 400, 3, 270, 255, 11])
    before = probes.children()
    with ThreadPoolExecutor(3) as threads:
        for name, options in {
            "one": {},
            "three": {"jobs": 3},
            "threads": {"executor": threads},
        }.items():
            convert(data, tmp_path / f"{name}.zarr", **options)
    assert probes.children() == before
    stores = [open_store(tmp_path / f"{name}.zarr") for name in ("one", "three", "threads")]
    assert ids(stores[0]) == [f"ep{number}" for number in range(11)]
    assert contents(stores[0]) == contents(stores[1]) == contents(stores[2])
    assert stores[0].fields == stores[1].fields == stores[2].fields
    assert verify(stores[1].path, data, jobs=2).compared_episodes == 11


def test_a_failing_worker_is_reported_and_none_is_left(tmp_path, out):
    data = write_npz(tmp_path / "data", [300] * 5)
    (data / "ep2.npz").write_bytes(b"PK")
    before = probes.children()
    with pytest.raises(BadReplayError, match="ep2.npz: .*damaged"):
        convert(data, out, jobs=2)
    assert (probes.children(), os.listdir(tmp_path)) == (before, ["data"])


def test_include_exclude_and_fields(data, converted):
    assert ids(converted(data, include=["ep0", "*2"])) == ["ep0", "ep2"]
    assert ids(converted(data, include="ep*", exclude="ep[01]")) == ["ep2"]
    store = converted(data, fields=["action", "observation/mark"])
    assert list(store.fields) == ["observation/mark", "action"]
    assert store.episodes[0].final_observation == {"observation/mark": 30}
    assert converted(data, fields="reward").episodes[0].final_observation is None


@settings(max_examples=150)
@given(
    *[st.integers(4, 70)] * 2, *[st.integers(1, 150)] * 2, st.sampled_from([(), (1,), (3,), (4,)])
)
def test_resize_is_opencvs_linear_filter(height, width, new_height, new_width, channels):
    frame = np.random.default_rng(height).integers(
        256, size=(height, width, *channels), dtype=np.uint8
    )
    for image, check in (
        (frame, assert_array_equal),
        (frame.astype(np.float32), lambda a, b: assert_allclose(a, b, atol=0.01)),
    ):
        expected = cv2.resize(image, (new_width, new_height), interpolation=cv2.INTER_LINEAR)
        check(
            resize(image[None], (0, 1), (new_height, new_width))[0].reshape(expected.shape),
            expected,
        )


def test_resize_finds_the_channels_and_the_final_observation(tmp_path, converted):
    frames = np.random.default_rng(0).integers(256, size=(3, 20, 30, 3), dtype=np.uint8)
    np.savez(
        tmp_path / "a.npz",
        **{"obs/hwc": frames, "obs/chw": frames.transpose(0, 3, 1, 2)},
        act=[1, 2],
    )
    [only] = converted(tmp_path / "a.npz", resize="10x12").episodes
    assert_array_equal(only["observation/chw"].transpose(0, 2, 3, 1), only["observation/hwc"])
    assert_array_equal(only.final_observation["observation/hwc"], cv2.resize(frames[2], (12, 10)))


def test_the_episode_that_differs_is_reported_even_if_it_comes_first(data, out):
    np.savez(data / "ep0.npz", **episode(0, 4) | {"reward": np.zeros((4, 2), np.float32)})
    with pytest.raises(BadReplayError, match=r"ep0.npz: .*'reward'.*float32 \(2,\).*float32 \(\)"):
        convert(data, out)
    result = cli("convert", data, out, "--skip-bad")
    assert ids(open_store(out)) == ["ep1", "ep2"]
    assert "ep0.npz" in result.stdout and "ep0.npz" in cli("stats", out).stdout
    assert verify(out, data).ok


@pytest.mark.parametrize(
    ("arguments", "facts"),
    [
        ("missing new.zarr", "missing: .*(no such|not exist|no file)"),
        ("empty new.zarr", "empty: .*empty"),
        ("other new.zarr", "other: .*replaytool, buffer, lerobot"),
        ("data out.zarr", "out.zarr: .*--append.*--overwrite"),
        ("data other --overwrite", "other: .*not a replaytool store"),
        ("data other/notes.txt --overwrite", "notes.txt: .*not a replaytool store"),
        ("data data --overwrite", "data: .*output.*source.*data"),
        ("data . --overwrite", "output.*source.*data"),
        ("out.zarr out.zarr --append", "out.zarr: .*output.*source.*out.zarr"),
        ("data other/notes.txt/new.zarr", "notes.txt.new.zarr: .*permissions"),
        ("data new.zarr --include nothing", "data: .*no episode.*'nothing'.*--include"),
        ("data new.zarr --fields rewrd", "Did you mean 'reward'"),
        ("out.zarr new.zarr --fields rewrd", "Did you mean 'reward'"),
        ("data new.zarr --fields reward --resize 8x8", "ep0.npz: .*image.*--resize"),
        ("data new.zarr --compress-field obs", "no field 'obs'"),
        ("data new.zarr --format minerl", "data: .*no minerl"),
        ("data out.zarr --append --fields reward", "ep0.npz: .*'ep0'.*'observation/frame'"),
        ("data out.zarr --append --compress", "'observation/frame'.*append.*zstd"),
        ("broken out.zarr --overwrite", "ep0.npz: .*damaged"),
        ("broken new.zarr --skip-bad", "broken: .*no valid.*ep0.npz"),
    ],
)
def test_a_refusal_is_one_clear_message_and_changes_nothing(
    data, out, monkeypatch, arguments, facts
):
    monkeypatch.chdir(out.parent)
    write_store(out, [3])
    for folder in ("empty", "other", "broken"):
        os.mkdir(folder)
    (out.parent / "other/notes.txt").write_text("precious")
    (out.parent / "broken/ep0.npz").write_bytes((data / "ep0.npz").read_bytes()[:-40])
    before, names = files_of(out.parent), sorted(os.listdir())
    result = cli("convert", *arguments.split())
    assert (result.exit_code, result.stdout) == (1, "")
    assert result.stderr.startswith("Error: ") and result.stderr.count("\n") == 1
    assert re.search(facts, result.stderr)
    assert (files_of(out.parent), sorted(os.listdir())) == (before, names)


@pytest.mark.parametrize(
    "suffix", ["npz", "hdf5", "demo", "parquet", "msh", "pkl", "tar", "zip", "json"]
)
@pytest.mark.parametrize(
    ("content", "facts"),
    [
        (
            b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n",
            "Git LFS",
        ),
        (b"\n<!DOCTYPE html><title>404</title>", "error page"),
        (b'<?xml version="1.0"?><Error><Code>BlobNotFound</Code></Error>', "error page"),
        (b"", "empty"),
    ],
)
def test_a_failed_download_is_called_that(tmp_path, out, suffix, content, facts):
    (tmp_path / f"replay.{suffix}").write_bytes(content)
    with pytest.raises(ReplayError, match=f"replay.{suffix}: .*{facts}"):
        convert(tmp_path / f"replay.{suffix}", out)


@pytest.mark.parametrize(
    ("arguments", "facts"),
    [
        ({"source": "x" * 300}, "name too long|longer than Windows allows"),
        ({"output": "x" * 300}, "name too long|longer than Windows allows"),
        ({"output": "a\0"}, "not a local path"),
        ({"executor": 2}, "pass jobs"),
        ({"format": 2}, "no format 2"),
    ],
)
def test_impossible_arguments_are_replay_errors(data, out, arguments, facts):
    with pytest.raises(ReplayError, match=facts):
        convert(**{"source": data, "output": out} | arguments)


def test_a_file_that_may_not_be_read_is_not_called_damaged(data, out):
    (data / "ep1.npz").chmod(0)
    code = "import sys, helpers; print(helpers.cli('convert', *sys.argv[1:]).stderr)"
    printed = python(code, data, out, prefix=bound_by_permissions())
    assert re.search("ep1.npz: .*permission", printed) and "damaged" not in printed
    assert not out.exists()


def test_running_out_of_files_is_not_blamed_on_a_replay(data):
    [file, *_] = scan(data, None, []).files
    with pytest.raises(ReplayError, match=r"\(Too many open files\)") as caught:
        explained(file, OSError(errno.EMFILE, "Too many open files"))
    assert not isinstance(caught.value, BadReplayError)


def test_system_files_and_unusual_names_change_nothing(data, tmp_path, converted):
    odd = tmp_path / "mes données [1] (copy)" / "mes données [1] (copy)"
    shutil.copytree(data, odd)
    (odd / "ep1.npz").rename(odd / "ep1.NPZ")
    (odd / "__MACOSX").mkdir()
    for name in (
        ".DS_Store",
        "._ep0.npz",
        "ep3.npz.part",
        "__MACOSX/ep0.npz",
        "README.md",
        "Thumbs.db",
    ):
        (odd / name).write_bytes(b"\0\5\x16\7")
    if not WINDOWS:
        (odd / "loop").symlink_to(odd)
        os.mkfifo(odd / "pipe")
    assert contents(converted(odd.parent)) == contents(converted(data))


STRAYS = {
    "evaluations.npz": lambda path: np.savez(path, timesteps=np.arange(3), results=np.ones(3)),
    "arguments.npy": lambda path: np.save(path, np.array({"seed": 1})),
    "config.pkl": lambda path: path.write_bytes(pickle.dumps({"seed": 1})),
    "losses.pkl": lambda path: path.write_bytes(pickle.dumps([np.float32(1), np.float32(2)])),
    "means.json": lambda path: path.write_text('{"obs": [0, 1], "actions": [0], "rewards": 1}'),
    "recording.mp4": lambda path: path.write_bytes(b"\0\0\0\x08ftyp"),
}


@pytest.mark.parametrize("name", STRAYS)
def test_other_files_that_a_training_run_saves_are_ignored(data, converted, name):
    expected = contents(converted(data))
    STRAYS[name](data / name)
    store = converted(data)
    assert contents(store) == expected
    assert any(name in note.text for note in messages(store) if note.warning) == (
        name != "means.json"
    )


@pytest.mark.parametrize(
    ("name", "facts"),
    [
        ("evaluations.npz", "evaluations.npz.*'timesteps'"),
        ("config.pkl", "config.pkl.*'seed'"),
        ("recording.mp4", "rendered.npz: .*missing"),
        ("means.json", "(?s)means.json: .*known.*replaytool inspect"),
    ],
)
def test_given_alone_such_a_file_is_explained(tmp_path, out, name, facts):
    STRAYS[name](tmp_path / name)
    with pytest.raises(ReplayError, match=facts):
        convert(tmp_path / name, out)


@pytest.mark.parametrize("kind", ["zip", "tar"])
def test_an_archive_beside_its_unpacked_copy_counts_once(data, converted, kind):
    expected = contents(converted(data))
    archive = shutil.make_archive(str(data), kind, data)
    assert contents(converted(archive)) == expected
    shutil.move(archive, data)
    assert contents(converted(data)) == expected


def test_archive_members_never_become_paths(data, tmp_path, converted):
    payload = (data / "ep1.npz").read_bytes()
    with (
        tarfile.open(tmp_path / "a.tar", "w") as tar,
        zipfile.ZipFile(tmp_path / "b.zip", "w") as packed,
    ):
        for name in ("../../up.npz", "/tmp/absolute.npz", "[red].npz"):
            packed.writestr(name, payload)
            member = tarfile.TarInfo(name)
            member.size = len(payload)
            tar.addfile(member, io.BytesIO(payload))
    for archive in ("a.tar", "b.zip"):
        assert ids(converted(tmp_path / archive)) == ["[red]", "tmp/absolute", "up"]
    assert not list(tmp_path.parent.glob("up*"))


def test_the_output_may_be_inside_the_source(data):
    for name in ("a.zarr", "b.zarr", "b.zarr"):
        assert convert(data, data / name, overwrite=True).num_episodes == 3


def test_a_dry_run_predicts_the_size_both_ways_and_writes_nothing(tmp_path, out):
    data = write_npz(tmp_path / "data", [2000, 3000])
    result = cli("convert", data, out, "--dry-run")
    assert "Would write 2 episodes and 5,000 steps" in result.stdout and "32x32" in result.stdout
    size = convert(data, out, dry_run=True).estimate
    assert os.listdir(tmp_path) == ["data"]
    for expected, compress in ((size.raw_bytes, False), (size.compressed_bytes, True)):
        convert(data, out, compress=compress, overwrite=True)
        stored = sum(map(len, files_of(out / "steps").values()))
        assert (
            abs(stored - expected) < 250_000
        )  # the padding of four last chunks, and their indexes


@pytest.mark.parametrize("declares_steps", [True, False])
def test_a_small_disk_is_refused_early(tmp_path, out, monkeypatch, declares_steps):
    source = (
        write_store(tmp_path / "a.zarr", [300] * 9).path
        if declares_steps
        else write_npz(tmp_path / "a", [300] * 9)
    )
    usage = shutil.disk_usage(tmp_path)._replace(free=10**6)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    monkeypatch.setattr(pipeline, "ROUND_BYTES", 10**6)
    reported = [0]
    with pytest.raises(ReplayError, match=r"out.zarr: .* MB .* 1 MB free"):
        convert(source, out, on_progress=lambda progress: reported.append(progress.steps))
    assert max(reported) <= 300 and os.listdir(tmp_path) == [source.name]


def test_the_spools_of_an_interrupted_run_do_not_count_against_the_disk(tmp_path, out, monkeypatch):
    source = write_store(tmp_path / "a.zarr", [1000]).path  # 1 MB, and as much again to spool it

    def stop(progress):
        if progress.steps == 1000:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        convert(source, out, on_progress=stop)
    usage = shutil.disk_usage(tmp_path)._replace(free=1_500_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    assert convert(source, out).num_steps == 1000


def test_append_reads_only_new_files(data, out, converted):
    convert(data, out)
    before, read = files_of(out), []
    assert convert(data, out, append=True).num_episodes == 0
    assert files_of(out) == before
    report = convert(write_npz(data, [8], first=3), out, append=True, on_progress=read.append)
    assert (report.num_episodes, report.already_present, read[-1].steps) == (1, 0, 8)
    assert contents(out) == contents(converted(data))
    assert verify(out, data).compared_episodes == 4


def test_append_distinguishes_copies_changes_and_other_sources(data, tmp_path, out):
    convert(data, out)
    assert convert(shutil.copytree(data, tmp_path / "copy"), out, append=True).already_present == 3
    other = write_npz(tmp_path / "other", [9])
    for _ in range(2):
        os.utime(other / "ep0.npz")
        convert(other, out, append=True)
    assert ids(open_store(out)) == ["ep0", "ep1", "ep2", "other/ep0"]
    assert verify(out, [data, other]).ok and verify(out, other).ok
    with pytest.raises(ReplayError, match="ep1.npz: .*'ep1' has changed"):
        convert(write_npz(data, [6], first=1), out, append=True)


def test_stores_merge_subset_and_recompress(tmp_path, converted):
    first = write_store(tmp_path / "a.zarr", [5, 6])
    second = write_store(tmp_path / "b.zarr", [9, 7], first=1, compress=True)
    merged = converted([first.path, second.path, first.path], compress=True)
    assert ids(merged) == ["run/0", "run/1", "b/run/1", "run/2"]
    assert contents(merged, ids=False) == contents(first, ids=False) + contents(second, ids=False)
    assert codes(merged)["prefixed-ids"] == 1
    plain = converted(merged.path, include="b/*", resize=(8, 8))
    assert (lengths(plain), values(plain, "observation/frame").shape) == ([9], (9, 8, 8))
    assert (
        "zstd" in cli("stats", merged.path).stdout and "zstd" not in cli("stats", plain.path).stdout
    )


def test_progress_rises_to_the_end(data, out, monkeypatch):
    monkeypatch.setattr(plan, "_GROUP_BYTES", 1)
    reported = []
    convert(data, out, on_progress=reported.append)
    assert reported == sorted(reported) and reported[-1] == (47, 1.0) and len(reported) > 3


def test_a_file_saved_again_with_more_episodes_keeps_its_first_once(tmp_path, out):
    rows = {"obs": np.arange(6.0), "actions": np.arange(6), "dones": np.arange(6) % 3 == 2}
    for count in (3, 6):
        np.savez(source := tmp_path / "buffer.npz", **{k: v[:count] for k, v in rows.items()})
        report = convert(source, out, append=True)
    assert (ids(open_store(out)), report.already_present) == (["buffer", "buffer/episode_1"], 1)
    assert verify(out, source).compared_episodes == 2 and verify(out, source).ok
    np.savez(source, **rows, timeouts=rows["dones"])
    with pytest.raises(ReplayError, match="'buffer/episode_0' has changed"):
        convert(source, out, append=True)


def test_many_stores_with_the_same_ids_merge_and_verify(tmp_path, converted):
    for number in [*range(9), 4]:
        with create_store(tmp_path / f"runs/{len(list(tmp_path.glob('runs/*')))}.zarr") as writer:
            writer.add_episode({"action": [number]})
    store = converted(tmp_path / "runs")
    assert values(store, "action").tolist() == list(range(9))
    assert ids(store)[:3] == ["episode_0", "runs/episode_0", "runs~2/episode_0"]


@pytest.mark.parametrize("jobs", [1, 2])
def test_a_glob_that_matches_nothing_is_a_warning(tmp_path, out, jobs):
    data = write_npz(tmp_path / "data", [300] * 3)
    report = convert(data, out, include=["ep*", "run"], exclude=["ep1", "ep1.npz"], jobs=jobs)
    assert message(report, "unmatched-glob").splitlines() == report.warnings
    first, second = report.warnings
    assert "--include 'run'" in first and "--exclude 'ep1.npz'" in second


@pytest.mark.parametrize("argument", ["include", "fields"])
def test_an_empty_choice_is_not_taken_for_everything(data, out, argument):
    with pytest.raises(ReplayError, match=f"{argument} is empty"):
        convert(data, out, **{argument: []})


def test_one_formats_archive_rules_do_not_affect_another_format(data, tmp_path, converted):
    expected = contents(converted(data), ids=False)
    (data / "config").write_text("lr=3e-4")
    shutil.make_archive(str(tmp_path / "runs/a"), "zip", data)
    (tmp_path / "runs/a.mp4").write_bytes(b"\0\0\0\x08ftyp")
    assert contents(converted(tmp_path / "runs"), ids=False) == expected


@pytest.mark.parametrize("name", ["a.parquet", "a.msh", "a.pkl", "a.hdf5", "a.demo"])
def test_a_failed_download_of_any_type_does_not_make_a_mixture(data, out, name):
    (data / name).write_text("<html>404</html>")
    with pytest.raises(ReplayError, match=f"{name}: .*error page"):
        convert(data, out)
    assert convert(data, out, skip_bad=True).num_episodes == 3


def test_every_ignored_file_is_mentioned(data, tmp_path, converted):
    with tarfile.open(data / "more.tar", "w") as tar:
        for name in ("ep0.npz", "ep0.npz", "ep1.npz"):
            tar.add(data / name, name)
        link = tarfile.TarInfo("ep7.npz")
        link.type, link.linkname = tarfile.SYMTYPE, "ep0.npz"
        tar.addfile(link)
    for name in ("ep3.npz.part", "rest.tar.xz"):
        (data / name).write_bytes(b"PK")
    write_store(data / "earlier.zarr", [2])
    store = converted(data)
    text = "\n".join(note.text for note in messages(store))
    for name in ("ep3.npz.part", "rest.tar.xz", "ep7.npz", "earlier.zarr"):
        assert name in text
    assert (codes(store)["archive-members-unpacked"], codes(store)["archive-members-replaced"]) == (
        2,
        1,
    )


def test_frame_rates_that_differ_are_mentioned(tmp_path, converted):
    stores = [write_store(tmp_path / f"{n}.zarr", [2], first=n, fps=n).path for n in (20, 60)]
    merged = converted(stores)
    assert merged.fps is None and "20, 60" in message(merged, "frame-rates-differ")


@pytest.mark.slow
def test_growing_images_takes_no_more_memory_than_shrinking_them(tmp_path, out):
    frames = np.random.default_rng(0).integers(256, size=(40, 16, 16, 3), dtype=np.uint8)
    np.savez(tmp_path / "a.npz", obs=frames)
    tracemalloc.start()
    convert(tmp_path / "a.npz", out, resize="900x1000")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 60 << 20  # of 108 MB, and four times that in sums
    assert_array_equal(
        open_store(out).episodes[0]["observation"][39], cv2.resize(frames[39], (1000, 900))
    )


def test_a_new_file_is_not_mistaken_for_a_changed_one_with_a_similar_id(data, out):
    convert(data, out)
    (data / "ep0").mkdir()
    np.savez(data / "ep0/episode_0.npz", **episode(7, 4))
    assert convert(data, out, append=True).num_episodes == 1


def test_a_store_is_read_in_pieces_however_small_its_files(tmp_path, out, monkeypatch):
    monkeypatch.setattr("replaytool.sources.formats.store._TASK_BYTES", 300_000)
    reported = []
    convert(write_store(tmp_path / "a.zarr", [300] * 4).path, out, on_progress=reported.append)
    assert {300, 600, 900} <= {progress.steps for progress in reported}


def test_equal_steps_under_other_metadata_merge_with_a_note_and_verify(tmp_path, converted):
    for name in "ab":
        with create_store(tmp_path / f"runs/{name}.zarr") as writer:
            writer.add_episode({"action": [1]}, metadata={"run": name})
    assert codes(converted(tmp_path / "runs"))["already-in-store"] == 1


def offers_skip_bad(source, out, **options):
    """Return whether a conversion, which must fail on a bad replay, suggests --skip-bad."""
    with pytest.raises(BadReplayError) as caught:
        convert(source, out, **options)
    return "--skip-bad" in str(caught.value)


def test_skip_bad_is_offered_only_if_another_file_could_be_converted(data, out):
    (data / "ep1.npz").write_bytes(b"PK")
    assert offers_skip_bad(data, out)
    assert not offers_skip_bad(data / "ep1.npz", out)
    for name in ("ep0.npz", "ep2.npz"):
        (data / name).write_bytes(b"PK")
    assert not offers_skip_bad(data, out)


def test_an_append_does_not_offer_skip_bad_if_its_only_new_file_is_bad(data, out):
    convert(data, out)
    np.savez(data / "ep3.npz", **episode(3, 4) | {"reward": np.zeros((4, 2), np.float32)})
    assert not offers_skip_bad(data, out, append=True)
    (data / "ep3.npz").write_bytes(b"PK")
    assert not offers_skip_bad(data, out, append=True)
    assert offers_skip_bad(write_npz(data, [2], first=4), out, append=True)


def test_every_note_and_warning_has_a_message_with_a_code(data, tmp_path, out, monkeypatch):
    monkeypatch.setattr(estimate, "_WORTH_ADVICE_BYTES", 1)
    monkeypatch.setattr(estimate, "_FAR_LARGER", 0)
    monkeypatch.setattr(pipeline, "ROUND_BYTES", 8)
    copy = shutil.copytree(data, tmp_path / "copy")
    advice = []
    report = convert([data, copy], out, exclude="nothing", on_advice=advice.append)
    assert advice == [message(report, "large-raw-store")]
    store = open_store(out)
    assert (codes(store)["already-in-store"], codes(store)["unfinished-episodes"]) == (3, 3)
    [entry] = store.conversions
    for result, lines in ((report, vars(report)), (store, entry)):
        found = messages(result)
        assert all(note.code for note in found)
        assert [note.text for note in found if not note.warning] == lines["notes"]
        assert [note.text for note in found if note.warning] == lines["warnings"]


def test_work_saved_with_the_three_item_notes_of_release_0_2_is_resumed(data, out, monkeypatch):
    monkeypatch.setattr(plan, "_GROUP_BYTES", 1)
    monkeypatch.setattr(pipeline, "ROUND_BYTES", 1)
    monkeypatch.setattr(pipeline, "_NEW_PER_REWRITTEN", 0)

    def stop(progress):
        if progress.steps == 35:  # the first file is checkpointed, and the second is spooled
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        convert(data, out, on_progress=stop)
    work = out.with_name(f".{out.name}.partial")
    journal = json.loads((work / "journal").read_bytes())
    journal["progress"]["tally"]["notes"] = [["From a checkpoint", 2, False]]
    (work / "journal").write_text(json.dumps(journal))
    [outcome] = work.rglob(OUTCOME)
    header, body = outcome.read_text().split("\n", 1)
    checksum, _, skipped, matched = json.loads(header)
    header = json.dumps([checksum, [["From an outcome", None, True]], skipped, matched])
    outcome.write_text(f"{header}\n{body}")
    report = convert(data, out)
    assert report.resumed_episodes == 2
    assert "From a checkpoint: 2." in report.notes and report.warnings == ["From an outcome."]
