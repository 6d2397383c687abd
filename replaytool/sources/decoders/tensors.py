"""What `torch.save` writes, in its zip form and its older one, read without PyTorch."""

import io
import zipfile
from functools import cache
from typing import IO, Any

import numpy as np

from replaytool.fields import Array
from replaytool.sources.base import MAX_EXPANDED_BYTES
from replaytool.sources.decoders import pickles
from replaytool.sources.errors import DamagedError, MalformedError, expecting

OLD_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_MAX_ZIP_RATIO = 100
_DTYPES = {
    "Double": "<f8",
    "Float": "<f4",
    "Half": "<f2",
    "Long": "<i8",
    "Int": "<i4",
    "Short": "<i2",
    "Char": "i1",
    "Byte": "u1",
    "Bool": "?",
}


def member(archive: zipfile.ZipFile, name: str) -> IO[bytes]:
    info = archive.getinfo(name)
    if info.file_size > max(MAX_EXPANDED_BYTES, _MAX_ZIP_RATIO * info.compress_size):
        raise MalformedError(f"{name} expands to {info.file_size} bytes, which is past the limit")
    return archive.open(info)


def _dtype(kind: str) -> str:
    name = kind.removeprefix("torch.").removeprefix("cuda.").removesuffix("Storage")
    if name not in _DTYPES:
        raise MalformedError(f"holds {name} tensors, which NumPy lacks", "Save them as float32")
    return _DTYPES[name]


@expecting("PyTorch's archive")
def load_zip(stream: IO[bytes], classes: str = "") -> Any:
    with zipfile.ZipFile(stream) as archive:
        [name] = [name for name in archive.namelist() if name.endswith("/data.pkl")]

        @cache
        def storage(kind: str, key: str, count: int) -> Array:
            with member(archive, f"{name.removesuffix('.pkl')}/{key}") as data:
                return np.frombuffer(data.read(), _dtype(kind))

        with member(archive, name) as pickled:
            return pickles.load(pickled, storage, classes)


@expecting("PyTorch's file")
def load_old(stream: IO[bytes], size: int, classes: str = "") -> Any:
    """Five pickles, and then the bytes of each storage. `size` is that of the stream."""
    storages: dict[str, Array] = {}

    def storage(kind: str, key: str, count: int) -> Array:
        nonlocal size
        if key not in storages:
            if (size := size - count * np.dtype(_dtype(kind)).itemsize) < 0:
                raise DamagedError("it is shorter than its tensors")
            storages[key] = np.zeros(count, _dtype(kind))
        return storages[key]

    for _ in ("magic", "version", "system"):
        pickles.load(stream)
    saved = pickles.load(stream, storage, classes)
    for key in pickles.load(stream):
        count, values = int.from_bytes(stream.read(8), "little"), storages.pop(key)
        if count != values.size or len(data := stream.read(values.nbytes)) < values.nbytes:
            raise DamagedError("it is shorter than its tensors")
        values[:] = np.frombuffer(data, values.dtype)
    if storages:
        raise MalformedError("it lacks the values of some of its tensors")
    return saved


def _embedded(data: bytes) -> Any:
    return load_old(io.BytesIO(data), len(data))


# In a plain pickle, each tensor's storage is a whole file of the older form.
IN_PICKLES = {"torch.storage._load_from_bytes": _embedded}
