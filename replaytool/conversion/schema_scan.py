"""Reading everything once, to learn in one go what restarts would learn a field at a time."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from replaytool.conversion.jobs import SpoolJob
from replaytool.conversion.plan import Plan, grouped
from replaytool.conversion.request import Request
from replaytool.conversion.schema_merge import SchemaChanged, SchemaMerger
from replaytool.conversion.workers import start_workers
from replaytool.schema import Schema


@dataclass
class _SurveyJob:
    job: SpoolJob

    def __call__(self, tick: Callable[[int], None] = lambda steps: None) -> list[Schema]:
        job = self.job
        while True:
            try:
                return [table.schema for table in job(tick).spooled.tables]
            except SchemaChanged as within_an_episode:
                job = replace(job, merger=job.merger.learning(*within_an_episode.args))


def surveyed(plan: Plan, request: Request, merger: SchemaMerger) -> SchemaMerger:
    jobs = [
        _SurveyJob(SpoolJob([each.task for each in group], request.options, merger, skip_bad=True))
        for group in grouped(plan.tasks)
    ]
    with start_workers(request.jobs, len(jobs), request.executor, request.scheduler) as workers:
        schemas = [schema for found in workers.read(jobs, lambda steps: None) for schema in found]
    return merger.learning(*merger.proposals(schemas))
