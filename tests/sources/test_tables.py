"""CSV and JSON as people save them, and tables that name images."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import codes, contents, lengths, message, pictures, values
from numpy.testing import assert_array_equal
from PIL import Image

from replaytool import ReplayError, convert
from replaytool.sources.containers import delimited
from replaytool.sources.containers.base import NOTHING_TO_CONVERT

CLEAN = """episode,obs_0,obs_1,action,reward,done
0,0.5,1.25,left,1.5,False
0,0.75,1.5,right,0.5,True
1,9.5,8.25,left,-1.0,False
1,9.75,8.5,"up, fast",2.0,False
1,9.25,8.0,left,0.0,True
"""
LINES = CLEAN.splitlines()


def separated(mark):
    return CLEAN.replace(",", mark).replace(f"up{mark}", "up,")


@pytest.fixture
def table(tmp_path):
    def save(text, name="steps.csv"):
        (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
        return tmp_path / name

    return save


@pytest.fixture(params=["whole", "in blocks"])
def any_block_size(request, monkeypatch):
    if request.param == "in blocks":
        monkeypatch.setattr(delimited, "_BLOCK_CELLS", 1)


def test_a_clean_table(table, converted):
    store = converted(table(CLEAN))
    assert lengths(store) == [2, 3] and all(each.terminated for each in store.episodes)
    assert values(store, "observation")[2].tolist() == [9.5, 8.25]
    assert values(store, "action")[3] == "up, fast"


@pytest.mark.usefixtures("any_block_size")
@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "\n\n") + ",,,,,\n",
        separated("\t"),
        separated(";"),
        separated(";").replace(".", ","),
        "sep=;\n" + separated(";"),
        "CartPole, second try\n\n" + CLEAN,
        "Run of Monday,,,,,\n" + CLEAN,
        "# " + CLEAN,
        CLEAN.replace("False", "FALSE").replace("True", "1"),
        "\n".join(
            ",".join(f'"{c}"' for c in line.split(",")) if "up" not in line else line
            for line in LINES
        ),
        "\n".join(f"{n - 1 if n else ''},{line}" for n, line in enumerate(LINES)),
        "\n".join([*LINES[:3], LINES[0], *LINES[3:]]),
        CLEAN.replace(",", ", ").replace("up,  ", "up, "),
    ],
)
def test_variations_of_a_table_give_the_same_store(table, converted, text):
    assert contents(converted(table(text, "steps.CSV"))) == contents(converted(table(CLEAN)))


@pytest.mark.parametrize(
    ("text", "facts"),
    [
        (CLEAN.encode("utf-16"), "UTF-8"),
        (CLEAN.replace("-1.0,", ""), "line 4 .*5 cells.*6 columns"),
        (CLEAN.replace("9.75", "oops"), "'obs'.*'oops'.*row 4"),
        (CLEAN.replace("9.75", ""), "'obs'.*row 4"),
        (CLEAN.replace("-1.0", ""), "row 3 .*'reward'"),
        (CLEAN.replace("obs_1", "obs_0"), "two columns.*'obs_0'"),
        (CLEAN.replace("True", "2"), "'done'.* 2,.*--map info/done=done"),
        (LINES[0], "header.*no rows"),
        ("obs,action\n[1. 2. ... 8. 9.],0\n[1. 2. ... 8. 9.],1", r"'obs'.*'\.\.\.'.*row 1"),
        ('obs,action,reward\n1,0,"1,250.5"\n2,0,750', "'reward'.*'1,250.5'"),
        ("obs\taction\treward\n1\t0\t1,500\n2\t0\t750", "'reward'.*'1,500'.*decimal"),
        ("obs;action;reward\n1;0;1,5\n2;0;1 200,5", "'reward'.*thousands.*'1 200,5'"),
        ("obs,action,reward\n1,0,good\n2,0,bad", "'reward'.*text.*--map reward="),
        ('obs,action\n"1,5",0\n"2,5",1', "'obs'.*'1,5'.*decimal"),
    ],
)
def test_an_error_names_the_fault(table, out, text, facts):
    with pytest.raises(ReplayError, match=f"steps.csv.*{facts}"):
        convert(table(text), out)


@pytest.mark.parametrize(
    "spelling",
    [
        "[{}, {}]",
        "[ {}  {}]",
        "({}, {})",
        "tensor([{}, {}], device='cpu')",
        "[np.float32({}), np.float32({})]",
    ],
)
def test_cells_that_hold_a_list(table, converted, spelling):
    rows = [f'"{spelling.format(t + 0.5, -t)}",{t % 2}' for t in range(3)]
    store = converted(table("\n".join(["state,action", *rows])))
    assert values(store, "observation").tolist() == [[0.5, 0], [1.5, -1], [2.5, -2]]


@pytest.mark.usefixtures("any_block_size")
def test_a_column_of_integers_may_continue_with_floats(table, converted):
    store = converted(table("obs,action,reward\n1,0,0\n2,0,0\n3,1,0\n4,0,0.5\n"))
    assert values(store, "reward").tolist() == [0, 0, 0, 0.5]


def test_a_first_row_with_a_word_is_no_header(table, converted):
    store = converted(
        table("4.0,6.0,w\n4.5,6.5,a\n5.0,7.0,w\n"), map={"observation": "0,1", "action": 2}
    )
    assert values(store, "action").tolist() == ["w", "a", "w"]


def test_a_last_row_that_only_holds_the_observation(table, converted):
    text = "obs,action,reward,done\n1,0,1,0\n2,1,1,1\n3,,,\n7,1,0,1\n8,,,\n"
    store = converted(table(text))
    assert lengths(store) == [2, 1] and values(store, "next_observation").tolist() == [2, 3, 8]
    assert codes(store)["final-observation-rows"] == 2


@pytest.mark.parametrize("prefix", ["frames/", "/home/someone/data/frames/", "C:\\data\\frames\\"])
def test_a_column_of_image_paths(tmp_path, table, converted, out, prefix):
    (tmp_path / "data/frames").mkdir(parents=True)
    for name, frame in zip("cab", frames := pictures(3), strict=True):
        Image.fromarray(frame).save(tmp_path / f"data/frames/{name}.png")
    path = table(
        "image,action\n" + "".join(f"{prefix}{name}.png,1\n" for name in "cab"), "data/a.csv"
    )
    assert_array_equal(values(converted(path.parent), "observation"), frames)
    (tmp_path / "data/frames/b.png").rename(tmp_path / "b.png")
    table("image,action\nframes/a.png,1\n../b.png,1\n", "data/a.csv")
    with pytest.raises(ReplayError, match="a.csv: .*'../b.png'.*--map info/image=image"):
        convert(path.parent, out)
    store = converted(path.parent, map={"info/image": "image"})
    assert values(store, "info/image")[1] == "../b.png"


def test_parquet_with_an_episode_in_each_row(tmp_path, converted):
    rows = [{"obs": [[t, t] for t in range(n + 1)], "actions": [1] * n, "seed": n} for n in (3, 2)]
    pq.write_table(pa.Table.from_pylist(rows), path := tmp_path / "a.parquet")
    store = converted(path)
    assert lengths(store) == [3, 2] and store.episodes[1].metadata == {"seed": 2}


def test_json_with_nested_observations_and_gaps(table, converted):
    steps = [{"state": {"x": t, "held": [t, 0]}, "action": t % 2, "note": None} for t in range(3)]
    steps[1]["bonus"] = 2
    store = converted(
        table("\ufeff" + json.dumps({"env": "maze", "steps": steps}, indent=1), "a.json")
    )
    assert list(store.fields) == ["observation/held", "observation/x", "action"]
    assert store.episodes[0].metadata == {"env": "maze"}
    assert "bonus -> left out" in message(store, "key-meanings")


def test_json_lines_that_are_cut_off(table, out):
    line = json.dumps({"state": [1, 2], "action": 0, "reward": 1.0})
    with pytest.raises(ReplayError, match="a.jsonl: .*cut off"):
        convert(table(f"{line}\n{line}\n{line[:20]}", "a.jsonl"), out)


@pytest.mark.parametrize("name", ["a.json", "a.parquet"])
@pytest.mark.parametrize("keys", ["obs actions rewards done", "obs action reward dones"])
@pytest.mark.slow
def test_a_file_with_only_some_rllib_names_is_not_read_as_rllib(tmp_path, converted, name, keys):
    t = np.arange(60_000)  # more rows than format detection reads
    columns = dict(zip(keys.split(), [t / 7, t % 2, t * 0.0, t % 20_000 == 19_999], strict=True))
    if name == "a.json":
        (tmp_path / name).write_text(json.dumps({k: v.tolist() for k, v in columns.items()}))
    else:
        pq.write_table(pa.table(columns), tmp_path / name)
    store = converted(tmp_path / name)
    assert lengths(store) == [20_000] * 3 and list(store.fields) == [
        "observation",
        "action",
        "reward",
    ]


def test_numbers_that_json_has_as_text(table, converted):
    steps = [{"obs": [str(t), "0.5"], "action": "up", "reward": f"{t}.5"} for t in range(3)]
    store = converted(table(json.dumps(steps), "a.json"))
    assert values(store, "reward").tolist() == [0.5, 1.5, 2.5]
    assert values(store, "observation")[2].tolist() == [2, 0.5]


def test_a_column_of_frame_numbers_chooses_the_images(tmp_path, table, converted):
    (tmp_path / "run/images").mkdir(parents=True)
    for number, frame in enumerate(frames := pictures(4)):
        Image.fromarray(frame).save(tmp_path / f"run/images/{number}.png")
    store = converted(table("frame,action\n0,1\n1,0\n3,1\n", "run/a.csv").parent)
    assert_array_equal(values(store, "observation"), frames[[0, 1, 3]])


def test_images_that_are_left_out_get_the_reason_that_applies(tmp_path, table, converted):
    (tmp_path / "run/plots").mkdir(parents=True)
    for number, frame in enumerate(pictures(2)):
        Image.fromarray(frame).save(tmp_path / f"run/plots/{number}.png")
    folder = table(CLEAN, "run/a.csv").parent
    assert "'plots'" in message(converted(folder), "too-few-images")
    table("obs,action,plots\n1,0,5\n2,1,6\n", "run/a.csv")
    assert "'plots'" in message(converted(folder), "image-name-taken")


def test_an_empty_table_is_to_be_removed_and_not_repaired(table, out):
    with pytest.raises(ReplayError) as caught:
        convert(table(LINES[0]), out, format="csv")
    assert NOTHING_TO_CONVERT in str(caught.value)


def test_tables_that_are_skipped_beside_a_replay_are_named(table, converted):
    table("episode,reward\n1,10\n2,12\n", "progress.csv")
    table("a,b\n1,2\n3,4\n5\n", "ragged.csv")
    store = converted(table(CLEAN).parent)
    assert codes(store)["files-without-steps"] == 1
    assert "progress.csv" in message(store, "files-without-steps")
    assert "ragged.csv" in message(store, "unreadable-text-file")


@pytest.mark.parametrize("spelling", ["\u2212{}", "{}-"])
def test_numbers_with_an_unusual_minus_do_not_become_text(tmp_path, out, spelling):
    rows = [f"{spelling.format(number / 4)},1" for number in range(1, 9)]
    (tmp_path / "a.csv").write_text("\n".join(["obs,action", *rows]), "utf-8")
    with pytest.raises(ReplayError, match="'obs' holds text among its numbers.*row 1"):
        convert(tmp_path / "a.csv", out)
