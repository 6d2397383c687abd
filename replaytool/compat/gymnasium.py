"""Gymnasium wrappers that record episodes to a store as they are played.

Use `RecordEpisodes` for a single environment, and `RecordVectorEpisodes` for a vector environment.
Steps are streamed to disk, so memory use does not grow with the length of the run. This module
needs the `gymnasium` extra.
"""

import math
import os
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from replaytool import versions
from replaytool.compat.recorder import Recorder
from replaytool.errors import ArgumentError, MissingExtraError, require
from replaytool.fields import Array, Sample
from replaytool.layout.descriptions import bounds
from replaytool.store.user_metadata import checked_description

if not TYPE_CHECKING:
    require("gymnasium", "gymnasium")

import gymnasium
from gymnasium import spaces
from gymnasium.vector import VectorEnv

if TYPE_CHECKING:
    from gymnasium.vector import VectorWrapper
else:
    VectorWrapper = versions.gymnasium_vector_wrapper()

_ARRAY_SPACES = spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary, spaces.Text
# Gymnasium used the second key before 1.0, and ManiSkill still does.
_FINAL_KEYS = "final_obs", "final_observation"


class _Layout:
    """Flattens the values of a space into one array for each field, under the prefix `name`."""

    def __init__(self, space: spaces.Space[Any], name: str) -> None:
        self._leaves = list(self._walk(space, name, ()))

    def _walk(
        self, space: spaces.Space[Any], name: str, keys: tuple[Any, ...]
    ) -> Iterator[tuple[str, tuple[Any, ...], Any, tuple[int, ...]]]:
        """Yield the field name, the path of keys, the dtype and the shape of each array."""
        if isinstance(space, spaces.Dict | spaces.Tuple):
            members = space.spaces
            keyed_members = members.items() if isinstance(members, dict) else enumerate(members)
            for key, member in keyed_members:
                yield from self._walk(member, f"{name}/{key}", (*keys, key))
        elif isinstance(space, _ARRAY_SPACES):
            yield name, keys, space.dtype, space.shape or ()
        else:
            raise ArgumentError(
                f"{name!r} is a {type(space).__name__} space, which cannot be recorded. Wrap the "
                "environment so that it uses Box, Discrete, MultiDiscrete, MultiBinary or Text "
                "spaces, which may be nested in Dict or Tuple spaces."
            )

    def rows(self, value: Any, count: int = 1) -> Sample:
        """Return a value as arrays of `count` rows, in the space's dtypes.

        The arrays are copies, because environments reuse theirs.
        """
        block = {}
        for name, keys, dtype, shape in self._leaves:
            leaf = value
            for key in keys:
                leaf = leaf[key]
            given = _as_array(leaf)
            stored = given.astype(str if dtype.kind == "U" else dtype)
            if given.size != count * math.prod(shape):
                expected = shape if count == 1 else (count, *shape)
                raise ArgumentError(
                    f"{name!r} has the shape {given.shape}, but its space needs {expected}. "
                    "Correct either the values or the environment's space."
                )
            if dtype.kind in "biu" and given.dtype != dtype and (stored != given).any():
                raise ArgumentError(
                    f"{name!r} has {given.dtype} values that would change if they were stored as "
                    f"{dtype}, which is its space's dtype. Correct either the values or the "
                    "environment's space."
                )
            block[name] = stored.reshape(count, *shape)
        return block


def _as_array(value: Any) -> Array:
    """Return a value as an array. Simulators that run on a GPU give PyTorch tensors."""
    return np.asarray(value.detach().cpu().numpy() if hasattr(value, "detach") else value)


def _as_json(space: Any) -> dict[str, Any]:
    """Return a description of a space, for the store's metadata."""
    description: dict[str, Any] = {"type": type(space).__name__}
    if isinstance(space, spaces.Dict):
        subspaces = {str(key): _as_json(member) for key, member in space.items()}
        return description | {"subspaces": subspaces}
    if isinstance(space, spaces.Tuple):
        return description | {"subspaces": list(map(_as_json, space))}
    if isinstance(space, spaces.Box):
        description |= {"shape": space.shape, "low": bounds(space.low), "high": bounds(space.high)}
    sizes = {key: getattr(space, key) for key in ("n", "nvec", "start") if hasattr(space, key)}
    if isinstance(space, spaces.MultiDiscrete):  # which has no start before Gymnasium 0.29
        sizes.setdefault("start", np.zeros_like(space.nvec))
    return description | sizes | {"dtype": str(space.dtype)}


def _recorder(env: Any, path: str | os.PathLike[str], options: dict[str, Any]) -> Recorder:
    """Return a recorder whose store has the environment's id and spaces in its metadata."""
    episode_metadata = {"environment": env.spec.id} if env.spec else {}
    prefix = "single_" if isinstance(env, VectorEnv) else ""
    space_metadata = {
        key: _as_json(getattr(env, prefix + key)) for key in ("observation_space", "action_space")
    }
    user_metadata = checked_description(options.pop("metadata", None), None).metadata
    store_metadata = {**episode_metadata, **space_metadata, **user_metadata}
    return Recorder(path, episode_metadata, metadata=store_metadata, **options)


class RecordEpisodes(gymnasium.Wrapper[Any, Any, Any, Any]):
    """A wrapper that records every episode of an environment to a store.

    Observations and actions are stored in their space's dtype, and rewards as float64. Infos are
    not stored. Dict and Tuple spaces give nested fields, such as `observation/pos` and `action/0`.
    The spaces and the environment's id go into the store's metadata.

    Use the wrapper in a `with` block, or call `close`, to save the last episodes. If you use
    Gymnasium's `Autoreset` wrapper, put it outside this one: `Autoreset(RecordEpisodes(env,
    path))`.

    Args:
        env: The environment to record. Its spaces must be Box, Discrete, MultiDiscrete, MultiBinary
            or Text, or Dict and Tuple spaces of those.
        path: The store to write.
        **options: The keyword arguments of `create_store`, such as `append`, `overwrite` and
            `codec`.

    Raises:
        ValueError: If a space cannot be recorded, or `env` is wrapped in `Autoreset`.
        FileExistsError: If `path` exists, and neither `append` nor `overwrite` is set.
    """

    def __init__(
        self, env: gymnasium.Env[Any, Any], path: str | os.PathLike[str], **options: Any
    ) -> None:
        super().__init__(env)
        inner: Any = env
        while isinstance(inner, gymnasium.Wrapper):
            if isinstance(inner, versions.gymnasium_autoreset_wrapper()):
                wrapper = type(inner).__name__
                raise ArgumentError(
                    f"The environment is wrapped in {wrapper}, which would hide its resets from "
                    "the recorder. Put that wrapper on the outside instead: "
                    f"{wrapper}(RecordEpisodes(env, path))."
                )
            inner = inner.env
        self._observations = _Layout(env.observation_space, "observation")
        self._actions = _Layout(env.action_space, "action")
        self._recorder = _recorder(env, path, options)

    @property
    def spec(self) -> Any:  # type: ignore[override]
        """The spec of the wrapped environment, without this wrapper.

        An environment that is made from it does not record, so it cannot write to the same store.
        """
        return self.env.spec

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        """Reset the environment and start an episode. An open one is stored as unfinished.

        Args:
            seed: The environment's seed, which is also kept in the episode's metadata.
            options: The environment's reset options.

        Returns:
            The environment's `(observation, info)`, unchanged.

        Raises:
            ValueError: If the observation does not match its space's shape or dtype.
        """
        observation, info = self.env.reset(seed=seed, options=options)
        self._recorder.reset(0, self._observations.rows(observation), seed)
        return observation, info

    def step(self, action: Any) -> Any:
        """Step the environment, and record the step if an episode is open.

        Args:
            action: The action to take.

        Returns:
            The environment's `(observation, reward, terminated, truncated, info)`, unchanged.

        Raises:
            ValueError: If the action or observation does not match its space's shape or dtype.
        """
        action_row = self._actions.rows(action)
        result = self.env.step(action)
        observation, reward, terminated, truncated, _ = result
        observation_row = self._observations.rows(observation)
        self._recorder.step(0, action_row, reward, observation_row, terminated, truncated)
        return result

    def commit(self) -> None:
        """Save the finished episodes to the store now, so that they survive a crash.

        This also happens automatically every few seconds, and on `close`.
        """
        self._recorder.commit()

    def close(self) -> None:
        """Store any open episode as unfinished, commit the store, and close the environment."""
        try:
            self._recorder.close()
        finally:
            self.env.close()


class RecordVectorEpisodes(VectorWrapper):
    """A wrapper that records every episode of a vector environment to one store.

    It stores the same fields as `RecordEpisodes`, and works in every autoreset mode. In next-step
    mode, the step that only resets a sub-environment is not recorded. In same-step mode, Gymnasium
    does not copy the final observation, so `reset` must not overwrite the array that `step`
    returned. Call `close` to save the last episodes.

    Args:
        env: The vector environment to record.
        path: The store to write.
        **options: The keyword arguments of `create_store`, such as `append`, `overwrite` and
            `codec`.

    Raises:
        ImportError: If Gymnasium is older than 1.1, where autoreset modes were introduced.
        ValueError: If a space cannot be recorded.
        FileExistsError: If `path` exists, and neither `append` nor `overwrite` is set.
    """

    def __init__(self, env: VectorEnv, path: str | os.PathLike[str], **options: Any) -> None:
        if not versions.gymnasium_states_autoreset_mode():
            raise MissingExtraError(
                f"RecordVectorEpisodes needs Gymnasium 1.1 or later, but {gymnasium.__version__} "
                "is installed",
                remedy="Upgrade it, or wrap each environment in RecordEpisodes with a store of its "
                "own, and merge the stores with `replaytool convert`",
            )
        super().__init__(env)
        modes = gymnasium.vector.AutoresetMode
        # Some classes share one metadata dict, which has the mode of whichever was built last.
        # So the environment's own attribute is preferred, where it has one.
        metadata_mode = env.metadata.get("autoreset_mode", modes.NEXT_STEP)
        mode = modes(getattr(env.unwrapped, "autoreset_mode", metadata_mode))
        self._resets_next_step = mode == modes.NEXT_STEP
        self._resets_same_step = mode == modes.SAME_STEP
        self._observations = _Layout(env.single_observation_space, "observation")
        self._actions = _Layout(env.single_action_space, "action")
        self._recorder = _recorder(env, path, options)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        """Reset the sub-environments and start their episodes. Open ones are stored as unfinished.

        Args:
            seed: The seed or seeds to pass to the environment.
            options: The environment's reset options. With a "reset_mask", or ManiSkill's
                "env_idx", only the sub-environments that it selects start a new episode.

        Returns:
            The environment's `(observations, info)`, unchanged.

        Raises:
            ValueError: If the observations do not match their space's shape or dtype.
        """
        chosen = np.arange(self.num_envs, dtype=np.int64)
        if options and "reset_mask" in options:
            chosen = np.flatnonzero(_as_array(options["reset_mask"]))
        elif options and "env_idx" in options:
            chosen = chosen[_as_array(options["env_idx"])].ravel()
        observations, info = self.env.reset(seed=seed, options=options)
        observation_rows = self._observations.rows(observations, self.num_envs)
        for env in chosen.tolist():
            self._recorder.reset(env, _row(observation_rows, env))
        return observations, info

    def step(self, actions: Any) -> Any:
        """Step every sub-environment, and record the steps.

        Args:
            actions: An action for each sub-environment.

        Returns:
            The environment's `(observations, rewards, terminations, truncations, info)`, unchanged.

        Raises:
            ValueError: If the actions or observations do not match their space's shape or dtype, or
                if an episode ends in same-step mode and `info` has neither "final_obs" nor
                "final_observation".
        """
        action_rows = self._actions.rows(actions, self.num_envs)
        result = self.env.step(actions)
        observations, *outcomes, info = result
        rewards, terminations, truncations = map(_as_array, outcomes)
        observation_rows = self._observations.rows(observations, self.num_envs)
        recorder = self._recorder
        for env in range(self.num_envs):
            observation = _row(observation_rows, env)
            terminated, truncated = terminations[env], truncations[env]
            has_ended = terminated or truncated
            final = self._final_observation(info, env) if has_ended else None
            if self._resets_next_step and not recorder.is_running(env):
                # This step was only a reset, and its action was ignored.
                recorder.reset(env, observation)
                continue
            action = _row(action_rows, env)
            if final is not None:
                # The environment has reset in this same step, whatever mode it states.
                recorder.step(env, action, rewards[env], final, terminated, truncated)
                recorder.reset(env, observation)
            elif self._resets_same_step and has_ended:
                raise ArgumentError(
                    f"Sub-environment {env} reset in the step that ended its episode, but the info "
                    "has no 'final_obs' or 'final_observation', so the episode's final "
                    "observation is unknown. If a wrapper removes that key, put "
                    "RecordVectorEpisodes inside that wrapper."
                )
            else:
                recorder.step(env, action, rewards[env], observation, terminated, truncated)
        return result

    def _final_observation(self, info: Any, env: int) -> Sample | None:
        """Return a sub-environment's final observation from a step's info, if it has one."""
        is_split = isinstance(info, list)  # the DictInfoToList wrapper gives one dict for each
        entries = info[env] if is_split else info
        final = next((entries[key] for key in _FINAL_KEYS if key in entries), None)
        if final is not None and not is_split:
            final = _member(final, env)
        return None if final is None else self._observations.rows(final)

    def commit(self) -> None:
        """Save the finished episodes to the store now, so that they survive a crash.

        This also happens automatically every few seconds, and on `close`.
        """
        self._recorder.commit()

    def close(self, **keywords: Any) -> None:
        """Store the open episodes as unfinished, commit the store, and close the environment.

        Args:
            **keywords: The arguments to pass to the environment's `close`.
        """
        try:
            if "_recorder" in vars(self):  # Gymnasium closes even a wrapper that failed to build
                self._recorder.close()
        finally:
            self.env.close(**keywords)


def _member(batch: Any, env: int) -> Any:
    """Return one sub-environment's value, from an array of values or from nested arrays."""
    if isinstance(batch, Mapping):
        return {key: _member(part, env) for key, part in batch.items()}
    if isinstance(batch, tuple):
        return tuple(_member(part, env) for part in batch)
    return batch[env]


def _row(block: Sample, env: int) -> Sample:
    """Return one sub-environment's values, as arrays of one row."""
    return {name: rows[env : env + 1] for name, rows in block.items()}
