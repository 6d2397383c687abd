"""`ReplayBuffer`: the public face of a ring."""

import os
import warnings
import weakref
from pathlib import Path
from typing import Any, SupportsIndex

import numpy as np
import numpy.typing as npt

from replaytool.arguments import as_path, flag, fraction, integer
from replaytool.buffer import pickling
from replaytool.buffer.ring import Ring
from replaytool.buffer.step_layout import Step
from replaytool.buffer.transitions import transitions
from replaytool.errors import ArgumentError, ArgumentTypeError, close_or_warn, reporting_path_errors
from replaytool.fields import Array, Sample
from replaytool.versions import Self


class ReplayBuffer:
    """The newest `capacity` steps, in a folder that it opens or creates. It has no thread.

    With no `capacity` it keeps the folder's, and a new one holds a million steps.
    `stack` hints that an observation's first axis holds that many frames, which move on by one each
    step; None guesses. With `alpha`, rows are drawn in proportion to their priority to that power.
    It becomes the folder's one writer at its first `add`, and not before.
    """

    @reporting_path_errors()
    def __init__(
        self,
        path: str | os.PathLike[str],
        capacity: int | None = None,
        stack: int | None = 1,
        alpha: float = 0.0,
        seed: int = 0,
    ) -> None:
        self._stack = None if stack is None else integer("stack", stack, 1)
        capacity = None if capacity is None else integer("capacity", capacity, 1)
        alpha = fraction("alpha", alpha)
        self._ring = ring = Ring(as_path(path).resolve(), capacity, self._stack, alpha)
        if ring.saved and (lost := ring.first - ring.saved["first"]):
            warnings.warn(
                f"{ring.path}: its oldest {lost:,} steps do not fit this capacity, and will be "
                "dropped when it is next written.",
                stacklevel=3,
            )
        self._random = np.random.default_rng([integer("seed", seed), ring.stop])
        weakref.finalize(self, close_or_warn, ring.close, ring.path)

    @property
    def path(self) -> Path:
        return self._ring.path

    @property
    def capacity(self) -> int:
        return self._ring.capacity

    def __len__(self) -> int:
        return self._ring.stop - self._ring.first

    def add(
        self,
        observation: Any,
        action: Any,
        reward: Any,
        next_observation: Any,
        terminated: Any = False,
        truncated: Any = False,
        env: int = 0,
    ) -> None:
        """Copy in one step of one environment. Values are arrays, or nested dicts of them."""
        remedy = "Add each environment's step by itself"
        ending = flag("terminated", terminated, remedy), flag("truncated", truncated, remedy)
        env = integer("env", env, 0, 2**31 - 1)
        self._ring.add([Step(observation, action, reward, next_observation, *ending, env)])

    def sample(
        self, batch_size: int, n_step: int = 1, gamma: float = 0.99, beta: float = 0.4
    ) -> Sample:
        """Transitions as `Store.transitions` gives them, drawn with replacement.

        `row_index` names each for `update_priorities`. `weight` corrects for priorities to the
        power `beta`, and is 1 for the batch's greatest.
        """
        size, n_step = integer("batch_size", batch_size, 1), integer("n_step", n_step, 1)
        gamma, beta, ring = fraction("gamma", gamma), fraction("beta", beta), self._ring
        refuse_if_empty(ring)
        if ring.priorities is None:
            rows, weights = self._random.integers(ring.first, ring.stop, size), np.ones(size)
        else:
            rows, weights = prioritised(ring, self._random.random(size), beta)
        batch, _ = transitions(ring, rows, n_step, gamma)
        return batch | {"row_index": rows, "weight": weights.astype(np.float32)}

    def update_priorities(self, row_index: npt.ArrayLike, priorities: npt.ArrayLike) -> None:
        """Rows that have since been dropped are ignored. A new row has the greatest priority."""
        set_priorities(self._ring, row_index, priorities)
        if self._ring.priorities is None:
            warnings.warn(
                f"{self.path}: priorities do nothing unless it has an alpha.", stacklevel=2
            )

    def checkpoint(self) -> None:
        """Make all that was added durable. It also happens by itself, and on closing or exit."""
        self._ring.checkpoint()

    def clear(self) -> None:
        self._ring.clear()

    def close(self) -> None:
        """Checkpoint, and let another write. It can still be used, and then writes again."""
        self._ring.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        (ring := self._ring).checkpoint()
        files = pickling.files_of(ring, int(protocol))
        options = ring.capacity, self._stack, ring.alpha
        state = {"random_state": self._random.bit_generator.state}
        return _unpickled, (str(ring.path), ring.saved, files, options), state

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_random" in state:  # release 0.2.0 pickled the generator itself
            self._random = state["_random"]
        else:
            self._random.bit_generator.state = state["random_state"]

    def __repr__(self) -> str:
        return f"<ReplayBuffer {str(self.path)!r}: {len(self):,} of {self.capacity:,} steps>"


def _unpickled(
    path: str, saved: dict[str, Any] | None, files: pickling.Files, options: tuple[Any, ...]
) -> ReplayBuffer:
    return ReplayBuffer(pickling.restored(Path(path), saved, files), *options)


def ring_of(buffer: ReplayBuffer) -> Ring:
    """For the drop-ins, which draw rows in their trainers' own ways."""
    return buffer._ring


def refuse_if_empty(ring: Ring) -> None:
    if ring.first == ring.stop:
        raise ArgumentError(f"{ring.path}: the buffer is empty. Add a step first.")


def prioritised(ring: Ring, fractions: Array, beta: float) -> tuple[Array, Array]:
    """The rows at these fractions of all priorities, and their importance weights."""
    assert ring.priorities is not None
    refuse_if_empty(ring)
    ring.priorities.follow(ring.first, ring.stop)
    if not ring.priorities.total:
        raise ArgumentError("Every row has the priority 0. Add a small constant to the errors.")
    rows, chances = ring.priorities.draw(fractions, ring.first)
    return rows, (chances / chances.min()) ** -beta


def set_priorities(ring: Ring, row_index: npt.ArrayLike, priorities: npt.ArrayLike) -> None:
    try:
        rows = np.ravel(row_index)
        rows = rows.astype(np.int64, casting="same_kind" if len(rows) else "unsafe")
        values = np.asarray(priorities).astype(np.float64, casting="same_kind").ravel()
    except (RuntimeError, TypeError, ValueError) as error:
        raise ArgumentTypeError(
            f"Give a batch's row_index, and an array of numbers ({error})."
        ) from error
    if len(rows) != len(values) or not (np.isfinite(values) & (values >= 0)).all():
        raise ArgumentError(f"Give each of the {len(rows)} rows one finite priority, from 0 up.")
    if len(unknown := rows[(rows < 0) | (rows >= ring.stop)]):
        raise ArgumentError(f"No row {unknown[0]} was ever added. Give a batch's row_index.")
    if ring.priorities is not None:
        ring.priorities.follow(ring.first, ring.stop)
        ring.priorities.set(rows[kept := rows >= ring.first], values[kept])
