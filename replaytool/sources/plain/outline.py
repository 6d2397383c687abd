"""Describing the arrays in a user's files, and what each would be read as.

`replaytool inspect` prints these descriptions. `convert` also puts them in its error when it finds
no replays, together with `--map` options for the user to start from.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from replaytool import system
from replaytool.errors import ReplayError
from replaytool.sources.base import Options
from replaytool.sources.containers import CONTAINERS, NPZ
from replaytool.sources.containers.quoting import quoted
from replaytool.sources.decoders.rows import Rows, length_of
from replaytool.sources.decoders.views import is_numeric, problem_of, whole
from replaytool.sources.errors import MalformedError
from replaytool.sources.files import File
from replaytool.sources.plain import finding
from replaytool.sources.plain.bundles import Bundle, Pictures, bundles, zarr_bundles
from replaytool.sources.plain.names import Meaning
from replaytool.sources.plain.reader import Reader
from replaytool.wording import list_some

_VALUES_SHOWN = 4
# A row with more values than this is not read just to show a few of them.
_MAX_ROW_VALUES = 1 << 24


@dataclass
class Entry:
    """A description of one array in a file, as `inspect` gives it.

    Attributes:
        name: The array's name, as `--map` takes it.
        shape: The shape of the whole array.
        dtype: The name of its NumPy dtype, or "text" if it is not numeric. It is "" if the array
            cannot be read.
        values: Its first few values as text, or what it holds if it cannot be read.
        meaning: What it would be read as, such as "observation", "done flags" or "metadata". It is
            "" if that is not known.
    """

    name: str
    shape: tuple[int, ...]
    dtype: str
    values: str
    meaning: str = ""


@dataclass
class Outline:
    """A description of the arrays in one file, as `inspect` gives it.

    Attributes:
        file: The file's name within the source. For a Zarr group, or a set of files that hold one
            array each, it is the name of their folder.
        arrays: An `Entry` for each array. If the file keeps its episodes apart, these are the
            arrays of one episode.
        problem: The error that converting the file would give, or None if none was found.
        flags: Command-line arguments for `convert` to start from, such as `["--map", "action=u"]`,
            if the file cannot be converted without any. They are a guess.
    """

    file: str
    arrays: list[Entry] = field(default_factory=list)
    problem: str | None = None
    flags: list[str] = field(default_factory=list)

    def command(self, source: Path) -> str:
        """Return a `replaytool convert` command that uses the suggested `flags`.

        Args:
            source: The file or folder to convert.

        Returns:
            A command, quoted for the user's shell, that writes to `out.zarr`.
        """
        return system.command_line(["replaytool", "convert", str(source), "out.zarr", *self.flags])

    def __str__(self) -> str:
        arrays = list_some([f"{quoted(entry.name)} {entry.shape}" for entry in self.arrays], 8)
        return self.problem or f"{self.file} holds {arrays or 'no arrays'}"


def outlines(files: Sequence[File], options: Options, limit: int) -> list[Outline]:
    """Return outlines of up to `limit` files, largest first.

    Of files whose names differ only by a number, just the first is described.
    """
    zarr_groups = list(zarr_bundles(files))
    in_zarr = {id(file) for group in zarr_groups for file in group.files}
    other_files = [file for file in files if id(file) not in in_zarr]
    other_bundles = (bundles(container, other_files, options) for container in CONTAINERS)
    first_of_family: dict[tuple[str, str], Bundle] = {}
    for bundle in itertools.chain(zarr_groups, *other_bundles):
        first_of_family.setdefault(bundle.family, bundle)
    largest = sorted(first_of_family.values(), key=lambda bundle: -bundle.file.size)
    images = Pictures(files)
    return [_outline(bundle, images, options) for bundle in largest[:limit]]


def _outline(bundle: Bundle, images: Pictures, options: Options) -> Outline:
    """Describe one bundle as far as it can be read, and record any error as its `problem`."""
    outline = Outline(bundle.file.name if len(bundle.members) == 1 else bundle.stem)
    arrays: Mapping[str, Rows] = {}
    meanings: dict[str, Meaning] = {}
    try:
        bundle = images.attach_series(bundle, is_alone=True)
        bundle = finding.with_named_images(bundle, images, options)
        with bundle.open(options) as contents:
            reader = Reader(contents, options, is_lenient=bundle.container is NPZ)
            try:
                arrays = reader.sample.arrays  # these are listed if labelling fails
                arrays, meanings = reader.labelled()
                if finding.holds_steps(arrays, meanings, bool(options.map or options.format)):
                    uses = next(reader.streams()).reading.uses
                    read_as = {key: str(use) for key, use in uses.items()}
                else:
                    read_as = {
                        key: meaning.field or meaning.role for key, meaning in meanings.items()
                    }
                    outline.flags = _suggest_flags(arrays, meanings)
            finally:
                outline.arrays = [
                    Entry(key.strip(), rows.shape, _dtype_text(rows), _values_text(rows))
                    for key, rows in arrays.items()
                ]
            for entry in outline.arrays:
                entry.meaning = read_as.get(entry.name, "")
    except ReplayError as error:
        outline.problem = str(error)
        cause = error.__cause__
        if isinstance(cause, MalformedError) and cause.flags and meanings:
            outline.flags = cause.flags
        else:
            outline.flags = _suggest_flags(arrays, meanings)
    return outline


def _dtype_text(rows: Rows) -> str:
    if problem_of(rows):
        return ""
    return rows.dtype.name if rows.dtype.kind in "biufc" else "text"


def _values_text(rows: Rows) -> str:
    """Return an array's first few values as text, or what it holds if it cannot be read."""
    if problem := problem_of(rows):
        return problem
    values_per_row = math.prod(rows.shape[1:])
    if values_per_row > _MAX_ROW_VALUES:
        return "..."
    num_rows = 1 if values_per_row >= _VALUES_SHOWN else _VALUES_SHOWN
    head = np.asarray(rows[:num_rows]) if rows.shape else whole(rows)
    values = head.reshape(-1)[:_VALUES_SHOWN].tolist()
    texts = [f"{value:.4g}" if isinstance(value, float) else repr(value)[:24] for value in values]
    if math.prod(rows.shape) > len(values):
        texts.append("...")
    return " ".join(texts)


def _suggest_flags(arrays: Mapping[str, Rows], meanings: Mapping[str, Meaning]) -> list[str]:
    """Return `--map` arguments for the user to start from.

    In general, the last unrecognised array becomes the action, and the others the observation.
    """
    roles = {meaning.role for key, meaning in meanings.items() if not key.isdigit()}
    longest = max(map(length_of, arrays.values()), default=0)
    unknown = [
        key
        for key, rows in arrays.items()
        if (key not in meanings or key.isdigit() or meanings[key].role in ("position", "size"))
        and is_numeric(rows)
        and length_of(rows) >= max(1, longest - 1)
    ]
    pairs = {}
    if not roles and len(unknown) == 1 and arrays[unknown[0]].shape[1:2] > (1,):
        # A single matrix is split by its columns.
        pairs = {"observation": f"{unknown[0]}[:-1]", "action": f"{unknown[0]}[-1]"}
    elif not roles and len(unknown) in (3, 4, 5) and all(map(str.isdigit, unknown)):
        pairs = dict(zip(("observation", "action", "reward"), unknown, strict=False))
    else:
        needed_for_observation = 0 if "observation" in roles else 1
        if "action" not in roles and len(unknown) > needed_for_observation:
            pairs["action"] = unknown.pop()
        if "observation" not in roles and unknown:
            are_columns = all(len(arrays[key].shape) == 1 for key in unknown)
            pairs = {"observation": ",".join(unknown) if are_columns else unknown[0]} | pairs
    flags = []
    for target, source in pairs.items():
        flags += ["--map", f"{target}={source}"]
    return flags
