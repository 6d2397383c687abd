"""What the recorders share: following several environments, each with one open episode."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from replaytool.fields import Sample
from replaytool.store.spool import Draft
from replaytool.store.writer import create_store


@dataclass
class _Run:
    observation: Sample
    metadata: Mapping[str, Any]
    draft: Draft | None = None


class Recorder:
    """Observations and actions are blocks of one row, which the recorder may keep."""

    def __init__(
        self, path: str | os.PathLike[str], metadata: Mapping[str, Any], **options: Any
    ) -> None:
        self._writer = create_store(path, **options)
        self._recording = self._writer._recording
        self._metadata = metadata
        self._runs: dict[int, _Run] = {}

    def is_running(self, env: int) -> bool:
        return env in self._runs

    def observation(self, env: int) -> Sample | None:
        return self._runs[env].observation if env in self._runs else None

    def reset(self, env: int, observation: Sample, seed: int | None = None) -> None:
        """Start an episode. One that is still open is kept, as unfinished."""
        self._end(env)
        seeded = {} if seed is None else {"seed": seed}
        self._runs[env] = _Run(observation, {**self._metadata, **seeded})

    def step(
        self,
        env: int,
        action: Sample,
        reward: Any,
        observation: Sample,
        terminated: Any,
        truncated: Any,
    ) -> None:
        """Steps between an episode's end and the next reset belong to none, and are ignored."""
        # If this fails, the episode lacks a step, and must not be carried on as if it did not.
        run = self._runs.pop(env, None)
        if run is None:
            return
        earned = np.asarray(reward, np.float64)
        block = {
            **run.observation,
            **action,
            "reward": earned.reshape(1) if earned.size == 1 else earned[None],
        }
        run.draft, run.observation = self._recording.add(run.draft, block), observation
        self._runs[env] = run
        if terminated or truncated:
            self._end(env, bool(terminated), bool(truncated))
        self._recording.commit_if_due()

    def commit(self) -> None:
        self._writer.commit()

    def close(self) -> None:
        try:
            if self._recording.is_usable:
                for env in list(self._runs):
                    self._end(env)
        finally:
            self._recording.close()

    def _end(self, env: int, terminated: bool = False, truncated: bool = False) -> None:
        run = self._runs.pop(env, None)
        if run and run.draft:
            self._recording.end(
                run.draft, terminated, truncated, run.observation, None, run.metadata
            )
