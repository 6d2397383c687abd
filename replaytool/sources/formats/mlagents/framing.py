"""The frame of a `.demo` file: a header, the brain's parameters, and length-prefixed records."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from replaytool.sources.base import MAX_RECORD_BYTES
from replaytool.sources.errors import MalformedError, explained
from replaytool.sources.files import File, unpacked
from replaytool.sources.formats.mlagents.messages import parser

HEADER_BYTES = 33


class Demo:
    """An open file. `offset` is where the record last read begins."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self.offset = self._end = 0
        self.has_trailer = self.cut_short = False

    def read_header(self) -> None:
        slot = self._stream.read(HEADER_BYTES)
        if len(slot) < HEADER_BYTES:
            raise EOFError("it ends inside its header")
        if slot[0] >= HEADER_BYTES:
            if not slot.startswith((b"\x08\x01\x12", b"\x12"), 1):
                raise MalformedError("does not start as a demonstration does")
            raise MalformedError(
                f"its header overflows its {HEADER_BYTES} bytes, as its name is too long",
                "Record it again with a name of at most 16 characters",
            )
        self._meta = slot[1 : 1 + slot[0]]
        self.meta = parser("Meta")(self._meta)
        if self.meta.api_version not in (0, 1) or self.meta.number_steps < 0:
            raise MalformedError(f"its header has the unknown API version {self.meta.api_version}")
        self._end = HEADER_BYTES
        brain = self._record()
        if brain is None:
            raise EOFError("it ends before the brain's parameters")
        self.brain = parser("Brain")(brain)

    @property
    def crashed(self) -> bool:
        """The count is filled in on closing, so a recording that never closed states none."""
        return not self.meta.number_steps

    def records(self) -> Iterator[bytes]:
        if self.crashed:
            yield from self._records_to_the_end()
            return
        for number in range(self.meta.number_steps):
            if (record := self._record()) is None:
                raise EOFError(f"it ends after {number} of its {self.meta.number_steps} records")
            yield record
        self.offset = self._end
        # Closing appends a copy of the header, with no length before it.
        rest = self._stream.read(HEADER_BYTES)
        self.has_trailer = bool(rest)
        if not self._meta.startswith(rest):
            raise MalformedError(f"it goes on past the {self.meta.number_steps} records it states")

    def _records_to_the_end(self) -> Iterator[bytes]:
        if self._stream.read(HEADER_BYTES) == self._meta:
            return  # closed properly, before any step
        self._stream.seek(self._end)
        try:
            while record := self._record():  # zeros, where blocks were never written, end it too
                yield record
        except EOFError:
            self.cut_short = True

    def _record(self) -> bytes | None:
        read, size, self.offset = self._stream.read, 0, self._end
        for count in range(5):
            if not (byte := read(1)):
                if count:
                    raise EOFError("it ends inside a record")
                return None
            size |= (byte[0] & 0x7F) << 7 * count
            if byte[0] < 0x80:
                break
        if size > MAX_RECORD_BYTES:
            raise MalformedError(f"a record of {size} bytes is past the limit of 512 MiB")
        record: bytes = read(size)
        if len(record) < size:
            raise EOFError("it ends inside a record")
        self._end += count + 1 + size
        return record


@contextmanager
def open_demo(file: File) -> Iterator[Demo]:
    """Whatever goes wrong inside the block is reported against the current record."""
    with unpacked(file) as stream:
        demo = Demo(stream)
        try:
            demo.read_header()
            yield demo
        except Exception as error:
            raise explained(file, error, f", byte {demo.offset}") from error
