"""`replaytool inspect`."""

import json
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from replaytool.cli.convert import FORMAT, MAP, OPTION, TIME_AXIS
from replaytool.cli.output import print_notes, say, shape_text, table, tell
from replaytool.wording import counted, list_some

if TYPE_CHECKING:
    from replaytool.conversion.inspection import Inspection

_MAX_ARRAYS = 60


@click.command()
@click.argument("path", type=click.Path(path_type=Path))
@FORMAT
@OPTION
@MAP
@TIME_AXIS
@click.option("--json", "as_json", is_flag=True, help="Print the same as JSON.")
def inspect(path: Path, as_json: bool, **options: Any) -> None:
    """Show what a file or folder holds, and how it would be converted. Nothing is written."""
    from replaytool.conversion.inspection import inspect as inspect_source

    found = inspect_source(path, **options)
    if as_json:
        fields = {name: kind._asdict() for name, kind in found.fields.items()}
        say(json.dumps(asdict(found) | {"fields": fields}, indent=2))
        return
    _print_files(found)
    _print_reading(found)
    for warning in found.warnings:
        tell(f"Warning: {warning}", "yellow")
    if found.problem:
        say(f"It cannot be converted as it is. {found.problem}", "red")
    if found.command:
        say(f"A command to start from:\n  {found.command}")


def _print_files(found: "Inspection") -> None:
    for outline in found.files:
        say(outline.file, "bold")
        rows = [
            (f"  {e.name}", shape_text(e.shape), e.dtype, e.values, e.meaning)
            for e in outline.arrays
        ]
        if rows:
            table(("  Name", "Shape", "Dtype", "Values", "Read as"), rows[:_MAX_ARRAYS])
        if len(rows) > _MAX_ARRAYS:
            say(f"  and {len(rows) - _MAX_ARRAYS:,} more, which --json lists")
        if outline.problem not in (None, found.problem):
            say(f"  {outline.problem}", "yellow")
        say()


def _print_reading(found: "Inspection") -> None:
    if found.format:
        say(f"Format: {found.format}.")
    if not found.episodes:
        return
    rows = [(name, shape_text(kind.shape), kind.dtype) for name, kind in found.fields.items()]
    table(("Field", "Shape", "Dtype"), rows)
    count = counted(len(found.episodes), "episode")
    lengths = [f"{each.steps:,}{'+' * (each.ending is None)}" for each in found.episodes]
    say(f"{'' if found.is_whole else 'The first '}{count}. Steps: {list_some(lengths, 10)}.")
    endings = Counter(each.ending for each in found.episodes if each.ending)
    endings["with a final observation"] = sum(e.has_final_observation for e in found.episodes)
    say(f"Of these, {', '.join(f'{count:,} {what}' for what, count in endings.items())}.")
    print_notes([note for note in found.notes if not note.startswith("Keys were")], [])
