"""Containers for the file types that already store arrays: npz, npy, HDF5 and Zarr.

Numeric arrays are not loaded when a file is opened. They are read later, a slice at a time, so a
file may be larger than memory. NumPy's object arrays are pickles, so those are loaded whole and
then split into arrays by `trees`.
"""

import io
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import numpy as np

from replaytool.errors import BadReplayError
from replaytool.sources.base import Note
from replaytool.sources.containers.base import Contents, ReadHints
from replaytool.sources.containers.encoded import decoded, first_image
from replaytool.sources.containers.pickled import load_pickle
from replaytool.sources.containers.trees import arrays_in
from replaytool.sources.decoders import hdf5, npy
from replaytool.sources.decoders.rows import Arrays, Rows
from replaytool.sources.decoders.views import View, unusable
from replaytool.sources.decoders.zarr_rows import ZarrRows, array_paths
from replaytool.sources.errors import MalformedError, blaming
from replaytool.sources.files import File


def _split_records(name: str, rows: Rows) -> dict[str, Rows]:
    """Return one array for each member of a structured array. Any other array is kept as it is."""
    if not rows.dtype.names or not rows.shape:
        return {name: rows}

    def member(key: str) -> View:
        dtype = rows.dtype[key]
        return View((*rows.shape, *dtype.shape), dtype.base, lambda wanted: rows[wanted][key])

    return {f"{name}/{key}".lstrip("/"): member(key) for key in rows.dtype.names}


def _load_object_array(rows: npy.NpyRows) -> object:
    return load_pickle(io.BytesIO(rows.pickle()))


@contextmanager
def open_npz(file: File, hints: ReadHints) -> Iterator[Contents]:
    """Open an npz file. Arrays that were saved without names are called `0`, `1` and so on.

    An object array is unpickled only if it is needed, or if no key names any step data, in which
    case the steps may be inside it.
    """
    with npy.open_npz(file) as arrays:
        has_step_data = any(map(hints.is_step_data, arrays))
        contents = Contents()
        if all(re.fullmatch(r"arr_\d+", key) for key in arrays):
            arrays = Arrays({key.removeprefix("arr_"): rows for key, rows in arrays.items()})
        for key, rows in arrays.items():
            if not rows.dtype.hasobject:
                contents |= _split_records(key, rows if rows.shape else rows.load())
            elif has_step_data and not hints.is_needed(key):
                contents[key] = unusable(key, "pickled objects", rows.shape)
            else:
                members = arrays_in({key: _load_object_array(rows)}, rows.size, hints)
                contents |= members
                contents.add_notes(members.notes)
        yield decoded(contents)


@contextmanager
def open_npy(file: File, hints: ReadHints) -> Iterator[Contents]:
    """Open an npy file. An ordinary array has no name of its own, so it is called `0`."""
    with blaming(file), file.open_seekable() as stream:
        rows = npy.NpyRows(stream, file.size)
        if rows.dtype.hasobject:
            yield arrays_in(_load_object_array(rows), file.size, hints)
        else:
            members = _split_records("", rows if rows.shape else rows.load())
            contents = Contents({key or "0": values for key, values in members.items()})
            yield decoded(contents, hints.name)


@contextmanager
def open_hdf5(file: File, hints: ReadHints) -> Iterator[Contents]:
    """Open an HDF5 file, and name each dataset by its path.

    A dataset whose rows vary in length must be loaded whole, so it is read only if it is needed.
    """
    with hdf5.open_hdf5(file) as root:
        arrays = hdf5.leaves(root, is_lazy=True)
        contents = Contents()
        for key, rows in arrays.items():
            metadata = rows.dtype.metadata
            ragged_dtype = metadata.get("vlen") if metadata else None
            if not isinstance(ragged_dtype, np.dtype) or first_image(rows):
                contents |= _split_records(key, rows)
            elif hints.is_needed(key) and rows.shape:
                contents |= arrays_in({key: list(rows[:])}, file.size, hints)
            else:
                problem = f"rows of {ragged_dtype} that differ in length"
                contents[key] = unusable(key, problem, rows.shape)
        contents.add_notes(arrays.notes)
        yield decoded(contents)


def zarr_contents(files: Mapping[str, File], missing_chunks: str | None) -> Contents:
    """Return the arrays of a Zarr group, by their paths within it.

    `files` are the group's files by their relative paths. `missing_chunks` is the value of the
    option of that name, if the user gave it.
    """
    contents = Contents()
    for path in array_paths(files):
        try:
            rows = ZarrRows(files, path, missing_chunks)
        except BadReplayError as error:
            if not isinstance(error.__cause__, MalformedError):
                raise
            # An unsupported array is an error only if it turns out to be needed.
            contents[path] = unusable(path, f"data that cannot be read: {error.__cause__}")
            continue
        contents[path] = rows[:].reshape(()) if rows.is_single else rows
        contents.add_notes([_missing_chunks_note(rows.num_filled, bool(missing_chunks))])
    return decoded(contents)


def _missing_chunks_note(count: int, is_explicit: bool) -> Note:
    advice = ""
    if not is_explicit:
        advice = (
            ". Zarr normally omits chunks that hold only that value. If the download may be "
            "unfinished, pass --option missing_chunks=refuse"
        )
    return Note.counted(
        "missing-chunks",
        count,
        f"Zarr chunk has no file, so it was read as its array's fill value{advice}",
        f"Zarr chunks have no file, so they were read as their array's fill value{advice}",
        warning=not is_explicit,
    )
