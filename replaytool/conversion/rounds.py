"""Carrying a plan out: spools become shards in rounds, and each round ends in a checkpoint."""

import os
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from replaytool.conversion.admission import Admission, Done
from replaytool.conversion.estimate import check_room
from replaytool.conversion.jobs import OUTCOME, SpoolJob
from replaytool.conversion.meter import Meter
from replaytool.conversion.plan import Plan, PlannedTask, grouped, joint_hash
from replaytool.conversion.report import Notes, Progress, Report, Tally
from replaytool.conversion.workers import Workers
from replaytool.errors import ReplayError
from replaytool.layout import manifest as layout
from replaytool.sources.base import Note, Options
from replaytool.store import disk
from replaytool.store.blueprint import Compress, compressed_fields, empty_store
from replaytool.store.staging import Staging
from replaytool.store.transaction import Journal, Transaction
from replaytool.version import VERSION

ROUND_BYTES = 128 << 20
_NEW_PER_REWRITTEN = 4  # each round copies the last shards, which must stay a small share


def round_bytes(workers: Workers) -> int:
    """Enough for a shard for each worker."""
    return ROUND_BYTES * max(2, workers.size) // 2


@dataclass(frozen=True)
class Request:
    """Everything the user asked for, checked."""

    options: Options
    compress: Compress
    skip_bad: bool
    overwrite: bool
    append: bool


class Conversion:
    """One run of a plan into a transaction, from wherever an earlier run got to."""

    def __init__(self, plan: Plan, request: Request, transaction: Transaction) -> None:
        self._plan, self._request, self._transaction = plan, request, transaction
        self._work = plan.work
        self._tally = Tally([0] * len(plan.sources), notes=Notes(plan.notes))
        self._resumed_episodes = 0
        self.spooled_bytes = 0

    @property
    def remaining(self) -> Sequence[PlannedTask]:
        return self._work[self._tally.tasks_done :]

    def begin(self) -> None:
        transaction, journal = self._transaction, self._transaction.journal()
        if journal and (tally := self._finished_by(journal)):
            self._tally, self._resumed_episodes = tally, tally.num_episodes
            transaction.manifest = journal.manifest
            return
        transaction.begin()
        if transaction.base:
            self._leave_out(set(transaction.tables().lines(layout.FINGERPRINTS)))
        tally = self._continuable(journal.progress) if journal else None
        if journal and tally and transaction.resume(journal):
            self._tally, self._resumed_episodes = tally, tally.num_episodes
        else:
            transaction.forget()
            if journal:
                self._tally.notes.add(
                    Note("Started afresh: an unfinished run had other sources or options")
                )

    def _finished_by(self, journal: Journal) -> Tally | None:
        """The tally of a run that died after publishing, with only its tidying left to do."""
        if self._request.append or not self._transaction.is_published(journal.manifest):
            return None
        return self._continuable(journal.progress)

    def _leave_out(self, converted: set[str]) -> None:
        """Sources that are unchanged since they entered the store are not even read."""
        known = [work.task for work in self._work if work.fingerprint in converted]
        self._work = [work for work in self._work if work.fingerprint not in converted]
        wants = self._request.options.wants
        self._tally.already_present += sum(wants(e) for task in known for e in task.episodes or ())
        unlisted = sum(task.episodes is None for task in known)
        self._tally.notes.add(
            Note("Files passed over, as the store has all their episodes", unlisted)
        )

    def _identity(self, tasks_done: int) -> str:
        """Equal for two runs exactly if their first tasks give the same staged store."""
        settings = repr((self._request.compress, self._plan.sources))
        return joint_hash([settings, *(work.fingerprint for work in self._work[:tasks_done])])

    def _continuable(self, progress: Any) -> Tally | None:
        try:
            tally = Tally.from_json(progress["tally"])
        except (KeyError, TypeError):
            return None
        same = progress.get("identity") == self._identity(tally.tasks_done)
        grown = tally.complete and tally.tasks_done != len(self._work)
        stricter = tally.skipped and not self._request.skip_bad
        return tally if same and not grown and not stricter else None

    def run(self, workers: Workers, on_progress: Callable[[Progress], None], sized: bool) -> Report:
        """`sized` says that the disk is known to have room."""
        if not self._tally.complete:
            self._stage(workers, on_progress, sized)
        if self._tally.num_episodes:
            self._transaction.commit()
        on_progress(Progress(self._tally.num_steps, 1.0))
        return replace(self._report(), resumed_episodes=self._resumed_episodes)

    def _stage(
        self, workers: Workers, on_progress: Callable[[Progress], None], sized: bool
    ) -> None:
        request, transaction = self._request, self._transaction
        admission = Admission(
            transaction, self._plan.sources, self._tally, request.skip_bad, request.compress
        )
        groups = list(grouped(self.remaining))
        jobs = self._spool_jobs(groups)
        meter = Meter(self._work, groups, jobs, self._tally.num_steps, on_progress)
        batch: list[Done] = []
        staged: list[SpoolJob] = []
        batch_bytes = 0
        for group, job, outcome in zip(groups, jobs, workers.read(jobs, meter.tick), strict=True):
            lengths = [table.records["length"] for table in outcome.part.tables]
            meter.advance(sum(int(each.sum()) for each in lengths))
            self._resumed_episodes += sum(map(len, lengths)) * outcome.reused
            self.spooled_bytes += outcome.part.nbytes
            if not sized and not request.compress and self.spooled_bytes >= ROUND_BYTES // 8:
                check_room(transaction.path, self.spooled_bytes * meter.remaining_per_done)
                sized = True
            batch.append((group, outcome))
            staged.append(job)
            batch_bytes += outcome.part.nbytes
            if batch_bytes >= self._round_bytes(workers) and job is not jobs[-1]:
                self._round(batch, admission, workers, last=False)
                for done in staged:
                    disk.remove(done.folder)
                batch, staged, batch_bytes = [], [], 0
        self._round(batch, admission, workers, last=True)

    def _spool_jobs(self, groups: Sequence[Sequence[PlannedTask]]) -> list[SpoolJob]:
        """The jobs, with the scratch folder cleared of all but their finished spools."""
        request, scratch = self._request, self._transaction.scratch
        jobs = [
            SpoolJob(
                [work.task for work in group],
                request.options,
                request.skip_bad,
                scratch / joint_hash(f"{work.source} {work.fingerprint}" for work in group),
            )
            for group in groups
        ]
        useful = {job.folder.name for job in jobs}
        for name in os.listdir(scratch):
            if name not in useful or not (scratch / name / OUTCOME).exists():
                disk.remove(scratch / name)
        return jobs

    def _round_bytes(self, workers: Workers) -> int:
        manifest = self._transaction.manifest
        if manifest is None:
            # The first round chooses the fields, so it must not depend on the workers.
            return ROUND_BYTES
        arrays = manifest.arrays.values()
        rewritten = sum(array.rows % array.shard_bytes for array in arrays)
        return max(round_bytes(workers), _NEW_PER_REWRITTEN * rewritten)

    def _round(
        self, batch: Sequence[Done], admission: Admission, workers: Workers, last: bool
    ) -> None:
        transaction, tally = self._transaction, self._tally
        chosen = admission.admit(batch)
        if not tally.num_episodes:
            if last and not transaction.base:
                raise nothing_to_store(self._plan, self._request.options, tally)
            return
        if transaction.manifest is None:
            schema, compress = admission.schema, self._request.compress
            transaction.manifest = empty_store(schema, compress, self._plan.fps)
            if compress and not compressed_fields(schema, compress):
                text = "No field has 1 KiB a step, so none is compressed"
                tally.notes.add(Note(text, warning=True))
        tally.complete = last
        Staging(transaction, workers.write).add(chosen, self._history() if last else {})
        if last:
            base = transaction.base
            fps = self._plan.fps if base is None or base.fps == self._plan.fps else None
            transaction.manifest = replace(transaction.manifest, fps=fps)
        transaction.checkpoint(
            {"identity": self._identity(tally.tasks_done), "tally": tally.to_json()}
        )

    def _history(self) -> dict[str, list[object]]:
        report, base, failed = self._report(), self._transaction.base, set(self._tally.failed_tasks)
        account = {
            "replaytool": VERSION,
            "first_episode": base.num_episodes if base else 0,
            "sources": [
                {"path": str(source.path), "format": source.format, "episodes": count}
                for source, count in zip(self._plan.sources, self._tally.per_source, strict=True)
            ],
            "options": asdict(self._request.options),
            **{key: getattr(report, key) for key in ("num_steps", "notes", "warnings", "skipped")},
        }
        whole = [work.fingerprint for number, work in enumerate(self._work) if number not in failed]
        return {layout.ACCOUNTS: [account], layout.FINGERPRINTS: list(whole)}

    def _report(self) -> Report:
        return self._tally.report(self._transaction.path, (s.format for s in self._plan.sources))


def nothing_to_store(plan: Plan, options: Options, tally: Tally) -> ReplayError:
    where = ", ".join(str(source.path) for source in plan.sources)
    if tally.skipped:
        return ReplayError(f"{where}: no replay is sound. The first: {tally.skipped[0]}")
    told = tally.notes.lines(warnings=True)
    if options.policy:
        told += tally.notes.lines(warnings=False)  # one of them lists the policies
    filtered = options.include or options.exclude or options.policy
    remedy = "Loosen --include, --exclude or --policy" if filtered else "Give other replays"
    return ReplayError(" ".join([f"{where}: gives no episode.", *told, f"{remedy}."]))
