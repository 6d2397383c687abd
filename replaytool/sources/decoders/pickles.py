"""A safe unpickler, which every format uses for pickled replays.

An ordinary pickle can run any code. This unpickler never imports a name that a pickle mentions. It
builds plain Python data and NumPy arrays, and represents an object of a class that the caller
allows by a `StandIn`, which only holds the object's state. Anything else raises `RefusedError`.

NumPy's own `__setstate__` methods trust their input, so a pickle never gets to call them. Arrays
are built here instead, from parts that have been checked.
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
from replaytool.sources.errors import RefusedError, expecting, shortened
from replaytool.version_errors import tolerating
from replaytool.wording import short_repr

ANY_CLASS = "(?s).*"  # the value of `classes` that gives every unknown name a stand-in
_PLAIN_DTYPE = re.compile(r"[<>|=]?[biufcUSO]\d{0,6}")
# Pickles use these types only as labels, such as the dtype of a tensor.
_TYPE_LABELS = re.compile(
    r"(numpy|torch)\.(u?int|float|bool|double|long|half)\w*|torch\.\w+Storage"
)

# Returns the flat array behind a PyTorch tensor, given its storage class, key and length.
Storages: TypeAlias = Callable[[str, str, int], Array]
# Safe replacements for the functions that a pickle may call, by their full names.
Functions: TypeAlias = Mapping[str, Callable[..., Any]]


class StandIn:
    """An inert record of a pickled object whose class is never loaded, or of a call never made.

    Attributes:
        name: The full name of the class or function.
        arguments: The positional arguments that it would have been called with.
        state: What `__setstate__` would have been given, usually a dict of attributes.
        items: The object's items, if it was a list.
        entries: The object's entries, if it was a dict.
    """

    name: ClassVar[str] = ""
    arguments: tuple[Any, ...]
    state: Any
    items: list[Any]
    entries: dict[Any, Any]

    def __new__(cls, *arguments: Any, **keywords: Any) -> "StandIn":
        instance = super().__new__(cls)
        instance.arguments = arguments
        instance.state = {}
        instance.items = []
        instance.entries = {}
        return instance

    def __call__(self, *arguments: Any) -> "StandIn":
        return type(self)(*arguments)

    def append(self, item: Any) -> None:
        self.items.append(item)

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries[key] = value


def _reconstruct_object(kind: Any, base: Any = None, state: Any = None) -> Any:
    """Replace `copyreg._reconstructor`, with which pickle protocols 0 and 1 create an object."""
    takes_state = isinstance(state, tuple) and kind not in _GLOBALS.values()
    instance = kind(*state) if takes_state else kind()
    if isinstance(instance, StandIn):
        if isinstance(state, list):
            instance.items = state
        elif isinstance(state, dict):
            instance.entries = state
    return instance


class _Dtype:
    """A replacement for `numpy.dtype` that accepts only unstructured dtypes."""

    def __init__(self, code: Any, *flags: Any) -> None:
        if not isinstance(code, str) or not _PLAIN_DTYPE.fullmatch(code):
            raise RefusedError(f"it holds the dtype {short_repr(code)}, which is not supported")
        self.value = np.dtype("O" if "O" in code else code)


class _ArrayPlaceholder:
    """An array that the pickle has created but not yet filled. `load_build` replaces it."""

    def __init__(self, *arguments: Any) -> None:
        pass


def _from_bytes(
    data: Any, dtype: _Dtype, shape: Any = (), order: Any = "C", axes: Any = None
) -> Array:
    """Return an array over raw bytes, which a Python 2 pickle gives as text."""
    if dtype.value.hasobject:
        raise RefusedError("it builds an array of objects from raw bytes")
    flat = np.frombuffer(data.encode("latin-1") if isinstance(data, str) else data, dtype.value)
    if order == "K":
        return flat.reshape(shape).transpose(axes)
    return flat.reshape(shape, order=order)


def _build_array(state: Any) -> Array:
    """Return the array that the state for `ndarray.__setstate__` describes."""
    shape, dtype, fortran, data = state[-4:]
    if not dtype.value.hasobject:
        return _from_bytes(data, dtype, shape, "F" if fortran else "C")
    if not isinstance(data, list) or len(data) != math.prod(shape):
        raise RefusedError("it builds an array of objects from raw bytes")
    return np.fromiter(data, object, len(data)).reshape(shape)


def _encode(text: str, encoding: str) -> bytes:
    """Replace `_codecs.encode`, with which pickle protocols up to 2 store bytes."""
    if encoding != "latin1":
        raise RefusedError(f"it asks for the text encoding {short_repr(encoding)}")
    return text.encode("latin-1")


def _safe_constructor(kind: type) -> Callable[..., Any]:
    """Return a constructor that only copies existing items, so that `bytes(10**12)` is empty."""

    def build(items: Any = (), *ignored: Any) -> Any:
        return kind(items if isinstance(items, list | tuple | bytes | dict) else ())

    return build


def _rebuild_tensor(storage: Array, offset: int, shape: Any, strides: Any, *ignored: Any) -> Array:
    """Return a PyTorch tensor as a view of its storage, after checking that it stays in bounds."""
    last_index = offset + sum(
        (size - 1) * stride for size, stride in zip(shape, strides, strict=True)
    )
    fits = min(offset, *shape, *strides, 0) == 0 and (0 in shape or last_index < storage.size)
    if not fits or math.prod(shape) > storage.size or storage.dtype.hasobject:
        raise RefusedError("it holds a tensor that does not fit its storage")
    flat = np.ascontiguousarray(storage).reshape(-1)[offset:]
    return np.lib.stride_tricks.as_strided(flat, shape, [s * flat.itemsize for s in strides])


# The names that any pickle may use, each with the function that is called in its place.
_GLOBALS: dict[str, Callable[..., Any]] = {
    "numpy.dtype": _Dtype,
    "numpy.ndarray": _ArrayPlaceholder,
    "numpy.core.multiarray._reconstruct": _ArrayPlaceholder,
    "numpy.core.multiarray.scalar": lambda dtype, data: _from_bytes(data, dtype)[()],
    "numpy.core.numeric._frombuffer": _from_bytes,
    "_codecs.encode": _encode,
    "collections.OrderedDict": _safe_constructor(dict),
    "collections.defaultdict": lambda *factory: {},
    "collections.deque": _safe_constructor(list),
    "copyreg._reconstructor": _reconstruct_object,
    "builtins.set": _safe_constructor(list),
    "torch._utils._rebuild_parameter": lambda tensor, *rest: tensor,
    "torch.Size": _safe_constructor(tuple),
    "torch._utils._rebuild_tensor_v2": _rebuild_tensor,
    **{
        f"builtins.{kind.__name__}": _safe_constructor(kind)
        for kind in (list, tuple, dict, bytes, bytearray)
    },
}
# Harmless names that always get a stand-in.
_INERT = {f"builtins.{name}" for name in ("int", "float", "bool", "object")} | {"torch.device"}


class _Unpickler(pickle._Unpickler):
    """The restricted unpickler.

    It extends the pure-Python unpickler, because only that one lets an opcode be replaced. The C
    one also trusts the sizes in a file, so four bytes can make it allocate tens of gigabytes.
    """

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
        self._classes = classes
        self._functions = {**_GLOBALS, **functions}

    def find_class(self, module: str, name: str) -> Any:
        full_name = f"{module}.{name}".replace("numpy._core.", "numpy.core.")
        full_name = full_name.replace("__builtin__.", "builtins.").replace("copy_reg.", "copyreg.")
        if full_name in self._functions:
            return self._functions[full_name]
        if (
            full_name in _INERT
            or _TYPE_LABELS.fullmatch(full_name)
            or re.fullmatch(self._classes, full_name)
        ):
            return type("StandIn", (StandIn,), {"name": full_name})
        requested = shortened(f"{module}.{name}")
        raise RefusedError(f"it asks for {requested}, and a replay may not run code")

    def get_extension(self, code: int) -> None:
        raise RefusedError("it asks for a registered extension, and a replay may not run code")

    def persistent_load(self, reference: Any) -> Array:
        if self._storages is None or reference[0] != "storage":
            raise RefusedError("its pickle refers to data that is stored elsewhere")
        return self._storages(reference[1].name, reference[2], reference[4])

    def load_build(self) -> None:
        """Handle the BUILD opcode, which sets an object's state, without calling `__setstate__`."""
        state = self.stack.pop()
        target = self.stack[-1]
        if isinstance(target, _ArrayPlaceholder):
            built = _build_array(state)
            self.stack[-1] = built
            # The placeholder was memoised just after it was made, so search from the end.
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
        """Handle the BYTEARRAY8 opcode without allocating the stated size before it is read."""
        (size,) = struct.unpack("<Q", self.read(8))
        data = self.read(size) if size <= MAX_EXPANDED_BYTES else b""
        if len(data) != size:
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
    """Unpickle the next value in a stream, without running any of its code.

    `storages` supplies the data of PyTorch tensors. `functions` adds safe replacements for more
    names. A name that matches the regular expression `classes` gets a `StandIn`, and any other
    unknown name is refused.
    """
    with expecting("a pickle"):
        return _Unpickler(stream, storages, classes, functions or {}).load()


def beginning(data: bytes) -> list[Any]:
    """Return the objects that the first bytes of a pickle build, for recognising a format.

    If the pickle is incomplete, these are the pieces that it had not yet put together.
    """
    unpickler = _Unpickler(io.BytesIO(data), None, ANY_CLASS, {})
    with tolerating(Exception):
        return [unpickler.load()]
    return [item for level in (*unpickler.metastack, unpickler.stack) for item in level]


def loads(data: bytes) -> Any:
    """Unpickle bytes that hold only plain data and NumPy arrays."""
    return load(io.BytesIO(data))


def attributes(value: Any) -> Mapping[str, Any]:
    """Return the attributes of a `StandIn`, or an empty dict for any other value."""
    return value.state if isinstance(value, StandIn) and isinstance(value.state, dict) else {}
