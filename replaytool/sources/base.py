"""What a source format provides.

A format is a function `find(files, options)`. It picks out the files that are its own and lists
the work as tasks. Reading a task gives a stream of events, in which episodes may interleave.
"""

import errno
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from replaytool.arguments import matches
from replaytool.errors import BadReplayError, DiskError, ReplayError
from replaytool.fields import BLOCK_BYTES as BLOCK_BYTES
from replaytool.fields import Array, Coded, expand, is_under
from replaytool.sources.files import File

MAX_RECORD_BYTES = 512 << 20
MAX_EXPANDED_BYTES = 2 << 30
SPLIT_RULES = ("auto", "both", "terminals", "timeouts", "none")
REFETCH = "Download or copy it again"


@dataclass(frozen=True)
class Options:
    """Whatever decides which values a conversion reads."""

    format: str | None = None
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    fields: tuple[str, ...] = ()
    resize: tuple[int, int] | None = None
    policy: str | None = None
    split_on: str = "auto"
    max_episode_steps: int | None = None
    cursor: str | None = None

    def wants(self, episode_id: str) -> bool:
        if any(matches(episode_id, pattern) for pattern in self.exclude):
            return False
        return not self.include or any(matches(episode_id, pattern) for pattern in self.include)

    def choose(self, names: Collection[str]) -> list[str]:
        """The wanted ones among all of a replay's fields. It is an error to want any other."""
        return expand(self.fields, names) if self.fields else list(names)

    def needs(self, name: str) -> bool:
        return not self.fields or any(is_under(name, wanted) for wanted in self.fields)


class Steps(NamedTuple):
    """The next steps of an episode, about `BLOCK_BYTES` at most. The first ones begin it."""

    episode: str
    fields: Mapping[str, Array | Coded]


class End(NamedTuple):
    """The end of an episode. `final` is its final observation, as a block of one row."""

    episode: str
    terminated: bool = False
    truncated: bool = False
    final: Mapping[str, Array | Coded] | None = None
    metadata: Mapping[str, Any] | None = None


class Note(NamedTuple):
    """A line for the conversion's account. Equal texts merge, and their amounts add up."""

    text: str
    amount: int | None = None
    warning: bool = False


class Bad(NamedTuple):
    """Something unusable that the rest of the task survives. The named episodes are void."""

    reason: str
    episodes: Sequence[str] = ()


Event: TypeAlias = Steps | End | Note | Bad


@dataclass
class Task:
    """A piece of work for one worker. `read` must pickle; the rest is what is known unread."""

    name: str
    files: Sequence[File]
    read: Callable[[], Iterator[Event]]
    episodes: Sequence[str] | None = None
    steps: int | None = None
    fps: float | None = None
    environment: str | None = None
    field_names: frozenset[str] = field(default_factory=frozenset)
    problem: str | None = None

    @classmethod
    def broken(cls, files: Sequence[File], error: Exception, episode: str | None = None) -> "Task":
        """Work that is already known to fail, so that it can fail before any other is done."""
        name = episode or files[0].name
        reason = str(explained(files[0], error))
        return cls(name, files, _nothing, [episode] if episode else None, 0, problem=reason)


def _nothing() -> Iterator[Event]:
    return iter(())


# A file among the results is one that belongs to the data set but holds no steps.
Found: TypeAlias = Iterator[Task | Note | File]


class RefusedError(ValueError):
    """The file may be whole, but it asks for something that is never done, like running code."""


# These say nothing about the replay.
_MACHINE_LIMITS = {
    errno.ENOSPC: "Free some space in the temporary folder, or unpack the archive",
    errno.EMFILE: "Allow more open files with `ulimit -n`",
}


def bad(where: object, cause: str, remedy: str = REFETCH) -> BadReplayError:
    return BadReplayError(f"{where}: {cause}. {remedy}.")


def explained(file: File, error: Exception, where: str = "") -> BadReplayError:
    """An error that names the file, for whatever a parser raised on it.

    Errors that no skipping can cure, such as a missing extra, are raised instead.
    """
    if isinstance(error, BadReplayError):
        return error
    if isinstance(error, ReplayError):
        raise error
    if isinstance(error, OSError) and (remedy := _MACHINE_LIMITS.get(error.errno or 0)):
        raise DiskError(f"{file}: cannot be read ({error.strerror}). {remedy}.") from error
    if isinstance(error, MemoryError):
        remedy = "If the file is sound, use fewer --jobs or a larger machine"
        return bad(f"{file}{where}", "needs more memory than there is", remedy)
    if impostor := file.impostor():
        return bad(file, *impostor)
    if isinstance(error, RefusedError):
        return bad(f"{file}{where}", f"refused, since {error}", "Save it again as plain arrays")
    detail = (
        f"{error.args[0]!r} is missing" if isinstance(error, KeyError) and error.args else error
    )
    text = " ".join(str(detail).split())[:300] or type(error).__name__
    return bad(f"{file}{where}", f"cut off or damaged ({text})")
