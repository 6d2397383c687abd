"""The interface between replaytool and a replay format, whether built in or your own.

A format works in two stages:

- `Format.find` is given the files of a source. It picks out those that it can read, and yields a
  `Task` for each piece of work that one worker process can do by itself, usually one file.
- `Task.read` yields *events*: `Steps` with the next rows of an episode, and `End` when the episode
  is over. The events of several episodes may be interleaved.

replaytool does the rest: archives, filters, resizing, workers, resuming, appending and checksums.
docs/extending.md has a complete example.

To report a fault in a file, raise `bad(file, cause, remedy)`. A `ValueError`, an `OSError` or a
library's own exception is reported against the file too, and `--skip-bad` skips it. Any other
exception is reported as a bug in the format, and stops the conversion.

Attributes:
    BLOCK_BYTES: The approximate upper size of the arrays in one `Steps` event.
    MAX_RECORD_BYTES: The size of the largest record or line that a format should read.
    MAX_EXPANDED_BYTES: The largest size to which a format should decompress a record or an array.
    SPLIT_RULES: The values that `Options.split_on` can have.
    FLAGS: The members of `Options` that only some formats read. See `Format.flags`.
    REFETCH: The remedy to pass to `bad` for a file that is incomplete or damaged.
    Event: The type of what `Task.read` yields.
    Found: The type of a generator that serves as `Format.find`.
"""

import itertools
import json
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple, TypeAlias

from replaytool.arguments import matches
from replaytool.fields import BLOCK_BYTES, is_under, select_fields
from replaytool.layout.descriptions import Description
from replaytool.layout.edits import Edits
from replaytool.schema import Values
from replaytool.sources.errors import REFETCH, RefusedError, bad, blaming, explained
from replaytool.sources.files import File
from replaytool.wording import short_repr

__all__ = [
    "BLOCK_BYTES", "FLAGS", "MAX_EXPANDED_BYTES", "MAX_RECORD_BYTES", "REFETCH", "SPLIT_RULES",
    "Bad", "Description", "End", "Event", "File", "Format", "Found", "Note", "Options",
    "RefusedError", "Steps", "Task", "bad", "blaming", "explained", "or_bad", "or_broken",
]  # fmt: skip

MAX_RECORD_BYTES = 512 << 20
MAX_EXPANDED_BYTES = 2 << 30
SPLIT_RULES = ("auto", "both", "terminals", "timeouts", "none")
FLAGS = (
    "policy",
    "split_on",
    "max_episode_steps",
    "cursor",
    "time_axis",
    "recipe",
    "observation_after_action",
)
# Options that are tuples of pairs in memory, so that they can be hashed, and objects in JSON.
_PAIR_OPTIONS = ("switches", "map", "dtypes")


@dataclass(frozen=True)
class Options:
    """The settings of a conversion that decide which values are read.

    replaytool applies `include`, `exclude`, `fields`, `resize`, `map`, `dtypes` and `edits` to
    whatever a format yields. A format may look at them to avoid reading data that would be
    discarded.

    Attributes:
        format: The name of the format, if the user gave one. `Format.find` should then skip its
            usual detection, and try to read the files that it is given.
        include: Globs for the ids of the episodes to keep. If there are none, all are kept.
        exclude: Globs for the ids of the episodes to drop.
        fields: The fields to keep, each with all the fields under it. If there are none, all are
            kept.
        resize: The height and width to which images are resized.
        policy: In a multi-agent replay, the id of the policy whose agents are kept.
        split_on: Which flags end an episode in a flat table of steps. It is one of `SPLIT_RULES`.
        max_episode_steps: The environment's time limit, for files that do not mark timeouts.
        cursor: The path of a PNG image of a mouse cursor, which the VPT format draws on frames.
        switches: The (name, value) pairs of `--option`. Read them with `switch`.
        map: The (target, source) pairs of `--map`.
        dtypes: The (field, dtype) pairs of `--dtype`.
        time_axis: The axis of the arrays that counts steps, if the user gave it.
        keeps_jpeg: Whether the source's JPEG files will be stored as they are, so that a format
            need not decode them. It is only a hint, and changes no value.
        matched: The globs that have matched an id so far. `wants` collects them, so that a glob
            that never matches can be reported. The texts that `relabel` has found are here too.
        recipe: The JSON text of the user's recipe, for the formats that read users' own files.
        observation_after_action: Whether each row's observation is the result of its action.
        edits: The steps to drop, the images to crop and the texts to replace, after reading.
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
    recipe: str | None = None
    observation_after_action: bool = False
    edits: Edits = Edits()  # noqa: RUF009, because it is frozen, and older pickles need a default

    def wants(self, episode_id: str) -> bool:
        """Return whether an episode passes `include` and `exclude`.

        Args:
            episode_id: The episode's id. Any glob that matches it is added to `matched`.
        """
        if not self.include and not self.exclude:
            return True
        matching = {glob for glob in self.include + self.exclude if matches(episode_id, glob)}
        self.matched.update(matching)
        return matching.isdisjoint(self.exclude) and bool(matching or not self.include)

    def choose(self, names: Collection[str]) -> list[str]:
        """Select the fields that the user asked for.

        Args:
            names: The names of all the fields that a replay has.

        Returns:
            The names that `fields` selects, or all of them if `fields` is empty.

        Raises:
            UnknownNameError: The user asked for a field that is not among `names`.
        """
        return select_fields(self.fields, names) if self.fields else list(names)

    def needs(self, name: str) -> bool:
        """Return whether a field will be kept. Unlike `choose`, this never raises an error.

        Args:
            name: The field's full name, such as "observation/camera".
        """
        return not self.fields or any(is_under(name, wanted) for wanted in self.fields)

    def before_renaming(self) -> "Options":
        """Return the options to give to a format, which sees its fields before `map` renames them.

        `fields` uses the new names. If it involves a renamed field, the format could not tell which
        of its own fields are meant, so `fields` is empty in the result.
        """
        pairs = itertools.product(self.fields, (target for target, _ in self.map))
        is_affected = any(is_under(name, new) or is_under(new, name) for name, new in pairs)
        return replace(self, fields=()) if is_affected else self

    def switch(self, name: str) -> str | None:
        """Look up the value of `--option NAME=VALUE`.

        Args:
            name: One of the keys of `Format.options`.

        Returns:
            The value, or None if the user did not give this option.
        """
        return dict(self.switches).get(name)

    def to_json(self) -> dict[str, Any]:
        """Return the options as a dict for JSON, without `keeps_jpeg` and `matched`."""
        saved = {item.name: getattr(self, item.name) for item in fields(self) if item.compare}
        saved |= {key: dict(saved[key]) or None for key in _PAIR_OPTIONS}
        # Earlier releases lack these keys. Omitting them when unset keeps task fingerprints equal.
        saved["recipe"] = json.loads(self.recipe) if self.recipe else None
        saved["observation_after_action"] = self.observation_after_action or None
        saved["edits"] = self.edits.to_json() or None
        for key in (*_PAIR_OPTIONS, "time_axis", "recipe", "observation_after_action", "edits"):
            if saved[key] is None:
                del saved[key]
        return saved

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> "Options":
        """Return the options that `to_json` saved.

        Args:
            saved: The result of `to_json`. Keys that a later release added are ignored.
        """
        known = {item.name: saved[item.name] for item in fields(cls) if item.name in saved}
        known |= {key: sorted(known.get(key, {}).items()) for key in _PAIR_OPTIONS}
        known["edits"] = Edits.from_json(known.get("edits", {}))
        if "recipe" in known:
            known["recipe"] = json.dumps(known["recipe"], sort_keys=True)
        return cls(**{key: _hashable(value) for key, value in known.items()})


def _hashable(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value


class Steps(NamedTuple):
    """The event that carries the next steps of an episode.

    The first `Steps` with a new id begins that episode. Yield a long episode in several blocks of
    about `BLOCK_BYTES` at most, so that it never has to fit in memory.

    Attributes:
        episode: The episode's id, which usually starts with `File.stem`.
        fields: An array for each field, such as "observation", "action", "reward" or
            "info/success". Each has one row for each step. Row t holds an observation, the action
            that was taken on seeing it, and the reward for that action.
    """

    episode: str
    fields: Mapping[str, Values]


class End(NamedTuple):
    """The event that ends an episode. An episode that never gets one is reported as bad.

    If neither `terminated` nor `truncated` is set, the episode is stored as unfinished.

    Attributes:
        episode: The episode's id.
        terminated: Whether the episode reached a terminal state, as in Gymnasium.
        truncated: Whether the episode was stopped from outside, for example by a time limit.
        final: The final observation, which is the one that followed the last action, or None if the
            replay lacks it. It has an array of one row for each observation field.
        metadata: Values that describe the whole episode, such as its seed.
    """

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
        source: Where the note was first seen, such as an episode's id. For a warning with a code,
            replaytool sets it to the name of the first task that gave it.
    """

    text: str
    amount: int | None = None
    warning: bool = False
    code: str | None = None
    singular: str | None = None
    detail: bool = False
    source: str = ""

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

        Args:
            code: A permanent name for this kind of note.
            amount: How many things to add to the total.
            singular: The rest of the sentence if the total is 1, such as "file was skipped".
            plural: The rest of the sentence for any other total, such as "files were skipped".
            warning: Whether the user may need to act on it.
            detail: Whether `convert` leaves it out of its printed summary.
        """
        return cls(plural, amount, warning, code, singular, detail)

    @classmethod
    def file_has(cls, problem: str, *, code: str) -> "Note":
        """Return a warning about one file, which adds up to "3 files have" and then `problem`."""
        return cls.counted(code, 1, f"file has {problem}", f"files have {problem}", warning=True)

    def sentence(self) -> str:
        """Return the note as it is shown to the user."""
        if self.amount is None:
            text = self.text
        elif self.singular is None:
            text = f"{self.text}: {self.amount:,}"
        else:
            text = f"{self.amount:,} {self.singular if self.amount == 1 else self.text}"
        if self.source:
            text += f". This was first seen in {short_repr(self.source, 120)}"
        return f"{text}."


class Bad(NamedTuple):
    """The event that reports unusable data, when the rest of the task can still be read.

    The conversion stops with the reason as its error, unless the user passed `--skip-bad`.

    Attributes:
        reason: The whole message: where the fault is, what it is, and what to do about it.
        episodes: The ids of the episodes to discard. They must not have had their `End`.
    """

    reason: str
    episodes: Sequence[str] = ()


Event: TypeAlias = Steps | End | Note | Bad


@dataclass
class Task:
    """A piece of work that one worker process can do by itself, such as reading one file.

    Only `name`, `files` and `read` are required. Set the others if they are known without reading
    the steps: they allow early filtering, a size estimate and a duration.

    Attributes:
        name: A name that identifies the task within its source, usually the name of its file.
        files: The files that it reads. There must be at least one, and errors name the first.
        read: A function of no arguments that yields the task's events. It is sent to a worker, so
            it must be picklable, as a `functools.partial` of a module-level function is.
        episodes: The ids of the episodes that `read` will yield.
        steps: The total number of steps in those episodes.
        fps: The number of steps in a second. A value that is not positive and finite becomes None.
        environment: The name of the environment, if it is the first part of the episodes' ids. With
            `field_names`, it lets `convert` refuse early to mix environments whose fields differ.
        field_names: The names of the fields that the episodes have. See `environment`.
        problem: An error message, if the task is already known to fail. `read` is then never
            called.
        nbytes: The number of bytes that it reads, if the sizes of `files` do not show that.
        jpeg_fields: The image fields to store as JPEG, even if the user asks for no codec.
        is_mapped: Whether `read` applies `Options.map` itself, so that replaytool must not.
        description: The metadata, and the labels of array elements, that hold for all its episodes.
        lossy_codecs: Like `jpeg_fields`, but with the name of any lossy codec for each field.
    """

    name: str
    files: Sequence[File]
    read: Callable[[], Iterator[Event]]
    episodes: Sequence[str] | None = None
    steps: int | None = None
    fps: float | None = None
    environment: str | None = None
    field_names: frozenset[str] = field(default_factory=frozenset)
    problem: str | None = None
    nbytes: int | None = None
    jpeg_fields: frozenset[str] = frozenset()
    is_mapped: bool = False
    description: Description = field(default_factory=Description)
    lossy_codecs: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.steps = None if self.steps is None else int(self.steps)
        self.fps = float(self.fps) if self.fps and 0 < self.fps < math.inf else None

    @classmethod
    def broken(cls, files: Sequence[File], error: Exception, episode: str | None = None) -> "Task":
        """Make a task that is known to fail, so that the failure is reported before any work.

        Args:
            files: The files that cannot be read. The message names the first.
            error: The exception that showed the problem.
            episode: The id of the episode that is lost, if there is exactly one.

        Returns:
            A task that has no steps, and whose `problem` is the message.

        Raises:
            ReplayError: The error is not the file's fault. See `explained`.
        """
        name = episode or files[0].name
        reason = str(explained(files[0], error))
        return cls(name, files, _no_events, [episode] if episode else None, 0, problem=reason)


def _no_events() -> Iterator[Event]:
    return iter(())


# A `File` among the results belongs to the dataset, but holds no steps.
Found: TypeAlias = Iterator[Task | Note | File]


@dataclass(frozen=True)
class Format:
    """A reader for one kind of replay.

    Pass it to `convert` as `format=`, or register it under the entry point group
    "replaytool.formats" so that the command line detects it. Only `name` and `find` are required.

    Attributes:
        name: The name that `--format` takes, and that the store's history records.
        find: A function of the source's files and the `Options`. It yields a `Task` for each piece
            of work, a `File` for each file that belongs to the dataset but holds no steps, and any
            `Note` for the summary. Files that it does not yield or put in a task go to the next
            format.
        revision: A number to increase whenever the same file would be read differently. Resuming
            and appending then read every file again.
        options: The name of each `--option` that the format takes, with its allowed values. An
            empty sequence allows any text.
        flags: Which of `FLAGS` the format reads from `Options`. The user is warned that the others
            have no effect.
        optional: Groups of fields, such as "info", whose members are left out if only some episodes
            have them. Otherwise such a difference is an error.
        keeps_whole: A function that returns whether a zip or tar file is itself one replay. Other
            archives are replaced by their members before `find` sees them.
        ignores: A function that picks out the files that are known not to be replays. No format
            sees those.
        fallback: A function that returns whether to try this format on files that no format
            recognises, so that the user gets its specific error message.
        is_derived: Whether its files are the output of a conversion. They are skipped if they are
            found beside other replays, and may reuse episode ids.
        glean: A second `find`, which is called only if no format has found a valid replay. It suits
            generic files, such as tables, that are also found beside other replays.
    """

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
        """Return an iterator over the results of `find`."""
        return iter(self.find(files, options))


def or_broken(found: Found, files: Sequence[File], episode: str | None = None) -> Found:
    """Wrap part of a `find` function, so that one bad file does not stop the search.

    Args:
        found: A generator of the tasks, notes and files of one replay.
        files: The files of that replay.
        episode: The replay's episode id, if it holds exactly one episode.

    Yields:
        The items of `found`, and then a `Task.broken` if it raised an exception.

    Raises:
        ReplayError: The exception is not the file's fault. See `explained`.
    """
    try:
        yield from found
    except Exception as error:
        yield Task.broken(files, error, episode)


def or_bad(events: Iterator[Event], file: File, where: str, episode: str) -> Iterator[Event]:
    """Wrap the events of one episode, so that a fault in it does not lose the rest of the task.

    Args:
        events: A generator of the episode's events.
        file: The file that is being read.
        where: Text that follows the file's path in the message, such as ", episode 3".
        episode: The episode's id.

    Yields:
        The items of `events`, and then a `Bad` if it raised an exception.

    Raises:
        ReplayError: The exception is not the file's fault. See `explained`.
    """
    try:
        yield from events
    except Exception as error:
        yield Bad(str(explained(file, error, where)), [episode])
