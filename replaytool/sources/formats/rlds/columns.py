"""A feature's list of values, seen as the rows that `features.json` describes."""

import math
import zlib
from functools import partial

import numpy as np

from replaytool.fields import Array
from replaytool.sources.decoders import images
from replaytool.sources.decoders.rows import AnyRows, row_bytes
from replaytool.sources.errors import MalformedError
from replaytool.sources.formats.rlds.features import Leaf
from replaytool.sources.formats.rlds.records import BYTES, FLOATS, INTEGERS, ValueList

_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}


def column(leaf: Leaf, values: ValueList, is_lazy: bool) -> AnyRows:
    in_bytes = leaf.kind != "array" or leaf.encoding != "none"
    kind = BYTES if in_bytes else FLOATS if leaf.dtype.startswith("float") else INTEGERS
    if len(values) and values.kind != kind:
        raise _unlike_its_description(leaf, "is another kind of list")
    return _images(leaf, values, is_lazy) if leaf.kind == "image" else _Tensor(leaf, values)


class _Tensor:
    def __init__(self, leaf: Leaf, values: ValueList) -> None:
        self._leaf, self._values = leaf, values
        self._per_row = math.prod(leaf.shape) if leaf.encoding == "none" else 1
        count, spare = divmod(len(values), self._per_row)
        if spare:
            raise _unlike_its_description(leaf, f"has {len(values)} values")
        self.shape, self.dtype = (count, *leaf.shape), np.dtype(leaf.dtype)

    def __getitem__(self, rows: slice) -> Array:
        start, stop = (row * self._per_row for row in rows.indices(self.shape[0])[:2])
        if self._leaf.kind == "text":
            flat = np.array(self._values.strings(slice(start, stop)), object)
        elif self._leaf.encoding == "none":
            flat = self._narrowed(self._values.numbers(start, stop))
        else:
            data = b"".join(map(self._row, self._values.strings(slice(start, stop))))
            flat = np.frombuffer(data, self.dtype)
        return flat.reshape(-1, *self.shape[1:])

    def _narrowed(self, values: Array) -> Array:
        narrowed = values.astype(self.dtype, copy=False)
        may_change = self.dtype.itemsize < values.itemsize
        if may_change and not np.array_equal(narrowed, values, equal_nan=self.dtype.kind == "f"):
            raise _unlike_its_description(self._leaf, "has values that its dtype cannot hold")
        return narrowed

    def _row(self, data: bytes) -> bytes:
        size = row_bytes(self)
        if self._leaf.encoding == "zlib":
            try:
                data = zlib.decompressobj().decompress(data, size + 1)
            except zlib.error:
                raise _unlike_its_description(self._leaf, "is not zlib data") from None
        if len(data) != size:
            raise _unlike_its_description(self._leaf, "has a row of another size")
        return data


def _images(leaf: Leaf, values: ValueList, is_lazy: bool) -> images.Images:
    shape = leaf.shape
    if -1 in shape:
        found = (
            (*images.layout_of(values.strings(slice(1))[0], "rlds")[0], 1) if values else (1,) * 3
        )
        shape = tuple(found[axis] if size < 0 else size for axis, size in enumerate(shape))
    if leaf.dtype == "float32":
        other = _floats_in_png
    else:
        mode = _MODES.get((*shape, 1)[2]) if leaf.dtype == "uint8" else None
        other = partial(_integers, mode=mode)
    layout = (len(values), *shape), np.dtype(leaf.dtype)
    return images.Images(leaf.key, *layout, values.strings, other, is_lazy=is_lazy)


def _integers(file: bytes, mode: str | None) -> Array:
    """As in TFDS, an 8-bit image gets the channels that were declared. Deeper ones must fit."""
    image = images.decode(file, "rlds")
    if mode and image.dtype in (np.uint8, bool):
        is_right = image.dtype == np.uint8 and _MODES[(*image.shape, 1)[2]] == mode
        return image if is_right else images.decode(file, "rlds", mode)
    # Pillow gives 32 bits for a TIFF file of signed 16-bit numbers.
    return image.astype(np.uint16) if image.dtype == np.int32 and not mode else image


def _floats_in_png(file: bytes) -> Array:
    """Each pixel's four channels are the bytes of one number."""
    image = images.decode(file, "rlds")
    return image.view("<f4") if image.shape[2:] == (4,) else image


def _unlike_its_description(leaf: Leaf, how: str) -> MalformedError:
    cause = f"{leaf.key!r} {how}, and features.json says {leaf.dtype} {leaf.shape}"
    return MalformedError(cause, "Use the features.json that was written with these shards")
