"""Opening HDF5 files and listing their datasets, for formats such as D4RL, Minari and robomimic.

An HDF5 file is a tree of *groups*, whose leaves are arrays called *datasets*. It can also refer to
other files on the machine, through links and external storage. Those are refused, so that a replay
cannot copy unrelated data into a store.
"""

import math
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache, partial
from typing import Any

import numpy as np

from replaytool.errors import BadReplayError, require
from replaytool.fields import Array
from replaytool.remote.connection import collector_paused
from replaytool.sources.base import Note
from replaytool.sources.decoders.rows import Arrays, Rows, check_present
from replaytool.sources.decoders.views import View
from replaytool.sources.errors import MalformedError, RefusedError, blaming
from replaytool.sources.files import File
from replaytool.sources.naming import attributes_left_out, left_out, small_arrays
from replaytool.version_errors import tolerating
from replaytool.wording import list_some, short_repr

_SMALL_BYTES = 1 << 20  # a smaller dataset is read whole
_MAX_DEPTH = 32


class _RemoteSource:
    """A remote file's stream, which h5py can read without a deadlock."""

    def __init__(self, stream: Any) -> None:
        self.seek, self.tell = stream.seek, stream.tell
        self.read = collector_paused()(stream.read)
        self.readinto = collector_paused()(stream.readinto)


def is_hdf5(file: File) -> bool:
    return file.head.startswith(b"\x89HDF\r\n\x1a\n") or file.suffix in (".hdf5", ".h5")


@contextmanager
def open_hdf5(file: File) -> Iterator[Any]:
    """Open a file and give its root group. Any exception in the block is reported against it."""
    h5py = require("h5py", "hdf5")
    with blaming(file), ExitStack() as stack:
        source: Any = file.path
        if file.member or file.remote:
            stream = stack.enter_context(file.open_seekable())
            source = _RemoteSource(stream) if file.remote else stream
        root = stack.enter_context(h5py.File(source, "r", locking=False))
        # By default, HDF5 lets its metadata cache grow to hundreds of megabytes of memory.
        cache = root.id.get_mdc_config()
        cache.max_size = cache.initial_size
        root.id.set_mdc_config(cache)
        yield root


@lru_cache(maxsize=4)
def root_keys(file: File) -> frozenset[str]:
    """Return the names in a file's root group. They are cached, because many formats ask."""
    with open_hdf5(file) as root:
        return frozenset(names_in(root))


def with_root_keys(
    files: Iterable[File], fit: Callable[[frozenset[str]], bool], is_forced: bool
) -> Iterator[File]:
    """Yield the HDF5 files whose top-level names satisfy `fit`, or all of them if `is_forced`.

    A file that cannot be opened is skipped, and is left for a later format to report.
    """
    for file in filter(is_hdf5, files):
        try:
            is_wanted = is_forced or fit(root_keys(file.representative))
        except BadReplayError:
            continue
        if is_wanted:
            yield file


def names_in(group: Any) -> list[str]:
    """Return the names of a group's members, or an empty list for a dataset.

    Names that are not UTF-8, which h5py gives as bytes, are left out.
    """
    if not hasattr(group, "keys"):
        return []
    names = group.keys()
    return [name for name in names if isinstance(name, str)]


def child(group: Any, name: str) -> Any:
    """Return a member of a group. A link is refused, because it could lead to another file."""
    import h5py

    _check_link(group.id, name.encode(), h5py)
    return group[name]


def attribute_metadata(
    node: Any, skip: Container[str] = (), taken: Container[str] = ()
) -> tuple[dict[str, Array], list[Note]]:
    """Return a group's attributes as episode metadata, and a note on any that cannot be kept.

    The names in `skip` are the caller's to read or report. Those in `taken` are reported here.
    """
    names = [name for name in names_in(node.attrs) if name not in skip]
    values = {}
    for name in names:
        with tolerating(OSError, TypeError):  # HDF5 has types that NumPy does not
            values[name] = np.asarray(node.attrs[name])
    kept = small_arrays(values, taken)
    why = (
        "an attribute becomes episode metadata only if it is text or a small array, and no other "
        "value has its name"
    )
    return kept, list(left_out(set(names) - kept.keys(), why))


def leaves(
    group: Any, skip: tuple[str, ...] = (), is_lazy: bool = False, notes_attributes: bool = False
) -> Arrays[Rows]:
    """Return every dataset under a group by its relative path, except for the paths in `skip`.

    Small datasets are returned as NumPy arrays, unless `is_lazy`. Others are read when sliced. This
    uses h5py's low-level API, because the high-level one takes longer than reading a short episode.
    With `notes_attributes`, a note says that the attributes of the group's members are left out.
    """
    import h5py

    if not isinstance(group, h5py.Group):
        raise MalformedError(f"{short_repr(group.name)} should be an HDF5 group, but is not")
    found: Arrays[Rows] = Arrays()
    unwritten: list[str] = []
    attributes: list[str] = []

    def reread(path: str, wanted: slice) -> Array:
        return _rows(h5py.h5o.open(group.id, path.encode()), path, h5py)[wanted]

    def visit(parent: Any, prefix: str) -> None:
        if prefix.count("/") > _MAX_DEPTH:
            raise MalformedError(f"the file's groups are nested more than {_MAX_DEPTH} levels deep")
        names: list[bytes] = []
        parent.links.iterate(names.append)
        for name in names:
            path = prefix + name.decode(errors="replace")
            if path in skip:
                continue
            _check_link(parent, name, h5py)
            node = h5py.h5o.open(parent, name)
            if notes_attributes and h5py.h5a.get_num_attrs(node):
                attributes.extend(f"{path}/{key}" for key in h5py.Group(parent)[name].attrs)
            if isinstance(node, h5py.h5g.GroupID):
                visit(node, f"{path}/")
            elif isinstance(node, h5py.h5d.DatasetID):
                rows = _rows(node, path, h5py)
                found[path] = rows
                if is_lazy and isinstance(rows, np.ndarray) and rows.shape and rows.size:
                    found[path] = View(rows.shape, rows.dtype, partial(reread, path))
                if _is_partly_unwritten(node, path, rows, h5py):
                    unwritten.append(short_repr(path))

    visit(group.id, "")
    notes = list(attributes_left_out(attributes))
    if unwritten:
        text = (
            f"Parts of {list_some(unwritten)} were never written, so they were read as the "
            "dataset's fill value, which is usually 0. Check that the recording was complete"
        )
        notes.append(Note(text, warning=True, code="hdf5-unwritten-data"))
    found.notes = notes
    return found


def _is_partly_unwritten(node: Any, path: str, rows: Rows, h5py: Any) -> bool:
    """Return whether a large dataset has unwritten parts, and raise an error if it is mostly so.

    Unwritten chunks take no space in the file, so a tiny file could declare terabytes of zeros.
    """
    itemsize = rows.dtype.itemsize
    if math.prod(max(size, 1) for size in rows.shape) * itemsize < _SMALL_BYTES:
        return False
    present_bytes = node.get_storage_size()
    properties = node.get_create_plist()
    if properties.get_layout() == h5py.h5d.CHUNKED:
        present_bytes = node.get_num_chunks() * math.prod(properties.get_chunk()) * itemsize
    check_present(path, rows.shape, itemsize, present_bytes)
    return bool(present_bytes < math.prod(rows.shape) * itemsize)


def _check_link(group_id: Any, name: bytes, h5py: Any) -> None:
    """Raise an error unless a group has this member, and holds it directly instead of by a link."""
    if not group_id.links.exists(name):
        raise MalformedError(f"the file lacks {short_repr(name.decode())}")
    if group_id.links.get_info(name).type != h5py.h5l.TYPE_HARD:
        raise RefusedError(
            f"{short_repr(name.decode(errors='replace'))} is a link, and links are not followed",
            remedy="Write a copy of the file that has the data in place of the link",
        )


def _rows(node: Any, path: str, h5py: Any) -> Rows:
    """Return a small numeric dataset as a NumPy array, and any other as an `h5py.Dataset`."""
    properties = node.get_create_plist()
    if properties.get_external_count() or properties.get_layout() == h5py.h5d.VIRTUAL:
        raise RefusedError(
            f"{short_repr(path)} keeps its values in other files, which are not followed",
            remedy="Write a copy of the file that holds those values itself",
        )
    shape, dtype = node.shape, node.dtype
    if shape is None:  # HDF5's empty dataspace
        return np.zeros(0)
    if dtype.kind not in "biuf" or not 0 < math.prod(shape) * dtype.itemsize < _SMALL_BYTES:
        lazy: Rows = h5py.Dataset(node)
        return lazy
    values: Array = np.empty(shape, dtype)
    node.read(h5py.h5s.ALL, h5py.h5s.ALL, values)
    return values
