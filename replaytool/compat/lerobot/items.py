"""The items of a link to a store, and how PyTorch collates them without allocating memory."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data._utils.collate import default_collate_fn_map

from replaytool.fields import Array
from replaytool.reader.buffer_pool import BufferPool


class Memory:
    """Memory for frames, which is used again once nothing refers to it. It pickles as empty.

    Fresh memory for a batch of large frames costs about half as much time as decoding them.
    """

    def __init__(self) -> None:
        self._pools: dict[str, BufferPool] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Memory, ()

    def array(self, purpose: str, shape: tuple[int, ...]) -> Array:
        """Return an uninitialised uint8 array."""
        pool = self._pools.setdefault(purpose, BufferPool((), np.dtype(np.uint8)))
        lent = pool.lend(np.broadcast_to(0, shape))
        return np.empty(shape, np.uint8) if lent is None else lent


class Item(dict[str, Any]):
    """An item. It has a type of its own so that PyTorch collates it with `_collate`."""

    def __init__(
        self, values: Iterable[tuple[str, Any]] = (), memory: Memory | None = None
    ) -> None:
        super().__init__(values)
        self.memory = memory or Memory()

    def __reduce__(self) -> tuple[Any, ...]:
        return OrderedDict, (), None, None, iter(self.items())  # which `torch.load` trusts


def _collate(items: Sequence[Item], *, collate_fn_map: Any = None) -> dict[str, Any]:
    """Return what PyTorch's `default_collate` would, but stack frames in reused memory.

    A worker leaves them to PyTorch, which stacks them straight into shared memory.
    """
    is_worker = torch.utils.data.get_worker_info() is not None
    batch = {}
    for key, first in items[0].items():
        values = [item[key] for item in items]
        is_frame = type(first) is torch.Tensor and first.dtype == torch.uint8 and first.is_cpu
        if is_frame and not is_worker:
            stacked = items[0].memory.array(f"stacked {key}", (len(values), *first.shape))
            batch[key] = torch.stack(values, out=torch.from_numpy(stacked))
        else:
            batch[key] = torch.utils.data.default_collate(values)
    return batch


default_collate_fn_map[Item] = _collate
