"""The container for pickles and for the files that `torch.save` writes.

The whole file is loaded in memory, and `trees` then finds the arrays in the result. No class that
a pickle names is ever imported: each object is loaded as a `StandIn` that only keeps its data.
"""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

from replaytool.sources.containers.base import Contents, ReadHints
from replaytool.sources.containers.quoting import shortened
from replaytool.sources.containers.trees import arrays_in
from replaytool.sources.decoders import pickles, tensors
from replaytool.sources.decoders.pickles import StandIn
from replaytool.sources.errors import MalformedError, blaming
from replaytool.sources.files import File, last_loaded, unpacked


@last_loaded
def unpickled(file: File) -> tuple[Any, int]:
    """Return the content of a pickle or a PyTorch file, and its size in bytes.

    A file with several pickles in a row gives a list of them.
    """
    if file.head.startswith(b"PK"):  # since version 1.6, PyTorch writes zip files
        with file.open_seekable() as stream:
            return tensors.load_zip(stream, pickles.ANY_CLASS), file.size
    with unpacked(file) as content:
        stream = io.BufferedReader(content)
        if tensors.OLD_MAGIC in file.head[:32]:
            return tensors.load_old(stream, file.size, pickles.ANY_CLASS), file.size
        objects = [load_pickle(stream)]
        while stream.peek(1):
            objects.append(load_pickle(stream))
        tree = objects if len(objects) > 1 else objects[0]
        return tree, stream.tell()


def load_pickle(stream: IO[bytes]) -> Any:
    """Load the next pickle from a stream, with a `StandIn` for each object of an unknown class."""
    loaded = pickles.load(stream, classes=pickles.ANY_CLASS, functions=tensors.IN_PICKLES)
    if isinstance(loaded, StandIn) and loaded.name.startswith(("pandas.", "joblib.")):
        library = loaded.name.partition(".")[0]
        writer = "DataFrame.to_parquet" if library == "pandas" else "numpy.savez"
        raise MalformedError(
            f"the pickle holds a {shortened(loaded.name)}, which only {library} can read",
            f"Load it with {library}, write the data with {writer}, and convert that file",
        )
    return loaded


@contextmanager
def open_pickle(file: File, hints: ReadHints) -> Iterator[Contents]:
    """Open a pickle, which may be gzipped, or a PyTorch file."""
    with blaming(file):
        tree, size = unpickled(file)
        yield Contents(arrays_in(tree, size, hints))
