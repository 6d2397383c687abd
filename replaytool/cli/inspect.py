"""The `replaytool inspect` command, which previews how a source would be converted.

It prints the result of `replaytool.inspect` as tables, or as JSON.
"""

import json
import textwrap
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from replaytool.cli.convert import (
    FORMAT,
    MAP,
    MAX_EPISODE_STEPS,
    OBSERVATION_AFTER_ACTION,
    OPTION,
    POLICY,
    RECIPE,
    SPLIT_ON,
    TIME_AXIS,
)
from replaytool.cli.locations import STORAGE_OPTION, LocalPath, PathOrUrl
from replaytool.cli.output import print_notes, say, shape_text, table, warn
from replaytool.errors import ExistsError, ReplayError, reporting_path_errors
from replaytool.urls import Location
from replaytool.wording import counted, list_some

if TYPE_CHECKING:
    from replaytool.conversion.inspection import Inspection

_MAX_ARRAYS = 60
_MAX_SLOT_CHARACTERS = 400


@click.command()
@click.argument("path", type=PathOrUrl())
@FORMAT
@OPTION
@MAP
@TIME_AXIS
@RECIPE
@OBSERVATION_AFTER_ACTION
@POLICY
@SPLIT_ON
@MAX_EPISODE_STEPS
@click.option(
    "--save-recipe",
    type=LocalPath(dir_okay=False, path_type=Path),
    metavar="FILE",
    help="Write the recipe to this new JSON file, to edit and pass to `convert --recipe`.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
@STORAGE_OPTION
def inspect(path: Location, as_json: bool, save_recipe: Path | None, **options: Any) -> None:
    """Show what a file or folder holds, and how it would be converted.

    Only the start of a large source is read, and no store is written.
    """
    from replaytool.conversion.inspection import inspect as inspect_source

    inspection = inspect_source(path, **options)
    if save_recipe:
        _save_recipe(inspection, save_recipe)
    if as_json:
        fields = {name: kind._asdict() for name, kind in inspection.fields.items()}
        say(json.dumps(asdict(inspection) | {"fields": fields}, indent=2))
        return
    _print_files(inspection)
    _print_recipe(inspection)
    _print_episodes(inspection)
    for warning in inspection.warnings:
        warn(warning)
    if inspection.problem:
        say(f"This source cannot be converted as it is. {inspection.problem}", "red")
    if inspection.command:
        say(f"A command to start from (fill in any capitals):\n  {inspection.command}")


@reporting_path_errors()
def _save_recipe(inspection: "Inspection", path: Path) -> None:
    """Write the recipe to a file that does not exist yet, so that no edited recipe is lost."""
    if inspection.recipe is None:
        reason = inspection.problem or f"The format {inspection.format} needs none."
        raise ReplayError(f"{path}: there is no recipe to save. {reason}")
    if path.exists():
        raise ExistsError(f"{path}: the file exists", remedy="Remove it, or choose another name")
    path.write_text(json.dumps(inspection.recipe, indent=2) + "\n", "utf-8")


def _print_recipe(inspection: "Inspection") -> None:
    """Print the recipe's slots, one to a line, and the evidence for them."""
    if inspection.recipe is None:
        return
    say("Recipe", "bold")
    for slot, value in inspection.recipe.items():
        if slot not in ("version", "evidence"):
            say(f"  {slot}: {textwrap.shorten(json.dumps(value), _MAX_SLOT_CHARACTERS)}")
    for slot, reason in inspection.recipe["evidence"].items():
        say(f"  Evidence for {slot}: {textwrap.shorten(str(reason), 2 * _MAX_SLOT_CHARACTERS)}.")
    say()


def _print_files(inspection: "Inspection") -> None:
    """Print a table of the arrays in each outlined file."""
    for outline in inspection.files:
        say(outline.file, "bold")
        rows = [
            (f"  {array.name}", shape_text(array.shape), array.dtype, array.values, array.meaning)
            for array in outline.arrays
        ]
        if rows:
            table(("  Name", "Shape", "Dtype", "Values", "Read as"), rows[:_MAX_ARRAYS])
        if len(rows) > _MAX_ARRAYS:
            say(f"  and {len(rows) - _MAX_ARRAYS:,} more, which --json lists")
        if outline.problem not in (None, inspection.problem):
            say(f"  {outline.problem}", "yellow")
        say()


def _print_episodes(inspection: "Inspection") -> None:
    """Print the format, the fields, the episodes' lengths and endings, and the notes."""
    if inspection.format:
        say(f"Format: {inspection.format}.")
    episodes = inspection.episodes
    if not episodes:
        return
    rows = [(name, shape_text(kind.shape), kind.dtype) for name, kind in inspection.fields.items()]
    table(("Field", "Shape", "Dtype"), rows)
    count = counted(len(episodes), "episode")
    if not inspection.is_whole:
        count = f"The first {count}"
    # A plus sign marks an episode that was not read to its end.
    lengths = [
        f"{episode.steps:,}" if episode.ending else f"{episode.steps:,}+" for episode in episodes
    ]
    say(f"{count}. Steps: {list_some(lengths, 10)}.")
    endings = Counter(episode.ending for episode in episodes if episode.ending)
    endings["with a final observation"] = sum(episode.has_final_observation for episode in episodes)
    say(f"Of these, {', '.join(f'{total:,} {ending}' for ending, total in endings.items())}.")
    # The column "Read as" has already shown what each key means.
    print_notes(
        message.text
        for message in inspection.messages
        if not message.warning and message.code != "key-meanings"
    )
