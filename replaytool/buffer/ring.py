"""A buffer's rows: adding, dropping, reading and checkpointing them.

Rows have numbers that never repeat. Their small records are in memory, and large observations are
on disk. A step refers only to its own segment and the one before, so old segments can be deleted.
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
from replaytool.buffer.observations import Frame, Seen
from replaytool.buffer.priorities import Priorities
from replaytool.buffer.segments import FORMAT_VERSION, Segment
from replaytool.buffer.step_layout import PRIORITY, Layout, Step
from replaytool.buffer.table import Table
from replaytool.errors import DamagedStoreError, ExistsError, ReplayError
from replaytool.fields import Array, Sample
from replaytool.store.lock import Lock

DEFAULT_CAPACITY = 1_000_000
CHECKPOINT_SECONDS = 30.0
SEGMENTS, LEAST_SEGMENT_ROWS = 16, 256

_writers: WeakValueDictionary[Path, "Ring"] = WeakValueDictionary()


def settle(path: Path) -> None:
    """Checkpoint this thread's writer of a folder, so that whoever opens it sees every step."""
    if (writer := _writers.get(path)) and writer.adder == (os.getpid(), threading.get_ident()):
        writer.checkpoint()


class _Latest(NamedTuple):
    """An environment's last step. `row` is -1 if that ended its episode."""

    row: int
    seen: Seen


class Ring:
    """It holds the rows from `first` to `stop`. `origin` is where it was last cleared.

    With no `capacity`, it has the one that it was saved with.
    """

    def __init__(
        self, path: Path, capacity: int | None, stack: int | None = 1, alpha: float = 0.0
    ) -> None:
        self.path, self._asked, self._stack, self.alpha = path, capacity, stack, alpha
        self._lock: Lock | None = None
        self._pid = os.getpid()
        self.adder: tuple[int, int] | None = None  # the process and thread that wrote last
        settle(path)
        self._load()

    @property
    def first(self) -> int:
        return max(self._floor, self.stop - self.capacity)

    def _load(self) -> None:
        while True:
            saved = segments.read_manifest(self.path)
            try:
                self._restore(saved)
                return
            except DamagedStoreError:
                if segments.read_manifest(self.path) == saved:  # and else a writer has moved on
                    raise

    def _restore(self, saved: dict[str, Any] | None) -> None:
        if (
            saved is None
            and self.path.exists()
            and not (self.path.is_dir() and all(map(segments.is_own_file, os.listdir(self.path))))
        ):
            raise ExistsError(
                f"{self.path}: exists and is not a replay buffer. Choose another path."
            )
        known: dict[str, Any] = saved or {
            "id": os.urandom(16).hex(),
            "first": 0,
            "stop": 0,
            "origin": 0,
        }
        self.saved, self.id = saved, known["id"]
        self.capacity = self._asked or int(known.get("capacity", DEFAULT_CAPACITY))
        self._floor, self.stop, self.origin = (int(known[k]) for k in ("first", "stop", "origin"))
        self.layout: Layout | None = None
        self.segments = [Segment.from_json(self.path, each) for each in known.get("segments", ())]
        self.priorities = Priorities(self.capacity, self.alpha) if self.alpha else None
        self._latest: dict[int, _Latest] = {}
        self._due = time.monotonic() + CHECKPOINT_SECONDS
        if saved:
            self._begin(layout := Layout.from_json(saved["fields"]), self.segments[0])
            self._read_records(layout)

    def _begin(self, layout: Layout, oldest: Segment) -> None:
        self._segment_rows = max(self.capacity // SEGMENTS, LEAST_SEGMENT_ROWS)
        self.steps = Table(layout.step, self.capacity + self._segment_rows, oldest.row)
        self.states = Table(layout.state, self.capacity + 4 * self._segment_rows, oldest.state)
        self.layout = layout

    def _read_records(self, layout: Layout) -> None:
        first = self.first
        for segment in self.segments:
            steps = np.frombuffer(segment.logs["steps"].whole(), layout.step).copy()
            steps["following"], rows = -1, self.steps.stop + np.arange(len(steps), dtype=np.int64)
            self.steps.extend(steps, min(first, self.steps.stop))
            is_linked = steps["previous"] >= first
            self.steps.set("following", steps["previous"][is_linked], rows[is_linked])
            states = np.frombuffer(segment.logs["states"].whole(), layout.state)
            self.states.extend(states, self.segments[0].state)
        if priorities := self.priorities:
            priorities.follow(first, self.stop)
            for segment in self.segments:
                updates = np.frombuffer(segment.logs["priorities"].whole(), PRIORITY)
                updates = updates[updates["row"] >= first]
                priorities.set(updates["row"], updates["priority"])
            priorities.mark_saved()

    def _claim(self) -> None:
        """Become the writer, of whatever is there by now."""
        self.adder = os.getpid(), threading.get_ident()
        if self._lock is not None:
            if os.getpid() != self._pid:
                raise ReplayError(
                    f"{self.path}: cannot be written after a fork. Give each process its own."
                )
            return
        if self.path in _writers:
            gc.collect()  # a trainer that is gone may be waiting in a cycle
        if (writer := _writers.get(self.path)) and writer._pid == os.getpid():
            raise ReplayError(
                f"{self.path}: another writer has it open, in this program. "
                "Close or delete that buffer, or its model, first."
            )
        lock = Lock(self.path, self.path)
        try:
            if segments.read_manifest(self.path) != self.saved:
                self._load()
            self._tidy()
        except BaseException:
            lock.release()
            raise
        self._lock, self._pid, _writers[self.path] = lock, os.getpid(), self

    def add(self, steps: Sequence[Step]) -> None:
        """All of these steps or, on any error, none. Each is of another environment."""
        self._claim()
        if self.layout is not None and (self._is_segment_full or time.monotonic() >= self._due):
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
            self._begin(layout, self.segments[0])
        self.steps.stop = self.stop  # an earlier call may have failed halfway
        needed, latest, links = min(self.first, self.segments[-1].row), {}, []
        for step, (seen, taken, following) in zip(steps, checked, strict=True):
            previous, before, after = self._states(step.env, seen, following, layout)
            flags = step.env, step.terminated, step.truncated
            row = self.steps.append(
                (before.state, after.state, previous, -1, *flags, *taken), needed
            )
            latest[step.env] = _Latest(-1 if step.terminated or step.truncated else row, after)
            links.append((previous, row))
        self.stop = self.steps.stop
        self._latest |= latest
        for previous, row in links:
            if previous >= self.first:
                self.steps.set("following", previous, row)

    def _states(
        self, env: int, seen: list[Array], following: list[Array], layout: Layout
    ) -> tuple[int, Seen, Seen]:
        """The row that a step carries on from, or -1, and its two observations."""
        horizon = self.segments[-2:][0]
        enter = partial(self.states.append, needed=self.segments[0].state)

        def keep(arrays: list[Array], known: Sequence[Frame]) -> Seen:
            usable = [frame for frame in known if frame[1][0] >= horizon.offset]
            return observations.keep(arrays, layout, usable, self.segments[-1], enter)

        if (last := self._latest.get(env)) is None:
            previous, before = -1, keep(seen, ())
        else:
            is_same = observations.is_same(seen, before := last.seen)
            previous = last.row if is_same else -1
            if not is_same or before.state < horizon.state or before.offset < horizon.offset:
                before = keep(seen, before.frames)
        return previous, before, keep(following, before.frames)

    @property
    def _is_segment_full(self) -> bool:
        return self.stop - self.segments[-1].row >= self._segment_rows

    def checkpoint(self) -> None:
        """Append the new records, sync, and commit. It may be called again after a failure."""
        if self._lock is None and not (self.priorities and self.priorities.has_changed):
            return
        self._claim()
        if (layout := self.layout) is None:
            return
        newest, first = self.segments[-1], self.first
        logs = newest.logs
        news = {
            "steps": self.steps.since(
                newest.row + logs["steps"].size // layout.step.itemsize, self.stop
            ),
            "states": self.states.since(
                newest.state + logs["states"].size // layout.state.itemsize
            ),
        }
        if self.priorities:
            self.priorities.follow(first, self.stop)
            news["priorities"] = self.priorities.unsaved(first)
        for kind, records in news.items():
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
            self._tidy()
        self._due = time.monotonic() + CHECKPOINT_SECONDS

    def _tidy(self) -> None:
        named = {log.path for segment in self.segments for log in segment.logs.values()}
        segments.remove_all_but(self.path, named)

    def clear(self) -> None:
        if self.path.exists():
            self._claim()
        if self.first < self.stop:
            self._floor = self.origin = self.stop
            self._latest = {}
            self.priorities = self.priorities and Priorities(self.capacity, self.alpha)
            self.checkpoint()

    def close(self) -> None:
        """Checkpoint, and let another write. A forked child does nothing."""
        if os.getpid() != self._pid:
            return
        if self.priorities and self.priorities.has_changed:
            with suppress(ReplayError):  # if another writes, its priorities are the ones to keep
                self._claim()
        if self._lock is not None:
            try:
                self.checkpoint()
            finally:
                self._lock.release()
                self._lock = None
                _writers.pop(self.path, None)

    def observations(self, states: Array) -> Sample:
        assert self.layout is not None
        return observations.observations(self.states.take(states), self.layout, self.segments)
