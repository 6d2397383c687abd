"""Sending a worker's batches to the main process through reusable shared memory.

PyTorch copies every tensor into new shared memory, and frees that when the tensor is dropped. For
camera frames, this takes longer than decoding them. Here, a worker keeps its blocks of shared
memory. A block's first byte says whether it is lent to the main process, which clears that byte
once nothing refers to the tensor.
"""

import weakref
from collections import deque
from typing import Any, NamedTuple

import torch

from replaytool import system
from replaytool.fields import Array

_MIN_BYTES = 1 << 20  # smaller tensors are sent in PyTorch's usual way
_HEADER_BYTES = 64  # keeps the values aligned
_MAX_BLOCKS = 32

_blocks: deque[torch.Tensor] = deque(maxlen=_MAX_BLOCKS)  # in a worker: the blocks that it has made
_borrowed: set[int] = set()  # in the main process: the addresses of the blocks to give back
# After a fork, either process may still need a tensor that the other drops.
system.around_forks(_borrowed.clear, lambda: None, _blocks.clear)


class OutgoingBatch(dict[Any, Any]):
    """A batch in a worker. It arrives in the main process as a plain dict."""

    def __copy__(self) -> "OutgoingBatch":
        return OutgoingBatch(self)  # a DataLoader copies it when it turns arrays into tensors

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, ([(key, _lent(value)) for key, value in self.items()],)


class _Loan(NamedTuple):
    """A tensor that has been copied into a block. Unpickling it gives the tensor."""

    block: torch.Tensor
    dtype: torch.dtype
    shape: torch.Size
    size: int

    def __reduce__(self) -> tuple[Any, ...]:
        return _borrow, tuple(self)


def _lent(value: Any) -> Any:
    """Return a large, ordinary tensor as a `_Loan`, and anything else as it is."""
    if type(value) is not torch.Tensor or value.layout != torch.strided or not value.is_cpu:
        return value
    size = value.numel() * value.element_size()
    is_special = value.requires_grad or value.is_quantized or value.is_nested
    if size < _MIN_BYTES or is_special or not value.is_contiguous():
        return value
    block = _free_block(_HEADER_BYTES + size)
    block[0] = 1
    block[_HEADER_BYTES : _HEADER_BYTES + size].view(value.dtype).copy_(value.view(-1))
    return _Loan(block, value.dtype, value.shape, size)


def _free_block(size: int) -> torch.Tensor:
    """Return a block that is not lent, and that has this many bytes or up to twice as many."""
    free = [(number, block) for number, block in enumerate(_blocks) if not block[0]]
    for _, block in free:
        if size <= len(block) <= 2 * size:
            return block
    if free:
        del _blocks[free[0][0]]  # so that batches of changing sizes do not pile up unused blocks
    block = torch.empty(size, dtype=torch.uint8)
    _blocks.append(block.share_memory_())  # type: ignore[no-untyped-call, unused-ignore]
    return block


def _borrow(block: torch.Tensor, dtype: torch.dtype, shape: torch.Size, size: int) -> torch.Tensor:
    """Return the tensor in a block, which is given back when the tensor and its views are gone."""
    memory = block.numpy()
    values = memory[_HEADER_BYTES : _HEADER_BYTES + size]
    _borrowed.add(system.address_of(memory))
    weakref.finalize(values, _give_back, memory).atexit = False
    return torch.from_numpy(values).view(dtype).view(shape)


def _give_back(memory: Array) -> None:
    address = system.address_of(memory)
    if address in _borrowed:
        _borrowed.discard(address)
        memory[0] = 0
