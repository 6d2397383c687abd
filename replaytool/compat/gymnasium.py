"""Gymnasium wrappers that record straight to a store, so that no buffer ever grows."""

import math
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from replaytool import versions
from replaytool.compat.recorder import Recorder
from replaytool.errors import ArgumentError, MissingExtraError, require
from replaytool.fields import Sample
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


class _Layout:
    """The arrays in a space, with the keys that lead to each."""

    def __init__(self, space: spaces.Space[Any], name: str) -> None:
        self._leaves = list(self._walk(space, name, ()))

    def _walk(
        self, space: spaces.Space[Any], name: str, keys: tuple[Any, ...]
    ) -> Iterator[tuple[str, tuple[Any, ...], Any, tuple[int, ...]]]:
        if isinstance(space, spaces.Dict | spaces.Tuple):
            members = space.spaces
            for key, member in members.items() if isinstance(members, dict) else enumerate(members):
                yield from self._walk(member, f"{name}/{key}", (*keys, key))
        elif isinstance(space, _ARRAY_SPACES):
            yield name, keys, space.dtype, space.shape or ()
        else:
            raise ArgumentError(
                f"{name!r} is a {type(space).__name__} space, whose values have no fixed shape. "
                "Wrap the environment so that it gives arrays."
            )

    def rows(self, value: Any, count: int = 1) -> Sample:
        """Copies in the space's dtypes, with `count` rows: environments reuse their arrays."""
        block = {}
        for name, keys, dtype, shape in self._leaves:
            leaf = value
            for key in keys:
                leaf = leaf[key]
            given = np.asarray(leaf)
            stored = given.astype(str if dtype.kind == "U" else dtype)
            fits = given.size == count * math.prod(shape)
            changed = dtype.kind in "biu" and given.dtype != dtype and (stored != given).any()
            if changed or not fits:
                raise ArgumentError(
                    f"{name!r} has {given.dtype} values of shape {given.shape}, which do not fit "
                    f"its space of {dtype} {shape}. Correct the space, or the values."
                )
            block[name] = stored.reshape(count, *shape)
        return block


def _as_json(space: Any) -> dict[str, Any]:
    stated: dict[str, Any] = {"type": type(space).__name__}
    if isinstance(space, spaces.Dict):
        return stated | {"subspaces": {str(k): _as_json(each) for k, each in space.items()}}
    if isinstance(space, spaces.Tuple):
        return stated | {"subspaces": list(map(_as_json, space))}
    if isinstance(space, spaces.Box):
        stated |= {"shape": space.shape, "low": bounds(space.low), "high": bounds(space.high)}
    sizes = {key: getattr(space, key) for key in ("n", "nvec", "start") if hasattr(space, key)}
    if isinstance(space, spaces.MultiDiscrete):  # which has no start before Gymnasium 0.29
        sizes.setdefault("start", np.zeros_like(space.nvec))
    return stated | sizes | {"dtype": str(space.dtype)}


def _recorder(env: Any, path: str | os.PathLike[str], options: dict[str, Any]) -> Recorder:
    named = {"environment": env.spec.id} if env.spec else {}
    prefix = "single_" if isinstance(env, VectorEnv) else ""
    stated = {
        key: _as_json(getattr(env, prefix + key)) for key in ("observation_space", "action_space")
    }
    own = checked_description(options.pop("metadata", None), None).metadata
    return Recorder(path, named, metadata={**named, **stated, **own}, **options)


class RecordEpisodes(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Records every episode of an environment. Other keywords go to `create_store`.

    `close` commits the store. Put this inside an `Autoreset` wrapper, not around it.
    """

    def __init__(
        self, env: gymnasium.Env[Any, Any], path: str | os.PathLike[str], **options: Any
    ) -> None:
        super().__init__(env)
        inner: Any = env
        while isinstance(inner, gymnasium.Wrapper):
            if isinstance(inner, versions.gymnasium_autoreset_wrapper()):
                raise ArgumentError(
                    "Autoreset hides the resets. Use Autoreset(RecordEpisodes(env))."
                )
            inner = inner.env
        self._observations = _Layout(env.observation_space, "observation")
        self._actions = _Layout(env.action_space, "action")
        self._recorder = _recorder(env, path, options)

    @property
    def spec(self) -> Any:  # type: ignore[override]
        """That of the environment alone: one made from it must not write to the same store."""
        return self.env.spec

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        observation, info = self.env.reset(seed=seed, options=options)
        self._recorder.reset(0, self._observations.rows(observation), seed)
        return observation, info

    def step(self, action: Any) -> Any:
        taken = self._actions.rows(action)
        observation, reward, terminated, truncated, _ = result = self.env.step(action)
        seen = self._observations.rows(observation)
        self._recorder.step(0, taken, reward, seen, terminated, truncated)
        return result

    def commit(self) -> None:
        """Make the finished episodes durable now."""
        self._recorder.commit()

    def close(self) -> None:
        try:
            self._recorder.close()
        finally:
            self.env.close()


class RecordVectorEpisodes(VectorWrapper):
    """Records every episode of a vector environment, in any autoreset mode.

    It needs Gymnasium 1.1 or later, where an environment states how it resets.
    """

    def __init__(self, env: VectorEnv, path: str | os.PathLike[str], **options: Any) -> None:
        if not versions.gymnasium_states_autoreset_mode():
            raise MissingExtraError(
                f"RecordVectorEpisodes needs Gymnasium 1.1 or later, and {gymnasium.__version__} "
                "is installed",
                remedy="Upgrade it, or wrap each environment in RecordEpisodes with a store of its "
                "own, and merge the stores with `replaytool convert`",
            )
        super().__init__(env)
        modes = gymnasium.vector.AutoresetMode
        # Some classes share one metadata dict, which has the mode of whichever was built last.
        stated = env.metadata.get("autoreset_mode", modes.NEXT_STEP)
        mode = modes(getattr(env.unwrapped, "autoreset_mode", stated))
        self._resets_next_step = mode == modes.NEXT_STEP
        self._resets_same_step = mode == modes.SAME_STEP
        self._observations = _Layout(env.single_observation_space, "observation")
        self._actions = _Layout(env.single_action_space, "action")
        self._recorder = _recorder(env, path, options)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        mask = np.array((options or {}).get("reset_mask", [True] * self.num_envs))
        observations, info = self.env.reset(seed=seed, options=options)
        seen = self._observations.rows(observations, self.num_envs)
        for env in np.flatnonzero(mask).tolist():
            self._recorder.reset(env, _row(seen, env))
        return observations, info

    def step(self, actions: Any) -> Any:
        taken = self._actions.rows(actions, self.num_envs)
        observations, rewards, terminations, truncations, info = result = self.env.step(actions)
        seen = self._observations.rows(observations, self.num_envs)
        for env in range(self.num_envs):
            now, ending = _row(seen, env), (terminations[env], truncations[env])
            final = _final_observation(info, env) if any(ending) else None
            if self._resets_next_step and not self._recorder.is_running(env):
                self._recorder.reset(env, now)  # this step was a reset, and its action was ignored
            elif final is not None:  # it has reset in this same step, whatever mode it states
                last = self._observations.rows(final)
                self._recorder.step(env, _row(taken, env), rewards[env], last, *ending)
                self._recorder.reset(env, now)
            elif self._resets_same_step and any(ending):
                raise ArgumentError(
                    "The environment resets in the same step, and its info has no 'final_obs'. "
                    "Put the recorder inside the wrapper that removes it."
                )
            else:
                self._recorder.step(env, _row(taken, env), rewards[env], now, *ending)
        return result

    def commit(self) -> None:
        """Make the finished episodes durable now."""
        self._recorder.commit()

    def close(self, **keywords: Any) -> None:
        try:
            if "_recorder" in vars(self):  # Gymnasium closes even a wrapper that failed to build
                self._recorder.close()
        finally:
            self.env.close(**keywords)


def _final_observation(info: Any, env: int) -> Any:
    """`DictInfoToList` makes a list of each environment's info out of a dict of columns."""
    if isinstance(info, list):
        return info[env].get("final_obs")
    return info["final_obs"][env] if "final_obs" in info else None


def _row(block: Sample, env: int) -> Sample:
    return {name: rows[env : env + 1] for name, rows in block.items()}
