"""The `replaytool` command. Each subcommand parses, calls the library, and prints."""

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
    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        """The process's entrance. Around the command itself there is nothing to tidy."""
        for number in system.STOP_SIGNALS:
            signal.signal(number, lambda number, frame: os._exit(130))
        # On Windows, click would turn a glob of ids or fields into the names of files.
        return super().__call__(*arguments, windows_expand_args=False, **keywords)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with interrupts.catch_interrupts(*system.STOP_SIGNALS):
                return super().invoke(ctx)
        except (ReplayError, OSError) as error:
            if isinstance(error, OSError) and system.is_broken_pipe(error):
                os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            else:
                tell(f"Error: {error}", "red")
            ctx.exit(1)
        except KeyboardInterrupt:
            resumes = " Run the same command to carry on." * (ctx.invoked_subcommand == "convert")
            tell(f"Interrupted.{resumes}", "yellow")
            ctx.exit(130)


@click.group(
    cls=_Group,
    commands=[inspect, convert, stats, verify, show, export, demo],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(VERSION, prog_name="replaytool")
def main() -> None:
    """Convert reinforcement-learning replays to Zarr once, then read them at memory speed."""
