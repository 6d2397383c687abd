"""A store's fields as MineRL's loader spells them, which depends on the data version."""

from typing import Any

import numpy as np

from replaytool.fields import Array, Field, Sample, is_under, nest
from replaytool.reader.store import Store

_MAINHAND = "observation/equipped_items/mainhand"


def keys_of(name: str, version: int) -> tuple[str, ...]:
    """The keys that lead to a field, below `observation` or `action`."""
    if name == "observation/compass/angle" and version < 4:
        return ("compassAngle",)
    keys = tuple(name.split("/")[1:])
    return (".".join(keys),) if version == 3 and is_under(name, _MAINHAND) else keys


class Spelling:
    """Turns batches into `(obs, action, reward, next_obs, done)`."""

    def __init__(self, store: Store, version: int) -> None:
        self.version = version
        keyed = [(keys_of(name, version), field) for name, field in store.fields.items()]
        keyed.sort(key=lambda pair: pair[0])
        self.groups = {
            group: [(keys, field) for keys, field in keyed if is_under(field.name, group)]
            for group in ("observation", "action")
        }
        self.fields = ["observation", "action", "reward", "next_observation", "is_last"]
        self._enums = {f.name: self._enum(f) for f in store.fields.values() if f.categories}

    def _enum(self, field: Field) -> Array:
        """What each code is given as: its word or, in version 1, itself."""
        if self.version > 1:
            return np.array(field.categories)
        dtype = np.int32 if is_under(field.name, _MAINHAND) else np.int64
        return np.arange(len(field.categories or ()), dtype=dtype)

    def leaves(
        self, batch: Sample, group: str, prefix: str = ""
    ) -> list[tuple[tuple[str, ...], Array]]:
        leaves = []
        for keys, field in self.groups[group]:
            values = batch[prefix + field.name]
            spelled = self._enums[field.name].take(values) if field.categories else values
            leaves.append((keys, spelled))
        return leaves

    def transition(self, batch: Sample) -> tuple[Any, ...]:
        observation = nest(self.leaves(batch, "observation"))
        action = nest(self.leaves(batch, "action"))
        successor = nest(self.leaves(batch, "observation", "next_"))
        return observation, action, batch["reward"], successor, batch["is_last"]

    def metadata(self, stored: dict[str, Any]) -> dict[str, Any]:
        metadata = {k: v for k, v in stored.items() if k not in ("environment", "data_version")}
        if self.version == 3 and "success" in metadata:
            metadata["success"] = str(metadata["success"])
        return metadata
