"""Where a run starts: afresh, after what a store already has, or at an earlier run's checkpoint."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from replaytool.conversion.plan import Plan, PlannedTask, joint_hash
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
    """`base` is the store that is appended to, and `tables` are those of all there is so far."""

    tasks: list[PlannedTask]
    tally: Tally
    merger: SchemaMerger
    codecs: Codecs
    base: Manifest | None = None
    tables: Tables | None = None
    resumed_episodes: int = 0
    unchanged: Sequence[str] = ()  # ids of the tasks that were passed over


class Checkpoints:
    """What a run saves after each round, and whether a later run may carry on from it."""

    def __init__(self, plan: Plan, request: Request, start: ResumeState) -> None:
        self._request, self._start = request, start
        sources = [(source.path, source.format.name) for source in plan.sources]
        self._hash = hashlib.blake2b(ascii((VERSION, start.codecs, sources)).encode())
        self._hashed = 0
        self._whole_plan = joint_hash(planned.fingerprint for planned in start.tasks)

    def progress(self) -> dict[str, Any]:
        tally, schemas = self._start.tally, self._start.merger.schemas
        identity = self._identity(tally, schemas)
        return {"identity": identity, "tally": tally.to_json(), "schemas": schemas}

    def restored(self, progress: Any) -> ResumeState | None:
        start = self._start
        try:
            tally = Tally.from_json(progress["tally"])
            schemas = tuple(map(_schema, progress["schemas"]))
        except (KeyError, TypeError):
            return None
        same = progress.get("identity") == self._identity(tally, schemas)
        grown = tally.complete and tally.tasks_done != len(start.tasks)
        stricter = tally.skipped and not self._request.skip_bad
        if not same or grown or stricter:
            return None
        merger = replace(start.merger, schemas=schemas)
        return replace(start, tally=tally, merger=merger, resumed_episodes=tally.num_episodes)

    def _identity(self, tally: Tally, schemas: Sequence[Schema]) -> str:
        """Equal for two runs exactly if their first tasks give the same staged store."""
        for planned in self._start.tasks[self._hashed : tally.tasks_done]:
            self._hash.update(planned.fingerprint.encode())
        self._hashed = tally.tasks_done
        # What was learnt may be owed to any task, done or not.
        is_learnt = schemas and not self._start.merger.is_fixed
        return self._hash.hexdigest() + (self._whole_plan if is_learnt else "")


def begin(plan: Plan, request: Request, transaction: Transaction | None) -> ResumeState:
    """A dry run has no transaction, and so nothing to resume."""
    if transaction is None:
        if check_output(request.output, request.overwrite, request.append) and request.append:
            base = read_manifest(request.output)
            for array in base.arrays.values():
                check_files(request.output, array, base.store_id)
            return afresh(plan, request, checked_tables(request.output, base))
        return afresh(plan, request, None)
    journal = transaction.journal()
    if journal and not request.append and transaction.is_published(journal.manifest):
        done = _restored(journal, plan, request, afresh(plan, request, None))
        if done:  # that run died with only its tidying left to do
            transaction.manifest = journal.manifest
            return done
    transaction.begin()
    start = afresh(plan, request, transaction.tables() if transaction.base else None)
    if journal:
        if (resumed := _restored(journal, plan, request, start)) and transaction.resume(journal):
            resumed.tables = transaction.tables()
            return resumed
        start.tally.notes.add(
            Note("Started afresh: an unfinished run had other sources or options")
        )
    transaction.forget()
    return start


def afresh(plan: Plan, request: Request, published: Tables | None) -> ResumeState:
    options, tally = request.options, Tally([0] * len(plan.sources), notes=Notes(plan.notes))
    if published is None:
        codecs = request.codecs.inheriting(filter(options.needs, plan.jpeg_fields))
        return ResumeState(plan.tasks, tally, SchemaMerger(plan.optional, options.fields), codecs)
    # Sources that are unchanged since they entered the store are not even read.
    converted = set(published.lines(FINGERPRINTS))
    known = [planned.task for planned in plan.tasks if planned.fingerprint in converted]
    unchanged = [e for task in known for e in task.episodes or () if options.wants(e)]
    tally.already_present = len(unchanged)
    if unlisted := sum(task.episodes is None for task in known):
        tally.notes.add(Note("Files passed over, as the store has all their episodes", unlisted))
        tally.matched = [*options.include, *options.exclude]  # for all that is known
    tasks = [planned for planned in plan.tasks if planned.fingerprint not in converted]
    schemas = (published.manifest.schema,)
    merger = SchemaMerger(plan.optional, options.fields, schemas, True, request.output)
    codecs = request.codecs.following(published.manifest)
    return ResumeState(
        tasks, tally, merger, codecs, published.manifest, published, unchanged=unchanged
    )


def _restored(
    journal: Journal, plan: Plan, request: Request, start: ResumeState
) -> ResumeState | None:
    return Checkpoints(plan, request, start).restored(journal.progress)


def _schema(saved: dict[str, Any]) -> Schema:
    return {name: Kind(dtype, tuple(shape)) for name, (dtype, shape) in saved.items()}
