"""Unpacks the columns that RLlib compresses, which by default are `obs` and `new_obs`.

A packed column is a string in place of a list. It is the base64 text of an LZ4 frame, which holds a
pickle, or an Arrow tensor if it was written before about RLlib 0.8.2. Pickles are loaded without
running any code from them. The other RLlib modules call `unpack` on values that are `is_packed`.
"""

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
    """Return whether a value starts as a packed column does."""
    if isinstance(value, bytes):
        return value.startswith(_PACKED.encode())
    return isinstance(value, str) and value.startswith(_PACKED)


def unpack(text: str | bytes) -> Any:
    """Return the array, or the nested arrays, in a packed column."""
    try:
        payload = _decompress(binascii.a2b_base64(text))
    except RuntimeError as error:  # lz4 raises no more specific type
        raise DamagedError(f"a compressed column cannot be decompressed: {error}") from error
    return _legacy_tensor(payload) if payload.startswith(_LEGACY_HEADER) else pickles.loads(payload)


def _decompress(data: bytes) -> bytes:
    """Decompress an LZ4 frame in pieces, so that a huge one is refused before it fills memory."""
    frames = require("lz4.frame", "rllib")
    stated = frames.get_frame_info(data)["content_size"]
    piece_bytes = min(stated + 1, _PIECE_BYTES) if stated else _PIECE_BYTES
    decoder = frames.LZ4FrameDecompressor()
    pieces = []
    size = 0
    while not decoder.eof:
        if max(stated, size) > MAX_EXPANDED_BYTES:
            raise MalformedError(
                "a compressed column expands past the limit of 2 GiB",
                "Write the data again in smaller batches",
            )
        pieces.append(decoder.decompress(data, piece_bytes))
        data = b""  # the decoder keeps whatever input it has not used yet
        size += len(pieces[-1])
        if not pieces[-1] and not decoder.eof:
            raise DamagedError("a compressed column ends early")
    return b"".join(pieces)


def _legacy_tensor(payload: bytes) -> Array:
    """Return the array that `pyarrow.serialize` wrote, which pyarrow can no longer load itself.

    The payload has a 16-byte header, a stream of messages that describe the array, padding to a
    multiple of 64 bytes, and then the tensor.
    """
    arrow = require("pyarrow", "rllib")
    source = arrow.BufferReader(payload)
    source.seek(16)
    for _ in arrow.ipc.MessageReader.open_stream(source):
        pass
    source.seek(-(-source.tell() // 64) * 64)
    return np.array(arrow.ipc.read_tensor(source).to_numpy())
