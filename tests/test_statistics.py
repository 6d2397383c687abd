import numpy as np
import pytest
from helpers import values
from numpy.testing import assert_allclose

from replaytool import create_store, open_store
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


def test_figures_equal_numpy_on_a_subset(store):
    for name, found in store.statistics().items():
        data, axes = values(store, name).astype(float), AXES.get(name, 0)
        expected = {key: getattr(data, key)(axes) for key in ("mean", "std", "min", "max")}
        expected |= {key: np.quantile(data, q, axes) for key, q in statistics.QUANTILES.items()}
        assert found["quantiles_estimated"] is False
        for key, figure in expected.items():
            assert_allclose(found[key], figure, rtol=1e-6, strict=True, err_msg=f"{name} {key}")


def test_past_the_memory_limit_only_quantiles_are_estimated(store, monkeypatch):
    monkeypatch.setattr(statistics, "SAMPLE_BYTES", 0)
    found, data = store.statistics("skewed")["skewed"], values(store, "skewed").astype(float)
    assert found["quantiles_estimated"] is True
    assert_allclose([found["mean"], found["max"]], [data.mean(), data.max()])
    assert abs((data < found["q90"]).mean() - 0.9) < 0.03
    assert store.statistics("hwc")["hwc"]["quantiles_estimated"] is False
