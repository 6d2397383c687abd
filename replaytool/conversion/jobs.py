"""The job that a worker runs: reading a group of tasks into a spool.

A task is the work of reading one file, or one part of a dataset. A spool is a set of temporary
files in the work folder that hold the episodes until the pipeline copies them into the store. A
finished job saves its outcome beside its spool, so that a run that resumes after a crash need not
repeat it. Dry runs, `schema_scan` and `verify` run the same job without writing anything.
"""

import itertools
import json
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path

from replaytool.conversion.edits.stream import Edited, Stream
from replaytool.conversion.report import Notes, note_from_json
from replaytool.conversion.schema_merge import SchemaChanged, SchemaMerger
from replaytool.conversion.transforms import events
from replaytool.errors import ArgumentError, BadReplayError, ReplayError
from replaytool.layout.checksums import crc32c
from replaytool.layout.edits import NO_STEPS
from replaytool.layout.manifest import ending_of
from replaytool.schema import schema_of
from replaytool.sources.base import Bad, End, Note, Options, Steps, Task
from replaytool.sources.errors import bad
from replaytool.sources.files import reading_files
from replaytool.store import disk
from replaytool.store.codec_selection import Codecs
from replaytool.store.spool import OpenEpisode, Spool, metadata_text
from replaytool.store.spooled import Spooled
from replaytool.wording import short_repr

OUTCOME = "outcome.json"
_TICK_SECONDS = 0.2
# How far to read past a bad episode for a valid one. The error has to wait for this.
_LOOK_AHEAD_EVENTS = 64


class BadEpisodeError(BadReplayError):
    """Something is unusable, but other episodes are known to be valid, so `--skip-bad` helps."""


@dataclass
class Outcome:
    """The result of a `SpoolJob`.

    Attributes:
        spooled: The episodes that were read, and where their bytes are.
        notes: The notes that reading produced.
        skipped: For each bad item that was skipped, its task's position in the job, and the reason.
        matched: The `--include` and `--exclude` globs that matched an episode id.
        edited: What the edits did to each episode, with its task's position in the job.
        reused: Whether an earlier run had saved this outcome.
    """

    spooled: Spooled
    notes: list[Note]
    skipped: list[tuple[int, str]]
    matched: list[str]
    edited: list[tuple[int, Edited]]
    reused: bool = False


@dataclass
class SpoolJob:
    """A picklable job that reads some tasks and writes their episodes to a spool in `folder`.

    Running it again returns the saved outcome, which is how finished work survives a crash. If
    `folder` is None it writes nothing, and its outcome only describes the episodes.
    """

    tasks: Sequence[Task]
    options: Options
    merger: SchemaMerger
    skip_bad: bool
    codecs: Codecs = field(default_factory=Codecs)
    folder: Path | None = None

    def __call__(self, tick: Callable[[int], None] = lambda steps: None) -> Outcome:
        """Run the job, or load its outcome if an earlier run finished it.

        `tick` is called regularly with the number of steps read so far, and raises to stop the job.
        """
        folder = self.folder
        if folder is not None:
            if saved := _load_outcome(folder):
                return saved
            with disk.writing(folder):
                folder.mkdir(exist_ok=True)
        notes = Notes()
        skipped = []
        edited = []
        files = (file for task in self.tasks for file in task.files)
        with reading_files(files), closing(Spool(folder, self.codecs)) as spool:
            for number, event in self._spool(spool, tick):
                if isinstance(event, Bad):
                    skipped.append((number, event.reason))
                elif isinstance(event, Edited):
                    edited.append((number, event))
                elif event.warning and event.code:
                    notes.add(event._replace(source=self.tasks[number].name))
                else:
                    notes.add(event)
            # The set is copied first, because jobs in other threads may be adding to it.
            matched = sorted(self.options.matched.copy())
            outcome = Outcome(spool.seal(), list(notes), skipped, matched, edited)
        if folder is not None:
            # Nothing is synced: after a power cut the checksum fails, and the work is done again.
            header = json.dumps([spool.checksum, outcome.notes, skipped, matched, *edited])
            text = f"{header}\n{outcome.spooled.to_json()}"
            disk.put(folder / OUTCOME, text.encode(), folder, sync=False)
        return outcome

    def _spool(
        self, spool: Spool, tick: Callable[[int], None]
    ) -> Iterator[tuple[int, Note | Bad | Edited]]:
        """Write every task's episodes, and yield its other events with its position."""
        steps = 0
        next_tick = time.monotonic() + _TICK_SECONDS
        for number, task in enumerate(self.tasks):
            open_episodes: dict[str, OpenEpisode | None] = {}  # None marks a rejected episode
            # Episodes keep the order in which they began, even if an edit holds their steps back.
            orders: dict[str, int] = {}
            has_finished_episode = False
            # Without `closing`, an error's traceback would keep the format's files open.
            with closing(events(task, self.options, self.merger, self.folder)) as stream:
                for event in stream:
                    # Tick before writing, in case the job was cancelled during a slow read.
                    if time.monotonic() > next_tick:
                        tick(steps)
                        next_tick = time.monotonic() + _TICK_SECONDS
                    if isinstance(event, Steps | End):
                        try:
                            steps += _add_to_spool(spool, open_episodes, orders, event, number)
                        except ArgumentError as error:
                            event = _unstorable(task, event.episode, error)
                    if isinstance(event, End):
                        has_finished_episode = True
                        orders.pop(event.episode, None)
                    elif isinstance(event, Edited):
                        if event.span == NO_STEPS:
                            orders.pop(event.episode, None)
                        elif event.episode not in orders:
                            orders[event.episode] = spool.next_order()
                        if event.span or any(event.counts.values()):
                            yield number, event
                    elif isinstance(event, Bad):
                        if not self.skip_bad:
                            if has_finished_episode or _has_other_episode(stream, event):
                                raise BadEpisodeError(event.reason)
                            raise BadReplayError(event.reason)
                        for name in event.episodes:
                            if episode := open_episodes.get(name):
                                spool.discard(episode)
                            open_episodes[name] = None
                        yield number, event
                    elif isinstance(event, Note):
                        yield number, event


def _unstorable(task: Task, episode: str, error: ArgumentError) -> Bad:
    """Return the `Bad` event for an episode whose values the spool refused."""
    where = f"{task.files[0]}, episode {short_repr(episode)}"
    remedy = "Fix the file, or use --fields to leave out the field that is at fault"
    return Bad(str(bad(where, error.cause, remedy)), [episode])


def _has_other_episode(stream: Stream, failure: Bad) -> bool:
    """Return whether a task goes on, soon after a failure, with another episode's valid steps."""
    # The failure is what the user must hear about, so a later error may not replace it.
    with suppress(ReplayError, SchemaChanged):
        for event in itertools.islice(stream, _LOOK_AHEAD_EVENTS):
            if isinstance(event, Steps) and event.episode not in failure.episodes:
                schema_of(event.fields)  # raises if these steps cannot be stored either
                return True
    return False


def _add_to_spool(
    spool: Spool,
    open_episodes: dict[str, OpenEpisode | None],
    orders: dict[str, int],
    event: Steps | End,
    task: int,
) -> int:
    """Add steps to an episode in the spool, or end it. Return the number of steps added."""
    episode = open_episodes.get(event.episode)
    if episode is None and event.episode in open_episodes:
        return 0
    if isinstance(event, Steps):
        before = episode.length if episode else 0
        episode = spool.add(episode, event.fields, orders.get(event.episode))
        open_episodes[event.episode] = episode
        return episode.length - before
    if episode is not None:
        metadata = metadata_text(event.metadata)
        ending = ending_of(event.terminated, event.truncated)
        finalized = spool.finalize(episode, event.final)
        spool.finish(finalized, event.episode, ending, metadata, task)
        del open_episodes[event.episode]
    return 0


def _load_outcome(folder: Path) -> Outcome | None:
    """Return the outcome that an earlier run saved, or None if it or its spool is not intact."""
    try:
        header, _, body = (folder / OUTCOME).read_text("utf-8").partition("\n")
        expected, notes, skipped, matched, *edited = json.loads(header)
        spooled = Spooled.from_json(body)
        if any(Path(path).parent != folder for path in spooled.files):
            return None  # the work folder was moved
        checksum = 0
        for path in spooled.files:
            with open(path, "rb") as file:
                while data := file.read(1 << 20):
                    checksum = crc32c(data, checksum)
    except (OSError, ValueError, KeyError, TypeError):
        return None
    if checksum != expected:
        return None
    return Outcome(
        spooled,
        list(map(note_from_json, notes)),
        list(map(tuple, skipped)),
        matched,
        [(task, Edited(*event)) for task, event in edited],
        reused=True,
    )
