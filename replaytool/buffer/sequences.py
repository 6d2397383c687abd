"""Sampling sequences and goals from a replay buffer. Both need more than an n-step window."""

from collections.abc import Mapping

import numpy as np

from replaytool.buffer.ring import Ring
from replaytool.buffer.transitions import transitions
from replaytool.errors import ArgumentError
from replaytool.fields import Array, Sample
from replaytool.reader.goals import STEPS_TO, Goal, geometric_delays, steps_to_goals
from replaytool.wording import counted

# Random starts are tried in rounds of these multiples of the batch size. Then all rows are checked.
_TRIES = (2, 16, 256)


def sequences(
    ring: Ring,
    random: np.random.Generator,
    batch_size: int,
    length: int,
    cross_episodes: bool,
    gamma: float,
) -> Sample:
    """Return a batch of sequences, whose starts are uniform over all the rows where one fits."""
    starts = _draw_starts(ring, random, batch_size, length, cross_episodes)
    offsets = np.arange(length, dtype=np.int64)[:, None]
    rows = np.ascontiguousarray(ring.futures(starts, cross_episodes).rows(offsets).T)
    batch, _ = transitions(ring, rows.ravel(), gamma=gamma)
    batch = {name: values.reshape(*rows.shape, *values.shape[1:]) for name, values in batch.items()}
    return batch | {"is_first": ring.steps.column("previous", rows) < 0, "row_index": rows}


def _draw_starts(
    ring: Ring, random: np.random.Generator, count: int, length: int, cross_episodes: bool
) -> Array:
    starts = np.zeros(0, np.int64)
    for multiple in _TRIES:
        rows = random.integers(ring.first, ring.stop, multiple * count)
        starts = np.r_[starts, rows[ring.futures(rows, cross_episodes).counts >= length - 1]]
        if len(starts) >= count:
            return np.asarray(starts[:count])
    rows = np.arange(ring.first, ring.stop, dtype=np.int64)
    lengths = ring.futures(rows, cross_episodes).counts + 1
    if lengths.max() < length:
        run = "environment" if cross_episodes else "episode"
        options = "" if cross_episodes else ", or pass cross_episodes=True"
        raise ArgumentError(
            f"{ring.path}: no sequence of {length:,} steps fits, because the buffer holds at most "
            f"{counted(int(lengths.max()), 'step')} of one {run}",
            remedy=f"Add more steps first, or ask for shorter sequences{options}",
        )
    return np.asarray(random.choice(rows[lengths >= length], count))


def goal_fields(
    ring: Ring, random: np.random.Generator, rows: Array, goals: Mapping[str, Goal]
) -> Sample:
    """Return the goals for the transitions at these rows, as a store's batches have them."""
    futures = ring.futures(rows, cross_episodes=False)
    positions = np.arange(len(rows), dtype=np.int64)
    fields = {}
    for name, goal in goals.items():
        delays = None
        if goal.discount is not None:
            delays = geometric_delays(goal.discount, int(futures.counts.max()) + 1)
        key = int(random.integers(2**62))
        steps = steps_to_goals(goal, delays, futures.counts, positions, key)
        goal_rows = futures.rows(np.maximum(steps, 0))
        goal_rows[steps < 0] = random.integers(ring.first, ring.stop, np.count_nonzero(steps < 0))
        for field, values in ring.observations(ring.steps.column("state", goal_rows)).items():
            fields[name + field.removeprefix("observation")] = values
        fields[f"{STEPS_TO}/{name}"] = steps
    return fields
