"""The advice and the length of the messages that all formats share."""

import numpy as np
import pytest

from replaytool.sources.decoders.rows import lengths_text
from replaytool.sources.errors import DamagedError, MalformedError, RefusedError, explained
from replaytool.sources.naming import as_metadata, distinct
from replaytool.sources.recipe.boundaries import choose_boundaries
from replaytool.sources.recipe.schema import Recipe
from replaytool.sources.scan import scan

IN_RUNS = np.array([1, 1, 1, 0, 0, 0], bool)
AT_THE_END = np.array([0, 0, 0, 0, 0, 1], bool)
NEVER = np.zeros(6, bool)


@pytest.mark.parametrize(
    ("terminals", "timeouts", "suggested"),
    [
        (IN_RUNS, None, {"none"}),
        (IN_RUNS, NEVER, {"none"}),
        (IN_RUNS, IN_RUNS, {"none"}),
        (IN_RUNS, AT_THE_END, {"timeouts", "none"}),
        (AT_THE_END, IN_RUNS, {"terminals", "none"}),
        (AT_THE_END, None, set()),
    ],
)
def test_a_split_rule_is_suggested_only_if_it_would_help(terminals, timeouts, suggested):
    _, notes, _ = choose_boundaries(terminals, timeouts, Recipe(), goal_flags=False)
    text = " ".join(note.text for note in notes)
    rules = ("both", "terminals", "timeouts", "none")
    assert {rule for rule in rules if f"--split-on {rule}" in text} == suggested
    shown = [note.code for note in notes if not note.detail]
    assert shown == (["one-step-episodes"] if suggested else [])


def test_a_guessed_split_rule_stays_in_the_summary():
    _, [guess, _], _ = choose_boundaries(IN_RUNS, AT_THE_END, Recipe(), goal_flags=True)
    assert guess.code == "guessed-split-on-timeouts" and not guess.detail
    assert "--split-on both" in guess.text


@pytest.mark.parametrize("kind", [DamagedError, MalformedError, RefusedError])
def test_only_a_damaged_file_is_to_be_downloaded_again(tmp_path, kind):
    (tmp_path / "steps.bin").write_bytes(b"steps")
    [file] = scan(tmp_path, None, ()).files
    error = explained(file, kind("it is odd"))
    assert ("Download" in error.remedy) == (kind is DamagedError)
    assert ("cut off or damaged" in str(error)) == (kind is DamagedError)


def test_notes_about_many_long_keys_stay_short():
    keys = [f"{number}{'x' * 1000}" for number in range(500)]
    _, renamed = distinct(dict.fromkeys(keys, "action"))
    _, kept = as_metadata({key: np.ones(1) for key in keys})
    _, dropped = as_metadata({key: np.ones(1000) for key in keys})
    for notes in (renamed, kept, dropped):
        assert 0 < sum(len(note.text) for note in notes) < 2000


def test_a_shortened_list_of_lengths_still_names_the_odd_array():
    columns = {f"key_{number}": np.ones(5) for number in range(100)} | {"odd": np.ones(4)}
    text = lengths_text(columns)
    assert "'odd' has 4" in text and len(text) < 300
