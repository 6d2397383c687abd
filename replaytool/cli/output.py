"""Printing. Text from a replay is only ever shown as text: no markup, no control characters."""

import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from rich.cells import cell_len
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.text import Text

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_PLAIN_BARS = str.maketrans("▁▂▃▄▅▆▇█", "_.:-=+*#")
_QUIET_SECONDS = 10
_MAX_LISTED = 20


def console(stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)


def _print(text: str, style: str, stderr: bool) -> None:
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
    """A result, for standard output."""
    _print(text, style, stderr=False)


def tell(text: str, style: str = "") -> None:
    """Progress, a warning or an error, for standard error."""
    _print(text, style, stderr=True)


def table(header: Sequence[str], rows: Iterable[Sequence[str]], right: Sequence[int] = ()) -> None:
    """Aligned columns that are never cut short, and quick to print by the hundred thousand."""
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
    if value is None:
        return "-"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e15 else f"{value + 0:.4g}"


def shape_text(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def print_notes(notes: list[str], skipped: list[str]) -> None:
    for note in notes:
        say(f"  {note}")
    if skipped:
        say(f"  Skipped as bad: {len(skipped):,}", "yellow")
    for reason in skipped[:_MAX_LISTED]:
        say(f"    {reason}")
    if len(skipped) > _MAX_LISTED:
        say("    `replaytool stats --json` lists them all.")


@contextmanager
def progress() -> Iterator[Callable[[str, float, str], None]]:
    """Gives `update(label, fraction, detail)`: a bar on a terminal, or else occasional lines."""
    if not sys.stderr.isatty():
        due = time.monotonic() + _QUIET_SECONDS

        def log(label: str, fraction: float, detail: str) -> None:
            nonlocal due
            if time.monotonic() >= due:
                due = time.monotonic() + _QUIET_SECONDS
                tell(f"{label}: {fraction:.0%} {detail}".rstrip())

        yield log
        return
    columns = TextColumn("{task.description}"), BarColumn(), TaskProgressColumn()
    details = TextColumn("{task.fields[detail]}"), TimeRemainingColumn(), TextColumn("left")
    with Progress(*columns, *details, console=console(stderr=True), transient=True) as bar:
        task = bar.add_task("Starting", total=None, detail="")

        def update(label: str, fraction: float, detail: str) -> None:
            if label != bar.tasks[0].description:
                bar.reset(task, description=label, total=1.0, detail=detail)
            bar.update(task, completed=fraction, detail=detail)

        yield update
