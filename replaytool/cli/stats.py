"""`replaytool stats`."""

import json
import textwrap
from pathlib import Path
from typing import Any

import click

from replaytool.cli.output import number, print_notes, say, shape_text, table
from replaytool.errors import NotFoundError, ReplayError
from replaytool.reader.store import open_store
from replaytool.show.terminal import bars
from replaytool.wording import counted, list_some, size_text

_MAX_VALUE, _MAX_NAMES = 200, 16

STORE = click.argument("store", required=False, type=click.Path(path_type=Path))


def chosen_store(store: Path | None) -> Path:
    """The store that was named, or else the only one in this folder."""
    if store is not None:
        return store
    folders = [path for path in Path().iterdir() if path.is_dir() and path.name[0] != "."]
    found = sorted(path for path in folders if path.suffix.lower() == ".zarr")
    if not found:
        raise NotFoundError(
            f"{Path.cwd()}: no *.zarr store here. Name one, or run `replaytool convert`."
        )
    if len(found) > 1:
        raise ReplayError(
            f"{Path.cwd()}: has several stores: {list_some([p.name for p in found], 8)}. Name one."
        )
    return found[0]


@click.command()
@STORE
@click.option("--episodes", is_flag=True, help="List every episode too.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def stats(store: Path | None, episodes: bool, as_json: bool) -> None:
    """Describe a store. STORE defaults to the only *.zarr in this folder."""
    path = chosen_store(store)
    figures = open_store(path).summary(episodes)
    if as_json:
        click.echo(json.dumps(figures, indent=2, allow_nan=False))
    else:
        print_summary(path, figures)


def print_summary(path: Path, figures: dict[str, Any]) -> None:
    totals = [counted(figures["num_episodes"], "episode"), counted(figures["num_steps"], "step")]
    if figures["fps"]:
        minutes, seconds = divmod(round(figures["duration_seconds"]), 60)
        totals.append(
            f"duration {minutes // 60}:{minutes % 60:02}:{seconds:02} at {figures['fps']:g} fps"
        )
    say(f"{path}: {', '.join(totals)}, {size_text(figures['disk_bytes'])} on disk", "bold")
    endings = ", ".join(f"{count:,} {name}" for name, count in figures["endings"].items())
    say(f"Endings: {endings}\n")
    keys = "min", "median", "mean", "max"
    rows = [
        (label, *(number(spread[key]) for key in keys), _histogram(spread["histogram"]))
        for label, spread in (("Length", figures["lengths"]), ("Return", figures["returns"]))
        if spread
    ]
    table(("", "Min", "Median", "Mean", "Max", "Histogram"), rows, right=range(1, 5))
    say()
    fields = [_field_row(name, field) for name, field in figures["fields"].items()]
    table(("Field", "Shape", "Dtype", "Range", "Codec", "On disk"), fields, right=[5])
    named = {name: field["names"] for name, field in figures["fields"].items() if field["names"]}
    if named or figures["metadata"]:
        say()
    for key, value in figures["metadata"].items():
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        say(f"{key}: {textwrap.shorten(text, _MAX_VALUE, placeholder=' ...')}")
    for name, labels in named.items():
        say(f"Elements of {name}: {list_some(labels, _MAX_NAMES)}")
    for account in figures["conversions"]:
        say()
        for source in account["sources"]:
            episodes = counted(source["episodes"], "episode")
            say(f"From {source['path']} ({source['format']}): {episodes}")
        print_notes([*account["notes"], *account["warnings"]], account["skipped"])
    if "episodes" in figures:
        say()
        listing = [
            (str(n), row["id"], f"{row['num_steps']:,}", number(row["total_reward"]), row["ending"])
            for n, row in enumerate(figures["episodes"])
        ]
        table(("#", "Episode", "Steps", "Return", "Ending"), listing, right=[0, 2, 3])


def _histogram(counts: list[int]) -> str:
    return bars(count / max(counts) if count else None for count in counts)


def _field_row(name: str, field: dict[str, Any]) -> tuple[str, ...]:
    extent = f"{number(field['min'])} to {number(field['max'])}"
    if field["min"] is None:
        extent = "-"
    if field["categories"] is not None:
        extent = list_some([word[:24] for word in field["categories"]], 2)
    if field["non_finite"]:
        extent += f", {field['non_finite']:,} not finite"
    dtype = field["dtype"] + " text" * (field["categories"] is not None)
    size = size_text(field["disk_bytes"])
    return name, shape_text(field["shape"]), dtype, extent, field["codec"], size
