"""Replacements for MushroomRL's two replay memories that keep their transitions on disk.

Both subclass MushroomRL's own, so agents accept and save them as usual. They store transitions in
a `replaytool.ReplayBuffer`, so memory use does not grow with their size. Users import them from
`replaytool.compat.mushroom`.
"""

import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from mushroom_rl.core import Serializable
from mushroom_rl.utils import replay_memory as stock
from mushroom_rl.utils.parameters import to_parameter

from replaytool.buffer.memory import (
    ReplayBuffer,
    prioritised,
    refuse_if_empty,
    ring_of,
    set_priorities,
)
from replaytool.buffer.ring import Ring
from replaytool.buffer.step_layout import Steps
from replaytool.buffer.transitions import transitions
from replaytool.fields import Array

_KEYS = ("observation", "action", "reward", "next_observation", "terminated", "truncated")
# Positions in MushroomRL's samples, which are (state, action, reward, next_state, absorbing, last).
_REWARD = 2
_LAST = 5


def _n_step_transitions(
    dataset: Sequence[Any], n_steps: int, gamma: float
) -> Iterator[tuple[int, Steps]]:
    """Yield each window of `n_steps` samples as one transition, with the index of its first sample.

    As in MushroomRL, a window that would pass the end of an episode, or of the list, is dropped.
    """
    for start in range(len(dataset) - n_steps + 1):
        window = dataset[start : start + n_steps]
        if any(sample[_LAST] for sample in window[:-1]):
            continue
        state, action, *_ = window[0]
        *_, next_state, absorbing, last = window[-1]
        reward = sum(gamma**k * np.float64(sample[_REWARD]) for k, sample in enumerate(window))
        yield (
            start,
            Steps(
                state,
                action,
                reward,
                next_state,
                None,
                (bool(absorbing),),
                (bool(last),),
                (0,),
                False,
            ),
        )


def _columns(ring: Ring, rows: Array) -> tuple[Array, ...]:
    """Return the transitions at these rows of the buffer, as MushroomRL's six arrays."""
    batch, _ = transitions(ring, rows)
    return tuple(batch[key] for key in _KEYS)


class _OnDisk:
    """What the two memories share: their buffer, and how MushroomRL saves and loads it.

    A save with `full_save=True` includes the transitions. Any other has only the folder's path, and
    loading it opens that folder again. A temporary folder is not reopened.
    """

    buffer: ReplayBuffer
    _ignores_old_steps = False  # whether it was saved with resume=False, before its first `add`
    _power = 0.0  # the exponent that the buffer applies to priorities, or 0 for none

    def _begin(
        self: Any,
        initial_size: int,
        max_size: int,
        path: str | os.PathLike[str] | None,
        resume: bool | None,
    ) -> None:
        """Set up a new memory, in place of MushroomRL's initialiser, which allocates in RAM."""
        self._initial_size = initial_size
        self._max_size = max_size
        self._path = path
        self.buffer = None
        # The "!" makes MushroomRL save an attribute only in a full save.
        self._add_save_attr(
            buffer="pickle!", _initial_size="primitive", _max_size="primitive", _path="primitive"
        )
        self._add_save_attr(_ignores_old_steps="primitive")
        self._post_load(resume)

    def _post_load(self: Any, resume: bool | None = True) -> None:
        """Open the folder, unless a save has supplied the buffer. MushroomRL calls this on load."""
        if self.buffer is None:
            resume = False if self._ignores_old_steps else resume
            self.buffer = ReplayBuffer(
                self._path, self._max_size, stack=None, alpha=self._power, resume=resume
            )
        self._path = None if ring_of(self.buffer).is_temporary else str(self.buffer.path)

    def save_zip(self, *arguments: Any, **keywords: Any) -> None:
        """Checkpoint the folder, and then write the memory into an archive.

        MushroomRL calls this when the memory or its agent is saved.

        Args:
            *arguments: The positional arguments of MushroomRL's `Serializable.save_zip`.
            **keywords: Its keyword arguments.
        """
        self.buffer.checkpoint()
        self._ignores_old_steps = ring_of(self.buffer).ignores_old_steps
        Serializable.save_zip(self, *arguments, **keywords)

    @property
    def size(self) -> int:
        """The number of transitions in the memory."""
        return len(self.buffer)

    @property
    def initialized(self: Any) -> bool:
        """Whether the memory holds more than `initial_size` transitions, so learning can start."""
        return bool(self.size > self._initial_size)


class ReplayMemory(_OnDisk, stock.ReplayMemory):  # type: ignore[misc]
    """A replacement for MushroomRL's `ReplayMemory` that keeps its transitions on disk.

    Pass it to a DQN agent as `replay_memory`. With the same NumPy seed, it gives the same batches
    as MushroomRL's own.

    Args:
        initial_size: The number of transitions that the memory must exceed to be `initialized`.
        max_size: The most transitions to keep. The oldest are dropped first.
        path: The folder for the transitions. By default it is a temporary one.
        resume: What to do with steps that the folder already has, as for `replaytool.ReplayBuffer`.

    Attributes:
        buffer: The underlying `replaytool.ReplayBuffer`, which has `checkpoint` and `close`.
    """

    def __init__(
        self,
        initial_size: int,
        max_size: int,
        path: str | os.PathLike[str] | None = None,
        resume: bool | None = None,
    ) -> None:
        self._begin(initial_size, max_size, path, resume)

    def add(self, dataset: Sequence[Any], n_steps_return: int = 1, gamma: float = 1.0) -> None:
        """Add transitions to the memory.

        Args:
            dataset: A list of `(state, action, reward, next_state, absorbing, last)` tuples.
            n_steps_return: The number of consecutive steps to combine into each stored transition.
                Windows that would pass the end of an episode, or of `dataset`, are dropped.
            gamma: The discount with which a window's rewards are summed.
        """
        for _, step in _n_step_transitions(dataset, n_steps_return, gamma):
            ring_of(self.buffer).add(step)

    def get(self, n_samples: int) -> tuple[Array, ...]:
        """Return random transitions, drawn with replacement using NumPy's global generator.

        Args:
            n_samples: The number of transitions to draw.

        Returns:
            The arrays `(states, actions, rewards, next_states, absorbing, last)`.

        Raises:
            ValueError: If the memory is empty.
        """
        ring = ring_of(self.buffer)
        with ring.mutex:
            refuse_if_empty(ring)
            slots = np.random.randint(self.size, size=n_samples).astype(np.int64)
            # Take the transitions that MushroomRL's circular lists would have in these slots.
            return _columns(ring, ring.first + (slots + ring.origin - ring.first) % self.size)

    def reset(self) -> None:
        """Remove every transition from the memory and its folder."""
        self.buffer.clear()


class PrioritizedReplayMemory(_OnDisk, stock.PrioritizedReplayMemory):  # type: ignore[misc]
    """A replacement for MushroomRL's `PrioritizedReplayMemory` that keeps its transitions on disk.

    Pass it to a DQN agent as `replay_memory`.

    Args:
        initial_size: The number of transitions that the memory must exceed to be `initialized`.
        max_size: The most transitions to keep. The oldest are dropped first.
        alpha: The exponent that turns an error into a priority.
        beta: The exponent of the importance weights, as a number or a MushroomRL `Parameter`.
        epsilon: The constant that is added to each absolute error, so that no priority is 0.
        path: The folder for the transitions. By default it is a temporary one.
        resume: What to do with steps that the folder already has, as for `replaytool.ReplayBuffer`.

    Attributes:
        buffer: The underlying `replaytool.ReplayBuffer`, which has `checkpoint` and `close`.
    """

    # MushroomRL raises errors to the power `alpha` itself, so the buffer must not do so again.
    _power = 1.0

    def __init__(
        self,
        initial_size: int,
        max_size: int,
        alpha: float,
        beta: Any,
        epsilon: float = 0.01,
        *,
        path: str | os.PathLike[str] | None = None,
        resume: bool | None = None,
    ) -> None:
        self._begin(initial_size, max_size, path, resume)
        self._alpha = alpha
        self._beta = to_parameter(beta)
        self._epsilon = epsilon
        self._add_save_attr(_alpha="primitive", _beta="primitive", _epsilon="primitive")

    @property
    def max_priority(self) -> float:
        """The highest priority in the memory, or 1 until the memory is `initialized`."""
        priorities = ring_of(self.buffer).priorities
        return priorities.greatest if priorities and self.initialized else 1.0

    def add(
        self,
        dataset: Sequence[Any],
        p: Sequence[float],
        n_steps_return: int = 1,
        gamma: float = 1.0,
    ) -> None:
        """Add transitions to the memory, with their priorities.

        Args:
            dataset: A list of `(state, action, reward, next_state, absorbing, last)` tuples.
            p: The priority of each sample. It is used as it is, without `alpha` or `epsilon`.
            n_steps_return: The number of consecutive steps to combine into each stored transition.
                Windows that would pass the end of an episode, or of `dataset`, are dropped.
            gamma: The discount with which a window's rewards are summed.

        Raises:
            ValueError: If a priority is negative or not finite.
        """
        ring = ring_of(self.buffer)
        priorities = []
        with ring.mutex:
            for number, step in _n_step_transitions(dataset, n_steps_return, gamma):
                ring.add(step)
                priorities.append(p[number])
            rows = np.arange(ring.stop - len(priorities), ring.stop, dtype=np.int64)
            set_priorities(ring, rows, priorities)

    def get(self, n_samples: int) -> tuple[Array, ...]:
        """Return transitions drawn in proportion to their priorities, and advance `beta`.

        Args:
            n_samples: The number of transitions to draw.

        Returns:
            The arrays `(states, actions, rewards, next_states, absorbing, last, idxs, weights)`.
            Pass `idxs` to `update`. The importance `weights` are scaled so that the largest is 1.

        Raises:
            ValueError: If the memory is empty, or every priority is 0.
        """
        # As in MushroomRL, one transition is drawn from each equal slice of the total priority.
        slices = np.arange(n_samples, dtype=np.int64)
        fractions = (slices + np.random.uniform(size=n_samples)) / n_samples
        ring = ring_of(self.buffer)
        with ring.mutex:
            rows, weights = prioritised(ring, fractions, self._beta())
            return *_columns(ring, rows), rows, weights

    def update(self, error: Array, idx: Array) -> None:
        """Set the priorities of sampled transitions to `(abs(error) + epsilon) ** alpha`.

        Args:
            error: The error of each transition, such as its TD error.
            idx: The `idxs` that `get` returned. Transitions that have since been dropped are
                ignored.

        Raises:
            ValueError: If an error is not finite, or there is not one for each index.
        """
        self.buffer.update_priorities(idx, self._get_priority(error))
