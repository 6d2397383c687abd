"""Read TFRecord files of `tf.train.Example` messages, without TensorFlow or protobuf.

A TFRecord file is a series of records, each with a length and checksums. In RLDS, a record is one
protobuf message that holds a whole episode, of up to a gigabyte. The protobuf library would keep it
in memory twice, so this module only works out where each value is in the file, and reads the values
when they are asked for. `columns.py` turns them into arrays.
"""

import struct
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from typing import IO, NamedTuple

import numpy as np

from replaytool.fields import Array
from replaytool.layout.checksums import crc32c
from replaytool.sources.base import MAX_RECORD_BYTES
from replaytool.sources.errors import DamagedError, MalformedError

FRAME_BYTES = 16  # what the length and the two checksums add to each record
BYTES, FLOATS, INTEGERS = 1, 2, 3  # the protobuf field numbers of the lists in a tf.train.Feature

_HEADER = struct.Struct("<QI")
_RUN_BYTES = 64 << 10
_READ_BYTES = 1 << 20
_VARINT, _LENGTH_DELIMITED, _FIXED_32 = 0, 2, 5  # protobuf's wire types
_CUT_OFF = "the file ends inside a record"


class Span(NamedTuple):
    """A range of bytes in a file."""

    start: int
    stop: int


def record_spans(stream: IO[bytes], size: int) -> Iterator[Span]:
    """Yield the position of each record's payload, in a file of `size` bytes."""
    offset = 0
    while offset < size:
        header = _read(stream, Span(offset, offset + _HEADER.size))
        length, checksum = _HEADER.unpack(header)
        if _masked(crc32c(header[:8])) != checksum:
            raise DamagedError(f"there is no valid record header at byte {offset:,}")
        start = offset + _HEADER.size
        offset += FRAME_BYTES + length
        if offset > size:
            raise DamagedError(_CUT_OFF)
        yield Span(start, start + length)


def verify_checksum(stream: IO[bytes], record: Span) -> None:
    """Raise `DamagedError` if a record's payload does not match the checksum that follows it."""
    checksum = 0
    for piece in _pieces(record, _READ_BYTES):
        checksum = crc32c(_read(stream, piece), checksum)
    stored = _read(stream, Span(record.stop, record.stop + 4))
    if _masked(checksum) != int.from_bytes(stored, "little"):
        raise DamagedError("the record does not match its checksum")


def feature_spans(stream: IO[bytes], record: Span) -> dict[str, Span]:
    """Return the position of each feature of a record, by its key."""
    spans = {}
    for _, entries in _fields(stream, record):
        for _, entry in _fields(stream, entries):
            parts = dict(_fields(stream, entry))  # field 1 is the key, and field 2 the feature
            key = _read(stream, parts.get(1, Span(0, 0))).decode(errors="replace")
            spans[key] = parts.get(2, Span(0, 0))
    return spans


class ValueList:
    """The flat list of values of one feature, which is read from the file on demand.

    The list is indexed in runs. A run is one byte string, or up to `_RUN_BYTES` of whole numeric
    values, so that part of a long list can be decoded without the rest.

    Attributes:
        kind: `BYTES`, `FLOATS` or `INTEGERS`, or 0 if the feature is empty.
    """

    def __init__(self, stream: IO[bytes], feature: Span) -> None:
        self._stream = stream
        self._runs: list[Span] = []
        self._counts = [0]  # the number of values before each run, and then the total
        self._cached_runs = (0, 0)
        self._cached_values: Array = np.zeros(0)
        kind, values = next(_fields(stream, feature), (0, Span(0, 0)))
        self.kind: int = kind
        for _, span in _fields(stream, values):
            for run, count in self._split_into_runs(span):
                self._runs.append(run)
                self._counts.append(self._counts[-1] + count)

    def __len__(self) -> int:
        return self._counts[-1]

    def strings(self, runs: slice) -> list[bytes]:
        """Return the bytes of these runs. In a list of byte strings, each run is one value."""
        return [_read(self._stream, run) for run in self._runs[runs]]

    def numbers(self, start: int, stop: int) -> Array:
        """Return the values from `start` to `stop`, as float32 or int64."""
        first = bisect_right(self._counts, start) - 1
        last = bisect_left(self._counts, stop)
        if (first, last) != self._cached_runs:
            data = b"".join(self.strings(slice(first, last)))
            values = np.frombuffer(data, "<f4") if self.kind == FLOATS else _decode_varints(data)
            self._cached_runs = first, last
            self._cached_values = values
        offset = self._counts[first]
        return self._cached_values[start - offset : stop - offset]

    def _split_into_runs(self, span: Span) -> Iterator[tuple[Span, int]]:
        """Yield the runs of one protobuf field, each with its number of values."""
        if self.kind == BYTES:
            yield span, 1
        elif self.kind == FLOATS:
            if (span.stop - span.start) % 4:
                raise _not_an_example()
            yield from ((run, (run.stop - run.start) // 4) for run in _pieces(span, _RUN_BYTES))
        else:
            start = span.start
            while start < span.stop:
                data = _read(self._stream, Span(start, min(start + _RUN_BYTES, span.stop)))
                # Integers vary in size, and only the last byte of each has its top bit clear.
                ends = np.flatnonzero(np.frombuffer(data, np.uint8) < 0x80)
                if not len(ends):
                    raise _not_an_example()
                stop = start + int(ends[-1]) + 1
                yield Span(start, stop), len(ends)
                start = stop


def _fields(stream: IO[bytes], message: Span) -> Iterator[tuple[int, Span]]:
    """Yield the number of each field of a protobuf message, and the position of its value."""
    offset = message.start
    while offset < message.stop:
        stream.seek(offset)
        head = stream.read(11)  # a tag of one byte, and a varint of up to ten
        number, wire_type = divmod(head[0], 8)
        varint = varint_size = 0
        for varint_size, byte in enumerate(head[1:], 1):
            varint |= (byte & 0x7F) << 7 * (varint_size - 1)
            if byte < 0x80:
                break
        start = offset + 1
        if wire_type == _LENGTH_DELIMITED:
            start += varint_size
            offset = start + varint
        elif wire_type == _VARINT:
            offset = start + varint_size
        elif wire_type == _FIXED_32:
            offset = start + 4
        else:
            raise _not_an_example()
        if not 1 <= number <= 3 or offset > message.stop:
            raise _not_an_example()
        yield number, Span(start, offset)


def _decode_varints(data: bytes) -> Array:
    """Return protobuf's variable-length integers, which have 7 bits in each byte, as int64."""
    codes = np.frombuffer(data, np.uint8)
    ends = np.flatnonzero(codes < 0x80)
    if len(ends) == len(codes):
        return codes.astype(np.int64)
    sizes = np.diff(ends, prepend=-1)
    starts = ends + 1 - sizes
    shifts = (7 * (np.arange(len(codes), dtype=np.int64) - starts.repeat(sizes))).astype(np.uint64)
    return np.bitwise_or.reduceat((codes & 0x7F) << shifts, starts).view(np.int64)


def _pieces(span: Span, size: int) -> Iterator[Span]:
    """Return an iterator over consecutive parts of a span, of at most `size` bytes each."""
    return (Span(start, min(start + size, span.stop)) for start in range(*span, size))


def _read(stream: IO[bytes], span: Span) -> bytes:
    size = span.stop - span.start
    if size > MAX_RECORD_BYTES:
        raise MalformedError(
            "the record has a single value that is larger than the limit of 512 MiB",
            "Leave out the field that holds it with --fields",
        )
    stream.seek(span.start)
    data = stream.read(size)
    if len(data) < size:
        raise DamagedError(_CUT_OFF)
    return data


def _masked(checksum: int) -> int:
    """Return a CRC-32C in the scrambled form in which TFRecord stores it."""
    return ((checksum >> 15 | checksum << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _not_an_example() -> MalformedError:
    return MalformedError("the record is not a tf.train.Example message")
