"""Printing for every command: lines, tables, notes and the progress bar.

Results go to standard output, and progress, warnings and errors go to standard error. Names in a
user's files can hold anything, so text is never read as markup, and control characters are escaped.
"""

import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from rich.cells import cell_len
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.text import Text

from replaytool.wording import counted

# Control characters except tab and newline, marks that reverse text, and lone surrogates.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_PLAIN_BARS = str.maketrans("▁▂▃▄▅▆▇█", "_.:-=+*#")
_LOG_INTERVAL_SECONDS = 10
_MAX_SKIPPED_LISTED = 20


def console(stderr: bool = False) -> Console:
    """Return a rich console that prints text as it is, with no markup or wrapping."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)


def _print(text: str, style: str, stderr: bool) -> None:
    """Print a line that is safe for the stream's encoding. Only a terminal gets the style."""
    stream = sys.stderr if stderr else sys.stdout
    text = _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)
    encoding = stream.encoding or "utf-8"
    if not "▁".encode(encoding, "ignore"):  # as when Windows redirects to a file
        text = text.translate(_PLAIN_BARS)
    text = text.encode(encoding, "backslashreplace").decode(encoding)
    if style and stream.isatty():
        console(stderr).print(Text(text, style))
    else:
        print(text, file=stream, flush=True)


def say(text: str = "", style: str = "") -> None:
    """Print a result to standard output."""
    _print(text, style, stderr=False)


def tell(text: str, style: str = "") -> None:
    """Print progress, a warning or an error to standard error."""
    _print(text, style, stderr=True)


def warn(text: str) -> None:
    """Print a warning to standard error."""
    tell(f"Warning: {text}", "yellow")


def table(header: Sequence[str], rows: Iterable[Sequence[str]], right: Sequence[int] = ()) -> None:
    """Print rows in aligned columns. `right` has the positions of right-aligned columns.

    Unlike rich's tables, this never cuts a cell short, and is fast for 100,000 rows.
    """
    cells = [
        [cell.replace("\n", "\\n").replace("\t", "\\t") for cell in row] for row in (header, *rows)
    ]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]

    def line(row: Sequence[str]) -> str:
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
        padded = [gaps[i] + cell if i in right else cell + gaps[i] for i, cell in enumerate(row)]
        return "  ".join(padded).rstrip()

    if any(header):
        say(line(header), "bold")
    say("\n".join(map(line, cells[1:])))


def number(value: float | None) -> str:
    """Format a number for a table, to about four digits. None is shown as a dash."""
    if value is None:
        return "-"
    # Adding 0 turns -0.0 into 0.0.
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e15 else f"{value + 0:.4g}"


def shape_text(shape: Sequence[int]) -> str:
    """Format a shape as "64x64x3", or as "scalar" if it is empty."""
    return "x".join(map(str, shape)) or "scalar"


def print_notes(notes: Iterable[str]) -> None:
    """Print each note on an indented line."""
    for note in notes:
        say(f"  {note}")


def print_skipped(reasons: Sequence[str], is_logged: bool = True) -> None:
    """Print the first reasons for what `--skip-bad` skipped.

    `is_logged` says whether the store's history has the full list.
    """
    if not reasons:
        return
    say(f"  Skipped {counted(len(reasons), 'bad replay')}:", "yellow")
    for reason in reasons[:_MAX_SKIPPED_LISTED]:
        say(f"    {reason}")
    if len(reasons) > _MAX_SKIPPED_LISTED:
        hint = " `replaytool stats --json` lists them all." if is_logged else ""
        say(f"    And {len(reasons) - _MAX_SKIPPED_LISTED:,} more.{hint}")


@contextmanager
def progress() -> Iterator[Callable[[str, float, str], None]]:
    """Show progress while the block runs. The block gets `update(label, fraction, detail)`.

    A terminal shows a bar. Anything else, such as a log file, gets a line every ten seconds.
    """
    if not sys.stderr.isatty():
        next_line = time.monotonic() + _LOG_INTERVAL_SECONDS

        def log(label: str, fraction: float, detail: str) -> None:
            nonlocal next_line
            if time.monotonic() >= next_line:
                next_line = time.monotonic() + _LOG_INTERVAL_SECONDS
                tell(f"{label}: {fraction:.0%} {detail}".rstrip())

        yield log
        return
    with Progress(
        TextColumn("{task.description}"),
        BarColumn(),
        TaskProgressColumn(),
        TextColumn("{task.fields[detail]}"),
        TimeRemainingColumn(),
        TextColumn("left"),
        console=console(stderr=True),
        transient=True,
    ) as bar:
        task = bar.add_task("Starting", total=None, detail="")

        def update(label: str, fraction: float, detail: str) -> None:
            if label != bar.tasks[0].description:
                bar.reset(task, description=label, total=1.0, detail=detail)
            bar.update(task, completed=fraction, detail=detail)

        yield update
