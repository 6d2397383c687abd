"""Parsing a column of text cells into numbers, bools or lists of numbers.

CSV files hold nothing but text, and people also save numbers as text in JSON and Parquet. A cell
may be `1.5`, `1,5`, `True`, `[0.1 0.2]` or `tensor([0.1, 0.2])`. A column stays text only if it
does not look like a failed attempt at numbers.
"""

import json
import re
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from replaytool.fields import Array
from replaytool.sources.containers.quoting import quoted
from replaytool.sources.containers.spill import Cells
from replaytool.versions import to_array

MISSING_VALUES = frozenset({"", "None", "null", "NULL", "NA", "N/A"})
_BOOLS = {"true": True, "false": False}
_NUMBER = re.compile(r"[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|nan|inf(inity)?)", re.I | re.A)
# A number with a decimal comma, such as 1,5.
_COMMA_NUMBER = re.compile(r"[-+]?[\d.]*\d,\d+(e[-+]?\d+)?", re.I | re.A)
# A number with thousands separators, such as 1,250.5.
_GROUPED_NUMBER = re.compile(r"[-+]?[1-9]\d{,2}([, '\xa0\u202f]\d{3})+([.,]\d+)?")
_NUMBER_CHARACTERS = re.compile(r"[\d\n.+\-einafty]*", re.I | re.A)
# What printing wraps around numbers, as in `tensor([1.], device='cpu')` and `np.float32(1.0)`.
_PRINTED_KEYWORD = re.compile(r",\s*(dtype|device|grad_fn|requires_grad)=[^,()\[\]]+")
_PRINTED_WRAPPER = re.compile(r"\b(?:array|tensor|np\.\w+)\(([^()]*)\)")
_LIST_START = re.compile(r"[\w.]*[\[(](array|tensor|np\.\w+|[\s\[(])*([-+.\d]|True|False|nan|inf)")
_LIST_ITEM = re.compile(r"[^\s,\[\]]+")
_BETWEEN_ITEMS = re.compile(r"(?<=[0\]])\s*(?=[0\[])")


def is_number(cell: str) -> bool:
    """Return whether a cell is a number, with either a decimal point or a decimal comma."""
    return bool(_NUMBER.fullmatch(cell) or _COMMA_NUMBER.fullmatch(cell))


def parse_column(cells: Sequence[str], first_row: int, separator: str) -> Cells:
    """Parse some rows of a CSV column as numbers, otherwise as lists, and otherwise as text.

    `first_row` is the number of the first cell's row, for messages. `separator` is the file's
    column separator, which decides whether a comma can be decimal.
    """
    cells = list(map(str.strip, cells))
    if MISSING_VALUES.isdisjoint(cells):
        gaps = None
        filled = cells
    else:
        gaps = np.array([cell in MISSING_VALUES for cell in cells])
        filled = [cell for cell in cells if cell not in MISSING_VALUES]
    if not filled:
        return Cells(len(cells))
    values = _to_numbers(filled, has_decimal_commas=_commas_are_decimal(filled, separator))
    if values is None:
        values = parse_lists(filled)
    if values is None:
        if problem := _failed_numbers_problem(cells, first_row):
            return Cells(len(cells), problem=problem)
        return Cells(len(cells), np.array(cells), np.array([not cell for cell in cells]))
    return Cells.from_filled(gaps, values)


def _commas_are_decimal(cells: list[str], separator: str) -> bool:
    if separator == "\t":
        # If all of them look like 1,500, the commas may separate thousands.
        with_commas = [cell for cell in cells if "," in cell]
        return not with_commas or not all(map(_GROUPED_NUMBER.fullmatch, with_commas))
    # A spreadsheet that separates by semicolons does so because its commas are decimal.
    return separator != ","


def parse_numbers(texts: list[str]) -> Array | None:
    """Return the numbers that these strings spell, or None unless all of them are numbers."""
    return _to_numbers(texts) if all(map(_NUMBER.fullmatch, texts)) else None


def _to_numbers(cells: list[str], has_decimal_commas: bool = False) -> Array | None:
    """Return the cells as bools, integers or floats, or None if any cell is something else."""
    text = "\n".join(cells)
    if not _NUMBER_CHARACTERS.fullmatch(text):
        if has_decimal_commas and "," in text and "." not in text:
            return _to_numbers([cell.replace(",", ".") for cell in cells])
        items = [_BOOLS.get(cell.lower(), cell) for cell in cells]
        non_bools = [item for item in items if isinstance(item, str)]
        if not non_bools:
            return np.array(items)
        if len(non_bools) == len(cells):
            return None
        # Among numbers, True and False count as 1 and 0.
        return _to_numbers([item if isinstance(item, str) else str(int(item)) for item in items])
    for number_type in (int, float):
        with suppress(ValueError):
            values = to_array(list(map(number_type, cells)))
            # Integers beyond 64 bits are ids, which a float would round.
            return values if number_type is float or values.dtype.kind in "iu" else None
    return None


def parse_lists(cells: list[str]) -> Array | None:
    """Parse lists and tuples as Python, NumPy and PyTorch print them, into one row for each cell.

    Return None unless every cell is a list of numbers, and all have the same shape.
    """
    if not _LIST_START.match(cells[0]):
        return None
    lists = [_PRINTED_WRAPPER.sub(r"\1", _PRINTED_KEYWORD.sub("", cell)) for cell in cells]
    lists = [cell.replace("(", "[").replace(")", "]") for cell in lists]
    # With every item replaced by 0, most cells are equal, so few shapes need to be worked out.
    skeletons = {re.sub(r"[\s,]+", " ", _LIST_ITEM.sub("0", cell)) for cell in lists}
    shapes = set(map(_skeleton_shape, skeletons))
    if len(shapes) > 1:
        return None
    shape = shapes.pop()
    if shape is None:
        return None
    values = _to_numbers(_LIST_ITEM.findall(" ".join(lists)))
    return None if values is None else values.reshape(len(cells), *shape)


def _skeleton_shape(skeleton: str) -> tuple[int, ...] | None:
    """Return the shape of a list such as `[[0 0] [0 0]]`, or None if it is ragged or invalid."""
    try:
        return to_array(json.loads(_BETWEEN_ITEMS.sub(",", skeleton))).shape
    except (ValueError, RecursionError):
        return None


def _failed_numbers_problem(cells: list[str], first_row: int) -> str | None:
    """Describe what is wrong with a column that was meant to be numbers. Return None for real text.

    Without this check, a single typo would turn a column of numbers into text categories. The
    description completes the sentence "'name' holds ...".
    """
    rows = [(row, cell) for row, cell in enumerate(cells, first_row) if cell not in MISSING_VALUES]
    lists = [(row, cell) for row, cell in rows if _LIST_START.match(cell)]
    if abbreviated := [row for row, cell in lists if "..." in cell]:
        return f"arrays that were shortened with '...' when printed, as in row {abbreviated[0]}"
    if 2 * len(lists) > len(rows):
        return "lists that are not all numbers of one shape"
    invalid = [(row, cell) for row, cell in rows if not _NUMBER.fullmatch(cell)]
    if not invalid:
        return None
    with_commas = [(row, cell) for row, cell in invalid if _COMMA_NUMBER.fullmatch(cell)]
    example = quoted(invalid[0][1])
    if len(with_commas) == len(invalid):
        return f"numbers such as {example}, whose commas may be decimal or may separate thousands"
    if all(_GROUPED_NUMBER.fullmatch(cell) or _COMMA_NUMBER.fullmatch(cell) for _, cell in invalid):
        return f"numbers with thousands separators, such as {example}"
    if 2 * (len(invalid) - len(with_commas)) <= len(rows):
        row, cell = next(pair for pair in invalid if pair not in with_commas)
        return f"text among its numbers, such as {quoted(cell)} in row {row}"
    return None
