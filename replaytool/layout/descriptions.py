"""What is known of all a store's episodes: their metadata, and the names of fields' elements."""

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
    """`metadata` has JSON values. `names` has, by field, a label for each element of a step."""

    metadata: Mapping[str, Any] = field(default_factory=dict)
    names: Mapping[str, Sequence[str]] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.metadata or self.names)

    def to_json(self) -> dict[str, Any]:
        return {
            "metadata": dict(self.metadata),
            "names": {k: list(v) for k, v in self.names.items()},
        }

    def fitting(self, schema: Schema) -> "Description":
        """Without the names of fields that are absent, or have another size."""
        sizes = {name: math.prod(kind.shape) for name, kind in schema.items()}
        names = {name: own for name, own in self.names.items() if sizes.get(name) == len(own)}
        return Description(self.metadata, names)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Description) and _text(self.to_json()) == _text(other.to_json())


def common_description(descriptions: Sequence[Description]) -> tuple[Description, list[str]]:
    """What holds for them all, and what was left out since it does not.

    One that has no names for a field contradicts none.
    """
    distinct = list({id(each): each for each in descriptions}.values())
    metadata = dict(_agreed([each.metadata for each in distinct], len(distinct)))
    names = dict(_agreed([each.names for each in distinct], 1))
    lost = {repr(key) for each in distinct for key in each.metadata if key not in metadata}
    lost |= {f"the names of {key!r}" for each in distinct for key in each.names if key not in names}
    return Description(metadata, names), sorted(lost)


def bounds(values: npt.ArrayLike) -> Any:
    """A space's `low` or `high`, as one number if all are equal, since an image has many."""
    array = np.asarray(values)
    return array.flat[0].item() if array.size and (array == array.flat[0]).all() else array.tolist()


def _agreed(tables: Sequence[Mapping[str, Any]], least: int) -> Iterator[tuple[str, Any]]:
    for key in dict.fromkeys(key for table in tables for key in table):
        values = [table[key] for table in tables if key in table]
        if len(values) >= least and len(set(map(_text, values))) == 1:
            yield key, values[0]


def _text(value: Any) -> str:
    """Equal for equal values, even if they hold NaN."""
    return json.dumps(value, sort_keys=True)
