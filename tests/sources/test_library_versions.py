"""Inputs that old versions of Python or of a library would read differently without our care."""

import json
import pickle
import re
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import assert_identical, lengths, messages, values, write_npz, write_store
from PIL import Image

from replaytool import convert, export, inspect, open_store, versions
from replaytool.errors import ReaderError
from replaytool.sources import FORMATS
from replaytool.sources.base import End, Format, Steps, Task
from replaytool.sources.errors import MalformedError
from replaytool.sources.formats import mushroom
from replaytool.sources.formats.lerobot.frames import Span, frame_times
from replaytool.sources.formats.mlagents.messages import parser
from replaytool.sources.formats.rllib.columns import Columns
from replaytool.version_errors import tolerating
from replaytool.versions import not_equal, to_array

STEPS = [{"obs": [n, n + 1], "action": n % 2, "reward": 1} for n in range(4)]
SAMPLES = [(np.ones(2) * n, n % 2, 1.0, np.ones(2) * (n + 1), False, n == 3) for n in range(4)]
BATCH = {"type": "SampleBatch", "obs": [[0, 1], [1, 2], [2, 3]], "actions": [0, 1, 0]}
BATCH |= {"rewards": [1, 1, 1], "dones": [False, False, True]}


def write(path, data):
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return path


def assert_left_out(store, key):
    """Check that an array became no field, and that a message names it."""
    assert not any(key in name for name in store.fields)
    assert any(re.search(rf"\b{key}\b.*shape", note.text) for note in messages(store))


def call_with_an_unknown_keyword(*arguments, **keywords):
    np.zeros(1, keyword_of_a_later_version=True)


def listed_format(episode="only"):
    def read():
        yield Steps(episode, {"observation": [[1, 2], [3, 4]], "action": [0, 1]})
        yield End(episode)

    return Format("listed", lambda files, options: [Task("all", files, read)])


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("steps.csv", "obs,action\n1,0\n2,1\n3,0\n"),
        ("steps.json", json.dumps(STEPS)),
        ("steps.pkl", pickle.dumps(STEPS)),
        ("mushroom.pkl", pickle.dumps(SAMPLES)),
        ("rllib.json", json.dumps(BATCH)),
    ],
    ids=["csv", "json", "pickle", "mushroom", "rllib"],
)
def test_python_ints_become_int64(tmp_path, converted, name, data):
    assert converted(write(tmp_path / name, data)).fields["action"].dtype == np.int64


def test_a_formats_own_lists_become_int64(tmp_path, out):
    convert(write(tmp_path / "steps.txt", "x"), out, format=listed_format())
    assert_identical(values(open_store(out), "action"), np.array([0, 1], np.int64))


@pytest.mark.parametrize("dtype", [int, "int"])
def test_the_dtype_int_has_64_bits(tmp_path, out, dtype):
    source = write(tmp_path / "steps.csv", "obs,action\n1,0.0\n2,1.0\n3,0.0\n")
    convert(source, out, dtype={"action": dtype})
    assert open_store(out).fields["action"].dtype == np.int64


def test_ragged_lists_in_a_table_are_left_out(tmp_path, converted):
    rows = "".join(f'{n},0,"[[1, 2], [3]]"\n' for n in range(3))
    store = converted(write(tmp_path / "steps.csv", f"obs,action,extra\n{rows}"))
    assert_left_out(store, "extra")


def test_ragged_lists_in_json_are_left_out(tmp_path, converted):
    steps = [step | {"extra": [[1, 2], [3]] * 7} for step in STEPS]
    store = converted(write(tmp_path / "steps.json", json.dumps(steps)))
    assert_left_out(store, "extra")


def test_rllibs_tuple_of_unequal_members_is_split(tmp_path, converted):
    batch = BATCH | {"obs": [[[n, n], [n]] for n in range(3)]}
    store = converted(write(tmp_path / "rllib.json", json.dumps(batch)))
    assert_identical(values(store, "observation/1"), [[0], [1], [2]])


def test_a_list_that_contains_itself_is_no_array():
    endless = []
    endless.append(endless)
    with pytest.raises(ValueError):
        to_array(endless)


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (np.array([2**53 + 1, 5], np.int64), np.array([2**53, 5], np.uint64), [True, False]),
        (np.array([-1], np.int64), np.array([2**64 - 1], np.uint64), [True]),
        (np.array(["1", "2"]), np.array([1, 2]), [True, True]),
        (np.array([b"0", b""]), 0, [True, True]),
        (np.array(["a", "b"]), np.array(["a", "c"]), [False, True]),
        (np.array([0.0, 1.0]), 0, [False, True]),
    ],
)
def test_unlike_dtypes_are_compared_exactly_and_by_element(first, second, expected):
    assert_identical(not_equal(first, second), expected)


def test_a_break_between_large_integers_ends_an_episode(tmp_path, converted):
    observations = np.array([0, 1, 2**53 + 1, 3], np.int64)
    next_observations = np.array([1, 2**53, 3, 4], np.uint64)
    np.savez(
        tmp_path / "steps.npz", obs=observations, next_obs=next_observations, action=np.zeros(4)
    )
    assert lengths(converted(tmp_path / "steps.npz")) == [2, 2]


def test_a_jump_of_just_three_steps_is_no_reset(tmp_path, converted):
    # In float32, 0.3 is three times 0.1. In float64, that same 0.3 is a little more.
    observations = np.array(
        [0, 0.1, 0, 0.1, 0, 0.3, 0, 0.1, 0, 0.1, 0, 0.3, 0, 0.1, 0, 0.1], np.float32
    )
    done = np.isin(np.arange(len(observations)), (3, 9))
    np.savez(tmp_path / "steps.npz", obs=observations, action=np.ones(len(observations)), done=done)
    assert lengths(converted(tmp_path / "steps.npz")) == [4, 6, 6]


def test_timestamps_that_match_no_frames_are_refused():
    video = SimpleNamespace(fps=25, times=lambda start, stop: np.arange(6) / 25)
    with pytest.raises(MalformedError, match="timestamps"):
        frame_times(video, Span(None), np.array([0.02, 0.02, 0.02], np.float32), 25.0)


def test_a_table_may_hold_the_nul_character(tmp_path, converted):
    store = converted(write(tmp_path / "steps.csv", "obs,action,said\n1,0,a\0b\n2,1,c\n"))
    assert store.fields["info/said"].categories == ["a\0b", "c"]


def test_a_png_of_16_bits_stays_uint16(tmp_path, converted):
    (source := tmp_path / "source").mkdir()
    frames = np.arange(2 * 8 * 8, dtype=np.uint16).reshape(2, 8, 8) * 500
    for number, frame in enumerate(frames):
        Image.fromarray(frame).save(source / f"{number}.png")
    write(source / "steps.csv", "image,action\n0.png,0\n1.png,1\n")
    assert_identical(values(converted(source), "observation"), frames)


@pytest.mark.filterwarnings("ignore:.*PyExtensionType")
@pytest.mark.parametrize("name", ["steps.parquet", "steps.arrow"])
def test_a_pickle_in_an_arrow_schema_is_never_run(tmp_path, converted, capsys, name):
    marks = {
        "ARROW:extension:name": "arrow.py_extension_type",
        "ARROW:extension:metadata": "cbuiltins\nprint\n(Vunpickled\ntR.",
    }
    schema = pa.schema([pa.field("obs", pa.int64(), metadata=marks), ("action", pa.int64())])
    table = pa.table([[1, 2, 3], [0, 1, 0]], schema=schema)
    opener = pq.ParquetWriter if name.endswith("parquet") else pa.ipc.new_file
    with opener(str(tmp_path / name), schema) as writer:
        writer.write_table(table)
    assert_identical(values(converted(tmp_path / name), "observation"), [1, 2, 3])
    assert "unpickled" not in capsys.readouterr().out


def test_a_pyarrow_that_would_run_it_is_refused(tmp_path, out, monkeypatch):
    pq.write_table(pa.table({"obs": [1, 2], "action": [0, 1]}), tmp_path / "steps.parquet")
    monkeypatch.setattr(versions, "version_of", lambda module: (14, 0, 0))
    with pytest.raises(ImportError, match="pyarrow>=14.0.1"):
        convert(tmp_path / "steps.parquet", out, skip_bad=True)


@pytest.mark.parametrize("rest", [b"\x0c", b"\x0c\x18\x07", b"\x00\x18\x07"])
def test_a_protobuf_message_with_a_stray_end_tag_is_refused(rest):
    from google.protobuf.message import DecodeError

    assert parser("Meta")(b"\x08\x01\x18\x07").number_steps == 7
    with pytest.raises(DecodeError):
        parser("Meta")(b"\x08\x01" + rest)


def test_numpy_strings_as_arguments_do_not_show_in_notes(tmp_path, out):
    report = convert(write_npz(tmp_path / "source", [3]), out, exclude=[np.str_("other")])
    [warning] = report.warnings
    assert "--exclude" in warning and "'other'" in warning and "np.str_" not in warning


def test_pickled_results_hold_nothing_of_numpys(tmp_path, out, monkeypatch):
    source, store = write_npz(tmp_path / "source", [3, 4]), write_store(tmp_path / "a.zarr", [3])
    results = [convert(source, out, dry_run=True), inspect(source)]
    results += [convert(source, out), export(store, tmp_path / "a.demo", "mlagents")]
    monkeypatch.setitem(FORMATS, "listed", listed_format(np.str_("only")))
    results.append(inspect(write(tmp_path / "steps.txt", "x"), format="listed"))
    assert results[-1].episodes
    assert b"multiarray" not in pickle.dumps(results)


def test_only_errors_about_data_are_tolerated():
    with tolerating(TypeError):
        float(None)
    with pytest.raises(TypeError), tolerating(Exception):
        call_with_an_unknown_keyword()
    with pytest.raises(AttributeError), tolerating(Exception):
        np.function_of_a_later_version()


def test_a_version_error_does_not_hide_a_file_from_its_format(tmp_path, out, monkeypatch):
    source = write(tmp_path / "mushroom.pkl", pickle.dumps(SAMPLES))
    monkeypatch.setattr(mushroom, "to_array", call_with_an_unknown_keyword)
    for format in (None, "pickle"):
        with pytest.raises(ReaderError, match="keyword_of_a_later_version.*pip check"):
            convert(source, out, format=format, skip_bad=True)


def test_a_version_error_does_not_leave_a_column_out(tmp_path, out, monkeypatch):
    source, stacked = (
        write(tmp_path / "a.json", json.dumps(BATCH | {"x": [1, 2, 3]})),
        Columns.stacked,
    )

    def failing(self, rows, name):
        return call_with_an_unknown_keyword() if name == "x" else stacked(self, rows, name)

    monkeypatch.setattr(Columns, "stacked", failing)
    with pytest.raises(ReaderError, match="keyword_of_a_later_version.*pip check"):
        convert(source, out, skip_bad=True)


def test_a_version_error_is_not_a_bad_npy_header(tmp_path, out, monkeypatch):
    source = write_npz(tmp_path / "source", [3])
    monkeypatch.setattr(np.lib.format, "read_magic", call_with_an_unknown_keyword)
    with pytest.raises(ReaderError, match="keyword_of_a_later_version.*pip check"):
        convert(source, out, skip_bad=True)
