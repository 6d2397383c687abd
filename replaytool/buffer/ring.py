"""`Ring`, the storage behind `ReplayBuffer`: it adds, drops, reads and checkpoints steps.

Each step is a row, with a number that is never reused. Its small records are kept in memory, and
its large observations on disk. The files are divided into segments of consecutive rows. A step
refers only to data in its own segment and the one before, so older segments can be deleted.
"""

import gc
import os
import shutil
import time
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from replaytool.buffer import frames, processes, segments
from replaytool.buffer.appender import Appender, Checked
from replaytool.buffer.priorities import Priorities
from replaytool.buffer.segments import Segment
from replaytool.buffer.step_layout import PRIORITY, Layout, Steps
from replaytool.buffer.table import Table
from replaytool.buffer.timeline import Futures, Timeline
from replaytool.errors import (
    DamagedStoreError,
    ExistsError,
    ReplayError,
    ReplayWarning,
)
from replaytool.fields import Array, Sample
from replaytool.store import disk
from replaytool.store.lock import Lock
from replaytool.wording import counted

DEFAULT_CAPACITY = 1_000_000
CHECKPOINT_SECONDS = 30.0
SEGMENTS = 16  # how many segments the capacity is divided into
LEAST_SEGMENT_ROWS = 256
_PENDING_BYTES = 256 << 10  # frames are written once there are this many bytes of them

# The ring that is writing to each folder, by process and folder.
_writers: WeakValueDictionary[tuple[int, Path], "Ring"] = WeakValueDictionary()


def checkpoint_writer(path: Path) -> None:
    """Checkpoint this process's writer of a folder, if any, so that opening it shows every step."""
    if writer := _writers.get((os.getpid(), path)):
        with writer.mutex:
            if not writer.drop_lost_lock():
                writer.checkpoint()


class Ring:
    """The steps of a replay buffer, which are the rows from `first` up to `stop`.

    With no `capacity`, it keeps the one that the folder was saved with. A ring that `is_temporary`
    removes its folder when it is closed. The other arguments are those of `ReplayBuffer`.

    Attributes:
        mutex: The lock that a thread holds while it reads the records or changes the priorities.
            The methods that write take it themselves.
        metadata: JSON values that are saved with the steps, and become each episode's metadata.
        ignores_old_steps: Whether the folder's steps are still to be deleted, at the first write.
        stop: The number that the next row will get.
        origin: The value of `stop` when the buffer was last cleared, or 0.
        saved: The manifest of the last checkpoint that this ring made or loaded, if any.
        layout: The fields and record dtypes, or None until a step has been added.
        steps: The step records, by row. Like `states`, it exists only once there is a layout.
        states: The state records, each of which describes one observation.
        segments: The segments on disk, oldest first.
        priorities: The sum tree for prioritised sampling, or None if `alpha` is 0.
    """

    def __init__(
        self,
        path: Path,
        capacity: int | None,
        stack: int | None = 1,
        alpha: float = 0.0,
        resume: bool | None = True,
        is_temporary: bool = False,
    ) -> None:
        self.path = path
        self.alpha = alpha
        self.is_temporary = is_temporary
        self.mutex = processes.new_mutex()
        self.metadata: dict[str, Any] = {}
        self._explicit_capacity = capacity
        self._stack = stack
        self.ignores_old_steps = resume is False
        self._warns_of_old_steps = resume is None
        self._lock: Lock | None = None
        self._has_lost_folder = False
        self._creator = self._pid = os.getpid()
        checkpoint_writer(path)
        if resume is False:
            segments.read_manifest(path)  # only a real buffer may be emptied
            self._restore(None)
        else:
            self._load()
        if is_temporary:
            processes.close_when_child_exits(self)

    @property
    def first(self) -> int:
        """The number of the oldest row that has not been dropped."""
        return max(self._lowest_row, self.stop - self.capacity)

    def _load(self) -> None:
        """Load the last checkpoint, starting again if another process commits one meanwhile.

        After an error, the ring is as it was before.
        """
        before = dict(vars(self))  # loading replaces these objects, and changes none of them
        while True:
            saved = segments.read_manifest(self.path)
            try:
                self._restore(saved)
                return
            except BaseException as error:
                vars(self).update(before)
                # If the manifest has changed, a writer deleted an old file, which is not damage.
                if (
                    not isinstance(error, DamagedStoreError)
                    or segments.read_manifest(self.path) == saved
                ):
                    raise

    def _restore(self, saved: dict[str, Any] | None) -> None:
        """Reset the ring to the checkpoint with this manifest, or to empty if it is None."""
        if (
            saved is None
            and self.path.exists()
            and not (self.path / segments.MANIFEST).exists()
            and not (self.path.is_dir() and all(map(segments.is_own_file, os.listdir(self.path))))
        ):
            raise ExistsError(
                f"{self.path}: this path already exists, and is not a replay buffer. "
                "Choose a new path or an empty folder."
            )
        manifest: dict[str, Any] = saved or {
            "id": os.urandom(16).hex(),
            "first": 0,
            "stop": 0,
            "origin": 0,
        }
        self.saved = saved
        self.id = manifest["id"]
        self.capacity = self._explicit_capacity or int(manifest.get("capacity", DEFAULT_CAPACITY))
        self._lowest_row = int(manifest["first"])
        self.stop = int(manifest["stop"])
        self.origin = int(manifest["origin"])
        self.layout: Layout | None = None
        self.segments = [
            Segment.from_json(self.path, entry) for entry in manifest.get("segments", ())
        ]
        self.priorities = Priorities(self.capacity, self.alpha) if self.alpha else None
        self.metadata = manifest.get("metadata", {}) | self.metadata
        self._checkpoint_due = time.monotonic() + CHECKPOINT_SECONDS
        if saved:
            layout = Layout.from_json(saved["fields"])
            self._create_tables(layout, self.segments[0])
            self._read_records(layout)

    def _create_tables(self, layout: Layout, oldest: Segment) -> None:
        self._segment_rows = max(self.capacity // SEGMENTS, LEAST_SEGMENT_ROWS)
        self.steps = Table(layout.step, self.capacity + self._segment_rows, oldest.row)
        self.states = Table(layout.state, self.capacity + 4 * self._segment_rows, oldest.state)
        self._appender = Appender(layout, self.steps, self.states, self.capacity)
        self._timeline = Timeline(self.steps)
        self.layout = layout

    def _read_records(self, layout: Layout) -> None:
        """Read every segment's steps, states and priorities into memory."""
        first = self.first
        for segment in self.segments:
            steps = np.frombuffer(segment.logs["steps"].read_all(), layout.step).copy()
            # A step may be saved before the next one exists, so rebuild the forward links.
            steps["following"] = -1
            rows = self.steps.stop + np.arange(len(steps), dtype=np.int64)
            self.steps.extend(steps, min(first, self.steps.stop))
            is_linked = steps["previous"] >= first
            self.steps.set("following", steps["previous"][is_linked], rows[is_linked])
            states = np.frombuffer(segment.logs["states"].read_all(), layout.state)
            self.states.extend(states, self.segments[0].state)
        if priorities := self.priorities:
            priorities.include_new_rows(first, self.stop)
            for segment in self.segments:
                updates = np.frombuffer(segment.logs["priorities"].read_all(), PRIORITY)
                updates = updates[updates["row"] >= first]
                priorities.set(updates["row"], updates["priority"])
            priorities.mark_saved()

    def refresh(self) -> None:
        """Load the folder's last checkpoint, unless this ring writes there. Keep its priorities."""
        with self.mutex:
            if self._is_writer or self.ignores_old_steps:
                return
            self._lock = None  # any lock was inherited in a fork, and is the parent's
            if segments.read_manifest(self.path) == self.saved:
                return
            old_id = self.id
            changes = self.priorities.unsaved(self.first) if self.priorities else None
            self._load()
            if self.priorities and changes is not None and self.id == old_id:
                changes = changes[(changes["row"] >= self.first) & (changes["row"] < self.stop)]
                self.priorities.set(changes["row"], changes["priority"])

    @property
    def _is_writer(self) -> bool:
        return self._lock is not None and self._pid == os.getpid()

    def drop_lost_lock(self) -> bool:
        """Stop writing for good if the folder has been deleted, and return whether it has."""
        if self._lock is not None and not self._lock.is_intact:
            self._has_lost_folder = True
            self._lock.abandon()
            self._lock = None
            _writers.pop((self._pid, self.path), None)
        return self._has_lost_folder

    def _check_folder(self) -> None:
        if self.drop_lost_lock():
            raise ReplayError(
                f"{self.path}: the folder was deleted while this buffer was writing to it, so the "
                "buffer can take no more steps. Create a new buffer."
            )

    def _become_writer(self) -> None:
        """Lock the folder for writing, and reload it if another writer has changed it."""
        if self._is_writer:
            return
        if self._lock is not None:
            raise ReplayError(
                f"{self.path}: the buffer cannot be written after a fork, because the parent "
                "process is its writer. Give each process a buffer with its own path."
            )
        self._check_folder()
        key = os.getpid(), self.path
        if key in _writers:
            gc.collect()  # an unused trainer in a reference cycle may still hold the lock
        writer = _writers.get(key)
        if writer and not writer.drop_lost_lock():
            raise ReplayError(
                f"{self.path}: another writer has it open in this program. Call close() on "
                "that buffer, delete the model that uses it, or choose another path."
            )
        if self.is_temporary:
            self.path.mkdir(0o700, exist_ok=True)
        lock = Lock(self.path, self.path)
        try:
            if self.ignores_old_steps:
                disk.remove(self.path / segments.MANIFEST)
                disk.sync_folders(self.path)
                self.ignores_old_steps = False
            if segments.read_manifest(self.path) != self.saved:
                self._load()
            self._remove_unused_files()
        except BaseException:
            lock.release()
            raise
        self._pid = os.getpid()
        self._lock = lock
        _writers[key] = self
        processes.close_when_child_exits(self)

    def add(self, steps: Steps) -> None:
        """Add a step, or a batch of them. After any error, none has been added."""
        with self.mutex:
            if not self._is_writer:
                if self.ignores_old_steps:  # steps that are refused must not empty the folder
                    Checked.of(steps, Layout.of(steps, self._stack))
                self._become_writer()
            if self._warns_of_old_steps:
                self._warn_of_old_steps()
            layout = self.layout or Layout.of(steps, self._stack)
            checked = Checked.of(steps, layout)
            if self.layout is None:
                # A reader on Windows may keep the files of an earlier buffer from being deleted.
                self.segments = [
                    Segment.new(self.path, segments.unused_number(self.path), self.stop, 0, 0)
                ]
                self._create_tables(layout, self.segments[0])
            elif self._is_segment_full or time.monotonic() >= self._checkpoint_due:
                self.checkpoint()
            elif len(self.segments[-1].logs["frames"].pending) >= _PENDING_BYTES:
                self._check_folder()
                self.segments[-1].logs["frames"].flush()
            links = self._appender.write(checked, self.first, self.stop, self.segments)
            self.stop = self.steps.stop
            self._appender.link(links)

    def _warn_of_old_steps(self) -> None:
        self._warns_of_old_steps = False
        if self.first < self.stop:
            text = (
                f"{self.path}: the buffer continues from {counted(self.stop - self.first, 'step')} "
                "that the folder already had. Pass resume=True if that is intended, or "
                "resume=False to start empty."
            )
            warnings.warn(ReplayWarning(text, code="buffer-resumed"), stacklevel=4)

    def end_episode(self, env: int) -> None:
        """Make an environment's next step start an episode, whatever its observation is."""
        with self.mutex:
            if self.layout is not None:
                self._appender.end_episode(env)

    @property
    def _is_segment_full(self) -> bool:
        return self.stop - self.segments[-1].row >= self._segment_rows

    def checkpoint(self) -> None:
        """Append the new records, sync them, and commit a manifest. It can be retried if it fails.

        This is also where a full segment is closed, and where unneeded segments are deleted.
        """
        with self.mutex:
            has_changes = self.priorities and self.priorities.has_changed
            if self._lock is None and not has_changes and not self._has_lost_folder:
                return
            self._become_writer()
            self._check_folder()
            if self.layout is None:
                return
            self._append_records(self.layout)
            self._commit(self._next_segments())
            self._compact_priorities()
            self._appender.forget_before(self.first)
            self._checkpoint_due = time.monotonic() + CHECKPOINT_SECONDS

    def _next_segments(self) -> list[Segment]:
        """Return the segments that are still needed, with a new one if the newest is full."""
        kept = list(self.segments)
        if self._is_segment_full:
            kept.append(kept[-1].following(self.stop, self.states.stop))
        # The oldest segment is needed until the rows of the next one have been dropped too.
        while len(kept) > 2 and kept[2].row <= self.first:
            del kept[0]
        return kept

    def _append_records(self, layout: Layout) -> None:
        """Write everything that is not yet in the newest segment's files."""
        newest = self.segments[-1]
        logs = newest.logs
        logs["frames"].flush()
        num_steps = logs["steps"].size // layout.step.itemsize
        num_states = logs["states"].size // layout.state.itemsize
        unsaved = {
            "steps": self.steps.pieces(newest.row + num_steps, self.stop),
            "states": self.states.pieces(newest.state + num_states, self.states.stop),
        }
        if self.priorities:
            self.priorities.include_new_rows(self.first, self.stop)
            unsaved["priorities"] = [self.priorities.unsaved(self.first)]
        for kind, pieces in unsaved.items():
            for records in filter(len, pieces):
                logs[kind].append(records.view(np.uint8))
        if self.priorities:
            self.priorities.mark_saved()

    def _commit(self, kept: list[Segment]) -> None:
        """Sync these segments, and make them the ones that the folder holds."""
        assert self.layout is not None
        if not self.is_temporary:  # nothing opens a temporary folder after a crash
            for segment in kept:
                for log in segment.logs.values():
                    log.sync()
        body = {
            "replaytool_buffer": self.layout.version,
            "id": self.id,
            "capacity": self.capacity,
            "fields": self.layout.to_json(),
            "first": self.first,
            "stop": self.stop,
            "origin": self.origin,
            "segments": [segment.to_json() for segment in kept],
        }
        if self.metadata:
            body["metadata"] = dict(self.metadata)
        if body != self.saved:
            segments.write_manifest(self.path, body)
            self.saved, self.segments = body, kept
            self._remove_unused_files()

    def _compact_priorities(self) -> None:
        """Replace the log of changes to the priorities by their values, once it is far longer.

        A committed file cannot be rewritten. So the values go to an extra, empty segment first, and
        then to the newest segment's own file, which that commit has freed.
        """
        num_records = (
            sum(each.logs["priorities"].size for each in self.segments) // PRIORITY.itemsize
        )
        if not self.priorities or num_records <= 3 * max(
            self.stop - self.first, LEAST_SEGMENT_ROWS
        ):
            return
        values = self.priorities.records(np.arange(self.first, self.stop, dtype=np.int64)).tobytes()
        emptied = [segment.without_priorities() for segment in self.segments]
        extra = emptied[-1].following(self.stop, self.states.stop)
        extra.logs["priorities"].append(values)
        self._commit([*emptied, extra])
        del extra  # Windows cannot delete its file while it is open
        newest = emptied[-1].without_priorities()
        newest.logs["priorities"].append(values)
        self._commit([*emptied[:-1], newest])

    def _remove_unused_files(self) -> None:
        logs = (log for segment in self.segments for log in segment.logs.values())
        segments.remove_all_but(self.path, {log.path for log in logs if log.fd >= 0})

    def clear(self) -> None:
        """Drop every row, and commit that. Row numbers continue from where they were."""
        with self.mutex:
            if self.path.exists():
                self._become_writer()
                self._warns_of_old_steps = False
            if self.first < self.stop:
                self._lowest_row = self.origin = self.stop
                if self.priorities is not None:
                    self.priorities = Priorities(self.capacity, self.alpha)
                self.checkpoint()

    def close(self) -> None:
        """Make a checkpoint and release the lock. A parent process's files are left alone."""
        with self.mutex:
            is_discarded = self.is_temporary and self._creator == os.getpid()
            has_changes = self.priorities and self.priorities.has_changed
            if has_changes and not is_discarded and self._pid == os.getpid():
                # If another buffer is writing to the folder, its priorities are the ones to keep.
                with suppress(ReplayError):
                    self._become_writer()
            try:
                if self._is_writer and not is_discarded:
                    self.checkpoint()
            finally:
                if self._lock and self._is_writer and not self.drop_lost_lock():
                    self._lock.release()
                    self._lock = None
                    _writers.pop((self._pid, self.path), None)
            if is_discarded:
                stop = self.stop
                self._restore(None)  # this closes the files, so that Windows can delete them
                self._lowest_row = self.origin = self.stop = stop
                shutil.rmtree(self.path, ignore_errors=True)

    def observations(self, states: Array) -> Sample:
        """Return the observations with these state numbers, by field name."""
        assert self.layout is not None
        return frames.read_fields(self.states.take(states), self.layout.observed, self.segments)

    def other_fields(self, steps: Array) -> Sample:
        """Return the actions, rewards and extras of these step records, by field name."""
        assert self.layout is not None
        return frames.read_fields(steps, self.layout.taken, self.segments)

    def futures(self, rows: Array, cross_episodes: bool) -> Futures:
        """Return the later steps of each row's episode or, with `cross_episodes`, environment."""
        return self._timeline.futures(rows, self.first, self.stop, cross_episodes)
