"""Mapping an array's shards, and bounding how much of the maps stays resident."""

import mmap
import weakref
from collections.abc import Callable, Iterator
from typing import TypeAlias

from replaytool import system
from replaytool.errors import ReplayError
from replaytool.layout.arrays import ArraySpec
from replaytool.layout.shards import Shard

ShardLocation: TypeAlias = tuple[mmap.mmap, int]  # a shard's map, and where in that it begins

_GRANULE_BITS = 21  # touching one byte can bring a whole 2 MiB folio into the process
_GRANULE_BYTES = 1 << _GRANULE_BITS

# Every mapping that is alive. The kernel limits their number, and a process that has none left
# cannot even allocate, so a quarter are left to the rest of the program.
_mappings: weakref.WeakValueDictionary[tuple[int, int], mmap.mmap] = weakref.WeakValueDictionary()


def map_shards(array: ArraySpec, open_shard: Callable[[int], Shard]) -> list[ShardLocation]:
    """Every shard, read-only, or none where they cannot be mapped. A map ends with its last view.

    Where the system allows, they lie side by side. Only shards of whole pages can touch.
    """
    if not array.codec.is_plain or not array.rows:
        return []
    if len(_mappings) + array.num_shards >= system.max_mappings() * 3 // 4:
        return []
    stride, last = _rounded_up(array.shard_bytes, system.PAGE_BYTES), array.num_shards - 1
    needed = last * stride + array.rows_in_shard(last) * array.row_bytes
    # Linux aligns a range of whole granules, which lets it map huge pages of the cache.
    total = needed if needed < _GRANULE_BYTES else _rounded_up(needed, _GRANULE_BYTES)

    def files() -> Iterator[tuple[int, int]]:
        for number in range(array.num_shards):
            shard = open_shard(number)
            yield shard.fd, array.rows_in_shard(number) * array.row_bytes

    try:
        places = system.map_files(files(), stride, total)
    except ReplayError:
        raise
    except (OSError, OverflowError):
        return []
    for span, offset in places + [(places[-1][0], needed)] * (total > needed):
        _mappings[id(span), offset] = span
    return places


def _rounded_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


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
                    system.give_back(charged)
            self._touched.clear()
        self._touched |= granules
        self._spans[key] = weakref.ref(span)
