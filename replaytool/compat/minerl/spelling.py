"""Gives a store's fields back the keys and values that MineRL's own loader uses.

A store has the same field names for every version of MineRL's data, but scripts expect those of
their version. For example, `observation/compass/angle` is `obs["compassAngle"]` in versions 1 and
3, and `obs["compass"]["angle"]` in version 4. An enum, such as the item to craft, is an integer in
version 1 and a word in later versions. `DataPipeline` passes all that it yields through `Spelling`.
"""

from typing import Any

import numpy as np

from replaytool.fields import Array, Field, Sample, is_under, nest
from replaytool.reader.store import Store

_MAINHAND = "observation/equipped_items/mainhand"


def keys_of(name: str, version: int) -> tuple[str, ...]:
    """Return the keys that lead to a field in MineRL's observation or action dict.

    Args:
        name: The field's name in the store.
        version: The version of MineRL's data: 1, 3 or 4.
    """
    if name == "observation/compass/angle" and version < 4:
        return ("compassAngle",)
    keys = tuple(name.split("/")[1:])
    return (".".join(keys),) if version == 3 and is_under(name, _MAINHAND) else keys


class Spelling:
    """Converts a store's batches and metadata to the form that MineRL's loader gives.

    Args:
        store: The store that the batches come from.
        version: The version of MineRL's data that the store was converted from: 1, 3 or 4.

    Attributes:
        version: That version.
        groups: For "observation" and "action", a list of their fields as `(keys, field)` pairs,
            sorted by MineRL's keys.
        fields: The fields that a batch must have for `transition`.
    """

    def __init__(self, store: Store, version: int) -> None:
        self.version = version
        keyed = [(keys_of(name, version), field) for name, field in store.fields.items()]
        keyed.sort(key=lambda pair: pair[0])
        self.groups = {
            group: [(keys, field) for keys, field in keyed if is_under(field.name, group)]
            for group in ("observation", "action")
        }
        self.fields = ["observation", "action", "reward", "next_observation", "is_last"]
        self._enums = {
            field.name: self._enum(field) for field in store.fields.values() if field.categories
        }

    def _enum(self, field: Field) -> Array:
        """Return MineRL's value for each of an enum's codes: its word, or in version 1 the code."""
        if self.version > 1:
            return np.array(field.categories)
        dtype = np.int32 if is_under(field.name, _MAINHAND) else np.int64
        return np.arange(len(field.categories or ()), dtype=dtype)

    def leaves(
        self, batch: Sample, group: str, prefix: str = ""
    ) -> list[tuple[tuple[str, ...], Array]]:
        """Return the arrays of a batch's observations or actions, as `(keys, array)` pairs.

        Args:
            batch: Arrays by field name.
            group: Either "observation" or "action".
            prefix: Pass "next_" for the next observations.
        """
        leaves = []
        for keys, field in self.groups[group]:
            values = batch[prefix + field.name]
            spelled = self._enums[field.name].take(values) if field.categories else values
            leaves.append((keys, spelled))
        return leaves

    def transition(self, batch: Sample) -> tuple[Any, ...]:
        """Return a batch as `(obs, action, reward, next_obs, done)`, with nested dicts.

        Args:
            batch: Arrays by field name, for the fields in `fields`.
        """
        observation = nest(self.leaves(batch, "observation"))
        action = nest(self.leaves(batch, "action"))
        next_observation = nest(self.leaves(batch, "observation", "next_"))
        return observation, action, batch["reward"], next_observation, batch["is_last"]

    def metadata(self, stored: dict[str, Any]) -> dict[str, Any]:
        """Return an episode's metadata as MineRL gives it, where version 3's success is a string.

        Args:
            stored: The episode's metadata in the store.
        """
        added_keys = ("environment", "data_version")
        metadata = {key: value for key, value in stored.items() if key not in added_keys}
        if self.version == 3 and "success" in metadata:
            metadata["success"] = str(metadata["success"])
        return metadata
