"""The container for pickles, and for the files that `torch.save` and `joblib.dump` write.

The whole file is loaded in memory, and `trees` then finds the arrays in the result. No class that
a pickle names is ever imported: each object is loaded as a `StandIn` that only keeps its data.
"""

import bz2
import io
import lzma
import re
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

from replaytool.sources.containers.base import Contents, ReadHints
from replaytool.sources.containers.quoting import shortened
from replaytool.sources.containers.trees import arrays_in
from replaytool.sources.decoders import dataframes, pickles, tensors
from replaytool.sources.decoders.pickles import StandIn
from replaytool.sources.errors import DamagedError, MalformedError, RefusedError, blaming
from replaytool.sources.files import File, last_loaded, unpacked

_FUNCTIONS = {**tensors.IN_PICKLES, **dataframes.IN_PICKLES}
# The signatures of the compressed files that `unpacked` does not open. No pickle starts like these.
_COMPRESSED = re.compile(
    rb"(?P<zlib>x[\x01^\x9c\xda])|(?P<bz2>BZh)|(?P<lzma>\xfd7zXZ|]\0\0)|(?P<lz4>\x04\"M\x18)"
    rb"|(?P<zstd>\(\xb5/\xfd)"
)
# A file is refused if it decompresses past both limits. gzip and zlib cannot reach this ratio.
_MAX_RATIO = 1100
_MAX_DECOMPRESSED_BYTES = 256 << 20
_BLOCK_BYTES = 1 << 20


def _decompress(file: File, method: str) -> Iterator[bytes]:
    """Yield the content of a compressed file in blocks of bounded size."""
    with file.open() as stream:
        if method == "zlib":
            inflater = zlib.decompressobj()
            while data := stream.read(_BLOCK_BYTES // 256):
                yield inflater.decompress(data)
            if not inflater.eof:
                raise DamagedError("its compressed data ends early")
            return
        with bz2.BZ2File(stream) if method == "bz2" else lzma.LZMAFile(stream) as content:
            try:
                while data := content.read(_BLOCK_BYTES):
                    yield data
            except (OSError, lzma.LZMAError) as error:
                if getattr(error, "errno", None):
                    raise
                raise DamagedError(str(error)) from error


@contextmanager
def _decompressed(file: File) -> Iterator[Any]:
    """Open a file as a buffered stream of its content, after any decompression."""
    match = _COMPRESSED.match(file.head)
    if not match:
        with unpacked(file) as content:
            yield io.BufferedReader(content)
        return
    method = str(match.lastgroup)
    if method in ("lz4", "zstd"):
        raise MalformedError(
            f"the file is compressed with {method}, which is not supported for pickles",
            f"Decompress it with `{method} -d`, and convert the result",
        )
    # The whole file is decompressed first, so that one past the limit is refused in little memory.
    with tempfile.TemporaryFile() as copy:
        for block in _decompress(file, method):
            copy.write(block)
            if copy.tell() > max(_MAX_DECOMPRESSED_BYTES, _MAX_RATIO * file.size):
                raise RefusedError(
                    f"it decompresses to more than both {_MAX_RATIO:,} times its size and "
                    f"{_MAX_DECOMPRESSED_BYTES >> 20} MiB",
                    remedy="If you trust the file, decompress it, and convert the result",
                )
        copy.seek(0)
        yield copy


@last_loaded
def unpickled(file: File) -> tuple[Any, int]:
    """Return the content of a pickle or a PyTorch file, and its size in bytes.

    A file with several pickles in a row gives a list of them.
    """
    if file.head.startswith(b"PK"):  # since version 1.6, PyTorch writes zip files
        with file.open_seekable() as stream:
            return tensors.load_zip(stream, pickles.ANY_CLASS), file.size
    with _decompressed(file) as stream:
        if tensors.OLD_MAGIC in file.head[:32]:
            return tensors.load_old(stream, file.size, pickles.ANY_CLASS), file.size
        objects = [load_pickle(stream)]
        while stream.peek(1):
            objects.append(load_pickle(stream))
        tree = objects if len(objects) > 1 else objects[0]
        return tree, stream.tell()


def load_pickle(stream: IO[bytes]) -> Any:
    """Load the next pickle from a stream, with a `StandIn` for each object of an unknown class."""
    loaded = pickles.load(stream, classes=pickles.ANY_CLASS, functions=_FUNCTIONS)
    is_pandas = isinstance(loaded, StandIn) and loaded.name.startswith("pandas.")
    if is_pandas and loaded.name != "pandas.DataFrame":
        cause = f"the pickle holds a {shortened(loaded.name)}, which only pandas can read"
        raise MalformedError(cause, dataframes.SAVE_AS_PARQUET)
    if is_pandas and isinstance(loaded.state, MalformedError):
        raise loaded.state
    return loaded


@last_loaded
def _arrays(file: File, hints: ReadHints) -> Contents:
    return arrays_in(*unpickled(file), hints)


@contextmanager
def open_pickle(file: File, hints: ReadHints) -> Iterator[Contents]:
    """Open a pickle, which may be compressed, or a PyTorch file."""
    with blaming(file):
        yield _arrays(file, hints._replace(is_preview=False)).copy()
