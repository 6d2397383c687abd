"""Reading JSON lines as people really save them."""

import io
import itertools
from collections.abc import Iterator
from typing import IO

from replaytool.sources.base import MAX_RECORD_BYTES
from replaytool.sources.blame import bad
from replaytool.sources.files import File

_UTF_16_MARKS = (b"\xff\xfe", b"\xfe\xff")
_SNIFFED_BYTES = 1 << 20


def numbered_lines(file: File) -> Iterator[tuple[int, bytes]]:
    """The lines that are not blank, as UTF-8 with no byte order mark, counted from 1."""
    with file.open() as stream:
        for number, line in enumerate(_lines(file, stream), 1):
            if len(line) > MAX_RECORD_BYTES:
                raise bad(f"{file}, line {number}", "longer than the limit of 512 MiB", "Split it")
            # Files joined with `cat` have a mark at the start of each piece.
            line = line.removeprefix(b"\xef\xbb\xbf")
            if line and not line.isspace():
                yield number, line


def text_head(file: File) -> bytes:
    """The start of a text file as UTF-8, for telling formats apart."""
    head = file.read(_SNIFFED_BYTES) if file.head else b""
    if head.startswith(_UTF_16_MARKS):
        head = head.decode("utf-16", "ignore").encode()
    return head.removeprefix(b"\xef\xbb\xbf").lstrip()


def _lines(file: File, stream: IO[bytes]) -> Iterator[bytes]:
    limit = itertools.repeat(MAX_RECORD_BYTES + 1)
    head = file.read(_SNIFFED_BYTES)
    lone_returns = b"\r" in head.rstrip(b"\r") and b"\n" not in head
    if file.head.startswith(_UTF_16_MARKS) or lone_returns:
        encoding = "utf-16" if file.head.startswith(_UTF_16_MARKS) else "utf-8"
        with io.TextIOWrapper(stream, encoding, "replace") as text:
            yield from map(str.encode, itertools.takewhile(bool, map(text.readline, limit)))
    else:
        yield from itertools.takewhile(bool, map(stream.readline, limit))
