"""Parsing a column of text cells into numbers, bools or lists of numbers.

CSV files hold nothing but text, and people also save numbers as text in JSON and Parquet. A cell
may be `1.5`, `1,5`, `True`, `[0.1 0.2]` or `tensor([0.1, 0.2])`. A column stays text only if it
does not look like a failed attempt at numbers. That is judged over the whole column, so the result
does not depend on where its blocks start.
"""

import json
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from replaytool.fields import Array
from replaytool.sources.containers.quoting import quoted
from replaytool.sources.containers.spill import Cells
from replaytool.sources.decoders import exact
from replaytool.versions import to_array

MISSING_VALUES = frozenset({"", "None", "null", "NULL", "NA", "N/A"})
_BOOLS = {"true": True, "false": False}
_NUMBER = re.compile(r"[-+]?((\d+(\.\d*)?|\.\d+)(e[-+]?\d+)?|nan|inf(inity)?)", re.I | re.A)
# A number with a decimal comma, such as 1,5.
_COMMA_NUMBER = re.compile(r"[-+]?[\d.]*\d,\d+(e[-+]?\d+)?", re.I | re.A)
# A number with thousands separators, such as 1,250.5.
_GROUPED_NUMBER = re.compile(r"[-+]?[1-9]\d{,2}([, '\xa0\u202f]\d{3})+([.,]\d+)?")
# A negative number with a typographic minus or dash, or with its minus last, as ledgers write it.
_ODD_MINUS_NUMBER = re.compile(r"[\u2212\u2013]\d[\d.,]*|\d[\d.,]*-")
_INTEGER = re.compile(r"[-+]?\d+", re.A)
_NUMBER_CHARACTERS = re.compile(r"[\d\n.+\-einafty]*", re.I | re.A)
# What printing wraps around numbers, as in `tensor([1.], device='cpu')` and `np.float32(1.0)`.
_PRINTED_KEYWORD = re.compile(r",\s*(dtype|device|grad_fn|requires_grad)=[^,()\[\]]+")
_PRINTED_WRAPPER = re.compile(r"\b(?:array|tensor|np\.\w+)\(([^()]*)\)")
_LIST_START = re.compile(
    r"[\w.]*[\[(](array|tensor|np\.\w+|[\s\[(])*"
    r"([-+.\d]|True|False|nan|inf|(true|false|NaN|Inf|Infinity)\b)"
)
_QUOTED_WORD = re.compile(r"""[\[(,]\s*['"][^\W\d]""")
_LIST_ITEM = re.compile(r"[^\s,\[\]]+")
_BETWEEN_ITEMS = re.compile(r"(?<=[0\]])\s*(?=[0\[])")


def is_number(cell: str) -> bool:
    """Return whether a cell is a number, with either a decimal point or a decimal comma."""
    return bool(_NUMBER.fullmatch(cell) or _COMMA_NUMBER.fullmatch(cell))


def is_value(cell: str) -> bool:
    """Return whether a cell is a number, a bool or a list, and so is unlikely to be a name."""
    is_list = cell.startswith("[") or bool(_LIST_START.match(cell) and cell.startswith("("))
    return is_list or is_number(cell) or cell.lower() in _BOOLS


class ColumnParser:
    """A parser of one CSV column, which is given the column's cells a block at a time.

    Each block is parsed as numbers, otherwise as lists, and otherwise as text. If the blocks turn
    out to disagree, the column must be parsed again by a new parser with `is_text`.

    `separator` is the file's column separator, which decides whether a comma can be decimal.
    """

    def __init__(self, separator: str, is_text: bool = False) -> None:
        self._separator = separator
        self._is_text = is_text
        self._length = 0
        self._styles: set[str] = set()  # how the blocks so far were written
        self._counts: Counter[str] = Counter()  # the cells of text blocks, by `_kind_of`
        self._examples: dict[str, tuple[int, str]] = {}  # the first row and cell of each kind

    def parse(self, cells: Sequence[str]) -> Cells:
        """Parse the next rows."""
        cells = list(map(str.strip, cells))
        first_row = self._length + 1
        self._length += len(cells)
        if not any(cells):
            return Cells(len(cells))
        if not self._is_text and (parsed := self._parse_values(cells)) is not None:
            return parsed
        self._styles.add("text")
        for cell, count in Counter(cells).items():
            if cell not in MISSING_VALUES:
                kind = _kind_of(cell)
                self._counts[kind] += count
                if kind not in self._examples:
                    self._examples[kind] = first_row + cells.index(cell), cell
        return Cells(len(cells), exact.text_array(cells), np.array([not cell for cell in cells]))

    def _parse_values(self, cells: list[str]) -> Cells | None:
        """Return a block as numbers or lists with gaps, or None if it is text."""
        gaps = None
        filled = cells
        if not MISSING_VALUES.isdisjoint(cells):
            gaps = np.array([cell in MISSING_VALUES for cell in cells])
            filled = [cell for cell in cells if cell not in MISSING_VALUES]
        if not filled:
            self._styles.add("missing")
            return Cells(len(cells))
        # A spreadsheet that separates by semicolons does so because its commas are decimal.
        text = "" if self._separator == "," else "".join(filled)
        values = None
        if "," in text and "." not in text:
            values = _to_numbers([cell.replace(",", ".") for cell in filled])
        if values is not None:
            # Between tabs, commas that all look like that of 1,500 may separate thousands.
            with_commas = (cell for cell in filled if "," in cell)
            is_unclear = self._separator == "\t" and all(
                map(_GROUPED_NUMBER.fullmatch, with_commas)
            )
            self._styles.add("unclear commas" if is_unclear else "commas")
            return Cells.from_filled(gaps, values)
        values = _to_numbers(filled)
        if values is None:
            values = parse_lists(filled)
        if values is None:
            return None
        self._styles.add("points" if "." in text else "plain")
        return Cells.from_filled(gaps, values)

    def needs_text(self, has_problem: bool) -> bool:
        """Return whether the blocks disagree. `has_problem` says that they could not be joined."""
        styles = self._styles
        if styles <= {"text"} or styles == {"missing"}:
            return False
        if "commas" in styles:
            return has_problem or not styles.isdisjoint(("text", "points"))
        return has_problem or not styles.isdisjoint(("text", "unclear commas"))

    def problem(self) -> str | None:
        """Describe what is wrong with text that was meant to be numbers. Return None for real text.

        Without this check, a single typo would turn a column of numbers into text categories. The
        description completes the sentence "'name' holds ...".
        """
        counts, examples = self._counts, self._examples
        total = counts.total()
        if counts["shortened"]:
            row, _ = examples["shortened"]
            return f"arrays that were shortened with '...' when printed, as in row {row}"
        if 2 * counts["list"] > total:
            return "lists that are not all numbers of one shape"
        invalid = {kind: examples[kind] for kind in examples.keys() - {"integer", "float"}}
        if not invalid:
            # Integers beyond 64 bits are ids, which can be kept as text.
            return exact.TOO_LARGE if counts["float"] else None
        example = quoted(invalid.get("grouped", min(invalid.values()))[1])
        if invalid.keys() == {"comma"}:
            return (
                f"numbers such as {example}, whose commas may be decimal or may separate thousands"
            )
        if invalid.keys() <= {"comma", "grouped"}:
            return f"numbers with thousands separators, such as {example}"
        if (
            2 * (counts["integer"] + counts["float"] + counts["comma"] + counts["odd minus"])
            >= total
        ):
            row, cell = min(invalid[kind] for kind in invalid.keys() - {"comma"})
            return f"text among its numbers, such as {quoted(cell)} in row {row}"
        return None


def _kind_of(cell: str) -> str:
    """Return what a cell of text looks like."""
    if _NUMBER.fullmatch(cell):
        return "integer" if _INTEGER.fullmatch(cell) else "float"
    if _ODD_MINUS_NUMBER.fullmatch(cell):
        return "odd minus"
    if _COMMA_NUMBER.fullmatch(cell):
        return "comma"
    if _GROUPED_NUMBER.fullmatch(cell):
        return "grouped"
    # A list with a quoted word, such as (0, 'push'), was not meant to be all numbers.
    if _LIST_START.match(cell) and not _QUOTED_WORD.search(cell):
        return "shortened" if "..." in cell else "list"
    return "word"


def parse_numbers(texts: list[str]) -> Array | None:
    """Return the numbers that these strings spell, or None unless all of them are numbers."""
    return _to_numbers(texts) if all(map(_NUMBER.fullmatch, texts)) else None


def _to_numbers(cells: list[str]) -> Array | None:
    """Return the cells as bools, integers or floats, or None if one is not, or would change."""
    text = "\n".join(cells)
    if not _NUMBER_CHARACTERS.fullmatch(text):
        items = [_BOOLS.get(cell.lower(), cell) for cell in cells]
        non_bools = [item for item in items if isinstance(item, str)]
        if not non_bools:
            return np.array(items)
        if len(non_bools) == len(cells):
            return None
        # Among numbers, True and False count as 1 and 0.
        return _to_numbers([item if isinstance(item, str) else str(int(item)) for item in items])
    with suppress(ValueError):
        integers = list(map(int, cells))
        try:
            return np.array(integers, np.int64)
        except OverflowError:
            return exact.number_array(integers)
    with suppress(ValueError):
        values = np.array(list(map(float, cells)))
        if not exact.has_large_values(values):
            return values
        if np.isinf(values).sum() == text.lower().count("inf"):  # otherwise one has overflowed
            return exact.number_array(
                [int(cell) if _INTEGER.fullmatch(cell) else float(cell) for cell in cells]
            )
    return None


def parse_lists(cells: list[str]) -> Array | None:
    """Parse lists and tuples as Python, NumPy and PyTorch print them, into one row for each cell.

    Return None unless every cell is a list of numbers, and all have the same shape.
    """
    # A number may be printed both as 1.0 and as tensor(1.0).
    others = (cell for cell in cells if not _NUMBER.fullmatch(cell) and cell.lower() not in _BOOLS)
    if not _LIST_START.match(next(others, "")):
        return None
    lists = [_PRINTED_WRAPPER.sub(r"\1", _PRINTED_KEYWORD.sub("", cell)) for cell in cells]
    lists = [cell.replace("(", "[").replace(")", "]") for cell in lists]
    # With every item replaced by 0, most cells are equal, so few shapes need to be worked out.
    skeletons = {re.sub(r"[\s,]+", " ", _LIST_ITEM.sub("0", cell)) for cell in lists}
    shapes = set(map(_skeleton_shape, skeletons))
    if len(shapes) > 1:
        return None
    shape = shapes.pop()
    if shape is None or 0 in shape:
        return None
    values = _to_numbers(_LIST_ITEM.findall(" ".join(lists)))
    return None if values is None else values.reshape(len(cells), *shape)


def _skeleton_shape(skeleton: str) -> tuple[int, ...] | None:
    """Return the shape of a list such as `[[0 0] [0 0]]`, or None if it is ragged or invalid."""
    try:
        return to_array(json.loads(_BETWEEN_ITEMS.sub(",", skeleton))).shape
    except (ValueError, RecursionError):
        return None
