"""Validation of the `metadata` and `names` arguments of `create_store`, `add_field` and recorders.

`metadata` describes the whole store. `names` labels the elements of a field, such as the joints in
a robot's action.
"""

import json
import math
from collections.abc import Iterable, Mapping, Set
from typing import Any

from replaytool.arguments import as_names
from replaytool.errors import ArgumentError, ArgumentTypeError, UnknownNameError, did_you_mean
from replaytool.layout.descriptions import Description
from replaytool.schema import Schema
from replaytool.store.spool import metadata_text
from replaytool.wording import counted, list_some, short_repr


def checked_description(
    metadata: Mapping[str, Any] | None, names: Mapping[str, Iterable[str]] | None
) -> Description:
    """Return the arguments as a `Description` of plain JSON values, after checking their types."""
    if not isinstance(metadata, Mapping | None):
        raise ArgumentTypeError(
            f'metadata must be a dict, such as {{"robot": "arm"}}, not {type(metadata).__name__}.'
        )
    if not isinstance(names, Mapping | None):
        raise ArgumentTypeError(
            'names must be a dict, such as {"action": ["left", "right"]}, '
            f"not {type(names).__name__}."
        )
    labels = {}
    for field, given in (names or {}).items():
        argument = f"names[{short_repr(field)}]"
        if isinstance(given, Set):
            raise ArgumentTypeError(
                f"{argument} is a set, which has no order. Give a list, in the order of the "
                "field's elements."
            )
        labels[field] = as_names(argument, given)
    return Description(json.loads(metadata_text(metadata)), labels)


def check_names(description: Description, schema: Schema) -> None:
    """Raise an error unless each labelled field exists, and has one label for each element."""
    for field, labels in description.names.items():
        if field not in schema:
            hint = (
                did_you_mean(str(field), schema)
                or f"The fields are: {list_some(list(schema), 12)}."
            )
            raise UnknownNameError(
                f"names has the key {short_repr(field)}, but there is no such field. {hint}"
            )
        count = math.prod(schema[field].shape)
        if len(labels) != count:
            raise ArgumentError(
                f"The field {short_repr(field)} has {counted(count, 'element')} in each step, "
                f"but was given {counted(len(labels), 'name')}. Give one name for each element."
            )
