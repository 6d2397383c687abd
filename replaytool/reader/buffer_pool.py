"""Memory for batches, reused once the caller has let go of it."""

import math
import weakref
from typing import Any

import numpy as np

from replaytool.fields import Array

# Copies run at half speed into a buffer that is off a cache line, and somewhat slower into one
# whose place in its page is just past that of the source rows, which often start a page.
_PAGE_BYTES, _PLACE_IN_PAGE = 4096, 1024
_SMALL_BYTES = 64 << 10
_KEPT = 3


class BufferPool:
    """Hands out arrays for one field.

    Fresh memory costs a page fault for every page, which is slower than the copy that fills it.
    So a few blocks are kept, and each is lent again when no array or tensor refers to it.
    """

    def __init__(self, row_shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self._row_shape = row_shape
        self._row_bytes = math.prod(row_shape) * dtype.itemsize
        self._dtype = dtype
        self._blocks: list[tuple[memoryview, weakref.ref[Array]]] = []

    def lend(self, rows: Array) -> Array | None:
        """Room for these rows, or None where NumPy's own allocation does as well."""
        size = rows.size * self._row_bytes
        if size <= _SMALL_BYTES:
            return None
        block = self._free_block(size)
        # The base of every view of `loan` is `loan` itself, so it outlives them all.
        loan = np.frombuffer(block, self._dtype, size // self._dtype.itemsize)
        self._blocks.append((block, weakref.ref(loan)))
        del self._blocks[:-_KEPT]
        return loan.reshape(rows.shape + self._row_shape)

    def _free_block(self, size: int) -> memoryview:
        # A block is off the list while it is examined, so two threads never get the same one.
        for _ in range(len(self._blocks)):
            try:
                block, loan = entry = self._blocks.pop()
            except IndexError:
                break
            if loan() is None and len(block) >= size:
                return block
            self._blocks.insert(0, entry)
        raw = np.empty(size + _PAGE_BYTES, np.uint8)
        skip = (_PLACE_IN_PAGE - raw.ctypes.data) % _PAGE_BYTES
        return raw[skip : skip + size].data
