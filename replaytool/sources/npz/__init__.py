"""Plain `.npz` files: one episode each, or many end to end with flags between them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from replaytool.fields import is_observation
from replaytool.sources.base import End, Event, Format, Found, Note, Options, Steps, Task, or_broken
from replaytool.sources.blame import bad
from replaytool.sources.decoders import transitions
from replaytool.sources.decoders.npy import is_npz, npz_keys, open_npz
from replaytool.sources.decoders.rows import lengths_text, observation_at, steps
from replaytool.sources.decoders.transitions import TERMINAL, Borders, choose_borders
from replaytool.sources.files import File
from replaytool.sources.naming import distinct
from replaytool.sources.npz.keys import Understood, is_step_data, understand

Reader = Callable[[File, Options], Iterator[Event]]


def npz_format(name: str, fits: Callable[[File, set[str]], bool], read: Reader) -> Format:
    """A format for the npz files whose keys fit, or for all if the user names it."""

    def find(files: Sequence[File], options: Options) -> Found:
        for file in files:
            if is_npz(file) and (options.format or fits(file, npz_keys(file))):
                yield from or_broken(task(file, options), [file])

    def task(file: File, options: Options) -> Found:
        if not npz_keys(file):
            with open_npz(file):  # to learn why
                pass
        yield Task(file.name, [file], partial(read, file, options))

    return Format(name, find)


def read(file: File, options: Options) -> Iterator[Event]:
    with open_npz(file) as arrays:
        found = understand(file, arrays)
        yield found.note()
        if "reward" in found.columns and found.columns["reward"].shape[1:]:
            text = "Files with several rewards a step, whose first axis was taken to be time"
            yield Note(text, 1, warning=True)
        yield from split(file, found, options)


def split(file: File, found: Understood, options: Options) -> Iterator[Event]:
    """The episodes of a file. If there is only one, the file's name is its id."""
    length, columns = found.length, found.columns
    nothing = np.zeros(length, bool)
    truncated = found.flags.get("truncated")
    done = found.flags.get("done", nothing)
    terminated = found.flags.get("terminated", done if truncated is None else done & ~truncated)
    borders, notes, keep_terminals = choose_borders(
        terminated, truncated, options, goal_flags=False
    )
    if options.split_on in ("auto", "both"):
        first = np.r_[found.flags.get("first", nothing)[1:], False]
        ended = found.flags.get("last", nothing) | (done & ~terminated)
        if ((first | ended) & ~borders.last)[:-1].any():
            notes.append(Note("They were also split where other keys mark a start or an end"))
        borders = Borders(
            borders.last | first | ended, borders.terminated, borders.truncated | ended
        )
    if keep_terminals:
        names, renamed = distinct({name: name for name in columns} | {"terminals": TERMINAL})
        columns[names["terminals"]] = terminated
        notes += renamed
    stops = [*(np.flatnonzero(borders.last[:-1]) + 1).tolist(), length]
    if len(stops) > 1 or keep_terminals:
        yield from notes
    observed = {name: rows for name, rows in columns.items() if is_observation(name)}
    extra = {rows.shape[0] - length for rows in observed.values()} or {0}
    if len(extra) > 1 or not extra <= {0, 1, len(stops)}:
        cause = f"{length} steps need {length} or {length + 1} observations"
        raise bad(file, f"{cause}, but {lengths_text(observed)}", "Save it again")
    if not found.successors:
        yield from _by_rows(file, found, borders, stops, extra.pop())
        return
    if found.successors.keys() != observed.keys():
        raise bad(file, "its next observations have other keys than its observations", "Save both")

    def read_all() -> Iterator[Event]:
        stream = transitions.from_columns(columns, found.successors, borders)
        return transitions.episodes(file.stem, stream, found.metadata)

    # Breaks that no flag marks only show on reading, and the ids depend on them.
    alone = len(stops) == 1 and sum(isinstance(event, End) for event in read_all()) == 1
    for event in read_all():
        if alone and isinstance(event, Steps | End):
            event = event._replace(episode=file.stem)
        yield event


def _by_rows(
    file: File, found: Understood, borders: Borders, stops: list[int], extra: int
) -> Iterator[Event]:
    """`extra` observations are final ones: one for each episode, or one for the last."""
    each = extra == len(stops)
    for number, (start, stop) in enumerate(zip([0, *stops], stops, strict=False)):
        episode = file.stem if len(stops) == 1 else f"{file.stem}/episode_{number}"
        shift = number if each else 0
        shifts = {name: shift for name in found.columns if is_observation(name)}
        yield from steps(episode, found.columns, start, stop, shifts)
        has_final = each or (extra and stop == found.length)
        final = observation_at(found.columns, stop + shift) if has_final else None
        ending = borders.terminated[stop - 1], borders.truncated[stop - 1]
        yield End(episode, *ending, final, found.metadata)


# A file whose keys cannot be read is taken too, so that its damage is reported.
FORMAT = replace(
    npz_format("npz", lambda file, keys: not keys or any(map(is_step_data, keys)), read),
    flags=("split_on", "max_episode_steps"),
    fallback=lambda files: any(file.suffix == ".npz" for file in files),
)
