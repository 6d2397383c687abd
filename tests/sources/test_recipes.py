"""Recipes: what `inspect` infers, and what `convert` does with one."""

import json
import random

import numpy as np
import pytest
from helpers import cli, codes, contents, lengths, message, mostly_slow, values
from layouts import (
    CONTAINERS,
    SPELLINGS,
    flat,
    joined,
    save_hdf5,
    tuples,
    walks,
    with_reset_rows,
)
from numpy.testing import assert_array_equal
from released.conversions import LAYOUTS, store_digest

from replaytool import ReplayError, convert, inspect, open_store, verify

NAMES = SPELLINGS[0]
EPISODES = walks([6, 9, 7], 0)
STEPS = flat(NAMES, EPISODES)
FIELDS = {"observation": "obs", "action": "action", "reward": "reward"}


def recipe(**slots):
    return {"version": 1, "fields": FIELDS, **slots}


def only(*keys):
    return {key: STEPS[key] for key in keys}


@pytest.mark.parametrize("case", mostly_slow(LAYOUTS, 7))
def test_the_inferred_recipe_gives_the_same_store_as_inference(tmp_path, case):
    name, layout = LAYOUTS[case]
    if name.startswith("a.pt"):
        pytest.importorskip("torch")
    layouts, save = CONTAINERS[name]
    spelling = random.Random(case).choice(SPELLINGS)
    save(tmp_path / name, layouts[layout](spelling, walks([7, 4, 9, 5], 0)))
    inspection = inspect(tmp_path / name)
    if inspection.format == "d4rl" and inspection.recipe is None:
        inspection = inspect(tmp_path / name, format="hdf5")
    inferred = json.loads(json.dumps(inspection.recipe))
    convert(tmp_path / name, tmp_path / "guessed.zarr", format=inspection.format)
    convert(tmp_path / name, tmp_path / "stated.zarr", recipe=inferred)
    assert inferred["fields"]
    assert store_digest(tmp_path / "stated.zarr") == store_digest(tmp_path / "guessed.zarr")


def test_a_recipe_states_each_choice_with_its_evidence(saved_tree):
    inferred = inspect(saved_tree(with_reset_rows(EPISODES))).recipe
    assert inferred["fields"] == FIELDS and inferred["boundaries"] == {"done": "done"}
    assert (inferred["time_axis"], inferred["autoreset"]) == ("flat", "next_step")
    assert inferred["evidence"]["autoreset"].endswith("at 2 done flags")


def test_nothing_is_guessed_with_a_recipe(saved_tree, converted):
    arrays = STEPS | {"episode": np.repeat([0, 1, 2], [6, 9, 7]), "ptr": 3, "size": 22}
    store = converted(saved_tree(arrays), recipe=recipe())
    assert lengths(store) == [22] and {"info/done", "info/next_obs"} <= set(store.fields)
    assert_array_equal(values(store, "observation"), STEPS["obs"])


def test_a_recipe_wins_over_a_librarys_names(tmp_path, converted):
    save_hdf5(tmp_path / "a.h5", flat(SPELLINGS[1], EPISODES))
    assert inspect(tmp_path / "a.h5").recipe is None
    given = recipe(fields={"observation": "next_observations", "action": "actions"})
    assert_array_equal(
        values(converted(tmp_path / "a.h5", recipe=given), "observation"), STEPS["next_obs"]
    )


def test_options_win_over_the_recipe(saved_tree, converted):
    path, given = saved_tree(STEPS), recipe(boundaries={"done": "done"})
    assert lengths(converted(path, recipe=given)) == [6, 9, 7]
    assert lengths(converted(path, recipe=given, map={"info/end": "done"})) == [22]
    assert lengths(converted(path, recipe=given, split_on="none")) == [22]
    store = converted(path, recipe=given, map={"observation": "next_obs"})
    assert_array_equal(values(store, "observation"), STEPS["next_obs"])


def test_one_file_gives_the_evidence_that_another_lacks(saved_tree, converted):
    for number, sizes in enumerate([[6, 5], [6, 9, 7]]):
        arrays = with_reset_rows(walks(sizes, number))
        path = saved_tree(arrays | {"reward": arrays["done"] * 1.0}, f"runs/{number}.npz")
    assert "0.npz" in message(converted(path.parent / "0.npz"), "possible-autoreset")
    assert lengths(converted(path.parent)) == [6, 5, 6, 9, 7]
    store = converted(path.parent, recipe=inspect(path.parent).recipe)
    assert lengths(store) == [6, 5, 6, 9, 7]


def test_the_store_keeps_the_recipe_for_appends_and_verify(saved_tree, out):
    given = recipe(fields={"observation": "next_obs", "action": "action"})
    folder = saved_tree(STEPS, "runs/0.pkl").parent
    convert(folder, out, recipe=given)
    saved_tree(flat(NAMES, walks([4, 4], 1)), "runs/1.pkl")
    assert codes(convert(folder, out, append=True))["unchanged-files"] == 1
    store = open_store(out)
    assert lengths(store) == [22, 8]
    assert store.conversions[-1]["options"]["recipe"]["fields"] == given["fields"]
    assert verify(out, against=folder).ok


@pytest.mark.parametrize(
    ("slots", "arrays", "cause"),
    [
        ({"boundaries": {"truncated": "late"}}, STEPS, "no 'late' for the recipe's 'truncated'"),
        ({"boundaries": {"lengths": "n"}}, STEPS | {"n": np.array([3, 4])}, "'n'.*22 steps"),
        ({"boundaries": {"lengths": "n"}}, STEPS | {"n": np.ones((2, 2))}, "'n'"),
        ({"time_axis": 1}, STEPS | {"obs": np.ones((22, 9))}, "time axis 1"),
        ({"rows": {"used": "size"}}, STEPS, "no 'size'"),
        ({"rows": {"position": "reward"}}, STEPS, "'reward'.*not one integer"),
        ({"rows": {"mask": "obs"}}, STEPS, "'obs'.*mask"),
        ({"boundaries": {"done": "done"}, "autoreset": "next_step"}, STEPS, "has a reward"),
        ({"fields": FIELDS | {"final_observation": "next_obs"}}, STEPS, "one row for each episode"),
        ({}, only("obs", "action"), "no 'reward'"),
        ({"boundaries": {"lengths": [6, 9]}}, STEPS, "'boundaries.lengths'.*22 steps"),
        ({"boundaries": {"lengths": [2**62 - 1] * 4 + [26]}}, STEPS, "'boundaries.lengths'"),
        ({"last_row": "final_observation", "shift": ["cost"]}, STEPS, "shifts 'cost'"),
        ({"boundaries": {"marks": "reward"}}, STEPS, "'reward'"),
        ({"boundaries": {"starts": "n"}}, STEPS | {"n": np.array([0, 2.5])}, "'n'"),
        ({"boundaries": {"lengths": "n"}}, STEPS | {"n": 5}, "'n'"),
        ({"rows": {"group_by": "done", "sort_by": "n"}}, STEPS | {"n": ["a"] * 22}, "'n'"),
        (
            {"rows": {"reverse": True}, "boundaries": {"step": "t"}},
            STEPS | {"t": np.arange(22)},
            "counts forwards",
        ),
    ],
)
def test_a_file_that_contradicts_the_recipe_is_an_error(saved_tree, out, slots, arrays, cause):
    with pytest.raises(ReplayError, match=f"run.pkl: .*{cause}"):
        convert(saved_tree(arrays), out, recipe=recipe(**slots))
    assert not out.exists()


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({}, '"version": 1'),
        (recipe(version=2), "upgrade"),
        (recipe(time_axes=0), "unknown slot 'time_axes'.*'time_axis'"),
        (recipe(time_axis=True), "'time_axis' cannot be True"),
        (recipe(rows={"size": "n"}), "unknown slot 'rows.size'"),
        (recipe(boundaries={"done": 3}), "'boundaries.done' cannot be 3"),
        (recipe(boundaries={"done": [3]}), "'boundaries.done' cannot be"),
        (recipe(shift=["reward"]), "last_row"),
        (recipe(fields={"done": "done"}), "move it to boundaries"),
        (recipe(fields={"observation": None}, time_axis=None), "fields.observation.*time_axis"),
    ],
)
def test_an_invalid_recipe_is_refused(saved_tree, out, given, cause):
    with pytest.raises(ReplayError, match=cause):
        convert(saved_tree(STEPS), out, recipe=given)


def test_what_a_file_does_not_settle_is_left_open(saved_tree, converted):
    path = saved_tree({"seed": 1, "pose": STEPS["obs"], "stick": STEPS["action"]})
    inspection = inspect(path)
    assert inspection.recipe["fields"] == {"observation": None, "action": None}
    assert inspection.command.endswith("--map observation=NAME --map action=NAME")
    assert [entry.name for entry in inspection.files[0].arrays] == ["pose", "stick", "seed"]
    given = {"observation": "pose", "action": "stick"}
    assert lengths(converted(path, recipe=inspection.recipe, map=given)) == [22]

    grid = np.random.default_rng(0).integers(0, 20, (30, 5))
    inspection = inspect(saved_tree({"obs": grid, "action": grid, "reward": grid}))
    assert inspection.recipe["time_axis"] is None and inspection.command.endswith("AXIS")


def test_a_recipe_is_saved_edited_and_used_from_the_command_line(saved_tree, tmp_path, out):
    path, file = saved_tree(STEPS), tmp_path / "recipe.json"
    cli("inspect", path, "--save-recipe", file)
    edited = file.read_text().replace('"done": "done"', '"truncated": "done"')
    file.write_text(edited, "utf-8-sig", newline="\r\n")
    cli("convert", path, out, "--recipe", file, "-j", "1")
    assert [episode.ending for episode in open_store(out).episodes] == ["truncated"] * 3
    file.write_text("{,}")
    with pytest.raises(ReplayError, match="recipe.json: .*not valid JSON.*line 1"):
        inspect(path, recipe=file)


def test_inspect_reports_what_convert_would_refuse(saved_tree, out):
    saved_tree(only("obs", "action"), "runs/0.npz")
    folder = saved_tree({"obs": np.ones((5, 7)), "action": np.ones((5, 2))}, "runs/1.npz").parent
    with pytest.raises(ReplayError) as caught:
        convert(folder, out)
    assert str(caught.value).startswith(inspect(folder).problem)
    assert [e.steps for e in inspect(folder / "0.npz", max_episode_steps=11).episodes] == [11, 11]


@pytest.mark.parametrize("sizes", [[4, 3], [1, 5, 1, 2], [6]])
def test_observation_after_action(saved_tree, converted, sizes):
    rows = np.arange(sum(sizes), dtype=np.int64)
    ends = np.cumsum(sizes)
    arrays = {"obs": rows, "action": rows, "reward": rows, "done": np.isin(rows + 1, ends)}
    store = converted(saved_tree(arrays), observation_after_action=True)
    expected = [part for part in np.split(rows, ends[:-1]) if len(part) > 1]
    for episode, part in zip(store.episodes, expected, strict=True):
        assert episode.terminated
        assert_array_equal(episode["observation"], part[:-1])
        for name in ("action", "reward", "next_observation"):
            assert_array_equal(episode[name], part[1:])


def test_observation_after_action_is_refused_beside_next_observations(saved_tree, out):
    with pytest.raises(ReplayError, match="run.pkl: --observation-after-action"):
        convert(saved_tree(STEPS), out, observation_after_action=True)


def test_nan_actions_show_reset_rows_only_if_they_start_the_episodes(saved_tree, converted):
    actions = STEPS["action"].copy()
    actions[[0, 6, 15]] = np.nan
    path = saved_tree(only("obs", "done") | {"action": actions})
    assert inspect(path).recipe["observation_after_action"]
    assert_array_equal(converted(path).episodes[1]["action"], EPISODES[1][1][1:])
    actions[3] = np.nan
    store = converted(saved_tree(only("obs", "done") | {"action": actions}))
    assert lengths(store) == [6, 9, 7] and "first-action-missing" in codes(store)


def test_final_observations_in_an_array_of_their_own(saved_tree, converted):
    finals = np.r_[STEPS["next_obs"][[5, 14]], np.zeros((3, 3))]
    arrays = only("obs", "action", "reward") | {"last": finals, "end": np.isin(range(22), [5, 14])}
    given = recipe(fields=FIELDS | {"final_observation": "last"}, boundaries={"done": "end"})
    first, second, unfinished = converted(saved_tree(arrays), recipe=given).episodes
    assert_array_equal(first["next_observation"], EPISODES[0][3])
    assert_array_equal(second["next_observation"], EPISODES[1][3])
    assert unfinished.final_observation is None


def test_breaks_can_be_ignored_without_losing_the_next_observations(saved_tree, converted):
    path = saved_tree(STEPS | {"next_obs": STEPS["next_obs"] + 1})
    assert "breaks=ignore" in message(converted(path), "shuffled-steps")
    store = converted(path, options={"breaks": "ignore"})
    assert lengths(store) == [6, 9, 7]
    assert_array_equal(values(store, "info/next_observation"), STEPS["next_obs"] + 1)
    assert_array_equal(store.episodes[1].final_observation["observation"], EPISODES[1][3][-1] + 1)


@pytest.mark.parametrize("keys", [("obs", "action", "done"), NAMES])
def test_rows_are_reversed_for_a_step_counter_but_not_for_a_countdown(saved_tree, converted, keys):
    arrays = only(*keys) | {"step": np.r_[0:6, 0:9, 0:7]}
    backwards = saved_tree({key: rows[::-1] for key, rows in arrays.items()}, "a/run.pkl")
    assert contents(converted(backwards)) == contents(converted(saved_tree(arrays)))
    countdown = converted(saved_tree(only(*keys) | {"step": np.r_[5:-1:-1, 8:-1:-1, 6:-1:-1]}))
    assert_array_equal(values(countdown, "observation"), STEPS["obs"])


@pytest.mark.parametrize(
    ("arrays", "is_warning"),
    [
        ({"obs": np.tile(np.eye(4), (4, 1))}, True),
        ({"obs": np.ones((16, 4)), "win": np.arange(16) % 4 == 3}, True),
        ({"obs": np.ones((16, 4)), "gripping": np.arange(16) > 9}, False),
    ],
)
def test_signs_of_unmarked_resets_give_a_warning(saved_tree, out, arrays, is_warning):
    report = convert(saved_tree(arrays | {"action": np.ones(16)}), out)
    assert report.num_episodes == 1 and bool(report.warnings) == is_warning


def test_format_reads_a_file_with_any_suffix(tmp_path, converted):
    (folder := tmp_path / "tub").mkdir()
    steps = [{"x": s.tolist(), "turn": a.tolist()} for s, a, *_ in tuples(joined(EPISODES))]
    (folder / "steps.catalog").write_text("\n".join(map(json.dumps, steps)))
    (folder / "manifest.json").write_text('{"paths": ["steps.catalog"]}')
    (folder / "README").write_text("Recorded on a small car.")
    for source in (folder, folder / "steps.catalog"):
        store = converted(source, format="json", map={"observation": "x", "action": "turn"})
        assert_array_equal(values(store, "action"), STEPS["action"])


@pytest.mark.parametrize(
    ("name", "text", "kind"),
    [
        ("a.bag", "#ROSBAG V2.0\n", "ROS bag"),
        ("a.jsonl", '{"messages": [{"role": "user", "content": "Hello"}]}\n' * 2, "chat log"),
    ],
)
def test_data_that_no_recipe_fits_is_named(tmp_path, out, name, text, kind):
    (tmp_path / name).write_text(text)
    with pytest.raises(ReplayError, match=f"{kind}.*create_store"):
        convert(tmp_path / name, out)


def test_the_last_episode_has_a_final_observation_without_a_flag(saved_tree, converted):
    arrays = only(*FIELDS.values()) | {"last": STEPS["next_obs"][[5, 14, 21]], "n": [6, 9, 7]}
    given = recipe(fields=FIELDS | {"final_observation": "last"}, boundaries={"lengths": "n"})
    store = converted(saved_tree(arrays), recipe=given)
    assert_array_equal(store.array("next_observation"), STEPS["next_obs"])


def test_final_observations_are_not_shared_between_environments(saved_tree, out):
    arrays = {"obs": np.ones((6, 4, 3)), "action": np.ones((6, 4)), "reward": np.ones((6, 4))}
    given = recipe(fields=FIELDS | {"final_observation": "last"}, time_axis=0)
    with pytest.raises(ReplayError, match="several environments"):
        convert(saved_tree(arrays | {"last": np.ones((4, 3))}), out, recipe=given)


def test_a_doubt_or_a_disagreement_leaves_a_slot_open(saved_tree):
    noise = np.random.default_rng(0).normal(size=(40, 30, 2))
    assert inspect(saved_tree({"obs": noise, "action": noise}, "a.npz")).recipe["time_axis"] is None
    actions = STEPS["action"].copy()
    saved_tree(only("obs", "done") | {"action": actions}, "runs/0.pkl")
    actions[[0, 6, 15]] = np.nan
    folder = saved_tree(only("obs", "done") | {"action": actions}, "runs/1.pkl").parent
    assert inspect(folder).recipe["observation_after_action"] is None


def test_statistics_beside_the_replays_are_skipped_with_a_recipe_too(saved_tree, converted):
    saved_tree({"obs": np.ones((2, 3)), "action": np.ones((2, 2))}, "runs/norm_stats.pkl")
    saved_tree({"obs": {"mean": np.ones(3), "std": np.ones(3)}}, "runs/scaling.pkl")
    folder = saved_tree(only("obs", "action"), "runs/demo.pkl").parent
    assert lengths(converted(folder, recipe=inspect(folder).recipe)) == [22]


def test_inspect_merges_dtypes_as_convert_does(saved_tree):
    rows = np.arange(6, dtype=np.int64)
    inspection = inspect(saved_tree({"obs": rows, "next_obs": rows + 1.0, "action": rows}))
    assert inspection.problem is None and inspection.episodes[0].steps == 6


@pytest.mark.parametrize(
    ("boundaries", "marks"),
    [
        ({"starts": [0, 6, 15]}, None),
        ({"ends": [6, 15, 22]}, None),
        ({"lengths": [6, 9, 7]}, None),
        ({"progress": "x"}, np.r_[0:6, 0.5:9, 1:8] / 10),
        ({"progress": "x"}, np.r_[9, 9, 8, 8, 3, 3, [9] * 8, 1, 9, 8, 7, 6, 5, 4, 3]),
        ({"is_first": "~x"}, ~np.isin(range(22), [0, 6, 15])),
    ],
)
def test_boundaries_that_no_name_would_give(saved_tree, converted, boundaries, marks):
    arrays = only(*FIELDS.values()) | ({} if marks is None else {"x": marks})
    assert lengths(converted(saved_tree(arrays), recipe=recipe(boundaries=boundaries))) == [6, 9, 7]


def test_inspect_lists_the_jumps_that_a_recipe_can_split_at(saved_tree):
    arrays = flat(NAMES, walks([30, 25, 40], 0))
    inferred = inspect(saved_tree({key: arrays[key] for key in FIELDS.values()})).recipe
    assert "rows 30, 55," in inferred["evidence"]["boundaries"] and inferred["boundaries"] == {}


def test_a_column_that_restarts_is_named_but_splits_nothing(saved_tree, converted):
    observations = np.random.default_rng(0).normal(size=(60, 3))
    path = saved_tree({"obs": observations, "action": np.ones(60)})
    assert "progress" not in message(converted(path), "no-boundaries")
    observations[:, 1] = np.r_[0:20, 0:15, 0:25] // 2
    path = saved_tree({"obs": observations, "action": np.ones(60)})
    store = converted(path)
    assert lengths(store) == [60] and '{"progress": "obs[1]"}' in message(store, "no-boundaries")
    given = inspect(path).recipe | {"boundaries": {"progress": "obs[1]"}}
    assert lengths(converted(path, recipe=given)) == [20, 15, 25]


def test_a_very_long_file_without_boundaries_gets_a_warning_until_it_is_confirmed(saved_tree):
    path = saved_tree({"obs": np.arange(2001.0), "action": np.ones(2001)})
    assert "--split-on none" in inspect(path).warnings[0]
    assert inspect(path, split_on="none").warnings == []


@pytest.mark.parametrize("shift", [[], ["reward"], ["action", "reward"]])
def test_the_last_row_may_be_the_final_observation(saved_tree, converted, shift):
    rows = np.arange(7, dtype=np.int64)
    arrays = {"obs": rows, "action": rows, "reward": rows, "done": np.isin(rows, [3, 6])}
    given = recipe(boundaries={"done": "done"}, last_row="final_observation", shift=shift)
    store = converted(saved_tree(arrays), recipe=given)
    steps = np.array([0, 1, 2, 4, 5])
    assert lengths(store) == [3, 2] and all(episode.terminated for episode in store.episodes)
    assert_array_equal(store.array("next_observation"), steps + 1)
    for name in FIELDS:
        assert_array_equal(values(store, name), steps + (name in shift))


@pytest.mark.parametrize(
    ("actions", "is_doubted"),
    [
        (["RESET", "left", "up", "left"], True),
        ([-1, 0, 1, 2], True),
        ([-1, 0, -1, 1], False),
        (["left", "reset", "up", "up"], False),
    ],
)
def test_a_placeholder_as_the_first_action_gives_a_warning(
    saved_tree, converted, actions, is_doubted
):
    store = converted(saved_tree({"obs": np.eye(4), "action": actions}))
    assert lengths(store) == [4] and ("first-action-missing" in codes(store)) == is_doubted


def test_one_array_may_have_a_batch_axis_that_the_others_lack(saved_tree, converted):
    store = converted(saved_tree(only(*FIELDS.values()) | {"obs": STEPS["obs"][None]}))
    assert_array_equal(values(store, "observation"), STEPS["obs"])


def test_map_may_name_an_array_that_has_the_name_of_its_file(saved_tree, converted):
    path = saved_tree({"paths": np.ones((4, 9, 3)), "heights": np.ones(4)}, "paths.pkl")
    assert lengths(converted(path, map={"observation": "paths"}, time_axis=1)) == [9] * 4


def test_arrays_of_unequal_length_can_be_cut(saved_tree, converted, out):
    path = saved_tree(only("obs", "reward") | {"action": np.r_[STEPS["action"], [[9.0, 9.0]]]})
    with pytest.raises(ReplayError, match='"rows": {"steps": 22}'):
        convert(path, out)
    store = converted(path, recipe=recipe(rows={"steps": 22}))
    assert_array_equal(values(store, "action"), STEPS["action"])
    assert codes(store)["unused-rows"] == 1
    with pytest.raises(ReplayError, match="keeps 23 steps"):
        convert(path, out, recipe=recipe(rows={"steps": 23}))


def test_an_observation_whose_shape_varies_can_be_kept_as_json(saved_tree, converted, out):
    observations = [{"orders": list(range(t)), **({"late": True} if t else {})} for t in range(4)]
    path = saved_tree([{"obs": each, "action": 1, "reward": 0.0} for each in observations])
    with pytest.raises(ReplayError, match="as_json"):
        convert(path, out)
    store = converted(path, recipe=recipe(as_json=["obs"]))
    texts = np.array(store.fields["observation"].categories)[store.array("observation")]
    assert list(map(json.loads, texts)) == observations


@pytest.mark.parametrize(("sizes", "is_doubted"), [([30, 30, 9, 30], True), ([30, 30, 31], False)])
def test_done_at_a_time_limit(saved_tree, converted, sizes, is_doubted):
    path = saved_tree(flat(NAMES, walks(sizes, 0)))
    assert ("possible-time-limit" in codes(converted(path))) == is_doubted
    store = converted(path, max_episode_steps=max(sizes))
    assert [episode.terminated for episode in store.episodes] == [n < max(sizes) for n in sizes]
    assert "possible-time-limit" not in codes(store)


@pytest.mark.parametrize("size", [2000, 2001])
def test_flags_that_are_never_set_do_not_vouch_for_a_very_long_episode(saved_tree, size):
    arrays = flat(NAMES, walks([size], 0)) | {"done": np.zeros(size, bool)}
    assert bool(inspect(saved_tree(arrays)).warnings) == (size > 2000)


def test_files_of_one_array_each_are_paired_whatever_their_suffix(tmp_path, converted):
    (folder := tmp_path / "data").mkdir()
    np.savetxt(folder / "expert_states.dat", STEPS["obs"])
    np.savetxt(folder / "expert_actions.dat", STEPS["action"])
    assert_array_equal(values(converted(folder, format="csv"), "observation"), STEPS["obs"])


def test_rewards_may_mix_numbers_and_arrays_of_one(saved_tree, converted):
    episodes = [
        {"obs": list(each[0]), "action": list(each[1]), "reward": [*each[2][:-1, None], 1.0]}
        for each in walks([20, 20], 0)
    ]
    store = converted(saved_tree(episodes))
    assert [episode["reward"][-1] for episode in store.episodes] == [1.0, 1.0]


def test_an_array_of_last_observations_is_not_the_previous_observation(saved_tree, converted):
    arrays = only("obs", "action", "done") | {"last_obs": STEPS["next_obs"][[5, 14, 21]]}
    assert_array_equal(values(converted(saved_tree(arrays)), "observation"), STEPS["obs"])


def test_an_episode_ends_with_its_group(saved_tree, converted):
    rows = np.arange(8, dtype=np.int64)
    arrays = {"obs": rows, "action": rows, "reward": rows, "env": rows % 2, "done": rows == 2}
    given = recipe(rows={"group_by": "env"}, boundaries={"done": "done"})
    assert lengths(converted(saved_tree(arrays), recipe=given)) == [2, 2, 4]


def test_an_autoreset_mode_needs_flags_on_last_steps(saved_tree, converted, out):
    path = saved_tree(with_reset_rows(EPISODES))
    given = recipe(autoreset="next_step", boundaries={"is_last": "done"})
    assert lengths(converted(path, recipe=given)) == [6, 9, 7]
    with pytest.raises(ReplayError, match="autoreset mode, but no flags"):
        convert(path, out, recipe=given | {"boundaries": {"marks": "done"}})


def test_a_time_limit_does_not_count_the_row_of_a_final_observation(saved_tree, converted):
    path = saved_tree(dict.fromkeys(FIELDS.values(), np.arange(12.0)))
    given = recipe(last_row="final_observation", max_episode_steps=3)
    assert lengths(converted(path, recipe=given)) == [3, 3, 3]


def test_sources_may_name_columns_of_several_files(tmp_path, converted):
    (folder := tmp_path / "data").mkdir()
    (folder / "car.csv").write_text("x,y\n1,2\n3,4\n")
    (folder / "inputs.csv").write_text("turn,gas\n5,6\n7,8\n")
    store = converted(folder, map={"observation": "car/x,car/y", "action": "inputs/gas"})
    assert values(store, "action").tolist() == [6, 8]


def test_a_lone_log_of_actions_and_rewards_converts_with_a_warning(saved_tree, converted, out):
    store = converted(saved_tree(only("action", "reward", "done")))
    assert lengths(store) == [6, 9, 7] and "no-observations" in codes(store)
    with pytest.raises(ReplayError, match="observation=NAME"):
        convert(saved_tree(only("action", "reward") | {"pose": STEPS["obs"]}), out)


def test_a_dataframe_that_cannot_be_read_spoils_nothing_else(saved_tree, converted):
    pandas = pytest.importorskip("pandas")
    statistics = pandas.DataFrame({"a": [1], "b": [2], "c": [3]}).groupby(["a", "b"]).mean()
    store = converted(saved_tree(STEPS | {"stats": statistics}))
    assert lengths(store) == [6, 9, 7] and "only pandas" in message(store, "key-meanings")
