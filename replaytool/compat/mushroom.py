"""For MushroomRL: a callback that records straight to a store, and replay memories on disk."""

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
    """The memories subclass MushroomRL's own, which the recorder has no need of."""
    if name not in ("ReplayMemory", "PrioritizedReplayMemory"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        late_import("mushroom_rl")
    except ImportError as error:
        raise MissingExtraError(f"{name} needs MushroomRL ({error}). Install it.") from error
    return getattr(late_import("replaytool.compat.mushroom_memories"), name)


class RecordDataset:
    """Pass it to `Core` as `callback_step`. Other keywords go to `create_store`.

    Use it in a `with` block, or call `close`. Threads that each run a `Core` may share it.
    """

    def __init__(self, path: str | os.PathLike[str], **options: Any) -> None:
        self._recorder = Recorder(path, {}, **options)

    def __call__(self, samples: Any) -> None:
        """MushroomRL 1.x passes a list of samples, and 2.x a single one."""
        if isinstance(samples, tuple):
            samples = [samples]
        env = threading.current_thread()
        for state, action, reward, following, absorbing, last, *_ in samples:
            seen, expected = _row(state, "observation"), self._recorder.observation(env)
            # A run that is limited by steps stops without a flag, and the next one resets.
            if expected is None or not _equal(seen, expected):
                self._recorder.reset(env, seen)
            taken, successor = _row(action, "action"), _row(following, "observation")
            self._recorder.step(env, taken, reward, successor, absorbing, last)

    def commit(self) -> None:
        """Make the finished episodes durable now."""
        self._recorder.commit()

    def close(self) -> None:
        self._recorder.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _equal(first: Sample, second: Sample) -> bool:
    return all(np.array_equal(first[name], second[name], equal_nan=True) for name in first)


def _row(value: Any, name: str) -> Sample:
    return {key: to_array(leaf)[None].copy() for key, leaf in flatten(value, name).items()}
