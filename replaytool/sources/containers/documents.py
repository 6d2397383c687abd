"""The container for JSON and JSON Lines files.

The whole file is parsed in memory, and `trees` then finds the arrays in the result.
"""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from replaytool.sources.containers.base import Contents, ReadHints
from replaytool.sources.containers.trees import arrays_in
from replaytool.sources.decoders.text import text_of
from replaytool.sources.errors import MalformedError, blaming
from replaytool.sources.files import File, last_loaded

_NOT_SPACE = re.compile(r"[^ \t\r\n]")


@last_loaded
def _load_json(file: File) -> tuple[Any, int]:
    """Return a file's parsed content, and its length in characters.

    A JSON Lines file, or any other with several documents in a row, gives a list of them.
    """
    with text_of(file) as stream:
        text = stream.read()
    decoder = json.JSONDecoder()
    documents = []
    position = 0
    while start := _NOT_SPACE.search(text, position):
        try:
            document, position = decoder.raw_decode(text, start.start())
        except RecursionError as error:
            cause = "the JSON is nested too deeply to be parsed"
            raise MalformedError(cause, "Write the episodes with fewer levels") from error
        documents.append(document)
    is_json_lines = re.search(r"\.(jsonl|ndjson)", file.location.name, re.I)
    if len(documents) == 1 and not is_json_lines:
        return documents[0], len(text)
    return documents, len(text)


@contextmanager
def open_json(file: File, hints: ReadHints) -> Iterator[Contents]:
    """Open a JSON or JSON Lines file, which may be gzipped."""
    with blaming(file):
        tree, size = _load_json(file)
        yield Contents(arrays_in(tree, size, hints))
