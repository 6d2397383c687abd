"""The checksums of shards and of episodes."""

from collections.abc import Iterable
from functools import cache
from typing import Any

import numpy as np

from replaytool.fields import Array
from replaytool.lazy import late_import
from replaytool.schema import CODE_DTYPE


def crc32c(data: Any, running: int = 0) -> int:
    plain = data if type(data) is bytes else np.frombuffer(data, np.uint8)
    return int(_library().extend(running, plain))


def word_hashes(words: Iterable[str]) -> Array:
    """What an episode's checksum covers in place of codes, which differ from store to store."""
    return np.array([crc32c(word.encode(errors="surrogatepass")) for word in words], "<u4")


def extend_episode_checksum(running: int, data: Any, hashes: Array | None = None) -> int:
    """Return the checksum of an episode's field after more of its rows.

    Args:
        running: The checksum of the rows so far, which is 0 at the start.
        data: The contiguous bytes of the rows. For a JPEG field, these are the JPEG files.
        hashes: For a text field, the `word_hashes` of its categories. A code that is out of range
            takes the nearest hash, and is left for a comparison of checksums to find.
    """
    if hashes is not None:
        data = hashes.take(np.frombuffer(data, CODE_DTYPE), mode="clip")
    return crc32c(data, running)


@cache
def _library() -> Any:
    return late_import("google_crc32c")
