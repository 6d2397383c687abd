"""Containers of arrays, which are read a slice at a time: npz, npy, HDF5 and Zarr."""

import io
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import numpy as np

from replaytool.errors import BadReplayError
from replaytool.sources.base import Note
from replaytool.sources.containers.base import Contents, ReadHints
from replaytool.sources.containers.pickled import load_any
from replaytool.sources.containers.trees import arrays_in
from replaytool.sources.decoders import hdf5, npy
from replaytool.sources.decoders.rows import Arrays, Rows
from replaytool.sources.decoders.views import View, unusable
from replaytool.sources.decoders.zarr_rows import ZarrRows, array_paths
from replaytool.sources.errors import MalformedError, blaming
from replaytool.sources.files import File


def _members(name: str, rows: Rows) -> dict[str, Rows]:
    """An array of records as an array for each member."""
    if not rows.dtype.names or not rows.shape:
        return {name: rows}

    def member(key: str) -> View:
        kind = rows.dtype[key]
        return View((*rows.shape, *kind.shape), kind.base, lambda wanted: rows[wanted][key])

    return {f"{name}/{key}".lstrip("/"): member(key) for key in rows.dtype.names}


def _unpickled(rows: npy.NpyRows) -> object:
    return load_any(io.BytesIO(rows.pickle()))


@contextmanager
def open_npz(file: File, hints: ReadHints) -> Iterator[Contents]:
    """Pickled members are read only if they have a use, or if the steps are nowhere else."""
    with npy.open_npz(file) as arrays:
        has_steps = any(map(hints.is_step_data, arrays))
        contents = Contents()
        if all(re.fullmatch(r"arr_\d+", key) for key in arrays):  # saved by position
            arrays = Arrays({key.removeprefix("arr_"): rows for key, rows in arrays.items()})
        for key, rows in arrays.items():
            if not rows.dtype.hasobject:
                contents |= _members(key, rows if rows.shape else rows.load())
            elif has_steps and not hints.is_needed(key):
                contents[key] = unusable(key, "pickled objects", rows.shape)
            else:
                contents |= arrays_in({key: _unpickled(rows)}, rows.size, hints)
        yield contents


@contextmanager
def open_npy(file: File, hints: ReadHints) -> Iterator[Contents]:
    with blaming(file), file.open_seekable() as stream:
        rows = npy.NpyRows(stream, file.size)
        if rows.dtype.hasobject:
            yield Contents(arrays_in(_unpickled(rows), file.size, hints))
        else:
            members = _members("", rows if rows.shape else rows.load())
            yield Contents({key or "0": values for key, values in members.items()})


@contextmanager
def open_hdf5(file: File, hints: ReadHints) -> Iterator[Contents]:
    with hdf5.open_hdf5(file) as root:
        arrays, contents = hdf5.leaves(root, is_lazy=True), Contents()
        for key, rows in arrays.items():
            ragged = rows.dtype.metadata and rows.dtype.metadata.get("vlen")
            if not isinstance(ragged, np.dtype):
                contents |= _members(key, rows)
            elif hints.is_needed(key) and rows.shape:
                contents |= arrays_in({key: list(rows[:])}, file.size, hints)
            else:
                contents[key] = unusable(key, f"rows of {ragged} in different lengths", rows.shape)
        yield contents.noting(arrays.notes)


def zarr_contents(files: Mapping[str, File], missing_chunks: str | None) -> Contents:
    """The arrays of the group whose files these are, by their paths within it."""
    contents = Contents()
    for path in array_paths(files):
        try:
            rows = ZarrRows(files, path, missing_chunks)
        except BadReplayError as error:
            if not isinstance(error.__cause__, MalformedError):
                raise
            contents[path] = unusable(path, f"what cannot be read: it {error.__cause__}")
            continue
        contents[path] = rows[:].reshape(()) if rows.is_single else rows
        text = (
            "Chunks with no file, read as their array's fill value (if the download may be "
            "unfinished, pass --option missing_chunks=refuse)"
        )
        contents.noting([Note(text, rows.num_filled, warning=not missing_chunks)])
    return contents
