"""The `replaytool export` command, which writes a store's episodes in a trainer's own format.

The work is done by `replaytool.export`.
"""

from pathlib import Path

import click

from replaytool.cli.output import print_notes, progress, say, warn
from replaytool.wording import counted


@click.command()
@click.argument("store", type=click.Path(path_type=Path))
@click.argument("output", type=click.Path(path_type=Path))
@click.option(
    "--format",
    "name",
    required=True,
    metavar="NAME",
    help="The format to write: rllib or mlagents.",
)
@click.option(
    "--include",
    multiple=True,
    metavar="GLOB",
    help="Export only the episodes whose id matches. Repeatable.",
)
@click.option("--overwrite", is_flag=True, help="Replace the output file if it exists.")
def export(store: Path, output: Path, name: str, include: tuple[str, ...], overwrite: bool) -> None:
    """Write a store's episodes in a trainer's own format.

    OUTPUT is the file to write, or a folder to put the file in.
    """
    from replaytool.exporters.run import export as export_store

    with progress() as update:
        result = export_store(
            store,
            output,
            name,
            include=include or None,
            overwrite=overwrite,
            on_progress=lambda fraction: update("Exporting", fraction, ""),
        )
    counts = f"{counted(result.num_episodes, 'episode')} and {counted(result.num_steps, 'step')}"
    say(f"Wrote {counts} to {result.output}.", "green")
    print_notes(result.notes)
    for warning in result.warnings:
        warn(warning)
