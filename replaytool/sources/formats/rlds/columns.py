"""Turn a feature's flat list of values into an array with one row for each step.

An RLDS record holds only flat lists of floats, integers or byte strings. The feature's `Leaf`, from
features.json, gives the real dtype and shape. The arrays that `column` returns to `episodes.py`
read and decode their rows only when they are sliced.
"""

import math
import zlib
from functools import partial

import numpy as np

from replaytool.fields import Array
from replaytool.sources.containers.base import Contents
from replaytool.sources.containers.encoded import decoded
from replaytool.sources.decoders import images
from replaytool.sources.decoders.rows import AnyRows, row_bytes
from replaytool.sources.decoders.views import View
from replaytool.sources.errors import MalformedError
from replaytool.sources.formats.rlds.features import STEPS, Leaf
from replaytool.sources.formats.rlds.records import BYTES, FLOATS, INTEGERS, ValueList
from replaytool.wording import counted, short_repr

_PILLOW_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}  # by the number of channels
_LIST_CONTENTS = {BYTES: "byte strings", FLOATS: "floats", INTEGERS: "integers"}


def column(leaf: Leaf, values: ValueList, keeps_jpeg: bool) -> AnyRows:
    """Return a feature's values as rows. `keeps_jpeg` is as in `Options`."""
    if leaf.kind != "array" or leaf.encoding != "none":
        expected_kind = BYTES
    elif leaf.dtype.startswith("float"):
        expected_kind = FLOATS
    else:
        expected_kind = INTEGERS
    if len(values) and values.kind != expected_kind:
        raise _mismatch(leaf, f"is stored as {_LIST_CONTENTS[values.kind]}")
    rows: AnyRows
    if leaf.kind == "image":
        rows = _images(leaf, values, keeps_jpeg and not leaf.lengths)
    elif leaf.kind == "text" and leaf.path[0] == STEPS:
        # Some datasets declare a camera's image files as strings.
        rows = decoded(Contents({leaf.key: _Tensor(leaf, values)}))[leaf.key]
    else:
        rows = _Tensor(leaf, values)
    return _in_sequences(leaf, rows) if leaf.lengths else rows


def check_lengths(leaf: Leaf, stated: int, values: ValueList) -> None:
    """Raise an error unless a record's list of the lengths of sequences has only `stated`."""
    if len(values) and (values.numbers(0, len(values)) != stated).any():
        raise _mismatch(leaf, f"has a sequence whose length is not {stated:,}")


def _in_sequences(leaf: Leaf, items: AnyRows) -> View:
    """Return rows that each hold the consecutive items of a sequence of fixed length."""
    size = math.prod(leaf.lengths)
    num_rows, remainder = divmod(items.shape[0], size)
    if remainder:
        raise _mismatch(leaf, f"has {counted(items.shape[0], 'item')}, which leaves a row short")
    shape = *leaf.lengths, *items.shape[1:]

    def read(rows: slice) -> Array:
        return np.asarray(items[rows.start * size : rows.stop * size]).reshape(-1, *shape)

    return View((num_rows, *shape), items.dtype, read)


class _Tensor:
    """The rows of a numeric or text feature."""

    def __init__(self, leaf: Leaf, values: ValueList) -> None:
        self._leaf = leaf
        self._values = values
        self._values_per_row = math.prod(leaf.shape) if leaf.encoding == "none" else 1
        num_rows, remainder = divmod(len(values), self._values_per_row)
        if remainder:
            raise _mismatch(leaf, f"has {counted(len(values), 'value')}, which leaves a row short")
        self.shape = (num_rows, *leaf.shape)
        self.dtype = np.dtype(leaf.dtype)

    def __getitem__(self, rows: slice) -> Array:
        start, stop = (row * self._values_per_row for row in rows.indices(self.shape[0])[:2])
        if self._leaf.kind == "text":
            flat = np.array(self._values.strings(slice(start, stop)), object)
        elif self._leaf.encoding == "none":
            flat = self._cast(self._values.numbers(start, stop))
        else:
            data = b"".join(map(self._unpack_row, self._values.strings(slice(start, stop))))
            flat = np.frombuffer(data, self.dtype)
        return flat.reshape(-1, *self.shape[1:])

    def _cast(self, values: Array) -> Array:
        """Cast float32 or int64 values to the declared dtype, and check that a smaller one fits."""
        cast = values.astype(self.dtype, copy=False)
        may_change = self.dtype.itemsize < values.itemsize
        if may_change and not np.array_equal(cast, values, equal_nan=self.dtype.kind == "f"):
            raise _mismatch(self._leaf, "has values that its dtype cannot hold")
        return cast

    def _unpack_row(self, data: bytes) -> bytes:
        """Return the raw bytes of a row that was saved as a byte string, perhaps compressed."""
        size = row_bytes(self)
        if self._leaf.encoding == "zlib":
            try:
                # One byte more than a row shows that it is too long, without expanding all of it.
                data = zlib.decompressobj().decompress(data, size + 1)
            except zlib.error:
                raise _mismatch(self._leaf, "is not compressed with zlib") from None
        if len(data) != size:
            raise _mismatch(self._leaf, f"has a row whose size is not {counted(size, 'byte')}")
        return data


def _images(leaf: Leaf, values: ValueList, keeps_jpeg: bool) -> images.Images:
    """Return the rows of an image feature. The first image gives any size that is not declared."""
    shape = leaf.shape
    if -1 in shape:
        first_shape: tuple[int, ...] = (1, 1, 1)
        if values:
            # A greyscale image has no axis of channels, so the 1 stands in for it.
            first_shape = (*images.layout_of(values.strings(slice(1))[0], "rlds")[0], 1)
        shape = tuple(first_shape[axis] if size < 0 else size for axis, size in enumerate(shape))
    if leaf.dtype == "float32":
        decode = _decode_float_image
    else:
        mode = _pillow_mode(shape) if leaf.dtype == "uint8" else None
        decode = partial(_decode_integer_image, mode=mode)
    dtype = np.dtype(leaf.dtype)
    return images.Images(
        leaf.key, (len(values), *shape), dtype, values.strings, decode, is_lazy=keeps_jpeg
    )


def _pillow_mode(shape: tuple[int, ...]) -> str | None:
    return _PILLOW_MODES.get(shape[2] if len(shape) > 2 else 1)


def _decode_integer_image(file: bytes, mode: str | None) -> Array:
    """Decode an image. As in TFDS, an 8-bit image is converted to the declared channels, `mode`.

    An image with more bits is not converted, so it must already have those channels.
    """
    image = images.decode(file, "rlds")
    if mode and image.dtype in (np.uint8, bool):
        has_mode = image.dtype == np.uint8 and _pillow_mode(image.shape) == mode
        return image if has_mode else images.decode(file, "rlds", mode)
    # Pillow gives 32 bits for a TIFF file of signed 16-bit numbers.
    return image.astype(np.uint16) if image.dtype == np.int32 and not mode else image


def _decode_float_image(file: bytes) -> Array:
    """Decode a float32 image, which TFDS saves as a PNG whose 4 channels are a float's bytes."""
    image = images.decode(file, "rlds")
    return image.view("<f4") if image.shape[2:] == (4,) else image


def _mismatch(leaf: Leaf, problem: str) -> MalformedError:
    """Return the error for a feature that is not as features.json describes it."""
    return MalformedError(
        f"{short_repr(leaf.key)} {problem}, although features.json describes it as {leaf.dtype} of "
        f"shape {short_repr((*leaf.lengths, *leaf.shape))}",
        "Use the features.json that was written with these shards",
    )
