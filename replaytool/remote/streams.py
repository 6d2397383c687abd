"""Remote files as seekable streams, so that every format reads them as it reads local ones.

Only the parts that are read are fetched, and they are kept in a bounded amount of memory, so a
source needs no disk. A request grows for as long as reading goes on in order.

A parser may swallow the error of a failed request, or take it for damage. So a failure is also
recorded in the surrounding `reading` block, which raises it however the block itself ends.
"""

import itertools
import re
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from replaytool import system
from replaytool.errors import BadReplayError, NotFoundError, RemoteError, ReplayError
from replaytool.remote import transfers
from replaytool.remote.failures import RangesIgnoredError
from replaytool.remote.transfers import Piece, Stamp
from replaytool.seekable import SeekableStream
from replaytool.urls import Url

BLOCK_BYTES = 128 << 10
# These are all numbers of blocks.
_KEPT = 1024
_MAX_AHEAD = 256  # the most that one fetch brings
_PER_REQUEST = 32  # a longer fetch is divided into requests that run at the same time
_SMALL = 32  # a job fetches a file of up to this size whole, together with the files after it
_GROWTH = 4


class RemoteFile(NamedTuple):
    """One version of a remote file."""

    url: Url
    stamp: Stamp

    @property
    def num_blocks(self) -> int:
        return -(-self.stamp.size // BLOCK_BYTES)


class _Block(NamedTuple):
    data: bytes
    fetched_with: int  # how many blocks the same fetch brought
    is_from_whole: bool  # whether one reply held the whole file


@dataclass(eq=False)
class _Reading:
    """The state of one `reading` block.

    Attributes:
        roots: The URLs of the sources that it reads.
        series: For each small file of a job, a list of the files like it, and its position there.
        read_in_pieces: The files that may have changed between two requests.
        failure: The first error that a request gave.
    """

    roots: set[str]
    series: dict[RemoteFile, tuple[list[RemoteFile], int]]
    read_in_pieces: set[RemoteFile] = field(default_factory=set)
    failure: ReplayError | None = None


_blocks: OrderedDict[tuple[RemoteFile, int], _Block] = OrderedDict()  # the least recent first
_readings: set[_Reading] = set()
system.around_forks(lambda: None, lambda: None, _readings.clear)


def forget_blocks() -> None:
    """Free the memory of what was fetched, unless a `reading` block may still want it."""
    if not _readings:
        _blocks.clear()


@contextmanager
def reading(urls: Iterable[Url], job: Sequence[RemoteFile] = ()) -> Iterator[None]:
    """Make the block end in an error if a request for a file of these sources fails in it.

    `job` lists the files that the block converts, in order. Its small files are then fetched
    several at a time, and it is an error if a file changes while it is read.
    """
    state = _Reading({url.access.root for url in urls}, _series(job))
    _readings.add(state)
    try:
        yield
    except Exception as error:
        if state.failure is not None and state.failure is not error:
            raise state.failure from None
        if job and isinstance(error, BadReplayError):
            _check_unchanged(state.read_in_pieces.intersection(job))
        raise
    else:
        if state.failure is not None:
            raise state.failure
        _check_unchanged(state.read_in_pieces.intersection(job))
    finally:
        _readings.discard(state)
        if state.roots:
            forget_blocks()


def _series(job: Sequence[RemoteFile]) -> dict[RemoteFile, tuple[list[RemoteFile], int]]:
    """Group the small files of one folder whose names differ only in their numbers."""
    groups: dict[tuple[Url, str], list[RemoteFile]] = defaultdict(list)
    places = {}
    for file in dict.fromkeys(job):
        if 0 < file.num_blocks <= _SMALL:
            group = groups[file.url.parent, re.sub(r"\d+", "0", file.url.name)]
            places[file] = group, len(group)
            group.append(file)
    return places


def _check_unchanged(files: set[RemoteFile]) -> None:
    for root in {file.url.access.root for file in files}:
        same_server = [file for file in files if file.url.access.root == root]
        stamps = transfers.stamps([file.url for file in same_server])
        for file, now in zip(same_server, stamps, strict=True):
            if now.contradicts(file.stamp):
                raise RemoteError(
                    f"{file.url}: the file was replaced while it was being read",
                    remedy="Run the command again, once nothing is writing to it",
                )


class RemoteStream(SeekableStream):
    """A read-only stream over one remote file. It holds no connection."""

    def __init__(self, file: RemoteFile) -> None:
        super().__init__(file.stamp.size)
        self._file = file

    def readall(self) -> bytes:
        return self.read(max(0, self.size - self.position)) or b""

    def readinto(self, buffer: Any) -> int:
        out = memoryview(buffer).cast("B")
        start = self.position
        stop = min(start + len(out), self.size)
        while self.position < stop:
            number, offset = divmod(self.position, BLOCK_BYTES)
            block = _block(self._file, number, -(-stop // BLOCK_BYTES) - number)
            data = memoryview(block)[offset : offset + stop - self.position]
            out[self.position - start :][: len(data)] = data
            self.position += len(data)
        return self.position - start


def _block(file: RemoteFile, number: int, needed: int) -> bytes:
    """Return a block of a file. `needed` counts the blocks that will be read, from this one on."""
    readings = [each for each in list(_readings) if file.url.access.root in each.roots]
    block = _blocks.get((file, number))
    if block is None:
        try:
            for each in readings:
                if each.failure is not None:
                    raise each.failure
            block = _fetch(file, number, needed, readings)
        except ReplayError as error:
            for each in readings:
                each.failure = each.failure or error
            raise
    with suppress(KeyError):
        _blocks.move_to_end((file, number))
    if not block.is_from_whole:
        for each in readings:
            each.read_in_pieces.add(file)
    return block.data


def _fetch(file: RemoteFile, number: int, needed: int, readings: list[_Reading]) -> _Block:
    """Fetch and keep a block, with those that are likely to be read after it."""
    spans = _whole_files(file, readings) or _spans_ahead(file, number, needed)
    try:
        replies = _request(spans)
    except RangesIgnoredError:
        if file.num_blocks > _KEPT // 2:
            raise RemoteError(
                f"{file.url}: the server cannot send part of a file, and this one is too large to "
                "hold in memory",
                remedy="Download it, and convert the local copy",
            ) from None
        spans = [(file, range(file.num_blocks))]
        replies = _request(spans)
    count = sum(len(numbers) for _, numbers in spans)
    fetched = {}
    for (each, numbers), reply in zip(spans, replies, strict=True):
        for offset, each_number in zip(itertools.count(0, BLOCK_BYTES), numbers):
            data = reply[offset : offset + BLOCK_BYTES]
            fetched[each, each_number] = _Block(data, count, len(numbers) == each.num_blocks)
    _blocks.update(fetched)
    with suppress(KeyError):
        while len(_blocks) > _KEPT:
            _blocks.popitem(last=False)
    return fetched[file, number]


def _whole_files(file: RemoteFile, readings: list[_Reading]) -> list[tuple[RemoteFile, range]]:
    """Return all the blocks of a job's small file and of the next like it, or else nothing."""
    series, first = next((r.series[file] for r in readings if file in r.series), ([], 0))
    spans = []
    room = _MAX_AHEAD
    for each in series[first : first + _MAX_AHEAD]:
        room -= each.num_blocks
        if each != file and (room < 0 or (each, 0) in _blocks):
            break
        spans.append((each, range(each.num_blocks)))
    return spans


def _spans_ahead(file: RemoteFile, number: int, needed: int) -> list[tuple[RemoteFile, range]]:
    """Return the blocks to ask for from this one on, with a range for each request."""
    previous = _blocks.get((file, number - 1))
    count = min(max(needed, _GROWTH * previous.fetched_with if previous else 1), _MAX_AHEAD)
    stop = min(number + count, file.num_blocks)
    stop = next((n for n in range(number + 1, stop) if (file, n) in _blocks), stop)
    starts = range(number, stop, _PER_REQUEST)
    return [(file, range(start, min(start + _PER_REQUEST, stop))) for start in starts]


def _request(spans: list[tuple[RemoteFile, range]]) -> list[bytes]:
    pieces = [
        Piece(url, numbers.start * BLOCK_BYTES, min(numbers.stop * BLOCK_BYTES, size), size)
        for (url, (size, _, _)), numbers in spans
    ]
    try:
        return transfers.read_pieces(pieces)
    except NotFoundError as error:
        cause = f"{error.cause}, although it was there when the source was listed"
        raise RemoteError(cause, remedy="Run the command again") from None
