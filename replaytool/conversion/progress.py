"""Measuring a conversion's progress, for the `on_progress` callback and the progress bar.

The pipeline updates a `ProgressTracker` while workers read, and after each finished job.
"""

from collections.abc import Callable, Sequence

from replaytool.conversion.plan import PlannedTask
from replaytool.conversion.report import Progress


class ProgressTracker:
    """Reports the steps read and the fraction done, neither of which ever decreases.

    The fraction is measured in steps if every task declares its number of steps, and otherwise in
    input bytes.
    """

    def __init__(
        self,
        tasks: Sequence[PlannedTask],
        done: int,
        steps: int,
        report: Callable[[Progress], None],
    ) -> None:
        """Start tracking `tasks`, of which an earlier run read the first `done`, with `steps`."""
        self._by_steps = all(planned.task.steps is not None for planned in tasks)
        self._total = max(1, self._weight(tasks))
        self._done = self._total - self._weight(tasks[done:])
        self._done_at_start = self._done
        self.new_steps = 0
        self._steps = steps
        self._report = report
        self._shown = Progress(0, 0.0)
        self.tick(0)

    def _weight(self, tasks: Sequence[PlannedTask]) -> int:
        """Return the amount of work in these tasks, in steps or in input bytes."""
        if self._by_steps:
            return sum(planned.task.steps or 0 for planned in tasks)
        return sum(planned.input_bytes for planned in tasks)

    @property
    def remaining_per_done(self) -> float:
        """The ratio of the remaining work to the work that this run has done."""
        return (self._total - self._done) / max(1, self._done - self._done_at_start)

    def advance(self, tasks: Sequence[PlannedTask], steps: int) -> None:
        """Record that these tasks are finished, and held this many steps."""
        self._done += self._weight(tasks)
        self._steps += steps
        self.new_steps += steps
        self.tick(0)

    def tick(self, running: int) -> None:
        """Report the progress, including the `running` steps that unfinished jobs have read.

        `running` drops when a job finishes before its turn, so the highest values so far are kept.
        """
        done = self._done + running if self._by_steps else self._done
        fraction = min(done / self._total, 1.0)
        steps = max(self._steps + running, self._shown.steps)
        self._shown = Progress(steps, max(fraction, self._shown.fraction))
        self._report(self._shown)
