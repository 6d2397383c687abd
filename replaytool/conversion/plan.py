"""Planning a conversion: detecting each source's format, and listing the work to do.

The work is a list of tasks. A task reads one file, or one part of a dataset. Each task gets a
fingerprint, a hash of its files' identities and of the options that affect its result. Stores and
checkpoints record fingerprints, which is how an append or a resumed run recognises finished work.
`convert`, `inspect` and `verify` all start with `make_plan`.
"""

import hashlib
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from replaytool import system
from replaytool.conversion.rename import renamed
from replaytool.errors import ArgumentError, ReplayError, did_you_mean
from replaytool.layout.descriptions import Description, common_description
from replaytool.layout.edits import Edits
from replaytool.reader.index import EpisodeIndex
from replaytool.remote import streams
from replaytool.sources.base import FLAGS, Format, Note, Options, Task
from replaytool.sources.detection import Detected, detect
from replaytool.sources.formats import store
from replaytool.sources.infer.sampling import Recipes, follow, infer_recipes
from replaytool.sources.recipe.options import check_is_complete
from replaytool.sources.registry import all_formats
from replaytool.urls import Location, Url
from replaytool.wording import short_repr

# A path, a URL, or the episode index of an open store, which may be a subset of that store.
SourceInput: TypeAlias = Location | EpisodeIndex

# The options that an append takes from the store's history, so that the user need not repeat them.
INHERITED_OPTIONS = ("map", "dtypes", "time_axis", "recipe", "observation_after_action")
_GROUP_BYTES = 256 << 10
_REMOTE_GROUP_BYTES = 4 << 20  # a group's small files are fetched at the same time
_GROUP_TASKS = 128
_MAX_SUGGESTED_COMMANDS = 20


class Source(NamedTuple):
    """A source and its format. `is_subset` is true if it was given as an open store."""

    path: Location
    format: Format
    is_subset: bool = False


class PlannedTask(NamedTuple):
    """A task, its source's position in the plan, and a hash that changes if its result could."""

    task: Task
    source: int
    fingerprint: str

    @property
    def input_bytes(self) -> int:
        """The number of bytes that the task reads."""
        return self.task.nbytes or sum(file.size for file in self.task.files)


@dataclass
class Plan:
    """The work of a conversion.

    Attributes:
        sources: Its sources.
        tasks: Their tasks, in order.
        notes: The notes from finding them.
        recipes: The recipes that were inferred for each source of the user's own files.
    """

    sources: list[Source]
    tasks: list[PlannedTask]
    notes: list[Note]
    recipes: dict[Location, Recipes] = field(default_factory=dict)

    def choose_recipes(self, options: Options, recorded: Mapping[Location, Recipes]) -> None:
        """Make each source's tasks follow its `recorded` recipes, or else newly inferred ones.

        Sources that are files in one folder count as one source, as a shell's `*.npz` gives them.
        """
        paths_by_group: dict[tuple[Location, bool], list[Location]] = defaultdict(list)
        tasks_by_path = defaultdict(list)
        for planned in self.tasks:
            tasks_by_path[self.sources[planned.source].path].append(planned.task)
        for path, tasks in tasks_by_path.items():
            is_single = tasks[0].files[0].path == path and not tasks[0].files[0].member
            paths_by_group[path.parent if is_single else path, is_single].append(path)
        for paths in paths_by_group.values():
            shared = next((recorded[path] for path in paths if recorded.get(path)), None)
            if shared is None:
                new_tasks = [
                    task for path in paths if path not in recorded for task in tasks_by_path[path]
                ]
                with reading_sources(paths):
                    shared, notes = infer_recipes(new_tasks, options)
                self.notes += notes
            for path in paths:
                if recipes := recorded.get(path, shared):
                    self.recipes[path] = recipes
                    follow(tasks_by_path[path], recipes)

    @property
    def optional(self) -> tuple[str, ...]:
        """The groups of fields, such as `info`, that every source's format lets episodes lack."""
        groups = [set(source.format.optional) for source in self.sources]
        return tuple(sorted(set.intersection(*groups)))

    @property
    def lossy_codecs(self) -> dict[str, str]:
        """The lossy codec of each field that has the same one in every source, and so keeps it."""
        tasks = [planned.task for planned in self.tasks if not planned.task.problem]
        pairs = self.any_lossy_codecs.items()
        return {
            name: codec
            for name, codec in pairs
            if all(t.lossy_codecs.get(name) == codec for t in tasks)
        }

    def description(
        self, options: Options, earlier: Description | None
    ) -> tuple[Description, list[str]]:
        """Return the metadata that all episodes share, and the names of the items that differ.

        `earlier` describes the episodes that the store already has, if this is an append.
        """
        # Many tasks usually share one object, which needs to be compared only once.
        distinct = {
            id(planned.task.description): planned.task.description
            for planned in self.tasks
            if not planned.task.problem
        }
        descriptions = [] if earlier is None else [earlier]
        for description in distinct.values():
            names = {
                renamed(name, options.map): labels for name, labels in description.names.items()
            }
            descriptions.append(Description(description.metadata, names))
        return common_description(descriptions)

    @property
    def any_lossy_codecs(self) -> dict[str, str]:
        """A lossy codec for each field that has one in at least one source."""
        return dict(pair for planned in self.tasks for pair in planned.task.lossy_codecs.items())


def recipes_text(plan: Plan) -> list[str]:
    """Return texts that change if the inferred recipes do, as they may when a file is added."""
    return [
        f"{path} {layout} {recipe.as_text()}"
        for path, recipes in plan.recipes.items()
        for layout, recipe in recipes.items()
    ]


def path_of(source: SourceInput) -> Location:
    """Return the path of a source, whether it was given as a path or as an open store."""
    return source.snapshot.path if isinstance(source, EpisodeIndex) else source


def reading_sources(sources: Iterable[Location]) -> AbstractContextManager[None]:
    """Return a context that no failed request for these sources gets past, whoever catches it."""
    return streams.reading(source for source in sources if isinstance(source, Url))


def make_plan(
    sources: Sequence[SourceInput],
    options: Options,
    output: Location | None,
    given: Format | None = None,
) -> Plan:
    """Detect each source's format, and list the tasks that may hold wanted episodes.

    `output` is ignored if it is inside a source. `given` is a `Format` that the user passed in.
    """
    formats, notes = all_formats(given)
    if options.format is not None and options.format not in formats:
        # The format may belong to a plug-in that failed to load, which the notes would say.
        plugin_failures = "".join(f" {note.sentence()}" for note in notes)
        suggestion = did_you_mean(str(options.format), formats)
        advice = f"{suggestion} The formats are: {', '.join(formats)}.".lstrip()
        raise ArgumentError(
            f"There is no format {short_repr(options.format)}. {advice}{plugin_failures}"
        )
    check_is_complete(options)
    plan = Plan([], [], notes)
    for number, source in enumerate(sources):
        path = path_of(source)
        format_options = options.before_renaming()
        if isinstance(source, EpisodeIndex):
            detected = Detected(store.FORMAT, list(store.subset_tasks(source, format_options)))
        else:
            with reading_sources([path]):
                detected = _detect(path, format_options, formats, output)
        plan.sources.append(Source(path, detected.format, source is not path))
        plan.notes += detected.notes
        for task in detected.tasks:
            codecs = {**dict.fromkeys(task.jpeg_fields, "jpeg"), **task.lossy_codecs}
            task.lossy_codecs = {renamed(name, options.map): codecs[name] for name in codecs}
            _expect_edits(task, options.edits)
            episodes = None  # unknown until the task is read
            if task.episodes is not None:
                episodes = list(filter(options.wants, task.episodes))
            if episodes is None or episodes:
                fingerprint = _fingerprint(task, episodes, detected.format, options)
                plan.tasks.append(PlannedTask(task, number, fingerprint))
    return plan


def _expect_edits(task: Task, edits: Edits) -> None:
    """Change a task's frame rate and its expected number of steps to those after the edits."""
    if task.fps:
        task.fps /= edits.every
    if task.steps:
        # A function may drop nearly everything, and then a small disk must not be refused.
        task.steps = None if edits.steps else -(-task.steps // edits.every)


def _detect(
    path: Location, options: Options, formats: Mapping[str, Format], output: Location | None
) -> Detected:
    """Detect a source's format. With a recipe, the formats that follow one are tried first.

    Otherwise a library's format could claim files whose arrays happen to have its names.
    """
    if options.recipe and not options.format:
        general = {
            name: format
            for name, format in formats.items()
            if "recipe" in format.flags or format.is_derived
        }
        with suppress(ReplayError):
            return detect(path, options, general, output)
    return detect(path, options, formats, output)


def _fingerprint(
    task: Task, episodes: Sequence[str] | None, format: Format, options: Options
) -> str:
    """Return a hash of everything that decides a task's result.

    Stores record these hashes, so what is hashed must never change. Only the options that this
    format reads are included, which keeps old fingerprints valid when a new option is added.
    """
    chosen = episodes or (options.include, options.exclude)
    shaping = bool(options.format), options.fields, options.resize
    read = [
        (flag, getattr(options, flag)) for flag in format.flags if flag not in INHERITED_OPTIONS
    ]
    read += [(key, value) for key, value in options.to_json().items() if key in INHERITED_OPTIONS]
    read += [pair for pair in options.switches if pair[0] in format.options]
    if options.edits:
        read.append(("edits", options.edits.to_json()))
    if options.edits.steps:
        # Nothing shows whether a function would answer as before, so its work is never reused.
        read.append(("function", os.urandom(16)))
    files = [(str(file), file.stamp) for file in task.files]
    return joint_hash(
        [repr((format.name, format.revision, task.name, chosen, shaping, read, files))]
    )


def joint_hash(texts: Iterable[str]) -> str:
    """Return one short hexadecimal hash of a sequence of strings."""
    return hashlib.blake2b(ascii(list(texts)).encode(), digest_size=12).hexdigest()


def check_options(plan: Plan, options: Options) -> None:
    """Refuse an `--option` that no format in the plan has, and warn of flags that none reads."""
    formats = {source.format.name: source.format for source in plan.sources}
    known = {name: values for format in formats.values() for name, values in format.options.items()}
    format_names = " and ".join(formats)
    for name, value in options.switches:
        if name not in known:
            if known:
                remedy = f"Their options are: {', '.join(known)}"
            else:
                remedy = "They have no options at all, so remove --option"
            raise ArgumentError(
                f"{format_names} replays have no option {short_repr(name)}", remedy=remedy
            )
        if known[name] and value not in known[name]:
            remedy = f"Choose one of: {', '.join(known[name])}"
            raise ArgumentError(f"--option {name} cannot be {short_repr(value)}", remedy=remedy)
    used_flags = {flag for format in formats.values() for flag in format.flags}
    for flag in FLAGS:
        if flag not in used_flags and getattr(options, flag) != getattr(Options, flag):
            text = (
                f"--{flag.replace('_', '-')} has no effect on {format_names} replays, so it was "
                "ignored. You can leave it out"
            )
            plan.notes.append(Note(text, warning=True, code="ignored-flag"))


def check_environments(plan: Plan) -> None:
    """Refuse a plan whose environments have different fields, with a command to convert each."""
    votes: dict[tuple[int, str], Counter[frozenset[str]]] = defaultdict(Counter)
    for task, source, _ in plan.tasks:
        if task.environment is not None:
            votes[source, task.environment][task.field_names] += 1
    # Each environment's most common fields count, so that one odd file does not stop the run.
    if len({counts.most_common(1)[0][0] for counts in votes.values()}) < 2:
        return
    commands = [
        "replaytool convert "
        + system.command_line(
            [str(plan.sources[source].path), f"{name}.zarr", "--include", f"{name}/*"]
        )
        for source, name in votes
    ]
    if len(commands) > _MAX_SUGGESTED_COMMANDS:
        others = len(commands) - _MAX_SUGGESTED_COMMANDS
        commands[_MAX_SUGGESTED_COMMANDS:] = [f"and likewise for {others:,} more"]
    raise ReplayError(
        f"{plan.sources[0].path}: its environments have different fields, so they cannot share "
        "a store. Convert each one separately:\n  " + "\n  ".join(commands)
    )


def group_tasks(tasks: Sequence[PlannedTask]) -> Iterator[list[PlannedTask]]:
    """Yield consecutive tasks in groups that are large enough to be worth sending to a worker.

    The groups do not depend on the number of workers, so a resumed run can reuse finished jobs.
    """
    group: list[PlannedTask] = []
    size = 0
    for planned in tasks:
        group.append(planned)
        size += planned.input_bytes
        enough = _REMOTE_GROUP_BYTES if planned.task.files[0].remote else _GROUP_BYTES
        if size >= enough or len(group) >= _GROUP_TASKS:
            yield group
            group = []
            size = 0
    if group:
        yield group
