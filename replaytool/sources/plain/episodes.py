"""Cutting a stream of steps into episodes."""

import itertools
from collections.abc import Iterator

import numpy as np

from replaytool.sources.base import End, Event, Note, Options, Steps
from replaytool.sources.decoders import transitions
from replaytool.sources.decoders.rows import Rows, observation_at, steps
from replaytool.sources.decoders.transitions import TERMINAL, Boundaries, choose_boundaries
from replaytool.sources.decoders.views import held
from replaytool.sources.naming import distinct
from replaytool.sources.plain.reading import Reading


def borders_of(reading: Reading, options: Options, goal_flags: bool = False) -> Boundaries:
    """Where the episodes end, by `--split-on`. Terminals that end nothing become a field."""
    truncated, done = reading.flags.get("truncated"), reading.marked("done")
    terminated = reading.flags.get("terminated", done if truncated is None else done & ~truncated)
    boundaries, notes, keep_terminals = choose_boundaries(
        terminated, truncated, options, goal_flags
    )
    if options.split_on in ("auto", "both"):
        first = np.r_[reading.marked("first")[1:], False]
        ended = reading.marked("last") | (done & ~terminated)
        if ((first | ended) & ~boundaries.last)[:-1].any():
            notes.append(Note("They were also split where other keys mark a start or an end"))
        boundaries = Boundaries(
            boundaries.last | first | ended, boundaries.terminated, boundaries.truncated | ended
        )
    if keep_terminals:
        names, renamed = distinct(
            {name: name for name in reading.columns} | {"terminals": TERMINAL}
        )
        reading.columns[names["terminals"]] = terminated
        notes += renamed
    if boundaries.last[:-1].any() or keep_terminals:
        reading.notes += notes
    return boundaries


def is_one_episode(reading: Reading, boundaries: Boundaries) -> bool:
    """Breaks that no flag marks only show on reading."""
    if boundaries.last[:-1].any() or (reading.spare is not None and reading.spare[:-1].any()):
        return False
    seen = {name: reading.columns[name] for name in reading.successors}
    ends = (
        (e for e in _by_successors(reading, seen, boundaries) if isinstance(e, End)) if seen else ()
    )
    return len(list(itertools.islice(ends, 2))) < 2


def episodes(reading: Reading, boundaries: Boundaries, ids: Iterator[str]) -> Iterator[Event]:
    stream = (
        _by_successors(reading, reading.columns, boundaries)
        if reading.successors
        else _by_rows(reading, boundaries)
    )
    episode, count = None, 0
    for event in stream:
        if isinstance(event, Steps):
            episode = episode or next(ids)
            event = Steps(episode, event.fields)
        elif isinstance(event, End):
            event, episode = event._replace(episode=episode or next(ids)), None
            count += 1
        yield event
    if count > 8 and 2 * (count - boundaries.last.sum()) > reading.length:
        text = "Files whose steps do not follow each other, as when shuffled, so each is an episode"
        yield Note(text, 1, warning=True)


def _by_successors(
    reading: Reading, columns: dict[str, Rows], boundaries: Boundaries
) -> Iterator[Event]:
    stream = transitions.from_columns(columns, reading.successors, boundaries)
    done = 0
    for event in transitions.episodes("", stream, reading.metadata):
        if isinstance(event, Steps):
            done += len(next(iter(event.fields.values())))
        elif isinstance(event, End) and reading.unknown is not None and reading.unknown[done - 1]:
            event = event._replace(final=None)
        yield event


def _by_rows(reading: Reading, boundaries: Boundaries) -> Iterator[Event]:
    spare = np.zeros(reading.length, bool) if reading.spare is None else reading.spare
    stops = np.flatnonzero(np.r_[(boundaries.last | spare)[:-1], True]) + 1
    columns, shift = {name: held(rows) for name, rows in reading.columns.items()}, 0
    for start, stop in itertools.pairwise([0, *stops.tolist()]):
        yield from steps("", columns, start, stop, dict.fromkeys(reading.observed, shift))
        final = observation_at(columns, stop + shift) if spare[stop - 1] else None
        shift += int(spare[stop - 1])
        yield End(
            "",
            boundaries.terminated[stop - 1],
            boundaries.truncated[stop - 1],
            final,
            reading.metadata,
        )
