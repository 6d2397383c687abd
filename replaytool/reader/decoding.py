"""Decoding the chunks that one call needs: each once, on threads that end with the call."""

from collections import defaultdict, deque
from typing import Protocol, TypeAlias

from replaytool.layout.arrays import ArraySpec
from replaytool.lazy import late_import

_BYTES_PER_THREAD = 256 << 10  # any less is decoded before a thread has started

Piece: TypeAlias = tuple[int, memoryview]  # an offset in a chunk, and room for what is there


class Chunks(Protocol):
    array: ArraySpec

    def decode_into(self, out: memoryview, number: int) -> None: ...
    def chunk(self, number: int) -> memoryview: ...


class Decoding:
    """Notes where rows are wanted. Nothing is there until `finish` has returned."""

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._wanted: dict[tuple[Chunks, int], list[Piece]] = defaultdict(list)

    def want(self, column: Chunks, out: memoryview, start: int) -> None:
        """Have `out` filled with the rows from `start` on."""
        chunk_bytes = column.array.chunk_bytes
        number, offset = divmod(start * column.array.row_bytes, chunk_bytes)
        while out:
            size = chunk_bytes - offset
            self._wanted[column, number].append((offset, out[:size]))
            out, number, offset = out[size:], number + 1, 0

    def finish(self) -> None:
        if not self._wanted:
            return
        jobs = deque(self._wanted.items())
        helpers = min(self._threads, len(jobs)) - 1
        if helpers:
            size = sum(column.array.chunk_bytes for column, _ in self._wanted)
            helpers = min(helpers, size // _BYTES_PER_THREAD - 1)
        if helpers < 1:
            _work(jobs)
            return
        with late_import("concurrent.futures.thread").ThreadPoolExecutor(helpers) as pool:
            futures = [pool.submit(_work, jobs) for _ in range(helpers)]
            _work(jobs)
        for future in futures:
            future.result()


def _work(jobs: deque[tuple[tuple[Chunks, int], list[Piece]]]) -> None:
    try:
        while True:
            try:
                (column, number), pieces = jobs.popleft()
            except IndexError:
                return
            if len(pieces[0][1]) == column.array.chunk_bytes:
                chunk = pieces.pop(0)[1]
                column.decode_into(chunk, number)
            else:
                chunk = column.chunk(number)
            for offset, out in pieces:
                out[:] = chunk[offset : offset + len(out)]
    finally:
        jobs.clear()  # after an error or Ctrl-C, the other threads stop too
