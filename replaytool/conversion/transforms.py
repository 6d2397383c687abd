"""Reading one task, and applying the user's options to the episodes that it yields.

A format reads a task (a file, or a part of a dataset) as a stream of events: `Steps`, `End`, `Note`
and `Bad`. `events` passes that stream through these stages, in order:

- Check the types of the events, and convert their values to arrays.
- Rename and cast fields (`--map`, `--dtype`).
- Drop unwanted episodes (`--include`, `--exclude`), and turn read errors into `Bad` events.
- Select fields and resize images (`--fields`, `--resize`).
- Convert each block of steps to the schema that all episodes share.

Conversions, `inspect` and `verify` all read through `events`, so they see the same values.
"""

import math
from collections.abc import Generator, Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from replaytool import interrupts
from replaytool.conversion.rename import mapped
from replaytool.conversion.schema_merge import SchemaMerger, change_notes
from replaytool.errors import ArgumentError, UnknownNameError
from replaytool.fields import Array, Coded, is_observation, is_under
from replaytool.images import image_axes, resize
from replaytool.jpeg import Jpegs
from replaytool.schema import Schema, Values, kinds_of
from replaytool.sources.base import Bad, End, Event, Note, Options, Steps, Task
from replaytool.sources.decoders.rows import rows_per_block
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


def events(task: Task, options: Options, merger: SchemaMerger) -> Generator[Event, None, None]:
    """Return the events of a task's wanted episodes, with the options applied.

    Every episode that begins either gets an `End` or is named by a `Bad`.
    """
    if task.problem:
        return (event for event in [Bad(task.problem)])
    stream = _filter_episodes(task, options, merger)
    stream = _select_and_resize(stream, task, options)
    return _conform_schemas(stream, task, merger)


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
        name: values if isinstance(values, Coded | Jpegs) else _as_rows(values)
        for name, values in block.items()
    }


def _as_rows(values: Any) -> Array:
    return np.atleast_1d(values if isinstance(values, np.ndarray) else to_array(values))


def _select_and_resize(stream: Iterator[Event], task: Task, options: Options) -> Iterator[Event]:
    """Yield the events with only the wanted fields, and with their images resized."""
    for event in stream:
        if isinstance(event, Steps):
            try:
                fields = {name: event.fields[name] for name in options.choose(event.fields)}
            except UnknownNameError as error:
                raise UnknownNameError(f"{task.files[0]}: {error}") from None
            if options.resize is None:
                yield Steps(event.episode, fields)
                continue
            if not _image_fields(fields):
                raise ArgumentError(
                    f"{task.files[0]}: there is no image field to resize among the fields being "
                    "converted. Remove --resize."
                )
            yield from (Steps(event.episode, part) for part in _resized(fields, options.resize))
        elif isinstance(event, End) and event.final:
            final = {name: values for name, values in event.final.items() if options.needs(name)}
            if final and options.resize:
                final = next(_resized(final, options.resize, whole=True))
            yield event._replace(final=final or None)
        else:
            yield event


def _image_fields(block: Mapping[str, Values]) -> dict[str, tuple[int, int]]:
    """Return the height and width axes of each field that holds images."""
    images = {}
    for name, values in block.items():
        if isinstance(values, Coded):
            continue
        if axes := image_axes(values.shape[1:], values.dtype):
            images[name] = axes
    return images


def _resized(
    block: Mapping[str, Values], size: tuple[int, int], whole: bool = False
) -> Iterator[dict[str, Values]]:
    """Yield the block with its images resized.

    Unless `whole` is true, it comes in pieces of limited size, because enlarging images could
    otherwise take a lot of memory.
    """
    images = {name: (np.asarray(block[name]), axes) for name, axes in _image_fields(block).items()}
    count = max(map(len, block.values()))
    pixel_bytes = sum(
        frames[:1].nbytes // math.prod(frames.shape[axis + 1] for axis in axes)
        for frames, axes in images.values()
    )
    step = max(count, 1) if whole else rows_per_block(pixel_bytes * math.prod(size))
    for start in range(0, max(count, 1), step):
        rows = slice(start, start + step)
        resized = {
            name: resize(frames[rows], axes, size) for name, (frames, axes) in images.items()
        }
        yield {name: values[rows] for name, values in block.items()} | resized


def _conform_schemas(
    stream: Iterator[Event], task: Task, merger: SchemaMerger
) -> Generator[Event, None, None]:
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
