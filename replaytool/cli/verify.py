"""`replaytool verify`."""

from pathlib import Path

import click

from replaytool import system
from replaytool.cli.convert import JOBS
from replaytool.cli.output import progress, say, tell
from replaytool.cli.stats import STORE, chosen_store
from replaytool.wording import counted


@click.command()
@STORE
@click.option(
    "--against",
    multiple=True,
    metavar="SOURCE",
    type=click.Path(path_type=Path),
    help="Read these replays again, and compare every value.",
)
@JOBS
def verify(store: Path | None, against: tuple[Path, ...], jobs: int | None) -> None:
    """Check every byte of a store. The exit status is 1 if it is damaged."""
    from replaytool.verification.run import verify as verify_store

    path = chosen_store(store)
    with progress() as update:
        verdict = verify_store(
            path,
            [path for source in against for path in system.expanded(source)] or None,
            jobs=jobs or system.usable_cores(),
            on_progress=lambda stage, fraction: update(stage, fraction, ""),
        )
    for finding in verdict.damage:
        say(str(finding), "red")
    for finding in verdict.remarks:
        say(str(finding), "yellow")
    if verdict.reader == "replaytool":
        say(
            "The store was read with replaytool's own reader, because the installed zarr is older "
            "than version 3 and cannot open it."
        )
    if not verdict.ok:
        findings = counted(len(verdict.damage), "finding")
        tell(f"Error: {path} failed verification, with {findings}.", "red")
        raise click.exceptions.Exit(1)
    say(f"{path}: every checksum matches.", "green")
    if against:
        say(f"Equal to the replays: {counted(verdict.compared_episodes, 'episode')}.", "green")
    for name, decibels in verdict.psnr.items():
        say(
            f"{name!r} is lossy: each frame is the JPEG of its replay's, at {decibels:.1f} dB PSNR."
        )
