"""The one unpickler for replays. It builds plain data and inert stand-ins, and runs nothing.

No name in a pickle is ever imported. NumPy's own `__setstate__` methods trust their input, so
a pickle never gets to call them: arrays are built here, from parts that have been checked.
"""

import io
import math
import pickle
import re
import struct
from collections.abc import Callable, Mapping
from typing import IO, Any, ClassVar, TypeAlias

import numpy as np

from replaytool.fields import Array
from replaytool.sources.base import MAX_EXPANDED_BYTES
from replaytool.sources.errors import RefusedError, expecting
from replaytool.version_errors import tolerating

ANY_CLASS = "(?s).*"
_PLAIN_DTYPE = re.compile(r"[<>|=]?[biufcUSO]\d{0,6}")
_MARKERS = re.compile(r"(numpy|torch)\.(u?int|float|bool|double|long|half)\w*|torch\.\w+Storage")

Storages: TypeAlias = Callable[[str, str, int], Array]
Functions: TypeAlias = Mapping[str, Callable[..., Any]]


class StandIn:
    """Holds the state of an object whose class is never loaded, or a call that is never made."""

    name: ClassVar[str] = ""
    arguments: tuple[Any, ...]
    state: Any
    items: list[Any]  # if it was a list
    entries: dict[Any, Any]  # if it was a dict

    def __new__(cls, *arguments: Any, **keywords: Any) -> "StandIn":
        instance = super().__new__(cls)
        instance.arguments, instance.state, instance.items, instance.entries = arguments, {}, [], {}
        return instance

    def __call__(self, *arguments: Any) -> "StandIn":
        return type(self)(*arguments)

    def append(self, item: Any) -> None:
        self.items.append(item)

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries[key] = value


def _reconstructed(kind: Any, base: Any = None, state: Any = None) -> Any:
    """How the oldest protocols make an object."""
    made = kind(*state) if isinstance(state, tuple) and kind not in _GLOBALS.values() else kind()
    if isinstance(made, StandIn) and isinstance(state, list | dict):
        made.items, made.entries = (state, {}) if isinstance(state, list) else ([], state)
    return made


class _Dtype:
    def __init__(self, code: Any, *flags: Any) -> None:
        if not isinstance(code, str) or not _PLAIN_DTYPE.fullmatch(code):
            raise RefusedError(f"it holds the dtype {code!r}, which is not a plain one")
        self.value = np.dtype("O" if "O" in code else code)


class _Unbuilt:
    """An array that the pickle has announced and not yet filled."""

    def __init__(self, *arguments: Any) -> None:
        pass


def _from_bytes(
    data: Any, dtype: _Dtype, shape: Any = (), order: Any = "C", axes: Any = None
) -> Array:
    if dtype.value.hasobject:
        raise RefusedError("it builds an array of objects from raw bytes")
    flat = np.frombuffer(data.encode("latin-1") if isinstance(data, str) else data, dtype.value)
    if order == "K":
        return flat.reshape(shape).transpose(axes)
    return flat.reshape(shape, order=order)


def _build_array(state: Any) -> Array:
    shape, dtype, fortran, data = state[-4:]
    if not dtype.value.hasobject:
        return _from_bytes(data, dtype, shape, "F" if fortran else "C")
    if not isinstance(data, list) or len(data) != math.prod(shape):
        raise RefusedError("it builds an array of objects from raw bytes")
    return np.fromiter(data, object, len(data)).reshape(shape)


def _encode(text: str, encoding: str) -> bytes:
    if encoding != "latin1":
        raise RefusedError(f"it asks for the codec {encoding!r}")
    return text.encode("latin-1")


def _copy_of(kind: type) -> Callable[..., Any]:
    """A constructor that takes existing items only, and never a size."""

    def build(items: Any = (), *ignored: Any) -> Any:
        return kind(items if isinstance(items, list | tuple | bytes | dict) else ())

    return build


def _tensor(storage: Array, offset: int, shape: Any, strides: Any, *ignored: Any) -> Array:
    reach = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    fits = min(offset, *shape, *strides, 0) == 0 and (0 in shape or reach < storage.size)
    if not fits or math.prod(shape) > storage.size or storage.dtype.hasobject:
        raise RefusedError("it holds a tensor that does not fit its storage")
    flat = np.ascontiguousarray(storage).reshape(-1)[offset:]
    return np.lib.stride_tricks.as_strided(flat, shape, [s * flat.itemsize for s in strides])


_GLOBALS: dict[str, Callable[..., Any]] = {
    "numpy.dtype": _Dtype,
    "numpy.ndarray": _Unbuilt,
    "numpy.core.multiarray._reconstruct": _Unbuilt,
    "numpy.core.multiarray.scalar": lambda dtype, data: _from_bytes(data, dtype)[()],
    "numpy.core.numeric._frombuffer": _from_bytes,
    "_codecs.encode": _encode,
    "collections.OrderedDict": _copy_of(dict),
    "collections.defaultdict": lambda *factory: {},
    "collections.deque": _copy_of(list),
    "copyreg._reconstructor": _reconstructed,
    "builtins.set": _copy_of(list),
    "torch._utils._rebuild_parameter": lambda tensor, *rest: tensor,
    "torch.Size": _copy_of(tuple),
    "torch._utils._rebuild_tensor_v2": _tensor,
    **{
        f"builtins.{kind.__name__}": _copy_of(kind)
        for kind in (list, tuple, dict, bytes, bytearray)
    },
}
_INERT = {f"builtins.{name}" for name in ("int", "float", "bool", "object")} | {"torch.device"}


# The Python unpickler, because only there can an opcode be replaced. The C one also trusts
# sizes in the file, and can be made to allocate tens of gigabytes by four bytes.
class _Unpickler(pickle._Unpickler):
    dispatch = dict(pickle._Unpickler.dispatch)  # noqa: RUF012
    stack: list[Any]
    metastack: list[list[Any]]
    read: Callable[[int], bytes]
    memo: dict[int, Any]

    def __init__(
        self, stream: IO[bytes], storages: Storages | None, classes: str, functions: Functions
    ) -> None:
        super().__init__(stream, encoding="latin1")
        self._storages = storages
        self._classes, self._functions = classes, {**_GLOBALS, **functions}

    def find_class(self, module: str, name: str) -> Any:
        full = f"{module}.{name}".replace("numpy._core.", "numpy.core.")
        full = full.replace("__builtin__.", "builtins.").replace("copy_reg.", "copyreg.")
        if full in self._functions:
            return self._functions[full]
        if full in _INERT or _MARKERS.fullmatch(full) or re.fullmatch(self._classes, full):
            return type("StandIn", (StandIn,), {"name": full})
        raise RefusedError(f"it asks for {module}.{name}, and a replay may not run code")

    def get_extension(self, code: int) -> None:
        raise RefusedError("it asks for a registered extension, and a replay may not run code")

    def persistent_load(self, reference: Any) -> Array:
        if self._storages is None or reference[0] != "storage":
            raise RefusedError("it refers to something outside itself")
        return self._storages(reference[1].name, reference[2], reference[4])

    def load_build(self) -> None:
        state, target = self.stack.pop(), self.stack[-1]
        if isinstance(target, _Unbuilt):
            # The placeholder was memoised just after it was made, so look from the end.
            self.stack[-1] = built = _build_array(state)
            slot = next((key for key in reversed(self.memo) if self.memo[key] is target), None)
            if slot is not None:
                self.memo[slot] = built
        elif isinstance(target, _Dtype):
            if any(part is not None for part in state[2:5]):
                raise RefusedError("it holds a structured dtype")
            target.value = target.value.newbyteorder(state[1])
        elif isinstance(target, StandIn):
            target.state = state
        elif not isinstance(target, dict):  # an OrderedDict's own attributes are of no interest
            raise RefusedError(f"it sets the state of a {type(target).__name__}")

    def load_bytearray8(self) -> None:
        (size,) = struct.unpack("<Q", self.read(8))
        if size > MAX_EXPANDED_BYTES or len(data := self.read(size)) != size:
            raise pickle.UnpicklingError(f"an array of {size} bytes is cut off, or past the limit")
        self.stack.append(data)

    dispatch[pickle.BUILD[0]] = load_build  # type: ignore[assignment]
    dispatch[pickle.BYTEARRAY8[0]] = load_bytearray8  # type: ignore[assignment]


def load(
    stream: IO[bytes],
    storages: Storages | None = None,
    classes: str = "",
    functions: Functions | None = None,
) -> Any:
    """Unpickle data. `storages` gives a PyTorch storage by its class, key and length.

    `functions` are our own, for more names. Names that fit the pattern `classes` get a stand-in.
    Other unknown ones are refused.
    """
    with expecting("a pickle"):
        return _Unpickler(stream, storages, classes, functions or {}).load()


def beginning(data: bytes) -> list[Any]:
    """What the first bytes of a pickle build: the objects that are not yet put together."""
    unpickler = _Unpickler(io.BytesIO(data), None, ANY_CLASS, {})
    with tolerating(Exception):
        return [unpickler.load()]
    return [item for level in (*unpickler.metastack, unpickler.stack) for item in level]


def loads(data: bytes) -> Any:
    return load(io.BytesIO(data))


def attributes(value: Any) -> Mapping[str, Any]:
    """The attributes of a stand-in, and none for anything else."""
    return value.state if isinstance(value, StandIn) and isinstance(value.state, dict) else {}
