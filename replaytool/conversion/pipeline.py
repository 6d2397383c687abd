"""The main loop of a conversion, which carries out a plan in rounds.

Workers read the sources into spools, which are temporary files of episodes. When enough has been
spooled, a round ends: its episodes are filtered and copied into shards (the files that hold the
store's arrays), a checkpoint is saved, and the spools are deleted. Rounds limit both the temporary
disk space and the work that a crash can lose. The store is staged in a work folder, and appears at
the output path only with the commit after the last round. `run` creates one `Conversion` for each
attempt.
"""

import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from replaytool import interrupts
from replaytool.conversion.edits.summary import edit_notes, unmatched_text_notes
from replaytool.conversion.episode_filter import EpisodeFilter, FinishedJob
from replaytool.conversion.estimate import (
    SizeProbe,
    declared_counts,
    raw_bytes,
    size_advice,
    space_needed,
    space_problem,
)
from replaytool.conversion.jobs import OUTCOME, SpoolJob
from replaytool.conversion.plan import Plan, PlannedTask, group_tasks, joint_hash, recipes_text
from replaytool.conversion.progress import ProgressTracker
from replaytool.conversion.report import (
    Estimate,
    Notes,
    Progress,
    Report,
    already_present_note,
    nothing_to_store,
    warn_of_unmatched_globs,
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
from replaytool.sources.infer.sampling import recipes_to_json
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
# Every round rewrites each array's last, partly filled shard. To keep that cost small, a round adds
# at least this many new bytes for each byte that it rewrites.
_NEW_PER_REWRITTEN = 4


class Conversion:
    """One attempt at carrying out a plan.

    Without a transaction it is a dry run, which makes all the same decisions and writes nothing.
    """

    def __init__(
        self, plan: Plan, request: Request, start: ResumeState, transaction: Transaction | None
    ) -> None:
        self.spooled_bytes = 0
        self._plan = plan
        self._recipes_text = recipes_text(plan)
        self._request = request
        self._start = start
        self._tally = start.tally
        self._transaction = transaction
        self._filter = EpisodeFilter(plan, request, start)
        self._checkpoints = Checkpoints(plan, request, start)
        self._remaining = start.tasks[start.tally.tasks_done :]
        self._probe = SizeProbe(self._remaining, request.options, start.merger)
        self._advice: Note | None = None
        self._description = Description()
        self._base_description = (
            Tables(request.output, start.base).description if start.base else Description()
        )
        self._resumed_episodes = start.resumed_episodes
        self._frame_rates = [planned.task.fps for planned in plan.tasks if not planned.task.problem]
        if start.base:
            self._frame_rates.append(start.base.fps)

    def run(self) -> Report:
        """Read the remaining tasks, commit the store, and return the report.

        Raises `SchemaChanged` if the conversion has to start again with a merged schema.
        """
        request = self._request
        transaction = self._transaction
        size = None
        codec_bytes: dict[str, int] = {}
        if not self._tally.complete:
            groups = list(group_tasks(self._remaining))
            jobs = self._spool_jobs(groups)
            scratch = transaction.scratch if transaction else None
            with start_workers(
                request.jobs, len(jobs), request.executor, request.scheduler, scratch
            ) as workers:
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
        notes = self._tally.all_notes()
        if self._advice:
            notes.add(self._advice)
        formats = [source.format.name for source in self._plan.sources]
        report = self._tally.report(request.output, formats, notes)
        return replace(
            report, estimate=size, codec_bytes=codec_bytes, resumed_episodes=self._resumed_episodes
        )

    def _spool_jobs(self, groups: Sequence[Sequence[PlannedTask]]) -> list[SpoolJob]:
        """Return a job for each group, and delete any scratch files that no job can reuse."""
        request = self._request
        merger = self._start.merger
        codecs = self._start.codecs
        scratch = self._transaction.scratch if self._transaction else None
        settings = joint_hash([VERSION, repr(merger), repr(codecs), *self._recipes_text])

        def folder(group: Sequence[PlannedTask]) -> Path | None:
            """Name a job's folder after all that affects its result, so a later run can find it."""
            if scratch is None:
                return None
            names = [settings, *(f"{planned.source} {planned.fingerprint}" for planned in group)]
            return scratch / joint_hash(names)

        jobs = []
        for group in groups:
            tasks = [planned.task for planned in group]
            jobs.append(
                SpoolJob(tasks, request.options, merger, request.skip_bad, codecs, folder(group))
            )
        if scratch is not None:
            job_folders = {job.folder for job in jobs}
            for path in list(scratch.iterdir()):
                if path not in job_folders or not (path / OUTCOME).exists():
                    disk.remove(path)
        return jobs

    def _rounds(
        self, groups: Sequence[Sequence[PlannedTask]], jobs: Sequence[SpoolJob], workers: Workers
    ) -> Iterator[list[Admitted]]:
        """Run the jobs, and yield the episodes to store from each round.

        A round's spools are deleted when the caller asks for the next round.
        """
        request = self._request
        tally = self._tally
        is_size_checked = self._check_declared_size(workers)
        tracker = ProgressTracker(
            self._start.tasks, tally.tasks_done, tally.num_steps, request.on_progress
        )
        batch: list[FinishedJob] = []
        spool_folders: list[Path] = []
        batch_bytes = 0
        for group, job, outcome in zip(groups, jobs, workers.read(jobs, tracker.tick), strict=True):
            self._filter.check_schemas(outcome)
            lengths = [table.records["length"] for table in outcome.spooled.tables]
            tracker.advance(group, sum(int(column.sum()) for column in lengths))
            if outcome.reused:
                self._resumed_episodes += sum(map(len, lengths))
            self.spooled_bytes += outcome.spooled.nbytes
            if not is_size_checked and lengths and self.spooled_bytes >= ROUND_BYTES // 8:
                self._check_extrapolated_size(outcome.spooled.tables[0].schema, tracker)
                is_size_checked = True
            batch.append((group, outcome))
            if job.folder:
                spool_folders.append(job.folder)
            batch_bytes += outcome.spooled.nbytes
            if batch_bytes >= self._next_round_bytes(workers) and job is not jobs[-1]:
                yield self._filter.admit(batch)
                for folder in spool_folders:
                    disk.remove(folder)
                batch = []
                spool_folders = []
                batch_bytes = 0
        admitted = self._filter.admit(batch)
        self._finish_reading()
        yield admitted

    def _next_round_bytes(self, workers: Workers) -> int:
        """Return how many bytes to spool before the current round ends."""
        if not self._filter.catalog.schema:
            # The first round chooses the schema, which must not depend on the number of workers.
            return ROUND_BYTES
        manifest = self._transaction.manifest if self._transaction else None
        arrays = manifest.arrays.values() if manifest else []
        rewritten = sum(
            array.rows % array.shard_rows * array.row_bytes // array.codec.typical_compression
            for array in arrays
        )
        return max(_round_bytes(workers), _NEW_PER_REWRITTEN * rewritten)

    def _finish_reading(self) -> None:
        """Make the checks and notes that need every task to have been read."""
        tally = self._tally
        options = self._request.options
        tally.complete = True
        warn_of_unmatched_globs(options, tally)
        if tally.num_episodes or tally.edited:
            # These come first, because the printed summary has room for only a few notes.
            tally.notes = Notes([*edit_notes(options.edits, tally.edited), *tally.notes])
        if not tally.num_episodes:
            if self._start.base is None:
                raise nothing_to_store(self._request.sources, options, tally)
            return
        if self._start.base is None:  # an append may well bring only some of the texts
            for note in unmatched_text_notes(options.edits, {*options.matched, *tally.matched}):
                tally.notes.add(note)
        earlier = self._base_description if self._start.base else None
        common, dropped = self._plan.description(options, earlier)
        self._description = common.fitting(self._filter.catalog.schema)
        if dropped:
            text = (
                "Some of the store's metadata was left out, because it is not the same for all "
                f"episodes: {list_some(dropped, 8)}"
            )
            tally.notes.add(Note(text, code="metadata-differs"))
        rates = [f"{rate:g}" if rate else "unknown" for rate in dict.fromkeys(self._frame_rates)]
        if len(rates) > 1:
            text = (
                "The store has no frame rate, because the episodes' frame rates differ "
                f"({list_some(rates, 8)})"
            )
            tally.notes.add(Note(text, code="frame-rates-differ"))

    def _stage(self, admitted: list[Admitted], transaction: Transaction, staging: Staging) -> None:
        """Copy a round's episodes into the staged store, and save a checkpoint."""
        schema = self._filter.catalog.schema
        transaction.manifest = transaction.manifest or empty_store(schema, self._start.codecs, None)
        staging.add(admitted, self._history() if self._tally.complete else {})
        if self._tally.complete:
            transaction.manifest = replace(transaction.manifest, fps=joint_fps(self._frame_rates))
        transaction.checkpoint(self._checkpoints.progress())

    def _history(self) -> dict[str, list[object]]:
        """Return the lines that the last round adds to the store's history tables."""
        # A task in which something was skipped gets no fingerprint, so an append reads it again.
        # The same goes for one that a steps function has cut, since the next function may differ.
        failed = set(self._tally.failed_tasks)
        fingerprints: list[object] = [
            planned.fingerprint
            for number, planned in enumerate(self._start.tasks)
            if number not in failed and not self._request.options.edits.steps
        ]
        descriptions: list[object] = []
        if self._description != self._base_description:
            descriptions.append(self._description.to_json())
        return {
            CONVERSION_LOG: [self._log_entry()],
            FINGERPRINTS: fingerprints,
            DESCRIPTIONS: descriptions,
        }

    def _log_entry(self) -> dict[str, Any]:
        """Return the record of this conversion that `stats` shows."""
        tally = self._tally
        base = self._start.base
        notes = tally.all_notes()
        notes.add(already_present_note(tally.already_present))
        recipes = self._plan.recipes
        sources = [
            (path, format.name, count, is_subset, recipes_to_json(recipes.get(path, {})))
            for (path, format, is_subset), count in zip(
                self._plan.sources, tally.per_source, strict=True
            )
        ]
        return history.log_entry(
            base.num_episodes if base else 0,
            sources,
            self._request.options.to_json(),
            tally.num_steps,
            notes.lines(warnings=False),
            notes.lines(warnings=True),
            tally.skipped,
            [asdict(message) for message in notes.messages()],
            self._filter.spans,
        )

    def _check_declared_size(self, workers: Workers) -> bool:
        """Check the disk space before reading, if every task declares its number of steps.

        Return whether the check could be made.
        """
        counts = declared_counts(self._remaining)
        if counts is None:
            return False
        schema = self._probe.first_schema()
        if not schema:
            return False
        steps, episodes = counts
        size = self._probe.size(schema, steps, self._start.codecs)
        needed = space_needed(size, steps, self._remaining, _round_bytes(workers))
        if self._transaction:  # an earlier run's spools are reused, and need no more space
            needed -= sum(map(os.path.getsize, self._transaction.scratch.rglob("*")))
        self._check_space(needed)
        compressed = None if self._is_raw(schema) else size.stored
        self._request.on_estimate(
            Estimate(episodes, steps, schema, raw_bytes(schema, steps), compressed)
        )
        self._advise(schema, steps)
        return True

    def _check_extrapolated_size(self, schema: Schema, tracker: ProgressTracker) -> None:
        """Check the disk space, assuming that the remaining tasks are like the finished ones."""
        remaining_steps = round(tracker.new_steps * tracker.remaining_per_done)
        self._check_space(self._probe.size(schema, remaining_steps, self._start.codecs).stored)
        self._advise(schema, tracker.new_steps + remaining_steps)

    def _is_raw(self, schema: Schema) -> bool:
        """Return whether every field is stored uncompressed."""
        encodings = self._start.codecs.encodings(schema).values()
        return all(encoding.codec.is_plain for encoding in encodings)

    def _advise(self, schema: Schema, steps: int) -> None:
        """Warn if the store will be very large and the user has chosen no codec."""
        if self._start.codecs == Codecs():
            self._advice = size_advice(self._probe, schema, steps, self._remaining)
        if self._advice:
            self._request.on_advice(self._advice.sentence())

    def _check_space(self, needed: float) -> None:
        """Raise if the disk is too small. A dry run warns of that at its end instead."""
        problem = space_problem(self._request.output, needed)
        if problem and self._transaction:
            raise ReplayError(f"{problem}.")

    def _final_size(self, workers: Workers) -> tuple[Estimate, dict[str, int]]:
        """Return a dry run's estimate, and the store's size under each codec."""
        tally = self._tally
        schema = self._filter.catalog.schema
        steps = tally.num_steps
        size = self._probe.size(schema, steps, self._start.codecs)
        needed = space_needed(size, steps, self._remaining, _round_bytes(workers))
        if problem := space_problem(self._request.output, needed):
            tally.notes.add(Note(problem, warning=True, code="disk-too-small"))
        sizes = self._probe.by_codec(schema, steps)
        compressed = sizes.get("zstd", size.stored) if self._is_raw(schema) else size.stored
        estimate = Estimate(tally.num_episodes, steps, schema, raw_bytes(schema, steps), compressed)
        return estimate, {"chosen": size.stored} | sizes


def _round_bytes(workers: Workers) -> int:
    """Return the usual size of a round, which gives each worker about one shard to write."""
    return ROUND_BYTES * max(2, workers.size) // 2
