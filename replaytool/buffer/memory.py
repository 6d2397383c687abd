"""`ReplayBuffer`, the public replay buffer that keeps its steps in a folder on disk.

This module checks arguments and draws samples, and leaves the storage to `ring.Ring`. The functions
at the end are shared with the Stable-Baselines3 and MushroomRL buffers in `replaytool.compat`.
"""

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
from replaytool.errors import (
    ArgumentError,
    ArgumentTypeError,
    ReplayWarning,
    close_or_warn,
    reporting_path_errors,
)
from replaytool.fields import Array, Sample
from replaytool.versions import Self
from replaytool.wording import counted


class ReplayBuffer:
    """A replay buffer that keeps the newest `capacity` steps in a folder on disk.

    It opens the folder if that exists, and otherwise creates it at the first `add`. Observations of
    512 bytes or more stay on disk, compressed. The rest of each step is also kept in memory. The
    buffer starts no thread or process, and `len(buffer)` is the number of steps that it holds.

    Opening a folder does not lock it. The first `add` makes this buffer the folder's only writer,
    until it is closed. A `with` block closes it at the end. A pickle of it contains all its steps.

    Args:
        path: The buffer's folder.
        capacity: The most steps to keep. With None, an existing folder keeps its capacity, and a
            new one holds a million steps. A smaller one drops the oldest steps, with a warning.
        stack: The number of frames on the first axis of a frame-stacked observation, so that each
            frame is stored only once. None guesses it from the shape. This affects only disk use.
        alpha: The exponent for prioritised replay, from 0 to 1. Steps are drawn in proportion to
            `priority ** alpha`, so 0 samples uniformly.
        seed: The seed for `sample`.

    Raises:
        FileExistsError: Something other than a replay buffer is at `path`.
        ReplayError: An argument is invalid, or the folder is damaged or from a newer release.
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
        ring = Ring(as_path(path).resolve(), capacity, self._stack, alpha)
        self._ring = ring
        dropped = ring.first - ring.saved["first"] if ring.saved else 0
        if dropped:
            text = (
                f"{ring.path}: {counted(dropped, 'step')} will be dropped at the next write, "
                f"oldest first, because the buffer holds more than capacity={ring.capacity}. "
                "To keep every step, open it with capacity=None."
            )
            warnings.warn(ReplayWarning(text, code="buffer-capacity-reduced"), stacklevel=3)
        self._random = np.random.default_rng([integer("seed", seed), ring.stop])
        weakref.finalize(self, close_or_warn, ring.close, ring.path)

    @property
    def path(self) -> Path:
        """The absolute path of the buffer's folder."""
        return self._ring.path

    @property
    def capacity(self) -> int:
        """The most steps that the buffer keeps."""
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
        """Copy one step of one environment into the buffer, dropping the oldest if it is full.

        The first step fixes the fields, shapes and dtypes. A call that fails adds nothing.

        Args:
            observation: What the agent saw, as a number, an array, or a nested dict of them.
            action: The action that it took, in the same forms.
            reward: The reward that it received.
            next_observation: What it saw next. At the end of an episode, pass the final
                observation, and not the one after the reset.
            terminated: Whether the episode reached a terminal state, as in Gymnasium.
            truncated: Whether the episode was cut off, such as by a time limit.
            env: The index of the environment, if several add to this buffer. An n-step return
                uses the steps of one environment only.

        Raises:
            ValueError: The fields or shapes differ from those of the first step, or a value cannot
                be cast to the buffer's dtype without changing it.
            ReplayError: Another buffer is writing to the folder, or the disk refused a write.
        """
        remedy = "With several environments, call add once for each, and pass its index as env"
        terminated = flag("terminated", terminated, remedy)
        truncated = flag("truncated", truncated, remedy)
        env = integer("env", env, 0, 2**31 - 1)
        step = Step(observation, action, reward, next_observation, terminated, truncated, env)
        self._ring.add([step])

    def sample(
        self, batch_size: int, n_step: int = 1, gamma: float = 0.99, beta: float = 0.4
    ) -> Sample:
        """Return a batch of random transitions, drawn with replacement.

        Args:
            batch_size: The number of transitions.
            n_step: How many steps each transition spans. It spans fewer if it reaches the end of
                an episode, a reset, or the newest step of its environment.
            gamma: The discount factor, from 0 to 1.
            beta: The exponent of the importance weights in prioritised replay, from 0 to 1.

        Returns:
            A dict of arrays, with the keys that `Store.transitions` gives: "observation", "action",
            "reward" (the discounted sum over the steps), "next_observation", "terminated",
            "truncated" and "discount" (the factor for the next observation's value, which is 0
            after termination). Nested values have keys such as "observation/image". It also has
            "row_index", to pass to `update_priorities`, and "weight", the importance weights,
            which are scaled so that the largest in the batch is 1.

        Raises:
            ValueError: The buffer is empty, every priority is 0, or an argument is out of range.
        """
        size = integer("batch_size", batch_size, 1)
        n_step = integer("n_step", n_step, 1)
        gamma = fraction("gamma", gamma)
        beta = fraction("beta", beta)
        ring = self._ring
        refuse_if_empty(ring)
        if ring.priorities is None:
            rows = self._random.integers(ring.first, ring.stop, size)
            weights = np.ones(size)
        else:
            rows, weights = prioritised(ring, self._random.random(size), beta)
        batch, _ = transitions(ring, rows, n_step, gamma)
        return batch | {"row_index": rows, "weight": weights.astype(np.float32)}

    def update_priorities(self, row_index: npt.ArrayLike, priorities: npt.ArrayLike) -> None:
        """Set the priorities of sampled steps, usually to their absolute TD errors.

        A new step starts with the highest priority in the buffer. If `alpha` is 0, priorities have
        no effect, and this gives a warning.

        Args:
            row_index: The "row_index" array of a batch. Steps that have been dropped since it was
                sampled are ignored.
            priorities: One finite, non-negative number for each index.

        Raises:
            TypeError: The indices are not integers, or the priorities are not numbers.
            ValueError: The lengths differ, a priority is invalid, or an index was never added.
        """
        set_priorities(self._ring, row_index, priorities)
        if self._ring.priorities is None:
            text = (
                f"{self.path}: update_priorities has no effect, because the buffer has alpha=0. "
                "For prioritised replay, open it with an alpha above 0, such as 0.6."
            )
            warnings.warn(ReplayWarning(text, code="buffer-priorities-ignored"), stacklevel=2)

    def checkpoint(self) -> None:
        """Write the new steps and priorities to disk, so that they survive a crash.

        This also happens on `close`, at exit, and during `add`: after 30 seconds, or about a
        sixteenth of the capacity.

        Raises:
            ReplayError: The disk refused a write, or another buffer is writing to the folder.
        """
        self._ring.checkpoint()

    def clear(self) -> None:
        """Drop every step. The fields, shapes and dtypes stay fixed.

        Raises:
            ReplayError: The disk refused a write, or another buffer is writing to the folder.
        """
        self._ring.clear()

    def close(self) -> None:
        """Make a checkpoint and unlock the folder, so that another buffer can write to it.

        This buffer can still be used. Its next `add` locks the folder again.

        Raises:
            OSError: The disk refused a write.
        """
        self._ring.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        ring = self._ring
        ring.checkpoint()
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
    """Rebuild a pickled buffer. Pickles name this function, so it cannot be moved or renamed."""
    return ReplayBuffer(pickling.restored(Path(path), saved, files), *options)


def ring_of(buffer: ReplayBuffer) -> Ring:
    """Return a buffer's ring, for the adapters that sample rows as their own trainers do."""
    return buffer._ring


def refuse_if_empty(ring: Ring) -> None:
    if ring.first == ring.stop:
        raise ArgumentError(f"{ring.path}: the buffer is empty. Add a step before you sample.")


def prioritised(ring: Ring, fractions: Array, beta: float) -> tuple[Array, Array]:
    """Return the rows at these fractions of the total priority, and their importance weights."""
    assert ring.priorities is not None
    refuse_if_empty(ring)
    ring.priorities.include_new_rows(ring.first, ring.stop)
    if not ring.priorities.total:
        raise ArgumentError(
            f"{ring.path}: every step has priority 0, so none can be sampled. "
            "Add a small constant, such as 1e-6, to the priorities that you set."
        )
    rows, probabilities = ring.priorities.draw(fractions, ring.first)
    return rows, (probabilities / probabilities.min()) ** -beta


def set_priorities(ring: Ring, row_index: npt.ArrayLike, priorities: npt.ArrayLike) -> None:
    """Check and set the priorities of rows, ignoring the rows that have been dropped."""
    try:
        rows = np.ravel(row_index)
        rows = rows.astype(np.int64, casting="same_kind" if len(rows) else "unsafe")
        values = np.asarray(priorities).astype(np.float64, casting="same_kind").ravel()
    except (RuntimeError, TypeError, ValueError) as error:
        raise ArgumentTypeError(
            f"row_index must hold integers, and priorities must hold numbers ({error}). "
            "Pass a batch's 'row_index', and the priorities as a NumPy array."
        ) from error
    if len(rows) != len(values):
        raise ArgumentError(
            f"row_index has {counted(len(rows), 'value')}, but priorities has {len(values):,}. "
            "Pass one priority for each index."
        )
    is_valid = np.isfinite(values) & (values >= 0)
    if not is_valid.all():
        raise ArgumentError(
            f"priorities contains {values[~is_valid][0]}, but each must be finite and at least 0. "
            "If they are TD errors, pass their absolute values, and check them for NaN."
        )
    unknown = rows[(rows < 0) | (rows >= ring.stop)]
    if len(unknown):
        raise ArgumentError(
            f"row_index contains {unknown[0]}, but no step with that index was ever added. "
            "Pass the 'row_index' of a batch from this buffer."
        )
    if ring.priorities is not None:
        ring.priorities.include_new_rows(ring.first, ring.stop)
        is_kept = rows >= ring.first
        ring.priorities.set(rows[is_kept], values[is_kept])
