"""`inspect`, which previews what a source holds and how `convert` would read it.

It plans a conversion, reads the first episodes, and writes nothing. `replaytool inspect` prints the
resulting `Inspection`.
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from replaytool import interrupts
from replaytool.arguments import integer, with_storage_options
from replaytool.conversion.plan import (
    Plan,
    check_environments,
    check_options,
    make_plan,
    reading_sources,
)
from replaytool.conversion.report import Message, Notes
from replaytool.conversion.request import (
    RecipeArgument,
    map_pairs,
    pairs,
    recipe_text,
    source_location,
    split_rule,
)
from replaytool.conversion.run import check_by_dry_run
from replaytool.conversion.schema_merge import SchemaChanged, SchemaMerger
from replaytool.conversion.transforms import events
from replaytool.errors import RemoteError, ReplayError, reporting_path_errors
from replaytool.schema import Schema, kinds_of
from replaytool.sources.base import Bad, End, Note, Options, Steps
from replaytool.sources.files import closing_archives
from replaytool.sources.infer.preview import Outline, outlines
from replaytool.sources.infer.sampling import Recipes, joint_recipe
from replaytool.sources.registry import all_formats
from replaytool.sources.scan import scan
from replaytool.urls import Location, StorageOptions, Url

_MAX_OUTLINED_FILES = 5
_MAX_TASKS = 20
_MAX_BYTES = 64 << 20


@dataclass
class EpisodePreview:
    """An episode as it would be stored.

    Attributes:
        id: The episode's id.
        steps: The number of steps that were read.
        ending: "terminated", "truncated" or "unfinished", or None if the preview stopped before the
            episode's end.
        has_final_observation: Whether the source has the observation that follows the last step.
    """

    id: str
    steps: int = 0
    ending: str | None = None
    has_final_observation: bool = False


Glimpse = EpisodePreview  # the name that the pickles of release 0.2.0 use


@dataclass
class Inspection:
    """What `inspect` found in a source.

    Attributes:
        format: The name of the source's format, or None if none was recognised.
        files: The arrays in a few of the files, with what each would be read as. It is filled for
            files of plain arrays, such as .npz or CSV, and for files that were not recognised.
        fields: The dtype and per-step shape of each field, taken from the first steps.
        episodes: The episodes that were read.
        is_whole: Whether `episodes` has all of the source's episodes, and not only the first.
        notes: Sentences that say how the source would be read.
        warnings: Sentences about things that the user may need to act on.
        problem: Why the source cannot be converted with these arguments, or None if no problem was
            found in the part that was read.
        command: If there is a `problem`, possibly a `replaytool convert` command to start from.
        messages: The notes and warnings again, each with its code.
        recipe: How the arrays would become episodes, as a dict that you can edit and pass to
            `convert`. A choice that the files do not settle is None in it. The recipe itself is
            None for a library's format.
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
    recipe: dict[str, Any] | None = None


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
    recipe: RecipeArgument = None,
    observation_after_action: bool = False,
    split_on: str = "auto",
    max_episode_steps: int | None = None,
    policy: str | None = None,
    storage_options: StorageOptions = None,
) -> Inspection:
    """Read the start of a source as `convert` would, and describe it. Nothing is written.

    It reads up to 20 files, or parts of a dataset, and about 64 MiB of steps.

    Args:
        source: The path or URL of a folder, a .tar or .zip archive, a file, or a store.
        format: The name of the format to read. By default it is detected.
        options: Settings that belong to the source's format, as `{name: value}`.
        map: What the arrays are, as `{target: source}`, such as `{"observation": "x,y"}`. For a
            library's format or a store, it renames fields, as `{new: old}`.
        time_axis: 0 if arrays are shaped (time, environment, ...), or 1 if they are shaped
            (episode, time, ...). By default it is detected.
        recipe: A recipe to try, as a dict or the path of a JSON file.
        observation_after_action: Whether each row's observation is the result of that row's action.
        split_on: The flags that end an episode, as for `convert`.
        max_episode_steps: The environment's time limit, for flat arrays that have no timeouts.
        policy: For RLlib data with several agents, the id of the only policy to read.
        storage_options: For a URL, the options of fsspec's file system, such as `{"anon": True}`.

    Returns:
        The format, fields and first episodes. A source that cannot be converted does not raise an
        error; the reason is in the result's `problem`.

    Raises:
        ReplayError: If the source does not exist or cannot be listed, or if an argument is
            malformed.
    """
    [path] = with_storage_options([source_location(source)], storage_options)
    axis = None if time_axis is None else integer("time_axis", time_axis, 0, 1)
    if max_episode_steps is not None:
        max_episode_steps = integer("max_episode_steps", max_episode_steps, 1)
    read_options = Options(
        format,
        policy=policy,
        split_on=split_rule(split_on),
        max_episode_steps=max_episode_steps,
        switches=pairs("options", options),
        map=map_pairs(map),
        time_axis=axis,
        recipe=recipe_text(recipe),
        observation_after_action=bool(observation_after_action),
    )
    with reading_sources([path]):
        return _inspect(path, read_options, path if isinstance(path, Url) else Path(source))


def _inspect(path: Location, read_options: Options, as_given: Location) -> Inspection:
    result = Inspection()
    files = scan(path, None, all_formats()[0].values()).files
    recipes: Recipes = {}
    try:
        plan = make_plan([path], read_options, None)
        tasks = [planned.task for planned in plan.tasks]
        result.format = plan.sources[0].format.name
        # Listing arrays helps only where --map says what they are, and not for a library's format.
        files = [file for task in tasks if task.is_mapped for file in task.files]
        check_options(plan, read_options)
        check_environments(plan)
        plan.choose_recipes(read_options, {})
        recipes = plan.recipes.get(path, {})
        result.recipe = joint_recipe(tasks, read_options)
        merger = SchemaMerger(plan.optional)
        num_tasks = None
        while num_tasks is None:
            try:
                num_tasks = _read_first_episodes(plan, read_options, merger, result)
            except SchemaChanged as change:
                merger = merger.with_schemas(*change.args)
                result.fields = {}
        if not result.problem and (num_tasks or result.is_whole):
            # Only a conversion compares the episodes with each other.
            broken = [planned for planned in plan.tasks if planned.task.problem]
            tasks_read = plan.tasks[:num_tasks] + broken
            check_by_dry_run(Plan(plan.sources, tasks_read, []), read_options)
    except RemoteError:
        raise  # it says nothing about the source
    except ReplayError as error:
        result.problem = str(error).partition("\n")[0]
    result.files = outlines(files, read_options, _MAX_OUTLINED_FILES, recipes)
    if result.recipe is None:
        result.recipe = next((outline.recipe for outline in result.files if outline.recipe), None)
    with_suggestions = [outline for outline in result.files if outline.flags]
    if result.problem and with_suggestions:
        result.command = with_suggestions[0].command(as_given)
    return result


def _read_first_episodes(
    plan: Plan, options: Options, merger: SchemaMerger, result: Inspection
) -> int:
    """Read the start of a plan, and fill in the result's fields, episodes and messages.

    Return the number of tasks that were read to their end.
    """
    notes = Notes(plan.notes)
    previews: dict[str, EpisodePreview] = {}
    size = 0
    tasks = [planned.task for planned in plan.tasks]
    result.is_whole = len(tasks) <= _MAX_TASKS
    num_tasks = min(len(tasks), _MAX_TASKS)
    numbered_events = (
        (number, event)
        for number, task in enumerate(tasks[:num_tasks])
        for event in events(task, options, merger)
    )
    for number, event in numbered_events:
        if isinstance(event, Steps):
            if size > _MAX_BYTES:
                result.is_whole = False
                num_tasks = number
                break
            kinds = kinds_of(event.fields)
            count = len(next(iter(event.fields.values())))
            result.fields = result.fields or kinds
            previews.setdefault(event.episode, EpisodePreview(str(event.episode))).steps += count
            size += count * sum(kind.nbytes for kind in kinds.values())
        elif isinstance(event, End):
            previews[event.episode].ending = _ending_name(event)
            previews[event.episode].has_final_observation = event.final is not None
        elif isinstance(event, Note):
            notes.add(event)
        elif isinstance(event, Bad):
            result.problem = result.problem or event.reason
            previews = {
                name: preview for name, preview in previews.items() if name not in event.episodes
            }
    result.episodes = list(previews.values())
    result.notes = notes.lines(warnings=False)
    result.warnings = notes.lines(warnings=True)
    result.messages = notes.messages()
    return num_tasks


def _ending_name(end: End) -> str:
    if end.terminated:
        return "terminated"
    return "truncated" if end.truncated else "unfinished"
