"""TFRecord files of `tf.train.Example`, read in place.

A record is a whole episode, of up to a gigabyte. The protobuf library would hold it in memory
twice, so only its outline is parsed here, and values are read when they are wanted.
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

FRAME_BYTES = 16
BYTES, FLOATS, INTEGERS = 1, 2, 3  # the field numbers of a Feature

_HEADER = struct.Struct("<QI")
_RUN_BYTES = 64 << 10
_READ_BYTES = 1 << 20


class Span(NamedTuple):
    start: int
    stop: int


def records(stream: IO[bytes], size: int) -> Iterator[Span]:
    """Where each record's payload lies in a file of this size."""
    offset = 0
    while offset < size:
        header = _read(stream, Span(offset, offset + _HEADER.size))
        length, checksum = _HEADER.unpack(header)
        if _masked(crc32c(header[:8])) != checksum:
            raise DamagedError(f"no record starts at byte {offset:,}")
        start, offset = offset + _HEADER.size, offset + FRAME_BYTES + length
        if offset > size:
            raise DamagedError("it ends inside a record")
        yield Span(start, start + length)


def check(stream: IO[bytes], record: Span) -> None:
    running = 0
    for piece in _pieces(record, _READ_BYTES):
        running = crc32c(_read(stream, piece), running)
    stated = _read(stream, Span(record.stop, record.stop + 4))
    if _masked(running) != int.from_bytes(stated, "little"):
        raise DamagedError("its record does not match its checksum")


def features(stream: IO[bytes], record: Span) -> dict[str, Span]:
    """Where each of an Example's features lies, by its key."""
    found = {}
    for _, entries in _fields(stream, record):
        for _, entry in _fields(stream, entries):
            parts = dict(_fields(stream, entry))
            key = _read(stream, parts.get(1, Span(0, 0))).decode(errors="replace")
            found[key] = parts.get(2, Span(0, 0))
    return found


class ValueList:
    """The values of one feature. They lie in runs, and `_counts` has how many precede each."""

    def __init__(self, stream: IO[bytes], feature: Span) -> None:
        self._stream = stream
        self._runs: list[Span] = []
        self._counts = [0]
        self._held: tuple[int, int, Array] = 0, 0, np.zeros(0)
        kind, values = next(_fields(stream, feature), (0, Span(0, 0)))
        self.kind: int = kind
        for _, span in _fields(stream, values):
            for run, count in self._split(span):
                self._runs.append(run)
                self._counts.append(self._counts[-1] + count)

    def __len__(self) -> int:
        return self._counts[-1]

    def strings(self, rows: slice) -> list[bytes]:
        return [_read(self._stream, run) for run in self._runs[rows]]

    def numbers(self, start: int, stop: int) -> Array:
        first, last = bisect_right(self._counts, start) - 1, bisect_left(self._counts, stop)
        if (first, last) != self._held[:2]:
            data = b"".join(self.strings(slice(first, last)))
            values = np.frombuffer(data, "<f4") if self.kind == FLOATS else _varints(data)
            self._held = first, last, values
        return self._held[2][start - self._counts[first] : stop - self._counts[first]]

    def _split(self, span: Span) -> Iterator[tuple[Span, int]]:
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
                ends = np.flatnonzero(np.frombuffer(data, np.uint8) < 0x80)
                if not len(ends):
                    raise _not_an_example()
                yield Span(start, start := start + int(ends[-1]) + 1), len(ends)


def _fields(stream: IO[bytes], message: Span) -> Iterator[tuple[int, Span]]:
    """The number of each field of a message, and where its value lies."""
    offset = message.start
    while offset < message.stop:
        stream.seek(offset)
        head = stream.read(11)
        number, wire_type = divmod(head[0], 8)
        value = size = 0
        for size, byte in enumerate(head[1:], 1):
            value |= (byte & 0x7F) << 7 * (size - 1)
            if byte < 0x80:
                break
        lead, length = {0: (0, size), 2: (size, value), 5: (0, 4)}.get(wire_type, (0, -1))
        start = offset + 1 + lead
        if not 1 <= number <= 3 or length < 0 or (offset := start + length) > message.stop:
            raise _not_an_example()
        yield number, Span(start, offset)


def _varints(data: bytes) -> Array:
    codes = np.frombuffer(data, np.uint8)
    ends = np.flatnonzero(codes < 0x80)
    if len(ends) == len(codes):
        return codes.astype(np.int64)
    sizes = np.diff(ends, prepend=-1)
    starts = ends + 1 - sizes
    shifts = (7 * (np.arange(len(codes), dtype=np.int64) - starts.repeat(sizes))).astype(np.uint64)
    return np.bitwise_or.reduceat((codes & 0x7F) << shifts, starts).view(np.int64)


def _pieces(span: Span, size: int) -> Iterator[Span]:
    return (Span(start, min(start + size, span.stop)) for start in range(*span, size))


def _read(stream: IO[bytes], span: Span) -> bytes:
    if (size := span.stop - span.start) > MAX_RECORD_BYTES:
        raise MalformedError("one value is past the limit of 512 MiB")
    stream.seek(span.start)
    if len(data := stream.read(size)) < size:
        raise DamagedError("it ends inside a record")
    return data


def _masked(checksum: int) -> int:
    return ((checksum >> 15 | checksum << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _not_an_example() -> MalformedError:
    return MalformedError("its record is not a tf.train.Example")
