"""Reading text files, whole or as JSON lines."""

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
_NOT_UTF_8 = "is not UTF-8 text", "Save it again as UTF-8"


@contextmanager
def text_of(file: File) -> Iterator[IO[str]]:
    try:
        with unpacked(file) as stream, io.TextIOWrapper(stream, "utf-8-sig", newline="") as text:
            yield text
    except UnicodeDecodeError as error:
        raise MalformedError(*_NOT_UTF_8) from error


def numbered_lines(file: File) -> Iterator[tuple[int, bytes]]:
    """The lines that are not blank, counted from 1. Bytes that are not UTF-8 stay as they are."""
    is_wide = file.head.startswith(_UTF_16_MARKS)
    encoding, errors = ("utf-16", "replace") if is_wide else ("utf-8", "surrogateescape")
    with io.TextIOWrapper(file.open(), encoding, errors) as text:
        for number, line in enumerate(iter(partial(text.readline, MAX_RECORD_BYTES + 1), ""), 1):
            if len(line) > MAX_RECORD_BYTES:
                raise bad(f"{file}, line {number}", "longer than the limit of 512 MiB", "Split it")
            # Files joined with `cat` have a byte order mark at the start of each piece.
            data = line.removeprefix("\ufeff").encode(errors=errors)
            if data and not data.isspace():
                yield number, data


def parse_line(line: bytes) -> Any:
    try:
        return json.loads(line)
    except UnicodeDecodeError as error:
        raise MalformedError(*_NOT_UTF_8) from error


def text_head(file: File) -> bytes:
    """The start of a text file as UTF-8, for telling formats apart."""
    head = file.read(_HEAD_BYTES) if file.head else b""
    if head.startswith(_UTF_16_MARKS):
        head = head.decode("utf-16", "ignore").encode()
    return head.removeprefix(codecs.BOM_UTF8).lstrip()
