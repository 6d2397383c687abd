"""Carrying a plan out: spools become shards in rounds, and each round ends in a checkpoint."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path

from replaytool import interrupts
from replaytool.conversion.episode_filter import Done, EpisodeFilter
from replaytool.conversion.estimate import (
    SizeProbe,
    advice,
    room_needed,
    room_problem,
    stated_counts,
)
from replaytool.conversion.jobs import OUTCOME, SpoolJob
from replaytool.conversion.plan import Plan, PlannedTask, grouped, joint_hash
from replaytool.conversion.progress import ProgressTracker
from replaytool.conversion.report import (
    Estimate,
    Progress,
    Report,
    nothing_to_store,
    warn_of_idle_globs,
)
from replaytool.conversion.request import Request
from replaytool.conversion.resume import Checkpoints, ResumeState
from replaytool.conversion.workers import Workers, start_workers
from replaytool.errors import ReplayError
from replaytool.layout import history
from replaytool.layout.descriptions import Description
from replaytool.layout.manifest import CONVERSION_LOG, DESCRIPTIONS, FINGERPRINTS
from replaytool.layout.tables import Tables
from replaytool.schema import Schema
from replaytool.sources.base import Note
from replaytool.store import disk
from replaytool.store.catalog import joint_fps
from replaytool.store.codec_selection import Codecs
from replaytool.store.new_manifest import empty_store
from replaytool.store.spooled import Admitted
from replaytool.store.staging import Staging
from replaytool.store.transaction import Transaction
from replaytool.version import VERSION
from replaytool.wording import list_some

ROUND_BYTES = 128 << 20
_NEW_PER_REWRITTEN = 4  # each round copies the last shards, which must stay a small share


class Conversion:
    """One run of a plan. With no transaction it is a dry run, which decides all the same."""

    def __init__(
        self, plan: Plan, request: Request, start: ResumeState, transaction: Transaction | None
    ) -> None:
        self.spooled_bytes = 0
        self._plan, self._request, self._start, self._tally = plan, request, start, start.tally
        self._transaction = transaction
        self._filter = EpisodeFilter(plan, request, start)
        self._checkpoints = Checkpoints(plan, request, start)
        self._remaining = start.tasks[start.tally.tasks_done :]
        self._sample = SizeProbe(self._remaining, request.options, start.merger)
        self._advice = ""
        self._description = Description()
        self._earlier = (
            Tables(request.output, start.base).description if start.base else Description()
        )
        self._resumed_episodes = start.resumed_episodes
        self._rates = [planned.task.fps for planned in plan.tasks if not planned.task.problem]
        self._rates += [start.base.fps] if start.base else []

    def run(self) -> Report:
        request, transaction = self._request, self._transaction
        size, codec_bytes = None, dict[str, int]()
        if not self._tally.complete:
            groups = list(grouped(self._remaining))
            jobs = self._spool_jobs(groups)
            where = (
                request.executor,
                request.scheduler,
                transaction.scratch if transaction else None,
            )
            with start_workers(request.jobs, len(jobs), *where) as workers:
                staging = Staging(transaction, workers.write) if transaction else None
                for admitted in self._rounds(groups, jobs, workers):
                    if transaction and staging and self._tally.num_episodes:
                        self._stage(admitted, transaction, staging)
                if not transaction and self._tally.num_episodes:
                    size, codec_bytes = self._final_size(workers)
        interrupts.check()
        if transaction and self._tally.num_episodes:
            transaction.commit()
        request.on_progress(Progress(self._tally.num_steps, 1.0))
        report = replace(self._report(), estimate=size, codec_bytes=codec_bytes)
        report.resumed_episodes = self._resumed_episodes
        report.warnings += [self._advice] if self._advice else []
        return report

    def _spool_jobs(self, groups: Sequence[Sequence[PlannedTask]]) -> list[SpoolJob]:
        """The jobs, with the scratch folder cleared of all but their finished spools."""
        request, merger, codecs = self._request, self._start.merger, self._start.codecs
        reading = request.options, merger, request.skip_bad, codecs
        scratch = self._transaction.scratch if self._transaction else None
        settings = joint_hash([VERSION, repr(merger), repr(codecs)])

        def folder(group: Sequence[PlannedTask]) -> Path | None:
            names = [settings, *(f"{planned.source} {planned.fingerprint}" for planned in group)]
            return scratch and scratch / joint_hash(names)

        jobs = [SpoolJob([p.task for p in group], *reading, folder(group)) for group in groups]
        useful = {job.folder for job in jobs}
        for path in list(scratch.iterdir()) if scratch else []:
            if path not in useful or not (path / OUTCOME).exists():
                disk.remove(path)
        return jobs

    def _rounds(
        self, groups: Sequence[Sequence[PlannedTask]], jobs: Sequence[SpoolJob], workers: Workers
    ) -> Iterator[list[Admitted]]:
        """The episodes of each round. Their spools last until the next is asked for."""
        request, tally = self._request, self._tally
        is_sized = self._check_stated_size(workers)
        meter = ProgressTracker(
            self._start.tasks, tally.tasks_done, tally.num_steps, request.on_progress
        )
        batch: list[Done] = []
        spent: list[Path] = []
        batch_bytes = 0
        for group, job, outcome in zip(groups, jobs, workers.read(jobs, meter.tick), strict=True):
            self._filter.survey(outcome)
            lengths = [table.records["length"] for table in outcome.spooled.tables]
            meter.advance(group, sum(int(each.sum()) for each in lengths))
            self._resumed_episodes += sum(map(len, lengths)) * outcome.reused
            self.spooled_bytes += outcome.spooled.nbytes
            if not is_sized and lengths and self.spooled_bytes >= ROUND_BYTES // 8:
                self._check_likely_size(outcome.spooled.tables[0].schema, meter)
                is_sized = True
            batch.append((group, outcome))
            spent += [job.folder] if job.folder else []
            batch_bytes += outcome.spooled.nbytes
            if batch_bytes >= self._next_round_bytes(workers) and job is not jobs[-1]:
                yield self._filter.admit(batch)
                for folder in spent:
                    disk.remove(folder)
                batch, spent, batch_bytes = [], [], 0
        admitted = self._filter.admit(batch)
        self._conclude()
        yield admitted

    def _next_round_bytes(self, workers: Workers) -> int:
        if not self._filter.catalog.schema:
            # The first round chooses the fields, so it must not depend on the workers.
            return ROUND_BYTES
        manifest = self._transaction.manifest if self._transaction else None
        arrays = manifest.arrays.values() if manifest else []
        rewritten = sum(
            array.rows % array.shard_rows * array.row_bytes // array.codec.usual_gain
            for array in arrays
        )
        return max(_round_bytes(workers), _NEW_PER_REWRITTEN * rewritten)

    def _conclude(self) -> None:
        """What can only be said once everything has been read."""
        request, tally, options = self._request, self._tally, self._request.options
        tally.complete = True
        warn_of_idle_globs(options, tally)
        if not tally.num_episodes:
            if self._start.base is None:
                raise nothing_to_store(request.sources, options, tally)
            return
        joint, lost = self._plan.description(options, self._earlier if self._start.base else None)
        self._description = joint.fitting(self._filter.catalog.schema)
        if lost:
            tally.notes.add(
                Note(f"Not stated for the store, as episodes differ: {list_some(lost, 8)}")
            )
        if len(rates := dict.fromkeys(self._rates)) > 1:
            found = ", ".join(f"{rate:g}" if rate else "unknown" for rate in rates)
            tally.notes.add(
                Note(f"The store states no frame rate, as the episodes' differ ({found})")
            )

    def _stage(self, admitted: list[Admitted], transaction: Transaction, staging: Staging) -> None:
        schema = self._filter.catalog.schema
        transaction.manifest = transaction.manifest or empty_store(schema, self._start.codecs, None)
        staging.add(admitted, self._history() if self._tally.complete else {})
        if self._tally.complete:
            transaction.manifest = replace(transaction.manifest, fps=joint_fps(self._rates))
        transaction.checkpoint(self._checkpoints.progress())

    def _history(self) -> dict[str, list[object]]:
        report, base, tally = self._report(), self._start.base, self._tally
        counts = zip(self._plan.sources, tally.per_source, strict=True)
        repeats = [f"Already in the store, so not added: {tally.already_present:,}."]
        account = history.log_entry(
            base.num_episodes if base else 0,
            [(each.path, each.format.name, count, each.is_subset) for each, count in counts],
            self._request.options.to_json(),
            report.num_steps,
            report.notes + repeats * bool(tally.already_present),
            report.warnings,
            report.skipped,
            [asdict(message) for message in report.messages],
        )
        failed = set(tally.failed_tasks)
        whole = [
            p.fingerprint for number, p in enumerate(self._start.tasks) if number not in failed
        ]
        described = [self._description.to_json()] * (self._description != self._earlier)
        return {CONVERSION_LOG: [account], FINGERPRINTS: list(whole), DESCRIPTIONS: [*described]}

    def _report(self) -> Report:
        return self._tally.report(self._request.output, (s.format.name for s in self._plan.sources))

    def _check_stated_size(self, workers: Workers) -> bool:
        """If every task states its steps, refuse a disk that is too small before starting."""
        counts = stated_counts(self._remaining)
        if counts is None or not (schema := self._sample.first_schema()):
            return False
        steps, episodes = counts
        size = self._sample.size(schema, steps, self._start.codecs)
        needed = room_needed(size, steps, self._remaining, _round_bytes(workers))
        if self._transaction:  # an earlier run's spools will be used, so they need no more room
            needed -= sum(map(os.path.getsize, self._transaction.scratch.rglob("*")))
        self._check_room(needed)
        packed = None if self._is_raw(schema) else size.stored
        self._request.on_estimate(Estimate(episodes, steps, schema, _raw(schema, steps), packed))
        self._advise(schema, steps)
        return True

    def _check_likely_size(self, schema: Schema, meter: ProgressTracker) -> None:
        """Judge the tasks that are still to come by those that are done."""
        to_come = round(meter.new_steps * meter.remaining_per_done)
        self._check_room(self._sample.size(schema, to_come, self._start.codecs).stored)
        self._advise(schema, meter.new_steps + to_come)

    def _is_raw(self, schema: Schema) -> bool:
        return all(each.codec.is_plain for each in self._start.codecs.encodings(schema).values())

    def _advise(self, schema: Schema, steps: int) -> None:
        if self._start.codecs == Codecs():
            self._advice = advice(self._sample, schema, steps, self._remaining)
        if self._advice:
            self._request.on_advice(self._advice)

    def _check_room(self, needed: float) -> None:
        """A dry run says this once, at its end."""
        if (problem := room_problem(self._request.output, needed)) and self._transaction:
            raise ReplayError(f"{problem}.")

    def _final_size(self, workers: Workers) -> tuple[Estimate, dict[str, int]]:
        """A dry run's result: the size as asked for, and under each codec."""
        tally, schema = self._tally, self._filter.catalog.schema
        steps = tally.num_steps
        size = self._sample.size(schema, steps, self._start.codecs)
        needed = room_needed(size, steps, self._remaining, _round_bytes(workers))
        if problem := room_problem(self._request.output, needed):
            tally.notes.add(Note(problem, warning=True))
        sizes = self._sample.by_codec(schema, steps)
        packed = sizes.get("zstd", size.stored) if self._is_raw(schema) else size.stored
        estimate = Estimate(tally.num_episodes, steps, schema, _raw(schema, steps), packed)
        return estimate, {"chosen": size.stored} | sizes


def _raw(schema: Schema, steps: int) -> int:
    return steps * sum(kind.nbytes for kind in schema.values())


def _round_bytes(workers: Workers) -> int:
    """Enough for a shard for each worker."""
    return ROUND_BYTES * max(2, workers.size) // 2
