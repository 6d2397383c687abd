"""Plain npz files, the conventions that resemble them, and Dreamer."""

import json
import shutil

import numpy as np
import pytest
from helpers import assert_identical, cli, codes, contents, lengths, message, total, values
from numpy.testing import assert_array_equal

from replaytool import ReplayError, convert, open_store
from replaytool.sources.decoders import npy, rows

SEEN, ACTS, REWARDS = (
    np.arange(14.0).reshape(7, 2),
    np.arange(6),
    np.arange(6, dtype=np.float32) / 2,
)
LAST, THIRD = np.arange(6) == 5, np.arange(6) == 2


@pytest.fixture
def saved(tmp_path):
    def save(name="run", **arrays):
        np.savez_compressed(tmp_path / f"{name}.npz", **arrays)
        return tmp_path / f"{name}.npz"

    return save


@pytest.fixture(params=["whole", "in blocks"])
def any_block_size(request, monkeypatch):
    if request.param == "in blocks":
        monkeypatch.setattr(rows, "_MAX_BLOCK_ROWS", 2)
        monkeypatch.setattr(npy, "BLOCK_BYTES", 8)


@pytest.mark.usefixtures("any_block_size")
@pytest.mark.parametrize(
    "arrays",
    [
        {"obs": SEEN, "actions": ACTS, "rewards": REWARDS, "dones": LAST},
        {
            "Observations": np.asfortranarray(SEEN),
            "acts": ACTS,
            "rews": REWARDS[:, None],
            "terminals": LAST[:, None] * 1.0,
        },
        {
            "state": SEEN[:-1],
            "next_state": SEEN[1:],
            "action": ACTS,
            "reward": REWARDS,
            "terminated": True,
        },
        {
            "obs": SEEN[:-1],
            "obs2": SEEN[1:],
            "act": ACTS,
            "rew": REWARDS,
            "done": LAST,
            "timeouts": LAST & False,
        },
    ],
)
def test_usual_spellings_agree(saved, converted, arrays):
    store = converted(saved(**arrays))
    [episode] = store.episodes
    assert (episode.id, episode.terminated, list(store.fields)) == (
        "run",
        True,
        ["observation", "action", "reward"],
    )
    for name, expected in (
        ("observation", SEEN[:-1]),
        ("next_observation", SEEN[1:]),
        ("action", ACTS),
        ("reward", REWARDS),
    ):
        assert_identical(episode[name], expected)


def test_nesting_extras_and_the_printed_key_meanings(saved, out):
    arrays = {
        "obs/a/b": SEEN[:-1],
        "obs/c": SEEN[:-1, 0],
        "actions": ACTS,
        "logp": REWARDS,
        "seed": 7,
    }
    printed = cli(
        "convert", saved(**arrays, infos=np.array([{}] * 6), dones=LAST, truncated=LAST), out
    ).stdout
    for meaning in (
        "obs/a/b -> observation/a/b",
        "logp -> info/logp",
        "seed -> metadata",
        "infos -> left out (pickled",
    ):
        assert meaning in printed
    [episode] = open_store(out).episodes
    assert (episode.metadata, episode.final_observation, episode.truncated) == (
        {"seed": 7},
        None,
        True,
    )


@pytest.mark.usefixtures("any_block_size")
@pytest.mark.parametrize(
    ("arrays", "finals"),
    [
        ({"obs": np.arange(6), "dones": THIRD}, [None, None]),
        ({"obs": np.arange(7), "dones": THIRD}, [None, 6]),
        ({"obs": [0, 1, 2, 30, 3, 4, 5, 60], "dones": THIRD | LAST}, [30, 60]),
        ({"obs": np.arange(6), "next_obs": [1, 2, 30, 4, 5, 60], "timeouts": THIRD}, [30, 60]),
        ({"obs": np.arange(6), "next_obs": [1, 2, 30, 4, 5, 60]}, [30, 60]),
        ({"obs": np.arange(6), "episode_starts": np.arange(6) % 3 == 0}, [None, None]),
        ({"obs": np.arange(6), "not_done": 1.0 - THIRD[:, None]}, [None, None]),
        ({"obs": np.arange(6), "dones_float": 1.0 * THIRD}, [None, None]),
        ({"obs": np.arange(6), "episode_ends": [3, 6]}, [None, None]),
        ({"obs": [0, 1, 2, 30, 3, 4, 5, 60], "traj_lengths": [3, 3]}, [30, 60]),
        ({"obs": np.arange(6), "episode_id": list("aaabbb")}, [None, None]),
    ],
)
def test_a_flat_file_splits_into_episodes(saved, converted, arrays, finals):
    store = converted(saved(actions=ACTS, rewards=REWARDS, **arrays))
    assert [each.id for each in store.episodes] == ["run/episode_0", "run/episode_1"]
    assert [each["observation"].tolist() for each in store.episodes] == [[0, 1, 2], [3, 4, 5]]
    assert [(each.final_observation or {}).get("observation") for each in store.episodes] == finals


def test_a_decaying_epsilon_is_no_episode_id(saved, converted):
    assert lengths(converted(saved(obs=SEEN, actions=ACTS, eps=REWARDS[::-1]))) == [6]


@pytest.mark.parametrize("index", [{"episode_ends": [3, 7]}, {"lengths": [6]}, {"episode": 3}])
def test_an_index_that_does_not_split_the_steps_is_metadata(saved, converted, index):
    [episode] = converted(saved(obs=SEEN, actions=ACTS, **index)).episodes
    assert (len(episode), episode.metadata) == (6, index)


def test_a_stack_of_episodes_is_not_silently_taken_for_one(saved, out):
    file = saved(obs=np.ones((3, 6, 2)), actions=np.ones((3, 5)), rewards=np.ones((3, 5)))
    convert(file, out)
    assert lengths(store := open_store(out)) == [5, 5, 5]
    assert "--time-axis 0" in message(store, "time-axis")


def test_one_step_episodes_are_kept_with_a_warning(saved, out):
    file = saved(obs=SEEN[:-1], actions=ACTS, terminals=ACTS < 4, timeouts=LAST)
    report = convert(file, out)
    assert len(report.warnings) == 1
    assert "--split-on timeouts" in message(report, "one-step-episodes")
    assert lengths(open_store(out)) == [1, 1, 1, 1, 2]
    convert(file, out, overwrite=True, split_on="timeouts")
    assert lengths(open_store(out)) == [6]


def test_splitting_on_timeouts_is_not_suggested_for_a_file_that_has_none(saved, out):
    report = convert(saved(obs=SEEN[:-1], actions=ACTS, terminals=ACTS < 4), out)
    assert "--split-on none" in message(report, "one-step-episodes")
    assert not any("--split-on timeouts" in entry.text for entry in report.messages)


@pytest.mark.parametrize(
    ("arrays", "facts"),
    [
        ({"obs": SEEN[:4], "actions": ACTS}, "6 steps.*6 or 7 rows.* 4"),
        ({"obs/a": SEEN, "obs/b": SEEN[:6], "actions": ACTS}, "/a' has 7.*/b' has 6"),
        (
            {"obs": SEEN, "actions": ACTS, "rewards": REWARDS[:5]},
            "'actions' has 6.*'rewards' has 5",
        ),
        ({"obs": np.array([{}] * 6), "actions": ACTS}, "'obs'.*empty dicts.*--map observation="),
        (
            {"obs": SEEN, "observations": SEEN, "actions": ACTS},
            "'obs'.*'observations'.*--map info/",
        ),
        ({"timesteps": ACTS, "results": REWARDS}, "'timesteps'.*'results'"),
        ({"obs": SEEN, "actions": ACTS, "dones": LAST[:4]}, "'dones'.*4 rows.*6 steps"),
        ({"obs": SEEN, "actions": ACTS, "dones": np.eye(6, 3)}, r"'dones'.*\(6, 3\).*--time-axis"),
        ({"obs": SEEN, "actions": ACTS, "done": "False"}, "'done'.*<U5(?!.*--time-axis)"),
        ({"obs": SEEN, "actions": ACTS, "dones": np.where(THIRD, np.nan, 0)}, "'dones'.*NaN"),
        ({"obs": SEEN, "actions": ACTS.astype("V8")}, "V8"),
        ({"obs": SEEN[:0], "actions": ACTS[:0]}, "no steps.*'actions' has 0"),
    ],
)
def test_bad_files(saved, out, arrays, facts):
    with pytest.raises(ReplayError, match=f"(?s)run.npz.*{facts}") as caught:
        convert(saved(**arrays), out)
    # The file is intact, so saving or downloading it again could not help.
    assert "it again" not in str(caught.value)


@pytest.mark.usefixtures("any_block_size")
def test_a_flipped_bit_fails_the_zips_checksum_even_with_skip_bad(tmp_path, converted):
    (data := tmp_path / "data").mkdir()
    for name in "ab":
        np.savez(
            data / name,
            obs=np.full((3000, 2), 7.0),
            actions=np.arange(3000),
            logp=np.full(3001, 9.0),
        )
    damaged = (
        (data / "a.npz").read_bytes().replace(np.float64(9).tobytes(), np.float64(8).tobytes(), 1)
    )
    (data / "a.npz").write_bytes(damaged)
    assert [each.id for each in converted(data, skip_bad=True).episodes] == ["b"]


def test_ogbench_terminals_mark_final_observations(saved, converted):
    path = saved("maze-val", observations=np.arange(6), actions=ACTS, terminals=THIRD | LAST)
    store = converted(path)
    assert [each["next_observation"].tolist() for each in store.episodes] == [[1, 2], [4, 5]]
    assert store.episodes[0].metadata == {"split": "validation"} and "--format npz" in message(
        store, "ogbench-alignment"
    )
    assert lengths(converted(path, format="npz")) == [3, 3]


def test_a_stable_baselines_expert_file(saved, converted):
    starts = np.arange(6) % 4 == 0
    store = converted(
        saved(
            obs=SEEN[:-1],
            actions=ACTS[:, None],
            rewards=REWARDS,
            episode_starts=starts,
            episode_returns=[3, 4.5],
        )
    )
    assert [each.total_reward for each in store.episodes] == [3, 4.5]
    assert store.conversions[0]["sources"][0]["format"] == "stable-baselines"
    assert not store.conversions[0]["warnings"]


def test_a_stable_baselines_ring_buffer(saved, converted):
    time = np.array([4, 5, 2, 3])[:, None] + [0, 100]
    ring = {
        "observations": time[..., None],
        "next_observations": time[..., None] + 1,
        "actions": time[..., None],
    }
    ring |= {"rewards": time * 1.0, "dones": np.isin(time, [3, 104]), "timeouts": time == 104}
    unordered = converted(saved(**ring))  # only the observations show where the ring is cut
    assert lengths(unordered) == [2, 2, 1, 1, 2] and "unflagged-resets" in codes(unordered)
    store = converted(saved(**ring, pos=2, full=True))
    assert [each["reward"].tolist() for each in store.episodes] == [
        [2, 3],
        [4, 5],
        [102, 103, 104],
        [105],
    ]
    assert (store.episodes[0].terminated, store.episodes[2].truncated) == (True, True)


def test_an_imitation_file(saved, converted):
    store = converted(
        saved(obs=[0, 1, 20, 2, 3, 4, 5, 60], acts=ACTS, indices=[2], terminal=[True, False])
    )
    assert values(store, "observation").tolist() == ACTS.tolist()
    assert values(store, "next_observation").tolist() == [1, 20, 3, 4, 5, 60]


@pytest.mark.usefixtures("any_block_size")
@pytest.mark.parametrize("folder", ["v2_episodes", "v3_chunks"])
def test_dreamer_agrees_with_the_environments_own_log(corpus, converted, folder):
    dreamer = corpus / "datasets/generated/dreamer"
    log = json.loads((dreamer / "env_side_log.json").read_bytes())[folder]
    expected = json.loads((corpus / "datasets/expected.json").read_bytes())[
        f"generated/dreamer/{folder}"
    ]
    store = converted(dreamer / folder)
    assert lengths(store) == expected["lengths_first20"]
    assert total(store, "action") == expected["action_sum_taken_only"]
    assert sum(each.terminated for each in store.episodes) == expected["terminated_episodes"]
    assert set(store.fields) == {"observation/vector", "observation/image", "action", "reward"}
    for episode in store.episodes:
        seen = np.vstack(
            [episode["observation/vector"], episode.final_observation["observation/vector"]]
        )
        [truth] = [each for each in log if np.allclose(each["obs"][0], seen[0])]
        assert_array_equal(seen, np.float32(truth["obs"]))
        assert episode["action"].argmax(1).tolist() == truth["actions"]
        assert episode["reward"].tolist() == truth["rewards"]
        assert episode.terminated == bool(truth.get("terminated"))
        assert episode.truncated == bool(truth.get("truncated") and not truth.get("terminated"))


def test_dreamer_chunks_are_cut_to_their_stated_length_and_may_be_damaged(
    corpus, tmp_path, converted
):
    original = corpus / "datasets/generated/dreamer/v3_chunks"
    (padded := tmp_path / "padded").mkdir()
    for path in original.iterdir():
        with np.load(path) as chunk:
            np.savez(
                padded / path.name,
                **{k: np.concatenate([v, np.ones_like(v)]) for k, v in chunk.items()},
            )
    whole = converted(original)
    assert contents(converted(padded)) == contents(whole)
    sorted(padded.iterdir())[-1].write_bytes(b"PK")
    rest = contents(converted(padded, skip_bad=True))
    assert 0 < len(rest) < 12 and all(each in contents(whole) for each in rest)


def test_dreamer_files_are_never_taken_for_plain_ones(corpus, tmp_path, saved, converted, out):
    dreamer = corpus / "datasets/generated/dreamer"
    shutil.copy(sorted((dreamer / "v2_episodes").iterdir())[0], tmp_path / "renamed.npz")
    assert lengths(converted(tmp_path / "renamed.npz")) == [12]
    shutil.copy(next((dreamer / "v3_chunks").iterdir()), tmp_path / "chunk.npz")
    with pytest.raises(ReplayError, match="chunk.npz: .*name"):
        convert(tmp_path / "chunk.npz", out)
    arrays = {"observation": SEEN[:-1], "action": ACTS, "reward": REWARDS, "discount": 1.0 - LAST}
    with pytest.raises(ReplayError, match="--format dreamer-v2"):
        convert(saved(**arrays), out)
    for store in (
        converted(saved(**arrays), format="dreamer-v2"),
        converted(saved("episode_0_5", **arrays)),
    ):
        assert values(store, "action").tolist() == [1, 2, 3, 4, 5] and store.episodes[0].terminated
    crafter = saved(
        "20220101T000000-ach1-len5",
        image=SEEN[:-1],
        action=ACTS,
        reward=REWARDS,
        done=LAST,
        achievement_x=ACTS,
    )
    assert list(converted(crafter).fields) == [
        "observation/image",
        "action",
        "reward",
        "info/achievement_x",
    ]


@pytest.mark.usefixtures("any_block_size")
@pytest.mark.parametrize("row", range(1, 6))
def test_an_unflagged_break_ends_an_episode_wherever_the_blocks_are_cut(saved, converted, row):
    seen = SEEN + 100 * (np.arange(7) >= row)[:, None]
    following = np.concatenate([SEEN[1 : row + 1], seen[row + 1 :]])
    store = converted(saved(obs=seen[:6], next_obs=following, actions=ACTS))
    assert lengths(store) == [row, 6 - row]
    assert_array_equal(values(store, "next_observation"), following)


DREAMED = {"action": np.arange(4), "reward": np.arange(4.0), "discount": [1, 1, 1, 0]}


def test_dreamers_dict_observations_stay_together(saved, converted):
    seen = {"observation": np.arange(4), "goal": np.arange(20, 24), "image": np.array([{}] * 4)}
    store = converted(saved("a-4", **DREAMED, **seen))
    assert values(store, "observation/goal").tolist() == [20, 21, 22]
    assert store.episodes[0].final_observation == {
        "observation/goal": 23,
        "observation/observation": 3,
    }
    assert "'image'" in message(store, "left-out") and "pickled" in message(store, "left-out")


def test_a_lone_observation_keeps_its_name_beside_a_skill(saved, converted):
    store = converted(saved("a-4", **DREAMED, observation=np.arange(4), skill=np.arange(4)))
    assert list(store.fields) == ["observation", "action", "reward", "info/discount", "info/skill"]


def test_dreamers_latents_are_no_observations(saved, converted):
    t = np.arange(4)
    marks = {"is_first": t == 0, "is_last": t == 3, "is_terminal": t == 3}
    name = f"20240601T120000F000001-{'a' * 22}-{'0' * 22}-4"
    store = converted(saved(name, **marks, vector=t, action=t, reward=t, deter=t, stoch=t))
    assert list(store.fields) == ["observation/vector", "action", "reward"]
    assert "'deter', 'stoch'" in message(store, "left-out")


def test_a_cut_off_file_among_ogbenchs_is_named(saved, tmp_path, out):
    whole = saved("a-v0", observations=SEEN[:6], actions=ACTS, terminals=THIRD | LAST)
    (tmp_path / "a-val.npz").write_bytes(whole.read_bytes()[:200])
    with pytest.raises(ReplayError, match="a-val.npz: .*cut off"):
        convert(tmp_path, out)
    report = convert(tmp_path, out, skip_bad=True)
    assert (report.formats, report.num_episodes, report.num_steps) == (["ogbench"], 2, 4)


def test_a_file_of_another_type_is_not_called_damaged(tmp_path, out):
    with open(tmp_path / "a.npz", "wb") as file:
        np.save(file, SEEN)
    with pytest.raises(ReplayError, match="a.npz: .*File is not a zip file") as caught:
        convert(tmp_path / "a.npz", out)
    assert "damaged" not in str(caught.value)


def test_a_mask_of_actions_is_one_of_dreamers_observations(saved, converted):
    store = converted(saved("a-4", **DREAMED, image=np.arange(4), action_mask=np.arange(10, 14)))
    assert values(store, "observation/action_mask").tolist() == [10, 11, 12]


def test_an_ogbench_episode_of_one_row_is_reported_and_keeps_its_number(saved, converted):
    terminals = np.isin(ACTS, [2, 3, 5])
    path = saved("maze-v0", observations=np.arange(6), actions=ACTS, terminals=terminals)
    store = converted(path)
    assert [each.id for each in store.episodes] == ["maze-v0/episode_0", "maze-v0/episode_2"]
    assert codes(store)["empty-episodes"] == 1
    assert "empty-episodes" not in codes(converted(path, include=["*/episode_2"]))


def test_an_ogbench_file_may_have_other_arrays_if_the_format_is_given(saved, converted):
    others = {"rewards": REWARDS, "masks": ACTS % 2}
    path = saved(observations=np.arange(6), actions=ACTS, terminals=THIRD | LAST, **others)
    store = converted(path, format="ogbench")
    assert values(store, "reward").tolist() == [0, 0.5, 1.5, 2]
    assert values(store, "info/masks").tolist() == [0, 1, 1, 0]
