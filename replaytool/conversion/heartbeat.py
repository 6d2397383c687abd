"""Who is at work for a run, kept in files so that it holds on any executor.

A cluster cannot stop a job that has started, nor say whether it has. So each job signs a roll in
the shared folder before it writes, and carries on only while its entry is there.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from replaytool import system
from replaytool.errors import DiskError
from replaytool.store import disk

_PATIENCE_SECONDS = 60  # for a job whose worker may have died, and left its entry


@dataclass(frozen=True)
class Heartbeats:
    folder: Path

    @classmethod
    def open(cls, scratch: Path) -> "Heartbeats":
        roll = cls(disk.unique_path(scratch))
        with disk.writing(roll.folder):
            roll.folder.mkdir()
        return roll

    @property
    def _closed(self) -> Path:
        return self.folder.with_suffix(".closed")

    @contextmanager
    def signed(self) -> Iterator[Callable[[int], None]]:
        """For a job. Gives a function that notes its steps, and raises once the roll is closed."""
        entry = disk.unique_path(self.folder)

        def tick(steps: int) -> None:
            with disk.writing(entry):
                try:
                    entry.write_text(str(steps))
                except FileNotFoundError:  # nobody reads this if the run has stopped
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
                    disk.remove(folder / entry.name)

    def steps(self) -> int:
        """How many steps the running jobs have read."""
        total = 0
        for entry in self.folder.glob("*"):
            with suppress(OSError, ValueError):
                total += int(entry.read_text())
        return total

    def close(self, is_anyone_left: Callable[[], bool]) -> None:
        """Let no job start, and wait for those that have."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        with suppress(OSError):
            system.retry_if_locked(lambda: self.folder.rename(self._closed))
            while any(self._closed.iterdir()) and is_anyone_left() and time.monotonic() < deadline:
                time.sleep(0.01)
            disk.remove(self._closed)
