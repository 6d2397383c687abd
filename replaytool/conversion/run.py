"""`convert`: replays in, store out."""

import os
import re
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from pathlib import Path

from replaytool.arguments import Names, as_names, as_path, integer
from replaytool.conversion.estimate import check_room, count, estimate, room_problem
from replaytool.conversion.jobs import STOP
from replaytool.conversion.plan import (
    Plan,
    PlannedTask,
    Sources,
    check_environments,
    grouped,
    make_plan,
    source_paths,
)
from replaytool.conversion.report import Estimate, Notes, Progress, Report, Tally
from replaytool.conversion.rounds import Conversion, Request, nothing_to_store, round_bytes
from replaytool.conversion.workers import WorkerDiedError, start_workers
from replaytool.errors import (
    ArgumentError,
    ArgumentTypeError,
    BadReplayError,
    DiskError,
    ReplayError,
    explaining_paths,
)
from replaytool.layout.manifest import FINGERPRINTS
from replaytool.reader.index import index_of
from replaytool.reader.store import open_store
from replaytool.sources.base import SPLIT_RULES, Note, Options
from replaytool.sources.files import closing_archives
from replaytool.store.blueprint import Compress
from replaytool.store.transaction import Transaction, check_output, work_folder

# After bad input, less work than this is cheaper to redo than to leave lying about.
_WORTH_KEEPING_BYTES = 256 << 20


@explaining_paths()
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
    compress: Compress = False,
    format: str | None = None,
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
) -> Report:
    """Convert one source, or a list of them, into a store. The arguments are the command's flags.

    `output` holds a complete store or none. After a crash, the same call carries on from the
    episodes already done. Work runs in this process, on `jobs` new ones, or on `executor`;
    the arrays are the same either way.
    """
    if split_on not in SPLIT_RULES:
        raise ArgumentError(f"split_on is {split_on!r}. Choose one of: {', '.join(SPLIT_RULES)}.")
    if executor is not None and not hasattr(executor, "submit"):
        raise ArgumentTypeError(f"{executor!r} is not an executor. For a count, pass jobs.")
    if executor is not None and scheduler is not None:
        raise ArgumentError("An executor and a scheduler exclude each other. Pass one.")
    if max_episode_steps is not None:
        max_episode_steps = integer("max_episode_steps", max_episode_steps, 1)
    options = Options(
        format=format,
        include=tuple(as_names("include", include or ())),
        exclude=tuple(as_names("exclude", exclude or ())),
        fields=tuple(as_names("fields", fields or ())),
        resize=None if resize is None else parse_size(resize),
        policy=policy,
        split_on=split_on,
        max_episode_steps=max_episode_steps,
        cursor=None if cursor is None else str(as_path(cursor).resolve()),
    )
    if compress and compress is not True:
        compress = tuple(as_names("compress", compress))
    request = Request(options, compress or False, skip_bad, overwrite, append)
    jobs, paths, target = integer("jobs", jobs, 1), source_paths(source), as_path(output).resolve()
    for path in paths:
        if path.resolve().is_relative_to(target):
            raise ArgumentError(
                f"{target}: the output is, or holds, the input {path}. Choose another."
            )
    if dry_run or not target.name or not work_folder(target).exists():
        check_output(target, overwrite, append)  # early, unless a crashed run may explain it
    try:
        plan = _checked_plan(paths, request, target)
        if dry_run:
            return _dry_run(plan, request, target)
        return _convert(
            plan, request, target, (jobs, executor, scheduler), on_estimate, on_progress
        )
    except BadReplayError as error:
        hint = "" if skip_bad else " To convert the rest without it, pass --skip-bad."
        raise BadReplayError(f"{error}{hint}") from error.__cause__


def parse_size(size: Sequence[int] | str) -> tuple[int, int]:
    """A height and width, given as a pair or as "HxW"."""
    if isinstance(size, str) and (match := re.fullmatch(r"\s*(\d+)\s*[xX]\s*(\d+)\s*", size)):
        size = int(match[1]), int(match[2])
    if not isinstance(size, tuple | list) or len(size) != 2:
        raise ArgumentError(f"{size!r} is not a size. Give the height and width, like 128x128.")
    return integer("height", size[0], 1, 16384), integer("width", size[1], 1, 16384)


def _checked_plan(paths: Sequence[Path], request: Request, output: Path) -> Plan:
    plan = make_plan(paths, request.options, output)
    check_environments(plan)
    problems = [work.task.problem for work in plan.work if work.task.problem]
    if problems and not request.skip_bad:
        more = f" {len(problems) - 1:,} more cannot be read either." * (len(problems) > 1)
        raise BadReplayError(problems[0] + more)
    if not plan.work:
        raise nothing_to_store(plan, request.options, Tally([], notes=Notes(plan.notes)))
    return plan


def _convert(
    plan: Plan,
    request: Request,
    output: Path,
    where: tuple[int, Executor | None, str | None],
    on_estimate: Callable[[Estimate], None],
    on_progress: Callable[[Progress], None],
) -> Report:
    jobs, executor, scheduler = where
    transaction = Transaction(output, request.overwrite, request.append)
    conversion, keep_work = Conversion(plan, request, transaction), True
    had_work = transaction.has_work
    try:
        conversion.begin()
        remaining = conversion.remaining
        with start_workers(jobs, len(list(grouped(remaining))), executor, scheduler) as workers:
            try:
                size = _check_size(remaining, request, transaction, round_bytes(workers))
                if size:
                    on_estimate(size)
                report = conversion.run(workers, on_progress, sized=size is not None)
            finally:
                workers.stop(transaction.scratch / STOP)
        keep_work = False
        return report
    except ReplayError as error:
        transient = isinstance(error, DiskError | WorkerDiedError)
        keep_work = transient or had_work or conversion.spooled_bytes >= _WORTH_KEEPING_BYTES
        raise
    finally:
        transaction.close(keep_work and transaction.has_work)


def _check_size(
    work: Sequence[PlannedTask], request: Request, transaction: Transaction, spooled: int
) -> Estimate | None:
    """If every task states its steps, refuse a disk that is too small before starting."""
    steps = [item.task.steps for item in work if item.task.steps is not None]
    if len(steps) < len(work) or not any(steps):
        return None
    listed = [item.task.episodes for item in work if item.task.episodes and not item.task.problem]
    episodes = sum(map(len, listed)) if len(listed) == len(work) else None
    size = estimate(work, request.options, request.compress, sum(steps), episodes)
    if size:
        # Beside the store lie the spools of one round, and a task is spooled whole.
        spools = min(size.raw_bytes, spooled + size.raw_bytes * max(steps) // sum(steps))
        # An earlier run's spools are either used or deleted, so their room is as good as free.
        reusable = sum(path.stat().st_size for path in transaction.scratch.rglob("*"))
        check_room(transaction.path, (size.compressed_bytes or size.raw_bytes) + spools, reusable)
    return size


def _dry_run(plan: Plan, request: Request, output: Path) -> Report:
    tally, work = Tally([0] * len(plan.sources), notes=Notes(plan.notes)), plan.work
    if request.append and check_output(output, False, True):
        converted = set(index_of(open_store(output)).snapshot.tables.lines(FINGERPRINTS))
        work = [item for item in work if item.fingerprint not in converted]
    count(work, request.options, request.skip_bad, tally)
    if not tally.num_episodes and not request.append:
        raise nothing_to_store(plan, request.options, tally)
    size = estimate(
        work, request.options, request.compress or True, tally.num_steps, tally.num_episodes
    )
    if size:
        needed = size.compressed_bytes if request.compress else size.raw_bytes
        if problem := room_problem(output, needed or 0):
            tally.notes.add(Note(problem, warning=True))
    return replace(tally.report(output, (source.format for source in plan.sources)), estimate=size)
