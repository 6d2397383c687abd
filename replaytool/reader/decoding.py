"""Decompression of the chunks that one read needs, such as the read of one batch.

A compressed array is stored in chunks of one or more rows. Columns first tell a `Decoding` which
rows they want, and where to put them. `Decoding.finish` then decodes each chunk once, however many
samples use it. It may use threads, which end before it returns.
"""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from typing import Protocol, TypeAlias

from replaytool.layout.arrays import ArraySpec
from replaytool.lazy import late_import

_BYTES_PER_THREAD = 256 << 10  # any less is decoded before a thread has started

# An offset in a decoded chunk, and the memory to fill with the bytes from that offset on.
Piece: TypeAlias = tuple[int, memoryview]


class Chunks(Protocol):
    """The part of `Column` that decoding needs."""

    array: ArraySpec
    has_followers: bool

    def is_follower(self, number: int) -> bool: ...
    def decode_into(self, out: memoryview, number: int, key_out: memoryview | None) -> None: ...
    def chunk(self, number: int) -> memoryview: ...


# A chunk's column and number, where it is wanted, and where its key frame is wanted, if it has one.
_Job: TypeAlias = tuple[Chunks, int, Sequence[Piece], Sequence[Piece]]


class Decoding:
    """A set of requests for compressed rows, none of which is filled until `finish` is called."""

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._requests: dict[tuple[Chunks, int], list[Piece]] = defaultdict(list)

    def request(self, column: Chunks, out: memoryview, start: int) -> None:
        """Record that `out` is to be filled with the rows of `column` from `start` on."""
        chunk_bytes = column.array.chunk_bytes
        number, offset = divmod(start * column.array.row_bytes, chunk_bytes)
        while out:
            size = chunk_bytes - offset
            self._requests[column, number].append((offset, out[:size]))
            out = out[size:]
            number += 1
            offset = 0

    def finish(self) -> None:
        """Decode the requested chunks, and copy their rows to where they were requested."""
        if not self._requests:
            return
        jobs = deque(self._jobs())
        extra_threads = min(self._threads, len(jobs)) - 1
        if extra_threads:
            size = sum(column.array.chunk_bytes for column, _ in self._requests)
            extra_threads = min(extra_threads, size // _BYTES_PER_THREAD - 1)
        if extra_threads < 1:
            _work(jobs)
            return
        with late_import("concurrent.futures.thread").ThreadPoolExecutor(extra_threads) as pool:
            futures = [pool.submit(_work, jobs) for _ in range(extra_threads)]
            _work(jobs)
        for future in futures:
            future.result()

    def _jobs(self) -> Iterator[_Job]:
        """Yield a job for each chunk, but not for a key frame that is decoded with its follower."""
        requests = self._requests
        keys = {
            (column, number - 1)
            for column, number in requests
            if column.has_followers
            and (column, number - 1) in requests
            and column.is_follower(number)
        }
        for (column, number), pieces in requests.items():
            if (column, number) not in keys:
                key = column, number - 1
                yield column, number, pieces, requests[key] if key in keys else ()


def _work(jobs: deque[_Job]) -> None:
    """Decode chunks from `jobs`, which other threads may share, until none is left."""
    try:
        while True:
            try:
                column, number, pieces, key_pieces = jobs.popleft()
            except IndexError:
                return
            if len(pieces[0][1]) != column.array.chunk_bytes:
                _copy(column.chunk(number), pieces)
                continue
            # The first request is for the whole chunk, so decoding into it saves a copy.
            key = key_pieces[0][1] if key_pieces else None
            column.decode_into(pieces[0][1], number, key)
            _copy(pieces[0][1], pieces[1:])
            if key is not None:
                _copy(key, key_pieces[1:])
    finally:
        jobs.clear()  # so that after an error or Ctrl-C, the other threads stop too


def _copy(chunk: memoryview, pieces: Sequence[Piece]) -> None:
    for offset, out in pieces:
        out[:] = chunk[offset : offset + len(out)]
