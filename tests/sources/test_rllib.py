"""Converting RLlib's offline data."""

import base64
import json
import pickle
import random
import shutil

import lz4.frame
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import codes, contents, lengths, message, messages, total, values

from replaytool import ReplayError, convert
from replaytool.errors import BadReplayError
from replaytool.sources.formats.rllib import packing

NAME = "output-2024-01-01_00-00-00_worker-1_0.json"


def fragment(eps_id, start, stop, done=False, scale=1):
    steps = range(start, stop)
    return {
        "type": "SampleBatch",
        "eps_id": [eps_id] * len(steps),
        "t": list(steps),
        "obs": [[scale * t] for t in steps],
        "new_obs": [[scale * (t + 1)] for t in steps],
        "actions": list(steps),
        "rewards": [1] * len(steps),
        "dones": [done and t == stop - 1 for t in steps],
    }


def as_rows(batch, drop=("type",)):
    columns = {key: column for key, column in batch.items() if key not in drop}
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def packed(value):
    return base64.b64encode(lz4.frame.compress(pickle.dumps(value))).decode()


@pytest.fixture
def run(tmp_path):
    def write(lines, name=NAME):
        (tmp_path / "run").mkdir(exist_ok=True)
        text = "".join(f"{line if isinstance(line, str) else json.dumps(line)}\n" for line in lines)
        (tmp_path / "run" / name).write_bytes(text.encode())
        return tmp_path / "run"

    return write


def actions(store):
    return [each["action"].tolist() for each in store.episodes]


@pytest.mark.slow
def test_every_dataset_agrees_with_rllibs_reader_apart_from_duplicates(corpus, converted):
    files = json.loads((corpus / "frameworks/samples/rllib/expected.json").read_bytes())["files"]
    assert len(files) == 22
    for path, expected in files.items():
        store = converted(corpus / "frameworks" / path)
        distinct = expected.get("distinct_id_t", expected["transitions"])
        assert (store.num_episodes, store.num_steps) == (expected["episodes"], distinct), path
        assert (
            sum(not (e.terminated or e.truncated) for e in store.episodes)
            == expected["unfinished_episodes"]
        ), path
        for each in store.episodes:
            assert each.final_observation is not None
        if duplicates := expected["transitions"] - distinct:
            assert codes(store)["rllib-duplicate-rows"] == duplicates
            continue
        assert lengths(store)[:20] == expected["episode_lengths"], path
        assert sum(each.truncated for each in store.episodes) == expected["truncated_rows"], path
        for key, field in expected["fields"].items():
            head, slash, rest = key.partition("/")
            name = (
                {"obs": "observation", "new_obs": "next_observation"}.get(head, head[:-1])
                + slash
                + rest
            )
            rows = values(store, name)
            assert list(rows.shape) == field["shape"], (path, key)
            assert rows.sum(dtype=np.float64) == pytest.approx(field["sum"]), (path, key)


def test_agents_and_policies(corpus, converted, out):
    source = corpus / "frameworks/generated/rllib/json_multiagent"
    store = converted(source)
    policies = sorted({each.metadata["policy"] for each in store.episodes})
    assert len(policies) == 2 and len({each.metadata["agent"] for each in store.episodes}) > 1
    assert all(isinstance(each.metadata["eps_id"], int) for each in store.episodes)
    wanted = store.select(lambda each: each.metadata["policy"] == policies[0])
    assert "--policy" in message(store, "rllib-several-policies")
    selected = converted(source, policy=policies[0])
    assert contents(selected) == contents(wanted)
    assert "rllib-several-policies" not in codes(selected)
    assert repr(policies[1]) in message(selected, "rllib-skipped-policies")
    with pytest.raises(ReplayError, match=f"'nobody'.*--policy.*{policies[0]}.*{policies[1]}"):
        convert(source, out, policy="nobody")


@pytest.mark.parametrize(
    "rewrite",
    [
        lambda lines: [{"value": line} for line in lines],
        lambda lines: [{"value": json.dumps(line)} for line in lines],
        lambda lines: [
            {"type": "MultiAgentBatch", "policy_batches": {"default_policy": line}}
            for line in lines
        ],
        lambda lines: [line | {"obs": packed(np.array(line["obs"]))} for line in lines],
        lambda lines: [
            line | {"obs": [packed(np.array(row)) for row in line["obs"]]} for line in lines
        ],
        lambda lines: [
            line | {"obs": packed(np.array([packed(np.array(r)) for r in line["obs"]]))}
            for line in lines
        ],
        lambda lines: [row for line in lines for row in as_rows(line)],
        lambda lines: [row for line in lines for row in as_rows(line, ("type", "t"))],
        lambda lines: [
            lines[0],
            lines[0],
            lines[1],
            lines[2],
            lines[1],
            fragment(7, 1, 6, done=True),
            lines[3],
        ],
        lambda lines: [lines[0], lines[1], lines[3], lines[2]],
        lambda lines: [line | {"t": [float(t) for t in line["t"]]} for line in lines],
        lambda lines: [
            "\r".join(" " * 600 + json.dumps(line) for line in lines) + "\r" * (1 << 20)
        ],
        lambda lines: ["\ufeff" + json.dumps(lines[0]) + "\r", "", " \r", *lines[1:]],
    ],
)
def test_every_encoding_and_repetition_gives_the_same_episodes(run, converted, rewrite):
    lines = [
        fragment(7, 0, 2),
        fragment(2**62 + 1, 0, 3),
        fragment(7, 2, 4),
        fragment(7, 4, 6, done=True),
    ]
    expected = converted(run(lines))
    assert actions(expected) == [[0, 1, 2, 3, 4, 5], [0, 1, 2]]
    assert expected.episodes[1].metadata["eps_id"] == 2**62 + 1
    assert contents(converted(run(rewrite(lines)))) == contents(expected)


def test_shuffled_rows_are_put_in_order(run, converted):
    rows = as_rows(fragment(1, 0, 9, done=True)) + as_rows(fragment(2, 0, 9, done=True))
    random.Random(0).shuffle(rows)
    assert actions(converted(run(rows))) == [list(range(9))] * 2


def test_a_reused_id_is_a_new_episode_even_if_it_starts_alike(run, converted):
    again = [fragment(0, 0, 1), fragment(0, 1, 3, done=True, scale=5)]
    store = converted(run([fragment(0, 0, 3, done=True), *again, fragment(0, 0, 2, scale=9)]))
    assert actions(store) == [[0, 1, 2], [0, 1, 2], [0, 1]]
    assert "rllib-duplicate-rows" not in codes(store)


def test_two_runs_in_one_folder_stay_apart(run, converted):
    run([fragment(0, 0, 3)])
    run([fragment(0, 3, 4, done=True)], NAME.replace("1_0.", "1_1."))
    assert actions(converted(run([fragment(0, 0, 3)], NAME.replace("2024", "2025")))) == [
        [0, 1, 2, 3],
        [0, 1, 2],
    ]


def test_a_gap_is_never_joined(run, converted):
    for drop in (("type",), ("type", "t")):
        store = converted(
            run(as_rows(fragment(1, 0, 2), drop) + as_rows(fragment(1, 5, 7, done=True), drop))
        )
        assert [each["next_observation"].ravel().tolist() for each in store.episodes] == [
            [1, 2],
            [6, 7],
        ]


def test_bare_nan_is_read(run, converted):
    store = converted(run([fragment(1, 0, 2) | {"rewards": [float("nan"), float("inf")]}]))
    assert str(values(store, "reward").tolist()) == "[nan, inf]"


def test_without_ids_the_flags_split(run, converted):
    rows = [
        row
        for _ in range(2)
        for row in as_rows(fragment(0, 0, 3, done=True), ("type", "t", "eps_id"))
    ]
    assert lengths(converted(run(rows))) == [3, 3]


def test_tuple_and_dict_columns(run, converted):
    line = fragment(0, 0, 3, done=True)
    line |= {
        "obs": [packed(np.zeros((3, 2))), [1, 2, 3]],
        "new_obs": [packed(np.zeros((3, 2))), [2, 3, 4]],
    }
    store = converted(run([line | {"actions": [{"a": n, "b": [0.5]} for n in range(3)]}]))
    assert list(store.fields) == [
        "observation/0",
        "observation/1",
        "action/a",
        "action/b",
        "reward",
    ]


def test_repeated_writes_of_a_table_are_dropped(tmp_path, converted):
    rows = as_rows(fragment("aa", 0, 4, done=True), ("type", "t")) + as_rows(
        fragment("bb", 0, 4), ("type", "t")
    )
    for write, count in enumerate((2, 6, 8), 1):
        (folder := tmp_path / f"env/run-000001-{write:05}").mkdir(parents=True)
        for number in range(count):
            pq.write_table(
                pa.Table.from_pylist([rows[number]]), folder / f"1_{number:06}_000000.parquet"
            )
    store = converted(tmp_path / "env")
    assert actions(store) == [[0, 1, 2, 3]] * 2
    assert codes(store)["rllib-duplicate-rows"] == 8


def test_parquet_with_a_batch_in_each_row(tmp_path, converted):
    lines = [
        line | {"obs": packed(np.array(line["obs"]))}
        for line in (fragment(1, 0, 2), fragment(1, 2, 3, done=True))
    ]
    pq.write_table(pa.Table.from_pylist(lines), tmp_path / "a.parquet")
    assert total(converted(tmp_path / "a.parquet"), "observation") == 3


@pytest.mark.parametrize("with_t", [True, False])
def test_a_bad_line_is_named_and_only_its_episodes_are_lost(run, converted, out, with_t):
    lines = [fragment(1, 0, 2, done=True), fragment(2, 0, 2), fragment(3, 0, 1), fragment(2, 2, 4)]
    lines += [
        fragment(3, 1, 3, done=True),
        fragment(2, 4, 6, done=True),
        fragment(4, 0, 4, done=True),
    ]
    lines = [
        {key: column for key, column in line.items() if with_t or key != "t"} for line in lines
    ]
    lines[3] = json.dumps(lines[3])[:50]
    with pytest.raises(BadReplayError, match=f"{NAME}, line 4: .*cut off"):
        convert(run(lines), out)
    assert actions(converted(run(lines), skip_bad=True)) == [[0, 1], [0, 1, 2], [0, 1, 2, 3]]


def test_a_file_with_a_damaged_first_line_is_reported_and_not_ignored(run, out):
    run([fragment(1, 0, 2)])
    with pytest.raises(ReplayError, match="mine.json, line 1"):
        convert(run(["garbage", fragment(2, 0, 2)], "mine.json"), out)


def test_a_bad_row_of_a_table_is_named(run, out):
    rows = as_rows(fragment(1, 0, 9, done=True))
    rows[6]["obs"] = [[1], "x"]
    with pytest.raises(ReplayError, match="line 7"):
        convert(run(rows), out)


def test_the_other_files_of_a_run_change_nothing_and_other_formats_are_listed(
    corpus, run, converted, out
):
    folder = run([fragment(1, 0, 2, done=True)])
    expected = contents(converted(folder))
    (folder / "params.json").write_text('{\n  "obs": [1], "output": "logdir"\n}')
    (folder / "result.json").write_text('{"episode_reward_mean": 1.0}\n')
    (folder / "params.pkl").write_bytes(pickle.dumps({"space": np.zeros(2)}))
    assert contents(converted(folder)) == expected
    shutil.copy(corpus / "frameworks/samples/mlagents/genC_test4.demo", folder)
    with pytest.raises(ReplayError, match=r"mlagents \(genC_test4.demo\).*rllib .* --format"):
        convert(folder, out)
    store = converted(folder, format="rllib")
    assert contents(store) == expected
    assert any("genC_test4.demo" in note.text for note in messages(store))


def test_a_column_that_expands_past_the_limit_is_refused(run, out, monkeypatch):
    monkeypatch.setattr(packing, "MAX_EXPANDED_BYTES", 1000)
    for store_size in (True, False):
        bomb = base64.b64encode(lz4.frame.compress(bytes(40 << 20), store_size=store_size)).decode()
        with pytest.raises(BadReplayError, match="line 1: .*limit of 2 GiB"):
            convert(run([fragment(1, 0, 2) | {"obs": bomb}]), out)


def test_episodes_that_differ_in_any_one_value_are_not_duplicates(run, converted):
    grids = np.eye(300)[:, None].repeat(2, 1)
    lines = [fragment(0, 0, 2, done=True) | {"obs": g.tolist(), "new_obs": None} for g in grids]
    assert converted(run(lines)).num_episodes == 300


def test_episodes_that_differ_in_how_they_end_are_not_duplicates(run, converted):
    ending = {"terminateds": [False, False], "truncateds": [False, True]}
    lines = [fragment(0, 0, 2, done=True)] * 2 + [fragment(0, 0, 2) | ending]
    lines.append(lines[-1] | {"new_obs": [[1], [9]]})
    store = converted(run(lines))
    assert [e.ending for e in store.episodes] == ["terminated", "truncated", "truncated"]


def paired(eps_id, count, by_member):
    pairs = np.arange(count)[:, None] + [0, 10]
    return fragment(eps_id, 0, count, True) | {
        "actions": (pairs.T if by_member else pairs).tolist()
    }


@pytest.mark.parametrize("counts", [[2, 3], [3, 2]])
@pytest.mark.parametrize("by_member", [False, True])
def test_other_lines_settle_a_square_column(run, converted, counts, by_member):
    store = converted(run([paired(n, count, by_member) for n, count in enumerate(counts)]))
    found = [values(store, f"action/{n}") for n in "01"] if by_member else values(store, "action").T
    assert (found[1] - found[0]).tolist() == [10] * 5
    assert "rllib-square-column" not in codes(store)


def test_a_column_that_is_square_throughout_names_its_option(run, converted):
    store = converted(run([paired(0, 2, True)]))
    assert values(store, "action/1").tolist() == [10, 11]
    assert "square_columns=rows" in message(store, "rllib-square-column")
    store = converted(run([paired(0, 2, False)]), options={"square_columns": "rows"})
    assert values(store, "action").tolist() == [[0, 10], [1, 11]]
    assert "rllib-square-column" not in codes(store)


@pytest.mark.parametrize("tabular", [False, True])
def test_rewards_may_be_absent(run, converted, tabular):
    line = {key: column for key, column in fragment(7, 0, 3, True).items() if key != "rewards"}
    store = converted(run(as_rows(line) if tabular else [line]))
    assert (list(store.fields), lengths(store)) == (["observation", "action"], [3])
    assert store.episodes[0].terminated


@pytest.mark.parametrize("tabular", [False, True])
@pytest.mark.parametrize("row", [0, 2])
@pytest.mark.parametrize("value", [None, "NA", "1.5"])
@pytest.mark.parametrize("key", ["obs", "actions", "rewards", "dones", "t"])
def test_a_value_that_is_not_a_number_is_named(run, out, key, value, row, tabular):
    line = fragment(1, 0, 3, True)
    line[key][row] = [value] if key == "obs" else value
    facts = f"line {row + 1 if tabular else 1}: '{key}' .*{json.dumps(value)}"
    with pytest.raises(BadReplayError, match=facts):
        convert(run(as_rows(line) if tabular else [line]), out)


def test_printed_arrays_are_refused_as_such(run, out):
    line = fragment(1, 0, 3)
    for lines in (
        [line | {"obs": "[[0.]\n [1.]\n [2.]]"}],
        as_rows(line | {"obs": ["[0. 1.]"] * 3}),
    ):
        with pytest.raises(BadReplayError, match=r"'obs' .*\[0\..*array\.tolist"):
            convert(run(lines), out)


def test_an_info_with_nulls_is_mentioned_and_costs_no_episode(run, converted):
    lines = [fragment(1, 0, 2) | {"p": [0.5, 0.5]}, fragment(1, 2, 4, True) | {"p": [None, 0.5]}]
    for form in (lines, [row for line in lines[::-1] for row in as_rows(line)]):
        store = converted(run(form))
        assert lengths(store) == [4] and "'p'" in message(store, "rllib-skipped-columns")


def test_integers_in_one_line_and_fractions_in_the_next(run, converted):
    store = converted(run([fragment(1, 0, 2), fragment(1, 2, 3, True) | {"actions": [0.5]}]))
    assert values(store, "action").tolist() == [0, 1, 0.5]


def test_rows_with_nothing_to_count_them_by_are_not_taken_for_batches(tmp_path, converted):
    pq.write_table(pa.table({"obs": [[1, 2]] * 3, "actions": [[1, 2]] * 3}), tmp_path / "a.parquet")
    assert lengths(converted(tmp_path / "a.parquet")) == [3]


def test_dones_at_a_truncation_is_not_a_termination(run, converted):
    line = fragment(1, 0, 2, True) | {"truncateds": [False, True]}
    assert converted(run([line])).episodes[0].ending == "truncated"


def test_text_may_look_like_a_number_once_it_is_known_to_be_text(run, converted):
    lines = [fragment(n, 0, 1, True) | {"actions": [word]} for n, word in enumerate(["go", "7"])]
    assert values(converted(run(lines)), "action").tolist() == ["go", "7"]
