"""`convert`: replays in, store out."""

import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import replace

from numpy.typing import DTypeLike

from replaytool import interrupts
from replaytool.arguments import Names, as_names, as_path, integer
from replaytool.conversion.pipeline import Conversion
from replaytool.conversion.plan import Plan, check_environments, check_options, make_plan
from replaytool.conversion.report import Estimate, Progress, Report
from replaytool.conversion.request import (
    Request,
    Sources,
    dtype_pairs,
    map_pairs,
    pairs,
    parse_size,
    recalling,
    selection,
    sources_of,
)
from replaytool.conversion.resume import afresh, begin
from replaytool.conversion.schema_merge import SchemaChanged
from replaytool.conversion.schema_scan import surveyed
from replaytool.conversion.workers import WorkerDiedError
from replaytool.errors import BadReplayError, DiskError, ReplayError, reporting_path_errors
from replaytool.layout.manifest import METADATA
from replaytool.sources.base import Format, Note, Options
from replaytool.sources.files import closing_archives
from replaytool.store.codec_selection import CodecArgument, Codecs, Compress
from replaytool.store.transaction import Transaction, check_output, work_folder

# After bad input, less work than this is cheaper to redo than to leave lying about.
_WORTH_KEEPING_BYTES = 256 << 20
_SURVEY_AT_RESTART = 3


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
    resize: Sequence[int] | str | None = None,
    codec: CodecArgument = None,
    compress: Compress = False,
    format: str | Format | None = None,
    options: Mapping[str, object] | None = None,
    map: Mapping[str, str | int | Sequence[str]] | None = None,
    time_axis: int | None = None,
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
) -> Report:
    """Convert one source, or a list of them, into a store. The arguments are the command's flags.

    A source is a path, or an open store, such as a subset from `Store.select`.
    `output` holds a complete store or none. After a crash, the same call carries on from the
    episodes already done. Work runs in this process, on `jobs` new ones, or on `executor`;
    the arrays are the same either way. `format` may be a `Format` of your own. `on_advice` hears,
    before the store is written, that it will be far larger than its source.
    """
    if max_episode_steps is not None:
        max_episode_steps = integer("max_episode_steps", max_episode_steps, 1)
    codecs = Codecs.parse(codec, compress)
    reading = Options(
        format=format.name if isinstance(format, Format) else format,
        include=selection("include", include),
        exclude=tuple(as_names("exclude", exclude or ())),
        fields=selection("fields", fields),
        resize=None if resize is None else parse_size(resize),
        policy=policy,
        split_on=split_on,
        max_episode_steps=max_episode_steps,
        cursor=None if cursor is None else str(as_path(cursor).resolve()),
        switches=pairs("options", options),
        map=map_pairs(map),
        dtypes=dtype_pairs(dtype),
        time_axis=None if time_axis is None else integer("time_axis", time_axis, 0, 1),
        keeps_jpeg=codecs.keeps_jpeg and resize is None,
    )
    request = Request(
        given=sources_of(source),
        output=(target := as_path(output).resolve()),
        options=reading,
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
    if dry_run or not target.name or not work_folder(target).exists():
        check_output(target, overwrite, append)  # early, unless a crashed run may explain it
    if append and (target / METADATA).exists():
        request = replace(request, options=recalling(reading, target, request.sources))
    try:
        plan = _checked_plan(request)
        if request.options != reading:
            plan.notes.append(
                Note("Read with the --map, --dtype or --time-axis that the store records")
            )
        return _carry_out(
            plan, request, None if dry_run else Transaction(target, overwrite, append)
        )
    except BadReplayError as error:
        hint = "" if skip_bad else " To convert the rest without it, pass --skip-bad."
        raise BadReplayError(f"{error}{hint}") from error.__cause__


def _checked_plan(request: Request) -> Plan:
    plan = make_plan(request.given, request.options, request.output, request.format)
    problems = [planned.task.problem for planned in plan.tasks if planned.task.problem]
    check_environments(plan)
    if problems and not request.skip_bad:
        more = f" {len(problems) - 1:,} more cannot be read either." * (len(problems) > 1)
        raise BadReplayError(problems[0] + more)
    check_options(plan, request.options)
    return plan


def _carry_out(plan: Plan, request: Request, transaction: Transaction | None) -> Report:
    had_work = transaction is not None and transaction.has_work
    conversion, keep_work = None, True
    try:
        start = begin(plan, request, transaction)
        restarts = 0
        while True:
            conversion = Conversion(plan, request, start, transaction)
            try:
                report = conversion.run()
                keep_work = False
                return report
            except SchemaChanged as learnt:
                merger = start.merger.learning(*learnt.args)
            if (restarts := restarts + 1) == _SURVEY_AT_RESTART:
                merger = surveyed(plan, request, merger)
            start = afresh(plan, request, None)
            start.merger = merger
            if transaction:
                transaction.forget()
    except ReplayError as error:
        is_much = conversion is not None and conversion.spooled_bytes >= _WORTH_KEEPING_BYTES
        keep_work = isinstance(error, DiskError | WorkerDiedError) or had_work or is_much
        raise
    finally:
        if transaction:
            transaction.close(keep_work and transaction.has_work)
