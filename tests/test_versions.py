"""Results that must not depend on the version of Python, NumPy or another library.

CI runs these at both ends of the supported range, and on Windows with NumPy 1.
"""

import copy
import pickle
import pickletools
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorstore
from helpers import ROOT, assert_identical, cli, values, write_npz
from released import buffers, training

from replaytool import (
    Format,
    Goal,
    ReplayBuffer,
    convert,
    create_store,
    normalize,
    open_store,
    verify,
    versions,
)
from replaytool.errors import ArgumentError, BadReplayError, MissingExtraError, ReaderError, require
from replaytool.sources.base import Steps, Task
from replaytool.sources.errors import expecting


def store_of(path, **steps):
    with create_store(path) as writer:
        writer.add_episode(steps, terminated=True)
    return open_store(path)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, np.int8, np.uint8, bool])
def test_n_step_rewards_are_added_up_in_double_precision(out, dtype):
    rewards = (np.random.default_rng(0).random(60) * 100).astype(dtype)
    store = store_of(out, observation=np.zeros(61), reward=rewards)
    expected = []
    for step in range(60):
        total = 0.0
        for ahead, reward in enumerate(rewards[step : step + 3].tolist()):
            total += 0.97**ahead * reward
        expected.append(total)
    found = store.transitions(n_step=3, gamma=0.97).take(range(60))["reward"]
    assert_identical(found, np.array(expected, np.float64 if dtype is np.float64 else np.float32))


def test_long_sums_are_rounded_as_by_the_newest_numpy(out):
    """The figures are those of release 0.2.0 on NumPy 2.4."""
    rewards = np.random.default_rng(0).random(100_003) * 1000 - 500
    store = store_of(out, reward=rewards)
    statistics = store.statistics()["reward"]
    found = [store.episodes[0].total_reward, float(statistics["mean"]), float(statistics["std"])]
    assert found == [-42697.435863482555, -0.4269615497883319, 288.44427888400406]


def test_statistics_of_large_channels_first_images_are_rounded_as_by_the_newest_numpy(out):
    frames = np.random.default_rng(0).random((2, 3, 320, 320))
    found = store_of(out, observation=frames).statistics()["observation"]
    assert [found["mean"].tolist(), found["std"].tolist()] == [
        [0.5005874836622421, 0.5001119856386682, 0.4995925522731818],
        [0.28901858998348434, 0.2883516247475785, 0.28880642148527075],
    ]


def test_a_goal_is_drawn_by_the_text_of_its_name(out):
    steps = store_of(out, observation=np.zeros(100), reward=np.zeros(99)).transitions()
    [plain], [other] = (steps.batches(99, goals={name: Goal()}) for name in ("g", np.str_("g")))
    assert_identical(other["steps_to/g"], plain["steps_to/g"])


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_normalize_is_as_precise_for_a_scalar_field_and_a_single_sample(dtype):
    statistics = {"reward": {"mean": np.array(1000.123), "std": np.array(0.3)}}
    rewards = np.array([1000.5, 999.0], dtype)
    exact = np.float64 if dtype is np.float64 else np.float32
    expected = (rewards.astype(exact) - np.full(2, 1000.123, exact)) / np.full(2, 0.3, exact)
    expected = expected.astype(np.float32)
    assert_identical(normalize({"reward": rewards}, statistics)["reward"], expected)
    assert_identical(normalize({"reward": rewards[0, ...]}, statistics)["reward"], expected[0])


def test_a_range_has_no_negative_zero(out):
    field = store_of(out, reward=np.array([-0.0, -0.0])).summary()["fields"]["reward"]
    assert [repr(field["min"]), repr(field["max"])] == ["0.0", "0.0"]


def test_python_ints_are_kept_as_int64(out, tmp_path):
    store = store_of(out, action=[1, 2], **{"info/small": [np.int32(1), np.int32(2)]})
    assert [field.dtype for field in store.fields.values()] == [np.int64, np.int32]
    with ReplayBuffer(tmp_path / "buffer") as buffer:
        buffer.add([1, 2], 3, 0.5, [2, 3])
        batch = buffer.sample(1)
    assert {batch[key].dtype for key in ("observation", "action", "row_index")} == {np.dtype("i8")}


@pytest.mark.parametrize("ragged", [[[1], [1, 2]], [1, [2]], [np.zeros(2), np.zeros(3)]])
def test_lists_of_unequal_lengths_are_refused_without_a_warning(out, ragged):
    with pytest.raises(ArgumentError, match="'action'.* array"):
        store_of(out, action=ragged)


def assert_loads_anywhere(value):
    """NumPy's private modules, its generators and pathlib's classes differ by version."""
    for _, argument, _ in pickletools.genops(pickle.dumps(value, 2)):
        if isinstance(argument, str):
            assert not argument.startswith(("numpy.", "pathlib")), (value, argument)


def test_pickles_name_nothing_that_differs_by_version(tmp_path):
    training.write_stores(tmp_path)
    made = training.objects(tmp_path)
    subset = made["jpeg store"].select(slice(np.int64(1), np.int64(4)))
    by_array = subset.sequences(np.int64(2), fields=np.array(["action"])).batches(np.int64(2))
    zero, name, flag, pattern = np.array(["zero", "action", "info/life_lost", "episode_*"])
    made["text"] = subset.select(pattern).sequences(2, offsets={name: [0]}, fill=zero)
    made["more text"] = subset.transitions(fill=zero, terminal=flag).batches(
        2, goals={zero: Goal()}
    )
    buffer = buffers.fill_buffer(tmp_path / "buffer", 0.6)
    for value in [*made.values(), *training.results().values(), by_array, buffer]:
        assert_loads_anywhere(value)
        assert type(copy.copy(value)) is type(copy.deepcopy(value)) is type(value)
    assert copy.copy(training.results()["report"]).output == Path("out.zarr")


@pytest.mark.slow
def test_the_sb3_drop_in_pickles_its_spaces_without_numpys_objects(tmp_path):
    pytest.importorskip("stable_baselines3")
    buffer = buffers.fill_sb3(tmp_path / "buffer")
    buffer.action_space.seed(0)
    assert_loads_anywhere(buffer)
    loaded = pickle.loads(pickle.dumps(buffer))
    assert loaded.observation_space == buffer.observation_space
    assert loaded.action_space.sample() in buffer.action_space


def test_verify_says_which_reader_it_used_and_either_finds_a_difference(tmp_path, out):
    import zarr

    is_old = zarr.__version__.startswith("2.")
    convert(source := write_npz(tmp_path / "data", [5, 3]), out)
    assert verify(out).reader is None
    assert verify(out, source).reader == ("replaytool" if is_old else "zarr-python")
    assert ("own reader" in cli("verify", out, "--against", source).stdout) == is_old
    steps = dict(np.load(source / "ep1.npz"))
    steps["reward"][1] += 1
    np.savez(source / "ep1.npz", **steps)
    [finding] = verify(out, source).damage
    assert (finding.field_name, finding.episodes) == ("reward", ["ep1"])


def unknown_keyword_of_a_decoder():
    import av

    av.VideoFrame(16, 16).reformat(no_such_keyword=1)


def unknown_keyword_of_a_parser():
    import json

    json.loads("1", no_such_keyword=1)


def absent_attribute_of_a_frame():
    import av

    return av.VideoFrame(16, 16).no_such_attribute


@pytest.mark.parametrize(
    "failure",
    [
        unknown_keyword_of_a_decoder,
        unknown_keyword_of_a_parser,
        absent_attribute_of_a_frame,
        lambda: np.no_such_function,
        lambda: np.zeros(1).reshape(1, no_such_keyword=1),
        lambda: __import__("no_such_module"),
    ],
)
@pytest.mark.parametrize("is_walking_data", [False, True])
def test_a_librarys_version_is_not_blamed_on_a_replay(tmp_path, out, failure, is_walking_data):
    def read():
        yield Steps("a", {"action": np.zeros(1)})
        if is_walking_data:
            with expecting("a replay"):
                failure()
        failure()

    format = Format("own", lambda files, options: [Task("a", files, read)])
    with pytest.raises(ReaderError, match="version of .*library"):
        convert(write_npz(tmp_path / "data", [3]), out, format=format, skip_bad=True)
    assert not out.exists()


@pytest.mark.parametrize("error", ["ImportError", "ValueError"])
def test_a_library_that_cannot_be_imported_is_not_called_absent(tmp_path, monkeypatch, error):
    (tmp_path / "unfit.py").write_text(f"raise {error}('needs another NumPy')")
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    with pytest.raises(MissingExtraError, match="is installed but cannot .*needs another NumPy"):
        require("unfit", "tables")


@pytest.mark.parametrize("name", ["latest_format.hdf5", "string_view.arrow", "float16.parquet"])
def test_a_file_from_a_newer_library_is_read_or_refused_but_never_skipped(tmp_path, name):
    """h5py 3.16 and pyarrow 27 wrote these, with features that the lowest versions lack."""
    try:
        report = convert(ROOT / "tests/newer_files" / name, tmp_path / "a.zarr", skip_bad=True)
    except MissingExtraError as error:
        assert name in str(error) and ("h5py" in error.remedy or "pyarrow" in error.remedy)
    else:
        assert (report.num_steps, report.skipped) == (4, [])


def write_zarr_3(folder, codecs):
    """Write a dataset with TensorStore, which writes format 3 beside any zarr-python."""
    for name, rows in {"data/action": np.arange(6.0), "meta/episode_ends": np.int64([6])}.items():
        spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": f"{folder}/{name}/"}}
        spec["metadata"] = {"codecs": [{"name": codec} for codec in ("bytes", *codecs)]}
        array = tensorstore.open(spec, create=True, dtype=rows.dtype, shape=rows.shape).result()
        array.write(rows).result()
    (folder / "zarr.json").write_text('{"zarr_format": 3, "node_type": "group"}')
    return folder / "data/action/c/0"


def test_zarr_checksums_are_checked_with_any_numcodecs(tmp_path, converted, out):
    chunk = write_zarr_3(source := tmp_path / "a.zarr", ["crc32c"])
    assert values(converted(source), "action").tolist() == [0, 1, 2, 3, 4, 5]
    chunk.write_bytes(b"\1" + chunk.read_bytes()[1:])
    with pytest.raises(BadReplayError, match="checksum"):
        convert(source, out)


def test_a_zstd_stream_of_unknown_size_is_read_or_blamed_on_numcodecs(tmp_path, converted, out):
    chunk = write_zarr_3(source := tmp_path / "a.zarr", ["zstd"])
    # A frame header with no size, then one last block of 48 uncompressed bytes.
    header = b"\x28\xb5\x2f\xfd\x00\x00" + (48 << 3 | 1).to_bytes(3, "little")
    chunk.write_bytes(header + np.arange(6.0).tobytes())
    if versions.decodes_zstd_of_unknown_size():
        assert values(converted(source), "action").tolist() == [0, 1, 2, 3, 4, 5]
    else:
        with pytest.raises(ReaderError, match="numcodecs.*0.16.2"):
            convert(source, out, skip_bad=True)
