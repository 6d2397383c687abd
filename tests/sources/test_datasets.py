"""Converting the corpus's Minari, D4RL, robomimic, diffusion_policy and LeRobot datasets."""

import json
import shutil
import stat

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import contents, lengths, message, total, values
from numpy.testing import assert_allclose, assert_array_equal

from replaytool import ReplayError, convert, create_store, open_store
from replaytool.sources.decoders import rows
from replaytool.sources.formats import lerobot

PUSHT = "samples/diffusion_policy/pusht_cchi_v7_replay.zarr"


@pytest.fixture
def datasets(corpus):
    return corpus / "datasets"


@pytest.fixture
def expected(datasets):
    return json.loads((datasets / "expected.json").read_bytes())


@pytest.fixture
def copied(datasets, tmp_path):
    def copy(path):
        target = shutil.copytree(datasets / path, tmp_path / path.rpartition("/")[2])
        for entry in [target, *target.rglob("*")]:
            entry.chmod(entry.stat().st_mode | stat.S_IWUSR)
        return target

    return copy


def field_of(key):
    head, slash, rest = key.replace(".", "/").partition("/")
    names = {
        "observations": "observation",
        "obs": "observation",
        "actions": "action",
        "observation": "observation",
    }
    names |= {
        "next_observations": "next_observation",
        "next_obs": "next_observation",
        "action": "action",
    }
    return names[head] + slash + rest if head in names else f"observation/{key}"


@pytest.mark.parametrize("kind", ["minari", "d4rl", "robomimic", "diffusion_policy", "lerobot"])
@pytest.mark.slow
def test_every_dataset_matches_what_its_library_reads(datasets, expected, converted, kind):
    paths = [path for path in expected if f"/{kind}/" in path]
    assert paths
    for path in paths:
        truth, options = expected[path], {}
        if "partial" in path:
            options = {"skip_bad": True, "fields": ["observation/state", "action"]}
        store = converted(datasets / path, **options)
        # antmaze flags every step at the goal as terminal, while the trajectory continues.
        stated = truth.get("lengths_if_split_on_timeouts_only", truth["lengths_first20"])
        assert (store.num_steps, lengths(store)[:20]) == (truth["transitions"], stated), path
        assert store.num_episodes == (len(stated) if "antmaze" in path else truth["episodes"]), path
        if truth["reward_sum"] is None:
            assert "reward" not in store.fields
        else:
            assert sum(episode.total_reward for episode in store.episodes) == pytest.approx(
                truth["reward_sum"]
            ), path
        for key, stated_sum in truth.get(
            "observation_sums_without_final", truth["observation_sums"]
        ).items():
            lossy = key.endswith(("gray", "image")) or "stillimage" in path
            found = values(store, field_of(key)).sum(dtype=np.float64)
            assert found == pytest.approx(stated_sum, rel=1e-2 if lossy else 1e-9), (path, key)
        assert total(store, "action") == pytest.approx(sum(truth["action_sums"].values())), path
        if kind == "minari":
            assert (
                sum(episode.terminated for episode in store.episodes)
                == truth["terminated_episodes"]
            ), path
            assert (
                sum(episode.truncated for episode in store.episodes) == truth["truncated_episodes"]
            ), path
            assert all(episode.final_observation for episode in store.episodes)
        if kind == "d4rl" and "antmaze" not in path:
            assert (
                sum(episode.terminated for episode in store.episodes) == truth["terminal_rows"]
            ), path


@pytest.mark.parametrize("name", ["cartpole", "dictimage"])
@pytest.mark.slow
def test_minaris_three_storage_formats_agree(datasets, copied, converted, name):
    hdf5, arrow = (
        converted(datasets / f"generated/minari/{name}/{kind}-v0") for kind in ("hdf5", "arrow")
    )
    assert contents(arrow, ids=False) == contents(hdf5, ids=False)
    assert arrow.episodes[1].metadata == hdf5.episodes[1].metadata
    folder = copied(f"generated/minari/{name}/arrow-v0")
    for path in folder.rglob("*.arrow"):
        pq.write_table(
            pa.ipc.open_file(pa.BufferReader(path.read_bytes())).read_all(),
            path.with_suffix(".parquet"),
        )
        path.unlink()
    assert contents(converted(folder / "data")) == contents(arrow)


def test_a_long_arrow_episode_has_several_record_batches(tmp_path, converted):
    (folder := tmp_path / "long-v0/data/0").mkdir(parents=True)
    (folder.parent / "metadata.json").write_text("{}")
    steps = np.arange(40_001)
    columns = {"observations": steps, "actions": steps, "rewards": steps * 1.0}
    table = pa.table(columns | {"terminations": steps == 39_999, "truncations": steps < 0})
    with pa.ipc.new_file(folder / "part-0.arrow", table.schema) as writer:
        writer.write_table(table, max_chunksize=32_768)
    [episode] = converted(tmp_path / "long-v0").episodes
    assert_array_equal(episode["action"], steps[:-1])
    assert episode.terminated and episode.final_observation == {"observation": 40_000}


def test_minari_with_missing_or_odd_episodes(copied, converted, out):
    folder = copied("generated/minari/cartpole/hdf5-v0")
    with h5py.File(folder / "data/main_data.hdf5", "a") as file:
        del file["episode_3/actions"], file["episode_11"]
        observations = file["episode_0/observations"][:-1]
        del file["episode_0/observations"]
        file["episode_0/observations"] = observations
    with pytest.raises(ReplayError, match="metadata.json: .*12 episodes.* 11"):
        convert(folder, out)
    store = converted(folder, skip_bad=True)
    assert store.num_episodes == 10 and store.episodes[0].final_observation is None
    assert "episode_3" in store.conversions[0]["skipped"][1]


def test_d4rl_says_its_rule_and_offers_the_other(datasets, converted, monkeypatch):
    path = datasets / "samples/d4rl/antmaze-medium-diverse-v0.hdf5"
    store = converted(path)
    assert "--split-on both" in message(store, "guessed-split-on-timeouts")
    assert values(store, "info/terminal").sum() == 3
    assert lengths(converted(path, split_on="both")) == [65, 1, 1]
    hopper = converted(datasets / "samples/d4rl/hopper_medium-v2.hdf5")
    assert not any("metadata" in name or "policy" in name for name in hopper.fields)
    monkeypatch.setattr(rows, "_MAX_BLOCK_ROWS", 47)  # so that an episode ends with a block
    assert contents(converted(datasets / "samples/d4rl/hopper_medium-v2.hdf5")) == contents(hopper)


@pytest.fixture
def flat(tmp_path):
    with h5py.File(tmp_path / "flat.hdf5", "w") as file:
        file.update(observations=np.arange(10), actions=np.arange(10), terminals=np.arange(10) == 1)
        file["rewards"] = np.ones(10)
    return tmp_path / "flat.hdf5"


def test_d4rl_without_timeouts_asks_for_the_limit(flat, converted, out):
    with pytest.raises(ReplayError, match="--max-episode-steps"):
        convert(flat, out)
    store = converted(flat, max_episode_steps=3)
    assert [(len(e), e.terminated, e.truncated) for e in store.episodes] == [
        (2, 1, 0),
        (3, 0, 1),
        (3, 0, 1),
        (2, 0, 0),
    ]
    assert store.episodes[1].final_observation is None


@pytest.mark.parametrize("kind", ["link", "storage"])
def test_hdf5_reads_nothing_outside_its_file(flat, tmp_path, out, kind):
    (tmp_path / "secret").write_bytes(bytes(80))
    with h5py.File(flat, "a") as file:
        if kind == "link":
            file["infos/x"] = h5py.ExternalLink(str(tmp_path / "secret"), "/x")
        else:
            file.create_dataset(
                "infos/x", (10,), "i8", external=[(str(tmp_path / "secret"), 0, 80)]
            )
    with pytest.raises(ReplayError, match="flat.hdf5: .*'(infos/)?x'.*not followed"):
        convert(flat, out, split_on="terminals")


def test_robomimic_masks_become_metadata(datasets, tmp_path, converted):
    path = shutil.copyfile(datasets / "samples/robomimic/lift_low_dim.hdf5", tmp_path / "lift.hdf5")
    with h5py.File(path, "a") as file:
        file.pop("mask", None)
        file.update(
            {
                "mask/train": np.array([b"demo_1", b"demo_9"]),
                "mask/all": np.array([b"demo_0", b"demo_1"]),
            }
        )
        file["data"].attrs["env_args"] = json.dumps(
            {"env_name": "Lift", "env_kwargs": {"control_freq": 20}}
        )
    store = converted(path)
    assert [episode.metadata["masks"] for episode in store.episodes] == [["all"], ["all", "train"]]
    assert store.fps == 20 and values(store, "info/done").sum() == 10


def test_diffusion_policy_zipped_or_partly_there(datasets, copied, tmp_path, converted, out):
    folder = copied(PUSHT)
    archive = shutil.make_archive(str(folder), "zip", folder)
    assert contents(converted(archive)) == contents(converted(datasets / PUSHT))
    (folder / "data/state/3.0").write_bytes((folder / "data/state/3.0").read_bytes()[:-20])
    with pytest.raises(ReplayError, match="state.3.0: .*cut off"):
        convert(folder, out)
    (folder / "data/action/1.0").unlink()
    with pytest.raises(ReplayError, match="action.1.0: .*missing"):
        convert(folder, out)
    assert converted(folder, skip_bad=True).num_episodes == 202
    meta = folder / "data/state/.zarray"
    meta.write_text(json.dumps(json.loads(meta.read_bytes()) | {"filters": [{"id": "pickle"}]}))
    with pytest.raises(ReplayError, match="codec 'pickle'"):
        convert(folder, out)


def rebuilt(store, path, name):
    with create_store(path) as writer:
        for episode in store.episodes:
            writer.add_episode({"action": episode[name]})
    return open_store(path)


def test_padded_windows_match_diffusion_policys_sampler(datasets, expected, converted, out):
    store = rebuilt(converted(datasets / PUSHT), out, "action")
    for setting, truth in expected[PUSHT]["sampler"].items():
        length, before, after = (int(part.split("=")[1]) for part in setting.split(","))
        sequences = store.sequences(length, pad=(before, after))
        assert len(sequences) == truth["windows"]
        assert (
            sum(b["action"].sum(dtype=float) for b in sequences.batches(999))
            == truth["action_sum_all_windows"]
        )
        assert sequences[0]["action"][:16, 0].tolist() == truth["first_window_action_x"]
        assert sequences[-1]["action"][-16:, 0].tolist() == truth["last_window_action_x"]


def test_offsets_match_lerobots_windows(expected, out):
    truth = expected["generated/lerobot/v30"]
    with create_store(out) as writer:
        for part in np.split(np.arange(34), np.cumsum(truth["lengths_first20"])[:-1]):
            writer.add_episode({"action": part})
    sequences = open_store(out).sequences(1, offsets={"action": [-1, 0, 1, 2]})
    for anchor, window in truth["read_back_with_library"]["windows"].items():
        sample = sequences[int(anchor)]
        assert (sample["action"].tolist(), (~sample["mask/action"]).tolist()) == (
            window["rows"],
            window["is_pad"],
        )


def test_lerobot_versions_agree_and_frames_match_rows(datasets, expected, converted, monkeypatch):
    old, new = (converted(datasets / f"generated/lerobot/{version}") for version in ("v21", "v30"))
    for store in (old, new):
        assert_allclose(
            values(store, "observation/images/cam").mean(axis=(1, 2, 3)),
            20 + 6 * np.arange(34),
            atol=2,
        )
        assert (
            values(store, "observation/images/wrist").sum()
            == expected["generated/lerobot/v30"]["read_back_with_library"]["wrist_uint8_sum"]
        )
        assert [set(values(store.select([n]), "info/task")) for n in range(3)] == [
            set(e.metadata["tasks"]) for e in store.episodes
        ]
    assert old.fields == new.fields and new.fps == 10
    assert (
        contents(converted(datasets / "generated/lerobot/v30", include="episode_2"))
        == contents(new)[2:]
    )
    monkeypatch.setattr(lerobot, "_STEPS_PER_TASK", 1)
    assert contents(converted(datasets / "generated/lerobot/v30")) == contents(new)


@pytest.mark.slow
def test_a_partial_lerobot_download_says_what_is_missing(datasets, expected, converted, out):
    path = "samples/lerobot/v21_g1_partial"
    with pytest.raises(
        ReplayError,
        match="99 of 100 episodes.*data/chunk-000/episode_000000.parquet",
    ):
        convert(datasets / path, out)
    [episode] = converted(datasets / path, skip_bad=True, fields="observation/images").episodes
    [video] = expected[path]["videos_present"].values()
    assert len(episode) == video["frames"]
    assert_allclose(
        episode["observation/images/cam_high"][:40].mean(axis=(1, 2, 3)),
        video["first_frame_means"],
        atol=0.01,
    )


@pytest.mark.parametrize(
    ("change", "pattern"),
    [
        (
            {"data_path": "../outside/{episode_index}.parquet"},
            "'../outside/0.parquet'.*outside.*'data_path'",
        ),
        ({"video_path": "/etc/{video_key}"}, "'/etc/.*outside.*'video_path'"),
        ({"data_path": "{episode_index.__class__}"}, "__class__.*placeholder.*'data_path'"),
        ({"data_path": "{episode_index:999999999d}"}, "999999999d.*placeholder.*'data_path'"),
        ({"storage_format": "lance"}, "'lance'.*Parquet"),
        ({"total_episodes": 4}, "4 episodes.*meta/episodes.* 3"),
        ({"codebase_version": "v1.6"}, "'v1.6'.*v2"),
    ],
)
def test_lerobot_metadata_is_not_trusted(copied, out, change, pattern):
    info = copied("generated/lerobot/v21") / "meta/info.json"
    info.write_text(json.dumps(json.loads(info.read_bytes()) | change))
    with pytest.raises(ReplayError, match=f"info.json: .*{pattern}"):
        convert(info.parents[1], out)


def test_a_lerobot_clone_without_lfs(copied, converted, out):
    folder = copied("generated/lerobot/v21")
    next(folder.rglob("episode_000001.mp4")).write_text(
        "version https://git-lfs.github.com/spec/v1\n"
    )
    with pytest.raises(ReplayError, match="episode_000001.mp4: .*Git LFS pointer"):
        convert(folder, out)
    assert lengths(converted(folder, skip_bad=True)) == [12, 17]
