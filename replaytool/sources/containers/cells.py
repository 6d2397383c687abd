"""Reading a column of text as the numbers, flags or lists that it spells."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from replaytool.fields import Array
from replaytool.sources.containers.spill import Cells
from replaytool.versions import to_array

NOTHING = frozenset({"", "None", "null", "NULL", "NA", "N/A"})
_FLAGS = {"true": True, "false": False}
_NUMBER = re.compile(r"[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|nan|inf(inity)?)", re.I | re.A)
_COMMA_NUMBER = re.compile(r"[-+]?[\d.]*\d,\d+(e[-+]?\d+)?", re.I | re.A)
_GROUPED = re.compile(r"[-+]?[1-9]\d{,2}([, '\xa0\u202f]\d{3})+([.,]\d+)?")
_NUMERALS = re.compile(r"[\d\n.+\-einafty]*", re.I | re.A)
# What printing wraps around numbers, as in `tensor([1.], device='cpu')` and `np.float32(1.0)`.
_SETTINGS = re.compile(r",\s*(dtype|device|grad_fn|requires_grad)=[^,()\[\]]+")
_WRAPPER = re.compile(r"\b(?:array|tensor|np\.\w+)\(([^()]*)\)")
_LIST = re.compile(r"[\w.]*[\[(](array|tensor|np\.\w+|[\s\[(])*([-+.\d]|True|False|nan|inf)")
_ITEM = re.compile(r"[^\s,\[\]]+")
_NEIGHBOURS = re.compile(r"(?<=[0\]])\s*(?=[0\[])")


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell) or _COMMA_NUMBER.fullmatch(cell))


def parsed(cells: Sequence[str], first_row: int, separator: str) -> Cells:
    """`first_row` numbers the first cell, for messages."""
    cells = list(map(str.strip, cells))
    gaps = None if NOTHING.isdisjoint(cells) else np.array([cell in NOTHING for cell in cells])
    filled = cells if gaps is None else [cell for cell in cells if cell not in NOTHING]
    if not filled:
        return Cells(len(cells))
    # A spreadsheet that separates by semicolons does so because its commas are decimal.
    commas = [cell for cell in filled if "," in cell] if separator == "\t" else []
    is_unclear = separator == "," or (commas and all(map(_GROUPED.fullmatch, commas)))
    values = _numbers(filled, has_decimal_commas=not is_unclear)
    if values is None:
        values = lists(filled)
    if values is None:
        if problem := _why_not_text(cells, first_row):
            return Cells(len(cells), problem=problem)
        return Cells(len(cells), np.array(cells), np.array([not cell for cell in cells]))
    return Cells.around(gaps, values)


def spelled(texts: list[str]) -> Array | None:
    """The numbers that were saved as these texts, if they all are."""
    return _numbers(texts) if all(map(_NUMBER.fullmatch, texts)) else None


def _numbers(cells: list[str], has_decimal_commas: bool = False) -> Array | None:
    if not _NUMERALS.fullmatch(text := "\n".join(cells)):
        if has_decimal_commas and "," in text and "." not in text:
            return _numbers([cell.replace(",", ".") for cell in cells])
        flags = [_FLAGS.get(cell.lower(), cell) for cell in cells]
        words = [flag for flag in flags if isinstance(flag, str)]
        if not words:
            return np.array(flags)
        if len(words) == len(cells):
            return None
        return _numbers([flag if isinstance(flag, str) else str(int(flag)) for flag in flags])
    for kind in (int, float):
        with suppress(ValueError):
            values = to_array(list(map(kind, cells)))
            # Whole numbers past 64 bits are ids, which a float would round.
            return values if kind is float or values.dtype.kind in "iu" else None
    return None


def lists(cells: list[str]) -> Array | None:
    """Lists and tuples as Python, NumPy and PyTorch print them, if all have one shape."""
    if not _LIST.match(cells[0]):
        return None
    bare = [_WRAPPER.sub(r"\1", _SETTINGS.sub("", cell)) for cell in cells]
    bare = [cell.replace("(", "[").replace(")", "]") for cell in bare]
    shapes = set(map(_shape, {re.sub(r"[\s,]+", " ", _ITEM.sub("0", cell)) for cell in bare}))
    if len(shapes) > 1 or (shape := shapes.pop()) is None:
        return None
    values = _numbers(_ITEM.findall(" ".join(bare)))
    return None if values is None else values.reshape(len(cells), *shape)


def _shape(skeleton: str) -> tuple[int, ...] | None:
    try:
        return to_array(json.loads(_NEIGHBOURS.sub(",", skeleton))).shape
    except (ValueError, RecursionError):
        return None


def _why_not_text(cells: list[str], first_row: int) -> str | None:
    """Text that was meant to be numbers must not become categories."""
    rows = [(row, cell) for row, cell in enumerate(cells, first_row) if cell not in NOTHING]
    listed = [(row, cell) for row, cell in rows if _LIST.match(cell)]
    if shortened := [row for row, cell in listed if "..." in cell]:
        return f"arrays that were shortened with '...' when printed, as in row {shortened[0]}"
    if 2 * len(listed) > len(rows):
        return "lists that are not all numbers of one shape"
    odd = [(row, cell) for row, cell in rows if not _NUMBER.fullmatch(cell)]
    commas = [(row, cell) for row, cell in odd if _COMMA_NUMBER.fullmatch(cell)]
    if commas and len(commas) == len(odd):
        return f"numbers whose commas may be decimal or not, like {commas[0][1]!r}"
    if odd and all(_GROUPED.fullmatch(cell) or _COMMA_NUMBER.fullmatch(cell) for _, cell in odd):
        return f"numbers with separators in them, like {odd[0][1]!r}"
    if odd and 2 * (len(odd) - len(commas)) <= len(rows):
        row, cell = next(each for each in odd if each not in commas)
        return f"numbers, and {cell[:40]!r} in row {row}"
    return None
