"""Tests of the "Did you mean" sentence that errors add for a mistyped name."""

import pytest

from replaytool import ReplayError
from replaytool.errors import UnknownNameError, did_you_mean
from replaytool.fields import select_fields

FIELDS = ["observation/camera", "observation/joints", "action", "reward", "truncated"]


@pytest.mark.parametrize(
    ("name", "suggestion"),
    [
        ("rewards", "reward"),
        ("acton", "action"),
        ("REWARD", "reward"),
        ("observation/camra", "observation/camera"),
        ("observations/joints", "observation/joints"),
        ("camera", "observation/camera"),
    ],
)
def test_a_close_name_is_suggested(name, suggestion):
    assert repr(suggestion) in did_you_mean(name, FIELDS)


@pytest.mark.parametrize("name", ["return_to_go", "observation/depth", "speed", ""])
def test_a_distant_name_is_not_suggested(name):
    assert did_you_mean(name, FIELDS) == ""


def test_an_empty_suggestion_leaves_no_stray_space():
    hint = did_you_mean("speed", FIELDS)
    assert str(ReplayError(f"No such field. {hint}")) == "No such field."
    assert str(ReplayError("No such field", remedy=f"{hint} Add it")) == "No such field. Add it."


def test_the_error_for_an_unknown_field_stays_short():
    with pytest.raises(UnknownNameError, match="'info/0'.* 980 more") as caught:
        select_fields("x" * 5000, [f"info/{number}" for number in range(1000)])
    assert len(str(caught.value)) < 500 and "  " not in str(caught.value)
