"""What the formats for Tianshou, TorchRL and TD-MPC2 share.

These libraries save a buffer as a tree of arrays, often in a pickle. `recognised` finds such
pickles among other files, `step_arrays` picks the arrays that can be stored, and `episodes` yields
a table's rows in a given order.
"""

import itertools
import pickletools
import re
import struct
from collections.abc import Callable, Iterator, Mapping
from typing import IO, Any

import numpy as np

from replaytool.errors import BadReplayError
from replaytool.fields import Array, is_under
from replaytool.sources.base import Event, Note
from replaytool.sources.containers import PICKLE
from replaytool.sources.containers.pickled import unpickled
from replaytool.sources.decoders import pickles
from replaytool.sources.decoders.rows import Rows, flags
from replaytool.sources.decoders.views import picked
from replaytool.sources.errors import MalformedError, blaming
from replaytool.sources.files import File, unpacked
from replaytool.sources.naming import as_columns, left_out
from replaytool.sources.recipe.boundaries import Boundaries
from replaytool.sources.recipe.split import Table, numbered, split
from replaytool.version_errors import tolerating
from replaytool.wording import short_repr

FLAGS = ("done", "terminated", "truncated")
_OPCODES = {opcode.code.encode("latin-1"): opcode for opcode in pickletools.opcodes}
# For each kind of opcode argument that starts with its own length, the size of that length.
_LENGTH_BYTES = {
    pickletools.TAKEN_FROM_ARGUMENT1: 1,
    pickletools.TAKEN_FROM_ARGUMENT4: 4,
    pickletools.TAKEN_FROM_ARGUMENT4U: 4,
    pickletools.TAKEN_FROM_ARGUMENT8U: 8,
}
_MAX_NAME_BYTES = 200
_MAX_LEAVES = 10_000
_MAX_SEARCHED_BYTES = 64 << 10


def is_pickle(file: File) -> bool:
    """Return whether a file may be a pickle or a PyTorch file."""
    return PICKLE.holds(file) or file.head.startswith(b"\x80")


def may_contain(file: File, pattern: bytes) -> bool:
    """Return False if a quick search of a small, uncompressed pickle finds no match."""
    if file.size <= _MAX_SEARCHED_BYTES and file.head.startswith(b"\x80"):
        with tolerating(Exception):
            return re.search(pattern, file.representative.read()) is not None
    return True


def first_names(file: File, num_opcodes: int) -> set[bytes]:
    """Return the keys and module names near the start of a pickle or a PyTorch file.

    Nothing is unpickled, and arrays are skipped without being read.
    """
    names: set[bytes] = set()
    file = file.representative
    if is_pickle(file):
        with tolerating(Exception), unpacked(file) as stream:
            if file.head.startswith(b"PK"):
                # PyTorch writes the pickle as the first member of a zip file, uncompressed.
                stream.seek(30 + sum(struct.unpack("<HH", file.head[26:30])))
            names.update(itertools.islice(_arguments(stream), num_opcodes))
    return names


def _arguments(stream: IO[bytes]) -> Iterator[bytes]:
    """Yield the text argument of each opcode in a pickle, or empty bytes if it has no short one."""
    while opcode := _OPCODES.get(stream.read(1)):
        size = opcode.arg.n if opcode.arg else 0
        text = b""
        if size == pickletools.UP_TO_NEWLINE:
            text = stream.readline(_MAX_NAME_BYTES).rstrip()
            if opcode.name == "GLOBAL":
                stream.readline(_MAX_NAME_BYTES)
        elif size in _LENGTH_BYTES:
            size = int.from_bytes(stream.read(_LENGTH_BYTES[size]), "little")
            if size > _MAX_NAME_BYTES:
                stream.seek(size, 1)
            else:
                text = stream.read(size)
        else:
            stream.read(size)
        yield text


def recognised(file: File, fits: Callable[[Any], bool]) -> bool:
    """Load a pickle, and return whether `fits` is true of its content or of one of its members."""
    try:
        with blaming(file):
            return bool(buffers_in(file, fits)[0])
    except BadReplayError:
        return False  # the pickle format looks at the file later, and reports the problem


def buffers_in(file: File, fits: Callable[[Any], bool]) -> tuple[dict[str, Any], list[Note]]:
    """Return a pickle's buffers by the prefix of their episodes' ids, and notes on what is left.

    A buffer is an object that `fits`. It is the whole content, or a member of a list or a dict.
    """
    content = unpickled(file)[0]
    if fits(content):
        return {file.stem: content}, []
    if isinstance(content, list | tuple):
        content = dict(enumerate(content))
    members = content if isinstance(content, dict) else {}
    buffers = {f"{file.stem}/{key}": value for key, value in members.items() if fits(value)}
    others = [str(key) for key, value in members.items() if not fits(value)]
    return buffers, list(left_out(others, "only the buffers in the file are read"))


def tensordict_state(value: Any) -> Mapping[str, Any]:
    """Return the attributes of a pickled TensorDict, or an empty dict for any other value."""
    if not isinstance(value, pickles.StandIn) or not value.name.startswith("tensordict."):
        return {}
    if value.name.endswith("._make_td") and value.arguments:
        return value.arguments[-1] if isinstance(value.arguments[-1], dict) else {}
    return pickles.attributes(value)


def leaves(tree: Any) -> dict[str, Any]:
    """Return the leaves of nested dicts, TensorDicts and Tianshou Batches, by their paths."""
    found = {}
    pending = [("", tree)]
    while pending:
        path, node = pending.pop()
        members = tensordict_state(node).get("_tensordict", node)
        if isinstance(members, pickles.StandIn):
            if members.name.startswith("tianshou.data.batch."):
                members = members.state
            elif members.name.endswith("._StringOnlyDict"):
                members = members.entries
        if not isinstance(members, dict):
            found[path] = node
        elif members:
            if len(path) > _MAX_NAME_BYTES or len(found) + len(pending) > _MAX_LEAVES:
                raise MalformedError(
                    "the buffer has too many arrays, or groups that hold themselves"
                )
            for key, member in reversed(members.items()):
                pending.append((f"{path}/{key}" if path else str(key), member))
    return found


def step_arrays(
    found: Mapping[str, Any], fields: Mapping[str, str], shape: tuple[int, ...]
) -> tuple[dict[str, Rows], list[Note]]:
    """Return the arrays that `fields` names, by field, and notes on any that were not kept.

    An array must hold numbers or text, and its shape must start with `shape`. If not, it is left
    out if it is only extra information, and is otherwise an error.
    """
    usable = {}
    for key, field in fields.items():
        rows = found[key]
        is_array = hasattr(rows, "dtype") and rows.dtype.kind in "biufU"
        if is_array and rows.shape[: len(shape)] == shape:
            usable[key] = field
        elif not is_under(field, "info"):
            raise MalformedError(
                f"{short_repr(key)} is not an array of numbers or text whose shape starts with "
                f"{shape}, as that of the end flags does",
                "Load the buffer with its library, replace that entry by an array with one row for "
                "each step, and save it again",
            )
    columns, renamed = as_columns(found, usable)
    why = "only arrays of numbers or text with a row for each step are kept"
    return columns, [*renamed, *left_out(fields.keys() - usable.keys(), why)]


def endings(ends: Mapping[str, Rows]) -> tuple[Boundaries, list[Note]]:
    """Return the boundaries that `FLAGS` give. Only "done" is needed, and implies the others."""
    last = flags(ends["done"])
    truncated = flags(ends["truncated"]) if "truncated" in ends else np.zeros_like(last)
    terminated = flags(ends["terminated"]) if "terminated" in ends else last & ~truncated
    if "truncated" not in ends:
        truncated = last & ~terminated
    notes = []
    if len(ends) == 1 and last.any():
        text = (
            "The buffer has only 'done' flags, so episodes that reached a time limit count as "
            "terminated. If that matters for training, record with a newer version of its library"
        )
        notes.append(Note(text, warning=True, code="only-done-flags"))
    return Boundaries(last | terminated | truncated, terminated, truncated), notes


def ring_order(size: int, cursor: int, capacity: int) -> Array:
    """Return the used rows of a ring buffer, oldest first. `cursor` is the next to be written."""
    if not 0 <= cursor <= size <= capacity:
        raise MalformedError(
            f"the buffer's write position ({cursor:,}) and length ({size:,}) do not fit its "
            f"capacity ({capacity:,})"
        )
    return np.roll(np.arange(size, dtype=np.int64), -cursor)


def episodes(
    prefix: str,
    columns: Mapping[str, Rows],
    next_observations: Mapping[str, Rows],
    boundaries: Boundaries,
    order: Array,
) -> Iterator[Event]:
    """Yield the episodes in the rows of a table that `order` lists."""
    if not next_observations:
        yield Note(
            "The buffer has no next observations, so episodes have no final observation, and a "
            "reset that set no end flag cannot be seen",
            code="no-next-observations",
        )
    table = Table(
        {name: picked(rows, order) for name, rows in columns.items()},
        Boundaries(*(values[order] for values in boundaries)),
        {name: picked(rows, order) for name, rows in next_observations.items()},
    )
    yield from split([table], numbered(prefix))
