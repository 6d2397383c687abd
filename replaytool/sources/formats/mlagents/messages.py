"""Defines the protobuf messages in an ML-Agents `.demo` file, and gives parsers for them.

The message classes are built at run time from the table below, so the `mlagents` package is not
needed. The table has only the fields that replaytool uses, from every version of ML-Agents, under
shorter names than Unity's. The ML-Agents format parses with them, and the exporter writes with
them.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

from replaytool import versions
from replaytool.errors import require

# Each field is written as "name number type", with * after a repeated one.
_MESSAGES = {
    "Meta": "api_version 1 int32, name 2 bytes, number_steps 3 int32",
    "Resolution": "width 1 int32, height 2 int32, gray_scale 3 bool",
    "ActionSpec": "continuous 1 int32, discrete 2 int32, branches 3 int32*",
    "Brain": (
        "stacked_vectors 2 int32, action_sizes 3 int32*, cameras 4 Resolution*, "
        "is_continuous 6 int32, name 7 bytes, action_spec 9 ActionSpec, "
        "actions_in_step 1000 bool"  # set by replaytool's exporter, whose actions need no shift
    ),
    "Floats": "data 1 float*",
    # `floats` is a Floats message, left as bytes so that NumPy can take it in one piece.
    "Observation": (
        "shape 1 int32*, compression 2 int32, png 3 bytes, floats 4 bytes, "
        "channel_mapping 5 int32*, name 8 bytes"
    ),
    "Info": (
        "vector 1 float*, pngs 2 bytes*, stored_actions 4 float*, reward 7 float, done 8 bool, "
        "max_step_reached 9 bool, action_mask 11 bool*, observations 13 Observation*, "
        "group_reward 15 float"
    ),
    "Action": "vector 1 float*, continuous 6 float*, discrete 7 int32*",
    "Pair": "info 1 Info, action 2 Action",
    # Only files from before ML-Agents 0.12 have these fields at the top level of a record.
    "Probe": "actions 4 bytes*, reward 7 float, done 8 bool, id 10 int32, images 13 bytes*",
}
_MESSAGES |= {f"Wrapped{name}": f"content 1 {name}" for name in _MESSAGES}


@cache
def message_class(name: str) -> Any:
    """Return the protobuf class for one of the messages in `_MESSAGES`."""
    factory = require("google.protobuf.message_factory", "mlagents")
    return versions.message_class(factory, _pool().FindMessageTypeByName(f"demo.{name}"))


@cache
def parser(name: str) -> Callable[[bytes], Any]:
    """Return a function that parses the bytes of a message, and raises if they are damaged."""
    parse: Callable[[bytes], Any] = message_class(name).FromString
    if versions.protobuf_rejects_stray_end_tags():
        return parse
    wrapper = message_class(f"Wrapped{name}")

    def parse_wrapped(data: bytes) -> Any:
        # Protobuf 3 drops whatever follows a stray end tag, unless it is in a nested message.
        size = len(data)
        length = [size >> shift & 0x7F | 0x80 for shift in (0, 7, 14, 21)]
        return wrapper.FromString(bytes([0x0A, *length, size >> 28]) + data).content

    return parse_wrapped


@cache
def _pool() -> Any:
    """Return a protobuf descriptor pool that defines every message in `_MESSAGES`."""
    descriptors = require("google.protobuf.descriptor_pb2", "mlagents")
    kinds = descriptors.FieldDescriptorProto
    schema = descriptors.FileDescriptorProto(name="demo.proto", package="demo", syntax="proto3")
    for name, fields in _MESSAGES.items():
        message = schema.message_type.add(name=name)
        for text in fields.split(", "):
            label, number, kind = text.rstrip("*").split()
            field = message.field.add(name=label, number=int(number))
            field.label = kinds.LABEL_REPEATED if text.endswith("*") else kinds.LABEL_OPTIONAL
            if kind in _MESSAGES:
                field.type, field.type_name = kinds.TYPE_MESSAGE, f".demo.{kind}"
            else:
                field.type = getattr(kinds, f"TYPE_{kind.upper()}")
    pool = require("google.protobuf.descriptor_pool", "mlagents").DescriptorPool()
    pool.Add(schema)
    return pool
