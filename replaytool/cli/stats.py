"""The `replaytool stats` command, which describes a store's episodes and fields.

It prints `Store.summary` as tables, or as JSON. The optional STORE argument, which `show` and
`verify` share, is defined here too.
"""

import json
import textwrap
from pathlib import Path
from typing import Any

import click

from replaytool.cli.locations import STORAGE_OPTION, PathOrUrl
from replaytool.cli.output import number, print_notes, print_skipped, say, shape_text, table
from replaytool.errors import NotFoundError, ReplayError
from replaytool.reader.store import open_store
from replaytool.show.content import shortened
from replaytool.show.terminal import bars
from replaytool.urls import Location, StorageOptions
from replaytool.wording import counted, list_some, size_text

_MAX_METADATA_CHARACTERS = 200
_MAX_ELEMENT_NAMES = 16
_MAX_TASK_CHARACTERS = 80

STORE = click.argument("store", required=False, type=PathOrUrl())


def chosen_store(store: Location | None) -> Location:
    """Return the given path or, if there is none, the only *.zarr in the current folder."""
    if store is not None:
        return store
    folders = [path for path in Path().iterdir() if path.is_dir() and path.name[0] != "."]
    found = sorted(path for path in folders if path.suffix.lower() == ".zarr")
    if not found:
        raise NotFoundError(
            f"{Path.cwd()}: there is no *.zarr store here. Give the path of a store, or create one "
            "with `replaytool convert`."
        )
    if len(found) > 1:
        names = list_some([path.name for path in found], 8)
        raise ReplayError(
            f"{Path.cwd()}: this folder has several stores: {names}. Give the path of one."
        )
    return found[0]


@click.command()
@STORE
@click.option("--episodes", is_flag=True, help="Also list every episode.")
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
@STORAGE_OPTION
def stats(
    store: Location | None, episodes: bool, as_json: bool, storage_options: StorageOptions
) -> None:
    """Describe a store's episodes, fields and conversion notes.

    STORE defaults to the only *.zarr in the current folder.
    """
    path = chosen_store(store)
    summary = open_store(path, storage_options=storage_options).summary(episodes)
    if as_json:
        click.echo(json.dumps(summary, indent=2, allow_nan=False))
    else:
        print_summary(path, summary)


def print_summary(path: Location, summary: dict[str, Any]) -> None:
    """Print the result of `Store.summary` as text and tables."""
    _print_totals(path, summary)
    say()
    fields = [_field_row(name, field) for name, field in summary["fields"].items()]
    table(("Field", "Shape", "Dtype", "Range", "Codec", "On disk"), fields, right=[5])
    _print_metadata(summary)
    for entry in summary["conversions"]:
        say()
        _print_log_entry(entry)
    if "episodes" in summary:
        say()
        _print_episodes(summary["episodes"])


def _print_episodes(episodes: list[dict[str, Any]]) -> None:
    """Print a table of the episodes, with a column of their tasks if they have any."""
    header = ["#", "Episode", "Steps", "Return", "Ending"]
    rows = [
        [str(index), row["id"], f"{row['num_steps']:,}", number(row["total_reward"]), row["ending"]]
        for index, row in enumerate(episodes)
    ]
    if "task" in episodes[0]:
        header.append("Task")
        for cells, row in zip(rows, episodes, strict=True):
            cells.append(shortened(row["task"], _MAX_TASK_CHARACTERS))
    table(header, rows, right=[0, 2, 3])


def _print_totals(path: Location, summary: dict[str, Any]) -> None:
    """Print the store's counts, and the distributions of episode length and return."""
    totals = [counted(summary["num_episodes"], "episode"), counted(summary["num_steps"], "step")]
    if summary["fps"]:
        minutes, seconds = divmod(round(summary["duration_seconds"]), 60)
        totals.append(
            f"duration {minutes // 60}:{minutes % 60:02}:{seconds:02} at {summary['fps']:g} fps"
        )
    say(f"{path}: {', '.join(totals)}, {size_text(summary['disk_bytes'])} on disk", "bold")
    endings = ", ".join(f"{count:,} {name}" for name, count in summary["endings"].items())
    say(f"Endings: {endings}\n")
    keys = "min", "median", "mean", "max"
    rows = [
        (label, *(number(spread[key]) for key in keys), _histogram(spread["histogram"]))
        for label, spread in (("Length", summary["lengths"]), ("Return", summary["returns"]))
        if spread
    ]
    table(("", "Min", "Median", "Mean", "Max", "Histogram"), rows, right=range(1, 5))


def _print_metadata(summary: dict[str, Any]) -> None:
    """Print the store's metadata, and the names of the elements of any field that has them."""
    named = {name: field["names"] for name, field in summary["fields"].items() if field["names"]}
    if named or summary["metadata"]:
        say()
    for key, value in summary["metadata"].items():
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        say(f"{key}: {textwrap.shorten(text, _MAX_METADATA_CHARACTERS, placeholder=' ...')}")
    for name, labels in named.items():
        say(f"Elements of {name}: {list_some(labels, _MAX_ELEMENT_NAMES)}")


def _print_log_entry(entry: dict[str, Any]) -> None:
    """Print one conversion's sources, and all its notes and warnings in full."""
    for source in entry["sources"]:
        episodes = counted(source["episodes"], "episode")
        say(f"From {source['path']} ({source['format']}): {episodes}")
    # Stores from release 0.2.0 and earlier have no "messages", but all have these two lists.
    print_notes([*entry["notes"], *entry["warnings"]])
    print_skipped(entry["skipped"])


def _histogram(counts: list[int]) -> str:
    """Draw a histogram as one line of bar characters."""
    return bars(count / max(counts) if count else None for count in counts)


def _field_row(name: str, field: dict[str, Any]) -> tuple[str, ...]:
    """Return a field's cells for the table of fields."""
    extent = f"{number(field['min'])} to {number(field['max'])}"
    if field["min"] is None:
        extent = "-"
    if field["categories"] is not None:
        extent = list_some([word[:24] for word in field["categories"]], 2)
    if field["non_finite"]:
        extent += f", {field['non_finite']:,} not finite"
    dtype = field["dtype"] if field["categories"] is None else f"{field['dtype']} text"
    size = size_text(field["disk_bytes"])
    return name, shape_text(field["shape"]), dtype, extent, field["codec"], size
