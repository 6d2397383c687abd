"""A pool of memory for the arrays of batches, reused once the caller has dropped a batch.

Each sampler has one pool for each stored field that it reads. This has nothing to do with
`ReplayBuffer`: a "buffer" here is only a block of bytes.
"""

import math
import weakref
from typing import Any

import numpy as np

from replaytool.fields import Array

# Copies run at half speed into a buffer that is not aligned to a cache line. They are also somewhat
# slower if the buffer's offset in its page is just past that of the source rows, which is often 0.
_PAGE_BYTES = 4096
_OFFSET_IN_PAGE = 1024
_SMALL_BYTES = 64 << 10
_MAX_BLOCKS = 3


class BufferPool:
    """A source of uninitialised arrays for the batches of one field.

    Fresh memory costs a page fault for every page, which is slower than the copy that fills it.
    So a few blocks are kept, and each is lent again when no array or tensor refers to it.
    """

    def __init__(self, row_shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self._row_shape = row_shape
        self._row_bytes = math.prod(row_shape) * dtype.itemsize
        self._dtype = dtype
        self._blocks: list[tuple[memoryview, weakref.ref[Array]]] = []

    def lend(self, rows: Array) -> Array | None:
        """Return an array to hold these rows, or None if it is too small to be worth pooling."""
        size = rows.size * self._row_bytes
        if size <= _SMALL_BYTES:
            return None
        block = self._free_block(size)
        # The base of every view of `loan` is `loan` itself, so it outlives them all.
        loan = np.frombuffer(block, self._dtype, size // self._dtype.itemsize)
        self._blocks.append((block, weakref.ref(loan)))
        del self._blocks[:-_MAX_BLOCKS]
        return loan.reshape(rows.shape + self._row_shape)

    def _free_block(self, size: int) -> memoryview:
        """Return an unused block of at least `size` bytes, from the pool or newly allocated."""
        # A block is off the list while it is examined, so two threads never get the same one.
        for _ in range(len(self._blocks)):
            try:
                entry = self._blocks.pop()
            except IndexError:
                break
            block, loan = entry
            if loan() is None and len(block) >= size:
                return block
            self._blocks.insert(0, entry)
        raw = np.empty(size + _PAGE_BYTES, np.uint8)
        skip = (_OFFSET_IN_PAGE - raw.ctypes.data) % _PAGE_BYTES
        return raw[skip : skip + size].data
