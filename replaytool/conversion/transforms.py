"""Reading one task, and applying the user's options to the episodes that it yields.

A format reads a task (a file, or a part of a dataset) as a stream of events: `Steps`, `End`, `Note`
and `Bad`. `events` passes that stream through these stages, in order:

- Check the types of the events, and convert their values to arrays.
- Rename and cast fields (`--map`, `--dtype`).
- Drop unwanted episodes (`--include`, `--exclude`), and turn read errors into `Bad` events.
- Replace texts (`relabel`), and select fields (`--fields`).
- Drop steps (`steps`, `--trim-idle`, `--every`), and crop and resize images. See `edits`.
- Convert each block of steps to the schema that all episodes share.

Conversions, `inspect` and `verify` all read through `events`, so they see the same values.
"""

from collections.abc import Generator, Iterator, Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import numpy as np

from replaytool import interrupts
from replaytool.conversion.edits.cutting import cut
from replaytool.conversion.edits.framing import framed
from replaytool.conversion.edits.held import HoldingFile
from replaytool.conversion.edits.stream import Edited, Stream
from replaytool.conversion.edits.text import relabelled
from replaytool.conversion.edits.thinning import thinned
from replaytool.conversion.rename import mapped
from replaytool.conversion.schema_merge import SchemaMerger, change_notes
from replaytool.errors import ArgumentError, UnknownNameError
from replaytool.fields import Array, Coded, is_observation, is_under
from replaytool.frames import EncodedFrames
from replaytool.schema import Schema, Values, kinds_of
from replaytool.sources.base import Bad, End, Event, Note, Options, Steps, Task
from replaytool.sources.errors import bad, explained
from replaytool.versions import to_array
from replaytool.wording import short_repr

_EMPTY_EPISODE = Note.counted(
    "empty-episodes",
    1,
    "episode was dropped because it has no steps. If you expected steps, check the recording",
    "episodes were dropped because they have no steps. If you expected steps, check the recording",
    warning=True,
)


def events(
    task: Task, options: Options, merger: SchemaMerger, scratch: Path | None = None
) -> Generator[Event | Edited, None, None]:
    """Yield the events of a task's wanted episodes, with the options applied.

    Every episode that yields steps either gets an `End` or is named by a `Bad`. An edit that must
    hold a long episode does so in the folder `scratch`, or in the system's temporary folder.
    """
    if task.problem:
        yield Bad(task.problem)
        return
    with closing(HoldingFile(scratch)) as file:
        stream = relabelled(_filter_episodes(task, options, merger), task, options)
        stream = _select_fields(stream, task, options)
        stream = cut(stream, task, options.edits, file)
        stream = thinned(stream, task, options.edits.every)
        stream = framed(stream, task, options)
        yield from _conform_schemas(stream, task, merger)


def _filter_episodes(task: Task, options: Options, merger: SchemaMerger) -> Iterator[Event]:
    """Yield the events of the wanted episodes, and a `Bad` for each failure or incomplete one."""
    open_episodes: dict[str, None] = {}  # used as an ordered set
    rejected: set[str] = set()
    ended: set[str] = set()
    # An episode may lack an optional field, but not one that the user asked for.
    required = [name for name in options.fields if name.partition("/")[0] in merger.optional]

    def reject(episode: str, cause: str, remedy: str) -> Bad:
        rejected.add(episode)
        where = f"{task.files[0]}, episode {short_repr(episode)}"
        return Bad(str(bad(where, cause, remedy)), [episode])

    try:
        for event in mapped(_typed_events(task), task, options):
            if isinstance(event, Note):
                yield event
                continue
            if isinstance(event, Bad):
                for episode in event.episodes:
                    if episode in ended and episode not in open_episodes:
                        raise TypeError(f"a Bad for {short_repr(episode)} must come before its End")
                rejected.update(event.episodes)
                for episode in event.episodes:
                    open_episodes.pop(episode, None)
                if not event.episodes or any(map(options.wants, event.episodes)):
                    yield event
                continue
            episode = event.episode
            if episode in rejected or not (episode in open_episodes or options.wants(episode)):
                continue
            if isinstance(event, End):
                ended.add(episode)
                yield event if episode in open_episodes else _EMPTY_EPISODE
                open_episodes.pop(episode, None)
                continue
            missing = [
                name
                for name in required
                if not any(is_under(field, name) for field in event.fields)
            ]
            if missing:
                open_episodes.pop(episode, None)
                cause = f"the episode lacks {short_repr(missing[0])}, which --fields asks for"
                yield reject(episode, cause, "Remove that name from --fields")
            else:
                open_episodes[episode] = None
                yield event
    except Exception as error:
        yield Bad(str(explained(task.files[0], error)), list(open_episodes))
        return
    for episode in open_episodes:
        cause = "the format yielded steps for this episode, but no End"
        yield reject(episode, cause, "Make the format's reader yield an End for every episode")
    unseen = (name for name in task.episodes or () if name not in ended and name not in rejected)
    yield Note.counted(
        "missing-episodes",
        sum(map(options.wants, unseen)),
        "episode is listed by its dataset but was not found. Check that the dataset is complete",
        "episodes are listed by their dataset but were not found. Check that it is complete",
        warning=True,
    )


def _typed_events(task: Task) -> Iterator[Event]:
    """Yield the format's events with plain types and arrays, leaving out blocks with no rows.

    A `TypeError` from here is reported as a fault of the format's code, and not of the file.
    """
    stream = iter(task.read())
    while True:
        interrupts.check()
        # Extreme values in a file may overflow or divide by zero, and NumPy should not warn.
        with np.errstate(all="ignore"):
            event = next(stream, stream)  # a marker that no format can yield, unlike None
        if event is stream:
            return
        if isinstance(event, Steps | End) and not isinstance(event.episode, str):
            raise TypeError(f"an episode's id must be a string, not {short_repr(event.episode)}")
        if isinstance(event, Steps):
            fields = _arrays(event.fields)
            if not fields or any(map(len, fields.values())):
                yield Steps(event.episode, fields)
        elif isinstance(event, End):
            terminated = _flag(event.terminated)
            truncated = _flag(event.truncated)
            final = _arrays(event.final or {}) or None
            yield End(event.episode, terminated, truncated, final, event.metadata)
        elif isinstance(event, Bad):
            episodes = [event.episodes] if isinstance(event.episodes, str) else event.episodes
            yield Bad(str(event.reason), episodes)
        elif isinstance(event, Note):
            yield event
        else:
            raise TypeError(
                f"a task must yield Steps, End, Note or Bad, not {type(event).__name__}"
            )


def _flag(value: Any) -> bool:
    """Return an `End`'s `terminated` or `truncated` as a bool."""
    if isinstance(value, str | list | tuple) or getattr(value, "size", 1) != 1:
        raise TypeError("an End's terminated and truncated must each be a single bool")
    return bool(value)


def _arrays(block: Mapping[str, Values]) -> dict[str, Values]:
    """Return a block with its values as arrays. A single value becomes one row."""
    return {
        name: values if isinstance(values, Coded | EncodedFrames) else _as_rows(values)
        for name, values in block.items()
    }


def _as_rows(values: Any) -> Array:
    return np.atleast_1d(values if isinstance(values, np.ndarray) else to_array(values))


def _select_fields(stream: Stream, task: Task, options: Options) -> Stream:
    """Yield the events with only the wanted fields."""
    for event in stream:
        if isinstance(event, Steps):
            try:
                fields = {name: event.fields[name] for name in options.choose(event.fields)}
            except UnknownNameError as error:
                raise UnknownNameError(f"{task.files[0]}: {error}") from None
            yield Steps(event.episode, fields)
        elif isinstance(event, End) and event.final:
            final = {name: values for name, values in event.final.items() if options.needs(name)}
            yield event._replace(final=final or None)
        else:
            yield event


def _conform_schemas(stream: Stream, task: Task, merger: SchemaMerger) -> Stream:
    """Yield the events converted to their merged schema, with notes on what that changed.

    Raises `SchemaChanged` if the blocks of one episode differ in a way that can be merged.
    """
    schemas: dict[str, Schema] = {}  # the schema of each open episode's first block
    notes: dict[str, set[Note]] = {}

    def conformed(episode: str, block: Mapping[str, Values], rest: Schema) -> Mapping[str, Values]:
        """Convert one block. For a final observation, `rest` has the episode's other fields."""
        # Values that no store can hold pass through unchanged, and the spool reports them.
        with suppress(ArgumentError):
            original = rest | kinds_of(block)
            kinds = original
            target = merger.target(original)
            if target and target != original:
                block = merger.conformed(block, target)
                kinds = rest | kinds_of(block)
                notes.setdefault(episode, set()).update(change_notes(original, kinds))
                merger.check_appendable(
                    f"{task.files[0]}: episode {short_repr(episode)}", kinds, target
                )
            first = schemas.setdefault(episode, kinds)
            if first != kinds:
                merger.reconcile([first, kinds])
        return block

    for event in stream:
        if isinstance(event, Steps):
            event = Steps(event.episode, conformed(event.episode, event.fields, {}))
        elif isinstance(event, End):
            schema = schemas.get(event.episode)
            if event.final and schema:
                rest = {name: kind for name, kind in schema.items() if not is_observation(name)}
                event = event._replace(final=conformed(event.episode, event.final, rest))
            schemas.pop(event.episode, None)
            yield from sorted(notes.pop(event.episode, ()))
        yield event
