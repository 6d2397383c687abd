"""What the recorders share: following several environments, each with one open episode."""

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
    observation: Sample
    metadata: Mapping[str, Any]
    episode: OpenEpisode | None = None


class Recorder:
    """Observations and actions are blocks of one row, which the recorder may keep."""

    def __init__(
        self, path: str | os.PathLike[str], metadata: Mapping[str, Any], /, **options: Any
    ) -> None:
        self._recording = Recording(path, **options)
        self._metadata = metadata
        self._runs: dict[Hashable, _Run] = {}
        weakref.finalize(self, close_or_warn, self._recording.close, self._recording.path.parent)

    def is_running(self, env: Hashable) -> bool:
        return env in self._runs

    def observation(self, env: Hashable) -> Sample | None:
        run = self._runs.get(env)
        return run.observation if run else None

    def reset(self, env: Hashable, observation: Sample, seed: int | None = None) -> None:
        """Start an episode. One that is still open is kept, as unfinished."""
        with self._recording.exclusive():
            self._end(env)
            seeded = {} if seed is None else {"seed": seed}
            self._runs[env] = _Run(observation, {**self._metadata, **seeded})

    def step(
        self,
        env: Hashable,
        action: Sample,
        reward: Any,
        observation: Sample,
        terminated: Any,
        truncated: Any,
    ) -> None:
        """Steps between an episode's end and the next reset belong to none, and are ignored."""
        with self._recording.exclusive():
            # If this fails, the episode lacks a step, and must not be carried on as if it did not.
            run = self._runs.pop(env, None)
            if run is None:
                return
            earned = np.asarray(reward, np.float64)
            earned = earned.reshape(1) if earned.size == 1 else earned[None]
            block = {**run.observation, **action, "reward": earned}
            run.episode, run.observation = self._recording.add(run.episode, block), observation
            self._runs[env] = run
            if terminated or truncated:
                self._end(env, bool(terminated), bool(truncated))
            self._recording.commit_if_due()

    def commit(self) -> None:
        with self._recording.exclusive():
            self._recording.commit()

    def close(self) -> None:
        if self._recording.is_forked:
            return
        with self._recording.exclusive():
            try:
                for env in [] if self._recording.closed else list(self._runs):
                    self._end(env)
            finally:
                self._recording.close()

    def _end(self, env: Hashable, terminated: bool = False, truncated: bool = False) -> None:
        run = self._runs.pop(env, None)
        if run and run.episode:
            self._recording.end(
                run.episode, terminated, truncated, run.observation, None, run.metadata
            )
