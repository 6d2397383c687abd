"""Parsing keeps every value, whatever the file type and wherever a block starts."""

import csv
import io
import json
import pickle
import random
import tracemalloc
from pathlib import PurePosixPath

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import codes, contents, lengths, message, pictures, values
from numpy.testing import assert_array_equal
from PIL import Image

from replaytool import ReplayError, convert
from replaytool.sources.base import Options
from replaytool.sources.containers import CONTAINERS, cells, delimited, documents, stacking
from replaytool.sources.containers.trees import arrays_in
from replaytool.sources.decoders.views import gaps_of, problem_of, whole
from replaytool.sources.files import File, closing_archives
from replaytool.sources.infer.reader import read_hints


def save(path, columns):
    """Write columns, which are lists or arrays, in the file type that the suffix names."""
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    if path.suffix == ".csv":
        with path.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([columns, *(row.values() for row in rows)])
    elif path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    elif path.suffix == ".pkl":
        path.write_bytes(pickle.dumps(rows))
    elif path.suffix == ".parquet":
        pq.write_table(pa.table(columns), path, row_group_size=max(2, len(rows) // 4))
    elif path.suffix == ".npz":
        np.savez(path, **columns)
    else:
        with h5py.File(path, "w") as root:
            root.update({name: np.array(column) for name, column in columns.items()})
    return path


def steps(**columns):
    count = len(next(iter(columns.values())))
    return {"obs": [t / 2 for t in range(count)], "action": [1] * count} | columns


def use_small_blocks(monkeypatch):
    monkeypatch.setattr(delimited, "_BLOCK_CELLS", 1)
    monkeypatch.setattr(stacking, "_BATCH_VALUES", 2)
    monkeypatch.setattr(documents, "_MIN_STREAMED_BYTES", 0)
    monkeypatch.setattr(documents, "_BLOCK_CHARACTERS", 1 << 6)


@pytest.fixture(params=["whole", "in blocks"])
def any_block_size(request, monkeypatch):
    if request.param == "in blocks":
        use_small_blocks(monkeypatch)


@pytest.mark.usefixtures("any_block_size")
@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".pkl", ".parquet"])
@pytest.mark.parametrize(
    "words",
    [
        ["None", "None", "hit", "NA", "None", "null"],
        ["007", "1.50", "up", "down", "right", "left"],
        ["true", "TRUE", "maybe", "false", "False", "no"],
        ["[1, 2]", "[3, 4]", "a", "b", "c", "d"],
        ["a", "a\0", "a\0\0", "é", "b", "c"],
    ],
)
def test_text_is_kept_as_it_is_written(tmp_path, converted, suffix, words):
    path = tmp_path / f"a{suffix}"
    if suffix == ".csv":  # the writer of Python 3.10 refuses NUL
        lines = "".join(f'1,1,"{word}"\n' for word in words)
        path.write_text(f"obs,action,event\n{lines}", "utf-8")
    else:
        save(path, steps(event=words))
    store = converted(path)
    assert store.fields["info/event"].decode(store.array("info/event")).tolist() == words


@pytest.mark.usefixtures("any_block_size")
@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".pkl"])
class TestLargeIntegers:
    @pytest.mark.parametrize(
        "states",
        [
            [7, 8, 9, 10, 2**63 + 1, 2**63 + 2],
            [[7, 2**63 + 1], [8, 2**63 + 2]],
            [0.5, 1.5, 2.5, 3.5, 2**60, 10**20],
        ],
    )
    def test_are_kept(self, tmp_path, converted, suffix, states):
        store = converted(save(tmp_path / f"a{suffix}", steps(obs=states)))
        assert values(store, "observation").tolist() == states

    @pytest.mark.parametrize(
        "states", [[0.5, 1.5, 2.5, 3.5, 2**53 + 1, 2**53], [[0.5, 2**53 + 1], [0.5, 2**53]]]
    )
    def test_are_never_rounded(self, tmp_path, out, suffix, states):
        with pytest.raises(ReplayError, match="'obs' holds (.*too large|lists)"):
            convert(save(tmp_path / f"a{suffix}", steps(obs=states)), out)


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".pkl", ".parquet"])
def test_one_long_text_does_not_widen_the_others(tmp_path, converted, suffix):
    notes = ["ok"] * 1000
    notes[77] = "long" * 50_000
    path = save(tmp_path / f"a{suffix}", steps(note=notes))
    limit = csv.field_size_limit()
    tracemalloc.start()
    try:
        store = converted(path)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 100 << 20  # padding would take 800 MB
    assert store.fields["info/note"].decode(store.array("info/note")).tolist() == notes
    assert csv.field_size_limit() == limit


def test_the_expansion_limit_counts_bytes(tmp_path, out):
    replay = {"obs": [np.zeros((100, 100))] * 8000, "actions": np.zeros(8000, "u1")}
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(replay))
    with pytest.raises(ReplayError, match="expands"):
        convert(tmp_path / "a.pkl", out)


def encoded(frame, kind="PNG"):
    file = io.BytesIO()
    Image.fromarray(frame).save(file, kind)
    return file.getvalue()


@pytest.mark.parametrize("suffix", [".h5", ".npz", ".pkl", ".parquet"])
@pytest.mark.parametrize("kind", ["PNG", "JPEG"])
def test_image_files_in_byte_strings(tmp_path, converted, out, suffix, kind):
    files = [encoded(frame, kind) for frame in pictures(5)]
    store = converted(save(tmp_path / f"a{suffix}", steps(obs=files)))
    expected = [np.asarray(Image.open(io.BytesIO(file))) for file in files]
    assert np.abs(values(store, "observation") - np.array(expected, int)).max() <= 2 * (
        kind == "JPEG"
    )
    files[3] = b""
    with pytest.raises(ReplayError, match="image 3 of 'obs'"):
        convert(save(tmp_path / f"a{suffix}", steps(obs=files)), out)


def test_other_ways_to_hold_image_files(tmp_path, converted):
    frames = pictures(4)
    files = list(map(encoded, frames))
    vectors = [np.frombuffer(file, np.uint8) for file in files]
    with h5py.File(tmp_path / "a.h5", "w") as root:
        root["action"] = np.arange(4)
        dataset = root.create_dataset("obs", (4,), h5py.vlen_dtype(np.uint8))
        for row, vector in enumerate(vectors):
            dataset[row] = vector
    save(tmp_path / "a.pkl", steps(obs=vectors))
    save(tmp_path / "a.parquet", steps(obs=[{"bytes": file, "path": "a.png"} for file in files]))
    for name in ("a.h5", "a.pkl", "a.parquet"):
        assert_array_equal(values(converted(tmp_path / name), "observation"), frames)
    store = converted(save(tmp_path / "a.npz", steps(obs=[[file, file] for file in files])))
    assert_array_equal(values(store, "observation")[:, 1], frames)


def test_times_in_a_list_of_steps():
    rows = [{"obs": t, "clock": np.datetime64(t, "s")} for t in range(3)]
    assert arrays_in(rows, 100, read_hints(Options()))["clock"][:].tolist() == [0, 1, 2]


@pytest.mark.parametrize("suffix", [".npz", ".parquet"])
@pytest.mark.parametrize("dtype", ["datetime64[ns]", "timedelta64[ms]"])
def test_times_become_integers(tmp_path, converted, suffix, dtype):
    counts = 1_700_000_000_000_000_001 + np.arange(4, dtype=np.int64)
    store = converted(save(tmp_path / f"a{suffix}", steps(clock=counts.astype(dtype))))
    assert values(store, "info/clock").tolist() == counts.tolist()
    assert dtype in message(store, "times-as-integers")


@pytest.mark.parametrize("title", ["", "A game,of mine,on,Monday\n"])
def test_a_header_above_rows_without_numbers(tmp_path, converted, title):
    rows = "hall,north,dark,\nkitchen,east,lit,\ngarden,dig,lit,10\n"
    (tmp_path / "a.csv").write_text(f"{title}state,action,light,score\n{rows}")
    store = converted(tmp_path / "a.csv")
    assert values(store, "observation").tolist() == ["hall", "kitchen", "garden"]


@pytest.mark.parametrize("units", ["m,-,-", "[m/s],[-],[-]", "(rad),,", "m/s,N,"])
def test_a_row_of_units(tmp_path, converted, units):
    (tmp_path / "a.csv").write_text(f"obs,action,reward\n{units}\n0.5,1,0\n1.5,0,1\n")
    store = converted(tmp_path / "a.csv")
    assert values(store, "observation").tolist() == [0.5, 1.5]
    assert codes(store)["csv-unit-rows"] == 1


def test_other_words_below_a_header_are_not_skipped(tmp_path, out):
    (tmp_path / "a.csv").write_text("obs,action\nstart,wait\n0.5,1\n1.5,0\n")
    with pytest.raises(ReplayError, match="'obs'.*'start' in row 1"):
        convert(tmp_path / "a.csv", out)


@pytest.mark.parametrize(
    "options", [{}, {"fmt": "%6d"}, {"header": "A run, on Monday", "footer": "The end"}]
)
def test_files_from_savetxt(tmp_path, converted, options):
    (folder := tmp_path / "run").mkdir()
    np.savetxt(folder / "obs.csv", observations := np.arange(15).reshape(5, 3), **options)
    np.savetxt(folder / "actions.csv", actions := np.arange(10).reshape(5, 2), **options)
    store = converted(folder)
    assert_array_equal(values(store, "observation"), observations)
    assert_array_equal(values(store, "action"), actions)


@pytest.mark.parametrize("comments", ["# ", ""])
def test_a_header_from_savetxt(tmp_path, converted, comments):
    np.savetxt(tmp_path / "a.csv", np.eye(3), header="obs action reward", comments=comments)
    assert values(converted(tmp_path / "a.csv"), "reward").tolist() == [0, 0, 1]


def test_a_column_of_sentences_is_not_split(tmp_path, converted):
    (folder := tmp_path / "run").mkdir()
    (folder / "obs.csv").write_text("1 2\n3 4\n5 6\n")
    (folder / "actions.csv").write_text("command\ngo north\ntake 2\n3 4\n")
    assert values(converted(folder), "action").tolist() == ["go north", "take 2", "3 4"]


def test_cells_that_mix_numbers_and_words(tmp_path, converted):
    actions = ["(0, 'push')", "(1, 'pull')"]
    store = converted(save(tmp_path / "a.csv", steps(action=actions)))
    assert values(store, "action").tolist() == actions


LOOK = {"tool": "look"}
ANSWER = {"value": 4, "tool": "answer"}


@pytest.mark.parametrize(
    "episodes",
    [
        [[LOOK, ANSWER], [LOOK, ANSWER]],
        [[LOOK, LOOK], [ANSWER, ANSWER, ANSWER]],
        [[LOOK | {"value": None}, ANSWER], [ANSWER, {}]],
        [[{"args": {"x": 1}}, {"args": {"y": [1, 2]}}], [{"args": {}}, {"args": {"x": 1}}]],
        [[ANSWER, ANSWER | {"value": "4"}], [ANSWER, ANSWER]],
        [[1, "1", "wait"], [2, 3]],
    ],
)
def test_actions_that_vary_become_json(tmp_path, converted, episodes):
    histories = [[{"action": action, "reward": 1} for action in actions] for actions in episodes]
    store = converted(save(tmp_path / "a.jsonl", {"history": histories}), format="json")
    assert lengths(store) == list(map(len, episodes))
    assert list(map(json.loads, values(store, "action"))) == [*episodes[0], *episodes[1]]
    assert "'action'" in message(store, "actions-as-json")


def test_lists_of_actions_that_vary_stay_episodes(tmp_path, converted):
    replay = {"obs": [[0.5, 1.5], [2.5, 3.5, 4.5]], "actions": [[1, "wait"], [2, 3, 4]]}
    (tmp_path / "a.json").write_text(json.dumps(replay))
    store = converted(tmp_path / "a.json")
    assert lengths(store) == [2, 3]
    assert values(store, "action").tolist() == ["1", '"wait"', "2", "3", "4"]


def test_actions_with_the_same_keys_stay_columns(tmp_path, converted):
    actions = [ANSWER, ANSWER, dict.fromkeys(ANSWER)]
    store = converted(save(tmp_path / "a.jsonl", steps(action=actions)))
    assert values(store, "action/value").tolist() == [4, 4]


def test_json_lines_of_steps_are_never_loaded_whole(tmp_path, converted, monkeypatch):
    rows = [
        {"obs": {"x": [t, 0.5], "room": f"r{t % 3}"}, "action": t % 2, "done": t % 10 == 9}
        | {"reward": 0.5 if t > 20 else 0, "info": {"event": "hit"} if t == 17 else {}}
        for t in range(30)
    ]
    (path := tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    expected = contents(converted(path))
    use_small_blocks(monkeypatch)
    monkeypatch.delattr(documents, "_load_json")
    assert contents(converted(path)) == expected


def arrays_of(path):
    """Return all that the file's container makes of it, in a form that can be compared."""
    file = File(path, path.name, PurePosixPath(path.name), path.stat().st_size, ())
    [container] = [container for container in CONTAINERS if container.holds(file)]
    found = []
    with closing_archives(), container.open(file, read_hints(Options())) as arrays:
        for name, rows in arrays.items():
            gaps = gaps_of(rows)
            data = None if problem_of(rows) else whole(rows).tolist()
            found.append((name, problem_of(rows), repr(data), repr(gaps)))
    return found


CELLS = [
    *("", "None", "NA", "0", "-3", "007", "1.5", "1,5", "1,500", "1e999", "nan", "inf", "True"),
    *("false", "up", "[1, 2]", "[0.5 NaN]", "[1]", "[]", "tensor(2.5)", "(0, 'a')", "[1 ... 2]"),
    *map(str, (2**53 + 1, 2**63 + 1, 2**70, 2**70 + 1)),
]


@pytest.mark.parametrize("separator", ",;\t")
def test_no_csv_column_depends_on_its_blocks(tmp_path, monkeypatch, separator):
    rng = random.Random(0)
    columns = [rng.choices(rng.sample(CELLS, rng.randint(1, 3)), k=6) for _ in range(600)]
    rows = [[f"c{number}" for number in range(len(columns))], *zip(*columns, strict=True)]
    with (path := tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file, delimiter=separator).writerows(rows)
    expected = arrays_of(path)
    assert len(expected) == len(columns)
    for size in (1, 2 * len(columns)):
        monkeypatch.setattr(delimited, "_BLOCK_CELLS", size)
        for column, found, wanted in zip(columns, arrays_of(path), expected, strict=True):
            assert found == wanted, column


def test_printed_numbers_are_parsed_exactly_or_not_at_all():
    rng = random.Random(0)
    for _ in range(2000):
        scale = 2 ** rng.choice([3, 53, 54, 63, 64, 80])
        choices = [rng.randrange(scale), -rng.randrange(scale), rng.uniform(-scale, scale), 1]
        numbers = rng.choices(rng.sample(choices, 2), k=4)
        rows = rng.choice([numbers, [numbers[:2], numbers[2:]]])
        parsed = cells.ColumnParser(",").parse(list(map(str, rows))).values
        assert parsed.tolist() in (rows, list(map(str, rows)))
        assert scale > 2**53 or parsed.tolist() == rows


def test_no_cell_makes_the_parser_fail():
    rng = random.Random(0)
    pieces = [*"[]()[](),,  .-+e019\n'_٣\0", "nan", "True", "array(", "...", "9" * 5000]
    for _ in range(3000):
        column = ["".join(rng.choices(pieces, k=rng.randint(0, 6))) for _ in range(2)]
        parser = cells.ColumnParser(rng.choice(",;\t"))
        parsed = parser.parse(column).values
        parser.problem()
        if parsed is not None and parsed.dtype.kind in "UO":
            assert parsed.tolist() == [cell.strip() for cell in column]


def test_no_json_column_depends_on_its_blocks(tmp_path, monkeypatch):
    rng = random.Random(0)
    choices = [None, 1, 0.5, True, -1, 2**63 + 1, "a", "1", [], [1], [1, 2], [1, "a"], ["a", "b"]]
    choices += [{}, {"x": 1}, {"y": "a", "x": None}, [{"x": 1}], [[1], [2, 3]]]
    for _ in range(300):
        first, second = rng.choices(choices, k=2)
        column = [first] * rng.randint(1, 5) + rng.choices([first, second, None], k=4)
        path = save(tmp_path / "a.jsonl", steps(**{rng.choice(["obs", "action", "x"]): column}))
        expected = arrays_of(path)
        with monkeypatch.context() as patch:
            use_small_blocks(patch)
            assert arrays_of(path) == expected, column
