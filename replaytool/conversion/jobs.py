"""A worker's job: reading a group of tasks into a spool on the shared disk."""

import json
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

from replaytool.conversion.report import Notes
from replaytool.conversion.schema_merge import SchemaMerger
from replaytool.conversion.transforms import events
from replaytool.errors import ArgumentError, BadReplayError
from replaytool.layout.checksums import crc32c
from replaytool.layout.manifest import ending_of
from replaytool.sources.base import Bad, End, Note, Options, Steps, Task
from replaytool.sources.errors import bad
from replaytool.store import disk
from replaytool.store.codec_selection import Codecs
from replaytool.store.spool import OpenEpisode, Spool, metadata_text
from replaytool.store.spooled import Spooled

OUTCOME = "outcome.json"
_TICK_SECONDS = 0.2


@dataclass
class Outcome:
    spooled: Spooled
    notes: list[Note]
    skipped: list[tuple[int, str]]  # the task's place in its group, and the reason
    matched: list[str]  # the globs that fitted an id
    reused: bool = False


@dataclass
class SpoolJob:
    """Running it again returns the saved outcome, which is how finished work survives a crash.

    With no folder it writes nothing, and its outcome only describes the episodes.
    """

    tasks: Sequence[Task]
    options: Options
    merger: SchemaMerger
    skip_bad: bool
    codecs: Codecs = field(default_factory=Codecs)
    folder: Path | None = None

    def __call__(self, tick: Callable[[int], None] = lambda steps: None) -> Outcome:
        """`tick` is told the steps so far, and raises if the job is to stop."""
        folder = self.folder
        if folder is not None:
            if saved := _saved(folder):
                return saved
            with disk.writing(folder):
                folder.mkdir(exist_ok=True)
        notes, skipped = Notes(), []
        with closing(Spool(folder, self.codecs)) as spool:
            for number, event in self._spool(spool, tick):
                if isinstance(event, Note):
                    notes.add(event)
                elif self.skip_bad:
                    skipped.append((number, event.reason))
                else:
                    raise BadReplayError(event.reason)
            outcome = Outcome(
                spool.seal(), list(notes), skipped, sorted(self.options.matched.copy())
            )
        if folder is not None:
            # Nothing is synced: after a power cut the checksum fails, and the work is done again.
            header = json.dumps([spool.checksum, outcome.notes, skipped, outcome.matched])
            text = f"{header}\n{outcome.spooled.to_json()}"
            disk.put(folder / OUTCOME, text.encode(), folder, sync=False)
        return outcome

    def _spool(self, spool: Spool, tick: Callable[[int], None]) -> Iterator[tuple[int, Note | Bad]]:
        steps, due = 0, time.monotonic() + _TICK_SECONDS
        for number, task in enumerate(self.tasks):
            begun: dict[str, OpenEpisode | None] = {}  # None for an episode that was refused
            for event in events(task, self.options, self.merger):
                if time.monotonic() > due:  # before writing, as reading may have taken long
                    tick(steps)
                    due = time.monotonic() + _TICK_SECONDS
                if isinstance(event, Steps | End):
                    try:
                        steps += _store(spool, begun, event, number)
                    except ArgumentError as error:
                        where = f"{task.files[0]}, episode {event.episode!r}"
                        reason = bad(where, error.cause, "Fix the file, or choose other --fields")
                        event = Bad(str(reason), [event.episode])
                if isinstance(event, Bad):
                    for name in event.episodes:
                        if episode := begun.get(name):
                            spool.discard(episode)
                        begun[name] = None
                if isinstance(event, Note | Bad):
                    yield number, event


def _store(
    spool: Spool, begun: dict[str, OpenEpisode | None], event: Steps | End, task: int
) -> int:
    """Hand an event to the spool. Returns how many steps it held."""
    episode = begun.get(event.episode)
    if episode is None and event.episode in begun:
        return 0
    if isinstance(event, Steps):
        before = episode.length if episode else 0
        begun[event.episode] = episode = spool.add(episode, event.fields)
        return episode.length - before
    if episode is not None:
        metadata = metadata_text(event.metadata)
        ending = ending_of(event.terminated, event.truncated)
        settled = spool.finalize(episode, event.final)
        spool.finish(settled, event.episode, ending, metadata, task)
        del begun[event.episode]
    return 0


def _saved(folder: Path) -> Outcome | None:
    try:
        header, _, body = (folder / OUTCOME).read_text("utf-8").partition("\n")
        expected, notes, skipped, matched = json.loads(header)
        spooled, checksum = Spooled.from_json(body), 0
        if any(Path(path).parent != folder for path in spooled.files):
            return None  # the work folder was moved
        for path in spooled.files:
            with open(path, "rb") as file:
                while data := file.read(1 << 20):
                    checksum = crc32c(data, checksum)
    except (OSError, ValueError, KeyError, TypeError):
        return None
    if checksum != expected:
        return None
    return Outcome(spooled, [Note(*n) for n in notes], list(map(tuple, skipped)), matched, True)
