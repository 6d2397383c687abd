"""`--map`, `--dtype`, `--time-axis` and `inspect`."""

import json
import pickle

import numpy as np
import pytest
from helpers import (
    WINDOWS,
    cli,
    contents,
    files_of,
    lengths,
    message,
    values,
    words_of,
    write_npz,
    write_store,
)
from numpy.testing import assert_array_equal

from replaytool import ReplayError, convert, inspect, open_store, system, verify
from replaytool.errors import ArgumentError

T = np.arange(6)
ODD = {"x": T / 2, "y": T / 4, "my cmd": T % 3, "pay": T * 1.0, "fin": T % 3 == 2}
MAP = {"observation": "x,y", "action": "my cmd", "reward": "pay", "terminated": "fin"}


@pytest.fixture
def odd(tmp_path):
    (folder := tmp_path / "it's odd").mkdir()
    np.savez(folder / "a.npz", **ODD)
    return folder


def test_roles_and_columns_side_by_side(odd, converted):
    store = converted(odd, map=MAP)
    assert lengths(store) == [3, 3] and list(store.fields) == ["observation", "action", "reward"]
    assert_array_equal(values(store, "observation"), np.c_[T / 2, T / 4])


def test_slices_of_a_bare_matrix(tmp_path, out):
    np.save(path := tmp_path / "matrix.npy", matrix := np.arange(30.0).reshape(6, 5))
    pairs = ["observation=0[:3]", "action=0[3:]", "reward=0[-1]"]
    assert cli("convert", path, out, *(f"--map={pair}" for pair in pairs)).exit_code == 0
    [episode] = open_store(out).episodes
    assert_array_equal(np.c_[episode["observation"], episode["action"]], matrix)
    assert_array_equal(episode["reward"], matrix[:, 4])


def test_tuple_items_are_mapped_by_position(tmp_path, converted):
    (path := tmp_path / "a.pkl").write_bytes(pickle.dumps([(t % 2, 0.5, [t, t]) for t in range(4)]))
    store = converted(path, map={"observation": 2, "action": 0, "reward": 1})
    assert values(store, "observation")[:, 0].tolist() == [0, 1, 2, 3]
    assert values(store, "action").tolist() == [0, 1, 0, 1]


@pytest.mark.parametrize(
    ("change", "facts"),
    [
        ({"reward": "pey"}, "--map reward=pey.*Did you mean 'pay'"),
        ({"observation": "x[:2]"}, r"x\[:2\].*'x'.*\(6,\)"),
        ({"terminated": "pay"}, r"pay.*2\.0"),
        ({"observation": ""}, "--map 'observation='"),
    ],
)
def test_a_map_that_does_not_match_the_file_is_refused(odd, out, change, facts):
    with pytest.raises(ReplayError, match=f"(?s){facts}"):
        convert(odd, out, map=MAP | change)


def test_append_and_verify_honour_what_the_store_records(odd, out):
    convert(odd, out, map=MAP, dtype={"observation": "float32"}, time_axis=0)
    np.savez(odd / "b.npz", **ODD | {"x": T + 9.0})
    assert convert(odd, out, append=True).num_episodes == 2
    assert open_store(out).fields["observation"].dtype == np.float32 and verify(out, odd).ok
    np.savez(odd / "b.npz", **ODD | {"x": T + 8.0})
    assert len(verify(out, odd).damage) == 2


def test_renaming_lets_two_datasets_be_merged(tmp_path, out):
    ours = write_store(tmp_path / "ours.zarr", [3])
    rename = {"observation/image": "observation/frame"}
    convert(
        write_store(tmp_path / "b.zarr", [4], first=1).path,
        theirs := tmp_path / "c.zarr",
        map=rename,
    )
    convert([ours.path, theirs], out, map=rename)
    store = open_store(out)
    assert lengths(store) == [3, 4] and "observation/image" in store.episodes[0].final_observation
    assert "'observation/frame'" in message(store, "renamed-field")
    assert verify(out, [ours.path, theirs]).ok
    with pytest.raises(ArgumentError, match="--map.*two fields.*'observation/mark'"):
        convert(ours.path, out, overwrite=True, map={"observation/mark": "observation/frame"})


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (256, "uint8"),
        (-1, "uint64"),
        (0.5, "int32"),
        (np.nan, "int64"),
        (1e9, "float16"),
        (2, "bool"),
    ],
)
def test_a_dtype_that_would_change_a_value(tmp_path, out, value, dtype):
    np.savez(path := tmp_path / "a.npz", obs=np.r_[0, 1, value], actions=[0, 1])
    with pytest.raises(ArgumentError, match=f"a.npz: 'observation' .*{dtype}.*--dtype"):
        convert(path, out, dtype={"observation": dtype})


def test_a_dtype_for_a_group(tmp_path, converted):
    source = write_npz(tmp_path / "data", [3])
    store = converted(source, dtype={"observation": np.float32, "observation/mark": "int16"})
    assert [field.dtype.name for field in store.fields.values()][:2] == ["float32", "int16"]
    assert contents(store)[0][4]["observation/mark"][0] == "int16"


def test_inspect_shows_how_a_file_is_read_and_writes_nothing(odd, tmp_path):
    before = files_of(tmp_path)
    flags = [f"--map={target}={source}" for target, source in MAP.items()]
    printed = cli("inspect", odd, *flags).stdout
    for text in ("my cmd", "float64", "Format: npz", "2 episodes. Steps: 3, 3", "2 terminated"):
        assert text in printed
    found = json.loads(cli("inspect", odd, "--json", *flags).stdout)
    assert found["fields"]["observation"] == {"dtype": "float64", "shape": [2]}
    assert files_of(tmp_path) == before


def test_the_command_that_inspect_suggests_runs_once_it_is_filled_in(odd, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    found = inspect(odd)
    assert found.problem and found.command in cli("inspect", odd).stdout
    assert found.command in cli("convert", odd, "out.zarr").stderr
    filled = {"observation=NAME": "observation=x,y", "action=NAME": "action=my cmd"}
    words = [filled.get(word, word) for word in words_of(found.command)]
    assert cli(*words[1:]).exit_code == 0


@pytest.mark.parametrize("key", ["done", "it's $over"])
def test_inspect_suggests_setting_an_unusable_array_aside(tmp_path, monkeypatch, key):
    monkeypatch.chdir(tmp_path)
    np.savez("a.npz", obs=T / 2, action=T % 3, **{key: T})
    found = inspect("a.npz", map={"done": key})
    assert "0 or 1" in found.problem and f"info/{key}={key}" in words_of(found.command)
    assert cli(*words_of(found.command)[1:]).exit_code == 0
    assert_array_equal(values(open_store("out.zarr"), f"info/{key}"), T)


def test_inspect_on_a_known_format(collections):
    found = inspect(collections / "generated/rlds/envlogger_walk")
    assert (found.format, found.problem, found.is_whole) == ("rlds", None, True)


def test_names_in_a_file_stay_text(tmp_path):
    np.savez(path := tmp_path / "a.npz", **{"[red]x\x1b[2J": T, "$(touch y)": T})
    printed = cli("inspect", path).stdout
    assert "[red]x" in printed and "\x1b" not in printed
    given = {"observation": "[red]x\x1b[2J", "done": "$(touch y)"}
    flag = "info/$?touch y)=$?touch y)" if WINDOWS else "info/$(touch y)=$(touch y)"
    assert flag in words_of(inspect(path, map=given).command)


def test_a_printed_command_survives_the_shell():
    words = ["a b\\", "x=0[:3],y", "it's", "a&b|c>d^e", "action$forward", "50%", "*"]
    assert words_of(system.command_line(words)) == words
    hostile = '" & echo run & "%OS%'
    [word] = words_of(system.command_line([hostile]))
    assert word == ("? & echo run & ??OS%" if WINDOWS else hostile)
