"""Pickles and PyTorch's files, which are read whole."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

from replaytool.sources.containers.base import Contents, ReadHints
from replaytool.sources.containers.trees import arrays_in
from replaytool.sources.decoders import pickles, tensors
from replaytool.sources.decoders.pickles import StandIn
from replaytool.sources.errors import MalformedError, blaming
from replaytool.sources.files import File, last_loaded, unpacked


@last_loaded
def unpickled(file: File) -> tuple[Any, int]:
    """What a pickle or a PyTorch file holds, and its size. Several pickles in a row are a list."""
    if file.head.startswith(b"PK"):
        with file.open_seekable() as stream:
            return tensors.load_zip(stream, pickles.ANY_CLASS), file.size
    with unpacked(file) as content:
        stream = io.BufferedReader(content)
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
def open_pickle(file: File, hints: ReadHints) -> Iterator[Contents]:
    with blaming(file):
        yield Contents(arrays_in(*unpickled(file), hints))
