"""RLlib's packed columns: base64 of an LZ4 frame of a pickle, or of a legacy Arrow tensor."""

import binascii
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from replaytool.errors import require
from replaytool.fields import Array
from replaytool.sources.base import MAX_EXPANDED_BYTES
from replaytool.sources.decoders import pickles

_PACKED = "BCJNG"  # base64 of LZ4's magic number
_LEGACY_HEADER = b"\0\0\0\0\1\0\0\0"
_PIECE_BYTES = 16 << 20


def is_packed(value: Any) -> bool:
    if isinstance(value, bytes):
        return value.startswith(_PACKED.encode())
    return isinstance(value, str) and value.startswith(_PACKED)


def unpack(text: str | bytes) -> Any:
    frames = require("lz4.frame", "rllib")
    data = binascii.a2b_base64(text)
    stated = frames.get_frame_info(data)["content_size"]
    piece_bytes = min(stated + 1, _PIECE_BYTES) if stated else _PIECE_BYTES
    decoder, pieces, size = frames.LZ4FrameDecompressor(), [], 0
    while not decoder.eof:
        if max(stated, size) > MAX_EXPANDED_BYTES:
            raise ValueError("a packed column expands past the limit of 2 GiB")
        pieces.append(decoder.decompress(data, piece_bytes))
        data, size = b"", size + len(pieces[-1])
        if not pieces[-1] and not decoder.eof:
            raise ValueError("a packed column is cut off")
    payload = b"".join(pieces)
    return _legacy_tensor(payload) if payload.startswith(_LEGACY_HEADER) else pickles.loads(payload)


def _legacy_tensor(payload: bytes) -> Array:
    """What `pyarrow.serialize` made of one array: a stream describing it, then a tensor."""
    arrow = require("pyarrow", "rllib")
    source = arrow.BufferReader(payload)
    source.seek(16)
    for _ in arrow.ipc.MessageReader.open_stream(source):
        pass
    source.seek(-(-source.tell() // 64) * 64)
    return np.array(arrow.ipc.read_tensor(source).to_numpy())


def column(value: Any, name: str, count: int) -> dict[str, Array]:
    """The leaves of a whole column of `count` rows, however it is packed or nested."""
    if is_packed(value):
        value = unpack(value)
    if isinstance(value, Mapping):
        return _merged(column(part, f"{name}/{key}", count) for key, part in value.items())
    if isinstance(value, tuple) or (isinstance(value, list) and len(value) != count):
        if not all(is_packed(part) or isinstance(part, list | dict | np.ndarray) for part in value):
            raise ValueError(f"{name!r} has {len(value)} rows where the rewards have {count}")
        return column(dict(enumerate(value)), name, count)  # a Tuple space
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        if value.shape[:1] != (count,):
            raise ValueError(
                f"{name!r} has shape {value.shape} where the rewards have {count} rows"
            )
        return {name: value}
    if len(value) != count:
        raise ValueError(f"{name!r} has {len(value)} rows where the rewards have {count}")
    return stack(list(value), name)


def stack(rows: Sequence[Any], name: str) -> dict[str, Array]:
    """The leaves of a column that is given row by row."""
    if is_packed(rows[0]):
        rows = [unpack(row) for row in rows]
    first = rows[0]
    if isinstance(first, Mapping | tuple):
        keys = first if isinstance(first, Mapping) else range(len(first))
        return _merged(stack([row[key] for row in rows], f"{name}/{key}") for key in keys)
    try:
        values = np.array(rows)
    except ValueError:
        parts = first if isinstance(first, list) else []
        if not any(isinstance(part, list | dict | np.ndarray) for part in parts):
            raise ValueError(f"the rows of {name!r} differ in shape") from None
        return stack([tuple(row) for row in rows], name)  # a Tuple space, which JSON makes a list
    if values.dtype.kind not in "biufU":
        raise ValueError(f"{name!r} holds something other than numbers")
    return {name: values}


def _merged(parts: Iterable[dict[str, Array]]) -> dict[str, Array]:
    return {name: values for part in parts for name, values in part.items()}
