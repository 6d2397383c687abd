"""Adapters that connect replaytool to other reinforcement-learning libraries.

- `torch` has a dataset that loads batches in the workers of a PyTorch DataLoader.
- `gymnasium` has wrappers that record an environment's episodes to a store.
- `sb3` has a replay buffer for Stable-Baselines3 that keeps its steps on disk.
- `rllib` has a replay buffer for RLlib's DQN that keeps its steps on disk.
- `mushroom` has a recording callback and two on-disk replay memories for MushroomRL.
- `lerobot` lets LeRobot's trainer read a store.
- `minerl` replaces the `minerl.data` API, and reads from a store.

Each module is imported on first use, so only the libraries that you use have to be installed.
"""

# Trainers pickle objects from this package, so its modules, classes and instance attributes must
# keep their names, even the private ones.

from importlib.util import find_spec
from typing import Any

from replaytool.lazy import late_import


def __getattr__(name: str) -> Any:
    """Import a submodule on first use, because each needs a different library."""
    if name.startswith("_") or not find_spec(f"{__name__}.{name}"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return late_import(f"{__name__}.{name}")
