"""The container for CSV and TSV files, as programs and spreadsheets save them.

The separator, the header and any title lines above it are detected from the first rows. The rest
is read in blocks: `cells` parses each column of a block, and `spill` gathers the blocks into one
array for each column.
"""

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
from replaytool.sources.containers.base import NOTHING_TO_CONVERT, Contents, ReadHints
from replaytool.sources.containers.quoting import quoted
from replaytool.sources.containers.spill import Cells, spill_columns
from replaytool.sources.decoders.text import text_of
from replaytool.sources.errors import MalformedError, blaming
from replaytool.sources.files import File
from replaytool.versions import csv_reader
from replaytool.wording import counted

_SEPARATORS = "\t;,"  # a tie goes to the first, because the commas may be decimal
_SAMPLE_ROWS = 50
# An empty column name, or the one that pandas makes up for it.
_UNNAMED = re.compile(r"(Unnamed: \d+(\.\d+)?)?")
_BLOCK_CELLS = 1 << 16


class _Layout(NamedTuple):
    """How a table is written.

    `width` is the number of columns. `header` is the row that names them, if there is one, and
    `num_title_rows` rows come before the table.
    """

    separator: str
    width: int
    num_title_rows: int
    header: list[str] | None


def _read_rows(file: File, separator: str) -> Iterator[tuple[int, list[str]]]:
    """Yield each row that is not blank, with the number of the line on which it ends."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_BYTES))
    with text_of(file) as text:
        reader = csv_reader(text, delimiter=separator, skipinitialspace=True)
        yield from ((reader.line_num, row) for row in reader if any(map(str.strip, row)))


def _commonest_width(rows: list[list[str]]) -> tuple[int, int]:
    """Return how many rows have the commonest width above one, and that width."""
    widths = Counter(len(row) for row in rows if len(row) > 1)
    return max(((count, width) for width, count in widths.items()), default=(0, 1))


def _is_full(row: list[str], width: int) -> bool:
    """Return whether enough cells are filled. A spreadsheet pads a title with empty cells."""
    num_filled = sum(map(bool, row))
    is_filled = 2 * num_filled > width if width > 2 else 2 * num_filled >= width
    return len(row) == width and is_filled


def _has_data(row: list[str]) -> bool:
    """Return whether any cell is a number or a list."""
    return any(cells.is_number(cell.strip()) or cell.startswith("[") for cell in row)


def _detect_layout(file: File) -> _Layout:
    """Work out the separator and the header from the first rows."""
    samples = {}
    for separator in _SEPARATORS:
        with closing(_read_rows(file, separator)) as rows, suppress(csv.Error):  # type: ignore[type-var]
            samples[separator] = [row for _, row in itertools.islice(rows, _SAMPLE_ROWS)]
    if not any(samples.values()):
        raise MalformedError("the file has no rows", NOTHING_TO_CONVERT)
    separator = max(samples, key=lambda candidate: _commonest_width(samples[candidate])[0])
    sample = samples[separator]
    _, width = _commonest_width(sample)

    full_rows = [number for number, row in enumerate(sample) if _is_full(row, width)] or [0]
    first_data = next((number for number in full_rows if _has_data(sample[number])), None)
    text_rows = [number for number in full_rows if first_data is None or number < first_data]
    if text_rows:
        header_row = text_rows[0] if first_data is None else text_rows[-1]
        return _Layout(separator, width, header_row, sample[header_row])
    first_full = full_rows[0]
    if any(map(_has_data, sample[:first_full])):
        return _Layout(separator, width, 0, None)
    below = [sample[number] for number in full_rows[1:]]
    is_header = _is_header_with_numbers(sample[first_full], below, width)
    return _Layout(separator, width, first_full, sample[first_full] if is_header else None)


def _is_header_with_numbers(first: list[str], below: list[list[str]], width: int) -> bool:
    """Return whether the first row is a header, even though some of its cells are numbers."""
    has_word_above_numbers = any(
        not _has_data([name]) and below and all(_has_data([row[column]]) for row in below)
        for column, name in enumerate(first)
        if name not in cells.MISSING_VALUES
    )
    # pandas numbers the columns that it has no names for. But in a table of two columns of
    # integers, "0,1" may well be data.
    names = [cell for cell in first if cell]
    is_numbered = names == [str(number) for number in range(len(names))]
    are_integers = all(cell.strip().lstrip("-").isdigit() for row in below for cell in row)
    return has_word_above_numbers or (is_numbered and (width > 2 or not are_integers))


def _column_names(layout: _Layout) -> dict[int, str]:
    """Return the name of each column that has one, by position. With no header, use `0`, `1`..."""
    header = layout.header or list(map(str, range(layout.width)))
    names = {number: name.lstrip("#").strip() for number, name in enumerate(header)}
    names = {number: name for number, name in names.items() if not _UNNAMED.fullmatch(name)}
    if repeated := [name for name, count in Counter(names.values()).items() if count > 1]:
        cause = f"the table has two columns called {quoted(repeated[0])}"
        raise MalformedError(cause, "Rename one of them in the header")
    return names


def _read_blocks(file: File, layout: _Layout, names: dict[int, str]) -> Iterator[dict[str, Cells]]:
    """Yield the table in blocks of bounded size, each as its parsed columns."""
    rows = itertools.islice(_read_rows(file, layout.separator), layout.num_title_rows, None)
    num_rows_read = 0
    while True:
        block: list[list[str]] = []
        size = 0
        for line, row in rows:
            if len(row) != layout.width:
                raise MalformedError(
                    f"line {line} has {counted(len(row), 'cell')}, but the table has "
                    f"{counted(layout.width, 'column')}",
                    "Fix or remove that line",
                )
            if row != layout.header:  # a program that appends may write the header again
                block.append(row)
                size += sum(map(len, row))
            if size > BLOCK_BYTES or len(block) * layout.width > _BLOCK_CELLS:
                break
        if not block:
            return
        columns = list(zip(*block, strict=True))
        yield {
            name: cells.parse_column(columns[number], num_rows_read + 1, layout.separator)
            for number, name in names.items()
        }
        num_rows_read += len(block)


@contextmanager
def open_csv(file: File, hints: ReadHints) -> Iterator[Contents]:
    """Open a CSV or TSV file as one array for each named column."""
    with blaming(file):
        layout = _detect_layout(file)
        names = _column_names(layout)
        max_blocks = 1 if hints.is_preview else None
        blocks = itertools.islice(_read_blocks(file, layout, names), max_blocks)
        with spill_columns(blocks) as contents:
            if not contents:
                raise MalformedError("the table has a header but no rows", NOTHING_TO_CONVERT)
            titles = Note.counted(
                "csv-title-lines",
                layout.num_title_rows,
                "line above a table was taken for a title and skipped",
                "lines above a table were taken for titles and skipped",
            )
            unnamed = Note.counted(
                "csv-unnamed-columns",
                layout.width - len(names),
                "column was left out because it has no name. To keep it, name it in the header",
                "columns were left out because they have no names. To keep them, name them in "
                "the header",
            )
            contents.add_notes([titles, unnamed])
            yield contents
