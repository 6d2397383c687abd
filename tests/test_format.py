"""The format on disk: other Zarr libraries can read it, and it stays compatible across releases."""

import json
import os
import re
import shutil
import sys
from dataclasses import replace

import numpy as np
import pytest
import tensorstore
import xarray
import zarr
from helpers import (
    ROOT,
    assert_identical,
    cli,
    contents,
    episode,
    needs_zarr_3,
    pictures,
    values,
    write_store,
)
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from replaytool import ReplayError, create_store, open_store, verify
from replaytool.layout import manifest
from replaytool.layout.arrays import ArraySpec
from replaytool.layout.codecs import Raw, Zstd
from replaytool.layout.manifest import FORMAT_VERSION, read_manifest
from replaytool.schema import DTYPES
from replaytool.versions import has_zarr_3


def read_everywhere(root, path):
    group, _, name = path.rpartition("/")
    spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": f"{root}/{path}/"}}
    by_tensorstore = tensorstore.open(spec, read=True).result().read().result()
    if not has_zarr_3():
        return [by_tensorstore]
    return [
        by_tensorstore,
        zarr.open_group(root, mode="r")[path][:],
        xarray.open_zarr(root, group=group, consolidated=False, chunks=None)[name].to_numpy(),
    ]


@pytest.mark.parametrize("compress", [False, ["observation", "zeros", "info"]])
def test_zarr_tensorstore_and_xarray_read_the_same_values(out, small_shards, compress):
    for number, length in enumerate([150, 1, 70]):
        typed = {
            f"info/{dtype}": np.arange(2 * length).reshape(-1, 2).astype(dtype) for dtype in DTYPES
        }
        with create_store(out, append=True, compress=compress) as writer:
            writer.add_episode(episode(number, length) | typed | {"zeros/log#0": np.zeros(length)})
    store = open_store(out)
    expected = {
        f"steps/{name}": np.concatenate([e[name] for e in store.episodes]) for name in store.fields
    }
    expected["episodes/ends"] = np.array([150, 151, 221])
    expected["episodes/final/observation/mark"] = np.array([150, 1001, 2070])
    for path, rows in expected.items():
        for found in read_everywhere(out, path):
            assert_identical(found, rows, err_msg=path)
    if has_zarr_3():
        tree = xarray.open_datatree(out, engine="zarr", consolidated=False)
        assert tree["steps/observation/frame"].dims[0] == "step"


def test_the_reader_in_the_docs_reads_a_store(out, small_shards):
    store = write_store(out, [150, 9])
    *_, code = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/format.md").read_text("utf-8"), re.DOTALL
    )
    namespace = {}
    exec(code, namespace)
    found = namespace["read_episode"](out, 1)
    assert found.keys() == store.fields.keys()
    for name, rows in found.items():
        assert_identical(rows, store.episodes[1][name])


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_store_of_every_released_format_opens_intact_and_can_be_appended_to(tmp_path, version):
    path = shutil.copytree(ROOT / f"tests/stores/v{version}.zarr", tmp_path / "old.zarr")
    assert verify(path).ok
    store = open_store(path)
    assert store.episodes["run/1"].metadata == {"note": "é"}
    assert store.conversions[0]["sources"][0]["format"] == "replaytool"
    assert store.summary()["format_version"] == version
    codecs = {name: field.codec for name, field in store.fields.items()}
    del store  # Windows cannot replace its files otherwise
    appended = write_store(path, [2], first=2, append=True)
    new = write_store(tmp_path / "new.zarr", [5, 3, 2], codec=codecs)
    if version < 3:
        assert contents(appended) == contents(new)
        return
    # Another build of FFmpeg may encode the same frames a little differently.
    for name in new.fields:
        errors = np.abs(appended.array(name).astype(float) - new.array(name))
        assert errors.mean() <= (name == "observation/frame")


@pytest.mark.skipif(sys.version_info < (3, 12), reason="zarr's JPEG plug-in needs Python 3.12")
def test_zarr_reads_jpeg_arrays_through_its_plug_in(out, small_shards):
    colour = pictures(300)
    layouts = {"last": colour, "first": colour.transpose(0, 3, 1, 2), "grey": colour[..., 0]}
    layouts |= {"grey_last": colour[..., :1], "grey_first": colour[:, None, ..., 0]}
    steps = {f"observation/{name}": frames for name, frames in layouts.items()}
    with create_store(out, codec={"observation": "jpeg"}) as writer:
        writer.add_episode(steps)
    for path in (out, ROOT / "tests/stores/v2.zarr"):
        store = open_store(path)
        lossy = [name for name, field in store.fields.items() if field.codec == "jpeg:90"]
        assert lossy == (sorted(steps) if path == out else ["observation/frame"])
        for name in lossy:
            found = zarr.open_array(path / "steps" / name, mode="r")[:]
            assert_identical(found, values(store, name))


@needs_zarr_3
def test_the_other_arrays_of_a_jpeg_store_need_no_plug_in():
    group = zarr.open_group(path := ROOT / "tests/stores/v2.zarr", mode="r")
    assert_array_equal(group["steps/reward"][:], values(open_store(path), "reward"))


def test_a_newer_format_is_refused(out):
    write_store(out, [2])
    root = json.loads((out / "zarr.json").read_bytes())
    root["attributes"]["replaytool"]["format_version"] = FORMAT_VERSION + 1
    (out / "zarr.json").write_text(json.dumps(root))
    with pytest.raises(ReplayError, match=f"version {FORMAT_VERSION + 1}.*Upgrade"):
        open_store(out)


def test_metadata_does_not_grow_with_episodes_or_words(out):
    sizes = []
    for count in (1, 2000):
        with create_store(out, overwrite=True) as writer:
            for number in range(count):
                writer.add_episode({"action": [f"word {number}"]}, metadata={"number": number})
        sizes.append(sum(path.stat().st_size for path in out.rglob("zarr.json")))
    assert sizes[1] - sizes[0] < 100


HOSTILE = [
    "../x",
    "/etc/x",
    "..",
    "zarr.json",
    "a/ZARR.JSON",
    "[red]",
    "Key",
    "key",
    "é",
    "e\u0301",
    "a\\b",
]
HOSTILE += [
    "__x",
    "nul\0",
    "\x1b[2J",
    "x" * 300,
    "x" * 301,
    "b//c",
    "c.0",
    "%2E",
    "{0}",
    "w",
    "w.jsonl/y",
    "\udcff",
]


def test_hostile_names_stay_text(tmp_path):
    out = tmp_path / "deep" / "er" / "out.zarr"
    names = [name for name in HOSTILE if name != ".."]
    with create_store(out) as writer:
        for number, name in enumerate(HOSTILE):
            steps = {field: [f"{name}{index}"] for index, field in enumerate(names)}
            writer.add_episode(steps, id=name, metadata={name: number})
    store = open_store(out)
    assert [each.id for each in store.episodes] == HOSTILE
    for index, name in enumerate(names):
        assert store.fields[name].categories[store.episodes["[red]"][name][0]] == f"[red]{index}"
    paths = [str(path) for path in tmp_path.rglob("*") if path.is_file()]
    assert all(path.startswith(f"{out}{os.sep}") for path in paths)
    assert len({path.casefold() for path in paths}) == len(paths)
    if has_zarr_3():
        members = dict(zarr.open_group(out, mode="r").members(None))
        assert {*read_manifest(out).arrays} <= members.keys()
    printed = cli("stats", out, "--episodes").stdout + cli("show", out, "--episode", "[red]").stdout
    assert printed.count("[red]") >= 3 and "\x1b" not in printed


@pytest.mark.parametrize("shape", [(), (3,), (64, 64, 3), (84, 84, 3), (360, 640, 3)])
def test_shards_of_usual_rows_are_whole_pages(shape):
    array = ArraySpec.plan("steps/x", "uint8", shape, Raw(), max_chunk=4096)
    assert array.shard_bytes % 16384 == 0 == array.shard_rows % array.chunk_rows


@given(st.integers(1, 2**27), st.sampled_from([Raw(), Zstd()]))
def test_a_shard_is_within_its_stated_size_for_any_row(row_bytes, codec):
    array = ArraySpec.plan("steps/x", "uint8", (row_bytes,), codec, max_chunk=4096)
    assert array.shard_bytes <= max(64 << 20, row_bytes)
    assert array.shard_rows % array.chunk_rows == 0


def test_an_append_keeps_the_version_and_what_a_later_release_added(out, monkeypatch):
    write_store(out, [2])
    later = replace(read_manifest(out), extras={"robot": "arm"})
    (out / "zarr.json").write_bytes(later.metadata_files()["zarr.json"])
    monkeypatch.setattr(manifest, "FORMAT_VERSION", FORMAT_VERSION + 1)
    assert write_store(out, [3], first=1, append=True).summary()["format_version"] == 1
    assert read_manifest(out).extras == {"robot": "arm"} and verify(out).ok
