"""Converting RLlib's observations and actions to a replay buffer's fields, and back again.

A field is a plain array, so the nesting of Dict and Tuple spaces is saved beside the steps.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from replaytool.arguments import as_array
from replaytool.buffer.ring import Ring
from replaytool.buffer.step_layout import MAX_GUESSED_STACK
from replaytool.errors import ArgumentError
from replaytool.fields import Sample
from replaytool.wording import short_repr

STRUCTURES = "rllib_structures"  # the key in the folder's metadata

# How an observation or action is nested, as JSON values, so that it is saved with the steps.
_Structure = dict[str, Any]


def stored_values(ring: Ring, chunk: Any) -> tuple[Any, Any]:
    """Return a chunk's observations and actions as they are stored, and record their structure."""
    structures = {
        "observation": _structure_of(chunk.get_observations(0), may_be_stack=True),
        "action": _structure_of(chunk.get_actions(0), may_be_stack=False),
    }
    if ring.layout is not None and ring.metadata.get(STRUCTURES, structures) != structures:
        raise ArgumentError(
            f"{ring.path}: the episode's observations or actions differ in structure from those "
            "of the buffer's earlier steps",
            remedy="Use the same spaces throughout, or start a new buffer at another path",
        )
    if ring.layout is None or STRUCTURES not in ring.metadata:
        ring.metadata[STRUCTURES] = structures
    is_list = not chunk.is_numpy
    return (
        _arrays(chunk.get_observations(), structures["observation"], is_list),
        _arrays(chunk.get_actions(), structures["action"], is_list),
    )


def _structure_of(value: Any, may_be_stack: bool) -> _Structure:
    """Describe one observation or action. Each member is listed as its key, name and structure."""
    if not isinstance(value, Mapping | tuple):
        is_stack = may_be_stack and _is_channels_last_stack(np.shape(value))
        return {"kind": "channels_last" if is_stack else "array"}
    keys = sorted(value, key=str) if isinstance(value, Mapping) else list(range(len(value)))
    if unusable := [key for key in keys if not isinstance(key, str | int)]:
        raise ArgumentError(
            f"A Dict space has the key {short_repr(unusable[0])}, which cannot be saved",
            remedy="Use strings or integers as its keys",
        )
    names = list(map(str, keys))
    if len(set(names)) < len(names) or any(not name or "/" in name for name in names):
        names = [f"key_{number}" for number in range(len(keys))]
    members = [
        [key, name, _structure_of(value[key], may_be_stack)]
        for key, name in zip(keys, names, strict=True)
    ]
    return {"kind": "dict" if isinstance(value, Mapping) else "tuple", "members": members}


def _is_channels_last_stack(shape: tuple[int, ...]) -> bool:
    """Return whether the last axis seems to count frames. One or three channels are one image."""
    return len(shape) == 3 and shape[2] <= MAX_GUESSED_STACK < shape[0] and shape[2] not in (1, 3)


def _arrays(values: Any, structure: _Structure, is_list: bool) -> Any:
    """Return an array, or a nested dict of them, from a list of values or from nested arrays."""
    if "members" in structure:
        return {
            name: _arrays([each[key] for each in values] if is_list else values[key], part, is_list)
            for key, name, part in structure["members"]
        }
    array = as_array("episodes", values)
    # The underlying buffer finds repeated frames only along an observation's first axis.
    return np.moveaxis(array, -1, 1) if structure["kind"] == "channels_last" else array


def sliced(arrays: Any, steps: slice) -> Any:
    """Return some steps of an array, or of a nested dict of them."""
    if isinstance(arrays, dict):
        return {name: sliced(member, steps) for name, member in arrays.items()}
    return arrays[steps]


def rebuilt(batch: Sample, field: str, structure: _Structure, index: int) -> Any:
    """Return one observation or action of a batch, in the form in which it was added."""
    if structure["kind"] == "array":
        return batch[field][index]
    if structure["kind"] == "channels_last":
        return batch[field][index].transpose(1, 2, 0)
    members = {
        key: rebuilt(batch, f"{field}/{name}", part, index)
        for key, name, part in structure["members"]
    }
    return members if structure["kind"] == "dict" else tuple(members.values())
