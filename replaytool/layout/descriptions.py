"""A store's description: metadata that is true of all its episodes, and labels for fields.

Readers see it as `Store.metadata` and `Field.names`. When episodes from several sources enter one
store, writers and conversions keep only the part on which the sources agree.
"""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import numpy.typing as npt

from replaytool.schema import Schema


@dataclass(frozen=True)
class Description:
    """Metadata that applies to a whole set of episodes, and labels for the elements of fields.

    A description is false if it is empty.

    Attributes:
        metadata: JSON values by key, such as `{"robot_type": "arm"}`.
        names: For each field that has them, one label for each element of a step, such as
            `{"action": ["wrist", "elbow"]}`.
    """

    metadata: Mapping[str, Any] = field(default_factory=dict)
    names: Mapping[str, Sequence[str]] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.metadata or self.names)

    def to_json(self) -> dict[str, Any]:
        """Return the description in the form that a store saves.

        Returns:
            A dict with the keys "metadata" and "names".
        """
        return {
            "metadata": dict(self.metadata),
            "names": {name: list(labels) for name, labels in self.names.items()},
        }

    def fitting(self, schema: Schema) -> "Description":
        """Return a copy without the labels that do not match a schema.

        Args:
            schema: The dtype and shape of each field, by name.

        Returns:
            A description with the same metadata. It has a field's labels only if the schema has
                that field, with one element for each label.
        """
        sizes = {name: math.prod(kind.shape) for name, kind in schema.items()}
        names = {
            name: labels for name, labels in self.names.items() if sizes.get(name) == len(labels)
        }
        return Description(self.metadata, names)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Description) and _canonical_json(
            self.to_json()
        ) == _canonical_json(other.to_json())


def common_description(descriptions: Sequence[Description]) -> tuple[Description, list[str]]:
    """Return what all the descriptions agree on, and phrases that name what was dropped.

    A metadata key is kept only if every description has the same value for it. A field's labels are
    kept unless two descriptions give different ones.
    """
    distinct = list({id(description): description for description in descriptions}.values())
    all_metadata = [description.metadata for description in distinct]
    all_names = [description.names for description in distinct]
    metadata = dict(_shared_items(all_metadata, min_count=len(distinct)))
    names = dict(_shared_items(all_names, min_count=1))
    dropped = {repr(key) for table in all_metadata for key in table if key not in metadata}
    dropped |= {f"the names of {key!r}" for table in all_names for key in table if key not in names}
    return Description(metadata, names), sorted(dropped)


def bounds(values: npt.ArrayLike) -> Any:
    """Return a Gymnasium space's `low` or `high` as a JSON value.

    If all the elements are equal, the result is one number, because an image has very many.
    """
    array = np.asarray(values)
    if array.size and (array == array.flat[0]).all():
        return array.flat[0].item()
    return array.tolist()


def _shared_items(tables: Sequence[Mapping[str, Any]], min_count: int) -> Iterator[tuple[str, Any]]:
    """Yield the items whose key is in at least `min_count` tables, always with the same value."""
    for key in dict.fromkeys(key for table in tables for key in table):
        values = [table[key] for table in tables if key in table]
        if len(values) >= min_count and len(set(map(_canonical_json, values))) == 1:
            yield key, values[0]


def _canonical_json(value: Any) -> str:
    """Return text that is equal for equal values, even if they contain NaN."""
    return json.dumps(value, sort_keys=True)
