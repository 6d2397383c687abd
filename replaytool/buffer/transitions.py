"""Transitions of a ring, with the meaning that a store's have."""

from collections.abc import Callable

import numpy as np

from replaytool.buffer.ring import Ring
from replaytool.fields import Array, Sample, is_under
from replaytool.reader.returns import discounted, discounts, sum_dtype


def transitions(
    ring: Ring,
    rows: Array,
    n_step: int = 1,
    gamma: float = 1.0,
    shaping: Callable[[Array], Array] = np.asarray,
) -> tuple[Sample, Array]:
    """A batch, and how many steps each of it uses. `shaping` changes rewards before their sum."""
    steps, counts = _windows(ring, rows, n_step)
    first, last = steps[0], steps[-1]
    both = ring.observations(np.array([first["state"], last["next_state"]]))
    batch = {name: values[0] for name, values in both.items()}
    for name in ring.layout.taken if ring.layout else ():
        if not is_under(name, "reward"):
            batch[name] = first[name].copy()
        elif n_step == 1:
            batch[name] = shaping(first[name].copy())
        else:
            rewards = shaping(np.array([each[name] for each in steps]))
            batch[name] = discounted(rewards, counts, gamma).astype(sum_dtype(rewards.dtype))
    batch |= {f"next_{name}": values[1] for name, values in both.items()}
    batch |= {flag: last[flag].copy() for flag in ("terminated", "truncated")}
    factors = discounts(gamma, len(steps), batch["reward"].dtype if "reward" in batch else None)
    batch["discount"] = factors.take(counts) * ~batch["terminated"]
    return batch, counts


def _windows(ring: Ring, rows: Array, n_step: int) -> tuple[list[Array], Array]:
    """The records of each window, time first, and their count. Past that, the last repeats.

    A window stops at an ending, at a reset with no flag, and at the newest step.
    """
    steps, counts = [ring.steps.take(rows)], np.ones(len(rows), np.int64)
    while len(steps) < n_step and (goes_on := steps[-1]["following"] >= 0).any():
        rows = np.where(goes_on, steps[-1]["following"], rows)
        steps.append(ring.steps.take(rows))
        counts += goes_on
    return steps, counts
