"""Warnings about what a file seems to lack, once it has been read. They change nothing."""

import json
import math
from collections.abc import Iterator

import numpy as np

from replaytool.fields import Array, is_under
from replaytool.sources.base import Note
from replaytool.sources.containers.quoting import quoted, shortened
from replaytool.sources.decoders.compare import unequal
from replaytool.sources.decoders.rows import length_of
from replaytool.sources.decoders.views import is_numeric, preview
from replaytool.sources.infer import measures, names
from replaytool.sources.recipe.apply import Stream
from replaytool.sources.recipe.reading import Reading
from replaytool.sources.recipe.roles import END_FLAGS, Role
from replaytool.sources.recipe.split import Table, has_breaks

_FEW_ROWS = 32
_LONG_EPISODE = 2000  # twice the time limit of most environments
_MAX_ENVIRONMENTS = 256
_MIN_TIME_LIMIT = 20
_MIN_EPISODES_AT_LIMIT = 3
_MAX_JUMPS_LISTED = 60
_SPLIT_IT = "pass --map done=NAME, --map episode=NAME or --max-episode-steps N"


def missing_boundaries(stream: Stream, is_one_of_several_environments: bool) -> Iterator[Note]:
    """Yield a note if nothing in a file marks episodes, because it may still hold several.

    The note is a warning if there is any sign of resets.
    """
    reading = stream.reading
    has_final_row = any(length_of(rows) > reading.length for rows in reading.observed.values())
    if has_final_row or Role.FIRST in reading.flags:
        return
    # Flags that are never set, and next observations that never break, may have missed resets.
    is_checked = bool(reading.flags or reading.next_observations)
    if is_checked and (reading.length <= _LONG_EPISODE or has_breaks(stream.table())):
        return
    if not is_checked and _may_be_a_single_step(reading):
        advice = "If each file is really one step, stack the steps of each episode into one file"
        yield Note.counted(
            "possible-single-step-files",
            1,
            f"file was read as a few steps with one number as each observation. {advice}",
            f"files were read as a few steps with one number as each observation. {advice}",
            warning=True,
        )
    doubt, advice = _sign_of_resets(reading)
    outcome = f"read as one episode, although {doubt}" if doubt else "read as one episode"
    if doubt:
        advice += ". If that is right as it is, pass --split-on none"
    one, several = "it", "each"
    if is_one_of_several_environments:
        one, several = "each of its environments", "each of their environments"
    yield Note.counted(
        "no-boundaries",
        1,
        f"file has no episode boundaries, so {one} was {outcome}. To split it, {advice}",
        f"files have no episode boundaries, so {several} was {outcome}. To split them, {advice}",
        warning=bool(doubt),
    )


def _sign_of_resets(reading: Reading) -> tuple[str, str]:
    """Return what suggests that a reading holds several episodes, or "", and how to split it."""
    if flags := _possible_end_flags(reading):
        return f"{quoted(flags)} looks like flags that end episodes", _SPLIT_IT
    if source := _possible_progress(reading):
        slot = json.dumps({"progress": shortened(source)})
        advice = f'use a recipe with "boundaries": {slot}'
        return f"{quoted(source)} keeps going back to its first value", advice
    observations = _first_observations(reading)
    if len(measures.jump_rows(observations)):
        advice = (
            f"{_SPLIT_IT}, or list the starts in a recipe; `replaytool inspect` shows the jumps"
        )
        return "the observations jump as they would at a reset", advice
    if measures.returns_to_start(observations):
        return "the first observation comes back as it would at a reset", _SPLIT_IT
    if reading.length > _LONG_EPISODE:
        return f"that is more than {_LONG_EPISODE:,} steps long", _SPLIT_IT
    return "", _SPLIT_IT


def describe_jumps(reading: Reading) -> str:
    """Return a clause that lists the first rows at which the observations jump, or ""."""
    rows = measures.jump_rows(_first_observations(reading)).tolist()
    if not rows:
        return ""
    listed = ", ".join(map(str, rows[:_MAX_JUMPS_LISTED]))
    return f"nothing marks episodes, but the observations jump at rows {listed}, and perhaps others"


def _first_observations(reading: Reading) -> Array:
    name = measures.probe_field(reading.observed)
    return np.zeros(0) if name is None else preview(reading.columns[name])[0]


def _possible_progress(reading: Reading) -> str | None:
    """Return the source of an array, or of one column, that restarts as a clock does."""
    for key, use in reading.uses.items():
        rows = reading.columns.get(use.target)
        if rows is None or is_under(use.target, "action") or use.target == "reward":
            continue
        if not is_numeric(rows) or len(rows.shape) > 2:
            continue
        column = measures.progress_column(preview(rows)[0])
        if column is None:
            continue
        pieces = key.split(",")  # `--map` may have joined or sliced the columns
        if len(pieces) == math.prod(rows.shape[1:]):
            return pieces[column].strip()
        if len(pieces) == 1 and not key.endswith("]"):
            return f"{key}[{column}]"
    return None


def _possible_end_flags(reading: Reading) -> str | None:
    """Return the key of a bool array that is set on the last row, and on a few separate others."""
    for key, use in reading.uses.items():
        rows = reading.columns.get(use.target)
        if rows is not None and rows.dtype == bool and rows.shape == (reading.length,):
            flags = rows[:]
            if flags[-1] and flags[:-1].any() and not (flags[1:] & flags[:-1]).any():
                return key
    return None


def _may_be_a_single_step(reading: Reading) -> bool:
    """Return whether the reading may really be one observation vector and one action vector."""
    floats = [rows for rows in reading.columns.values() if rows.dtype.kind == "f"]
    return (
        reading.length <= _FEW_ROWS
        and len(floats) == 2
        and all(len(rows.shape) == 1 for rows in floats)
        and "reward" not in reading.columns
    )


def possible_time_limit(stream: Stream) -> Iterator[Note]:
    """Yield a warning if done flags end several episodes at the same, greatest, length."""
    _, reading, boundaries = stream
    if reading.flags.keys() & set(END_FLAGS) != {Role.DONE}:
        return
    ends = np.flatnonzero(boundaries.last)
    if len(ends) < _MIN_EPISODES_AT_LIMIT:
        return
    lengths = np.diff(ends, prepend=-1)
    limit = int(lengths.max())
    count = int(boundaries.terminated[ends[lengths == limit]].sum())
    if limit >= _MIN_TIME_LIMIT and count >= _MIN_EPISODES_AT_LIMIT:
        rest = (
            f"stored as terminated after exactly {limit:,} steps, and none is longer. If that is "
            f"the time limit, pass --max-episode-steps {limit}, which makes them truncated"
        )
        yield Note.counted(
            "possible-time-limit",
            count,
            f"episode was {rest}",
            f"episodes were {rest}",
            warning=True,
        )


def small_breaks(table: Table) -> Iterator[Note]:
    """Yield a warning if episodes end at breaks that are far smaller than an ordinary step."""
    observations = {
        name: table.columns[name] for name in table.next_observations if name in table.columns
    }
    trail = measures.Trail.of(observations, table.next_observations)
    if trail is None or trail.following is trail.observed:
        return
    observed, following = preview(trail.observed, trail.following)
    is_break = unequal(following[:-1], observed[1:]) & ~table.boundaries.last[: len(observed) - 1]
    if not is_break.any():
        return
    sizes = measures.distances(following[:-1][is_break], observed[1:][is_break])
    if 4 * np.quantile(sizes, 0.25) < np.median(measures.distances(following, observed)):
        rest = (
            "next observations that differ only slightly from the following observations, and an "
            "episode was ended at each. If that is noise and not a reset, pass "
            "--option breaks=ignore"
        )
        yield Note.file_has(rest, code="small-breaks")


def missing_fields(reading: Reading) -> Iterator[Note]:
    """Yield a warning if the reading has no observations, and another if it has no actions."""
    if not reading.observed:
        yield _missing_field_warning("observation", code="no-observations")
    if not any(is_under(name, "action") for name in reading.columns):
        yield _missing_field_warning("action", code="no-actions")


def _missing_field_warning(field: str, code: str) -> Note:
    rest = f"no recognised {field}s. If an array holds them, pass --map {field}=NAME"
    return Note.file_has(rest, code=code)


def unused_next_observations(reading: Reading) -> Iterator[Note]:
    """Yield a warning if an array that is named like next observations became an ordinary field."""
    if reading.next_observations:
        return
    for key, use in reading.uses.items():
        if is_under(use.target, "info") and names.role_of(key) is Role.NEXT:
            text = (
                f"{quoted(key)} does not match the observations, so it was stored as an ordinary "
                "field and gives no final observations. If it or a slice of it is the next "
                "observation, pass --map next_observation=NAME"
            )
            yield Note(text, warning=True, code="unused-next-observation")
            return


def _count_environments(reading: Reading) -> int | None:
    """Return how many rows later most next observations come back, if they do."""
    trail = measures.Trail.of_reading(reading)
    if trail is None:
        return None
    observed, following = preview(trail.observed, trail.following)
    for count in range(2, min(len(observed) // 4, _MAX_ENVIRONMENTS) + 1):
        rows = min(len(observed) - count, _FEW_ROWS)
        if unequal(following[:rows], observed[count : count + rows]).mean() < 0.25:
            return count
    return None


def shuffled_steps(reading: Reading, num_episodes: int, num_boundaries: int) -> Iterator[Note]:
    """Yield a warning if most steps ended an episode although no boundary was marked there."""
    if num_episodes > 8 and 2 * (num_episodes - num_boundaries) > reading.length:
        rest = (
            "from files in which most steps do not continue the step before, as in a shuffled "
            "buffer, so most are one step long. They can be used as transitions. For longer "
            "sequences, convert data that is in time order. If the steps are in order, but "
            "something else changes the state between them, such as an opponent, pass "
            "--option breaks=ignore"
        )
        if count := _count_environments(reading):
            rest = (
                f"from files whose rows seem to take turns among {count} environments, so most are "
                f"one step long. To separate them, use a recipe with "
                f'"rows": {{"environments": {count}}}'
            )
        yield Note.counted(
            "shuffled-steps",
            num_episodes,
            f"episode comes {rest}",
            f"episodes come {rest}",
            warning=True,
        )
