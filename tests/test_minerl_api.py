"""The replacement for `minerl.data`."""

import hashlib
import itertools
import json
from collections import OrderedDict

import gymnasium
import numpy as np
import pytest
from helpers import cli, linux_only, python, words_of, write_stream

from replaytool import convert
from replaytool.compat import minerl
from replaytool.errors import ArgumentError, ReplayWarning, UnknownNameError
from replaytool.fields import flatten

ENVIRONMENT = "MineRLTreechop-v0"
LENGTHS = [40, 33, 25, 12]
NAMES = [f"v3_player_{number}-0" for number in range(4)]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """The reward of step t of stream n is 100n + t."""
    root = tmp_path_factory.mktemp("minerl")
    for number, (name, length) in enumerate(zip(NAMES, LENGTHS, strict=True)):
        arrays = {"reward": np.arange(length, dtype=np.float32) + 100 * number}
        write_stream(root / ENVIRONMENT / name, length, arrays=arrays)
    convert(root / ENVIRONMENT, root / f"{ENVIRONMENT}.zarr")
    return root


@pytest.fixture
def data(root):
    return minerl.data.make(ENVIRONMENT, data_dir=str(root), num_workers=8, worker_batch_size=2)


@pytest.mark.parametrize(("version", "loader"), [("v1", "0.2.9"), ("v3", "0.3.7"), ("v4", "0.4.4")])
@pytest.mark.slow
def test_load_data_gives_what_minerls_own_does(corpus, tmp_path, version, loader):
    composed = corpus / "minerl/composed"
    for folder in (composed / version).glob("MineRL*"):
        convert(folder, tmp_path / f"{folder.name}.zarr")
    for path, expected in json.loads(
        (composed / f"ground_truth_minerl_{loader}.json").read_bytes()
    ).items():
        if not path.startswith(version):
            continue
        _, environment, stream = path.split("/")
        data = minerl.data.make(environment, tmp_path)
        steps = list(data.load_data(stream, include_metadata=True))
        seen, action, reward, _, done, metadata = steps[0]
        assert (type(steps[0]), type(seen), type(reward), type(done)) == (
            list,
            OrderedDict,
            np.float32,
            np.bool_,
        )
        assert metadata == expected["metadata"]
        flat = [
            flatten(dict(zip(("obs", "action", "reward", "next_obs", "done"), step, strict=False)))
            for step in steps
        ]
        batch = flatten(
            dict(
                zip(
                    ("obs", "action", "reward", "next_obs", "done"),
                    next(data.batch_iter(1, 5)),
                    strict=True,
                )
            )
        )
        assert flat[0].keys() == batch.keys() == expected["fields"].keys()
        for key, field in expected["fields"].items():
            rows = np.array([step[key] for step in flat])
            assert (list(rows.shape), rows.dtype.str) == (field["shape"], field["dtype"]), key
            assert (batch[key].shape, batch[key].dtype.kind) == (
                (1, 5, *rows.shape[1:]),
                rows.dtype.kind,
            )
            if "counts" in field:
                assert (
                    dict(zip(*np.unique(rows, return_counts=True), strict=True)) == field["counts"]
                )
            else:
                assert hashlib.sha256(rows.tobytes()).hexdigest() == field["sha256"], key
        assert isinstance(data.action_space, gymnasium.spaces.Dict)
        assert flatten(data.observation_space.no_op()).keys() == flatten(seen).keys()
        assert data.action_space.sample().keys() == action.keys()
        assert data.action_space.noop() in data.action_space
        if "craft" in action:
            assert data.action_space["craft"]["none"] == (0 if version == "v1" else 1)
            assert action["craft"] in data.action_space["craft"]


def test_batch_iter_continues_its_rows_and_marks_the_boundaries(data):
    batches = list(data.batch_iter(2, 8, num_epochs=1, seed=0))
    assert len(batches) == 6 and all(
        batch[0]["pov"].shape == (2, 8, 64, 64, 3) for batch in batches
    )
    rewards, dones = (np.concatenate([batch[index] for batch in batches], 1) for index in (2, 4))
    assert ((np.diff(rewards) != 1) == dones[:, :-1]).all() and dones.any()
    assert len(np.unique(rewards)) == rewards.size
    assert (batches[0][0]["pov"][:, 1:] == batches[0][3]["pov"][:, :-1]).all()


def test_seeds_replays_and_too_few_episodes(data):
    def order(**options):
        return [
            batch[2].tolist() for batch in itertools.islice(data.batch_iter(2, 8, **options), 30)
        ]

    assert order(seed=1) == order(seed=1) != order(seed=2)
    assert {int(r) // 100 for batch in order(replays=NAMES[1:3]) for row in batch for r in row} == {
        1,
        2,
    }
    assert len(list(itertools.islice(data.batch_iter(10, 50), 20))) == 20
    with pytest.raises(ArgumentError, match="batch_size=10.*at most 4"):
        data.batch_iter(10, 5, num_epochs=1)
    with pytest.raises(UnknownNameError, match=f"'v3_playr_0-0'.*{NAMES[0]!r}"):
        data.load_data("v3_playr_0-0")


def test_the_older_iterators(data):
    windows = list(data.sarsd_iter(1, 32, include_metadata=True, replays=NAMES[:1]))
    assert [(len(window), len(window[2]), window[4][-1]) for window in windows] == [
        (6, 32, False),
        (6, 8, True),
    ]
    assert sorted(len(window[2]) for window in data.sarsd_iter(2, -1)) == sorted(LENGTHS * 2)
    seen, reward, done, action = next(data.seq_iter(1, 5))
    assert (seen["pov"].shape[0], reward.dtype, done.dtype, list(action)) == (
        5,
        np.float32,
        bool,
        ["forward"],
    )


def test_buffered_batch_iter(data):
    buffered = minerl.data.BufferedBatchIter(data, buffer_target_size=10)
    rewards = np.concatenate([batch[2] for batch in buffered.buffered_batch_iter(25, num_epochs=1)])
    assert len(set(rewards)) == len(rewards) == 100
    assert [b[3]["pov"].shape for b in buffered.buffered_batch_iter(50, num_batches=7)] == [
        (50, 64, 64, 3)
    ] * 7
    with pytest.raises(AssertionError, match="num_epochs.*num_batches"):
        buffered.buffered_batch_iter(5)


def test_finding_the_store(root, tmp_path, monkeypatch):
    monkeypatch.delenv("MINERL_DATA_ROOT", raising=False)
    with pytest.raises(ValueError, match="MINERL_DATA_ROOT"):
        minerl.data.make(ENVIRONMENT)
    assert (
        minerl.data.make(
            ENVIRONMENT, root / f"{ENVIRONMENT}.zarr", replays=NAMES[2:]
        ).get_trajectory_names()
        == NAMES[2:]
    )
    with pytest.raises(UnknownNameError, match=f"'MineRLNavigate-v0'.*{ENVIRONMENT!r}"):
        minerl.data.make("MineRLNavigate-v0", root / f"{ENVIRONMENT}.zarr")
    write_stream(tmp_path / "my data" / ENVIRONMENT / NAMES[0])
    monkeypatch.setenv("MINERL_DATA_ROOT", str(tmp_path / "my data"))
    with pytest.raises(FileNotFoundError) as caught:
        minerl.data.make(ENVIRONMENT)
    assert cli(*words_of(str(caught.value).splitlines()[1])[1:]).exit_code == 0
    assert minerl.data.make(ENVIRONMENT).get_trajectory_names() == NAMES[:1]


@linux_only
@pytest.mark.parametrize(
    "pattern",
    [
        "for _ in itertools.islice(data.batch_iter(6, 50, num_epochs=-1), 1500): pass",
        "for _ in range(200): next(iter(data.batch_iter(6, 50, num_epochs=-1)))",
        "pipelines = [make() for _ in range(100)]; del pipelines",
    ],
)
@pytest.mark.slow
def test_the_patterns_that_leak_in_minerl(root, pattern):
    python(
        f"""
        import itertools, sys, probes
        from replaytool.compat import minerl

        make = lambda: minerl.data.make({ENVIRONMENT!r}, sys.argv[1], num_workers=4)
        threads, data = probes.held()["threads"], make()
        for _ in itertools.islice(data.batch_iter(6, 50), 5): pass
        before, private = probes.held(), probes.kilobytes("RssAnon")
        {pattern}
        assert probes.held() == before and (before["threads"], before["children"]) == (threads, [])
        assert probes.kilobytes("RssAnon") - private < 20_000  # a batch is 7,400
        """,
        root,
    )


def test_arguments_that_have_no_effect_say_so(data):
    with pytest.warns(ReplayWarning, match="include_metadata") as first:
        assert len(next(data.batch_iter(2, 5, include_metadata=True))) == 5
    with pytest.warns(ReplayWarning, match="include_monitor_data") as second:
        data.load_data(NAMES[0], include_monitor_data=True)
    assert first[0].message.code == second[0].message.code == "minerl-ignored-argument"
