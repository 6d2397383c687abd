"""Giving text its integer codes."""

from collections.abc import Iterable

import numpy as np

from replaytool.fields import Array, Coded
from replaytool.layout.checksums import word_hashes
from replaytool.schema import CODE_DTYPE


class Vocabulary:
    """Codes in order of first appearance. A code never changes once given."""

    def __init__(self, words: Iterable[str] = ()) -> None:
        self.words: list[str] = []
        self._codes: dict[str, int] = {}
        self._hashes = word_hashes([])  # which grows by doubling, so its end may be unused
        self._last: tuple[tuple[str, ...], Array] | None = None
        self.lookup(words)

    def lookup(self, words: Iterable[str]) -> Array:
        """The code of each word; new words are added."""
        return np.array([self._code(word) for word in words], CODE_DTYPE)

    def encode(self, values: Array | Coded) -> Array:
        if not isinstance(values, Coded):
            return self.lookup(map(as_text, values.ravel().tolist())).reshape(values.shape)
        if self._last is None or self._last[0] is not values.categories:
            self._last = values.categories, self.lookup(values.categories)
        codes: Array = self._last[1][values.codes]
        return codes

    def hashes(self) -> Array:
        """Return the hash of each word, by its code."""
        return self._hashes[: len(self.words)]

    def _code(self, word: str) -> int:
        code = self._codes.get(word)
        if code is None:
            code = self._codes[word] = len(self.words)
            self.words.append(word)
            if code == len(self._hashes):
                self._hashes = np.resize(self._hashes, 2 * code + 1)
            self._hashes[code] = word_hashes([word])[0]
        return code


def as_text(word: str | bytes) -> str:
    return word.decode(errors="surrogateescape") if isinstance(word, bytes) else str(word)
