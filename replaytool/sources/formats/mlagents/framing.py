"""Splits an ML-Agents `.demo` file into its header and its records.

The file starts with a 33-byte header, which states how many records there are. Then come the
brain parameters, which are ML-Agents' description of the agent's actions and cameras, and then the
records. Each is a protobuf message with its length in front. Unity's recorder fills in the count
only when it closes the file, and then appends a copy of the header, called the trailer here.

The ML-Agents format reads files through `open_demo`, and the exporter uses `HEADER_BYTES`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from replaytool.sources.base import MAX_RECORD_BYTES
from replaytool.sources.errors import MalformedError, explained
from replaytool.sources.files import File, unpacked
from replaytool.sources.formats.mlagents.messages import parser
from replaytool.wording import counted

HEADER_BYTES = 33


class Demo:
    """An open `.demo` file, which is read from front to back.

    Attributes:
        meta: The parsed header, once `read_header` has run.
        brain: The parsed brain parameters, once `read_header` has run.
        offset: The byte at which the latest record begins, for error messages.
        has_trailer: Whether a trailer followed the records, once all have been read.
        is_cut_off: Whether a crashed recording ended inside a record, once all have been read.
    """

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self._next_offset = 0
        self.offset = 0
        self.has_trailer = False
        self.is_cut_off = False

    def read_header(self) -> None:
        """Read and check the header and the brain parameters."""
        header = self._stream.read(HEADER_BYTES)
        if len(header) < HEADER_BYTES:
            raise EOFError("it ends inside its header")
        meta_size = header[0]
        if meta_size >= HEADER_BYTES:
            # A real header starts with the API version, if that is not 0, and then the name.
            if not header.startswith((b"\x08\x01\x12", b"\x12"), 1):
                raise MalformedError(
                    "the file does not start with the header of an ML-Agents demonstration",
                    "If it is not one, move it out of the source folder",
                )
            raise MalformedError(
                f"the demonstration's name is too long for the header's {HEADER_BYTES} bytes",
                "Record it again with a name of at most 16 characters",
            )
        self._meta_bytes = header[1 : 1 + meta_size]
        self.meta = parser("Meta")(self._meta_bytes)
        if self.meta.api_version not in (0, 1):
            raise MalformedError(
                f"the header states API version {self.meta.api_version}, but only 0 and 1 are known"
            )
        if self.meta.number_steps < 0:
            raise MalformedError(
                f"the header states a negative number of records ({self.meta.number_steps})"
            )
        self._next_offset = HEADER_BYTES
        brain = self._read_record()
        if brain is None:
            raise EOFError("it ends before the brain parameters, which describe the agent")
        self.brain = parser("Brain")(brain)

    @property
    def crashed(self) -> bool:
        """Whether the header counts no records, as it does if the recorder never closed it."""
        return not self.meta.number_steps

    def records(self) -> Iterator[bytes]:
        """Yield the bytes of each record."""
        if self.crashed:
            yield from self._records_to_the_end()
            return
        stated = self.meta.number_steps
        for number in range(stated):
            record = self._read_record()
            if record is None:
                raise EOFError(f"it ends after {number:,} of its {counted(stated, 'record')}")
            yield record
        self.offset = self._next_offset
        # Closing appends a copy of the header, with no length before it.
        rest = self._stream.read(HEADER_BYTES)
        self.has_trailer = bool(rest)
        if not self._meta_bytes.startswith(rest):
            raise MalformedError(
                f"the file has more data after the {counted(stated, 'record')} that its "
                "header states"
            )

    def _records_to_the_end(self) -> Iterator[bytes]:
        """Yield every complete record of a file whose header counts none."""
        if self._stream.read(HEADER_BYTES) == self._meta_bytes:
            return  # the trailer shows that it was closed properly, before any step
        self._stream.seek(self._next_offset)
        try:
            # Disk blocks that were never written read as zeros, so an empty record ends it too.
            while record := self._read_record():
                yield record
        except EOFError:
            self.is_cut_off = True

    def _read_record(self) -> bytes | None:
        """Return the bytes of the next record, or None at the end of the file."""
        read = self._stream.read
        self.offset = self._next_offset
        # The length is a varint: 7 bits in each byte, with the high bit set in all but the last.
        size = 0
        for count in range(5):
            byte = read(1)
            if not byte:
                if count:
                    raise EOFError("it ends inside a record")
                return None
            size |= (byte[0] & 0x7F) << 7 * count
            if byte[0] < 0x80:
                break
        if size > MAX_RECORD_BYTES:
            raise MalformedError(
                f"a record states a size of {size:,} bytes, over the limit of 512 MiB"
            )
        record: bytes = read(size)
        if len(record) < size:
            raise EOFError("it ends inside a record")
        self._next_offset += count + 1 + size
        return record


@contextmanager
def open_demo(file: File) -> Iterator[Demo]:
    """Open a `.demo` file, which may be gzipped, and read its header.

    Any error inside the `with` block is reported with the byte offset of the current record.
    """
    with unpacked(file) as stream:
        demo = Demo(stream)
        try:
            demo.read_header()
            yield demo
        except Exception as error:
            raise explained(file, error, f", byte {demo.offset}") from error
