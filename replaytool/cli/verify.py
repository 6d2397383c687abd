"""The `replaytool verify` command, which checks a store for damage.

It prints the findings of `replaytool.verify`, and exits with status 1 if there is any damage.
"""

import click

from replaytool import system
from replaytool.cli.convert import JOBS
from replaytool.cli.locations import STORAGE_OPTION, PathOrUrl, expanded
from replaytool.cli.output import progress, say, tell
from replaytool.cli.stats import STORE, chosen_store
from replaytool.urls import Location, StorageOptions, Url
from replaytool.wording import counted


@click.command()
@STORE
@click.option(
    "--against",
    multiple=True,
    metavar="SOURCE",
    type=PathOrUrl(),
    help="Also read this source again, and compare every value with the store. Repeatable.",
)
@JOBS
@STORAGE_OPTION
def verify(
    store: Location | None,
    against: tuple[Location, ...],
    jobs: int | None,
    storage_options: StorageOptions,
) -> None:
    """Check every byte of a store against its checksums.

    The exit status is 1 if the store is damaged, or differs from a source given with --against.
    STORE defaults to the only *.zarr in the current folder.
    """
    from replaytool.verification.run import verify as verify_store

    path = chosen_store(store)
    with progress() as update:
        verdict = verify_store(
            path,
            expanded(against) or None,
            jobs=jobs or system.usable_cores(),
            on_progress=lambda stage, fraction: update(stage, fraction, ""),
            storage_options=storage_options,
        )
    for finding in verdict.damage:
        say(str(finding), "red")
    for finding in verdict.remarks:
        say(str(finding), "yellow")
    if verdict.reader == "replaytool" and not isinstance(path, Url):
        say(
            "The store was read with replaytool's own reader, because the installed zarr is older "
            "than version 3 and cannot open it."
        )
    if not verdict.ok:
        problems = counted(len(verdict.damage), "problem")
        tell(f"Error: {path} failed verification, with {problems} listed above.", "red")
        raise click.exceptions.Exit(1)
    say(f"{path}: every checksum matches.", "green")
    if against:
        compared = counted(verdict.compared_episodes, "episode")
        say(f"Compared {compared} with the replays, and found no differences.", "green")
    for name, decibels in verdict.psnr.items():
        say(
            f"{name!r} has a lossy codec. Its frames match the replays to within the codec's "
            f"error, with a PSNR of {decibels:.1f} dB."
        )
