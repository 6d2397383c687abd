"""Merging episodes that differ only in their dtypes, and dry runs that predict a real run."""

import os
import shutil
from dataclasses import replace

import numpy as np
import pytest
from helpers import episode, files_of, lengths, message, values, write_npz, write_store
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from replaytool import ReplayError, convert, open_store, verify
from replaytool.conversion import pipeline, plan
from replaytool.conversion.schema_merge import SchemaMerger
from replaytool.errors import BadReplayError
from replaytool.schema import DTYPES, Kind


@pytest.fixture
def many_rounds(monkeypatch):
    monkeypatch.setattr(plan, "_GROUP_BYTES", 1)
    monkeypatch.setattr(pipeline, "ROUND_BYTES", 1)
    monkeypatch.setattr(pipeline, "_NEW_PER_REWRITTEN", 0)


def write_rewards(folder, *rewards, first=0):
    folder.mkdir(exist_ok=True)
    for number, earned in enumerate(rewards, first):
        np.savez(folder / f"{number}.npz", action=np.full(len(earned), number), reward=earned)
    return folder


@pytest.mark.parametrize("jobs", [1, 2])
@pytest.mark.parametrize(
    ("rewards", "dtype"),
    [
        ([[0, 0], [0], [0, 0.9], [1]], "float64"),
        ([np.int8([-1]), np.uint8([200]), [True], np.int32([9])], "int32"),
        ([[3], np.uint64([2**64 - 1])], "uint64"),
        ([[3], [-1], np.uint64([1]), [-2]], "int64"),
        ([[0.0], [2**60 + 1], [4]], "int64"),
        ([np.float32([0.1]), [0.1], np.float16([np.inf])], "float64"),
    ],
)
@pytest.mark.slow
def test_numbers_are_widened_even_if_the_difference_appears_late(
    tmp_path, converted, many_rounds, rewards, dtype, jobs
):
    store = converted(write_rewards(tmp_path / "data", *rewards), skip_bad=True, jobs=jobs)
    assert store.fields["reward"].dtype == dtype and f"to {dtype}" in message(store, "merged-dtype")
    assert [e["reward"].tolist() for e in store.episodes] == [np.array(r).tolist() for r in rewards]


@given(
    st.sampled_from(sorted(DTYPES)).flatmap(lambda d: arrays(d, 2)), st.sampled_from(sorted(DTYPES))
)
def test_no_value_ever_changes(rows, dtype):
    cast = SchemaMerger(is_fixed=True).conformed({"x": rows}, {"x": Kind(dtype, ())})["x"]
    pairs = zip(rows.tolist(), cast.tolist(), strict=True)  # Python compares exactly
    assert all(a == b or (a != a and b != b) for a, b in pairs)
    if np.can_cast(rows.dtype, dtype) and rows.dtype.itemsize < 8:
        assert cast.dtype == dtype


def test_a_value_that_no_dtype_shares_is_refused(tmp_path, out):
    with pytest.raises(BadReplayError, match=r"0.npz: .*'reward'.*int64.*float64"):
        convert(write_rewards(tmp_path / "data", [2**53 + 1], [0.5], [0.25]), out)


def test_a_final_observation_of_another_dtype_widens_the_rest(tmp_path, converted):
    np.savez(tmp_path / "a.npz", obs=np.float32([0, 1]), next_obs=[1, 2.1], action=[0, 0])
    [only] = converted(tmp_path / "a.npz").episodes
    assert only["next_observation"].tolist() == [1, 2.1]


def test_an_append_uses_the_stores_dtype_and_refuses_values_that_need_a_wider_one(tmp_path, out):
    convert(data := write_rewards(tmp_path / "data", [1, 2]), out)
    convert(write_rewards(data, [3.0], first=1), out, append=True)
    assert values(open_store(out), "reward").tolist() == [1, 2, 3] and verify(out, data).ok
    with pytest.raises(ReplayError, match="2.npz: .*'reward'.*float64.*int64.*append.*new store"):
        convert(write_rewards(data, [0.9], first=2), out, append=True, skip_bad=True)
    convert([out, data], tmp_path / "new.zarr")
    assert values(open_store(tmp_path / "new.zarr"), "reward").tolist() == [1, 2, 3, 0.9]


def test_an_append_refuses_an_episode_whose_last_block_needs_a_wider_dtype(
    tmp_path, out, monkeypatch
):
    monkeypatch.setattr("replaytool.sources.decoders.rows._MAX_BLOCK_ROWS", 2)
    convert(data := write_rewards(tmp_path / "data", np.float32([1])), out)
    with pytest.raises(ReplayError, match="1.npz: .*'reward'.*float64.*float32.*append"):
        convert(write_rewards(data, [0, 0, 0.1], first=1), out, append=True, skip_bad=True)


def test_a_more_precise_next_observation_is_not_an_episode_boundary(tmp_path, converted):
    seen = np.arange(5) / 10
    np.savez(tmp_path / "a.npz", obs=np.float32(seen[:4]), next_obs=seen[1:], action=[0] * 4)
    assert lengths(converted(tmp_path / "a.npz")) == [4]


def test_a_resumed_run_does_not_keep_a_dtype_that_only_a_removed_file_needed(
    tmp_path, out, many_rounds
):
    data, seen = write_rewards(tmp_path / "data", [0], [1], [2], [3], [0.5]), []

    def stop(progress):
        seen.append(progress.steps)
        if seen.count(3) == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        convert(data, out, on_progress=stop)
    (data / "4.npz").unlink()
    convert(data, out)
    assert open_store(out).fields["reward"].dtype == "int64"


def test_a_resumed_run_remembers_what_it_had_widened(tmp_path, out, many_rounds):
    data = write_rewards(tmp_path / "data", [0], [0.5], [1], [2], [3])

    def stop(progress):
        if progress.steps == 4:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        convert(data, out, on_progress=stop)
    assert convert(data, out).resumed_episodes == 4
    assert values(open_store(out), "reward").tolist() == [0, 0.5, 1, 2, 3]


def odd_first(data, out):
    np.savez(data / "ep0.npz", **episode(0, 4) | {"reward": np.zeros((4, 2), np.float32)})


def twice(data, out):
    return [write_store(data.parent / f"{name}.zarr", [4, 5]).path for name in "ab"]


def damaged_store(data, out):
    shard = write_store(data.parent / "a.zarr", [4, 5]).path / "steps/reward/c.0"
    shard.write_bytes(b"\1" + shard.read_bytes()[1:])
    return shard.parents[2]


def copied(data, out):
    convert(shutil.copytree(data, data.parent / "copy"), out)
    write_npz(data, [2], first=3)


def missing_shard(data, out):
    copied(data, out)
    (out / "steps/reward/c.0").unlink()


def changed(data, out):
    convert(data, out)
    write_npz(data, [2], first=1)


@pytest.mark.parametrize(
    ("prepare", "options"),
    [
        (odd_first, {}),
        (odd_first, {"skip_bad": True}),
        (twice, {}),
        (damaged_store, {"skip_bad": True, "jobs": 2}),
        (copied, {"append": True}),
        (copied, {"append": True, "compress": True}),
        (changed, {"append": True}),
        (missing_shard, {"append": True}),
        (lambda data, out: write_rewards(data.parent / "b", [0], [0.5]), {"compress": True}),
        (lambda data, out: None, {"exclude": ["ep1", "ep7"]}),
    ],
)
def test_a_dry_run_says_what_the_real_run_will_do(tmp_path, out, prepare, options):
    data = write_npz(tmp_path / "data", [30, 5, 12])
    source = prepare(data, out) or data

    def outcome(**more):
        try:
            return replace(convert(source, out, **options, **more), estimate=None, codec_bytes={})
        except ReplayError as error:
            return str(error)

    before = files_of(tmp_path), sorted(os.listdir(tmp_path))
    predicted = outcome(dry_run=True)
    assert (files_of(tmp_path), sorted(os.listdir(tmp_path))) == before
    assert predicted == outcome()
