"""The `replaytool show` command, which displays one episode of a store.

This module draws frames and plots in the terminal. The package `replaytool.show` chooses what to
display, and writes image and video files.
"""

from pathlib import Path

import click
from rich.color import Color
from rich.style import Style
from rich.text import Text

from replaytool.cli.locations import STORAGE_OPTION, LocalPath
from replaytool.cli.output import console, say, table
from replaytool.cli.stats import STORE, chosen_store
from replaytool.fields import Array
from replaytool.reader.index import index_of
from replaytool.reader.store import open_store
from replaytool.show.content import Content, extent_labels, spread
from replaytool.show.terminal import shrunk, sparkline
from replaytool.urls import Location, StorageOptions
from replaytool.wording import counted

_SUFFIXES = (".png", ".mp4", ".gif")
_STRIP_PIXELS = 20
_SHADES = " .:-=+*#%@"


@click.command()
@STORE
@click.option(
    "-e",
    "--episode",
    default="0",
    metavar="ID",
    help="The episode's id, or its number in the store. [default: 0]",
)
@click.option("--steps", metavar="START:STOP", help="Show only this range of steps.")
@click.option(
    "--fields",
    multiple=True,
    metavar="NAME",
    help="Show this field instead of the default ones. Repeatable.",
)
@click.option(
    "-o",
    "--output",
    type=LocalPath(dir_okay=False, path_type=Path),
    help="Write a .png image, or an .mp4 or .gif clip, instead of drawing in the terminal.",
)
@STORAGE_OPTION
def show(
    store: Location | None,
    episode: str,
    steps: str | None,
    fields: tuple[str, ...],
    output: Path | None,
    storage_options: StorageOptions,
) -> None:
    """Show an episode in the terminal, or as an image or a clip.

    STORE defaults to the only *.zarr in the current folder.
    """
    if output and output.suffix.lower() not in _SUFFIXES:
        raise click.BadParameter(
            f"{output} must end in one of {', '.join(_SUFFIXES)}.", param_hint="-o"
        )
    opened = open_store(chosen_store(store), storage_options=storage_options)
    is_number = episode.removeprefix("-").isdecimal() and episode not in index_of(opened).positions
    chosen = opened.episodes[int(episode) if is_number else episode]
    content = Content(opened, chosen, fields or None)
    if output is None:
        _print_episode(content, content.steps(steps))
    else:
        from replaytool.show.files import write

        write(content, content.steps(steps), output)
        say(f"Wrote {output}. {content.title}")
        if task := content.task:
            say(task)
    if hidden := content.hidden_curves:
        say(
            f"Not shown: {counted(hidden, 'curve')} (constant, or moving less than the others). "
            "Use --fields to choose what is shown.",
            "dim",
        )


def _print_episode(content: Content, steps: range) -> None:
    """Print a strip of frames for each camera, and a one-line plot for each curve."""
    width = console().width
    say(content.title, "bold")
    if task := content.task:
        say(task)
    for camera in content.cameras:
        frame_width = content.size(camera, _STRIP_PIXELS)[1] + 1
        shown = spread(steps, max(1, width // frame_width))
        frames = [content.frame(camera, step, 4 * _STRIP_PIXELS) for step in shown]
        say(f"\n{camera}")
        _print_strip([shrunk(frame, frame_width - 1) for frame in frames])
        say("".join(f"step {step:,}".ljust(frame_width) for step in shown).rstrip())
    if content.curves:
        columns = max(10, width - max(len(curve.label) for curve in content.curves) - 26)
        rows = []
        for curve in content.curves:
            values = curve.values[steps.start : steps.stop]
            limits = " to ".join(extent_labels(curve, values))
            rows.append((curve.label, sparkline(values, columns), limits))
        say()
        table(("", f"steps {steps.start:,} to {steps.stop - 1:,}", ""), rows)


def _print_strip(frames: list[Array]) -> None:
    """Print frames side by side, with two rows of pixels in each line of text.

    A colour terminal gets half-block characters, and any other gets characters for shades of grey.
    """
    terminal = console()
    has_blocks = terminal.encoding.startswith("utf")
    in_colour = has_blocks and terminal.color_system and not terminal.no_color
    for row in range(0, _STRIP_PIXELS, 2):
        line = Text()
        for frame in frames:
            for upper, lower in zip(frame[row].tolist(), frame[row + 1].tolist(), strict=True):
                if in_colour:
                    style = Style(color=Color.from_rgb(*upper), bgcolor=Color.from_rgb(*lower))
                    line.append("▀", style)
                else:
                    line.append(_SHADES[sum(upper + lower) * len(_SHADES) // (6 * 256)])
            line.append(" ")
        terminal.print(line)
