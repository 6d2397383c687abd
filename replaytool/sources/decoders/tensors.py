"""Reading the files that `torch.save` writes as NumPy arrays, without importing PyTorch.

Such a file is a pickle in which each tensor refers to a *storage*, a flat buffer of values that is
saved outside the pickle. From PyTorch 1.6, the pickle and the storages are members of a zip
archive. In the older layout, they follow one another in one stream. `classes` is passed on to
`pickles.load`.
"""

import io
import zipfile
from functools import cache
from typing import IO, Any

import numpy as np

from replaytool.fields import Array
from replaytool.sources.base import MAX_EXPANDED_BYTES
from replaytool.sources.decoders import pickles
from replaytool.sources.decoders.pickled_arrays import unsupported_tensors
from replaytool.sources.errors import DamagedError, MalformedError, expecting, shortened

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
    "ComplexDouble": "<c16",
    "ComplexFloat": "<c8",
    "BFloat16": "<u2",  # NumPy has no such dtype, so `_values` widens these bits to float32
    "Untyped": "u1",  # each tensor names its own dtype
}


def member(archive: zipfile.ZipFile, name: str) -> IO[bytes]:
    """Open a member of a zip archive, unless it is both huge and implausibly well compressed."""
    info = archive.getinfo(name)
    if info.file_size > max(MAX_EXPANDED_BYTES, _MAX_ZIP_RATIO * info.compress_size):
        raise MalformedError(
            f"the member {shortened(name)} expands to {info.file_size:,} bytes, which is past the "
            f"limit of 2 GiB for data that is compressed more than {_MAX_ZIP_RATIO} times",
            "If you trust the file, pack it again without compression",
        )
    return archive.open(info)


def _dtype(kind: str) -> str:
    """Return the NumPy dtype for the name of a storage class, such as "torch.FloatStorage"."""
    name = kind.rpartition(".")[2].removesuffix("Storage")
    if name not in _DTYPES:
        raise unsupported_tensors(name)
    return _DTYPES[name]


def _values(data: bytes, kind: str) -> Array:
    """Return the values in the bytes of a storage."""
    values = np.frombuffer(data, _dtype(kind))
    if not kind.endswith("BFloat16Storage"):
        return values
    bits = values.astype(np.uint32)
    bits <<= 16  # a bfloat16 is the upper half of a float32
    return bits.view(np.float32)


@expecting("a PyTorch archive")
def load_zip(stream: IO[bytes], classes: str = "") -> Any:
    """Return the object in a file of PyTorch's zip layout."""
    with zipfile.ZipFile(stream) as archive:
        [name] = [name for name in archive.namelist() if name.endswith("/data.pkl")]
        folder = name.removesuffix("data.pkl")
        if f"{folder}byteorder" in archive.namelist():
            with member(archive, f"{folder}byteorder") as order:
                if order.read(3) == b"big":
                    raise MalformedError(
                        "the file was saved on a big-endian machine, which is not supported",
                        "Load it with PyTorch on this machine, and save it again",
                    )

        @cache
        def storage(kind: str, key: str) -> Array:
            with member(archive, f"{folder}data/{key}") as data:
                return _values(data.read(), kind)

        with member(archive, name) as pickled:
            return pickles.load(pickled, lambda kind, key, count: storage(kind, key), classes)


@expecting("a PyTorch file")
def load_old(stream: IO[bytes], size: int, classes: str = "") -> Any:
    """Return the object in a file of PyTorch's older layout, whose length is `size` bytes.

    The file has five pickles, and then the bytes of each storage. So the tensors are first built
    over arrays of zeros, which are filled afterwards.
    """
    storages: dict[str, Array] = {}
    kinds: dict[str, str] = {}

    def storage(kind: str, key: str, count: int) -> Array:
        nonlocal size
        if key not in storages:
            size -= count * np.dtype(_dtype(kind)).itemsize
            if size < 0:
                raise DamagedError("it is shorter than its tensors")
            storages[key] = np.zeros(count, _values(b"", kind).dtype)
            kinds[key] = kind
        return storages[key]

    for _ in ("magic", "version", "system"):
        pickles.load(stream)
    saved = pickles.load(stream, storage, classes)
    for key in pickles.load(stream):
        if not isinstance(key, str):
            raise TypeError("a tensor's storage has no valid key")
        count = int.from_bytes(stream.read(8), "little")
        values = storages.pop(key)
        num_bytes = values.size * np.dtype(_dtype(kinds[key])).itemsize
        data = stream.read(num_bytes)
        if count != values.size or len(data) < num_bytes:
            raise DamagedError("it is shorter than its tensors")
        values[:] = _values(data, kinds[key])
    if storages:
        raise MalformedError("the file lacks the values of some of its tensors")
    return saved


def _load_embedded(data: bytes) -> Any:
    return load_old(io.BytesIO(data), len(data))


# Pass this as `functions` to `pickles.load`, to read tensors that `pickle.dump` saved. There, each
# storage is embedded as a whole file of the older layout.
IN_PICKLES = {"torch.storage._load_from_bytes": _load_embedded}
