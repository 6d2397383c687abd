"""Mapping an array's shards side by side, and bounding how much of the maps stays resident."""

import ctypes
import mmap
import os
import weakref
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from replaytool.layout.arrays import ArraySpec
from replaytool.layout.shards import Shard
from replaytool.system import max_mappings

_MAP_FIXED = 0x10  # the same on Linux, macOS and the BSDs; Python does not export it
_GRANULE_BITS = 21  # touching one byte can bring a whole 2 MiB folio into the process
_GRANULE_BYTES = 1 << _GRANULE_BITS


# Every mapping that is alive, by its address. The kernel limits their number, and a process that
# has none left cannot even allocate, so a quarter are left to the rest of the program.
_mappings: weakref.WeakValueDictionary[int, mmap.mmap] = weakref.WeakValueDictionary()


def shard_stride(array: ArraySpec) -> int:
    """How far apart shards are mapped. Only shards of whole pages can touch."""
    return -(-array.shard_bytes // mmap.PAGESIZE) * mmap.PAGESIZE


def map_shards(array: ArraySpec, open_shard: Callable[[int], Shard]) -> mmap.mmap | None:
    """One read-only range that holds every shard, or None where it cannot be mapped.

    The range is reserved first and each shard is mapped over its place. No descriptor stays
    open, and the whole range is unmapped when its last view dies.
    """
    if not array.codec.is_plain or not array.rows:
        return None
    stride, last = shard_stride(array), array.num_shards - 1
    needed = last * stride + array.rows_in_shard(last) * array.row_bytes
    # Linux aligns a reservation of whole granules, which lets it map huge pages of the cache.
    reserved = needed if needed < _GRANULE_BYTES else -(-needed // _GRANULE_BYTES) * _GRANULE_BYTES
    if len(_mappings) + array.num_shards >= max_mappings() * 3 // 4:
        return None
    try:
        span = mmap.mmap(-1, reserved, mmap.MAP_PRIVATE, mmap.PROT_READ)
    except (OSError, OverflowError):
        return None
    base = np.frombuffer(span, np.uint8).ctypes.data
    for number in range(array.num_shards):
        shard, address = open_shard(number), base + number * stride
        size = array.rows_in_shard(number) * array.row_bytes
        flags = mmap.MAP_SHARED | _MAP_FIXED
        if _libc_mmap()(address, size, mmap.PROT_READ, flags, shard.fd, 0) != address:
            return None
        _mappings[address] = span
    if reserved > needed:
        _mappings[base + needed] = span
    return span


@cache
def _libc_mmap() -> Any:
    function = ctypes.CDLL(None).mmap
    function.restype = ctypes.c_void_p
    function.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
    return function


class Residency:
    """Keeps the pages touched through views within a budget.

    Mapped pages count in a process's RSS once touched, which looks just like a leak. Every view
    handed out is charged here, and when the budget is spent the pages are given back. That is
    harmless to views still held: the pages stay in the kernel's cache and return when touched.
    """

    def __init__(self, budget_bytes: int) -> None:
        self._limit = budget_bytes >> _GRANULE_BITS
        self._touched: set[tuple[int, int]] = set()
        self._spans: dict[int, weakref.ref[mmap.mmap]] = {}

    def charge(self, span: mmap.mmap, start: int, stop: int) -> None:
        key = id(span)
        first, last = start >> _GRANULE_BITS, (stop - 1) >> _GRANULE_BITS
        granules = {(key, granule) for granule in range(first, last + 1)}
        if granules <= self._touched:
            return
        if len(self._touched) + len(granules) > self._limit:
            for reference in list(self._spans.values()):
                if (charged := reference()) is not None:
                    charged.madvise(mmap.MADV_DONTNEED)
            self._touched.clear()
        self._touched |= granules
        self._spans[key] = weakref.ref(span)


def will_need(fd: int, offset: int, size: int) -> None:
    """Ask the kernel to start reading a file's bytes, without waiting for them."""
    if hasattr(os, "posix_fadvise"):
        # Linux cuts each request down to the device's read-ahead window.
        step = 128 << 10
        for start in range(offset, offset + size, step):
            os.posix_fadvise(fd, start, min(step, offset + size - start), os.POSIX_FADV_WILLNEED)
