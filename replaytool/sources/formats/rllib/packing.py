"""RLlib's packed columns: base64 of an LZ4 frame of a pickle, or of a legacy Arrow tensor."""

import binascii
from typing import Any

import numpy as np

from replaytool.errors import require
from replaytool.fields import Array
from replaytool.sources.base import MAX_EXPANDED_BYTES
from replaytool.sources.decoders import pickles
from replaytool.sources.errors import DamagedError, MalformedError

_PACKED = "BCJNG"  # base64 of LZ4's magic number
_LEGACY_HEADER = b"\0\0\0\0\1\0\0\0"
_PIECE_BYTES = 16 << 20


def is_packed(value: Any) -> bool:
    if isinstance(value, bytes):
        return value.startswith(_PACKED.encode())
    return isinstance(value, str) and value.startswith(_PACKED)


def unpack(text: str | bytes) -> Any:
    try:
        payload = _expanded(binascii.a2b_base64(text))
    except RuntimeError as error:  # which is all that lz4 raises
        raise DamagedError(f"a packed column does not unpack: {error}") from error
    return _legacy_tensor(payload) if payload.startswith(_LEGACY_HEADER) else pickles.loads(payload)


def _expanded(data: bytes) -> bytes:
    frames = require("lz4.frame", "rllib")
    stated = frames.get_frame_info(data)["content_size"]
    piece_bytes = min(stated + 1, _PIECE_BYTES) if stated else _PIECE_BYTES
    decoder, pieces, size = frames.LZ4FrameDecompressor(), [], 0
    while not decoder.eof:
        if max(stated, size) > MAX_EXPANDED_BYTES:
            raise MalformedError("a packed column expands past the limit of 2 GiB")
        pieces.append(decoder.decompress(data, piece_bytes))
        data, size = b"", size + len(pieces[-1])
        if not pieces[-1] and not decoder.eof:
            raise DamagedError("a packed column ends early")
    return b"".join(pieces)


def _legacy_tensor(payload: bytes) -> Array:
    """What `pyarrow.serialize` made of one array: a stream describing it, then a tensor."""
    arrow = require("pyarrow", "rllib")
    source = arrow.BufferReader(payload)
    source.seek(16)
    for _ in arrow.ipc.MessageReader.open_stream(source):
        pass
    source.seek(-(-source.tell() // 64) * 64)
    return np.array(arrow.ipc.read_tensor(source).to_numpy())
