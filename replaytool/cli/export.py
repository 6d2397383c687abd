"""`replaytool export`."""

from pathlib import Path

import click

from replaytool.cli.output import print_notes, progress, say, tell
from replaytool.wording import counted


@click.command()
@click.argument("store", type=click.Path(path_type=Path))
@click.argument("output", type=click.Path(path_type=Path))
@click.option("--format", "name", required=True, metavar="NAME", help="The trainer's format.")
@click.option("--include", multiple=True, metavar="GLOB", help="Only the episodes whose id fits.")
@click.option("--overwrite", is_flag=True, help="Replace the file that is there.")
def export(store: Path, output: Path, name: str, include: tuple[str, ...], overwrite: bool) -> None:
    """Write a store's episodes for a trainer. OUTPUT is a file, or a folder to put one in."""
    from replaytool.exporters.run import export as export_store

    with progress() as update:
        done = export_store(
            store,
            output,
            name,
            include=include or None,
            overwrite=overwrite,
            on_progress=lambda fraction: update("Exporting", fraction, ""),
        )
    counts = f"{counted(done.num_episodes, 'episode')} and {counted(done.num_steps, 'step')}"
    say(f"Wrote {counts} to {done.output}.", "green")
    print_notes(done.notes, [])
    for warning in done.warnings:
        tell(f"Warning: {warning}", "yellow")
