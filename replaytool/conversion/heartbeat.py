"""Heartbeat files, which track a conversion's running jobs and let the parent cancel them.

A cluster cannot stop a job that has started, or even say whether it has started. So each job
creates a file in a shared folder before it writes anything, and regularly rewrites it with its step
count. The parent process adds these counts up to show progress. To cancel the jobs, it renames the
folder, which makes every job's next heartbeat fail. Only `workers` uses this.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from replaytool import system
from replaytool.errors import DiskError
from replaytool.store import disk

# A worker that died leaves its heartbeat file behind, so waiting for the file needs a limit.
_CLOSE_TIMEOUT_SECONDS = 60


@dataclass(frozen=True)
class Heartbeats:
    """The folder that holds one heartbeat file for each running job."""

    folder: Path

    @classmethod
    def open(cls, scratch: Path) -> "Heartbeats":
        """Create a new heartbeat folder inside the conversion's scratch folder."""
        heartbeats = cls(disk.unique_path(scratch))
        with disk.writing(heartbeats.folder):
            heartbeats.folder.mkdir()
        return heartbeats

    @property
    def _closed(self) -> Path:
        """The name that the folder has after `close` has renamed it."""
        return self.folder.with_suffix(".closed")

    @contextmanager
    def running(self) -> Iterator[Callable[[int], None]]:
        """Keep a heartbeat file for one job while the block runs.

        The block gets a function that records the job's step count. That function raises
        `DiskError` once the parent has called `close`, which stops the job.
        """
        file = disk.unique_path(self.folder)

        def tick(steps: int) -> None:
            with disk.writing(file):
                try:
                    file.write_text(str(steps))
                except FileNotFoundError:
                    # A cancelled job gets here too, but nobody reads a cancelled job's error.
                    raise DiskError(
                        f"{self.folder.parent}: a worker cannot see this folder. Put the sources "
                        "and the output on a file system that every worker has at the same path."
                    ) from None

        tick(0)
        try:
            yield tick
        finally:
            for folder in (self.folder, self._closed):
                with suppress(OSError):
                    disk.remove(folder / file.name)

    def steps(self) -> int:
        """Return the number of steps that the running jobs have read so far."""
        total = 0
        for file in self.folder.glob("*"):
            with suppress(OSError, ValueError):
                total += int(file.read_text())
        return total

    def close(self, has_unfinished_jobs: Callable[[], bool]) -> None:
        """Cancel the running jobs, prevent new ones from starting, and wait until they stop."""
        deadline = time.monotonic() + _CLOSE_TIMEOUT_SECONDS
        with suppress(OSError):
            system.retry_if_locked(lambda: self.folder.rename(self._closed))
            while (
                any(self._closed.iterdir())
                and has_unfinished_jobs()
                and time.monotonic() < deadline
            ):
                time.sleep(0.01)
            disk.remove(self._closed)
