"""`convert`, the public function that turns recorded episodes into a store.

This module checks the arguments, makes a plan, and runs the pipeline on it. It restarts the
pipeline when episodes turn out to need a merged schema, and decides after a failure whether the
work folder is worth keeping for a later run. The package's docstring describes the stages.
"""

import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial
from pathlib import Path

from numpy.typing import DTypeLike

from replaytool import interrupts
from replaytool.arguments import (
    Names,
    as_location,
    as_names,
    as_path,
    integer,
    resolved,
    with_storage_options,
)
from replaytool.conversion.edits.arguments import (
    CropArgument,
    RelabelArgument,
    SizeArgument,
    edits_of,
)
from replaytool.conversion.edits.held import SourceEpisode
from replaytool.conversion.jobs import BadEpisodeError
from replaytool.conversion.pipeline import Conversion
from replaytool.conversion.plan import Plan, check_environments, check_options, make_plan, path_of
from replaytool.conversion.report import Estimate, Progress, Report
from replaytool.conversion.request import (
    RecipeArgument,
    Request,
    Sources,
    check_is_apart,
    dtype_pairs,
    map_pairs,
    pairs,
    recipe_text,
    recorded_recipes,
    selection,
    sources_of,
    split_rule,
    with_recorded_options,
)
from replaytool.conversion.resume import begin, fresh_state
from replaytool.conversion.schema_merge import SchemaChanged
from replaytool.conversion.schema_scan import scan_schemas
from replaytool.conversion.workers import WorkerDiedError
from replaytool.errors import (
    ArgumentError,
    BadReplayError,
    DiskError,
    ReplayError,
    reporting_path_errors,
)
from replaytool.layout.edits import Edits
from replaytool.layout.manifest import FINGERPRINTS, METADATA, read_manifest
from replaytool.layout.tables import Tables
from replaytool.sources.base import Format, Note, Options
from replaytool.sources.files import closing_archives
from replaytool.store.codec_selection import CodecArgument, Codecs, Compress
from replaytool.store.transaction import Transaction, check_output, work_folder
from replaytool.store.upload import Upload
from replaytool.urls import StorageOptions, Url
from replaytool.wording import counted

# After an error in the input, less work than this is deleted, because it is quick to redo.
_WORTH_KEEPING_BYTES = 256 << 20
# This restart first scans all the sources, so that there is not one restart for every field.
_SCAN_AT_RESTART = 3


@interrupts.catch_interrupts()
@reporting_path_errors()
@closing_archives()
def convert(
    source: Sources,
    output: str | os.PathLike[str],
    *,
    jobs: int = 1,
    include: Names | None = None,
    exclude: Names | None = None,
    fields: Names | None = None,
    resize: SizeArgument = None,
    crop: CropArgument = None,
    every: int | None = None,
    trim_idle: bool | None = None,
    steps: Callable[[SourceEpisode], slice | None] | None = None,
    relabel: RelabelArgument = None,
    codec: CodecArgument = None,
    compress: Compress = False,
    format: str | Format | None = None,
    options: Mapping[str, object] | None = None,
    map: Mapping[str, str | int | Sequence[str]] | None = None,
    time_axis: int | None = None,
    recipe: RecipeArgument = None,
    observation_after_action: bool = False,
    dtype: Mapping[str, DTypeLike] | None = None,
    skip_bad: bool = False,
    overwrite: bool = False,
    append: bool = False,
    dry_run: bool = False,
    executor: Executor | None = None,
    scheduler: str | None = None,
    policy: str | None = None,
    split_on: str = "auto",
    max_episode_steps: int | None = None,
    cursor: str | os.PathLike[str] | None = None,
    on_estimate: Callable[[Estimate], None] = lambda estimate: None,
    on_progress: Callable[[Progress], None] = lambda progress: None,
    on_advice: Callable[[str], None] = lambda warning: None,
    storage_options: StorageOptions = None,
    on_upload: Callable[[float], None] = lambda fraction: None,
) -> Report:
    """Convert recorded episodes from one or more sources into a store.

    The output path never holds a partial store. If a conversion crashes or is interrupted, the same
    call continues from the episodes that were already done. The arguments match the flags of
    `replaytool convert`, so error messages may name `skip_bad` as `--skip-bad`.

    Args:
        source: A source, or a list of them. A source is the path or URL of a folder, a .tar or .zip
            archive, a file or a store. It can also be an open store, such as a subset from
            `Store.select`.
        output: The path of the store to write, usually ending in .zarr. For a URL in a bucket, the
            store is made in the local cache folder, and is then uploaded and deleted there.
        jobs: The number of worker processes. With 1, all work is done in this process. The arrays
            are the same for any number, and on any executor.
        include: A glob, or several. Only episodes whose id matches one are converted. A glob may
            match the whole id, or consecutive parts of it between slashes.
        exclude: A glob, or several. Episodes whose id matches one are left out.
        fields: The fields to keep. A group, such as "observation", keeps every field under it. By
            default all are kept.
        resize: The size to give every image field, as `(height, width)` or as "HxW". To name
            the fields, pass `{field: size}`, in which the key None stands for the other images.
        crop: The rows and columns to keep of every image field, before any resizing, as
            "0:480,80:560" or as two slices. To name the fields, pass a dict, as for `resize`.
        every: Keep steps 0, `every`, 2 * `every` and so on, and divide the frame rate. Rewards are
            summed, but actions are not, so this suits actions that are absolute targets.
        trim_idle: Whether to drop the steps at each episode's start and end in which nothing moves
            and there is no reward.
        steps: A function that is given each episode, and returns a slice of the steps to keep, or
            None to drop the episode. The episode is like a store's, but its text comes as strings.
            It may be called more than once for an episode, and in a worker process. The store
            records its results but never its code, so an append needs it again, and an
            interrupted conversion starts from the beginning.
        relabel: The texts to replace, as `{field: {old text: new text}}`.
        codec: How to store fields: "raw" (the default), "zstd", "jpeg" or "video". On its own,
            "zstd" applies to fields of at least 1 KiB a step. The last two are lossy, apply to
            colour camera images, and take a quality, as in "jpeg:85". To name the fields, pass
            `{field: codec}` or a list of "FIELD=CODEC".
        compress: True is the same as `codec="zstd"`. Field names give Zstd to only those fields.
        format: The name of the format to read, or a `Format` of your own. By default it is
            detected.
        options: Settings that belong to the source's format, as `{name: value}`.
        map: What the arrays are, as `{target: source}`, such as `{"observation": "x,y"}`. The
            target is a field, or one of "next_observation", "terminated", "truncated", "done",
            "episode" and "is_first". For a library's format or a store, it renames fields, as
            `{new: old}`.
        time_axis: 0 if arrays are shaped (time, environment, ...), or 1 if they are shaped
            (episode, time, ...). By default it is detected.
        recipe: A statement of how the arrays of your own files become episodes, as a dict or the
            path of a JSON file. `inspect` gives one to start from. The other arguments override it.
        observation_after_action: Whether each row's observation is the result of that row's action.
            An episode of T rows then has T - 1 steps.
        dtype: The dtypes to store fields or groups in, as `{field: dtype}`. Casting to a float may
            round values; any other change of a value is an error.
        skip_bad: Whether to skip unreadable files and invalid episodes, and list them in the
            report, instead of raising an error.
        overwrite: Whether to replace a store that exists at `output`.
        append: Whether to add to the store at `output` the episodes that it lacks. The store is
            created if there is none. Its recorded `map`, `dtype`, `time_axis`, `recipe` and
            `observation_after_action` are reused, and so are the edits that you leave as None.
        dry_run: Whether to read and check everything, and estimate the size, without writing.
        executor: A `concurrent.futures.Executor` to run the work on. Its workers must see the
            sources and the output at the same paths.
        scheduler: The address of a Dask scheduler to run the work on, instead of `executor`.
        policy: For RLlib data with several agents, the id of the only policy to keep.
        split_on: For D4RL and other flat arrays of steps, the flags that end an episode: "auto",
            "both", "terminals", "timeouts" or "none".
        max_episode_steps: The environment's time limit, for flat arrays that have no timeouts.
        cursor: For VPT recordings, the path of a PNG cursor to draw on frames that show a menu.
        on_estimate: Called with an `Estimate` of the size before the episodes are read, if the
            sources declare their numbers of steps.
        on_progress: Called repeatedly with a `Progress`, which has `steps` and `fraction`.
        on_advice: Called early with the text of a warning, if an uncompressed store will be far
            larger than its source. The report has the same warning.
        storage_options: For URLs, the options of fsspec's file system, such as `{"anon": True}`.
            If they have several protocols, put the options under each, as `{"s3": {...}}`.
        on_upload: Called with the fraction of a remote output that has been uploaded.

    Returns:
        A `Report` of what was added, with the notes and warnings.

    Raises:
        ReplayError: If an argument is invalid, a source is missing or cannot be read, the output
            exists, or the disk is too small. Where one applies, the error is also a built-in
            exception such as `ValueError`, `FileNotFoundError` or `FileExistsError`.
    """
    if max_episode_steps is not None:
        max_episode_steps = integer("max_episode_steps", max_episode_steps, 1)
    codecs = Codecs.parse(codec, compress)
    size, edits = edits_of(every, trim_idle, crop, resize, relabel, steps)
    read_options = Options(
        format=format.name if isinstance(format, Format) else format,
        include=selection("include", include),
        exclude=tuple(as_names("exclude", exclude or ())),
        fields=selection("fields", fields),
        resize=size,
        policy=policy,
        split_on=split_rule(split_on),
        max_episode_steps=max_episode_steps,
        cursor=None if cursor is None else str(as_path(cursor).resolve()),
        switches=pairs("options", options),
        map=map_pairs(map),
        dtypes=dtype_pairs(dtype),
        time_axis=None if time_axis is None else integer("time_axis", time_axis, 0, 1),
        recipe=recipe_text(recipe),
        observation_after_action=bool(observation_after_action),
        keeps_jpeg=codecs.keeps_jpeg and size is None,
        edits=Edits(**edits),
    )
    given = sources_of(source)
    everything = with_storage_options([*given, resolved(as_location(output))], storage_options)
    given, destination = everything[:-1], path_of(everything[-1])
    upload = None
    if isinstance(destination, Url):
        check_is_apart([path_of(each) for each in given], destination)
        upload = Upload(destination, overwrite, append)
        overwrite = True  # from here on, this is about the staged store
    request = Request(
        given=given,
        output=upload.staged if upload else Path(destination),
        options=read_options,
        format=format if isinstance(format, Format) else None,
        codecs=codecs,
        skip_bad=skip_bad,
        overwrite=overwrite,
        append=append,
        jobs=integer("jobs", jobs, 1),
        executor=executor,
        scheduler=scheduler,
        on_estimate=on_estimate,
        on_progress=on_progress,
        on_advice=on_advice,
    )
    target = request.output
    # Fail early, unless there is a work folder: a crashed run may have published this very store.
    if dry_run or not target.name or not work_folder(target).exists():
        check_output(target, overwrite, append)
    recorded = {}
    notes: list[Note] = []
    if _appends_to_a_store(request):
        read_options, notes = with_recorded_options(read_options, edits, target, request.sources)
        request = replace(request, options=read_options)
        recorded = recorded_recipes(request.options, target)
    plan = make_plan(request.given, request.options, destination, request.format)
    plan.notes += notes
    try:
        _check_plan(plan, request)
        plan.choose_recipes(request.options, recorded)
        transaction = None if dry_run else Transaction(target, overwrite, append)
        if upload is None or dry_run:
            return replace(_run_plan(plan, request, transaction), output=destination)
        report = _run_plan(plan, request, transaction, partial(upload.send, on_upload))
        upload.clean_up()
        return replace(report, output=destination)
    except BadReplayError as error:
        text = str(error)
        if not skip_bad and _could_convert_the_rest(plan, request, error):
            text += " To skip what is bad and convert the rest, pass --skip-bad."
        raise BadReplayError(text) from error.__cause__
    except ArgumentError as error:
        # The error may be about an edit that the user did not pass.
        for note in notes:
            if note.code == "reused-edits":
                raise ArgumentError(f"{error} {note.text}.") from error.__cause__
        raise


def check_by_dry_run(plan: Plan, options: Options) -> None:
    """Raise the error that converting a plan's tasks into a new store would give, if any."""
    with tempfile.TemporaryDirectory() as folder:
        request = Request([source.path for source in plan.sources], Path(folder, "out"), options)
        _check_plan(plan, request)
        _run_plan(plan, request, None)


class _BrokenTaskError(BadReplayError):
    """Planning found a task that cannot be read, before any task was run."""


def _appends_to_a_store(request: Request) -> bool:
    return request.append and (request.output / METADATA).exists()


def _check_plan(plan: Plan, request: Request) -> None:
    """Raise for any problem that is known before reading starts."""
    check_environments(plan)
    problems = [planned.task.problem for planned in plan.tasks if planned.task.problem]
    if problems and not request.skip_bad:
        text = problems[0]
        if len(problems) > 1:
            text += f" {counted(len(problems) - 1, 'more replay')} cannot be read either."
        raise _BrokenTaskError(text)
    check_options(plan, request.options)


def _could_convert_the_rest(plan: Plan, request: Request, error: BadReplayError) -> bool:
    """Return whether skipping what caused the error might leave anything to convert."""
    if isinstance(error, BadEpisodeError):
        return True
    converted = set()
    if _appends_to_a_store(request):
        converted = set(Tables(request.output, read_manifest(request.output)).lines(FINGERPRINTS))
    candidates = sum(
        not planned.task.problem and planned.fingerprint not in converted for planned in plan.tasks
    )
    if not isinstance(error, _BrokenTaskError):
        candidates -= 1  # the task that failed while it was read
    return candidates > 0


def _run_plan(
    plan: Plan,
    request: Request,
    transaction: Transaction | None,
    after_commit: Callable[[], None] = lambda: None,
) -> Report:
    """Run the pipeline, restarting it whenever the schema changes, and close the transaction.

    If `after_commit` fails, the next run finds that nothing is left to convert, and calls it again.
    """
    had_work = transaction is not None and transaction.has_work
    conversion = None
    keep_work = True  # an interrupted or crashed run can be resumed
    try:
        start = begin(plan, request, transaction)
        restarts = 0
        while True:
            conversion = Conversion(plan, request, start, transaction)
            try:
                report = conversion.run()
                had_work = True
                after_commit()
                keep_work = False
                return report
            except SchemaChanged as change:
                merger = start.merger.with_schemas(*change.args)
            restarts += 1
            if restarts == _SCAN_AT_RESTART:
                merger = scan_schemas(plan, request, merger)
            start = fresh_state(plan, request, None)
            start.merger = merger
            if transaction:
                transaction.forget()
    except ReplayError as error:
        did_much_work = conversion is not None and conversion.spooled_bytes >= _WORTH_KEEPING_BYTES
        keep_work = isinstance(error, DiskError | WorkerDiedError) or had_work or did_much_work
        raise
    finally:
        if transaction:
            transaction.close(keep_work and transaction.has_work)
