"""Turns the resets and steps of running environments into episodes in a store.

The Gymnasium wrappers and the MushroomRL callback each pass what they observe to a `Recorder`. An
environment returns an observation before the action for it is chosen, so the recorder keeps each
one until the next step. The observation that is left when an episode ends is its final observation.
"""

import os
import weakref
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from replaytool.errors import close_or_warn
from replaytool.fields import Sample
from replaytool.store.recording import Recording
from replaytool.store.spool import OpenEpisode


@dataclass
class _Run:
    """An environment's episode in progress. `episode` is None until it has taken a step."""

    observation: Sample
    metadata: Mapping[str, Any]
    episode: OpenEpisode | None = None


class Recorder:
    """Records any number of environments to one store, with one open episode for each.

    An environment is identified by any hashable key, such as its index. Observations and actions
    are dicts from field names to arrays of one row. The recorder may keep those arrays, so do not
    change them afterwards. Threads may share a recorder, and it is closed if it is garbage
    collected.

    Args:
        path: The store to write.
        metadata: The metadata to give to every episode.
        **options: The keyword arguments of `create_store`.
    """

    def __init__(
        self, path: str | os.PathLike[str], metadata: Mapping[str, Any], /, **options: Any
    ) -> None:
        self._recording = Recording(path, **options)
        self._metadata = metadata
        self._runs: dict[Hashable, _Run] = {}
        weakref.finalize(self, close_or_warn, self._recording.close, self._recording.path.parent)

    def is_running(self, env: Hashable) -> bool:
        """Return whether an environment has been reset, and its episode has not ended since."""
        return env in self._runs

    def observation(self, env: Hashable) -> Sample | None:
        """Return an environment's latest observation, or None if it has no open episode."""
        run = self._runs.get(env)
        return run.observation if run else None

    def reset(self, env: Hashable, observation: Sample, seed: int | None = None) -> None:
        """Start an episode. If the environment has one open, that is stored as unfinished.

        Args:
            env: The environment's key.
            observation: The episode's first observation.
            seed: The seed of the reset, if any, to keep in the episode's metadata.
        """
        with self._recording.exclusive():
            self._end(env)
            metadata = dict(self._metadata)
            if seed is not None:
                metadata["seed"] = seed
            self._runs[env] = _Run(observation, metadata)

    def step(
        self,
        env: Hashable,
        action: Sample,
        reward: Any,
        observation: Sample,
        terminated: Any,
        truncated: Any,
    ) -> None:
        """Record a step, and commit the finished episodes if a commit is due.

        A step between an episode's end and the next reset belongs to no episode, and is ignored.

        Args:
            env: The environment's key.
            action: The action that was taken.
            reward: The reward, as a number or an array. It is stored as float64.
            observation: The observation that followed the action.
            terminated: Whether the episode reached a terminal state.
            truncated: Whether the episode was cut short, such as by a time limit.
        """
        with self._recording.exclusive():
            # The run is put back only once the step is added. If that fails, the episode has a gap,
            # and must not be continued.
            run = self._runs.pop(env, None)
            if run is None:
                return
            rewards = np.asarray(reward, np.float64)
            rewards = rewards.reshape(1) if rewards.size == 1 else rewards[None]
            block = {**run.observation, **action, "reward": rewards}
            run.episode = self._recording.add(run.episode, block)
            run.observation = observation
            self._runs[env] = run
            if terminated or truncated:
                self._end(env, bool(terminated), bool(truncated))
            self._recording.commit_if_due()

    def commit(self) -> None:
        """Save the finished episodes to the store now, so that they survive a crash."""
        with self._recording.exclusive():
            self._recording.commit()

    def close(self) -> None:
        """Store the open episodes as unfinished, commit, and release the store.

        This does nothing in a forked child process, or if the recorder is already closed.
        """
        if self._recording.is_forked:
            return
        with self._recording.exclusive():
            try:
                if not self._recording.closed:
                    for env in list(self._runs):
                        self._end(env)
            finally:
                self._recording.close()

    def _end(self, env: Hashable, terminated: bool = False, truncated: bool = False) -> None:
        """End an environment's open episode. One that has no steps is not stored."""
        run = self._runs.pop(env, None)
        if run and run.episode:
            self._recording.end(
                run.episode, terminated, truncated, run.observation, None, run.metadata
            )
