"""The `replaytool demo` command, which shows the whole workflow on generated data.

It writes a few small recordings in MineRL's format, converts them, prints the store's statistics,
and reads some batches.
"""

import itertools
import tempfile
from pathlib import Path

import click

from replaytool.cli.convert import run_conversion
from replaytool.cli.locations import LocalPath
from replaytool.cli.output import say
from replaytool.cli.stats import print_summary
from replaytool.errors import ExistsError
from replaytool.reader.store import open_store

# This file marks a data folder as the demo's own, which a later demo may overwrite.
_MARKER = ".replaytool-demo"
_SHOWN_FIELDS = ("observation/pov", "action/camera", "reward")


@click.command()
@click.argument(
    "folder", metavar="[DIR]", required=False, type=LocalPath(file_okay=False, path_type=Path)
)
def demo(folder: Path | None) -> None:
    """Generate sample recordings, convert them, and read them back.

    The files are kept in DIR if it is given, and are otherwise deleted at the end.
    """
    if folder is not None:
        _run(folder)
        return
    with tempfile.TemporaryDirectory(prefix="replaytool-", ignore_cleanup_errors=True) as temporary:
        _run(Path(temporary))


def _run(folder: Path) -> None:
    """Run the demo in a folder, printing each command before its output."""
    from replaytool.demo_data import write_replays

    data = folder / "data"
    output = folder / "demo.zarr"
    if (data.exists() or output.exists()) and not (data / _MARKER).exists():
        raise ExistsError(
            f"{folder}: the folder already has a 'data' or 'demo.zarr' that the demo did not make. "
            "Give another folder, so that nothing is overwritten."
        )
    data.mkdir(parents=True, exist_ok=True)
    (data / _MARKER).touch()
    write_replays(data)
    say(f"$ replaytool convert {data} {output}", "cyan")
    run_conversion((data,), output, 1, overwrite=True)
    say(f"\n$ replaytool stats {output}", "cyan")
    store = open_store(output)
    print_summary(output, store.summary())
    say(f"\n>>> for batch in open_store({str(output)!r}).sequences(50).batches(8):", "cyan")
    for batch in itertools.islice(store.sequences(50).batches(8), 3):
        say("  ".join(f"{name} {batch[name].shape}" for name in _SHOWN_FIELDS))
    say("No thread or process was started to read them, so there is nothing to clean up.")
