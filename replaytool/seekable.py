"""`SeekableStream`, which keeps the position for streams that have no file of their own."""

import io
import os


class SeekableStream(io.RawIOBase):
    """A read-only stream of `size` bytes. A subclass's `readinto` reads at `position`."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = (0, self.position, self.size)  # for SEEK_SET, SEEK_CUR and SEEK_END
        self.position = max(0, origins[whence] + offset)
        return self.position
