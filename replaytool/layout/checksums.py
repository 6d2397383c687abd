"""The checksums of shards and of episodes."""

from collections.abc import Iterable
from functools import cache
from typing import Any

import numpy as np

from replaytool.fields import Array
from replaytool.lazy import late_import


def crc32c(data: Any, running: int = 0) -> int:
    plain = data if type(data) is bytes else np.frombuffer(data, np.uint8)
    return int(_library().extend(running, plain))


def word_hashes(words: Iterable[str]) -> Array:
    """What an episode's checksum covers in place of codes, which differ from store to store."""
    return np.array([crc32c(word.encode(errors="surrogatepass")) for word in words], "<u4")


@cache
def _library() -> Any:
    return late_import("google_crc32c")
