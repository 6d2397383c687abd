"""What a file holds and how it would be understood, for `inspect` and for errors."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from replaytool import system
from replaytool.errors import ReplayError
from replaytool.sources.base import Options
from replaytool.sources.containers import CONTAINERS, NPZ
from replaytool.sources.decoders.rows import Rows, length_of
from replaytool.sources.decoders.views import is_numeric, problem_of, whole
from replaytool.sources.errors import MalformedError
from replaytool.sources.files import File
from replaytool.sources.plain import finding
from replaytool.sources.plain.bundles import Bundle, Pictures, bundles, zarr_bundles
from replaytool.sources.plain.names import Meaning
from replaytool.sources.plain.reader import Reader
from replaytool.wording import list_some

_VALUES = 4
_MAX_ROW_VALUES = 1 << 24


@dataclass
class Entry:
    """`name` is the one that `--map` takes."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    values: str
    meaning: str = ""


@dataclass
class Outline:
    """Of a file that keeps its episodes apart, `arrays` are those of one.

    `flags` are options for `convert` to start from, if it cannot be read as it is.
    """

    file: str
    arrays: list[Entry] = field(default_factory=list)
    problem: str | None = None
    flags: list[str] = field(default_factory=list)

    def command(self, source: Path) -> str:
        return system.command_line(["replaytool", "convert", str(source), "out.zarr", *self.flags])

    def __str__(self) -> str:
        held = list_some([f"{entry.name!r} {entry.shape}" for entry in self.arrays], 8)
        return self.problem or f"{self.file} holds {held or 'no arrays'}"


def outlines(files: Sequence[File], options: Options, limit: int) -> list[Outline]:
    """Of the first few files that differ in more than a number."""
    groups = list(zarr_bundles(files))
    inside = {id(file) for group in groups for file in group.files}
    loose = [file for file in files if id(file) not in inside]
    every = itertools.chain(groups, *(bundles(each, loose, options) for each in CONTAINERS))
    firsts: dict[tuple[str, str], Bundle] = {}
    for bundle in every:
        firsts.setdefault(bundle.family, bundle)
    images, largest = Pictures(files), sorted(firsts.values(), key=lambda each: -each.file.size)
    return [_outline(bundle, images, options) for bundle in largest[:limit]]


def _outline(bundle: Bundle, images: Pictures, options: Options) -> Outline:
    result = Outline(bundle.file.name if len(bundle.members) == 1 else bundle.stem)
    arrays: Mapping[str, Rows] = {}
    meanings: dict[str, Meaning] = {}
    try:
        bundle = finding.with_named_images(images.beside(bundle, True), images, options)
        with bundle.open(options) as contents:
            reader = Reader(contents, options, bundle.container is NPZ)
            try:
                arrays = reader.sample.arrays
                arrays, meanings = reader.labelled()
                account = {key: each.field or each.role for key, each in meanings.items()}
                if finding.holds_steps(arrays, meanings, bool(options.map or options.format)):
                    account = next(reader.streams()).reading.account
                else:
                    result.flags = list(_suggested(arrays, meanings))
            finally:
                result.arrays = [
                    Entry(key.strip(), rows.shape, _dtype(rows), _values(rows))
                    for key, rows in arrays.items()
                ]
            for entry in result.arrays:
                entry.meaning = account.get(entry.name, "")
    except ReplayError as error:
        result.problem = str(error)
        told = error.__cause__.flags if isinstance(error.__cause__, MalformedError) else []
        result.flags = told if told and meanings else [*_suggested(arrays, meanings)]
    return result


def _dtype(rows: Rows) -> str:
    return "" if problem_of(rows) else rows.dtype.name if rows.dtype.kind in "biufc" else "text"


def _values(rows: Rows) -> str:
    if (problem := problem_of(rows)) or math.prod(rows.shape[1:]) > _MAX_ROW_VALUES:
        return problem or "..."
    count = 1 if math.prod(rows.shape[1:]) >= _VALUES else _VALUES
    first = (np.asarray(rows[:count]) if rows.shape else whole(rows)).reshape(-1)[:_VALUES].tolist()
    texts = [f"{v:.4g}" if isinstance(v, float) else repr(v)[:24] for v in first]
    return " ".join(texts + ["..."] * (math.prod(rows.shape) > len(first)))


def _suggested(arrays: Mapping[str, Rows], meanings: Mapping[str, Meaning]) -> Iterator[str]:
    """A first try: the last unknown array as the action, and the others as the observation."""
    roles = {each.role for key, each in meanings.items() if not key.isdigit()}
    rows = max(map(length_of, arrays.values()), default=0)
    unknown = [
        key
        for key, each in arrays.items()
        if (key not in meanings or key.isdigit() or meanings[key].role in ("position", "size"))
        and is_numeric(each)
        and length_of(each) >= max(1, rows - 1)
    ]
    pairs = {}
    if len(unknown) == 1 and not roles and arrays[unknown[0]].shape[1:2] > (1,):
        pairs = {"observation": f"{unknown[0]}[:-1]", "action": f"{unknown[0]}[-1]"}
        unknown = []
    if len(unknown) in (3, 4, 5) and not roles and all(map(str.isdigit, unknown)):
        pairs, unknown = dict(zip(("observation", "action", "reward"), unknown, strict=False)), []
    if "action" not in roles and len(unknown) > ("observation" not in roles):
        pairs["action"] = unknown.pop()
    if "observation" not in roles and unknown:
        columns = [key for key in unknown if len(arrays[key].shape) == 1]
        pairs = {"observation": ",".join(columns) if columns == unknown else unknown[0]} | pairs
    for target, source in pairs.items():
        yield from ("--map", f"{target}={source}")
