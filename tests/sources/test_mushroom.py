"""MushroomRL's files, and the unpickler that all pickles go through."""

import base64
import collections
import json
import os
import pickle
import zipfile

import lz4.frame
import numpy as np
import pytest
from helpers import assert_identical, lengths, values

from replaytool import ReplayError, convert
from replaytool.errors import BadReplayError
from replaytool.sources.decoders import pickles
from replaytool.sources.errors import RefusedError

NAMES = {
    "state": "observation",
    "next_state": "next_observation",
    "action": "action",
    "reward": "reward",
}


def test_every_file_agrees_with_mushrooms_loader(corpus, converted, out):
    files = json.loads((corpus / "frameworks/samples/mushroom/expected.json").read_bytes())["files"]
    assert len(files) == 19
    for path, expected in files.items():
        if not expected["transitions"]:
            with pytest.raises(BadReplayError, match="no transitions.*full_save=True"):
                convert(corpus / "frameworks" / path, out)
            continue
        store = converted(corpus / "frameworks" / path)
        # MushroomRL ignores a reset that has no flag, but here it ends an episode.
        breaks = {row + 1 for row in expected["unflagged_breaks"]}
        stops = sorted({*np.cumsum(expected["episode_lengths"]).tolist(), *breaks})
        assert np.cumsum(lengths(store)).tolist()[: len(stops)] == stops, path
        assert store.num_episodes == expected["episodes"] + len(breaks), path
        assert sum(each.terminated for each in store.episodes) == expected["absorbing_count"], path
        assert (
            sum(each.terminated or each.truncated for each in store.episodes)
            == expected["last_count"]
        ), path
        for key, name in NAMES.items():
            rows, field = values(store, name), expected["fields"][key]
            assert list(rows.shape) == field["shape"], (path, key)
            assert rows.sum(dtype=np.float64) == pytest.approx(field["sum"]), (path, key)


@pytest.mark.parametrize("protocol", range(6))
def test_infos_and_mixed_rewards_in_every_protocol(tmp_path, converted, protocol):
    rows = [
        (np.array([n]), np.array([0]), reward, np.array([n + 1]), False, n == 2)
        for n, reward in enumerate([0, 0.5, np.float32(1)])
    ]
    infos = collections.defaultdict(list, lives=[3, 3, 2], odd=[None] * 3)
    (tmp_path / "a.pkl").write_bytes(pickle.dumps((rows, infos), protocol))
    store = converted(tmp_path / "a.pkl")
    assert values(store, "reward").tolist() == [0, 0.5, 1]
    assert values(store, "info/lives").tolist() == [3, 3, 2]
    assert store.episodes[0].truncated


def test_an_empty_dataset_is_called_empty(tmp_path, out):
    (tmp_path / "a.pkl").write_bytes(pickle.dumps([]))
    with pytest.raises(BadReplayError, match="a.pkl: .*no transitions.*empty"):
        convert(tmp_path / "a.pkl", out, format="mushroom")


@pytest.mark.parametrize("protocol", range(6))
def test_the_unpickler_builds_what_pickle_does(protocol):
    shared = np.arange(6, dtype=">i2").reshape(2, 3)
    arrays = [
        shared,
        np.asfortranarray(shared),
        shared[:, ::2],
        np.ones((2, 3, 4)).transpose(1, 2, 0),
        np.array(["é", "ab"]),
        np.float16(2),
        np.zeros(0),
    ]
    original = {
        "arrays": arrays,
        "again": shared,
        "objects": np.array([shared, None], object),
        "queue": collections.deque([1]),
    }
    loaded = pickles.loads(pickle.dumps(original, protocol))
    for found, expected in zip(loaded["arrays"], arrays, strict=True):
        assert_identical(found, expected)
    assert loaded["again"] is loaded["arrays"][0] is loaded["objects"][0]
    assert loaded["queue"] == [1]


class Calls:
    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


RECONSTRUCT, EMPTY = np.zeros(1).__reduce__()[:2]
FROMBUFFER = np.zeros(1).__reduce_ex__(5)[0]


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (Calls(eval, ("1",)), "builtins.eval"),
        (Calls(getattr, (1, "real")), "builtins.getattr"),
        (Calls(np.load, ("x",)), "numpy.load"),
        (
            Calls(RECONSTRUCT, EMPTY, (1, (1,), np.dtype("O"), False, b"AAAAAAAA")),
            "objects from raw bytes",
        ),
        (Calls(RECONSTRUCT, EMPTY, (1, (9,), np.dtype("O"), False, [1])), "objects from raw bytes"),
        (Calls(FROMBUFFER, (b"AAAAAAAA", np.dtype("O"), (1,), "C")), "objects from raw bytes"),
        (
            Calls(FROMBUFFER, (b"AAAAAAAA", np.dtype("f8"), (1,), "C"), (1,)),
            "sets the state of a ndarray",
        ),
        (np.zeros(1, [("a", "O")]), "dtype 'V8'"),
    ],
)
def test_the_unpickler_refuses(value, message):
    with pytest.raises(RefusedError, match=message):
        pickles.loads(pickle.dumps(value, 4))


def test_no_format_runs_code_from_a_replay(tmp_path, out):
    code = pickle.dumps([Calls(os.mkdir, (str(tmp_path / "ran"),))])
    (tmp_path / "a.pkl").write_bytes(code)
    np.save(tmp_path / "b.npy", np.array([Calls(os.mkdir, (str(tmp_path / "ran"),))]))
    with zipfile.ZipFile(tmp_path / "c.msh", "w") as archive:
        archive.writestr("config", code)
    column = base64.b64encode(lz4.frame.compress(code)).decode()
    (tmp_path / "d.json").write_text(
        json.dumps({"type": "SampleBatch", "obs": column, "actions": [0], "rewards": [0]})
    )
    for name in ("a.pkl", "b.npy"):
        with pytest.raises(ReplayError, match=f"{name}: .*no known replays"):
            convert(tmp_path / name, out)
    for name in ("c.msh", "d.json"):
        with pytest.raises(BadReplayError, match=f"{name}.*refused.*mkdir"):
            convert(tmp_path / name, out)
    assert not (tmp_path / "ran").exists()
