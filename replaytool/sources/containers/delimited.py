"""The container for CSV and TSV files, and for numbers between spaces as `np.savetxt` writes them.

The separator, the header and any title lines above it are detected from the first rows. The rest
is read in blocks: `cells` parses each column of a block, and `spill` gathers the blocks into one
array for each column.
"""

import csv
import itertools
import re
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import NamedTuple

from replaytool import system
from replaytool.fields import BLOCK_BYTES
from replaytool.sources.base import MAX_RECORD_BYTES, Note
from replaytool.sources.containers import cells
from replaytool.sources.containers.base import NOTHING_TO_CONVERT, Contents, ReadHints
from replaytool.sources.containers.quoting import quoted
from replaytool.sources.containers.spill import Cells, spill_columns
from replaytool.sources.decoders.text import text_of
from replaytool.sources.decoders.views import problem_of, unusable
from replaytool.sources.errors import MalformedError, blaming
from replaytool.sources.files import File
from replaytool.versions import csv_reader
from replaytool.wording import counted

_SEPARATORS = "\t;,"  # a tie goes to the first, because the commas may be decimal
_SAMPLE_ROWS = 50
# An empty column name, or the one that pandas makes up for it.
_UNNAMED = re.compile(r"(Unnamed: \d+(\.\d+)?)?")
_BLOCK_CELLS = 1 << 16
_NO_UNIT = re.compile(r"[-\u2013\u2014]*")
_UNIT = re.compile(
    r"\[[^\d\s.+-][^,]*\]|\([^\d\s.+-][^,]*\)|[\[(]-[\])]|%|°[CF]?|\w{1,4}/\w{1,3}(\^\d)?|"
    r"[kcmµun]?(m|s|g|N|Nm|V|A|W|J|Hz|Pa|rad)|sec|min|h|deg|rpm|px|K|bar"
)
_CELL_LIMIT_LOCK = threading.RLock()
system.hold_across_forks(_CELL_LIMIT_LOCK)


class _Layout(NamedTuple):
    """How a table is written.

    `width` is the number of columns. `header` is the row that names them, if there is one, and
    `num_title_rows` rows come before the table. `has_units` says that a row of units follows the
    header.
    """

    separator: str
    width: int
    num_title_rows: int
    header: list[str] | None
    has_units: bool = False


@contextmanager
def _allowing_long_cells() -> Iterator[None]:
    """Raise the `csv` module's limit on a cell's length, which the whole program shares."""
    with _CELL_LIMIT_LOCK:
        previous = csv.field_size_limit(MAX_RECORD_BYTES)
        try:
            yield
        finally:
            csv.field_size_limit(previous)


def _read_rows(file: File, separator: str) -> Iterator[tuple[int, list[str]]]:
    """Yield each row that is not blank, with the number of the line on which it ends."""
    with text_of(file) as text:
        if separator != " ":
            reader = csv_reader(text, delimiter=separator, skipinitialspace=True)
            yield from ((reader.line_num, row) for row in reader if any(map(str.strip, row)))
            return
        has_started = False
        for number, line in enumerate(text, 1):
            is_comment = line.startswith("#")  # one above the numbers may be their header
            row = line.lstrip("#").split()
            if row and not (is_comment and has_started):
                has_started = has_started or not is_comment
                yield number, row


def _sample_rows(file: File, separator: str) -> list[list[str]]:
    with closing(_read_rows(file, separator)) as rows:  # type: ignore[type-var]
        return [row for _, row in itertools.islice(rows, _SAMPLE_ROWS)]


def _spaced_layout(file: File, num_separated_rows: int) -> _Layout | None:
    """Return the layout of a table of numbers between spaces, or None for any other file.

    `num_separated_rows` is the number of the first rows that another separator would split.
    """
    sample = _sample_rows(file, " ")
    body = list(itertools.dropwhile(lambda row: not all(map(cells.is_number, row)), sample))
    above = sample[: len(sample) - len(body)]
    width = len(body[0]) if body else 0
    if width < 2 or num_separated_rows > len(above):
        return None
    if 2 * sum(len(row) == width and all(map(cells.is_number, row)) for row in body) <= len(body):
        return None
    with text_of(file) as text:
        lines = itertools.islice(filter(lambda line: line.lstrip("#").strip(), text), len(above))
        num_uncommented = sum(not line.startswith("#") for line in lines)
    has_header = bool(above) and len(above[-1]) == width and not _has_data(above[-1])
    if num_uncommented > has_header:
        return None
    return _Layout(" ", width, len(above) - has_header, above[-1] if has_header else None)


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
    """Return whether any cell is a number, a bool or a list."""
    return any(cells.is_value(cell.strip()) for cell in row)


def _value_columns(rows: list[list[str]]) -> set[int]:
    """Return the positions of the columns in which most cells that are not missing are values."""
    found = set()
    for number, column in enumerate(zip(*rows, strict=True)):
        filled = [cell for cell in map(str.strip, column) if cell not in cells.MISSING_VALUES]
        if 2 * sum(map(cells.is_value, filled)) > len(filled):
            found.add(number)
    return found


def _is_units(row: list[str], value_columns: set[int]) -> bool:
    """Return whether a row has only dashes, and units above columns of numbers."""
    return bool(value_columns) and all(
        _NO_UNIT.fullmatch(cell) or (_UNIT.fullmatch(cell) and number in value_columns)
        for number, cell in enumerate(map(str.strip, row))
    )


def _choose_header(
    rows: Mapping[int, list[str]], value_columns: set[int], is_needed: Callable[[str], bool]
) -> int:
    """Return the number of the header, out of the `rows` of text that come before any value.

    A row with a word above a column of values cannot be a step, so it is a title or the header.
    Of those, the header is the one with the most known names, and otherwise the last.
    """

    def rank(number: int) -> tuple[int, int]:
        names = [cell.strip() for cell in rows[number] if cell.strip()]
        num_known = sum(map(is_needed, names)) if len(set(names)) == len(names) else 0
        return num_known if num_known > 1 else 0, number

    candidates = [
        number
        for number, row in rows.items()
        if any(row[column].strip() not in cells.MISSING_VALUES for column in value_columns)
    ]
    return max(candidates, key=rank, default=min(rows))


def _detect_layout(file: File, hints: ReadHints) -> _Layout:
    """Work out the separator and the header from the first rows."""
    samples = {}
    for separator in _SEPARATORS:
        with suppress(csv.Error):
            samples[separator] = _sample_rows(file, separator)
    if not any(samples.values()):
        raise MalformedError("the file has no rows", NOTHING_TO_CONVERT)
    separator = max(samples, key=lambda candidate: _commonest_width(samples[candidate])[0])
    sample = samples[separator]
    num_separated_rows, width = _commonest_width(sample)
    if num_separated_rows < len(sample) and (spaced := _spaced_layout(file, num_separated_rows)):
        return spaced

    full_rows = [number for number, row in enumerate(sample) if _is_full(row, width)] or [0]
    first_data = next((number for number in full_rows if _has_data(sample[number])), None)
    text_rows = [number for number in full_rows if first_data is None or number < first_data]
    if text_rows:
        body = [sample[number] for number in full_rows[len(text_rows) :]]
        # Units in brackets look like lists, so the first row of the body may be the units.
        value_columns = _value_columns(body[1:]) or _value_columns(body)
        units = {
            number + 1
            for number in text_rows
            if number + 1 < len(sample)
            and len(sample[number + 1]) == width
            and _is_units(sample[number + 1], value_columns)
        }
        candidates = {number: sample[number] for number in text_rows if number not in units}
        header_row = _choose_header(candidates, value_columns, hints.is_needed)
        return _Layout(separator, width, header_row, sample[header_row], header_row + 1 in units)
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


def _read_blocks(file: File, layout: _Layout) -> Iterator[list[tuple[str, ...]]]:
    """Yield the table in blocks of bounded size, each as its columns of cells."""
    num_skipped = layout.num_title_rows + (2 if layout.has_units else 0)
    rows = itertools.islice(_read_rows(file, layout.separator), num_skipped, None)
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
        yield list(zip(*block, strict=True))


@contextmanager
def _open_columns(
    file: File, layout: _Layout, names: dict[int, str], is_preview: bool, is_text: bool = False
) -> Iterator[Contents]:
    """Parse the named columns. Those whose blocks disagree are read a second time, as text."""
    parsers = {number: cells.ColumnParser(layout.separator, is_text) for number in names}
    blocks: Iterator[dict[str, Cells]] = (
        {name: parsers[number].parse(columns[number]) for number, name in names.items()}
        for columns in itertools.islice(_read_blocks(file, layout), 1 if is_preview else None)
    )
    with ExitStack() as stack:
        contents = stack.enter_context(spill_columns(blocks))
        if not contents:
            raise MalformedError("the table has a header but no rows", NOTHING_TO_CONVERT)
        disputed = {}
        for number, name in names.items():
            if parsers[number].needs_text(has_problem=bool(problem_of(contents[name]))):
                disputed[number] = name
            elif problem := parsers[number].problem():
                contents[name] = unusable(name, problem, contents[name].shape[:1])
        if disputed:
            contents |= stack.enter_context(
                _open_columns(file, layout, disputed, is_preview, is_text=True)
            )
        yield contents


@contextmanager
def open_csv(file: File, hints: ReadHints) -> Iterator[Contents]:
    """Open a CSV or TSV file as one array for each named column."""
    with blaming(file), ExitStack() as stack:
        with _allowing_long_cells():
            layout = _detect_layout(file, hints)
            names = _column_names(layout)
            contents = stack.enter_context(_open_columns(file, layout, names, hints.is_preview))
        titles = Note.counted(
            "csv-title-lines",
            layout.num_title_rows,
            "line above a table was taken for a title and skipped",
            "lines above a table were taken for titles and skipped",
        )
        units = Note.counted(
            "csv-unit-rows",
            int(layout.has_units),
            "row below a header was taken for units and skipped",
            "rows below headers were taken for units and skipped",
        )
        unnamed = Note.counted(
            "csv-unnamed-columns",
            layout.width - len(names),
            "column was left out because it has no name. To keep it, name it in the header",
            "columns were left out because they have no names. To keep them, name them in the "
            "header",
        )
        contents.add_notes([titles, units, unnamed])
        yield contents
