"""Reading a task: held to the contract of a source, filtered, resized and made to agree."""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from replaytool import interrupts
from replaytool.conversion.rename import mapped
from replaytool.conversion.schema_merge import SchemaMerger, changes
from replaytool.errors import ArgumentError, UnknownNameError
from replaytool.fields import Array, Coded, is_observation, is_under
from replaytool.images import image_axes, resize
from replaytool.jpeg import Jpegs
from replaytool.schema import Schema, Values, kinds_of
from replaytool.sources.base import Bad, End, Event, Note, Options, Steps, Task
from replaytool.sources.decoders.rows import rows_per_block
from replaytool.sources.errors import bad, explained
from replaytool.versions import to_array

_NO_STEP = Note("Episodes dropped, as they have no step", 1, warning=True)


def events(task: Task, options: Options, merger: SchemaMerger) -> Iterator[Event]:
    """The events of the wanted episodes. Each that begins has an `End`, or is named by a `Bad`."""
    if task.problem:
        return iter([Bad(task.problem)])
    return _agreeing(_shaped(_wanted(task, options, merger), task, options), task, merger)


def _wanted(task: Task, options: Options, merger: SchemaMerger) -> Iterator[Event]:
    begun: dict[str, None] = {}
    void: set[str] = set()
    ended: set[str] = set()
    needed = [name for name in options.fields if name.partition("/")[0] in merger.optional]

    def spoilt(episode: str, cause: str, remedy: str) -> Bad:
        void.add(episode)
        return Bad(str(bad(f"{task.files[0]}, episode {episode!r}", cause, remedy)), [episode])

    try:
        for event in mapped(_checked(task), task, options):
            if isinstance(event, Note):
                yield event
            elif isinstance(event, Bad):
                if late := [e for e in event.episodes if e in ended and e not in begun]:
                    raise TypeError(f"a Bad for {late[0]!r} must come before its End")
                void.update(event.episodes)
                for episode in event.episodes:
                    begun.pop(episode, None)
                if not event.episodes or any(map(options.wants, event.episodes)):
                    yield event
            elif (episode := event.episode) in void or not (
                episode in begun or options.wants(episode)
            ):
                continue
            elif isinstance(event, End):
                ended.add(episode)
                yield event if episode in begun else _NO_STEP
                begun.pop(episode, None)
            elif lacking := [n for n in needed if not any(is_under(f, n) for f in event.fields)]:
                begun.pop(episode, None)
                yield spoilt(episode, f"lacks {lacking[0]!r}", "Choose other --fields")
            else:
                begun[episode] = None
                yield event
    except Exception as error:
        yield Bad(str(explained(task.files[0], error)), list(begun))
        return
    for episode in begun:
        yield spoilt(episode, "has steps and no end", "Its format must yield an End for it")
    unseen = (e for e in task.episodes or () if e not in ended and e not in void)
    yield Note("Episodes that were listed and not found", sum(map(options.wants, unseen)), True)


def _checked(task: Task) -> Iterator[Event]:
    """The task's own events in plain types, and without blocks of no rows."""
    stream = iter(task.read())
    while True:
        interrupts.check()
        # Odd numbers in a replay overflow and divide by zero, which is no cause for warnings.
        with np.errstate(all="ignore"):
            event = next(stream, stream)
        if event is stream:
            return
        if isinstance(event, Steps | End) and not isinstance(event.episode, str):
            raise TypeError(f"an episode's id must be a string, not {event.episode!r}")
        if isinstance(event, Steps):
            fields = _arrays(event.fields)
            if not fields or any(map(len, fields.values())):
                yield Steps(event.episode, fields)
        elif isinstance(event, End):
            ending = _flag(event.terminated), _flag(event.truncated)
            yield End(event.episode, *ending, _arrays(event.final or {}) or None, event.metadata)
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
    if isinstance(value, str | list | tuple) or getattr(value, "size", 1) != 1:
        raise TypeError("an End takes one flag for the whole episode")
    return bool(value)


def _arrays(block: Mapping[str, Values]) -> dict[str, Values]:
    """A single value counts as one row."""
    return {k: v if isinstance(v, Coded | Jpegs) else _as_rows(v) for k, v in block.items()}


def _as_rows(values: Any) -> Array:
    return np.atleast_1d(values if isinstance(values, np.ndarray) else to_array(values))


def _shaped(stream: Iterator[Event], task: Task, options: Options) -> Iterator[Event]:
    for event in stream:
        if isinstance(event, Steps):
            try:
                fields = {name: event.fields[name] for name in options.choose(event.fields)}
            except UnknownNameError as error:
                raise UnknownNameError(f"{task.files[0]}: {error}") from None
            if options.resize is None:
                yield Steps(event.episode, fields)
                continue
            if not _images(fields):
                raise ArgumentError(
                    f"{task.files[0]}: has no image field to resize. Drop --resize."
                )
            yield from (Steps(event.episode, part) for part in _resized(fields, options.resize))
        elif isinstance(event, End) and event.final:
            final = {name: values for name, values in event.final.items() if options.needs(name)}
            if final and options.resize:
                final = next(_resized(final, options.resize, whole=True))
            yield event._replace(final=final or None)
        else:
            yield event


def _images(block: Mapping[str, Values]) -> dict[str, tuple[int, int]]:
    return {
        name: axes
        for name, values in block.items()
        if not isinstance(values, Coded) and (axes := image_axes(values.shape[1:], values.dtype))
    }


def _resized(
    block: Mapping[str, Values], size: tuple[int, int], whole: bool = False
) -> Iterator[dict[str, Values]]:
    """The block with its images resized, in pieces that are bounded even if the images grow."""
    images = {name: (np.asarray(block[name]), axes) for name, axes in _images(block).items()}
    count = max(map(len, block.values()))
    pixel_bytes = sum(
        frames[:1].nbytes // math.prod(frames.shape[axis + 1] for axis in axes)
        for frames, axes in images.values()
    )
    step = max(count, 1) if whole else rows_per_block(pixel_bytes * math.prod(size))
    for rows in (slice(start, start + step) for start in range(0, max(count, 1), step)):
        resized = {
            name: resize(frames[rows], axes, size) for name, (frames, axes) in images.items()
        }
        yield {name: values[rows] for name, values in block.items()} | resized


def _agreeing(stream: Iterator[Event], task: Task, merger: SchemaMerger) -> Iterator[Event]:
    schemas: dict[str, Schema] = {}  # of each open episode's first block
    notes: dict[str, set[Note]] = {}

    def conformed(episode: str, block: Mapping[str, Values], rest: Schema) -> Mapping[str, Values]:
        """`rest` has the episode's fields that a final observation lacks."""
        with suppress(ArgumentError):  # values that no store can hold, which the spool reports
            kinds = given = rest | kinds_of(block)
            if (target := merger.target(given)) and target != given:
                block = merger.conformed(block, target)
                kinds = rest | kinds_of(block)
                notes.setdefault(episode, set()).update(changes(given, kinds))
                merger.check_held(f"{task.files[0]}: episode {episode!r}", kinds, target)
            if (first := schemas.setdefault(episode, kinds)) != kinds:
                merger.reconcile([first, kinds])
        return block

    for event in stream:
        if isinstance(event, Steps):
            event = Steps(event.episode, conformed(event.episode, event.fields, {}))
        elif isinstance(event, End):
            if event.final and (schema := schemas.get(event.episode)):
                rest = {name: kind for name, kind in schema.items() if not is_observation(name)}
                event = event._replace(final=conformed(event.episode, event.final, rest))
            schemas.pop(event.episode, None)
            yield from sorted(notes.pop(event.episode, ()))
        yield event
