"""Tests that compare transitions, returns, weights, goals and mixtures with plain loops."""

import itertools
import json
import pickle
from collections import Counter

import numpy as np
import pytest
from helpers import mostly_slow, tries
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal, assert_equal

from replaytool import (
    Goal,
    ReplayError,
    ReplayWarning,
    create_store,
    load_statistics,
    mix,
    normalize,
    open_store,
    save_statistics,
)
from replaytool.errors import ArgumentError
from replaytool.reader import returns

ENDINGS = ("terminated", "truncated", "unfinished")
SHAPES = list(itertools.product((1, 2, 7), ENDINGS, (True, False)))


def episodes(first=0, words=("go", "stop")):
    """Yield an episode of each length and ending, with and without a final observation."""
    random = np.random.default_rng(first)
    for number, (length, ending, has_final) in enumerate(SHAPES, first):
        marks = 100 * number + 1 + np.arange(length + has_final)
        yield (
            ending,
            {
                "observation/mark": marks,
                "observation/frame": np.broadcast_to(
                    marks[:, None, None] % 251, (len(marks), 32, 32)
                ).astype(np.uint8),
                "action": np.array(words)[marks[:length] % len(words)],
                "reward": random.normal(size=length).astype(np.float32),
                "info/goal": random.random(length) < 0.3,
            },
        )


def write(path, steps, **options):
    with create_store(path, **options) as writer:
        for ending, arrays in steps:
            writer.add_episode(arrays, **{name: name == ending for name in ENDINGS[:2]})
    return path


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("transitions")
    write(folder / "raw.zarr", episodes())
    write(
        folder / "zstd.zarr",
        episodes(),
        codec={"observation": "zstd", "reward": "zstd", "action": "zstd"},
    )
    write(folder / "other.zarr", episodes(50, ("jump", "stop", "go")))
    return folder


@pytest.fixture
def store(folder):
    return open_store(folder / "raw.zarr")


def any_store(folder, data):
    """Return a store or a subset, in any read mode, and its episodes as they were written."""
    name, mmap = data.draw(st.sampled_from([("raw", True), ("raw", False), ("zstd", True)]))
    every = list(range(len(SHAPES)))
    chosen = data.draw(
        st.just(every) | st.lists(st.sampled_from(every), max_size=6).map(lambda some: [*some, 14])
    )
    written = list(episodes())
    return open_store(folder / f"{name}.zarr", mmap=mmap).select(chosen), [
        written[n] for n in chosen
    ]


def plain_transitions(written, n_step, gamma, stack, fill, terminal):
    for ending, arrays in written:
        length, known = len(arrays["reward"]), len(arrays["observation/mark"])
        usable = length if known > length or ending == "terminated" else length - 1

        def seen(prefix, step, arrays=arrays, known=known):
            for name in ("observation/frame", "observation/mark"):
                rows = [
                    arrays[name][min(max(t, 0), known - 1)] * (t >= 0 or fill == "edge")
                    for t in range(step - stack + 1, step + 1)
                ]
                yield prefix + name, np.array(rows if stack > 1 else rows[0])

        for start in range(usable):
            reward, step, is_flagged = 0.0, start, False
            while step < min(start + n_step, usable) and not is_flagged:
                reward += gamma ** (step - start) * float(arrays["reward"][step])
                is_flagged, step = bool(terminal and arrays[terminal][step]), step + 1
            terminated = is_flagged or (step == length and ending == "terminated")
            yield {
                **dict(seen("", start)),
                "action": arrays["action"][start],
                "reward": reward,
                **dict(seen("next_", step)),
                "terminated": terminated,
                "truncated": not terminated and step == length and ending == "truncated",
                "discount": 0 if terminated else gamma ** (step - start),
            }


def check(found, expected, fields):
    assert list(found) == list(expected[0])
    for name, values in found.items():
        wanted = np.array([each[name] for each in expected])
        if name == "action":
            assert_array_equal(fields[name].decode(values), wanted)
        else:
            assert values.shape == wanted.shape
            assert_allclose(values, wanted, atol=1e-5, err_msg=name)


def joined(batches):
    batches = list(batches)
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}


@settings(max_examples=tries(120))
@given(
    st.data(),
    st.sampled_from([1, 2, 3, 50]),
    st.sampled_from([0, 0.5, 0.99, 1]),
    st.sampled_from([1, 2, 4]),
    st.sampled_from(["edge", "zero"]),
    st.sampled_from([None, "info/goal"]),
)
def test_transitions(folder, data, n_step, gamma, stack, fill, terminal):
    store, written = any_store(folder, data)
    transitions = pickle.loads(
        pickle.dumps(store.transitions(None, n_step, gamma, stack, fill, terminal))
    )
    expected = list(plain_transitions(written, n_step, gamma, stack, fill, terminal))
    assert len(transitions) == len(expected)
    size = data.draw(st.integers(1, 9))
    check(joined(transitions.batches(size, shuffle=False)), expected, store.fields)
    check(transitions.take([-1, 0, 0]), [expected[i] for i in (-1, 0, 0)], store.fields)
    check({k: v[None] for k, v in transitions[1].items()}, expected[1:2], store.fields)


def plain_returns(rewards, gamma):
    return [
        sum(gamma**k * float(r) for k, r in enumerate(rewards[t:])) for t in range(len(rewards))
    ]


@settings(max_examples=tries(60))
@given(
    st.data(),
    st.sampled_from([0, 0.9, 1]),
    st.sampled_from([1 << 20, 80, 8]),
    st.sampled_from([3, 1 << 16]),
)
def test_returns_rows_and_zero_fill(folder, data, gamma, table_bytes, block_rows):
    store, written = any_store(folder, data)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(returns, "_MIN_TABLE_BYTES", table_bytes)
        patch.setattr(returns, "_BLOCK_ROWS", block_rows)
        patch.setattr(store._index.snapshot, "max_resident_bytes", 0)
        whole = store.array("return_to_go", gamma)
    expected = [each for _, arrays in written for each in plain_returns(arrays["reward"], gamma)]
    assert_allclose(whole, expected, atol=1e-5)
    assert_array_equal(store.array("row_index"), np.arange(store.num_steps))
    marks = np.concatenate(
        [arrays["observation/mark"][: len(arrays["reward"])] for _, arrays in written]
    )
    assert_array_equal(store.array("observation/mark"), marks)
    fields = ["return_to_go", "row_index", "observation", "next_observation", "is_first"]
    sequences = store.sequences(4, fields=fields, gamma=gamma, pad=(3, 2), fill="zero")
    batch = joined(sequences.batches(5, shuffle=False))
    mask, rows = batch.pop("mask"), batch["row_index"]
    assert_array_equal(batch["return_to_go"][mask], whole[rows[mask]])
    assert_array_equal(batch["observation/mark"][mask], marks[rows[mask]])
    assert_array_equal(batch["observation/frame"][..., 0, 0], batch["observation/mark"] % 251)
    assert not any(values[~mask].any() for values in batch.values())
    for number in (0, len(sequences) // 2, -1):
        assert_equal(sequences[number], {k: v[0] for k, v in sequences.take([number]).items()})


def test_a_non_finite_reward_affects_only_the_sums_that_include_it(out):
    rewards = [np.array([1.0, 1, np.nan]), np.array([np.inf, 1])]
    store = open_store(write(out, (("terminated", {"reward": each}) for each in rewards)))
    assert_array_equal(store.array("return_to_go"), [np.nan, np.nan, np.nan, np.inf, 1])
    found = store.transitions(n_step=2, gamma=1).take(range(5))
    assert_array_equal(found["reward"], [2, np.nan, np.nan, np.inf, 1])
    assert list(found) == ["reward", "terminated", "truncated", "discount"]


def test_a_stored_field_overrides_a_computed_one_except_discount(out):
    arrays = {name: np.full(3, 7.0) for name in ("reward", "discount", "return_to_go", "row_index")}
    store = open_store(write(out, [("terminated", arrays)]))
    found = store.transitions(["discount", "return_to_go", "row_index"], gamma=0.5)[0]
    assert found == {"discount": 0.5, "return_to_go": 7, "row_index": 7}


def test_an_array_is_a_view_where_it_can_be(store):
    assert np.shares_memory(store.select(slice(3, 9)).array("reward"), store.array("reward"))
    assert not store.array("reward").flags.writeable and not store.array("is_last").flags.writeable
    with pytest.warns(ReplayWarning, match="^6 episodes.*'next_observation/mark'") as caught:
        assert len(store.array("next_observation/mark")) == store.num_steps
    assert [warning.message.code for warning in caught] == ["next-observation-repeated"]


def test_a_held_batch_pins_nothing_else_and_is_never_written_again(store):
    batches = store.transitions(n_step=2).batches(4, epochs=5, goals={"goal": Goal()})
    held = [(batch, {k: v.copy() for k, v in batch.items()}) for batch in batches]
    for batch, copy in held:
        assert_equal(batch, copy)
        assert all(values.base is None and values.flags.writeable for values in batch.values())


@pytest.mark.parametrize("by", ["step", "episode"])
@pytest.mark.parametrize("kind", ["transitions", "sequences"])
def test_weights(store, kind, by):
    count = store.num_steps if by == "step" else store.num_episodes
    weights = np.arange(count) % 4
    by_step = weights if by == "step" else weights[store.array("episode_index")]
    if kind == "transitions":
        samples = store.transitions("row_index")
    else:
        samples = store.sequences(3, fields="row_index", pad=(1, 0))
    firsts = samples.take(range(len(samples)))["row_index"].reshape(len(samples), -1)[:, 0]
    batches = samples.batches(600, epochs=800, weights=weights)
    drawn = joined(batches)["row_index"].reshape(800 * len(samples), -1)[:, 0]
    expected = np.bincount(firsts, by_step[firsts], store.num_steps)
    expected *= len(drawn) / expected.sum()
    found = np.bincount(drawn, minlength=store.num_steps)
    assert (np.abs(found - expected) <= 4.5 * np.sqrt(expected)).all()


def test_many_weights_find_their_samples(out):
    store = open_store(write(out, [("terminated", {"reward": np.zeros(40_000)})]))
    weights = np.zeros(40_000)
    weights[[0, 7, 8, 20_000, 39_999]] = [1e-300, 1e300, 1e300, 2e300, 4e300]
    drawn = joined(store.transitions("row_index").batches(256, weights=weights))["row_index"]
    shares = {row: round(8 * count / 40_000) for row, count in Counter(drawn.tolist()).items()}
    assert shares == {7: 1, 8: 1, 20_000: 2, 39_999: 4}


@pytest.mark.parametrize("discount", [None, 0.5])
def test_goals(folder, discount):
    store = open_store(folder / "zstd.zarr").select(slice(2, None))
    goals = {"goal": Goal(current=0.2, future=0.5, random=0.3, discount=discount)}
    transitions = store.transitions(["observation", "row_index", "step_index", "episode_index"])
    batch = joined(transitions.batches(64, epochs=300, goals=goals))
    steps, marks = batch["steps_to/goal"], batch["observation/mark"]
    is_random, lengths = steps == -1, np.array(list(map(len, store.episodes)))
    left = lengths[batch["episode_index"]] - 1 - batch["step_index"]
    assert_array_equal(batch["goal/mark"][~is_random], (marks + steps)[~is_random])
    assert_array_equal(batch["goal/frame"][:, 0, 0], batch["goal/mark"] % 251)
    assert (steps <= left).all() and is_random.mean() == pytest.approx(0.3, abs=0.02)
    anywhere = Counter(batch["goal/mark"][is_random].tolist())
    assert sorted(anywhere) == store.array("observation/mark").tolist()
    assert max(anywhere.values()) < 2 * min(anywhere.values())
    shares = np.bincount(steps[left == 4] + 1) / (left == 4).sum()
    future = [0.25] * 4 if discount is None else [0.5, 0.25, 0.125, 0.125]
    assert_allclose(shares, [0.3, 0.2, *np.multiply(future, 0.5)], atol=0.035)


def test_a_goal_is_stacked_as_the_observation_is(store):
    [batch] = store.transitions(stack=3).batches(99, goals={"goal": Goal(current=1)})
    assert_array_equal(batch["goal/frame"], batch["observation/frame"])


def samplers(folder):
    store, other = open_store(folder / "raw.zarr"), open_store(folder / "other.zarr")
    weights, goals = np.arange(store.num_steps), {"goal": Goal(0.2, random=0.3, discount=0.9)}
    return {
        "drawn": lambda **k: store.transitions(n_step=2).batches(
            5, epochs=None, weights=weights, goals=goals, **k
        ),
        "mix": lambda **k: mix(
            [store.transitions(), other.select([14]).transitions()], [3, 2]
        ).batches(5, **k),
    }


@pytest.mark.parametrize("kind", ["drawn", "mix"])
@pytest.mark.parametrize("done", [0, 1, 13])
def test_resuming_pickling_and_seeds(folder, kind, done):
    make = samplers(folder)[kind]
    expected = list(itertools.islice(make(), 40))
    assert_equal(list(itertools.islice(batches := make(), done)), expected[:done])
    for resumed in (make(), pickle.loads(pickle.dumps(make()))):
        resumed.load_state_dict(json.loads(json.dumps(batches.state_dict())))
        assert_equal(list(itertools.islice(resumed, 40 - done)), expected[done:])
    others = (
        joined(itertools.islice(make(**k), 40)) for k in ({"seed": 1}, {"rank": 1, "world_size": 2})
    )
    assert not any(np.array_equal(each["reward"], joined(expected)["reward"]) for each in others)


def test_these_orders_never_change(folder):
    drawn, mixed = (next(iter(make())) for make in samplers(folder).values())
    found = [drawn["observation/mark"], drawn["goal/mark"], mixed["observation/mark"]]
    assert np.array(found).tolist() == [
        [1402, 1304, 1506, 1604, 1701],
        [1403, 1307, 1507, 1604, 1707],
        [1304, 1702, 1505, 6405, 6401],
    ]


@pytest.mark.parametrize("change", [{"weights": None}, {"goals": None}, {"weights": np.ones(18)}])
def test_a_state_needs_the_same_weights_and_goals(store, change):
    options = {"weights": np.arange(18), "goals": {"goal": Goal()}}
    state = store.transitions().batches(4, **options).state_dict()
    with pytest.raises(ArgumentError, match=f"state.* {next(iter(change))}"):
        store.transitions().batches(4, **options | change).load_state_dict(state)


@pytest.mark.parametrize("size", mostly_slow([64, 7, 500], 3))
@pytest.mark.parametrize("first", ["raw", "zstd"])
def test_a_mix(folder, first, size):
    stores = [open_store(folder / f"{name}.zarr") for name in (first, "other")]
    mixed = mix([store.transitions(n_step=2, stack=2, fill="zero") for store in stores], [0.7, 0.3])
    ranks = [list(itertools.islice(mixed.batches(size, rank=r, world_size=2), 30)) for r in (0, 1)]
    for batch in ranks[0]:
        assert np.bincount(batch["source_index"]).tolist() == [round(0.7 * size), round(0.3 * size)]
    written = [episodes(), episodes(50, ("jump", "stop", "go"))]
    by_rank = [joined(batches) for batches in ranks]
    for number, own in enumerate(written):
        plain = {
            each["observation/mark"][-1]: each
            for each in plain_transitions(own, 2, 0.99, 2, "zero", None)
        }
        parts = [
            {k: v[b["source_index"] == number] for k, v in b.items() if k != "source_index"}
            for b in by_rank
        ]
        for part in parts:
            check(part, [plain[mark] for mark in part["observation/mark"][:, -1]], mixed.fields)
        marks = np.stack([part["observation/mark"][:, -1] for part in parts], 1).ravel()
        cycles = marks[: len(marks) // len(plain) * len(plain)].reshape(-1, len(plain))
        assert (np.sort(cycles) == sorted(plain)).all() and not np.array_equal(cycles[0], cycles[1])


def test_sources_that_differ_are_refused_and_both_are_named(store, out):
    other = open_store(
        write(out, [("terminated", {"observation/mark": np.zeros(3), "reward": np.zeros(2, "f4")})])
    )
    with pytest.raises(
        ArgumentError, match="out.zarr.*float64.*'observation/frame'.*raw.zarr.*--map"
    ):
        mix([store.transitions(), other.transitions()])
    with pytest.raises(ArgumentError, match=r"'reward'.*float32 \(2,\).*float32 \(1,\)"):
        mix([store.sequences(1, fields="reward"), other.sequences(2, fields="reward")])
    assert list(mix([each.sequences(2, fields="reward") for each in (store, other)]).fields) == [
        "reward"
    ]


@pytest.mark.parametrize(
    ("call", "builtin", "message"),
    [
        (lambda s: s.transitions(n_step=0), ValueError, r"n_step=0\b.* 1\b"),
        (lambda s: s.transitions(gamma=1.5), ValueError, r"gamma=1\.5"),
        (lambda s: s.transitions(gamma=np.nan), ValueError, "gamma=nan"),
        (lambda s: s.transitions(fill="zeros"), ValueError, "fill='zeros'.*edge.*zero"),
        (lambda s: s.transitions(terminal="info/gaol"), KeyError, r"'info/gaol'.*'info/goal'\?"),
        (lambda s: s.transitions(terminal="xyz"), KeyError, "terminal='xyz'.*store.fields"),
        (lambda s: s.transitions(terminal="reward"), ValueError, "terminal='reward'.* 0 .* 1 "),
        (lambda s: s.select([5]).transitions(), ValueError, r"next observation.*sequences\(1\)"),
        (lambda s: s.transitions().take([999]), IndexError, "transition 999"),
        (lambda s: s.sequences(2).take(np.array([0.5])), TypeError, r"sequence.* 0\.5"),
        (lambda s: s.sequences(2).take(3), TypeError, r"take.* 3\b"),
        (
            lambda s: s.transitions().batches(4, weights=[1, 2]),
            ValueError,
            "weights.* 2 .*60 steps.*18 episodes",
        ),
        (lambda s: s.transitions().batches(4, weights=[-1] * 18), ValueError, r"weights\[0\].* -1"),
        (lambda s: s.transitions().batches(4, weights=np.eye(18)[5]), ValueError, "weight 0"),
        (
            lambda s: s.transitions().batches(4, False, weights=[1] * 18),
            ValueError,
            "weights.*shuffle=False",
        ),
        (
            lambda s: s.transitions().batches(4, goals={"reward": Goal()}),
            ValueError,
            "goal.*'reward'",
        ),
        (lambda s: s.transitions().batches(4, goals=Goal()), TypeError, "goals.*dict"),
        (lambda s: Goal(0.5, 0.5, 0.5), ValueError, r"current, future and random.* 1\.5"),
        (lambda s: s.array("observation"), KeyError, "'observation/frame', 'observation/mark'"),
        (lambda s: s.fields["action"].decode([2]), ValueError, r"'action'.* 2\b"),
        (lambda s: mix([s, s]), TypeError, "mix.*store.transitions"),
        (lambda s: mix([s.transitions()] * 2, [1]), ValueError, "1 weight .*2 sources"),
        (lambda s: mix([s.transitions()] * 2, [0, 0]), ValueError, r"weights.*mix.* 0\b"),
        (
            lambda s: mix([s.transitions()] * 2, [1, 99]).batches(8),
            ValueError,
            r"Source 0.*batch_size=8.* 0\.08",
        ),
        (lambda s: len(mix([s.transitions()]).batches(8)), TypeError, "mix.*itertools.islice"),
    ],
)
def test_a_bad_argument_fails_at_the_call(store, call, builtin, message):
    with pytest.raises(ReplayError, match=message) as caught:
        call(store)
    assert isinstance(caught.value, builtin)


def test_normalizing_with_saved_statistics(out, tmp_path):
    random = np.random.default_rng(0)
    arrays = {
        "observation/state": np.c_[random.normal(5, 3, 401), np.full(401, 2.0)],
        "observation/camera": random.integers(
            0, [[[9]], [[99]], [[255]]], (401, 3, 8, 9), np.uint8
        ),
        "action": random.integers(4, size=400),
    }
    store = open_store(write(out, [("truncated", arrays)]))
    save_statistics(store.statistics(), tmp_path / "statistics.json")
    [batch] = store.transitions().batches(400, goals={"goal": Goal(current=1)})
    found = normalize(batch, load_statistics(tmp_path / "statistics.json"))
    for group in ("observation", "next_observation", "goal"):
        assert_allclose(found[f"{group}/state"].std(0), [1, 0], atol=0.02)
        assert_allclose(found[f"{group}/camera"].std((0, 2, 3)), 1, atol=0.02)
        assert abs(found[f"{group}/state"].mean()) < 0.02
    assert found["action"] is batch["action"] and found["goal/state"].dtype == np.float32


def test_normalizing_leaves_discrete_actions_and_the_discount_unchanged(out):
    arrays = {
        "observation": np.arange(21.0),
        "action": np.arange(20, dtype=np.uint8),
        "discount": np.full(20, 0.5),
    }
    store = open_store(write(out, [("terminated", arrays)]))
    for batch in (store.sequences(8).take(range(8)), store.transitions().take([0, 19])):
        found = normalize(batch, store.statistics())
        assert found["action"] is batch["action"] and found["discount"] is batch["discount"]
    with pytest.raises(ArgumentError, match="'observation', 'action'.*'mean', 'std'"):
        normalize(batch, store.statistics()["observation"])


def test_a_mix_pads_text_with_zeros_and_warns_if_element_names_differ(folder, tmp_path):
    stores = [open_store(folder / f"{name}.zarr") for name in ("raw", "other")]
    windows = [each.sequences(5, fields="action", pad=(4, 0), fill="zero") for each in stores]
    batch = next(iter(mix(windows).batches(32)))
    assert not batch["action"][~batch["mask"]].any()
    steps = [("terminated", {"action": np.ones((2, 2))})]
    arms = [open_store(write(tmp_path / n, steps, names={"action": list(n)})) for n in ("pq", "qp")]
    with pytest.warns(ReplayWarning, match="'action'.*'p', 'q'.*'q', 'p'") as caught:
        mix([each.sequences(1) for each in arms])
    assert [warning.message.code for warning in caught] == ["mix-different-element-names"]
    assert caught[0].filename == __file__


def test_a_batch_has_stored_fields_then_next_observations_then_computed_fields(store):
    sequences = store.sequences(1, fields=["is_last", "next_observation/mark", "reward"])
    assert list(next(iter(sequences.batches(2)))) == ["reward", "next_observation/mark", "is_last"]
