"""Cutting a `Reading` into episodes, which is the last stage of `reader`.

`find_boundaries` combines the reading's flags with `--split-on` and `--max-episode-steps` to find
the episode boundaries. `episodes` then reads the data, and yields it as `Steps` and `End` events.
If the file has next observations, an episode also ends wherever a step's next observation differs
from the following step's observation.
"""

import itertools
from collections.abc import Iterator

import numpy as np

from replaytool.sources.base import End, Event, Note, Options, Steps
from replaytool.sources.decoders import transitions
from replaytool.sources.decoders.rows import Rows, length_of, observation_at, steps
from replaytool.sources.decoders.transitions import TERMINAL, Boundaries, choose_boundaries
from replaytool.sources.decoders.views import held
from replaytool.sources.naming import distinct
from replaytool.sources.plain.reading import Reading


def find_boundaries(reading: Reading, options: Options) -> Boundaries:
    """Return where each episode ends, and whether it was terminated or truncated.

    If `--split-on` leaves terminal flags that end no episode, they are added to the reading as the
    field `info/terminal`.
    """
    truncated = reading.flags.get("truncated")
    done = reading.marked("done")
    terminated = reading.flags.get("terminated", done if truncated is None else done & ~truncated)
    uses_all_keys = options.split_on in ("auto", "both")
    precedes_start = np.r_[reading.marked("first")[1:], False]
    other_ends = reading.marked("last") | (done & ~terminated)
    boundaries, notes, keep_terminals = choose_boundaries(
        terminated,
        truncated,
        options,
        goal_flags=False,
        other_ends=precedes_start | other_ends if uses_all_keys else None,
    )
    if uses_all_keys:
        if ((precedes_start | other_ends) & ~boundaries.last)[:-1].any():
            text = "Episodes were also split where other keys, such as ids, mark a start or an end"
            notes.append(Note(text, code="split-on-other-keys"))
        boundaries = Boundaries(
            boundaries.last | precedes_start | other_ends,
            boundaries.terminated,
            boundaries.truncated | other_ends,
        )
    if keep_terminals:
        wanted = {name: name for name in reading.columns} | {"terminals": TERMINAL}
        fields, renaming_notes = distinct(wanted)
        reading.columns[fields["terminals"]] = terminated
        notes += renaming_notes
    if boundaries.last[:-1].any() or keep_terminals:
        reading.notes += notes
    return boundaries


def is_one_episode(reading: Reading, boundaries: Boundaries) -> bool:
    """Return whether the reading is a single episode.

    This may read all the observations, because only they show a boundary that no flag marks.
    """
    if boundaries.last[:-1].any():
        return False
    if reading.has_final_row is not None and reading.has_final_row[:-1].any():
        return False
    observations = {name: reading.columns[name] for name in reading.next_observations}
    if not observations:
        return True
    events = _split_with_next_observations(reading, observations, boundaries)
    ends = (event for event in events if isinstance(event, End))
    return len(list(itertools.islice(ends, 2))) < 2


def episodes(reading: Reading, boundaries: Boundaries, ids: Iterator[str]) -> Iterator[Event]:
    """Yield the events of all the reading's episodes, and take each episode's id from `ids`."""
    if reading.next_observations:
        events = _split_with_next_observations(reading, reading.columns, boundaries)
    else:
        events = _split_at_boundaries(reading, boundaries)
    episode = None
    num_episodes = 0
    for event in events:
        if isinstance(event, Steps):
            episode = episode or next(ids)
            event = Steps(episode, event.fields)
        elif isinstance(event, End):
            event = event._replace(episode=episode or next(ids))
            episode = None
            num_episodes += 1
        yield event
    if num_episodes > 8 and 2 * (num_episodes - boundaries.last.sum()) > reading.length:
        rest = (
            "from files in which most steps do not continue the step before, as in a shuffled "
            "buffer, so most are one step long. They can be used as transitions. For longer "
            "sequences, convert data that is in time order. If the steps are in order, but "
            "something else changes the state between them, such as an opponent, pass "
            "--option breaks=ignore"
        )
        yield Note.counted(
            "shuffled-steps",
            num_episodes,
            f"episode comes {rest}",
            f"episodes come {rest}",
            warning=True,
        )


def _split_with_next_observations(
    reading: Reading, columns: dict[str, Rows], boundaries: Boundaries
) -> Iterator[Event]:
    """Yield episodes whose final observation is the next observation of their last step."""
    blocks = transitions.from_columns(columns, reading.next_observations, boundaries)
    next_is_unknown = reading.next_is_unknown
    num_steps = 0
    for event in transitions.episodes("", blocks, reading.metadata):
        if isinstance(event, Steps):
            num_steps += len(next(iter(event.fields.values())))
        elif (
            isinstance(event, End)
            and next_is_unknown is not None
            and next_is_unknown[num_steps - 1]
        ):
            event = event._replace(final=None)
        yield event


def _split_at_boundaries(reading: Reading, boundaries: Boundaries) -> Iterator[Event]:
    """Yield episodes whose final observation, if they have one, is in a row of its own."""
    has_final_row = reading.has_final_row
    if has_final_row is None:
        has_final_row = np.zeros(reading.length, bool)
    stops = np.flatnonzero(np.r_[(boundaries.last | has_final_row)[:-1], True]) + 1
    columns = {name: held(rows) for name, rows in reading.columns.items()}
    shift = 0  # each final-observation row puts the later observations one row further on
    finals = reading.final_observations
    num_finals = min(map(length_of, finals.values()), default=0)
    for number, (start, stop) in enumerate(itertools.pairwise([0, *stops.tolist()])):
        yield from steps("", columns, start, stop, dict.fromkeys(reading.observed, shift))
        final = None
        if has_final_row[stop - 1]:
            final = observation_at(columns, stop + shift)
            shift += 1
        is_unknown = reading.next_is_unknown is not None and reading.next_is_unknown[stop - 1]
        if number < num_finals and not is_unknown:
            final = observation_at(finals, number)
        yield End(
            "",
            boundaries.terminated[stop - 1],
            boundaries.truncated[stop - 1],
            final,
            reading.metadata,
        )
