"""The types that all containers share.

A `Container` describes one file type. Its `open` takes a file and some `ReadHints`, and gives the
file's arrays as `Contents`.
"""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import NamedTuple

from replaytool.sources.base import Note
from replaytool.sources.decoders.rows import Arrays, Rows
from replaytool.sources.files import File

# The remedy for a file that is valid but empty.
NOTHING_TO_CONVERT = "There is nothing to convert in it, so remove it from the source"


class Contents(Arrays[Rows]):
    """A file's arrays by their `/`-separated names, with `notes` about how they were read."""

    def copy(self) -> "Contents":
        """Return contents with the same arrays and notes, which can be changed by themselves."""
        result = Contents(self)
        result.notes = self.notes
        return result

    def add_notes(self, notes: Iterable[Note]) -> None:
        # A new list is needed because the default, an empty tuple, belongs to the class.
        self.notes = [*self.notes, *notes]


class ReadHints(NamedTuple):
    """What the caller knows about array names, which helps a container to parse a file.

    Attributes:
        is_step_data: Returns whether a name is that of observations, actions or rewards.
        is_needed: Returns whether a name has any use, such as step data, flags or episode ids.
            A container may leave other arrays unread if they are costly to parse.
        is_action: Returns whether a name is that of actions.
        json_names: The names whose value at each step is to be kept whole, as JSON text.
        is_preview: Whether the first rows of a table are enough, as in format detection.
        name: The name of the array that the whole file holds, if it is one of a set of files such
            as `obs.pkl` and `actions.pkl`.
    """

    is_step_data: Callable[[str], bool]
    is_needed: Callable[[str], bool]
    is_action: Callable[[str], bool]
    json_names: tuple[str, ...] = ()
    is_preview: bool = False
    name: str = ""


class Container(NamedTuple):
    """A file type: its name, its file suffixes, and the function that opens it.

    `open` returns a context manager, and the arrays can be read only inside its block. An error
    that is raised inside the block is reported with the file's path. `compressions` are the
    suffixes that may follow its own.
    """

    name: str
    suffixes: tuple[str, ...]
    open: Callable[[File, ReadHints], AbstractContextManager[Contents]]
    compressions: tuple[str, ...] = (".gz", ".gzip")

    def holds(self, file: File) -> bool:
        """Return whether the file has one of this type's suffixes, even if it is compressed."""
        name = file.location.name.lower()
        if file.suffix in self.compressions:
            name = name.removesuffix(file.suffix)
        return name.endswith(self.suffixes)
