"""A replay buffer for Stable-Baselines3's DQN, SAC and TD3 that keeps its steps on disk.

`ReplayBuffer` gives replaytool's own buffer the interface that those trainers expect, so memory use
does not grow with `buffer_size`, and a killed run can resume with its steps. This module needs the
`sb3` extra.
"""

import itertools
import os
from collections import OrderedDict
from collections.abc import Callable
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from replaytool.arguments import fraction, integer
from replaytool.buffer import memory
from replaytool.buffer.step_layout import Steps
from replaytool.buffer.transitions import transitions
from replaytool.errors import ArgumentError, MissingExtraError, require
from replaytool.fields import Array, Sample, is_under
from replaytool.versions import sb3_uses_discounts

if not TYPE_CHECKING:
    require("stable_baselines3", "sb3")

import torch
from gymnasium import spaces
from stable_baselines3.common import buffers
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples


class ReplayBuffer(buffers.ReplayBuffer):
    """A replacement for Stable-Baselines3's replay buffer that keeps its steps in a folder.

    Pass the class to the model, which builds the buffer itself:

        model = DQN(
            "MlpPolicy",
            env,
            replay_buffer_class=ReplayBuffer,
            replay_buffer_kwargs={"path": "my_buffer", "resume": True},  # optional
        )

    It supports Dict spaces, several environments and `VecNormalize`, but not HER. With the same
    seed, it gives the same batches as the standard buffer. The model supplies the first six
    arguments, and the others go in `replay_buffer_kwargs`.

    Args:
        buffer_size: The most transitions to keep, over all environments.
        observation_space: The observation space of one environment.
        action_space: The action space of one environment.
        device: The PyTorch device on which to return batches.
        n_envs: The number of environments that step together.
        optimize_memory_usage: This is accepted, but has no effect.
        handle_timeout_termination: Whether a time limit counts as a truncation, which leaves
            `dones` at 0, rather than as a termination.
        path: The folder for the steps. By default it is a temporary one.
        n_steps: The number of steps in each sampled return. The model's own `n_steps` does not
            apply to a custom buffer.
        gamma: The model's discount, which is required if `n_steps` is more than 1.
        resume: What to do with steps that the folder already has, as for `replaytool.ReplayBuffer`.

    Attributes:
        buffer: The underlying `replaytool.ReplayBuffer`. Call its `checkpoint` to save the latest
            steps, which `model.save` does not do, or its `close` to let another model write.
        pos: The slot in which the standard buffer would put the next step.
        full: Whether the buffer has reached its capacity.

    Raises:
        ValueError: If `n_steps` is more than 1 and `gamma` is missing.
        ImportError: If `n_steps` is more than 1 and Stable-Baselines3 is older than 2.7.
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
        resume: bool | None = None,
    ) -> None:
        if integer("n_steps", n_steps, 1) > 1 and gamma is None:
            raise ArgumentError(
                f"With n_steps={n_steps}, the replay buffer needs the model's gamma to discount "
                "the rewards. Add the same value to replay_buffer_kwargs as 'gamma'."
            )
        if n_steps > 1 and not sb3_uses_discounts():
            raise MissingExtraError(
                f"n_steps={n_steps} needs Stable-Baselines3 2.7 or later, because earlier versions "
                "discount every transition as a single step",
                remedy="Upgrade it, or remove 'n_steps' from replay_buffer_kwargs",
            )
        steps_per_env = max(buffer_size // n_envs, 1)
        self.buffer = memory.ReplayBuffer(path, steps_per_env * n_envs, stack=None, resume=resume)
        # The direct parent's initialiser is skipped, because it allocates every step in memory.
        buffers.BaseBuffer.__init__(
            self, steps_per_env, observation_space, action_space, device, n_envs
        )
        self.optimize_memory_usage = optimize_memory_usage
        self.handle_timeout_termination = handle_timeout_termination
        self.n_steps = int(n_steps)
        self.gamma = 1.0 if gamma is None else fraction("gamma", gamma)
        # The trainer may write to `dones` to flag a reset. Nothing reads it, because a reset shows
        # in the observations anyway.
        self.dones: Any = {}
        # With these, `convert` can say what the stored actions and endings mean.
        metadata = memory.ring_of(self.buffer).metadata
        if isinstance(action_space, spaces.Box):
            metadata["action_low"] = action_space.low.tolist()
            metadata["action_high"] = action_space.high.tolist()
        if not handle_timeout_termination:
            metadata["handle_timeout_termination"] = False
        self._update_position()

    def _update_position(self) -> None:
        """Set `pos` and `full` to the values that the standard buffer would have."""
        ring = memory.ring_of(self.buffer)
        laps, self.pos = divmod((ring.stop - ring.origin) // self.n_envs, self.buffer_size)
        self.full = laps > 0 and len(self.buffer) == self.buffer.capacity

    def __getstate__(self) -> Any:
        return _without_arrays(vars(self))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(_with_arrays(state))

    def size(self) -> int:
        """Return the number of steps that the buffer holds for each environment."""
        return len(self.buffer) // self.n_envs

    def reset(self) -> None:
        """Remove every step from the buffer and its folder."""
        self.buffer.clear()
        self._update_position()

    def add(
        self,
        obs: Any,
        next_obs: Any,
        action: Array,
        reward: Array,
        done: Array,
        infos: list[dict[str, Any]],
    ) -> None:
        """Add one step from every environment. Each argument has one item for each of them.

        Args:
            obs: The observations before the step, as an array, or a dict of arrays for a Dict
                space.
            next_obs: The observations after the step, in the same form.
            action: The actions that were taken.
            reward: The rewards.
            done: Whether each episode ended, by termination or by a time limit.
            infos: The info dicts, in which "TimeLimit.truncated" marks a time limit.
        """
        count = self.n_envs
        action_dtype = self._maybe_cast_dtype(self.action_space.dtype)
        actions = np.asarray(action, action_dtype).reshape(count, self.action_dim)
        rewards = np.asarray(reward, np.float32).reshape(count)
        if self.handle_timeout_termination:
            truncated = np.array([info.get("TimeLimit.truncated", False) for info in infos], bool)
        else:
            truncated = np.zeros(count, bool)
        terminated = np.asarray(done, bool).reshape(count) & ~truncated
        values = self._in_space(obs), actions, rewards, self._in_space(next_obs)
        envs = np.arange(count, dtype=np.int64)
        ring = memory.ring_of(self.buffer)
        with ring.mutex:
            ring.add(Steps(*values, None, terminated, truncated, envs, is_batch=True))
            self._update_position()

    def _in_space(self, observations: Any) -> Any:
        """Return the environments' observations, in the shapes and dtypes of their space."""
        space: Any = self.observation_space
        shape: Any = self.obs_shape
        if not isinstance(shape, dict):
            return np.asarray(observations, space.dtype).reshape(self.n_envs, *shape)
        return {
            name: np.asarray(observations[key], space[key].dtype).reshape(self.n_envs, *shape[key])
            for key, name in _field_names(tuple(shape)).items()
        }

    def sample(self, batch_size: int, env: Any = None) -> Any:
        """Return random transitions, drawn with replacement using NumPy's global generator.

        Args:
            batch_size: The number of transitions to draw.
            env: A `VecNormalize` environment with which to normalise observations and rewards.

        Returns:
            Tensors on `device`, as `ReplayBufferSamples`, or as `DictReplayBufferSamples` for a
            Dict observation space. They include `discounts` if `n_steps` is more than 1.

        Raises:
            ValueError: If the buffer is empty.
        """
        ring = memory.ring_of(self.buffer)
        with ring.mutex:
            memory.refuse_if_empty(ring)
            return self._get_samples(np.random.randint(0, self.size(), size=batch_size), env)

    def _get_samples(self, batch_inds: Array, env: Any = None) -> Any:
        """Return a transition from each slot of the standard buffer, for a random environment."""
        ring = memory.ring_of(self.buffer)
        # Once the standard buffer is full, its oldest step is in slot `pos`.
        from_oldest = (batch_inds - self.pos) % self.buffer_size if self.full else batch_inds
        envs = np.random.randint(0, self.n_envs, size=len(batch_inds))
        rows = ring.first + from_oldest.astype(np.int64) * self.n_envs + envs
        batch, step_counts = transitions(
            ring,
            rows,
            self.n_steps,
            self.gamma,
            lambda rewards: self._normalize_reward(rewards, env),
        )
        columns = {"dones": batch["terminated"], "rewards": batch["reward"]}
        if self.n_steps > 1:
            columns["discounts"] = self.gamma ** step_counts.astype(np.float32)
        samples_class: Any = (
            DictReplayBufferSamples if isinstance(self.obs_shape, dict) else ReplayBufferSamples
        )
        return samples_class(
            observations=self._tensors(batch, "observation", env),
            actions=self._tensor(batch["action"]),
            next_observations=self._tensors(batch, "next_observation", env),
            **{
                key: self._tensor(values.astype(np.float32)[:, None])
                for key, values in columns.items()
            },
        )

    def _tensors(self, batch: Sample, group: str, env: Any) -> Any:
        """Return a batch's observations or next observations as tensors, normalised by `env`."""
        keys: Any = self.obs_shape
        if not isinstance(keys, dict):
            return self._tensor(self._normalize_obs(batch[group], env))
        arrays = {key: batch[f"{group}/{name}"] for key, name in _field_names(tuple(keys)).items()}
        normalised: Any = self._normalize_obs(arrays, env)
        return {key: self._tensor(rows) for key, rows in normalised.items()}

    def _tensor(self, rows: Any) -> torch.Tensor:
        return torch.from_numpy(rows).to(self.device)


@lru_cache(maxsize=8)
def _field_names(keys: tuple[Any, ...]) -> dict[Any, str]:
    """Return a name for each key of a Dict space: its own, unless some key cannot name a field."""
    names = list(map(str, keys))
    has_empty_part = any("" in name.split("/") for name in names)
    if has_empty_part or any(is_under(a, b) for a, b in itertools.permutations(names, 2)):
        names = [f"key_{number}" for number in range(len(keys))]
    return dict(zip(keys, names, strict=True))


class _PickledSpace(NamedTuple):
    """A Gymnasium space in a pickle, with no NumPy objects among its attributes."""

    kind: type[spaces.Space[Any]]
    attributes: dict[str, Any]


class _PickledArray(NamedTuple):
    """A NumPy array or scalar in a pickle, as plain Python values."""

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
    """Apply a function to the values of a dict. Anything else is returned unchanged."""
    if type(value) not in (dict, OrderedDict):
        return value
    return type(value)((key, function(member)) for key, member in value.items())
