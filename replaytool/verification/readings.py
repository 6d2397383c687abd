"""Working out from a store's history how to read a source again, so that it gives the same steps.

A store never keeps the code of a `steps` function. It keeps the function's results, and here they
stand in for the function.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from replaytool.conversion.edits.held import SourceEpisode
from replaytool.errors import ReplayError
from replaytool.layout.edits import NO_STEPS
from replaytool.layout.history import Contribution
from replaytool.sources.base import Options
from replaytool.urls import Location
from replaytool.wording import short_repr


class Reading(NamedTuple):
    """The options that a source was read with, and the recipes that were inferred for it."""

    options: Options
    recipes: Mapping[str, Any]


@dataclass
class _RecordedSteps:
    """A `steps` function that repeats recorded results, and keeps any other episode whole."""

    slices: dict[str, slice]

    def __call__(self, episode: SourceEpisode) -> slice:
        return self.slices.get(episode.id, slice(None))


def readings_of(entries: Sequence[Contribution]) -> list[Reading]:
    """Return each different way in which these conversions read one source."""
    by_options: dict[Options, list[Contribution]] = {}
    for entry in entries:
        by_options.setdefault(Options.from_json(entry.options), []).append(entry)
    readings = []
    for options, alike in by_options.items():
        for function in _recorded_functions(alike) if options.edits.steps else [None]:
            edits = replace(options.edits, function=function)
            # A source keeps its recipes for as long as it is read with the same options.
            readings.append(Reading(replace(options, edits=edits), alike[-1].recipes))
    return readings


def _recorded_functions(entries: Sequence[Contribution]) -> list[_RecordedSteps]:
    """Return the fewest functions that between them give every slice that was kept.

    There is more than one only if appends kept different steps of the same episode.
    """
    nothing = slice(*NO_STEPS)
    kept: dict[str, list[slice]] = {}
    for entry in entries:
        for episode, span in entry.spans.items():
            if span is None:
                raise _shared_id(entry.path, episode)
            slices = kept.setdefault(episode, [])
            if slice(*span) not in (nothing, *slices):
                slices.append(slice(*span))
    return [
        _RecordedSteps(
            {name: each[number] if number < len(each) else nothing for name, each in kept.items()}
        )
        for number in range(max(map(len, kept.values()), default=0) or 1)
    ]


def _shared_id(source: Location, episode: str) -> ReplayError:
    return ReplayError(
        f"{source}: several episodes have the id {short_repr(episode)}, and the steps function "
        "cut them differently, so the store's record does not say which steps to compare",
        remedy="Verify the store without --against, or convert again with each of this source's "
        "files or stores as a source of its own",
    )


def without_recorded_steps(episodes: Iterable[str], options: Options) -> set[str]:
    """Return those episodes that the `steps` function, if there was one, may have dropped.

    An append that adds nothing leaves no record, and neither does an episode that came later.
    """
    function = options.edits.function
    return set(episodes) - function.slices.keys() if isinstance(function, _RecordedSteps) else set()
