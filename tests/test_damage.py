"""Tests that damage each file of a store in many ways, and check `verify` and the reader."""

import itertools
import random
import re
import shutil
from contextlib import suppress

import numpy as np
import pytest
from helpers import cli, contents, episode, mostly_slow, write_npz, write_store

from replaytool import ReplayError, convert, create_store, open_store, verify
from replaytool.errors import BadReplayError, DamagedStoreError
from replaytool.verification.files import FileCheck

pytestmark = pytest.mark.usefixtures("small_shards")


def flipped(data, position, bit=0):
    return data[:position] + bytes([data[position] ^ 1 << bit]) + data[position + 1 :]


DAMAGES = {
    "deleted": lambda data, _: None,
    "emptied": lambda data, _: b"",
    "one byte short": lambda data, _: data[:-1],
    "halved": lambda data, _: data[: len(data) // 2],
    "one byte long": lambda data, _: data + b" ",
    "zeroed": lambda data, _: bytes(len(data)),
    "flipped first": lambda data, _: flipped(data, 0),
    "flipped last": lambda data, _: flipped(data, len(data) - 1),
    "flipped anywhere": lambda data, r: flipped(data, r.randrange(len(data)), r.randrange(8)),
}


def read_everything(path, mmap):
    store = open_store(path, mmap=mmap)
    return contents(store), [each.metadata for each in store.episodes], store.conversions


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("damage", mostly_slow(DAMAGES, 8))
def test_verify_names_each_damaged_file_and_reading_never_invents_values(
    tmp_path, out, damage, compress
):
    convert(write_npz(tmp_path / "data", [70, 80]), out, compress=compress)
    truth, seeded = read_everything(out, True), random.Random(0)
    for path in sorted(path for path in out.rglob("*") if path.is_file()):
        original = path.read_bytes()
        path.unlink()
        damaged = DAMAGES[damage](original, seeded)
        if damaged is not None:
            path.write_bytes(damaged)
        findings = verify(out).damage
        assert [finding.file for finding in findings] == [str(path)]
        assert str(path) in str(findings[0])
        assert findings[0].code in ("damaged-shard", "damaged-metadata")
        for mmap in (True, False):
            if damage.startswith("flipped"):
                with suppress(ReplayError):  # raw bits are only checked by verify
                    read_everything(out, mmap)
                continue
            try:
                assert read_everything(out, mmap) == truth
            except ReplayError as error:
                assert str(path) in str(error)
        path.write_bytes(original)
    assert verify(out).ok


def test_no_byte_of_a_shard_or_of_the_root_goes_unchecked(out):
    write_store(out, [3], compress=True)
    for path, stride in ((out / "steps/observation/frame/c.0.0.0", 3), (out / "zarr.json", 13)):
        original = path.read_bytes()
        for position in range(0, len(original), stride):
            path.write_bytes(flipped(original, position, position % 8))
            try:
                assert not verify(out).ok, position
            except ReplayError as error:
                assert "format version" in str(error)
        path.write_bytes(original)


@pytest.mark.parametrize(
    ("file", "offset", "field", "episode"),
    [
        ("steps/observation/frame/c.1.0.0", 7 * 1024, "observation/frame", "run/1"),
        ("steps/reward/c.0", 4 * 73, "reward", "run/2"),
        ("steps/action/c.0", 8 * 69, "action", "run/0"),
        ("episodes/final/observation/mark/c.0", 8, "observation/mark", "run/1"),
    ],
)
def test_verify_names_the_field_and_the_exact_episode(out, file, offset, field, episode):
    write_store(out, [70, 3, 50])
    (out / file).write_bytes(flipped((out / file).read_bytes(), offset))
    result = cli("verify", out)
    assert result.exit_code == 1
    assert f"{out / file}: " in result.stdout
    assert result.stdout.endswith(f"field {field!r} in episode {episode!r}.\n")
    with pytest.raises(BadReplayError, match=f"{episode!r}.*checksum"):
        convert(out, out.with_name("copy.zarr"))


def test_a_damaged_compressed_chunk_is_an_error_naming_the_file(out):
    write_store(out, [70], compress=True)
    path = out / "steps/observation/frame/c.0.0.0"
    path.write_bytes(flipped(path.read_bytes(), 100))
    with pytest.raises(DamagedStoreError, match=re.escape(str(path)) + ": .*chunk 0"):
        list(open_store(out).sequences(20).batches(4))


@pytest.mark.parametrize(
    "origin",
    ["twin.zarr/steps/observation/frame/c.0.0.0", "out.zarr/steps/observation/frame/c.1.0.0"],
)
def test_a_foreign_file_of_the_right_size_is_noticed(tmp_path, out, origin):
    write_store(out, [200]), write_store(tmp_path / "twin.zarr", [200], first=1)
    shutil.copy(tmp_path / origin, out / "steps/observation/frame/c.0.0.0")
    with pytest.raises(DamagedStoreError, match="frame.c.0.0.0: .*(another|different) store"):
        open_store(out).sequences(5)[0]


def test_a_file_cut_short_under_a_positional_reader_is_an_error(out):
    write_store(out, [50])
    episode = open_store(out, mmap=False).episodes[0]
    episode["reward"]
    (out / "steps/reward/c.0").write_bytes(b"1234")
    with pytest.raises(DamagedStoreError, match="reward.c.0: .*while it was being read"):
        episode["reward"]


def test_nan_infinity_and_stray_files_are_reported_but_are_not_damage(out):
    with create_store(out) as writer:
        for rewards in ([1.0], [np.nan, np.inf, np.nan], [2.0]):
            writer.add_episode({"reward": rewards})
    (out / "notes.txt").touch()
    result = cli("verify", out)
    assert result.exit_code == 0
    non_finite, stray = verify(out).remarks
    assert (non_finite.code, stray.code) == ("non-finite-values", "stray-files")
    assert (non_finite.field_name, non_finite.episodes) == ("reward", ["episode_1"])
    assert "2 NaN values and 1 infinite value" in result.stdout
    assert "notes.txt" in result.stdout
    assert "1 to 2, 3 not finite" in cli("stats", out).stdout


@pytest.mark.parametrize(
    ("change", "code", "fact"),
    [
        (lambda a: a["reward"].put(4, 9), "different-step", "step 4"),
        (lambda a: a["action"].put(2, "é"), "different-step", "step 2"),
        (
            lambda a: a["observation/mark"].put(-1, 0),
            "different-final-observation",
            "'observation/mark'",
        ),
        (lambda a: a.update(terminated=np.array(True)), "different-ending", "terminated"),
        (lambda a: a.update(seed=np.array(1)), "different-metadata", "metadata"),
        (lambda a: a.update({k: v[:-1] for k, v in a.items()}), "different-length", "6 steps.* 5"),
        (
            lambda a: a.update(reward=a["reward"].astype(float) + 0.1),
            "different-fields",
            "'reward'.*float64",
        ),
    ],
)
def test_verify_against_finds_a_changed_replay(tmp_path, out, change, code, fact):
    data = write_npz(tmp_path / "data", [5, 6])
    convert(data, out)
    result = cli("verify", out, "--against", data)
    assert result.exit_code == 0 and "2 episodes" in result.stdout
    with np.load(data / "ep1.npz") as saved:
        arrays = dict(saved)
    change(arrays)
    np.savez(data / "ep1.npz", **arrays)
    result = cli("verify", out, "--against", data)
    assert result.exit_code == 1
    assert "ep1.npz" in result.stdout
    findings = [finding for finding in verify(out, data).damage if finding.code == code]
    assert len(findings) == 1 and re.search(fact, str(findings[0]))


def test_verify_against_finds_missing_and_extra_episodes_even_after_a_move(tmp_path, out):
    convert(write_npz(tmp_path / "data", [5, 6]), out, resize="8x8", exclude="ep9")
    moved = (tmp_path / "data").rename(tmp_path / "moved")
    assert verify(out, write_npz(moved, [4], first=9)).ok
    (write_npz(moved, [4], first=2) / "ep0.npz").unlink()
    missing, extra = verify(out, moved).damage
    assert (missing.code, missing.episodes) == ("missing-episodes", ["ep2"])
    assert (extra.code, extra.episodes) == ("extra-episodes", ["ep0"])
    assert "--append" in missing.message


def test_append_is_not_suggested_for_a_missing_episode_with_other_fields(tmp_path, out):
    data = write_npz(tmp_path / "data", [5, 6])
    convert(data, out)
    with np.load(data / "ep1.npz") as saved:
        np.savez(data / "ep2.npz", **{name: saved[name] for name in saved if name != "action"})
    [finding] = verify(out, data).damage
    assert (finding.code, finding.episodes) == ("missing-episodes", ["ep2"])
    assert "--append" not in finding.message


def test_an_unreadable_metadata_file_is_not_called_damaged(out):
    write_store(out, [5])
    path = out / "steps/reward/zarr.json"
    path.unlink()
    path.mkdir()
    [finding] = verify(out).damage
    assert (finding.code, finding.file) == ("unreadable-file", str(path))
    assert "permissions" in finding.message


@pytest.mark.parametrize("compress", [False, ["action", "observation"]])
@pytest.mark.parametrize("folder", ["steps/observation/mark", "episodes/final/observation/mark"])
def test_verify_notices_intact_shards_from_another_copy_of_the_store(
    tmp_path, out, folder, compress
):
    write_store(out, [5], compress=compress)
    other = shutil.copytree(out, tmp_path / "other.zarr")
    for path, first in ((out, 4), (other, 8)):
        write_store(path, [5], first=first, append=True)
    shutil.copytree(other / folder, out / folder, dirs_exist_ok=True)
    [finding] = verify(out).damage
    assert (finding.field_name, finding.episodes) == ("observation/mark", ["run/4"])
    assert finding.code == "wrong-episode-checksum"


def test_appends_during_verify_are_not_damage(out, small_shards, monkeypatch):
    write_store(out, [5])
    numbers, damage = itertools.count(1), FileCheck.damage

    def append(*_):
        write_store(out, [40], first=next(numbers), append=True)

    monkeypatch.setattr(FileCheck, "damage", lambda *given: append() or damage(*given))
    verdict = verify(out, on_progress=append)
    assert (verdict.damage, verdict.remarks) == ([], []) and next(numbers) > 10


def test_an_overwrite_during_verify_is_reported_as_an_overwrite(out):
    write_store(out, [5])
    with pytest.raises(ReplayError, match="out.zarr: .*overwritten"):
        verify(out, on_progress=lambda _, done: done == 1 and write_store(out, [5], overwrite=True))


@pytest.mark.parametrize("table", ["returns", "metadata.jsonl"])
def test_verify_notices_intact_episode_tables_from_another_copy_of_the_store(tmp_path, out, table):
    write_store(out, [5])
    other = shutil.copytree(out, tmp_path / "other.zarr")
    for path, number in ((out, 1), (other, 22)):
        with create_store(path, append=True) as writer:
            writer.add_episode(episode(number, 5), metadata={"n": number})
    shutil.copy(other / f"episodes/{table}/c.0", out / f"episodes/{table}")
    assert len(verify(out).damage) == 1
