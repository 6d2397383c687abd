"""Decompression of the chunks that one read needs, such as the read of one batch.

A compressed array is stored in chunks of one or more rows. Columns first tell a `Decoding` which
rows they want, and where to put them. `Decoding.finish` then decodes each chunk once, however many
samples use it. It may use threads, which end before it returns.
"""

from collections import defaultdict, deque
from typing import Protocol, TypeAlias

from replaytool.layout.arrays import ArraySpec
from replaytool.lazy import late_import

_BYTES_PER_THREAD = 256 << 10  # any less is decoded before a thread has started

# An offset in a decoded chunk, and the memory to fill with the bytes from that offset on.
Piece: TypeAlias = tuple[int, memoryview]


class Chunks(Protocol):
    """The part of `Column` that decoding needs."""

    array: ArraySpec

    def decode_into(self, out: memoryview, number: int) -> None: ...
    def chunk(self, number: int) -> memoryview: ...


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
        jobs = deque(self._requests.items())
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


def _work(jobs: deque[tuple[tuple[Chunks, int], list[Piece]]]) -> None:
    """Decode chunks from `jobs`, which other threads may share, until none is left."""
    try:
        while True:
            try:
                (column, number), pieces = jobs.popleft()
            except IndexError:
                return
            if len(pieces[0][1]) == column.array.chunk_bytes:
                # The first request is for the whole chunk, so decoding into it saves a copy.
                chunk = pieces.pop(0)[1]
                column.decode_into(chunk, number)
            else:
                chunk = column.chunk(number)
            for offset, out in pieces:
                out[:] = chunk[offset : offset + len(out)]
    finally:
        jobs.clear()  # so that after an error or Ctrl-C, the other threads stop too
