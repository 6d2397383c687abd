"""Inferring the recipes of a source from a sample of its files, while it is planned.

Files that have the same arrays share one recipe, so a short file is read like the others although
its own data shows too little. The store records these recipes, and appends and `verify --against`
use them again.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from replaytool import interrupts
from replaytool.errors import ArgumentError, BadReplayError
from replaytool.sources.base import Event, Note, Options, Task
from replaytool.sources.containers import ARROW, CSV, JSON, NPZ, PARQUET, PICKLE
from replaytool.sources.infer.bundles import Bundle
from replaytool.sources.infer.choices import Inference
from replaytool.sources.infer.hypothesis import Basis, Hypothesis
from replaytool.sources.infer.reader import FileReader, layout_of
from replaytool.sources.infer.resolve import Findings, resolve
from replaytool.sources.recipe.options import recipe_of
from replaytool.sources.recipe.schema import Recipe

# Recipes by the layout of the files that they are for. See `layout_of`.
Recipes = Mapping[str, Recipe]

_FILES_SAMPLED = 8
STREAMS_SAMPLED = 16
# A pickle or a JSON document must be parsed whole. After the first, they are sampled only up to
# this many bytes, or this fraction of all their bytes if that is more.
_MAX_PARSED_BYTES = 1 << 20
_MAX_PARSED_FRACTION = 0.05
# Of a larger table, only the first rows are sampled. Later rows could overturn the other slots.
_MAX_WHOLE_TABLE_BYTES = 128 << 10
_TABLES = (CSV, JSON, PARQUET, ARROW)
_SLOTS_OF_FIRST_ROWS = ("fields", "time_axis", "autoreset")


@dataclass(frozen=True)
class BundleReader:
    """The `Task.read` of one bundle."""

    bundle: Bundle
    options: Options
    recipes: Recipes = field(default_factory=dict)

    def __call__(self) -> Iterator[Event]:
        with self.bundle.open(self.options) as contents:
            yield from contents.notes
            is_lenient = self.bundle.container is NPZ
            reader = FileReader(contents, self.options, is_lenient, self.recipes)
            yield from reader.events(self.bundle.stem)


def _sample(tasks: Iterable[Task], is_quick: bool) -> dict[str, list[Findings]]:
    """Return what a few of the tasks' files show, by their layout.

    With `is_quick`, only the first rows of a large table are parsed.
    """
    readers = [task.read for task in tasks if isinstance(task.read, BundleReader)]
    by_layout = defaultdict(list)
    for each in _spread([reader for reader in readers if not reader.options.recipe]):
        interrupts.check()
        is_preview = is_quick and each.bundle.num_bytes > _MAX_WHOLE_TABLE_BYTES
        # A file that cannot be read shows nothing. Its own task reports the reason.
        with (
            suppress(BadReplayError, ArgumentError),
            np.errstate(all="ignore"),
            each.bundle.open(each.options, is_preview) as arrays,
        ):
            reader = FileReader(arrays, each.options, each.bundle.container is NPZ)
            assert isinstance(reader.choices, Inference)
            if list(itertools.islice(reader.streams(), STREAMS_SAMPLED)):
                findings = reader.choices.findings()
                if is_quick:
                    findings = _binding(findings, is_preview and each.bundle.container in _TABLES)
                by_layout[layout_of(reader.sample)].append(findings)
    return by_layout


def _binding(findings: Findings, is_partial: bool) -> Findings:
    """Return only those findings that are firm enough to be held against other rows and files."""
    hypotheses = [
        each
        for each in findings.hypotheses
        if each.basis is not Basis.HINT
        and (not is_partial or each.basis is Basis.NAME or each.slot in _SLOTS_OF_FIRST_ROWS)
    ]
    return findings._replace(hypotheses=hypotheses)


def _spread(readers: Sequence[BundleReader]) -> Iterator[BundleReader]:
    """Yield the readers to sample, which are spread evenly from the first to the last."""

    def parsed_bytes(reader: BundleReader) -> int:
        return reader.bundle.num_bytes if reader.bundle.container in (PICKLE, JSON) else 0

    budget = max(_MAX_PARSED_BYTES, _MAX_PARSED_FRACTION * sum(map(parsed_bytes, readers)))
    count = min(len(readers), _FILES_SAMPLED)
    for number in range(count):
        reader = readers[number * (len(readers) - 1) // max(1, count - 1)]
        cost = parsed_bytes(reader) if number else 0
        if cost <= budget:
            budget -= cost
            yield reader


def infer_recipes(tasks: Iterable[Task], options: Options) -> tuple[Recipes, list[Note]]:
    """Return a recipe for each layout in a sample of the tasks, and warnings if files disagree."""
    recipes = {}
    notes: list[Note] = []
    for layout, findings in _sample(tasks, is_quick=True).items():
        best = max(findings, key=lambda each: each.basis)
        if any(each.basis is best.basis and each.fields != best.fields for each in findings):
            continue  # the files only look alike
        recipes[layout], conflicts = resolve(findings, recipe_of(options))
        notes += itertools.starmap(_conflict_note, conflicts)
    return recipes, notes


def joint_recipe(tasks: Iterable[Task], options: Options) -> dict[str, Any] | None:
    """Return one recipe for all the tasks' files, to be edited, or None if none could be read.

    It is inferred from whole tables, because a user's recipe leaves nothing to later rows.
    """
    findings = [each for group in _sample(tasks, is_quick=False).values() for each in group]
    return resolve(findings, recipe_of(options)).recipe.to_json() if findings else None


def follow(tasks: Iterable[Task], recipes: Recipes) -> None:
    """Make the tasks that read a user's own files use these recipes."""
    for task in tasks:
        if isinstance(task.read, BundleReader):
            task.read = replace(task.read, recipes=recipes)


def recipes_to_json(recipes: Recipes) -> dict[str, Any]:
    """Return recipes as a store's history holds them."""
    return {layout: recipe.to_json() for layout, recipe in recipes.items()}


def recipes_from_json(saved: Mapping[str, Any]) -> Recipes:
    """Return the recipes that `recipes_to_json` saved."""
    return {layout: Recipe.from_json(recipe) for layout, recipe in saved.items()}


def _conflict_note(first: Hypothesis, second: Hypothesis) -> Note:
    text = (
        f"Files or groups with the same arrays disagree about the recipe's {first.slot}, so each "
        f"was read as its own data shows. In one, {first.evidence}. In another, {second.evidence}. "
        "If they were all recorded in the same way, save a recipe with `replaytool inspect "
        "--save-recipe`, fill in that slot, and pass it with --recipe"
    )
    return Note(text, warning=True, code="files-disagree")
