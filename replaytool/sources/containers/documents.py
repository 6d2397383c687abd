"""JSON and JSON lines, which are read whole."""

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
def _parsed(file: File) -> tuple[Any, int]:
    """One document, or a list of those that follow each other, as in JSON lines."""
    with text_of(file) as stream:
        text = stream.read()
    decoder, documents, position = json.JSONDecoder(), [], 0
    while following := _NOT_SPACE.search(text, position):
        try:
            document, position = decoder.raw_decode(text, following.start())
        except RecursionError as error:
            raise MalformedError("it nests too deeply") from error
        documents.append(document)
    is_one = len(documents) == 1 and not re.search(r"\.(jsonl|ndjson)", file.location.name, re.I)
    return documents[0] if is_one else documents, len(text)


@contextmanager
def open_json(file: File, hints: ReadHints) -> Iterator[Contents]:
    with blaming(file):
        yield Contents(arrays_in(*_parsed(file), hints))
