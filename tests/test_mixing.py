"""Tests of mixes of different robots, which are compared with padding one sample at a time."""

import itertools
import json
import pickle

import numpy as np
import pytest
from helpers import assert_identical, pictures
from numpy.testing import assert_allclose, assert_equal

from replaytool import (
    Goal,
    ReplayWarning,
    create_store,
    load_statistics,
    mix,
    normalize,
    open_store,
    save_statistics,
    unnormalize,
)
from replaytool.errors import ArgumentError, ArgumentTypeError, UnknownNameError
from replaytool.reader import mixed_plan

# Each robot's joints, dtype, cameras, tasks and options for writing.
ROBOTS = [
    (5, "f4", ["top", "wrist"], ["lift", "pour"], {}),
    (3, "f8", ["cam"], ["wipe", "lift", "stack"], {"codec": "jpeg"}),
    (2, "i2", [], ["push"], {"codec": {"observation/joints": "zstd", "action": "zstd"}}),
]
MAPS = [
    {},
    {"observation/top": "observation/cam"},
    {"observation/state": "observation/joints", "info": "extra"},
]
VECTORS = ("state", "action")


def write(path, *episodes, **options):
    with create_store(path, **options) as writer:
        for number, steps in enumerate(episodes):
            writer.add_episode(steps, terminated=number == 0, truncated=number == 1)
    return open_store(path)


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    folder = tmp_path_factory.mktemp("robots")
    for number, (joints, dtype, cameras, tasks, options) in enumerate(ROBOTS):
        random = np.random.default_rng(number)
        state, info = ("joints", "extra") if number == 2 else ("state", "info")
        episodes = []
        for length, first in [(9, 0), (4, 10), (12, 20)]:
            rows = length + (first < 20)
            numbers = random.normal(100 * number + 50, 9, (rows + length, joints)).astype(dtype)
            steps = {f"observation/{c}": pictures(rows, 8, 16, first + len(c)) for c in cameras}
            steps[f"observation/{state}"], steps["action"] = np.split(numbers, [rows])
            steps["observation/row"] = np.arange(rows, dtype=np.int64) + first
            steps["reward"] = random.random(length).astype("f8" if number == 1 else "f4")
            steps[f"{info}/task"] = random.choice(tasks, length)
            if number == 1:
                steps["info/operator"] = random.choice(["ann", "bo"], length)
            episodes.append(steps)
        write(folder / f"{number}.zarr", *episodes, **options)
    return [folder / f"{number}.zarr" for number in range(3)]


@pytest.fixture
def stores(paths):
    return list(map(open_store, paths))


def transitions(store):
    return store.transitions([*store.fields, "next_observation", "discount"], stack=2)


def new_key(key):
    return key.replace("/cam", "/top").replace("/joints", "/state").replace("extra", "info")


def sampler(random):
    """Return a function that makes the same random kind of samples from any store."""
    fill = str(random.choice(["edge", "zero"]))
    size, other = random.integers(1, 4, 2).tolist()
    is_sequence, has_pad, has_next, has_offsets = random.random(4) < 0.5

    def make(store):
        fields = [*store.fields, "row_index", "return_to_go", "terminated"]
        fields += ["next_observation"] * bool(has_next)
        if not is_sequence:
            return store.transitions([*fields, "discount"], size, 0.9, other, fill)
        offsets = {name: [-1, 0] for name in store.fields if name.startswith("observation")}
        offsets |= {f"next_{name}": [0, 7] for name in offsets if has_next}
        offsets = {"action": range(other + 3), **offsets} if has_offsets else None
        pad = (size - 1, size - 1) if has_pad else None
        return store.sequences(size, fields=fields, pad=pad, offsets=offsets, fill=fill)

    return make


def unmixed(sources, weights, size, **schedule):
    """Yield each batch as a list of its samples, which are read one by one from their sources.

    Which samples those are comes from a mix that needs no padding, whose order must be the same.
    """
    numbered = [numbers_only(source) for source in sources]
    for batch in mix(numbered, weights).batches(size, **schedule):
        pairs = zip(batch["source_index"].tolist(), batch["number"].tolist(), strict=True)
        yield [(source, sources[source][number]) for source, number in pairs]


def numbers_only(source):
    """Return a copy of a source whose samples hold nothing but their own numbers."""
    copy = pickle.loads(pickle.dumps(source))
    every = source._starts.locate(np.arange(len(source), dtype=np.int64))
    numbers = {place: number for number, place in enumerate(zip(*every, strict=True))}
    copy._parts = lambda *place: {
        "number": np.array([numbers[p] for p in zip(*place, strict=True)])
    }
    return copy


@pytest.mark.parametrize("seed", range(40))
def test_a_padded_mix_equals_its_samples_padded_by_hand(paths, monkeypatch, seed):
    random = np.random.default_rng(seed)
    if seed % 2:  # so that every field is read for each batch, and into pooled memory
        monkeypatch.setattr(mixed_plan, "SMALL_BYTES", 0)
        monkeypatch.setattr("replaytool.reader.buffer_pool._SMALL_BYTES", 0)
    chosen = random.permutation(3)[: random.integers(2, 4)].tolist()
    stores = [open_store(paths[n], mmap=random.random() < 0.8) for n in chosen]
    sources = list(map(sampler(random), stores))
    weights = [1, *random.integers(0, 3, len(chosen) - 1)]
    schedule = {"seed": seed, "rank": int(random.integers(2)), "world_size": 2}
    mixed = mix(sources, weights, [MAPS[n] for n in chosen], pad=True)
    firsts = [{new_key(key): value for key, value in source[0].items()} for source in sources]
    keys = {key for first in firsts for key in first}
    pairs = zip(mixed.batches(7, **schedule), unmixed(sources, weights, 7, **schedule), strict=True)
    for batch, samples in itertools.islice(pairs, 8):
        assert batch.pop("source_index").tolist() == [source for source, _ in samples]
        for key in keys:
            examples = [first[key] for first in firsts if key in first]
            shape = max(example.shape for example in examples)
            expected = np.zeros((7, *shape), np.result_type(*(each.dtype for each in examples)))
            is_vector = key.endswith(VECTORS) and not key.startswith("mask")
            present = np.zeros((7, shape[-1]) if is_vector else 7, bool)
            for row, (source, sample) in enumerate(samples):
                own = {new_key(name): name for name in sample}.get(key)
                if own is None:
                    continue
                value = sample[own]
                if key.startswith("info"):
                    words = np.ravel(stores[source].fields[own].decode(value))
                    codes = [mixed.fields[key].categories.index(word) for word in words]
                    value = np.reshape(codes, value.shape)
                    if "mask" in sample and sources[source]._fill == "zero":
                        value = value * sample["mask"]
                expected[(row, *map(slice, value.shape))] = value
                present[(row, slice(value.shape[-1])) if is_vector else row] = True
            assert_identical(batch[key], expected, key)
            if is_vector or (len(examples) < len(sources) and not key.startswith("mask")):
                assert_identical(batch[f"present/{key}"], present, key)
                batch.pop(f"present/{key}")[...] = True  # which later batches must not see
            batch.pop(key)[...] = 1
        assert batch == {}


def test_goals_come_from_the_samples_own_source_and_are_padded(stores):
    mixed = mix([transitions(store) for store in stores], maps=MAPS, pad=True)
    goals = {"goal": Goal(0.2, 0.5, 0.3)}
    [batch] = itertools.islice(mixed.batches(300, goals=goals), 1)
    [plain] = itertools.islice(mixed.batches(300), 1)
    assert_equal({key: batch[key] for key in plain}, plain)
    steps = batch["steps_to/goal"]
    assert {-1, 0, 1, 2} <= set(steps.tolist())
    ahead = batch["goal/row"][:, -1] - batch["observation/row"][:, -1]
    assert_equal(ahead[steps >= 0], steps[steps >= 0])
    for name in ("state", "top", "wrist"):
        assert_equal(batch[f"present/goal/{name}"], batch[f"present/observation/{name}"])
    for sample, source in enumerate(batch["source_index"]):
        store = stores[source]
        [row] = np.flatnonzero(store.array("observation/row") == batch["goal/row"][sample, -1])
        state = store.array(MAPS[source].get("observation/state", "observation/state"))[row]
        assert_equal(batch["goal/state"][sample, -1], np.pad(state, (0, 5 - len(state))))
    with pytest.raises(ArgumentError, match="only transitions"):
        mix([stores[0].sequences(1)]).batches(4, goals=goals)
    with pytest.raises(ArgumentError, match="source 0 .*no observation"):
        mix([stores[0].transitions("action")]).batches(4, goals=goals)


def test_a_padded_mix_resumes_pickles_and_refuses_the_state_of_another(stores):
    def batches(maps=MAPS, rank=1, goal=0.3):
        mixed = mix([transitions(store) for store in stores], maps=maps, pad=True)
        return mixed.batches(9, 3, rank, 2, goals={"goal": Goal(random=goal)})

    expected = list(itertools.islice(batches(), 30))
    other_rank, resumed = batches(rank=0), batches()
    list(itertools.islice(other_rank, 7))
    state = json.loads(json.dumps(other_rank.state_dict()))
    resumed.load_state_dict(state)
    pickled = pickle.dumps(resumed)
    assert b"numpy" not in pickled
    assert_equal(list(itertools.islice(resumed, 23)), expected[7:])
    assert_equal(list(itertools.islice(pickle.loads(pickled), 23)), expected[7:])
    for name, other in {"maps": batches(maps=None), "goals": batches(goal=0.4)}.items():
        with pytest.raises(ArgumentError, match=name):
            other.load_state_dict(state)


def test_maps_alone_join_stores_that_differ_only_in_names(tmp_path):
    values = np.arange(8.0).reshape(4, 2)
    first = write(tmp_path / "a", {"action/arm": values, "action/grip": values[:, 0]})
    second = write(tmp_path / "b", {"act/arm": values + 8, "act/hand": values[:, 0] + 8})
    maps = [{}, {"action": "act", "action/grip": "act/hand"}]
    mixed = mix([first.sequences(4), second.sequences(4)], maps=maps)
    expected = {"action/arm": [values, values + 8], "action/grip": [values[:, 0], values[:, 0] + 8]}
    assert_equal(next(iter(mixed.batches(2))), expected | {"source_index": [0, 1]})
    assert [field.name for field in mixed.fields.values()] == list(expected)


@pytest.mark.parametrize(
    ("first", "second", "remedy"),
    [
        (np.zeros((2, 8, 8, 3), "u1"), np.zeros((2, 8, 9, 3), "u1"), "--resize"),
        (np.zeros((2, 8, 8, 3), "u1"), np.zeros((2, 8, 8, 3), "f4"), "--dtype"),
        (np.zeros((2, 2, 3)), np.zeros((2, 2, 4)), "Only vectors"),
        (np.zeros(2), np.zeros((2, 3)), "Only vectors"),
        (np.array(["a", "b"]), np.zeros(2, "i8"), "Text and numbers"),
        (np.array([0, -(2**53) - 1]), np.zeros(2, "f4"), "would round"),
        (np.array([0, 0, 2**53 + 1]), np.zeros(2, "f4"), "would round"),  # the final observation
        (np.array([0, 2**64 - 1], "u8"), np.zeros(2, "i1"), "would round"),
    ],
)
def test_what_padding_cannot_join_is_refused(tmp_path, first, second, remedy):
    stores = [
        write(tmp_path / name, {"observation": values, "reward": np.zeros(2)})
        for name, values in {"a": first, "b": second}.items()
    ]
    with pytest.raises(ArgumentError, match=f"'observation'.*{remedy}"):
        mix([store.transitions() for store in stores], pad=True)


def test_padding_never_adds_steps_or_invents_a_mask(stores):
    store = stores[0]
    for other, problem in [
        (store.sequences(3, fields="reward"), "seq_len"),
        (store.transitions("reward"), "seq_len"),
        (store.sequences(2, fields="reward", pad=(1, 0)), "no 'mask'"),
        (store.sequences(1, fields="reward", offsets={"reward": [0, 1]}), "no 'mask/reward'"),
    ]:
        with pytest.raises(ArgumentError, match=problem):
            mix([store.sequences(2, fields="reward"), other], pad=True)


@pytest.mark.parametrize(
    ("maps", "error", "facts"),
    [
        ({"a": "action"}, ArgumentTypeError, "list of dicts"),
        ([{"a": 3}], ArgumentTypeError, "list of dicts"),
        ([{}, {}], ArgumentError, "2 maps for 1 source"),
        ([{"a": "acton"}], UnknownNameError, "'acton'.*Did you mean 'action'"),
        ([{"task": "info/task"}], UnknownNameError, "'info/task'.*fields="),
        ([{"mask": "action"}], ArgumentError, "'mask'.*computes"),
        ([{"a/": "action"}], ArgumentError, "'a/'"),
        ([{"a": "action", "b": "action"}], ArgumentError, "more than one"),
        ([{"observation/top": "observation/wrist"}], ArgumentError, "2 fields.*'observation/top'"),
        ([{"discount": "action"}], ArgumentError, "2 fields.*'discount'"),
        ([{"source_index": "action"}], ArgumentError, "'source_index'"),
        ([{"info/top": "observation/top"}], ArgumentError, "--map info/top=observation/top"),
        ([{"observation/last": "action"}], ArgumentError, "--map observation/last=action"),
        ([{"reward": "action", "score": "reward"}], ArgumentError, "--map reward=action"),
    ],
)
def test_bad_maps_are_refused(stores, maps, error, facts):
    with pytest.raises(error, match=facts):
        mix([stores[0].transitions(n_step=2)], maps=maps)


def test_a_stored_field_is_not_overwritten_by_a_present_key(tmp_path):
    first = write(tmp_path / "a", {"action": np.ones((2, 2)), "present/action": np.ones(2)})
    second = write(tmp_path / "b", {"action": np.ones((2, 3))})
    with pytest.raises(ArgumentError, match="'present/action'"):
        mix([first.sequences(1), second.sequences(1)], pad=True)


def test_fields_have_the_mixed_shape_and_only_the_names_that_hold_for_all(tmp_path):
    def field(*labels):
        stores = [
            write(
                tmp_path / "+".join([*labels, own]),
                {"action": np.ones((2, len(own)), "f4" if len(own) > 2 else "f8")},
                names=None if "_" in own else {"action": list(own)},
            )
            for own in labels
        ]
        return mix([store.sequences(1) for store in stores], pad=True).fields["action"]

    agreed = field("xy", "xyz")
    assert (agreed.shape, agreed.dtype, agreed.names) == ((3,), np.float64, ["x", "y", "z"])
    assert field("xy", "___").names is None  # the longer vector has no names
    with pytest.warns(ReplayWarning) as caught:
        assert field("yx", "xyz").names is None
    assert [warning.message.code for warning in caught] == ["mix-different-element-names"]


@pytest.mark.parametrize("method", ["standard", "minmax", "quantile"])
@pytest.mark.parametrize("kind", ["sequences", "transitions"])
def test_each_sample_is_normalised_as_in_its_own_store(stores, tmp_path, kind, method):
    sources = [s.sequences(5) if kind == "sequences" else transitions(s) for s in stores]
    mixed = mix(sources, maps=MAPS, pad=True)
    save_statistics(mixed.statistics(), tmp_path / "statistics.json")
    statistics = load_statistics(tmp_path / "statistics.json")
    assert_equal(statistics, mixed.statistics())
    assert [each["observation/wrist"]["count"] for each in statistics] == [25 * 8 * 16, 0, 0]
    batch = next(iter(mixed.batches(5)))  # as many samples as steps and joints, to confuse axes
    scaled = normalize(batch, statistics, method)
    assert all(scaled[key] is batch[key] for key in batch if key.startswith(("present", "info")))
    for row, (source, sample) in enumerate(next(unmixed(sources, None, 5))):
        floats = {k: v.astype("f8") if v.dtype == "i2" else v for k, v in sample.items()}
        own = normalize(floats, stores[source].statistics(), method)
        own = {new_key(key): value for key, value in own.items()}
        for key in (key for key in batch if key.endswith((*VECTORS, "top", "wrist", "reward"))):
            if not key.startswith("present"):
                expected = np.zeros(batch[key].shape[1:], np.float32)
                if key in own:
                    expected[tuple(map(slice, own[key].shape))] = own[key]
                assert scaled[key].dtype == np.float32
                assert_allclose(scaled[key][row], expected, atol=1e-5, err_msg=key)
        one = {key: values[row, ...] for key, values in batch.items()}
        assert_equal(normalize(one, statistics, method), {k: v[row] for k, v in scaled.items()})
    for key, restored in unnormalize(scaled, statistics, method).items():
        assert_allclose(restored, batch[key], atol=1e-3, err_msg=key)
    bare = {key: batch[key] for key in ("action", "observation/wrist", "source_index")}
    assert_equal(normalize(bare, statistics, method), {key: scaled[key] for key in bare})


def test_padding_stays_zero_under_shared_statistics(stores):
    batch = next(iter(mix([s.sequences(5) for s in stores], maps=MAPS, pad=True).batches(5)))
    for function in (normalize, unnormalize):
        found = function(batch, stores[0].statistics())
        assert_equal(found["action"] != 0, batch["action"] != 0)
        assert_equal(found["observation/wrist"].any((1, 2, 3, 4)), batch["source_index"] == 0)


def test_a_list_of_statistics_must_suit_the_batch(stores):
    mixed = mix([store.sequences(2, fields="action") for store in stores], pad=True)
    batch, statistics = next(iter(mixed.batches(6))), mixed.statistics("action")
    for changed, figures, facts in [
        ({"action": batch["action"]}, statistics, "no 'source_index'"),
        (batch, statistics[:2], "from 0 to 1"),
        (batch | {"source_index": -1}, statistics, "from 0 to 2"),
        (batch | {"action": batch["action"][:3]}, statistics, r"\(3, 2, 5\).*\(6,\)"),
        (batch | {"present/action": np.ones((4, 5), bool)}, statistics, "'present/action'"),
        (batch, [store.statistics() for store in stores], r"mixture.statistics\(\)"),
    ]:
        with pytest.raises(ArgumentError, match=facts):
            normalize(changed, figures)
