"""Containers that are read whole: pickles, PyTorch's files and JSON."""

import gzip
import io
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

from replaytool.sources.blame import MalformedError, blaming
from replaytool.sources.containers.base import Contents, Wishes
from replaytool.sources.containers.trees import arrays_in
from replaytool.sources.decoders import pickles, tensors
from replaytool.sources.decoders.pickles import StandIn
from replaytool.sources.files import File, last_loaded


@contextmanager
def unpacked(file: File) -> Iterator[io.BufferedReader]:
    with file.open() as stream:
        inner: Any = gzip.GzipFile(fileobj=stream) if file.head.startswith(b"\x1f\x8b") else stream
        yield io.BufferedReader(inner)


@contextmanager
def text_of(file: File) -> Iterator[IO[str]]:
    try:
        with unpacked(file) as stream, io.TextIOWrapper(stream, "utf-8-sig", newline="") as text:
            yield text
    except UnicodeDecodeError as error:
        raise MalformedError("is not UTF-8 text", "Save it again as UTF-8") from error


@last_loaded
def unpickled(file: File) -> tuple[Any, int]:
    """What a pickle or a PyTorch file holds, and its size. Several pickles in a row are a list."""
    if file.head.startswith(b"PK"):
        with file.open_seekable() as stream:
            return tensors.load_zip(stream, pickles.ANY_CLASS), file.size
    with unpacked(file) as stream:
        if tensors.OLD_MAGIC in file.head[:32]:
            return tensors.load_old(stream, file.size, pickles.ANY_CLASS), file.size
        saved = [load_any(stream)]
        while stream.peek(1):
            saved.append(load_any(stream))
        return saved if len(saved) > 1 else saved[0], stream.tell()


def load_any(stream: IO[bytes]) -> Any:
    saved = pickles.load(stream, classes=pickles.ANY_CLASS, functions=tensors.IN_PICKLES)
    if isinstance(saved, StandIn) and saved.name.startswith(("pandas.", "joblib.")):
        cause = f"holds a {saved.name}, which only that library can read"
        raise MalformedError(cause, "Save it again as Parquet, or with numpy.savez")
    return saved


@contextmanager
def open_pickle(file: File, wishes: Wishes) -> Iterator[Contents]:
    with blaming(file):
        yield Contents(arrays_in(*unpickled(file), wishes))


@last_loaded
def _parsed(file: File) -> tuple[Any, int]:
    """One document, or a list of those that follow each other, as in JSON lines."""
    with text_of(file) as stream:
        text = stream.read()
    decoder, documents = json.JSONDecoder(), []
    position = _past_space(text, 0)
    while position < len(text):
        try:
            document, position = decoder.raw_decode(text, position)
        except RecursionError as error:
            raise MalformedError("it nests too deeply") from error
        documents.append(document)
        position = _past_space(text, position)
    is_one = len(documents) == 1 and not re.search(r"\.(jsonl|ndjson)", file.location.name, re.I)
    return documents[0] if is_one else documents, len(text)


def _past_space(text: str, position: int) -> int:
    while position < len(text) and text[position] in " \t\r\n":
        position += 1
    return position


@contextmanager
def open_json(file: File, wishes: Wishes) -> Iterator[Contents]:
    with blaming(file):
        yield Contents(arrays_in(*_parsed(file), wishes))
