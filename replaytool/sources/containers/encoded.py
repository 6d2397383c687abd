"""Decoding the columns that a store cannot hold as they are: image files and times.

Every container that can hold byte strings or NumPy's times passes its arrays through `decoded`, so
that these are read in the same way whatever the file type.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from replaytool.fields import Array
from replaytool.sources.base import Note
from replaytool.sources.containers.base import Contents
from replaytool.sources.containers.quoting import quoted
from replaytool.sources.decoders import images
from replaytool.sources.decoders.rows import Rows
from replaytool.sources.decoders.views import View, gaps_of, problem_of, unusable


def decoded(contents: Contents, file_name: str = "") -> Contents:
    """Replace columns of PNG or JPEG files by their pixels, and times by integers, in place.

    `file_name` is what a note calls the array `0`, in a file that is named after its only array.
    """
    notes: dict[Note, None] = {}
    for key, rows in contents.items():
        if rows.dtype.kind in "Mm":
            contents[key] = _as_integers(rows)
            name = file_name if file_name and key == "0" else key.rpartition("/")[2]
            notes[_time_note(name, rows.dtype)] = None
        elif first := first_image(rows):
            contents[key] = _as_images(key, rows, first)
    contents.add_notes(notes)
    return contents


def _as_integers(rows: Rows) -> Rows:
    if isinstance(rows, np.ndarray):
        return rows.astype(np.int64)

    def read(wanted: slice) -> Array:
        return rows[wanted].astype(np.int64)

    if isinstance(rows, View):
        return replace(rows, dtype=np.dtype(np.int64), read=read)
    return View(rows.shape, np.dtype(np.int64), read)


def _time_note(name: str, dtype: np.dtype[Any]) -> Note:
    unit, count = np.datetime_data(dtype)
    unit = unit if count == 1 else f"{count}{unit}"
    origin = " since the start of 1970" if dtype.kind == "M" else ""
    text = (
        f"{quoted(name)} holds times, which were read as int64 counts of the unit '{unit}'"
        f"{origin}. To get them back, use .astype('{dtype.name}')"
    )
    return Note(text, code="times-as-integers")


def is_image_file(value: Any) -> bool:
    """Return whether a value is a PNG or JPEG file, as bytes or as a vector of uint8."""
    if isinstance(value, np.ndarray) and value.dtype == np.uint8 and value.ndim == 1:
        value = value[:4].tobytes()
    return isinstance(value, bytes) and value.startswith((images.PNG_MAGIC, images.JPEG_MAGIC))


def first_image(rows: Rows) -> bytes | None:
    """Return the first value of a column of byte strings, if it is a PNG or JPEG file."""
    is_bytes = rows.dtype.kind in "SOV" and not rows.dtype.names
    if not is_bytes or not rows.shape or 0 in rows.shape or problem_of(rows):
        return None
    gaps = gaps_of(rows)
    start = 0 if gaps is None else int(gaps.argmin())
    first = rows[start : start + 1].ravel().tolist()[0]
    return bytes(first) if is_image_file(first) else None


def _as_images(name: str, rows: Rows, first: bytes) -> Rows:
    """Return a column of image files as pixels. The `first` file gives their shape and dtype."""
    try:
        shape, dtype = images.layout_of(first, "tables")
    except (OSError, SyntaxError):
        return unusable(name, "image files, of which the first is damaged", rows.shape[:1])
    gaps = gaps_of(rows)

    def decode(data: bytes) -> Array:
        return images.decode(data, "tables") if data else np.zeros(shape, dtype)

    def frames(files: Rows, is_gap: Array | None) -> Any:
        def read_files(wanted: slice) -> list[bytes]:
            # Only a gap may be blank. Any other empty file has to fail as a damaged one.
            return [
                b"" if is_gap is not None and is_gap[row] else bytes(file) or b"\0"
                for row, file in enumerate(files[wanted].tolist(), wanted.start)
            ]

        return images.Images(name, (files.shape[0], *shape), dtype, read_files, decode)

    def read_several(wanted: slice) -> Array:
        files = rows[wanted]
        pixels = np.asarray(frames(files.ravel(), None)[0 : files.size])
        return pixels.reshape(*files.shape, *shape)

    read = read_several if rows.shape[1:] else frames(rows, gaps).__getitem__
    return View((*rows.shape, *shape), dtype, read, gaps)
