"""Building batches of n-step transitions from the rows of a replay buffer.

The keys and values mean the same as those of `Store.transitions`.
"""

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
    """Return the batch of transitions that start at `rows`, and how many steps each spans.

    `shaping` is applied to the rewards before they are summed, for example to normalise them.
    """
    steps, counts = _windows(ring, rows, n_step)
    first, last = steps[0], steps[-1]
    both = ring.observations(np.array([first["state"], last["next_state"]]))
    batch = {name: values[0] for name, values in both.items()}
    for name, values in ring.other_fields(first).items():
        if not is_under(name, "reward"):
            batch[name] = values
        elif n_step == 1:
            batch[name] = shaping(values)
        else:
            rewards = shaping(np.array([step[name] for step in steps]))
            batch[name] = discounted(rewards, counts, gamma).astype(sum_dtype(rewards.dtype))
    batch |= {f"next_{name}": values[1] for name, values in both.items()}
    batch |= {flag: last[flag].copy() for flag in ("terminated", "truncated")}
    factors = discounts(gamma, len(steps), batch["reward"].dtype if "reward" in batch else None)
    batch["discount"] = factors.take(counts) * ~batch["terminated"]
    return batch, counts


def _windows(ring: Ring, rows: Array, n_step: int) -> tuple[list[Array], Array]:
    """Return the records of up to `n_step` steps from each row, time first, and each count.

    A window stops at the end of an episode, at a reset that had no flag, and at the newest step.
    One that stops early repeats its last record.
    """
    steps = [ring.steps.take(rows)]
    counts = np.ones(len(rows), np.int64)
    while len(steps) < n_step:
        continues = steps[-1]["following"] >= 0
        if not continues.any():
            break
        rows = np.where(continues, steps[-1]["following"], rows)
        steps.append(ring.steps.take(rows))
        counts += continues
    return steps, counts
