"""`inspect`: what a source holds, and how it would be read. It writes nothing."""

import itertools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from replaytool import interrupts
from replaytool.arguments import as_path, integer
from replaytool.conversion.plan import Plan, check_options, make_plan
from replaytool.conversion.report import Message, Notes
from replaytool.conversion.request import map_pairs, pairs
from replaytool.conversion.schema_merge import SchemaMerger
from replaytool.conversion.transforms import events
from replaytool.errors import ReplayError, reporting_path_errors
from replaytool.schema import Schema, kinds_of
from replaytool.sources.base import Bad, End, Note, Options, Steps
from replaytool.sources.files import closing_archives
from replaytool.sources.plain.outline import Outline, outlines
from replaytool.sources.registry import all_formats
from replaytool.sources.scan import scan

_FILES, _TASKS, _BYTES = 5, 20, 64 << 20


@dataclass
class EpisodePreview:
    """An episode as it would be stored. `ending` is None if it was not read to its end."""

    id: str
    steps: int = 0
    ending: str | None = None
    has_final_observation: bool = False


Glimpse = EpisodePreview  # the name that the pickles of release 0.2.0 use


@dataclass
class Inspection:
    """`episodes` are all there are if `is_whole`, and else the first.

    Where there is a `problem`, `command` may be a conversion to start from.
    """

    format: str | None = None
    files: list[Outline] = field(default_factory=list)
    fields: Schema = field(default_factory=dict)
    episodes: list[EpisodePreview] = field(default_factory=list)
    is_whole: bool = False
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    problem: str | None = None
    command: str | None = None
    messages: tuple[Message, ...] = ()


@interrupts.catch_interrupts()
@reporting_path_errors()
@closing_archives()
def inspect(
    source: str | os.PathLike[str],
    *,
    format: str | None = None,
    options: Mapping[str, object] | None = None,
    map: Mapping[str, str | int | Sequence[str]] | None = None,
    time_axis: int | None = None,
) -> Inspection:
    """Read the start of a source as `convert` would, with these of its arguments."""
    path = Path(os.path.abspath(as_path(source)))
    axis = None if time_axis is None else integer("time_axis", time_axis, 0, 1)
    reading = Options(
        format, switches=pairs("options", options), map=map_pairs(map), time_axis=axis
    )
    result, files = Inspection(), scan(path, None, all_formats()[0].values()).files
    try:
        plan = make_plan([path], reading, None)
        tasks = [planned.task for planned in plan.tasks]
        own = (file for task in tasks if task.is_mapped for file in task.files)
        result.format, files = plan.sources[0].format.name, list(own)
        check_options(plan, reading)
        _read(plan, reading, result)
    except ReplayError as error:
        result.problem = str(error).partition("\n")[0]
    result.files = outlines(files, reading, _FILES)
    if result.problem and (meant := next((each for each in result.files if each.flags), None)):
        result.command = meant.command(Path(source))
    return result


def _read(plan: Plan, options: Options, result: Inspection) -> None:
    notes, found, size = Notes(plan.notes), dict[str, EpisodePreview](), 0
    tasks = [planned.task for planned in plan.tasks]
    result.is_whole = len(tasks) <= _TASKS
    streams = (events(task, options, SchemaMerger()) for task in tasks[:_TASKS])
    for event in itertools.chain.from_iterable(streams):
        if isinstance(event, Steps):
            if size > _BYTES:
                result.is_whole = False
                break
            kinds = kinds_of(event.fields)
            count = len(next(iter(event.fields.values())))
            result.fields = result.fields or kinds
            found.setdefault(event.episode, EpisodePreview(str(event.episode))).steps += count
            size += count * sum(kind.nbytes for kind in kinds.values())
        elif isinstance(event, End):
            ending = (
                "terminated"
                if event.terminated
                else "truncated"
                if event.truncated
                else "unfinished"
            )
            found[event.episode].ending = ending
            found[event.episode].has_final_observation = event.final is not None
        elif isinstance(event, Note):
            notes.add(event)
        elif isinstance(event, Bad):
            result.problem = result.problem or event.reason
            found = {name: each for name, each in found.items() if name not in event.episodes}
    result.episodes = list(found.values())
    result.notes, result.warnings = notes.lines(False), notes.lines(True)
    result.messages = notes.messages()
