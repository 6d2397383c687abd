"""Describing the arrays in a user's files, and what each would be read as.

`replaytool inspect` prints these descriptions. `convert` also puts them in its error when it finds
no replays, together with `--map` options for the user to start from.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from replaytool import system
from replaytool.errors import ReplayError
from replaytool.sources.base import Options
from replaytool.sources.containers import CONTAINERS, NPZ
from replaytool.sources.containers.quoting import quoted
from replaytool.sources.decoders.rows import Rows
from replaytool.sources.decoders.views import problem_of, size_of, whole
from replaytool.sources.errors import MalformedError
from replaytool.sources.files import File
from replaytool.sources.infer import detect
from replaytool.sources.infer.bundles import (
    Bundle,
    Pictures,
    bundles,
    unlisted_bundles,
    zarr_bundles,
)
from replaytool.sources.infer.choices import Inference
from replaytool.sources.infer.names import is_exact_observation_or_action
from replaytool.sources.infer.reader import FileReader
from replaytool.sources.infer.resolve import resolve, with_open_essentials
from replaytool.sources.infer.sampling import STREAMS_SAMPLED, Recipes
from replaytool.sources.infer.tuples import is_position
from replaytool.sources.recipe.options import recipe_of
from replaytool.sources.recipe.roles import Meaning, Role
from replaytool.sources.recipe.schema import Recipe
from replaytool.urls import Location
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
        flags: Command-line arguments for `convert` to start from, such as `["--map", "done=d"]`,
            if the file cannot be converted without any. NAME and AXIS are for the user to replace.
        recipe: The recipe that was inferred for it, as a dict, or None if it cannot be opened.
    """

    file: str
    arrays: list[Entry] = field(default_factory=list)
    problem: str | None = None
    flags: list[str] = field(default_factory=list)
    recipe: dict[str, Any] | None = None

    def command(self, source: Location) -> str:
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


def outlines(
    files: Sequence[File], options: Options, limit: int, recipes: Recipes | None = None
) -> list[Outline]:
    """Return outlines of up to `limit` files, largest first.

    Of files whose names differ only by a number, just the first is described. `recipes` are
    those that were inferred for the source.
    """
    zarr_groups = list(zarr_bundles(files))
    in_zarr = {id(file) for group in zarr_groups for file in group.files}
    other_files = [file for file in files if id(file) not in in_zarr]
    listed = [bundles(container, other_files, options) for container in CONTAINERS]
    listed += [
        unlisted_bundles(container, other_files, options)
        for container in CONTAINERS
        if container.name == options.format
    ]
    families: dict[tuple[str, str], Bundle] = {}
    for bundle in itertools.chain(zarr_groups, *listed):
        families.setdefault(bundle.family, bundle)
    images = Pictures(files)
    largest = sorted(families.values(), key=lambda bundle: -bundle.file.size)[:limit]
    return [_outline(bundle, images, options, recipes) for bundle in largest]


def _outline(
    bundle: Bundle, images: Pictures, options: Options, recipes: Recipes | None
) -> Outline:
    """Describe one bundle as far as it can be read, and record any error as its `problem`."""
    outline = Outline(bundle.file.name if len(bundle.members) == 1 else bundle.stem)
    try:
        bundle = images.attach_series(bundle, is_alone=True)
        bundle = detect.with_named_images(bundle, images, options)
        with bundle.open(options) as contents, np.errstate(all="ignore"):
            reader = FileReader(contents, options, bundle.container is NPZ, recipes)
            is_npz_replay = bundle.container is NPZ and any(
                map(is_exact_observation_or_action, contents)
            )
            _describe(reader, options, outline, is_npz_replay)
    except ReplayError as error:
        outline.problem = str(error)
        if isinstance(error.__cause__, MalformedError) and error.__cause__.flags and outline.arrays:
            outline.flags = list(error.__cause__.flags)
    return outline


def _describe(reader: FileReader, options: Options, outline: Outline, is_replay: bool) -> None:
    """Fill in an outline, one stage at a time, so that an error leaves what was known before it.

    `is_replay` says that the file is converted even if it lacks observations or actions.
    """

    def show(arrays: Mapping[str, Rows], meanings: Mapping[str, Meaning]) -> None:
        # Arrays come before settings, of which a file may have hundreds.
        by_kind = sorted(arrays.items(), key=lambda item: size_of(item[1]) <= 1)
        outline.arrays = [
            Entry(key.strip(), rows.shape, _dtype_text(rows), _values_text(rows))
            for key, rows in by_kind
        ]
        outline.flags = _suggest_flags(meanings) if arrays else []
        if outline.flags and options.format:
            outline.flags += ["--format", options.format]

    show(reader.sample.arrays, {})
    outline.recipe = with_open_essentials(recipe_of(options)).to_json()
    arrays, meanings = reader.choices.label(reader.sample)
    is_explicit = is_replay or bool(options.map or options.format or options.recipe)
    if detect.holds_steps(arrays, meanings, is_explicit):
        show(arrays, meanings)
        try:
            streams = list(itertools.islice(reader.streams(), STREAMS_SAMPLED))
        finally:
            outline.recipe = with_open_essentials(_recipe_so_far(reader)).to_json()
        if not streams:
            return
        read_as = {key.strip(): str(use) for key, use in streams[0].reading.uses.items()}
        outline.recipe = _recipe_so_far(reader).to_json()
        outline.flags = []
    else:
        named = {key: meaning for key, meaning in meanings.items() if not is_position(key)}
        show(arrays, named)
        if len(named) == len(meanings):
            outline.recipe = with_open_essentials(_recipe_so_far(reader)).to_json()
        read_as = {key: _meaning_text(meaning) for key, meaning in named.items()}
    for entry in outline.arrays:
        entry.meaning = read_as.get(entry.name, "")


def _recipe_so_far(reader: FileReader) -> Recipe:
    """Return the user's recipe, or else what this file has shown of one."""
    choices = reader.choices
    if isinstance(choices, Inference):
        return resolve([choices.findings()], choices.recipe).recipe
    return choices.recipe


def _meaning_text(meaning: Meaning) -> str:
    if meaning.role is Role.NEXT:
        return f"next_{meaning.field}"
    return meaning.field or meaning.role.value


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


def _suggest_flags(meanings: Mapping[str, Meaning]) -> list[str]:
    """Return a `--map` argument, with a placeholder, for each essential field that is unknown."""
    roles = {meaning.role for meaning in meanings.values()}
    flags = []
    for role in (Role.OBSERVATION, Role.ACTION):
        if role not in roles:
            flags += ["--map", f"{role.value}=NAME"]
    return flags
