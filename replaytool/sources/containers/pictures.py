"""Reading many PNG or JPEG files as one array of frames.

People save frames beside their actions in two ways: as a series of numbered files, such as
`images/0.png` and `images/1.png`, or with a column of a table that gives each frame's path.
`sources.infer.bundles` uses this module for both. Frames are decoded only when they are read.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from replaytool.sources.containers.quoting import quoted, shortened
from replaytool.sources.decoders import images
from replaytool.sources.decoders.rows import Rows, blocks
from replaytool.sources.decoders.views import View, gaps_of, problem_of, unusable
from replaytool.sources.errors import MalformedError, blaming, set_aside
from replaytool.sources.files import File, normalised
from replaytool.wording import short_repr

SUFFIXES = (".png", ".jpg", ".jpeg")
# A file's stem as the text before its last number, that number, and the text after it.
_NUMBERED = re.compile(r"(.*?)[-_. ]?(\d+)[-_. ]?(\D*)")


def image_rows(name: str, files: Sequence[File], is_lazy: bool) -> Rows:
    """Return an array with one row for each image file. The first file gives its shape and dtype.

    With `is_lazy`, JPEG files may be passed on to the store without being decoded.
    """
    with blaming(files[0]):
        shape, dtype = images.layout_of(files[0].read(), "tables")
    frames: Any = images.Images(
        name,
        (len(files), *shape),
        dtype,
        lambda rows: [file.read() for file in files[rows]],
        lambda data: images.decode(data, "tables"),
        is_lazy=is_lazy,
    )
    return View(frames.shape, dtype, frames.__getitem__)


def find_series(folder: PurePosixPath, files: Iterable[File]) -> dict[str, dict[int, File]]:
    """Group the numbered images under `folder` into series, and return each one's files by number.

    A series is named after its subfolder. If that has several series, or there is no subfolder,
    the name includes the text that its files share. A single image is not a series.
    """
    groups: dict[str, dict[int, File]] = defaultdict(dict)
    for file in files:
        if match := _NUMBERED.fullmatch(file.location.stem):
            before, number, after = match.groups()
            parts = (*file.folder.relative_to(folder).parts, before, after)
            groups["/".join(filter(None, parts))][int(number)] = file
    heads = [name.partition("/")[0] for name in groups]
    series = {}
    for head, (full_name, by_number) in zip(heads, groups.items(), strict=True):
        if len(by_number) > 1:
            name = head if heads.count(head) == 1 else full_name
            series[name or "image"] = dict(sorted(by_number.items()))
    return series


def series_rows(name: str, numbered: dict[int, File], is_lazy: bool) -> Rows:
    """Return a series as an array, which is unusable if its regular numbering has a gap."""
    increments = np.diff(list(numbered))
    is_gap = increments != increments.min()
    if is_gap.any() and np.median(increments) == increments.min():
        before_gap = list(numbered.values())[int(np.argmax(is_gap))]
        problem = f"numbered images with a gap after {shortened(before_gap.location.name)}"
        return unusable(name, problem, (len(numbered),))
    return image_rows(name, list(numbered.values()), is_lazy)


def holds_paths(rows: Rows) -> bool:
    """Return whether an array is a column of image paths, judging by its first row."""
    if problem_of(rows) or len(rows.shape) != 1 or rows.dtype.kind not in "USO":
        return False
    return any(_as_text(path).lower().endswith(SUFFIXES) for path in rows[:1].tolist())


def _as_text(value: Any) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def resolve_paths(
    name: str, rows: Rows, folder: PurePosixPath, known: Mapping[PurePosixPath, File]
) -> list[File]:
    """Return the image file that each row of a column of paths refers to.

    Paths are only looked up in `known`, the source's own images, so a table cannot make us open
    any other file. A path may come from another machine, so leading folders are dropped from it
    until the rest is found in `folder` or in its parent. A bare name may also be in just one
    subfolder.
    """
    gaps = gaps_of(rows)
    if gaps is not None:
        cause = f"row {gaps.argmax() + 1} has no image path in {quoted(name)}"
        raise MalformedError(cause, "Fill in the missing paths, or remove those rows")

    @cache
    def subfolders() -> set[PurePosixPath]:
        return {location.parent for location in known if location.parent.parent == folder}

    def find(path: str) -> File:
        parts = normalised(path).replace("\\", "/").strip().split("/")
        for start in range(len(parts)):
            ending = "/".join(parts[start:]).lstrip("/")
            for parent in (folder, folder.parent):
                if file := known.get(parent / ending):
                    return file
        if len(parts) == 1:
            matches = [known[each / path] for each in subfolders() if each / path in known]
            if len(matches) == 1:
                return matches[0]
        image = short_repr(path, 200)
        cause = f"{quoted(name)} refers to the image {image}, which is not in the source"
        raise set_aside(name, cause, "Convert a folder that holds both this file and its images")

    slices = blocks({"": rows}, 0, rows.shape[0])
    return [find(_as_text(path)) for block in slices for path in rows[block].tolist()]
