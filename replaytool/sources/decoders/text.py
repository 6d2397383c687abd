"""Reading text files, either as a stream or line by line, for the CSV, JSON and JSON Lines readers.

Byte order marks and Windows line endings are accepted, so that they never change the result.
"""

import codecs
import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import IO, Any

from replaytool.sources.base import MAX_RECORD_BYTES
from replaytool.sources.errors import MalformedError, bad
from replaytool.sources.files import File, unpacked

_UTF_16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_HEAD_BYTES = 1 << 20


def _not_utf_8() -> MalformedError:
    return MalformedError("the text is not UTF-8", "Convert the file to the UTF-8 encoding")


@contextmanager
def text_of(file: File) -> Iterator[IO[str]]:
    """Open a file as UTF-8 text, and decompress it if it is gzipped."""
    try:
        with unpacked(file) as stream, io.TextIOWrapper(stream, "utf-8-sig", newline="") as text:
            yield text
    except UnicodeDecodeError as error:
        raise _not_utf_8() from error


def numbered_lines(file: File) -> Iterator[tuple[int, bytes]]:
    """Yield each line that is not blank as UTF-8 bytes, with its line number, counted from 1.

    UTF-16 is converted. Invalid UTF-8 is passed on unchanged, so that only that line fails to
    parse.
    """
    is_utf_16 = file.own_head.startswith(_UTF_16_MARKS)
    encoding, errors = ("utf-16", "replace") if is_utf_16 else ("utf-8", "surrogateescape")
    with io.TextIOWrapper(file.open(), encoding, errors) as text:
        lines = iter(partial(text.readline, MAX_RECORD_BYTES + 1), "")
        for number, line in enumerate(lines, 1):
            if len(line) > MAX_RECORD_BYTES:
                raise bad(
                    f"{file}, line {number}",
                    "the line is longer than the limit of 512 MiB",
                    "Write the file with fewer steps in each line",
                )
            # Files joined with `cat` have a byte order mark at the start of each piece.
            data = line.removeprefix("\ufeff").encode(errors=errors)
            if data and not data.isspace():
                yield number, data


def parse_line(line: bytes) -> Any:
    """Parse one line from `numbered_lines` as JSON."""
    try:
        return json.loads(line)
    except UnicodeDecodeError as error:
        raise _not_utf_8() from error


def text_head(file: File) -> bytes:
    """Return the first megabyte of a text file as UTF-8, for recognising a format."""
    head = file.read(_HEAD_BYTES) if file.head else b""
    if head.startswith(_UTF_16_MARKS):
        head = head.decode("utf-16", "ignore").encode()
    return head.removeprefix(codecs.BOM_UTF8).lstrip()
