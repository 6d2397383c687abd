"""Tests that compare `Store.statistics` with NumPy, and check its memory use."""

import pickle
import tracemalloc

import numpy as np
import pytest
from helpers import values
from numpy.testing import assert_allclose, assert_equal

from replaytool import (
    ReplayWarning,
    create_store,
    load_statistics,
    normalize,
    open_store,
    save_statistics,
    unnormalize,
)
from replaytool.errors import ArgumentError
from replaytool.reader import statistics

AXES = {"hwc": (0, 1, 2), "chw": (0, 2, 3), "grey": (0, 1, 2), "float image": (0, 1, 2)}


@pytest.fixture
def store(out, monkeypatch):
    monkeypatch.setattr(statistics, "_BLOCK_VALUES", 900)
    random = np.random.default_rng(0)
    with create_store(out, compress=["hwc"]) as writer:
        for n in random.integers(100, 900, 9):
            writer.add_episode(
                {
                    "far from zero": 1e9 + random.standard_normal((n, 3)),
                    "skewed": random.exponential(size=n).astype(np.float32),
                    "small": random.integers(-128, 100, (n, 2), np.int8),
                    "flag": random.random(n) < 0.3,
                    "hwc": random.integers(0, [50, 150, 256], (n, 6, 5, 3), np.uint8),
                    "chw": random.integers(0, 256, (n, 3, 6, 8), np.uint8),
                    "grey": random.integers(0, 256, (n, 8, 8), np.uint8),
                    "float image": random.random((n, 4, 4, 3), np.float32),
                }
            )
    return open_store(out).select([7, 0, 1, 4])


def test_statistics_equal_numpy_on_a_subset(store):
    for name, found in store.statistics().items():
        data, axes = values(store, name).astype(float), AXES.get(name, 0)
        expected = {key: getattr(data, key)(axes) for key in ("mean", "std", "min", "max")}
        expected |= {key: np.quantile(data, q, axes) for key, q in statistics.QUANTILES.items()}
        assert found["quantiles_estimated"] is False
        for key, figure in expected.items():
            assert (found[key].dtype, found[key].shape) == (figure.dtype, figure.shape)
            assert_allclose(found[key], figure, rtol=1e-6, err_msg=f"{name} {key}")


def test_past_the_memory_limit_only_quantiles_are_estimated(store, monkeypatch):
    monkeypatch.setattr(statistics, "SAMPLE_BYTES", 4000)
    found, data = store.statistics("skewed")["skewed"], values(store, "skewed").astype(float)
    assert found["quantiles_estimated"] is True
    assert_allclose([found["mean"], found["max"]], [data.mean(), data.max()])
    assert abs((data < found["q90"]).mean() - 0.9) < 0.03
    assert store.statistics("hwc")["hwc"]["quantiles_estimated"] is False


@pytest.mark.parametrize("sample_bytes", [0, 1 << 20])
@pytest.mark.slow
def test_the_sample_stays_within_its_size_however_wide_the_rows(out, monkeypatch, sample_bytes):
    monkeypatch.setattr(statistics, "SAMPLE_BYTES", sample_bytes)
    monkeypatch.setattr(statistics, "_BLOCK_VALUES", 10_000)
    with create_store(out) as writer:
        writer.add_episode(
            {"depth": np.arange(1000, dtype=np.uint16).repeat(10**4).reshape(1000, -1)}
        )
    store = open_store(out)
    tracemalloc.start()
    found = store.statistics()["depth"]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 6 << 20  # of 20 MB
    assert_allclose(found["mean"], 499.5)
    assert abs(found["q50"] - 499.5).max() < (20 if sample_bytes else 500)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("seed", range(3))
def test_statistics_describe_the_finite_values(out, monkeypatch, dtype, seed):
    monkeypatch.setattr(statistics, "_BLOCK_VALUES", 20)
    random = np.random.default_rng(seed)
    rows = random.normal(50, 3, (60, 5)).astype(dtype)
    is_bad = random.random(rows.shape) < [0, 0.02, 0.3, 0.8, 1]
    rows[is_bad] = random.choice([np.nan, np.inf, -np.inf], is_bad.sum())
    with create_store(out) as writer:
        writer.add_episode({"action": rows})
    with pytest.warns(ReplayWarning, match=f"^{is_bad.sum()} values of 'action'") as caught:
        found = open_store(out).statistics()["action"]
    assert [(w.message.code, w.filename) for w in caught] == [
        ("statistics-skipped-values", __file__)
    ]
    for element in range(4):
        data = rows[~is_bad[:, element], element].astype(float)
        expected = {key: getattr(data, key)() for key in ("mean", "std", "min", "max")}
        expected |= {key: np.quantile(data, q) for key, q in statistics.QUANTILES.items()}
        for key, figure in expected.items():
            assert_allclose(found[key][element], figure, rtol=1e-9, err_msg=key)
            assert np.isnan(found[key][4])
    with pytest.warns(ReplayWarning, match="^1 element of 'action'") as caught:
        scaled = normalize({"action": rows}, {"action": found})["action"]
    assert [(w.message.code, w.filename) for w in caught] == [("statistics-not-finite", __file__)]
    assert_equal(np.isfinite(scaled), ~is_bad)


@pytest.mark.parametrize("method", ["standard", "minmax", "quantile"])
def test_each_method_equals_its_formula_and_can_be_undone(store, method):
    figures, batch = store.statistics(), store.sequences(3).take([0, 50, 700])
    scaled = normalize(batch, figures, method)
    restored = unnormalize(scaled, figures, method)
    assert all(scaled[key] is batch[key] is restored[key] for key in ("small", "flag"))
    for name in batch.keys() - {"small", "flag"}:
        data, axes = values(store, name).astype(float), AXES.get(name, 0)
        if method == "standard":
            expected = (batch[name] - data.mean(axes, keepdims=True)) / data.std(
                axes, keepdims=True
            )
        else:
            shares = [0, 1] if method == "minmax" else [0.01, 0.99]
            low, high = np.quantile(data, shares, axes, keepdims=True)
            expected = 2 * (batch[name] - low) / (high - low) - 1
        assert scaled[name].dtype == restored[name].dtype == np.float32
        assert_allclose(scaled[name], expected, atol=1e-4, err_msg=name)
        assert_allclose(restored[name], batch[name], rtol=1e-6, atol=1e-4, err_msg=name)


@pytest.mark.parametrize("method", ["standard", "minmax", "quantile"])
def test_elements_with_no_spread_stay_finite(out, method):
    actions = np.full((500, 2), 3, np.float32)
    actions[7, 1] = 4  # a gripper that closes once, so that both its quantiles are 3
    with create_store(out) as writer:
        writer.add_episode({"action": actions})
    figures = open_store(out).statistics()
    scaled = normalize({"action": actions}, figures, method)
    assert not scaled["action"][:, 0].any() and np.isfinite(scaled["action"]).all()
    assert_allclose(unnormalize(scaled, figures, method)["action"], actions, rtol=1e-6)


def test_a_method_needs_only_its_own_statistics():
    limits = {"image": {"min": [0, 0, 0], "max": [255, 255, 255]}}
    batch = {"image": np.full((2, 8, 8, 3), 255, np.uint8)}
    assert (normalize(batch, limits, "minmax")["image"] == 1).all()
    with pytest.raises(ArgumentError, match="'image'.*'q01' and 'q99'"):
        normalize(batch, limits, "quantile")
    with pytest.raises(ArgumentError, match="'min-max'.*minmax"):
        unnormalize(batch, limits, "min-max")


def test_a_pickled_transform_of_release_0_2_0_finds_normalize():
    assert pickle.loads(b"creplaytool.reader.statistics\nnormalize\n.") is normalize


def test_saved_statistics_load_with_no_loss(store, tmp_path):
    figures = store.statistics()
    path = tmp_path / "statistics.json"
    save_statistics(figures, path)
    loaded = load_statistics(path)
    assert_equal(loaded, figures)
    assert loaded["hwc"]["std"].shape == (3,) and loaded["skewed"]["std"].shape == ()
    path.write_text('{"mean": 1}')
    with pytest.raises(ArgumentError, match="statistics.json.*save_statistics"):
        load_statistics(path)


@pytest.mark.parametrize(
    ("shape", "fields"),
    [((8, 8, 3), None), ((3, 8, 8), None), ((8, 8), None), ((8, 8, 3), ["observation"])],
)
def test_a_single_image_is_normalised_as_it_is_in_a_batch(out, shape, fields):
    frames = np.random.default_rng(0).integers(0, 256, (64, *shape), np.uint8)
    with create_store(out) as writer:
        writer.add_episode({"observation": frames, "action": np.ones((64, 2))})
    statistics = open_store(out).statistics(fields=fields)
    single = normalize({"observation": frames[5]}, statistics)["observation"]
    assert single.dtype == np.float32
    assert np.array_equal(single, normalize({"observation": frames}, statistics)["observation"][5])


@pytest.mark.parametrize("shape", [(), (3,)])
def test_sequences_of_discrete_actions_are_not_taken_for_an_image(out, shape):
    actions = np.random.default_rng(0).integers(0, 5, (64, *shape), np.uint8)
    with create_store(out) as writer:
        writer.add_episode({"observation": np.ones((64, 8, 8, *shape), "u1"), "action": actions})
    batch = {"action": actions.reshape(8, 8, *shape)}
    assert normalize(batch, open_store(out).statistics())["action"] is batch["action"]


def test_one_sample_of_a_batch_is_normalised_like_the_batch():
    figures = {"reward": {"mean": 1.0, "std": 2.0}}
    assert normalize({"reward": np.array([5.0])[0]}, figures)["reward"] == 2
    assert unnormalize({"reward": 2.0}, figures)["reward"] == 5
