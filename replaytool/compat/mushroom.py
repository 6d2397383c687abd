"""Adapters for MushroomRL: a callback that records to a store, and replay memories on disk.

`RecordDataset` replaces MushroomRL's `CollectDataset`. `ReplayMemory` and `PrioritizedReplayMemory`
replace its classes of those names. Import all three from here. The memories are defined in
`mushroom_memories`, and are loaded on first use, because only they need MushroomRL itself.
"""

import os
import threading
from typing import Any

import numpy as np

from replaytool.compat.recorder import Recorder
from replaytool.errors import MissingExtraError
from replaytool.fields import Sample, flatten
from replaytool.lazy import late_import
from replaytool.versions import Self, to_array


def __getattr__(name: str) -> Any:
    """Import a replay memory class on first use, because it subclasses MushroomRL's own."""
    if name not in ("ReplayMemory", "PrioritizedReplayMemory"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        late_import("mushroom_rl")
    except ImportError as error:
        raise MissingExtraError(
            f"{name} needs MushroomRL, which cannot be imported ({error})",
            remedy="Install it and its dependencies with: pip install mushroom-rl",
        ) from error
    return getattr(late_import("replaytool.compat.mushroom_memories"), name)


class RecordDataset:
    """A MushroomRL callback that records every step to a store, instead of keeping it in memory.

    Pass it to `Core` as `callback_step`. Use it in a `with` block, or call `close`, to save the
    last episodes. Threads that each run a `Core` may share one.

    A run that is limited by steps stops without a flag. So an episode also ends, as unfinished,
    where a state is not the previous step's next state.

    Args:
        path: The store to write.
        **options: The keyword arguments of `create_store`, such as `append`, `overwrite` and
            `codec`.

    Raises:
        FileExistsError: If `path` exists, and neither `append` nor `overwrite` is set.
    """

    def __init__(self, path: str | os.PathLike[str], **options: Any) -> None:
        self._recorder = Recorder(path, {}, **options)

    def __call__(self, samples: Any) -> None:
        """Record steps, as part of the calling thread's episode.

        Args:
            samples: A tuple of `(state, action, reward, next_state, absorbing, last)`, as
                MushroomRL 2.x passes, or a list of them, as 1.x does.
        """
        if isinstance(samples, tuple):
            samples = [samples]
        env = threading.current_thread()
        for state, action, reward, next_state, absorbing, last, *_ in samples:
            observation = _row(state, "observation")
            expected = self._recorder.observation(env)
            # A run that is limited by steps stops without a flag, and the next one resets.
            if expected is None or not _equal(observation, expected):
                self._recorder.reset(env, observation)
            action_row = _row(action, "action")
            next_observation = _row(next_state, "observation")
            self._recorder.step(env, action_row, reward, next_observation, absorbing, last)

    def commit(self) -> None:
        """Save the finished episodes to the store now, so that they survive a crash.

        This also happens automatically every few seconds, and on `close`.
        """
        self._recorder.commit()

    def close(self) -> None:
        """Store the open episodes as unfinished, commit, and release the store."""
        self._recorder.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _equal(first: Sample, second: Sample) -> bool:
    return all(np.array_equal(first[name], second[name], equal_nan=True) for name in first)


def _row(value: Any, name: str) -> Sample:
    """Return a copy of a value, which may be nested, as arrays of one row under `name`."""
    return {key: to_array(leaf)[None].copy() for key, leaf in flatten(value, name).items()}
