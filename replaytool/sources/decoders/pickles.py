"""A safe unpickler, which every format uses for pickled replays.

An ordinary pickle can run any code. This unpickler never imports a name that a pickle mentions. It
builds plain Python data and NumPy arrays, and represents an object of a class that the caller
allows by a `StandIn`, which only holds the object's state. Anything else raises `RefusedError`.

It also reads the files of `joblib.dump`, in which each array's bytes interrupt the pickle.

A pickle can refer to one object many times, so a few bytes can ask for endless hashing or copying.
That work is charged to a budget, which grows with the number of bytes that have been read.
"""

import datetime
import io
import pickle
import re
import struct
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from itertools import islice
from typing import IO, Any, ClassVar, TypeAlias

import numpy as np

from replaytool.fields import Array
from replaytool.sources.decoders import pickled_arrays
from replaytool.sources.decoders.pickled_arrays import Dtype, as_bytes, described
from replaytool.sources.errors import DamagedError, RefusedError, expecting, shortened
from replaytool.version_errors import tolerating

ANY_CLASS = "(?s).*"  # the value of `classes` that gives every unknown name a stand-in
_MAX_KEY_DEPTH = 32
# The budget is counted in items that are hashed or copied.
_MIN_BUDGET = 1024
_BUDGET_PER_BYTE = 32
_KEY_ITEM_COST = 8  # checking an item of a key is much slower than copying one
_COPIED_TYPES = frozenset((list, tuple, dict, str, bytes, bytearray))
# Pickles use these types only as labels, such as the dtype of a tensor.
_TYPE_LABELS = re.compile(
    r"(numpy|torch)\.(u?int|float|bool|double|long|half)\w*|torch\.(storage\.)?\w+Storage"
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

    def restore(self, state: Any, spend: Callable[[int], None]) -> None:
        """Keep the state. A subclass that decodes it must `spend` the number of items it makes."""
        self.state = state


@lru_cache(maxsize=256)
def _stand_in_class(name: str) -> type[StandIn]:
    return type("StandIn", (StandIn,), {"name": name})


def _reconstruct_object(kind: Any, base: Any = None, state: Any = None) -> Any:
    """Replace `copyreg._reconstructor`, with which pickle protocols 0 and 1 create an object."""
    takes_state = isinstance(state, tuple) and isinstance(kind, type) and issubclass(kind, StandIn)
    instance = kind(*state) if takes_state else kind()
    if isinstance(instance, StandIn):
        if isinstance(state, list):
            instance.items = state
        elif isinstance(state, dict):
            instance.entries = state
    return instance


class _ArrayPlaceholder:
    """An array that the pickle has created but not yet filled. `load_build` replaces it."""

    memo_size = 0  # the number of objects that had been memoised before this one

    def __init__(self, *arguments: Any) -> None:
        pass


class _JoblibPlaceholder(_ArrayPlaceholder):
    """An array whose values follow its state in the file, outside the pickle's opcodes."""


def _datetime(data: Any, *zone: Any) -> Any:
    """Replace `datetime.datetime`. A time with a fixed offset from UTC is converted to UTC.

    A time in any other zone stays a `StandIn`, because its offset depends on the zone's rules.
    """
    year, month, day, hour, minute, second, fraction = struct.unpack(">H5B3s", as_bytes(data))
    month &= 127  # the top bit marks the hour that is repeated when clocks go back
    local = datetime.datetime(year, month, day, hour, minute, second)
    time = np.datetime64(local, "us") + np.timedelta64(int.from_bytes(fraction, "big"), "us")
    if not zone or zone[0].name == "pytz._UTC":
        return time
    if zone[0].name == "datetime.timezone":
        return time - np.timedelta64(datetime.timedelta(*zone[0].arguments[0].arguments), "us")
    return _stand_in_class("datetime.datetime")(data, *zone)


def _date(data: Any) -> Any:
    return np.datetime64(datetime.date(*struct.unpack(">H2B", as_bytes(data))))


def _encode(text: str, encoding: str) -> bytes:
    """Replace `_codecs.encode`, with which pickle protocols up to 2 store bytes."""
    if not isinstance(encoding, str) or encoding != "latin1":
        raise RefusedError(f"it asks for the text encoding {described(encoding)}")
    return text.encode("latin-1")


def _safe_constructor(kind: type) -> Callable[..., Any]:
    """Return a constructor that only copies existing items, so that `bytes(10**12)` is empty."""

    def build(items: Any = (), *ignored: Any) -> Any:
        return kind(items if isinstance(items, list | tuple | bytes | dict) else ())

    return build


_copy_dict = _safe_constructor(dict)

# The names that any pickle may use, each with the function that is called in its place.
_GLOBALS: dict[str, Callable[..., Any]] = {
    "numpy.dtype": Dtype,
    "numpy.ndarray": _ArrayPlaceholder,
    "numpy.core.multiarray._reconstruct": _ArrayPlaceholder,
    "numpy.core.multiarray.scalar": pickled_arrays.scalar,
    "numpy.core.numeric._frombuffer": pickled_arrays.from_bytes,
    "joblib.numpy_pickle.NumpyArrayWrapper": _JoblibPlaceholder,
    "sklearn.externals.joblib.numpy_pickle.NumpyArrayWrapper": _JoblibPlaceholder,
    "datetime.datetime": _datetime,
    "datetime.date": _date,
    "_codecs.encode": _encode,
    "builtins.dict": _copy_dict,
    "collections.OrderedDict": _copy_dict,
    "collections.defaultdict": lambda *factory: {},
    "collections.deque": _safe_constructor(list),
    "copyreg._reconstructor": _reconstruct_object,
    "builtins.set": _safe_constructor(list),
    "torch._utils._rebuild_parameter": lambda tensor, *rest: tensor,
    "torch.Size": _safe_constructor(tuple),
    "torch._utils._rebuild_tensor_v2": pickled_arrays.tensor,
    "torch._utils._rebuild_tensor_v3": pickled_arrays.tensor_of_dtype,
    **{
        f"builtins.{kind.__name__}": _safe_constructor(kind)
        for kind in (list, tuple, bytes, bytearray)
    },
}
# Harmless names that always get a stand-in.
_INERT = {f"builtins.{name}" for name in ("int", "float", "bool", "object")}
_INERT |= {"torch.device", "datetime.timedelta", "datetime.timezone"}


def _sized_opcode(size_format: str, decode: Callable[[bytes], Any]) -> Callable[[Any], None]:
    """Return the handler of an opcode that is followed by a size, and then by that many bytes."""
    header = struct.Struct(size_format)

    def handle(self: "_Unpickler") -> None:
        (size,) = header.unpack(self.read(header.size))
        self.stack.append(decode(self.read_exactly(size)))

    return handle


def _utf8(data: bytes) -> str:
    return str(data, "utf-8", "surrogatepass")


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
    pop_mark: Callable[[], list[Any]]
    _unframer: Any

    def __init__(
        self, stream: IO[bytes], storages: Storages | None, classes: str, functions: Functions
    ) -> None:
        super().__init__(stream, encoding="latin1")
        self._stream = stream
        self._storages = storages
        self._classes = classes
        self._functions = functions
        self._charged_until = stream.tell()
        self._budget = _MIN_BUDGET

    def _spend(self, cost: int) -> None:
        """Charge some work to the budget, and refuse a pickle that has used it up."""
        self._budget -= cost
        if self._budget >= 0:
            return
        position = self._stream.tell()
        self._budget += _BUDGET_PER_BYTE * (position - self._charged_until)
        self._charged_until = position
        if self._budget < 0:
            raise RefusedError(
                "it repeats keys or other data that expand too far beyond the file's size"
            )

    def _check_keys(self, keys: Iterable[Any], depth: int = 0) -> None:
        """Charge for hashing and comparing keys or a set's members, before Python does either."""
        if depth > _MAX_KEY_DEPTH:
            raise RefusedError(f"it has a key that is nested more than {_MAX_KEY_DEPTH} deep")
        cost = 0
        for key in keys:
            kind = type(key)
            if kind is int:
                cost += key.bit_length() >> 6
            elif kind is tuple or kind is frozenset:
                self._spend(_KEY_ITEM_COST * len(key))
                self._check_keys(key, depth + 1)
            elif isinstance(key, (str, bytes)):
                cost += len(key) >> 6
        if cost:
            self._spend(cost)

    def read_exactly(self, size: int) -> bytes:
        """Read as many bytes as the pickle states, which may be more than the file has."""
        try:
            data = self.read(size)  # this reserves memory, but uses only the part that it fills
        except (MemoryError, OverflowError):
            while self._stream.read(1 << 20):
                pass
            if self._stream.tell() >= size:
                raise
            data = b""
        if len(data) != size:
            raise DamagedError(f"it ends inside a block of {size:,} bytes")
        return data

    def find_class(self, module: str, name: str) -> Any:
        self._spend(len(module) + len(name))
        full_name = f"{module}.{name}".replace("numpy._core.", "numpy.core.")
        full_name = full_name.replace("__builtin__.", "builtins.").replace("copy_reg.", "copyreg.")
        if full_name in self._functions:
            return self._functions[full_name]
        if full_name in _GLOBALS:
            return _GLOBALS[full_name]
        if "joblib." in module and name.endswith("NDArrayWrapper"):
            raise RefusedError("it has the layout of joblib 0.9 or older, which is not supported")
        if (
            full_name in _INERT
            or _TYPE_LABELS.fullmatch(full_name)
            or re.fullmatch(self._classes, full_name)
        ):
            return _stand_in_class(full_name)
        requested = shortened(f"{module}.{name}")
        raise RefusedError(f"it asks for {requested}, and a replay may not run code")

    def get_extension(self, code: int) -> None:
        raise RefusedError("it asks for a registered extension, and a replay may not run code")

    def persistent_load(self, reference: Any) -> Array:
        label = reference[0]
        if self._storages is None or not isinstance(label, str) or label != "storage":
            raise RefusedError("its pickle refers to data that is stored elsewhere")
        _, kind, key, _, count, *view = reference
        if not isinstance(key, str) or not isinstance(count, int):
            raise TypeError("a tensor's storage has no valid key and length")
        storage = self._storages(kind.name, key, count)
        if view and view[0]:  # before PyTorch 1.0, a storage could be a part of another
            _, start, length = view[0]
            return storage[start:][:length]
        return storage

    def _call(self, function: Any, arguments: Any) -> Any:
        """Call a function that `find_class` gave, after charging for what it may copy."""
        cost = len(arguments)
        if type(function) is not type:  # the classes here do not copy their arguments
            for argument in arguments:
                if type(argument) in _COPIED_TYPES:
                    cost += len(argument)
        self._spend(cost)
        if function is _copy_dict and arguments and isinstance(arguments[0], list | tuple | dict):
            pairs = arguments[0].items() if isinstance(arguments[0], dict) else arguments[0]
            self._check_keys(key for key, _ in pairs)
        result = function(*arguments)
        if function is _ArrayPlaceholder:
            result.memo_size = len(self.memo)
        return result

    def load_reduce(self) -> None:
        arguments = self.stack.pop()
        self.stack[-1] = self._call(self.stack[-1], arguments)

    def _instantiate(self, kind: Any, arguments: list[Any]) -> None:
        """Create an object for the INST and OBJ opcodes."""
        self.stack.append(self._call(kind, arguments))

    def load_newobj(self) -> None:
        arguments = self.stack.pop()
        self._spend(len(arguments))
        kind = self.stack[-1]
        self.stack[-1] = kind.__new__(kind, *arguments)

    def load_newobj_ex(self) -> None:
        self.stack.pop()  # a stand-in does not keep keyword arguments
        self.load_newobj()

    def load_build(self) -> None:
        """Handle the BUILD opcode, which sets an object's state, without calling `__setstate__`."""
        state = self.stack.pop()
        target = self.stack[-1]
        if isinstance(target, _JoblibPlaceholder):
            self.stack[-1] = self._read_joblib_array(state)
        elif isinstance(target, _ArrayPlaceholder):
            num_memoised = len(self.memo) - target.memo_size
            self._spend(len(state[-1]) + num_memoised)
            built = pickled_arrays.from_state(state)
            self.stack[-1] = built
            for slot in islice(reversed(self.memo), num_memoised):
                if self.memo[slot] is target:
                    self.memo[slot] = built
                    break
        elif isinstance(target, Dtype):
            target.restore(state)
        elif isinstance(target, StandIn):
            target.restore(state, self._spend)
        elif not isinstance(target, dict):  # an OrderedDict's own attributes are of no interest
            raise RefusedError(f"it sets the state of a {type(target).__name__}")

    def _read_joblib_array(self, state: dict[str, Any]) -> Any:
        """Read the array that joblib wrote after this description of it."""
        dtype = state["dtype"]
        if dtype.value.hasobject:  # such an array is written as a pickle of its own
            return load(self._stream, self._storages, self._classes, self._functions)
        if state.get("numpy_array_alignment_bytes") is not None:
            self.read_exactly(self.read_exactly(1)[0])
        size = pickled_arrays.num_items(state["shape"]) * dtype.value.itemsize
        data = self.read_exactly(size)
        return pickled_arrays.from_bytes(data, dtype, state["shape"], state["order"])

    def _set_items(self, items: list[Any]) -> None:
        """Add alternating keys and values to the dict on top of the stack."""
        target = self.stack[-1]
        if not isinstance(target, (dict, StandIn)):
            raise RefusedError(f"it sets the items of a {type(target).__name__}")
        for index in range(0, len(items), 2):
            key = items[index]
            if type(key) is not str or len(key) > 64:  # short text is too common to pay for a call
                self._check_keys([key])
            target[key] = items[index + 1]

    def load_setitem(self) -> None:
        value = self.stack.pop()
        self._set_items([self.stack.pop(), value])

    def load_setitems(self) -> None:
        self._set_items(self.pop_mark())

    def load_dict(self) -> None:
        items = self.pop_mark()
        self.stack.append({})
        self._set_items(items)

    def load_additems(self) -> None:
        members = self.pop_mark()
        self._check_keys(members)
        set.update(self.stack[-1], members)

    def load_frozenset(self) -> None:
        members = self.pop_mark()
        self._check_keys(members)
        self.stack.append(frozenset(members))

    def load_frame(self) -> None:
        (size,) = struct.unpack("<Q", self.read(8))
        if self._unframer.current_frame and self._unframer.current_frame.read(1):
            raise pickle.UnpicklingError("a frame begins before the previous one has ended")
        self._unframer.current_frame = io.BytesIO(self.read_exactly(size))


_HANDLERS: dict[bytes, Any] = {
    pickle.REDUCE: _Unpickler.load_reduce,
    pickle.NEWOBJ: _Unpickler.load_newobj,
    pickle.NEWOBJ_EX: _Unpickler.load_newobj_ex,
    pickle.BUILD: _Unpickler.load_build,
    pickle.SETITEM: _Unpickler.load_setitem,
    pickle.SETITEMS: _Unpickler.load_setitems,
    pickle.DICT: _Unpickler.load_dict,
    pickle.ADDITEMS: _Unpickler.load_additems,
    pickle.FROZENSET: _Unpickler.load_frozenset,
    pickle.FRAME: _Unpickler.load_frame,
    pickle.BINBYTES: _sized_opcode("<I", bytes),
    pickle.BINBYTES8: _sized_opcode("<Q", bytes),
    pickle.BYTEARRAY8: _sized_opcode("<Q", bytes),
    pickle.BINUNICODE: _sized_opcode("<I", _utf8),
    pickle.BINUNICODE8: _sized_opcode("<Q", _utf8),
    pickle.BINSTRING: _sized_opcode("<I", lambda data: data.decode("latin-1")),
    pickle.LONG4: _sized_opcode("<I", lambda data: int.from_bytes(data, "little", signed=True)),
}
_Unpickler.dispatch.update({opcode[0]: handler for opcode, handler in _HANDLERS.items()})


class _PartialUnpickler(_Unpickler):
    """An unpickler that accepts a frame that is cut off, as Python's own handler does."""

    dispatch = dict(_Unpickler.dispatch)  # noqa: RUF012
    dispatch[pickle.FRAME[0]] = pickle._Unpickler.dispatch[pickle.FRAME[0]]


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
        try:
            return _Unpickler(stream, storages, classes, functions or {}).load()
        except RecursionError:
            raise RefusedError("it nests pickles too deeply inside one another") from None


def beginning(data: bytes) -> list[Any]:
    """Return the objects that the first bytes of a pickle build, for recognising a format.

    If the pickle is incomplete, these are the pieces that it had not yet put together.
    """
    unpickler = _PartialUnpickler(io.BytesIO(data), None, ANY_CLASS, {})
    with tolerating(Exception):
        return [unpickler.load()]
    return [item for level in (*unpickler.metastack, unpickler.stack) for item in level]


def loads(data: bytes) -> Any:
    """Unpickle bytes that hold only plain data and NumPy arrays."""
    return load(io.BytesIO(data))


def attributes(value: Any) -> Mapping[str, Any]:
    """Return the attributes of a `StandIn`, or an empty dict for any other value."""
    return value.state if isinstance(value, StandIn) and isinstance(value.state, dict) else {}
