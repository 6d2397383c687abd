"""Measuring how far a conversion has got."""

from collections.abc import Callable, Sequence

from replaytool.conversion.plan import PlannedTask
from replaytool.conversion.report import Progress


class ProgressTracker:
    """Progress, by steps where every task states them and by input bytes otherwise."""

    def __init__(
        self,
        tasks: Sequence[PlannedTask],
        done: int,
        steps: int,
        report: Callable[[Progress], None],
    ) -> None:
        """`done` of the tasks gave `steps` in an earlier run."""
        self._by_steps = all(planned.task.steps is not None for planned in tasks)
        self._total = max(1, self._weight(tasks))
        self._before = self._done = self._total - self._weight(tasks[done:])
        self.new_steps = 0
        self._steps, self._report, self._shown = steps, report, Progress(0, 0.0)
        self.tick(0)

    def _weight(self, tasks: Sequence[PlannedTask]) -> int:
        return sum((each.task.steps or 0) if self._by_steps else each.input_bytes for each in tasks)

    @property
    def remaining_per_done(self) -> float:
        return (self._total - self._done) / max(1, self._done - self._before)

    def advance(self, tasks: Sequence[PlannedTask], steps: int) -> None:
        self._done += self._weight(tasks)
        self._steps += steps
        self.new_steps += steps
        self.tick(0)

    def tick(self, running: int) -> None:
        """`running` counts the steps of unfinished jobs. It falls when one finishes out of turn."""
        fraction = min((self._done + running * self._by_steps) / self._total, 1.0)
        steps = max(self._steps + running, self._shown.steps)
        self._shown = Progress(steps, max(fraction, self._shown.fraction))
        self._report(self._shown)
