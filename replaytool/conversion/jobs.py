"""A worker's job: reading a group of tasks into a spool on the shared disk."""

import json
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

from replaytool.conversion.events import events, unstorable
from replaytool.conversion.report import Notes
from replaytool.errors import ArgumentError, BadReplayError, DiskError
from replaytool.layout.checksums import crc32c
from replaytool.layout.manifest import ending_of
from replaytool.sources.base import Bad, End, Note, Options, Steps, Task
from replaytool.store import disk
from replaytool.store.spool import OpenEpisode, Spool, metadata_text
from replaytool.store.spooled import Spooled

OUTCOME = "outcome.json"
STEPS_READ = "steps"
STOP = "stop"
_HEARTBEAT_SECONDS = 0.2


class Stopped(Exception):
    """The conversion has failed elsewhere, so this job gave up."""


@dataclass
class Outcome:
    part: Spooled
    notes: list[Note]
    skipped: list[tuple[int, str]]  # the task's place in its group, and the reason
    reused: bool = False


@dataclass
class SpoolJob:
    """Running it again returns the saved outcome, which is how finished work survives a crash."""

    tasks: Sequence[Task]
    options: Options
    skip_bad: bool
    folder: Path

    def __call__(self, tick: Callable[[], None] = lambda: None) -> Outcome:
        if saved := self._saved():
            return saved
        if not self.folder.parent.is_dir():
            raise DiskError(
                f"{self.folder.parent}: a worker cannot see this folder. Put the sources and the "
                "output on a file system that every worker has at the same path."
            )
        with disk.writing(self.folder):
            self.folder.mkdir(exist_ok=True)
        notes, skipped = Notes(), []
        with closing(Spool(self.folder)) as spool:
            for number, event in self._spool(spool, tick):
                if isinstance(event, Note):
                    notes.add(event)
                elif self.skip_bad:
                    skipped.append((number, event.reason))
                else:
                    raise BadReplayError(event.reason)
            outcome = Outcome(spool.seal(), list(notes), skipped)
        # Nothing is synced: after a power cut the checksum fails, and the work is done again.
        text = f"{json.dumps([spool.checksum, outcome.notes, skipped])}\n{outcome.part.to_json()}"
        disk.put(self.folder / OUTCOME, text.encode(), self.folder, sync=False)
        return outcome

    def _spool(self, spool: Spool, tick: Callable[[], None]) -> Iterator[tuple[int, Note | Bad]]:
        steps, beat = 0, time.monotonic()
        for number, task in enumerate(self.tasks):
            drafts: dict[str, OpenEpisode | None] = {}  # None for an episode that was refused
            for event in events(task, self.options):
                if isinstance(event, Steps | End):
                    try:
                        steps += _store(spool, drafts, event, number)
                    except ArgumentError as error:
                        event = unstorable(task, event.episode, error)
                if isinstance(event, Bad):
                    for episode in event.episodes:
                        if draft := drafts.get(episode):
                            spool.discard(draft)
                        drafts[episode] = None
                if isinstance(event, Note | Bad):
                    yield number, event
                if time.monotonic() - beat > _HEARTBEAT_SECONDS:
                    self._heartbeat(steps)
                    tick()
                    beat = time.monotonic()

    def _heartbeat(self, steps: int) -> None:
        """Files carry progress one way and cancellation the other, whatever the executor."""
        if (self.folder.parent / STOP).exists() or not self.folder.exists():
            raise Stopped
        with suppress(OSError):
            (self.folder / STEPS_READ).write_text(str(steps))

    def steps_read(self) -> int:
        try:
            return int((self.folder / STEPS_READ).read_text())
        except (OSError, ValueError):
            return 0

    def _saved(self) -> Outcome | None:
        try:
            header, _, body = (self.folder / OUTCOME).read_text().partition("\n")
            expected, notes, skipped = json.loads(header)
            part, checksum = Spooled.from_json(body), 0
            if any(Path(path).parent != self.folder for path in part.files):
                return None  # the work folder was moved
            for path in part.files:
                with open(path, "rb") as file:
                    while data := file.read(1 << 20):
                        checksum = crc32c(data, checksum)
        except (OSError, ValueError, KeyError, TypeError):
            return None
        if checksum != expected:
            return None
        return Outcome(part, [Note(*n) for n in notes], list(map(tuple, skipped)), reused=True)


def _store(
    spool: Spool, drafts: dict[str, OpenEpisode | None], event: Steps | End, task: int
) -> int:
    """Hand an event to the spool. Returns how many steps it held."""
    draft = drafts.get(event.episode)
    if draft is None and event.episode in drafts:
        return 0
    if isinstance(event, Steps):
        before = draft.length if draft else 0
        drafts[event.episode] = draft = spool.add(draft, event.fields)
        return draft.length - before
    if draft is not None:
        metadata = metadata_text(event.metadata)
        ending = ending_of(event.terminated, event.truncated)
        spool.finish(spool.settled_copy(draft, event.final), event.episode, ending, metadata, task)
        del drafts[event.episode]
    return 0
