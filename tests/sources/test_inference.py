"""One recipe is inferred for the files of a source, and the store keeps it."""

import ast
import json

import numpy as np
import pytest
from helpers import ROOT, codes, lengths, message, values
from layouts import SPELLINGS, flat, joined, save_hdf5, tuples, walks, with_reset_rows
from numpy.testing import assert_array_equal

from replaytool import ReplayError, convert, inspect, open_store, verify
from replaytool.conversion import plan
from replaytool.conversion.episode_filter import EpisodeFilter
from replaytool.sources.infer import choices
from replaytool.sources.infer.hypothesis import Hypothesis

NAMES = SPELLINGS[0]


def sparse(sizes, seed, resets=True):
    """Return a vector environment's log. With one reset, it does not prove its autoreset mode."""
    episodes = walks(sizes, seed)
    arrays = with_reset_rows(episodes) if resets else flat(NAMES, episodes)
    arrays.pop("next_obs", None)
    return arrays | {"reward": arrays["done"] * 1.0}


def test_applying_a_recipe_imports_no_guess():
    for path in (ROOT / "replaytool/sources/recipe").glob("*.py"):
        imports = [n for n in ast.walk(ast.parse(path.read_bytes())) if type(n) is ast.ImportFrom]
        assert not [node.module for node in imports if "infer" in node.module], path


@pytest.mark.parametrize("suffix", ["npz", "pkl"])
@pytest.mark.parametrize("as_list", [False, True])
def test_a_short_file_is_read_like_the_others(saved_tree, out, suffix, as_list):
    paths = [
        saved_tree(sparse(sizes, number), f"runs/{number}.{suffix}")
        for number, sizes in enumerate([[6, 5], [6, 9, 7]])
    ]
    source = paths if as_list else paths[0].parent
    report = convert(source, out)
    assert lengths(open_store(out)) == [6, 5, 6, 9, 7]
    assert codes(report)["autoreset-rows"] == 3 and "possible-autoreset" not in codes(report)
    assert verify(out, against=source).ok


def test_a_short_group_is_read_like_the_others(tmp_path, converted):
    save_hdf5(tmp_path / "a.h5", {"run_0": sparse([6, 5], 0), "run_1": sparse([6, 9, 7], 1)})
    assert lengths(converted(tmp_path / "a.h5")) == [6, 5, 6, 9, 7]


def test_the_recorded_recipe_gives_the_same_store(saved_tree, converted):
    path = saved_tree(sparse([6, 9, 7], 0))
    [recorded] = converted(path).conversions[0]["recipes"][0].values()
    assert recorded["autoreset"] == "next_step"
    assert lengths(converted(path, recipe=recorded)) == [6, 9, 7]


def test_an_append_follows_the_recorded_recipe(saved_tree, out):
    first = saved_tree(sparse([6, 9, 7], 0), "runs/0.npz")
    convert(first.parent, out)
    first.unlink()
    folder = saved_tree(sparse([6, 5], 1), "runs/1.npz").parent
    convert(folder, out, append=True)
    assert lengths(open_store(out)) == [6, 9, 7, 6, 5]
    saved_tree(sparse([6, 9, 7], 0), "runs/0.npz")
    assert verify(out, against=folder).ok


def test_verify_does_not_depend_on_the_guess_that_settled_a_slot(saved_tree, out, monkeypatch):
    path = saved_tree(sparse([6, 9, 7], 0))
    convert(path, out)
    monkeypatch.setattr(choices, "guess_autoreset", lambda *_: Hypothesis("autoreset", "none"))
    assert [episode.steps for episode in inspect(path).episodes] == [6, 10, 8]
    assert verify(out, against=path).ok


def test_a_file_that_contradicts_the_inferred_recipe_is_an_error_with_a_way_out(saved_tree, out):
    folder = saved_tree(sparse([6, 9, 7], 0), "runs/0.npz").parent
    convert(folder, out)
    odd = saved_tree(sparse([4, 5, 6], 1, resets=False), "runs/1.npz")
    with pytest.raises(ReplayError, match='1.npz: .*"next_step", but here .*straight after 2'):
        convert(folder, out, append=True)
    moved = odd.rename(folder.parent / "odd.npz")
    convert(moved, out, append=True)
    saved_tree(sparse([6, 5], 2), "runs/2.npz")
    convert([folder, moved], out, append=True)
    assert lengths(open_store(out)) == [6, 9, 7, 4, 5, 6, 6, 5]
    assert verify(out, against=[folder, moved]).ok


def test_sampled_files_that_disagree_are_each_read_as_they_show(saved_tree, converted):
    saved_tree(sparse([6, 9, 7], 0), "runs/0.npz")
    folder = saved_tree(sparse([4, 5, 6], 1, resets=False), "runs/1.npz").parent
    store = converted(folder)
    assert lengths(store) == [6, 9, 7, 4, 5, 6]
    assert "autoreset" in message(store, "files-disagree")
    assert inspect(folder).recipe["autoreset"] is None


def test_a_file_may_prove_what_the_sample_did_not_show(saved_tree, converted):
    for number in range(30):
        sizes = [6, 9, 7] if number == 1 else [5]
        folder = saved_tree(sparse(sizes, number), f"runs/{number}.npz").parent
    assert lengths(converted(folder)) == [5, 6, 9, 7, *[5] * 28]


def test_files_with_other_arrays_have_a_recipe_of_their_own(saved_tree, converted):
    saved_tree(sparse([6, 9, 7], 0), "runs/0.pkl")
    other = sparse([4, 5, 6], 1, resets=False)
    other["state"] = other.pop("obs")
    store = converted(saved_tree(other, "runs/1.pkl").parent)
    assert lengths(store) == [6, 9, 7, 4, 5, 6] and "files-disagree" not in codes(store)
    assert len(store.conversions[0]["recipes"][0]) == 2


def test_one_file_of_tuples_shows_that_another_has_inverted_flags(saved_tree, converted, out):
    def steps(sizes):
        return [(*step[:4], 1.0 - step[4]) for step in tuples(joined(walks(sizes, len(sizes))))]

    shuffled = saved_tree(steps([6])[::-1], "runs/0.pkl")
    with pytest.raises(ReplayError):
        convert(shuffled, out)
    saved_tree(steps([6, 9, 7]), "runs/1.pkl")
    store = converted(shuffled.parent)
    assert [episode.terminated for episode in store.episodes] == [True, *[False] * 5, *[True] * 3]


def test_one_buffer_shows_that_another_has_wrapped_around(saved_tree, converted):
    rows = np.arange(12, dtype=np.int64)
    filling = {"obs": np.ones((12, 2)) * (rows < 5)[:, None], "action": (rows + 1) * (rows < 5)}
    full = saved_tree({"obs": np.ones((12, 2)), "action": np.roll(rows, 4), "ptr": 4}, "a/1.npz")
    assert "possible-ring-buffer" in codes(converted(full))
    saved_tree(filling | {"ptr": 5}, "a/0.npz")
    assert_array_equal(values(converted(full.parent), "action"), np.r_[1:6, 0:12])


def test_a_name_that_the_sample_did_not_test_binds_no_other_file(saved_tree, converted):
    for number in range(30):
        arrays = sparse([8], number) | {"mask": np.arange(8) < (4 if number == 1 else 8)}
        folder = saved_tree(arrays, f"runs/{number}.npz").parent
    assert lengths(converted(folder)) == [8] * 30


def test_the_first_rows_of_a_table_do_not_bind_its_later_rows(tmp_path, converted):
    # `trial` looks like episode ids, until the first done flag shows that it is not.
    count = 60_000
    lines = [f"{t},{t % 2},{t // 500},{int(t == count - 251)}" for t in range(count)]
    (tmp_path / "log.csv").write_text("\n".join(["obs,action,trial,done", *lines]))
    assert lengths(converted(tmp_path / "log.csv")) == [count - 250, 250]


@pytest.mark.parametrize("inferred_from", ["0.pkl", "1.pkl"])
def test_one_recipe_reads_lists_of_equal_and_unequal_episodes(saved_tree, converted, inferred_from):
    for number, sizes in enumerate([[7, 7, 7], [4, 9]]):
        episodes = [flat(NAMES, [episode]) for episode in walks(sizes, number)]
        folder = saved_tree(episodes, f"runs/{number}.pkl").parent
    recipe = json.loads(json.dumps(inspect(folder / inferred_from).recipe))
    assert recipe["time_axis"] == "list"
    assert lengths(converted(folder, recipe=recipe)) == [7, 7, 7, 4, 9]


@pytest.mark.parametrize("append", [False, True])
def test_one_source_does_not_decide_for_another(saved_tree, out, append):
    sources = [
        saved_tree(sparse([6, 9, 7], 0), "a/0.npz").parent,
        saved_tree(sparse([6, 5], 1) | {"obs": np.ones((12, 3))}, "b/1.npz").parent,
    ]
    for source in sources if append else [sources]:
        convert(source, out, append=append)
    assert lengths(open_store(out)) == [6, 9, 7, 6, 6]
    assert verify(out, against=sources).ok


def test_a_file_with_several_flags_and_no_sign_of_reset_rows_keeps_its_rows(saved_tree, converted):
    saved_tree(sparse([6, 9, 7], 0), "runs/0.npz")
    blind = sparse([5, 5, 5], 1, resets=False) | {"obs": np.ones((15, 3))}
    store = converted(saved_tree(blind, "runs/1.npz").parent)
    assert lengths(store) == [6, 9, 7, 5, 5, 5] and "1.npz" in message(store, "possible-autoreset")


def test_a_file_of_one_step_does_not_turn_the_time_axis_of_the_others(saved_tree, out):
    for number, size in enumerate([20, 20, 1]):
        noise = np.random.default_rng(number).normal(size=(size, 2, 7))
        folder = saved_tree({"obs": noise, "action": noise}, f"runs/{number}.npz").parent
    with pytest.raises(ReplayError, match="2.npz"):
        convert(folder, out)
    assert inspect(folder).recipe["time_axis"] is None


def test_a_tiny_file_of_tuples_does_not_overrule_the_sample(saved_tree, converted):
    saved_tree([(t, 0, 0.5, t + 1, t == 19) for t in range(20)], "runs/0.pkl")
    folder = saved_tree([(0, 1, 1.0, 1, False), (1, 0, 0.5, 7, True)], "runs/1.pkl").parent
    assert_array_equal(converted(folder).episodes[1]["reward"], [1.0, 0.5])


def test_work_that_was_done_with_another_recipe_is_not_resumed(saved_tree, out, monkeypatch):
    folder = saved_tree(sparse([6, 5], 0), "runs/0.npz").parent
    monkeypatch.setattr(plan, "_GROUP_TASKS", 1)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(EpisodeFilter, "admit", interrupt)
        convert(folder, out)
    saved_tree(sparse([6, 9, 7], 1), "runs/1.npz")
    convert(folder, out)
    assert lengths(open_store(out)) == [6, 5, 6, 9, 7]


def interrupt(*arguments):
    raise KeyboardInterrupt


def test_a_source_without_recorded_recipes_is_still_judged_file_by_file(
    saved_tree, out, monkeypatch
):
    saved_tree(sparse([6, 5], 0), "runs/0.npz")
    folder = saved_tree(sparse([6, 9, 7], 1), "runs/1.npz").parent
    with monkeypatch.context() as patch:  # as an earlier release would
        patch.setattr(plan.Plan, "choose_recipes", lambda *arguments: None)
        convert(folder, out)
    saved_tree(sparse([6, 5], 0), "runs/0.npz")
    saved_tree(sparse([4, 4, 4], 2), "runs/2.npz")
    convert(folder, out, append=True)
    assert lengths(open_store(out)) == [6, 6, 6, 9, 7, 4, 4, 4]
    assert verify(out, against=folder).ok


def test_flags_that_only_some_files_use_leave_their_slot_open(saved_tree):
    for number, mask in enumerate([np.arange(8) < 7, np.arange(8) < 4]):
        arrays = {"obs": np.arange(8.0), "action": np.ones(8), "masks": mask}
        folder = saved_tree(arrays, f"runs/{number}.npz").parent
    assert inspect(folder).recipe["boundaries"] == {"done": None}
