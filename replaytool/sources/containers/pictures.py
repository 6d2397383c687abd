"""Image files as an array: a folder of numbered ones, or those that a column names."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from replaytool.sources.decoders import images
from replaytool.sources.decoders.rows import Rows, blocks
from replaytool.sources.decoders.views import View, gaps_of, problem_of, unusable
from replaytool.sources.errors import MalformedError, blaming, set_aside
from replaytool.sources.files import File, normalised

SUFFIXES = (".png", ".jpg", ".jpeg")
_NUMBERED = re.compile(r"(.*?)[-_. ]?(\d+)[-_. ]?(\D*)")


def picture_rows(name: str, files: Sequence[File], is_lazy: bool) -> Rows:
    with blaming(files[0]):
        shape, dtype = images.layout_of(files[0].read(), "tables")
    decoded: Any = images.Images(
        name,
        (len(files), *shape),
        dtype,
        lambda rows: [file.read() for file in files[rows]],
        lambda data: images.decode(data, "tables"),
        is_lazy=is_lazy,
    )
    return View(decoded.shape, dtype, decoded.__getitem__)


def series(folder: PurePosixPath, files: Iterable[File]) -> dict[str, dict[int, File]]:
    """Images by their number, under the name of their folder or what their own names share."""
    found: dict[str, dict[int, File]] = defaultdict(dict)
    for file in files:
        if match := _NUMBERED.fullmatch(file.location.stem):
            inner = file.folder.relative_to(folder).parts
            found["/".join(filter(None, (*inner, match[1], match[3])))][int(match[2])] = file
    folders = [name.partition("/")[0] for name in found]
    return {
        (inner if folders.count(inner) == 1 else name) or "image": dict(sorted(own.items()))
        for inner, (name, own) in zip(folders, found.items(), strict=True)
        if len(own) > 1
    }


def series_rows(name: str, numbered: dict[int, File], is_lazy: bool) -> Rows:
    steps = np.diff(list(numbered))
    if (steps != steps.min()).any() and np.median(steps) == steps.min():
        after = list(numbered.values())[int(np.argmax(steps != steps.min()))]
        return unusable(name, f"images with a gap after {after.location.name}", (len(numbered),))
    return picture_rows(name, list(numbered.values()), is_lazy)


def holds_paths(rows: Rows) -> bool:
    if problem_of(rows) or len(rows.shape) != 1 or rows.dtype.kind not in "USO":
        return False
    return any(_text(path).lower().endswith(SUFFIXES) for path in rows[:1].tolist())


def _text(value: Any) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def named_files(
    name: str, rows: Rows, folder: PurePosixPath, known: Mapping[PurePosixPath, File]
) -> list[File]:
    """The file of each row, among the source's own: no path is ever opened as it stands.

    A path may be from another machine, so its longest ending that is found counts.
    """
    if gaps_of(rows) is not None:
        raise MalformedError(f"some rows of {name!r} name no image", "Remove those rows")

    def find(path: str) -> File:
        parts = normalised(path).replace("\\", "/").strip().split("/")
        endings = ("/".join(parts[start:]).lstrip("/") for start in range(len(parts)))
        places = (place / ending for ending in endings for place in (folder, folder.parent))
        if (file := next(filter(None, map(known.get, places)), None)) is None:
            cause = f"{name!r} names the image {path!r}, which is not in the source"
            raise set_aside(name, cause, "Give the folder that holds the images too")
        return file

    parts = blocks({"": rows}, 0, rows.shape[0])
    return [find(_text(path)) for part in parts for path in rows[part].tolist()]
