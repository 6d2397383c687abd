"""Opening HDF5 files, and reading nothing from outside them."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache, partial
from typing import Any

import numpy as np

from replaytool.errors import BadReplayError, require
from replaytool.fields import Array
from replaytool.sources.base import Note
from replaytool.sources.decoders.rows import Arrays, Rows, check_present
from replaytool.sources.decoders.views import View
from replaytool.sources.errors import MalformedError, RefusedError, blaming
from replaytool.sources.files import File
from replaytool.wording import list_some

_SMALL_BYTES = 1 << 20
_MAX_DEPTH = 32


def is_hdf5(file: File) -> bool:
    return file.head.startswith(b"\x89HDF\r\n\x1a\n") or file.suffix in (".hdf5", ".h5")


@contextmanager
def open_hdf5(file: File) -> Iterator[Any]:
    """The root group. Whatever goes wrong inside the block is reported against the file."""
    h5py = require("h5py", "hdf5")
    with blaming(file), ExitStack() as stack:
        source = stack.enter_context(file.open_seekable()) if file.member else file.path
        root = stack.enter_context(h5py.File(source, "r", locking=False))
        # The library lets its metadata cache grow to hundreds of megabytes of real memory.
        cache = root.id.get_mdc_config()
        cache.max_size = cache.initial_size
        root.id.set_mdc_config(cache)
        yield root


@lru_cache(maxsize=4)
def root_keys(file: File) -> frozenset[str]:
    with open_hdf5(file) as root:
        return frozenset(names_in(root))


def with_root_keys(
    files: Iterable[File], fit: Callable[[frozenset[str]], bool], is_forced: bool
) -> Iterator[File]:
    """The HDF5 files whose top names fit. One that does not open is left for others to report."""
    for file in filter(is_hdf5, files):
        try:
            is_wanted = is_forced or fit(root_keys(file))
        except BadReplayError:
            continue
        if is_wanted:
            yield file


def names_in(group: Any) -> list[str]:
    """h5py gives a name that is not UTF-8 as bytes. A data set has no members."""
    return [name for name in getattr(group, "keys", list)() if isinstance(name, str)]


def child(group: Any, name: str) -> Any:
    """A group or data set. Links could lead to other files, so none is followed."""
    import h5py

    _check_link(group.id, name.encode(), h5py)
    return group[name]


def leaves(group: Any, skip: tuple[str, ...] = (), is_lazy: bool = False) -> Arrays[Rows]:
    """Every data set under a group by its path. Small ones are read at once, unless `is_lazy`.

    This uses h5py's low level, since the high level takes longer than reading a short episode.
    """
    import h5py

    if not isinstance(group, h5py.Group):
        raise MalformedError(f"{group.name!r} is not a group")
    found: Arrays[Rows] = Arrays()
    unwritten: list[str] = []

    def reread(path: str, wanted: slice) -> Array:
        return _rows(h5py.h5o.open(group.id, path.encode()), path, h5py)[wanted]

    def visit(parent: Any, prefix: str) -> None:
        if prefix.count("/") > _MAX_DEPTH:
            raise MalformedError("its groups nest without end")
        names: list[bytes] = []
        parent.links.iterate(names.append)
        for name in names:
            if (path := prefix + name.decode(errors="replace")) in skip:
                continue
            _check_link(parent, name, h5py)
            node = h5py.h5o.open(parent, name)
            if isinstance(node, h5py.h5g.GroupID):
                visit(node, f"{path}/")
            elif isinstance(node, h5py.h5d.DatasetID):
                found[path] = rows = _rows(node, path, h5py)
                if is_lazy and isinstance(rows, np.ndarray) and rows.shape and rows.size:
                    found[path] = View(rows.shape, rows.dtype, partial(reread, path))
                if _is_partly_unwritten(node, path, rows, h5py):
                    unwritten.append(repr(path))

    visit(group.id, "")
    if unwritten:
        text = f"Parts of {list_some(unwritten)} were never written, and read as the fill value"
        found.notes = [Note(text, warning=True)]
    return found


def _is_partly_unwritten(node: Any, path: str, rows: Rows, h5py: Any) -> bool:
    """Chunks that were never written take no room, and would read as zeros without end."""
    itemsize = rows.dtype.itemsize
    if math.prod(max(size, 1) for size in rows.shape) * itemsize < _SMALL_BYTES:
        return False
    present, properties = node.get_storage_size(), node.get_create_plist()
    if properties.get_layout() == h5py.h5d.CHUNKED:
        present = node.get_num_chunks() * math.prod(properties.get_chunk()) * itemsize
    check_present(path, rows.shape, itemsize, present)
    return bool(present < math.prod(rows.shape) * itemsize)


def _check_link(group_id: Any, name: bytes, h5py: Any) -> None:
    if not group_id.links.exists(name):
        raise MalformedError(f"lacks {name.decode()!r}")
    if group_id.links.get_info(name).type != h5py.h5l.TYPE_HARD:
        raise RefusedError(
            f"{name.decode(errors='replace')!r} is a link, and links are not followed"
        )


def _rows(node: Any, path: str, h5py: Any) -> Rows:
    properties = node.get_create_plist()
    if properties.get_external_count() or properties.get_layout() == h5py.h5d.VIRTUAL:
        raise RefusedError(f"{path!r} keeps its values in other files, which are not followed")
    shape, dtype = node.shape, node.dtype
    if shape is None:
        return np.zeros(0)
    if dtype.kind not in "biuf" or not 0 < math.prod(shape) * dtype.itemsize < _SMALL_BYTES:
        lazy: Rows = h5py.Dataset(node)
        return lazy
    values: Array = np.empty(shape, dtype)
    node.read(h5py.h5s.ALL, h5py.h5s.ALL, values)
    return values
