"""Reading the arrays of an `.npz` file a slice at a time."""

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
from replaytool.sources.errors import DamagedError, MalformedError, blaming
from replaytool.sources.files import File
from replaytool.version_errors import is_version_error


def read_header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """The shape, whether the order is Fortran's, and the dtype."""
    formats = np.lib.format
    read = formats.read_array_header_1_0
    try:
        is_first_version = formats.read_magic(stream) == (1, 0)
        header = (read if is_first_version else formats.read_array_header_2_0)(stream)
    except (RecursionError, SyntaxError, TokenError, TypeError, ValueError) as error:
        if is_version_error(error):
            raise
        raise MalformedError(f"an array's header is not NumPy's ({error})") from error
    if min(header[0], default=0) < 0:
        raise MalformedError(f"an array has the shape {header[0]}")
    return header


class NpyRows:
    """One `.npy` stream. Reading forwards is cheap; going back may inflate it again.

    `size` is None where only reading to the end would show it.
    """

    def __init__(self, stream: IO[bytes], size: int | None) -> None:
        self._stream, self.size = stream, size or 0
        self.shape, self._fortran, self.dtype = read_header(stream)
        self._start = stream.tell()
        self._row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        self._nbytes = math.prod(self.shape) * self.dtype.itemsize
        self._whole: Array | None = None
        if size is None:
            return
        if not self.dtype.hasobject and self._start + self._nbytes < size and self._has_more():
            cause = "holds several arrays, one after the other"
            raise MalformedError(cause, "Save them together, with numpy.savez")
        if not self.dtype.hasobject and self._start + self._nbytes != size:
            raise DamagedError(f"an array of shape {self.shape} does not fill its {size} bytes")
        check_present(
            "an array", self.shape, 1 if self.dtype.hasobject else self.dtype.itemsize, size
        )

    def _has_more(self) -> bool:
        self._stream.seek(self._start + self._nbytes)
        return self._stream.read(6) == b"\x93NUMPY"

    def __getitem__(self, rows: slice) -> Array:
        if self._fortran or self._nbytes <= BLOCK_BYTES:
            return self.load()[rows]
        start, stop, _ = rows.indices(self.shape[0])
        data = self._read(start * self._row_bytes, (stop - start) * self._row_bytes)
        return data.reshape(-1, *self.shape[1:])

    def load(self, limit: int | None = MAX_EXPANDED_BYTES) -> Array:
        if self._whole is None:
            if limit and self._nbytes > limit:
                raise MalformedError(f"an array of shape {self.shape} is past the limit of 2 GiB")
            order: Any = "F" if self._fortran else "C"
            self._whole = self._read(0, self._nbytes).reshape(self.shape, order=order)
        return self._whole

    def pickle(self) -> bytes:
        """The bytes of an array of objects."""
        if self.size > MAX_EXPANDED_BYTES:
            raise MalformedError(f"an array of shape {self.shape} is past the limit of 2 GiB")
        return self._stream.read()

    def drain(self) -> None:
        """Read on to the end, since only there does a zip member's checksum get checked."""
        if self._stream.tell() > self._start:
            while self._stream.read(BLOCK_BYTES):
                pass

    def _read(self, offset: int, size: int) -> Array:
        if self.dtype.hasobject:
            raise MalformedError("it holds pickled Python objects, which are never loaded")
        if isinstance(self._stream, io.BufferedReader):
            self._stream.seek(self._start + offset)
        elif self._start + offset < self._stream.tell():
            self._stream.seek(0)
        for position in range(self._stream.tell(), self._start + offset, BLOCK_BYTES):
            self._stream.read(min(self._start + offset - position, BLOCK_BYTES))
        if len(data := self._stream.read(size)) < size:
            raise DamagedError("an array is shorter than its archive states")
        return np.frombuffer(data, self.dtype) if size else np.zeros(0, self.dtype)


@contextmanager
def open_npz(file: File) -> Iterator[Arrays[NpyRows]]:
    """The arrays by key. Whatever goes wrong inside the block is reported against the file."""
    with blaming(file), ExitStack() as stack:
        archive = stack.enter_context(zipfile.ZipFile(stack.enter_context(file.open_seekable())))
        arrays: Arrays[NpyRows] = Arrays()
        for info in archive.infolist():
            if info.filename.endswith(".npy"):
                stream = stack.enter_context(archive.open(info))
                arrays[info.filename[:-4]] = NpyRows(stream, info.file_size)
        yield Arrays(arrays)
        for rows in arrays.values():
            rows.drain()


def npz_keys(file: File) -> set[str]:
    return {name.removesuffix(".npy") for name in file.zip_names}


def is_npz(file: File) -> bool:
    names = file.zip_names
    return file.suffix == ".npz" or (bool(names) and all(name.endswith(".npy") for name in names))
