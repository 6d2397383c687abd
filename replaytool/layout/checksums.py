"""The CRC-32C checksums that a store keeps for each shard file, and for each field of an episode.

The writer computes them and `verify` checks them. Appends also use the episode checksums to
recognise episodes that a store already has.
"""

from collections.abc import Iterable
from functools import cache
from typing import Any

import numpy as np

from replaytool.fields import Array
from replaytool.lazy import late_import
from replaytool.schema import CODE_DTYPE


def crc32c(data: Any, running: int = 0) -> int:
    """Return the checksum of a buffer, continuing from the `running` checksum of earlier bytes."""
    buffer = data if type(data) is bytes else np.frombuffer(data, np.uint8)
    return int(_library().extend(running, buffer))


def word_hashes(words: Iterable[str]) -> Array:
    """Return a 32-bit hash of each string in a text field.

    Text is stored as integer codes, which differ from store to store. An episode's checksum covers
    these hashes instead, so that equal episodes have equal checksums in any store.
    """
    return np.array([crc32c(word.encode(errors="surrogatepass")) for word in words], "<u4")


def extend_episode_checksum(running: int, data: Any, hashes: Array | None = None) -> int:
    """Return the checksum of an episode's field after more of its rows.

    Args:
        running: The checksum of the rows so far, which is 0 at the start.
        data: The contiguous bytes of the rows. For a lossy field, these are its chunks.
        hashes: For a text field, the `word_hashes` of its categories. A code that is out of range
            takes the nearest hash, and is left for a comparison of checksums to find.
    """
    if hashes is not None:
        data = hashes.take(np.frombuffer(data, CODE_DTYPE), mode="clip")
    return crc32c(data, running)


@cache
def _library() -> Any:
    return late_import("google_crc32c")
