"""The metadata and names that a user gives a writer, checked."""

import json
import math
from collections.abc import Iterable, Mapping, Set
from typing import Any

from replaytool.arguments import as_names
from replaytool.errors import ArgumentError, ArgumentTypeError, UnknownNameError, did_you_mean
from replaytool.layout.descriptions import Description
from replaytool.schema import Schema
from replaytool.store.spool import metadata_text


def checked_description(
    metadata: Mapping[str, Any] | None, names: Mapping[str, Iterable[str]] | None
) -> Description:
    if not isinstance(metadata, Mapping | None) or not isinstance(names, Mapping | None):
        raise ArgumentTypeError('metadata and names are dicts, like {"action": ["left", "right"]}.')
    if any(isinstance(own, Set) for own in (names or {}).values()):
        raise ArgumentTypeError("Names are in the order of the elements. Give a list, not a set.")
    labels = {field: as_names(f"names[{field!r}]", own) for field, own in (names or {}).items()}
    return Description(json.loads(metadata_text(metadata)), labels)


def check_names(description: Description, schema: Schema) -> None:
    for field, labels in description.names.items():
        if field not in schema:
            hint = did_you_mean(str(field), schema)
            raise UnknownNameError(f"names has {field!r}, and there is no such field. {hint}")
        if len(labels) != (count := math.prod(schema[field].shape)):
            raise ArgumentError(
                f"{field!r} has {count} elements, and {len(labels)} names. Give one for each."
            )
