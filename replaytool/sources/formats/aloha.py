"""The `aloha` format: robot demonstrations from ALOHA and ACT, in one HDF5 file per episode.

A file has `action`, `observations/qpos` and other observations, each with one row per step. Cameras
are under `observations/images/`, as raw pixels or as one JPEG file per row, padded with zeros.
ALOHA's recorder saves JPEG files with red and blue swapped, so they are swapped back unless
`--option channels=rgb` is given. There is no final observation, and no flag for the ending.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import numpy as np

from replaytool.sources.base import Event, Format, Found, Note, Options, Task, or_broken
from replaytool.sources.decoders import images
from replaytool.sources.decoders.hdf5 import (
    attribute_metadata,
    child,
    leaves,
    names_in,
    open_hdf5,
    with_root_keys,
)
from replaytool.sources.decoders.rows import AnyRows, Rows, length_of, unequal_rows
from replaytool.sources.errors import MalformedError
from replaytool.sources.files import File
from replaytool.sources.formats import layouts
from replaytool.sources.naming import as_metadata
from replaytool.sources.recipe.schema import Recipe
from replaytool.wording import short_repr

RECIPE = Recipe(fields={"observation": "observations", "action": "action", "reward": "reward"})
# This array is ignored, because its rows follow an order of cameras that the file does not record.
# It is not needed either, because a JPEG file marks its own end.
_JPEG_LENGTHS = "compress_len"
_LEAVE_OUT_CAMERA = "Record the episode again, or leave out this camera with --fields"


def find(files: Sequence[File], options: Options) -> Found:
    """Yield a task for each HDF5 file that has `action` and `observations/qpos`."""
    for file in with_root_keys(files, {"action", "observations"}.issubset, bool(options.format)):
        yield from or_broken(_task(file, options), [file], file.stem)


def _task(file: File, options: Options) -> Found:
    with open_hdf5(file) as root:
        if not options.format and "qpos" not in names_in(child(root, "observations")):
            return
        shape = getattr(child(root, "action"), "shape", None)
    length = shape[0] if shape else None
    yield Task(file.name, [file], partial(read, file, options), [file.stem], length)


def read(file: File, options: Options) -> Iterator[Event]:
    """Yield the events of the file's one episode."""
    with open_hdf5(file) as root:
        arrays = leaves(root, skip=(_JPEG_LENGTHS,), notes_attributes=True)
        length = length_of(arrays["observations/qpos"])
        fields = layouts.fields_of(arrays, RECIPE, rewards="reward")
        per_step = {key for key, rows in arrays.items() if length_of(rows) == length}
        scalars = {key for key, rows in arrays.items() if not rows.shape}
        episode = layouts.sort_episode(arrays, fields, per_step, scalars, options)
        if episode.misfits:
            raise unequal_rows(arrays)
        columns = {
            name: _decode_if_images(name, rows, options) if options.needs(name) else rows
            for name, rows in episode.columns.items()
        }
        yield from _colour_notes(columns, options.switch("channels"))
        metadata, attribute_notes = attribute_metadata(root, skip=("compress",))
        array_metadata, array_notes = as_metadata(episode.per_episode, metadata)
        yield from (*arrays.notes, *episode.notes, *array_notes, *attribute_notes)
        if file.location.name.startswith("mirror_episode_"):
            advice = "To leave out such copies, pass --exclude '*mirror_*'"
            yield Note.counted(
                "aloha-mirrored-episodes",
                1,
                f"episode is a mirrored copy of a recording. {advice}",
                f"episodes are mirrored copies of recordings. {advice}",
            )
        yield from layouts.one_episode(
            file.stem, columns, length, RECIPE, array_metadata | metadata
        )


def _colour_notes(columns: Mapping[str, AnyRows], channels: str | None) -> Iterator[Note]:
    """Yield a note on whether red and blue are swapped. `channels` is the option, if given."""
    has_compressed_colour = any(
        isinstance(rows, images.Images) and rows.shape[3:] == (3,) for rows in columns.values()
    )
    if has_compressed_colour and channels == "rgb":
        yield Note(
            "Red and blue were kept as they are in the JPEG files. Files from ALOHA's own "
            "recorder have them swapped, and need --option channels=bgr",
            code="aloha-channels-kept",
            detail=True,
        )
    elif has_compressed_colour:
        yield Note(
            "Red and blue were swapped, because ALOHA's recorder saves its JPEG files in BGR "
            "order. Check the colours with `replaytool show`. If they are wrong, pass "
            "--option channels=rgb",
            warning=not channels,
            code="aloha-channels-swapped",
        )
    elif channels:
        yield Note(
            "--option channels had no effect, because it applies only to colour cameras that are "
            "stored as image files. You can leave it out",
            warning=True,
            code="aloha-channels-unused",
        )


def _decode_if_images(name: str, rows: Rows, options: Options) -> AnyRows:
    """Wrap an array that has an image file in each row, so that slicing it gives pixels.

    Other arrays are returned unchanged. The first row decides, because the file's `compress`
    attribute may be wrong.
    """
    is_padded_bytes = rows.dtype == np.uint8 and len(rows.shape) == 2
    is_strings = rows.dtype.kind in "OS" and not rows.shape[1:]
    if not length_of(rows) or not (is_padded_bytes or is_strings):
        return rows

    def files(wanted: slice) -> list[bytes]:
        return [bytes(row).rstrip(b"\0") for row in rows[wanted]]

    first = files(slice(1))[0] if isinstance(rows[:1][0], bytes | np.ndarray) else b""
    if not first.startswith((images.JPEG_MAGIC, images.PNG_MAGIC)):
        is_path = first.lower().endswith((b".jpg", b".jpeg", b".png"))
        if name.startswith("observation/images/") and not is_path:
            cause = f"image 0 of {short_repr(name)} is not a JPEG or PNG file"
            raise MalformedError(cause, _LEAVE_OUT_CAMERA)
        return rows
    try:
        shape, dtype = images.layout_of(first, "show")
    except (OSError, SyntaxError) as error:
        cause = f"image 0 of {short_repr(name)} is not a complete JPEG or PNG file"
        raise MalformedError(cause, _LEAVE_OUT_CAMERA) from error
    decode = partial(images.decode, extra="show")
    is_bgr = options.switch("channels") != "rgb"
    return images.Images(
        name, (length_of(rows), *shape), dtype, files, decode, is_bgr, options.keeps_jpeg
    )


FORMAT = Format("aloha", find, options={"channels": ("bgr", "rgb")}, optional=("info",))
