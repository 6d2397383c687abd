"""What a source format provides.

A `Format` picks out the files that are its own and lists the work as tasks. Reading a task gives
a stream of events, in which episodes may interleave.
"""

import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple, TypeAlias

from replaytool.arguments import matches
from replaytool.fields import BLOCK_BYTES, is_under, select_fields
from replaytool.layout.descriptions import Description
from replaytool.schema import Values
from replaytool.sources.errors import REFETCH, RefusedError, bad, blaming, explained
from replaytool.sources.files import File

__all__ = [
    "BLOCK_BYTES", "FLAGS", "MAX_EXPANDED_BYTES", "MAX_RECORD_BYTES", "REFETCH", "SPLIT_RULES",
    "Bad", "Description", "End", "Event", "File", "Format", "Found", "Note", "Options",
    "RefusedError", "Steps", "Task", "bad", "blaming", "explained", "or_bad", "or_broken",
]  # fmt: skip

MAX_RECORD_BYTES = 512 << 20
MAX_EXPANDED_BYTES = 2 << 30
SPLIT_RULES = ("auto", "both", "terminals", "timeouts", "none")
# Options that only some formats read.
FLAGS = ("policy", "split_on", "max_episode_steps", "cursor", "time_axis")
_PAIRS = ("switches", "map", "dtypes")


@dataclass(frozen=True)
class Options:
    """Whatever decides which values a conversion reads.

    `switches`, `map` and `dtypes` are the pairs that `--option`, `--map` and `--dtype` gave.
    `matched` gathers the globs that have fitted an id, so that one which never does can be
    reported. `keeps_jpeg` is a hint, which changes no value: a source's own JPEG files will be
    stored, so their pixels need not be ready.
    """

    format: str | None = None
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    fields: tuple[str, ...] = ()
    resize: tuple[int, int] | None = None
    policy: str | None = None
    split_on: str = "auto"
    max_episode_steps: int | None = None
    cursor: str | None = None
    switches: tuple[tuple[str, str], ...] = ()
    map: tuple[tuple[str, str], ...] = ()
    dtypes: tuple[tuple[str, str], ...] = ()
    time_axis: int | None = None
    keeps_jpeg: bool = field(default=False, compare=False, repr=False)
    matched: set[str] = field(default_factory=set, compare=False, repr=False)

    def wants(self, episode_id: str) -> bool:
        if not self.include and not self.exclude:
            return True
        fitting = {glob for glob in self.include + self.exclude if matches(episode_id, glob)}
        self.matched.update(fitting)
        return fitting.isdisjoint(self.exclude) and bool(fitting or not self.include)

    def choose(self, names: Collection[str]) -> list[str]:
        """The wanted ones among all of a replay's fields. It is an error to want any other."""
        return select_fields(self.fields, names) if self.fields else list(names)

    def needs(self, name: str) -> bool:
        return not self.fields or any(is_under(name, wanted) for wanted in self.fields)

    def before_renaming(self) -> "Options":
        """As a format sees them. It knows its fields by their old names, so it may not choose."""
        pairs = itertools.product(self.fields, (target for target, _ in self.map))
        is_affected = any(is_under(a, b) or is_under(b, a) for a, b in pairs)
        return replace(self, fields=()) if is_affected else self

    def switch(self, name: str) -> str | None:
        """The value of one of the format's own options, if the user gave it."""
        return dict(self.switches).get(name)

    def to_json(self) -> dict[str, Any]:
        saved = {each.name: getattr(self, each.name) for each in fields(self) if each.compare}
        saved |= {key: dict(saved[key]) or None for key in _PAIRS}
        return {k: v for k, v in saved.items() if v is not None or k not in (*_PAIRS, "time_axis")}

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> "Options":
        """Keys that a later release added are passed over."""
        known = {each.name: saved[each.name] for each in fields(cls) if each.name in saved}
        known |= {key: sorted(known.get(key, {}).items()) for key in _PAIRS}
        return cls(**{key: _hashable(value) for key, value in known.items()})


def _hashable(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value


class Steps(NamedTuple):
    """The next steps of an episode, about `BLOCK_BYTES` at most. The first ones begin it."""

    episode: str
    fields: Mapping[str, Values]


class End(NamedTuple):
    """The end of an episode. `final` is its final observation, as a block of one row."""

    episode: str
    terminated: bool = False
    truncated: bool = False
    final: Mapping[str, Values] | None = None
    metadata: Mapping[str, Any] | None = None


class Note(NamedTuple):
    """A line for a conversion's summary and for the store's history.

    Notes with equal texts are merged, and their amounts are added. One whose total is 0 is dropped.

    Attributes:
        text: A sentence, without its full stop.
        amount: How many things the note is about, if it counts any.
        warning: Whether the user may need to act on it.
        code: A name for this kind of note, such as "unfinished-episodes", which stays the same
            when the text is reworded. Every built-in note has one.
        singular: For a note made by `counted`, the text to use when the total is 1.
        detail: Whether `convert` leaves it out of its printed summary. `inspect` and `stats` still
            show it. A note about something that was dropped, shifted or guessed is never a detail.
    """

    text: str
    amount: int | None = None
    warning: bool = False
    code: str | None = None
    singular: str | None = None
    detail: bool = False

    @classmethod
    def counted(
        cls,
        code: str,
        amount: int,
        singular: str,
        plural: str,
        *,
        warning: bool = False,
        detail: bool = False,
    ) -> "Note":
        """Return a note whose sentence starts with its total.

        `singular` and `plural` are the rest of the sentence, such as "file was skipped" and
        "files were skipped".
        """
        return cls(plural, amount, warning, code, singular, detail)

    def sentence(self) -> str:
        """Return the note as it is shown to the user."""
        if self.amount is None:
            return f"{self.text}."
        if self.singular is None:
            return f"{self.text}: {self.amount:,}."
        return f"{self.amount:,} {self.singular if self.amount == 1 else self.text}."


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
    nbytes: int | None = None  # what it reads, where the sizes of its files do not show that
    jpeg_fields: frozenset[str] = frozenset()  # stored as JPEG even if no codec is asked for
    is_mapped: bool = False  # it heeds `Options.map` itself, so its fields are not renamed
    description: Description = field(default_factory=Description)

    def __post_init__(self) -> None:
        self.steps = None if self.steps is None else int(self.steps)
        self.fps = float(self.fps) if self.fps and 0 < self.fps < math.inf else None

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


@dataclass(frozen=True)
class Format:
    """A way of reading replays. docs/extending.md says what each member is for."""

    name: str
    find: Callable[[Sequence[File], Options], Iterable[Task | Note | File]]
    revision: int = 1
    options: Mapping[str, Sequence[str]] = field(default_factory=dict)
    flags: tuple[str, ...] = ()
    optional: tuple[str, ...] = ()
    keeps_whole: Callable[[File], bool] = lambda archive: False
    ignores: Callable[[Sequence[File]], Iterable[File]] = lambda files: ()
    fallback: Callable[[Sequence[File]], bool] = lambda files: False
    is_derived: bool = False
    glean: Callable[[Sequence[File], Options], Iterable[Task | Note | File]] = lambda *_: ()

    def __call__(self, files: Sequence[File], options: Options) -> Found:
        return iter(self.find(files, options))


def or_broken(found: Found, files: Sequence[File], episode: str | None = None) -> Found:
    """What a generator finds, and then a broken task if it fails."""
    try:
        yield from found
    except Exception as error:
        yield Task.broken(files, error, episode)


def or_bad(events: Iterator[Event], file: File, where: str, episode: str) -> Iterator[Event]:
    """One episode's events. If they fail, only that episode is lost."""
    try:
        yield from events
    except Exception as error:
        yield Bad(str(explained(file, error, where)), [episode])
