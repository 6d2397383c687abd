"""Reading all the sources once, without writing, to find their merged schema.

A conversion restarts whenever it meets episodes whose dtypes or optional fields must be merged with
those of earlier ones (see `schema_merge`). If many fields differ, that could take a restart for
each. So after a few restarts, `run` calls `scan_schemas` to find all the differences at once.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from replaytool.conversion.jobs import SpoolJob
from replaytool.conversion.plan import Plan, group_tasks
from replaytool.conversion.request import Request
from replaytool.conversion.schema_merge import SchemaChanged, SchemaMerger
from replaytool.conversion.workers import start_workers
from replaytool.schema import Schema


@dataclass
class _ScanJob:
    """A job that reads some tasks, and returns the schemas of their episodes."""

    job: SpoolJob

    def __call__(self, tick: Callable[[int], None] = lambda steps: None) -> list[Schema]:
        job = self.job
        while True:
            try:
                return [table.schema for table in job(tick).spooled.tables]
            except SchemaChanged as change:
                # The blocks of one episode differ. Only this job has to start again for that.
                job = replace(job, merger=job.merger.with_schemas(*change.args))


def scan_schemas(plan: Plan, request: Request, merger: SchemaMerger) -> SchemaMerger:
    """Read every task, and return the merger with the merged schemas that they need."""
    jobs = []
    for group in group_tasks(plan.tasks):
        tasks = [planned.task for planned in group]
        # Bad episodes are left for the conversion itself to report.
        jobs.append(_ScanJob(SpoolJob(tasks, request.options, merger, skip_bad=True)))
    with start_workers(request.jobs, len(jobs), request.executor, request.scheduler) as workers:
        schemas = [schema for result in workers.read(jobs, lambda steps: None) for schema in result]
    return merger.with_schemas(*merger.proposals(schemas))
