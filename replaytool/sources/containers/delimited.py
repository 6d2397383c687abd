"""CSV and TSV files, as programs and spreadsheets save them."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import NamedTuple

from replaytool.fields import BLOCK_BYTES
from replaytool.sources.base import MAX_RECORD_BYTES, Note
from replaytool.sources.containers import cells
from replaytool.sources.containers.base import Contents, ReadHints
from replaytool.sources.containers.spill import Cells, spilled
from replaytool.sources.decoders.text import text_of
from replaytool.sources.errors import MalformedError, blaming
from replaytool.sources.files import File
from replaytool.versions import csv_reader

_SEPARATORS = "\t;,"  # a tie goes to the first, since the commas may be decimal
_SAMPLE_ROWS = 50
_UNNAMED = re.compile(r"(Unnamed: \d+(\.\d+)?)?")
_BLOCK_CELLS = 1 << 16


class _Layout(NamedTuple):
    """`header` is the row that names the columns, if any does. `titles` rows come before it."""

    separator: str
    width: int
    titles: int
    header: list[str] | None


def _rows(file: File, separator: str) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not blank, each with its last line."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_BYTES))
    with text_of(file) as text:
        reader = csv_reader(text, delimiter=separator, skipinitialspace=True)
        yield from ((reader.line_num, row) for row in reader if any(map(str.strip, row)))


def _layout(file: File) -> _Layout:
    samples = {}
    for separator in _SEPARATORS:
        with closing(_rows(file, separator)) as rows, suppress(csv.Error):  # type: ignore[type-var]
            samples[separator] = [row for _, row in itertools.islice(rows, _SAMPLE_ROWS)]

    def usual_width(separator: str) -> tuple[int, int]:
        """How many rows have the commonest width above one, and that width."""
        widths = Counter(len(row) for row in samples[separator] if len(row) > 1)
        return max(((count, width) for width, count in widths.items()), default=(0, 1))

    if not any(samples.values()):
        raise MalformedError("has no rows")
    separator = max(samples, key=lambda each: usual_width(each)[0])
    sample, width = samples[separator], usual_width(separator)[1]

    def is_full(row: list[str]) -> bool:
        """A spreadsheet pads a title with empty cells."""
        return len(row) == width and 2 * sum(map(bool, row)) >= width + (width > 2)

    def is_data(row: list[str]) -> bool:
        return any(cells.is_number(cell.strip()) or cell.startswith("[") for cell in row)

    full = [number for number, row in enumerate(sample) if is_full(row)] or [0]
    first = next((number for number in full if is_data(sample[number])), None)
    above = [number for number in full if first is None or number < first]
    if above:
        titles = above[0] if first is None else above[-1]
        return _Layout(separator, width, titles, sample[titles])
    if any(map(is_data, sample[: full[0]])):
        return _Layout(separator, width, 0, None)
    names = [cell for cell in sample[full[0]] if cell]
    below = [sample[number] for number in full[1:]]
    is_header = any(
        not is_data([name]) and below and all(is_data([row[column]]) for row in below)
        for column, name in enumerate(sample[full[0]])
        if name not in cells.NOTHING
    )
    # pandas numbers the columns that it has no names for.
    are_whole = all(cell.strip().lstrip("-").isdigit() for row in below for cell in row)
    is_header |= (width > 2 or not are_whole) and names == list(map(str, range(len(names))))
    return _Layout(separator, width, full[0], sample[full[0]] if is_header else None)


def _names(layout: _Layout) -> dict[int, str]:
    header = layout.header or list(map(str, range(layout.width)))
    names = {number: name.lstrip("#").strip() for number, name in enumerate(header)}
    names = {number: name for number, name in names.items() if not _UNNAMED.fullmatch(name)}
    if twice := [name for name, count in Counter(names.values()).items() if count > 1]:
        raise MalformedError(f"has two columns called {twice[0]!r}", "Rename one")
    return names


def _blocks(file: File, layout: _Layout, names: dict[int, str]) -> Iterator[dict[str, Cells]]:
    rows = itertools.islice(_rows(file, layout.separator), layout.titles, None)
    done = 0
    while True:
        block: list[list[str]] = []
        size = 0
        for line, row in rows:
            if len(row) != layout.width:
                cause = f"line {line} has {len(row)} cells, where the others have {layout.width}"
                raise MalformedError(cause, "Mend or remove that line")
            if row != layout.header:  # a program that appends may write it again
                block.append(row)
                size += sum(map(len, row))
            if size > BLOCK_BYTES or len(block) * layout.width > _BLOCK_CELLS:
                break
        if not block:
            return
        columns = list(zip(*block, strict=True))
        yield {
            name: cells.parsed(columns[number], done + 1, layout.separator)
            for number, name in names.items()
        }
        done += len(block)


@contextmanager
def open_csv(file: File, hints: ReadHints) -> Iterator[Contents]:
    with blaming(file):
        layout = _layout(file)
        blocks = _blocks(file, layout, names := _names(layout))
        with spilled(itertools.islice(blocks, 1 if hints.is_glance else None)) as contents:
            if not contents:
                raise MalformedError("has a header and no rows")
            yield contents.noting(
                [
                    Note("Lines passed over above a table's header", layout.titles),
                    Note("Columns left out that have no name", layout.width - len(names)),
                ]
            )
