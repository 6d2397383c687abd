"""Converting Unity ML-Agents demonstrations."""

import gzip
import json
import shutil

import numpy as np
import pytest
from helpers import codes, contents, lengths, message, total, values

from replaytool import convert, open_store
from replaytool.errors import BadReplayError
from replaytool.sources.formats.mlagents import sensors
from replaytool.sources.formats.mlagents.messages import message_class


@pytest.fixture
def demos(corpus):
    return corpus / "frameworks/samples/mlagents"


def pixel_sum(rows):
    return rows.sum(dtype=np.float64) / (255 if rows.dtype == np.uint8 else 1)


@pytest.mark.slow
def test_every_demo_agrees_with_unitys_loader_or_with_the_causal_reading(demos, converted):
    files = json.loads((demos / "expected.json").read_bytes())["files"]
    assert len(files) == 16
    for path, entry in files.items():
        store = converted(demos.parents[1] / path)
        # Unity's current loader lags by a step and crosses resets. Its older ones do neither.
        expected = entry.get("causal", entry["official"])
        assert (store.num_steps, store.num_episodes) == (
            expected["transitions"],
            expected["episodes"],
        ), path
        assert lengths(store)[:20] == expected["episode_lengths"][:20], path
        assert total(store, "reward") == pytest.approx(expected["reward_sum"]), path
        assert total(store, "action") == pytest.approx(expected["action_sum"]), path
        assert sum(each.truncated for each in store.episodes) == entry["max_step_records"], path
        assert (
            sum(each.terminated or each.truncated for each in store.episodes)
            == entry["done_records"]
        ), path
        # Its rows hold every record's observation but the last, final ones included.
        seen = sum(
            pixel_sum(values(store, name))
            for name in store.fields
            if name.startswith("observation")
        )
        finals = [each.final_observation or {} for each in store.episodes[:-1]]
        seen += sum(pixel_sum(row) for final in finals for row in final.values())
        if path.endswith("GridWorld_float_hwc.demo"):  # its last episode has no step, only a record
            seen += pixel_sum(store.episodes[-1].final_observation["observation"])
        assert seen == pytest.approx(entry["official"]["obs_sum"], rel=1e-6), path


def test_an_action_explains_the_change_that_follows_it(demos, converted):
    store = converted(demos / "genC_test_3DBall.demo")
    change = (values(store, "next_observation") - values(store, "observation"))[:, 0]
    assert "mlagents-shifted-actions" in codes(store)
    assert np.corrcoef(change, values(store, "action")[:, 0])[0, 1] > 0.99


def test_a_converted_file_equals_its_original(demos, converted):
    for old, new in (
        ("genA_Basic", "genC_converted_Basic"),
        ("genB_testdcvis_png", "genC_converted_testdcvis_png"),
    ):
        assert contents(converted(demos / f"{old}.demo"), ids=False) == contents(
            converted(demos / f"{new}.demo"), ids=False
        )


def test_fields(demos, converted):
    hybrid = converted(demos / "genC_Food_hybrid.demo").fields
    assert (hybrid["action/continuous"].shape, hybrid["action/discrete"].shape) == ((3,), (1,))
    assert "info/group_reward" in hybrid
    grid = converted(demos / "genA_Grid_png.demo")
    assert (grid.fields["observation"].dtype, grid.fields["observation"].shape) == (
        np.uint8,
        (84, 84, 3),
    )
    forbidden, taken = values(grid, "info/action_mask"), values(grid, "action")
    assert forbidden.any() and not np.take_along_axis(forbidden, taken, 1).any()


def test_grey_stays_uint8_only_where_that_is_exact():
    equal, unequal = (sensors.Image(np.array([[[total]]]), np.array([3])) for total in (30, 31))
    assert equal.fits_uint8 and equal.pixels(as_uint8=True).tolist() == [[[10]]]
    assert not unequal.fits_uint8 and unequal.pixels(as_uint8=False).item() == pytest.approx(
        31 / 3 / 255
    )


def test_unpacked_floats_are_read_too():
    sensor = {
        "shape": [2],
        "floats": b"\x0d" + np.float32(1).tobytes() + b"\x0d" + np.float32(2).tobytes(),
    }
    [reading] = sensors.readings(message_class("Info")(observations=[sensor]), [])
    assert np.frombuffer(reading.data, np.float32).tolist() == [1, 2]


def test_gzipped_and_renamed_files_are_found_by_content(demos, tmp_path, converted):
    data, expected = (
        (demos / "genA_Basic.demo").read_bytes(),
        contents(converted(demos / "genA_Basic.demo"), ids=False),
    )
    for name, content in (("a.demo.gz", gzip.compress(data)), ("b.DEMO", data), ("c.bin", data)):
        (folder := tmp_path / name[0]).mkdir()
        (folder / name).write_bytes(content)
        (folder / "a.demo.meta").write_text("fileFormatVersion: 2\n")
        assert contents(converted(folder), ids=False) == expected


def unclosed(data):
    meta = message_class("Meta")(api_version=1, name=b"Crash").SerializeToString()
    return (bytes([len(meta)]) + meta).ljust(33, b"\0") + data[33:], meta


def test_a_crashed_recording_gives_its_complete_records(demos, tmp_path, converted):
    whole = converted(demos / "genC_test_3DBall.demo")
    (tmp_path / "a.demo").write_bytes(
        unclosed((demos / "genC_test_3DBall.demo").read_bytes())[0][:20_000]
    )
    store = converted(tmp_path / "a.demo")
    assert contents(store, ids=False)[:3] == contents(whole, ids=False)[:3]
    assert store.num_episodes == 4
    warning = message(store, "mlagents-crashed-recording")
    assert "a.demo" in warning and "cut off" in warning


def test_a_recording_with_no_records_is_no_error_among_others(demos, tmp_path, converted):
    data, meta = unclosed((demos / "genC_test4.demo").read_bytes())
    (folder := tmp_path / "demos").mkdir()
    (folder / "empty.demo").write_bytes(data[: 34 + data[33]] + meta)
    shutil.copy(demos / "genC_test4.demo", folder)
    store = converted(folder)
    assert lengths(store) == [24] and "empty.demo" in message(store, "mlagents-empty-file")


def test_a_cut_off_file_names_the_byte_and_keeps_the_intact_episodes(demos, tmp_path, out):
    (tmp_path / "a.demo").write_bytes((demos / "genC_test_3DBall.demo").read_bytes()[:20_000])
    with pytest.raises(BadReplayError, match=r"a.demo, byte 199\d\d: .*cut off"):
        convert(tmp_path / "a.demo", out)
    convert(tmp_path / "a.demo", out, skip_bad=True)
    assert lengths(open_store(out)) == [101, 100, 100]


def test_a_huge_record_is_refused_at_once(demos, tmp_path, out):
    data = (demos / "genC_test4.demo").read_bytes()
    (tmp_path / "a.demo").write_bytes(data[: 34 + data[33]] + b"\xff\xff\xff\xff\x07")
    with pytest.raises(BadReplayError, match="a.demo.*2,147,483,647 bytes.*512 MiB"):
        convert(tmp_path / "a.demo", out)


def test_a_name_too_long_for_the_header_is_the_cause_given(tmp_path, out):
    meta = message_class("Meta")(api_version=1, name=b"x" * 40).SerializeToString()
    (tmp_path / "a.demo").write_bytes(bytes([len(meta)]) + meta + bytes(40))
    with pytest.raises(BadReplayError, match="a.demo.*name.*33 bytes.*16 characters"):
        convert(tmp_path / "a.demo", out)


@pytest.mark.parametrize(
    ("header", "facts"),
    [
        ({"api_version": 7}, "API version 7"),
        ({"api_version": 1, "number_steps": -3}, "records.*-3"),
    ],
)
def test_an_invalid_header_names_the_value_at_fault(tmp_path, out, header, facts):
    meta = message_class("Meta")(**header).SerializeToString()
    (tmp_path / "a.demo").write_bytes(bytes([len(meta)]) + meta + bytes(40))
    with pytest.raises(BadReplayError, match=facts):
        convert(tmp_path / "a.demo", out)
