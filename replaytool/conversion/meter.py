"""Measuring how far a conversion has got."""

import itertools
from collections.abc import Callable, Sequence

from replaytool.conversion.jobs import SpoolJob
from replaytool.conversion.plan import PlannedTask
from replaytool.conversion.report import Progress


class Meter:
    """Progress, by steps where every task states them and by input bytes otherwise."""

    def __init__(
        self,
        work: Sequence[PlannedTask],
        groups: Sequence[Sequence[PlannedTask]],
        jobs: Sequence[SpoolJob],
        steps: int,
        report: Callable[[Progress], None],
    ) -> None:
        self._by_steps = all(item.task.steps is not None for item in work)
        self._weights = [sum(map(self._weight, group)) for group in groups]
        self._total = max(1, sum(map(self._weight, work)))
        self._before = self._done = self._total - sum(self._weights)
        self._jobs, self._finished, self._steps, self._report = jobs, 0, steps, report
        report(Progress(steps, self._done / self._total))

    def _weight(self, work: PlannedTask) -> int:
        return (work.task.steps or 0) if self._by_steps else work.input_bytes

    @property
    def remaining_per_done(self) -> float:
        return (self._total - self._done) / max(1, self._done - self._before)

    def advance(self, steps: int) -> None:
        self._done += self._weights[self._finished]
        self._finished += 1
        self._steps += steps
        self._report(Progress(self._steps, self._done / self._total))

    def tick(self) -> None:
        started = itertools.takewhile(lambda job: job.folder.exists(), self._jobs[self._finished :])
        running = sum(job.steps_read() for job in started)
        fraction = (self._done + running * self._by_steps) / self._total
        self._report(Progress(self._steps + running, min(fraction, 1.0)))
