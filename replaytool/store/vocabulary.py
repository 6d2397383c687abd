"""Assigning integer codes to the strings in a text field.

A store holds text as integers, together with the list of distinct strings (the categories) that
they index.

Workers convert files independently, so each `Spool` (a worker's temporary file of episodes) keeps a
`Vocabulary` of its own for each text field. When `Staging` copies the episodes into the store, it
looks their strings up in the store's `Vocabulary`, and replaces the codes.
"""

from collections.abc import Iterable

import numpy as np

from replaytool.fields import Array, Coded
from replaytool.layout.checksums import word_hashes
from replaytool.schema import CODE_DTYPE


class Vocabulary:
    """A field's distinct strings. Each one's code is its index in `words`, and never changes."""

    def __init__(self, words: Iterable[str] = ()) -> None:
        self.words: list[str] = []
        self._codes: dict[str, int] = {}
        self._hashes = word_hashes([])  # grows by doubling, so its end may be unused
        # Consecutive blocks usually share their categories, so the last lookup is cached.
        self._last_lookup: tuple[tuple[str, ...], Array] | None = None
        self.lookup(words)

    def lookup(self, words: Iterable[str]) -> Array:
        """Return the code of each string, adding any that are new."""
        return np.array([self._code(word) for word in words], CODE_DTYPE)

    def encode(self, values: Array | Coded) -> Array:
        """Return the codes for an array of strings, or for text that has a source's own codes."""
        if not isinstance(values, Coded):
            return self.lookup(map(as_text, values.ravel().tolist())).reshape(values.shape)
        if self._last_lookup is None or self._last_lookup[0] is not values.categories:
            self._last_lookup = values.categories, self.lookup(values.categories)
        codes: Array = self._last_lookup[1][values.codes]
        return codes

    def hashes(self) -> Array:
        """Return the hash of each string, by its code. Checksums of text are built from these."""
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
    """Return a string or bytes as a `str`. Bytes that are not UTF-8 are preserved as surrogates."""
    return word.decode(errors="surrogateescape") if isinstance(word, bytes) else str(word)
