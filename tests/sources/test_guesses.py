"""A guess that reorders, drops, splits or inverts values needs proof from the data."""

import errno
import json
import pickle
import shutil

import numpy as np
import pytest
from helpers import codes, contents, lengths, message, pictures, values
from layouts import SPELLINGS, flat, joined, save_hdf5, tuples, walks
from numpy.testing import assert_array_equal
from PIL import Image

from replaytool import ReplayError, convert, inspect
from replaytool.errors import DiskError
from replaytool.sources.base import Format, Task

EPISODES = walks([6, 9, 7], 0)
STEPS = flat(SPELLINGS[0], EPISODES)


@pytest.fixture
def random():
    return np.random.default_rng(0)


@pytest.mark.parametrize("time_axis", [None, 0])
@pytest.mark.parametrize("has_reward", [True, False])
@pytest.mark.parametrize(("channels", "num_actions"), [(3, 2), (4, 3), (2, 1)])
def test_channels_are_not_time(
    saved_tree, converted, random, channels, num_actions, has_reward, time_axis
):
    frames = random.integers(0, 256, (30, channels, 12, 12), np.uint8)
    arrays = {"obs": frames, "action": random.random((30, num_actions))}
    if has_reward:
        arrays["reward"] = np.ones(30)
    store = converted(saved_tree(arrays), time_axis=time_axis)
    assert lengths(store) == [30]
    assert_array_equal(values(store, "observation"), frames)


@pytest.mark.parametrize("time_axis", [None, 0])
@pytest.mark.parametrize("channels", [(), (3,)])
def test_the_smooth_rows_of_an_image_are_not_time(
    saved_tree, converted, random, channels, time_axis
):
    ramps = random.integers(0, 100, (9, 1, 32, *channels)).T + 4 * np.arange(32)[:, None]
    frames = ramps.T.astype(np.uint8)
    store = converted(saved_tree({"frames": frames}, "a.npz"), time_axis=time_axis)
    assert_array_equal(store.episodes[0]["observation"], frames)


def test_lengths_that_differ_by_one_need_other_evidence(saved_tree, converted, random):
    arrays = {"obs": random.random((40, 5, 3)), "action": random.random((40, 4))}
    store = converted(saved_tree(arrays, "a.npz"))
    assert lengths(store) == [40] and "--time-axis 1" in message(store, "ambiguous-time-axis")
    seen = np.stack([np.r_[each[0], each[3][-1:]] for each in walks([8] * 5, 0)])
    arrays = {"obs": seen, "action": random.integers(0, 3, (5, 8))}
    assert lengths(converted(saved_tree(arrays))) == [8] * 5


def shuffled_steps(random, flags):
    return [(random.random(4), 1, 0.5, random.random(4), flag) for flag in flags]


def test_bools_that_are_mostly_true_are_not_inverted(saved_tree, converted, random):
    done = [True, True, False] * 10
    assert "done=~4" in message(converted(saved_tree(shuffled_steps(random, done))), "mostly-done")
    assert (
        values(converted(saved_tree(shuffled_steps(random, done))), "terminated").tolist() == done
    )


def test_numbers_that_are_mostly_one_need_the_users_choice(saved_tree, converted, random, out):
    path = saved_tree(shuffled_steps(random, [1.0, 1.0, 0.0] * 10))
    with pytest.raises(ReplayError, match="next_observation=3.*done=4.*done=~4"):
        convert(path, out)
    given = {"observation": 0, "action": 1, "reward": 2, "next_observation": 3}
    for source, expected in (("4", [True, True, False]), ("~4", [False, False, True])):
        store = converted(path, map=given | {"done": source})
        assert values(store, "terminated").tolist() == expected * 10


@pytest.mark.parametrize("sizes", [[20], [6, 9, 7]])
@pytest.mark.parametrize("has_next", [True, False])
def test_a_mask_is_inverted_where_the_states_show_it(saved_tree, converted, sizes, has_next):
    steps = [
        (s, a, r, n, 1.0 - d) if has_next else (s, a, r, 1.0 - d)
        for s, a, r, n, d in tuples(joined(walks(sizes, 0)))
    ]
    store = converted(saved_tree(steps))
    assert lengths(store) == sizes and all(episode.terminated for episode in store.episodes)


def test_a_failed_sensor_is_not_padding(saved_tree, converted):
    seen = STEPS["obs"].copy()
    seen[-4:] = np.nan
    store = converted(saved_tree({"obs": seen, "action": STEPS["action"]}))
    assert store.num_steps == 22


def test_an_unwritten_row_is_not_a_final_observation(saved_tree, converted):
    seen, actions = np.zeros((31, 3)), np.zeros((30, 2))
    seen[:6], actions[:6] = EPISODES[0][:2]
    arrays = {"obs": seen, "action": actions, "size": 6}
    assert converted(saved_tree(arrays)).episodes[0].final_observation is None
    seen[6] = 5
    assert (converted(saved_tree(arrays)).episodes[0].final_observation["observation"] == 5).all()


@pytest.mark.parametrize(("cells", "is_kept"), [([9, 5, 9, 4, 5], True), ([9, 8, 9, 8, 7], False)])
def test_an_episode_may_end_where_it_began(saved_tree, converted, cells, is_kept):
    """Only the first of these shows that an ordinary step leads from the last cell to the start."""
    seen = np.tile(cells, 3)
    arrays = {"obs": seen, "next_obs": np.roll(seen, -1), "action": np.ones(15, np.int64)}
    store = converted(saved_tree(arrays | {"truncated": np.arange(15) % 5 == 4}))
    assert [each.final_observation is not None for each in store.episodes] == [is_kept] * 3


def test_positions_are_not_guessed_after_map(saved_tree, converted):
    steps = [(s, np.ones(2), r) for s, _, r, _, _ in tuples(joined(EPISODES))]
    store = converted(saved_tree(steps), map={"observation": 0, "reward": 2})
    assert set(store.fields) == {"observation", "reward", "info/1"}


def test_a_mapped_id_may_have_any_name(saved_tree, converted):
    arrays = {"obs": STEPS["obs"], "action": STEPS["action"]}
    path = saved_tree(arrays | {"restarts": np.repeat([0, 1, 2], [6, 9, 7])})
    assert lengths(converted(path, map={"episode": "restarts"})) == [6, 9, 7]


def test_strided_slices(saved_tree, converted):
    path = saved_tree({"tokens": np.arange(12), "wide": np.arange(24).reshape(4, 6)})
    given = {"observation": "tokens[::3]", "action": "tokens[1::3]", "info/odd": "wide[1:5:2]"}
    store = converted(path, map=given)
    assert values(store, "observation").tolist() == [0, 3, 6, 9]
    assert values(store, "action").tolist() == [1, 4, 7, 10]
    assert values(store, "info/odd")[1].tolist() == [7, 9]


def test_a_replay_may_be_named_like_weights(saved_tree, converted):
    steps = {key: STEPS[key] for key in ("obs", "action", "reward")}
    saved_tree(steps, "runs/human.pkl")
    folder = saved_tree(steps, "runs/expert_policy.pkl").parent
    (folder / "actor.pt").write_bytes(pickle.dumps({"layer.weight": np.ones(3)}))
    store = converted(folder)
    assert lengths(store) == [22, 22] and "actor.pt" in message(store, "ignored-files")


def test_the_same_arrays_give_the_same_store_in_any_container(tmp_path, saved_tree, converted):
    arrays = {"observations": STEPS["obs"], "actions": STEPS["action"], "terminals": STEPS["done"]}
    save_hdf5(tmp_path / "run.h5", arrays)
    paths = saved_tree(arrays), saved_tree(arrays, "run.npz"), tmp_path / "run.h5"
    first, *others = (contents(converted(path)) for path in paths)
    assert others == [first, first]


def test_ogbench_is_recognised_by_the_length_of_its_episodes(saved_tree, converted):
    arrays = {"observations": np.ones((402, 2)), "actions": np.ones((402, 2))}
    path = saved_tree(arrays | {"terminals": np.arange(402) % 201 == 200}, "renamed.npz")
    assert lengths(converted(path)) == [200, 200]


@pytest.mark.parametrize("suffix", ["pkl", "npz"])
def test_an_info_field_that_one_file_lacks_is_left_out(saved_tree, converted, suffix):
    saved_tree(STEPS | {"speed": np.ones(22)}, f"runs/a.{suffix}")
    store = converted(saved_tree(STEPS, f"runs/b.{suffix}").parent)
    assert "dropped-optional-field" in codes(store)


@pytest.mark.parametrize(
    "error", [TimeoutError(), ConnectionResetError(), OSError(errno.ENETDOWN, "down")]
)
def test_a_network_error_is_never_skipped(saved_tree, out, error):
    def read():
        raise error

    format = Format("remote", lambda files, options: [Task("a", files, read)])
    with pytest.raises(DiskError, match="run.pkl: .*network"):
        convert(saved_tree(STEPS), out, format=format, skip_bad=True)


@pytest.mark.parametrize("name", ["run.joblib", "run.pkl.xz", "run.pkl.z", "RUN.JBL.BZ2"])
def test_compressed_pickles_are_found_by_their_suffixes(tmp_path, converted, name):
    pytest.importorskip("joblib").dump(STEPS, tmp_path / name.lower())
    store = converted((tmp_path / name.lower()).rename(tmp_path / name))
    assert lengths(store) == [6, 9, 7] and store.episodes[0].id == f"{name[:3]}/episode_0"


def test_joined_columns_are_never_rounded(saved_tree, converted, out):
    hashes = np.arange(4, dtype=np.int64) + 2**60
    path = saved_tree({"hash": hashes, "x": np.ones(4), "n": np.ones(4, "u8"), "action": hashes})
    with pytest.raises(ReplayError, match="too large"):
        convert(path, out, map={"observation": "hash,x"})
    store = converted(path, map={"observation": "hash,n"})
    assert values(store, "observation")[:, 0].tolist() == hashes.tolist()


def test_a_mapped_action_whose_keys_vary_loses_no_step(saved_tree, converted):
    calls = [{"tool": "look"}, {"tool": "answer", "value": 4}] * 2
    path = saved_tree([{"obs": t, "call": call} for t, call in enumerate(calls)])
    store = converted(path, map={"action": "call"})
    assert list(map(json.loads, values(store, "action"))) == calls
    assert "actions-as-json" in codes(store)


def test_a_table_may_name_images_in_one_subfolder(tmp_path, converted, out):
    frames = pictures(3)
    (folder := tmp_path / "tub").mkdir()
    (folder / "steps.csv").write_text("image,action\n2.png,0\n0.png,1\n1.png,0\n")
    (folder / "front").mkdir()
    for number, frame in enumerate(frames):
        Image.fromarray(frame).save(folder / f"front/{number}.png")
    assert_array_equal(values(converted(folder), "observation"), frames[[2, 0, 1]])
    shutil.copytree(folder / "front", folder / "rear")
    with pytest.raises(ReplayError, match="'2.png'"):
        convert(folder, out)


@pytest.mark.parametrize("shape", [(4, 4), (10, 3)])
def test_stacked_boards_are_not_one_episode_of_images(saved_tree, converted, random, shape):
    boards = random.integers(0, 9, (5, 31, *shape), np.uint8)
    store = converted(saved_tree({"obs": boards, "action": random.integers(0, 4, (5, 30))}))
    assert lengths(store) == [30] * 5


def test_next_observations_show_that_a_short_axis_is_time(saved_tree, converted, random):
    frames = random.integers(0, 256, (20, 4, 8, 8), np.uint8)
    arrays = {"obs": frames[:, :-1], "next_obs": frames[:, 1:], "action": np.ones((20, 3))}
    assert lengths(converted(saved_tree(arrays))) == [3] * 20


def test_a_map_that_confirms_the_usual_order_keeps_the_other_items(saved_tree, converted):
    steps = [(s, a, r, d) for s, a, r, _, d in tuples(joined(EPISODES))]
    store = converted(saved_tree(steps), map={"observation": 0, "action": 1})
    assert lengths(store) == [6, 9, 7] and "assumed-tuple-order" in codes(store)
    assert_array_equal(values(store, "reward"), STEPS["reward"])


def test_the_time_limit_starts_again_with_each_id(saved_tree, converted):
    ids = np.repeat([0, 1, 2], [3, 2, 6])
    path = saved_tree({"obs": np.ones((11, 2)), "action": np.ones(11), "episode": ids})
    assert lengths(converted(path, max_episode_steps=4)) == [3, 2, 4, 2]


@pytest.mark.parametrize("is_late", [False, True])
@pytest.mark.parametrize("is_discrete", [False, True])
def test_observations_that_follow_their_own_rows_action_give_a_warning(
    saved_tree, converted, is_late, is_discrete
):
    actions = np.random.default_rng(0).normal(size=200)
    actions = (actions > 0).astype(np.int64) if is_discrete else actions
    positions = np.r_[0.0, (actions - 0.5).cumsum()]
    store = converted(
        saved_tree({"obs": positions[1:] if is_late else positions[:-1], "action": actions})
    )
    assert lengths(store) == [200] and ("possible-late-observations" in codes(store)) == is_late


@pytest.mark.parametrize("size", [0.01, 30.0])
@pytest.mark.parametrize("format", ["hdf5", "d4rl"])
def test_a_break_that_is_too_small_for_a_reset_gives_a_warning(tmp_path, converted, size, format):
    arrays = flat(SPELLINGS[1], walks([20], 0))
    arrays["next_observations"][7] += size
    save_hdf5(tmp_path / "a.h5", arrays)
    store = converted(tmp_path / "a.h5", format=format)
    assert lengths(store) == [8, 12] and ("small-breaks" in codes(store)) == (size < 1)


def test_environments_that_take_turns_without_ids_are_named_and_can_be_separated(
    saved_tree, converted
):
    arrays = flat(SPELLINGS[0], walks([10] * 3, 0))
    order = np.arange(30).reshape(3, 10).T.ravel()
    path = saved_tree({key: rows[order] for key, rows in arrays.items()})
    assert '"environments": 3' in message(converted(path), "shuffled-steps")
    store = converted(path, recipe=inspect(path).recipe | {"rows": {"environments": 3}})
    assert lengths(store) == [10] * 3
    assert_array_equal(values(store, "observation"), arrays["obs"])


def test_the_keys_of_a_keyboard_are_not_an_action_and_a_state(saved_tree):
    keys = dict.fromkeys("WASD", np.arange(6) % 2)
    assert inspect(saved_tree(keys | {"speed": np.ones(6)})).recipe["fields"]["action"] is None
