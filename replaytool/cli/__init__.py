"""The `replaytool` command line.

Each subcommand has a module here that parses its arguments, calls the library, and prints the
result. This module joins them into `main`, and turns errors and Ctrl-C into short messages and exit
statuses. Commands import the heavier parts of the library only when they run, so that `--help`
starts quickly.
"""

import os
import signal
import sys
from typing import Any

import click

from replaytool import interrupts, system
from replaytool.cli.convert import convert
from replaytool.cli.demo import demo
from replaytool.cli.export import export
from replaytool.cli.inspect import inspect
from replaytool.cli.output import tell
from replaytool.cli.show import show
from replaytool.cli.stats import stats
from replaytool.cli.verify import verify
from replaytool.errors import ReplayError
from replaytool.version import VERSION


class _Group(click.Group):
    """A click group that handles signals, and prints errors without a traceback."""

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        """Run as the process's entry point."""
        # Before and after the subcommand there is nothing to clean up, so a signal exits at once.
        for number in system.STOP_SIGNALS:
            signal.signal(number, lambda number, frame: os._exit(130))
        # On Windows, click would expand a glob that is meant for episode ids into file names.
        return super().__call__(*arguments, windows_expand_args=False, **keywords)

    def invoke(self, ctx: click.Context) -> Any:
        """Run the subcommand. The exit status is 1 after an error, and 130 after an interrupt."""
        try:
            with interrupts.catch_interrupts(*system.STOP_SIGNALS):
                return super().invoke(ctx)
        except (ReplayError, OSError) as error:
            if isinstance(error, OSError) and system.is_broken_pipe(error):
                # Python flushes standard output at exit, which would report the closed pipe again.
                os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            else:
                tell(f"Error: {error}", "red")
            ctx.exit(1)
        except KeyboardInterrupt:
            if ctx.invoked_subcommand == "convert":
                tell("Interrupted. Run the same command to continue.", "yellow")
            else:
                tell("Interrupted.", "yellow")
            ctx.exit(130)


@click.group(
    cls=_Group,
    commands=[inspect, convert, stats, verify, show, export, demo],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(VERSION, prog_name="replaytool")
def main() -> None:
    """Convert recorded reinforcement-learning episodes into Zarr stores that are fast to read.

    Start with `replaytool inspect PATH` to see how your files would be read, or with `replaytool
    demo` to try it on sample data.
    """
