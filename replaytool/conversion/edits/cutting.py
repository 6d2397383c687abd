"""Keeping one run of each episode's steps, as the `steps` function and `--trim-idle` choose it.

Both need to see the whole episode first, so its blocks wait in a `HoldingFile` until it ends.
"""

from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any

import numpy as np

from replaytool.arguments import span
from replaytool.conversion.edits.held import HeldSteps, HoldingFile, SourceEpisode
from replaytool.conversion.edits.idle import moving_steps
from replaytool.conversion.edits.stream import Edited, Stream, edit_episodes
from replaytool.errors import ArgumentError, ArgumentTypeError, DiskError
from replaytool.fields import Array, is_observation, is_under
from replaytool.layout.edits import NO_STEPS, Edits
from replaytool.sources.base import End, Steps, Task
from replaytool.sources.errors import MalformedError
from replaytool.wording import short_repr

_MAX_STATE_ELEMENTS = 1024  # a longer observation is more likely a flattened image than a state


def cut(stream: Stream, task: Task, edits: Edits, file: HoldingFile) -> Stream:
    """Return the events without the steps that `steps` and `--trim-idle` drop."""
    if not edits.function and not edits.trim_idle:
        return stream
    return edit_episodes(stream, task, lambda where: _Cutter(where, edits, file), file.clear)


class _Cutter:
    """Holds one episode, and yields the steps to keep when it ends."""

    def __init__(self, where: str, edits: Edits, file: HoldingFile) -> None:
        self._where = where
        self._edits = edits
        self._held = HeldSteps(file)

    def add(self, event: Steps, count: int) -> Stream:
        self._held.add(event.fields, count)
        return iter(())

    def end(self, event: End) -> Stream:
        episode = event.episode
        length = self._held.length
        kept = range(length)
        if self._edits.function:
            kept = self._chosen_steps(self._edits.function, event)
            if not kept:
                yield Edited(episode, {"dropped-episodes": 1, "cut-steps": length}, NO_STEPS)
                return
            is_cut_short = kept.stop < length
            counts = {"cut-steps": length - len(kept), "cut-short-episodes": int(is_cut_short)}
            yield Edited(episode, counts, (kept.start, kept.stop if is_cut_short else None))
            if is_cut_short:
                event = event._replace(terminated=False, truncated=False)
        if self._edits.trim_idle:
            kept, counts = self._without_idle_steps(kept)
            yield Edited(episode, counts)
        for block in self._held.blocks(kept.start, kept.stop):
            yield Steps(episode, block)
        if kept.stop < length:
            [row] = self._held.blocks(kept.stop, kept.stop + 1)
            final = {name: values for name, values in row.items() if is_observation(name)}
            event = event._replace(final=final or None)
        yield event

    def _chosen_steps(self, function: Callable[[Any], object], end: End) -> range:
        """Call the user's function, and return the steps that it keeps."""
        try:
            with closing(SourceEpisode(self._held, end)) as episode:
                chosen = function(episode)
        except (DiskError, MalformedError):
            raise
        except Exception as error:
            # A worker could not send back an exception whose class is in the user's script.
            raise ArgumentError(
                f"{self._where}: the steps function raised {type(error).__name__} ({error})",
                remedy="Correct the function. It sees the fields that are being converted, under "
                "their new names",
            ) from error
        if chosen is None:
            return range(0)
        if not isinstance(chosen, slice):
            raise ArgumentTypeError(
                f"{self._where}: the steps function returned {short_repr(chosen)}",
                remedy="Return a slice of the steps to keep, slice(None) for all of them, or None "
                "to drop the episode",
            )
        try:
            kept = span("step", chosen, self._held.length)
        except ArgumentError:
            kept = None
        if kept is None or kept.step != 1:
            raise ArgumentError(
                f"{self._where}: the steps function returned {short_repr(chosen)}",
                remedy="Give the slice only a start and a stop, as integers. To keep one step in "
                "several, pass every",
            )
        return kept

    def _without_idle_steps(self, steps: range) -> tuple[range, dict[str, int]]:
        """Return those of these steps that `--trim-idle` keeps, and the counts for its notes."""
        held = self._held

        def columns(names: list[str]) -> Iterator[Array]:
            return (held.column(name)[steps.start : steps.stop] for name in names)

        names = [name for name, shape in held.shapes.items() if 0 not in shape]
        actions = [name for name in names if is_under(name, "action")]
        if not actions:
            raise ArgumentError(
                f"{self._where}: --trim-idle looks at the actions, but there is no field 'action' "
                "among the fields being converted",
                remedy="Add it to --fields, name it with --map, or remove --trim-idle",
            )
        states = list(filter(is_observation, held.vectors(_MAX_STATE_ELEMENTS)))
        moving = moving_steps(columns(actions), columns(states))
        if moving is None:
            return steps, {"still-episodes": 1}
        needed = [moving[0], moving[-1]]
        for rewards in columns([name for name in names if is_under(name, "reward")]):
            rewarded = np.flatnonzero((rewards != 0).reshape(len(steps), -1).any(axis=1))
            needed += [*rewarded[:1].tolist(), *rewarded[-1:].tolist()]
        kept = steps[min(needed) : max(needed) + 1]
        removed = len(steps) - len(kept)
        return kept, {
            "trimmed-steps": removed,
            "mostly-idle-episodes": int(removed > len(kept)),
            "trimmed-without-state": int(removed > 0 and not states),
        }
