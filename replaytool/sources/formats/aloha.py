"""ALOHA and ACT: an HDF5 file for each episode, with raw or JPEG cameras."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from replaytool.sources.base import End, Event, Format, Found, Note, Options, Task, or_broken
from replaytool.sources.decoders import images
from replaytool.sources.decoders.hdf5 import child, leaves, names_in, open_hdf5, with_root_keys
from replaytool.sources.decoders.rows import AnyRows, Rows, length_of, steps, unequal_rows
from replaytool.sources.errors import MalformedError
from replaytool.sources.files import File
from replaytool.sources.naming import as_columns, as_metadata, field_for, left_out

_NAMES = {
    "observations": "observation",
    "action": "action",
    "reward": "reward",
    "rewards": "reward",
}
# Its rows follow a list of cameras that is not saved. A JPEG file shows its own end.
_LENGTHS = "compress_len"
_EXCHANGED = (
    "Red and blue were exchanged, since ALOHA's recorder saves its JPEG files so. Check the "
    "colours with `replaytool show`. If they are wrong, pass --option channels=rgb"
)
_UNCHANGED = "Red and blue are as in the JPEG files. ALOHA's own need --option channels=bgr"


def find(files: Sequence[File], options: Options) -> Found:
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
    with open_hdf5(file) as root:
        arrays = leaves(root, skip=(_LENGTHS,))
        length = length_of(arrays["observations/qpos"])
        wanted, beside = {}, {}
        for key, rows in arrays.items():
            name = field_for(key, _NAMES)
            if length_of(rows) == length:
                wanted[key] = name
            elif key.partition("/")[0] not in _NAMES or not rows.shape:
                beside[key] = rows
            elif options.needs(name):
                raise unequal_rows(arrays)
        stored, renamed = as_columns(arrays, wanted)
        told = options.switch("channels")
        columns = {
            name: _column(name, rows, options) if options.needs(name) else rows
            for name, rows in stored.items()
        }
        if any(isinstance(r, images.Images) and r.shape[3:] == (3,) for r in columns.values()):
            yield Note(_UNCHANGED if told == "rgb" else _EXCHANGED, warning=not told)
        elif told:
            yield Note(
                "--option channels has no effect, as no colour camera is compressed", warning=True
            )
        stated = {name: root.attrs[name] for name in names_in(root.attrs) if name != "compress"}
        texts = {key: value for key, value in stated.items() if isinstance(value, str | bytes)}
        others = {key: np.asarray(value) for key, value in stated.items() if key not in texts}
        small, aside = as_metadata(beside)
        numbers, _ = as_metadata(others)
        aside += left_out(others.keys() - numbers.keys(), "attributes that metadata cannot hold")
        yield from (*arrays.notes, *renamed, *aside)
        is_mirrored = file.location.name.startswith("mirror_episode_")
        yield Note(
            "Mirrored copies of episodes, which --exclude '*mirror_*' leaves out", is_mirrored
        )
        yield from steps(file.stem, columns, 0, length)
        yield End(file.stem, metadata=small | numbers | texts)


def _column(name: str, rows: Rows, options: Options) -> AnyRows:
    """Whether a camera is compressed shows in its rows. The file's attribute may be wrong."""
    is_padded = rows.dtype == np.uint8 and len(rows.shape) == 2
    if not length_of(rows) or not (is_padded or (rows.dtype.kind in "OS" and not rows.shape[1:])):
        return rows

    def files(some: slice) -> list[bytes]:
        return [bytes(row).rstrip(b"\0") for row in rows[some]]

    first = files(slice(1))[0] if isinstance(rows[:1][0], bytes | np.ndarray) else b""
    if not first.startswith((images.JPEG_MAGIC, images.PNG_MAGIC)):
        is_path = first.lower().endswith((b".jpg", b".jpeg", b".png"))
        if name.startswith("observation/images/") and not is_path:
            raise MalformedError(f"image 0 of {name!r} is not a JPEG file")
        return rows
    try:
        shape, dtype = images.layout_of(first, "show")
    except (OSError, SyntaxError) as error:
        raise MalformedError(f"image 0 of {name!r} is not a whole PNG or JPEG file") from error
    other, is_bgr = partial(images.decode, extra="show"), options.switch("channels") != "rgb"
    return images.Images(
        name, (length_of(rows), *shape), dtype, files, other, is_bgr, options.keeps_jpeg
    )


FORMAT = Format("aloha", find, options={"channels": ("bgr", "rgb")}, optional=("info",))
