"""`ReplayBuffer`, the public replay buffer that keeps its steps in a folder on disk.

This module checks arguments and draws samples, and leaves the storage to `ring.Ring`. The functions
at the end are shared with the trainers' buffers in `replaytool.compat`.
"""

import os
import warnings
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any, SupportsIndex

import numpy as np
import numpy.typing as npt

from replaytool.arguments import Names, as_array, as_path, flag, fraction, integer
from replaytool.buffer import demonstrations, pickling, processes
from replaytool.buffer.ring import Ring
from replaytool.buffer.sequences import goal_fields, sequences
from replaytool.buffer.step_layout import Steps
from replaytool.buffer.temporary import temporary_folder
from replaytool.buffer.transitions import transitions
from replaytool.errors import (
    ArgumentError,
    ArgumentTypeError,
    ReplayWarning,
    close_or_warn,
    reporting_path_errors,
)
from replaytool.fields import Array, Sample
from replaytool.reader.goals import Goal, check_goals
from replaytool.reader.store import Store
from replaytool.versions import Self
from replaytool.wording import counted, short_repr

_MAX_ENV = 2**31 - 1
_MAX_PRIORITY = 1e200  # sums of larger ones could overflow


class ReplayBuffer:
    """A replay buffer that keeps the newest `capacity` steps in a folder on disk.

    It opens the folder if that exists, or else creates it at the first `add`. Observations and
    extras of 512 bytes or more stay on disk, compressed. The rest of each step is also kept in
    memory. `len(buffer)` is the number of steps that it holds. The buffer starts no thread or
    process, and any thread may call any of its methods.

    Opening a folder does not lock it. The first `add` makes this buffer the folder's only writer,
    until it is closed. A `with` block closes it at the end. A pickle of it contains all its steps.

    Args:
        path: The buffer's folder. With None, it is a temporary folder, which `close` removes.
        capacity: The most steps to keep. With None, an existing folder keeps its capacity, and a
            new one holds a million steps. A smaller one drops the oldest steps, with a warning.
        stack: The number of frames on the first axis of a frame-stacked observation, so that each
            frame is stored only once. None guesses it from the shape. This affects only disk use.
        alpha: The exponent for prioritised replay, from 0 to 1. Steps are drawn in proportion to
            `priority ** alpha`, so 0 samples uniformly.
        seed: The seed for sampling. Each forked process draws its own rows.
        resume: What to do with steps that the folder already has. True continues from them. False
            ignores them, and deletes them at the first `add`. None continues, with a warning.

    Raises:
        FileExistsError: Something other than a replay buffer is at `path`.
        ReplayError: An argument is invalid, or the folder is damaged or from a newer release.
    """

    @reporting_path_errors()
    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        capacity: int | None = None,
        stack: int | None = 1,
        alpha: float = 0.0,
        seed: int = 0,
        resume: bool | None = None,
    ) -> None:
        self._stack = None if stack is None else integer("stack", stack, 1)
        capacity = None if capacity is None else integer("capacity", capacity, 1)
        alpha = fraction("alpha", alpha)
        seed = integer("seed", seed)
        if resume is not None:
            resume = flag("resume", resume, "Pass True, False or None")
        folder = temporary_folder() if path is None else as_path(path).resolve()
        ring = Ring(folder, capacity, self._stack, alpha, resume, is_temporary=path is None)
        self._ring = ring
        dropped = ring.first - ring.saved["first"] if ring.saved else 0
        if dropped:
            text = (
                f"{ring.path}: {counted(dropped, 'step')} will be dropped at the next write, "
                f"oldest first, because the buffer holds more than capacity={ring.capacity}. "
                "To keep every step, open it with capacity=None."
            )
            warnings.warn(ReplayWarning(text, code="buffer-capacity-reduced"), stacklevel=3)
        self._random = np.random.default_rng([seed, ring.stop])
        self._lineage = processes.lineage()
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
        with self._ring.mutex:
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
        extras: Mapping[str, Any] | None = None,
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
            extras: Other values of the step, such as `{"log_prob": 0.3}`, which a batch has as
                "info/log_prob". Every step must have the same ones.

        Raises:
            ValueError: The fields or shapes differ from those of the first step, or a value cannot
                be cast to the buffer's dtype without changing it.
            ReplayError: Another buffer is writing to the folder, or the disk refused a write.
        """
        remedy = "For several environments at once, call add_batch"
        endings = (flag("terminated", terminated, remedy),), (flag("truncated", truncated, remedy),)
        envs = (integer("env", env, 0, _MAX_ENV),)
        extras = _checked_extras(extras)
        self._ring.add(
            Steps(observation, action, reward, next_observation, extras, *endings, envs, False)
        )

    def add_batch(
        self,
        observations: Any,
        actions: Any,
        rewards: Any,
        next_observations: Any,
        terminated: npt.ArrayLike,
        truncated: npt.ArrayLike,
        envs: npt.ArrayLike | None = None,
        extras: Mapping[str, Any] | None = None,
    ) -> None:
        """Add several steps, usually one from each environment of a vector environment.

        This equals one `add` for each step, in order, except that a call that fails adds none.
        Every array has a first axis with one item for each step.

        Args:
            observations: What the agents saw, as an array, or a nested dict of arrays.
            actions: The actions that they took, in the same forms.
            rewards: The rewards that they received.
            next_observations: What they saw next, with the final observation where an episode ends.
            terminated: Whether each episode reached a terminal state.
            truncated: Whether each episode was cut off.
            envs: The index of each step's environment. By default they are numbered from 0. An
                index may occur several times, for consecutive steps.
            extras: Other values of the steps, as a dict of arrays.

        Raises:
            ValueError: As for `add`, or the first axes differ in length.
            ReplayError: Another buffer is writing to the folder, or the disk refused a write.
        """
        terminated = _vector("terminated", terminated, "biuf", None).astype(bool, copy=False)
        count = len(terminated)
        truncated = _vector("truncated", truncated, "biuf", count).astype(bool, copy=False)
        if envs is None:
            envs = np.arange(count, dtype=np.int64)
        else:
            envs = _vector("envs", envs, "iu", count)
            for extreme in (envs.min(), envs.max()) if count else ():
                integer("envs", extreme, 0, _MAX_ENV)
        extras = _checked_extras(extras)
        if count:
            values = observations, actions, rewards, next_observations, extras
            self._ring.add(Steps(*values, terminated, truncated, envs, is_batch=True))

    def add_episodes(self, store: Store, extras: Names | None = None) -> int:
        """Add the episodes of a store, such as demonstrations, in order.

        The steps are those of `store.transitions()`, so an episode's last step is left out if it
        has no next observation and did not terminate. If the call fails, some may have been added.

        Args:
            store: An open store, or a subset from `Store.select`.
            extras: The names under `info/` to keep as extras, if the buffer has no steps yet. It
                then takes all the store's observations and actions, and keeps rewards as float64.
                Otherwise it takes the fields that it already has.

        Returns:
            The number of steps that were added.

        Raises:
            ValueError: The store lacks a field, or its values do not fit the buffer's.
            ReplayError: Another buffer is writing to the folder, or the disk refused a write.
        """
        return demonstrations.add_episodes(self._ring, store, extras)

    def sample(
        self,
        batch_size: int,
        n_step: int = 1,
        gamma: float = 0.99,
        beta: float = 0.4,
        goals: Mapping[str, Goal] | None = None,
    ) -> Sample:
        """Return a batch of random transitions, drawn with replacement.

        Args:
            batch_size: The number of transitions.
            n_step: How many steps each transition spans. It spans fewer if it reaches the end of
                an episode, a reset, or the newest step of its environment.
            gamma: The discount factor, from 0 to 1.
            beta: The exponent of the importance weights in prioritised replay, from 0 to 1.
            goals: Hindsight goals to add, by name, as for a store's transitions. A future goal
                is never past the newest step of its episode.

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
        with ring.mutex:
            refuse_if_empty(ring)
            random = self._generator()
            if ring.priorities is None:
                rows = random.integers(ring.first, ring.stop, size)
                weights = np.ones(size)
            else:
                rows, weights = prioritised(ring, random.random(size), beta)
            batch, _ = transitions(ring, rows, n_step, gamma)
            batch |= {"row_index": rows, "weight": weights.astype(np.float32)}
            if goals is not None:
                check_goals(goals, list(batch))
                batch |= goal_fields(ring, random, rows, goals)
            return batch

    def sample_sequences(
        self, batch_size: int, length: int, cross_episodes: bool = False, gamma: float = 0.99
    ) -> Sample:
        """Return a batch of random sequences, each made of consecutive steps of one environment.

        Every start at which a whole sequence fits is equally likely, whatever the priorities are.

        Args:
            batch_size: The number of sequences.
            length: The number of steps in each.
            cross_episodes: Whether a sequence may run on into its environment's next episode.
            gamma: The discount factor, which only sets the values of "discount".

        Returns:
            A dict of arrays of shape `(batch_size, length, ...)`, with the keys of a one-step
            transition, "row_index", and "is_first", which marks each episode's first step.

        Raises:
            ValueError: No sequence of this length fits, or an argument is out of range.
        """
        size = integer("batch_size", batch_size, 1)
        length = integer("length", length, 1)
        cross_episodes = flag("cross_episodes", cross_episodes, "Pass True or False")
        gamma = fraction("gamma", gamma)
        with self._ring.mutex:
            refuse_if_empty(self._ring)
            return sequences(self._ring, self._generator(), size, length, cross_episodes, gamma)

    def _generator(self) -> np.random.Generator:
        """Return the random generator, after giving a forked process one of its own."""
        if self._lineage != processes.lineage():
            self._lineage = processes.lineage()
            self._random = np.random.default_rng(
                [int(self._random.integers(2**62)), *self._lineage]
            )
        return self._random

    def refresh(self) -> None:
        """Load the last checkpoint that another buffer, usually in another process, has made.

        Priorities that were set here are kept. In the buffer that is writing, this does nothing.

        Raises:
            ReplayError: The folder is damaged.
        """
        self._ring.refresh()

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

        This buffer can still be used. Its next `add` locks the folder again. A buffer that has no
        path of its own removes its temporary folder instead, and is then empty.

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
        with ring.mutex:
            ring.checkpoint()
            files = pickling.files_of(ring, int(protocol))
            options = ring.capacity, self._stack, ring.alpha
            state = {"random_state": self._generator().bit_generator.state}
            path = None if ring.is_temporary else str(ring.path)
            return _unpickled, (path, ring.saved, files, options), state

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_random" in state:  # release 0.2.0 pickled the generator itself
            self._random = state["_random"]
        else:
            self._random.bit_generator.state = state["random_state"]

    def __repr__(self) -> str:
        return f"<ReplayBuffer {str(self.path)!r}: {len(self):,} of {self.capacity:,} steps>"


def _unpickled(
    path: str | None, saved: dict[str, Any] | None, files: pickling.Files, options: tuple[Any, ...]
) -> ReplayBuffer:
    """Rebuild a pickled buffer. Pickles name this function, so it cannot be moved or renamed."""
    capacity, stack, alpha = options
    folder = None if path is None else pickling.restored(Path(path), saved, files)
    buffer = ReplayBuffer(folder, capacity, stack, alpha, resume=True)
    if path is None:
        pickling.restored(buffer.path, saved, files)
        buffer.refresh()
    return buffer


def _checked_extras(extras: Mapping[str, Any] | None) -> Mapping[str, Any] | None:
    if extras is not None and not isinstance(extras, Mapping):
        cause = f"extras must be a dict, not {short_repr(extras)}"
        raise ArgumentTypeError(cause, remedy='Pass something like {"log_prob": 0.3}')
    return extras


def _vector(name: str, value: Any, kinds: str, count: int | None) -> Array:
    """Return an argument of `add_batch` that has one number for each of `count` steps."""
    array = as_array(name, value)
    if (
        array.ndim != 1
        or count not in (None, len(array))
        or (array.size and array.dtype.kind not in kinds)
    ):
        what = "integer" if kinds == "iu" else "True or False value"
        steps = "step" if count is None else f"of the {counted(count, 'step')}"
        raise ArgumentError(
            f"{name} is {array.dtype} {array.shape}, but it must have one {what} for each {steps}",
            remedy="Pass a vector, or call add for a single step",
        )
    return array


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
    if (values > _MAX_PRIORITY).any():
        raise ArgumentError(
            f"priorities contains {values.max():g}, but the limit is {_MAX_PRIORITY:g}. "
            "If they are TD errors, training has diverged."
        )
    with ring.mutex:
        _set_checked_priorities(ring, rows, values)


def _set_checked_priorities(ring: Ring, rows: Array, values: Array) -> None:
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
