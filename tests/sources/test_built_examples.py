"""Every format, and each of its main variants, on files that need no corpus."""

import numpy as np
import pytest
from builders import BUILDERS, mushroom, robots, unity
from builders.story import WALKS
from helpers import assert_identical, lengths, message
from numpy.testing import assert_allclose, assert_array_equal

from replaytool import ReplayError, convert
from replaytool.reader.index import index_of
from replaytool.sources.registry import FORMATS


def test_every_format_has_an_example():
    assert {format for format, _ in BUILDERS} == set(FORMATS), "add a builder in builders/"


def rows_of(store, episode, name):
    """Return a field, with its final observation if there is one, and with text decoded."""
    rows, final = episode[name], episode.final_observation or {}
    rows = np.concatenate([rows, final[name][None]]) if name in final else rows
    words = store.fields[name].categories
    return np.array(words)[rows] if words else rows


@pytest.mark.parametrize(("format", "variant"), BUILDERS)
def test_an_example_is_detected_and_read_exactly(tmp_path, converted, format, variant):
    (folder := tmp_path / "source").mkdir()
    readings = BUILDERS[format, variant](folder)
    store = converted(folder)
    assert [source["format"] for source in store.conversions[0]["sources"]] == [format]
    assert [each.ending for each in store.episodes] == [each.ending for each in readings]
    for episode, reading in zip(store.episodes, readings, strict=True):
        assert set(store.fields) == set(reading.fields)
        for name, expected in reading.fields.items():
            found, where = rows_of(store, episode, name), f"{name} of {episode.id}"
            if name in reading.videos:  # neighbouring frames are at least 5 levels apart
                assert found.shape == expected.shape, where
                assert_allclose(found.astype(int), expected, atol=2, err_msg=where)
            elif expected.dtype.kind == "U":
                assert_array_equal(found, expected, where)
            else:
                assert_identical(found, expected, where)


@pytest.mark.parametrize(
    ("example", "name", "options"),
    [
        (("minari", "hdf5"), "observation/camera", {}),
        (("rlds", "robot"), "observation/camera", {}),
        (("aloha", "compressed"), "observation/images/top", {"channels": "rgb"}),
    ],
)
def test_jpeg_files_enter_the_store_unchanged(tmp_path, converted, example, name, options):
    (folder := tmp_path / "source").mkdir()
    BUILDERS[example](folder)
    store = converted(folder, codec="jpeg", options=options, fields=[name, "action"])
    kept = index_of(store).snapshot.steps[name].files(0, store.num_steps)
    assert list(map(bytes, kept)) == [file for walk in WALKS for file in walk.jpegs()[:-1]]


def test_a_partial_lerobot_download_names_what_it_lacks(tmp_path, converted, out):
    robots.lerobot(folder := tmp_path / "set", "v2.1")
    next(folder.rglob("episode_000001.mp4")).unlink()
    with pytest.raises(ReplayError, match=r"\b1 of .*\b3 episodes.*000001\.mp4"):
        convert(folder, out)
    assert lengths(converted(folder, skip_bad=True)) == [4, 5]


def test_a_demo_that_was_never_closed_is_mentioned(tmp_path, converted):
    unity.recent(tmp_path, "crashed")
    assert "Walks.demo" in message(converted(tmp_path / "Walks.demo"), "mlagents-crashed-recording")


def test_a_cut_off_demo_is_named_and_its_intact_episodes_can_be_kept(tmp_path, converted, out):
    data = unity.demo(unity.CONTINUOUS, unity.VECTORS, trailer=False)
    (path := tmp_path / "a.demo").write_bytes(data[:-5])
    start = len(data) - len(unity.sized(unity.VECTORS[-1]))
    with pytest.raises(ReplayError, match=f"a.demo, byte {start}: "):
        convert(path, out)
    assert lengths(converted(path, skip_bad=True)) == [4, 3]


def test_a_demo_with_no_records_is_no_error_among_others(tmp_path, converted):
    (folder := tmp_path / "demos").mkdir()
    unity.recent(folder, "vectors")
    (folder / "Walks_0.demo").write_bytes(unity.demo(unity.CONTINUOUS, []))
    assert lengths(converted(folder)) == [walk.length for walk in WALKS]


def test_mushrooms_default_save_holds_no_transitions(tmp_path, out):
    files = mushroom.memory({"_max_size": 12}, **dict.fromkeys(mushroom.COLUMNS))
    mushroom.write_zip(tmp_path / "a.msh", files)
    with pytest.raises(ReplayError, match=r"a\.msh: .*full_save=True"):
        convert(tmp_path / "a.msh", out)
