"""The safe unpickler, compared with pickle, PyTorch, joblib and pandas, and given bad input."""

import bz2
import collections
import datetime
import io
import lzma
import pickle
import random
import struct
import tracemalloc
import zipfile
import zlib

import numpy as np
import pytest
from helpers import assert_identical, lengths, values
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from replaytool.errors import BadReplayError
from replaytool.sources.containers import pickled
from replaytool.sources.decoders import pickles
from replaytool.sources.errors import RefusedError, blaming
from replaytool.sources.files import File, closing_archives


def read(path):
    """Load a file as the pickle container does."""
    file = File(path, path.name, path, path.stat().st_size, ())
    with closing_archives(), blaming(file):
        return pickled.unpickled(file)[0]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("unpickling") / "run.pkl"


def read_bytes(path, data):
    path.write_bytes(data)
    return read(path)


def assert_same(found, expected):
    if isinstance(expected, np.ndarray) and expected.dtype.hasobject:
        assert found.shape == expected.shape
        assert_same(found.tolist(), expected.tolist())
    elif isinstance(expected, np.ndarray | np.generic):
        native = expected.dtype.newbyteorder("=")
        assert (found.dtype.newbyteorder("="), found.shape) == (native, expected.shape)
        assert found.astype(native).tobytes() == expected.astype(native).tobytes()
    elif isinstance(expected, dict):
        assert list(found) == list(expected)
        assert_same(list(found.values()), list(expected.values()))
    elif isinstance(expected, list | tuple):
        assert type(found) is type(expected)
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    else:
        assert (type(found), found) == (type(expected), expected)


class Calls:
    """An object that pickles as the given call."""

    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


DTYPES = ["?", "u1", ">i4", "f2", "f8", "c8", "U3", "S2", "M8[s]", ">M8[ns]", "m8[5ms]", "M8[D]"]
arrays = hnp.arrays(st.sampled_from(DTYPES), hnp.array_shapes(min_dims=0, min_side=0, max_side=3))
atoms = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=4)
keys = st.recursive(
    atoms | st.binary(max_size=3), lambda inner: st.tuples(inner, inner), max_leaves=4
)
trees = st.recursive(
    keys
    | arrays
    | arrays.map(np.transpose)
    | arrays.filter(np.size).map(lambda array: array.flat[0])
    | st.lists(atoms, max_size=3).map(lambda items: np.array(items, object)),
    lambda inner: (
        st.lists(inner, max_size=3)
        | inner.map(lambda shared: (shared, shared))
        | st.dictionaries(keys, inner, max_size=3)
        | st.dictionaries(keys, inner, max_size=3).map(collections.OrderedDict)
    ),
    max_leaves=6,
)


@settings(max_examples=150)
@given(trees, st.integers(0, 5))
def test_it_agrees_with_pickle(tree, protocol):
    data = pickle.dumps(tree, protocol)
    assert_same(pickles.loads(data), pickle.loads(data))


@settings(max_examples=60)
@given(trees, st.integers(2, 5), st.sampled_from([0, 1, "zlib", "gzip", "bz2", "lzma", "xz"]))
def test_it_agrees_with_joblib(path, tree, protocol, compress):
    joblib = pytest.importorskip("joblib")
    joblib.dump(tree, path, compress, protocol)
    assert_same(read(path), joblib.load(path))


def test_joblib_steps_are_converted(tmp_path, converted):
    joblib = pytest.importorskip("joblib")
    steps = [(np.full(3, t / 2), t % 2, 1.0, np.full(3, t / 2 + 0.5), t == 5) for t in range(6)]
    joblib.dump(steps, tmp_path / "steps.pkl", compress=3)
    store = converted(tmp_path / "steps.pkl")
    assert lengths(store) == [6]
    assert values(store, "observation")[:6, 0].tolist() == [t / 2 for t in range(6)]


def test_lz4_is_refused_with_a_remedy_that_works(path):
    joblib = pytest.importorskip("joblib")
    frame = pytest.importorskip("lz4.frame")
    joblib.dump({"obs": np.arange(3)}, path, "lz4")
    with pytest.raises(BadReplayError, match="(?s)run.pkl.*lz4 -d"):
        read(path)
    assert_same(read_bytes(path, frame.decompress(path.read_bytes())), {"obs": np.arange(3)})


@given(st.datetimes(), st.none() | st.integers(-1439, 1439), st.integers(0, 5))
def test_datetimes_become_numpy_times_in_utc(time, minutes, protocol):
    expected = [np.datetime64(time, "us") - np.timedelta64(minutes or 0, "m")]
    expected.append(np.datetime64(time.date()))
    if minutes is not None:
        time = time.replace(tzinfo=datetime.timezone(datetime.timedelta(minutes=minutes)))
    assert_same(pickles.loads(pickle.dumps([time, time.date()], protocol)), expected)


class Zone(datetime.tzinfo):
    pass


def test_a_time_in_an_unknown_zone_is_not_taken_for_utc(path):
    time = datetime.datetime(2024, 1, 1, tzinfo=Zone())
    assert isinstance(read_bytes(path, pickle.dumps(time)), pickles.StandIn)


def save_tensors(torch, tensors, path, layout):
    if layout == "pickle":
        path.write_bytes(pickle.dumps(tensors))
    else:
        torch.save(tensors, path, _use_new_zipfile_serialization=layout == "zip")


TENSOR_DTYPES = (
    "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 bfloat16 float16 float32 float64 "
    "complex64 complex128"
)


@pytest.mark.parametrize("layout", ["zip", "old", "pickle"])
@pytest.mark.parametrize("dtype", TENSOR_DTYPES.split())
def test_it_agrees_with_torch(path, dtype, layout):
    torch = pytest.importorskip("torch")
    if not hasattr(torch, dtype):
        pytest.skip(f"this PyTorch has no {dtype}")
    base = torch.tensor(np.random.default_rng(0).random((6, 4)) * 120).to(getattr(torch, dtype))
    views = [base, base.T, base[2:, 1::2], base[3, 1], base[:0], base[1].expand(50, 4)]
    views.append(base.unfold(0, 3, 1))
    save_tensors(torch, views, path, layout)
    expected = [(view.float() if dtype == "bfloat16" else view).numpy() for view in views]
    assert_same(read(path), expected)


def test_every_bfloat16_is_widened_exactly(path):
    torch = pytest.importorskip("torch")
    tensor = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.bfloat16)
    torch.save(tensor, path)
    assert_identical(read(path), tensor.float().numpy())


@pytest.mark.parametrize(
    ("make", "facts"),
    [
        (lambda torch: torch.ones(1).expand(10**6, 10**6), "256 MiB.*contiguous"),
        (lambda torch: torch.tensor([1 + 2j]).conj(), "resolve_conj"),
        (lambda torch: torch.tensor([1 + 2j]).conj().imag, "resolve_neg"),
        (lambda torch: torch.ones(2).to(torch.float8_e5m2), "float8_e5m2.*float32"),
    ],
)
def test_tensors_that_cannot_be_read_are_refused(path, make, facts):
    torch = pytest.importorskip("torch")
    try:
        torch.save(make(torch), path)
    except KeyError:
        pytest.skip("this version of PyTorch cannot save the dtype")
    with pytest.raises(BadReplayError, match=f"(?s)run.pkl.*{facts}"):
        read(path)


def table(pandas):
    columns = {
        "a": [1, 2, 3],
        "text": ["x", "", "größer"],
        "b": [4, 5, 6],
        "flag": [True, False, True],
        "time": pandas.to_datetime([1, 2, 3], unit="s"),
        "category": pandas.Categorical(["v", None, "u"]),
        "nullable": pandas.array([2**60 + 1, None, 3]),
        "vector": [[0.5, 1], [2, 3], [4, 5]],
    }
    return pandas.DataFrame(columns)


@pytest.mark.parametrize("protocol", [2, 5])
@pytest.mark.parametrize(
    "change",
    [
        lambda frame: frame,
        lambda frame: frame.iloc[1:],
        lambda frame: frame.iloc[::-1, ::-1],
        lambda frame: frame.copy().iloc[[2, 0], [2, 5, 0, 1]],
        lambda frame: frame.set_index("text"),
        lambda frame: frame.set_index("time"),
    ],
)
def test_it_agrees_with_pandas(path, change, protocol):
    pandas = pytest.importorskip("pandas")
    frame = change(table(pandas))
    frame.to_pickle(path, protocol=protocol)
    columns = read(path).entries
    if frame.index.name:
        frame = frame.reset_index()
    assert set(columns) == set(frame)
    for name, column in columns.items():
        if name == "time":
            assert_same(column, frame[name].to_numpy())
        else:
            expected = [None if pandas.isna(cell) is True else cell for cell in frame[name]]
            assert column.tolist() == expected


def test_dataframes_are_converted(tmp_path, converted):
    pandas = pytest.importorskip("pandas")
    frames = [
        pandas.DataFrame({"obs": list(np.eye(n, 3)), "action": range(n), "reward": 0.5})
        for n in (4, 6)
    ]
    frames[0].to_pickle(tmp_path / "one.pkl")
    (tmp_path / "both.pkl").write_bytes(pickle.dumps(frames))
    assert_identical(values(converted(tmp_path / "one.pkl"), "observation"), np.eye(4, 3))
    assert lengths(converted(tmp_path / "both.pkl")) == [4, 6]


def test_numbered_columns_are_not_taken_for_rows(path):
    pandas = pytest.importorskip("pandas")
    pandas.DataFrame(np.eye(5, 2)).to_pickle(path)
    assert list(read(path).entries) == ["column_0", "column_1"]


def test_pandas_timestamps_keep_their_unit(path):
    pandas = pytest.importorskip("pandas")
    times = [pandas.Timestamp(5), pandas.Timestamp("2024-05-06 07:08:09+02:00")]
    assert_same(read_bytes(path, pickle.dumps(times)), [time.to_datetime64() for time in times])


@pytest.mark.parametrize(
    ("change", "facts"),
    [
        (lambda frame: frame["a"], "Series.*to_parquet"),
        (lambda frame: frame.set_index(["a", "b"]), "MultiIndex.*to_parquet"),
        (lambda frame: frame.assign(a=frame["time"].dt.to_period("D")), "Period.*to_parquet"),
        (lambda frame: frame[["a", "a"]], "two columns"),
    ],
)
def test_other_pandas_data_is_refused(path, change, facts):
    change(table(pytest.importorskip("pandas"))).to_pickle(path)
    with pytest.raises(BadReplayError, match=f"(?s)run.pkl.*{facts}"):
        read(path)


# Opcodes that leave a key on the stack. Hashing the first two takes 2**n steps, and hashing the
# third overflows the C stack.
KEYS = {
    "shared": b")" + b"2\x86" * 28,
    "shared and deep": b")" + b"2\x86" * 60,
    "deep": b")" + b"\x85" * 100_000,
    "frozensets": b")q\x00" + b"0(h\x00h\x00\x85\x91q\x00" * 60,
}
USES = {
    "SETITEM": b"}%bNs",
    "SETITEMS": b"}(%bNu",
    "DICT": b"(%bNd",
    "ADDITEMS": b"\x8f(%b\x90",
    "FROZENSET": b"(%b\x91",
    "OrderedDict": b"ccollections\nOrderedDict\n]%bN\x86a\x85R",
    "INST": b"(]%bN\x86aibuiltins\ndict\n",
    "object": b"cmine\nTable\n)R%bNs",
    "dtype": b"cnumpy\ndtype\n%b\x85R",
    "encoding": b"c_codecs\nencode\nVa\n%b\x86R",
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("key", KEYS)
def test_keys_that_take_too_long_to_hash_are_refused(path, key, use):
    with pytest.raises(BadReplayError, match="run.pkl.*refused"):
        read_bytes(path, USES[use] % KEYS[key] + b".")


def test_a_storage_key_is_not_hashed(path):
    with zipfile.ZipFile(path, "w") as archive:
        reference = b"(Vstorage\nctorch\nFloatStorage\n%bVcpu\nK\x01tQ." % KEYS["shared and deep"]
        archive.writestr("run/data.pkl", reference)
    with pytest.raises(BadReplayError, match="no valid key"):
        read(path)


def test_large_and_shared_keys_of_ordinary_tables_are_read():
    boards = [tuple((n, row, 0) for row in range(20)) for n in range(300)]
    q_values = {(board, action): 0.5 for board in boards for action in range(20)}
    data = [q_values, set(boards), frozenset(boards), {tuple(range(50_000)): 1}]
    assert pickles.loads(pickle.dumps(data, 4)) == data


ITEMS = [None] * 20_000
KEY = tuple(ITEMS)
RECONSTRUCT, EMPTY = np.zeros(1).__reduce__()[:2]


@pytest.mark.parametrize(
    "make",
    [
        lambda: {KEY: 1},
        lambda: Calls(list, (ITEMS,)),
        lambda: Calls(Zone, KEY),
        lambda: Calls(RECONSTRUCT, EMPTY, (1, (len(ITEMS),), np.dtype("O"), False, ITEMS)),
    ],
)
def test_endless_reuse_of_one_object_is_refused(make):
    data = pickle.dumps([make() for _ in range(2000)], 4)
    with pytest.raises(RefusedError, match="expand too far"):
        pickles.load(io.BytesIO(data), classes=pickles.ANY_CLASS)


def peak_bytes_of_refusal(path, data, facts):
    tracemalloc.start()
    try:
        with pytest.raises(BadReplayError, match=f"(?s)run.pkl.*{facts}"):
            read_bytes(path, data)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("opcode", [b"B", b"T", b"X", b"\x8b", b"\x8d", b"\x8e", b"\x95", b"\x96"])
@pytest.mark.parametrize("size", [10**6, 2**62 + 10**6, 2**63 + 10**6])
def test_a_false_size_is_called_damage(path, opcode, size):
    with pytest.raises(BadReplayError, match="cut off"):
        read_bytes(path, b"\x80\x05" + opcode + struct.pack("<Q", size) + b"abc.")


def test_a_shape_cannot_repeat_a_list(path):
    array = Calls(RECONSTRUCT, EMPTY, (1, ([0], 10**9), np.dtype("O"), False, []))
    assert peak_bytes_of_refusal(path, pickle.dumps(array), "impossible shape") < 1 << 20


@pytest.mark.parametrize("module", [bz2, lzma])
def test_decompression_has_a_limit(path, module, monkeypatch):
    monkeypatch.setattr(pickled, "_MAX_DECOMPRESSED_BYTES", 4 << 20)
    monkeypatch.setattr(pickled, "_MAX_RATIO", 10)
    data = module.compress(b"N" * (1 << 20)) * 1000
    assert peak_bytes_of_refusal(path, data, "decompresses to more than") < 32 << 20


@pytest.mark.parametrize("module", [zlib, bz2, lzma])
def test_damaged_compression_is_called_damage(path, module):
    data = module.compress(pickle.dumps(list(range(1000))))
    for damaged in (data[:-3], data[:40] + bytes(8) + data[48:]):
        with pytest.raises(BadReplayError, match="cut off or damaged"):
            read_bytes(path, damaged)


def valid_file(writer):
    tree = {
        "obs": np.arange(6.0).reshape(3, 2),
        "time": np.arange(2).astype("M8[s]"),
        "start": datetime.datetime(2024, 5, 6, tzinfo=datetime.timezone.utc),
        (1, "a"): [{1, 2}, np.float32(1), np.array([None, "a"]), collections.OrderedDict(a=b"b")],
    }
    if isinstance(writer, int):
        return pickle.dumps(tree, writer)
    library = pytest.importorskip(writer)
    stream = io.BytesIO()
    if writer == "joblib":
        library.dump(tree, stream)
    elif writer == "pandas":
        pickle.dump(table(library), stream)
    else:
        tensors = [library.ones(2).expand(3, 2), library.ones(2, dtype=library.bfloat16)]
        library.save(tensors, stream, _use_new_zipfile_serialization=False)
    return stream.getvalue()


MUTATIONS = 400


@pytest.mark.parametrize("writer", [0, 2, 5, "joblib", "torch", "pandas"])
def test_a_mutated_file_is_read_or_blamed(path, writer):
    original = valid_file(writer)
    rng = random.Random(0)
    for _ in range(MUTATIONS):
        data = bytearray(original)
        for _ in range(rng.randint(1, 2)):
            start, source = rng.randrange(len(data)), rng.randrange(len(data))
            piece = rng.choice([rng.randbytes(1), data[source : source + 1], data[source:][:9]])
            data[start : start + rng.choice([0, 1, len(piece)])] = piece
        try:
            read_bytes(path, data)
        except BadReplayError as error:
            assert path.name in str(error)
