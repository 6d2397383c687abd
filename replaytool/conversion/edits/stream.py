"""What the edits share: running an editor for each episode of a stream, and dropping rows."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np

from replaytool.fields import Array, Coded
from replaytool.frames import EncodedFrames
from replaytool.layout.edits import Span
from replaytool.schema import Values
from replaytool.sources.base import Bad, End, Event, Steps, Task
from replaytool.sources.errors import MalformedError, bad
from replaytool.store.spool import describe_lengths
from replaytool.store.vocabulary import as_text
from replaytool.wording import short_repr

Block: TypeAlias = Mapping[str, Values]


class Edited(NamedTuple):
    """The event that says what an edit did to an episode. It comes before the episode's `End`.

    It is not a `Note`, because it must count only if the episode then enters the store. One with no
    counts says that a block of the episode was read, although its steps may be held back.

    Attributes:
        episode: The episode's id.
        counts: The amount to add to each note of `summary`, by the note's code.
        span: The steps that the `steps` function chose, if this event is about that.
    """

    episode: str
    counts: Mapping[str, int]
    span: Span | None = None


Stream: TypeAlias = Iterator[Event | Edited]


class Editor(Protocol):
    """Edits one episode. It raises `MalformedError` if the episode is bad."""

    def add(self, event: Steps, count: int) -> Stream:
        """Take the next `count` steps, and yield any events that are now settled."""

    def end(self, event: End) -> Stream:
        """Yield the episode's remaining events."""


def edit_episodes(
    stream: Stream,
    task: Task,
    new_editor: Callable[[str], Editor],
    when_none_is_open: Callable[[], object] = lambda: None,
) -> Stream:
    """Pass each episode's events through an editor of its own. Episodes may be interleaved.

    `new_editor` is given the text that names the episode in an error.
    """
    editors: dict[str, Editor] = {}
    rejected: set[str] = set()
    for event in stream:
        if not isinstance(event, Steps | End):
            for episode in event.episodes if isinstance(event, Bad) else ():
                editors.pop(episode, None)
            yield event
            continue
        episode = event.episode
        if episode in rejected:
            continue
        where = f"{task.files[0]}, episode {short_repr(episode)}"
        if not editors:
            when_none_is_open()
        if episode not in editors:
            editors[episode] = new_editor(where)
        try:
            if isinstance(event, End):
                yield from editors.pop(episode).end(event)
            else:
                yield Edited(episode, {})
                yield from editors[episode].add(event, _count_rows(event.fields))
        except MalformedError as error:
            editors.pop(episode, None)
            rejected.add(episode)
            yield Bad(str(bad(where, str(error), error.remedy)), [episode])


def _count_rows(block: Block) -> int:
    """Return a block's number of steps. Fields of unequal lengths could agree after an edit."""
    lengths = set(map(len, block.values()))
    if len(lengths) != 1:
        cause = f"the fields have different numbers of rows: {describe_lengths(block)}"
        raise MalformedError(cause if block else "the episode has no fields")
    return lengths.pop()


def take_rows(block: Block, rows: slice, copy: bool = False) -> dict[str, Values]:
    """Return some of a block's steps. With `copy`, they do not keep the whole block in memory.

    This is the only place where an edit drops rows. Encoded frames stay encoded, and each keeps
    any key frame that it needs.
    """
    taken = {name: values[rows] for name, values in block.items()}
    return {name: _copied(values) for name, values in taken.items()} if copy else taken


def _copied(values: Values) -> Values:
    if isinstance(values, Coded):
        return replace(values, codes=values.codes.copy())
    if isinstance(values, EncodedFrames):
        return values if values.pixels is None else replace(values, pixels=values.pixels.copy())
    return values.copy()


def is_text(values: Values) -> bool:
    """Return whether these values are strings, in any of the forms that a format may give."""
    return isinstance(values, Coded) or values.dtype.kind in "OUST"


def decoded(values: Values) -> Array:
    """Return values as a plain array, with frames as pixels, and text as objects of type `str`."""
    if isinstance(values, Coded):
        return values.words()
    if not is_text(values):
        return np.asarray(values)
    # Any other object stays as it is, so that the spool refuses it.
    convert = np.frompyfunc(lambda x: as_text(x) if isinstance(x, str | bytes) else x, 1, 1)
    return np.asarray(convert(np.asarray(values, object)))


def joined(name: str, parts: list[Array]) -> Array:
    """Return the blocks of one field as one array."""
    if len({(part.shape[1:], is_text(part)) for part in parts}) > 1:
        raise MalformedError(f"{short_repr(name)} changes its shape or type during the episode")
    return np.concatenate(parts)
