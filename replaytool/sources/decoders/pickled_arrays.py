"""Safe replacements for the functions with which a pickle rebuilds NumPy arrays and tensors.

NumPy's own `__setstate__` methods trust their input, so `pickles` never lets a pickle call them.
It builds arrays with these functions instead, from parts that have been checked.
"""

import math
import re
from typing import Any

import numpy as np

from replaytool.fields import Array
from replaytool.sources.errors import MalformedError, RefusedError, shortened
from replaytool.wording import short_repr

_PLAIN_DTYPE = re.compile(r"[<>|=]?([biufcUSO]\d{0,6}|[Mm]8)")
_MAX_AXES = 64
# A tensor that repeats its storage's values is refused if it is past both of these limits.
_MAX_VIEW_EXPANSION = 256
_MAX_VIEW_BYTES = 256 << 20
# PyTorch names a dtype only if it has no storage class of its own.
_TENSOR_DTYPES = {"torch.uint16": "<u2", "torch.uint32": "<u4", "torch.uint64": "<u8"}


def described(value: Any) -> str:
    """Quote text from a pickle. Other values are only named, because a repr can be endless."""
    return short_repr(value) if isinstance(value, str) else f"of type {type(value).__name__}"


class Dtype:
    """A replacement for `numpy.dtype` that accepts only unstructured dtypes."""

    def __init__(self, code: Any, *flags: Any) -> None:
        if not isinstance(code, str) or not _PLAIN_DTYPE.fullmatch(code):
            raise RefusedError(f"it holds the dtype {described(code)}, which is not supported")
        self.value = np.dtype("O" if "O" in code else code)

    def restore(self, state: Any) -> None:
        """Take the byte order, and any unit of time, from the state for `dtype.__setstate__`."""
        if any(part is not None for part in state[2:5]):
            raise RefusedError("it holds a structured dtype")
        if self.value.kind in "Mm":
            unit, multiple = state[8][1][:2]
            unit = str(as_bytes(unit), "ascii")
            if unit != "generic":
                self.value = np.dtype(f"{self.value.kind}8[{multiple:d}{unit}]")
        self.value = self.value.newbyteorder(state[1])


def as_bytes(data: Any) -> Any:
    """Return raw bytes, which a Python 2 pickle gives as text."""
    return data.encode("latin-1") if isinstance(data, str) else data


def _check_sizes(sizes: Any) -> None:
    """Check a shape or strides before any arithmetic, in which a list would be repeated."""
    if len(sizes) > _MAX_AXES or not all(type(n) is int and 0 <= n < 1 << 63 for n in sizes):
        raise ValueError("an array has an impossible shape")


def num_items(shape: Any) -> int:
    """Return the number of items in an array of this shape, which may come from a pickle."""
    _check_sizes(shape)
    return int(math.prod(shape))


def from_bytes(
    data: Any, dtype: Dtype, shape: Any = (), order: Any = "C", axes: Any = None
) -> Array:
    """Return an array over raw bytes."""
    if dtype.value.hasobject:
        raise RefusedError("it builds an array of objects from raw bytes")
    flat = np.frombuffer(as_bytes(data), dtype.value)
    if isinstance(order, str) and order == "K":
        return flat.reshape(shape).transpose(axes)
    return flat.reshape(shape, order=order)


def scalar(dtype: Dtype, data: Any) -> Any:
    """Return a NumPy scalar. Empty text has a dtype of no bytes, which `frombuffer` rejects."""
    return from_bytes(data, dtype)[()] if dtype.value.itemsize else dtype.value.type()


def from_state(state: Any) -> Array:
    """Return the array that the state for `ndarray.__setstate__` describes."""
    shape, dtype, fortran, data = state[-4:]
    if not dtype.value.hasobject:
        return from_bytes(data, dtype, shape, "F" if fortran else "C")
    if not isinstance(data, list) or len(data) != num_items(shape):
        raise RefusedError("it builds an array of objects from raw bytes")
    return np.fromiter(data, object, len(data)).reshape(shape)


def unsupported_tensors(dtype_name: str) -> MalformedError:
    """Return the error for tensors of a dtype that NumPy does not have."""
    cause = f"the file holds {shortened(dtype_name)} tensors, which are not supported"
    return MalformedError(cause, "Save them as float32")


def tensor(
    storage: Array,
    offset: int,
    shape: Any,
    strides: Any,
    requires_grad: Any = False,
    hooks: Any = None,
    pending_operations: Any = None,
) -> Array:
    """Return a PyTorch tensor as a view of its storage, after checking that it stays in bounds."""
    if pending_operations:
        raise MalformedError(
            "the file holds a tensor that is marked as conjugated or negated",
            "Call .resolve_conj().resolve_neg() on it before you save it",
        )
    count = num_items(shape)
    _check_sizes(strides)
    _check_sizes([offset])
    last_index = offset + sum(
        (size - 1) * stride for size, stride in zip(shape, strides, strict=True)
    )
    is_flat = storage.ndim == 1 and storage.flags.c_contiguous and not storage.dtype.hasobject
    if not is_flat or (count and last_index >= storage.size):
        raise RefusedError("it holds a tensor that does not fit its storage")
    num_bytes = count * storage.itemsize
    if num_bytes > max(_MAX_VIEW_BYTES, _MAX_VIEW_EXPANSION * storage.nbytes):
        raise RefusedError(
            f"a tensor of shape {short_repr(shape)} expands {storage.nbytes:,} bytes to more than "
            f"both {_MAX_VIEW_EXPANSION} times their size and {_MAX_VIEW_BYTES >> 20} MiB",
            remedy="Call .contiguous() on the tensor before you save it, or leave it out",
        )
    byte_strides = [stride * storage.itemsize for stride in strides]
    return np.lib.stride_tricks.as_strided(storage[offset:], shape, byte_strides)


def tensor_of_dtype(storage: Array, *arguments: Any) -> Array:
    """Return a tensor whose storage is plain bytes, and whose dtype is among the arguments."""
    offset, shape, strides, requires_grad, hooks, dtype, *rest = arguments
    if dtype.name not in _TENSOR_DTYPES:
        raise unsupported_tensors(dtype.name)
    values = storage.view(_TENSOR_DTYPES[dtype.name])
    return tensor(values, offset, shape, strides, requires_grad, hooks, *rest)
