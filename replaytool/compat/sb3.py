"""A replay buffer for Stable-Baselines3's DQN, SAC and TD3 whose memory does not grow."""

import os
from collections import OrderedDict
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from replaytool.arguments import fraction, integer
from replaytool.buffer import memory
from replaytool.buffer.step_layout import Step
from replaytool.buffer.transitions import transitions
from replaytool.errors import ArgumentError, MissingExtraError, require
from replaytool.fields import Array, Sample
from replaytool.versions import sb3_uses_discounts

if not TYPE_CHECKING:
    require("stable_baselines3", "sb3")

import torch
from gymnasium import spaces
from stable_baselines3.common import buffers
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples


class ReplayBuffer(buffers.ReplayBuffer):
    """Pass it as `replay_buffer_class`, with `replay_buffer_kwargs={"path": ...}`.

    It carries on from what that folder holds. For n-step returns, pass `n_steps` and `gamma` there
    too. Under one seed it gives the batches of the stock buffer.
    """

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        device: torch.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        path: str | os.PathLike[str] | None = None,
        n_steps: int = 1,
        gamma: float | None = None,
    ) -> None:
        if path is None:
            raise ArgumentError(
                'The buffer needs a folder. Pass replay_buffer_kwargs={"path": ...}.'
            )
        if integer("n_steps", n_steps, 1) > 1 and gamma is None:
            raise ArgumentError("n_steps needs the model's gamma. Put it in replay_buffer_kwargs.")
        if n_steps > 1 and not sb3_uses_discounts():
            raise MissingExtraError(
                "n_steps needs Stable-Baselines3 2.7 or later, whose trainers use its discounts",
                remedy="Upgrade it, or leave n_steps out",
            )
        self.buffer = memory.ReplayBuffer(path, max(buffer_size // n_envs, 1) * n_envs, stack=None)
        # The stock class's own initialiser allocates every step.
        buffers.BaseBuffer.__init__(
            self, max(buffer_size // n_envs, 1), observation_space, action_space, device, n_envs
        )
        self.optimize_memory_usage = optimize_memory_usage
        self.handle_timeout_termination = handle_timeout_termination
        self.n_steps, self.gamma = int(n_steps), 1.0 if gamma is None else fraction("gamma", gamma)
        # The trainer flags a reset here, which shows in the observations anyway.
        self.dones: Any = {}
        self._count()

    def _count(self) -> None:
        ring = memory.ring_of(self.buffer)
        laps, self.pos = divmod((ring.stop - ring.origin) // self.n_envs, self.buffer_size)
        self.full = laps > 0 and len(self.buffer) == self.buffer.capacity

    def __getstate__(self) -> Any:
        return _without_arrays(vars(self))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(_with_arrays(state))

    def size(self) -> int:
        return len(self.buffer) // self.n_envs

    def reset(self) -> None:
        self.buffer.clear()
        self._count()

    def add(
        self,
        obs: Any,
        next_obs: Any,
        action: Array,
        reward: Array,
        done: Array,
        infos: list[dict[str, Any]],
    ) -> None:
        count, dtype = self.n_envs, self._maybe_cast_dtype(self.action_space.dtype)
        actions = np.asarray(action, dtype).reshape(count, self.action_dim)
        rewards, dones = (
            np.asarray(reward, np.float32).reshape(count),
            np.reshape(done, count).tolist(),
        )
        steps = []
        for env, (seen, following) in enumerate(
            zip(self._each(obs), self._each(next_obs), strict=True)
        ):
            is_timeout = self.handle_timeout_termination and bool(
                infos[env].get("TimeLimit.truncated")
            )
            ending = bool(dones[env]) and not is_timeout, is_timeout
            steps.append(Step(seen, actions[env], rewards[env], following, *ending, env))
        memory.ring_of(self.buffer).add(steps)
        self._count()

    def _each(self, observations: Any) -> Any:
        """The observation of each environment, in its space's dtype."""
        space: Any = self.observation_space
        shape: Any = self.obs_shape
        if not isinstance(space, spaces.Dict):
            return np.asarray(observations, space.dtype).reshape(self.n_envs, *shape)
        arrays = {
            key: np.asarray(observations[key], space[key].dtype).reshape(self.n_envs, *own)
            for key, own in shape.items()
        }
        return [{key: rows[env] for key, rows in arrays.items()} for env in range(self.n_envs)]

    def sample(self, batch_size: int, env: Any = None) -> Any:
        memory.refuse_if_empty(memory.ring_of(self.buffer))
        return self._get_samples(np.random.randint(0, self.size(), size=batch_size), env)

    def _get_samples(self, batch_inds: Array, env: Any = None) -> Any:
        ring, count = memory.ring_of(self.buffer), self.n_envs
        places = (batch_inds - self.pos) % self.buffer_size if self.full else batch_inds
        rows = (
            ring.first
            + places.astype(np.int64) * count
            + np.random.randint(0, count, size=len(batch_inds))
        )
        batch, counts = transitions(
            ring,
            rows,
            self.n_steps,
            self.gamma,
            lambda rewards: self._normalize_reward(rewards, env),
        )
        columns = {"dones": batch["terminated"], "rewards": batch["reward"]}
        columns |= (
            {"discounts": self.gamma ** counts.astype(np.float32)} if self.n_steps > 1 else {}
        )
        kind: Any = (
            DictReplayBufferSamples if isinstance(self.obs_shape, dict) else ReplayBufferSamples
        )
        return kind(
            observations=self._tensors(batch, "observation", env),
            actions=self._tensor(batch["action"]),
            next_observations=self._tensors(batch, "next_observation", env),
            **{
                key: self._tensor(rows.astype(np.float32)[:, None]) for key, rows in columns.items()
            },
        )

    def _tensors(self, batch: Sample, group: str, env: Any) -> Any:
        keys: Any = self.obs_shape
        if not isinstance(keys, dict):
            return self._tensor(self._normalize_obs(batch[group], env))
        seen: Any = self._normalize_obs({key: batch[f"{group}/{key}"] for key in keys}, env)
        return {key: self._tensor(rows) for key, rows in seen.items()}

    def _tensor(self, rows: Any) -> torch.Tensor:
        return torch.from_numpy(rows).to(self.device)


class _PickledSpace(NamedTuple):
    kind: type[spaces.Space[Any]]
    attributes: dict[str, Any]


class _PickledArray(NamedTuple):
    data: bytes
    dtype: str
    shape: tuple[int, ...]
    is_scalar: bool


def _without_arrays(value: Any) -> Any:
    """Return a value in a form whose pickle loads under any version of NumPy."""
    if isinstance(value, spaces.Space):
        # The buffer never samples from its spaces, so their generators are left out.
        return _PickledSpace(type(value), _without_arrays(vars(value) | {"_np_random": None}))
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        is_scalar = isinstance(value, np.generic)
        return _PickledArray(value.tobytes(), value.dtype.str, value.shape, is_scalar)
    return _map_values(_without_arrays, value)


def _with_arrays(value: Any) -> Any:
    """Undo `_without_arrays`."""
    if isinstance(value, _PickledSpace):
        space = object.__new__(value.kind)
        space.__setstate__(_with_arrays(value.attributes))
        return space
    if isinstance(value, _PickledArray):
        array = np.frombuffer(value.data, value.dtype).reshape(value.shape).copy()
        return array[()] if value.is_scalar else array
    return _map_values(_with_arrays, value)


def _map_values(function: Callable[[Any], Any], value: Any) -> Any:
    if type(value) not in (dict, OrderedDict):
        return value
    return type(value)((key, function(member)) for key, member in value.items())
