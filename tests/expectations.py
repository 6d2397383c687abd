"""Checks that a store matches its entry in the `expected.json` of the sample collections."""

import numpy as np
import pytest
from helpers import lengths, messages, total, values


def ending(episode):
    return "terminated" if episode.terminated else "truncated" if episode.truncated else "neither"


def check_field(store, name, truth):
    if truth["dtype"] == "ragged":
        assert name not in store.fields
        assert any(f"steps/{name}'" in note.text for note in messages(store) if note.warning)
        return
    rows = values(store, name)
    if truth["dtype"] == "text":
        assert sorted(set(rows.tolist())) == truth["values"]
        return
    assert (rows.dtype.name, list(rows.shape[1:])) == (truth["dtype"], truth["shape"])
    sums = rows.reshape(len(rows), -1).sum(1, dtype=np.float64)
    finals = (episode.final_observation or {} for episode in store.episodes)
    found = {
        "sum": sums.sum(),
        "weighted_sum": sums @ (values(store, "step_index") + 1),
        "final_sum": sum(final[name].sum(dtype=np.float64) for final in finals if name in final),
        "channel_sums": rows.reshape(-1, *rows.shape[1:][-1:]).sum(0, dtype=np.float64),
    }
    if truth.get("jpeg"):  # TensorFlow's decoder rounds differently
        assert found["sum"] == truth["pillow_sum"]
    for key in found.keys() & truth.keys():
        tolerance = 5e-2 if truth.get("jpeg") else 1e-9
        assert found[key] == pytest.approx(truth[key], rel=tolerance), (name, key)


def check_reading(store, truth):
    assert lengths(store) == truth["lengths"]
    assert list(map(ending, store.episodes)) == truth["endings"]
    has_final = [episode.final_observation is not None for episode in store.episodes]
    assert has_final == truth["has_final_observation"]
    assert total(store, "action") == pytest.approx(truth["action_sum"])
    assert ("reward" in store.fields) == (truth["reward_sum"] is not None)
    for name, field in truth["fields"].items():
        check_field(store, name, field)
