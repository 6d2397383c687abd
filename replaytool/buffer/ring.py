"""`Ring`, the storage behind `ReplayBuffer`: it adds, drops, reads and checkpoints steps.

Each step is a row, with a number that is never reused. Its small records are kept in memory, and
its large observations on disk. The files are divided into segments of consecutive rows. A step
refers only to data in its own segment and the one before, so older segments can be deleted.
"""

import gc
import os
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from replaytool.buffer import observations, segments
from replaytool.buffer.observations import Frame, StoredObservation
from replaytool.buffer.priorities import Priorities
from replaytool.buffer.segments import FORMAT_VERSION, Segment
from replaytool.buffer.step_layout import PRIORITY, Layout, Step
from replaytool.buffer.table import Table
from replaytool.errors import DamagedStoreError, ExistsError, ReplayError
from replaytool.fields import Array, Sample
from replaytool.store.lock import Lock

DEFAULT_CAPACITY = 1_000_000
CHECKPOINT_SECONDS = 30.0
SEGMENTS = 16  # how many segments the capacity is divided into
LEAST_SEGMENT_ROWS = 256

# The ring that is writing to each folder in this process.
_writers: WeakValueDictionary[Path, "Ring"] = WeakValueDictionary()


def checkpoint_writer(path: Path) -> None:
    """Checkpoint this thread's writer of a folder, if any, so that opening it shows every step."""
    writer = _writers.get(path)
    if writer and writer.last_writer == (os.getpid(), threading.get_ident()):
        writer.checkpoint()


class _LastStep(NamedTuple):
    """An environment's last step. `row` is -1 if that ended its episode."""

    row: int
    next_observation: StoredObservation


class Ring:
    """The steps of a replay buffer, which are the rows from `first` up to `stop`.

    With no `capacity`, it keeps the one that the folder was saved with. The other arguments are
    those of `ReplayBuffer`.

    Attributes:
        stop: The number that the next row will get.
        origin: The value of `stop` when the buffer was last cleared, or 0.
        saved: The manifest of the last checkpoint, or None if there has been none.
        layout: The fields and record dtypes, or None until a step has been added.
        steps: The step records, by row. Like `states`, it exists only once there is a layout.
        states: The state records, each of which describes one observation.
        segments: The segments on disk, oldest first.
        priorities: The sum tree for prioritised sampling, or None if `alpha` is 0.
    """

    def __init__(
        self, path: Path, capacity: int | None, stack: int | None = 1, alpha: float = 0.0
    ) -> None:
        self.path = path
        self.alpha = alpha
        self._explicit_capacity = capacity
        self._stack = stack
        self._lock: Lock | None = None
        self._pid = os.getpid()
        self.last_writer: tuple[int, int] | None = None  # the process and thread that wrote last
        checkpoint_writer(path)
        self._load()

    @property
    def first(self) -> int:
        """The number of the oldest row that has not been dropped."""
        return max(self._lowest_row, self.stop - self.capacity)

    def _load(self) -> None:
        """Load the last checkpoint, starting again if another process commits one meanwhile."""
        while True:
            saved = segments.read_manifest(self.path)
            try:
                self._restore(saved)
                return
            except DamagedStoreError:
                # If the manifest has changed, a writer deleted an old file, which is not damage.
                if segments.read_manifest(self.path) == saved:
                    raise

    def _restore(self, saved: dict[str, Any] | None) -> None:
        """Reset the ring to the checkpoint with this manifest, or to empty if it is None."""
        if (
            saved is None
            and self.path.exists()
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
        self._last_steps: dict[int, _LastStep] = {}
        self._checkpoint_due = time.monotonic() + CHECKPOINT_SECONDS
        if saved:
            layout = Layout.from_json(saved["fields"])
            self._create_tables(layout, self.segments[0])
            self._read_records(layout)

    def _create_tables(self, layout: Layout, oldest: Segment) -> None:
        self._segment_rows = max(self.capacity // SEGMENTS, LEAST_SEGMENT_ROWS)
        self.steps = Table(layout.step, self.capacity + self._segment_rows, oldest.row)
        self.states = Table(layout.state, self.capacity + 4 * self._segment_rows, oldest.state)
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

    def _become_writer(self) -> None:
        """Lock the folder for writing, and reload it if another writer has changed it."""
        self.last_writer = os.getpid(), threading.get_ident()
        if self._lock is not None:
            if os.getpid() != self._pid:
                raise ReplayError(
                    f"{self.path}: the buffer cannot be written after a fork, because the parent "
                    "process is its writer. Give each process a buffer with its own path."
                )
            return
        if self.path in _writers:
            gc.collect()  # an unused trainer in a reference cycle may still hold the lock
        writer = _writers.get(self.path)
        if writer and writer._pid == os.getpid():
            raise ReplayError(
                f"{self.path}: another writer has it open in this program. Call close() on "
                "that buffer, delete the model that uses it, or choose another path."
            )
        lock = Lock(self.path, self.path)
        try:
            if segments.read_manifest(self.path) != self.saved:
                self._load()
            self._remove_unused_files()
        except BaseException:
            lock.release()
            raise
        self._pid = os.getpid()
        self._lock = lock
        _writers[self.path] = self

    def add(self, steps: Sequence[Step]) -> None:
        """Add one step from each of several environments. After any error, none has been added."""
        self._become_writer()
        if self.layout is not None and (
            self._is_segment_full or time.monotonic() >= self._checkpoint_due
        ):
            self.checkpoint()
        layout = self.layout or Layout.of(steps[0], self._stack)
        checked = [
            (
                layout.arrays({"observation": step.observation}, layout.observed),
                layout.arrays({"action": step.action, "reward": step.reward}, layout.taken),
                layout.arrays({"observation": step.next_observation}, layout.observed),
            )
            for step in steps
        ]
        if self.layout is None:
            self.segments = [Segment.new(self.path, 0, 0, 0, 0)]
            self._create_tables(layout, self.segments[0])
        self.steps.stop = self.stop  # an earlier call may have failed halfway
        keep_from = min(self.first, self.segments[-1].row)
        last_steps = {}
        links = []
        for step, (observation, action_and_reward, next_observation) in zip(
            steps, checked, strict=True
        ):
            previous, before, after = self._write_observations(
                step.env, observation, next_observation, layout
            )
            flags = step.env, step.terminated, step.truncated
            record = (before.state, after.state, previous, -1, *flags, *action_and_reward)
            row = self.steps.append(record, keep_from)
            last_steps[step.env] = _LastStep(
                -1 if step.terminated or step.truncated else row, after
            )
            links.append((previous, row))
        self.stop = self.steps.stop
        self._last_steps |= last_steps
        for previous, row in links:
            if previous >= self.first:
                self.steps.set("following", previous, row)

    def _write_observations(
        self, env: int, observation: list[Array], next_observation: list[Array], layout: Layout
    ) -> tuple[int, StoredObservation, StoredObservation]:
        """Store a step's two observations. Return the row that it continues, or -1, and both.

        A step continues its environment's last one if that did not end the episode, and its next
        observation equals this observation.
        """
        # Older segments are deleted before this step is dropped, so it must not refer to them.
        oldest = self.segments[-2:][0]
        add_state = partial(self.states.append, keep_from=self.segments[0].state)

        def write(arrays: list[Array], known: Sequence[Frame]) -> StoredObservation:
            usable = [frame for frame in known if frame[1][0] >= oldest.offset]
            return observations.write_observation(
                arrays, layout, usable, self.segments[-1], add_state
            )

        last = self._last_steps.get(env)
        if last is None:
            previous = -1
            before = write(observation, ())
        else:
            before = last.next_observation
            is_same = observations.is_same(observation, before)
            previous = last.row if is_same else -1
            if not is_same or before.state < oldest.state or before.offset < oldest.offset:
                before = write(observation, before.frames)
        return previous, before, write(next_observation, before.frames)

    @property
    def _is_segment_full(self) -> bool:
        return self.stop - self.segments[-1].row >= self._segment_rows

    def checkpoint(self) -> None:
        """Append the new records, sync them, and commit a manifest. It can be retried if it fails.

        This is also where a full segment is closed, and where unneeded segments are deleted.
        """
        if self._lock is None and not (self.priorities and self.priorities.has_changed):
            return
        self._become_writer()
        layout = self.layout
        if layout is None:
            return
        newest = self.segments[-1]
        first = self.first
        logs = newest.logs
        unsaved = {
            "steps": self.steps.since(
                newest.row + logs["steps"].size // layout.step.itemsize, self.stop
            ),
            "states": self.states.since(
                newest.state + logs["states"].size // layout.state.itemsize
            ),
        }
        if self.priorities:
            self.priorities.include_new_rows(first, self.stop)
            unsaved["priorities"] = self.priorities.unsaved(first)
        for kind, records in unsaved.items():
            if len(records):
                logs[kind].append(records.tobytes())
        if self.priorities:
            self.priorities.mark_saved()
        for log in logs.values():
            log.sync()
        kept = list(self.segments)
        if self._is_segment_full:
            offset = newest.offset + logs["frames"].size
            kept.append(
                Segment.new(self.path, newest.number + 1, self.stop, self.states.stop, offset)
            )
        # The oldest segment is needed until the rows of the next one have been dropped too.
        while len(kept) > 2 and kept[2].row <= first:
            del kept[0]
        body = {
            "replaytool_buffer": FORMAT_VERSION,
            "id": self.id,
            "capacity": self.capacity,
            "fields": layout.to_json(),
            "first": first,
            "stop": self.stop,
            "origin": self.origin,
            "segments": [segment.to_json() for segment in kept],
        }
        if body != self.saved:
            segments.write_manifest(self.path, body)
            self.saved, self.segments = body, kept
            self._remove_unused_files()
        self._checkpoint_due = time.monotonic() + CHECKPOINT_SECONDS

    def _remove_unused_files(self) -> None:
        named = {log.path for segment in self.segments for log in segment.logs.values()}
        segments.remove_all_but(self.path, named)

    def clear(self) -> None:
        """Drop every row, and commit that. Row numbers continue from where they were."""
        if self.path.exists():
            self._become_writer()
        if self.first < self.stop:
            self._lowest_row = self.origin = self.stop
            self._last_steps = {}
            if self.priorities is not None:
                self.priorities = Priorities(self.capacity, self.alpha)
            self.checkpoint()

    def close(self) -> None:
        """Make a checkpoint and release the lock. In a forked child, do nothing."""
        if os.getpid() != self._pid:
            return
        if self.priorities and self.priorities.has_changed:
            # If another buffer is writing to the folder, its priorities are the ones to keep.
            with suppress(ReplayError):
                self._become_writer()
        if self._lock is not None:
            try:
                self.checkpoint()
            finally:
                self._lock.release()
                self._lock = None
                _writers.pop(self.path, None)

    def observations(self, states: Array) -> Sample:
        """Return the observations with these state numbers, by field name."""
        assert self.layout is not None
        return observations.read_observations(self.states.take(states), self.layout, self.segments)
