"""Reading a task with the user's options applied, and with every failure explained."""

from collections.abc import Iterator, Mapping

import numpy as np

from replaytool.errors import ArgumentError, UnknownNameError
from replaytool.fields import Coded
from replaytool.images import image_axes, resize
from replaytool.schema import Values
from replaytool.sources.base import Bad, End, Event, Options, Steps, Task, bad, explained


def events(task: Task, options: Options) -> Iterator[Event]:
    """The task's events for the wanted episodes. A replay that fails ends them with a `Bad`."""
    wanted: dict[str, bool] = {}  # the episodes that are open
    for event in _guarded(task, wanted):
        if isinstance(event, Steps):
            if event.episode not in wanted:
                wanted[event.episode] = options.wants(event.episode)
                if wanted[event.episode] and options.fields:
                    _check_fields(task, event.fields, options)
            if wanted[event.episode]:
                yield Steps(event.episode, _shaped(event.fields, options, task))
        elif isinstance(event, End):
            if wanted.pop(event.episode, False):
                yield event._replace(final=_shaped(event.final or {}, options) or None)
        else:
            if isinstance(event, Bad):
                for episode in event.episodes:
                    wanted.pop(episode, None)
            yield event


def _guarded(task: Task, open_episodes: Mapping[str, bool]) -> Iterator[Event]:
    if task.problem:
        yield Bad(task.problem)
        return
    try:
        stream = task.read()
        while True:
            # Odd numbers in a replay overflow and divide by zero, which is no cause for warnings.
            with np.errstate(all="ignore"):
                event = next(stream, None)
            if event is None:
                return
            yield event
    except Exception as error:
        yield Bad(str(explained(task.files[0], error)), list(open_episodes))


def _check_fields(task: Task, fields: Mapping[str, Values], options: Options) -> None:
    try:
        options.choose(fields)
    except UnknownNameError as error:
        raise UnknownNameError(f"{task.files[0]}: {error}") from None


def _shaped(
    fields: Mapping[str, Values], options: Options, task: Task | None = None
) -> Mapping[str, Values]:
    if options.fields:
        fields = {name: values for name, values in fields.items() if options.needs(name)}
    if options.resize is None:
        return fields
    resized = {
        name: resize(values, axes, options.resize)
        for name, values in fields.items()
        if not isinstance(values, Coded) and (axes := image_axes(values.shape[1:], values.dtype))
    }
    if task and not resized:
        raise ArgumentError(f"{task.files[0]}: has no image field to resize. Drop --resize.")
    return {**fields, **resized}


def unstorable(task: Task, episode: str, error: ArgumentError) -> Bad:
    """The store's refusal of an episode, put in terms of the replay."""
    cause, _, remedy = str(error).rstrip(".").rpartition(". ")  # the writer's remedy does not apply
    where = f"{task.files[0]}, episode {episode!r}"
    reason = bad(where, cause or remedy, "Fix the file, or choose other --fields")
    return Bad(str(reason), [episode])
