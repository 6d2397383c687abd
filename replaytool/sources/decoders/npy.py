"""Reading NumPy's `.npy` and `.npz` files a slice at a time.

An `.npz` file is a zip archive of `.npy` files. `numpy.load` reads each of its arrays whole, which
may not fit in memory, so formats use `open_npz` and `NpyRows` instead. Nothing here unpickles an
array of objects.
"""

import io
import math
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from tokenize import TokenError
from typing import IO, Any

import numpy as np

from replaytool.fields import BLOCK_BYTES, Array
from replaytool.sources.base import MAX_EXPANDED_BYTES
from replaytool.sources.decoders.rows import Arrays, check_present
from replaytool.sources.errors import DamagedError, MalformedError, blaming, shortened
from replaytool.sources.files import File
from replaytool.version_errors import is_version_error


def read_header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """Read an `.npy` header, and return the shape, whether the order is Fortran, and the dtype."""
    formats = np.lib.format
    try:
        if formats.read_magic(stream) == (1, 0):
            header = formats.read_array_header_1_0(stream)
        else:
            header = formats.read_array_header_2_0(stream)
    except (RecursionError, SyntaxError, TokenError, TypeError, ValueError) as error:
        if is_version_error(error):
            raise
        cause = f"an array does not have a valid NumPy header ({shortened(str(error))})"
        raise MalformedError(cause) from error
    if min(header[0], default=0) < 0:
        raise MalformedError(f"an array's header gives the impossible shape {header[0]}")
    return header


class NpyRows:
    """The array in one `.npy` stream, whose rows are read when it is sliced.

    Reading forwards is cheap, but going back in a compressed stream decompresses it again from the
    start. `size` is the stream's length in bytes, or None if that is unknown until it is read.
    """

    def __init__(self, stream: IO[bytes], size: int | None) -> None:
        self._stream = stream
        self.size = size or 0
        self.shape, self._fortran, self.dtype = read_header(stream)
        self._start = stream.tell()
        self._row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        self._nbytes = math.prod(self.shape) * self.dtype.itemsize
        self._loaded: Array | None = None
        if size is None:
            return
        if (
            not self.dtype.hasobject
            and self._start + self._nbytes < size
            and self._is_followed_by_array()
        ):
            cause = "the file holds several arrays, one after the other"
            raise MalformedError(cause, "Save them under separate names with numpy.savez")
        if not self.dtype.hasobject and self._start + self._nbytes != size:
            raise DamagedError(f"an array of shape {self.shape} does not match its {size} bytes")
        itemsize = 1 if self.dtype.hasobject else self.dtype.itemsize
        check_present("an array", self.shape, itemsize, size)

    def _is_followed_by_array(self) -> bool:
        self._stream.seek(self._start + self._nbytes)
        return self._stream.read(6) == b"\x93NUMPY"

    def __getitem__(self, rows: slice) -> Array:
        if self._fortran or self._nbytes <= BLOCK_BYTES:
            return self.load()[rows]
        start, stop, _ = rows.indices(self.shape[0])
        data = self._read(start * self._row_bytes, (stop - start) * self._row_bytes)
        return data.reshape(-1, *self.shape[1:])

    def load(self, limit: int | None = MAX_EXPANDED_BYTES) -> Array:
        """Return the whole array, which is read only once. It is an error if it is over `limit`."""
        if self._loaded is None:
            if limit and self._nbytes > limit:
                raise self._too_large()
            order: Any = "F" if self._fortran else "C"
            self._loaded = self._read(0, self._nbytes).reshape(self.shape, order=order)
        return self._loaded

    def pickle(self) -> bytes:
        """Return the pickled bytes of an array of objects, for `pickles` to load safely."""
        if self.size > MAX_EXPANDED_BYTES:
            raise self._too_large()
        return self._stream.read()

    def drain(self) -> None:
        """Finish a partly read stream, because a zip checksum is verified only at the end."""
        if self._stream.tell() > self._start:
            while self._stream.read(BLOCK_BYTES):
                pass

    def _too_large(self) -> MalformedError:
        return MalformedError(
            f"an array of shape {self.shape} must be read whole, and is past the limit of 2 GiB",
            "Split the data into smaller files",
        )

    def _read(self, offset: int, size: int) -> Array:
        """Return `size` bytes of the array's data as a flat array, starting at byte `offset`."""
        if self.dtype.hasobject:
            raise MalformedError(
                "an array holds pickled Python objects, which are never loaded",
                "Save the array with a numeric dtype instead of dtype=object",
            )
        if isinstance(self._stream, io.BufferedReader):
            self._stream.seek(self._start + offset)
        elif self._start + offset < self._stream.tell():
            self._stream.seek(0)
        # A compressed stream advances only by reading, which is done in blocks to bound memory.
        for position in range(self._stream.tell(), self._start + offset, BLOCK_BYTES):
            self._stream.read(min(self._start + offset - position, BLOCK_BYTES))
        data = self._stream.read(size)
        if len(data) < size:
            raise DamagedError("an array is shorter than its archive states")
        return np.frombuffer(data, self.dtype) if size else np.zeros(0, self.dtype)


@contextmanager
def open_npz(file: File) -> Iterator[Arrays[NpyRows]]:
    """Open an `.npz` file as arrays by key. Any exception in the block is reported against it."""
    with blaming(file), ExitStack() as stack:
        content = stack.enter_context(file.open_seekable())
        archive = stack.enter_context(zipfile.ZipFile(content))
        arrays: Arrays[NpyRows] = Arrays()
        for info in archive.infolist():
            if info.filename.endswith(".npy"):
                stream = stack.enter_context(archive.open(info))
                arrays[info.filename[:-4]] = NpyRows(stream, info.file_size)
        yield Arrays(arrays)  # a copy, because the caller may remove arrays that need draining
        for rows in arrays.values():
            rows.drain()


def npz_keys(file: File) -> set[str]:
    """Return the keys of an `.npz` file without reading its arrays, or none if it is not a zip."""
    return {name.removesuffix(".npy") for name in file.zip_names}


def is_npz(file: File) -> bool:
    """Return whether a file is named `.npz`, or is a zip archive of nothing but `.npy` files."""
    names = file.zip_names
    return file.suffix == ".npz" or (bool(names) and all(name.endswith(".npy") for name in names))
