"""Tests that compare `Store.statistics` with NumPy, and check its memory use."""

import tracemalloc

import numpy as np
import pytest
from helpers import values
from numpy.testing import assert_allclose, assert_equal

from replaytool import create_store, load_statistics, normalize, open_store, save_statistics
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


def test_infinity_gives_the_mean_that_numpy_gives(out, monkeypatch):
    monkeypatch.setattr(statistics, "_BLOCK_VALUES", 8)
    rows = np.ones((9, 4))
    rows[0, :3], rows[5, 1:3] = [np.inf, -np.inf, np.inf], [-np.inf, -np.inf]
    with create_store(out) as writer:
        writer.add_episode({"action": rows})
    assert_equal(open_store(out).statistics()["action"]["mean"], [np.inf, -np.inf, np.nan, 1])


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
