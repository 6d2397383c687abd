"""Memory-mapping of an array's files, and a limit on how much of the maps stays in memory.

An array is stored in several files, called shards. `map_shards` maps them next to each other, so
that `Column` can treat them as one NumPy array. `Residency` enforces the `max_resident_bytes` of
`open_store` for the arrays that are too large to stay in memory.
"""

import mmap
import weakref
from collections.abc import Callable, Iterator
from typing import TypeAlias

from replaytool import system
from replaytool.errors import ReplayError
from replaytool.layout.arrays import ArraySpec
from replaytool.layout.shards import Shard

# The mapping that holds a shard, and the byte offset at which the shard starts in it.
ShardLocation: TypeAlias = tuple[mmap.mmap, int]

# Touching one byte can bring a whole 2 MiB huge page into the process, so that is the unit here.
_HUGE_PAGE_BITS = 21
_HUGE_PAGE_BYTES = 1 << _HUGE_PAGE_BITS

# Every mapping that is alive. The kernel limits their number, and a process that has none left
# cannot even allocate memory, so a quarter of them are left for the rest of the program.
_mappings: weakref.WeakValueDictionary[tuple[int, int], mmap.mmap] = weakref.WeakValueDictionary()


def map_shards(array: ArraySpec, open_shard: Callable[[int], Shard]) -> list[ShardLocation]:
    """Map every shard read-only and return their locations, or return [] if that is not possible.

    Where the system allows, the shards are mapped side by side. There are still gaps between them
    unless a shard's size is a multiple of the page size. A mapping is closed with its last view.
    """
    if not array.codec.is_plain or not array.rows:
        return []
    if len(_mappings) + array.num_shards >= system.max_mappings() * 3 // 4:
        return []
    stride = _round_up(array.shard_bytes, system.PAGE_BYTES)
    last = array.num_shards - 1
    needed = last * stride + array.rows_in_shard(last) * array.row_bytes
    # Linux aligns a range that is a multiple of the huge page size, and can then map huge pages.
    total = needed if needed < _HUGE_PAGE_BYTES else _round_up(needed, _HUGE_PAGE_BYTES)

    def files() -> Iterator[tuple[int, int]]:
        for number in range(array.num_shards):
            shard = open_shard(number)
            yield shard.fd, array.rows_in_shard(number) * array.row_bytes

    try:
        locations = system.map_files(files(), stride, total)
    except ReplayError:
        raise  # some of these are also OSErrors, but positional reads would fail too
    except (OSError, OverflowError):
        return []
    for mapping, offset in locations:
        _mappings[id(mapping), offset] = mapping
    if total > needed:
        # The kernel counts the unused end of the range as one more mapping.
        mapping = locations[-1][0]
        _mappings[id(mapping), needed] = mapping
    return locations


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


class Residency:
    """A budget for the mapped pages that a store's views bring into memory.

    Once touched, mapped pages count in a process's resident memory (RSS), which looks just like a
    leak. Every view that is handed out is charged here, and when the budget is spent, the pages
    are released. That does not harm views that are still in use: the pages stay in the kernel's
    cache, and come back when they are touched.
    """

    def __init__(self, budget_bytes: int) -> None:
        self._max_pages = budget_bytes >> _HUGE_PAGE_BITS
        self._touched: set[tuple[int, int]] = set()
        self._charged: dict[int, weakref.ref[mmap.mmap]] = {}

    def charge(self, mapping: mmap.mmap, start: int, stop: int) -> None:
        """Count these bytes as resident. If they exceed the budget, release all pages first."""
        key = id(mapping)
        first, last = start >> _HUGE_PAGE_BITS, (stop - 1) >> _HUGE_PAGE_BITS
        pages = {(key, page) for page in range(first, last + 1)}
        if pages <= self._touched:
            return
        if len(self._touched) + len(pages) > self._max_pages:
            for reference in list(self._charged.values()):
                charged = reference()
                if charged is not None:
                    system.release_pages(charged)
            self._touched.clear()
        self._touched |= pages
        self._charged[key] = weakref.ref(mapping)
