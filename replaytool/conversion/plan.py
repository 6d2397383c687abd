"""Listing a conversion's work before any of it is done."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeAlias

from replaytool import system
from replaytool.conversion.rename import renamed
from replaytool.errors import ArgumentError, ReplayError, did_you_mean
from replaytool.layout.descriptions import Description, common_description
from replaytool.reader.index import EpisodeIndex
from replaytool.sources.base import FLAGS, Format, Note, Options, Task
from replaytool.sources.detection import Detected, detect
from replaytool.sources.formats import store
from replaytool.sources.registry import all_formats

SourceInput: TypeAlias = Path | EpisodeIndex

RECALLED = ("map", "dtypes", "time_axis")  # the options that an append takes from the store
_GROUP_BYTES = 256 << 10
_GROUP_TASKS = 128


class Source(NamedTuple):
    path: Path
    format: Format
    is_subset: bool = False


class PlannedTask(NamedTuple):
    """A task, the number of its source, and a hash that changes if its result could."""

    task: Task
    source: int
    fingerprint: str

    @property
    def input_bytes(self) -> int:
        return self.task.nbytes or sum(file.size for file in self.task.files)


@dataclass
class Plan:
    sources: list[Source]
    tasks: list[PlannedTask]
    notes: list[Note]

    @property
    def optional(self) -> tuple[str, ...]:
        """The groups of fields that every source's format lets episodes lack."""
        groups = [set(source.format.optional) for source in self.sources]
        return tuple(sorted(set.intersection(*groups)))

    @property
    def jpeg_fields(self) -> frozenset[str]:
        """Those that every source has as JPEG by its user's choice, so that they stay so."""
        each = [planned.task.jpeg_fields for planned in self.tasks if not planned.task.problem]
        return frozenset.intersection(*each) if each else frozenset()

    def description(
        self, options: Options, earlier: Description | None
    ) -> tuple[Description, list[str]]:
        """What holds for all its tasks and any earlier episodes, and what does not."""
        stated = {
            id(p.task.description): p.task.description for p in self.tasks if not p.task.problem
        }
        every = [
            Description(each.metadata, {renamed(k, options.map): v for k, v in each.names.items()})
            for each in stated.values()
        ]
        return common_description(every if earlier is None else [earlier, *every])

    @property
    def any_jpeg_fields(self) -> set[str]:
        return {name for planned in self.tasks for name in planned.task.jpeg_fields}


def path_of(source: SourceInput) -> Path:
    return source if isinstance(source, Path) else source.snapshot.path


def make_plan(
    sources: Sequence[SourceInput],
    options: Options,
    output: Path | None,
    given: Format | None = None,
) -> Plan:
    formats, notes = all_formats(given)
    if options.format is not None and options.format not in formats:
        told = "".join(f" {note.text}." for note in notes)
        raise ArgumentError(
            f"There is no format {options.format!r}. {did_you_mean(str(options.format), formats)} "
            f"The formats are: {', '.join(formats)}.{told}"
        )
    plan = Plan([], [], notes)
    for number, source in enumerate(sources):
        path, reading = path_of(source), options.before_renaming()
        if isinstance(source, EpisodeIndex):
            detected = Detected(store.FORMAT, list(store.subset_tasks(source, reading)))
        else:
            detected = detect(path, reading, formats, output)
        plan.sources.append(Source(path, detected.format, source is not path))
        plan.notes += detected.notes
        for task in detected.tasks:
            task.jpeg_fields = frozenset(renamed(name, options.map) for name in task.jpeg_fields)
            episodes = task.episodes and list(filter(options.wants, task.episodes))
            if episodes is None or episodes:
                fingerprint = _fingerprint(task, episodes, detected.format, options)
                plan.tasks.append(PlannedTask(task, number, fingerprint))
    return plan


def _fingerprint(
    task: Task, episodes: Sequence[str] | None, format: Format, options: Options
) -> str:
    """Only what this format reads counts, so that new options leave old fingerprints true."""
    chosen = episodes or (options.include, options.exclude)
    shaping = bool(options.format), options.fields, options.resize
    read = [(flag, getattr(options, flag)) for flag in format.flags if flag != "time_axis"]
    read += [(key, value) for key, value in options.to_json().items() if key in RECALLED]
    read += [pair for pair in options.switches if pair[0] in format.options]
    files = [(str(file), file.stamp) for file in task.files]
    return joint_hash(
        [repr((format.name, format.revision, task.name, chosen, shaping, read, files))]
    )


def joint_hash(texts: Iterable[str]) -> str:
    return hashlib.blake2b(ascii(list(texts)).encode(), digest_size=12).hexdigest()


def check_options(plan: Plan, options: Options) -> None:
    """Refuse an option that no format of the plan has, and warn of a flag that none reads."""
    formats = {source.format.name: source.format for source in plan.sources}
    known = {name: values for each in formats.values() for name, values in each.options.items()}
    whose = " and ".join(formats)
    for name, value in options.switches:
        if name not in known:
            remedy = f"Its options are: {', '.join(known)}" if known else "It has none"
            raise ArgumentError(f"The format {whose} has no option {name!r}", remedy=remedy)
        if known[name] and value not in known[name]:
            remedy = f"Choose one of: {', '.join(known[name])}"
            raise ArgumentError(f"The option {name} is {value!r}", remedy=remedy)
    read = {flag for each in formats.values() for flag in each.flags}
    for flag in FLAGS:
        if flag not in read and getattr(options, flag) != getattr(Options, flag):
            text = f"--{flag.replace('_', '-')} has no effect on {whose} replays"
            plan.notes.append(Note(text, warning=True))


def check_environments(plan: Plan) -> None:
    """Refuse environments that cannot share a store, and say how to convert each."""
    votes: dict[tuple[int, str], Counter[frozenset[str]]] = defaultdict(Counter)
    for task, source, _ in plan.tasks:
        if task.environment is not None:
            votes[source, task.environment][task.field_names] += 1
    if len({counts.most_common(1)[0][0] for counts in votes.values()}) < 2:
        return
    commands = [
        "replaytool convert "
        + system.command_line(
            [str(plan.sources[source].path), f"{name}.zarr", "--include", f"{name}/*"]
        )
        for source, name in votes
    ]
    raise ReplayError(
        f"{plan.sources[0].path}: its environments have different fields, so they cannot share "
        "a store. Convert each by itself:\n  " + "\n  ".join(commands)
    )


def grouped(tasks: Sequence[PlannedTask]) -> Iterator[list[PlannedTask]]:
    """Runs of tasks that are worth sending to a worker. They do not depend on the workers."""
    group: list[PlannedTask] = []
    size = 0
    for planned in tasks:
        group.append(planned)
        size += planned.input_bytes
        if size >= _GROUP_BYTES or len(group) >= _GROUP_TASKS:
            yield group
            group, size = [], 0
    if group:
        yield group
