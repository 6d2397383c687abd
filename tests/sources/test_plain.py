"""How the reader of users' own files guesses names, axes, boundaries and padding, or refuses to."""

import pickle
import sys
from collections import deque

import h5py
import numpy as np
import pytest
from expectations import ending
from helpers import codes, contents, lengths, message, messages, pictures, values
from layouts import SPELLINGS, Buffer, flat, joined, named, stacked, tuples, walks
from numpy.testing import assert_array_equal
from PIL import Image

from replaytool import ReplayError, convert, inspect, open_store
from replaytool.errors import ArgumentError, BadReplayError
from replaytool.sources.infer.names import meanings
from replaytool.sources.recipe.roles import Role

NAMES = SPELLINGS[0]
EPISODES = walks([6, 9, 7], 0)
STEPS = flat(NAMES, EPISODES)


def without(*keys):
    return {key: rows for key, rows in STEPS.items() if key not in keys}


def warnings(store):
    """Return the codes of the warnings that the conversion gave."""
    return {entry.code for entry in messages(store) if entry.warning}


@pytest.mark.parametrize(
    ("keys", "fields"),
    [
        ("obs_rgb obs_state act", "observation/rgb observation/state action"),
        ("expert_states expert_actions", "observation action"),
        ("old_state action state", "observation action next"),
        ("obs actions action_log_probs obs_mean", "observation action - -"),
        ("obs_load_norm obs_hour action", "observation/load_norm observation/hour action"),
        ("board move next_board", "observation action next"),
        ("obs state action", "observation - action"),
        ("actor.weight state_dict", "- -"),
    ],
)
def test_names(keys, fields):
    found = meanings(keys.split())
    labels = [
        "-" if key not in found else "next" if found[key].role is Role.NEXT else found[key].field
        for key in keys.split()
    ]
    assert labels == fields.split()


@pytest.mark.parametrize(
    "boundaries",
    [
        {"episode_offsets": [0, 6, 15]},
        {"episode_starts": [0, 6, 15]},
        {"offsets": [0, 6, 15, 22]},
        {"episode_ends": [5, 14, 21]},
        {"ep_len": [6, 9, 7]},
        {"run_id": np.repeat([4, 2, 9], [6, 9, 7])},
        {"timestep": np.r_[1:7, 1:10, 1:8]},
        {"game_over": STEPS["done"]},
        {"masks": 1 - STEPS["done"]},
    ],
)
def test_each_kind_of_boundary_splits_the_episodes(saved_tree, converted, boundaries):
    assert lengths(converted(saved_tree(without("done", "next_obs") | boundaries))) == [6, 9, 7]


def test_flags_on_first_rows_conflict_with_the_observations(saved_tree, converted, out):
    path = saved_tree(without("next_obs") | {"done": np.roll(STEPS["done"], 1)})
    with pytest.raises(ReplayError, match="--map is_first=done"):
        convert(path, out)
    assert lengths(converted(path, map={"is_first": "done"})) == [6, 9, 7]


def test_a_file_with_no_boundaries_gets_a_note(saved_tree, converted):
    seen, actions, *_ = joined(walks([40, 40], 1))
    path = saved_tree({"s": seen, "a": actions})
    assert warnings(converted(path)) == {"no-boundaries"}  # because the observations jump
    assert lengths(converted(path, max_episode_steps=40)) == [40, 40]
    smooth = converted(saved_tree({"s": seen[:40], "a": actions[:40]}))
    assert codes(smooth)["no-boundaries"] == 1 and not warnings(smooth)


def test_the_note_about_boundaries_starts_with_the_number_of_files(saved_tree, converted):
    for number, episode in enumerate(EPISODES):
        path = saved_tree(named(NAMES[:3], episode[:3]), f"runs/{number}.pkl")
    text = message(converted(path.parent), "no-boundaries")
    assert text.startswith("3 files ") and "--max-episode-steps" in text


def test_a_note_about_a_file_counts_it_once_however_many_episodes_it_has(saved_tree, converted):
    store = converted(saved_tree([{"obs": episode[0]} for episode in EPISODES]), format="pickle")
    assert lengths(store) == [6, 9, 7] and codes(store)["no-actions"] == 1


def test_many_long_keys_give_a_short_note_that_still_lists_the_step_data(saved_tree, converted):
    settings = {f"a_setting_{'x' * 300}_{number}y": number for number in range(500)}
    text = message(converted(saved_tree(settings | STEPS | {"z": np.ones(999)})), "key-meanings")
    assert len(text) < 1500 and "494 more" in text
    assert all(f"{key} -> " in text for key in [*STEPS, "z"])


def test_an_error_lists_only_some_of_many_long_keys(saved_tree, out):
    path = saved_tree({f"{'x' * 300}_{number}y": number for number in range(500)})
    with pytest.raises(BadReplayError, match="488 more.*--map observation=") as caught:
        convert(path, out, format="pickle")
    assert len(str(caught.value)) < 1500


def test_the_advice_for_two_keys_with_one_meaning_works(saved_tree, converted, out):
    path = saved_tree(STEPS | {"not_done": 1 - STEPS["done"]})
    with pytest.raises(BadReplayError, match="'done'.*'not_done'.*--map info/not_done=not_done"):
        convert(path, out)
    assert lengths(converted(path, map={"info/not_done": "not_done"})) == [6, 9, 7]


def test_time_axis_1_is_not_suggested_for_arrays_that_lack_that_axis(saved_tree, converted):
    path = saved_tree(STEPS | {"reward": np.ones((22, 4))})
    text = message(converted(path), "several-rewards-per-step")
    assert "--time-axis 0" in text and "--time-axis 1" not in text
    assert not warnings(converted(path, time_axis=0))
    assert not warnings(converted(path, map={"reward": "reward[0]"}))


def test_time_axis_0_is_not_suggested_to_someone_who_passed_it(saved_tree, out):
    groups = {"run_0": stacked(NAMES, walks([5] * 30, 0)), "run_1": STEPS | {"obs": np.ones(22)}}
    with pytest.raises(BadReplayError, match="run.pkl: .*'run_1'") as caught:
        convert(saved_tree(groups), out, time_axis=0)
    assert "--time-axis" not in str(caught.value)


@pytest.mark.parametrize(("source", "advice"), [("obs[:9]", r"\[0:3\]"), ("reward[0]", "brackets")])
def test_the_advice_for_a_bad_slice_depends_on_the_shape(saved_tree, out, source, advice):
    with pytest.raises(ArgumentError, match=advice):
        convert(saved_tree(STEPS), out, map={"observation": source})


def test_an_outline_describes_each_use_and_can_be_pickled(saved_tree):
    extras = {"episode": np.repeat([0, 1, 2], [6, 9, 7]), "seed": 1}
    [outline] = inspect(saved_tree(STEPS | extras)).files
    assert pickle.loads(pickle.dumps(outline)) == outline
    assert {entry.name: entry.meaning for entry in outline.arrays} == {
        "obs": "observation",
        "action": "action",
        "reward": "reward",
        "next_obs": "next_observation",
        "done": "done flags",
        "episode": "info/episode and episode boundaries",
        "seed": "metadata",
    }


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("left_out", [(), ("next_obs",), ("next_obs", "done")])
def test_the_time_axis_is_found(saved_tree, converted, axis, left_out):
    episodes = walks([12] * 5, 2)
    arrays = stacked(NAMES, episodes)
    arrays = {k: v.swapaxes(1, axis) for k, v in arrays.items() if k not in (*left_out, "lengths")}
    store = converted(saved_tree(arrays))
    if axis == 0 and "done" in left_out:  # with no flag for each, they may as well be agents
        assert lengths(store) == [12] and "ambiguous-time-axis" in warnings(store)
        return
    assert_array_equal(values(store, "observation"), joined(episodes)[0])
    assert lengths(store) == [12] * 5
    assert f"--time-axis {1 - axis}" in message(store, "time-axis")


def test_a_slow_position_shows_time_beside_a_flipping_velocity(saved_tree, converted):
    random, t = np.random.default_rng(0), np.arange(30)
    slow = random.normal(size=(20, 1, 2)) * 0.01 + t[:, None] * 0.001
    seen = np.concatenate([slow, random.choice([-1.0, 1.0], (20, 30, 2))], 2)
    assert (
        lengths(converted(saved_tree({"obs": seen, "actions": seen[..., :1]}, "a.npz")))
        == [30] * 20
    )


def test_a_time_axis_that_nothing_shows(saved_tree, converted, out):
    noise = np.random.default_rng(0).normal(size=(40, 30, 2))
    arrays = {"obs": noise, "actions": noise, "rewards": noise[..., 0]}
    with pytest.raises(BadReplayError, match=r"\(40, 30\).*--time-axis 0.*--time-axis 1"):
        convert(saved_tree(arrays), out)
    assert "ambiguous-time-axis" in warnings(converted(saved_tree(arrays, "as_released.npz")))
    assert lengths(converted(saved_tree(arrays), time_axis=1)) == [30] * 40
    assert lengths(converted(saved_tree(arrays), time_axis=0)) == [40] * 30


@pytest.mark.parametrize("has_next", [True, False])
def test_the_rows_of_an_automatic_reset(saved_tree, converted, has_next):
    rows = tuples(EPISODES[0])
    for episode in EPISODES[1:]:
        rows += [(rows[-1][3], np.zeros(2), 0.0, episode[0][0], False), *tuples(episode)]
    arrays = named(NAMES, map(np.array, zip(*rows, strict=True)))
    path = saved_tree({k: v for k, v in arrays.items() if has_next or k != "next_obs"}, "a.npz")
    store = converted(path)
    assert lengths(store) == [6, 9, 7] and "autoreset-rows" in warnings(store)
    assert codes(store)["autoreset-rows"] == 2 and "filler=keep" in message(store, "autoreset-rows")
    assert_array_equal(store.episodes[1].final_observation["observation"], EPISODES[1][3][-1])
    assert lengths(converted(path, options={"filler": "keep"})) == [6, 10, 8]


def test_a_tail_of_zeros_is_dropped_with_a_warning(saved_tree, converted):
    arrays = {key: np.concatenate([rows, np.zeros_like(rows)]) for key, rows in STEPS.items()}
    store = converted(saved_tree(arrays))
    assert lengths(store) == [6, 9, 7] and "padding-rows" in warnings(store)
    assert codes(store)["padding-rows"] == 22


def test_a_final_observation_that_is_the_next_reset_is_not_kept(saved_tree, converted):
    arrays = STEPS | {"next_obs": np.roll(STEPS["obs"], -1, 0)}
    store = converted(saved_tree(arrays))
    assert [each.final_observation for each in store.episodes] == [None] * 3
    assert codes(store)["autoreset-final-observations"] == 3


def test_a_next_observation_with_an_axis_of_one(saved_tree, converted):
    batched = STEPS | {"next_obs": STEPS["next_obs"][:, None]}
    assert contents(converted(saved_tree(batched))) == contents(converted(saved_tree(STEPS)))


def test_pairs_and_text_actions(saved_tree, converted):
    words = ["left", "right", "[red]jump", "left"]
    store = converted(saved_tree([(np.full(2, t), word) for t, word in enumerate(words)]))
    assert values(store, "action").tolist() == words and "assumed-tuple-order" in warnings(store)


def test_gymnasiums_tuples(saved_tree, converted):
    steps = [(s, a, r, n, False, d, {"lives": 3}) for s, a, r, n, d in tuples(joined(EPISODES))]
    steps[0] = ((steps[0][0], {}), *steps[0][1:])  # all that `reset` returned
    store = converted(saved_tree(steps))
    assert list(map(ending, store.episodes)) == ["truncated"] * 3 and "info/lives" in store.fields


def test_a_terminal_step_with_no_next_state(saved_tree, converted):
    steps = [(s, a, None if d else n, r) for s, a, r, n, d in tuples(joined(EPISODES))]
    store = converted(saved_tree(deque(steps)))
    assert [(len(e), ending(e), e.final_observation) for e in store.episodes] == [
        (length, "terminated", None) for length in (6, 9, 7)
    ]


def test_a_file_for_each_array(tmp_path, saved_tree, converted):
    (folder := tmp_path / "set").mkdir()
    for key, rows in STEPS.items():
        np.save(folder / f"{key}.npy", rows)
    assert contents(converted(folder), False) == contents(converted(saved_tree(STEPS)), False)


@pytest.mark.parametrize("name", ["{}.png", "frame_{:04}.png"])
def test_numbered_images_beside_an_episodes_arrays(tmp_path, saved_tree, converted, out, name):
    frames = pictures(12)
    for run in ("a", "b"):
        saved_tree({"actions": np.arange(11)}, f"runs/{run}/steps.pkl")
        (tmp_path / "runs" / run / "images").mkdir()
        for number, frame in enumerate(frames):
            Image.fromarray(frame).save(tmp_path / "runs" / run / "images" / name.format(number))
    store = converted(tmp_path / "runs")
    assert lengths(store) == [11, 11]
    assert_array_equal(store.episodes[1]["next_observation"], frames[1:])
    (tmp_path / "runs/b/images" / name.format(4)).unlink()
    with pytest.raises(ReplayError, match=f"steps.pkl.*'images'.*{name.format(3)}"):
        convert(tmp_path / "runs", out)


def test_weights_and_logs_beside_the_replays(tmp_path, saved_tree, converted):
    folder = saved_tree(STEPS, "run/buffer.pkl").parent
    expected = contents(converted(folder))
    saved_tree(
        {"actor.weight": np.ones((4, 4)), "state": {0: {"exp_avg": np.ones(4)}}}, "run/model.pkl"
    )
    saved_tree({"reward": np.ones(9), "loss": np.ones(9)}, "run/curve.npz")
    (folder / "progress.csv").write_text("episode,reward,steps\n1,10,5\n2,12,6\n")
    (folder / "config.json").write_text('{"state_dim": 3, "actions": 2, "obs": "pixels"}')
    np.save(folder / "rewards.npy", np.ones(5))
    with h5py.File(folder / "weights.h5", "w") as file:
        file["dense/kernel:0"] = np.ones((3, 3))
    store = converted(folder)
    assert contents(store) == expected
    assert "model.pkl" in message(store, "ignored-files")


def test_a_table_beside_replays_of_a_known_format_changes_nothing(saved_tree, converted):
    folder = saved_tree(STEPS, "run/a.npz").parent
    expected = contents(converted(folder))
    (folder / "steps.csv").write_text("obs,action,reward\n1,0,1\n2,1,0\n")
    assert contents(converted(folder)) == expected


def test_a_damaged_file_of_a_family_is_not_skipped(saved_tree, out):
    saved_tree(STEPS, "run/part_1.pkl")
    (path := saved_tree(STEPS, "run/part_0.pkl")).write_bytes(path.read_bytes()[:-99])
    with pytest.raises(ReplayError, match="part_0.pkl: "):
        convert(path.parent, out)


def test_a_pickles_classes_are_never_imported(tmp_path, converted):
    data = pickle.dumps(Buffer(STEPS), 0).replace(b"layouts\nBuffer", b"antigravity\nfly")
    (path := tmp_path / "buffer.pkl").write_bytes(data)
    assert lengths(converted(path)) == [6, 9, 7]
    assert "antigravity" not in sys.modules


def doubled(times, wrap):
    tree = [1.0, 2.0]
    for _ in range(times):
        tree = wrap(tree)
    return tree


@pytest.mark.parametrize(
    "tree",
    [
        doubled(60, lambda tree: [tree, tree]),
        doubled(30, lambda tree: {"a": tree, "b": tree}),
        doubled(200, lambda tree: {"obs": tree}),
        [np.zeros(100_000)] * 100_000,
    ],
    ids=["lists", "dicts", "deep", "repeated"],
)
@pytest.mark.slow
def test_a_pickle_may_not_expand_without_limit(saved_tree, out, tree):
    with pytest.raises(BadReplayError, match="run.pkl: .*(numpy.savez|'obs' holds objects)"):
        convert(saved_tree({"obs": tree, "actions": [0, 1]}), out, format="pickle")


def test_a_list_that_holds_itself(saved_tree, converted):
    tree = dict(STEPS)
    tree["self"] = [tree, tree]
    assert lengths(converted(saved_tree(tree))) == [6, 9, 7]


def test_an_odd_episode_in_a_list_is_not_dropped(saved_tree, out):
    with pytest.raises(ReplayError, match="run.pkl: "):
        convert(
            saved_tree([named(NAMES, EPISODES[0]), {"x": np.ones(3)}, named(NAMES, EPISODES[1])]),
            out,
        )
    assert not out.exists()


def test_d4rl_names_in_another_layout(tmp_path, out):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file.update(stacked(SPELLINGS[1], EPISODES))
    convert(path, out)
    assert lengths(open_store(out)) == [6, 9, 7]


NOISE = np.random.default_rng(0).random(22)


@pytest.mark.parametrize(
    "extra",
    [
        {"seq": np.arange(22)},
        {"demo": NOISE > 0.5},
        {"trial": (NOISE * 3).astype(int)},
        {"t": np.arange(22) % 4},
        {"first": np.arange(22) == 3},
        {"term": np.arange(22) == 3},
        {"count": 30},
        {"prev_obs": np.roll(STEPS["obs"], 1, 0)},
    ],
    ids=lambda extra: next(iter(extra)),
)
def test_a_guessed_name_is_ignored_unless_the_observations_agree(saved_tree, converted, extra):
    store = converted(saved_tree(without("next_obs") | extra, "a.npz"))
    assert lengths(store) == [6, 9, 7]
    assert_array_equal(values(store, "observation"), STEPS["obs"])


def test_a_mask_with_no_jump_is_no_ending(saved_tree, converted):
    arrays = named(NAMES[:3], walks([30], 0)[0][:3]) | {"mask": np.arange(30) % 9 != 4}
    assert lengths(store := converted(saved_tree(arrays))) == [30] and "info/mask" in store.fields


def test_ids_that_each_run_uses_again(saved_tree, converted):
    columns = {"episode": np.repeat([0, 1, 0], [6, 9, 7]), "step": np.arange(22)}
    path = saved_tree(without("next_obs", "done") | columns | {"seed": np.repeat([1, 2], [15, 7])})
    assert lengths(converted(path)) == [6, 9, 7]
    assert lengths(converted(path, map={"episode": "seed,episode"})) == [6, 9, 7]


def test_interleaved_environments_are_put_in_order(saved_tree, converted):
    first, second = (flat(NAMES, walks([5, 5], seed)) for seed in (1, 2))
    table = {k: np.stack([first[k], second[k]], 1).reshape(20, *first[k].shape[1:]) for k in first}
    store = converted(saved_tree(table | {"env_id": np.arange(20) % 2}))
    assert_array_equal(values(store, "observation"), np.r_[first["obs"], second["obs"]])


def test_a_done_flag_is_judged_by_the_observations_and_not_by_its_frequency(saved_tree, converted):
    short = walks([1, 1, 2, 1, 1, 3, 1, 1], 0)
    store = converted(saved_tree(tuples(joined(short))))
    assert lengths(store) == [1, 1, 2, 1, 1, 3, 1, 1] and all(e.terminated for e in store.episodes)
    inverted = flat(SPELLINGS[-1], EPISODES) | {"terminal_memory": 1.0 - STEPS["done"]}
    assert all(each.terminated for each in converted(saved_tree(inverted)).episodes)
    store = converted(
        saved_tree([(s, a, n, float(d), 1.0) for s, a, _, n, d in tuples(joined(EPISODES))])
    )
    assert lengths(store) == [6, 9, 7] and values(store, "reward").tolist() == [1] * 22


@pytest.mark.parametrize(
    "arrange",
    [
        lambda t, s, n, d: (s, t % 2, -0.7, 1.0, n, d),
        lambda t, s, n, d: (s, t % 2, 1.0, n, (t + 1) % 2),
        lambda t, s, n, d: (s, 1.0, t % 2, n, d),
    ],
    ids=["log probability", "next action", "reward first"],
)
def test_tuples_in_another_order_are_refused_until_mapped(saved_tree, converted, out, arrange):
    steps = [arrange(t, s, n, d) for t, (s, _, _, n, d) in enumerate(tuples(joined(EPISODES)))]
    with pytest.raises(ReplayError, match=f"{len(steps[0])} unnamed items.*--map observation=N"):
        convert(saved_tree(steps), out)
    assert lengths(converted(saved_tree(steps), map={"action": 1})) == [6, 9, 7]


def test_episodes_that_were_dumped_one_by_one(tmp_path, converted):
    dumps = (pickle.dumps([(*step, False) for step in tuples(each)]) for each in EPISODES)
    (path := tmp_path / "a.pkl").write_bytes(b"".join(dumps))
    assert lengths(converted(path)) == [6, 9, 7]


def test_equally_long_episodes_as_tuples_of_columns(saved_tree, converted):
    columns = [(list(range(n, n + 9)), [0] * 9, [-1] * 9) for n in (0, 40)]
    assert lengths(converted(saved_tree(columns))) == [9, 9]


@pytest.mark.parametrize("filler", [np.nan, 7.0])
def test_padding_that_is_not_zero(saved_tree, converted, filler):
    arrays = stacked(NAMES, EPISODES)
    mask = np.arange(9) < arrays.pop("lengths")[:, None]
    arrays = {key: arrays[key] for key in NAMES[:3]} | ({"mask": mask} if filler == 7 else {})
    arrays["obs"][~mask], arrays["action"][~mask] = filler, -10
    assert lengths(converted(saved_tree(arrays), time_axis=1)) == [6, 9, 7]


def test_the_resets_of_all_environments_are_judged_together(saved_tree, converted):
    def lane(seed):
        first, second = walks([6, 5], seed)
        reset = first[3][-1], np.zeros(2), 0.0, second[0][0], False
        return [np.array(c) for c in zip(*tuples(first), reset, *tuples(second), strict=True)]

    arrays = named(NAMES, (np.stack(each, 1) for each in zip(*map(lane, range(3)), strict=True)))
    del arrays["next_obs"]
    assert lengths(converted(saved_tree(arrays), time_axis=0)) == [6, 5] * 3


def test_files_that_only_look_like_steps_are_skipped(saved_tree, converted):
    folder = saved_tree([(np.full(4, t), t % 2) for t in range(5)], "run/demos.pkl").parent
    saved_tree([np.ones((8, 4)), np.ones(8)], "run/policy.pkl")
    (folder / "config.json").write_text('{"observation": ["x", "y"], "action": ["v", "w"]}')
    (folder / "run.csv").write_text("episode,frames,reward,moves\n0,9,1,4\n1,8,2,5\n2,7,1,5\n")
    assert lengths(converted(folder)) == [5]


def test_sets_of_files_that_differ_by_a_prefix(tmp_path, converted):
    (folder := tmp_path / "sets").mkdir()
    for prefix, episodes in (("test", EPISODES[:1]), ("train", EPISODES[1:])):
        for key, rows in flat(NAMES, episodes).items():
            np.save(folder / f"{prefix}_{key}.npy", rows)
    store = converted(folder)
    assert lengths(store) == [6, 9, 7] and store.episodes[0].id == "sets/test"


def test_groups_called_episode_and_arrays_saved_by_position(tmp_path, converted, out):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        for number, episode in enumerate(EPISODES):
            file.create_group(f"episode_{number}").update(named(NAMES, episode))
    np.savez(tmp_path / "a.npz", *STEPS.values())
    assert contents(converted(path), False) == contents(converted(tmp_path / "a.npz"), False)
    with h5py.File(path, "w") as file:
        file.update({f"run/step_{t}/{key}": np.ones(7) for t in range(3) for key in NAMES[:2]})
    with pytest.raises(BadReplayError, match="a.h5: .*'run/step_0'"):
        convert(path, out)


def test_a_warning_names_the_first_file_that_gave_it(saved_tree, out):
    for name in ("b", "c"):
        folder = saved_tree(without("action"), f"data/{name}.npz").parent
    report = convert(folder, out)
    [warning] = [entry for entry in report.messages if entry.code == "no-actions"]
    assert warning.count == 2
    assert "'b.npz'" in warning.text


@pytest.mark.parametrize(
    ("changed", "options"),
    [
        ({"action": np.ones((4, 2))}, []),
        ({"obs": np.ones((4, 9, 9, 3), "u1")}, ["--resize"]),
        ({"reward": np.ones(4)}, ["--fields"]),
    ],
)
def test_episodes_that_differ_are_offered_only_options_that_could_help(
    saved_tree, out, changed, options
):
    steps = {"obs": np.ones((4, 8, 8, 3), "u1"), "action": np.ones(4)}
    saved_tree(steps, "data/a.pkl")
    with pytest.raises(BadReplayError, match="differs from") as caught:
        convert(saved_tree(steps | changed, "data/b.pkl").parent, out)
    offered = [name for name in ("--fields", "--resize", "--dtype") if name in str(caught.value)]
    assert offered == options


def test_the_warning_about_one_step_episodes_is_given_once_and_not_in_a_circle(saved_tree, out):
    in_runs, once = np.arange(8) < 3, np.arange(8) == 7
    steps = {"obs": np.ones((8, 2, 3)), "action": np.ones((8, 2))}
    steps |= {"terminals": np.c_[in_runs, once], "timeouts": np.c_[once, in_runs]}
    for rule in ("auto", "timeouts"):
        report = convert(saved_tree(steps), out, time_axis=0, split_on=rule, overwrite=True)
        [warning] = [entry for entry in report.messages if entry.code == "one-step-episodes"]
        assert "--split-on terminals" not in warning.text


def test_a_tuple_of_columns_may_end_with_a_single_value(saved_tree, converted):
    store = converted(
        saved_tree((STEPS["obs"], STEPS["action"], STEPS["reward"], 0.99, True)),
        map={"observation": 0, "action": 1, "reward": 2},
    )
    assert_array_equal(store.array("reward"), STEPS["reward"])
