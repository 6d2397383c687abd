"""Deciding where a conversion starts, and saving checkpoints to resume from.

A conversion starts from nothing, after the episodes of the store that it appends to, or at the
checkpoint of an interrupted run. A checkpoint is used only if the tasks that it covers, and the
options, are the same as before. `run` calls `begin`, and the pipeline saves a checkpoint after each
round of work.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from replaytool.conversion.plan import Plan, PlannedTask, joint_hash, recipes_text
from replaytool.conversion.report import Notes, Tally
from replaytool.conversion.request import Request
from replaytool.conversion.schema_merge import SchemaMerger
from replaytool.layout.manifest import FINGERPRINTS, Manifest, read_manifest
from replaytool.layout.shards import check_files
from replaytool.layout.tables import Tables, checked_tables
from replaytool.schema import Kind, Schema
from replaytool.sources.base import Note
from replaytool.store.codec_selection import Codecs
from replaytool.store.transaction import Journal, Transaction, check_output
from replaytool.version import VERSION


@dataclass
class ResumeState:
    """Everything that a conversion starts from.

    Attributes:
        tasks: The plan's tasks, without those whose episodes the store already has.
        tally: The totals so far. Its `tasks_done` says how many of `tasks` are finished.
        merger: The schemas that episodes are converted to.
        codecs: The codec rules, including those that the sources or the store imply.
        base: The manifest of the store that is appended to, if any.
        tables: The episode tables of everything written so far, whether published or only staged.
        resumed_episodes: The number of episodes that the checkpoint holds.
        unchanged: The episode ids of the tasks that an append does not need to read.
    """

    tasks: list[PlannedTask]
    tally: Tally
    merger: SchemaMerger
    codecs: Codecs
    base: Manifest | None = None
    tables: Tables | None = None
    resumed_episodes: int = 0
    unchanged: Sequence[str] = ()


class Checkpoints:
    """Builds the record that a checkpoint saves, and checks whether a saved one can be resumed."""

    def __init__(self, plan: Plan, request: Request, start: ResumeState) -> None:
        self._request = request
        self._start = start
        sources = [(source.path, source.format.name) for source in plan.sources]
        recipes = recipes_text(plan)
        self._hash = hashlib.blake2b(ascii((VERSION, start.codecs, sources, recipes)).encode())
        self._num_hashed = 0
        self._whole_plan = joint_hash(planned.fingerprint for planned in start.tasks)

    def progress(self) -> dict[str, Any]:
        """Return the current state as JSON values, for the transaction to save."""
        tally = self._start.tally
        schemas = self._start.merger.schemas
        identity = self._identity(tally, schemas)
        return {"identity": identity, "tally": tally.to_json(), "schemas": schemas}

    def restored(self, progress: Any) -> ResumeState | None:
        """Return the state that a checkpoint saved, or None if this run cannot continue from it."""
        start = self._start
        try:
            tally = Tally.from_json(progress["tally"])
            schemas = tuple(map(_schema_from_json, progress["schemas"]))
        except (KeyError, TypeError):
            return None
        is_same_work = progress.get("identity") == self._identity(tally, schemas)
        has_new_tasks = tally.complete and tally.tasks_done != len(start.tasks)
        may_no_longer_skip = tally.skipped and not self._request.skip_bad
        if not is_same_work or has_new_tasks or may_no_longer_skip:
            return None
        merger = replace(start.merger, schemas=schemas)
        return replace(start, tally=tally, merger=merger, resumed_episodes=tally.num_episodes)

    def _identity(self, tally: Tally, schemas: Sequence[Schema]) -> str:
        """Return a hash that two runs share only if their finished tasks give the same store."""
        for planned in self._start.tasks[self._num_hashed : tally.tasks_done]:
            self._hash.update(planned.fingerprint.encode())
        self._num_hashed = tally.tasks_done
        identity = self._hash.hexdigest()
        if schemas and not self._start.merger.is_fixed:
            # Any task may have caused a merged schema, even one that is not finished yet.
            identity += self._whole_plan
        return identity


def begin(plan: Plan, request: Request, transaction: Transaction | None) -> ResumeState:
    """Check the output, and return the state to start from, using a checkpoint if possible.

    A dry run has no transaction, and never resumes.
    """
    if transaction is None:
        if check_output(request.output, request.overwrite, request.append) and request.append:
            base = read_manifest(request.output)
            for array in base.arrays.values():
                check_files(request.output, array, base.store_id)
            return fresh_state(plan, request, checked_tables(request.output, base))
        return fresh_state(plan, request, None)
    journal = transaction.journal()
    if journal and not request.append and transaction.is_published(journal.manifest):
        finished = _restored(journal, plan, request, fresh_state(plan, request, None))
        if finished:  # the earlier run published its store, and died before cleaning up
            transaction.manifest = journal.manifest
            return finished
    transaction.begin()
    start = fresh_state(plan, request, transaction.tables() if transaction.base else None)
    if journal:
        resumed = _restored(journal, plan, request, start)
        if resumed and transaction.resume(journal):
            resumed.tables = transaction.tables()
            return resumed
        text = (
            "An interrupted conversion could not be resumed, because its sources, options or "
            "work files have changed, so this one started from the beginning"
        )
        if request.options.edits.steps:
            text = (
                "An interrupted conversion was not resumed, because its steps may have been chosen "
                "by another function, so this one started from the beginning"
            )
        start.tally.notes.add(Note(text, code="not-resumed"))
    transaction.forget()
    return start


def fresh_state(plan: Plan, request: Request, published: Tables | None) -> ResumeState:
    """Return the state for starting without a checkpoint.

    `published` holds the tables of the store that is appended to, or is None for a new store.
    """
    options = request.options
    tally = Tally([0] * len(plan.sources), notes=Notes(plan.notes))
    if published is None:
        lossy = {name: codec for name, codec in plan.lossy_codecs.items() if options.needs(name)}
        codecs = request.codecs.inheriting(lossy)
        return ResumeState(plan.tasks, tally, SchemaMerger(plan.optional, options.fields), codecs)
    # A task whose fingerprint the store has is unchanged, and does not need to be read.
    converted = set(published.lines(FINGERPRINTS))
    known = [planned.task for planned in plan.tasks if planned.fingerprint in converted]
    unchanged = [
        episode for task in known for episode in task.episodes or () if options.wants(episode)
    ]
    tally.already_present = len(unchanged)
    if unlisted := sum(task.episodes is None for task in known):
        tally.notes.add(
            Note.counted(
                "unchanged-files",
                unlisted,
                "file was not read again, because the store already has all its episodes",
                "files were not read again, because the store already has all their episodes",
            )
        )
        # Any glob might match an id in those files, so none may be reported as unmatched.
        tally.matched = [*options.include, *options.exclude]
    tasks = [planned for planned in plan.tasks if planned.fingerprint not in converted]
    schemas = (published.manifest.schema,)
    merger = SchemaMerger(
        plan.optional, options.fields, schemas, is_fixed=True, appends_to=request.output
    )
    codecs = request.codecs.following(published.manifest)
    return ResumeState(
        tasks, tally, merger, codecs, published.manifest, published, unchanged=unchanged
    )


def _restored(
    journal: Journal, plan: Plan, request: Request, start: ResumeState
) -> ResumeState | None:
    return Checkpoints(plan, request, start).restored(journal.progress)


def _schema_from_json(saved: dict[str, Any]) -> Schema:
    return {name: Kind(dtype, tuple(shape)) for name, (dtype, shape) in saved.items()}
