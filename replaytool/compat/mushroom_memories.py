"""MushroomRL's two replay memories, on a buffer whose memory does not grow."""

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
from replaytool.buffer.step_layout import Step
from replaytool.buffer.transitions import transitions
from replaytool.fields import Array

_KEYS = ("observation", "action", "reward", "next_observation", "terminated", "truncated")


def _folded(dataset: Sequence[Any], n_steps: int, gamma: float) -> Iterator[tuple[int, Step]]:
    """As MushroomRL does: a window that would pass an episode's end, or the list's, is dropped."""
    for start in range(len(dataset) - n_steps + 1):
        window = dataset[start : start + n_steps]
        if not any(sample[5] for sample in window[:-1]):
            (state, action, *_), (*_, following, absorbing, last) = window[0], window[-1]
            reward = sum(gamma**k * np.float64(sample[2]) for k, sample in enumerate(window))
            yield start, Step(state, action, reward, following, bool(absorbing), bool(last), 0)


def _columns(ring: Ring, rows: Array) -> tuple[Array, ...]:
    batch, _ = transitions(ring, rows)
    return tuple(batch[key] for key in _KEYS)


class _OnDisk:
    """A full save has the steps. After any other, loading opens the folder again."""

    buffer: ReplayBuffer
    _power = 0.0

    def _begin(self: Any, initial_size: int, max_size: int, path: str | os.PathLike[str]) -> None:
        self._initial_size, self._max_size, self._path, self.buffer = (
            initial_size,
            max_size,
            path,
            None,
        )
        self._add_save_attr(
            buffer="pickle!", **dict.fromkeys(("_initial_size", "_max_size", "_path"), "primitive")
        )
        self._post_load()

    def _post_load(self: Any) -> None:
        if self.buffer is None:
            self.buffer = ReplayBuffer(self._path, self._max_size, stack=None, alpha=self._power)
        self._path = str(self.buffer.path)

    def save_zip(self, *arguments: Any, **keywords: Any) -> None:
        self.buffer.checkpoint()
        Serializable.save_zip(self, *arguments, **keywords)

    @property
    def size(self) -> int:
        return len(self.buffer)

    @property
    def initialized(self: Any) -> bool:
        return bool(self.size > self._initial_size)


class ReplayMemory(_OnDisk, stock.ReplayMemory):  # type: ignore[misc]
    """It carries on from what the folder at `path` holds."""

    def __init__(self, initial_size: int, max_size: int, path: str | os.PathLike[str]) -> None:
        self._begin(initial_size, max_size, path)

    def add(self, dataset: Sequence[Any], n_steps_return: int = 1, gamma: float = 1.0) -> None:
        for _, step in _folded(dataset, n_steps_return, gamma):
            ring_of(self.buffer).add([step])

    def get(self, n_samples: int) -> tuple[Array, ...]:
        refuse_if_empty(ring := ring_of(self.buffer))
        places = np.random.randint(self.size, size=n_samples).astype(np.int64)
        return _columns(ring, ring.first + (places + ring.origin - ring.first) % self.size)

    def reset(self) -> None:
        self.buffer.clear()


class PrioritizedReplayMemory(_OnDisk, stock.PrioritizedReplayMemory):  # type: ignore[misc]
    """Its priorities come with their power already taken, so the buffer's own is 1."""

    _power = 1.0

    def __init__(
        self,
        initial_size: int,
        max_size: int,
        alpha: float,
        beta: Any,
        epsilon: float = 0.01,
        *,
        path: str | os.PathLike[str],
    ) -> None:
        self._begin(initial_size, max_size, path)
        self._alpha, self._beta, self._epsilon = alpha, to_parameter(beta), epsilon
        self._add_save_attr(**dict.fromkeys(("_alpha", "_beta", "_epsilon"), "primitive"))

    @property
    def max_priority(self) -> float:
        priorities = ring_of(self.buffer).priorities
        return priorities.greatest if priorities and self.initialized else 1.0

    def add(
        self,
        dataset: Sequence[Any],
        p: Sequence[float],
        n_steps_return: int = 1,
        gamma: float = 1.0,
    ) -> None:
        ring, given = ring_of(self.buffer), []
        for number, step in _folded(dataset, n_steps_return, gamma):
            ring.add([step])
            given.append(p[number])
        set_priorities(ring, np.arange(ring.stop - len(given), ring.stop, dtype=np.int64), given)

    def get(self, n_samples: int) -> tuple[Array, ...]:
        fractions = (
            np.arange(n_samples, dtype=np.int64) + np.random.uniform(size=n_samples)
        ) / n_samples
        rows, weights = prioritised(ring := ring_of(self.buffer), fractions, self._beta())
        return *_columns(ring, rows), rows, weights

    def update(self, error: Array, idx: Array) -> None:
        self.buffer.update_priorities(idx, self._get_priority(error))
