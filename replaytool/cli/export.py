"""The `replaytool export` command, which writes a store's episodes in a trainer's own format.

The work is done by `replaytool.export`.
"""

from pathlib import Path

import click

from replaytool.cli.convert import parse_pairs
from replaytool.cli.locations import STORAGE_OPTION, LocalPath, PathOrUrl
from replaytool.cli.output import print_notes, progress, say, warn
from replaytool.urls import Location, StorageOptions
from replaytool.wording import counted


@click.command()
@click.argument("store", type=PathOrUrl())
@click.argument("output", type=LocalPath(path_type=Path))
@click.option(
    "--format",
    "name",
    required=True,
    metavar="NAME",
    help="The format to write: lerobot, minari, rllib or mlagents.",
)
@click.option(
    "--include",
    multiple=True,
    metavar="GLOB",
    help="Export only the episodes whose id matches. Repeatable.",
)
@click.option(
    "--option",
    "options",
    multiple=True,
    metavar="NAME=VALUE",
    callback=parse_pairs,
    help="Set an option of the format. For lerobot: version=2.1, data=link, frames=copy, crf, fps, "
    "task, task_field, state, environment_state and action. For minari: id. Repeatable.",
)
@click.option(
    "-j",
    "--jobs",
    type=click.IntRange(1),
    metavar="N",
    help="The number of threads that decode and encode. [default: all cores]",
)
@click.option("--overwrite", is_flag=True, help="Replace an earlier export at OUTPUT.")
@STORAGE_OPTION
def export(
    store: Location,
    output: Path,
    name: str,
    include: tuple[str, ...],
    options: dict[str, str],
    jobs: int | None,
    overwrite: bool,
    storage_options: StorageOptions,
) -> None:
    """Write a store's episodes in a trainer's own format.

    For LeRobot and Minari, OUTPUT is the dataset's folder. For RLlib and ML-Agents, it is the file
    to write, or a folder to put the file in.
    """
    from replaytool.exporters.run import export as export_store

    with progress() as update:
        result = export_store(
            store,
            output,
            name,
            include=include or None,
            overwrite=overwrite,
            options=options,
            jobs=jobs,
            storage_options=storage_options,
            on_progress=lambda fraction: update("Exporting", fraction, ""),
        )
    counts = f"{counted(result.num_episodes, 'episode')} and {counted(result.num_steps, 'step')}"
    say(f"Wrote {counts} to {result.output}.", "green")
    print_notes(result.notes)
    for warning in result.warnings:
        warn(warning)
