"""What a container provides."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import NamedTuple

from replaytool.sources.base import Note
from replaytool.sources.decoders.rows import Arrays, Rows
from replaytool.sources.files import File


class Contents(Arrays[Rows]):
    """A file's arrays, by their `/`-separated names."""

    def noting(self, notes: Iterable[Note]) -> "Contents":
        self.notes = [*self.notes, *notes]
        return self


class ReadHints(NamedTuple):
    """What the reader tells a container, which gives no name a meaning itself.

    `is_step_data` knows the names of observations, actions and rewards, and `is_needed` all that
    have a use. With `is_glance`, the first rows of a table are enough. `name` is that of the array
    that the file holds, if it is one of a set.
    """

    is_step_data: Callable[[str], bool]
    is_needed: Callable[[str], bool]
    is_glance: bool = False
    name: str = ""


class Container(NamedTuple):
    """Whatever goes wrong while a file is open is reported against it."""

    name: str
    suffixes: tuple[str, ...]
    open: Callable[[File, ReadHints], AbstractContextManager[Contents]]

    def holds(self, file: File) -> bool:
        name = file.location.name.lower()
        return name.removesuffix(".gz").removesuffix(".gzip").endswith(self.suffixes)
